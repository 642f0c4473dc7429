"""A scripted model server that speaks OpenAI's, Anthropic's and Gemini's wire protocols.

If a request has tools and no tool results, the response calls each tool with ARGUMENTS. Otherwise
it is ANSWER. The words "refuse", "flaky" and "cut" in a request cause a 401, a 503 on the first
attempt, and a truncated stream. Each ``build_*_reply`` returns a response and its stream's chunks.
"""

import gzip
import itertools
import json

from tests.loopback import LoopbackServer, SilentHandler

ANSWER = "It is 4°C at noon in Oslo."
THOUGHT = "Let me look."
ARGUMENTS = {"city": "Oslo"}
_TOOL_RESULT_MARKERS = ('"role": "tool"', "function_call_output", "tool_result", "functionResponse")
_id_counter = itertools.count()


def _split_in_half(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def build_chat_reply(model, calls, text=ANSWER):
    message = {
        "role": "assistant",
        "content": None if calls else text,
        "reasoning_content": THOUGHT,
    }
    tool_calls = [
        {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for call_id, name, arguments in calls
    ]
    finish_reason = "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": 1210, "completion_tokens": 20, "total_tokens": 1230}
    usage["prompt_tokens_details"] = {"cached_tokens": 1000}
    common_fields = {"id": f"chatcmpl-{next(_id_counter)}", "created": 1, "model": model}
    deltas = [{"role": "assistant", "content": ""}, {"reasoning_content": THOUGHT}]
    deltas += [] if calls else [{"content": half} for half in _split_in_half(text)]
    for half in (0, 1):  # The deltas of parallel calls are interleaved.
        for index, call in enumerate(tool_calls):
            function = {"arguments": _split_in_half(call["function"]["arguments"])[half]}
            first_delta = {**call, "function": call["function"] | function}
            deltas.append(
                {
                    "tool_calls": [
                        {"index": index} | ({"function": function} if half else first_delta)
                    ]
                }
            )
    partial_usage = {"prompt_tokens": 1210, "completion_tokens": 1, "total_tokens": 1211}
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks[1]["usage"] = partial_usage
    chunks += [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]},
        {"choices": [], "usage": usage},
    ]
    choice = {
        "index": 0,
        "message": message | ({"tool_calls": tool_calls} if calls else {}),
        "finish_reason": finish_reason,
    }
    response = common_fields | {"object": "chat.completion", "choices": [choice], "usage": usage}
    return response, [
        common_fields | {"object": "chat.completion.chunk"} | chunk for chunk in chunks
    ]


def build_responses_reply(model, calls, text=ANSWER):
    response_number = next(_id_counter)
    summary = [{"type": "summary_text", "text": THOUGHT}]
    output = [{"type": "reasoning", "id": f"rs_{response_number}", "summary": summary}]
    for call_id, name, arguments in calls:
        call = {
            "call_id": call_id,
            "name": name,
            "arguments": json.dumps(arguments),
            "status": "completed",
        }
        output.append({"type": "function_call", "id": f"fc_{call_id}", **call})
    part = {"type": "output_text", "text": text, "annotations": []}
    if not calls:
        output.append(
            {
                "type": "message",
                "id": f"msg_{response_number}",
                "role": "assistant",
                "status": "completed",
                "content": [part],
            }
        )
    usage = {"input_tokens": 1210, "output_tokens": 20, "total_tokens": 1230}
    usage["input_tokens_details"] = {"cached_tokens": 1000, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 5}
    common_fields = {
        "id": f"resp_{response_number}",
        "object": "response",
        "created_at": 1,
        "model": model,
    }
    common_fields |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    response = common_fields | {"status": "completed", "output": output, "usage": usage}
    events = [
        {
            "type": "response.created",
            "response": common_fields | {"status": "in_progress", "output": []},
        }
    ]
    for index, item in enumerate(output):
        item_location = {"output_index": index, "item_id": item["id"]}
        initial_value = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(
            item["type"], {}
        )
        events.append(
            {
                "type": "response.output_item.added",
                "output_index": index,
                "item": item | initial_value,
            }
        )
        if item["type"] == "message":
            item_location |= {"content_index": 0}
            events.append(
                {
                    "type": "response.content_part.added",
                    **item_location,
                    "part": part | {"text": ""},
                }
            )
            events += [
                {
                    "type": "response.output_text.delta",
                    **item_location,
                    "delta": half,
                    "logprobs": [],
                }
                for half in _split_in_half(text)
            ]
        elif item["type"] == "function_call":
            events += [
                {"type": "response.function_call_arguments.delta", **item_location, "delta": half}
                for half in _split_in_half(item["arguments"])
            ]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": "response.completed", "response": response})
    return response, [event | {"sequence_number": index} for index, event in enumerate(events)]


def build_messages_reply(model, calls, text=ANSWER):
    content = [{"type": "thinking", "thinking": THOUGHT, "signature": "c2ln"}]
    content += [
        {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        for call_id, name, arguments in calls
    ]
    content += [] if calls else [{"type": "text", "text": text}]
    usage = {
        "input_tokens": 10,
        "cache_read_input_tokens": 1000,
        "cache_creation_input_tokens": 200,
    }
    common_fields = {
        "id": f"msg_{next(_id_counter)}",
        "type": "message",
        "role": "assistant",
        "model": model,
    }
    stop_fields = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    events = [
        {
            "type": "message_start",
            "message": common_fields | {"content": [], "usage": usage | {"output_tokens": 1}},
        }
    ]
    for index, block in enumerate(content):
        field, delta_type, key = {
            "thinking": ("thinking", "thinking_delta", "thinking"),
            "text": ("text", "text_delta", "text"),
            "tool_use": ("input", "input_json_delta", "partial_json"),
        }[block["type"]]
        initial_value, text_value = (
            ({}, json.dumps(block[field])) if field == "input" else ("", block[field])
        )
        events.append(
            {
                "type": "content_block_start",
                "index": index,
                "content_block": block | {field: initial_value},
            }
        )
        events += [
            {
                "type": "content_block_delta",
                "index": index,
                "delta": {"type": delta_type, key: half},
            }
            for half in _split_in_half(text_value)
        ]
        events.append({"type": "content_block_stop", "index": index})
    events += [
        {"type": "message_delta", "delta": stop_fields, "usage": {"output_tokens": 20}},
        {"type": "message_stop"},
    ]
    return common_fields | stop_fields | {
        "content": content,
        "usage": usage | {"output_tokens": 20},
    }, events


def build_gemini_reply(model, calls, text=ANSWER):
    def build_response(parts, **candidate_fields):
        usage = {"promptTokenCount": 1210, "cachedContentTokenCount": 1000}
        usage |= {"candidatesTokenCount": 15, "thoughtsTokenCount": 5} if candidate_fields else {}
        candidate = {"content": {"role": "model", "parts": parts}, **candidate_fields}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": model}

    thought = {"text": THOUGHT, "thought": True}
    call_parts = [
        {"functionCall": {"name": name, "args": arguments}} for _, name, arguments in calls
    ]
    first_parts, last_parts = (
        ([], call_parts) if calls else ([{"text": half}] for half in _split_in_half(text))
    )
    chunks = [
        build_response([thought]),
        *([build_response(first_parts)] if first_parts else []),
        build_response(last_parts, finishReason="STOP"),
    ]
    return build_response([thought, *(call_parts or [{"text": text}])], finishReason="STOP"), chunks


def build_converse_reply(model, calls, text=ANSWER):
    content = [{"reasoningContent": {"reasoningText": {"text": THOUGHT}}}]
    events = [{"messageStart": {"role": "assistant"}}]

    def add_delta(**delta):
        events.append(
            {"contentBlockDelta": {"contentBlockIndex": len(content) - 1, "delta": delta}}
        )

    add_delta(reasoningContent={"text": THOUGHT})
    for call_id, name, arguments in calls:
        tool_use = {"toolUseId": call_id, "name": name}
        events.append(
            {
                "contentBlockStart": {
                    "contentBlockIndex": len(content),
                    "start": {"toolUse": tool_use},
                }
            }
        )
        content.append({"toolUse": tool_use | {"input": arguments}})
        for half in _split_in_half(json.dumps(arguments)):
            add_delta(toolUse={"input": half})
    if not calls:
        content.append({"text": text})
        for half in _split_in_half(text):
            add_delta(text=half)
    usage = {"inputTokens": 10, "outputTokens": 20, "totalTokens": 1230}
    usage |= {"cacheReadInputTokens": 1000, "cacheWriteInputTokens": 200}
    metadata, stop_fields = (
        {"usage": usage, "metrics": {"latencyMs": 1}},
        {"stopReason": "tool_use" if calls else "end_turn"},
    )
    response = {
        "output": {"message": {"role": "assistant", "content": content}},
        **stop_fields,
        **metadata,
    }
    return response, [*events, {"messageStop": stop_fields}, {"metadata": metadata}]


def _iter_tool_names(request):
    for tool in request.get("tools") or ():
        for declaration in tool.get("functionDeclarations") or [tool.get("function", tool)]:
            yield declaration["name"]


class _Handler(SilentHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        text, path = json.dumps(request), self.path.partition("?")[0]
        self.server.requests.append(request)
        if "refuse" in text:
            key = self.headers.get("authorization") or self.headers.get("x-api-key") or ""
            return self._send_json(
                {"error": {"code": 401, "message": f"Incorrect API key: {key}"}}, 401
            )
        if "flaky" in text and self.server.requests.count(request) == 1:
            return self._send_json({"error": {"code": 503, "message": "overloaded"}}, 503)
        if path.endswith("/embeddings"):
            data = [{"object": "embedding", "index": 0, "embedding": [0.25, 0.5]}]
            usage = {"prompt_tokens": 8, "total_tokens": 8}
            return self._send_json(
                {"object": "list", "model": request["model"], "data": data, "usage": usage}
            )
        names = (
            []
            if any(marker in text for marker in _TOOL_RESULT_MARKERS)
            else _iter_tool_names(request)
        )
        calls = [
            (f"call_{next(_id_counter)}", name, {} if name.startswith("transfer_to") else ARGUMENTS)
            for name in names
        ]
        build_reply = {
            "completions": build_chat_reply,
            "responses": build_responses_reply,
            "messages": build_messages_reply,
        }.get(path.rpartition("/")[2], build_gemini_reply)
        model = request.get("model") or path.rpartition("/")[2].partition(":")[0]
        response, chunks = build_reply(
            model, calls, *([json.dumps(ARGUMENTS)] if '"json_schema"' in text else [])
        )
        if request.get("stream") or "stream" in path:
            return self._send_stream(
                chunks,
                is_truncated="cut" in text.split('"'),
                has_done_event=build_reply is build_chat_reply,
            )
        return self._send_json(response)

    def _send_json(self, document, status=200):
        body, headers = json.dumps(document).encode(), {"content-type": "application/json"}
        if "gzip" in self.headers.get("accept-encoding", ""):
            body, headers["content-encoding"] = gzip.compress(body), "gzip"
        self.send_response(status)
        for name, value in (headers | {"content-length": len(body), "retry-after-ms": 1}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def _send_stream(self, chunks, *, is_truncated, has_done_event):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        events = [
            (f"event: {chunk['type']}\n" if "type" in chunk else "")
            + f"data: {json.dumps(chunk)}\n\n"
            for chunk in chunks
        ] + ["data: [DONE]\n\n"] * has_done_event
        if is_truncated:
            events = events[
                : 1 + next(index for index, chunk in enumerate(events) if "It is 4" in chunk)
            ]
            self.close_connection = True
        for event in events + [""] * (not is_truncated):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(event.encode()), event.encode()))


class Provider(LoopbackServer):
    def __init__(self):
        super().__init__(_Handler)
        self.requests = []
        self.environment = {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "ANTHROPIC_BASE_URL": self.url,
            "GOOGLE_GEMINI_BASE_URL": self.url,
            **dict.fromkeys(
                ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"), "loopback-key-1"
            ),
        }
