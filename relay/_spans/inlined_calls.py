"""Recognizes tool calls and results that a framework, such as smolagents, sends back as text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from relay._providers.messages import Content, Message, ToolCall, ToolResult
from relay._spans.request_items import RequestItem, extract_text

# smolagents appends this to an answer, also if the answer is code and not a tool call.
_CALLS_HEADER = "\nCalling tools:\n"
_ERROR_HEADER = "Error:"
_TASK_START = re.compile(r"\n(?=New task:\n)")


class InlinedCalls(NamedTuple):
    #: The index of the first item after the calls and their results.
    end_index: int
    results: Sequence[ToolResult] = ()
    #: The next task, if it is in the same message as the results.
    merged_items: Sequence[RequestItem] = ()


def match_inlined_calls(
    earlier_items: list[RequestItem], answer: Message, items: list[RequestItem]
) -> InlinedCalls | None:
    """Match `items` as `earlier_items`, then `answer` as text, then its results as a user message.

    Returns None if they do not match.
    """
    index = len(earlier_items)
    if not 0 < index <= len(items) or items[: index - 1] != earlier_items[:-1]:
        return None
    calls_text, result_content = "", None
    if items[index - 1] is not earlier_items[-1]:
        # With no assistant message between them, two user messages are merged into one.
        if not (result_content := _get_appended_text(earlier_items[-1], items[index - 1])):
            return None
    elif index < len(items) and items[index].role == "assistant":
        calls_text = extract_text(items[index].content)
        index += 1
    if any(item.role != "user" for item in items[index:]):
        return None
    if not (calls := answer.tool_calls):
        answer_text = extract_text(answer.content).strip()
        is_extended = calls_text.startswith(answer_text) and _CALLS_HEADER in calls_text
        return InlinedCalls(index) if is_extended else None
    has_result_item = result_content is None and index < len(items)
    content = items[index].content if has_result_item else result_content or ""
    is_inlined = calls_text != extract_text(answer.content) and all(
        re.search(rf"\b{re.escape(call.name)}\b", calls_text) for call in calls
    )
    # smolagents omits the calls if one of them failed.
    if not (is_inlined or extract_text(content).startswith(f"{_ERROR_HEADER}\n")):
        return None
    merged_items = []
    text = extract_text(content)
    if calls[-1].name == "final_answer" and (task := _TASK_START.search(text)):
        media = [part for part in content if not isinstance(part, str)]
        task_text = text[task.end() :]
        merged_items = [RequestItem("user", [task_text, *media] if media else task_text)]
        content = text[: task.start()]
    results = _split_results(calls, calls_text, content) if content else []
    if not results:
        return None if result_content else InlinedCalls(index)
    return InlinedCalls(index + has_result_item, results, merged_items)


def _get_appended_text(earlier_item: RequestItem, item: RequestItem) -> str | None:
    prefix, text = extract_text(earlier_item.content) + "\n", extract_text(item.content)
    is_extended = earlier_item.role == item.role == "user" and text.startswith(prefix)
    return text.removeprefix(prefix) if is_extended else None


def _split_results(
    calls: Sequence[ToolCall], calls_text: str, content: Content
) -> list[ToolResult]:
    """Return each call's result, or no results if it is ambiguous how to split `content`."""
    header, *lines = extract_text(content).split("\n")
    if len(calls) == 1:
        return [ToolResult(calls[0].id, calls[0].name, content, header == _ERROR_HEADER)]
    if header != "Observation:" or len(lines) != len(calls):
        return []
    # The results are in the order of the calls in the text, which may differ from the answer's.
    calls = sorted(calls, key=lambda call: calls_text.find(f"'id': {call.id!r}"))
    return [ToolResult(call.id, call.name, line) for call, line in zip(calls, lines, strict=True)]
