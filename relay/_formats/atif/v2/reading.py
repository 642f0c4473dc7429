"""Translates the records of an ATIF v2.0 *trajectories* file into v1.7 documents."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import attrs

from relay._atof.constants import Json
from relay._formats.atif.v2.extensions import add_unmapped_fields, pop_compat
from relay._formats.atif.v2.outcomes import read_outcome
from relay._formats.atif.v2.step_reading import StepReader, pop_model_name
from relay._formats.atif.v2.vocabulary import TOTAL_FIELDS, TRAJECTORY_STATUSES
from relay._util.dicts import omit_keys, omit_nulls

_SPAN_STATUSES = {value: key for key, value in TRAJECTORY_STATUSES.items()} | {
    "max_steps": "error",
    "context_limit": "error",
}
#: A trajectory with any other ``parent_reason``, such as a fork or a retry, is a run of its own.
_EMBEDDED_REASONS = (None, "subagent", "compaction")
#: These follow from the steps and from the nesting.
_DERIVED_FIELDS = (
    "step_count",
    "first_step_id",
    "parent_steps_excluded",
    "ancestor_trajectory_ids",
    "child_trajectory_ids",
    "trajectory_depth",
)
_PARENT_FIELDS = ("parent_trajectory_id", "parent_reason", "parent_action_id", "parent_step_id")


@attrs.define
class _Trajectory:
    id: str
    session_id: str | None
    header: Json
    steps: list[Json] = attrs.Factory(list)
    #: The extension records and the records of unknown types that belong to it.
    other_records: list[Json] = attrs.Factory(list)


def convert_from_v2(records: Iterable[Json]) -> Iterator[Json]:
    """Yield a v1.7 document for each root trajectory in `records`, with its subagents embedded.

    A v2.0 field that v1.7 lacks is kept in the ``atif_v2`` key of the nearest ``extra``. All the
    records are held in memory. Their types are not checked.
    """
    converter = _DocumentConverter()
    for record in records:
        converter.add_record(record)
    return converter.iter_documents()


class _DocumentConverter:
    def __init__(self) -> None:
        self._trajectories: dict[str, _Trajectory] = {}
        self._sessions: dict[str | None, Json] = {}
        self._unassigned_records: list[Json] = []

    def add_record(self, record: Json) -> None:
        trajectory = self._trajectories.get(record.get("trajectory_id", ""))
        match record["type"]:
            case "trajectory":
                header, trajectory_id = record["trajectory"], record["trajectory_id"]
                if trajectory:
                    raise ValueError(f"trajectory_id {trajectory_id!r} is declared twice")
                self._trajectories[trajectory_id] = _Trajectory(
                    trajectory_id, record.get("session_id"), header
                )
            case "step":
                if trajectory is None:
                    raise ValueError(
                        f"a step has the undeclared trajectory_id {record['trajectory_id']!r}"
                    )
                trajectory.steps.append(record["step"])
            case "session":
                self._sessions[record["session_id"]] = record["session"]
            case "meta":
                if meta := omit_keys(record["meta"], "schema_version", "document_type", "manifest"):
                    self._unassigned_records.append({"type": "meta", "meta": meta})
            case _:
                (trajectory.other_records if trajectory else self._unassigned_records).append(
                    record
                )

    def iter_documents(self) -> Iterator[Json]:
        roots: list[_Trajectory] = []
        children: dict[str, list[_Trajectory]] = defaultdict(list)
        for trajectory in self._trajectories.values():
            self._check_lineage(trajectory)
            parent = self._get_parent(trajectory)
            if parent and trajectory.header.get("parent_reason") in _EMBEDDED_REASONS:
                children[parent.id].append(trajectory)
            else:
                roots.append(trajectory)
        for root in roots:
            root.other_records += self._unassigned_records
            self._unassigned_records = []
            yield self._convert_trajectory(root, children, is_root=True)

    def _get_parent(self, trajectory: _Trajectory) -> _Trajectory | None:
        return self._trajectories.get(trajectory.header.get("parent_trajectory_id", ""))

    def _check_lineage(self, trajectory: _Trajectory) -> None:
        visited_ids = {trajectory.id}
        while parent := self._get_parent(trajectory):
            if parent.id in visited_ids:
                raise ValueError(f"parent_trajectory_id {parent.id!r} forms a cycle")
            visited_ids.add(parent.id)
            trajectory = parent

    def _resolve_steps(self, trajectory: _Trajectory) -> list[Json]:
        """Return the steps of `trajectory`, after any that it inherits without repeating them."""
        header, steps = trajectory.header, trajectory.steps
        if not (header.get("parent_steps_excluded") and (parent := self._get_parent(trajectory))):
            return steps
        first_step_id = steps[0]["step_id"] if steps else (header.get("parent_step_id") or 0) + 1
        return [
            {"original_trajectory_id": parent.id} | step
            for step in self._resolve_steps(parent)
            if step["step_id"] < first_step_id
        ] + steps

    def _convert_trajectory(
        self, trajectory: _Trajectory, children: dict[str, list[_Trajectory]], *, is_root: bool
    ) -> Json:
        fields = omit_keys(
            trajectory.header, *_DERIVED_FIELDS, *(() if is_root else _PARENT_FIELDS)
        )
        compat = pop_compat(fields)
        is_migrated = "schema_version" in compat
        extra = dict(compat.get("extra") or {})
        own_children = children.get(trajectory.id, [])
        subagents = [
            self._convert_trajectory(child, children, is_root=False) for child in own_children
        ]
        agent_fields = dict(fields.pop("agent"))
        instructions = agent_fields.pop("system_instructions", None)
        reader = StepReader(None if is_migrated else instructions, is_migrated=is_migrated)
        for child, subagent in zip(own_children, subagents, strict=True):
            action_id = child.header.get("parent_action_id")
            reader.add_subagent(child.id, subagent["trajectory_id"], action_id)
        steps = reader.read_steps(self._resolve_steps(trajectory))
        if reader.stepless_calls:
            extra["undecoded_calls"] = [*extra.get("undecoded_calls", ()), *reader.stepless_calls]
        _read_status(fields, compat, trajectory.steps, extra)
        if tags := fields.pop("tags", None):
            pairs = (tag.partition("=") for tag in tags)
            metadata = {key: value if separator else True for key, separator, value in pairs}
            extra["metadata"] = metadata | extra.get("metadata", {})
        final_metrics = _read_final_metrics(
            fields.pop("final_metrics", None) or {}, [] if is_migrated else subagents, len(steps)
        )
        notes = fields.pop("notes", None)
        if is_root and (session := self._sessions.pop(trajectory.session_id, None)):
            fields["session"] = session
        fields["records"] = trajectory.other_records
        fields["continuation_segments"] = compat.get("continuation_segments")
        document = {
            "schema_version": "ATIF-v1.7",
            "session_id": None if compat.get("omitted_session_id") else trajectory.session_id,
            "trajectory_id": compat.get("original_trajectory_id") or trajectory.id,
            "agent": _read_agent(agent_fields),
            "steps": steps,
            "notes": notes,
            "final_metrics": None if compat.get("omitted_final_metrics") else final_metrics,
            "continued_trajectory_ref": compat.get("continued_trajectory_ref"),
            "subagent_trajectories": subagents or None,
            "extra": add_unmapped_fields(extra, fields),
        }
        return omit_nulls(document)


def _read_status(fields: Json, compat: Json, steps: list[Json], extra: Json) -> None:
    """Move the status, the error and the times from a header's `fields` to `extra`."""
    v2_status = fields.get("status")
    status = _SPAN_STATUSES.get(v2_status or "completed", "completed")
    if TRAJECTORY_STATUSES[status] == v2_status:
        del fields["status"]
    elif status == "error":
        fields.setdefault("error", {"code": v2_status})
    # The format's package reports `running` unless the last step has a final `stop_reason`. No step
    # of a migrated file has one, and neither has a system step after the final answer.
    is_migrated = "schema_version" in compat
    if status == "incomplete" and not compat and steps and steps[-1]["source"] == "system":
        last_turn = next((step for step in reversed(steps) if step["source"] != "system"), {})
        status = "completed" if last_turn.get("stop_reason") == "completed" else status
    if compat.get("omitted_invocation") or (is_migrated and status in ("incomplete", "completed")):
        fields.pop("start_time", None)
        fields.pop("end_time", None)
        if compat.get("has_run_status"):
            extra["run_status"] = status
    else:
        read_outcome(fields, extra, status)


def _read_agent(fields: Json) -> Json:
    compat = pop_compat(fields)
    definitions = []
    for tool in map(dict, fields.pop("tools", None) or ()):
        function = {
            "name": tool["name"],
            "description": tool.pop("description", None),
            "parameters": tool.pop("input_schema", None),
        }
        definitions.append(
            pop_compat(tool).get("raw_tool_definition")
            or {"type": "function", "function": omit_nulls(function)}
        )
        if len(tool) > 1:
            fields.setdefault("tool_fields", []).append(tool)
    agent = {
        "name": compat.get("original_agent_name", fields.pop("name")),
        "version": fields.pop("version", None) or "unknown",
        "model_name": pop_model_name(fields),
        "tool_definitions": definitions or None,
        "extra": add_unmapped_fields(dict(compat.get("extra") or {}), fields),
    }
    return omit_nulls(agent)


def _read_final_metrics(v2_totals: Json, subagents: list[Json], step_count: int) -> Json:
    """Return v1.7 totals, which include `subagents`. Those of v2.0 cover one trajectory."""
    fields = omit_keys(v2_totals, "total_steps")
    compat = pop_compat(fields)
    totals = {v1_name: fields.pop(name, None) for name, v1_name in TOTAL_FIELDS.items()}
    if totals["total_cached_tokens"] is None:
        totals["total_cached_tokens"] = compat.get("unpromoted_total_cached_tokens")
    addends = [totals, *(subagent.get("final_metrics", {}) for subagent in subagents)]
    addends = [addend for addend in addends if any(map(addend.get, TOTAL_FIELDS.values()))]
    extra = dict(compat.get("extra") or {})
    for name in TOTAL_FIELDS.values() if subagents else ():
        values = [addend[name] for addend in addends if addend.get(name) is not None]
        is_partial_cost = name == "total_cost_usd" and (
            len(values) < len(addends) or "unpriced_calls" in extra
        )
        totals[name] = round(sum(values), 10) if values and not is_partial_cost else None
    return omit_nulls(
        totals | {"total_steps": step_count, "extra": add_unmapped_fields(extra, fields)}
    )
