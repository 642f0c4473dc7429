"""Appends complete lines to a log that other processes may also be appending to."""

import contextlib
import errno
import os
import stat
from pathlib import Path

from relay._bus.reporting import log_warning
from relay._util.files import write_all
from relay._util.platform import lock_log, open_file, read_at

# What `flock` raises on a file system that has no locks, such as some NFS and Lustre mounts.
NO_LOCK_ERRNOS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP


class LogFile:
    """A plain JSON Lines file. Each append is atomic, and a rotated file is reopened."""

    #: Whether a second writer could corrupt the whole file, and not only the lines that overlap.
    _requires_lock = False

    def __init__(self, path: Path, *, fsync: bool = False) -> None:
        self.path = path
        self._fsync = fsync
        self._has_warned_of_lock = False
        self._open_file()

    def _open_file(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        is_special = self.path.exists() and not self.path.is_file()
        # A regular file is also read, to check its last line. A pipe must be write-only, or this
        # process would count as a reader and never detect that the real reader had closed it.
        access = os.O_WRONLY if is_special else os.O_RDWR
        self._descriptor = open_file(self.path, access | os.O_APPEND | os.O_CREAT)
        self._file_stat = os.fstat(self._descriptor)
        #: The file's size after the last append. Any other size means that another writer wrote.
        self._end_offset = 0

    def close(self) -> None:
        """Close the file without writing. A forked child must, as it shares the parent's lock."""
        descriptor, self._descriptor = self._descriptor, -1
        # A program that daemonizes closes every descriptor, so this number may have been reused.
        with contextlib.suppress(OSError):
            if descriptor >= 0 and os.path.samestat(os.fstat(descriptor), self._file_stat):
                os.close(descriptor)

    def finalize_and_close(self) -> None:
        """Finalize the file and close it. Only a compressed log needs finalizing."""
        self.close()

    def append_lines(self, jsonl: bytes) -> None:
        if not stat.S_ISREG(self._file_stat.st_mode):
            write_all(self._descriptor, jsonl)
            return
        while True:
            if self._descriptor < 0:
                self._open_file()
            with self._lock_file():
                if (file_size := self._get_current_size()) is not None:
                    self._append_atomically(jsonl, file_size)
                    return
            self.close()

    def _lock_file(self) -> contextlib.ExitStack:
        """Take the lock, if the file system has locks, and return the block that releases it."""
        stack = contextlib.ExitStack()
        try:
            stack.enter_context(lock_log(self._descriptor, self.path))
        except OSError as error:
            if self._requires_lock or error.errno not in NO_LOCK_ERRNOS:
                raise
            if not self._has_warned_of_lock:
                self._has_warned_of_lock = True
                message = f"{self.path} cannot be locked, so processes must not share it"
                log_warning((self.path, "lock"), message, error)
        return stack

    def _append_atomically(self, jsonl: bytes, file_size: int) -> None:
        """Append to a locked file of `file_size` bytes, and roll back a partial write."""
        data = self._encode_lines(jsonl, file_size)
        file_size = self._end_offset
        try:
            write_all(self._descriptor, data)
            if self._fsync:
                os.fsync(self._descriptor)
        except OSError:
            self._end_offset = -1
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, file_size)
            raise
        self._end_offset = file_size + len(data)

    def _encode_lines(self, jsonl: bytes, file_size: int) -> bytes:
        """Return the bytes to append, and set `_end_offset` to the offset where they will begin.

        If another writer left a partial line, they begin with a newline, so that only that line is
        lost.
        """
        has_partial_line = (
            file_size not in (0, self._end_offset)
            and read_at(self._descriptor, 1, file_size - 1) != b"\n"
        )
        self._end_offset = file_size
        return b"\n" + jsonl if has_partial_line else jsonl

    def _get_current_size(self) -> int | None:
        """Return the file's size, or None if the open file is no longer the one at the path."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(path_stat := self.path.stat(), self._file_stat):
                return path_stat.st_size
        return None
