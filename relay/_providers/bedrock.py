"""Amazon Bedrock's Converse API, in which a block's only key identifies its type."""

from collections import Counter

from relay._atof import schemas
from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._providers.deltas import finalize_value, merge_fragment
from relay._providers.messages import (
    Assembler,
    Codec,
    LazyMessages,
    Media,
    Message,
    Request,
    Response,
    Usage,
)
from relay._providers.parts import (
    MessageBuilder,
    normalize_role,
    parse_arguments,
    parse_count,
    sum_counts,
)
from relay._util.dicts import ensure_dict, get_nonempty_string, omit_keys

_MIME_TYPE_PREFIXES = {
    "image": "image",
    "video": "video",
    "audio": "audio",
    "document": "application",
}


class BedrockConverse(Codec):
    schema = schemas.BEDROCK

    def request(self, data: Json) -> Request | None:
        if type(messages := data.get("messages")) is not list:
            return None
        return Request(
            LazyMessages(messages, _read_message),
            _read_blocks(data.get("system") or []).build_content(),
            data.get("modelId"),
            ensure_dict(data.get("toolConfig")).get("tools") or (),
        )

    def response(self, data: Json) -> Response | None:
        if not (message := ensure_dict(data.get("output")).get("message")):
            return None
        usage = data.get("usage")
        return Response(
            _read_blocks(message["content"]).build_message("assistant"),
            None,
            _read_usage(usage, data) if usage else None,
            data.get("stopReason"),
        )

    def assembler(self, first_chunk: Json) -> Assembler | None:
        is_supported = "messageStart" in first_chunk or "contentBlockDelta" in first_chunk
        return _ConverseAssembler() if is_supported else None


def _read_usage(usage: Json, response: Json) -> Usage:
    cache_read, cache_write = usage.get("cacheReadInputTokens"), usage.get("cacheWriteInputTokens")
    prompt_tokens = sum_counts(usage.get("inputTokens"), cache_read, cache_write)
    cache_details = map(ensure_dict, usage.get("cacheDetails") or ())
    long_writes = (entry.get("inputTokens") for entry in cache_details if entry.get("ttl") == "1h")
    blocks = map(ensure_dict, response["output"]["message"]["content"])
    tool_uses = (ensure_dict(block.get("toolUse")) for block in blocks)
    tool_names = (str(use.get("name")) for use in tool_uses if use.get("type") == "server_tool_use")
    return Usage(
        prompt_tokens,
        parse_count(usage.get("outputTokens")),
        parse_count(cache_read),
        parse_count(cache_write),
        long_cache_write_tokens=sum_counts(*long_writes),
        reported=usage,
        service_tier=get_nonempty_string(ensure_dict(response.get("serviceTier")).get("type")),
        billed_tools=dict(Counter(tool_names)) or None,
    )


def _read_message(message: Json) -> Message:
    return _read_blocks(message["content"]).build_message(normalize_role(message.get("role")))


def _unwrap_guarded_block(block: Json) -> Json:
    """Return the text or image block that a `guardContent` block marks for a guardrail."""
    guarded_block = ensure_dict(block.get("guardContent"))
    return ensure_dict(guarded_block.get("text")) or guarded_block or block


def _read_blocks(blocks: str | list[Json]) -> MessageBuilder:
    builder = MessageBuilder()
    block_list: list[Json] = [{"text": blocks}] if isinstance(blocks, str) else blocks
    for outer_block in block_list:
        block = _unwrap_guarded_block(outer_block)
        if "text" in block or "json" in block:
            builder.parts.append(to_text(block.get("text", block.get("json"))))
        elif tool_use := block.get("toolUse"):
            builder.add_tool_call(
                tool_use.get("toolUseId"), tool_use.get("name"), tool_use.get("input")
            )
        elif result := block.get("toolResult"):
            content = _read_blocks(result["content"]).build_content()
            is_error = result.get("status") == "error"
            builder.add_tool_result(result.get("toolUseId"), None, content, is_error)
        elif reasoning := block.get("reasoningContent"):
            builder.reasoning_parts.append(
                to_text(ensure_dict(reasoning.get("reasoningText")).get("text", ""))
            )
        elif block_type := next(filter(block.__contains__, _MIME_TYPE_PREFIXES), None):
            source = block[block_type]["source"]
            if "text" in source or "content" in source:
                builder.parts += _read_blocks(source.get("content") or [source]).parts
                continue
            url = get_nonempty_string(ensure_dict(source.get("s3Location")).get("uri"))
            media_type = f"{_MIME_TYPE_PREFIXES[block_type]}/{block[block_type].get('format')}"
            builder.parts.append(Media(media_type, url, get_nonempty_string(source.get("bytes"))))
        elif cited_block := block.get("citationsContent"):
            builder.parts += _read_blocks(cited_block.get("content") or []).parts
        elif "cachePoint" not in block:
            builder.add_unknown_block(block, min(block))
    return builder


class _ConverseAssembler(Assembler):
    def __init__(self) -> None:
        self._response_fields: Json = {}
        self._blocks: dict[int, Json] = {}

    def add(self, chunk: Json) -> None:
        if event := chunk.get("contentBlockDelta") or chunk.get("contentBlockStart"):
            self.has_token = True
            block = self._blocks.setdefault(event.get("contentBlockIndex", 0), {})
            fragment = event.get("delta") or event["start"]
            if "citation" in fragment:
                fragment = {"citations": [fragment["citation"]]}
            elif type(fragment.get("toolResult")) is list:
                fragment = {"toolResult": {"content": fragment["toolResult"]}}
            merge_fragment(block, fragment)
        elif event := chunk.get("messageStop") or chunk.get("metadata"):
            self._response_fields |= omit_keys(event, "p")  # "p" is padding.
            self.is_complete = True
        elif any(key.endswith("Exception") for key in chunk):
            self.error = chunk

    def response(self) -> Json:
        blocks = (finalize_value(block) for _, block in sorted(self._blocks.items()))
        content = [part for block in blocks for part in _convert_merged_block(block)]
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            **self._response_fields,
        }


def _convert_merged_block(block: Json) -> list[Json]:
    """Convert a block's merged deltas to the blocks of a non-streaming response."""
    if "citations" in block:
        content = [{"text": block.get("text", "")}]
        return [{"citationsContent": {"content": content, "citations": block["citations"]}}]
    if tool_use := block.get("toolUse"):
        tool_use["input"] = parse_arguments(tool_use.get("input"))
    if (reasoning := block.get("reasoningContent")) and "redactedContent" not in reasoning:
        block["reasoningContent"] = {"reasoningText": reasoning}
    return [{key: value} for key, value in block.items()]
