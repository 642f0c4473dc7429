"""Delivers pending events before SIGTERM or SIGHUP terminates the process.

This module can be imported only where `can_watch_signals` is true.
"""

import os
import signal
import sys
from collections.abc import Callable

from relay._bus.shutdown.suspension import suspend_main_thread
from relay._util.threads import BackgroundThread, create_lock, get_thread_id

assert sys.platform != "win32"  # Type checkers skip the rest on Windows.

from relay._bus.shutdown.signal_handlers import SignalHandler, create_handler, get_action  # noqa: E402

_WATCHED_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_kill = os.kill


class SignalWatcher:
    """Calls `deliver` with `timeout` seconds before a watched signal terminates the process."""

    def __init__(self, deliver: Callable[[float], None], timeout: int) -> None:
        self._deliver = deliver
        self._timeout = timeout
        self._handlers: list[SignalHandler] = []
        self._is_enabled = False
        # Acquired without blocking, since a signal handler that emits events can re-enter `start`.
        self._start_lock = create_lock()
        self._masks: dict[int, set[int | signal.Signals]] = {}
        os.register_at_fork(
            before=self._block_signals,
            after_in_parent=self._unblock_signals,
            after_in_child=self._reset_after_fork,
        )

    def start(self) -> None:
        """Install a handler for each watched signal that has its default action."""
        # The kernel does not terminate process 1 for these signals, so no handler is needed.
        if os.getpid() == 1 or not self._start_lock.acquire(False):
            return
        try:
            if not self._handlers:
                handlers = list(map(create_handler, _WATCHED_SIGNALS))
                thread = BackgroundThread(lambda: self._watch_signals(thread, handlers))
                thread.start()
                self._handlers = handlers.copy()
            self._is_enabled = True
            for handler in self._handlers:
                handler.install()
        finally:
            self._start_lock.release()

    def stop(self) -> None:
        self._is_enabled = False
        for handler in self._handlers:
            handler.uninstall()

    def is_fatal(self, signal_number: int) -> bool:
        """Whether `signal_number` is a termination request that would end the process now."""
        return (
            signal_number in (*_WATCHED_SIGNALS, signal.SIGINT)
            and os.getpid() != 1
            and signal_number not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
            and (
                get_action(signal_number).handler is None
                or any(
                    handler.signal_number == signal_number and handler.is_installed
                    for handler in self._handlers
                )
            )
        )

    def raise_pending_signal(self) -> None:
        """At the end of shutdown, raise again any watched signal that was received during it."""
        self.stop()
        for handler in self._handlers:
            if handler.has_fired():
                _kill(os.getpid(), handler.signal_number)

    def _watch_signals(self, thread: BackgroundThread, handlers: list[SignalHandler]) -> None:
        thread.mark_idle()
        while not (
            triggered := next((handler for handler in handlers if handler.has_fired()), None)
        ):
            handlers[0].wait_for_signal(handlers)
            if self._is_enabled:
                self.start()  # The program may have installed and then removed a handler.
        triggered.extend_kill_delay(self._timeout)
        self.stop()
        # Without Relay the signal would have terminated the program, so suspend its main thread.
        suspend_main_thread()
        try:
            self._deliver(self._timeout)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [triggered.signal_number])
            _kill(os.getpid(), triggered.signal_number)

    # A child can receive a signal before it has uninstalled the inherited handler. So the signals
    # are blocked during a fork, and stay pending until the handler is uninstalled.

    def _block_signals(self) -> None:
        if self._handlers:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED_SIGNALS)
            self._masks[get_thread_id()] = mask

    def _unblock_signals(self) -> None:
        if (mask := self._masks.pop(get_thread_id(), None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _reset_after_fork(self) -> None:
        while self._handlers:
            self._handlers.pop().close()
        self._start_lock = create_lock()
        self._unblock_signals()
