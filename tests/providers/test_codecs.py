"""Each provider's payloads, built with its SDK's own types, plain and streamed."""

import base64
import copy
import datetime
import json

import anthropic.types
import botocore.session
import botocore.validate
import genai_prices
import openai.types.chat
import openai.types.responses
import pydantic
import pytest
from google.genai import types as google
from hypothesis import given
from hypothesis import strategies as st

import relay
from relay import codecs
from tests import provider
from tests.support import (
    RESTART_BOUNDARY,
    get_results,
    get_status,
    make_response,
    make_user_message,
    record_llm_call,
    summarize_steps,
    validate_trajectory,
)

CALLS = [("c1", "weather", {"city": "Oslo"}), ("c2", "clock", {"city": "Lima"})]
PNG = b"\x89PNG\r\n\x1a\n\x00pixels"
PNG64 = base64.b64encode(PNG).decode()


def make_bedrock_validator(operation, direction):
    model = botocore.session.get_session().get_service_model("bedrock-runtime")
    shape = getattr(model.operation_model(operation), f"{direction}_shape")

    def validate_payload(payload):
        botocore.validate.validate_parameters(
            payload, shape.members["stream"] if operation != "Converse" else shape
        )
        return payload

    return validate_payload


def make_validator(model_type):
    return pydantic.TypeAdapter(model_type).validate_python


PROTOCOLS = {
    "chat": (
        provider.build_chat_reply,
        make_validator(openai.types.chat.ChatCompletion),
        make_validator(openai.types.chat.ChatCompletionChunk),
    ),
    "responses": (
        provider.build_responses_reply,
        make_validator(openai.types.responses.Response),
        make_validator(openai.types.responses.ResponseStreamEvent),
    ),
    "anthropic": (
        provider.build_messages_reply,
        make_validator(anthropic.types.Message),
        make_validator(anthropic.types.RawMessageStreamEvent),
    ),
    "gemini": (provider.build_gemini_reply, *[make_validator(google.GenerateContentResponse)] * 2),
    "bedrock": (
        provider.build_converse_reply,
        make_bedrock_validator("Converse", "output"),
        make_bedrock_validator("ConverseStream", "output"),
    ),
}


def dump_model(value):
    return value.model_dump(mode="json") if isinstance(value, pydantic.BaseModel) else value


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("form", ["object", "dump", "wire"])
@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("calls", [[], CALLS])
def test_every_response_format_produces_the_same_step(
    captured_events, protocol, form, is_stream, calls
):
    build_reply, parse_response, parse_chunk = PROTOCOLS[protocol]
    response, chunks = build_reply("m-2026", calls)
    if form != "wire":
        response, chunks = parse_response(response), list(map(parse_chunk, chunks))
    if form == "dump":
        response, chunks = dump_model(response), list(map(dump_model, chunks))
    original = copy.deepcopy((response, chunks))
    with relay.llm("m") as call:
        if is_stream:
            assert all(a is b for a, b in zip(call.stream(chunks), chunks, strict=True))
        else:
            call.output = response
    assert (response, chunks) == original

    (step,) = validate_trajectory(captured_events.trajectory())["steps"]
    assert step["message"] == ("" if calls else provider.ANSWER)
    assert step["reasoning_content"] == provider.THOUGHT
    assert step["model_name"] == ("m" if protocol == "bedrock" else "m-2026")
    recorded_calls = [
        (c["tool_call_id"], c["function_name"], c["arguments"]) for c in step.get("tool_calls", ())
    ]
    start_index = protocol == "gemini"  # Gemini's calls have no ids.
    assert [call[start_index:] for call in recorded_calls] == [call[start_index:] for call in calls]
    tokens = [
        step["metrics"][f"{token_type}_tokens"] for token_type in ("prompt", "completion", "cached")
    ]
    assert tokens == [1210, 20, 1000]
    (end,) = captured_events.ends()
    assert get_status(end) == "ok" and end.data_schema
    assert ("relay.time_to_first_token" in (end.metadata or {})) == is_stream


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
DATA_URL = f"data:image/png;base64,{PNG64}"
REQUESTS = {
    "chat": {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            make_user_message("Weather?"),
            make_response(None, CALLS[0])["choices"][0]["message"],
            {"role": "tool", "tool_call_id": "c1", "content": "rain"},
            make_user_message(
                [
                    {"type": "text", "text": "And here?"},
                    {"type": "image_url", "image_url": {"url": DATA_URL}},
                ]
            ),
        ],
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            make_user_message("Weather?"),
            openai.types.responses.ResponseReasoningItem(type="reasoning", id="rs", summary=[]),
            openai.types.responses.ResponseFunctionToolCall(
                type="function_call", call_id="c1", name="weather", arguments='{"city": "Oslo"}'
            ),
            {"type": "function_call_output", "call_id": "c1", "output": "rain"},
            make_user_message(
                [
                    {"type": "input_text", "text": "And here?"},
                    {"type": "input_image", "image_url": DATA_URL},
                ]
            ),
        ],
        "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
    },
    "anthropic": {
        "system": [anthropic.types.TextBlockParam(type="text", text="Be brief.")],
        "messages": [
            make_user_message("Weather?"),
            {
                "role": "assistant",
                "content": [
                    anthropic.types.ToolUseBlock(
                        type="tool_use", id="c1", name="weather", input={"city": "Oslo"}
                    )
                ],
            },
            make_user_message(
                [
                    {"type": "tool_result", "tool_use_id": "c1", "content": "rain"},
                    {"type": "text", "text": "And here?"},
                    {
                        "type": "image",
                        "source": {"type": "base64", "media_type": "image/png", "data": PNG64},
                    },
                ]
            ),
        ],
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
    },
    "gemini": {
        "contents": [
            "Weather?",
            google.ModelContent(
                [google.Part.from_function_call(name="weather", args={"city": "Oslo"})]
            ),
            google.UserContent(
                [google.Part.from_function_response(name="weather", response={"result": "rain"})]
            ),
            google.UserContent(
                ["And here?", google.Part.from_bytes(data=PNG, mime_type="image/png")]
            ),
        ],
        "config": google.GenerateContentConfig(
            system_instruction="Be brief.",
            tools=[
                google.Tool(
                    function_declarations=[
                        google.FunctionDeclaration(name="weather", parameters_json_schema=SCHEMA)
                    ]
                )
            ],
        ),
    },
    "bedrock": make_bedrock_validator("Converse", "input")(
        {
            "modelId": "m",
            "system": [{"text": "Be brief."}],
            "messages": [
                make_user_message([{"text": "Weather?"}]),
                {
                    "role": "assistant",
                    "content": [
                        {
                            "toolUse": {
                                "toolUseId": "c1",
                                "name": "weather",
                                "input": {"city": "Oslo"},
                            }
                        }
                    ],
                },
                make_user_message(
                    [{"toolResult": {"toolUseId": "c1", "content": [{"text": "rain"}]}}]
                ),
                make_user_message(
                    [{"text": "And here?"}, {"image": {"format": "png", "source": {"bytes": PNG}}}]
                ),
            ],
            "toolConfig": {
                "tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}]
            },
        }
    ),
}


@pytest.mark.parametrize("protocol", REQUESTS)
@pytest.mark.parametrize("observations", ["agent", "system"])
def test_every_request_format_produces_the_same_steps(protocol, observations, tmp_path):
    with relay.AtifExporter(observations=observations) as exporter:
        with relay.llm("m", REQUESTS[protocol]) as call:
            call.output = make_response("Sunny.")
    exporter.write(tmp_path / "run.json")
    trajectory = validate_trajectory(json.loads((tmp_path / "run.json").read_text()))
    *earlier, (_, (text_part, image)), answer = summarize_steps(trajectory)
    call = ("weather", {"city": "Oslo"})
    tool_steps = [("agent", "", [(*call, "rain")])]
    if observations == "system":
        tool_steps = [("agent", "", [(*call, None)]), ("results", ["rain"])]
    assert [*earlier, answer] == [
        ("system", "Be brief."),
        ("user", "Weather?"),
        *tool_steps,
        ("agent", "Sunny."),
    ]
    copied = [bool(step.get("is_copied_context")) for step in trajectory["steps"]]
    assert copied == [False, True, *[True] * len(tool_steps), False, False]
    assert text_part["text"] == "And here?"
    assert (tmp_path / image["source"]["path"]).read_bytes() == PNG
    assert "bytes inline]" in validate_trajectory(exporter.export())["steps"][-2]["message"]
    definition = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
    assert trajectory["agent"]["tool_definitions"] == [definition]


def test_an_image_url_becomes_an_image_part(captured_events):
    url = "https://example.com/cat.webp?size=2"
    record_llm_call(
        [make_user_message([{"type": "image_url", "image_url": {"url": url}}])],
        make_response("A cat."),
    )
    image = {"type": "image", "source": {"media_type": "image/webp", "path": url}}
    assert summarize_steps(captured_events.trajectory())[0] == ("user", [image])


def test_a_server_side_tool_call_has_its_result(captured_events):
    tool_use = {
        "type": "server_tool_use",
        "id": "s1",
        "name": "web_search",
        "input": {"query": "q"},
    }
    tool_result = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": "a page"}
    record_llm_call(
        "Search.",
        {"type": "message", "content": [tool_use, tool_result, {"type": "text", "text": "Found."}]},
    )
    assert (
        get_results(validate_trajectory(captured_events.trajectory())["steps"][1])[0]["content"]
        == "a page"
    )


def test_a_registered_codec_decodes_its_schema(captured_events):
    class Acme(codecs.Codec):
        schema = "acme/chat"

        def request(self, data):
            return codecs.Request([codecs.Message("user", data["q"])])

        def response(self, data):
            return codecs.Response(codecs.Message("assistant", data["a"]), usage=codecs.Usage(3, 1))

    with relay.llm("acme-1", {"q": "Hi"}, schema="acme/chat") as call:
        call.output = {"a": "Hello"}
    record_llm_call("Still there?", make_response("Yes"))
    with codecs.register(Acme()):
        assert summarize_steps(captured_events.trajectory()) == [
            ("user", "Hi"),
            ("agent", "Hello"),
            RESTART_BOUNDARY,
            ("user", "Still there?"),
            ("agent", "Yes"),
        ]
    assert summarize_steps(captured_events.trajectory())[:2] == [
        ("user", '{"q":"Hi"}'),
        ("agent", '{"a":"Hello"}'),
    ]


WORDS = (
    "messages input contents content parts role type text choices message tool_calls function name "
    "arguments id output candidates usage prompt_tokens system tools model image_url url toolUse "
    "functionCall tool_use tool_result user assistant tool error reasoning source image modelId"
).split()
random_json = st.recursive(
    st.none() | st.integers(-2, 2) | st.sampled_from(WORDS),
    lambda children: (
        st.lists(children, max_size=3)
        | st.dictionaries(st.sampled_from(WORDS), children, max_size=4)
    ),
)


def build_mutations(document):
    """Return a strategy that replaces one value, at any depth, in `document`."""
    if not document or not isinstance(document, dict | list):
        return random_json

    def mutate_key(key):
        def replace_value(value):
            changed = copy.copy(document)
            changed[key] = value
            return changed

        return (random_json | st.deferred(lambda: build_mutations(document[key]))).map(
            replace_value
        )

    keys = list(document) if isinstance(document, dict) else range(len(document))
    return st.sampled_from(keys).flatmap(mutate_key)


@given(
    st.sampled_from([REQUESTS["chat"], {**REQUESTS["anthropic"], "messages": []}]).flatmap(
        build_mutations
    )
    | random_json,
    st.sampled_from([entry[0]("m", CALLS)[0] for entry in PROTOCOLS.values()]).flatmap(
        build_mutations
    )
    | random_json,
)
def test_malformed_payloads_produce_a_valid_step(request, response):
    event = {"atof_version": "0.1", "kind": "scope", "uuid": "1", "name": "m", "category": "llm"}
    start = event | {"scope_category": "start", "timestamp": 1, "data": request}
    end = event | {"scope_category": "end", "timestamp": 2, "data": response}
    assert validate_trajectory(relay.to_atif([start, end]))["steps"][-1]["llm_call_count"] == 1


@pytest.mark.parametrize(
    "model",
    [
        "gpt-4.1",
        "openai/gpt-4o-mini",
        "claude-sonnet-4-5",
        "gemini-2.5-pro",
        "us.anthropic.claude-3-5-haiku-20241022-v1:0",
    ],
)
@pytest.mark.parametrize("uncached_tokens", [10, 300_000])
def test_costs_agree_with_the_price_list(captured_events, model, uncached_tokens):
    usage = {"input_tokens": uncached_tokens, "output_tokens": 20, "cache_read_input_tokens": 1000}
    record_llm_call(
        "Hi", {"model": model, "content": [], "usage": usage | {"cache_creation_input_tokens": 200}}
    )
    expected_usage = genai_prices.Usage(
        input_tokens=uncached_tokens + 1200,
        output_tokens=20,
        cache_read_tokens=1000,
        cache_write_tokens=200,
    )
    expected_price = genai_prices.calc_price(
        expected_usage,
        model.removeprefix("openai/"),
        provider_id="aws" if model.startswith("us.") else None,
        genai_request_timestamp=datetime.datetime.now(datetime.UTC),
    )
    total = validate_trajectory(captured_events.trajectory())["final_metrics"]["total_cost_usd"]
    assert total == pytest.approx(float(expected_price.total_price))


def test_an_unknown_model_has_no_cost_until_the_user_prices_it(captured_events):
    record_llm_call("a", make_response("b", model="gpt-4.1"))
    with relay.llm("in-house") as call:
        call.output = make_response("d", model="in-house-2026")
    trajectory = captured_events.trajectory()
    assert "total_cost_usd" not in trajectory["final_metrics"]
    assert ["cost_usd" in step["metrics"] for step in trajectory["steps"][1:]] == [True, False]
    with (
        relay.set_price("in-house", input=1, output=10),
        relay.set_price("gpt-4.1", input=0, output=0),
    ):
        assert captured_events.trajectory()["final_metrics"]["total_cost_usd"] == 0.0003


def test_a_reported_cost_overrides_the_price_list(captured_events):
    response = make_response("b", model="gpt-4.1")
    response["usage"]["cost"] = 0.5
    record_llm_call("a", response)
    assert captured_events.trajectory()["final_metrics"]["total_cost_usd"] == 0.5


@pytest.mark.parametrize(("error", "expected"), [(None, False), ("", False), ("Timed out", True)])
def test_a_gemini_tool_failed_only_if_its_error_has_a_value(error, expected):
    part = {"functionResponse": {"name": "shell", "response": {"output": "ok", "error": error}}}
    (message,) = codecs.decode_request({"contents": [{"role": "user", "parts": [part]}]}).messages
    assert message.results[0].is_error is expected
