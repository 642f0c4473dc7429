"""Finds the credentials in unstructured text."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator

from relay._redaction import (
    colors,
    commands,
    kubernetes,
    multiline,
    private_keys,
    proximity,
    records,
    tables,
)
from relay._redaction.edits import BACKSLASH_ESCAPES, Edit, shift_edits
from relay._redaction.labels import LINE_END_PREFILTER, NameClassifier
from relay._redaction.matcher import Hit, Matcher
from relay._redaction.patterns import compile_lazily
from relay._redaction.prefilters import NAME_PREFILTERS
from relay._redaction.rule import Rule
from relay._redaction.rules import RULES

#: Takes a text and the end offsets of the hits in it.
type _StructureSearch = Callable[[bytes, list[int], NameClassifier], Iterable[Edit]]

_STRUCTURE_SEARCHES: dict[bytes, tuple[_StructureSearch, ...]] = {
    **dict.fromkeys(commands.PREFILTERS, (commands.find_edits,)),
    **dict.fromkeys(records.PREFILTERS, (records.find_literal_edits,)),
    **dict.fromkeys(tables.PREFILTERS, (tables.find_edits,)),
    **dict.fromkeys(kubernetes.PREFILTERS, (kubernetes.find_edits,)),
    proximity.PREFILTER: (proximity.find_edits,),
    LINE_END_PREFILTER: (tables.find_edits, multiline.find_edits),
}
PREFILTERS = (
    *(prefilter for rule in RULES for prefilter in rule.prefilters),
    *_STRUCTURE_SEARCHES,
    private_keys.PREFILTER,
    colors.PREFILTER,
)

_LOOKBEHIND_BYTES, _LOOKAHEAD_BYTES = 400, 16 << 10
_STRUCTURE_CONTEXT_BYTES = 1000
_MAX_ENCODING_DEPTH = 4
# Matches to the end of the line, plus the start of the next. In escaped text, a line ends with an
# escaped newline.
_match_rest_of_line = compile_lazily(
    rb"[^\n]{0,300}+(?:[^\n\\]++|\\[^n\n])*+\n?[^\n]{0,200}+[^\s\\]*+"
).match
_replace_literals = compile_lazily(
    rb"""(?:(?<![\w\\])|(?<=\bb))(["'])(?:\\.|(?!\1)[^\\\n])*+\1"""
).sub
_search_escape = compile_lazily(rb"""\\[nt"']""").search
_ESCAPE_DISTANCE = 400
# The length of a key block, and the distance across color codes, have no limit.
_UNBOUNDED_PREFILTERS = frozenset({private_keys.PREFILTER, colors.PREFILTER})
# It is measured in escaped text, which may be three times as long as a window's decoded context.
_SEGMENT_MARGIN_BYTES = 3 * _STRUCTURE_CONTEXT_BYTES
_search_escaped_newline = compile_lazily(rb"\\n(?<!\\\\n)").search
_search_escaped_blank_line = compile_lazily(rb"\\n\\n(?<!\\\\n\\n)").search
_MAX_CACHED_WINDOWS = 4096
_BASE64 = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/_-"
_MIN_MEDIA_BYTES = 300
_NAMED_RULES = frozenset(rule for rule in RULES if b"<name>" in rule.pattern)


class TextSearch:
    """Applies the rules near the matcher's hits.

    `custom_prefilters` match the user's custom names, which `classify` must also recognize.
    """

    def __init__(
        self, matcher: Matcher, classify: NameClassifier, custom_prefilters: Iterable[bytes]
    ) -> None:
        self._matcher = matcher
        self._classify = classify
        self._rules_by_prefilter: dict[bytes, frozenset[Rule]] = {
            prefilter: frozenset(rule for rule in RULES if prefilter in rule.prefilters)
            for prefilter in PREFILTERS
        }
        # The prefilters that start with a name overlap, so each triggers every rule for names.
        self._rules_by_prefilter |= {
            prefilter: self._rules_by_prefilter[prefilter] | _NAMED_RULES
            for prefilter in NAME_PREFILTERS
        }
        self._rules_by_prefilter |= dict.fromkeys(custom_prefilters, _NAMED_RULES)
        # Agents read the same lines of a file repeatedly, as parts of different results.
        self._edit_cache: dict[Hashable, list[Edit]] = {}

    def find_edits(self, text: bytes, *, is_error: bool = False, depth: int = 0) -> list[Edit]:
        can_decode = depth < _MAX_ENCODING_DEPTH and b"\x1b[" in text
        if can_decode and (decoded := colors.CODES.decode_text(text)) != text:
            decoded_edits = self.find_edits(decoded, is_error=is_error, depth=depth + 1)
            return colors.CODES.map_edits(text, decoded_edits)
        hits = colors.scan_text(self._matcher, text)
        edits = [
            edit
            for end, prefilter in hits
            if prefilter == private_keys.PREFILTER
            for edit in private_keys.find_block_edits(text, end)
        ]
        if not is_error and any(prefilter == colors.PREFILTER for _, prefilter in hits):
            edits += self._find_in_escaped(text, is_error, depth)
        windows = [(0, len(text), set(RULES))] if is_error else self._find_windows(text, hits)
        for start, end, rules in windows:
            edits += shift_edits(
                self._find_in_window(text[start:end], rules, is_error, depth), start
            )
        for start, end, hit_ends in _find_structure_windows(text, hits):
            edits += shift_edits(self._find_in_structures(text[start:end], hit_ends, depth), start)
        return [edit for edit in edits if not _is_inside_media(text, edit.start, edit.end)]

    def split_escaped_text(self, escaped: bytes, hits: list[Hit]) -> Iterator[tuple[int, int]]:
        """Yield the ranges of lines of the JSON string `escaped` that contain its `hits`' windows.

        Only those need to be decoded and passed to `find_edits`.
        """
        if any(prefilter in _UNBOUNDED_PREFILTERS for _, prefilter in hits):
            yield 0, len(escaped)
            return
        start = end = 0
        is_paragraph_end = False
        for position, prefilter in hits:
            if position - _SEGMENT_MARGIN_BYTES > end:
                newline = escaped.rfind(b"\\n", end, position - _SEGMENT_MARGIN_BYTES)
                if newline >= 0:
                    if end:
                        yield start, end
                    start = newline + 2
            is_structure = prefilter in _STRUCTURE_SEARCHES
            min_end = position + _SEGMENT_MARGIN_BYTES
            if end < len(escaped) and (min_end > end or is_structure > is_paragraph_end):
                search = _search_escaped_blank_line if is_structure else _search_escaped_newline
                boundary = search(escaped, max(min_end, end - 2))
                end, is_paragraph_end = boundary.end() if boundary else len(escaped), is_structure
        if end:
            yield start, end

    def _find_in_structures(
        self, window: bytes, hit_ends: dict[_StructureSearch, list[int]], depth: int
    ) -> list[Edit]:
        key = hash(window), len(window), depth
        if (edits := self._edit_cache.get(key)) is None:
            edits = [
                edit
                for search, ends in hit_ends.items()
                for edit in search(window, ends, self._classify)
            ]
            ends = [end for search_ends in hit_ends.values() for end in search_ends]
            if any(
                _search_escape(window, end - _ESCAPE_DISTANCE, end + _ESCAPE_DISTANCE)
                for end in ends
            ):
                is_table = tables.find_edits in hit_ends
                escaped = _replace_literals(_replace_quotes, window) if is_table else window
                edits += self._find_in_escaped(escaped, False, depth)
            self._cache_edits(key, edits)
        return edits

    def _find_in_window(
        self, window: bytes, rules: set[Rule], is_error: bool, depth: int
    ) -> list[Edit]:
        key = hash(window), len(window), frozenset(rules), is_error, depth
        if (edits := self._edit_cache.get(key)) is None:
            edits = [
                edit for rule in rules for edit in rule.find_edits(window, self._classify, is_error)
            ]
            edits += self._find_in_escaped(window, is_error, depth)
            self._cache_edits(key, edits)
        return edits

    def _find_in_escaped(self, window: bytes, is_error: bool, depth: int) -> list[Edit]:
        if (
            depth >= _MAX_ENCODING_DEPTH
            or (decoded := BACKSLASH_ESCAPES.decode_text(window)) == window
        ):
            return []
        decoded_edits = self.find_edits(decoded, is_error=is_error, depth=depth + 1)
        return BACKSLASH_ESCAPES.map_edits(window, decoded_edits)

    def _cache_edits(self, key: Hashable, edits: list[Edit]) -> None:
        if len(self._edit_cache) >= _MAX_CACHED_WINDOWS:
            self._edit_cache.clear()
        self._edit_cache[key] = edits

    def _find_windows(self, text: bytes, hits: list[Hit]) -> Iterator[tuple[int, int, set[Rule]]]:
        """Yield the start and end of the window around each hit, with the rules to apply in it.

        Windows do not overlap, so the running time is linear in the length of `text`.
        """
        start = end = 0
        rules: set[Rule] = set()
        for position, prefilter in hits:
            if not self._rules_by_prefilter.get(prefilter):
                continue
            if position > end - _LOOKBEHIND_BYTES and not (
                position < end and text.find(b"\n", position, end) > 0
            ):
                window_start = max(position - _LOOKBEHIND_BYTES, 0)
                # Start two lines before the hit's line, since a name-value pair spans lines.
                lines = text[window_start:position].rsplit(b"\n", 3)
                window_start += len(lines[0]) + 1 if len(lines) > 3 else 0
                if window_start > end:
                    if end:
                        yield start, end, rules
                    start, rules = window_start, set()
                line_rest = _match_rest_of_line(text, position, position + _LOOKAHEAD_BYTES)
                end = line_rest.end() if line_rest else position
                # Skip UTF-8 continuation bytes.
                while text[end : end + 1] >= b"\x80" and text[end] < 0xC0:
                    end += 1
            rules |= self._rules_by_prefilter[prefilter]
        if end:
            yield start, end, rules


def _find_structure_windows(
    text: bytes, hits: list[Hit]
) -> Iterator[tuple[int, int, dict[_StructureSearch, list[int]]]]:
    """Yield disjoint windows with each search's hits. They end at blank lines, as tables do."""
    start = end = 0
    hit_ends: dict[_StructureSearch, list[int]] = {}
    for position, prefilter in hits:
        if prefilter in _STRUCTURE_SEARCHES:
            context_start = max(position - _STRUCTURE_CONTEXT_BYTES, 0)
            if context_start >= end:
                if hit_ends:
                    yield start, end, hit_ends
                start, hit_ends = context_start, {}
            if position + _STRUCTURE_CONTEXT_BYTES > end and end < len(text):
                end = text.find(b"\n\n", position + _STRUCTURE_CONTEXT_BYTES) % (len(text) + 1)
            for search in _STRUCTURE_SEARCHES[prefilter]:
                hit_ends.setdefault(search, []).append(position - start)
    if hit_ends:
        yield start, end, hit_ends


def _replace_quotes(literal: re.Match[bytes]) -> bytes:
    """Replace a multiline literal's quotes by newlines, so that a table in it has its own lines."""
    return b"\n%b\n" % literal[0][1:-1] if b"\\n" in literal[0] else literal[0]


def _is_inside_media(text: bytes, start: int, end: int) -> bool:
    """Whether the range is inside a long base64 run, where any key format can match by chance."""
    before = text[max(start - _MIN_MEDIA_BYTES, 0) : start]
    after = text[end : end + _MIN_MEDIA_BYTES]
    left_size = len(before) - len(before.rstrip(_BASE64))
    right_size = len(after) - len(after.lstrip(_BASE64))
    is_base64 = not text[start:end].translate(None, _BASE64 + b"=")
    return left_size > 0 and is_base64 and left_size + end - start + right_size >= _MIN_MEDIA_BYTES
