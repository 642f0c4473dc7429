"""Translates the steps of one v1.7 trajectory into ATIF v2.0 steps.

Each function moves values from a shallow copy of an ``extra`` to v2.0's own fields. The remainder
goes in the extension that the format's migration uses, from which `step_reading` restores it.
"""

from collections import defaultdict

from relay._atof.constants import Json
from relay._atof.timestamps import to_rfc3339
from relay._formats.atif.parts import parse_timestamp
from relay._formats.atif.v2.content import format_content
from relay._formats.atif.v2.extensions import add_compat, pop_v2_fields
from relay._formats.atif.v2.metrics import format_metrics, is_amount, is_valid_metric
from relay._formats.atif.v2.outcomes import move_outcome, move_stop_reason, select_start_times
from relay._formats.atif.v2.vocabulary import (
    CANCELLATION_ERROR,
    COMPACTION_TRIGGERS,
    format_subagent_overlay,
)
from relay._util.dicts import ensure_dict, get_nonempty_string, omit_nulls

# The fields that a step which was read from v2.0 gets back from ``extra.atif_v2``.
_STEP_FIELDS = frozenset(
    "event_ids agent_name model citations error stop_reason modified_fields extensions".split()
)
_ACTION_FIELDS = frozenset(
    "event_ids type executor environment_name task_id task_detached uri approval canonical model"
    " modified_fields extensions".split()
)


class StepWriter:
    """Formats the steps of one trajectory. `subagent_ids` maps v1.7 ids to v2.0 ids."""

    def __init__(self, subagent_ids: dict[str | None, str]) -> None:
        self._subagent_ids = subagent_ids
        self._action_ids: set[str] = set()
        #: For the header of each referenced subagent, the fields that name what started it.
        self.parent_fields: dict[str, Json] = {}
        #: The metrics of each model call that counts in the totals.
        self.call_metrics: list[Json] = []
        #: The number of those calls. Another producer's step may stand for several.
        self.call_count = 0
        #: The number of those calls that ended without a response, and therefore have no cost.
        self.free_call_count = 0

    def format_steps(self, v1_steps: list[Json]) -> list[Json]:
        start_times = select_start_times(v1_steps)
        return [
            self._format_step(v1_step, step_id, start_times[step_id - 1])
            for step_id, v1_step in enumerate(v1_steps, 1)
        ]

    def _format_step(self, v1_step: Json, step_id: int, has_start_time: bool) -> Json:
        extra, source = dict(v1_step.get("extra") or {}), v1_step["source"]
        step = {"step_id": step_id, "source": source} | pop_v2_fields(extra, _STEP_FIELDS)
        compat: Json = {}
        content = format_content(v1_step["message"] or None)
        if (reasoning := v1_step.get("reasoning_content")) is not None:
            content.insert(0, {"type": "reasoning", "reasoning": {"text": reasoning}})
        tool_calls = v1_step.get("tool_calls") or []
        results = ensure_dict(v1_step.get("observation")).get("results") or []
        if v1_step.get("is_copied_context"):
            step["original_trajectory_id"] = "(unknown)"
            step["original_trajectory_reason"] = "continuation"
        call_count = v1_step.get("llm_call_count")
        is_call = source == "agent" and not v1_step.get("is_copied_context") and call_count != 0
        if call_count not in (None, 1) or (is_call and not content):
            compat["llm_call_count"] = 1 if call_count is None else call_count
        status = ensure_dict(extra.get("invocation")).get("status", "completed")
        if is_call:
            move_stop_reason(extra, step, status, has_tool_calls=bool(tool_calls))
        is_status_implied = status == "error" or (is_call and status == "cancelled")
        duration_ms = move_outcome(
            extra, step, status if is_status_implied else "completed", has_start_time=has_start_time
        )
        if (timestamp := v1_step.get("timestamp")) and timestamp != step.get("end_time"):
            micros = parse_timestamp(timestamp)
            if micros is not None and "invocation" not in extra:
                step["end_time"] = to_rfc3339(micros)
                if has_start_time:
                    step["start_time"] = step["end_time"]
            elif micros is None or micros != parse_timestamp(
                step.get("end_time") or step.get("start_time")
            ):
                compat["original_timestamp"] = timestamp
        if source == "agent":
            _move_model(v1_step, extra, step, compat, duration_ms if is_call else None)
        if is_call and "scorer" not in extra:
            self.call_metrics.append(step.get("metrics", {}))
            self.call_count += call_count or 1
            self.free_call_count += status != "completed" and not (
                "metrics" in v1_step or "usage_not_reported" in extra
            )
        if change := ensure_dict(extra.get("context_management")):
            step["compaction"] = _move_compaction(change, extra)
            if len(results) == 1 and self._move_summary(results[0], step):
                results = []
        if tool_calls or results:
            step["actions"] = actions = self._format_actions(tool_calls, results, step_id)
            content += [
                {"type": "action", "action_id": action["action_id"]}
                for action in actions[: len(tool_calls)]
            ]
        if content:
            step["content"] = content
        add_compat(step, compat, extra)
        return step

    def _move_summary(self, result: Json, step: Json) -> bool:
        """If ``compaction`` can hold all of `result`, put it there and return True."""
        refs = result.get("subagent_trajectory_ref") or []
        v2_ids = self._get_subagent_ids(refs)
        if (
            result.keys() - {"content", "subagent_trajectory_ref"}
            or type(result.get("content")) is not str
            or not len(refs) == len(v2_ids) <= 1
        ):
            return False
        step["compaction"]["summary"] = result["content"]
        for v2_id in v2_ids:
            step["compaction"]["compaction_trajectory_id"] = v2_id
            parent_fields = {"parent_reason": "compaction", "parent_step_id": step["step_id"]}
            self.parent_fields.setdefault(v2_id, parent_fields)
        return True

    def _get_subagent_ids(self, refs: list[Json]) -> list[str]:
        v1_ids = (ref.get("trajectory_id") for ref in refs)
        return [self._subagent_ids[key] for key in v1_ids if key and key in self._subagent_ids]

    def _format_actions(self, calls: list[Json], results: list[Json], step_id: int) -> list[Json]:
        """Return an action for each of `calls`, and then for each result that has no call."""
        call_ids = {call["tool_call_id"] for call in calls}
        indexes_by_call: dict[str, list[int]] = defaultdict(list)
        unmatched_indexes: list[int] = []
        for index, result in enumerate(results):
            call_id = result.get("source_call_id", "")
            is_matched = call_id and call_id in call_ids
            (indexes_by_call[call_id] if is_matched else unmatched_indexes).append(index)
        groups: list[tuple[Json | None, list[int]]] = [
            (call, indexes_by_call.pop(call["tool_call_id"], [])) for call in calls
        ]
        groups += [(None, [index]) for index in unmatched_indexes]
        first_indexes = [indexes[0] for _, indexes in groups if indexes]
        is_ordered = first_indexes == list(range(len(results)))
        return [
            self._format_action(
                call, {index: results[index] for index in indexes}, step_id, is_ordered=is_ordered
            )
            for call, indexes in groups
        ]

    def _format_action(
        self, call: Json | None, results: dict[int, Json], step_id: int, *, is_ordered: bool
    ) -> Json:
        compat: Json = {}
        result_extras = [dict(result.get("extra") or {}) for result in results.values()]
        last_extra = result_extras[-1] if results else {}
        call_id = call["tool_call_id"] if call else ""
        action_id = call_id
        if not call_id or call_id in self._action_ids:
            action_id = f"{call_id or 'observation'}#{len(self._action_ids) + 1}"
            while action_id in self._action_ids:
                action_id += "#"
        self._action_ids.add(action_id)
        action: Json = {"action_id": action_id, "type": "tool"}
        if call:
            extra = dict(call.get("extra") or {})
            action["name"] = call["function_name"] or "unknown"
            action["arguments"] = call["arguments"]
            if call_id.startswith("subagent:"):
                action["type"] = "system"
            if action_id != call_id:
                compat["original_tool_call_id"] = call_id
            if not call["function_name"]:
                compat["original_function_name"] = ""
        else:
            extra, compat["synthetic_observation"] = last_extra, True
            if source_call_id := next(iter(results.values())).get("source_call_id"):
                extra["source_call_id"] = source_call_id
            if get_nonempty_string(extra.get("function_name")) and "source_call_id" not in extra:
                action["name"] = extra.pop("function_name")
                if type(extra.get("arguments")) is dict:
                    action["arguments"] = extra.pop("arguments")
            else:
                action |= {"type": "internal", "name": "observation"}
        action |= pop_v2_fields(extra, _ACTION_FIELDS)
        status = ensure_dict(extra.get("invocation")).get("status")
        has_failed = status == "error"
        # v2.0 has no status for an action. One that ended without `errored` has succeeded.
        if status == "cancelled":
            action["error"] = CANCELLATION_ERROR
        if has_failed or status == "cancelled" or last_extra.get("is_error"):
            action["errored"] = True
            if not last_extra.pop("is_error", False):
                last_extra["is_error"] = False
            if has_failed and last_extra.get("status") == "error":
                del last_extra["status"]
        error_status = "cancelled" if status == "cancelled" else "error"
        implied_status = error_status if "errored" in action else "completed"
        move_outcome(extra, action, implied_status, has_end_time=status != "paused")
        if call and (extra or ("errored" in action and not results)):
            compat["tool_call_extra"] = extra
        descriptors, output, v2_ids = [], [], []
        for (index, result), result_extra in zip(results.items(), result_extras, strict=True):
            parts = format_content(result.get("content"))
            output += parts
            descriptor: Json = {"result_index": index, "part_count": len(parts)}
            if refs := result.get("subagent_trajectory_ref"):
                v2_ids += (referenced_ids := self._get_subagent_ids(refs))
                has_extra = any(ref.get("extra") for ref in refs)
                if len(results) > 1 or len(referenced_ids) < len(refs) or has_extra:
                    descriptor["subagent_trajectory_ref"] = refs
            descriptors.append(descriptor | ({"extra": result_extra} if result_extra else {}))
        if len(descriptors) > 1:
            compat["observation_results"] = descriptors
        elif descriptors:
            compat |= omit_nulls(
                {
                    "observation_extra": descriptors[0].get("extra"),
                    "observation_result_index": None if is_ordered else next(iter(results)),
                    "subagent_trajectory_ref": descriptors[0].get("subagent_trajectory_ref"),
                    "has_empty_observation_result": None if output else True,
                }
            )
        if output:
            action["output"] = output
        if v2_ids:
            action.setdefault("canonical", format_subagent_overlay(v2_ids))
        for v2_id in v2_ids:
            parent_fields = {"parent_action_id": action_id, "parent_step_id": step_id}
            self.parent_fields.setdefault(v2_id, parent_fields)
        add_compat(action, compat)
        return action


def _move_model(
    v1_step: Json, extra: Json, step: Json, compat: Json, duration_ms: float | None
) -> None:
    """Set the ``model`` and the ``metrics`` of an agent step."""
    model_fields = {"name": v1_step["model_name"]} if v1_step.get("model_name") else {}
    if type(effort := v1_step.get("reasoning_effort")) is str:
        model_fields["reasoning_effort"] = effort
    elif is_amount(effort):
        model_fields["reasoning_budget"] = effort
    elif effort is not None:
        compat["raw_reasoning_effort"] = effort
    if model_fields:
        step["model"] = model_fields | ensure_dict(step.get("model"))
    metrics = format_metrics(v1_step.get("metrics") or {})
    if is_amount(extra.get("time_to_first_token")):
        metrics["time_to_first_token_ms"] = round(extra.pop("time_to_first_token") * 1000, 6)
    if duration_ms is not None:
        metrics.setdefault("duration_ms", duration_ms)
    if metrics:
        step["metrics"] = metrics


def _move_compaction(change: Json, extra: Json) -> Json:
    """Return the ``compaction`` for `change`, and leave in `extra` only what it cannot hold."""
    remainder, compaction = dict(change), {}
    has_trigger = (
        change.get("type") == "compaction" and change.get("trigger") in COMPACTION_TRIGGERS
    )
    if has_trigger:
        del remainder["type"]
    for name, v1_name in (("trigger", "trigger" if has_trigger else "type"), ("boundary",) * 2):
        if get_nonempty_string(remainder.setdefault(v1_name, None)):
            compaction[name] = remainder.pop(v1_name)
    for name in ("tokens_before", "tokens_after"):
        if is_valid_metric(name, remainder.get(name)):
            compaction[name] = remainder.pop(name)
    extra["context_management"] = remainder
    if not remainder:
        del extra["context_management"]
    return compaction
