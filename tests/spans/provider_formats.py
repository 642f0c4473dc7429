"""Encodes one conversation in the request and response format of each provider.

A message is ``("user", text)``, ``("agent", text, calls)`` or ``("result", id, name, text)``, and a
call is an id, a name and arguments.
"""

import itertools
import json

from tests import provider


def _merge_turns(turns, key):
    """Merge consecutive turns of one role, as providers with content blocks require."""
    return [
        {"role": role, key: [block for _, blocks in group for block in blocks]}
        for (role, _), group in itertools.groupby(turns, key=lambda turn: turn[0])
    ]


def _build_block_messages(messages, key, agent_role, *, text, call, result):
    turns = []
    for index, (role, *fields) in enumerate(messages):
        if role == "user":
            turns.append((("user", index), [text(*fields)]))
        elif role == "agent":
            message_text, calls = fields
            turns.append(
                (
                    (agent_role, index),
                    [text(message_text)] * bool(message_text)
                    + [call(*tool_call) for tool_call in calls],
                )
            )
        else:
            turns.append((("user", "results"), [result(*fields)]))
    return _merge_turns(turns, key)


def build_chat_request(system, messages):
    encoded_messages = [{"role": "system", "content": system}] * bool(system)
    for role, *fields in messages:
        if role == "user":
            encoded_messages.append({"role": "user", "content": fields[0]})
        elif role == "agent":
            encoded_messages.append(build_chat_response([fields])["choices"][0]["message"])
            del encoded_messages[-1]["reasoning_content"]
        else:
            encoded_messages.append(
                {"role": "tool", "tool_call_id": fields[0], "content": fields[2]}
            )
    return {"model": "m", "messages": encoded_messages}


def build_chat_response(choices):
    responses = [provider.build_chat_reply("m", calls, text)[0] for text, calls in choices]
    return responses[0] | {
        "choices": [
            response["choices"][0] | {"index": index} for index, response in enumerate(responses)
        ]
    }


def build_responses_request(system, messages):
    items = []
    for role, *fields in messages:
        if role == "user":
            items.append({"role": "user", "content": [{"type": "input_text", "text": fields[0]}]})
        elif role == "agent":
            items += provider.build_responses_reply("m", fields[1], fields[0])[0]["output"]
        else:
            items.append(
                {"type": "function_call_output", "call_id": fields[0], "output": fields[2]}
            )
    return {"model": "m", "input": items, "instructions": system}


def build_anthropic_request(system, messages):
    encoded_messages = _build_block_messages(
        messages,
        "content",
        "assistant",
        text=lambda text: {"type": "text", "text": text},
        call=lambda call_id, name, arguments: {
            "type": "tool_use",
            "id": call_id,
            "name": name,
            "input": arguments,
        },
        result=lambda call_id, _, text: {
            "type": "tool_result",
            "tool_use_id": call_id,
            "content": text,
        },
    )
    encoded_messages[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
    return {"model": "m", "max_tokens": 9, "messages": encoded_messages} | (
        {"system": system} if system else {}
    )


def build_gemini_request(system, messages):
    contents = _build_block_messages(
        messages,
        "parts",
        "model",
        text=lambda text: {"text": text},
        call=lambda _, name, arguments: {"functionCall": {"name": name, "args": arguments}},
        result=lambda _, name, text: {
            "functionResponse": {"name": name, "response": {"result": text}}
        },
    )
    instruction = {"systemInstruction": {"parts": [{"text": system}]}}
    return {"contents": contents} | (instruction if system else {})


def build_gemini_response(choices):
    responses = [provider.build_gemini_reply("m", calls, text)[0] for text, calls in choices]
    return responses[0] | {"candidates": [response["candidates"][0] for response in responses]}


def build_converse_request(system, messages):
    encoded_messages = _build_block_messages(
        messages,
        "content",
        "assistant",
        text=lambda text: {"text": text},
        call=lambda call_id, name, arguments: {
            "toolUse": {"toolUseId": call_id, "name": name, "input": arguments}
        },
        result=lambda call_id, _, text: {
            "toolResult": {"toolUseId": call_id, "content": [{"text": text}]}
        },
    )
    return {"modelId": "m", "messages": encoded_messages} | (
        {"system": [{"text": system}]} if system else {}
    )


def _make_single_choice_builder(build_reply):
    return lambda choices: build_reply("m", choices[0][1], choices[0][0])[0]


#: For each format: the request builder, the response builder, and the maximum choice count.
FORMATS = {
    "chat": (build_chat_request, build_chat_response, 3),
    "responses": (
        build_responses_request,
        _make_single_choice_builder(provider.build_responses_reply),
        1,
    ),
    "anthropic": (
        build_anthropic_request,
        _make_single_choice_builder(provider.build_messages_reply),
        1,
    ),
    "gemini": (build_gemini_request, build_gemini_response, 3),
    "converse": (
        build_converse_request,
        _make_single_choice_builder(provider.build_converse_reply),
        1,
    ),
}


def flatten_messages(system, messages):
    """Return the items of a request without their ids, which a trajectory may have to change."""
    items = [("system", system)] * bool(system)
    for role, *fields in messages:
        if role == "agent":
            items += [("agent", fields[0])] * bool(fields[0])
            items += [("call", name, json.dumps(arguments)) for _, name, arguments in fields[1]]
        else:
            items.append((role, fields[-1]))
    return items
