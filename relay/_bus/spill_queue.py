"""A queue of event batches in temporary files."""

import struct
import tempfile
from collections import deque
from typing import IO

_SEGMENT_BYTES = 32 << 20
# The header of an entry: its size in bytes, and its event count.
_HEADER = struct.Struct("<QI")


class _Segment:
    def __init__(self) -> None:
        # Mode 0600 and already unlinked. Unbuffered, so that a fork has nothing to write twice.
        self.file: IO[bytes] = tempfile.TemporaryFile(buffering=0, prefix="relay-")  # noqa: SIM115
        self.write_offset = self.read_offset = 0


class SpillQueue:
    """Stores batches in segments, so that disk space is freed as they are read."""

    def __init__(self) -> None:
        self.size = 0
        self._segments: deque[_Segment] = deque()

    def append_batch(self, jsonl: bytes, event_count: int) -> None:
        if not self._segments or self._segments[-1].write_offset >= _SEGMENT_BYTES:
            self._segments.append(_Segment())
        segment = self._segments[-1]
        segment.file.seek(segment.write_offset)
        for pending in (memoryview(_HEADER.pack(len(jsonl), event_count)), memoryview(jsonl)):
            while pending:
                pending = pending[segment.file.write(pending) :]
        segment.write_offset = segment.file.tell()
        self.size += len(jsonl)

    def read_header(self) -> tuple[int, int]:
        """Return the size in bytes and the event count of the oldest batch."""
        segment = self._segments[0]
        segment.file.seek(segment.read_offset)
        return _HEADER.unpack(segment.file.read(_HEADER.size))

    def pop_batch(self) -> bytes:
        """Remove and return the oldest batch. It is removed even if reading it raises."""
        segment = self._segments[0]
        size, _ = self.read_header()
        segment.read_offset += _HEADER.size + size
        self.size -= size
        try:
            return segment.file.read(size)
        finally:
            if segment.read_offset == segment.write_offset:
                self._segments.popleft().file.close()

    def close(self) -> None:
        while self._segments:
            self._segments.pop().file.close()
