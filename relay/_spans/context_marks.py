"""Shows compactions and other changes of an agent's context as marks in a tree of spans."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from relay._providers.messages import LazyMessages
from relay._spans.span import Span, walk_spans
from relay._spans.transcript import AgentTranscript, Step


def has_growing_history(roots: tuple[Span, ...]) -> bool:
    """Whether each request extends the previous one, which rules out a change of the context.

    This is much faster than building the transcript.
    """
    histories = []
    for span, _ in walk_spans(roots):
        if span.request:
            if not isinstance(messages := span.request.messages, LazyMessages):
                return False
            histories.append(messages.raw_items)
    return all(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(histories))


def get_mark_uuid(transcript: AgentTranscript, step_index: int) -> str:
    return f"{transcript.id}:context:{step_index}"


def insert_context_marks(roots: tuple[Span, ...], transcript: AgentTranscript) -> tuple[Span, ...]:
    """Return a copy of `roots` with a mark for each change of context, before the next model call.

    If no call follows the change, its mark is the last child of the agent.
    """
    marks_before: dict[str, list[Span]] = defaultdict(list)
    marks_inside: dict[str, list[Span]] = defaultdict(list)
    for agent in transcript.walk_transcripts():
        for mark, next_call in _iter_marks(agent):
            if next_call:
                marks_before[next_call.uuid].append(mark)
            elif agent.scope:
                marks_inside[agent.scope.uuid].append(mark)
    if not (marks_before or marks_inside):
        return roots
    copies: dict[Span, Span] = {}

    def insert_marks(siblings: tuple[Span, ...]) -> Iterator[Span]:
        for sibling in siblings:
            yield from marks_before.pop(sibling.uuid, ())
            yield copies.get(sibling, sibling)

    for span, _ in reversed(list(walk_spans(roots))):
        if children := (*insert_marks(span.children), *marks_inside.pop(span.uuid, ())):
            copies[span] = span.replace(children=children)
    return tuple(insert_marks(roots))


def _iter_marks(agent: AgentTranscript) -> Iterator[tuple[Span, Span | None]]:
    """Yield a mark for each change of the context, with the next model call if there is one."""
    changes: list[tuple[int, Step]] = []
    for index, step in enumerate(agent.steps):
        # A restart is a separate conversation, in which nothing of the context was changed.
        if step.cause and step.cause != "restart":
            changes.append((index, step))
        elif step.kind == "answer" and (call := step.span):
            yield from ((_create_mark(agent, *change, call), call) for change in changes)
            changes = []
    yield from ((_create_mark(agent, *change, None), None) for change in changes)


def _create_mark(agent: AgentTranscript, index: int, step: Step, next_call: Span | None) -> Span:
    time = step.time or (next_call and next_call.start)
    return Span.from_fields(
        {
            "uuid": get_mark_uuid(agent, index),
            "name": step.cause,
            "metadata": {},
            "is_mark": True,
            "status": "completed",
            "start": time,
            "end": time,
            "skew": next_call.skew if next_call else 0,
        }
    )
