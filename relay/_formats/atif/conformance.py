"""Applies the ATIF v1 rules that `repair` leaves, because reading does not depend on them."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from relay._atof.constants import Json
from relay._formats.atif.repair import store_unmapped_fields
from relay._formats.atif.serialization import unstructure_model
from relay._formats.atif.writer import create_placeholder_step
from relay._util.dicts import ensure_dict, list_dicts

_AGENT_ONLY_KEYS = "model_name", "reasoning_effort", "reasoning_content", "tool_calls", "metrics"
_PART_KEYS = frozenset({"type", "text", "source"})
_SOURCE_KEYS = frozenset({"media_type", "path", "duration_sec"})


def conform_trajectory(trajectory: Json, embedded_ids: set[str] | None = None) -> Json:
    """Return a valid copy of a repaired trajectory. A forbidden value moves to ``extra``."""
    embedded_ids = embedded_ids or set(iter_embedded_ids(trajectory))
    version = trajectory.get("schema_version")
    if not version or (version < "ATIF-v1.7" and not trajectory.get("session_id")):
        version = "ATIF-v1.7"
    subagents = [
        conform_trajectory(subagent, embedded_ids)
        for subagent in trajectory.get("subagent_trajectories") or ()
    ]
    earlier_call_ids: set[str] = set()
    steps = [_conform_step(step, earlier_call_ids, embedded_ids) for step in trajectory["steps"]]
    agent = trajectory["agent"]
    return trajectory | {
        "schema_version": version,
        "agent": agent | {key: agent[key] or "unknown" for key in ("name", "version")},
        "steps": steps or [unstructure_model(create_placeholder_step())],
        **({"subagent_trajectories": subagents} if subagents else {}),
    }


def iter_embedded_ids(trajectory: object) -> Iterator[str]:
    """Yield the id of each subagent at any depth. `trajectory` need not be valid."""
    for subagent in list_dicts(ensure_dict(trajectory).get("subagent_trajectories")):
        yield str(subagent.get("trajectory_id"))
        yield from iter_embedded_ids(subagent)


def _conform_step(step: Json, earlier_call_ids: set[str], embedded_ids: set[str]) -> Json:
    """Return a valid copy of `step`, and add the ids of its calls to `earlier_call_ids`."""
    invalid_keys: list[str] = []
    if step["source"] != "agent":
        invalid_keys += _AGENT_ONLY_KEYS
    elif step.get("llm_call_count") == 0:
        invalid_keys += "metrics", "reasoning_content"
    if (step.get("llm_call_count") or 0) < 0:
        invalid_keys.append("llm_call_count")
    try:
        datetime.fromisoformat(step.get("timestamp") or "")
    except ValueError:
        invalid_keys.append("timestamp")
    step = _conform_content(_move_to_extra(step, invalid_keys), "message")
    call_ids = {call["tool_call_id"] for call in step.get("tool_calls") or ()}
    earlier_call_ids |= call_ids
    if observation := step.get("observation"):
        results = [_conform_result(result, embedded_ids) for result in observation["results"]]
        step["observation"] = {"results": results}
        for result in results:
            if (call_id := result.get("source_call_id")) is not None and call_id not in call_ids:
                # The reader links ``extra.source_call_id`` to a call of an earlier step.
                key = "source_call_id" if call_id in earlier_call_ids else "original_source_call_id"
                store_unmapped_fields(result, {key: result.pop("source_call_id")})
    return step


def _conform_result(result: Json, embedded_ids: set[str]) -> Json:
    result = _conform_content(dict(result), "content")
    refs = result.get("subagent_trajectory_ref") or []
    if unresolved_refs := [
        ref
        for ref in refs
        if not ref.get("trajectory_path") and ref.get("trajectory_id") not in embedded_ids
    ]:
        store_unmapped_fields(result, {"subagent_trajectory_ref": unresolved_refs})
        result["subagent_trajectory_ref"] = [ref for ref in refs if ref not in unresolved_refs]
    return result


def _conform_content(owner: Json, key: str) -> Json:
    """Remove the unknown keys of content parts. A part has no ``extra``, so `owner`'s has them."""
    if type(owner.get(key)) is list:
        owner[key] = parts = list(map(dict, owner[key]))
        for index, part in enumerate(parts):
            unmapped_fields = {name: part.pop(name) for name in sorted(part.keys() - _PART_KEYS)}
            if part.get("source"):
                part["source"] = source = dict(part["source"])
                unmapped_fields |= {
                    name: source.pop(name) for name in sorted(source.keys() - _SOURCE_KEYS)
                }
            if unmapped_fields:
                store_unmapped_fields(owner, {f"{key}[{index}]": unmapped_fields})
    return owner


def _move_to_extra(owner: Json, keys: Iterable[str]) -> Json:
    """Return a copy of `owner` in which the values of `keys` are in ``extra``."""
    owner = dict(owner)
    store_unmapped_fields(
        owner, {key: owner.pop(key) for key in keys if owner.get(key) is not None}
    )
    return owner
