"""The steps of one agent. Trajectories, terminal output and chat rows are derived from them."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import attrs

from relay._atof.constants import QUESTION
from relay._atof.text import to_text
from relay._providers.messages import Content, Message, ToolCall, ToolResult
from relay._spans.request_items import extract_text
from relay._spans.span import Span

_MAX_QUESTION_CHARACTERS = 300

#: A transcript's relation to its parent. The last two are inferred from the messages alone.
type Role = Literal["agent", "tool", "evaluator", "guardrail", "summariser", "side"]
type StepKind = Literal[
    # These kinds are part of the model's input or output.
    "instructions",
    "message",
    "answer",
    "kept",  # A range of the context before the last boundary, referenced instead of copied.
    # These kinds are not.
    "boundary",  # The model's context is reset here.
    "input",  # The input and the output of the agent's scope.
    "output",
    "mark",
    "results",  # The results of tools that no model called.
    "delegation",  # A subagent that no model called.
    "aside",  # A side conversation that no tool call started.
]


@attrs.define(eq=False)
class ToolInvocation:
    """A model's tool call, with the scopes that executed it and its result."""

    id: str
    name: str
    arguments: Any = None
    #: The id that the provider assigned. None if there was none, in which case `id` is generated.
    provider_id: str | None = None
    #: The sort keys of the model call's start and end. A streamed tool call may run between them.
    start_order: int = 0
    order: int = 0
    #: The scopes that executed it. All but the last failed or were paused, and were then retried.
    attempts: list[Span] = attrs.Factory(list)
    #: The result as a later request sent it to the model.
    sent_result: ToolResult | None = None
    #: That request's sort key, and the index of the result in it.
    sent_position: tuple[int, int] | None = None
    #: Whether `sent_result` names no call, and is assigned to this one by elimination.
    is_pairing_inferred: bool = False
    #: The subagents and side conversations that it started.
    transcripts: list[AgentTranscript] = attrs.Factory(list)

    def list_outcomes(self) -> list[tuple[Content, bool]]:
        """Return (result, has_failed) for each attempt. The last is as it was sent to the model."""
        results: list[tuple[Content, bool]] = []
        for tool in self.attempts:
            has_failed = tool.status in ("error", "cancelled")
            if tool.output is not None or has_failed:
                text = tool.error_text if tool.output is None else to_text(tool.output)
                results.append((text, has_failed))
            elif tool.status == "paused":
                results.append((f"[paused] {to_text(tool.metadata.get(QUESTION) or '')}", False))
            elif tool.status == "completed":
                results.append(("[not recorded]" * tool.is_withheld, False))
        if sent_result := self.sent_result:
            has_last_result = self.attempts and self.attempts[-1].status != "incomplete"
            content, has_failed = results.pop() if has_last_result else ("", False)
            if has_failed and to_text(content) not in extract_text(sent_result.content):
                results.append((content, True))  # The model was sent a different text.
                has_failed = False
            results.append((sent_result.content, has_failed or sent_result.is_error))
        return results


@attrs.define(eq=False)
class Step:
    """One entry in a transcript: a message, an answer with its tool calls, or another event."""

    kind: StepKind
    source: str
    order: int
    content: Content = ""
    #: The span that the step describes, if there is one.
    span: Span | None = None
    calls: Sequence[ToolInvocation] = ()
    reasoning: str | None = None
    #: Whether this repeats history from the request, rather than something that occurred here.
    is_copied: bool = False
    #: For an answer: the prefix that the request supplied, and the choices that were not used.
    prefill: Content | None = None
    alternatives: Sequence[Message] = ()
    #: The choice that was used, which may have token ids.
    choice: Message | None = None
    choice_index: int = 0
    #: For an answer: the tool definitions, including those that a server stored with the history.
    tools: Sequence[Any] = ()
    #: For an answer in a trajectory: the checksum of its exact training example, which is empty if
    #: it has none. None if the producer wrote no checksum.
    row_checksum: str | None = None
    #: For a change of the context: ``compaction``, ``pruning``, ``edit``, ``restart``, or another
    #: producer's term. Such a step is a boundary if it replaces the context, or else an aside.
    cause: str | None = None
    #: For a change of the context in a trajectory: its time in microseconds since the epoch.
    time: int | None = None
    #: For kind ``kept``: the indexes of the retained messages and answers in the context before the
    #: boundary.
    retained_range: range | None = None
    transcripts: Sequence[AgentTranscript] = ()

    def iter_messages(self) -> Iterator[Message]:
        """Yield the step as the messages that later requests sent to the model."""
        role = "assistant" if self.source == "agent" else self.source
        content = self.content
        if isinstance(self.prefill, str) and isinstance(content, str):
            content = self.prefill + content
        if role == "assistant":
            calls = [ToolCall(call.id, call.name, call.arguments) for call in self.calls]
            yield Message(role, content, self.reasoning, calls)
        elif content or not self.calls:
            yield Message(role, content)
        for call in sorted(self.calls, key=lambda call: call.sent_position or (0, 0)):
            if result := call.sent_result:
                yield Message("tool", results=[attrs.evolve(result, call_id=call.id or None)])


@attrs.frozen
class Conversation:
    """A series of model calls, of which each continues the one before.

    A new conversation begins wherever the history was rewritten or the instructions changed.
    """

    #: The name of the agent, tool, evaluator or guardrail that made the calls.
    name: str
    #: `"agent"` for an agent's main conversation, and `"tool"`, `"evaluator"` or `"guardrail"` for
    #: one inside such a scope. `"summariser"` and `"side"` are inferred from the messages: a
    #: request for a summary of the history, and any other conversation that overlaps the main one.
    role: Role
    #: The spans of the model calls, in order.
    calls: tuple[Span, ...]
    #: The messages in the last call's request, followed by its answer if the call completed.
    messages: tuple[Message, ...]
    #: The indexes in `messages` of the answers that a model gave in these calls. Any other
    #: assistant message was sent as history, or came from a replay or an intercept.
    answers: frozenset[int] = frozenset()


@attrs.define(eq=False)
class AgentTranscript:
    """The steps of one agent or side conversation, with the transcripts that it started."""

    id: str
    name: str
    role: Role = "agent"
    #: The scope that encloses all the steps, if there is one.
    scope: Span | None = None
    is_inferred: bool = False
    #: Whether a trajectory references this transcript in a file that does not exist.
    is_missing: bool = False
    steps: list[Step] = attrs.Factory(list)
    #: Every transcript that one of the steps references.
    children: list[AgentTranscript] = attrs.Factory(list)
    #: The spans that have no step: embedders, evaluators, guardrails, marks without data, agents
    #: without steps, and any other scope that did not complete.
    stepless_spans: list[Span] = attrs.Factory(list)

    def walk_transcripts(self) -> Iterator[AgentTranscript]:
        yield self
        for child in self.children:
            yield from child.walk_transcripts()

    def list_model_calls(self) -> list[Span]:
        return [step.span for step in self.steps if step.kind == "answer" and step.span]

    def extract_question(self) -> str:
        """Return the start of the first user message, preferring one that is not resent history."""
        user_steps = (step for step in self.steps if step.source == "user")
        step = min(user_steps, key=lambda step: step.is_copied, default=None)
        return extract_text(step.content).strip()[:_MAX_QUESTION_CHARACTERS] if step else ""

    def _build_conversation(self, steps: list[Step], calls: list[Span]) -> Conversation:
        messages: list[Message] = []
        answer_indexes, live_calls = set(), {span for span in calls if not span.is_answered}
        for step in steps:
            if step.kind == "answer" and step.span in live_calls:
                answer_indexes.add(len(messages))
            messages += step.iter_messages()
        return Conversation(
            self.name, self.role, tuple(calls), tuple(messages), frozenset(answer_indexes)
        )

    def iter_contexts(self) -> Iterator[tuple[Step, list[Step], list[Step]]]:
        """Yield each step, with the instructions and the other steps that were its context.

        The context list is extended in place, and is replaced at a boundary.
        """
        instructions: list[Step] = []
        context: list[Step] = []
        previous_context: list[Step] = []
        for step in self.steps:
            yield step, instructions, context
            if step.kind == "boundary":
                instructions, previous_context, context = [], context, []
            elif step.kind == "instructions":
                instructions = [step]
            elif step.retained_range:
                context += previous_context[step.retained_range.start : step.retained_range.stop]
            elif step.kind == "message" or _is_completed_answer(step):
                context.append(step)

    def iter_conversations(self) -> Iterator[Conversation]:
        calls: list[Span] = []
        for step, instructions, context in self.iter_contexts():
            if step.kind == "answer" and step.span:
                calls.append(step.span)
                last_instructions, last_context = instructions, context
                length = len(context) + _is_completed_answer(step)
            elif step.kind in ("boundary", "instructions") and calls:
                yield self._build_conversation(last_instructions + last_context[:length], calls)
                calls = []
        if calls:
            yield self._build_conversation(last_instructions + last_context[:length], calls)


def _is_completed_answer(step: Step) -> bool:
    """Whether `step` is the answer of a completed call, and so becomes part of the context."""
    return step.kind == "answer" and step.span is not None and step.span.status == "completed"
