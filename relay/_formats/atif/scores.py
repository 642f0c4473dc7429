"""Finds the spans in a stored trajectory, and adds the scores that were recorded later."""

from collections.abc import Callable, Iterator, Mapping

from relay._atof.constants import Json
from relay._formats.atif.documents import walk_trajectories
from relay._formats.atif.parts import update_scores
from relay._formats.atif.v2.vocabulary import V1_NAMESPACE
from relay._spans.span import Score
from relay._util.dicts import ensure_dict

# The keys that lead to the `extra` of a span. A payload, which may hold a trajectory, is not one.
_CONTAINER_KEYS = frozenset(
    "steps subagent_trajectories tool_calls observation results extra earlier_attempts verdicts"
    " embeddings scopes undecoded_calls trajectory step actions extensions tool_call_extra"
    f" observation_extra {V1_NAMESPACE}".split()
)


def iter_span_extras(value: object) -> Iterator[tuple[str, Json]]:
    """Yield the uuid and the ``extra`` of each span in a v1 trajectory or in v2 records."""
    if type(value) is list:
        for item in value:
            yield from iter_span_extras(item)
    elif type(value) is dict:
        uuid = ensure_dict(value.get("ancestry")).get("function_id")
        if type(uuid) is str and "invocation" in value:
            yield uuid, value
        for key in value.keys() & _CONTAINER_KEYS:
            yield from iter_span_extras(value[key])


def add_scores(
    trajectory: Json, default_id: str, get_scores: Callable[[str], Mapping[str, Score]]
) -> None:
    """Add scores that were recorded later to a stored trajectory and to each of its spans."""
    for uuid, extra in iter_span_extras(trajectory):
        if commented_scores := get_scores(uuid):
            update_scores(extra, commented_scores)
    for document in walk_trajectories(trajectory):
        if commented_scores := get_scores(document.get("trajectory_id") or default_id):
            document["extra"] = ensure_dict(document.get("extra"))
            update_scores(document["extra"], commented_scores)
