"""A support agent's run: four model calls and three tool calls, with 6 KB of distinct text."""

import json

from benchmarks.payloads import build_response, get_passage

TOOL_NAMES = ("find_customer", "get_order", "search_policy")


def get_tags(index):
    return {"user_id": f"user-{index % 1000}", "tenant": f"tenant-{index % 7}"}


def get_question(index):
    return f"Where is order ORD{index:07}? {get_passage(300, index * 8)}"


def iter_calls(index):
    """Yield (category, name, input, output) for each call of the run."""
    messages = [
        {"role": "system", "content": get_passage(1500, 0)},
        {"role": "user", "content": get_question(index)},
    ]
    for turn, name in enumerate((*TOOL_NAMES, None)):
        call_id = name and f"call_{index}_{turn}"
        response = build_response(index * 8 + turn + 1, call_id)
        message = response["choices"][0]["message"]
        response["usage"] = {"prompt_tokens": 900, "completion_tokens": 50, "total_tokens": 950}
        if name:
            function = message["tool_calls"][0]["function"]
            function["name"] = name
        yield "llm", "gpt-4.1", {"model": "gpt-4.1", "messages": messages}, response
        if name:
            result = get_passage(1600, index * 8 + turn + 5)
            yield "tool", name, json.loads(function["arguments"]), result
            messages = [
                *messages,
                message,
                {"role": "tool", "tool_call_id": call_id, "content": result},
            ]
