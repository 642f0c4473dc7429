"""Every delta and block type that the SDKs declare is preserved, and usage is priced."""

import types
import typing

import anthropic.types.beta
import genai_prices
import openai.types.chat
import openai.types.responses
import pytest

import relay
from relay import codecs
from tests.support import make_response, record_llm_call, validate_trajectory


def get_type_names(union):
    """Return the ``type`` literal of each member of an SDK's ``union``."""
    while typing.get_origin(union) is typing.Annotated:
        union = typing.get_args(union)[0]
    if typing.get_origin(union) in (typing.Union, types.UnionType):
        return {
            type_name for member in typing.get_args(union) for type_name in get_type_names(member)
        }
    return set(typing.get_args(union.model_fields["type"].annotation))


def assemble_stream(chunks):
    with relay.llm("m") as call:
        list(call.stream(chunks))
    return call.output


def test_a_chat_stream_keeps_known_and_unknown_fields():
    def make_chunk(delta, **choice):
        common_fields = {
            "id": "c",
            "object": "chat.completion.chunk",
            "service_tier": "flex",
            "new": [1],
        }
        return common_fields | {"choices": [{"index": 0, "delta": delta, **choice}]}

    deltas_and_results = {
        "role": ("assistant", "assistant", "assistant"),
        "content": ("a", "b", "ab"),
        "refusal": ("n", "o", "no"),
        "audio": (
            {"id": "x", "data": "YQ=="},
            {"id": "x", "data": "Yg=="},
            {"id": "x", "data": "YWI="},
        ),
        "function_call": (
            {"name": "f", "arguments": "{"},
            {"arguments": "}"},
            {"name": "f", "arguments": "{}"},
        ),
        "tool_calls": (
            [{"index": 0, "id": "t"}],
            [{"index": 0, "extra": "e"}],
            [{"id": "t", "extra": "e"}],
        ),
        "unknown_field": ([{"a": 1}], [{"a": 2}], [{"a": 1}, {"a": 2}]),
    }
    assert (
        openai.types.chat.chat_completion_chunk.ChoiceDelta.model_fields.keys()
        <= deltas_and_results.keys()
    )
    first, second, message = (
        {key: values[n] for key, values in deltas_and_results.items()} for n in range(3)
    )
    response = assemble_stream(
        [
            make_chunk(first, token_ids=[7], logprobs={"content": [{"logprob": -0.5}]}),
            make_chunk(
                second, token_ids=[8], logprobs={"content": [{"logprob": -1}]}, finish_reason="stop"
            ),
        ]
    )
    logprobs = {"content": [{"logprob": -0.5}, {"logprob": -1}]}
    choice = {"index": 0, "message": message, "token_ids": [7, 8], "logprobs": logprobs}
    common_fields = {"id": "c", "object": "chat.completion", "service_tier": "flex", "new": [1]}
    assert response == common_fields | {"choices": [choice | {"finish_reason": "stop"}]}


def test_an_anthropic_stream_keeps_every_delta_type():
    deltas = {
        "text_delta": (0, {"text": "Hi"}),
        "citations_delta": (0, {"citation": {"cited_text": "a"}}),
        "thinking_delta": (1, {"thinking": "Hm"}),
        "signature_delta": (1, {"signature": "c2ln"}),
        "input_json_delta": (2, {"partial_json": '{"a": 1}'}),
        "compaction_delta": (3, {"content": "So far", "encrypted_content": "x"}),
    }
    assert get_type_names(anthropic.types.beta.BetaRawContentBlockDelta) == deltas.keys()
    blocks = [{"type": block_type} for block_type in ("text", "thinking", "tool_use", "compaction")]
    events = [
        {"type": "content_block_start", "index": n, "content_block": block}
        for n, block in enumerate(blocks)
    ]
    for type_name, (index, delta) in deltas.items():
        events.append(
            {"type": "content_block_delta", "index": index, "delta": {"type": type_name, **delta}}
        )
    assert assemble_stream(events)["content"] == [
        {"type": "text", "text": "Hi", "citations": [{"cited_text": "a"}]},
        {"type": "thinking", "thinking": "Hm", "signature": "c2ln"},
        {"type": "tool_use", "input": {"a": 1}},
        {"type": "compaction", "content": "So far", "encrypted_content": "x"},
    ]


def test_a_gemini_interaction_stream_is_assembled():
    def make_delta(index, **fields):
        return {"event_type": "step.delta", "index": index, "delta": fields}

    call = {"type": "function_call", "id": "c", "name": "f"}
    response = assemble_stream(
        [
            {"event_type": "step.start", "index": 0, "step": {"type": "model_output"}},
            make_delta(0, type="text", text="Hel"),
            make_delta(0, type="text", text="lo"),
            {"event_type": "step.start", "index": 1, "step": call},
            make_delta(1, type="arguments_delta", arguments='{"a": 1}'),
            {"event_type": "interaction.completed", "interaction": {"id": "i", "status": "done"}},
        ]
    )
    message = codecs.decode_response(response).message
    assert (message.content, message.tool_calls) == ("Hello", [codecs.ToolCall("c", "f", {"a": 1})])


@pytest.mark.parametrize(
    "response",
    [
        *(
            {"object": "response", "output": [{"type": type_name, "id": "i"}]}
            for type_name in sorted(
                get_type_names(openai.types.responses.ResponseOutputItem) - {"message"}
            )
        ),
        *(
            {"type": "message", "content": [{"type": type_name, "id": "i"}]}
            for type_name in sorted(get_type_names(anthropic.types.beta.BetaContentBlock))
        ),
    ],
    ids=lambda response: (response.get("output") or response["content"])[0]["type"],
)
def test_no_block_type_is_serialized_into_the_message_text(response):
    assert codecs.decode_response(response).message.content == ""


def test_token_ids_and_logprobs_reach_the_metrics(captured_events):
    response = make_response("ab") | {"prompt_token_ids": [1, 2]}
    response["choices"][0] |= {"token_ids": [7], "logprobs": {"content": [{"logprob": -0.5}]}}
    record_llm_call("Hi", response)
    metrics = validate_trajectory(captured_events.trajectory())["steps"][1]["metrics"]
    values = [metrics[key] for key in ("prompt_token_ids", "completion_token_ids", "logprobs")]
    assert values == [[1, 2], [7], [-0.5]]


def get_expected_cost(model, provider, context=None, **units):
    usage = genai_prices.Usage(**units)
    price = genai_prices.calc_price(usage, model, provider_id=provider, price_context=context)
    return pytest.approx(float(price.total_price))


COUNTS = {"input_tokens": 100, "output_tokens": 20}
COMPACTION = {"type": "compaction", "input_tokens": 900, "output_tokens": 5}


@pytest.mark.parametrize(
    ("host", "response", "cost"),
    [
        (
            None,
            make_response(model="gpt-5") | {"service_tier": "flex"},
            get_expected_cost("gpt-5", "openai", {"service_tier": "flex"}, **COUNTS),
        ),
        (
            "api.groq.com",
            make_response(model="openai/gpt-oss-120b"),
            get_expected_cost("openai/gpt-oss-120b", "groq", **COUNTS),
        ),
        ("127.0.0.1", make_response(model="openai/gpt-oss-120b"), None),
        ("127.0.0.1", make_response(model="deepseek-r1:8b"), None),
        (
            "api.anthropic.com",
            {
                "model": "claude-haiku-4-5",
                "content": [],
                "usage": COUNTS | {"iterations": [COMPACTION]},
            },
            get_expected_cost("claude-haiku-4-5", "anthropic", input_tokens=1000, output_tokens=25),
        ),
    ],
)
def test_cost_depends_on_the_host_the_service_tier_and_compaction_usage(
    captured_events, host, response, cost
):
    with relay.llm("m", metadata={"relay.host": host}) as call:
        call.output = response
    assert captured_events.runs[0].totals.cost == cost
