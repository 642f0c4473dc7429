"""Anthropic Messages. `relay._providers.parts` decodes its content blocks, and OpenAI's."""

from relay._atof import schemas
from relay._atof.constants import Json
from relay._providers.chat import OpenAIChat, read_message
from relay._providers.deltas import finalize_value, merge_fragment
from relay._providers.messages import Assembler, Response
from relay._providers.parts import get_chunk_fields, parse_arguments
from relay._providers.usage import read_usage
from relay._util.dicts import ensure_dict, get_nonempty_string, omit_nulls
from relay._values.snapshot import to_json_value

# These deltas replace fields of their block. Any other delta is appended to it.
_REPLACING_DELTA_TYPES = ("signature_delta", "compaction_delta")


class AnthropicMessages(OpenAIChat):
    schema = schemas.ANTHROPIC

    def response(self, data: Json) -> Response | None:
        if type(data.get("content")) is not list or "tool_calls" in data:
            return None
        usage = data.get("usage")
        return Response(
            read_message(data, "assistant"),
            data.get("model"),
            read_usage(usage, None, _list_container_uses(data)) if usage else None,
            data.get("stop_reason"),
            id=get_nonempty_string(data.get("id")),
        )

    def assembler(self, first_chunk: Json) -> Assembler | None:
        is_supported = first_chunk.get("type") in ("message_start", "content_block_start", "ping")
        return _MessageAssembler() if is_supported else None


def _list_container_uses(message: Json) -> list[str]:
    """Return an item for each use of the code execution container, which is billed by time."""
    call_count = sum(
        block.get("type") == "server_tool_use" and str(block.get("name")).endswith("code_execution")
        for block in map(ensure_dict, message["content"])
    )
    # A container also runs without a new call: to load files, or to resume an earlier call.
    return ["code_execution"] * (call_count or bool(message.get("container")))


class _MessageAssembler(Assembler):
    def __init__(self) -> None:
        self._message: Json = {"type": "message", "role": "assistant"}
        self._blocks: dict[int, Json] = {}

    def add(self, chunk: object) -> None:
        event = get_chunk_fields(chunk)
        match event.get("type"):
            case "content_block_delta":
                self.has_token = True
                delta = dict(get_chunk_fields(event["delta"]))
                block = self._blocks.setdefault(event["index"], {"type": "text"})
                delta.pop("estimated_tokens", None)
                if delta.pop("type") in _REPLACING_DELTA_TYPES:
                    block |= delta
                else:
                    merge_fragment(
                        block, {"citations": [delta["citation"]]} if "citation" in delta else delta
                    )
            case "content_block_start":
                self._blocks[event["index"]] = block = to_json_value(event["content_block"])
                if block.get("type") == "fallback":
                    self._message["model"] = block["to"]["model"]
            case "content_block_stop" if event.get("incomplete"):
                # The server discarded this block, and will reuse its index.
                block = self._blocks.pop(event["index"])
                self._message["incomplete_content"] = [finalize_value(block)]
            case "message_start":
                self._message = to_json_value(event["message"])
            case "message_delta" | "message_stop":
                self._update_message(to_json_value(event))
            case "error":
                self.error = to_json_value(event.get("error"))

    def _update_message(self, event: Json) -> None:
        del event["type"]
        # Usage counts are cumulative, and null if unchanged.
        if usage := event.pop("usage", None):
            self._message["usage"] = (self._message.get("usage") or {}) | omit_nulls(usage)
        for key, value in {**event.pop("delta", {}), **event}.items():
            if value is not None or key not in self._message:
                self._message[key] = value
        self.is_complete = bool(self._message.get("stop_reason"))

    def response(self) -> Json:
        blocks = [finalize_value(block) for _, block in sorted(self._blocks.items())]
        for block in blocks:
            if arguments_json := block.pop("partial_json", None):
                block["input"] = parse_arguments(arguments_json)
        return self._message | {"content": blocks}
