"""Requests as normalized lists of items, which can be compared across providers.

Providers group the same content differently: one message may contain three results, or one turn may
span three messages. So a request is flattened, and anything that a client may drop or reformat
(reasoning, cache markers, JSON whitespace) is ignored.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import attrs
import orjson

from relay._atof.text import encode_json
from relay._providers.messages import (
    Content,
    LazyMessages,
    Media,
    Message,
    Request,
    ToolCall,
    ToolResult,
    to_parts,
)

_MAX_RECENT_REQUESTS = 8
_STRING_OR_ZERO_FRACTION = re.compile(rb'("(?:[^"\\]++|\\.)*+")|\.0\b')
THINKING_PREFIX = re.compile(r"\A\s*<think(?:ing)?>.*?</think(?:ing)?>", re.DOTALL)


@attrs.define(eq=False)
class RequestItem:
    """One message text, tool call or tool result in a request. Equivalent items are interned."""

    role: Literal["system", "user", "assistant", "call", "result"]
    content: Content = ""
    call: ToolCall | None = None
    result: ToolResult | None = None
    reasoning: str | None = None

    @property
    def is_from_model(self) -> bool:
        return self.role == "assistant" or self.role == "call"


class ContextReader:
    """Reads one agent's requests, in time proportional to the new messages in each."""

    def __init__(self) -> None:
        self._items: dict[object, RequestItem] = {}
        # Decoded messages by the `id` of the raw message, which successive requests share. Each
        # entry holds the raw message, so that its `id` cannot be reused.
        self._decoded: dict[int, tuple[Any, Message, list[RequestItem]]] = {}
        self._recent: list[tuple[list[Any], list[Content], list[RequestItem]]] = []

    def read_request(self, request: Request) -> tuple[list[Content], list[RequestItem]]:
        """Return the system messages at the start of the request, and the items after them."""
        messages = request.messages
        raw_messages = messages.raw_items if isinstance(messages, LazyMessages) else list(messages)
        start, system_contents, items = 0, [], []
        for index, (prefix, prefix_contents, prefix_items) in enumerate(self._recent):
            if prefix_items and raw_messages[: len(prefix)] == prefix:
                start, system_contents, items = len(prefix), prefix_contents, prefix_items.copy()
                del self._recent[index]
                break
        prior_reasoning = None
        for index in range(start, len(raw_messages)):
            raw_message = raw_messages[index]
            if not (entry := self._decoded.get(id(raw_message))):
                message = messages[index]
                new_items = list(self.iter_items(message, prior_reasoning))
                entry = self._decoded[id(raw_message)] = raw_message, message, new_items
            _, message, new_items = entry
            prior_reasoning = None if new_items else message.reasoning
            if message.role == "system" and not items:
                system_contents.append(message.content)
            else:
                items += new_items
        self._recent.insert(0, (raw_messages, system_contents, items))
        del self._recent[_MAX_RECENT_REQUESTS:]
        return system_contents, items

    def iter_items(
        self, message: Message, prior_reasoning: str | None = None
    ) -> Iterator[RequestItem]:
        """Yield the items of a message. `prior_reasoning` is from the preceding message."""
        cache = self._items
        if message.role != "assistant":
            for result in message.results:
                key: Any = result.call_id, result.name, _make_comparison_key(result.content)
                yield cache.get(key) or cache.setdefault(key, RequestItem("result", result=result))
            if message.role != "tool":
                role: Any = "system" if message.role == "system" else "user"
                key = role, _make_comparison_key(message.content)
                yield cache.get(key) or cache.setdefault(key, RequestItem(role, message.content))
            return
        reasoning = message.reasoning or prior_reasoning
        if content_key := _make_comparison_key(message.content):
            key = "assistant", content_key
            item = RequestItem("assistant", message.content, reasoning=reasoning)
            yield cache.setdefault(key, item)
        for call in message.tool_calls:
            key = "call", call.id, call.name, canonicalize_arguments(call.arguments)
            yield cache.setdefault(key, RequestItem("call", call=call, reasoning=reasoning))


def find_answer_end(
    items: list[RequestItem], start: int, answer: Message, prefill: Content | None
) -> int | None:
    """Return the index after `answer` in `items`, or None if it does not begin at `start`."""
    text, calls = extract_text(answer.content), answer.tool_calls
    if not (calls or text.strip()):
        return start
    sent_text, call_count = "", 0
    for index in range(start, len(items)):
        item = items[index]
        if item.role == "assistant":
            sent_text += extract_text(item.content)
        elif item.call and call_count < len(calls) and _is_same_call(item.call, calls[call_count]):
            call_count += 1
        else:
            break
        if call_count == len(calls) and (
            sent_text == text or _is_same_text(sent_text, text, prefill)
        ):
            return index + 1
    return None


def extract_text(content: Content | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(part for part in content if isinstance(part, str))


def canonicalize_arguments(arguments: Any) -> bytes:
    """Return bytes that are equal for equal arguments, whether given as an object or as JSON."""
    try:
        if type(arguments) is str:
            arguments = orjson.loads(arguments or "{}")
        encoded = encode_json(arguments or {}, sort_keys=True)
        # JSON has one number type, and jq saves 1.0 as 1.
        return _STRING_OR_ZERO_FRACTION.sub(rb"\1", encoded) if b".0" in encoded else encoded
    except ValueError, RecursionError:
        return str(arguments).encode(errors="replace")


def _is_same_call(first: ToolCall, second: ToolCall) -> bool:
    left, right = first.arguments, second.arguments
    return first.name == second.name and (
        left == right or canonicalize_arguments(left) == canonicalize_arguments(right)
    )


def _is_same_text(sent_text: str, answer: str, prefill: Content | None) -> bool:
    variants = answer, extract_text(prefill) + answer, THINKING_PREFIX.sub("", answer)
    return "".join(sent_text.split()) in ("".join(variant.split()) for variant in variants)


def _make_comparison_key(content: Content) -> object:
    if isinstance(content, str):
        return content.strip()
    return tuple(
        part.strip() if isinstance(part, str) else (part.url, part.base64) for part in content
    )


def join_contents(contents: Sequence[Content]) -> Content | None:
    if len(contents) <= 1:
        return contents[0] or None if contents else None
    parts: list[str | Media] = []
    for content in contents:
        parts += to_parts(content)
    texts = [part for part in parts if isinstance(part, str)]
    return "\n\n".join(texts) if len(texts) == len(parts) else parts
