"""Suspends the main thread during the final delivery, except while it may block that delivery."""

import contextlib
import ctypes
import sys
from types import FrameType

from relay._util.threads import get_thread_id, is_importing, sleep

_POLL_INTERVAL_SECONDS = 0.01
# These modules acquire locks, or start threads, that delivery depends on.
_CRITICAL_MODULES = frozenset({
    "logging",
    "relay._bus.dispatcher",
    "relay._bus.event_buffer",
    "relay._evaluation.recording",
    "relay._subscribers.atif",
    "relay._terminal.panel",
})  # fmt: skip


def suspend_main_thread() -> None:
    """Make the main thread sleep from its next bytecode until the process ends."""
    ctypes.pythonapi.Py_AddPendingCall(_PENDING_CALL, None)


def _run_pending_call(_: object) -> int:
    _sleep_while_safe(sys._getframe())
    # Let the thread release its locks, and try again at each function call and return.
    sys.setprofile(lambda frame, _event, _argument: _sleep_while_safe(frame))
    return 0


_PENDING_CALL = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_run_pending_call)


def _sleep_while_safe(frame: FrameType) -> None:
    while True:
        with contextlib.suppress(BaseException):  # A signal handler may raise.
            if _may_block_delivery(frame):
                return
            sleep(_POLL_INTERVAL_SECONDS)


def _may_block_delivery(frame: FrameType | None) -> bool:
    """Whether the current thread, which is executing `frame`, may hold a lock that is needed."""
    while frame:
        if frame.f_globals.get("__name__") in _CRITICAL_MODULES:
            return True
        frame = frame.f_back
    # A whole program can run within an import, so an import continues only if it may be contended.
    thread_id = get_thread_id()
    other_thread_ids = sys._current_frames().keys() - {thread_id}
    return is_importing(thread_id) and any(map(is_importing, other_thread_ids))
