"""Builds provider payloads for replays and intercepts: streams, and responses from plain text."""

from collections.abc import Callable, Iterator

from relay._atof import schemas
from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._util.dicts import ensure_dict, omit_keys, select_keys


def split_into_chunks(response: Json, request: object = None) -> list[Json]:
    """Return chunks that the provider's own SDK, and Relay, would assemble into `response`."""
    splitter = _SPLITTERS.get(schemas.detect_response_schema(response) or "")
    chunks = list(splitter(response)) if splitter else [response]
    # A caller expects OpenAI's final chunk, with usage and no choices, only with `include_usage`.
    includes_usage = ensure_dict(ensure_dict(request).get("stream_options")).get("include_usage")
    if len(chunks) > 1 and chunks[-1].get("choices") == [] and not includes_usage:
        chunks[-2:] = [chunks[-1] | chunks[-2]]
    return chunks


def _split_chat(response: Json) -> Iterator[Json]:
    envelope = omit_keys(response, "choices", "usage")
    if envelope.get("object", "chat.completion") == "chat.completion":
        envelope["object"] = "chat.completion.chunk"
    for index, choice in enumerate(response["choices"]):
        content_choice = {"index": index, **choice, "finish_reason": None}
        final_choice = {
            "index": content_choice["index"],
            "finish_reason": choice.get("finish_reason"),
        }
        if (message := content_choice.pop("message", None)) is None:
            yield envelope | {"choices": [content_choice | final_choice]}
            continue
        if calls := message.get("tool_calls"):
            indexed_calls = [{"index": ordinal, **call} for ordinal, call in enumerate(calls)]
            message = message | {"tool_calls": indexed_calls}
        yield envelope | {"choices": [content_choice | {"delta": message}]}
        yield envelope | {"choices": [final_choice | {"delta": {}}]}
    if "usage" in response:
        yield envelope | {"choices": [], "usage": response["usage"]}


def _split_responses(response: Json) -> Iterator[Json]:
    initial: Json = response | {"status": "in_progress", "output": [], "usage": None}
    events: list[Json] = [{"type": "response.created", "response": initial}]
    for index, item in enumerate(response["output"]):
        position = {"output_index": index, "item_id": item.get("id")}
        empty_fields = {"message": {"content": []}, "function_call": {"arguments": ""}}
        initial_item = item | empty_fields.get(item.get("type"), {})
        events.append(
            {"type": "response.output_item.added", "output_index": index, "item": initial_item}
        )
        if item.get("type") == "function_call":
            events += _build_text_events("function_call_arguments", "arguments", item, position)
        for ordinal, part in enumerate(item["content"] if item.get("type") == "message" else ()):
            key = "refusal" if "refusal" in part else "text"
            part_position = position | {"content_index": ordinal}
            events.append(
                {"type": "response.content_part.added", **part_position, "part": part | {key: ""}}
            )
            events += _build_text_events(part["type"], key, part, part_position | {"logprobs": []})
            events.append({"type": "response.content_part.done", **part_position, "part": part})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    status = response.get("status")
    outcome = status if status in ("incomplete", "failed") else "completed"
    events.append({"type": f"response.{outcome}", "response": response})
    return (event | {"sequence_number": ordinal} for ordinal, event in enumerate(events))


def _build_text_events(event_type: str, key: str, container: Json, position: Json) -> list[Json]:
    return [
        {"type": f"response.{event_type}.delta", **position, "delta": container[key]},
        {"type": f"response.{event_type}.done", **position, key: container[key]},
    ]


def _split_anthropic(response: Json) -> Iterator[Json]:
    stop_fields = {key: value for key, value in response.items() if key.startswith("stop_")}
    initial: Json = response | dict.fromkeys(stop_fields) | {"content": []}
    yield {"type": "message_start", "message": initial}
    for index, block in enumerate(response["content"]):
        block_type = block.get("type")
        initial_block, deltas = block, []
        if block_type in ("text", "thinking"):
            initial_block = block | {block_type: ""}
            deltas = [{"type": f"{block_type}_delta", block_type: block[block_type]}]
        elif "input" in block:
            initial_block = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": to_text(block["input"])}]
        if block_type == "thinking" and "signature" in block:
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_start", "index": index, "content_block": initial_block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": stop_fields, "usage": response.get("usage") or {}}
    yield {"type": "message_stop"}


def _split_converse(response: Json) -> Iterator[Json]:
    yield {"messageStart": {"role": "assistant"}}
    for index, block in enumerate(response["output"]["message"]["content"]):
        position, deltas = {"contentBlockIndex": index}, [block]
        if tool_use := block.get("toolUse"):
            start = {"toolUse": omit_keys(tool_use, "input")}
            yield {"contentBlockStart": position | {"start": start}}
            deltas = [{"toolUse": {"input": to_text(tool_use.get("input"))}}]
        elif reasoning := block.get("reasoningContent", {}).get("reasoningText"):
            deltas = [{"reasoningContent": {key: value}} for key, value in reasoning.items()]
        elif cited_block := block.get("citationsContent"):
            citations = ({"citation": citation} for citation in cited_block["citations"])
            deltas = [*cited_block["content"], *citations]
        for delta in deltas:
            yield {"contentBlockDelta": position | {"delta": delta}}
        yield {"contentBlockStop": position}
    stop_keys = ("stopReason", "additionalModelResponseFields")
    yield {"messageStop": select_keys(response, *stop_keys)}
    yield {"metadata": omit_keys(response, "output", *stop_keys)}


def _split_interaction(response: Json) -> Iterator[Json]:
    initial = omit_keys(response, "steps", "usage")
    yield {"event_type": "interaction.created", "interaction": initial | {"status": "in_progress"}}
    for index, step in enumerate(response["steps"]):
        deltas = (step.get("content") or ()) if step.get("type") == "model_output" else ()
        initial_step = step | {"content": []} if deltas else step
        yield {"event_type": "step.start", "index": index, "step": initial_step}
        for delta in deltas:
            yield {"event_type": "step.delta", "index": index, "delta": delta}
        yield {"event_type": "step.stop", "index": index}
    yield {"event_type": "interaction.completed", "interaction": response}


# Gemini and Ollama need no splitter: their responses are valid chunks.
_SPLITTERS: dict[str, Callable[[Json], Iterator[Json]]] = {
    schemas.CHAT: _split_chat,
    schemas.RESPONSES: _split_responses,
    schemas.ANTHROPIC: _split_anthropic,
    schemas.BEDROCK: _split_converse,
    schemas.INTERACTIONS: _split_interaction,
}


def build_text_response(text: str, schema: str | None, model: str) -> Json:
    """Return a response in the format `schema` whose content is `text`, with no token usage."""
    envelope: Json = {"id": "relay-answer", "model": model}
    message = {"role": "assistant", "content": text}
    zero_usage: Json = {"input_tokens": 0, "output_tokens": 0}
    match schema:
        case schemas.CHAT | schemas.COMPLETIONS:
            is_chat = schema == schemas.CHAT
            body = {"message": message} if is_chat else {"text": text}
            choices = [{"index": 0, "finish_reason": "stop", **body}]
            usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
            object_type = "chat.completion" if is_chat else "text_completion"
            return envelope | {
                "object": object_type,
                "created": 0,
                "choices": choices,
                "usage": usage,
            }
        case schemas.RESPONSES:
            part = {"type": "output_text", "text": text, "annotations": []}
            item = message | {
                "type": "message",
                "id": "relay-message",
                "status": "completed",
                "content": [part],
            }
            return envelope | {
                "object": "response",
                "created_at": 0,
                "status": "completed",
                "output": [item],
            }
        case schemas.GEMINI:
            content = {"role": "model", "parts": [{"text": text}]}
            return {"candidates": [{"content": content, "finishReason": "STOP"}]}
        case schemas.INTERACTIONS:
            step = {"type": "model_output", "content": [{"type": "text", "text": text}]}
            return envelope | {"status": "completed", "steps": [step]}
        case schemas.BEDROCK:
            usage = {"inputTokens": 0, "outputTokens": 0, "totalTokens": 0}
            output = {"message": message | {"content": [{"text": text}]}}
            return {"output": output, "stopReason": "end_turn", "usage": usage}
        case schemas.OLLAMA:
            return {"model": model, "message": message, "response": text, "done": True}
    blocks = {"type": "message", "content": [{"type": "text", "text": text}]}
    return envelope | message | blocks | {"stop_reason": "end_turn", "usage": zero_usage}
