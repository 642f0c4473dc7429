"""Propagates the caller's scope to threads, thread pools and process pools."""

import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from relay._bus.recording_context import DEFAULT_CONTEXT, get_recording_context, recording_context
from relay._instrumentation import child_processes
from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._instrumentation.spawning import PoolJob
from relay._instrumentation.subinterpreters import enable_subinterpreter_forwarding
from relay._scopes.binding import BoundFunction
from relay._scopes.blocks import ScopeActivation
from relay._scopes.interception import registry
from relay._scopes.parents import OpenScopeReference
from relay._scopes.scope import current
from relay._scopes.stack import StackEntry
from relay._util.handle import Handle

# For each module: its class, and the methods whose first argument is a job.
_POOLS = {
    "concurrent.futures.thread": ("ThreadPoolExecutor", ["submit"]),
    "concurrent.futures.process": ("ProcessPoolExecutor", ["submit"]),
    "multiprocessing.pool": ("Pool", ["apply_async", "_map_async", "imap", "imap_unordered"]),
}


def install_integration(module: ModuleType) -> Iterator[Handle]:
    if module.__name__ == "threading":
        enable_subinterpreter_forwarding()  # A budget or a replay may have no subscriber.
        yield patch_attribute(module.Thread, "start", _wrap_thread_start)
        return
    class_name, method_names = _POOLS[module.__name__]
    for method_name in method_names:
        yield patch_attribute(module, f"{class_name}.{method_name}", _wrap_submit)


def _wrap_submit(submit: AnyFunction) -> AnyFunction:
    def submit_bound(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A process pool is patched twice if there are both subscribers and `relay.instrument`.
        if _is_interpreter_pool(pool) or isinstance(
            args[0] if args else kwargs.get("func"), PoolJob
        ):
            return submit(pool, *args, **kwargs)
        if args:
            args = _wrap_job(args[0]), *args[1:]
        elif "func" in kwargs:
            kwargs["func"] = _wrap_job(kwargs["func"])
        # A worker that starts now will run other callers' jobs too, so it inherits no context.
        with ScopeActivation(None, DEFAULT_CONTEXT):
            return submit(pool, *args, **kwargs)

    return submit_bound


def _is_interpreter_pool(pool: object) -> bool:
    """Whether `pool` runs jobs in subinterpreters, whose jobs `subinterpreters` binds."""
    module = sys.modules.get("concurrent.futures.interpreter")
    return isinstance(pool, getattr(module, "InterpreterPoolExecutor", ()))


def _wrap_job(job: AnyFunction) -> AnyFunction:
    job = child_processes.wrap_job(BoundFunction(job))
    return replay.wrap_job(job) if (replay := registry.get_replay()) else job


def _wrap_thread_start(start: AnyFunction) -> AnyFunction:
    def start_in_scope(thread: Any) -> Any:
        scope, context = current(), get_recording_context()
        # A thread that was given ``context=`` runs in the scope of that context.
        is_customized = "run" in vars(thread) or getattr(thread, "_context", None) is not None
        if (scope or recording_context.get() is not DEFAULT_CONTEXT) and not is_customized:
            entry: StackEntry | None = scope
            if thread.daemon:
                # A daemon thread is likely a worker that serves other callers after this scope
                # ends.
                entry, context = (
                    scope and OpenScopeReference(scope),
                    DEFAULT_CONTEXT._replace(limiters=context.limiters),
                )
            thread.run = functools.partial(_run_thread, thread, ScopeActivation(entry, context))
        return start(thread)

    return start_in_scope


def _run_thread(thread: Any, activation: ScopeActivation) -> None:
    del thread.run
    with activation:
        thread.run()
