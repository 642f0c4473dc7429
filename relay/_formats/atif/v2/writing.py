"""Translates v1.7 documents into the records of an ATIF v2.0 *trajectories* file."""

from collections.abc import Iterator

from relay._atof.constants import Json
from relay._formats.atif.parts import TOKEN_FIELDS, parse_timestamp
from relay._formats.atif.v2.extensions import add_compat, pop_v2_fields
from relay._formats.atif.v2.metrics import format_metrics, pop_invalid_counts
from relay._formats.atif.v2.outcomes import move_outcome
from relay._formats.atif.v2.step_writing import StepWriter
from relay._formats.atif.v2.vocabulary import METRIC_FIELDS, TRAJECTORY_STATUSES
from relay._util.dicts import ensure_dict, get_nonempty_string, list_dicts, omit_keys, omit_nulls

META_RECORD = {
    "type": "meta",
    "meta": {"schema_version": "ATIF-v2.0", "document_type": "trajectories"},
}

# The fields that a run which was read from v2.0 gets back from ``extra.atif_v2``.
_TRAJECTORY_FIELDS = frozenset(
    "version title principal status environments modified_fields extensions parent_trajectory_id"
    " parent_reason parent_event_id parent_action_id parent_step_id session".split()
)
_AGENT_FIELDS = frozenset(
    "role identifier model skills mcp_servers subagents modified_fields extensions"
    " tool_fields".split()
)
_TOTAL_FIELDS = frozenset(
    "total_cache_write_tokens total_reasoning_tokens total_llm_calls total_duration_ms cost_source"
    " granular extensions".split()
)
_SUMMED_METRICS = (
    "input_tokens output_tokens cache_read_tokens cache_write_tokens reasoning_tokens cost_usd"
).split()
#: The keys of ``final_metrics.extra`` that v2.0 makes redundant, as its totals exclude subagents.
_BREAKDOWN_KEYS = [f"{owner}_{name}" for owner in ("root", "subagent") for name in TOKEN_FIELDS]


def convert_to_v2(
    document: Json, trajectory_id: str, status: str, used_ids: set[tuple[str, str]]
) -> Iterator[Json]:
    """Yield the records of `document` and its subagents, which share its payloads.

    `status` is that of the run. `used_ids` has the type and the id of the file's earlier records,
    and is updated.
    """
    document = document | {"trajectory_id": trajectory_id}
    return _convert_trajectory(
        document, _allocate_id(trajectory_id, used_ids), {}, status, used_ids
    )


def _allocate_id(preferred_id: str, used_ids: set[tuple[str, str]]) -> str:
    trajectory_id, number = preferred_id, len(used_ids)
    while ("trajectory", trajectory_id) in used_ids:
        trajectory_id, number = f"{preferred_id}#{number}", number + 1
    used_ids.add(("trajectory", trajectory_id))
    return trajectory_id


def _convert_trajectory(
    document: Json,
    trajectory_id: str,
    lineage: Json,
    status: str | None,
    used_ids: set[tuple[str, str]],
) -> Iterator[Json]:
    extra = dict(document.get("extra") or {})
    header = pop_v2_fields(extra, _TRAJECTORY_FIELDS) | lineage
    subagents = [
        (_allocate_id(subagent.get("trajectory_id") or trajectory_id, used_ids), subagent)
        for subagent in document.get("subagent_trajectories") or ()
    ]
    v1_steps, header["agent"] = document["steps"], _format_agent(document["agent"])
    if instructions := _get_constant_instructions(v1_steps):
        v1_steps, header["agent"]["system_instructions"] = v1_steps[1:], instructions
    writer = StepWriter({subagent.get("trajectory_id"): v2_id for v2_id, subagent in subagents})
    steps = writer.format_steps(v1_steps)
    compat = _move_status(document, extra, header, status)
    if (original_id := document.get("trajectory_id")) != trajectory_id:
        compat["original_trajectory_id"] = original_id
    compat["continued_trajectory_ref"] = document.get("continued_trajectory_ref")
    _move_tags(extra, header)
    ancestor_ids = lineage.get("ancestor_trajectory_ids", [])
    if lineage or "parent_trajectory_id" not in header:
        header |= {"ancestor_trajectory_ids": ancestor_ids, "trajectory_depth": len(ancestor_ids)}
    if subagents:
        header["child_trajectory_ids"] = [v2_id for v2_id, _ in subagents]
    header["step_count"] = len(steps)
    header["final_metrics"] = _format_totals(document, writer, header)
    header["notes"] = document.get("notes")
    add_compat(header, omit_nulls(compat), extra)
    session_id, session = document.get("session_id") or None, header.pop("session", None)
    if session_id and ("session", session_id) not in used_ids:
        used_ids.add(("session", session_id))
        if session:
            yield {"type": "session", "session_id": session_id, "session": session}
    envelope = omit_nulls({"session_id": session_id, "trajectory_id": trajectory_id})
    yield {"type": "trajectory", **envelope, "trajectory": omit_nulls(header)}
    for step in steps:
        yield {"type": "step", **envelope, "step": step}
    for v2_id, subagent in subagents:
        subagent_lineage = {
            "parent_trajectory_id": trajectory_id,
            "parent_reason": "subagent",
            **writer.parent_fields.get(v2_id, {}),
            "ancestor_trajectory_ids": [*ancestor_ids, trajectory_id],
        }
        yield from _convert_trajectory(subagent, v2_id, subagent_lineage, None, used_ids)


def _get_constant_instructions(steps: list[Json]) -> str | None:
    """Return the first step's text, if it is the system prompt of every model call."""
    extras = [step.get("extra") or {} for step in steps]
    is_constant = (
        extras
        and extras[0].get("is_system_prompt")
        and extras[0].keys() <= {"is_system_prompt", "ancestry"}
        and "observation" not in steps[0]
        and not any(
            "is_system_prompt" in extra or "context_management" in extra for extra in extras[1:]
        )
    )
    return get_nonempty_string(steps[0]["message"]) if is_constant else None


def _move_status(document: Json, extra: Json, header: Json, status: str | None) -> Json:
    """Set the status, the error and the times of `header`, and return the keys of its extension."""
    compat: Json = {}
    if type(invocation := extra.get("invocation")) is dict:
        status = invocation.get("status")
        status = status if type(status) is str and status in TRAJECTORY_STATUSES else "completed"
        move_outcome(extra, header, status)
    else:
        compat["omitted_invocation"] = True
        if "run_status" in extra:
            compat["has_run_status"] = True
            del extra["run_status"]
        invocations = [
            ensure_dict(ensure_dict(owner.get("extra")).get("invocation"))
            for step in document["steps"]
            for owner in (*(step.get("tool_calls") or ()), step)
        ]
        last_status = invocations[-1].get("status") if invocations else None
        status = status or ("incomplete" if extra.get("incomplete") else str(last_status))
        times: Json = {"invocation": {}}
        seconds = [
            value
            for invocation in invocations
            for value in (invocation.get("start_timestamp"), invocation.get("end_timestamp"))
            if type(value) is float
        ]
        timestamps = (parse_timestamp(step.get("timestamp")) for step in document["steps"])
        if seconds := seconds + [micros / 1e6 for micros in timestamps if micros]:
            times["invocation"]["start_timestamp"] = min(seconds)
            if status != "incomplete":
                times["invocation"]["end_timestamp"] = max(seconds)
        move_outcome(times, header, "completed")
    header.setdefault("status", TRAJECTORY_STATUSES.get(status, "completed"))
    return compat


def _move_tags(extra: Json, header: Json) -> None:
    """Move each tag that survives as text, ``KEY=VALUE`` or ``KEY``, from `extra` to `header`."""
    metadata = ensure_dict(extra.get("metadata"))
    tags = {
        key: key if value is True else f"{key}={value}"
        for key, value in metadata.items()
        if "=" not in key and (value is True or type(value) is str)
    }
    if tags:
        header["tags"] = list(tags.values())
        extra["metadata"] = omit_keys(metadata, *tags)
        if not extra["metadata"]:
            del extra["metadata"]


def _format_agent(agent: Json) -> Json:
    extra = dict(agent.get("extra") or {})
    fields: Json = {"name": agent["name"] or "unknown"} | pop_v2_fields(extra, _AGENT_FIELDS)
    if agent["version"] != "unknown":
        fields["version"] = agent["version"]
    if agent.get("model_name"):
        fields["model"] = {"name": agent["model_name"]} | ensure_dict(fields.get("model"))
    tool_fields = {tool["name"]: tool for tool in fields.pop("tool_fields", ())}
    for definition in agent.get("tool_definitions") or ():
        function = ensure_dict(definition.get("function")) or definition
        name = get_nonempty_string(function.get("name")) or "unknown"
        tool: Json = {"name": name}
        if type(function.get("description")) is str:
            tool["description"] = function["description"]
        if type(function.get("parameters")) is dict:
            tool["input_schema"] = function["parameters"]
        is_standard = definition == {"type": "function", "function": function} and (
            len(tool) == len(function) and name == function.get("name")
        )
        tool |= tool_fields.get(name, {})
        add_compat(tool, {} if is_standard else {"raw_tool_definition": definition})
        fields.setdefault("tools", []).append(tool)
    add_compat(fields, {} if agent["name"] else {"original_agent_name": ""}, extra)
    return fields


def _format_totals(document: Json, writer: StepWriter, header: Json) -> Json:
    """Return the ``final_metrics`` of one trajectory, which do not include its subagents."""
    v1_totals = document.get("final_metrics") or {}
    extra = omit_keys(v1_totals.get("extra") or {}, *_BREAKDOWN_KEYS)
    restored_fields = pop_v2_fields(extra, _TOTAL_FIELDS)
    call_metrics = writer.call_metrics.copy()
    undecoded_metrics = _list_stepless_metrics(document, "undecoded_calls")
    call_metrics += undecoded_metrics + _list_stepless_metrics(document, "embeddings")
    subagents = document.get("subagent_trajectories") or ()
    sums: Json = {}
    for name in _SUMMED_METRICS:
        values = [metrics[name] for metrics in call_metrics if name in metrics]
        is_partial_cost = (
            name == "cost_usd" and len(values) < len(call_metrics) - writer.free_call_count
        )
        candidates = [sum(values)] if values and not is_partial_cost else []
        # Some producers report only totals, with or without those of the subagents.
        if (total := v1_totals.get(v1_name := f"total_{METRIC_FIELDS.get(name)}")) is not None:
            for subagent in subagents:
                total -= (subagent.get("final_metrics") or {}).get(v1_name) or 0
            # A remainder of zero does not say that this trajectory's own calls reported zero.
            if round(total, 10) > 0 or not subagents:
                candidates.append(max(total, 0))
        if candidates:
            sums[name] = round(max(candidates), 10)
    compat: Json = {}
    if cached_tokens := pop_invalid_counts(sums).get("cache_read_tokens"):
        compat["unpromoted_total_cached_tokens"] = cached_tokens
    totals = {f"total_{name}": value for name, value in sums.items()}
    totals["total_steps"] = header["step_count"]
    totals["total_llm_calls"] = writer.call_count + len(undecoded_metrics)
    sources = {metrics.get("cost_source") for metrics in call_metrics if "cost_usd" in metrics}
    if "cost_usd" in sums and len(sources) == 1 and None not in sources:
        totals["cost_source"] = sources.pop()
    if "start_time" in header and "end_time" in header:
        start, end = (parse_timestamp(header[key]) or 0 for key in ("start_time", "end_time"))
        totals["total_duration_ms"] = (end - start) / 1000
    totals |= restored_fields
    add_compat(totals, compat, extra)
    return totals


def _list_stepless_metrics(document: Json, key: str) -> list[Json]:
    """Return the metrics of the calls that are in ``extra[key]``, except those of scorers."""
    entries = list_dicts(ensure_dict(document.get("extra")).get(key))
    agent_entries = (entry for entry in entries if "scorer" not in entry)
    return [format_metrics(ensure_dict(entry.get("metrics"))) for entry in agent_entries]
