"""Terminates the process soon after a signal, even if no Python code can run.

One long C call, such as ``sum(range(10**13))``, holds the GIL and so blocks every Python thread and
signal handler. The timer is therefore a native thread that runs no Python: a sequence of libc
calls, chained with ``makecontext``.
"""

import ctypes
import os
import signal
import socket
import sys
from typing import Any

assert sys.platform != "win32"  # Type checkers skip the rest on Windows.

_KILL_DELAY_SECONDS = 1
_MAX_SECONDS = 2**31 - 1
_CONTEXT_BYTES = 8 << 10
_STACK_BYTES = 64 << 10
_WARNING = b"Relay could not run before the process ended; its last events may be lost"


class _Context(ctypes.Structure):
    """The beginning of ``ucontext_t``."""

    _fields_ = (
        ("flags", ctypes.c_ulong),
        ("next", ctypes.c_void_p),
        ("stack", ctypes.c_void_p),
        ("stack_flags", ctypes.c_int),
        ("stack_size", ctypes.c_size_t),
    )


class KillTimer:
    """Sends `signal_number` to this process a second after socket `descriptor` gets a datagram.

    The datagram is not consumed. Raises `OSError` if the thread cannot be started.
    """

    def __init__(self, signal_number: int, descriptor: int) -> None:
        self._libc = libc = ctypes.CDLL(None)
        libc.calloc.restype = ctypes.c_void_p
        self._extension = self._allocate_memory(16)
        scratch, warning = self._allocate_memory(8), self._allocate_memory(len(_WARNING) + 1)
        ctypes.memmove(warning, _WARNING, len(_WARNING))
        # `recvfrom` fails if the program has closed the socket, and the call sequence cannot
        # branch. So the next call sleeps indefinitely, unless `recvfrom` succeeded and overwrote
        # its duration with the length of the sender's address, which is 0.
        fallback_sleep = self._allocate_memory(16)
        ctypes.c_long.from_address(fallback_sleep).value = _MAX_SECONDS
        warnx_address = ctypes.cast(libc.warnx, ctypes.c_void_p).value
        self._start_thread(
            (libc.recvfrom, descriptor, scratch, 1, socket.MSG_PEEK, scratch, fallback_sleep),
            (libc.nanosleep, fallback_sleep, 0),
            (libc.sleep, _KILL_DELAY_SECONDS),
            (libc.nanosleep, self._extension, 0),
            # Printed by another thread, because standard error may be a pipe that is full.
            (libc.pthread_create, scratch, 0, warnx_address, warning),
            (libc.usleep, 20_000),
            (libc.signal, signal_number, signal.SIG_DFL),
            (libc.kill, os.getpid(), signal_number),
            (libc.pause,),  # Returning from the last context would exit with status 0.
        )

    def extend_delay(self, seconds: int) -> None:
        """Delay the kill by `seconds`. This has an effect only within the timer's first second."""
        ctypes.c_long.from_address(self._extension).value = seconds

    def cancel_kill(self) -> None:
        self.extend_delay(_MAX_SECONDS)

    def _allocate_memory(self, size: int) -> int:
        # Never freed, because the thread outlives the interpreter and its objects.
        if not (address := self._libc.calloc(1, size)):
            raise OSError("out of memory")
        return int(address)

    def _start_thread(self, *calls: tuple[Any, ...]) -> None:
        libc, next_context = self._libc, None
        # The contexts keep this mask, so that no signal interrupts their waits.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            for function, *arguments in reversed(calls):
                context = _Context.from_address(self._allocate_memory(_CONTEXT_BYTES))
                libc.getcontext(ctypes.byref(context))
                context.next = next_context
                context.stack = self._allocate_memory(_STACK_BYTES)
                context.stack_size = _STACK_BYTES
                words = map(ctypes.c_long, arguments)
                libc.makecontext(ctypes.byref(context), function, len(arguments), *words)
                next_context = ctypes.addressof(context)
            thread = ctypes.byref(ctypes.c_ulong())
            error_number = libc.pthread_create(
                thread, None, libc.setcontext, ctypes.c_void_p(next_context)
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if error_number:
            raise OSError(error_number, os.strerror(error_number))
