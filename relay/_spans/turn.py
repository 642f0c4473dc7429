"""One model call, and its relation to the earlier calls of its agent."""

from collections.abc import Sequence
from typing import Any, Literal

import attrs

from relay._providers.messages import Content, Message, ToolResult
from relay._spans.dialects import CallOrigin
from relay._spans.request_items import RequestItem
from relay._spans.span import Span
from relay._spans.transcript import ToolInvocation


@attrs.define(eq=False)
class Turn:
    """One model call, in its conversation."""

    span: Span
    #: The model's answer, and any alternatives that it sampled.
    choices: Sequence[Message]
    origin: CallOrigin
    instructions: Content | None = None
    tools: Sequence[Any] = ()
    #: The instructions and the tools that are in the history, which a server may store.
    system_contents: Sequence[Content] = ()
    stored_tools: Sequence[Any] = ()
    #: The request's items, excluding the instructions. None if the request was not recorded.
    items: list[RequestItem] | None = None
    prefill: Content | None = None
    parent: Turn | None = None
    #: The relation to the parent. A turn *continues* a parent if it begins with that parent's
    #: request and answer, and *rewrites* one of which it retains only a part. It *follows* the
    #: previous call if the log has too little information to decide.
    link: Literal["continues", "rewrites", "follows"] | None = None
    #: Whether the only rewrite is that the parent's tool calls were replaced by other text.
    has_replaced_calls: bool = False
    #: The results of the parent's tool calls, if the request has them as text.
    inlined_results: Sequence[ToolResult] = ()
    #: The new messages that the request has merged into the text of those results.
    merged_items: Sequence[RequestItem] = ()
    #: The index of the first item after the parent's answer, and which choice that answer was.
    first_new_index: int = 0
    parent_choice_index: int | None = None
    #: Whether this only requested a summary, which another conversation then used.
    is_summary: bool = False
    #: Whether this is the first request in which a summary replaces the history.
    is_compacted: bool = False
    #: The index of the choice that was used, and its tool calls.
    choice_index: int = 0
    calls: list[ToolInvocation] = attrs.Factory(list)

    @property
    def answer(self) -> Message:
        return self.choices[self.choice_index]

    def has_same_setup(self, other_turn: Turn) -> bool:
        has_requests = self.span.request and other_turn.span.request
        has_same_tools = not has_requests or self.tools == other_turn.tools
        return self.instructions == other_turn.instructions and has_same_tools
