"""Matches many regular expressions in one native pass, at under a nanosecond per byte."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import cast

import hyperscan

from relay._redaction.database import compile_database, load_database

#: A match's end offset, and its pattern.
type Hit = tuple[int, bytes]


class Matcher:
    """Finds where any of `patterns` match, with Hyperscan.

    `false_positive_checks` has a check for some of the patterns. It takes the text and a match's
    end offset, and returns True to discard the match.

    With `is_cached`, the patterns are compiled only if no file has their database.
    """

    def __init__(
        self,
        patterns: Iterable[bytes],
        false_positive_checks: Mapping[bytes, Callable[[bytes, int], bool]],
        *,
        is_cached: bool = False,
    ) -> None:
        self.patterns = sorted(set(patterns))
        self._false_positive_checks = false_positive_checks
        self._is_cached = is_cached
        # A scan needs exclusive scratch space, and can be re-entered by a signal handler.
        self._scratch_pool: list[hyperscan.Scratch] = []

    def scan_text(self, text: bytes, start: int = 0, end: int | None = None) -> list[Hit]:
        """Return the hits in `text[start:end]` that are not false positives, sorted by offset.

        Offsets are relative to `text`, all of which the false positive checks may read.
        """
        hits: list[Hit] = []
        patterns, database = self.patterns, self._compiled_database
        try:
            scratch = self._scratch_pool.pop()
        except IndexError:
            scratch = hyperscan.Scratch(database)
        database.scan(
            cast("bytes", memoryview(text)[start:end]),  # Its annotation omits other buffers.
            lambda index, _start, offset, _flags, _context: hits.append(
                (start + offset, patterns[index])
            ),
            scratch=scratch,
        )
        self._scratch_pool.append(scratch)
        get_check = self._false_positive_checks.get
        return sorted(
            [hit for hit in hits if not ((check := get_check(hit[1])) and check(text, hit[0]))]
        )

    @functools.cached_property
    def _compiled_database(self) -> hyperscan.Database:
        return (load_database if self._is_cached else compile_database)(self.patterns)


class ExtendedMatcher(Matcher):
    """Adds `patterns` to those of `base`, without compiling the latter again."""

    def __init__(self, base: Matcher, patterns: Iterable[bytes]) -> None:
        super().__init__(patterns, {})
        self._base = base

    def scan_text(self, text: bytes, start: int = 0, end: int | None = None) -> list[Hit]:
        hits = self._base.scan_text(text, start, end)
        added_hits = super().scan_text(text, start, end)
        return sorted({*hits, *added_hits}) if added_hits else hits
