"""Traverses the JSON of a v1 trajectory whose shape has been checked."""

from collections.abc import Iterator

from relay._atof.constants import Json
from relay._util.dicts import ensure_dict


def walk_trajectories(trajectory: Json) -> Iterator[Json]:
    """Yield `trajectory`, and its subagents at any depth."""
    yield trajectory
    for subagent in trajectory.get("subagent_trajectories") or ():
        yield from walk_trajectories(subagent)


def iter_results(trajectory: Json) -> Iterator[Json]:
    for step in trajectory["steps"]:
        yield from ensure_dict(step.get("observation")).get("results") or ()


def iter_part_lists(trajectory: Json) -> Iterator[list[Json]]:
    """Yield each message and each result's content that is a list, without those of subagents."""
    contents = [step["message"] for step in trajectory["steps"]]
    contents += (result.get("content") for result in iter_results(trajectory))
    return (content for content in contents if type(content) is list)
