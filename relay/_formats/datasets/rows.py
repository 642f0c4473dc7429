"""Converts a run to the rows of a table of its calls."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from relay._atof.constants import CALL_CATEGORIES, SCORER, Json
from relay._spans.span import Span

#: The type of each table column. A ``json`` column is stored as text.
COLUMN_TYPES = {
    "run_id": "text",
    "run_name": "text",
    "run_status": "text",
    "uuid": "text",
    "parent_uuid": "text",
    "category": "text",
    "name": "text",
    "model": "text",
    "status": "text",
    "error": "text",
    "start": "time",
    "seconds": "float",
    "first_token_seconds": "float",
    "prompt_tokens": "int",
    "completion_tokens": "int",
    "cached_tokens": "int",
    "cost_usd": "float",
    "scorer": "text",
    "judge_cost_usd": "float",
    "tags": "json",
    "scores": "json",
}


def iter_table_rows(
    spans: Sequence[Span],
    inferred_tools: Iterable[Span],
    run_columns: Json,
    tags: Mapping[str, object],
    scores: Mapping[str, object],
) -> Iterator[Json]:
    """Yield a row for each call, whose tags and scores override those of enclosing scopes."""
    inferred_by_parent: dict[str | None, list[Span]] = {}
    for tool in inferred_tools:
        inferred_by_parent.setdefault(tool.parent_uuid, []).append(tool)

    def iter_siblings(siblings: Sequence[Span]) -> Iterator[Span]:
        yield from siblings
        for span in siblings if inferred_by_parent else ():
            yield from inferred_by_parent.pop(span.parent_uuid, ())

    stack = [(iter_siblings(spans), tags, scores)]
    while stack:
        if (span := next(stack[-1][0], None)) is None:
            stack.pop()
            continue
        _, tags, scores = stack[-1]
        tags = {**tags, **span.tags} if span.metadata else tags
        scores = {**scores, **span.scores} if span.commented_scores else scores
        if span.children:
            stack.append((iter_siblings(span.children), tags, scores))
        if span.category in CALL_CATEGORIES and not span.is_mark:
            usage, scorer = span.usage, span.metadata.get(SCORER)
            yield run_columns | {
                "uuid": span.uuid,
                "parent_uuid": span.parent_uuid,
                "category": span.category,
                "name": span.name,
                "model": span.model,
                "status": span.status,
                "error": span.error_text if span.has_failed else None,
                "start": span.start,
                "seconds": span.seconds,
                "first_token_seconds": span.first_token,
                "prompt_tokens": usage and usage.prompt_tokens,
                "completion_tokens": usage and usage.completion_tokens,
                "cached_tokens": usage and usage.cached_tokens,
                "cost_usd": None if scorer else span.cost,
                "scorer": scorer,
                "judge_cost_usd": span.cost if scorer else None,
                "tags": dict(tags),
                "scores": dict(scores),
            }
