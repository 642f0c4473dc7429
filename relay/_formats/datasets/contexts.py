"""Builds the context of a model call: its instructions, its tools and its history."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import attrs
import orjson

from relay._atof.constants import Json
from relay._atof.text import encode_json, to_text
from relay._formats.datasets import omissions
from relay._formats.datasets.history import (
    ChatMessage,
    Fragment,
    HistoryTree,
    Node,
    check_text,
    list_messages,
)
from relay._formats.datasets.omissions import InexactError, Omission
from relay._formats.datasets.wire_blocks import convert_content
from relay._spans.span import Span
from relay._util.sequences import count_common_prefix
lazy from relay._formats.datasets.tool_definitions import convert_tools

# The converters index payloads without checking their types first.
CONVERSION_ERRORS = (
    InexactError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    RecursionError,
)
_MAX_RECENT_REQUESTS = 8


@attrs.frozen(eq=False)
class Setup:
    """The instructions and the tools of a request. Equal ones are the same instance."""

    system_messages: list[ChatMessage]
    tools: list[Json]


class Context(NamedTuple):
    setup: Setup
    node: Node


#: The context of one sampled response, and the node that has the response after it.
type ChoiceResult = tuple[Context, Node] | Omission


def create_omission(error: Exception) -> Omission:
    is_known = isinstance(error, InexactError)
    return Omission(str(error) if is_known else "the request or the response is malformed")


class ContextBuilder:
    """Converts each request in time proportional to the items that are new in it."""

    def __init__(self) -> None:
        self.tree = HistoryTree()
        self._setups: dict[tuple[object, ...], Setup] = {}
        self._last_setup: tuple[Any, Any, Setup] | None = None
        #: The items of recent requests, each with the node before and after every item.
        self._recent: list[tuple[list[Any], list[Node]]] = []

    def append_items(
        self, start: Node, items: list[Any], convert: Callable[[Any], Iterable[Fragment]]
    ) -> Node:
        """Return the context in which `items` follow `start`."""
        nodes = [start]
        for index, (recent_items, recent_nodes) in enumerate(self._recent):
            if recent_nodes[0] is not start:
                continue
            length = min(len(recent_nodes) - 1, len(items))
            if items[:length] != recent_items[:length]:
                length = count_common_prefix(items, recent_items)
            if length >= len(nodes):
                nodes = recent_nodes[: length + 1]
            if length and length >= len(recent_nodes) - 4:  # At most a cache marker has moved.
                del self._recent[index]
                break
        self._recent.insert(0, (items, nodes))
        del self._recent[_MAX_RECENT_REQUESTS:]
        for item in items[len(nodes) - 1 :]:
            nodes.append(self.tree.append_fragments(nodes[-1], convert(item)))
        return nodes[-1]

    def cache_response(self, item: Any, end_node: Node) -> None:
        """Let the next request reuse `end_node` if it adds `item` to the last request's items."""
        items, nodes = self._recent[0]
        # Otherwise `item` could be converted differently in a request.
        if type(item) is dict and item.get("role") == "assistant" != nodes[-1].message.role:
            self._recent[0] = [*items, item], [*nodes, end_node]

    def get_setup(self, system: Any, tools: list[Any]) -> Setup:
        if self._last_setup and self._last_setup[:2] == (system, tools):
            return self._last_setup[2]
        messages = []
        if system:
            is_turn = type(system) is dict and "parts" in system
            fragments = convert_content("system", system["parts"] if is_turn else system)
            messages = list_messages(self.tree.append_fragments(self.tree.root, fragments))
        tools_json = _convert_tools_json(encode_json(tools)) if tools else "[]"
        setup = Setup(messages, orjson.loads(tools_json))
        setup = self._setups.setdefault((*messages, tools_json), setup)
        self._last_setup = system, tools, setup
        return setup


@functools.lru_cache(8)  # The runs of one agent have the same tools.
def _convert_tools_json(request_tools_json: bytes) -> str:
    tools_json = to_text(list(convert_tools(orjson.loads(request_tools_json))))
    check_text(tools_json)
    return tools_json


def check_target(
    span: Span, context: Context, end_node: Node, *, is_prefilled: bool
) -> ChoiceResult:
    if span.is_answered:
        return Omission(omissions.REPLAYED)
    if span.usage and (span.usage.billed_tools or {}).keys() - {"code_execution"}:
        return Omission(omissions.HIDDEN_RESULT)
    if is_prefilled:
        return Omission(omissions.PREFILLED)
    if not (context.node.parent or context.setup.system_messages):
        return Omission(omissions.NOT_RECORDED)
    message = end_node.message
    if (
        end_node is context.node
        or message.role != "assistant"
        or not (message.parts or message.calls)
    ):
        return Omission("the response does not end with text or a tool call")
    return context, end_node
