"""Converts LangChain's messages to OpenAI Chat payloads, for every provider."""

from typing import Any

from relay._atof.constants import Json
from relay._providers.parts import normalize_tool_definitions
from relay._values.snapshot import take_snapshot, to_json_value

_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
# This is an allowlist, because a model's parameters can include the client's API keys.
_SETTING_KEYS = ("tools", "tool_choice", "temperature", "max_tokens", "reasoning_effort", "stop")


def convert_request(model: str, messages: list[Any], parameters: Json) -> Json:
    settings = {key: parameters[key] for key in _SETTING_KEYS if parameters.get(key) is not None}
    if "tools" in settings:
        settings["tools"] = list(normalize_tool_definitions(to_json_value(settings["tools"])))
    return {"model": model, "messages": list(map(_convert_message, messages)), **settings}


def convert_response(result: Any) -> Json | None:
    generations = [generation for group in result.generations for generation in group]
    if not generations:
        return None
    choices = []
    for index, generation in enumerate(generations):
        message = getattr(generation, "message", None)
        metadata = (generation.generation_info or {}) | getattr(message, "response_metadata", {})
        chat_message = (
            _convert_message(message)
            if message
            else {"role": "assistant", "content": generation.text}
        )
        finish_reason = metadata.get("finish_reason") or metadata.get("stop_reason")
        choices.append({"index": index, "message": chat_message, "finish_reason": finish_reason})
    first_message = getattr(generations[0], "message", None)
    metadata = {**(result.llm_output or {}), **getattr(first_message, "response_metadata", {})}
    usage = getattr(first_message, "usage_metadata", None)
    return {
        "model": metadata.get("model_name") or metadata.get("model"),
        "choices": choices,
        "usage": _convert_usage(usage) if usage else metadata.get("token_usage"),
    }


def _convert_usage(usage: Json) -> Json:
    if usage.get("total_cost") == 0:  # LangChain marks a cache hit this way.
        return {"prompt_tokens": 0, "completion_tokens": 0, "cost": 0}
    input_details = usage.get("input_token_details") or {}
    # If the cache TTL is known, LangChain reports cache writes under a key for that TTL.
    cache_write_tokens = sum(
        input_details.get(f"ephemeral_{ttl}_input_tokens") or 0 for ttl in ("5m", "1h")
    )
    return {
        "prompt_tokens": usage.get("input_tokens"),
        "completion_tokens": usage.get("output_tokens"),
        "prompt_tokens_details": {
            "cached_tokens": input_details.get("cache_read"),
            "cache_write_tokens": cache_write_tokens or input_details.get("cache_creation"),
        },
        "completion_tokens_details": {
            "reasoning_tokens": (usage.get("output_token_details") or {}).get("reasoning")
        },
    }


def _convert_message(message: Any) -> Json:
    role = getattr(message, "role", None) or _ROLES.get(message.type, message.type)
    chat_message: Json = {"role": role, "content": message.content}
    if role == "tool":
        chat_message["tool_call_id"] = message.tool_call_id
        if message.status == "error":
            chat_message["status"] = "error"
    elif role == "assistant":
        reasoning_parts = [message.additional_kwargs.get("reasoning_content")]
        if type(message.content) is not str:
            chat_message["content"] = str(message.text)
            reasoning_parts += [block.get("reasoning") for block in message.content_blocks]
        if reasoning := "\n\n".join(dict.fromkeys(filter(None, reasoning_parts))):
            chat_message["reasoning_content"] = reasoning
        calls = [*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())]
        if calls:
            chat_message["tool_calls"] = list(map(_convert_tool_call, calls))
    return chat_message


def _convert_tool_call(call: Json) -> Json:
    arguments = call["args"] if type(call["args"]) is str else take_snapshot(call["args"]).decode()
    function = {"name": call["name"], "arguments": arguments}
    return {"id": call["id"], "type": "function", "function": function}
