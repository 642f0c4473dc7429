"""The row that represents a run in a list, and from which all statistics are computed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from relay._atof.constants import CALL_CATEGORIES, INPUT_HASH, SCORER
from relay._runs.run import Run
from relay._spans.span import Span
from relay._spans.totals import Totals
from relay._util.dicts import get_nonempty_string


class CallSummary(NamedTuple):
    """One model, embedder or tool call."""

    #: ``model`` or ``tool``.
    grouping: str
    name: str
    seconds: float | None
    first_token: float | None
    totals: Totals


@attrs.frozen(kw_only=True)
class RunSummary:
    """The attributes of a `Run` that lists, filters and statistics read. It has no payloads."""

    id: str
    name: str
    status: str
    start: int | None
    seconds: float | None
    #: The beginning of the first user message that is not resent history.
    question: str
    session_id: str | None
    tags: Mapping[str, Any]
    scores: Mapping[str, float | bool | str]
    totals: Totals
    calls: tuple[CallSummary, ...]
    #: The hash of a trial's input. None unless `relay.evaluate` made the run.
    input_hash: str | None = None


def summarize_run(run: Run, *, include_question: bool = True) -> RunSummary:
    """Summarize `run`. The question requires its transcript, which is most of the cost."""
    return RunSummary(
        id=run.id,
        name=run.name,
        status=run.status,
        start=run.start,
        seconds=run.seconds,
        question=extract_question(run) if include_question else "",
        session_id=run.session_id,
        tags=dict(run.tags),
        scores=dict(run.scores),
        totals=run.totals,
        calls=tuple(map(_summarize_call, list_calls(run))),
        input_hash=get_nonempty_string(run.spans[0].metadata.get(INPUT_HASH)),
    )


def extract_question(run: Run) -> str:
    """Return the value of `RunSummary.question`."""
    return run.transcript.extract_question() if run.has_content else ""


def list_calls(run: Run) -> list[Span]:
    """Return the spans that `RunSummary.calls` describes, in the same order."""
    calls = (span for span in run.walk() if span.category in CALL_CATEGORIES and not span.is_mark)
    return [span for span in calls if SCORER not in span.metadata]


def _summarize_call(span: Span) -> CallSummary:
    grouping = "tool" if span.category == "tool" else "model"
    name = span.model or span.name
    return CallSummary(grouping, name, span.seconds, span.first_token, Totals.of((span,)))
