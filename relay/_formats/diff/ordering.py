"""Finds the sequential spans that two runs executed in opposite orders."""

import bisect
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from relay._spans.span import Span
from relay._util.sequences import match_groups


class Inversion(NamedTuple):
    """Two spans of the old run, which ran one after the other, and in reverse in the new run."""

    first: Span
    second: Span
    #: Whether they may belong to two concurrent tasks. A log does not identify threads or tasks.
    may_be_concurrent: bool


def iter_inversions(
    old_roots: Sequence[Span], new_roots: Sequence[Span], digests: Mapping[Span, bytes]
) -> Iterator[Inversion]:
    """Yield an inversion for each reordered list of siblings, a sequential one if there is any.

    `digests` identifies the content of the spans of both runs. A span that it lacks is ignored.
    """
    stack = [(old_roots, new_roots)]
    while stack:
        old, new = (
            sorted(
                (span for span in siblings if span in digests and not span.is_mark),
                key=lambda span: span.start_order,
            )
            for siblings in stack.pop()
        )
        counterparts = _match_spans(old, new, digests)
        if inversion := _find_inversion(old, new, counterparts):
            yield inversion
        stack += ((span.children, other.children) for span, other in counterparts.items())


def _match_spans(
    old: list[Span], new: list[Span], digests: Mapping[Span, bytes]
) -> dict[Span, Span]:
    """Map old spans to new ones that have the same content, or else the same name."""
    counterparts: dict[Span, Span] = {}
    key_functions: list[Callable[[Span], Hashable]] = [
        digests.__getitem__,
        lambda span: (span.category, span.name),
    ]
    for get_key in key_functions:
        matched_spans = {*counterparts, *counterparts.values()}
        old, new = ([span for span in spans if span not in matched_spans] for spans in (old, new))
        for old_group, new_group in match_groups(old, new, get_key):
            if len(old_group) == len(new_group):
                counterparts.update(zip(old_group, new_group, strict=True))
    return counterparts


def _find_inversion(
    old: list[Span], new: list[Span], counterparts: dict[Span, Span]
) -> Inversion | None:
    # The result is quadratic in the number of overlapping spans, and only an inversion needs it.
    get_open_spans = functools.cache(lambda: _find_open_siblings(old) | _find_open_siblings(new))
    other_spans = counterparts | {new_span: span for span, new_span in counterparts.items()}

    def may_continue_other_task(first: Span, second: Span) -> bool:
        """Whether `second` follows, in both runs, a sibling that was open when `first` ended."""
        return any(
            _is_earlier_span(span, second)
            and (
                span not in other_spans or _is_earlier_span(other_spans[span], other_spans[second])
            )
            for span in get_open_spans()[first]
        )

    def get_new_start(span: Span) -> int:
        return counterparts[span].start_order

    inversion = None
    earlier_spans: list[Span] = []
    for second in filter(counterparts.__contains__, old):
        new_second = counterparts[second]
        index = bisect.bisect(earlier_spans, _get_end_order(new_second), key=get_new_start)
        for first in earlier_spans[index:]:
            if not _is_earlier_span(first, second):
                continue
            if not (
                may_continue_other_task(first, second)
                or may_continue_other_task(new_second, counterparts[first])
            ):
                return Inversion(first, second, may_be_concurrent=False)
            inversion = inversion or Inversion(first, second, may_be_concurrent=True)
        bisect.insort(earlier_spans, second, key=get_new_start)
    return inversion


def _find_open_siblings(siblings: list[Span]) -> dict[Span, list[Span]]:
    """Return, for each span, the siblings that were open when it ended, in order of ending."""
    result: dict[Span, list[Span]] = {}
    open_spans: list[Span] = []
    for span in sorted(siblings, key=_get_end_order, reverse=True):
        result[span] = [other for other in open_spans if not _is_earlier_span(span, other)]
        open_spans = [span, *result[span]]
    return result


def _is_earlier_span(first: Span, second: Span) -> bool:
    return _get_end_order(first) < second.start_order


def _get_end_order(span: Span) -> float:
    return math.inf if span.status == "incomplete" else span.end_order
