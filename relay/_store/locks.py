"""File locks that the operating system releases when their process ends."""

import contextlib
import os
import time
from pathlib import Path

from relay._util.platform import open_file, register_at_fork, try_lock
from relay._util.threads import sleep

_open_locks: set[FileLock] = set()


class FileLock:
    """An exclusive lock on a dedicated file. A forked child does not inherit it.

    A ``with`` block releases it, but does not acquire it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open_file: tuple[int, os.stat_result] | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def acquire(self, timeout: float = 0) -> bool:
        """Wait up to `timeout` seconds for the lock, and return whether it was acquired."""
        deadline = time.monotonic() + timeout
        while not self._try_acquire(os.O_RDWR | os.O_CREAT):
            if time.monotonic() >= deadline:
                return False
            sleep(0.005)
        return True

    def is_held_elsewhere(self) -> bool:
        """Whether another `FileLock`, in any process, has this lock. It needs no write access."""
        try:
            return not self._try_acquire(os.O_RDONLY)
        except FileNotFoundError, PermissionError:
            return False
        finally:
            self.release()

    def release(self, *, remove: bool = False) -> None:
        """Release the lock, if it is held. With `remove`, delete its file first."""
        open_file, self._open_file = self._open_file, None
        if open_file:
            if remove:
                with contextlib.suppress(OSError):
                    self.path.unlink()
            # A program that daemonizes closes every descriptor, so this one may have been reused.
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(open_file[0]), open_file[1]):
                    os.close(open_file[0])
        _open_locks.discard(self)

    def _try_acquire(self, flags: int) -> bool:
        _open_locks.add(self)
        descriptor = open_file(self.path, flags)
        self._open_file = descriptor, (file_stat := os.fstat(descriptor))
        # The previous holder may have deleted the file after it was opened here.
        with contextlib.suppress(FileNotFoundError):
            if try_lock(descriptor) and os.path.samestat(self.path.stat(), file_stat):
                return True
        self.release()
        return False


def _close_inherited_locks() -> None:
    for lock in list(_open_locks):
        lock.release()


register_at_fork(after_in_child=_close_inherited_locks)
