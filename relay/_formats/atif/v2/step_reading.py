"""Translates the steps of one ATIF v2.0 trajectory into v1.7 steps.

Each function removes the fields that it translates from a shallow copy of a v2.0 object, named
`fields`, so that the remainder can be kept in ``extra``.
"""

from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter

from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._formats.atif.parts import format_arguments
from relay._formats.atif.v2.content import read_content
from relay._formats.atif.v2.extensions import add_unmapped_fields, pop_compat
from relay._formats.atif.v2.metrics import read_metrics
from relay._formats.atif.v2.outcomes import find_response_time, read_outcome, read_stop_reason
from relay._formats.atif.v2.vocabulary import (
    CANCELLATION_ERROR,
    COMPACTION_TRIGGERS,
    V1_NAMESPACE,
    format_subagent_overlay,
)
from relay._util.dicts import ensure_dict, list_dicts, omit_keys, omit_nulls, select_keys

#: The types of the actions that no model requested.
_HARNESS_ACTION_TYPES = ("system", "policy", "internal")


class StepReader:
    """Reads the steps of one trajectory, whose agent has the system prompt `instructions`."""

    def __init__(self, instructions: str | None, *, is_migrated: bool) -> None:
        self._instructions = instructions
        self._is_migrated = is_migrated
        self._steps: list[Json] = []
        #: The v1.7 id of each subagent, by its v2.0 id.
        self._subagent_ids: dict[str, str] = {}
        self._subagents_by_action: dict[str | None, list[str]] = defaultdict(list)
        #: The model calls that an action or a system step made, as ``undecoded_calls`` entries.
        self.stepless_calls: list[Json] = []

    def add_subagent(self, v2_id: str, v1_id: str, action_id: str | None) -> None:
        self._subagent_ids[v2_id] = v1_id
        self._subagents_by_action[action_id].append(v2_id)

    def read_steps(self, v2_steps: list[Json]) -> list[Json]:
        self._add_instructions()
        context: list[Json] = []
        for v2_step in v2_steps:
            compaction = v2_step.get("compaction")
            if compaction is None or v2_step["source"] == "system":
                self._add_step(v2_step)
            else:
                self._add_step({"source": "system", "compaction": compaction})
            if compaction is not None and compaction.get("boundary", "replace") == "replace":
                self._add_instructions()
                # The steps outside the compacted range remain in the context.
                start, end = compaction.get("step_id_start", 1), compaction.get("step_id_end")
                context = [step for step in context if end and not start <= step["step_id"] <= end]
                for step in context:
                    self._add_step(_copy_as_context(step))
            if compaction is not None and v2_step["source"] != "system":
                self._add_step(omit_keys(v2_step, "compaction"))
            if v2_step["source"] != "system":
                context.append(v2_step)
        steps = self._steps or [{"source": "system", "message": ""}]
        return [{"step_id": step_id} | step for step_id, step in enumerate(steps, 1)]

    def _add_instructions(self) -> None:
        if self._instructions:
            extra = {"is_system_prompt": True}
            self._steps.append({"source": "system", "message": self._instructions, "extra": extra})

    def _add_step(self, v2_step: Json) -> None:
        fields = omit_keys(v2_step, "step_id")
        compat = pop_compat(fields)
        extra = dict(compat.get("extra") or {})
        source = fields.pop("source")
        if not compat and source == "agent" and (response_time := find_response_time(fields)):
            fields["end_time"] = response_time
        step: Json = {"source": source if source in ("user", "agent") else "system"}
        if source != step["source"]:
            fields["source"] = source
        start_time, end_time = fields.get("start_time"), fields.get("end_time")
        is_timed_at_end = (source == "agent" or "invocation" in extra) and not self._is_migrated
        step["timestamp"] = (
            compat.get("original_timestamp") or (is_timed_at_end and end_time) or start_time
        ) or end_time
        if self._is_migrated:  # The migration copied both times from the timestamp.
            fields = omit_keys(fields, "start_time", "end_time")
        parts = fields.pop("content", None) or []
        reasoning_texts = [
            text for part in parts if (text := ensure_dict(part.get("reasoning")).get("text"))
        ]
        if source == "agent":
            step["reasoning_content"] = "\n\n".join(reasoning_texts) or None
        message = read_content(parts, fields, skips_reasoning=source == "agent")
        step["message"] = message or ""
        if fields.pop("original_trajectory_id", None):
            fields.pop("original_trajectory_reason", None)
            step["is_copied_context"] = True
        actions = fields.pop("actions", None) or []
        harness_actions = []
        if not compat:
            harness_actions = [action for action in actions if _is_harness_action(action, source)]
            actions = [action for action in actions if not _is_harness_action(action, source)]
        is_call = source == "agent" and "is_copied_context" not in step
        if is_call:
            is_empty = not (compat or parts or actions or {"metrics", "model", "error"} & {*fields})
            default_count = None if self._is_migrated else int(not is_empty)
            step["llm_call_count"] = compat.get("llm_call_count", default_count)
        if source == "agent":
            _read_model(fields, compat, step, extra)
        else:
            self._add_stepless_call(fields, "model")
        if is_call and step["llm_call_count"] != 0:
            read_stop_reason(fields, extra, has_results=any("output" in item for item in actions))
        elif "invocation" in extra and not self._is_migrated:
            read_outcome(fields, extra, "error" if "error" in fields else "completed")
        elif fields.get("error") and source == "system" and "compaction" not in fields:
            # The harness reported an error, which is not a message to the model.
            extra = {"event_name": "error", "data": fields.pop("error")} | extra
        if start_time == end_time or not (start_time and end_time):
            fields.pop("start_time", None)
            fields.pop("end_time", None)
        step["tool_calls"], results = self._read_actions(actions, source)
        if (compaction := fields.pop("compaction", None)) is not None:
            results += self._read_compaction(dict(compaction), step, extra, is_native=not compat)
        step["observation"] = {"results": results} if results else None
        step["extra"] = add_unmapped_fields(extra, fields)
        self._steps.append(omit_nulls(step))
        if harness_actions:
            observation = {"results": self._read_actions(harness_actions, "system")[1]}
            results_step = {"source": "system", "message": "", "observation": observation}
            self._steps.append(results_step | select_keys(step, "is_copied_context"))

    def _read_compaction(
        self, fields: Json, step: Json, extra: Json, *, is_native: bool
    ) -> list[Json]:
        """Set ``context_management`` in `extra`, and return the result that holds the summary."""
        compat = pop_compat(fields)
        summary, trigger = fields.pop("summary", None), fields.pop("trigger", None)
        subagent_id = self._subagent_ids.get(fields.pop("compaction_trajectory_id", ""))
        change = {"type": trigger or "compaction", "boundary": "replace"} | fields
        if trigger in COMPACTION_TRIGGERS:
            change |= {"type": "compaction", "trigger": trigger}
        stored_change = ensure_dict(extra.get("context_management"))
        if self._is_migrated:
            extra["context_management"] = stored_change or change
            if "compaction_observation" in compat:
                return [entry["result"] for entry in compat["compaction_observation"]]
            summary = None
        else:
            extra["context_management"] = change | stored_change
        if is_native and summary:
            step["message"] = "" if step["message"] == summary else step["message"]
            self._merge_previous_compaction(step, extra)
        refs = [{"trajectory_id": subagent_id}] if subagent_id else None
        result = omit_nulls({"content": summary, "subagent_trajectory_ref": refs})
        return [result] if result else []

    def _merge_previous_compaction(self, step: Json, extra: Json) -> None:
        """Join the two consecutive steps by which Claude Code reports one compaction."""
        index = -2 if self._instructions else -1
        previous_step = self._steps[index] if len(self._steps) >= -index else {}
        previous_extra = previous_step.get("extra", {})
        previous_change = previous_extra.get("context_management", {})
        is_adjacent = not self._instructions or self._steps[-1:] == self._steps[:1]
        boundaries = previous_change.get("boundary"), extra["context_management"]["boundary"]
        if is_adjacent and boundaries == ("replace", "replace"):
            results = previous_step.get("observation", {}).get("results", [])
            if all(result.keys() == {"content"} for result in results):
                del self._steps[index:]
                texts = [previous_step["message"], *map(itemgetter("content"), results)]
                step["message"] = "\n".join(map(to_text, filter(None, [*texts, step["message"]])))
                extra["context_management"] |= previous_change
                extra |= previous_extra | extra

    def _add_stepless_call(self, fields: Json, default_name: str) -> None:
        if {"input_tokens", "output_tokens", "cost_usd"} & {*(fields.get("metrics") or ())}:
            name = ensure_dict(fields.get("model")).get("name") or default_name
            metrics = read_metrics(dict(fields.pop("metrics")))
            self.stepless_calls.append({"name": name, "metrics": metrics})

    def _read_actions(
        self, actions: list[Json], source: str
    ) -> tuple[list[Json] | None, list[Json]]:
        """Return the tool calls and the results of `actions`."""
        tool_calls = []
        indexed_results: list[tuple[int, Json]] = []
        for action in actions:
            fields = dict(action)
            compat = pop_compat(fields)
            action_id, name = fields.pop("action_id"), fields.pop("name")
            call_id = compat.get("original_tool_call_id", action_id)
            name = compat.get("original_function_name", name)
            arguments = fields.pop("arguments", None)
            is_error = bool(fields.pop("errored", "error" in fields))
            status = "error" if is_error else "completed"
            if fields.get("error") == CANCELLATION_ERROR:
                status = "cancelled"
                del fields["error"]
            self._add_stepless_call(fields, name)
            results = self._read_results(action_id, fields, compat)
            is_call = source == "agent" and not compat.get("synthetic_observation")
            has_ended = is_error or "end_time" in fields
            if not results and (not is_call or (has_ended and "tool_call_extra" not in compat)):
                results = [(0, {})]
            if is_error and results:
                results[-1][1]["extra"] = {"is_error": True} | results[-1][1].get("extra", {})
            action_type = fields.pop("type", "tool")
            is_anonymous = (action_type, name) == ("internal", "observation")
            if action_type != "tool" and not compat:
                fields["type"] = action_type
            extra = dict(compat.get("tool_call_extra") or {})
            if not is_call:
                extra = results[-1][1].pop("extra", {})
            if not is_call and not is_anonymous:
                extra = omit_nulls({"function_name": name, "arguments": arguments}) | extra
            if not self._is_migrated and (results or "invocation" in extra):
                read_outcome(fields, extra, status, is_required=status == "cancelled")
            owner = results[-1][1] if not is_call else {}
            if is_call:
                owner = {"tool_call_id": call_id, "function_name": name}
                owner["arguments"] = format_arguments(arguments)
                tool_calls.append(owner)
            if add_unmapped_fields(extra, fields):
                owner["extra"] = extra
            for index, result in results:
                call_reference = {"source_call_id": call_id} if is_call else {}
                indexed_results.append((index, call_reference | result))
        indexed_results.sort(key=itemgetter(0))
        return tool_calls or None, [result for _, result in indexed_results]

    def _read_results(self, action_id: str, fields: Json, compat: Json) -> list[tuple[int, Json]]:
        """Return the results of one action, each with its index in the step's observation."""
        output = fields.pop("output", None) or []
        descriptors = compat.get("observation_results") or [
            {
                "result_index": compat.get("observation_result_index", 0),
                "part_count": len(output),
                "extra": compat.get("observation_extra"),
                "subagent_trajectory_ref": compat.get("subagent_trajectory_ref"),
            }
        ]
        canonical = fields.get("canonical") or {}
        overlays = list(_iter_subagent_overlays(ensure_dict(canonical)))
        overlay_ids = [item["trajectory_id"] for item in overlays if item.get("trajectory_id")]
        v2_ids = [*overlay_ids, *self._subagents_by_action.get(action_id, ())]
        subagent_ids = [self._subagent_ids[key] for key in v2_ids if key in self._subagent_ids]
        if subagent_ids and (
            self._is_migrated or canonical == format_subagent_overlay(overlay_ids)
        ):
            fields.pop("canonical", None)
        unreferenced_ids = dict.fromkeys(subagent_ids)
        results: list[tuple[int, Json]] = []
        for descriptor in descriptors:
            parts, output = output[: descriptor["part_count"]], output[descriptor["part_count"] :]
            refs = [
                ref
                for ref in descriptor.get("subagent_trajectory_ref") or ()
                # A migration embeds the subagent that a ref identifies only by its path.
                if ref.get("trajectory_id") or not (self._is_migrated and subagent_ids)
            ]
            for ref in refs:
                unreferenced_ids.pop(ref.get("trajectory_id"), None)
            if descriptor is descriptors[-1]:
                refs += [{"trajectory_id": subagent_id} for subagent_id in unreferenced_ids]
                refs += self._list_file_refs(
                    overlays, descriptors, has_subagents=bool(subagent_ids)
                )
            result = {
                "content": read_content(parts, fields, skips_reasoning=False),
                "subagent_trajectory_ref": refs or None,
                "extra": dict(descriptor.get("extra") or {}) or None,
            }
            results.append((descriptor["result_index"], omit_nulls(result)))
        is_empty = len(results) == 1 and not results[0][1]
        return [] if is_empty and not compat.get("has_empty_observation_result") else results

    def _list_file_refs(
        self, overlays: list[Json], descriptors: list[Json], *, has_subagents: bool
    ) -> list[Json]:
        """Return a ref to the ``uri`` of each subagent that is neither embedded nor referenced."""
        if any(descriptor.get("subagent_trajectory_ref") for descriptor in descriptors):
            return []
        return [
            select_keys(overlay, "trajectory_id") | {"trajectory_path": overlay["uri"]}
            for overlay in overlays
            if overlay.get("uri")
            and overlay.get("trajectory_id") not in self._subagent_ids
            and (overlay.get("trajectory_id") or not has_subagents)
        ]


def pop_model_name(fields: Json) -> str | None:
    fields["model"] = model_fields = dict(fields.get("model") or {})
    model_name: str | None = model_fields.pop("name", None)
    return model_name


def _read_model(fields: Json, compat: Json, step: Json, extra: Json) -> None:
    """Move the model and the metrics from an agent step's `fields` to `step` and `extra`."""
    step["model_name"] = pop_model_name(fields)
    for key in ("reasoning_effort", "reasoning_budget"):
        if step.get("reasoning_effort") is None:
            step["reasoning_effort"] = fields["model"].pop(key, compat.get("raw_reasoning_effort"))
    metrics = dict(fields.pop("metrics", None) or {})
    if (milliseconds := metrics.pop("time_to_first_token_ms", None)) is not None:
        extra["time_to_first_token"] = round(milliseconds / 1000, 9)
    if "invocation" in extra:
        metrics.pop("duration_ms", None)
    step["metrics"] = read_metrics(metrics) or None


def _iter_subagent_overlays(canonical: Json) -> Iterator[Json]:
    if subagent := ensure_dict(canonical.get("subagent")):
        yield subagent
    for action in list_dicts(ensure_dict(canonical.get("multi")).get("actions")):
        yield from _iter_subagent_overlays(action)


def _is_harness_action(action: Json, source: str) -> bool:
    if V1_NAMESPACE in (action.get("extensions") or ()):
        return False
    return (
        source != "agent"
        or "parent_action_id" in action
        or (action.get("type") in _HARNESS_ACTION_TYPES)
    )


def _copy_as_context(step: Json) -> Json:
    """Return `step` as history, without the fields that would count its work a second time."""
    actions = [
        select_keys(action, "action_id", "name", "arguments", "output", "errored")
        for action in step.get("actions") or ()
        if not _is_harness_action(action, step["source"])
    ]
    copy = {"original_trajectory_id": "(unknown)", "actions": actions}
    return select_keys(step, "source", "content") | copy
