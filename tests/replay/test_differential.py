"""A program observes the same things against a provider and against its recording."""

import asyncio
import base64
import contextlib
import functools
import gc
import itertools
import json
import random
import socket
import threading
import urllib.request
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import aiohttp
import anthropic
import boto3
import botocore.config
import httpx
import httpx2
import ollama
import openai
import pytest
import requests
from google import genai
from websockets.sync.server import serve

import relay
from tests import provider
from tests.replay.scripted_server import (
    NO_RESPONSE,
    Reply,
    ScriptedServer,
    encode_aws_events,
    encode_json,
    encode_json_lines,
    encode_sse,
)

MESSAGES = [{"role": "user", "content": "Hi"}]
REQUEST = {"model": "m", "messages": MESSAGES}
CALLS = [("a", "weather", {"city": "Oslo"}), ("b", "weather", {"city": "Tromsø"})]
ERROR = {"code": 503, "message": "Overloaded", "type": "overloaded_error"}
TEXT_KEYS = {"content", "text", "delta", "thinking", "arguments", "partial_json", "input"}
# These differ between consecutive deltas, or hold the headers that are not recorded.
IGNORED_KEYS = {"sequence_number", "sdk_http_response", "HTTPHeaders"}


@pytest.fixture(scope="module")
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def compare_runs(server, tmp_path):
    """A function that records and replays a program, and returns what both runs observed."""

    def run_twice(program, *replies):
        server.replies[:], server.requests[:] = replies, []
        with relay.instrument(), relay.JsonlSink(log_path := tmp_path / "log.jsonl"):
            expected = observe_program(program)
        request_count = len(server.requests)
        with relay.replay(log_path):
            assert observe_program(program) == expected
        assert len(server.requests) == request_count
        log_path.unlink()
        return expected

    return run_twice


def observe_program(program):
    """Return the values that `program` yields, with deltas merged, and then its exception."""
    values, outcome = [], None
    try:
        for value in program():
            values.append(
                value.model_dump(warnings=False) if hasattr(value, "model_dump") else value
            )
    except Exception as error:
        details = map(vars(error).get, ("status_code", "status", "code", "body"))
        outcome = type(error), *details
    shapes_and_texts = [(remove_text(value, texts := []), "".join(texts)) for value in values]
    return [
        (shape, "".join(text for _, text in group))
        for shape, group in itertools.groupby(shapes_and_texts, lambda pair: pair[0])
    ], outcome


def remove_text(value, texts, key=None):
    """Return `value` without the fields that deltas append to, and add those to `texts`."""
    if isinstance(value, dict):
        fields = sorted(item for item in value.items() if item[0] not in IGNORED_KEYS)
        return {name: remove_text(item, texts, name) for name, item in fields}
    if isinstance(value, list):
        return [remove_text(item, texts) for item in value]
    return texts.append(value) if isinstance(value, str) and key in TEXT_KEYS else value


@functools.cache
def get_client(name, url):
    """Return a client that makes at most two attempts."""
    match name:
        case "openai":
            return openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=1)
        case "anthropic":
            return anthropic.Anthropic(base_url=url, api_key="-", max_retries=1)
        case "gemini":
            retry_options = {"attempts": 2, "initial_delay": 0.001, "max_delay": 0.001}
            options = {"base_url": url, "retry_options": retry_options}
            return genai.Client(api_key="-", http_options=options)
        case "ollama":
            return ollama.Client(url)
    config = botocore.config.Config(retries={"total_max_attempts": 2})
    keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
    return boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, config=config, **keys)


@pytest.fixture(autouse=True)
def _disable_backoff(monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=lambda seconds: None))
    for package in ("openai", "anthropic"):
        monkeypatch.setattr(f"{package}._base_client.INITIAL_RETRY_DELAY", 0.001)


def call_chat(url, stream):
    return get_client("openai", url).chat.completions.create(**REQUEST, stream=stream)


def call_responses(url, stream):
    return get_client("openai", url).responses.create(model="m", input="Hi", stream=stream)


def call_anthropic(url, stream):
    return get_client("anthropic", url).messages.create(**REQUEST, max_tokens=9, stream=stream)


def call_gemini(url, stream):
    models = get_client("gemini", url).models
    generate = models.generate_content_stream if stream else models.generate_content
    return generate(model="m", contents="Hi")


def call_ollama(url, stream):
    return get_client("ollama", url).chat(**REQUEST, stream=stream)


def call_converse(url, stream):
    client = get_client("bedrock", url)
    request = {"modelId": "m", "messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
    return client.converse_stream(**request)["stream"] if stream else client.converse(**request)


def call_invoke(url, stream):
    client, request = get_client("bedrock", url), {"modelId": "m", "body": json.dumps(REQUEST)}
    if not stream:
        return json.load(client.invoke_model(**request)["body"])
    return decode_chunks(client.invoke_model_with_response_stream(**request)["body"])


def decode_chunks(events):
    with contextlib.closing(events):
        yield from (json.loads(event["chunk"]["bytes"]) for event in events)


def build_ollama_reply(model, calls):
    tool_calls = [{"function": {"name": name, "arguments": value}} for _, name, value in calls]
    last_fields = {"tool_calls": tool_calls} if calls else {}

    def build_chunk(done, **message):
        return {"model": model, "message": {"role": "assistant", **message}, "done": done}

    chunks = [build_chunk(False, content="", thinking=text) for text in ("Let me ", "look.")]
    chunks += [build_chunk(False, content=text) for text in ("It is ", "4°C", ".")]
    response = build_chunk(True, content="It is 4°C.", thinking="Let me look.", **last_fields)
    return response, [*chunks, build_chunk(True, content="", **last_fields)]


def encode_invoke_events(events):
    return encode_aws_events(
        {"chunk": {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}}
        if "type" in event
        else event
        for event in events
    )


class Api(NamedTuple):
    call_model: Callable
    build_reply: Callable
    encode_stream: Callable
    error_event: dict


AWS_ERROR = {"throttlingException": {"message": "Too many tokens"}}
APIS = {
    "chat": Api(call_chat, provider.build_chat_reply, encode_sse, {"error": ERROR}),
    "responses": Api(
        call_responses,
        provider.build_responses_reply,
        encode_sse,
        {"type": "error", "code": "server_error", "message": "Overloaded"},
    ),
    "anthropic": Api(
        call_anthropic, provider.build_messages_reply, encode_sse, {"type": "error", "error": ERROR}
    ),
    "gemini": Api(call_gemini, provider.build_gemini_reply, encode_sse, {"error": ERROR}),
    "converse": Api(call_converse, provider.build_converse_reply, encode_aws_events, AWS_ERROR),
    "invoke": Api(call_invoke, provider.build_messages_reply, encode_invoke_events, AWS_ERROR),
    "ollama": Api(call_ollama, build_ollama_reply, encode_json_lines, {"error": "Overloaded"}),
}


def create_program(api, url, stream):
    return lambda: api.call_model(url, True) if stream else [api.call_model(url, False)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
def test_responses_errors_and_retries_are_the_same(compare_runs, server, api, stream):
    program = create_program(api, server.url, stream)
    for calls in ([], CALLS):
        response, events = api.build_reply("m", calls)
        success = api.encode_stream(events) if stream else encode_json(response)
        values, outcome = compare_runs(program, success)
        assert values and outcome is None

    def build_error(status, headers=frozendict()):
        body = {"error": ERROR | {"code": status}, "message": "Overloaded"}
        return encode_json(body, status, headers)

    throttling_error = build_error(429, {"x-amzn-errortype": "ThrottlingException"})
    for replies in (
        [build_error(400, {"x-amzn-errortype": "ValidationException"})],
        [throttling_error] * 2,
        [Reply([b"<h1>Bad gateway</h1>"], 502, {"content-type": "text/html"})] * 2,
        [NO_RESPONSE] * 2,
    ):
        assert compare_runs(program, *replies)[1]
    for first_reply in (
        throttling_error,
        build_error(429, {"x-should-retry": "false"}),
        build_error(400, {"x-should-retry": "true", "retry-after-ms": "2"}),
        Reply([b'{"id": '], ending="disconnect"),
        Reply([b"<h1>Sign in</h1>"], headers={"content-type": "text/html"}),
    )[: 3 if stream else None]:
        compare_runs(program, first_reply, success)


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
def test_a_stream_that_fails_is_the_same(compare_runs, server, api):
    program, events = create_program(api, server.url, True), api.build_reply("m", [])[1]
    for event_count in (0, 1, len(events) - 1, len(events)):
        reply = api.encode_stream(events[:event_count])
        compare_runs(program, reply)
        assert compare_runs(program, reply._replace(ending="disconnect"))[1]
        compare_runs(program, api.encode_stream([*events[:event_count], api.error_event]))


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
def test_a_program_that_stops_early_gets_the_same_deltas(compare_runs, server, api):
    events = api.build_reply("m", [])[1]
    for event_count in range(1, len(events)):

        def read_events(event_count=event_count):
            with contextlib.closing(api.call_model(server.url, True)) as stream:
                return list(itertools.islice(stream, event_count))

        reply = api.encode_stream(events[: event_count + 1])._replace(ending="stall")
        assert compare_runs(read_events, reply)[1] is None


def test_a_bedrock_stream_that_is_never_closed_is_recorded(compare_runs, server):
    api = APIS["converse"]
    reply = api.encode_stream(api.build_reply("m", [])[1][:2])._replace(ending="stall")
    gc.disable()
    try:
        assert compare_runs(lambda: [next(iter(call_converse(server.url, True)))], reply)[0]
    finally:
        gc.enable()


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
def test_a_refused_connection_is_the_same(compare_runs, api):
    with socket.socket() as bound_socket:  # It does not listen.
        bound_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        assert compare_runs(create_program(api, url, False))[1]


@pytest.mark.parametrize("delay", ["3600", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_a_long_retry_delay_prevents_the_retry(compare_runs, server, delay):
    reply = encode_json({"error": ERROR}, 429, {"retry-after": delay})
    _, outcome = compare_runs(create_program(APIS["chat"], server.url, False), reply)
    assert outcome[0] is openai.RateLimitError


@pytest.mark.parametrize("name", ["chat", "anthropic"])
def test_a_replayed_error_has_its_own_headers_and_no_delay(server, tmp_path, monkeypatch, name):
    def get_retry_headers():
        with pytest.raises((openai.RateLimitError, anthropic.RateLimitError)) as raised:
            APIS[name].call_model(server.url, False)
        return {
            key: value for key, value in raised.value.response.headers.items() if "retry" in key
        }

    delays = []
    monkeypatch.setattr("time.sleep", delays.append)
    server.replies[:] = [encode_json({"error": ERROR}, 429, {"retry-after": "20"})] * 2
    with relay.instrument(), relay.JsonlSink(log_path := tmp_path / "log.jsonl"):
        assert get_retry_headers() == {"retry-after": "20"}
    with relay.replay(log_path):
        assert get_retry_headers() == {"retry-after": "20"}
    assert delays == [20, 0]


def test_unknown_events_and_fields_come_back(compare_runs, server):
    response, events = provider.build_responses_reply("m", [])
    events[1:1] = [
        {"type": "response.reasoning_summary_text.delta", "delta": "Let me look."},
        {"type": "response.future", "note": "/not/a/pointer", "scores": [0.5, 2], "size": 7},
        *({"type": "response.audio.delta", "delta": data} for data in ("YQ==", "Yg==")),
    ]
    events[-1] = {"type": "response.failed", "response": response | {"error": ERROR}}
    values, _ = compare_runs(
        create_program(APIS["responses"], server.url, True), encode_sse(events)
    )
    assert values[2][0]["note"] == "/not/a/pointer"


@pytest.mark.parametrize("seed", range(4))
def test_interleaved_choices_and_tool_calls_keep_their_order(compare_runs, server, seed):
    def build_chunk(index, finish_reason=None, **delta):
        choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
        return {"id": "chat-1", "choices": [choice]}

    def build_call(index, arguments, **fields):
        function = {"arguments": arguments} | ({"name": "f"} if fields else {})
        return build_chunk(2, tool_calls=[{"index": index, "function": function, **fields}])

    generator = random.Random(seed)
    events = [build_call(index, "", id=f"call-{index}") for index in (0, 1)]
    for number in range(100):
        index, text = generator.randrange(2), generator.choice([f"é{number}", f"{number} "])
        choices = build_chunk(index, content=text), build_call(index, text)
        events += generator.choices([*choices, build_chunk(index, reasoning=text)], [9, 9, seed])
    events += [*(build_chunk(index, "stop") for index in range(3)), "[DONE]"]
    program = create_program(APIS["chat"], server.url, True)
    values, _ = compare_runs(program, encode_sse(events))
    assert len(values) > 50


def test_audio_and_log_probabilities_come_back(compare_runs, server):
    def build_chunk(index, **choice):
        return {"id": "chat-1", "choices": [{"index": index, **choice}]}

    events = [
        build_chunk(
            index,
            delta={"audio": {"id": "audio-1", "data": data, "transcript": token}},
            logprobs={"content": [{"token": token, "logprob": -index, "bytes": [ord(token)]}]},
        )
        for data, token in (("YQ==", "a"), ("YmNk", "b"))
        for index in (0, 1)
    ]
    events += [build_chunk(index, delta={}, finish_reason="stop") for index in (0, 1)]
    program = create_program(APIS["chat"], server.url, True)
    assert len(compare_runs(program, encode_sse([*events, "[DONE]"]))[0]) == 6


@pytest.mark.parametrize("style", ["return", "yield", "raise"])
def test_a_decorated_call_is_the_same(compare_runs, server, style):
    def return_stream(messages):
        return call_responses(server.url, True)

    def yield_events(messages):
        yield from return_stream(messages)

    def reject_response(messages):
        raise LookupError(call_responses(server.url, False).output_text)

    function = {"return": return_stream, "yield": yield_events, "raise": reject_response}[style]
    response, events = provider.build_responses_reply("m", CALLS)
    reply = encode_json(response) if style == "raise" else encode_sse(events)
    _, outcome = compare_runs(lambda: relay.llm(function)(MESSAGES), reply)
    assert bool(outcome) == (style == "raise")


@pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")
@pytest.mark.parametrize("name", ["anthropic", "gemini"])
def test_an_async_stream_is_the_same(compare_runs, server, name):
    async def read_events(events):
        if name == "gemini":  # It uses aiohttp.
            client = genai.Client(api_key="-", http_options={"base_url": server.url}).aio
            create_stream = client.models.generate_content_stream(model="m", contents="Hi")
        else:
            client = anthropic.AsyncAnthropic(base_url=server.url, api_key="-")
            create_stream = client.messages.create(**REQUEST, max_tokens=9, stream=True)
        async with client:
            async for event in await create_stream:
                events.append(event)

    def run_program():
        try:
            asyncio.run(read_events(events := []))
        finally:
            yield from events

    events = APIS[name].build_reply("m", CALLS)[1]
    assert compare_runs(run_program, encode_sse(events))[1] is None
    assert compare_runs(run_program, encode_sse([*events[:1], APIS[name].error_event]))[1]


def test_citations_and_signatures_come_back(compare_runs, server):
    events = provider.build_messages_reply("m", [])[1]
    citation = {"type": "char_location", "cited_text": "4°C", "document_index": 0}
    for position, index, delta in [
        (-3, 1, {"type": "citations_delta", "citation": citation}),
        (4, 0, {"type": "signature_delta", "signature": "b3RoZXI="}),
    ]:
        events.insert(position, {"type": "content_block_delta", "index": index, "delta": delta})

    def read_events():
        with get_client("anthropic", server.url).messages.stream(**REQUEST, max_tokens=9) as stream:
            yield from (event.type for event in stream if event.type in ("citation", "signature"))
            yield stream.get_final_message()

    values, _ = compare_runs(read_events, encode_sse(events))
    assert [shape for shape, _ in values[:2]] == ["signature", "citation"]


def test_malformed_streams_are_the_same(compare_runs, server):
    chat_events, gemini_events = (APIS[name].build_reply("m", [])[1] for name in ("chat", "gemini"))
    program = create_program(APIS["chat"], server.url, True)
    assert compare_runs(program, encode_sse([*chat_events[:3], "not JSON"]))[1]
    compare_runs(program, encode_json(provider.build_chat_reply("m", [])[0]))
    unterminated = encode_sse(chat_events)
    unterminated.chunks[-1] = unterminated.chunks[-1].rstrip()
    compare_runs(program, unterminated)
    bare_error = encode_sse(gemini_events[:2])
    bare_error.chunks.append(json.dumps({"error": ERROR}, indent=2).encode())
    assert compare_runs(create_program(APIS["gemini"], server.url, True), bare_error)[1]


@pytest.mark.parametrize("name", ["ollama", "converse", "invoke"])
@pytest.mark.parametrize("index", [1, -1])
def test_a_corrupt_event_fails_the_replay_too(compare_runs, server, name, index):
    api = APIS[name]
    reply = api.encode_stream(api.build_reply("m", [])[1])
    chunk = reply.chunks[index]
    reply.chunks[index] = chunk[:-9] if name == "ollama" else chunk[:-1] + bytes([chunk[-1] ^ 1])
    assert compare_runs(create_program(api, server.url, True), reply)[1]


def test_tool_calls_without_an_index_replay_as_they_arrived(compare_runs, server):
    signature = {"google": {"thought_signature": "c2ln"}}
    calls = [
        {"id": "a", "function": {"name": "search", "arguments": '{"page":'}},
        {"function": {"arguments": "1}"}},
        {"extra_content": signature},
        {"id": "b", "function": {"name": "search", "arguments": '{"page":2}'}},
    ]
    choices = [{"index": 0, "delta": {"tool_calls": [call]}} for call in calls]
    choices.append({"index": 0, "delta": {}, "finish_reason": "tool_calls"})
    events = [*({"id": "chat-1", "choices": [choice]} for choice in choices), "[DONE]"]
    values, error = compare_runs(lambda: call_chat(server.url, True), encode_sse(events))
    assert len(values) == len(choices) and "thought_signature" in repr(values[2]) and not error


def test_hooks_run_for_each_attempt(compare_runs, server):
    def call_with_hooks():
        calls = []
        hooks = {
            "request": [lambda request: calls.append(request.method)],
            "response": [lambda response: calls.append(response.status_code)],
        }
        client = get_client("openai", server.url)
        client = client.with_options(http_client=httpx2.Client(event_hooks=hooks))
        client.chat.completions.create(**REQUEST)
        return calls

    replies = NO_RESPONSE, encode_json(provider.build_chat_reply("m", [])[0])
    values, _ = compare_runs(call_with_hooks, *replies)
    assert [shape for shape, _ in values] == ["POST", 200]


def post_with_httpx(url, body):
    def check_response(response):
        if response.status_code >= 400:
            raise PermissionError(response.headers["retry-after"])

    with httpx.Client(event_hooks={"response": [check_response]}, timeout=0.2) as client:
        return client.post(url, json=body).text


def post_with_requests(url, body):
    hooks = {"response": lambda response, **_: response.raise_for_status()}
    return requests.post(url, json=body, hooks=hooks, timeout=0.2).text


def post_with_urllib(url, body):
    return urllib.request.urlopen(url, json.dumps(body).encode(), timeout=0.2).read()


def post_with_aiohttp(url, body):
    async def post_body():
        options = {"raise_for_status": True, "timeout": aiohttp.ClientTimeout(0.2)}
        async with (
            aiohttp.ClientSession(**options) as session,
            session.post(url, json=body) as post,
        ):
            return await post.text()

    return asyncio.run(post_body())


@pytest.mark.parametrize(
    "post_json", [post_with_httpx, post_with_requests, post_with_urllib, post_with_aiohttp]
)
def test_each_http_client_raises_the_same_errors(compare_runs, server, post_json):
    partial_stream = encode_sse(provider.build_chat_reply("m", [])[1][:3])
    for reply in (
        encode_json({"error": ERROR}, 429, {"retry-after": "1"}),
        NO_RESPONSE,
        partial_stream._replace(ending="disconnect"),
        partial_stream._replace(ending="stall"),
    ):
        url, body = f"{server.url}/v1/chat/completions", REQUEST | {"stream": True}
        assert compare_runs(lambda url=url, body=body: [post_json(url, body)], reply)[1]


def test_a_stream_that_was_cancelled_waits_to_be_cancelled_again(compare_runs, server):
    async def read_events():
        events = []
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
            stream = await client.chat.completions.create(**REQUEST, stream=True)
            events += [await anext(stream) for _ in range(4)]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.05)
        return events

    reply = encode_sse(provider.build_chat_reply("m", [])[1][:4])._replace(ending="stall")
    assert compare_runs(lambda: asyncio.run(read_events()), reply)[1] is None


@pytest.mark.parametrize("name", ["chat", "converse"])
def test_an_intercept_that_only_reads_results_changes_nothing(compare_runs, server, name):
    api = APIS[name]
    program, events = create_program(api, server.url, True), api.build_reply("m", CALLS)[1]
    for reply in (api.encode_stream(events), api.encode_stream([*events[:3], api.error_event])):
        expected = compare_runs(program, reply)
        with relay.intercept(lambda call: call.after(lambda response: None)):
            assert compare_runs(program, reply) == expected


@contextlib.contextmanager
def serve_websocket(scripts):
    """Answer each message with the next list of events. An int closes the connection."""

    def handle_connection(connection):
        connections.append(connection)
        for _ in connection:
            for event in scripts.pop(0):
                connection.close(event) if type(event) is int else connection.send(
                    json.dumps(event)
                )

    connections = []
    with serve(handle_connection, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}", connections


def read_websocket(url, texts):
    with openai.OpenAI(websocket_base_url=url, api_key="-").responses.connect() as connection:
        for text in texts:
            connection.response.create(model="m", input=text)
            for event in connection:
                yield event
                if event.type in ("response.completed", "error"):
                    break


def read_async_websocket(url, texts):
    async def read_events():
        client = openai.AsyncOpenAI(websocket_base_url=url, api_key="-")
        async with client.responses.connect() as connection:
            for text in texts:
                await connection.response.create(model="m", input=text)
                async for event in connection:
                    events.append(event)
                    if event.type in ("response.completed", "error"):
                        break

    events = []
    try:
        asyncio.run(read_events())
    finally:
        yield from events


@pytest.mark.parametrize("read_events", [read_websocket, read_async_websocket])
@pytest.mark.parametrize("last_event", [APIS["responses"].error_event, 1000, 1011])
def test_a_websocket_is_replayed_without_a_connection(compare_runs, read_events, last_event):
    events = provider.build_responses_reply("m", CALLS)[1]
    with serve_websocket([events, [*events[:5], last_event]]) as (url, connections):
        values, outcome = compare_runs(lambda: read_events(url, ["Hi", "Bye"]))
    assert (len(connections), bool(outcome)) == (1, last_event == 1011) and len(values) > 10


@pytest.mark.parametrize("read_events", [read_websocket, read_async_websocket])
def test_a_websocket_connects_only_for_a_miss_that_goes_live(tmp_path, read_events):
    scripts = [provider.build_responses_reply("m", [], text)[1] for text in ("Hello", "Goodbye")]
    with serve_websocket(scripts) as (url, connections):
        with relay.instrument(), relay.JsonlSink(log_path := tmp_path / "log.jsonl"):
            list(read_events(url, ["Hi"]))
        with pytest.raises(relay.ReplayError, match="Bye"), relay.replay(log_path):
            list(read_events(url, ["Bye"]))
        assert len(connections) == 1
        with relay.replay(log_path, on_miss="live"):
            events = list(read_events(url, ["Bye", "Hi"]))
    texts = [event.response.output_text for event in events if event.type == "response.completed"]
    assert (texts, len(connections)) == (["Goodbye", "Hello"], 2)
