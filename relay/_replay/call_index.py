"""An index of recorded calls by request."""

import functools
import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from relay._atof import schemas
from relay._atof.constants import CALL_CATEGORIES, INTERCEPTED, REDACTED_BYTES
from relay._redaction.base64_text import has_encoded_marker
from relay._replay.histories import (
    Simplifier,
    TurnSummarizer,
    is_stream_response,
    merge_gemini_chunks,
    trim_history,
)
from relay._runs.run import Run
from relay._spans.call_keys import CallKey, KeyBuilder
from relay._spans.span import Span, walk_spans
lazy from relay._replay.differences import find_differences

#: An ordered set.
type SpanSet = OrderedDict[Span, None]
#: For each part of a key that has markers: its index, and the sizes of the text around them all.
type _Layout = tuple[tuple[int, int, int], ...]


class CallIndex:
    """Groups of identical calls, by the key of their request after `simplifiers`."""

    def __init__(self, key_builder: KeyBuilder, simplifiers: tuple[Simplifier, ...]) -> None:
        #: The last span of each group, and the spans that are unused. Indexes share the groups.
        self.groups: dict[Span, SpanSet] = {}
        self._key_builder = key_builder
        self._simplifiers = simplifiers
        self._is_redaction_cached = functools.lru_cache(1 << 14)(_is_redaction)

    def simplify_request(self, request: Any) -> Any:
        for simplify in self._simplifiers:
            request = simplify(request)
        return request

    def build_key(self, category: str, name: str, request: Any) -> CallKey:
        return self._key_builder.build_key(category, name, self.simplify_request(request))

    @functools.cached_property
    def last_spans(self) -> dict[CallKey, list[Span]]:
        last_spans: dict[CallKey, list[Span]] = {}
        for span in self.groups:
            key = self.build_key(span.category or "", get_call_name(span), span.input)
            last_spans.setdefault(key, []).append(span)
        return last_spans

    @functools.cached_property
    def redacted_keys(self) -> dict[int, dict[_Layout, dict[CallKey, list[CallKey]]]]:
        """The keys that have a redaction marker, by length, by layout and by unredacted text."""
        redacted_keys: dict[int, dict[_Layout, dict[CallKey, list[CallKey]]]] = {}
        margins = {
            # A marker's quotes are excluded, since it may have replaced a number.
            part: (part.find(REDACTED_BYTES) - 1, len(part.rpartition(REDACTED_BYTES)[2]) - 1)
            for part in set().union(*self.last_spans)
            if REDACTED_BYTES in part
        }
        for key in self.last_spans:
            if not margins.keys().isdisjoint(key):
                layout = tuple((i, *margins[part]) for i, part in enumerate(key) if part in margins)
                keys = redacted_keys.setdefault(len(key), {}).setdefault(layout, {})
                keys.setdefault(_remove_redacted_text(key, layout), []).append(key)
        return redacted_keys

    @functools.cached_property
    def has_redactions(self) -> bool:
        parts = set().union(*self.last_spans)
        return bool(self.redacted_keys) or any(map(has_encoded_marker, parts))

    def find_groups(self, key: CallKey) -> Iterator[Span]:
        """Yield the last span of each group that matches, where a marker matches any one word."""
        yield from self.last_spans.get(key, ())
        for layout, keys in self.redacted_keys.get(len(key), {}).items():
            for recorded_key in keys.get(_remove_redacted_text(key, layout), ()):
                is_different = map(operator.ne, recorded_key, key, strict=True)
                pairs = itertools.compress(zip(recorded_key, key, strict=True), is_different)
                if all(itertools.starmap(self._is_redaction_cached, pairs)):
                    yield from self.last_spans[recorded_key]


def _remove_redacted_text(key: CallKey, layout: _Layout) -> CallKey:
    parts = list(key)
    for index, prefix_size, suffix_size in layout:
        part = parts[index]
        parts[index] = part[:prefix_size] + part[len(part) - suffix_size :]
    return tuple(parts)


def iter_calls(runs: Iterable[Run]) -> Iterator[tuple[Span, list[tuple[Simplifier, ...]]]]:
    """Yield each replayable call in order, and the simplifications after which it may match."""
    calls = [
        (span, run)
        for run in runs
        for span, _ in walk_spans(run.spans)
        if span.category in CALL_CATEGORIES and not (span.is_mark or span.is_undecoded)
    ]
    summarize = TurnSummarizer().summarize_request
    runs_with_model_calls, follows_gemini_stream, follows_inexact_stream = set(), False, False
    for span, run in sorted(calls, key=lambda call: call[0].start or 0):
        simplifiers: list[tuple[Simplifier, ...]] = [()]
        if span.category == "llm":
            is_later_call = span.is_trimmed and run in runs_with_model_calls
            if is_later_call and trim_history(span.input) == span.input:
                simplifiers.append((trim_history,))
            if follows_inexact_stream:
                simplifiers += [(*functions, summarize) for functions in simplifiers]
            elif follows_gemini_stream:
                simplifiers += [(*functions, merge_gemini_chunks) for functions in simplifiers]
            runs_with_model_calls.add(run)
            if is_stream_response(span):
                follows_gemini_stream |= span.schema == schemas.GEMINI
                # A client may assemble a rebuilt stream into a message unlike the recorded one.
                follows_inexact_stream |= "events" not in (span.wire_record or ())
        if span.metadata.get(INTERCEPTED) != "blocked" and span.status != "incomplete":
            yield span, simplifiers


def get_call_name(span: Span) -> str:
    return (span.is_trimmed and span.requested_model) or span.name


def _is_redaction(recorded: bytes, live: bytes) -> bool:
    """Whether two different parts of keys differ only in text that was redacted."""
    return REDACTED_BYTES in recorded and all(
        difference.is_redaction
        for difference in find_differences(orjson.loads(recorded), orjson.loads(live))
    )
