"""Converts the items of any provider's history to chat messages, or raises `InexactError`."""

from collections.abc import Iterator
from typing import Any

from relay._atof.constants import Json
from relay._formats.datasets.history import ChatMessage, Fragment
from relay._formats.datasets.omissions import (
    REFUSED,
    TRUNCATED,
    InexactError,
    create_unsupported_error,
)
from relay._formats.datasets.wire_blocks import (
    check_fields,
    convert_content,
    create_call,
    create_media,
    create_reasoning,
    create_result,
    create_text,
    require_text,
)
from relay._providers.interactions import ROLES_BY_STEP_TYPE

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "model": "assistant",
    "ai": "assistant",
    "function": "tool",
}


def convert_item(item: Any, default_role: str = "user") -> Iterator[Fragment]:
    """Convert a message, a Gemini turn, a Responses item or an Interactions step."""
    if type(item) is str:
        yield from (None, create_text(default_role, item))
    elif type(item) is list and len(item) == 2 and item[0] in _ROLES:  # LangChain's pairs.
        yield from _convert_message({"content": item[1]}, _ROLES[item[0]])
    elif "parts" in item:
        check_fields(item, "role parts")
        role = _ROLES[item.get("role") or default_role]
        if role != "assistant":  # The SDK keeps each chunk of a streamed answer as a turn.
            yield None
        yield from convert_content("user" if role == "tool" else role, item["parts"])
    elif (item_type := item.get("type")) in (None, "message") or item_type in _ROLES:
        role = item.get("role") or (item_type if item_type in _ROLES else default_role)
        if role not in _ROLES:
            raise create_unsupported_error("role", role)
        yield from _convert_message(item, _ROLES[role])
    elif item_type in ROLES_BY_STEP_TYPE:
        yield from _convert_message(item, ROLES_BY_STEP_TYPE[item_type])
    else:
        yield from _convert_typed_item(item, item_type)


def _convert_message(message: Json, role: str) -> Iterator[Fragment]:
    content, name = message.get("content"), message.get("name")
    if role == "tool":
        check_fields(message, "role content name tool_name tool_call_id")
        yield create_result(message.get("tool_call_id"), name or message.get("tool_name"), content)
        return
    if len(message) == 2 and "role" in message and content and type(content) is str:
        yield from (None, ChatMessage(role, (content,)))  # The usual case, without the checks.
        return
    if role != "assistant":
        check_fields(message, "role content name images")
        fragments = list(convert_content(role, content))
        fragments += (create_media(role, "image/*", data) for data in message.get("images") or ())
    else:
        if message.get("refusal"):
            raise InexactError(REFUSED)
        check_fields(
            message,
            "role content name tool_calls function_call phase parsed"
            " reasoning_content reasoning thinking reasoning_details thinking_blocks",
        )
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        fragments = [*create_reasoning(reasoning or message.get("thinking"))]
        if not fragments:  # Gateways repeat the reasoning in these fields.
            blocks = message.get("thinking_blocks") or message.get("reasoning_details")
            fragments += convert_content(role, blocks)
        fragments += convert_content(role, content)
        calls = message.get("tool_calls") or filter(None, [message.get("function_call")])
        # LangChain repeats in ``tool_calls`` the calls that are among the content blocks.
        block_ids = {call.id for fragment in fragments for call in fragment.calls if call.id}
        fragments += [_convert_call(call) for call in calls if call.get("id") not in block_ids]
    if fragments or role != "assistant":
        yield None
        for fragment in fragments or [ChatMessage(role)]:
            yield fragment._replace(name=require_text(name)) if name else fragment


def _convert_call(call: Json) -> ChatMessage:
    if function := call.get("function") or call.get("custom"):
        check_fields(call, "function custom call_id response_item_id")
    function = function or call
    check_fields(function, "name arguments args input parsed_arguments")
    arguments = function.get("arguments", function.get("args", function.get("input")))
    is_custom = bool(call.get("custom"))
    return create_call(call.get("id"), function.get("name"), arguments, is_custom=is_custom)


def _convert_typed_item(item: Json, item_type: str) -> Iterator[Fragment]:
    call_id = item.get("call_id") or item.get("id")
    match item_type:
        case "function_call" | "custom_tool_call":
            check_fields(item, "call_id name namespace arguments input parsed_arguments")
            name = ".".join(filter(None, (item.get("namespace"), item["name"])))
            arguments = item.get("arguments", item.get("input"))
            yield create_call(call_id, name, arguments, is_custom=item_type != "function_call")
        case "function_call_output" | "custom_tool_call_output" | "function_result":
            check_fields(item, "call_id name namespace output result is_error")
            content = item.get("output", item.get("result"))
            yield create_result(item.get("call_id"), item.get("name"), content)
        case "reasoning" | "thought":
            check_fields(item, "content summary encrypted_content")
            blocks = item.get("content") or item.get("summary") or ()
            yield from create_reasoning("\n\n".join(block["text"] for block in blocks))
        case "agent_message":
            check_fields(item, "content author recipient")
            yield from (None, *convert_content("user", item["content"]))
        case "code_execution_call":
            check_fields(item, "arguments")
            yield create_call(call_id, "code_execution", item["arguments"])
        case "code_execution_result":
            check_fields(item, "call_id result is_error")
            yield create_result(call_id, None, item["result"])
        case "additional_tools":
            pass  # They are converted with the request's tools.
        case _:
            raise create_unsupported_error("item", item_type)


def convert_output(items: list[Any]) -> Iterator[Fragment]:
    """Convert the items that a model generated."""
    for item in items:
        if type(item) is dict and item.get("status") in ("incomplete", "in_progress"):
            raise InexactError(TRUNCATED)
        for fragment in convert_item(item, "assistant"):
            if fragment and fragment.role not in ("assistant", "tool"):
                raise InexactError("the response repeats messages of the request")
            yield fragment
