"""A log in standard zstd, with a window long enough to store resent history once.

One frame stays open, and each batch ends on a block boundary, so the file can be read up to its
last batch at any time. A writer that finds another writer's frame open closes it and starts a new
one.
"""

import contextlib
import os
from compression.zstd import ZstdCompressor, ZstdError
from pathlib import Path

from relay._atof.zstd import LAST_BLOCK, MAGIC, MAX_HEADER_BYTES, FrameParser, create_compressor
from relay._subscribers.log_file import LogFile
from relay._util.files import write_all
from relay._util.platform import lock_log, read_at


class ZstdLogFile(LogFile):
    _requires_lock = True

    def __init__(self, path: Path, *, fsync: bool = False) -> None:
        super().__init__(path, fsync=fsync)
        try:
            if not MAGIC.startswith(header := read_at(self._descriptor, 4, 0)):
                FrameParser().get_header_size(header.ljust(4))
        except ZstdError:
            self.close()
            raise ValueError(f"{path} exists and is not a zstd file") from None

    def _open_file(self) -> None:
        super()._open_file()
        self._compressor: ZstdCompressor | None = None
        self._last_bytes = b""

    def finalize_and_close(self) -> None:
        if self._compressor and self._descriptor >= 0:
            with contextlib.suppress(OSError), lock_log(self._descriptor, self.path):
                if (
                    os.fstat(self._descriptor).st_size == self._end_offset
                    and self._is_tail_intact()
                ):
                    write_all(self._descriptor, LAST_BLOCK)
        self.close()

    def _encode_lines(self, jsonl: bytes, file_size: int) -> bytes:
        terminator = b""
        # The size is not sufficient: a truncated file may have grown back to the same size.
        owns_frame = self._compressor is not None and self._is_tail_intact()
        if self._compressor is None or not owns_frame or file_size != self._end_offset:
            valid_size, is_in_frame = self._find_last_block(
                self._end_offset if owns_frame else 0, file_size
            )
            if valid_size < file_size:
                os.ftruncate(self._descriptor, valid_size)
            self._end_offset = valid_size
            if is_in_frame:
                # Close the open frame. Its writer may have been killed in the middle of a line, so
                # begin with a newline unless the last line is known to be complete.
                terminator = LAST_BLOCK
                jsonl = b"\n" * (valid_size < file_size or not owns_frame) + jsonl
            self._compressor = create_compressor()
        data = terminator + self._compressor.compress(jsonl, ZstdCompressor.FLUSH_BLOCK)
        self._last_bytes = data[-64:]
        return data

    def _is_tail_intact(self) -> bool:
        """Whether the last bytes that this writer appended are unchanged in the file."""
        size = len(self._last_bytes)
        offset = self._end_offset - size
        return self._end_offset > 0 and read_at(self._descriptor, size, offset) == self._last_bytes

    def _find_last_block(self, offset: int, file_size: int) -> tuple[int, bool]:
        """Return the end offset of the last complete block, and whether a frame is open there.

        `offset` is 0, or a block boundary inside a frame that this writer started.
        """
        parser = FrameParser(is_in_frame=offset > 0)
        is_in_frame, can_end = parser.is_in_frame, True
        while header := read_at(self._descriptor, MAX_HEADER_BYTES, offset):
            try:
                if len(header) < parser.get_header_size(header):
                    break
                next_offset = offset + parser.consume_header(header)
            except ZstdError:
                raise OSError(
                    f"{self.path} is corrupt at byte {offset}; move or delete it"
                ) from None
            if next_offset > file_size:
                break
            offset, is_in_frame, can_end = next_offset, parser.is_in_frame, parser.can_end
        if not can_end:
            raise OSError(f"{self.path} was truncated by another program; move or delete it")
        return offset, is_in_frame
