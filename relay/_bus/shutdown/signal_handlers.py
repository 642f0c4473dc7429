"""The C signal handlers that let `SignalWatcher` run before a signal terminates the process.

A Python signal handler runs only when the main thread next executes bytecode, which may be never.
So Relay installs faulthandler's C handler, which only writes to a socket. That wakes a Python
thread, which delivers the events, and a `KillTimer`, which terminates the process even if no Python
code can run.

The handler writes nothing if it runs on a thread that C code started, or if the program has closed
the socket. So it is installed as one-shot (``SA_RESETHAND``), and the thread also polls for the
handler having been reset.

`KillTimer` needs glibc. Elsewhere the handler is libc's ``alarm``: see `_AlarmHandler`.

This module can be imported only where `can_watch_signals` is true.
"""

import _socket
import abc
import contextlib
import ctypes
import faulthandler
import fcntl
import functools
import os
import resource
import select
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Self

from relay._bus.shutdown import kill_timer
from relay._util.platform import has_makecontext
from relay._util.threads import load_unpatched, sleep

assert sys.platform != "win32"  # Type checkers skip the rest on Windows.

_POLL_INTERVAL_MILLIS = 200
_ALARM_POLL_INTERVAL_SECONDS = 0.05
_SA_ONSTACK, _SA_RESTART, _SA_RESETHAND, _MASK_BYTES = (
    (1, 2, 4, 4) if sys.platform == "darwin" else (1 << 27, 1 << 28, 1 << 31, 128)
)
#: A signal mask that blocks only SIGTTIN and SIGTTOU, which no program is expected to use.
_MARKER_MASK = (1 << signal.SIGTTIN - 1) | (1 << signal.SIGTTOU - 1)
_libc = ctypes.PyDLL(None)
_sigaction = _libc.sigaction


class _SignalAction(ctypes.Structure):
    """``struct sigaction`` on Linux and macOS. The handler is None for the default action."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint * (_MASK_BYTES // 4)),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    )


def get_action(signal_number: int) -> _SignalAction:
    _sigaction(signal_number, None, ctypes.byref(action := _SignalAction()))
    return action


@functools.cache
def _load_select() -> ModuleType:
    return load_unpatched(select)


def _move_to_high_descriptor(socket: _socket.socket) -> _socket.socket:
    """Move a socket to a high descriptor, which no file will reuse if the program closes it."""
    min_descriptor = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1024) * 7 // 8
    with contextlib.closing(socket):
        return _socket.socket(fileno=fcntl.fcntl(socket, fcntl.F_DUPFD_CLOEXEC, min_descriptor))


class SignalHandler(abc.ABC):
    """A one-shot C handler for one signal."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number
        self._handler_address: int | None = None

    @property
    def is_installed(self) -> bool:
        return (
            self._handler_address is not None
            and get_action(self.signal_number).handler == self._handler_address
        )

    def install(self) -> None:
        """Install the handler, unless the program has one or the signal was already received."""
        if get_action(self.signal_number).handler is None and not self._is_reset:
            self._register_handler()

    def close(self) -> None:
        self.uninstall()

    def has_fired(self) -> bool:
        """Whether this process has received the signal."""
        return self._is_reset

    @property
    @abc.abstractmethod
    def _is_reset(self) -> bool:
        """Whether the handler has run once, and so been reset."""

    @abc.abstractmethod
    def _register_handler(self) -> None: ...

    @abc.abstractmethod
    def uninstall(self) -> None: ...

    @abc.abstractmethod
    def extend_kill_delay(self, seconds: int) -> None:
        """After the signal, let the process run for `seconds` more."""

    @classmethod
    @abc.abstractmethod
    def wait_for_signal(cls, handlers: Sequence[Self]) -> None:
        """Return when one of `handlers` may have fired, or after the poll interval."""


class _SocketHandler(SignalHandler):
    """faulthandler's handler, and the socket that it writes to."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self._open_sockets()

    def _open_sockets(self) -> None:
        # Datagrams, because a stream would wake its reader if the program closed the other end.
        pair = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        self._reader, self._writer = map(_move_to_high_descriptor, pair)
        if sys.platform == "linux":
            self._reader.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, True)
        self._reader.setblocking(True)  # Overrides the program's default socket timeout.
        self._writer.setblocking(False)
        self._timer = kill_timer.KillTimer(self.signal_number, self._reader.fileno())

    def _reopen_sockets(self) -> None:
        """Open new sockets. The handler stays installed, since a signal without it is fatal."""
        self._open_sockets()
        if self.is_installed:
            faulthandler.register(self.signal_number, self._writer.fileno(), all_threads=False)

    def _register_handler(self) -> None:
        # faulthandler may not know that it was replaced.
        faulthandler.unregister(self.signal_number)
        # With `all_threads`, faulthandler would read the frames of threads that are running.
        faulthandler.register(self.signal_number, self._writer.fileno(), all_threads=False)
        action = get_action(self.signal_number)
        self._handler_address = action.handler
        action.flags |= _SA_RESETHAND
        _sigaction(self.signal_number, ctypes.byref(action), None)
        if signal.getsignal(self.signal_number) != signal.SIG_DFL:
            self.uninstall()  # Another thread has just set a handler.

    def uninstall(self) -> None:
        if self.is_installed:
            faulthandler.unregister(self.signal_number)

    def close(self) -> None:
        super().close()
        self._close_sockets()

    def _close_sockets(self) -> None:
        for socket in (self._reader, self._writer):
            with contextlib.suppress(OSError):
                socket.close()

    @property
    def _is_reset(self) -> bool:
        # Linux leaves `SA_RESETHAND` set when it resets a handler. A program that resets one clears
        # the flag.
        action = get_action(self.signal_number)
        return action.handler is None and bool(action.flags & _SA_RESETHAND)

    def has_fired(self) -> bool:
        # A child that C code forked has the handler too, and its signals are discarded here.
        flags = _socket.MSG_DONTWAIT
        with contextlib.suppress(OSError):  # No datagram is queued, or the socket is closed.
            _, ((*_, sender),), _, _ = self._reader.recvmsg(1, 64, flags | _socket.MSG_PEEK)
            if int.from_bytes(sender[:4], sys.byteorder) == os.getpid():
                return True
            self._timer.cancel_kill()
            sleep(0.1)  # For the child to finish writing.
            with contextlib.suppress(BlockingIOError):
                while self._reader.recv(1, flags):
                    pass
            self._timer = kill_timer.KillTimer(self.signal_number, self._reader.fileno())
        return self._is_reset

    def extend_kill_delay(self, seconds: int) -> None:
        self._timer.extend_delay(seconds)

    @classmethod
    def wait_for_signal(cls, handlers: Sequence[Self]) -> None:
        poll = _load_select().poll()
        for handler in handlers:
            poll.register(handler._reader, select.POLLIN)
        is_closed = any(event & select.POLLNVAL for _, event in poll.poll(_POLL_INTERVAL_MILLIS))
        if is_closed and not any(handler.has_fired() for handler in handlers):
            for handler in handlers:  # Close all first: new sockets reuse the descriptors.
                handler._close_sockets()
            for handler in handlers:
                handler._reopen_sockets()


class _AlarmHandler(SignalHandler):
    """A handler that needs neither glibc nor a descriptor: libc's ``alarm``.

    Its argument is the signal's number. So if no Python code can run, SIGALRM terminates the
    process that many seconds later, and only a signal that this process received can arm it.

    macOS does not report ``SA_RESETHAND``. But like Linux it keeps a handler's signal mask when it
    resets the handler, so `_MARKER_MASK` identifies that reset.
    """

    def _register_handler(self) -> None:
        action = _SignalAction(flags=_SA_ONSTACK | _SA_RESTART | _SA_RESETHAND)
        action.handler = ctypes.cast(_libc.alarm, ctypes.c_void_p).value
        action.mask[0] = _MARKER_MASK
        self._replace_action(None, action)
        self._handler_address = action.handler

    def uninstall(self) -> None:
        if self.is_installed:
            self._replace_action(self._handler_address, _SignalAction())

    def _replace_action(self, expected_handler: int | None, action: _SignalAction) -> None:
        """Set `action`, unless another thread or the signal has just changed the handler."""
        previous = _SignalAction()
        _sigaction(self.signal_number, ctypes.byref(action), ctypes.byref(previous))
        if previous.handler != expected_handler:
            _sigaction(self.signal_number, ctypes.byref(previous), None)

    @property
    def _is_reset(self) -> bool:
        # The marker may also be inherited through `exec`, so it counts only after an installation.
        if self._handler_address is None:
            return False
        action = get_action(self.signal_number)
        return action.handler is None and action.mask[0] == _MARKER_MASK

    def extend_kill_delay(self, seconds: int) -> None:
        signal.alarm(seconds + 1)

    @classmethod
    def wait_for_signal(cls, handlers: Sequence[Self]) -> None:
        sleep(_ALARM_POLL_INTERVAL_SECONDS)


def create_handler(signal_number: int) -> SignalHandler:
    return (_SocketHandler if has_makecontext() else _AlarmHandler)(signal_number)
