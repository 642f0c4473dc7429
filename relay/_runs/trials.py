"""The rules for reading runs that `relay.evaluate` recorded, which every reader shares."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from relay._atof.constants import CASE_HASH, SCORER
from relay._atof.text import to_text
from relay._runs.annotations import RunAnnotations
from relay._spans.span import Span, walk_spans

#: The statuses of a run that was stopped by Ctrl-C, a kill or a budget.
INTERRUPTED_STATUSES = ("cancelled", "incomplete")


class TrialIdentity(NamedTuple):
    experiment: str
    case: str
    repeat: str
    input_hash: str

    @classmethod
    def from_tags(cls, tags: Mapping[str, Any], input_hash: str) -> Self:
        experiment, case, repeat = (to_text(tags.get(key)) for key in cls._fields[:3])
        return cls(experiment, case, repeat, input_hash)


def select_current_trials[T](trials: Iterable[tuple[TrialIdentity, T]]) -> list[T]:
    """Return the last value of each identity that has its case's latest input.

    `trials` must be finished, and in order of starting.
    """
    values: dict[TrialIdentity, T] = {}
    input_hashes: dict[tuple[str, str], str] = {}
    for identity, value in trials:
        values[identity] = value
        input_hashes[identity.experiment, identity.case] = identity.input_hash
    return [
        value
        for identity, value in values.items()
        if identity.input_hash == input_hashes[identity.experiment, identity.case]
    ]


def normalize_trial(root: Span, annotations: RunAnnotations) -> Span:
    """Return a trial's root span with its current scores, and `SCORER` on all scorers' spans."""
    # `relay.score` in a task that is itself an agent scores that agent, which is the root's child.
    agents = [span for span in root.children if span.category == "agent"]
    scores = dict(agents[0].commented_scores or {}) if len(agents) == 1 else {}
    scores |= root.commented_scores or {}
    scorers = {span.name: span for span in root.children if CASE_HASH in span.metadata}
    for name, timed_score in annotations.scores.get(root.uuid, {}).items():
        scorer = scorers.get(name)
        if scorer and scorer.status != "completed" and timed_score.micros < (scorer.start or 0):
            del scores[name]  # It is the score for an earlier version of the case.
    children = [
        _mark_scorer(span) if CASE_HASH in span.metadata else span for span in root.children
    ]
    return root.replace(children=tuple(children), commented_scores=scores or None)


def _mark_scorer(scorer: Span) -> Span:
    """Add `SCORER` to spans from daemon threads and other processes, which inherit no tags."""
    marked_spans: dict[Span, Span] = {}
    for span, _ in reversed(list(walk_spans([scorer]))):
        marked_spans[span] = span.replace(
            metadata={SCORER: scorer.name} | span.metadata,
            children=tuple(marked_spans[child] for child in span.children),
        )
    return marked_spans[scorer]
