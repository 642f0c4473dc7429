"""Delivers the events that are still queued when the process exits, execs or is killed."""

import atexit
import contextlib
import functools
import os
import shutil
import signal
import sys
from collections.abc import Callable
from time import monotonic
from types import ModuleType
from typing import Any

from relay._bus.dispatcher import bus
from relay._bus.reporting import log_warning
from relay._bus.settings import settings
from relay._bus.subscription import Subscription
from relay._util.platform import (
    can_watch_signals,
    is_current_process_group,
    is_importing_main,
    register_at_fork,
)

# Supervisors commonly allow ten seconds between SIGTERM and SIGKILL.
_SIGNAL_TIMEOUT = 8
_EXIT_TIMEOUT = 60.0
_DISPATCH_TIMEOUT = 5.0
_INTERRUPTED_EXIT_TIMEOUT = 1.0

#: Each of these returns a context manager, which is active during `shut_down`.
shutdown_contexts: set[Callable[[], contextlib.AbstractContextManager[None]]] = set()
#: The functions to call at exit, after every exit handler and after `shut_down`.
final_handlers: list[Callable[[], None]] = []
_is_forked = False
_is_interrupted = False
#: The subscriptions that timed out before a worker's last result, and have not caught up since.
_lagging_subscriptions: set[Subscription] = set()


def shut_down(timeout: float = _EXIT_TIMEOUT) -> None:
    """End the open scopes, deliver all events, and close every subscriber."""
    with contextlib.ExitStack() as stack:
        for create_context in list(shutdown_contexts):
            stack.enter_context(create_context())
        _close_subscriptions(timeout)


def _close_subscriptions(timeout: float) -> None:
    if not bus.is_started or not bus.subscriptions:
        return
    deadline = monotonic() + timeout
    subscriptions = list(bus.subscriptions)
    try:
        for scope in reversed(list(bus.open_scopes.values())):
            scope._end_unfinished()
        for subscription in subscriptions:
            subscription.runner.detach_loop()
            bus.detach_subscription(subscription)
        bus.wait_for_dispatch(min(timeout, _DISPATCH_TIMEOUT))
        for subscription in subscriptions:
            subscription.wait_until_finished(deadline)
    finally:
        for subscription in subscriptions:
            bus.remove_subscription(subscription)
            if not subscription.is_finished:
                count = subscription.get_stats().pending + bus.count_queued(subscription)
                message = (
                    f"Exiting with {count} events not delivered to {subscription.settings.name}"
                )
                log_warning((id(subscription), "exit"), message)


_signal_watcher: Any = None
if sys.platform != "win32" and can_watch_signals():
    from relay._bus.shutdown.signals import SignalWatcher

    # `shutdown_contexts` may fork, which can hang while the watcher is handling a signal.
    _signal_watcher = SignalWatcher(_close_subscriptions, _SIGNAL_TIMEOUT)


def update_signal_watcher() -> None:
    """Watch for signals while there are subscribers."""
    try:
        if _signal_watcher and settings.sigterm and bus.has_subscribers:
            _signal_watcher.start()
        elif _signal_watcher:
            _signal_watcher.stop()
    except (OSError, RuntimeError) as error:
        log_warning(
            "signals", "Relay cannot watch for SIGTERM, which may lose the last events", error
        )


def _wait_for_delivery(subscription: Subscription, deadline: float) -> bool:
    """Wait for the events so far, and return whether `subscription` has delivered them."""
    if not bus.wait_for_dispatch(min(deadline - monotonic(), _DISPATCH_TIMEOUT)):
        return False
    position = subscription.buffer.position
    return subscription.wait_for_position(position, deadline, skip_if_stalled=True)


def flush_subscriptions(timeout: float) -> None:
    """Wait for the delivery of the events so far, except to a stalled subscriber."""
    deadline = monotonic() + timeout
    if bus.is_started and bus.subscriptions and bus.wait_for_dispatch(_DISPATCH_TIMEOUT):
        for subscription in list(bus.subscriptions):
            _wait_for_delivery(subscription, deadline)


class _FinalExitHandler:
    """Shuts down after every other exit handler, since any of them may still emit.

    A handler that is registered while the handlers are running is never called. But it is released
    when they are done, which is before the interpreter stops its threads.
    """

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        with contextlib.suppress(KeyboardInterrupt):
            shut_down(_INTERRUPTED_EXIT_TIMEOUT if _is_interrupted else _EXIT_TIMEOUT / 2)
        for handler in final_handlers:
            handler()
        if _signal_watcher:
            _signal_watcher.raise_pending_signal()


def _deliver_at_exit() -> None:
    global _is_interrupted
    atexit.register(_FinalExitHandler())
    # Deliver now, before other exit handlers clean up what the subscribers depend on.
    try:
        flush_subscriptions(_EXIT_TIMEOUT / 2)
    except KeyboardInterrupt:
        _is_interrupted = True


# Hooks for the calls that end the process, or send a worker's result, without running exit
# handlers.


def _before_exit(*_: object, **__: object) -> None:
    # `os._exit` is how a worker ends normally, so a worker gets the full timeout. Any other process
    # that calls it expects to end immediately.
    shut_down(_EXIT_TIMEOUT if _is_forked or _is_worker() else _SIGNAL_TIMEOUT)


def is_executable(path: Any) -> bool:
    """Whether an exec of `path` can succeed. `os.execvp` tries each directory on the PATH."""
    return isinstance(path, int) or bool(shutil.which(os.path.abspath(path)))


def _before_exec(path: Any = None, *_: object, **__: object) -> None:
    with contextlib.suppress(TypeError, ValueError):
        if is_executable(path):
            shut_down(_SIGNAL_TIMEOUT)


def _before_kill(pid: object = None, number: object = None, *_: object, **__: object) -> None:
    if pid == os.getpid() or (isinstance(pid, int) and is_current_process_group(-pid)):
        _before_raise(number)


def _before_killpg(group: object = None, number: object = None, *_: object, **__: object) -> None:
    if is_current_process_group(group):
        _before_raise(number)


def _before_raise(number: Any = None, *_: object, **__: object) -> None:
    # After a graceful shutdown, servers raise the signal again to exit with its status.
    if _signal_watcher:
        if _signal_watcher.is_fatal(number):
            _signal_watcher.stop()
            shut_down(_SIGNAL_TIMEOUT)
    elif number in (signal.SIGTERM, signal.SIGINT) and signal.getsignal(number) == signal.SIG_DFL:
        shut_down(_SIGNAL_TIMEOUT)


def _before_result(*_: object, **__: object) -> None:
    """Deliver a worker's events first, because its pool may kill it once it has the result."""
    if not bus.is_started:
        return
    start_time = monotonic()
    for subscription in list(bus.subscriptions):
        if subscription.is_idle:
            _lagging_subscriptions.discard(subscription)
        if subscription in _lagging_subscriptions or (bus.is_idle and subscription.is_idle):
            continue
        if not _wait_for_delivery(subscription, start_time + subscription.settings.result_timeout):
            _lagging_subscriptions.add(subscription)


@functools.cache
def _prepend_hook(owner: ModuleType | type, name: str, hook: Callable[..., None]) -> None:
    """Patch ``owner.name``, once, so that `hook` is called first with the same arguments."""
    if not (original := getattr(owner, name, None)):
        return

    @functools.wraps(original)
    def call_after_hook(*args: object, **kwargs: object) -> object:
        had_subscribers = bus.has_subscribers
        try:
            hook(*args, **kwargs)
        except KeyboardInterrupt:
            if hook is _before_result:
                raise
        try:
            return original(*args, **kwargs)
        except OSError as error:
            if hook is _before_exec and had_subscribers and not bus.has_subscribers:
                log_warning("exec", "Recording was ended for an exec, which then failed", error)
            raise

    call_after_hook.__module__ = owner.__name__  # Where pickle will look for it.
    setattr(
        owner, name, staticmethod(call_after_hook) if isinstance(owner, type) else call_after_hook
    )
    # A module that ran ``from os import _exit`` has its own reference to the original.
    for module in list(sys.modules.values()) if owner is os else ():
        namespace = vars(module) if type(module) is ModuleType else {}
        if namespace.get(name) is original and namespace.get("__name__") != os.name:
            namespace[name] = call_after_hook


def is_forked() -> bool:
    return _is_forked


def _is_worker() -> bool:
    # While a spawned worker imports the main module, it does not yet know its parent.
    process = sys.modules.get("multiprocessing.process")
    return bool(process and process.parent_process()) or is_importing_main()


def install_hooks() -> None:
    """Patch the calls that skip exit handlers. The bus calls this when its dispatcher starts."""
    _prepend_hook(os, "_exit", _before_exit)
    _prepend_hook(os, "execv", _before_exec)
    _prepend_hook(os, "execve", _before_exec)
    _prepend_hook(os, "kill", _before_kill)
    _prepend_hook(os, "killpg", _before_killpg)
    _prepend_hook(signal, "raise_signal", _before_raise)
    if _is_worker() and (reduction := sys.modules.get("multiprocessing.reduction")):
        # Every queue and pipe pickles with this, and does so before it takes any lock.
        _prepend_hook(reduction.ForkingPickler, "dumps", _before_result)
    update_signal_watcher()


def _reset_after_fork() -> None:
    global _is_forked
    _is_forked = True
    _lagging_subscriptions.clear()


atexit.register(_deliver_at_exit)
register_at_fork(after_in_child=_reset_after_fork)
