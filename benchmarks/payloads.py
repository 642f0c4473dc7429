"""Requests, responses and conversations, made of real text."""

import functools
import json

from benchmarks.texts import KINDS

#: The kind of text that this process uses.
text_type = "source"


@functools.cache
def _load_corpus():
    return KINDS[text_type]()


def get_passage(size, index):
    """The `index`th passage of `size` characters. Passages overlap, but no two are the same."""
    corpus = _load_corpus()
    if len(corpus) <= size:
        corpus *= size // len(corpus) + 1
    start = index * 104_729 % (len(corpus) - size)
    return f"{index} {corpus[start : start + size]}"


def build_arguments(index):
    return {"query": f'weather in "Zürich" #{index}', "limit": 5, "units": "metric"}


def build_result(index):
    return {"temperature": 4.5 + index % 7, "summary": "Light rain,\nclearing later"}


def build_request(size, index):
    count = 4 if size < 10_000 else 20
    roles = ["system", *["user", "assistant"] * count]
    messages = [
        {"role": roles[n], "content": get_passage(size // count - 60, index * count + n)}
        for n in range(count)
    ]
    return {"model": "gpt-4.1", "messages": messages, "temperature": 0.2}


def build_response(index, call_id=None):
    message = {"role": "assistant", "content": get_passage(200, index)}
    if call_id:
        function = {"name": "search", "arguments": json.dumps(build_arguments(index))}
        message["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
    return {
        "id": f"chatcmpl-{index}",
        "object": "chat.completion",
        "created": 1_700_000_000,
        "model": "gpt-4.1",
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": {
            "prompt_tokens": 900 + index,
            "completion_tokens": 50,
            "total_tokens": 950 + index,
        },
    }


def run_conversation(recorder, turns, *, size=1000, first=0):
    """An agent loop that resends its whole history on every turn."""
    messages = [
        {"role": "system", "content": get_passage(2 * size, 0)},
        {"role": "user", "content": get_passage(size // 3, first + 1)},
    ]
    for turn in range(first, first + turns):
        call_id = f"call_{turn}"
        model_response = build_response(turn, call_id)
        recorder.record_llm({"model": "gpt-4.1", "messages": messages}, model_response)
        tool_output = get_passage(size, turn + 7)
        recorder.record_tool(build_arguments(turn), {"text": tool_output}, call_id)
        messages.append(model_response["choices"][0]["message"])
        messages.append({"role": "tool", "tool_call_id": call_id, "content": tool_output})
