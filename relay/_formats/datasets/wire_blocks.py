"""Converts any provider's content blocks to chat messages, or raises `InexactError`.

The codecs of `relay._providers` keep what they can of any payload. These functions instead name
every field that they convert or that a model never receives, and reject all other fields.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any

from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._formats.datasets.history import Attachment, Call, ChatMessage
from relay._formats.datasets.omissions import (
    HIDDEN_RESULT,
    REFUSED,
    InexactError,
    check_keys,
    create_unsupported_error,
)

_AUDIO_FORMATS = {"wav": "wav", "x-wav": "wav", "mp3": "mp3", "mpeg": "mp3"}
_IMAGE_SIGNATURES = {"iVBOR": "png", "/9j/": "jpeg", "R0lGOD": "gif", "UklGR": "webp"}
_is_base64 = re.compile(r"[A-Za-z0-9+/]+={0,2}").fullmatch

#: Labels, cache markers, and the signatures by which a provider restores its hidden reasoning.
_METADATA_KEYS = frozenset(
    "type id status index cache_control prompt_cache_breakpoint logprobs signature"
    " thoughtSignature thought_signature internal_chat_message_metadata_passthrough".split()
)
#: For each field whose value is an object, the keys in it that are metadata or repeat other fields.
_NESTED_METADATA_KEYS = {
    "output_config": "effort",
    "extra_content": "",
    "google": "",
    "provider_specific_fields": "thought_signatures thinking_blocks reasoning reasoning_content",
}


@functools.cache
def _get_keys(names: str) -> frozenset[str]:
    return _METADATA_KEYS.union(names.split())


def check_fields(data: Json, names: str) -> None:
    """Raise `InexactError` if `data` has a value that is neither metadata nor in `names`."""
    if data.keys() <= (known_keys := _get_keys(names)):
        return
    for key, value in data.items():
        if not value or key in known_keys or (key == "caller" and value == {"type": "direct"}):
            continue
        if key not in _NESTED_METADATA_KEYS:
            raise create_unsupported_error("field", key)
        check_fields(value, _NESTED_METADATA_KEYS[key])


@functools.lru_cache(1024)
def _to_camel_case(key: str) -> str:
    return re.sub("_([a-z])", lambda match: match[1].upper(), key)


def normalize_keys(data: Json) -> Json:
    """Return the non-null fields of a Gemini object, in the camel case of its wire format."""
    return {_to_camel_case(key): value for key, value in data.items() if value is not None}


def require_text(value: object) -> str:
    if type(value) is not str:
        raise TypeError(f"expected str, not {type(value).__name__}")
    return value


def create_text(role: str, text: object) -> ChatMessage:
    return ChatMessage(role, (require_text(text),) if text else ())


def create_call(call_id: Any, name: Any, arguments: Any, *, is_custom: bool = False) -> ChatMessage:
    if not name:
        raise InexactError("a tool call has no name")
    text = "{}" if arguments is None else to_text(arguments)
    call = Call(to_text(call_id) if call_id else None, require_text(name), text, is_custom)
    return ChatMessage("assistant", calls=(call,))


def create_reasoning(text: object) -> Iterator[ChatMessage]:
    if text:
        yield ChatMessage("assistant", reasoning=require_text(text))


def create_result(call_id: Any, name: Any, content: Any) -> ChatMessage:
    if type(content) is list and all(map(_is_block, content)):
        fragments = [fragment for fragment in convert_content("tool", content) if fragment]
        if any(fragment.role != "tool" or fragment.call_id for fragment in fragments):
            raise InexactError("a tool result has a part that is not text")
        parts = tuple(part for fragment in fragments for part in fragment.parts)
    else:
        parts = () if content in (None, "") else (to_text(content),)
    call_id = to_text(call_id) if call_id else None
    return ChatMessage("tool", parts, call_id=call_id, name=require_text(name) if name else None)


def _is_block(value: object) -> bool:
    return type(value) is dict and "type" in value


def _create_attachment(role: str, part_type: str, **fields: Any) -> ChatMessage:
    if role != "user":
        raise InexactError(f"a row cannot express media in a message with the role {role!r}")
    values = frozendict({key: require_text(value) for key, value in fields.items() if value})
    return ChatMessage(role, (Attachment(part_type, values),))


def create_media(
    role: str, media_type: str, data: str | None, url: str | None = None, name: str | None = None
) -> ChatMessage:
    """Return a message with the media that is in `data` as base64, or else is at `url`."""
    kind, _, subtype = media_type.partition("/")
    if not data:
        if kind == "image" and url and url.startswith(("https://", "http://", "data:")):
            return _create_attachment(role, "image_url", url=url)
        raise InexactError("a file is referenced, and its content was not recorded")
    data = data.replace("-", "+").replace("_", "/")
    if not _is_base64(data):
        raise InexactError("a file is not recorded as base64")
    data += "=" * (-len(data) % 4)
    if kind == "audio" and subtype in _AUDIO_FORMATS:
        return _create_attachment(role, "input_audio", data=data, format=_AUDIO_FORMATS[subtype])
    if media_type == "image/*":
        subtypes = (value for key, value in _IMAGE_SIGNATURES.items() if data.startswith(key))
        subtype = next(subtypes, "*")
    url = f"data:{kind}/{subtype};base64,{data}"
    if kind == "image" and subtype != "*":
        return _create_attachment(role, "image_url", url=url)
    if media_type == "application/pdf":
        return _create_attachment(role, "file", filename=name, file_data=url)
    raise create_unsupported_error("media type", media_type)


def convert_content(role: str, content: Any) -> Iterator[ChatMessage]:
    """Convert a string, or a list of any provider's content blocks."""
    for block in content if type(content) is list else [content] if content else ():
        if type(block) is str:
            fragments: Any = [create_text(role, block)]
        elif "type" in block:
            fragments = _convert_typed_block(role, block)
        else:
            fragments = _convert_keyed_block(role, normalize_keys(block))
        for fragment in fragments:
            if fragment.parts or fragment.role != role or fragment.reasoning or fragment.calls:
                yield fragment


def _convert_typed_block(role: str, block: Json) -> Iterator[ChatMessage]:
    match block_type := block["type"]:
        case "text" | "input_text" | "output_text":
            check_fields(block, "text parsed parsed_output")
            yield create_text(role, block["text"])
        case "thinking" | "reasoning.text" | "reasoning.summary":
            check_fields(block, "thinking text summary format")
            yield from create_reasoning(
                block.get("thinking") or block.get("text") or block.get("summary")
            )
        case "redacted_thinking" | "reasoning.encrypted":
            pass
        case "refusal":
            raise InexactError(REFUSED)
        case "tool_use" | "server_tool_use":
            check_fields(block, "name input")
            yield create_call(block["id"], block["name"], block["input"])
        case "tool_result":
            check_fields(block, "tool_use_id content is_error")
            yield create_result(block["tool_use_id"], None, block.get("content"))
        case str() if block_type.endswith("code_execution_tool_result"):
            check_fields(block, "tool_use_id content")
            if any(key.startswith("encrypted") for key in block["content"]):
                raise InexactError(HIDDEN_RESULT)
            yield create_result(block["tool_use_id"], None, to_text(block["content"]))
        case "web_search_tool_result":
            raise InexactError(HIDDEN_RESULT)
        case "image_url" | "input_audio" | "file":
            check_fields(block, block_type)
            fields = block[block_type]
            fields = {"url": fields} if type(fields) is str else fields
            check_keys(
                fields, {"url", "detail", "data", "format", "file_id", "file_data", "filename"}
            )
            yield _create_attachment(role, block_type, **fields)
        case "input_image":
            check_fields(block, "image_url detail")
            url, detail = block["image_url"], block.get("detail")
            yield _create_attachment(role, "image_url", url=url, detail=detail)
        case "input_file":
            check_fields(block, "file_id file_data filename")
            fields = {key: block.get(key) for key in ("file_id", "filename", "file_data")}
            yield _create_attachment(role, "file", **fields)
        case "image" | "document" | "audio":
            if source := block.get("source"):
                check_fields(block, "source title")
            source = source or block
            check_fields(source, "media_type mime_type data url uri")
            media_type = source.get("media_type") or source.get("mime_type") or f"{block_type}/*"
            url = source.get("url") or source.get("uri")
            yield create_media(role, media_type, source.get("data"), url, block.get("title"))
        case _:
            raise create_unsupported_error("content block", block_type)


def _convert_keyed_block(role: str, block: Json) -> Iterator[ChatMessage]:
    """Convert a block of Gemini or Bedrock, whose key identifies its type."""
    for key, value in block.items():
        fields = normalize_keys(value) if type(value) is dict else {}
        match key:
            case "text" if block.get("thought"):
                yield from create_reasoning(value)
            case "text":
                yield create_text(role, value)
            case "json":
                yield create_text(role, to_text(value))
            case "reasoningContent":
                check_fields(fields, "reasoningText redactedContent")
                yield from create_reasoning(fields.get("reasoningText", {}).get("text"))
            case "functionCall" | "toolUse":
                check_fields(fields, "name args toolUseId input")
                call_id = fields.get("id") or fields.get("toolUseId")
                yield create_call(call_id, fields["name"], fields.get("args", fields.get("input")))
            case "functionResponse":
                check_fields(fields, "name response")
                result = fields["response"]
                # The API requires an object, so the SDK wraps any other value in one.
                if (
                    len(result) == 1
                    and type(text := result.get("result", result.get("output"))) is str
                ):
                    result = text
                yield create_result(fields.get("id"), fields.get("name"), to_text(result))
            case "toolResult":
                check_fields(fields, "toolUseId content")
                fragments = convert_content("tool", fields["content"])
                parts = tuple(part for fragment in fragments for part in fragment.parts)
                yield ChatMessage("tool", parts, call_id=require_text(fields["toolUseId"]))
            case "executableCode":
                check_fields(fields, "language code")
                yield create_call(fields.pop("id", None), "code_execution", fields)
            case "codeExecutionResult":
                check_fields(fields, "outcome output")
                yield create_result(fields.pop("id", None), "code_execution", fields)
            case "inlineData" | "fileData":
                check_fields(fields, "mimeType data fileUri displayName")
                data, url = fields.get("data"), fields.get("fileUri")
                yield create_media(role, fields["mimeType"], data, url, fields.get("displayName"))
            case "image" | "audio" | "document":
                check_fields(fields, "format source name")
                media_type = f"{'application' if key == 'document' else key}/{fields['format']}"
                data = fields["source"].get("bytes")
                yield create_media(role, media_type, data, None, fields.get("name"))
            case "thought" | "thoughtSignature" | "cachePoint":
                pass
            case _:
                raise create_unsupported_error("content block", key)
