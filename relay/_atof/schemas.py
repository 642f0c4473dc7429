"""Detects the provider's schema of an LLM payload from its keys."""

from typing import Any

from relay._atof.constants import Json

CHAT = "openai/chat-completions"
RESPONSES = "openai/responses"
ANTHROPIC = "anthropic/messages"
GEMINI = "gemini/generate-content"
BEDROCK = "bedrock/converse"
BEDROCK_INVOKE = "bedrock/invoke-model"
COMPLETIONS = "openai/completions"
INTERACTIONS = "gemini/interactions"
OLLAMA = "ollama/chat"

#: The keys under which providers' requests hold the message history.
HISTORY_KEYS = ("messages", "input", "contents")

#: The key of the token counts that Bedrock adds to the last chunk of an InvokeModel stream.
BEDROCK_METRICS = "amazon-bedrock-invocationMetrics"

_BEDROCK_INVOKE_KEYS = (BEDROCK_METRICS, "generation_token_count", "outputText")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "image", "document", "thinking")


def unwrap_request(data: Any) -> Any:
    """Return a request without NeMo Relay's envelope, whose headers are never exported."""
    is_wrapped = type(data) is dict and "content" in data and "headers" in data
    return data["content"] if is_wrapped else data


def detect_request_schema(data: Json) -> str | None:
    """Return the schema that the keys of the request `data` indicate, or None."""
    messages = data.get("messages")
    if type(messages) is not list:
        if "contents" in data:
            return GEMINI
        return (
            RESPONSES if "input" in data and ("model" in data or "instructions" in data) else None
        )
    if "modelId" in data or "toolConfig" in data:
        return BEDROCK
    last_message = messages[-1] if messages else None
    if (
        type(last_message) is dict
        and type(blocks := last_message.get("content")) is list
        and (block := _get_first_object(blocks))
    ):
        if "type" not in block:
            return BEDROCK
        if block["type"] in _ANTHROPIC_BLOCKS:
            return ANTHROPIC
    if "system" in data or ("tools" in data and "input_schema" in _get_first_object(data["tools"])):
        return ANTHROPIC
    return CHAT


def detect_response_schema(data: Json) -> str | None:
    """Return the schema that the keys of the response `data` indicate, or None."""
    if "choices" in data:
        return CHAT
    if type(data.get("content")) is list and (
        data.get("type") == "message" or "stop_reason" in data
    ):
        return ANTHROPIC
    if "candidates" in data:
        return GEMINI
    if "done" in data and ("message" in data or "response" in data):
        return OLLAMA
    if "steps" in data and "status" in data and "id" in data:
        return INTERACTIONS
    output = data.get("output")
    if type(output) is dict and "message" in output:
        return BEDROCK
    if type(output) is list and (
        data.get("object") == "response" or "type" in _get_first_object(output)
    ):
        return RESPONSES
    if (
        not data.keys().isdisjoint(_BEDROCK_INVOKE_KEYS)
        or "outputText" in _get_first_object(data.get("results"))
        or _get_first_object(data.get("outputs")).keys() >= {"text", "stop_reason"}
    ):
        return BEDROCK_INVOKE
    return None


def _get_first_object(items: object) -> Json:
    return items[0] if type(items) is list and items and type(items[0]) is dict else {}
