"""Splits a log into one line per event, whether it is JSON Lines, indented JSON or a JSON array."""

import io
import itertools
import json
import re
from collections.abc import Callable, Iterator

from ahocorasick_rs import BytesAhoCorasick, MatchKind

from relay._atof.problems import LogError

type BlockRedactor = Callable[[bytes], bytes]

MAX_LINE_BYTES = 256 << 20
#: Replaces a line that is longer than `MAX_LINE_BYTES`. It is not valid JSON.
OVERSIZED_LINE = b"<oversized line>"

_BLOCK_BYTES = 1 << 18
# A compressed file can expand 30,000 times, so these limits bound the time spent on skipping.
_MAX_OVERSIZED_BYTES = 4 << 30
_MAX_PADDING_BYTES = 256 << 20
_MAX_SEPARATOR_BYTES = 80
# Between events: whitespace, an array's punctuation, the record separator of `jq --seq`, the
# byte-order marks of concatenated files, and the NULs that copy-and-truncate rotation leaves.
_SEPARATORS = re.compile(r"(?:[ \t\r\n\[\],\x1e\x1a\0]++|\xef\xbb\xbf)*+")
# An indented object up to its closing brace, or else the remainder of the line.
_INVALID_TEXT = re.compile(r"\{\r?(?=\n([ \t]+))(?:\n\1.*)++(?:\n[ \t]*\})?|.*")
# This search is vectorised, and ten times faster than ``in``.
_find_concatenated_objects = BytesAhoCorasick(
    [b'}{"'], matchkind=MatchKind.LeftmostFirst
).find_matches_as_indexes
_CLOSING_BRACKETS = (b"}", b"]")
_DECODER = json.JSONDecoder(parse_int=len)  # `int` would raise for more than 4,300 digits.


class LineSplitter:
    """Splits one file. `redact_block` transforms the lines, several at a time.

    If `is_followed`, a read may block indefinitely, so each complete event is yielded before it.
    """

    def __init__(
        self,
        file: io.BufferedReader,
        redact_block: BlockRedactor | None = None,
        *,
        is_followed: bool = False,
    ) -> None:
        #: Whether any event so far was not on a line of its own.
        self.is_reformatted = False
        self._file = file
        self._redact_block = redact_block
        self._is_followed = is_followed
        self._line_number = 1
        self._padding_bytes = 0
        # The start of an object whose end has not been read, and the size at which to parse again.
        self._pending = bytearray()
        self._retry_size = 0

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        """Yield each event or invalid text as one line, with the line number where it begins."""
        return itertools.chain.from_iterable(self._iter_batches())

    def _iter_batches(self) -> Iterator[Iterator[tuple[int, bytes]]]:
        for block in _read_blocks(self._file, is_followed=self._is_followed):
            if not self._pending and not _find_concatenated_objects(block):
                lines = list(itertools.takewhile(_is_object_line, io.BytesIO(block)))
                size = sum(map(len, lines))
                yield enumerate(self._redact_lines(lines, block[:size]), self._line_number)
                self._line_number += len(lines)
                block = block[size:]
            self._pending += block
            may_be_last = self._is_followed and block.rstrip().endswith(_CLOSING_BRACKETS)
            if self._pending and (may_be_last or len(self._pending) >= self._retry_size):
                yield self._split_pending(is_final=len(self._pending) > MAX_LINE_BYTES)
        yield self._split_pending(is_final=True)

    def _redact_lines(self, lines: list[bytes], block: bytes) -> list[bytes]:
        redacted = self._redact_block(block) if self._redact_block and block else block
        return lines if redacted is block else io.BytesIO(redacted).readlines()

    def _split_pending(self, *, is_final: bool) -> Iterator[tuple[int, bytes]]:
        """Consume the pending bytes, except an incomplete object at their end if not `is_final`."""
        # Latin-1 maps each byte to one character, so offsets agree and no input is rejected.
        text, end = self._pending.decode("latin-1"), 0
        line_numbers, lines = [], []
        while True:
            start = _find_match_end(_SEPARATORS, text, end)
            self._skip_separators(text[end:start])
            if (end := _find_value_end(text, start, is_final=is_final)) == start:
                break
            parts = text[start:end].encode("latin-1").split(b"\n")
            line_numbers.append(self._line_number)
            lines.append(b"".join(map(bytes.strip, parts)) + b"\n")
            self._line_number += len(parts) - 1
            self.is_reformatted |= text[end - 1] == "}" and (
                len(parts) > 1 or text.startswith((",", "]", "{"), end)
            )
        del self._pending[:start]
        # Doubling the size between attempts keeps the time linear for a large object.
        self._retry_size = 2 * len(self._pending) if len(self._pending) > _BLOCK_BYTES else 0
        return zip(line_numbers, self._redact_lines(lines, b"".join(lines)), strict=True)

    def _skip_separators(self, separators: str) -> None:
        self._line_number += separators.count("\n")
        self._padding_bytes += max(len(separators) - _MAX_SEPARATOR_BYTES, 0)
        if self._padding_bytes > _MAX_PADDING_BYTES:
            raise LogError(f"blank lines exceed the limit of {_MAX_PADDING_BYTES >> 20} MiB")


def _read_blocks(file: io.BufferedReader, *, is_followed: bool) -> Iterator[bytes]:
    """Yield blocks of complete lines, with each oversized line replaced by `OVERSIZED_LINE`.

    If `is_followed`, a block may also end after a closing bracket, since no newline need follow.
    """
    partial_line: list[bytes] = []
    size = oversized_bytes = 0
    while block := file.read1(_BLOCK_BYTES):
        start = block.find(b"\n") if b"\n" in block else len(block)
        partial_line.append(block[:start])
        if (size := size + start) > MAX_LINE_BYTES:
            partial_line = [OVERSIZED_LINE]
            if (oversized_bytes := oversized_bytes + start) > _MAX_OVERSIZED_BYTES:
                limit = f"{_MAX_OVERSIZED_BYTES >> 30} GiB"
                raise LogError(f"oversized lines exceed the limit of {limit}")
        if end := block.rfind(b"\n") + 1:
            yield b"".join([*partial_line, memoryview(block)[start:end]])
            partial_line, size = [block[end:]], len(block) - end
        if is_followed and partial_line[-1].endswith(_CLOSING_BRACKETS):
            partial_line = [b"".join(partial_line)]
            if not _ends_inside_string(partial_line[0]):
                yield partial_line.pop()
    yield b"".join(partial_line)


def _ends_inside_string(line: bytes) -> bool:
    return line.replace(rb"\\", b"").replace(rb"\"", b"").count(b'"') % 2 == 1


def _is_object_line(line: bytes) -> bool:
    return line.startswith(b'{"') and line.endswith((b"}\n", b"}\r\n"))


def _find_value_end(text: str, start: int, *, is_final: bool) -> int:
    """Return the end of the object or invalid text at `start`, or `start` if more is needed."""
    if text.startswith("{", start):
        try:
            return _DECODER.raw_decode(text, start)[1]
        except json.JSONDecodeError as error:
            # `text` ends after a newline or a bracket, so its last token is complete.
            if error.pos == len(text) and not is_final:
                return start
        except RecursionError:
            pass
    return _find_match_end(_INVALID_TEXT, text, start)


def _find_match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    return match.end() if (match := pattern.match(text, start)) else start
