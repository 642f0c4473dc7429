"""Formats the steps of an agent transcript as the steps of an ATIF v1.7 trajectory."""

import functools
from collections.abc import Sequence
from operator import itemgetter
from typing import cast

from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._formats.atif import model, parts
from relay._formats.atif.options import AtifOptions
from relay._formats.atif.provenance import ProvenanceFormatter
from relay._providers.finish_reasons import get_choice_outcome
from relay._spans.span import Span
from relay._spans.transcript import AgentTranscript, Step, ToolInvocation

#: For each model call, the checksum of each choice's training example, if that is exact.
type RowChecksums = dict[Span, list[str | None]]

_NO_METRICS = model.Metrics()


class StepFormatter:
    """Formats the steps of one run. `scope_names` maps each scope's uuid to its name."""

    _format_content = staticmethod(parts.format_content)
    _allows_one_time = False

    def __init__(
        self,
        options: AtifOptions,
        session_id: str,
        scope_names: dict[str | None, str],
        row_checksums: RowChecksums,
    ) -> None:
        self.options = options
        self._store_media = options.store_media
        self.session_id = session_id
        self._row_checksums = row_checksums
        #: Prices each call once, for its metrics and for the totals.
        self.compute_cost = functools.cache(Span.compute_cost)
        self.provenance = ProvenanceFormatter(scope_names, allows_one_time=self._allows_one_time)

    def format_steps(self, transcript: AgentTranscript) -> list[model.Step]:
        """Return the steps in order and numbered, merging adjacent steps that hold only results."""
        keyed_steps: list[tuple[int, model.Step]] = []
        agent_tags = transcript.scope.metadata if transcript.scope else {}
        for step in transcript.steps:
            if step.kind == "mark" and not self.options.marks and step.span and step.span.is_mark:
                continue
            atif_step = self._format_step(step, agent_tags)
            keyed_steps.append((step.order, atif_step))
            if step.calls:
                keyed_steps += self._add_tool_calls(step, atif_step, agent_tags)
        keyed_steps.sort(key=itemgetter(0))
        steps: list[model.Step] = []
        for _, atif_step in keyed_steps:
            if not (steps and atif_step.observation and _merge_results(steps[-1], atif_step)):
                steps.append(atif_step)
                atif_step.step_id = len(steps)
        return steps

    def _format_step(self, step: Step, agent_tags: Json) -> model.Step:
        step_kind, span = step.kind, step.span
        message = self._format_content(step.content, self._store_media)
        atif_step = model.Step(0, cast("model.StepSource", step.source), message)
        atif_step.reasoning_content = step.reasoning or None
        if step.is_copied:
            atif_step.is_copied_context = True
        elif span:
            is_timed_at_end = step_kind in ("answer", "output", "results") or (
                step_kind == "mark" and not span.is_mark
            )
            timestamp = (is_timed_at_end and span.end_timestamp) or span.start_timestamp
            if timestamp is not None:
                atif_step.timestamp = parts.format_timestamp(timestamp)
        if step_kind == "answer" and span:
            self._add_llm_call(step, span, atif_step, agent_tags)
            return atif_step
        extra: Json = {}
        if span and not step.is_copied:
            extra["ancestry"] = self.provenance.format_ancestry(span)
        if step_kind in ("output", "delegation"):
            atif_step.llm_call_count = 0
        elif step_kind == "boundary":
            extra["context_management"] = {"type": step.cause, "boundary": "replace"}
        elif step_kind == "instructions":
            extra["is_system_prompt"] = True
        elif step.retained_range:
            atif_step.message = (
                f"[{len(step.retained_range)} steps of the earlier context, unchanged]"
            )
            extra["kept_context"] = {
                "start": step.retained_range.start,
                "stop": step.retained_range.stop,
            }
        elif step_kind == "aside":
            extra["side_conversation"] = step.transcripts[0].role
            result = model.ObservationResult(
                subagent_trajectory_ref=self._format_refs(step.transcripts)
            )
            _append_result(atif_step, result)
        elif step_kind == "mark" and span:
            data = span.mark_data
            extra |= {"event_name": span.name, "data": data}
            if not span.is_mark:
                extra |= self.provenance.format_span(span, span.uuid)
            if added_tags := parts.get_added_tags(span, agent_tags):
                extra["metadata"] = added_tags
            if type(data) is dict and type(data.get("context_management")) is dict:
                extra["context_management"] = data["context_management"]
                if "summary" in data:
                    summary = model.ObservationResult(content=to_text(data["summary"]))
                    _append_result(atif_step, summary)
        atif_step.extra = extra or None
        return atif_step

    def _add_llm_call(
        self, step: Step, span: Span, atif_step: model.Step, agent_tags: Json
    ) -> None:
        atif_step.llm_call_count = 1
        atif_step.model_name = span.model or None
        atif_step.extra = extra = self.provenance.format_span(span, span.uuid, agent_tags)
        if (request := span.request) is None:
            extra["request_not_recorded"] = True
        elif type(request.reasoning_effort) in (str, int, float):
            atif_step.reasoning_effort = request.reasoning_effort
        if step.prefill:
            extra["prefill"] = parts.format_content(step.prefill, self._store_media)
        if checksums := self._row_checksums.get(span):
            extra["row_checksum"] = dict(enumerate(checksums)).get(step.choice_index)
        if step.alternatives:
            extra["other_choices"] = [
                parts.format_alternative(choice, self._store_media) for choice in step.alternatives
            ]
        if self.options.raw_payloads:
            extra["llm_request"], extra["llm_response"] = span.input, span.output
        if span.first_token is not None:
            extra["time_to_first_token"] = span.first_token
        if response := span.response:
            metrics = parts.format_metrics(span, self.compute_cost(span))
            choice = step.choice or response.message
            finish_reason, is_refusal = get_choice_outcome(response, choice)
            if finish_reason:
                extra["finish_reason"] = finish_reason
            if is_refusal:
                extra["is_refusal"] = True
            metrics.prompt_token_ids = list(response.prompt_token_ids or ()) or None
            metrics.completion_token_ids = list(choice.token_ids or ()) or None
            metrics.logprobs = list(choice.logprobs or ()) or None
            atif_step.metrics = None if metrics == _NO_METRICS else metrics
        if span.is_withheld:
            extra["withheld"] = True

    def _add_tool_calls(
        self, step: Step, atif_step: model.Step, agent_tags: Json
    ) -> list[tuple[int, model.Step]]:
        """Add the tool calls of `step` and their results to `atif_step`.

        Returns a system step, with its sort key, for each result that `atif_step` cannot hold.
        """
        is_delegation = step.kind == "delegation"
        tool_calls = []
        keyed_results: list[tuple[tuple[int, int], ToolInvocation, model.ObservationResult]] = []
        for call in step.calls:
            tool = call.attempts[-1] if call.attempts else None
            if call.transcripts and not is_delegation:
                self.provenance.delegating_tool_uuids.update(
                    attempt.uuid for attempt in call.attempts
                )
            if call.id:
                if tool and is_delegation:
                    arguments = parts.format_span_arguments(tool)
                else:
                    arguments = parts.format_arguments(call.arguments)
                extra = self.provenance.format_span(tool, call.id, agent_tags) if tool else None
                tool_calls.append(model.ToolCall(call.id, call.name, arguments, extra))
            for order, result in self._format_results(call, is_delegation=is_delegation):
                keyed_results.append(
                    (call.sent_position or (max(order, step.order), 0), call, result)
                )
        atif_step.tool_calls = tool_calls or None
        keyed_results.sort(key=itemgetter(0))
        system_steps = []
        for (order, _), call, result in keyed_results:
            target_step = atif_step
            if call.id and self.options.observations == "agent":
                result.source_call_id = call.id
            else:
                if call_description := self._describe_call(call, agent_tags):
                    result.extra = call_description | (result.extra or {})
                if step.source == "agent":
                    span = call.attempts[-1] if call.attempts else None
                    results_step = Step("results", "system", 0, "", span, is_copied=step.is_copied)
                    target_step = self._format_step(results_step, agent_tags)
                    system_steps.append((max(order, step.order), target_step))
            _append_result(target_step, result)
        return system_steps

    def _format_results(
        self, call: ToolInvocation, *, is_delegation: bool
    ) -> list[tuple[int, model.ObservationResult]]:
        """Return a result per attempt, or only the result that a later request sent to the model.

        Each is paired with its sort key.
        """
        results: list[tuple[int, model.ObservationResult]] = []
        # A paused or incomplete attempt has no result, so the next result lists it.
        unfinished_attempts: list[Span] = []
        for tool in call.attempts:
            if tool.status in ("incomplete", "paused") and call.id and not call.transcripts:
                unfinished_attempts.append(tool)
                continue
            # What the model was sent replaces the output, which therefore needs no encoding.
            result = parts.format_tool_result(tool, has_output=not call.sent_result)
            if tool is not call.attempts[-1]:
                # The tool call's `extra` has the times and the error of only the last attempt.
                parts.add_extra(result, self.provenance.format_span(tool, call.id))
            if unfinished_attempts:
                parts.add_extra(result, self._format_earlier_attempts(unfinished_attempts, call))
                unfinished_attempts = []
            results.append((tool.end_order, result))
        if is_delegation and not call.attempts[-1].has_failed:
            for _, result in results:
                result.content, result.extra = result.content or "", None
        if sent_result := call.sent_result:
            extra: Json = {"from_message": True}
            if call.attempts:
                output = call.attempts[-1].output
                extra = {} if unfinished_attempts else results[-1][1].extra or {}
                if output is not None and not parts.is_serialization_of(
                    output, sent_result.content
                ):
                    extra["tool_output"] = output
                if len(call.attempts) > 1:
                    extra |= self._format_earlier_attempts(call.attempts[:-1], call)
            if sent_result.is_error:
                extra["is_error"] = True
            content = self._format_content(sent_result.content, self._store_media)
            results = [(call.order, model.ObservationResult(content=content, extra=extra or None))]
        if call.transcripts:
            results = results or [(call.order, model.ObservationResult(content=""))]
            results[-1][1].subagent_trajectory_ref = self._format_refs(call.transcripts)
        return results

    def _format_earlier_attempts(self, attempts: list[Span], call: ToolInvocation) -> Json:
        return {
            "earlier_attempts": [self.provenance.format_span(tool, call.id) for tool in attempts]
        }

    def _describe_call(self, call: ToolInvocation, agent_tags: Json) -> Json:
        """Return the ``extra`` keys that link a result without ``source_call_id`` to `call`."""
        if call.id:
            return {"source_call_id": call.id, "function_name": call.name}
        if not call.attempts:
            return {}
        tool = call.attempts[-1]
        extra: Json = {"function_name": call.name, "arguments": parts.format_span_arguments(tool)}
        if call.provider_id:
            extra["tool_call_id"] = call.provider_id
        return extra | self.provenance.format_span(tool, call.provider_id or tool.uuid, agent_tags)

    def _format_refs(self, subagents: Sequence[AgentTranscript]) -> list[model.SubagentRef]:
        return [model.SubagentRef(child.id, session_id=self.session_id) for child in subagents]


def _append_result(step: model.Step, result: model.ObservationResult) -> None:
    if step.observation is None:
        step.observation = model.Observation([])
    step.observation.results.append(result)


def _merge_results(previous_step: model.Step, step: model.Step) -> bool:
    """If both steps hold only results, add those of `step` to `previous_step` and return True."""
    can_merge = (
        _has_only_results(step)
        and _has_only_results(previous_step)
        and previous_step.is_copied_context == step.is_copied_context
    )
    if can_merge:
        for result in step.results:
            _append_result(previous_step, result)
    return can_merge


def _has_only_results(step: model.Step) -> bool:
    if step.source != "system" or step.message or step.observation is None:
        return False
    return "side_conversation" not in (step.extra or ())
