"""Redacts credentials that are split across the chunks of a stream."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate

from relay._redaction.edits import Edit, apply_edits, merge_edits, shift_edits
from relay._redaction.patterns import compile_lazily

_find_string_members = compile_lazily(rb'"([^"\\]*+)":\s*"((?:[^"\\]++|\\.)*+)"').finditer
_match_record_start = compile_lazily(rb"[A-Za-z_][\w.-]{2,}(?:=[^=]|: )").match
_match_word = compile_lazily(rb"(?:[A-Za-z][a-z]+|[A-Z]+)\b").match
_match_server_sent_event = compile_lazily(rb"(?:(?:event|id):.*\n)*data: ?(.*)\n\n").fullmatch


def redact_split_secrets(
    chunks: list[bytes], find_edits: Callable[[bytes], list[Edit]]
) -> list[bytes]:
    """Remove the credentials that span chunks.

    The chunk in which a credential starts gets ``[REDACTED]``. The remainder of the credential is
    deleted from the following chunks.
    """
    locations_by_name: dict[bytes, list[tuple[int, int, int]]] = {}
    for index, chunk in enumerate(chunks):
        for name, start, end in _find_fragments(chunk):
            locations_by_name.setdefault(name, []).append((index, start, end))
    edits: dict[int, list[Edit]] = {}
    for locations in locations_by_name.values():
        fragments = [chunks[index][start:end] for index, start, end in locations]
        if len(set(fragments)) == 1:  # A field that every chunk repeats, such as its id.
            continue
        offsets = [0, *accumulate(map(len, fragments))]
        for edit in merge_edits(find_edits(b"".join(fragments))):
            parts = split_edit(edit, offsets)
            first, last = min(parts), max(parts)
            last = _find_last_fragment(fragments, first, last, find_edits)
            if first == last:
                continue
            for fragment_index in range(first, last + 1):
                index, start, _ = locations[fragment_index]
                edits.setdefault(index, []).extend(shift_edits([parts[fragment_index]], start))
    return [
        apply_edits(chunk, edits[index]) if index in edits else chunk
        for index, chunk in enumerate(chunks)
    ]


def redact_joined_text(
    fragments: list[bytes], find_edits: Callable[[bytes], list[Edit]]
) -> list[bytes]:
    """Return `fragments` without the credentials that their concatenation contains."""
    fragments, offsets = list(fragments), [0, *accumulate(map(len, fragments))]
    # In reverse, so that an edit does not move the next one.
    for edit in reversed(merge_edits(find_edits(b"".join(fragments)))):
        for index, part in split_edit(edit, offsets).items():
            fragments[index] = apply_edits(fragments[index], [part])
    return fragments


def split_edit(edit: Edit, offsets: list[int]) -> dict[int, Edit]:
    """Return the parts of `edit` by fragment index. `offsets` are the fragments' boundaries."""
    first, last = (bisect_right(offsets, offset) - 1 for offset in (edit.start, edit.end - 1))
    return {
        index: Edit(
            max(edit.start - offsets[index], 0),
            min(edit.end, offsets[index + 1]) - offsets[index],
            edit.replacement if index == first else b"",
        )
        for index in range(first, last + 1)
    }


def _find_last_fragment(
    fragments: list[bytes], first: int, last: int, find_edits: Callable[[bytes], list[Edit]]
) -> int:
    """Return the index, from `first` to `last`, of the fragment in which a credential ends.

    A generator may yield complete records, and a match must not extend into the next record.
    """
    is_self_contained = first < last and len(fragments[first]) > 12 and find_edits(fragments[first])
    for index, fragment in enumerate(fragments[first + 1 : last + 1], first + 1):
        if _match_record_start(fragment) or (is_self_contained and _match_word(fragment)):
            return index - 1
    return last


def _find_fragments(chunk: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name and span of each text in `chunk`: its JSON members, SSE data, or all of it."""
    if b'{"' in chunk and (members := list(_find_string_members(chunk))):
        yield from ((member[1], *member.span(2)) for member in members)
    elif event := _match_server_sent_event(chunk):
        yield b"", *event.span(1)
    else:
        yield b"", 0, len(chunk)
