"""Replay returns the responses in a log in place of live calls."""

import asyncio
import contextlib
import json

import anthropic
import openai
import pytest
import requests
from google import genai
from hypothesis import given
from hypothesis import strategies as st

import relay
from relay._providers.synthesis import split_into_chunks
from tests import provider as mock_provider
from tests.instrumentation.test_clients import CLIENTS, REQUEST, make_bedrock_client, post_json
from tests.instrumentation.test_sdks import (
    EACH_API,
    SYNC_AND_ASYNC,
    await_if_needed,
    consume_stream,
    enter_context,
    make_resource_and_request,
)
from tests.providers.test_lossless import assemble_stream
from tests.support import make_response, make_user_message, record_llm_call


@pytest.fixture
def record_log(log_path, provider):
    @contextlib.contextmanager
    def record_calls():
        with relay.instrument(), relay.JsonlSink(log_path):
            yield
        provider.requests.clear()

    return record_calls


def create_completion(text="Hi", **options):
    completion = openai.OpenAI().chat.completions.create(
        model="gpt-4.1", messages=[make_user_message(text)], **options
    )
    return completion.id


@EACH_API
@SYNC_AND_ASYNC
async def test_sdk_objects_and_stream_helpers_replay_identically(
    record_log, log_path, provider, api, is_async
):
    async def run_calls():
        resource, request = make_resource_and_request(api, is_async, "Hi")
        response = await await_if_needed(resource.create(**request))
        async with enter_context(resource.stream(**request)) as stream:
            await consume_stream(stream)
            final_name = {"chat": "completion", "responses": "response", "anthropic": "message"}[
                api
            ]
            streamed = await await_if_needed(getattr(stream, f"get_final_{final_name}")())
        return response, streamed.id, streamed.usage, mock_provider.ANSWER in repr(streamed)

    with record_log():
        live = await run_calls()
    with relay.replay(log_path):
        assert await run_calls() == live
    assert not provider.requests


@pytest.mark.parametrize("client", CLIENTS)
async def test_each_client_is_replayed(record_log, log_path, provider, client):
    url = f"{provider.url}/v1/chat/completions"
    with record_log():
        live = await post_json(client, url, REQUEST)
    with relay.replay(log_path):
        assert json.loads(await post_json(client, url, REQUEST)) == json.loads(live)
    assert not provider.requests


def test_gemini_and_bedrock_streams_are_replayed(record_log, log_path, provider):
    def stream_gemini():
        chunks = (client := genai.Client()).models.generate_content_stream(model="m", contents="Hi")
        return "".join(chunk.text or "" for chunk in chunks if client)

    request = {"messages": [make_user_message([{"text": "Hi"}])]}
    with record_log():
        live = stream_gemini()
        with relay.llm("b", request) as call:
            call.output = mock_provider.build_converse_reply("b", [])[0]
    with relay.replay(log_path):
        events = list(
            make_bedrock_client(provider.url).converse_stream(modelId="b", **request)["stream"]
        )
        assert stream_gemini() == live
    assert assemble_stream(events) == call.output
    with pytest.raises(relay.ReplayError), relay.replay(log_path):
        make_bedrock_client(provider.url).converse(modelId="other", **request)


@given(
    st.sampled_from(["chat", "responses", "messages", "gemini", "converse"]),
    st.text(min_size=1),
    st.lists(st.dictionaries(st.text(), st.text() | st.integers(0, 9), max_size=2), max_size=3),
)
def test_a_rebuilt_stream_assembles_to_the_response(protocol, text, arguments):
    calls = [(f"c{n}", "t", call_arguments) for n, call_arguments in enumerate(arguments)]
    response = getattr(mock_provider, f"build_{protocol}_reply")("m", calls, text)[0]
    assert assemble_stream(split_into_chunks(response)) == response


async def test_calls_match_in_any_order_and_repeats_match_in_recorded_order(record_log, log_path):
    with record_log():
        live = [create_completion(text) for text in ("a", "b", "a", "c")]
    with relay.replay(log_path):
        c, b = await asyncio.gather(
            asyncio.to_thread(create_completion, "c"), asyncio.to_thread(create_completion, "b")
        )
        assert [create_completion("a"), b, create_completion("a"), c] == live


def test_recorded_errors_are_replayed(record_log, log_path, provider):
    def run_calls():
        with pytest.raises(anthropic.AuthenticationError, match="Incorrect API key"):
            anthropic.Anthropic().messages.create(
                model="m", max_tokens=1, messages=[make_user_message("refuse")]
            )
        return create_completion("flaky")

    with record_log():
        live = run_calls()
    with relay.replay(log_path):
        assert run_calls() == live
    assert not provider.requests


def test_credentials_and_ignored_patterns_may_differ(record_log, log_path, monkeypatch):
    with record_log():
        live = create_completion("On 2027-01-02, DB_PASSWORD=first-Pass1 failed")
    monkeypatch.delenv("OPENAI_API_KEY")
    with relay.replay(log_path, ignore=r"\d{4}-\d\d-\d\d"):
        assert create_completion("On 2031-05-06, DB_PASSWORD=x failed") == live


def test_a_miss_shows_the_difference_and_fails_the_block_even_if_swallowed(
    record_log, log_path, provider
):
    with record_log():
        create_completion("Weather in Paris today?")
    with pytest.raises(relay.ReplayError, match=r"in \[-Paris-\]\{\+Rome\+\} today"):
        with relay.replay(log_path), contextlib.suppress(Exception):
            create_completion("Weather in Rome today?")
    with pytest.raises(relay.ReplayError, match="temperature"), relay.replay(log_path):
        create_completion("Weather in Paris today?", temperature=0)
    assert not provider.requests


def test_on_miss_live_sends_only_unmatched_calls_and_counts_only_their_cost(
    record_log, log_path, provider, captured_events
):
    with record_log():
        live = create_completion("a")
    with relay.replay(log_path, on_miss="live"), relay.agent("again"):
        assert create_completion("a") == live
        create_completion("new")
    assert [request["messages"] for request in provider.requests] == [[make_user_message("new")]]
    first, replayed = captured_events.runs
    assert replayed.totals.cost == first.totals.cost
    assert [span.is_answered for span in replayed.spans[0].children] == [True, False]


@pytest.mark.parametrize("tools", [False, True])
def test_decorated_models_and_tools_are_replayed(record_log, log_path, tools):
    executed_calls = []

    @relay.llm
    def local(model, messages):
        executed_calls.append("local")
        return make_response("Hello")

    @relay.llm
    def through_sdk(model, messages):
        return openai.OpenAI().chat.completions.create(model=model, messages=messages, seed=1)

    @relay.tool(exclude=["connection"])
    def look_up(key, connection):
        executed_calls.append("look_up")
        return {"a": 1}[key]

    def run_calls():
        with pytest.raises(KeyError):
            look_up("b", object())
        return (
            local("m", [make_user_message("Hi")]),
            through_sdk("m", [make_user_message("Hey")]),
            look_up("a", object()),
        )

    with record_log():
        live = run_calls()
    executed_calls.clear()
    with relay.replay(log_path, tools=tools):
        assert run_calls() == live
    assert executed_calls == ([] if tools else ["look_up"] * 2)


def test_a_nemo_relay_log_is_replayed(samples_directory, provider):
    path = samples_directory / "nemo-relay/chat_no_codec.atof.jsonl"
    first = next(span for span in next(relay.runs(path)).walk() if span.category == "llm")
    with relay.replay(path):
        assert openai.OpenAI().chat.completions.create(**first.input).id == first.output["id"]


PROGRAM = """
import sys, openai
messages = [{"role": "user", "content": sys.argv[1]}]
print(openai.OpenAI().chat.completions.create(model="m", messages=messages).id)
"""


@pytest.mark.stress
def test_the_command_replays_an_unchanged_program(run_cli, tmp_path, provider):
    (tmp_path / "job.py").write_text(PROGRAM)
    live = run_cli("run", "job.py", "Hi")
    assert run_cli("run", "--replay", ".relay", "-o", "again.jsonl", "job.py", "Hi") == live
    assert run_cli("diff", ".relay", "again.jsonl") == ("", "")
    assert "[-Hi-]{+Bye+}" in run_cli("run", "--replay", ".relay", "job.py", "Bye", status=1)[1]
    assert len(provider.requests) == 1


@pytest.mark.stress
def test_the_pytest_marker_records_and_replays(pytester, provider):
    pytester.makepyfile(
        test_agent="""
        import contextlib, os, openai, pytest
        @pytest.mark.relay
        @pytest.mark.asyncio
        @pytest.mark.parametrize("text", ["a/b", "a b"])
        async def test_call(text):
            text += os.getenv("MORE", "")
            with contextlib.suppress(Exception):
                await openai.AsyncOpenAI().responses.create(model="m", input=text)
    """
    )

    def run_pytest(*options, **outcomes):
        result = pytester.runpytest_subprocess(*options)
        result.assert_outcomes(**outcomes)
        return result.stdout.str()

    def read_first_lines():
        return sorted(path.read_text().splitlines()[0] for path in pytester.path.rglob("*.jsonl"))

    assert "pytest --relay-record 'test_agent.py::test_call[a b]'" in run_pytest(errors=2)
    run_pytest("--relay-record", passed=2)
    first = read_first_lines()
    run_pytest("--relay-record", passed=2)
    assert read_first_lines() == first and len(first) == 2
    run_pytest("-n2", passed=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MORE", "!")
        assert "ReplayError" in run_pytest(failed=2)
    assert len(provider.requests) == 4


@pytest.mark.stress
def test_a_recording_that_fails_keeps_the_old_one_and_an_empty_one_replays(pytester, provider):
    pytester.makepyfile("""
        import os, openai, pytest, relay
        pytestmark = pytest.mark.relay
        relay.configure(sample=0)
        def test_asks():
            assert not os.getenv("BROKEN")
            openai.OpenAI().responses.create(model="m", input="Hi")
        def test_asks_nothing(): pass
    """)
    run_pytest = pytester.runpytest_subprocess
    run_pytest("--relay-record").assert_outcomes(passed=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BROKEN", "1")
        run_pytest("--relay-record").assert_outcomes(passed=1, failed=1)
    run_pytest().assert_outcomes(passed=2)
    assert len(provider.requests) == 1


def test_diff_shows_the_first_divergence(run_cli, tmp_path, quickstart):
    def record_run(name, city, *tools):
        with relay.JsonlSink(tmp_path / name), relay.agent("a"):
            messages = [
                make_user_message("Where?"),
                record_llm_call("Where?", make_response("Let me see.")),
                make_user_message("Well?"),
            ]
            record_llm_call(
                messages,
                make_response(
                    f"Go to {city} now.", *((tool_name, tool_name, {}) for tool_name in tools)
                ),
            )

    record_run("a", "Oslo", "book")
    record_run("b", "Rome", "pack")
    stdout = run_cli("diff", "a", "b", status=1)[0]
    assert "diverge after 3 steps" in stdout and "Go to [-Oslo-]{+Rome+} now." in stdout
    assert (
        "- call: book {}" in stdout
        and "+ call: pack {}" in stdout
        and "tokens in: 200 → 200" in stdout
    )
    assert (
        run_cli("diff", *(quickstart[0] / f"quickstart.{suffix}" for suffix in ("jsonl", "json")))[
            0
        ]
        == ""
    )


def test_embeddings_replay_if_their_vectors_were_kept(record_log, log_path, provider):
    def create_embeddings():
        return openai.OpenAI().embeddings.create(model="text-embedding-3-small", input="Hi").data

    with record_log():
        create_embeddings()
    with pytest.raises(relay.ReplayError, match="vectors=True"), relay.replay(log_path):
        create_embeddings()
    log_path.unlink()
    relay.configure(vectors=True)
    try:
        with record_log():
            vectors = create_embeddings()
    finally:
        relay.configure(vectors=False)
    with relay.replay(log_path):
        assert create_embeddings() == vectors
    assert not provider.requests


@pytest.mark.parametrize(
    "dumps", [json.dumps, lambda body: json.dumps(body).replace("]!", r"\u005d!")]
)
def test_a_long_conversation_from_any_encoder_is_recorded_and_replayed(
    record_log, log_path, provider, dumps
):
    def run_conversation():
        messages, ids = [], []
        for turn in range(6):
            messages.append(make_user_message(f"é [{turn}]! " * 1000))
            body = dumps({"model": "gpt-4.1", "messages": messages, "stop": [str(turn)]})
            ids.append(requests.post(f"{provider.url}/v1/chat/completions", body).json()["id"])
        return ids, messages

    with record_log():
        ids, messages = run_conversation()
    [run] = relay.runs(log_path)
    assert [span.input["messages"] for span in run.spans] == [messages[: n + 1] for n in range(6)]
    assert [span.input["stop"] for span in run.spans] == [[str(turn)] for turn in range(6)]
    with relay.replay(log_path):
        assert run_conversation()[0] == ids
    assert not provider.requests
