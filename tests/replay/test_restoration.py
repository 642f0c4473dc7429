"""A replay restores a response's credentials from the request, or raises. It never guesses."""

import json

import anthropic
import attrs
import openai
import pytest

import relay
from tests import provider as mock_provider
from tests.support import make_response, make_user_message, read_jsonl

KEY, OTHER_KEY = "gsk_a1B2c3D4e5F6g7H8i9J0k1L2", "gsk_z9Y8x7W6v5U4t3S2r1Q0p9O8"
PRIVATE_KEY = f"-----BEGIN PRIVATE KEY-----\n{'MIIEvQIBADANBgkq' * 4}\n-----END PRIVATE KEY-----"


@pytest.fixture
def record_call(log_path, provider, monkeypatch):
    """A function that records `function`, with a model that calls its tool with `arguments`."""

    def record_with_arguments(arguments, function, *args):
        monkeypatch.setattr(mock_provider, "ARGUMENTS", arguments)
        with relay.instrument(), relay.JsonlSink(log_path):
            return function(*args)

    return record_with_arguments


def run_chat(prompt, is_stream=False):
    """Run two turns, and return the arguments of the tool call in the first."""
    completions, messages = openai.OpenAI().chat.completions, [make_user_message(prompt)]
    request = {"model": "m", "tools": [{"type": "function", "function": {"name": "deploy"}}]}
    if is_stream:
        chunks = completions.create(**request, messages=messages, stream=True)
        deltas = [choice.delta for chunk in chunks for choice in chunk.choices]
        text = "".join(call.function.arguments for d in deltas for call in d.tool_calls or ())
    else:
        message = completions.create(**request, messages=messages).choices[0].message
        text = message.tool_calls[0].function.arguments
    call = {"id": "a", "type": "function", "function": {"name": "deploy", "arguments": text}}
    messages += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Done"},
    ]
    completions.create(**request, messages=messages)
    return json.loads(text)


def run_anthropic(prompt, is_stream=False):
    resource, messages = anthropic.Anthropic().messages, [make_user_message(prompt)]
    request = {"model": "m", "max_tokens": 1, "tools": [{"name": "deploy", "input_schema": {}}]}
    if is_stream:
        with resource.stream(**request, messages=messages) as stream:
            call = stream.get_final_message().content[-1]
    else:
        call = resource.create(**request, messages=messages).content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Done"}
    messages += [{"role": "assistant", "content": [call]}, make_user_message([result])]
    resource.create(**request, messages=messages)
    return call.input


@pytest.mark.parametrize("run_agent", [run_chat, run_anthropic])
@pytest.mark.parametrize("is_stream", [False, True])
def test_each_secret_is_restored_from_its_own_position(record_call, log_path, run_agent, is_stream):
    def build_arguments(first, second):
        return {"command": f"use {second} then {first}", "note": "[REDACTED] is a word"}

    record_call(build_arguments(KEY, OTHER_KEY), run_agent, f"A: {KEY} B: {OTHER_KEY}", is_stream)
    assert "gsk_" not in log_path.read_text()
    for keys in [(KEY, OTHER_KEY), ("first", 'a"b\\c')]:
        with relay.replay(log_path):
            assert run_agent("A: {} B: {}".format(*keys), is_stream) == build_arguments(*keys)


@pytest.mark.parametrize("run_agent", [run_chat, run_anthropic])
@pytest.mark.parametrize("encode", [str, lambda text: json.dumps({"file": text})])
def test_a_secret_of_several_lines_is_restored(record_call, log_path, run_agent, encode):
    record_call({"file": PRIVATE_KEY}, run_agent, encode(PRIVATE_KEY))
    assert "MIIEvQ" not in log_path.read_text()
    with relay.replay(log_path):
        assert run_agent(encode(PRIVATE_KEY)) == {"file": PRIVATE_KEY}


@pytest.mark.parametrize("run_agent", [run_chat, run_anthropic])
@pytest.mark.parametrize("prompt", ["Use %s", '{"Authorization": "Bearer %s"}'])
def test_a_secret_is_restored_with_or_without_its_scheme(record_call, log_path, run_agent, prompt):
    def build_arguments(key):
        return {"headers": {"Authorization": f"Bearer {key}"}, "command": f"use {key}"}

    record_call(build_arguments(KEY), run_agent, prompt % KEY)
    assert "gsk_" not in log_path.read_text()
    with relay.replay(log_path):
        assert run_agent(prompt % OTHER_KEY) == build_arguments(OTHER_KEY)


@pytest.mark.parametrize("name", ["app/.env", "ann-lee"])
def test_a_secret_is_restored_under_any_key_and_its_link_omits_the_key(record_call, log_path, name):
    expected = record_call({"files": {name: KEY}}, run_anthropic, f"Use {KEY}")
    assert name not in str(read_jsonl(log_path)[1]["metadata"]["relay.marker_links"])
    with relay.replay(log_path):
        assert run_anthropic(f"Use {KEY}") == expected


def test_a_link_is_not_followed_if_a_sanitizer_removed_a_key(record_call, log_path):
    def remove_key(event):
        data = json.dumps(event.data).replace('"a": 1, ', "")
        return attrs.evolve(event, data=json.loads(data))

    with relay.sanitize(remove_key):
        record_call({"a": 1, "b": KEY, "c": OTHER_KEY}, run_anthropic, f"Use {KEY} {OTHER_KEY}")
    with pytest.raises(relay.ReplayError, match="tool call deploy"), relay.replay(log_path):
        run_anthropic(f"Use {KEY} {OTHER_KEY}")


def test_a_secret_is_restored_beside_ignored_text(record_call, log_path):
    record_call({"command": KEY}, run_chat, f"On 2027-01-02, use {KEY}")
    with relay.replay(log_path, ignore=r"\d{4}-\d\d-\d\d"):
        assert run_chat("On 2031-05-06, use other") == {"command": "other"}


def test_a_secret_is_restored_from_its_own_result_if_the_results_are_reordered(log_path):
    @relay.llm
    def model(messages):
        return make_response(None, ("c", "deploy", {"command": KEY}))

    def call_model(**keys):
        results = [{"role": "tool", "tool_call_id": n, "content": key} for n, key in keys.items()]
        return json.dumps(model(results))

    with relay.JsonlSink(log_path):
        call_model(a=KEY, b=OTHER_KEY)
    with relay.replay(log_path):
        response = call_model(b="second-value", a="first-value")
    assert "first-value" in response and "second-value" not in response


@pytest.mark.parametrize("label_key", ["server_label", "server_url"])
def test_a_secret_is_never_restored_from_another_tool(log_path, label_key):
    model = relay.llm("m")(lambda input, tools: make_response(None, ("c", "f", {"command": KEY})))
    tools = [{"authorization": OTHER_KEY, label_key: "a"}, {"authorization": KEY, label_key: "b"}]
    with relay.JsonlSink(log_path):
        expected = model("Hi", tools)
    if label_key == "server_label":
        with relay.replay(log_path):
            assert model("Hi", tools) == expected
    else:
        with pytest.raises(relay.ReplayError, match="tool call f"), relay.replay(log_path):
            model("Hi", tools)


@pytest.mark.parametrize("run_agent", [run_chat, run_anthropic])
@pytest.mark.parametrize("prompt", ["Deploy", f"Use {OTHER_KEY}"])
def test_a_tool_call_with_a_secret_that_the_request_lacks_raises(
    record_call, log_path, run_agent, prompt
):
    record_call({"command": KEY, "note": "[REDACTED]"}, run_agent, prompt)
    with pytest.raises(relay.ReplayError, match=r"tool call deploy \(call_\d+\).*redact=False"):
        with relay.replay(log_path):
            run_agent(prompt)
    with relay.replay(log_path, on_miss="live"):
        assert run_agent(prompt)["command"] == KEY
    log_path.write_text(log_path.read_text().replace("[REDACTED]", "test"))
    with relay.replay(log_path):
        assert run_agent(prompt.replace(OTHER_KEY, "test"))["command"] == "test"


def test_a_marker_in_the_live_request_is_not_restored_as_the_secret(record_call, log_path):
    record_call({"command": KEY}, run_chat, f"Use {KEY}")
    with pytest.raises(relay.ReplayError, match="tool call deploy"), relay.replay(log_path):
        run_chat("Use [REDACTED]")


def test_a_marker_that_the_model_wrote_is_replayed(record_call, log_path):
    expected = record_call({"text": "Dear [REDACTED]"}, run_chat, "Anonymize")
    with relay.replay(log_path):
        assert run_chat("Anonymize") == expected


def test_a_log_without_links_raises(record_call, log_path):
    record_call({"command": KEY}, run_chat, f"Use {KEY}")
    events = read_jsonl(log_path)
    links = [event["metadata"].pop("relay.marker_links", None) for event in events]
    pointer = "/choices/0/2:3/3:4/0/0:3/0:2"
    assert links == [None, {pointer: [["/messages/0/0:2", 0, 1]]}, None, None]
    log_path.write_text("".join(json.dumps(event) + "\n" for event in events))
    with pytest.raises(relay.ReplayError, match="tool call deploy"), relay.replay(log_path):
        run_chat(f"Use {KEY}")


def test_a_link_is_not_followed_if_a_sanitizer_added_a_marker(record_call, log_path):
    def remove_name(event):
        data = json.dumps(event.data).replace("Ann", "[REDACTED]")
        return attrs.evolve(event, data=json.loads(data))

    with relay.sanitize(remove_name):
        record_call({"command": KEY}, run_chat, f"Ann has {KEY}")
    with pytest.raises(relay.ReplayError, match="tool call deploy"), relay.replay(log_path):
        run_chat(f"Ann has {KEY}")


@pytest.mark.parametrize("template", ["%s", "```json\n%s\n```\n"])
def test_redacted_structured_output_raises(log_path, template):
    model = relay.llm("m")(lambda messages: make_response(template % json.dumps({"command": KEY})))
    with relay.JsonlSink(log_path):
        model([make_user_message("Hi")])
    with pytest.raises(relay.ReplayError, match="structured output"), relay.replay(log_path):
        model([make_user_message("Hi")])


@pytest.mark.parametrize("exclude", [[], ["command"]])
def test_redacted_text_is_replayed_but_never_reaches_a_tool(log_path, exclude):
    commands = []
    model = relay.llm("m")(lambda prompt: f"Action: login {KEY}")
    shell = relay.tool("shell", exclude=exclude)(lambda command: commands.append(command))
    with relay.JsonlSink(log_path):
        model("Hi")
    with pytest.raises(relay.ReplayError, match="tool shell was not run"), relay.replay(log_path):
        text = model("Hi")
        shell("ls")
        shell(text)
    assert (text, commands) == ("Action: login [REDACTED]", ["ls"])


def test_a_secret_in_text_is_restored(log_path):
    model = relay.llm("m")(lambda prompt: f"Action: login {KEY}")
    with relay.JsonlSink(log_path):
        model(f"Use {KEY}")
    with relay.replay(log_path):
        assert model("Use other") == "Action: login other"


@pytest.mark.parametrize("name", ["password", "api_key", "Authorization"])
def test_a_secret_is_restored_from_a_converted_log(record_call, log_path, run_cli, tmp_path, name):
    record_call({name: KEY}, run_anthropic, f"Use {KEY}")
    run_cli("convert", log_path, "--to", "atof", "-o", "incident.jsonl")
    with relay.replay(tmp_path / "incident.jsonl"):
        assert run_anthropic("Use other") == {name: "other"}
