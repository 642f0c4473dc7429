"""A request that is built inside a `relay.llm` scope counts in a replay, like any other."""

import openai
import pytest

import relay
from tests.support import read_jsonl

API_KEY = "sk-proj-" + "Zq81LmX0aT4vN7cR2bYw" * 2
SETTINGS = {"system": "Be brief.", "model": "gpt-4.1", "temperature": 0, "flags": "a"}


@pytest.fixture
def create_completion(provider):
    def create(question, *, system, flags, stream=False, **settings):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        response = client.chat.completions.create(
            messages=messages, extra_headers={"openai-beta": flags}, stream=stream, **settings
        )
        if stream:
            return "".join(
                chunk.choices[0].delta.content or "" for chunk in response if chunk.choices
            )
        return response.choices[0].message.content

    with openai.OpenAI(base_url=provider.url + "/v1", api_key="unused") as client:
        yield create


def call_by_decorator(create_completion, settings, **options):
    @relay.llm(**options)
    def call_model(question):
        return create_completion(question, **settings)

    return call_model("Hello")


def call_in_block(create_completion, settings):
    with relay.llm("gpt-4.1", {"question": "Hello"}):
        return create_completion("Hello", **settings)


def record_call(log_path, function, *arguments, **options):
    with relay.instrument(), relay.JsonlSink(log_path):
        return function(*arguments, **options)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("call_model", [call_by_decorator, call_in_block])
def test_a_change_inside_the_scope_is_a_miss(create_completion, log_path, call_model, stream):
    settings = SETTINGS | {"stream": stream}
    answer = record_call(log_path, call_model, create_completion, settings)
    with relay.replay(log_path):
        assert call_model(create_completion, settings) == answer
    for change, message in [
        ({"system": "Be rude."}, r"(?s)messages\[0\]\.content.*brief.*rude"),
        ({"model": "gpt-5"}, r"(?s)model.*gpt-4\.1.*gpt-5"),
        ({"temperature": 1}, "temperature"),
        ({"seed": 7}, "seed"),
        ({"flags": "b"}, "openai-beta"),
    ]:
        with pytest.raises(relay.ReplayError, match=message), relay.replay(log_path):
            call_model(create_completion, settings | change)


def test_ignored_text_and_credentials_may_differ(create_completion, log_path):
    recorded = SETTINGS | {"system": f"On 2027-01-01, use {API_KEY}"}
    answer = record_call(log_path, call_by_decorator, create_completion, recorded)
    assert API_KEY not in log_path.read_text()
    live = SETTINGS | {"system": f"On 2027-02-02, use {API_KEY[:-1]}"}
    with relay.replay(log_path, ignore=[r"\d{4}-\d\d-\d\d"]):
        assert call_by_decorator(create_completion, live) == answer


def test_a_field_that_is_in_the_input_is_recorded_once_and_must_still_be_sent(provider, log_path):
    def call_model(sent_keys):
        request = {"messages": [{"role": "user", "content": "Hello"}], "stop": ["a stop word"]}
        with relay.llm("gpt-4.1", request), openai.OpenAI(base_url=url, api_key="unused") as client:
            client.chat.completions.create(model="gpt-4.1", **{k: request[k] for k in sent_keys})

    url = provider.url + "/v1"
    record_call(log_path, call_model, ["messages", "stop"])
    assert log_path.read_text().count("a stop word") == 1
    with relay.replay(log_path):
        call_model(["messages", "stop"])
    with pytest.raises(relay.ReplayError, match="stop"), relay.replay(log_path):
        call_model(["messages"])


def test_every_field_counts_if_one_is_too_large_to_record(create_completion, log_path):
    settings = SETTINGS | {"system": "word " * 30_000}
    answer = record_call(log_path, call_by_decorator, create_completion, settings)
    assert read_jsonl(log_path)[-1]["metadata"]["relay.wire"]["request"]["omitted"] == ["messages"]
    with relay.replay(log_path):
        assert call_by_decorator(create_completion, settings) == answer
    with pytest.raises(relay.ReplayError, match="temperature"), relay.replay(log_path):
        call_by_decorator(create_completion, settings | {"temperature": 1})
    with (
        pytest.raises(relay.ReplayError, match="digest of messages"),
        relay.replay(log_path, ignore="unrelated"),
    ):
        call_by_decorator(create_completion, settings | {"system": "text " * 30_000})


@pytest.mark.parametrize("options", [{"exclude": ["question"]}, {"capture": False}])
def test_a_scope_that_withholds_content_has_no_request(create_completion, log_path, options):
    record_call(log_path, call_by_decorator, create_completion, SETTINGS, **options)
    assert "Be brief." not in log_path.read_text()


def test_the_request_does_not_bypass_a_sanitizer(create_completion, log_path):
    with relay.sanitize(lambda event: event):
        answer = record_call(log_path, call_by_decorator, create_completion, SETTINGS)
    assert "Be brief." not in log_path.read_text()
    with relay.replay(log_path):
        assert call_by_decorator(create_completion, SETTINGS) == answer


def test_a_function_may_modify_its_argument_before_it_sends_it(provider, log_path):
    @relay.llm
    def call_model(messages):
        messages.insert(0, {"role": "system", "content": system})
        with openai.OpenAI(base_url=provider.url + "/v1", api_key="unused") as client:
            return client.chat.completions.create(model="gpt-4.1", messages=messages).id

    system = "Be brief."
    answer = record_call(log_path, call_model, [{"role": "user", "content": "Hello"}])
    with relay.replay(log_path):
        assert call_model([{"role": "user", "content": "Hello"}]) == answer
    system = "Be rude."
    with pytest.raises(relay.ReplayError, match="rude"), relay.replay(log_path):
        call_model([{"role": "user", "content": "Hello"}])


def test_an_input_may_be_modified_before_its_scope_starts(create_completion, log_path):
    def call_model():
        scope = relay.llm("gpt-4.1", request := {"questions": []})
        request["questions"].append("Hello")
        with scope:
            return create_completion("Hello", **SETTINGS)

    answer = record_call(log_path, call_model)
    with relay.replay(log_path):
        assert call_model() == answer
