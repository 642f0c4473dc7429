"""Finds the trials whose time includes first-use costs, such as importing an SDK or connecting.

All the trials that start together wait for that work, so it would otherwise look like a consistent
difference between the first experiment in a process and a later one.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Iterator, Sequence

from relay._atof.constants import WARM_UP, Json
from relay._evaluation.trials import Trial


class WarmUpMonitor:
    """Marks the trials of one evaluation that may include first-use costs."""

    _has_process_run_trial = False

    def __init__(self) -> None:
        self._has_run_trial = False

    @contextlib.contextmanager
    def measure_trial(self, metadata: Json) -> Iterator[None]:
        """Set `WARM_UP` in `metadata` if no trial of this process ended before the block.

        A later evaluation's first trials are marked too, if a module is imported during them.
        """
        is_first_in_process, is_first = not self._has_process_run_trial, not self._has_run_trial
        module_count, start_seconds = len(sys.modules), time.process_time()
        try:
            yield
        finally:
            WarmUpMonitor._has_process_run_trial = self._has_run_trial = True
            if is_first_in_process or (is_first and len(sys.modules) > module_count):
                metadata[WARM_UP] = round(time.process_time() - start_seconds, 6)


def estimate_warm_up(cases: Sequence[Sequence[Trial]]) -> float:
    """Return how many seconds first-use costs may have added to the mean time of `cases`.

    For a marked trial, that is the process's CPU time during it, or its excess over the median of
    the unmarked trials if that is more.
    """
    warm_seconds = [
        trial.seconds
        for trials in cases
        for trial in trials
        if trial.seconds is not None and trial.warm_up_cpu_seconds is None
    ]
    median_seconds = statistics.median(warm_seconds or [float("inf")])
    return sum(
        min(max(trial.warm_up_cpu_seconds, trial.seconds - median_seconds), trial.seconds)
        / (len(trials) * len(cases))
        for trials in cases
        for trial in trials
        if trial.seconds is not None and trial.warm_up_cpu_seconds is not None
    )
