"""Navigates encoded JSON without parsing it, so that it can be edited in place."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from relay._redaction.patterns import compile_lazily

_MAX_BACKSLASH_RUN = 256
_has_incomplete_escape = compile_lazily(rb"\\(?:u[0-9a-fA-F]{0,3})?\Z").search
_match_colon = compile_lazily(rb"\s*:\s*").match
_match_number = compile_lazily(rb"-?\d[\d.eE+-]*").match
_find_tokens = compile_lazily(rb'"[^"]*"?|[\[\]{}]').finditer
_search_token = compile_lazily(rb'"[^"]*"?|[\[\]{}]').search
_find_brackets = compile_lazily(rb"[\[\]{}]").finditer
_match_item = compile_lazily(
    rb'[\s,]*+(?:"(?P<key>[^"]*+)"\s*+:\s*+)?+(?P<value>["\[{]|[^\s,\]}"\[{]++)'
).match
_MAX_PRECEDING_STRINGS = 200
# Neither quote of such a key is escaped, so it identifies a string without reading from the start.
_search_key = compile_lazily(rb'"(?<=[{, ]")\w++"(?=:)').search
_MIN_KEY_SEARCH_BYTES, _MAX_KEY_SEARCH_BYTES = 256, 2048
# Skips the quotes that follow exactly one or three backslashes, which are most of the escaped ones.
_find_quotes = compile_lazily(rb'"(?<![^\\]\\")(?<![^\\]\\\\\\")').finditer


class Token(NamedTuple):
    """A value's start and end offsets. For a string, they include its quotes."""

    start: int
    end: int


def mask_escapes(raw: bytes) -> bytes:
    """Blank the escaped quotes and backslashes in `raw`, so that every quote bounds a string."""
    return raw.replace(b"\\\\", b"__").replace(b'\\"', b"__")


class JsonText:
    """An encoded JSON document, which may be truncated.

    Locating a string reads only the text near it. Reading arrays and objects requires `masked`.
    """

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self._last_string = Token(0, 0)
        #: The end offset of each array and object that has been read, by its start offset.
        self._container_ends: dict[int, int] = {}

    @functools.cached_property
    def masked(self) -> bytes:
        return mask_escapes(self.raw)

    def get_content(self, string: Token) -> bytes:
        """Return the bytes between the quotes of `string`, still escaped."""
        return self.raw[string.start + 1 : string.end - self.is_closed(string)]

    def is_closed(self, string: Token) -> bool:
        start, end = string
        return end - start > 1 and self.raw[end - 1] == ord('"') and not self._is_escaped(end - 1)

    def _is_escaped(self, quote: int) -> bool:
        start = quote
        while start and self.raw[start - 1] == ord("\\"):
            start -= 1
        return (quote - start) % 2 == 1

    def is_inside_escape(self, position: int) -> bool:
        preceding = self.raw[max(position - _MAX_BACKSLASH_RUN, 0) : position]
        return bool(_has_incomplete_escape(preceding.replace(b"\\\\", b"")))

    def find_string_at(self, position: int) -> Token | None:
        """Return the string that contains `position`, or else the last one before it."""
        if position < self._last_string.start:
            self._last_string = Token(0, 0)
        end, size = position, _MIN_KEY_SEARCH_BYTES
        while end - size > self._last_string.end:
            if key := _search_key(self.raw, end - size, end):
                self._last_string = Token(*key.span())
                break
            end, size = end - size, min(2 * size, _MAX_KEY_SEARCH_BYTES)
        if end < position:  # The range without keys is usually one string, which needs no masking.
            self._advance_to(end)
        self._advance_to(position)
        return self._last_string if self._last_string.end else None

    def _advance_to(self, position: int) -> None:
        """Set `_last_string` to the last string that starts by `position`."""
        start = self._last_string.end
        masked = mask_escapes(self.raw[start : position + 1])
        if quote_count := masked.count(b'"'):
            quote = masked.rfind(b'"')
            opening = quote if quote_count % 2 else masked.rfind(b'"', 0, quote)
            self._last_string = self.read_string(start + opening)

    def read_string(self, opening: int) -> Token:
        end = self.raw.find(b'"', opening + 1) + 1
        if end and self.raw[end - 2] == ord("\\"):
            quotes = _find_quotes(self.raw, opening + 1)
            end = next((quote.end() for quote in quotes if not self._is_escaped(quote.start())), 0)
        return Token(opening, end or len(self.raw))

    def find_previous_string(self, string: Token | None) -> Token | None:
        """Return the string that comes before `string`, if there is one."""
        if not string or (closing := self.raw.rfind(b'"', 0, string.start)) <= 0:
            return None
        opening = self.raw.rfind(b'"', 0, closing)
        if self._is_escaped(max(opening, 0)) or self._is_escaped(closing):
            closing = self.masked.rfind(b'"', 0, string.start)
            opening = self.masked.rfind(b'"', 0, max(closing, 0))
        return Token(opening, closing + 1) if closing > 0 else None

    def iter_strings(self) -> Iterator[Token]:
        return (
            Token(*match.span()) for match in _find_tokens(self.masked) if match[0][0] == ord('"')
        )

    def find_value_start(self, key: Token) -> int | None:
        """Return the offset of the value of `key`, or None if that string is not an object key."""
        colon = _match_colon(self.raw, key.end)
        return colon.end() if colon else None

    def get_key(self, string: Token) -> bytes:
        """Return the key whose value is `string`, or empty bytes for an array item."""
        key = self.find_previous_string(string)
        return self.get_content(key) if key and self.find_value_start(key) == string.start else b""

    def read_value(self, start: int) -> Token:
        """Return the string, number, array or object at `start`, or else an empty token."""
        first_byte = self.raw[start : start + 1]
        if first_byte == b'"':
            return self.read_string(start)
        if first_byte not in (b"[", b"{"):
            return Token(
                start, number.end() if (number := _match_number(self.raw, start)) else start
            )
        position, ends = start, self._container_ends
        open_starts: list[int] = []
        while start not in ends and (token := _search_token(self.masked, position)):
            position = ends.get(token.start(), token.end())
            if token[0] in b"]}":
                ends[open_starts.pop()] = position
            elif token[0] in b"[{" and token.start() not in ends:
                open_starts.append(token.start())
        ends |= dict.fromkeys(open_starts, len(self.raw))
        return Token(start, ends[start])

    def find_container(self, start: int) -> int | None:
        """Return the offset of the array or object that contains the value at `start`, if near."""
        depth = 0
        for _ in range(_MAX_PRECEDING_STRINGS):
            closing_quote = self.masked.rfind(b'"', 0, start)
            for bracket in reversed([*_find_brackets(self.masked, closing_quote + 1, start)]):
                depth += 1 if bracket[0] in b"]}" else -1
                if depth < 0:
                    return bracket.start()
            if closing_quote < 0 or (start := self.masked.rfind(b'"', 0, closing_quote)) < 0:
                break
        return None

    def iter_items(self, start: int) -> Iterator[tuple[bytes, Token]]:
        """Yield the key and value of each item of the container at `start`. Arrays have no keys."""
        position = start + 1
        while self.masked[start] in b"[{" and (item := _match_item(self.masked, position)):
            value = Token(*item.span("value"))
            if item["value"] in b'"[{':
                value = self.read_value(value.start)
            yield item["key"] or b"", value
            position = value.end

    def iter_leaves(self, container: Token) -> Iterator[tuple[Token, int]]:
        """Yield each string in `container` that is not a key, with its depth."""
        depth = 0
        for token in _find_tokens(self.masked, *container):
            if token[0][0] != ord('"'):
                depth += 1 if token[0] in b"[{" else -1
            elif self.find_value_start(string := Token(*token.span())) is None:
                yield string, depth
