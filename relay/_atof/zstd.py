"""Parses the frames and blocks of a zstd file (RFC 8878), and detects truncation."""

import io
from compression.zstd import (
    CompressionParameter,
    DecompressionParameter,
    ZstdCompressor,
    ZstdDecompressor,
    ZstdError,
)

MAGIC = b"\x28\xb5\x2f\xfd"
#: An empty raw block with the "last" bit set. It closes any frame that declares no checksum.
LAST_BLOCK = b"\x01\x00\x00"
#: The maximum size of a frame or block header.
MAX_HEADER_BYTES = 18

_SKIPPABLE_MAGIC = b"\x2a\x4d\x18"
_RLE_BLOCK_TYPE = 1
_CHECKSUM_FLAG = 0x04
_CONTENT_SIZE_FLAGS = 0xE0
_MAX_BLOCK_BYTES = 128 << 10
# Accept the largest window, which `zstd --long=31` uses.
_DECOMPRESSION_OPTIONS: dict[int, int] = {DecompressionParameter.window_log_max: 31}


def create_compressor() -> ZstdCompressor:
    """Return a compressor for a log, whose window is long enough to store resent history once."""
    return ZstdCompressor(
        options={
            CompressionParameter.compression_level: 3,
            CompressionParameter.window_log: 25,
            CompressionParameter.enable_long_distance_matching: True,
            CompressionParameter.checksum_flag: False,
        }
    )


def limit_window(frame: bytes, content_bytes: int) -> bytes:
    """Declare a window for only the first `content_bytes`, in a frame of `create_compressor`.

    The allocator maps new pages for each full window, which doubles the time to decompress.
    """
    window_descriptor = bytes([min(content_bytes.bit_length() - 10, 31) << 3])
    header = MAGIC + b"\0"
    return header + min(frame[5:6], window_descriptor) + frame[6:] if frame[:5] == header else frame


class FrameParser:
    """Tracks the position in a zstd file's structure, from one header to the next."""

    def __init__(self, *, is_in_frame: bool = False) -> None:
        #: Whether the next header is a block header rather than a frame header.
        self.is_in_frame = is_in_frame
        self._frame_descriptor = 0

    @property
    def can_end(self) -> bool:
        """Whether a file may validly end at this position.

        A log that Relay is writing ends in an open frame that declares neither a size nor a
        checksum.
        """
        return not (
            self.is_in_frame and self._frame_descriptor & (_CHECKSUM_FLAG | _CONTENT_SIZE_FLAGS)
        )

    def get_header_size(self, header: bytes) -> int:
        """Return the size of the header with the prefix `header`, or the bytes needed to tell."""
        if self.is_in_frame:
            return 3
        if header[1:4] == _SKIPPABLE_MAGIC:
            return 8
        if len(header) >= 4 and not header.startswith(MAGIC):
            raise ZstdError("invalid frame magic number")
        if len(header) < 5:
            return 5
        # After the magic number and the descriptor come three optional fields.
        descriptor = header[4]
        is_single_segment = descriptor >> 5 & 1
        window_bytes = 1 - is_single_segment
        dictionary_id_bytes = (0, 1, 2, 4)[descriptor & 3]
        content_size_bytes = (is_single_segment, 2, 4, 8)[descriptor >> 6]
        return 5 + window_bytes + dictionary_id_bytes + content_size_bytes

    def consume_header(self, header: bytes) -> int:
        """Process a complete header, and return the distance from its start to the next one."""
        if self.is_in_frame:
            block_header = int.from_bytes(header[:3], "little")
            self.is_in_frame = not block_header & 1
            checksum_size = 0 if self.is_in_frame else self._frame_descriptor & _CHECKSUM_FLAG
            data_size = 1 if block_header >> 1 & 3 == _RLE_BLOCK_TYPE else block_header >> 3
            return 3 + data_size + checksum_size
        if header[1:4] == _SKIPPABLE_MAGIC:
            return 8 + int.from_bytes(header[4:8], "little")
        size = self.get_header_size(header)
        self.is_in_frame, self._frame_descriptor = True, header[4]
        return size


class BlockReader:
    """Decompresses one block at a time, which bounds memory for any compression ratio.

    A decompressor's `max_length` would bound it too, but cannot detect an open frame that is
    truncated inside a block, and discards valid output when it raises for a corrupt block.
    """

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self._parser = FrameParser()
        self._decompressor = ZstdDecompressor(options=_DECOMPRESSION_OPTIONS)
        self._remaining_bytes = 0

    def read1(self, size: int) -> bytes:
        """Return some content, or b"" at the end. Raises `EOFError` if the file is truncated."""
        while compressed := self._read_chunk():
            if self._decompressor.eof:  # A decompressor reads only one frame.
                self._decompressor = ZstdDecompressor(options=_DECOMPRESSION_OPTIONS)
            if content := self._decompressor.decompress(compressed):
                return content
        if self._remaining_bytes or not self._parser.can_end:
            raise EOFError("the file ends in the middle of a frame")
        return b""

    def _read_chunk(self) -> bytes:
        """Read the next header, or part of the data after one. Returns b"" at the end."""
        if self._remaining_bytes:
            chunk = self._file.read1(min(self._remaining_bytes, _MAX_BLOCK_BYTES))
            self._remaining_bytes -= len(chunk)
            return chunk
        header = b""
        while (missing_bytes := self._parser.get_header_size(header) - len(header)) > 0:
            if not (chunk := self._file.read(missing_bytes)):
                self._remaining_bytes = missing_bytes if header else 0
                return b""
            header += chunk
        self._remaining_bytes = self._parser.consume_header(header) - len(header)
        return header
