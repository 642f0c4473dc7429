"""The exact training examples of a run, of which the chat data sets are views.

What precedes a target is exactly the context that the model had, and the target is exactly what it
produced. Any other response is yielded as an `Omission`.
"""

from collections.abc import Iterator

import attrs

from relay._atof.constants import SCORER, Json
from relay._formats.datasets.contexts import ChoiceResult, Context, ContextBuilder, Setup
from relay._formats.datasets.decoded_calls import DecodedCallReader
from relay._formats.datasets.history import Node, format_message, list_messages
from relay._formats.datasets.omissions import Omission
from relay._formats.datasets.wire_calls import read_wire_calls
from relay._providers.responses import is_warm_up
from relay._spans.dialects import read_call_origin
from relay._spans.grouping import EVALUATION_CATEGORIES, get_root_scope
from relay._spans.span import Span
from relay._spans.transcript import AgentTranscript
lazy from relay._formats.run_view import RunView


@attrs.frozen
class Example:
    """A conversation that ends with a target. No response is a target of two examples."""

    #: The messages in OpenAI's chat format, without weights. Arguments are JSON text. A role may be
    #: ``developer``, and a tool or a call may have the type ``custom``.
    messages: list[Json]
    #: The tool definitions in the same format. Examples share them, so do not mutate them.
    tools: list[Json]
    #: The ascending indexes in `messages` of the assistant messages to train on.
    target_indexes: tuple[int, ...]


@attrs.define(eq=False)
class _Target:
    context: Context
    #: The context followed by the response.
    end_node: Node
    previous: _Target | None = None


#: The agent, the setup and the last node of an example.
type _EndKey = tuple[AgentTranscript | None, Setup, Node]
type _CallResults = list[tuple[Span, list[ChoiceResult]]]


def iter_examples(run: RunView) -> Iterator[Example | Omission]:
    """Yield the examples of the agents of `run`, and an omission for each other response."""
    calls = _read_calls(run)
    # Building a transcript takes as long as all the rest, and most runs do not need one.
    owners = {} if _is_one_conversation(run, calls) else _find_owners(run.transcript)
    # The last target of each example, in the order of the examples' first targets.
    last_targets: list[_Target] = []
    indexes_by_end: dict[_EndKey, list[int]] = {}
    for span, results in calls:
        owner = owners.get(span)
        role = owner.role if owner else "agent"
        # A judge's subagent has the role "agent".
        if role in EVALUATION_CATEGORIES or SCORER in span.metadata or is_warm_up(span.input):
            continue
        for result in results:
            if role != "agent":
                yield Omission("the call is in a side conversation")
            elif isinstance(result, Omission):
                yield result
            else:
                context, end_node = result
                if (index := _pop_continued_index(indexes_by_end, owner, context)) is None:
                    index = len(last_targets)
                    last_targets.append(_Target(context, end_node))
                else:
                    last_targets[index] = _Target(context, end_node, last_targets[index])
                indexes_by_end.setdefault((owner, context.setup, end_node), []).append(index)
    yield from map(_build_example, last_targets)


def _read_calls(run: RunView) -> _CallResults:
    """Read each model call of `run` that did not fail."""
    if not run.is_trajectory:
        return read_wire_calls(run)
    read_trajectory = DecodedCallReader(run, ContextBuilder()).read_trajectory
    return [call for agent in run.transcript.walk_transcripts() for call in read_trajectory(agent)]


def _is_one_conversation(run: RunView, calls: _CallResults) -> bool:
    """Whether the outermost agent made all `calls`, each of which continues the one before."""
    root = get_root_scope(run.spans)
    if run.is_trajectory or not root or root.category != "agent":
        return False
    previous: tuple[Context, Node] | None = None
    for span, (result, *_) in calls:
        if isinstance(result, Omission) or span.parent_uuid != root.uuid:
            return False
        if any(read_call_origin(span)):
            return False
        setup, node = result[0]
        while previous and node.parent and node.length > previous[1].length:
            node = node.parent
        if previous and (setup, node) != (previous[0].setup, previous[1]):
            return False
        previous = result
    return True


def _find_owners(root: AgentTranscript) -> dict[Span | None, AgentTranscript]:
    owners: dict[Span | None, AgentTranscript] = {}
    for transcript in root.walk_transcripts():
        owners |= dict.fromkeys(transcript.stepless_spans, transcript)
        owners |= {step.span: transcript for step in transcript.steps if step.kind == "answer"}
    return owners


def _pop_continued_index(
    indexes_by_end: dict[_EndKey, list[int]], owner: AgentTranscript | None, context: Context
) -> int | None:
    """Remove and return the index of the longest example of `owner` that begins `context`."""
    setup, node = context
    while indexes_by_end and node.parent:
        if indexes := indexes_by_end.get((owner, setup, node)):
            return indexes.pop()
        node = node.parent
    return None


def _build_example(last_target: _Target) -> Example:
    setup = last_target.context.setup
    messages = [*setup.system_messages, *list_messages(last_target.end_node)]
    offset = len(setup.system_messages)
    indexes: list[int] = []
    target: _Target | None = last_target
    while target:
        indexes += reversed(
            range(offset + target.context.node.length, offset + target.end_node.length)
        )
        target = target.previous
    return Example(
        list(map(format_message, messages)),
        setup.tools,
        tuple(index for index in reversed(indexes) if messages[index].role == "assistant"),
    )


def iter_chat_rows(run: RunView) -> Iterator[Json | Omission]:
    """Yield the examples of `run` in OpenAI's fine-tuning format."""
    for example in iter_examples(run):
        if isinstance(example, Omission):
            yield example
            continue
        target_indexes = set(example.target_indexes)
        for index, message in enumerate(example.messages):
            if message["role"] == "assistant" and index not in target_indexes:
                message["weight"] = 0
        yield {"messages": example.messages, "tools": example.tools}
