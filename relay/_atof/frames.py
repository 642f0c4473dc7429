"""The byte layout of a store's segment: zstd frames, each after a header that names its writer.

A frame is found by its signature, so damage to one frame does not hide the following ones. The
signature contains NUL, which JSON cannot.
"""

import io
import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from compression.zstd import ZstdCompressor, ZstdDecompressor, ZstdError

from relay._atof.zstd import LAST_BLOCK, BlockReader, create_compressor, limit_window

WRITER_ID_BYTES = 8
#: The id in the frames of a collector, whose events come from processes on other machines.
REMOTE_WRITER_ID = "ff" * WRITER_ID_BYTES
_SIGNATURE = b"\x50\x2a\x4d\x18\x10\x00\x00\x00relay\x00F1"
#: The skippable frame at the end of a segment in which no frame is open.
TRAILER = b"\x50\x2a\x4d\x18\x08\x00\x00\x00relay\x00E1"
# Zstd's own checksum is only at the end of a frame, so it cannot protect an open one. Instead, each
# byte of a CRC-32 is in an RLE block that repeats it zero times, which adds nothing to the content.
_CHECKSUM_TEMPLATE = b"\x02\x00\x00%c" * 4
_CHECKSUM_BYTES = 16
_CHECKSUM_PATTERN = re.compile(b"(?s)" + _CHECKSUM_TEMPLATE.replace(b"%c", b"."))
# Earlier versions wrote only this skippable frame with a CRC-32, after a closed frame.
_LEGACY_CHECKSUM_SIGNATURE = b"\x50\x2a\x4d\x18\x0c\x00\x00\x00relay\x00C1"
#: The content after which a writer adds a checksum, if a batch does not end sooner.
CHUNK_BYTES = 1 << 18
# Each call releases the GIL, but a larger buffer is slower to allocate.
_BYTES_PER_DECOMPRESSION = 1 << 18
_LINES_PER_READ = 16


class FrameEncoder:
    """Compresses one frame. `LAST_BLOCK` closes it, so any process can do that."""

    def __init__(self) -> None:
        self._compressor = create_compressor()
        self._crc32 = 0

    def start_frame(self, writer_id: str) -> bytes:
        """Reset the compressor, and return the header of a new frame."""
        if self._compressor.last_mode != ZstdCompressor.FLUSH_FRAME:
            self._compressor.flush()
        header = _SIGNATURE + bytes.fromhex(writer_id) if writer_id else b""
        self._crc32 = zlib.crc32(header)
        return header

    def encode_chunk(self, jsonl: bytes | bytearray) -> bytes:
        """Return the blocks of `jsonl`, followed by the checksum of the frame up to their end."""
        blocks = self._compressor.compress(jsonl, ZstdCompressor.FLUSH_BLOCK)
        checksum = _encode_checksum(crc32 := zlib.crc32(blocks, self._crc32))
        self._crc32 = zlib.crc32(checksum, crc32)
        return blocks + checksum


def _encode_checksum(crc32: int) -> bytes:
    return _CHECKSUM_TEMPLATE % tuple(crc32.to_bytes(4, "little"))


def get_writer_id(frame: bytes) -> str:
    """Return the id in the header of `frame`, or "" if another program wrote it."""
    has_header = frame.startswith(_SIGNATURE)
    return frame[len(_SIGNATURE) : len(_SIGNATURE) + WRITER_ID_BYTES].hex() if has_header else ""


def split_frames(segment: bytes, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the bytes, header included, of each frame from `offset`."""
    while offset < len(segment):
        end = segment.find(_SIGNATURE, offset + 1)
        end = end if end >= 0 else len(segment)
        yield offset, segment[offset:end]
        offset = end


def iter_lines(
    frame: bytes, on_damage: Callable[[], object] = lambda: None, max_bytes: int = 1 << 31
) -> Iterator[bytes]:
    """Yield the lines of `frame` up to any truncation or corruption, which calls `on_damage`.

    The caller must not read the lines after the first `max_bytes`.
    """
    chunks: list[bytes] = []
    try:
        # An ordinary log may follow a trailer, if files were concatenated.
        parts = (_iter_content(part, max_bytes) for part in frame.split(TRAILER))
        for content in itertools.chain.from_iterable(parts):
            lines = io.BytesIO(content).readlines()
            partial_line = None if content.endswith(b"\n") else lines.pop()
            if lines and chunks:
                lines[0], chunks = b"".join((*chunks, lines[0])), []
            if partial_line:
                chunks.append(partial_line)
            yield from lines
    except EOFError, ZstdError:
        on_damage()
    if chunks:
        on_damage()


def _iter_content(frame: bytes, max_bytes: int) -> Iterator[bytes]:
    """Decompress `frame` up to its last correct checksum. Raises `ZstdError` if more follows."""
    blocks = frame.removesuffix(LAST_BLOCK)
    if (verified_size := _find_verified_size(blocks)) is None:
        yield from _iter_legacy_content(frame)
        return
    header_size = len(_SIGNATURE) + WRITER_ID_BYTES if get_writer_id(frame) else 0
    compressed = blocks[header_size:verified_size]
    compressed = limit_window(compressed, max_bytes + 2 * _BYTES_PER_DECOMPRESSION)
    decompressor = ZstdDecompressor()
    while content := decompressor.decompress(compressed, _BYTES_PER_DECOMPRESSION):
        compressed = b""
        yield content
    if verified_size < len(blocks):
        raise ZstdError("the frame does not end with its checksum")


def _find_verified_size(blocks: bytes) -> int | None:
    """Return the end of the last correct checksum, 0 if none is correct, or None without any."""
    if blocks.endswith(_encode_checksum(zlib.crc32(blocks[:-_CHECKSUM_BYTES]))):
        return len(blocks)
    crc32, offset, verified_size = 0, 0, None
    for match in _CHECKSUM_PATTERN.finditer(blocks):
        crc32, offset = zlib.crc32(blocks[offset : match.start()], crc32), match.start()
        verified_size = match.end() if match[0] == _encode_checksum(crc32) else verified_size or 0
    return verified_size


def _iter_legacy_content(frame: bytes) -> Iterator[bytes]:
    """Decompress a frame of an earlier version or another program, or a truncated first batch."""
    blocks, signature, suffix = frame.partition(_LEGACY_CHECKSUM_SIGNATURE)
    if signature and not zlib.crc32(blocks).to_bytes(4, "little").startswith(suffix[:4]):
        raise ZstdError("the frame does not match its checksum")
    reader = BlockReader(io.BufferedReader(io.BytesIO(frame)))
    while content := reader.read1(-1):
        yield content


class SegmentReader:
    """Reads a segment as a log. It reports damage last, so that the other frames are read."""

    def __init__(self, segment: bytes) -> None:
        self._damaged_offsets: list[int] = []
        self._lines = itertools.chain.from_iterable(
            itertools.starmap(self._read_frame, split_frames(segment))
        )

    def _read_frame(self, offset: int, frame: bytes) -> Iterator[bytes]:
        return iter_lines(frame, lambda: self._damaged_offsets.append(offset))

    def read1(self, size: int) -> bytes:
        content = b"".join(itertools.islice(self._lines, _LINES_PER_READ))
        if not content and self._damaged_offsets:
            offsets = ", ".join(map(str, dict.fromkeys(self._damaged_offsets)))
            raise ZstdError(f"the frame at byte {offsets} has events that cannot be read")
        return content
