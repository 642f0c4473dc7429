"""Splits any provider's request and response into items, or raises `InexactError`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from relay._atof.constants import Json
from relay._formats.datasets.omissions import (
    HIDDEN_RESULT,
    MISSING_HISTORY,
    NOT_RECORDED,
    TRUNCATED,
    InexactError,
    create_unsupported_error,
)
from relay._formats.datasets.wire_blocks import normalize_keys
from relay._providers.clients import has_billing_block
from relay._providers.responses import list_added_tools, read_finish_reason
from relay._util.dicts import ensure_dict, ensure_list, select_keys

#: Objects whose fields are checked like those of the request itself.
_SETTING_GROUPS = frozenset(
    "config generationConfig inferenceConfig additionalModelRequestFields extraBody options"
    " outputConfig text toolConfig chatTemplateKwargs thread".split()
)
#: A number or a boolean has no content, so it is a setting unless it has one of these keys.
_CONTEXT_SWITCHES = ("raw", "truncatePromptTokens")
#: The other fields of a request that add nothing to the context.
_SETTINGS = frozenset(
    # The model and its sampling.
    "model modelId stop stopSequences logitBias reasoning reasoningEffort thinking thinkingConfig"
    " thinkingLevel thinkingSummaries think effort verbosity toolChoice functionCall modalities"
    " functionCallingConfig responseModalities responseMimeType prediction safetySettings"
    " reasoningConfig samplers mediaResolution moderation modelArmorConfig"
    # Transport, routing, caching and labels.
    " streamOptions include user safetyIdentifier metadata requestMetadata clientMetadata labels"
    " serviceTier speed inferenceGeo performanceConfig provider usage keepAlive timeout type"
    " promptCacheKey promptCacheRetention promptCacheOptions cacheControl cacheSalt sessionId"
    " anthropicVersion anthropicBeta betas extraHeaders httpOptions automaticFunctionCalling"
    " additionalModelResponseFieldPaths guardrailConfig diagnostics billingPolicy userProfileId"
    " workspaceId storageRouting backgroundOptions webhookConfig routingConfig fallbacks container"
    # The response says whether these changed the context.
    " contextManagement".split()
)
_ITEM_KEYS = ("messages", "input", "contents", "prompt")
_SYSTEM_KEYS = ("system", "instructions", "systemInstruction")
_PREVIOUS_ID_KEYS = ("previousResponseId", "previousInteractionId", "previousMessageId")
_CONTEXT_KEYS = frozenset({*_ITEM_KEYS, *_SYSTEM_KEYS, *_PREVIOUS_ID_KEYS, "tools", "functions"})
_MESSAGE_KEYS = (
    "tool_calls function_call refusal audio images reasoning_content reasoning thinking".split()
)
_CONTENT_TYPES = ("text", "image", "audio", "video", "document")
#: Fields of a response or a choice which show that the provider added to the context.
_RETRIEVAL_KEYS = frozenset(
    "groundingMetadata grounding_metadata urlContextMetadata url_context_metadata citations"
    " search_results automatic_function_calling_history".split()
)


class WireRequest(NamedTuple):
    items: list[Any]
    system: Any
    tools: list[Any]
    #: The tool definitions among the items, which a server stores with them.
    added_tools: list[Any]
    previous_id: str | None
    #: Whether a final assistant message is a whole message, and not the start of the response.
    has_whole_items: bool


class WireChoice(NamedTuple):
    items: list[Any]
    finish_reason: object
    #: The provider's object for the choice.
    fields: Json


def split_request(data: Any) -> WireRequest:
    if type(data) is not dict:
        data = {"messages": data}
    fields: Json = {}
    _collect_context_fields(data, fields)
    item_keys = [key for key in _ITEM_KEYS if key in fields]
    if len(item_keys) > 1 or type(fields.get("prompt", "")) is not str:
        raise create_unsupported_error("field", item_keys[-1])
    if not (item_keys or "input" in data):
        raise InexactError(NOT_RECORDED)
    items = fields[item_keys[0]] if item_keys else []
    items = items if type(items) is list else [items]
    if "contents" in fields and not any(map(_is_turn, items)):
        items = [{"parts": items}]
    elif "input" in fields and ensure_dict(items[0]).get("type") in _CONTENT_TYPES:
        items = [{"content": items}]
    system = next(filter(None, map(fields.get, _SYSTEM_KEYS)), None)
    return WireRequest(
        items,
        system[1:] if system and has_billing_block(data) else system,
        fields.get("tools") or fields.get("functions") or [],
        list_added_tools(data),
        next(filter(None, map(fields.get, _PREVIOUS_ID_KEYS)), None),
        "input" in data,
    )


def apply_compaction(items: list[Any]) -> list[Any] | None:
    """Return `items` from the last compaction block, with that block as text, or None without one.

    Anthropic's server discards everything before such a block.
    """
    for index, item in reversed(list(enumerate(items))):
        blocks = ensure_list(ensure_dict(item).get("content"))
        for offset, block in reversed(list(enumerate(blocks))):
            if ensure_dict(block).get("type") == "compaction" and block.get("content"):
                if block.get("tool_changes"):
                    raise create_unsupported_error("field", "tool_changes")
                summary = item | {"content": block["content"]}
                remainder = item | {"content": item["content"][offset + 1 :]}
                return [summary, remainder, *items[index + 1 :]]
    return None


def _is_turn(item: object) -> bool:
    return type(item) is dict and "parts" in item


def _collect_context_fields(data: Json, fields: Json) -> None:
    for key, value in normalize_keys(data).items():
        is_setting = isinstance(value, (int, float)) and key not in _CONTEXT_SWITCHES
        # An empty object may enable a feature, as ``web_search_options`` does.
        if is_setting or key in _SETTINGS or value in ("", [], False):
            continue
        if key in _CONTEXT_KEYS and key not in fields:
            fields[key] = value
        elif key in _SETTING_GROUPS and type(value) is dict:
            _collect_context_fields(value, fields)
        elif key in ("conversation", "cachedContent"):
            raise InexactError(MISSING_HISTORY)
        elif not _is_default_behavior(key, value):
            raise create_unsupported_error("request field", key)


def _is_default_behavior(key: str, value: object) -> bool:
    if key in ("format", "responseFormat"):  # A schema is text that the model receives.
        return value in ("json", {"type": "text"}, {"type": "json_object"})
    return key == "truncation" and value == "disabled"


def split_response(data: Any) -> list[WireChoice]:
    """Return each sampled choice of a response."""
    if type(data) is str:
        return [WireChoice([data], None, {})]
    if ensure_dict(data.get("context_management")).get("applied_edits"):
        raise InexactError("the provider edited the context")
    choices = list(_iter_choices(data))
    for fields in (data, *(choice.fields for choice in choices)):
        if any(map(fields.get, _RETRIEVAL_KEYS & fields.keys())):
            raise InexactError(HIDDEN_RESULT)
    return choices


def _iter_choices(data: Json) -> Iterator[WireChoice]:
    if "choices" in data:
        for choice in data["choices"]:
            if "message" not in choice:
                raise InexactError("the call is a text completion, which has no messages")
            yield WireChoice([choice["message"]], choice.get("finish_reason"), choice)
    elif not data.keys().isdisjoint(("candidates", "promptFeedback", "prompt_feedback")):
        for candidate in data.get("candidates") or ():
            reason = candidate.get("finishReason") or candidate.get("finish_reason")
            parts = ensure_dict(candidate.get("content")).get("parts")
            yield WireChoice([{"parts": parts}], reason, candidate)
    elif type(items := data.get("output", data.get("steps"))) is list:
        # An interaction's steps may begin with its input.
        while items and items[0].get("type") in ("user_input", "system_input"):
            items = items[1:]
        yield WireChoice(items, read_finish_reason(data), {})
    elif type(items) is dict:
        yield WireChoice([items["message"]], data.get("stopReason"), {})
    elif data.get("done") is False:
        raise InexactError(TRUNCATED)
    else:
        reasons = map(data.get, ("stop_reason", "finish_reason", "done_reason"))
        yield WireChoice([_get_message(data)], next(filter(None, reasons), None), {})


def _get_message(data: Json) -> Any:
    """Return the message of a response that has it at the top level, or under one key."""
    message = data.get("assistant_message", data.get("message"))
    if type(message) is dict:
        return message
    content = message or data.get("content") or ("done" in data and data.get("response"))
    if not (content or "content" in data or "tool_calls" in data):
        raise InexactError("the response is in an unknown format")
    return select_keys(data, *_MESSAGE_KEYS) | {"content": content}
