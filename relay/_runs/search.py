"""The searchable text of a run, which ``--grep`` and the store's index share."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from relay._atof.text import to_text
from relay._runs.run import Run
from relay._spans import dialects
from relay._spans.request_items import extract_text
from relay._spans.span import Span

#: A shorter query, such as "42", would occur in most ids by chance, so it is not matched with them.
MIN_ID_QUERY_LENGTH = 6


class SearchText(NamedTuple):
    """Distinct, case-folded strings. A query must be a substring of one of them."""

    texts: tuple[str, ...]
    ids: tuple[str, ...]

    def contains(self, query: str) -> bool:
        query = query.casefold()
        candidates = self.texts + self.ids if len(query) >= MIN_ID_QUERY_LENGTH else self.texts
        return any(query in candidate for candidate in candidates)


def extract_search_text(run: Run) -> SearchText:
    """Return the names, tags, scores, comments, errors, payloads, messages and ids of `run`."""
    values = [run.name, *run.scores, *_iter_transcript_values(run)]
    return extract_span_text(_list_spans(run), values, run.id)


def contains_texts(run: Run, queries: Iterable[str]) -> bool:
    """Whether the search text of `run` has every query. Its transcript is built only if needed."""
    span_text = extract_span_text(_list_spans(run), [run.name, *run.scores], run.id)
    missing_queries = [query for query in queries if not span_text.contains(query)]
    if not missing_queries:
        return True
    return all(map(extract_span_text((), _iter_transcript_values(run)).contains, missing_queries))


def _list_spans(run: Run) -> list[Span]:
    return [span for span in run.walk() if not dialects.is_chunk(span)]


def _iter_transcript_values(run: Run) -> Iterator[object]:
    for transcript in run.transcript.walk_transcripts():
        for step in transcript.steps:
            yield from (extract_text(step.content), step.reasoning)
            for call in step.calls:
                yield from (call.name, call.arguments)
                yield call.sent_result and extract_text(call.sent_result.content)


def extract_span_text(
    spans: Iterable[Span], extra_values: Iterable[object] = (), extra_id: str | None = None
) -> SearchText:
    """Return the text of the spans themselves, without their children."""
    values, ids = list(extra_values), [extra_id]
    for span in spans:
        values += _iter_span_values(span)
        ids += span.uuid, span.call_id
    # Most values occur several times, as a span's payload and as a message.
    strings = dict.fromkeys([value for value in values if type(value) is str])
    containers = {id(value): value for value in values if type(value) is not str}
    containers.pop(id(None), None)
    texts = itertools.chain(strings, *map(_iter_texts, containers.values()))
    return SearchText(_fold_distinct(texts), _fold_distinct(ids))


def _iter_span_values(span: Span) -> Iterator[object]:
    tags = span.tags
    yield from (span.name, span.model, span.error, tags or None)
    yield from (f"{key}={to_text(value)}" for key, value in tags.items())
    for name, score in (span.commented_scores or {}).items():
        yield from (f"{name}={to_text(score.value)}", score.comment)
    if span.category != "llm":
        yield from (span.input, span.output)
        return
    # Only the new messages count, or else every later call would match through its history.
    for message in reversed(span.request.messages if span.request else ()):
        if message.role != "user":
            break
        yield extract_text(message.content)
    if span.response:
        message = span.response.message
        yield from (extract_text(message.content), message.reasoning)
        for call in message.tool_calls:
            yield from (call.name, call.arguments)


def _iter_texts(value: object) -> Iterator[str]:
    """Yield `value` as text, and each string in it that JSON escapes."""
    yield (text := to_text(value))
    pending = [value] if type(value) is not str and "\\" in text else []
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list):
            pending += item
        elif isinstance(item, str) and len(to_text([item])) > len(item) + len('[""]'):
            yield item


def _fold_distinct(texts: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text.casefold() for text in texts if text))
