"""OpenAI Chat Completions, compatible servers, and similar informal formats."""

import re
from typing import Any

from relay._atof import schemas
from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._providers.clients import has_billing_block
from relay._providers.deltas import finalize_value, merge_fragment
from relay._providers.messages import (
    Assembler,
    Codec,
    LazyMessages,
    Message,
    Request,
    Response,
    ToolCall,
    ToolResult,
)
from relay._providers.parts import (
    MessageBuilder,
    get_chunk_fields,
    get_number_list,
    make_tool_call,
    normalize_role,
    read_content,
)
from relay._providers.usage import read_usage
from relay._util.dicts import ensure_dict, get_nonempty_string, omit_keys

_TOKEN_KEYS = ("content", "reasoning_content", "reasoning", "refusal", "tool_calls", "audio")
_MESSAGE_SIBLING_KEYS = {"message", "assistant_message", "tool_calls", "usage", "token_usage"}
# These models run one billed web search for every request.
_is_search_model = re.compile(r"gpt-.*-search-(?:preview|api)").match


class OpenAIChat(Codec):
    schema = schemas.CHAT

    def request(self, data: Json) -> Request | None:
        messages = data.get("messages")
        if messages is None and (prompt := data.get("prompt")) is not None:
            messages = [to_text(prompt)]
        if type(messages) is not list:
            return None
        system = data.get("system") or data.get("instructions")
        if has_billing_block(data):
            system = data["system"][1:]
        return Request(
            LazyMessages(messages, read_message),
            system and read_content(system),
            data.get("model"),
            data.get("tools") or data.get("functions") or (),
            data.get("reasoning_effort") or ensure_dict(data.get("output_config")).get("effort"),
            get_nonempty_string(ensure_dict(data.get("thread")).get("previous_message_id")),
        )

    def response(self, data: Json) -> Response | None:
        finish_reason = data.get("finish_reason")
        usage = data.get("usage") or data.get("token_usage") or data.get("usage_metadata")
        tool_names = ["web_search"] if _is_search_model(str(data.get("model"))) else ()
        usage = (
            read_usage(usage, data.get("service_tier"), tool_names) if type(usage) is dict else None
        )
        if type(choices := data.get("choices")) is list:
            first, *alternatives = map(_read_choice, choices := choices or [{}])
            token_ids = data.get("prompt_token_ids") or choices[0].get("prompt_token_ids")
            return Response(
                first,
                data.get("model"),
                usage,
                first.finish_reason,
                alternatives,
                prompt_token_ids=token_ids and get_number_list(token_ids, int),
                is_refusal=first.is_refusal,
            )
        if (message := data.get("assistant_message", data.get("message"))) is not None:
            if type(message) is not dict:
                if any(
                    type(data[key]) in (dict, list) for key in data.keys() - _MESSAGE_SIBLING_KEYS
                ):
                    return None  # Such as {"message": "success", "data": ...}.
                message = {"content": message, "tool_calls": data.get("tool_calls")}
        elif "content" in data or "tool_calls" in data:
            message = data
        else:
            return None
        return Response(read_message(message, "assistant"), data.get("model"), usage, finish_reason)

    def assembler(self, first_chunk: Json) -> Assembler | None:
        return _ChatAssembler() if "choices" in first_chunk else None


class OpenAICompletions(OpenAIChat):
    schema = schemas.COMPLETIONS


def _read_choice(choice: Json) -> Message:
    raw_message = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
    message = read_message(raw_message, "assistant")
    message.finish_reason = choice.get("finish_reason")
    message.is_refusal = bool(ensure_dict(choice.get("message")).get("refusal"))
    if token_ids := choice.get("token_ids"):
        message.token_ids = get_number_list(token_ids, int)
    if logprobs := ensure_dict(choice.get("logprobs")):
        token_logprobs = [
            ensure_dict(token).get("logprob") for token in logprobs.get("content") or ()
        ]
        message.logprobs = get_number_list(
            token_logprobs or logprobs.get("token_logprobs"), float, int
        )
    return message


def read_message(message: Any, role: str | None = None) -> Message:
    if type(message) is str:
        return Message(role or "user", message)
    if type(message) is list:  # LangChain's (role, content) pairs.
        message = dict(zip(("role", "content"), message, strict=True))
    role = role or normalize_role(message.get("role") or message.get("type"))
    content = message.get("content")
    if type(content) is str and (role == "user" or role == "system"):
        return Message(role, content)
    if role == "tool":
        call_id = get_nonempty_string(message.get("tool_call_id"))
        name = get_nonempty_string(message.get("name") or message.get("tool_name"))
        is_error = message.get("status") == "error"
        return Message(role, results=[ToolResult(call_id, name, read_content(content), is_error)])
    if content is None and role != "assistant":
        return Message(role, "" if "content" in message else to_text(message))
    decoded = (
        Message(role, content)
        if type(content) is str
        else MessageBuilder().add_content(content).build_message(role)
    )
    if role == "assistant":
        if not decoded.content:
            fallback = message.get("refusal") or ensure_dict(message.get("audio")).get("transcript")
            decoded.content = get_nonempty_string(fallback) or ""
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        reasoning = reasoning or message.get("thinking")
        decoded.reasoning = decoded.reasoning or (to_text(reasoning) if reasoning else None)
        if calls := message.get("tool_calls"):
            decoded.tool_calls = list(map(_read_tool_call, calls))
        elif call := message.get("function_call"):
            decoded.tool_calls = [_read_tool_call(call)]
    return decoded


def _read_tool_call(call: Json) -> ToolCall:
    function = call.get("function") or call.get("custom") or call
    arguments = function.get("arguments", function.get("args", function.get("input")))
    return make_tool_call(call.get("id"), function.get("name"), arguments)


class _ChatAssembler(Assembler):
    def __init__(self) -> None:
        self._response_fields: Json = {}
        self._choices: dict[int, Json] = {}

    def add(self, chunk: Any) -> None:
        chunk = get_chunk_fields(chunk)
        response_fields = self._response_fields
        for key, value in chunk.items():
            # Servers that report usage on every chunk send cumulative counts.
            if value or key not in response_fields:
                response_fields[key] = value
        for raw_choice in chunk.get("choices") or ():
            choice = get_chunk_fields(raw_choice)
            index = choice.get("index") or 0
            merged = self._choices.get(index) or self._choices.setdefault(index, {"index": index})
            for key, value in choice.items():
                if value is None:
                    merged.setdefault(key, None)
                elif key == "delta":
                    if not merged.get("message"):
                        merged["message"] = {"role": "assistant", "content": None}
                    merge_fragment(merged["message"], delta := get_chunk_fields(value))
                    self.has_token = self.has_token or any(map(delta.get, _TOKEN_KEYS))
                elif key != "index":
                    merge_fragment(merged, {key: value})
                    self.has_token |= key == "text"
            if merged.get("finish_reason"):
                self.is_complete = all(
                    entry.get("finish_reason") for entry in self._choices.values()
                )
        self.error = response_fields.get("error")

    def response(self) -> Json:
        choices = [finalize_value(choice) for _, choice in sorted(self._choices.items())]
        for choice in choices:
            choice.setdefault("finish_reason", None)
            if calls := (message := choice.get("message") or {}).get("tool_calls"):
                calls.sort(key=lambda call: call.pop("index", None) or 0)
                message["content"] = message["content"] or None
        response = omit_keys(self._response_fields, "obfuscation")
        object_type = str(response.get("object") or "chat.completion").removesuffix(".chunk")
        return response | {"object": object_type, "choices": choices}
