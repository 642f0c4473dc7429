"""Diffs sequences and texts, in time that is nearly linear in their length."""

import itertools
import re
import sys
from collections.abc import Hashable, Iterator, Sequence

lazy from rapidfuzz.distance import Indel, Levenshtein, Postfix, Prefix

#: Whether the items are equal, and their ranges in the old and the new sequence.
type Block = tuple[bool, slice, slice]

# In scripts that have no spaces, each character is a word.
_split_words = re.compile(r"[^\W\u0e00-\U0010ffff]{1,64}|\s+|.", re.DOTALL).findall
_CONTEXT_CHARACTERS = 60
_MAX_FORMATTED_CHANGES = 100
#: An optimal diff takes quadratic time, so longer sequences are split first.
_MAX_OPTIMAL_LENGTH = 4000
_MAX_EDIT_DISTANCE = 1000
_LONG_ANCHOR, _SHORT_ANCHOR = 16, 5
_ANCHOR_CANDIDATES = 31
#: A longer text is first split at unchanged passages, which are then never split into words.
_MAX_UNSPLIT_CHARACTERS = 400
_PASSAGE_CHARACTERS = 64


def iter_blocks(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[Block]:
    """Yield blocks that cover both sequences, and that are alternately equal and changed."""
    # Each distinct item is encoded as one character, so that `str.find` can search for items.
    alphabet = map(chr, itertools.cycle(range(sys.maxunicode)))
    codes = dict(zip(dict.fromkeys(itertools.chain(old, new)), alphabet, strict=False))
    edits = _iter_edits("".join(map(codes.__getitem__, old)), "".join(map(codes.__getitem__, new)))
    old_end = new_end = 0
    nonempty_edits = (edit for edit in edits if edit[1] or edit[2])
    for is_equal, group in itertools.groupby(nonempty_edits, lambda edit: edit[0]):
        old_start, new_start = old_end, new_end
        for _, old_length, new_length in group:
            old_end, new_end = old_end + old_length, new_end + new_length
        yield is_equal, slice(old_start, old_end), slice(new_start, new_end)


def _iter_edits(old: str, new: str) -> Iterator[tuple[bool, int, int]]:
    """Yield (is_equal, old_length, new_length) for consecutive parts of both strings."""
    prefix = Prefix.similarity(old, new)
    suffix = Postfix.similarity(old[prefix:], new[prefix:])
    old, new = old[prefix : len(old) - suffix], new[prefix : len(new) - suffix]
    yield True, prefix, prefix
    opcodes = None
    if min(len(old), len(new)) <= _MAX_OPTIMAL_LENGTH // 8 or (
        max(len(old), len(new)) <= _MAX_OPTIMAL_LENGTH
    ):
        opcodes = Indel.opcodes(old, new)
    elif not (
        anchor := _find_anchor(old, new, _LONG_ANCHOR) or _find_anchor(old, new, _SHORT_ANCHOR)
    ):
        # The strings are repetitive or unrelated. With a bounded distance, the time is linear.
        distance = Levenshtein.distance(old, new, score_cutoff=_MAX_EDIT_DISTANCE)
        if distance <= _MAX_EDIT_DISTANCE:
            opcodes = Levenshtein.opcodes(old, new, score_hint=distance)
    if opcodes is None:
        old_index, new_index = anchor or (len(old) // 2, len(new) // 2)
        yield from _iter_edits(old[:old_index], new[:new_index])
        yield from _iter_edits(old[old_index:], new[new_index:])
    else:
        for tag, old_start, old_end, new_start, new_end in opcodes.as_list():
            yield tag == "equal", old_end - old_start, new_end - new_start
    yield True, suffix, suffix


def _find_anchor(old: str, new: str, length: int) -> tuple[int, int] | None:
    """Return the indexes of a substring that occurs exactly once in each string, or None."""
    anchors = []
    for number in range(1, _ANCHOR_CANDIDATES):
        old_index = len(old) * number // _ANCHOR_CANDIDATES
        substring = old[old_index : old_index + length]
        new_index = new.find(substring)
        if new_index >= 0 and all(
            text.find(substring) == text.rfind(substring) for text in (old, new)
        ):
            anchors.append((old_index, new_index))
    # The median offset is unlikely to be that of a block that has moved.
    anchors.sort(key=lambda anchor: anchor[1] - anchor[0])
    return anchors[len(anchors) // 2] if anchors else None


def iter_word_changes(old: str, new: str) -> Iterator[tuple[str, str]]:
    """Split both texts into (old, new) segments, which are equal where nothing changed."""
    segments = (segment for segment in _iter_segments(old, new) if any(segment))
    for _, group in itertools.groupby(segments, lambda segment: segment[0] == segment[1]):
        old_parts, new_parts = zip(*group, strict=True)
        yield "".join(old_parts), "".join(new_parts)


def _iter_segments(old: str, new: str) -> Iterator[tuple[str, str]]:
    start = old.rfind(" ", 0, Prefix.similarity(old, new)) + 1
    suffix_length = Postfix.similarity(old[start:], new[start:])
    _, space, remainder = old[len(old) - suffix_length :].partition(" ")
    prefix, suffix = old[:start], space + remainder
    old, new = (text[start : len(text) - len(suffix)] for text in (old, new))
    yield prefix, prefix
    if passage := _find_unchanged_passage(old, new):
        yield from _iter_segments(old[: passage[0]], new[: passage[1]])
        yield from _iter_segments(old[passage[0] :], new[passage[1] :])
    else:
        yield from _diff_words(_split_words(old), _split_words(new))
    yield suffix, suffix


def _find_unchanged_passage(old: str, new: str) -> tuple[int, int] | None:
    """Return the indexes of a space near the middle that begins a unique passage of both texts."""
    if min(len(old), len(new)) <= _MAX_UNSPLIT_CHARACTERS:
        return None
    for eighths in (4, 3, 5, 2, 6):
        start = len(old) * eighths // 8
        if (old_index := old.find(" ", start, start + len(old) // 8)) < 0:
            continue
        new_index = new.find(passage := old[old_index : old_index + _PASSAGE_CHARACTERS])
        # A passage whose offset differs by more than this may have been moved.
        if (
            new_index >= 0
            and abs(new_index - old_index) <= len(old) // 16
            and old.count(passage) == new.count(passage) == 1
        ):
            return old_index, new_index
    return None


def _diff_words(old_words: list[str], new_words: list[str]) -> Iterator[tuple[str, str]]:
    blocks = list(iter_blocks(old_words, new_words))

    def is_unchanged(index: int) -> bool:
        """A single space between two changes joins them into one."""
        is_equal, old_range, _ = blocks[index]
        return is_equal and not (0 < index < len(blocks) - 1 and old_words[old_range] == [" "])

    for _, group in itertools.groupby(range(len(blocks)), is_unchanged):
        indexes = list(group)
        first, last = blocks[indexes[0]], blocks[indexes[-1]]
        yield (
            "".join(old_words[first[1].start : last[1].stop]),
            "".join(new_words[first[2].start : last[2].stop]),
        )


def format_word_diff(old: str, new: str, context: int = _CONTEXT_CHARACTERS) -> str:
    """Format the changes as ``[-removed-]{+added+}``, with `context` characters around each."""
    segments, change_count = [], 0
    for removed, added in iter_word_changes(old, new):
        change_count += removed != added
        if change_count > _MAX_FORMATTED_CHANGES:
            continue
        if removed == added:
            segments.append(shorten_text(removed, context))
        else:
            segments.append(f"[-{_format_change(removed, context)}-]" * bool(removed))
            segments.append(f"{{+{_format_change(added, context)}+}}" * bool(added))
    if (omitted_count := change_count - _MAX_FORMATTED_CHANGES) > 0:
        segments.append(f" … and {omitted_count:,} more changes")
    return "".join(segments)


def _format_change(text: str, context: int) -> str:
    return shorten_text(repr(text)[1:-1] if text.isspace() else text, context)


def shorten_text(text: str, context: int = _CONTEXT_CHARACTERS) -> str:
    """Return `text`, or if it is long, `context` characters from each end."""
    return text if len(text) < 4 * context else f"{text[:context]} … {text[-context:]}"
