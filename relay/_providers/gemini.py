"""Gemini's generateContent: camelCase on the wire, and snake_case in the SDK's dumps."""

import copy
import functools
import re
from collections import Counter, defaultdict
from typing import Any

from relay._atof import schemas
from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._providers.deltas import finalize_value, merge_fragment
from relay._providers.json_path import merge_at_path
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
    get_number_list,
    normalize_role,
    parse_count,
    sum_counts,
)
from relay._providers.usage import read_tool_counts
from relay._util.dicts import ensure_dict, get_nonempty_string, omit_keys, omit_nulls
from relay._values.snapshot import to_json_value

_PART_METADATA_KEYS = frozenset({"thought", "thoughtSignature", "thought_signature"})
_INCREMENTAL_KEYS = ("logprobsResult", "logprobs_result", "citationMetadata", "citation_metadata")
_QUERY_TOOLS = {
    "webSearchQueries": "web_search",
    "imageSearchQueries": "web_search",
    "retrievalQueries": "retrieval",
}
_FRAGMENT_KEYS = ("partialArgs", "partial_args", "willContinue", "will_continue")


@functools.cache
def _to_snake_case(key: str) -> str:
    return re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), key)


def _get_field(data: Json, key: str) -> Any:
    """Look up the camelCase `key`, falling back to its snake_case form."""
    value = data.get(key)
    return data.get(_to_snake_case(key)) if value is None else value


class Gemini(Codec):
    schema = schemas.GEMINI

    def request(self, data: Json) -> Request | None:
        if (contents := data.get("contents")) is None:
            return None
        # The SDK nests under `config` the fields that are top-level on the wire.
        settings = ensure_dict(data.get("config")) | data
        system = _get_field(settings, "systemInstruction")
        generation_config = ensure_dict(_get_field(data, "generationConfig")) or settings
        thinking = _get_field(generation_config, "thinkingConfig")
        turns = contents if type(contents) is list else [contents]
        tool_config = ensure_dict(_get_field(settings, "toolConfig"))
        call_config = ensure_dict(_get_field(tool_config, "functionCallingConfig"))
        if _get_field(call_config, "streamFunctionCallArguments"):
            turns = _merge_history_calls(turns)
        return Request(
            LazyMessages(turns, _read_turn),
            system and _read_turn(system).content,
            data.get("model"),
            settings.get("tools") or (),
            _get_field(ensure_dict(thinking), "thinkingLevel"),
        )

    def response(self, data: Json) -> Response | None:
        candidates, feedback = data.get("candidates"), _get_field(data, "promptFeedback")
        if type(candidates) is not list and not feedback:
            return None
        message, *alternatives = map(_read_candidate, candidates or [{}])
        usage = _get_field(data, "usageMetadata")
        block_reason = _get_field(ensure_dict(feedback), "blockReason")
        return Response(
            message,
            _get_field(data, "modelVersion"),
            _read_usage(usage, candidates or []) if usage else None,
            message.finish_reason or block_reason,
            alternatives,
            is_refusal=bool(block_reason),
        )

    def assembler(self, first_chunk: Json) -> Assembler | None:
        is_supported = "candidates" in first_chunk or _get_field(first_chunk, "usageMetadata")
        return _GeminiAssembler() if is_supported else None


def _read_candidate(candidate: Json) -> Message:
    message = _read_turn({**ensure_dict(candidate.get("content")), "role": "model"})
    message.finish_reason = _get_field(candidate, "finishReason")
    logprobs_result = ensure_dict(_get_field(candidate, "logprobsResult"))
    if tokens := _get_field(logprobs_result, "chosenCandidates"):
        message.token_ids = get_number_list([_get_field(token, "tokenId") for token in tokens], int)
        logprobs = [_get_field(token, "logProbability") for token in tokens]
        message.logprobs = get_number_list(logprobs, float, int)
    return message


def _read_usage(usage: Json, candidates: list[Json]) -> Usage:
    reasoning_tokens = _get_field(usage, "thoughtsTokenCount")
    tool_use_tokens = _get_field(usage, "toolUsePromptTokenCount")
    return Usage(
        sum_counts(_get_field(usage, "promptTokenCount"), tool_use_tokens),
        sum_counts(_get_field(usage, "candidatesTokenCount"), reasoning_tokens),
        parse_count(_get_field(usage, "cachedContentTokenCount")),
        reasoning_tokens=parse_count(reasoning_tokens),
        reported=usage,
        service_tier=_read_service_tier(usage),
        billed_tools=_count_grounding_tools(candidates),
    )


def _read_service_tier(usage: Json) -> str | None:
    """Read the Gemini API's service tier, or else Vertex AI's traffic type."""
    traffic_type = str(_get_field(usage, "trafficType") or "").lower()
    tier = traffic_type.removeprefix("on_demand_").removeprefix("traffic_type_")
    return get_nonempty_string(_get_field(usage, "serviceTier") or tier)


def _count_grounding_tools(candidates: list[Json]) -> dict[str, int] | None:
    counts: Counter[str] = Counter()
    for candidate in candidates:
        if grounding := ensure_dict(_get_field(candidate, "groundingMetadata")):
            for key, tool_name in _QUERY_TOOLS.items():
                # Empty and repeated queries are not billed.
                counts[tool_name] += len({*map(str, _get_field(grounding, key) or ())} - {""})
            sources = map(ensure_dict, _get_field(grounding, "groundingChunks") or ())
            counts["google_maps"] += any(source.get("maps") for source in sources)
    return read_tool_counts(dict(counts))


def _read_turn(content: Any) -> Message:
    # The SDK accepts a string, a part or a list of parts as a user turn.
    is_turn = type(content) is dict and ("parts" in content or "role" in content)
    parts: Any = (content.get("parts") or []) if is_turn else content
    builder = MessageBuilder()
    for part in parts if type(parts) is list else [parts]:
        _add_part(builder, {"text": part} if type(part) is str else part)
    return builder.build_message(normalize_role(content.get("role")) if is_turn else "user")


def _add_part(builder: MessageBuilder, part: Json) -> None:
    if (text := part.get("text")) is not None:
        (builder.reasoning_parts if part.get("thought") else builder.parts).append(to_text(text))
    elif call := _get_field(part, "functionCall"):
        builder.add_tool_call(call.get("id"), call.get("name"), call.get("args"))
    elif result := _get_field(part, "functionResponse"):
        response = result.get("response")
        is_error = ensure_dict(response).get("error")
        # The API requires an object, so the SDK wraps any other value in one.
        if len(ensure_dict(response)) == 1 and response.keys() <= {"result", "output", "error"}:
            [response] = response.values()
        builder.add_tool_result(result.get("id"), result.get("name"), to_text(response), is_error)
    elif blob := _get_field(part, "inlineData") or _get_field(part, "fileData"):
        media_fields = _get_field(blob, "mimeType"), _get_field(blob, "fileUri"), blob.get("data")
        builder.parts.append(Media(*map(get_nonempty_string, media_fields)))
    elif code := _get_field(part, "executableCode"):
        builder.add_tool_call(code.get("id"), "code_execution", {"code": code.get("code")})
    elif execution := _get_field(part, "codeExecutionResult"):
        is_error = execution.get("outcome") not in (None, "OUTCOME_OK")
        output = to_text(execution.get("output") or "")
        builder.add_tool_result(execution.get("id"), "code_execution", output, is_error)
    elif call := _get_field(part, "toolCall"):
        name = _get_field(call, "toolName") or _get_field(call, "toolType")
        builder.add_tool_call(call.get("id"), name, call.get("args"))
    elif result := _get_field(part, "toolResponse"):
        builder.add_tool_result(result.get("id"), None, to_text(result.get("response")))
    elif transcription := _get_field(part, "audioTranscription"):
        builder.parts.append(to_text(transcription.get("text") or ""))
    elif unknown_fields := omit_nulls(omit_keys(part, *_PART_METADATA_KEYS)):
        builder.add_unknown_block(unknown_fields, min(unknown_fields))


class _CallMerger:
    """Merges the parts in which Vertex AI streams the arguments of a function call."""

    def __init__(self) -> None:
        self._open_part: Json | None = None

    def merge_part(self, part: Json) -> Json | None:
        """Return the part to keep, or None if `part` was merged into one that was returned earlier.

        `part` is not modified.
        """
        key = "function_call" if part.get("function_call") is not None else "functionCall"
        if type(fragment := part.get(key)) is not dict:
            return part
        is_first = self._open_part is None or bool(fragment.get("name"))
        if is_first and not any(map(fragment.get, _FRAGMENT_KEYS)):
            self._open_part = None
            return part if fragment else None
        merged_part = {} if is_first or self._open_part is None else self._open_part
        call = merged_part.setdefault(key, {"args": {}})
        merged_part |= omit_nulls(omit_keys(part, key))
        call |= omit_nulls(omit_keys(fragment, "args", *_FRAGMENT_KEYS))
        call["args"] |= copy.deepcopy(ensure_dict(fragment.get("args")))
        for argument in _get_field(fragment, "partialArgs") or ():
            values = (_get_field(argument, f"{name}Value") for name in ("string", "number", "bool"))
            value = next((value for value in values if value is not None), None)
            if value is not None or "nullValue" in argument or argument.get("null_value"):
                merge_at_path(call["args"], str(_get_field(argument, "jsonPath")), value)
        self._open_part = merged_part if _get_field(fragment, "willContinue") else None
        return merged_part if is_first else None


def _merge_history_calls(turns: list[Any]) -> list[Any]:
    """Merge the fragments of calls in a request. The SDK's chats keep each chunk as a turn."""
    merger = _CallMerger()
    merged_turns = []
    for turn in turns:
        if ensure_dict(turn).get("role") != "model":
            merged_turns.append(turn)
        elif parts := list(filter(None, map(merger.merge_part, turn.get("parts") or ()))):
            merged_turns.append(turn | {"parts": parts})
    return merged_turns


class _GeminiAssembler(Assembler):
    """Merges Gemini's chunks, each of which is a full response that contains the next parts."""

    def __init__(self) -> None:
        self._response_fields: Json = {}
        self._candidates: dict[int, Json] = {}
        self._parts: dict[int, list[Json]] = {}
        self._call_mergers: dict[int, _CallMerger] = defaultdict(_CallMerger)

    def add(self, chunk: Any) -> None:
        chunk = to_json_value(chunk) if type(chunk) is not dict else chunk
        self._response_fields |= omit_nulls(chunk)
        self.error = chunk.get("error")
        if feedback := _get_field(chunk, "promptFeedback"):
            self.is_complete |= bool(_get_field(ensure_dict(feedback), "blockReason"))
        for candidate in chunk.get("candidates") or ():
            index = candidate.get("index") or 0
            merged = self._candidates.setdefault(index, {})
            for key, value in candidate.items():
                if key in _INCREMENTAL_KEYS:
                    merge_fragment(merged, {key: value})
                elif key in ("groundingMetadata", "grounding_metadata") and type(value) is dict:
                    # A later chunk may omit the queries, which determine the fee.
                    merged[key] = merged.get(key, {}) | omit_nulls(value)
                elif value is not None:
                    merged[key] = value
            self.is_complete |= bool(_get_field(candidate, "finishReason"))
            for part in ensure_dict(candidate.get("content")).get("parts") or ():
                self._add_part(index, part)

    def _add_part(self, index: int, part: Json) -> None:
        self.has_token = True
        parts = self._parts.setdefault(index, [])
        if part.get("text") is None:
            if new_part := self._call_mergers[index].merge_part(to_json_value(part)):
                parts.append(new_part)
            return
        last_part = parts[-1] if parts else {}
        if not last_part.get("text") or bool(last_part.get("thought")) != bool(part.get("thought")):
            parts.append({})
        merge_fragment(parts[-1], part)

    def response(self) -> Json:
        candidates = []
        for index, candidate in sorted(self._candidates.items()):
            parts = [
                finalize_value(part) if part.get("text") else part
                for part in self._parts.get(index, ())
            ]
            candidates.append(
                finalize_value(candidate) | {"content": {"role": "model", "parts": parts}}
            )
        self._response_fields.pop("sdk_http_response", None)
        return self._response_fields | {"candidates": candidates}
