"""Appends events to a store. It never reads or waits for the index."""

import contextlib
import io
import os
from pathlib import Path
from typing import Self

from relay._atof import frames
from relay._atof.zstd import LAST_BLOCK
from relay._store.layout import (
    acquire_lock,
    create_store,
    list_segments,
    make_lock,
    make_segment_name,
)
from relay._store.locks import FileLock
from relay._store.tombstones import TombstoneFilter
from relay._util.files import write_all
from relay._util.platform import open_file, read_at, sync_directory
from relay._util.threads import create_lock

# Erasing a run copies each segment that has a part of it.
_MAX_SEGMENT_BYTES = 8 << 20
# Reading a run decompresses its frames, so they should be small. But each frame stores resent
# history again, so a frame also lasts for a multiple of its longest line.
_MIN_FRAME_CONTENT_BYTES = 1 << 20
_LONGEST_LINES_PER_FRAME = 400
_MAX_FRAME_BYTES = 4 << 20
_LOCK_TIMEOUT = 1.0


class StoreWriter:
    """Appends to a segment that no other writer has. Its runs are running until it is closed.

    It takes over a segment that an earlier writer closed, so short processes add no files. It is
    safe to use from several threads. A forked child must create its own. With `is_remote`, its
    runs are instead running for as long as they have recent events.
    """

    def __init__(self, directory: Path, *, is_remote: bool = False) -> None:
        self._directory = directory
        self._id = os.urandom(frames.WRITER_ID_BYTES).hex()
        self._header_id = frames.REMOTE_WRITER_ID if is_remote else self._id
        self._thread_lock = create_lock()
        self._tombstones = TombstoneFilter(directory)
        self._liveness_lock = make_lock(directory, f"{self._id}.writer")
        self._owner_lock: FileLock | None = None
        self._segment_name = ""
        self._segment_size = 0
        self._is_entry_synced = self._is_frame_open = False
        #: None if the open frame cannot be continued.
        self._encoder: frames.FrameEncoder | None = None
        self._frame_bytes = self._content_bytes = self._longest_line_bytes = 0
        self._join_store()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def frame_content_bytes(self) -> int:
        """The uncompressed size of the open frame, all of which an update of the index reads."""
        return self._content_bytes

    def write_lines(self, jsonl: bytes, sync: bool = False) -> int:
        """Append ATOF lines, and return how many were discarded because their run was erased.

        With `sync`, wait for the disk. After an `OSError`, the same lines can be written again.
        """
        jsonl += b"\n" * (jsonl[-1:] not in b"\n")
        with self._thread_lock:
            while jsonl:
                if not self._owner_lock:
                    self._acquire_segment()
                with contextlib.ExitStack() as stack:
                    if (descriptor := self._open_segment(stack)) is not None:
                        # Erasure relies on this check being made under the append lock.
                        kept_lines, discarded_count = self._tombstones.filter_lines(jsonl)
                        self._append_lines(descriptor, kept_lines, sync)
                        return discarded_count
                self._release_segment()
        return 0

    def close(self) -> None:
        with self._thread_lock:
            if self._owner_lock:
                with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                    if (descriptor := self._open_segment(stack)) is not None:
                        self._close_frame(descriptor)
                self._release_segment()
            self._liveness_lock.release(remove=True)

    def _join_store(self) -> None:
        create_store(self._directory)
        if not self._liveness_lock.path.exists():
            self._liveness_lock.release()
            self._liveness_lock = acquire_lock(self._directory, f"{self._id}.writer", _LOCK_TIMEOUT)

    def _acquire_segment(self) -> None:
        self._join_store()  # The directory may have been deleted.
        self._is_entry_synced = self._is_frame_open = False
        for name, file_stat in reversed(list_segments(self._directory).items()):
            if name != self._segment_name and file_stat.st_size < _MAX_SEGMENT_BYTES:
                lock = make_lock(self._directory, f"{name}.owner")
                if _has_trailer(self._directory / name, file_stat.st_size) and lock.acquire():
                    self._owner_lock, self._segment_name, self._segment_size = lock, name, -1
                    return
        name = make_segment_name()
        lock = acquire_lock(self._directory, f"{name}.owner", _LOCK_TIMEOUT)
        try:
            os.close(open_file(self._directory / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        except OSError:
            lock.release(remove=True)
            raise
        self._owner_lock, self._segment_name, self._segment_size = lock, name, 0

    def _release_segment(self) -> None:
        if lock := self._owner_lock:
            self._owner_lock = self._encoder = None
            lock.release(remove=True)

    def _open_segment(self, stack: contextlib.ExitStack) -> int | None:
        """Lock and open the segment until `stack` closes. Return None if it cannot be continued.

        It is opened for each append, because erasure replaces the file.
        """
        lock_name = f"{self._segment_name}.append"
        try:
            stack.enter_context(acquire_lock(self._directory, lock_name, _LOCK_TIMEOUT))
            descriptor = open_file(self._directory / self._segment_name, os.O_RDWR | os.O_APPEND)
        except FileNotFoundError, TimeoutError:
            return None
        stack.callback(os.close, descriptor)
        size = os.fstat(descriptor).st_size
        if _ends_with_trailer(descriptor, size):
            # If erasure closed the frame, the compressor's window has erased content.
            self._is_frame_open, self._encoder = False, None
        elif size != self._segment_size:
            return None
        self._segment_size = size
        return descriptor

    def _append_lines(self, descriptor: int, jsonl: bytes, sync: bool) -> None:
        was_frame_open = self._is_frame_open
        try:
            self._append_bytes(descriptor, self._compress_lines(jsonl), sync)
        except BaseException:
            self._is_frame_open, self._encoder = was_frame_open, None
            raise
        if self._segment_size >= _MAX_SEGMENT_BYTES and (
            self._is_frame_full() or self._content_bytes < 2 * _MIN_FRAME_CONTENT_BYTES
        ):
            with contextlib.suppress(OSError):
                self._close_frame(descriptor)
            self._release_segment()

    def _compress_lines(self, jsonl: bytes) -> bytes:
        output, stream = [], io.BytesIO(jsonl)
        while lines := stream.readlines(frames.CHUNK_BYTES):
            if self._encoder is None or self._is_frame_full():
                self._encoder = self._encoder or frames.FrameEncoder()
                output.append(LAST_BLOCK * self._is_frame_open)
                output.append(self._encoder.start_frame(self._header_id))
                self._is_frame_open = True
                self._frame_bytes = self._content_bytes = self._longest_line_bytes = 0
            content = b"".join(lines)
            output.append(self._encoder.encode_chunk(content))
            self._frame_bytes += len(output[-1])
            self._content_bytes += len(content)
            self._longest_line_bytes = max(self._longest_line_bytes, *map(len, lines))
        return b"".join(output)

    def _is_frame_full(self) -> bool:
        longest = self._longest_line_bytes
        return self._content_bytes >= max(
            _MIN_FRAME_CONTENT_BYTES, _LONGEST_LINES_PER_FRAME * longest
        ) or self._frame_bytes >= max(_MAX_FRAME_BYTES, 2 * longest)

    def _close_frame(self, descriptor: int) -> None:
        if self._is_frame_open or not self._segment_size:
            self._append_bytes(descriptor, LAST_BLOCK * self._is_frame_open + frames.TRAILER, False)

    def _append_bytes(self, descriptor: int, data: bytes, sync: bool) -> None:
        """Append all of `data`, or roll back the part that was written."""
        try:
            write_all(descriptor, data)
            if sync:
                os.fsync(descriptor)
                if not self._is_entry_synced:
                    sync_directory(self._directory)
                    self._is_entry_synced = True
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, self._segment_size)
            raise
        self._segment_size += len(data)


def _has_trailer(path: Path, size: int) -> bool:
    with contextlib.suppress(OSError), open(path, "r+b", opener=open_file) as file:
        return _ends_with_trailer(file.fileno(), size)
    return False


def _ends_with_trailer(descriptor: int, size: int) -> bool:
    offset = max(size - len(frames.TRAILER), 0)
    return read_at(descriptor, len(frames.TRAILER), offset) == frames.TRAILER
