"""Parses and encodes the JSON of a body, and splits a stream into its documents."""

import base64
import codecs
import json
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson

from relay._atof.text import repair_json
from relay._util.dicts import omit_keys
from relay._values.snapshot import take_snapshot

#: Represents the ``[DONE]`` event that ends some streams of server-sent events.
END_OF_STREAM = sentinel("END_OF_STREAM")
#: Represents an event that is not JSON, or that has an incorrect checksum.
INVALID_EVENT = sentinel("INVALID_EVENT")
_CARRIAGE_RETURN = ord("\r")  # A search for an int is several times faster than one for bytes.
# The value size of each header type in an AWS event. Types 6 and 7 have a length prefix.
_AWS_HEADER_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
_NUMBER_MARKER = re.compile(
    rb'"<(?<!\\"<)(?:not finite: (nan|-?inf)|integer beyond 64 bits: (-?\d+))>"(?!:)'
)
_LARGE_INTEGER = re.compile(rb"[:,\[]\s*-?(\d{19,})(?=\s*[,\]}])")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


def parse_json(text: bytes) -> Any:
    """Parse `text`, or raise `ValueError`.

    This falls back to `json` because orjson rejects NaN and lone surrogates, which programs send.
    """
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return json.loads(text)


def parse_body(text: bytes, loads: Callable[[bytes], Any] = orjson.loads) -> tuple[bytes, Any]:
    """Return `text` as standard JSON, which a log can embed, and its value. Raises `ValueError`."""
    try:
        # It is parsed at the depth that it has in an event, since orjson limits the nesting.
        (value,) = loads(b'{"data":%b}' % text).values()
    except orjson.JSONDecodeError:
        try:
            text = take_snapshot(json.loads(repair_json(json.dumps(json.loads(text)).encode())))
        except RecursionError as error:
            raise ValueError("the JSON body is nested too deeply") from error
        value = orjson.loads(text)
    return text, value


def encode_body(value: object, large_integers: Iterable[str] = ()) -> bytes:
    """Encode `value` with its original numbers, in place of markers and rounded integers."""
    body = _NUMBER_MARKER.sub(
        lambda match: match[2] or json.dumps(float(match[1])).encode(), take_snapshot(value)
    )
    for digits in filter(str.isdecimal, large_integers):
        pattern = rb"(?<=[:,\[-])%b(?=[,\]}])" % re.escape(take_snapshot(float(digits)))
        body = re.sub(pattern, digits.encode(), body, count=1)
    return body


def find_large_integers(text: bytes) -> list[str]:
    """Return the digits of each integer in the JSON `text` that orjson may round to a float."""
    if b"0" * 19 not in text.translate(_DIGITS_TO_ZERO):  # This is faster than the pattern.
        return []
    return [digits.decode() for digits in _LARGE_INTEGER.findall(text)]


def _parse_event(text: bytes) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return INVALID_EVENT


class StreamSplitter:
    """Splits a streamed body into JSON documents.

    It detects the format from the first byte, because servers send incorrect ``Content-Type``.
    """

    def __init__(self) -> None:
        self._buffer: list[bytes] = []
        self._parse_chunk: Callable[[bytes], Iterator[Any]] | None = None
        self._missing_byte_count = 0
        self._ends_with_carriage_return = False
        #: Whether the body was detected to be a stream, as opposed to a single document.
        self.is_stream = False
        #: The framing, once detected: ``sse``, ``aws``, ``aws_chunks``, ``jsonl`` or ``array``.
        self.format: str | None = None
        self._name_line = b""
        self._stray_lines: list[bytes] = []

    def get_event_name(self) -> str | None:
        """Return the name of the event whose document was yielded last."""
        return self._name_line[6:].strip().decode(errors="replace") or None

    def feed_bytes(self, chunk: bytes) -> Iterator[Any]:
        if self._parse_chunk is None and (first_byte := chunk.lstrip(b" \r\n\t\xef\xbb\xbf")[:1]):
            self.format, self._parse_chunk = {
                b"\0": ("aws", self._parse_aws_events),
                b"{": ("jsonl", self._parse_json_lines),
                b"[": ("array", self._defer_parsing),
            }.get(first_byte, ("sse", self._parse_server_sent_events))
            chunk = b"".join([*self._buffer, chunk]).removeprefix(codecs.BOM_UTF8)
            self._buffer = []
        if self.format == "sse":
            return self._parse_server_sent_events(chunk)
        self._buffer.append(chunk)
        return self._parse_chunk(chunk) if self._parse_chunk else iter(())

    def flush_documents(self) -> Iterator[Any]:
        if self.format == "sse":
            yield from self.feed_bytes(b"\n\n")
            if self._stray_lines and self.is_stream:  # Gemini sends an error as a bare document.
                yield parse_json(b"".join(self._stray_lines))
        elif self.format in ("jsonl", "array") and (remainder := b"".join(self._buffer).strip()):
            document = _parse_event(remainder) if self.is_stream else parse_json(remainder)
            self.is_stream |= type(document) is list
            yield from document if type(document) is list else [document]

    def _normalize_line_endings(self, chunk: bytes) -> bytes:
        """Replace CR and CRLF by LF. A CRLF may be split between two chunks."""
        if not chunk:
            return chunk
        text = chunk.removeprefix(b"\n") if self._ends_with_carriage_return else chunk
        self._ends_with_carriage_return = chunk.endswith(b"\r")
        return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _parse_server_sent_events(self, chunk: bytes) -> Iterator[Any]:
        if self._ends_with_carriage_return or _CARRIAGE_RETURN in chunk:
            chunk = self._normalize_line_endings(chunk)
        if self._buffer:
            self._buffer.append(chunk)
            if b"\n" not in chunk:
                return
            chunk, self._buffer = b"".join(self._buffer), []
        blocks = chunk.split(b"\n\n")
        if remainder := blocks.pop():
            self._buffer.append(remainder)
        for block in blocks:
            # Most events are one line of data, with the same name as the previous event.
            name_line, _, text = block.partition(b"data:")
            if name_line == self._name_line and self.is_stream:
                try:
                    yield orjson.loads(text)
                    continue
                except ValueError:
                    pass
            yield from self._parse_event_lines(block.split(b"\n"))

    def _parse_event_lines(self, lines: list[bytes]) -> Iterator[Any]:
        name_line, data_lines = b"", []
        for line in (*lines, b""):
            if line.startswith(b"data:"):
                data_lines.append(line[5:])
            elif line.startswith(b"event:"):
                name_line = line + b"\n"
            elif line.strip():
                if self._stray_lines or line.startswith(b"{"):
                    self._stray_lines.append(line)
            elif data_lines:
                self.is_stream, self._name_line = True, name_line
                text, name_line, data_lines = b"\n".join(data_lines), b"", []
                yield END_OF_STREAM if text.strip() == b"[DONE]" else _parse_event(text)

    def _parse_json_lines(self, chunk: bytes) -> Iterator[Any]:
        if b"\n" not in chunk:
            return
        *lines, remainder = b"".join(self._buffer).split(b"\n")
        self._buffer = [remainder]
        if not self.is_stream and b'"done"' not in lines[0]:
            self._buffer[:0] = [b"\n".join(lines), b"\n"]  # A single multi-line document.
            self._parse_chunk = self._defer_parsing
        else:
            self.is_stream = True
            yield from map(_parse_event, filter(bytes.strip, lines))

    def _defer_parsing(self, chunk: bytes) -> Iterator[Any]:
        return iter(())

    def _parse_aws_events(self, chunk: bytes) -> Iterator[Any]:
        self.is_stream = True
        self._missing_byte_count -= len(chunk)
        if self._missing_byte_count > 0:
            return
        data, start = b"".join(self._buffer), 0
        while len(data) - start >= 12:
            size, headers_size = struct.unpack_from(">II", data, start)
            if (missing_byte_count := start + max(size, 16) - len(data)) > 0:
                self._missing_byte_count = missing_byte_count
                break
            end = start + max(size, 16)
            if zlib.crc32(data[start : end - 4]).to_bytes(4) != data[end - 4 : end]:
                start, self._name_line = end, b"event:invalid"
                yield INVALID_EVENT
                continue
            body_start = start + 12 + headers_size
            headers = _parse_aws_headers(data[start + 12 : body_start])
            payload = parse_json(data[body_start : end - 4] or b"{}")
            start = end
            message_type = headers.get(":message-type", "event")
            self._name_line = b"" if message_type == "event" else f"event:{message_type}".encode()
            event_type = headers.get(":event-type") or headers.get(":exception-type")
            if event_type == "chunk":
                self.format = "aws_chunks"
                yield parse_json(base64.b64decode(payload["bytes"]))
            elif event_type:
                yield {event_type: omit_keys(payload, "p")}  # "p" is random padding.
            else:
                error = {key: headers.get(f":error-{key}", "") for key in ("code", "message")}
                yield {"errorException": error | payload}
        self._buffer = [data[start:]]


def _parse_aws_headers(data: bytes) -> dict[str, str]:
    headers, offset = {}, 0
    while offset < len(data):
        name_end = offset + 1 + data[offset]
        name, value_type, offset = data[offset + 1 : name_end], data[name_end], name_end + 1
        if (size := _AWS_HEADER_SIZES.get(value_type)) is None:
            size, offset = int.from_bytes(data[offset : offset + 2]), offset + 2
            headers[name.decode()] = data[offset : offset + size].decode(errors="replace")
        offset += size
    return headers
