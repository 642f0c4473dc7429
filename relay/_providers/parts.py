"""Helpers shared by the codecs: content blocks, token counts and tool definitions."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._providers.messages import Content, Media, Message, ToolCall, ToolResult, to_parts
from relay._util.dicts import ensure_dict, get_nonempty_string

_COUNT_LIMIT = 1 << 40
_SCHEMA_KEYS = ("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema")
_ROLES: dict[str | None, str] = {
    "developer": "system",
    "system": "system",
    "assistant": "assistant",
    "model": "assistant",
    "ai": "assistant",
    "tool": "tool",
    "function": "tool",
}


def normalize_role(name: str | None) -> str:
    return _ROLES.get(name, "user")


def parse_arguments(text: str | None) -> Any:
    """Parse a tool's arguments, or return `text` unchanged if it is truncated or is not JSON."""
    with contextlib.suppress(orjson.JSONDecodeError):
        return orjson.loads(text or "{}")
    return text


def parse_count(value: Any) -> int | None:
    """Return `value` as an int, or None unless it is an integer in ``range(_COUNT_LIMIT)``.

    JSON that was converted by protobuf or a data frame encodes 12 as ``12.0`` or ``"12"``.
    """
    if type(value) is not int:
        is_digits = type(value) is str and value.isdecimal() and len(value) < 20
        if not (is_digits or (type(value) is float and value.is_integer())):
            return None
        value = int(value)
    return value if 0 <= value < _COUNT_LIMIT else None


def get_number_list(values: object, *item_types: type) -> Any:
    """Return `values` if it is a non-empty list of `item_types`, and otherwise None."""
    is_valid = type(values) is list and values and {*map(type, values)} <= {*item_types}
    return values if is_valid else None


def sum_counts(*values: object) -> int | None:
    """Sum the `values` that are valid counts, or return None if there are none."""
    counts = [number for number in map(parse_count, values) if number is not None]
    return sum(counts) if counts else None


def get_chunk_fields(chunk: object) -> Json:
    """Return the fields of a dict or of an SDK's object, if possible without copying them."""
    if type(chunk) is dict:
        return chunk
    extra = getattr(chunk, "__pydantic_extra__", None)
    return chunk.__dict__ | extra if extra else chunk.__dict__


def parse_media_url(url: str, media_type: str | None = None) -> Media:
    if url.startswith("data:"):
        header, _, data = url.partition(",")
        return Media(header[5:].partition(";")[0] or media_type, base64=data)
    return Media(media_type, url=url)


class MessageBuilder:
    """Builds a `Message` from content blocks."""

    __slots__ = (
        "_summary",
        "_unknown_labels",
        "parts",
        "reasoning_parts",
        "tool_calls",
        "tool_results",
    )

    def __init__(self) -> None:
        self.parts: list[str | Media] = []
        self.reasoning_parts: list[str] = []
        self.tool_calls: list[ToolCall] = []
        self.tool_results: list[ToolResult] = []
        #: A label for each block of an unknown type, by its index in `parts`.
        self._unknown_labels: dict[int, str] = {}
        #: The text of a compaction block, which replaces the messages before it.
        self._summary: str | None = None

    @property
    def has_content(self) -> bool:
        return len(self.parts) > len(self._unknown_labels)

    def build_content(self, separator: str = "\n") -> Content:
        texts = [part for part in self.parts if type(part) is str]
        return separator.join(filter(None, texts)) if len(texts) == len(self.parts) else self.parts

    def build_message(self, role: str) -> Message:
        # A summary accompanies an answer as reasoning. Without an answer it is the message itself.
        if self._summary and role == "assistant" and (self.has_content or self.tool_calls):
            self.reasoning_parts.insert(0, self._summary)
        elif self._summary:
            self.parts.append(self._summary)
        # Providers send tool results with the role "user", although they are not user input.
        if self.tool_results and role == "user" and not self.parts:
            role = "tool"
        if role == "assistant" and self._unknown_labels:
            self.reasoning_parts += self._unknown_labels.values()
            self.parts = [
                part for index, part in enumerate(self.parts) if index not in self._unknown_labels
            ]
        reasoning = "\n\n".join(filter(None, self.reasoning_parts)) or None
        # Providers split assistant text in mid-sentence, for example around citations.
        content = self.build_content("" if role == "assistant" else "\n")
        return Message(role, content, reasoning, self.tool_calls, self.tool_results)

    def add_content(self, content: object) -> MessageBuilder:
        """Add a string, or blocks that have a ``type``. No two providers' types collide."""
        if type(content) is list:
            for block in content:
                self._add_block(block)
        elif content is not None:
            self.parts.append(to_text(content))
        return self

    def add_tool_call(self, call_id: object, name: object, arguments: object) -> None:
        self.tool_calls.append(make_tool_call(call_id, name, arguments))

    def add_tool_result(
        self, call_id: object, name: object, content: Content, is_error: object = False
    ) -> None:
        labels = get_nonempty_string(call_id), get_nonempty_string(name)
        self.tool_results.append(ToolResult(*labels, content, bool(is_error)))

    def add_reasoning(self, content: object) -> None:
        texts = to_parts(read_content(content))
        self.reasoning_parts += [text for text in texts if isinstance(text, str)]

    def add_unknown_block(self, block: object, block_type: str | None = None) -> None:
        """Add a block of an unknown type, as JSON text.

        In an assistant message it is omitted from the content, and only its type is appended to the
        reasoning.
        """
        if block_type := block_type or get_nonempty_string(ensure_dict(block).get("type")):
            self._unknown_labels[len(self.parts)] = f"[{block_type}]"
        self.parts.append(to_text(block))

    def _add_block(self, block: Any) -> None:
        match block.get("type") if type(block) is dict else None:
            case "text" | "input_text" | "output_text":
                self.parts.append(to_text(block.get("text") or ""))
            case "refusal":
                self.parts.append(to_text(block.get("refusal") or ""))
            case "thinking" | "reasoning":
                self.add_reasoning(block.get("thinking") or block.get("reasoning"))
            case "compaction" if block.get("content"):
                self._summary = to_text(block["content"])
            case "redacted_thinking":
                pass
            case "tool_use" | "server_tool_use" | "mcp_tool_use":
                self.add_tool_call(block.get("id"), block.get("name"), block.get("input"))
            case str(block_type) if block_type.endswith("tool_result"):
                content = read_content(block.get("content"))
                self.add_tool_result(block.get("tool_use_id"), None, content, block.get("is_error"))
            case "image_url" | "input_image" | "computer_screenshot" if block.get("image_url"):
                url = block["image_url"]
                self.parts.append(
                    parse_media_url(url if type(url) is str else url["url"], "image/*")
                )
            case "image" | "document" | "file" | "input_file" | "input_audio" | "audio" | "video":
                self.parts.append(_read_attachment(block))
            case _:
                self.add_unknown_block(block)


def _read_attachment(block: Json) -> str | Media:
    block_type = block["type"]
    source = ensure_dict(block.get("source") or block.get(block_type)) or block
    media_type = get_nonempty_string(source.get("media_type") or source.get("mime_type"))
    media_type = media_type or f"{block_type.removeprefix('input_')}/{source.get('format') or '*'}"
    if source.get("type") == "text":
        return to_text(source.get("data"))
    urls = map(source.get, ("url", "uri", "file_url", "file_data"))
    if url := get_nonempty_string(next(filter(None, urls), None)):
        return parse_media_url(url, media_type)
    if data := get_nonempty_string(source.get("data") or source.get("base64")):
        return Media(media_type, base64=data)
    return to_text(block)


def read_content(content: object) -> Content:
    if type(content) is str:
        return content
    return MessageBuilder().add_content(content).build_content()


def make_tool_call(call_id: object, name: object, arguments: object) -> ToolCall:
    return ToolCall(to_text(call_id) if call_id else None, to_text(name or "unknown"), arguments)


def normalize_tool_definitions(tools: Iterable[object]) -> Iterator[Json]:
    """Yield any provider's tool definitions in the form of OpenAI's Chat Completions."""
    for tool in map(ensure_dict, tools):
        declarations = tool.get("functionDeclarations") or tool.get("function_declarations")
        if tool.get("type") == "namespace":
            declarations = tool.get("tools")
        if type(declarations) is list:
            yield from normalize_tool_definitions(declarations)
            continue
        spec = (
            ensure_dict(tool.get("function") or tool.get("toolSpec") or tool.get("custom")) or tool
        )
        if name := get_nonempty_string(spec.get("name") or spec.get("type")):
            schemas = map(spec.get, _SCHEMA_KEYS)
            parameters = next(
                filter(None, schemas), ensure_dict(spec.get("inputSchema")).get("json")
            )
            function = {
                "name": name,
                "description": spec.get("description"),
                "parameters": parameters,
            }
            yield {
                "type": "function",
                "function": {key: value for key, value in function.items() if value},
            }
