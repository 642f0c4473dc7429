"""Runs code in spawned ``multiprocessing`` children and pool workers, which inherit no state."""

import functools
import signal
import sys
from collections.abc import Callable
from typing import Any
lazy import multiprocessing.spawn
lazy import multiprocessing.util

from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._util.handle import Handle


class PoolJob:
    """Calls `job` locally. A pickled copy calls ``run_remotely(job, get_state(), ...)``."""

    def __init__(
        self, job: AnyFunction, run_remotely: AnyFunction, get_state: Callable[[], object]
    ) -> None:
        self._job, self._run_remotely, self._get_state = job, run_remotely, get_state

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._job(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._run_remotely, self._job, self._get_state())


class _CallOnUnpickle:
    """Calls ``function(*arguments)`` in the process that unpickles it."""

    def __init__(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def call_in_spawned_processes(
    function: Callable[..., object], get_arguments: Callable[[], tuple[Any, ...] | None]
) -> Handle:
    """Make each spawned process call `function` before it imports the program.

    `get_arguments` is called for each process. If it returns None, `function` is not called.
    """

    def add_call(get_preparation_data: AnyFunction) -> AnyFunction:
        def get_data_with_call(name: str) -> dict[str, Any]:
            data: dict[str, Any] = get_preparation_data(name)
            # The child sets `sys.path` only after it has unpickled this, and Relay may be on it.
            set_path = _CallOnUnpickle(
                multiprocessing.spawn.prepare, ({"sys_path": data["sys_path"]},)
            )
            if (arguments := get_arguments()) is not None:
                data[f"relay {id(get_arguments)}"] = set_path, _CallOnUnpickle(function, arguments)
            return data

        return get_data_with_call

    return patch_attribute(multiprocessing.spawn, "get_preparation_data", add_call)


def unblock_signals_in_spawned_processes() -> Handle:
    """Stop a process that a subscriber spawns from inheriting the signal mask of Relay's thread.

    A fork server with SIGCHLD blocked never reports an exit, so every later ``join`` would hang.
    """

    def clear_mask(spawn_process: AnyFunction) -> AnyFunction:
        def spawn_with_empty_mask(*args: Any, **kwargs: Any) -> Any:
            if sys.platform != "win32":
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
                if signal.SIGCHLD in mask and signal.SIGWINCH in mask:  # Relay blocks all of them.
                    try:
                        signal.pthread_sigmask(signal.SIG_SETMASK, ())
                        return spawn_process(*args, **kwargs)
                    finally:
                        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return spawn_process(*args, **kwargs)

        return spawn_with_empty_mask

    return patch_attribute(multiprocessing.util, "spawnv_passfds", clear_mask)
