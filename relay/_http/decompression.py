"""Decodes a body's ``Content-Encoding``, with a limit on the size of the output."""

import zlib
from collections.abc import Callable
from typing import Any
lazy from compression import zstd

lazy import brotli  # type: ignore[import-untyped]

from relay._util.errors import RelayError
from relay._values.converters import MAX_BYTES

# A response with many embeddings may exceed `MAX_BYTES`, but it compresses less than this.
_MAX_RATIO = 8
#: How much of a body that exceeds the limit is recorded.
PREFIX_BYTES = 64 << 10

#: Takes a chunk and a positive size. If its output has that size or more, it may be incomplete.
type _Decoder = Callable[[bytes, int], bytes]


class BodyTooLargeError(RelayError):
    """A decompressed body exceeds the limit. `prefix` is the start of the last chunk's output."""

    def __init__(self, max_bytes: int, prefix: bytes) -> None:
        #: Replaces the rest of the body in a record.
        self.marker = f"<cut: more than {max_bytes} bytes>"
        super().__init__(f"the decompressed body exceeds Relay's limit: {self.marker}")
        self.prefix = prefix


class Decompressor:
    """Decompresses one body to at most `max_bytes`, plus `max_ratio` times its compressed size."""

    def __init__(
        self, encoding: str | None, max_bytes: int = MAX_BYTES, max_ratio: int = _MAX_RATIO
    ) -> None:
        # The encodings are listed in the order in which they were applied.
        names = reversed((encoding or "").lower().split(","))
        self._decoders = [decoder for name in names if (decoder := _create_decoder(name.strip()))]
        self._max_bytes, self._max_ratio = max_bytes, max_ratio
        self._output_bytes = 0

    def decompress_chunk(self, chunk: bytes) -> bytes:
        """Return the output for the next `chunk`, or raise `BodyTooLargeError`."""
        self._max_bytes += self._max_ratio * len(chunk)
        for decode in self._decoders:
            chunk = decode(chunk, self._max_bytes - self._output_bytes + 1)
            self._output_bytes += len(chunk)
            if self._output_bytes > self._max_bytes:
                prefix = chunk[:PREFIX_BYTES] if decode is self._decoders[-1] else b""
                raise BodyTooLargeError(self._max_bytes, prefix)
        return chunk


def decompress_for_record(body: bytes, encoding: str | None) -> bytes:
    """Return the decompressed `body`, or if that is too large, its start and a marker."""
    try:
        return Decompressor(encoding).decompress_chunk(body)
    except BodyTooLargeError as error:
        return error.prefix + error.marker.encode()
    except Exception:
        return b""  # The client raises its own error for corrupt data.


def _create_decoder(name: str) -> _Decoder | None:
    match name:
        case "gzip" | "x-gzip" | "deflate":
            return _FrameDecoder(_create_zlib_decompressor).decode_chunk
        case "zstd":
            return _FrameDecoder(lambda _: zstd.ZstdDecompressor()).decode_chunk
        case "br":
            process = brotli.Decompressor().process
            return lambda chunk, max_bytes: process(chunk, output_buffer_limit=max_bytes)
    return None


def _create_zlib_decompressor(header: bytes) -> Any:
    """Detect the format from `header`, because servers label zlib and raw DEFLATE the same."""
    is_zlib = header[0] & 0x0F == 8 and int.from_bytes(header) % 31 == 0
    has_header = is_zlib or header == b"\x1f\x8b"
    return zlib.decompressobj(zlib.MAX_WBITS | 32 if has_header else -zlib.MAX_WBITS)


class _FrameDecoder:
    """Decompresses a body of several frames or gzip members, as a streaming server sends."""

    def __init__(self, create_frame_decompressor: Callable[[bytes], Any]) -> None:
        self._create_frame_decompressor = create_frame_decompressor
        self._frame_decompressor: Any = None
        self._pending_input = b""
        self._first_header = b""

    def decode_chunk(self, chunk: bytes, max_bytes: int) -> bytes:
        output, data = bytearray(), self._pending_input + chunk
        while len(data) >= (1 if self._frame_decompressor else 2) and len(output) < max_bytes:
            if not self._frame_decompressor:
                if self._first_header not in (b"", data[:2]):
                    break  # Clients ignore data after the last frame.
                self._first_header = data[:2]
                self._frame_decompressor = self._create_frame_decompressor(data[:2])
            output += self._frame_decompressor.decompress(data, max_bytes - len(output))
            data = self._frame_decompressor.unused_data
            if self._frame_decompressor.eof:
                self._frame_decompressor = None
        self._pending_input = data[:2]
        return output.take_bytes()
