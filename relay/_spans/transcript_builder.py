"""Assembles a run's model calls, tools, marks and subagents into transcripts."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from relay._atof.constants import DIRECT
from relay._atof.text import to_text
from relay._spans.agent_io import build_io_steps
from relay._spans.continuations import link_turns
from relay._spans.grouping import (
    AUXILIARY_CATEGORIES,
    EVALUATION_CATEGORIES,
    SpanGroup,
    group_spans,
)
from relay._spans.side_conversations import TurnChain, build_chains
from relay._spans.span import Span
from relay._spans.step_writer import StepWriter
from relay._spans.subagents import (
    AgentTurns,
    group_by_agent,
    is_undeclared_subagent,
    match_spawning_calls,
)
from relay._spans.tool_matching import (
    CallIdAllocator,
    TurnIndex,
    attach_results,
    get_start_order,
    has_same_arguments,
    match_by_id,
    match_by_name,
)
from relay._spans.transcript import AgentTranscript, Role, Step, ToolInvocation
from relay._spans.turn import Turn

_get_order = attrgetter("order")
_MAX_TOOLS_SEARCHED = 64


def build_transcript(roots: tuple[Span, ...], run_id: str) -> AgentTranscript:
    """Build a run's transcript, with those of its subagents and side conversations as children."""
    root_builder = _TranscriptBuilder(group_spans(roots))
    # Some frameworks make each node of a graph an agent, so a tool may run in another agent than
    # the model that called it.
    builders = list(root_builder.walk_builders())
    unmatched = [tool for builder in builders for tool in builder.unmatched_tools if tool.call_id]
    if unmatched and len(builders) > 1:
        calls = [call for builder in builders for call in builder.calls]
        remaining = set(match_by_id(calls, sorted(unmatched, key=get_start_order), same_name=True))
        for builder in builders:
            builder.unmatched_tools = [
                tool for tool in builder.unmatched_tools if tool in remaining or not tool.call_id
            ]
    return root_builder.build_transcript(run_id)


class _TranscriptBuilder:
    """Builds the transcript of one group of spans, in two passes.

    The constructor matches tools to calls within the group. The caller can then match the remaining
    tools across the entire run, before `build_transcript` writes the steps.
    """

    def __init__(self, group: SpanGroup) -> None:
        self._group = group
        self._call_ids = CallIdAllocator()
        #: The transcripts of this group's model calls, other than that of the main conversation.
        self._inner_transcripts: list[AgentTranscript] = []
        self._turns = link_turns(group.model_calls)
        for turn, successor in self._turns.items():
            self._create_calls(turn, successor)
        self.calls = [call for turn in self._turns for call in turn.calls]
        self._attach_summarized_results()
        self.unmatched_tools = match_by_id(self.calls, group.tools) if self.calls else group.tools
        self._child_builders = [_TranscriptBuilder(child) for child in group.children]

    def walk_builders(self) -> Iterator[_TranscriptBuilder]:
        yield self
        for builder in self._child_builders:
            yield from builder.walk_builders()

    def build_transcript(self, transcript_id: str) -> AgentTranscript:
        scope = self._group.scope
        role: Any = scope.category if scope and scope.category in AUXILIARY_CATEGORIES else "agent"
        transcript = AgentTranscript(transcript_id, (scope and scope.name) or "agent", role, scope)
        transcript.stepless_spans = self._group.stepless_spans
        if self.unmatched_tools and self.calls:
            turn_calls = [turn.calls for turn in self._turns if turn.calls]
            turn_calls.sort(key=lambda calls: calls[0].order)
            self.unmatched_tools = match_by_name(TurnIndex(turn_calls), self.unmatched_tools)
        call_owners = self._write_agents(transcript)
        self._attach_deferred_results(transcript)
        if self.unmatched_tools and self._turns:
            # A run that resumes after a pause executes a call that is only in its history.
            history = [call for step in transcript.steps if step.is_copied for call in step.calls]
            call_owners |= dict.fromkeys(history, transcript)
            self.unmatched_tools = match_by_id(history, self.unmatched_tools, same_name=True)
        for tool in self.unmatched_tools:
            call = ToolInvocation("", tool.name, tool.input, tool.call_id, attempts=[tool])
            transcript.steps.append(
                Step("results", "system", tool.end_order, span=tool, calls=[call])
            )
            call_owners[call] = transcript
        for span in self._group.data_marks:
            order = span.start_order if span.is_mark else span.end_order
            transcript.steps.append(Step("mark", "system", order, to_text(span.mark_data), span))
        if self._child_builders:
            self._attach_children(transcript, call_owners)
        if scope and (scope.category == "agent" or scope.is_opaque):
            transcript.steps += build_io_steps(scope, transcript.steps)
        for owner in {transcript, *self._inner_transcripts}:
            owner.steps.sort(key=_get_order)
        return transcript

    def _create_calls(self, turn: Turn, successor: Turn | None) -> None:
        span = turn.span
        if len(turn.choices) > 1:
            index = successor.parent_choice_index if successor else None
            turn.choice_index = self._find_executed_choice(turn) if index is None else index
        answer = turn.answer
        if not answer.tool_calls:
            return
        orders = span.start_order, span.end_order
        turn.calls = [
            self._call_ids.create_invocation(call, span.uuid, *orders) for call in answer.tool_calls
        ]
        attach_results(turn.calls, answer.results, span.end_order)  # Provider-executed tools.
        if successor and (successor.first_new_index or successor.link == "follows"):
            new_items = (successor.items or [])[successor.first_new_index :]
            leading_items = itertools.takewhile(lambda item: not item.is_from_model, new_items)
            results = [item.result for item in leading_items if item.result]
            results += successor.inlined_results
            attach_results(turn.calls, results, successor.span.start_order)

    def _attach_summarized_results(self) -> None:
        """Attach the results that were sent only to a summariser, which a summary then replaced."""
        for turn in filter(attrgetter("is_summary"), self._turns):
            order = turn.span.start_order
            pending = {
                call.provider_id: call
                for call in self.calls
                if call.provider_id and call.order < order and not call.sent_result
            }
            for item in reversed(turn.items or ()):
                if item.result and (call := pending.pop(item.result.call_id or "", None)):
                    attach_results([call], [item.result], order)

    def _attach_deferred_results(self, transcript: AgentTranscript) -> None:
        """Attach the results of provider-executed tools that an earlier response called.

        Anthropic returns such a result after `pause_turn`, or after the client's own tools.
        """
        if not (turns := [turn for turn in self._turns if turn.answer.results]):
            return
        history = [call for step in transcript.steps if step.is_copied for call in step.calls]
        pending = {
            call.provider_id: call for call in (*history, *self.calls) if not call.sent_result
        }
        for turn in turns:
            own_ids = {call.provider_id for call in turn.calls}
            for result in turn.answer.results:
                if result.call_id not in own_ids and (call := pending.pop(result.call_id, None)):
                    attach_results([call], [result], turn.span.end_order)

    def _find_executed_choice(self, turn: Turn) -> int:
        """Return the index of the choice whose tool calls were executed, or 0 if there is none."""
        tools = self._group.tools
        first = bisect_left(tools, turn.span.start_order, key=get_start_order)
        for tool in tools[first : first + _MAX_TOOLS_SEARCHED]:
            for index, choice in enumerate(turn.choices):
                for call in choice.tool_calls:
                    is_same_id = not (tool.call_id and call.id) or tool.call_id == call.id
                    if is_same_id and (
                        has_same_arguments(call, tool) or _is_unique_id(tool.call_id, turn)
                    ):
                        return index
        return 0

    def _write_agents(self, transcript: AgentTranscript) -> dict[ToolInvocation, AgentTranscript]:
        """Write the model calls of each agent. Returns the transcript of each tool call."""
        agents = group_by_agent(self._turns)
        call_owners = self._write_conversations(transcript, agents[None])
        transcripts: dict[str | None, AgentTranscript] = {None: transcript}
        for agent_id, parent_id, call in match_spawning_calls(agents):
            first_turn = next(iter(agents[agent_id]))
            # Codex names an agent by its path from the main agent, which is "/root".
            name = (first_turn.origin.agent_name or "").removeprefix("/root").lstrip("/")
            subagent = AgentTranscript(f"{first_turn.span.uuid}:agent", name or "subagent")
            transcripts[agent_id] = subagent
            self._inner_transcripts.append(subagent)
            call_owners |= self._write_conversations(subagent, agents[agent_id])
            parent = call_owners[call] if call else transcripts[parent_id]
            _add_child(parent, subagent, call, first_turn.span.start_order)
        return call_owners

    def _write_conversations(
        self, transcript: AgentTranscript, turns: AgentTurns
    ) -> dict[ToolInvocation, AgentTranscript]:
        """Write each model call to its conversation. Returns the transcript of each tool call."""
        main_writer = StepWriter(self._call_ids)
        transcript.steps = main_writer.steps
        call_owners: dict[ToolInvocation, AgentTranscript] = {}
        side_transcripts: dict[TurnChain, AgentTranscript] = {}
        for chain in build_chains(turns):
            owner, writer = transcript, main_writer
            if chain.is_side:
                writer, first_span = StepWriter(self._call_ids), chain.turns[0].span
                role: Role = "summariser" if chain.turns[-1].is_summary else "side"
                role = "agent" if is_undeclared_subagent(chain) else role
                is_warm_up = chain.turns[0].origin.purpose == "warm-up"
                name = chain.call.name if chain.call else "warm-up" if is_warm_up else role
                # The suffix is needed because a run that has no scope uses its first call's uuid as
                # its id.
                owner = AgentTranscript(
                    f"{first_span.uuid}:side", name, role, is_inferred=True, steps=writer.steps
                )
                side_transcripts[chain] = owner
            for turn in chain.turns:
                writer.add_turn(turn)
                call_owners |= dict.fromkeys(turn.calls, owner)
        for side, owner in side_transcripts.items():
            parent = side_transcripts.get(side.parent, transcript) if side.parent else transcript
            _add_child(parent, owner, side.call, side.start_order)
        self._inner_transcripts += side_transcripts.values()
        return call_owners

    def _attach_children(
        self, transcript: AgentTranscript, call_owners: dict[ToolInvocation, AgentTranscript]
    ) -> None:
        """Attach the transcript of each child group to the call or the step that started it."""
        by_tool = {tool: call for call in call_owners for tool in call.attempts}
        by_id = {call.provider_id: call for call in self.calls if call.provider_id}
        running_tools = _RunningTools(self._group.tools)
        for builder in self._child_builders:
            scope, auxiliary_scope = builder._group.scope, builder._group.auxiliary_scope
            assert scope
            child = builder.build_transcript(scope.uuid)
            if not child.steps:
                transcript.stepless_spans += [scope, *child.stepless_spans]
                continue
            if auxiliary_scope and auxiliary_scope.category in EVALUATION_CATEGORIES:
                child.role = "evaluator" if auxiliary_scope.category == "evaluator" else "guardrail"
                step = Step("aside", "system", scope.start_order, span=scope, transcripts=[child])
                transcript.steps.append(step)
                transcript.children.append(child)
                continue
            call = by_tool.get(auxiliary_scope) if auxiliary_scope else None
            call = call or by_id.get(to_text(scope.metadata.get("tool_call_id") or ""))
            if not (call or auxiliary_scope or scope.metadata.get(DIRECT)):
                tool = running_tools.find_enclosing_tool(scope)
                call = by_tool.get(tool) if tool else None
            if not call or (not call.id and scope.category == "agent"):
                call = create_delegation_call(scope)
                step = Step("delegation", "agent", scope.start_order, span=scope, calls=[call])
                transcript.steps.append(step)
            call.transcripts.append(child)
            call_owners.get(call, transcript).children.append(child)


def _add_child(
    parent: AgentTranscript, child: AgentTranscript, call: ToolInvocation | None, order: int
) -> None:
    """Add `child` under `call`, or else as a step of its own with the sort key `order`."""
    parent.children.append(child)
    if call:
        call.transcripts.append(child)
    else:
        parent.steps.append(Step("aside", "system", order, transcripts=[child]))


def create_delegation_call(scope: Span) -> ToolInvocation:
    """Create a synthetic call for a subagent that none of the model's calls started."""
    call_id, name = f"subagent:{scope.uuid}", scope.name or "agent"
    return ToolInvocation(call_id, name, scope.input, order=scope.start_order, attempts=[scope])


def _is_unique_id(call_id: str | None, turn: Turn) -> bool:
    """Whether exactly one tool call in the turn's choices has the id `call_id`."""
    ids = [call.id for choice in turn.choices for call in choice.tool_calls]
    return bool(call_id) and ids.count(call_id) == 1


class _RunningTools:
    """Finds the tools that were running when a subagent started. Query in start order."""

    def __init__(self, tools: list[Span]) -> None:
        self._unstarted = tools[::-1]
        self._started_by_parent: dict[str | None, list[Span]] = {}

    def find_enclosing_tool(self, agent: Span) -> Span | None:
        """Return the sibling tool that was running when `agent` started, if exactly one was."""
        order = agent.start_order
        while self._unstarted and self._unstarted[-1].start_order < order:
            tool = self._unstarted.pop()
            self._started_by_parent.setdefault(tool.parent_uuid, []).append(tool)
        started = self._started_by_parent.get(agent.parent_uuid, [])
        running: list[Span] = []
        while started and len(running) < 2:
            tool = started.pop()
            if tool.is_open or tool.end_order > order:
                running.append(tool)
        started += reversed(running)
        return running[0] if len(running) == 1 else None
