"""A span's attributes, by OpenTelemetry's GenAI conventions and by OpenInference's."""

from collections.abc import Iterator, Sequence
from typing import Any

from relay._atof.constants import ERROR, HOST, SCORE, Json
from relay._atof.schemas import unwrap_request
from relay._atof.text import to_text
from relay._formats.atif.parts import format_arguments
from relay._providers.messages import Message
from relay._spans.span import Span
from relay._terminal.formatting import flatten_content
from relay._util.dicts import ensure_dict, get_nonempty_string, omit_keys

#: The maximum length of one attribute. Collectors reject requests of a few megabytes, and the log
#: has the full value.
_MAX_VALUE_LENGTH = 128 << 10
_MAX_MESSAGES = 100

_SPAN_KINDS = {
    "agent": "AGENT",
    "llm": "LLM",
    "tool": "TOOL",
    "retriever": "RETRIEVER",
    "embedder": "EMBEDDING",
    "reranker": "RERANKER",
    "guardrail": "GUARDRAIL",
    "evaluator": "EVALUATOR",
}
_OPERATIONS = {
    "agent": "invoke_agent",
    "llm": "chat",
    "tool": "execute_tool",
    "embedder": "embeddings",
    "retriever": "retrieval",
}
# Providers whose OpenTelemetry name differs from their id in the price list.
_PROVIDERS = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gen_ai",
    "mistral": "mistral_ai",
    "x-ai": "x_ai",
}
_PARAMETER_GROUPS = ("generationConfig", "inferenceConfig")
#: The attribute name and type for each of the providers' numeric request fields.
_REQUEST_PARAMETERS: dict[str, tuple[str, type[float]]] = {
    key: (name, value_type)
    for name, value_type, other_keys in (
        ("temperature", float, ""),
        ("top_p", float, "topP"),
        ("frequency_penalty", float, "frequencyPenalty"),
        ("presence_penalty", float, "presencePenalty"),
        ("seed", int, ""),
        ("max_tokens", int, "max_completion_tokens max_output_tokens maxOutputTokens maxTokens"),
    )
    for key in (name, *other_keys.split())
}
_TAG_ATTRIBUTES = {
    "session.id": "session_id",
    "gen_ai.conversation.id": "session_id",
    "user.id": "user_id",
}

type AttributePairs = Iterator[tuple[str, Any]]


def get_span_name(span: Span) -> str:
    if span.is_mark and span.name == SCORE:
        return "gen_ai.evaluation.result"
    operation = _OPERATIONS.get(span.category or "")
    return f"{operation} {span.name}" if operation and not span.is_mark else span.name


def build_attributes(span: Span, *, with_content: bool) -> Json:
    """Return the attributes. Those with content come last, so a count limit drops them first."""
    payloads = _iter_payloads(span) if with_content else ()
    return {
        key: truncate_value(value)
        for key, value in [
            *_iter_metadata(span),
            *build_score_attributes(span, with_content=with_content).items(),
            *payloads,
        ]
        if value is not None
    }


def build_score_attributes(mark: Span, *, with_content: bool) -> Json:
    """Return the attributes of a score's mark, or an empty dict for any other span."""
    if not (score := ensure_dict(mark.metadata.get(SCORE))):
        return {}
    value = score.get("value")
    attributes = {
        "name": score.get("name"),
        "score.value": float(value) if isinstance(value, int | float) else None,
        "score.label": to_text(value) if isinstance(value, str | bool) else None,
        "explanation": score.get("comment") if with_content else None,
    }
    return {
        f"gen_ai.evaluation.{key}": field for key, field in attributes.items() if field is not None
    }


def truncate_value(value: Any) -> Any:
    if type(value) is str and len(value) > _MAX_VALUE_LENGTH:
        return f"{value[:_MAX_VALUE_LENGTH]}<cut: {len(value) - _MAX_VALUE_LENGTH} more characters>"
    return value


def _iter_metadata(span: Span) -> AttributePairs:
    category = "" if span.is_mark else span.category or ""
    yield "openinference.span.kind", _SPAN_KINDS.get(category, "CHAIN")
    yield "gen_ai.operation.name", _OPERATIONS.get(category)
    yield "relay.uuid", span.uuid
    yield "relay.status", span.status
    yield "error.type", span.error and to_text(span.error.get("type") or "_OTHER")
    for key, tag in _TAG_ATTRIBUTES.items():
        if tag in span.metadata:
            yield key, to_text(span.metadata[tag])
    if category == "agent":
        yield "gen_ai.agent.name", span.name
    elif category == "tool":
        yield "gen_ai.tool.name", span.name
        yield "tool.name", span.name
        yield "gen_ai.tool.call.id", span.call_id
    elif category in ("llm", "embedder"):
        provider = span.provider or "unknown"  # The conventions require this attribute.
        yield "gen_ai.provider.name", _PROVIDERS.get(provider, provider)
        yield "server.address", get_nonempty_string(span.metadata.get(HOST))
        yield "gen_ai.request.model", span.name
        body = ensure_dict(span.output)
        # In an output that is not a provider's response, "id" is the program's own content.
        response_id = body.get("id") if span.usage or "model" in body else None
        yield "gen_ai.response.id", get_nonempty_string(response_id or body.get("responseId"))
        yield "gen_ai.response.model", span.response and span.response.model
        yield "gen_ai.response.time_to_first_chunk", span.first_token
        prefix = "llm" if category == "llm" else "embedding"
        yield f"{prefix}.model_name", span.model or span.name
        if span.response and span.response.finish_reason:
            yield "gen_ai.response.finish_reasons", [to_text(span.response.finish_reason)]
        # Only calls have token counts, because backends aggregate them over the tree.
        yield from _iter_usage(span)
        yield from _iter_request_parameters(span)


def _iter_request_parameters(span: Span) -> AttributePairs:
    body = ensure_dict(unwrap_request(span.input))
    # Gemini and Bedrock nest their parameters.
    for fields in (body, *(ensure_dict(body.get(key)) for key in _PARAMETER_GROUPS)):
        for key in filter(_REQUEST_PARAMETERS.__contains__, fields):
            name, value_type = _REQUEST_PARAMETERS[key]
            if type(value := fields[key]) in (int, value_type) and abs(value) < 1 << 63:
                yield f"gen_ai.request.{name}", value_type(value)


def _iter_usage(span: Span) -> AttributePairs:
    if not (usage := span.usage):
        return
    for count, gen_ai, open_inference in (
        (usage.prompt_tokens, "input_tokens", "prompt"),
        (usage.completion_tokens, "output_tokens", "completion"),
        (usage.cached_tokens, "cache_read.input_tokens", "prompt_details.cache_read"),
        (usage.cache_write_tokens, "cache_write.input_tokens", "prompt_details.cache_write"),
        (usage.reasoning_tokens, "reasoning.output_tokens", "completion_details.reasoning"),
    ):
        yield f"gen_ai.usage.{gen_ai}", count
        yield f"llm.token_count.{open_inference}", count
    if usage.prompt_tokens is not None and usage.completion_tokens is not None:
        yield "llm.token_count.total", usage.prompt_tokens + usage.completion_tokens
    yield "llm.cost.total", span.cost


def _iter_payloads(span: Span) -> AttributePairs:
    texts = {}
    for direction, value in (("input", span.input), ("output", span.output)):
        if value is not None:
            texts[direction] = to_text(value)
            yield f"{direction}.value", texts[direction]
            mime_type = "text/plain" if type(value) is str else "application/json"
            yield f"{direction}.mime_type", mime_type
    if metadata := omit_keys(span.metadata, ERROR):
        yield "metadata", to_text(metadata)
    if span.category == "tool" and not span.is_mark:
        yield "gen_ai.tool.call.arguments", texts.get("input")
        yield "gen_ai.tool.call.result", texts.get("output")
    elif span.category == "llm":
        if request := span.request:
            system = [Message("system", request.system)] if request.system else []
            yield from _iter_messages("input", [*system, *request.messages[-_MAX_MESSAGES:]], None)
        if span.response:
            choices = [span.response.message, *span.response.alternatives]
            yield from _iter_messages("output", choices, span.response.finish_reason or "unknown")
    elif span.category == "retriever" and type(span.output) is list:
        for index, item in enumerate(span.output[:_MAX_MESSAGES]):
            document, key = ensure_dict(item), f"retrieval.documents.{index}.document"
            content = document.get("page_content") or document.get("content") or item
            yield f"{key}.content", to_text(content)
            yield f"{key}.id", get_nonempty_string(document.get("id"))
            if "metadata" in document:
                yield f"{key}.metadata", to_text(document["metadata"])


def _iter_messages(
    direction: str, messages: Sequence[Message], finish_reason: str | None
) -> AttributePairs:
    messages_json = to_text(
        [
            {"role": message.role, "parts": _build_parts(message)}
            | ({"finish_reason": message.finish_reason or finish_reason} if finish_reason else {})
            for message in messages
        ]
    )
    # Omit a value that is too long, because truncation would make it invalid JSON.
    if len(messages_json) <= _MAX_VALUE_LENGTH:
        yield f"gen_ai.{direction}.messages", messages_json
    flat_messages: list[Json] = []
    for message in messages:
        for result in message.results:
            content = flatten_content(result.content)
            flat_messages.append(
                {"role": "tool", "content": content, "tool_call_id": result.call_id}
            )
        if message.role != "tool":
            text = flatten_content(message.content) or None
            flat_message = {"role": message.role, "content": text}
            flat_messages.append(flat_message)
            for index, call in enumerate(message.tool_calls):
                prefix = f"tool_calls.{index}.tool_call"
                flat_message[f"{prefix}.id"] = call.id
                flat_message[f"{prefix}.function.name"] = call.name
                flat_message[f"{prefix}.function.arguments"] = to_text(call.arguments or {})
    for index, flat_message in enumerate(flat_messages):
        for key, value in flat_message.items():
            yield f"llm.{direction}_messages.{index}.message.{key}", value


def _build_parts(message: Message) -> list[Json]:
    parts: list[Json] = [
        {
            "type": "tool_call_response",
            "id": result.call_id,
            "response": flatten_content(result.content),
        }
        for result in message.results
    ]
    if message.reasoning:
        parts.append({"type": "reasoning", "content": message.reasoning})
    if message.content:
        parts.append({"type": "text", "content": flatten_content(message.content)})
    return parts + [
        {
            "type": "tool_call",
            "id": call.id,
            "name": call.name,
            "arguments": format_arguments(call.arguments),
        }
        for call in message.tool_calls
    ]
