"""Detects that a scope failed only because a run inside it did, so that one failure is one run."""

import os
import traceback
from time import perf_counter_ns

from relay._atof.constants import CALL_CATEGORIES
from relay._util.recent import RecentValues

#: When each error ended an agent's run. An exception has no weak references, and a strong one would
#: keep its frames alive, so the key is its address with its type and the line that raised it.
_end_times = RecentValues[tuple[int, str, int], int](1024)
_DECORATORS_PATH = os.path.join(os.path.dirname(__file__), "decorators.py")


def register_run_error(error: BaseException, start_time: int, category: str) -> bool:
    """Register the `error` of a run that began at `start_time`, a reading of `perf_counter_ns`.

    Returns whether the run is neither an agent nor a call, and no agent's run has ended since then
    with that error, or with a cause, a context or a member of it.
    """
    if category == "agent":
        _end_times[_get_error_key(error)] = perf_counter_ns()
    if category in ("agent", *CALL_CATEGORIES):
        return False
    pending, keys = [error], set()
    while pending:
        if (key := _get_error_key(item := pending.pop())) not in keys:
            if (_end_times.get(key) or 0) > start_time or _was_recorded_by_worker(item):
                return False
            keys.add(key)
            pending += (other for other in (item.__cause__, item.__context__) if other is not None)
            pending += item.exceptions if isinstance(item, BaseExceptionGroup) else ()
    return True


def _get_error_key(error: BaseException) -> tuple[int, str, int]:
    line_numbers = [0, *(number for _, number in traceback.walk_tb(error.__traceback__))]
    return id(error), type(error).__name__, line_numbers[-1]


def _was_recorded_by_worker(cause: BaseException) -> bool:
    """Whether `cause` is a process pool's copy of a traceback through a decorated function."""
    return type(cause).__name__.endswith("RemoteTraceback") and _DECORATORS_PATH in str(cause)
