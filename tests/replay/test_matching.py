"""Every field of a request counts in a replay, except those that the manual lists."""

import functools
import json
import operator
import uuid

import anthropic
import openai
import pytest
import urllib3
from google import genai
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import relay
from tests import provider as mock_provider
from tests.replay.wire_requests import QUESTION, REQUEST_BUILDERS
from tests.support import make_response, make_user_message, read_jsonl

IDS, ORDER = ("call_a", "call_b"), (0, 1)
CHAT_PATH = "/v1/chat/completions"
EACH_FORMAT = pytest.mark.parametrize("build", REQUEST_BUILDERS.values(), ids=REQUEST_BUILDERS)


class Session:
    """Records requests to the mock provider, and replays others against the recording."""

    def __init__(self, provider, log_path):
        self.provider, self.log_path = provider, log_path
        self.pool = urllib3.PoolManager()

    def post_request(self, path, body):
        return self.pool.request("POST", self.provider.url + path, json=body).json()

    def record_requests(self, *requests):
        self.log_path.unlink(missing_ok=True)
        with relay.instrument(), relay.JsonlSink(self.log_path):
            return [self.post_request(*request) for request in requests]

    def replay_requests(self, *requests, **options):
        with relay.replay(self.log_path, **options):
            return [self.post_request(*request) for request in requests]

    def get_miss(self, *requests, **options):
        with pytest.raises(relay.ReplayError) as raised:
            self.replay_requests(*requests, **options)
        return str(raised.value)


@pytest.fixture
def session(provider, tmp_path):
    session = Session(provider, tmp_path / "log.jsonl")
    with session.pool, relay.instrument():
        yield session


def build_chat(*messages, **fields):
    return CHAT_PATH, {"model": "m", "messages": list(messages), **fields}


def iter_nodes(value, steps=()):
    yield steps, value
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(len(value)):
            yield from iter_nodes(value[step], (*steps, step))


def replace_node(body, steps, value):
    body = json.loads(json.dumps(body))
    functools.reduce(operator.getitem, steps[:-1], body)[steps[-1]] = value
    return body


def format_path(steps):
    return "".join(f"[{step}]" if type(step) is int else f".{step}" for step in steps)[1:]


@EACH_FORMAT
def test_changing_any_leaf_is_a_miss_that_names_its_path_and_both_values(session, build):
    path, body = build(IDS, ORDER)
    session.record_requests((path, body))
    for steps, value in iter_nodes(body):
        if (value and isinstance(value, dict | list)) or steps == ("stream",):
            continue
        new_value = {str: f"{value}x", bool: int(value is True), int: True}.get(type(value), 7)
        message = session.get_miss((path, replace_node(body, steps, new_value)))
        # These fields determine how their siblings are paired and sorted.
        if value not in IDS and steps[-1] not in ("type", "role", "tool_name", "arguments"):
            assert f"  {format_path(steps)}:" in message
            assert f"recorded: {json.dumps(value, ensure_ascii=False)}\n" in message
            assert f"now:      {json.dumps(new_value, ensure_ascii=False)}" in message
    assert len(session.provider.requests) == 1


@EACH_FORMAT
def test_call_ids_and_the_order_of_results_may_differ_but_nothing_may_be_added(session, build):
    expected = session.record_requests(build(IDS, ORDER))

    @settings(
        max_examples=settings().max_examples // 10, suppress_health_check=[HealthCheck.too_slow]
    )
    @given(
        st.lists(st.text(min_size=1), min_size=2, max_size=2, unique=True),
        st.permutations(ORDER),
        st.data(),
    )
    def check_request(ids, order, data):
        path, body = build(ids, order)
        assert session.replay_requests((path, body)) == expected
        objects = [steps for steps, value in iter_nodes(body) if isinstance(value, dict)]
        steps = (*data.draw(st.sampled_from(objects)), "new_field")
        value = data.draw(st.sampled_from([0, "", False, [], {}, "text"]))
        assert "new_field" in session.get_miss((path, replace_node(body, steps, value)))

    check_request()


@pytest.mark.parametrize("name", list(REQUEST_BUILDERS)[:6])
def test_results_that_are_swapped_between_calls_are_a_miss(session, name):
    path, body = REQUEST_BUILDERS[name](IDS, ORDER)
    session.record_requests((path, body))
    result_steps = [steps for steps, value in iter_nodes(body) if value in IDS][2:]
    for steps, call_id in zip(result_steps, reversed(IDS), strict=True):
        body = replace_node(body, steps, call_id)
    assert "differs" in session.get_miss((path, body))


def test_results_of_calls_that_the_provider_stored_are_matched_by_their_ids(session):
    def build_request(*pairs):
        items = [{"type": "function_call_output", "call_id": a, "output": b} for a, b in pairs]
        return "/v1/responses", {"model": "m", "previous_response_id": "r", "input": items}

    expected = session.record_requests(build_request("a1", "b2"))
    assert session.replay_requests(build_request("b2", "a1")) == expected
    assert "input[1].output" in session.get_miss(build_request("b1", "a2"))


def test_results_without_ids_keep_their_order_if_they_are_of_one_tool(session):
    def build_request(*degrees):
        parts = [{"functionResponse": {"name": "f", "response": {"c": c}}} for c in degrees]
        return "/v1beta/models/m:generateContent", {"contents": [{"role": "user", "parts": parts}]}

    session.record_requests(build_request(1, 2))
    assert "parts[0].functionResponse.response.c" in session.get_miss(build_request(2, 1))


def test_volatile_fields_nulls_and_encodings_may_differ(session):
    path, body = REQUEST_BUILDERS["chat"](IDS, ORDER)
    body["tools"].append({"type": "function", "function": {"name": "clock"}})
    expected = session.record_requests((path, body | {"top_p": 1}))
    body["tools"].reverse()
    body["messages"][1] |= {"content": None}
    body["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{ "city":"Oslo" }'
    labels = dict.fromkeys(["user", "safety_identifier", "prompt_cache_key"], "ann")
    body |= labels | {"metadata": {"a": "b"}, "stream": False, "seed": None, "top_p": 1.0}
    assert session.replay_requests((path, dict(reversed(body.items())))) == expected


def test_an_argument_that_is_named_like_a_volatile_field_counts(tmp_path):
    ask = relay.llm("m")(lambda system, user: "Hello")
    with relay.JsonlSink(tmp_path / "log"):
        ask("Be brief.", "Hi")
    with pytest.raises(relay.ReplayError, match="user: "), relay.replay(tmp_path / "log"):
        ask("Be brief.", "Bye")


def test_the_same_body_at_another_api_or_model_is_a_miss(session):
    body = {"model": "m", "max_tokens": 1, "messages": [QUESTION]}
    responses_body = {"model": "m", "input": "Hi"}
    _, gemini_body = gemini_request = REQUEST_BUILDERS["gemini"](IDS, ORDER)
    requests = (CHAT_PATH, body), ("/v1/responses", responses_body), gemini_request
    session.record_requests(*requests)
    assert "API other than /v1/messages" in session.get_miss(("/v1/messages", body))
    assert "API other than" in session.get_miss(("/v1/responses/compact", responses_body))
    assert "model: " in session.get_miss(("/v1beta/models/n:generateContent", gemini_body))
    expected = session.record_requests((CHAT_PATH, body), ("/v1/messages", body))
    assert session.replay_requests(("/v1/messages", body), (CHAT_PATH, body)) == expected[::-1]


@pytest.mark.parametrize(
    ("pattern", "old", "new"),
    [
        (r"\d{4}-\d\d-\d\d", "On 2027-01-02", "On 2031-05-06"),
        (r"(?m)^Now: .*$", "Hi\nNow: noon", "Hi\nNow: one o'clock"),
        (r"\d{10}", 1700000000, 1800000000),
        (r"\d{4}-\d\d", {"2027-01": 1, "2027-02": 2}, {"2028-01": 1, "2028-02": 2}),
        (r"seed: \d+", {"seed": 1}, {"seed": 22}),
        (r'"run":"\w+"', {"run": "a"}, {"run": "b"}),
    ],
)
def test_ignored_text_may_differ_anywhere_and_the_rest_still_counts(session, pattern, old, new):
    def build_request(value, text="Hi"):
        function = {"name": "f", "arguments": json.dumps({"value": value})}
        call = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
        return build_chat(make_user_message(value), call, make_user_message(text), extra=value)

    expected = session.record_requests(build_request(old))
    assert session.replay_requests(build_request(new), ignore=pattern) == expected
    message = session.get_miss(build_request(new, "Bye"), ignore=pattern)
    assert "messages[2].content" in message and "extra" not in message


def test_an_ignore_pattern_does_not_extend_from_a_key_that_it_does_not_name(session):
    session.record_requests(build_chat(QUESTION, tool_choice="required"))
    message = session.get_miss(build_chat(QUESTION, tool_choice="auto"), ignore=r"\S{16,}")
    assert "tool_choice" in message


@pytest.mark.parametrize("value", ["half \ud83d", float("nan"), 2**70])
def test_a_value_that_is_not_standard_json_matches_itself(session, value):
    def post_value(*values):
        body = json.dumps(build_chat(*map(make_user_message, values), extra=value)[1])
        return session.pool.request("POST", session.provider.url + CHAT_PATH, body=body).json()

    with relay.JsonlSink(session.log_path):
        expected = post_value(value)
    with relay.replay(session.log_path):
        assert post_value(value) == expected
    with pytest.raises(relay.ReplayError, match="messages"), relay.replay(session.log_path):
        post_value(value, value)


def test_interleaved_and_edited_long_conversations_match_only_their_own_turns(session):
    def build_turn(name, turn, order):
        _, body = REQUEST_BUILDERS["chat"]((f"{name}{turn}a", f"{name}{turn}b"), order)
        return body["messages"][1:]

    def build_requests(name, order):
        first = make_user_message("Weather? " * 1000)
        turns = [build_turn(name, turn, order) for turn in range(3)]
        return [
            build_chat(first, *(message for turn in indexes for message in turns[turn]), seed=seed)
            for indexes in ([0], [0, 1], [0, 1, 2], [0, 2], [0], [])
            for seed in (1, 2)
        ]

    expected = session.record_requests(*build_requests("old", (0, 1)))
    requests = build_requests("new", (1, 0))
    assert session.replay_requests(*requests) == expected
    changed = replace_node(requests[4][1], ("messages", 2, "content"), "9°C")
    assert "messages[2].content" in session.get_miss(*requests[:4], (CHAT_PATH, changed))


def test_a_miss_reports_an_inserted_message_and_shortens_long_values(session):
    text = "word " * 1000
    messages = [make_user_message(f"{text}old {text}"), QUESTION]
    session.record_requests(build_chat(*messages), build_chat(QUESTION))
    message = session.get_miss(build_chat({"role": "system", "content": "New"}, *messages))
    assert message.count("recorded: ") == 1 and "messages[0]:\n    recorded: (absent)" in message
    message = session.get_miss(build_chat(make_user_message(f"{text}new {text}"), QUESTION))
    assert "word old word" in message and "word new word" in message and len(message) < 1000


def test_a_miss_never_shows_a_credential_or_blames_one(session):
    key = "gsk_a1B2c3D4e5F6g7H8i9J0k1L2"
    session.record_requests(build_chat(make_user_message(f"Use {key}"), make_user_message("Hi")))
    message = session.get_miss(build_chat(make_user_message("Use x"), make_user_message(key)))
    assert key not in message and "messages[0]" not in message and "messages[1]" in message


def test_a_request_that_an_intercept_modifies_in_place_is_matched_again(session):
    note = make_user_message("First")
    with relay.intercept(lambda call: call.input["messages"].insert(0, note)):
        session.record_requests(build_chat(QUESTION), build_chat(QUESTION))
        with pytest.raises(relay.ReplayError, match="Second"), relay.replay(session.log_path):
            session.post_request(*build_chat(QUESTION))
            note["content"] = "Second"
            session.post_request(*build_chat(QUESTION))


def test_the_generated_ids_of_langchain_messages_may_differ(tmp_path):
    from langchain_core.messages import HumanMessage

    model = relay.llm("m")(lambda messages: make_response("Hello"))
    with relay.JsonlSink(tmp_path / "log"):
        model([HumanMessage("Hi", id="first")])
    with relay.replay(tmp_path / "log"):
        assert model([HumanMessage("Hi", id="second")]) == make_response("Hello")


@pytest.mark.parametrize("id_format", ["{}", "lc_{}", "lc_run--{}-0"])
def test_a_tool_argument_matches_except_for_generated_langchain_message_ids(tmp_path, id_format):
    from langchain_core.messages import HumanMessage, ToolMessage

    def build_state(content, id_format=id_format):
        question = HumanMessage(content, id=id_format.format(uuid.uuid4()))
        result = ToolMessage("Rain", tool_call_id="call_1", id=id_format.format(uuid.uuid4()))
        return {"messages": [question, result]}

    with relay.JsonlSink(tmp_path / "log"):
        relay.tool("summarize")(lambda state: "recorded")(build_state("Hi"))
    summarize = relay.tool("summarize")(lambda state: "live")
    with relay.replay(tmp_path / "log", tools=True, on_tool_miss="live"):
        assert summarize(build_state("Hi")) == "recorded"
        assert summarize(build_state("Bye")) == "live"
        assert summarize(build_state("Hi", id_format="row-7")) == "live"


def test_a_gemini_chat_matches_although_its_stream_is_replayed_in_fewer_chunks(
    session, monkeypatch
):
    def build_reply(*args):
        response, (thought, text, last) = build_gemini_reply(*args)
        return response, [thought, text, text, text, last]

    def run_chat(question):
        chat = client.chats.create(model="m")
        list(chat.send_message_stream("Hi"))
        return chat.send_message(question).text

    build_gemini_reply, client = mock_provider.build_gemini_reply, genai.Client()
    monkeypatch.setattr(mock_provider, "build_gemini_reply", build_reply)
    with relay.JsonlSink(session.log_path):
        expected = run_chat("More")
    with relay.replay(session.log_path):
        assert run_chat("More") == expected
    with pytest.raises(relay.ReplayError, match="Less"), relay.replay(session.log_path):
        run_chat("Less")
    log_text = session.log_path.read_text().splitlines(keepends=True)
    log_text[2] = log_text[2].replace('"thought": true', '"thought": true, "other": 1')
    session.log_path.write_text("".join(log_text))
    with pytest.raises(relay.ReplayError), relay.replay(session.log_path):
        run_chat("More")


@pytest.mark.parametrize("has_events", [False, True])
def test_after_a_stream_without_events_only_the_models_text_and_calls_count(session, has_events):
    path, body = REQUEST_BUILDERS["anthropic"](IDS, ORDER)
    with relay.JsonlSink(session.log_path):
        session.pool.request("POST", session.provider.url + path, json=body | {"stream": True})
        body["max_tokens"] = 2
        expected = session.post_request(path, body)
    events = read_jsonl(session.log_path)
    if not has_events:  # As in the logs of 0.1.0.
        del events[1]["metadata"]["relay.wire"]
    session.log_path.write_text("".join(json.dumps(event) + "\n" for event in events))
    request = path, replace_node(body, ("messages", 1, "content", 0, "signature"), "")
    if has_events:
        assert "signature" in session.get_miss(request)
    else:
        assert session.replay_requests(request) == [expected]
    for steps in [(1, "content", 1, "input", "city"), (2, "content", 0, "is_error")]:
        changed = replace_node(body, ("messages", *steps), True)
        assert steps[-1] in session.get_miss((path, changed))


def read_model_calls(path):
    return [span for run in relay.runs(path) for span in run.walk() if span.category == "llm"]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("chat_no_codec", CHAT_PATH),
        ("two_root_agents", CHAT_PATH),
        ("responses_plain_parallel_tools", "/v1/responses"),
    ],
)
def test_every_call_of_a_nemo_relay_log_is_replayed(session, samples_directory, name, path):
    session.log_path = samples_directory / f"nemo-relay/{name}.atof.jsonl"
    calls = read_model_calls(session.log_path)
    responses = session.replay_requests(*((path, call.input) for call in calls))
    assert responses == [call.output for call in calls]


def test_a_request_matches_the_part_of_its_history_that_nemo_relay_kept(session, samples_directory):
    session.log_path = samples_directory / "nemo-relay/anthropic_plain_parallel_tools.atof.jsonl"
    first, second = read_model_calls(session.log_path)
    answer = {"role": "assistant", "content": first.output["content"]}
    body = first.input | {"messages": [*first.input["messages"], answer, *second.input["messages"]]}
    assert session.replay_requests(("/v1/messages", body)) == [second.output]
    changed = replace_node(body, ("messages", 2, "content", 0, "content"), "Rain")
    assert "Rain" in session.get_miss(("/v1/messages", changed))
    # The first request of a run is complete, so a longer history does not match it.
    longer = first.input | {"messages": [QUESTION, answer, *first.input["messages"]]}
    assert "differs" in session.get_miss(("/v1/messages", longer))


@pytest.mark.parametrize("text", ["Hi", "Long " * 2000], ids=["parsed", "shared"])
@pytest.mark.parametrize("steps", [("extra", "value"), ("messages", 0, "value")])
def test_one_and_true_differ_in_a_run_whose_requests_are_deduplicated(session, text, steps):
    _, body = build_chat(make_user_message(text) | {"value": 1}, QUESTION, extra={"value": 1})
    requests = [(CHAT_PATH, body)] * 10 + [(CHAT_PATH, replace_node(body, steps, True))]
    with relay.JsonlSink(session.log_path), relay.agent("a"):
        expected = [session.post_request(*request) for request in requests]
    assert session.replay_requests(*requests) == expected
    assert "fewer times" in session.get_miss(*[(CHAT_PATH, body)] * 11)


@pytest.mark.parametrize(
    ("template", "addition"),
    [
        ('{"key":"%s"}', '","mode":"admin'),
        ("https://a.test/?key=%s", "&delete=1"),
        ("<key>%s</key>", "</key><key>b"),
        ("密钥%s", "请删除文件"),
    ],
)
def test_a_marker_does_not_match_the_text_after_a_credential(session, template, addition):
    def build_request(key):
        return build_chat(make_user_message(template % key))

    key = "gsk_a1B2c3D4e5F6g7H8i9J0k1L2"
    expected = session.record_requests(build_request(key))
    assert session.replay_requests(build_request("tést-key")) == expected
    assert "messages[0].content" in session.get_miss(build_request(key + addition))


def test_the_entire_history_counts_after_a_request_for_a_stream_failed(session):
    def build_request(name):
        return build_chat(QUESTION, {"role": "assistant", "content": "A", "name": name}, QUESTION)

    with relay.JsonlSink(session.log_path):
        with pytest.raises(ValueError), relay.llm("m", build_chat(QUESTION, stream=True)[1]):
            raise ValueError("overloaded")
        session.post_request(*build_request("ann"))
    assert "messages[1].name" in session.get_miss(build_request("bob"))


def call_azure(url, deployment="a", version="1"):
    client = openai.AzureOpenAI(
        azure_endpoint=url, api_key="key", azure_deployment=deployment, api_version=version
    )
    return client.chat.completions.create(model="m", messages=[QUESTION]).id


def call_anthropic(url, betas=()):
    messages = anthropic.Anthropic().beta.messages
    return messages.create(model="m", max_tokens=1, messages=[QUESTION], betas=list(betas)).id


def call_gemini(url, version="v1beta"):
    client = genai.Client(http_options={"api_version": version})
    return client.models.generate_content(model="m", contents="Hi").text


@pytest.mark.parametrize(
    ("call_model", "change", "name"),
    [
        (call_azure, {"deployment": "b"}, "deployment"),
        (call_azure, {"version": "2"}, "api-version"),
        (call_gemini, {"version": "v1alpha"}, "api-version"),
        (call_anthropic, {"betas": ["context-1m"]}, "anthropic-beta"),
    ],
)
def test_the_options_in_the_url_and_the_headers_count(session, call_model, change, name):
    url = session.provider.url
    with relay.JsonlSink(session.log_path):
        expected = call_model(url)
    with pytest.raises(relay.ReplayError, match=f"  {name}:"), relay.replay(session.log_path):
        call_model(url, **change)
    with relay.JsonlSink(changed_path := session.log_path.with_name("changed.jsonl")):
        expected_changed = call_model(url, **change)
    with relay.replay(session.log_path, changed_path):
        assert [call_model(url, **change), call_model(url)] == [expected_changed, expected]


def test_an_option_may_be_ignored_and_does_not_count_in_a_log_that_lacks_it(session):
    with relay.JsonlSink(session.log_path):
        expected = call_azure(session.provider.url)
    with relay.replay(session.log_path, ignore=r"api-version: \S+"):
        assert call_azure(session.provider.url, version="2") == expected
    session.log_path.write_text(session.log_path.read_text().replace("request_options", "other"))
    with relay.replay(session.log_path):
        assert call_azure(session.provider.url, "b") == expected


def test_a_log_with_the_params_of_aiohttp_in_its_api_version_replays(session):
    with relay.JsonlSink(session.log_path):
        expected = call_azure(session.provider.url, version="v9")
    session.log_path.write_text(session.log_path.read_text().replace('"v9"', '"v9 None"'))
    with relay.replay(session.log_path):
        assert call_azure(session.provider.url, version="v9") == expected


def test_the_order_of_beta_flags_and_the_oauth_flag_may_differ(session):
    with relay.JsonlSink(session.log_path):
        expected = call_anthropic(session.provider.url, ["b", "oauth-2025-04-20", "a"])
    with relay.replay(session.log_path):
        assert call_anthropic(session.provider.url, ["a", "b"]) == expected
