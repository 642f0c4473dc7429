"""Ollama's native API, for chat and for text completion."""

from typing import Any

from relay._atof import schemas
from relay._atof.constants import Json
from relay._providers.chat import OpenAIChat, read_message
from relay._providers.deltas import finalize_value, merge_fragment
from relay._providers.messages import Assembler, Response, Usage
from relay._providers.parts import get_chunk_fields, parse_count

_INCREMENTAL_KEYS = ("message", "response", "thinking", "logprobs")


class Ollama(OpenAIChat):
    schema = schemas.OLLAMA

    def response(self, data: Json) -> Response | None:
        if "done" not in data:
            return None
        message = data.get("message") or data | {"content": data["response"]}
        counts = parse_count(data.get("prompt_eval_count")), parse_count(data.get("eval_count"))
        return Response(
            read_message(message, "assistant"),
            data.get("model"),
            Usage(*counts) if any(counts) else None,
            data.get("done_reason"),
        )

    def assembler(self, first_chunk: Json) -> Assembler | None:
        return _OllamaAssembler() if "done" in first_chunk else None


class _OllamaAssembler(Assembler):
    def __init__(self) -> None:
        self._response_fields: Json = {}
        self._merged_fields: Json = {}
        self._tool_calls: list[Any] = []

    def add(self, chunk: Any) -> None:
        chunk = get_chunk_fields(chunk)
        self._response_fields |= chunk
        self.has_token, self.is_complete = True, bool(chunk.get("done"))
        self.error = chunk.get("error")
        fragment = {key: chunk[key] for key in _INCREMENTAL_KEYS if chunk.get(key) is not None}
        if "message" in fragment:  # Tool calls are never split across chunks.
            fragment["message"] = message = dict(get_chunk_fields(fragment["message"]))
            self._tool_calls += message.pop("tool_calls", None) or ()
        merge_fragment(self._merged_fields, fragment)

    def response(self) -> Json:
        response: Json = self._response_fields | finalize_value(self._merged_fields)
        if self._tool_calls:
            response["message"]["tool_calls"] = self._tool_calls
        return response
