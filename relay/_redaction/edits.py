"""Byte-range replacements, and their mapping from decoded text back to encoded text."""

import functools
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import NamedTuple

import attrs

from relay._atof.constants import REDACTED_BYTES
from relay._redaction.patterns import compile_lazily

_CONTROL_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"b": b"\b", b"f": b"\f"}


class Edit(NamedTuple):
    start: int
    end: int
    replacement: bytes = REDACTED_BYTES
    #: Whether there is strong evidence of a credential. Only then is it added to the known secrets.
    is_confirmed: bool = False

    def move_to(self, start: int, end: int) -> Edit:
        return Edit(start, end, self.replacement, self.is_confirmed)


def merge_edits(edits: Iterable[Edit]) -> list[Edit]:
    """Return `edits` sorted by offset, with overlapping edits merged."""
    merged_edits: list[Edit] = []
    for edit in sorted(edits, key=lambda edit: (edit.start, -edit.end)):
        if merged_edits and edit.start < merged_edits[-1].end:
            previous = merged_edits[-1]
            merged_edits[-1] = previous._replace(
                end=max(previous.end, edit.end),
                is_confirmed=previous.is_confirmed or edit.is_confirmed,
            )
        else:
            merged_edits.append(edit)
    return merged_edits


def apply_edits(text: bytes, edits: Iterable[Edit]) -> bytes:
    """Return `text` with `edits` applied. If there are none, return the same object."""
    segments: list[bytes | memoryview] = []
    copied_offset, view = 0, memoryview(text)
    for start, end, replacement, _ in merge_edits(edits):
        segments += [view[copied_offset:start], replacement]
        copied_offset = end
    return b"".join([*segments, view[copied_offset:]]) if segments else text


def shift_edits(edits: Iterable[Edit], offset: int) -> list[Edit]:
    return [edit.move_to(edit.start + offset, edit.end + offset) for edit in edits]


@attrs.frozen
class Encoding:
    """An escaping scheme that can hide a credential from a pattern."""

    #: Its only group is the whole escape.
    escape_pattern: re.Pattern[bytes]
    decode_escape: Callable[[bytes], bytes]

    def decode_text(self, raw: bytes) -> bytes:
        parts = self.escape_pattern.split(raw)
        parts[1::2] = map(self.decode_escape, parts[1::2])
        return b"".join(parts)

    def map_edits(self, raw: bytes, edits: Iterable[Edit]) -> list[Edit]:
        """Map `edits` of the decoded text to edits of `raw` that change no other byte."""
        if not (edits := merge_edits(edits)):
            return edits
        parts = self.escape_pattern.split(raw)
        raw_offsets = list(accumulate(map(len, parts), initial=0))
        parts[1::2] = map(self.decode_escape, parts[1::2])
        decoded_offsets = list(accumulate(map(len, parts), initial=0))
        escape_starts = decoded_offsets[1:-1:2]

        def map_offset(position: int, *, is_start: bool) -> int:
            index = 2 * bisect_left(escape_starts, position)
            # A color code decodes to nothing. At either boundary of an edit, it is excluded.
            while is_start and index + 1 < len(parts) and decoded_offsets[index + 2] == position:
                index += 2
            return position + raw_offsets[index] - decoded_offsets[index]

        return [
            edit.move_to(
                map_offset(edit.start, is_start=True), map_offset(edit.end, is_start=False)
            )
            for edit in edits
        ]


@functools.lru_cache(4096)
def _decode_escape(escape: bytes) -> bytes:
    escape = escape[1:]
    if len(escape) == 1:
        return _CONTROL_ESCAPES.get(escape, escape)
    if escape == b"033":
        return b"\x1b"
    units = bytes.fromhex(re.sub(rb"[ux\\]", b"", escape).decode().zfill(4))
    return units.decode("utf-16-be", "replace").encode()


#: The backslash escapes of JSON and ``repr``.
BACKSLASH_ESCAPES = Encoding(
    compile_lazily(
        rb"""(\\(?:["'\\/nrtbf]|x[01][0-9a-f]|033"""
        rb"|u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|[0-9a-f]{4})))"
    ),
    _decode_escape,
)
