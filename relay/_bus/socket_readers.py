"""Threads that read the sockets of child processes, and that a forked process can take over."""

import select
import sys
from collections.abc import Callable
from typing import Any

from relay._util.platform import register_at_fork
from relay._util.threads import BackgroundThread, create_lock, load_unpatched

_SUSPEND_TIMEOUT = 8.0


class SocketReader:
    """Calls `read_input` whenever `socket` is readable, until it returns False."""

    def __init__(self, socket: Any, read_input: Callable[[], bool], *, is_ready: bool) -> None:
        """If `is_ready`, the first call does not wait for input."""
        self.socket, self._read_input, self._is_ready = socket, read_input, is_ready
        self.thread = BackgroundThread(self.run_loop)
        self._register_reader()

    def _register_reader(self) -> None:
        #: Held during `read_input`, so that `suspend_readers` leaves no message partly read.
        self.lock = create_lock()
        _readers[self] = None

    def resume(self) -> None:
        """Start reading in a process that was forked after `suspend_readers`."""
        self._register_reader()
        self.thread.start()

    def run_loop(self) -> None:
        self.thread.mark_idle()
        is_open = True
        if sys.platform == "linux":
            (poller := load_unpatched(select).poll()).register(self.socket, select.POLLIN)
        while is_open:
            if sys.platform == "linux" and not self._is_ready:
                poller.poll()
            with self.lock:
                self._is_ready = False
                if not (is_open := self._read_input()):
                    _readers.pop(self, None)


_readers: dict[SocketReader, None] = {}


def suspend_readers() -> list[SocketReader]:
    """Stop the readers permanently in this process, and keep their sockets open in a fork."""
    suspended_readers = []
    while readers := list(_readers):  # The listener may accept a connection before it stops.
        for reader in readers:
            if reader.lock.acquire(timeout=_SUSPEND_TIMEOUT) and reader in _readers:
                suspended_readers.append(reader)
            _readers.pop(reader, None)
    return suspended_readers


def _close_inherited_sockets() -> None:
    while _readers:
        _readers.popitem()[0].socket.close()


register_at_fork(after_in_child=_close_inherited_sockets)
