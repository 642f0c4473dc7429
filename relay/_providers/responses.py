"""The OpenAI Responses API."""

from collections.abc import Iterator
from typing import Any

from relay._atof import schemas
from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._providers.messages import (
    Assembler,
    Codec,
    Content,
    LazyMessages,
    Media,
    Message,
    Request,
    Response,
)
from relay._providers.parts import (
    MessageBuilder,
    get_chunk_fields,
    get_number_list,
    normalize_role,
    read_content,
)
from relay._providers.usage import read_usage
from relay._util.dicts import ensure_dict, ensure_list, get_nonempty_string
from relay._values.snapshot import to_json_value

_RESULT_KEYS = ("output", "outputs", "result", "results", "tools", "error")
_NON_ARGUMENT_KEYS = frozenset(
    {"type", "id", "call_id", "status", "name", "fingerprint", "created_by", *_RESULT_KEYS}
)
_CALL_TYPE_SUFFIXES = ("_call", "program", "mcp_list_tools", "mcp_approval_request")
# The provider runs these tools, and bills them in addition to the tokens in `usage`.
_BILLED_CALL_TYPES = (
    "web_search_call",
    "file_search_call",
    "x_search_call",
    "code_interpreter_call",
    "image_generation_call",
)


class OpenAIResponses(Codec):
    schema = schemas.RESPONSES

    def request(self, data: Json) -> Request | None:
        items: Any = data.get("input")
        if type(items) not in (str, list) or "messages" in data:
            return None
        conversation = data.get("conversation")
        tools, added_tools = data.get("tools") or (), list_added_tools(data)
        return Request(
            LazyMessages(items, _read_item) if type(items) is list else [Message("user", items)],
            get_nonempty_string(data.get("instructions")),
            data.get("model"),
            [*tools, *added_tools] if added_tools else tools,
            ensure_dict(data.get("reasoning")).get("effort"),
            get_nonempty_string(data.get("previous_response_id")),
            get_nonempty_string(ensure_dict(conversation).get("id") or conversation),
        )

    def response(self, data: Json) -> Response | None:
        if type(output := data.get("output")) is not list:
            return None
        builder = MessageBuilder()
        for item in output:
            # The output of a compaction repeats the user's messages, which the model did not
            # generate.
            if item.get("role") in (None, "assistant"):
                _add_item(builder, item)
        message = builder.build_message("assistant")
        parts = [
            part for item in output for part in item.get("content") or () if type(part) is dict
        ]
        logprobs = [token.get("logprob") for part in parts for token in part.get("logprobs") or ()]
        message.logprobs = get_number_list(logprobs, float, int)
        usage, tool_names = data.get("usage"), _iter_billed_tools(output)
        return Response(
            message,
            data.get("model"),
            read_usage(usage, data.get("service_tier"), tool_names) if usage else None,
            read_finish_reason(data),
            id=get_nonempty_string(data.get("id")),
            is_refusal=any(part.get("type") == "refusal" for part in parts),
        )

    def assembler(self, first_chunk: Json) -> Assembler | None:
        is_supported = str(first_chunk.get("type")).startswith("response.")
        return _ResponsesAssembler() if is_supported else None


def read_finish_reason(response: Json) -> Any:
    return ensure_dict(response.get("incomplete_details")).get("reason") or response.get("status")


def is_warm_up(request: Any) -> bool:
    """Whether `request` only stores its input at the server, for a later request to continue."""
    return type(request) is dict and request.get("generate") is False


def list_added_tools(request: Json) -> list[Any]:
    """Return the tool definitions that are among the input items of `request`."""
    return [
        tool
        for item in ensure_list(request.get("input"))
        if type(item) is dict and item.get("type") == "additional_tools"
        for tool in ensure_list(item.get("tools"))
    ]


def _iter_billed_tools(output: list[Json]) -> Iterator[str]:
    for item in output:
        is_hosted_shell = (
            item.get("type") == "shell_call"
            and ensure_dict(item.get("environment")).get("type") == "container_reference"
        )
        if (
            (is_hosted_shell or item.get("type") in _BILLED_CALL_TYPES)
            and item.get("status") != "failed"
            # Opening a page, or searching within one, has no fee.
            and ensure_dict(item.get("action")).get("type") not in ("open_page", "find_in_page")
        ):
            yield item["type"].removesuffix("_call")


def _read_item(item: Json) -> Message:
    builder = MessageBuilder()
    return builder.build_message(_add_item(builder, item))


def _add_item(builder: MessageBuilder, item: Json) -> str:
    """Add an input or output `item` to `builder`, and return the item's role."""
    item_type = item.get("type") or "message"
    if item_type == "message":
        if builder.has_content:
            builder.parts.append("\n\n")
        builder.add_content(item["content"])
        return normalize_role(item.get("role"))
    if item_type == "agent_message":  # Another agent's task or result.
        builder.add_content(item.get("content"))
        return "user"
    call_id = get_nonempty_string(item.get("call_id") or item.get("id"))
    if item_type == "reasoning":
        blocks = item.get("content") or item.get("summary") or ()
        builder.reasoning_parts += [to_text(block["text"]) for block in blocks]
    elif item_type.endswith("_output"):
        is_error = item.get("status") == "failed"
        if item.get("execution") == "server" and not item.get("call_id") and builder.tool_calls:
            call_id = builder.tool_calls[-1].id
        builder.add_tool_result(call_id, None, _read_result(item) or "", is_error)
        return "tool"
    elif item_type == "mcp_approval_response":
        decision = item.get("reason") or ("approved" if item.get("approve") else "refused")
        builder.add_tool_result(item.get("approval_request_id"), None, to_text(decision))
        return "tool"
    elif item_type.endswith(_CALL_TYPE_SUFFIXES):
        other_fields = {key: item[key] for key in item if key not in _NON_ARGUMENT_KEYS}
        arguments = item.get("arguments", item.get("input", other_fields))
        name = item.get("name") or item_type.removesuffix("_call")
        builder.add_tool_call(call_id, name, arguments)
        if content := _read_result(item):  # The provider ran this tool itself.
            builder.add_tool_result(call_id, name, content, item.get("error"))
    elif item_type not in ("item_reference", "additional_tools"):
        builder.add_unknown_block(item)
        return normalize_role(item.get("role") or "assistant")
    return "assistant"


def _read_result(item: Json) -> Content | None:
    value = next(filter(None, map(item.get, _RESULT_KEYS)), None)
    if item["type"] == "image_generation_call" and value is item.get("result") and value:
        return [Media(f"image/{item.get('output_format') or 'png'}", base64=value)]
    return value and read_content([value] if "type" in ensure_dict(value) else value)


class _ResponsesAssembler(Assembler):
    """Uses the final event's full response. Deltas are used only if that event is missing."""

    def __init__(self) -> None:
        self._response: Json = {}
        self._items: dict[int, Any] = {}
        self._deltas: dict[int, list[str]] = {}

    def add(self, chunk: object) -> None:
        event = get_chunk_fields(chunk)
        event_type = event.get("type") or ""
        if event_type.endswith(".delta"):
            self.has_token = True
            if type(delta := event.get("delta")) is str and "audio" not in event_type:
                self._deltas.setdefault(event.get("output_index") or 0, []).append(delta)
        elif event_type.startswith("response.output_item."):
            self._items[index := event.get("output_index") or 0] = to_json_value(event["item"])
            if event_type.endswith(".done"):
                self._deltas.pop(index, None)
        elif response := event.get("response"):
            self._response = to_json_value(response)
            self.is_complete = event_type in ("response.completed", "response.incomplete")
            self.error = self._response.get("error")
        elif event_type == "error":
            self.error = to_json_value(chunk)

    def response(self) -> Json:
        if self._response.get("output"):
            return self._response
        output = []
        for index in sorted({*self._items, *self._deltas}):
            item = self._items.get(index) or {"type": "message", "role": "assistant"}
            if text := "".join(self._deltas.get(index, ())):
                item = item | _build_text_fields(item.get("type"), text)
            output.append(item)
        return self._response | {"output": output}


def _build_text_fields(item_type: str | None, text: str) -> Json:
    if item_type == "message":
        return {"content": [{"type": "output_text", "text": text}]}
    if item_type == "reasoning":
        return {"summary": [{"type": "summary_text", "text": text}]}
    return {"arguments": text}
