"""How a workload is declared and timed."""

import contextlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Workload(NamedTuple):
    #: Takes a library and a scratch directory, and returns its figures by unit. Where there are
    #: peers, lower is better.
    function: Callable
    libraries: tuple[str, ...]
    uses_each_corpus: bool


WORKLOADS = {}


def register_workload(name, *peers, uses_each_corpus=False):
    def register_function(function):
        WORKLOADS[name] = Workload(function, ("relay", *peers), uses_each_corpus)
        return function

    return register_function


@contextlib.contextmanager
def measure_cpu(count, finish=lambda: None):
    """CPU time for each of `count` operations: the calling thread's, and the whole process's."""
    measurements = {}
    process, thread = time.process_time(), time.thread_time()
    yield measurements
    measurements["µs caller"] = (time.thread_time() - thread) / count * 1e6
    finish()
    measurements["µs total"] = (time.process_time() - process) / count * 1e6


def get_peak_megabytes():
    # getrusage would report the peak of the process that started this one, if that is higher.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def get_percentile(values, quantile):
    return sorted(values)[int(len(values) * quantile)]
