"""Reads an ATIF trajectory into an agent transcript, and into the spans that its steps imply."""

from typing import get_args

import attrs

from relay._atof.constants import Json
from relay._formats.atif import model
from relay._formats.atif.parts import parse_timestamp
from relay._formats.atif.serialization import structure_model
from relay._formats.atif.span_factory import (
    SpanFactory,
    get_subagent_spans,
    has_relay_invocation,
    is_written_by_relay,
)
from relay._formats.atif.tool_results import ToolCallReader, read_content
from relay._providers.parts import parse_count
from relay._spans.span import Span
from relay._spans.transcript import AgentTranscript, Role, Step, StepKind, ToolInvocation
from relay._util.dicts import ensure_dict, get_nonempty_string, list_dicts

_ROLES = get_args(Role.__value__)
#: The default category of the spans under each key of a trajectory's ``extra``.
_STEPLESS_CATEGORIES = {
    "embeddings": "embedder",
    "verdicts": "evaluator",
    "scopes": "unknown",
    "undecoded_calls": "llm",
}


@attrs.define
class _AgentState:
    """The state of reading one trajectory, not including its subagents."""

    transcript: AgentTranscript
    scope: Span
    tool_calls: ToolCallReader
    #: The embedded trajectories that no result has referenced yet, by id.
    unread_subagents: dict[str | None, Json]
    #: The children of `scope`, in order. A call stands for the spans of its attempts.
    children: list[Span | ToolInvocation] = attrs.Factory(list)


class TrajectoryReader:
    """Builds the transcripts and the spans of one run's trajectory and its subagents."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._spans = SpanFactory(run_id)
        self._foreign_calls: list[ToolInvocation] = []

    @property
    def spanless_call_count(self) -> int:
        """The number of another producer's tool calls that have no result, and therefore no span.

        Relay records every tool that ran, so in its trajectories such a call did not run. Other
        producers often omit a result, or write one result for several calls.
        """
        return sum(not call.attempts for call in self._foreign_calls)

    def read_trajectory(
        self, trajectory: model.Trajectory, parent: Span | None
    ) -> tuple[AgentTranscript, Span]:
        """Return the transcript of `trajectory`, and its agent span with all descendants."""
        extra, name = trajectory.extra or {}, trajectory.agent.name
        agent_id = trajectory.trajectory_id or self._run_id
        # If Relay recorded no enclosing scope, the trajectory's id is the uuid of its first span.
        is_synthetic = "invocation" not in extra and (
            "run_status" in extra or any(map(is_written_by_relay, trajectory.steps))
        )
        uuid = None if is_synthetic else agent_id
        scope = self._spans.create_span(name, "agent", extra, parent, uuid)
        metadata = scope.metadata
        if trajectory.session_id not in (None, agent_id):
            metadata = {"session_id": trajectory.session_id} | metadata
        scope = scope.replace(
            metadata=metadata, input=extra.get("input"), output=extra.get("output")
        )
        side_conversation = ensure_dict(extra.get("side_conversation"))
        role: Role = next(
            (role for role in _ROLES if role == side_conversation.get("role")), "agent"
        )
        is_inferred = bool(side_conversation.get("inferred"))
        transcript = AgentTranscript(agent_id, name, role, scope, is_inferred)
        subagents = trajectory.subagent_trajectories or ()
        state = _AgentState(
            transcript,
            scope,
            ToolCallReader(self._spans, scope),
            {document.get("trajectory_id"): document for document in subagents},
        )
        for atif_step in trajectory.steps:
            self._read_step(atif_step, trajectory.agent, state)
        for document in state.unread_subagents.values():
            subagent, _ = self.read_trajectory(structure_model(document, model.Trajectory), scope)
            transcript.children.append(subagent)
            transcript.steps.append(Step("aside", "system", 0, transcripts=[subagent]))
            state.children += get_subagent_spans(subagent, scope)
        self._read_stepless_spans(extra, state)
        scope = state.scope
        children: list[Span] = []
        for child in state.children:
            children += [child] if isinstance(child, Span) else state.tool_calls.finish_call(child)
        if scope.start is None:
            times = [time for span in children for time in (span.start, span.end) if time]
            times += filter(None, (parse_timestamp(step.timestamp) for step in trajectory.steps))
            if times:
                scope = scope.replace(start=min(times), end=max(times))
        if extra.get("incomplete") and "invocation" not in extra and not is_synthetic:
            scope = scope.replace(status="incomplete")
        transcript.scope = scope.replace(children=tuple(children))
        return transcript, transcript.scope

    def _read_stepless_spans(self, extra: Json, state: _AgentState) -> None:
        """Read the spans that a trajectory's `extra` lists, because they have no step."""
        # A scope with model calls is both listed and an embedded trajectory.
        child_indexes = {
            child.uuid: index
            for index, child in enumerate(state.children)
            if isinstance(child, Span)
        }
        for entry in list_dicts(extra.get("marks")):
            mark = self._spans.create_mark(
                str(entry.get("name")), entry, entry.get("timestamp"), state.scope
            )
            state.transcript.stepless_spans.append(mark)
            state.children.append(mark)
        for key, default_category in _STEPLESS_CATEGORIES.items():
            for entry in list_dicts(extra.get(key)):
                category = str(entry.get("category") or default_category)
                span = self._spans.create_stepless_span(entry, category, state.scope)
                state.transcript.stepless_spans.append(span)
                if span.uuid == state.scope.uuid and key == "verdicts":
                    state.scope = state.scope.replace(category=category)
                elif (index := child_indexes.get(span.uuid)) is None:
                    state.children.append(span)
                elif isinstance(child := state.children[index], Span):
                    state.children[index] = span.replace(children=child.children)

    def _read_step(self, atif_step: model.Step, agent: model.Agent, state: _AgentState) -> None:
        extra = atif_step.extra or {}
        step = Step(
            _classify_step(atif_step, is_first=not state.transcript.steps),
            atif_step.source,
            0,
            read_content(atif_step.message),
            calls=state.tool_calls.read_calls(atif_step),
            reasoning=atif_step.reasoning_content,
            is_copied=bool(atif_step.is_copied_context),
        )
        if step.kind == "answer":
            step.span = self._spans.read_llm_call(atif_step, step, agent, state.scope)
        elif step.kind == "mark" and has_relay_invocation(extra):
            span = self._spans.create_span(str(extra["event_name"]), "unknown", extra, state.scope)
            step.span = span.replace(output=extra.get("data"))
        elif step.kind == "mark":
            step.span = self._spans.create_mark(
                str(extra["event_name"]), extra, atif_step.timestamp, state.scope
            )
        elif step.kind in ("boundary", "aside"):
            step.cause = get_nonempty_string(extra["context_management"].get("type")) or "edit"
            step.time = parse_timestamp(atif_step.timestamp)
        elif step.kind == "kept":
            start, stop = (
                parse_count(extra["kept_context"].get(key)) or 0 for key in ("start", "stop")
            )
            step.retained_range = range(start, stop)
        if step.span:
            state.children.append(step.span)
        if step.is_copied:
            # A run that resumes after a pause executes a call that is only in its history.
            state.children += [call for call in step.calls if state.tool_calls.has_scope(call)]
        elif step.calls:
            state.children += step.calls
            if not is_written_by_relay(atif_step):
                self._foreign_calls += step.calls
        messages = [
            message
            for result in atif_step.results
            if (message := self._read_result(result, step, state))
        ]
        if step.content or step.calls or step.transcripts or step.kind != "results":
            state.transcript.steps.append(step)
        state.transcript.steps += messages

    def _read_result(
        self, result: model.ObservationResult, step: Step, state: _AgentState
    ) -> Step | None:
        """Read one result of `step` and its subagents. Return it as a message if it has no call."""
        call, call_count = None, len(step.calls)
        # The observation of a context change is the text that later requests contain.
        is_summary = step.cause and result.content and not result.source_call_id
        if not is_summary:
            call = state.tool_calls.attach_result(result, step)
        if call and call.name and len(step.calls) > call_count and not step.is_copied:
            state.children.append(call)
        for ref in result.subagent_trajectory_ref or ():
            self._read_subagent(ref, call, step, state)
        if call or not result.content:
            return None
        content = read_content(result.content)
        if is_summary:
            return Step("message", "system", 0, content)
        # An agent that parses actions from the model's text sends their output as a user message.
        return Step("message", "user", 0, content, is_copied=step.is_copied)

    def _read_subagent(
        self, ref: model.SubagentRef, call: ToolInvocation | None, step: Step, state: _AgentState
    ) -> None:
        """Attach the subagent that `ref` identifies to `call`, or to `step` if `call` is None."""
        if document := state.unread_subagents.pop(ref.trajectory_id, None):
            parent = call.attempts[-1] if call and call.attempts else state.scope
            subagent, _ = self.read_trajectory(structure_model(document, model.Trajectory), parent)
            if parent is state.scope:
                state.children += get_subagent_spans(subagent, parent)
        elif any(child.id == ref.trajectory_id for child in state.transcript.children):
            return
        else:
            name = str(ref.trajectory_path or ref.trajectory_id or ref.session_id)
            subagent = AgentTranscript(name, name, is_missing=True)
        state.transcript.children.append(subagent)
        if call:
            call.transcripts.append(subagent)
        else:
            step.kind = "aside" if step.kind == "results" else step.kind
            step.transcripts = [*step.transcripts, subagent]


def _classify_step(step: model.Step, *, is_first: bool) -> StepKind:
    extra = step.extra or {}
    if step.source == "agent" and not step.is_copied_context:
        if step.llm_call_count != 0:
            return "answer"
        return "delegation" if step.tool_calls else "output"
    if step.source != "system":
        return "message"
    if "event_name" in extra:
        return "mark"
    if context_change := ensure_dict(extra.get("context_management")):
        return "boundary" if context_change.get("boundary") == "replace" else "aside"
    if ensure_dict(extra.get("kept_context")):
        return "kept"
    if not step.message:
        return "results"
    return "instructions" if is_first or extra.get("is_system_prompt") else "message"
