"""The tests that wrote the recordings beside this file, with ``pytest --relay-record``."""

import anthropic
import openai
import pytest

import relay

ANSWER = "It is 4°C at noon in Oslo."
QUESTION = {"role": "user", "content": "How cold is it in Oslo?"}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": {}}}]
executed_cities = []


@relay.tool
def get_weather(city):
    executed_cities.append(city)
    return {"celsius": 4}


@pytest.mark.relay(tools=True)
def test_tool_call(pytestconfig):
    with openai.OpenAI() as client, relay.agent("planner", QUESTION["content"]):
        create = client.chat.completions.create
        (call,) = (
            create(model="gpt-4.1", messages=[QUESTION], tools=TOOLS).choices[0].message.tool_calls
        )
        assert get_weather("Oslo") == {"celsius": 4}
        messages = [
            QUESTION,
            {"role": "assistant", "tool_calls": [call.to_dict()]},
            {"role": "tool", "tool_call_id": call.id, "content": "4"},
        ]
        response = create(model="gpt-4.1", messages=messages, tools=TOOLS)
    assert response.choices[0].message.content == ANSWER
    assert bool(executed_cities) == pytestconfig.getoption("--relay-record")


@pytest.mark.relay
@pytest.mark.parametrize("model", ["claude-sonnet-4-5"])
def test_stream(model):
    with (
        anthropic.Anthropic() as client,
        client.messages.stream(model=model, max_tokens=100, messages=[QUESTION]) as stream,
    ):
        assert stream.get_final_text() == ANSWER
