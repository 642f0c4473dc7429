"""A request in each provider's format, with two parallel tool calls and their results."""

import json

CITIES = "Oslo", "Lima"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "default": None}}}
QUESTION = {"role": "user", "content": "Weather?"}


def build_chat_request(ids, order):
    calls = [
        {
            "id": call_id,
            "type": "function",
            "function": {"name": "weather", "arguments": json.dumps({"city": city})},
        }
        for call_id, city in zip(ids, CITIES, strict=True)
    ]
    return "/v1/chat/completions", {
        "model": "m",
        "messages": [
            QUESTION | {"name": "ann"},
            {"role": "assistant", "reasoning_content": "Look.", "tool_calls": calls},
            *({"role": "tool", "tool_call_id": ids[n], "content": f"{n}°C"} for n in order),
        ],
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
        "tool_choice": "auto",
        "store": False,
        "temperature": 0.5,
    }


def build_responses_request(ids, order):
    calls = [
        {
            "type": "function_call",
            "call_id": call_id,
            "name": "weather",
            "arguments": json.dumps({"city": city}),
        }
        for call_id, city in zip(ids, CITIES, strict=True)
    ]
    return "/v1/responses", {
        "model": "m",
        "instructions": "Be brief.",
        "input": [
            {"type": "item_reference", "id": "msg_1"},
            QUESTION,
            {"type": "reasoning", "id": "rs_1", "encrypted_content": "opaque"},
            {"type": "web_search_call", "id": "ws_1", "status": "completed"},
            *calls,
            *(
                {"type": "function_call_output", "call_id": ids[n], "output": f"{n}°C"}
                for n in order
            ),
        ],
        "tools": [{"type": "file_search", "vector_store_ids": ["vs_1", "vs_2"]}],
    }


def build_anthropic_request(ids, order):
    calls = [
        {"type": "tool_use", "id": call_id, "name": "weather", "input": {"city": city, "id": "7"}}
        for call_id, city in zip(ids, CITIES, strict=True)
    ]
    results = [
        {"type": "tool_result", "tool_use_id": ids[n], "content": f"{n}°C", "is_error": False}
        for n in order
    ]
    thinking = {"type": "thinking", "thinking": "Look.", "signature": "c2ln"}
    return "/v1/messages", {
        "model": "m",
        "max_tokens": 1,
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            QUESTION,
            {"role": "assistant", "content": [thinking, *calls]},
            {"role": "user", "content": [*results, {"type": "text", "text": "Well?"}]},
        ],
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
    }


def build_gemini_request(ids, order):
    calls = [
        {"functionCall": {"id": call_id, "name": "weather", "args": {"city": city}}}
        for call_id, city in zip(ids, CITIES, strict=True)
    ]
    results = [
        {"functionResponse": {"id": ids[n], "name": "weather", "response": {"degrees": n}}}
        for n in order
    ]
    video = {"fileData": {"fileUri": "gs://b/v.mp4"}, "videoMetadata": {"startOffset": "1s"}}
    return "/v1beta/models/m:generateContent", {
        "contents": [
            {"role": "user", "parts": [video]},
            {"role": "model", "parts": calls},
            *({"role": "user", "parts": [result]} for result in results),
        ],
        "tools": [{"googleSearch": {}}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
    }


def build_interactions_request(ids, order):
    calls = [
        {"type": "function_call", "id": call_id, "name": "weather", "arguments": {"city": city}}
        for call_id, city in zip(ids, CITIES, strict=True)
    ]
    return "/v1beta/interactions", {
        "model": "m",
        "input": [
            {"type": "user_input", "content": [{"type": "text", "text": "Weather?"}]},
            *calls,
            *({"type": "function_result", "call_id": ids[n], "result": f"{n}°C"} for n in order),
        ],
        "generation_config": {"thinking_level": "low"},
    }


def build_bedrock_request(ids, order):
    calls = [
        {"toolUse": {"toolUseId": call_id, "name": "weather", "input": {"city": city}}}
        for call_id, city in zip(ids, CITIES, strict=True)
    ]
    results = [
        {"toolResult": {"toolUseId": ids[n], "content": [{"json": {"c": n}}], "status": "success"}}
        for n in order
    ]
    tool = {"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}
    return "/model/m/converse", {
        "messages": [
            {"role": "user", "content": [{"text": "Weather?"}]},
            {"role": "assistant", "content": calls},
            {"role": "user", "content": results},
        ],
        "toolConfig": {"tools": [tool], "toolChoice": {"auto": {}}},
    }


def build_ollama_request(ids, order):
    """Ollama has no call ids, so its results are paired with calls by the tool's name."""
    calls = [{"function": {"name": city, "arguments": {"unit": "C"}}} for city in CITIES]
    return "/api/chat", {
        "model": "m",
        "messages": [
            QUESTION | {"images": ["aW1n"]},
            {"role": "assistant", "tool_calls": calls},
            *({"role": "tool", "tool_name": CITIES[n], "content": f"{n}°C"} for n in order),
        ],
        "options": {"seed": 1},
        "stream": False,
    }


def build_completions_request(ids, order):
    return "/v1/completions", {"model": "m", "prompt": "Once", "suffix": "End", "stop": ["\n"]}


def build_invoke_request(ids, order):
    return "/model/m/invoke", {"inputText": "Once", "textGenerationConfig": {"topP": 0.5}}


REQUEST_BUILDERS = {
    "chat": build_chat_request,
    "responses": build_responses_request,
    "anthropic": build_anthropic_request,
    "gemini": build_gemini_request,
    "interactions": build_interactions_request,
    "bedrock": build_bedrock_request,
    "ollama": build_ollama_request,
    "completions": build_completions_request,
    "invoke": build_invoke_request,
}
