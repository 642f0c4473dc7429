"""Model calls are recorded from any HTTP client, and nothing else is."""

import base64
import json
import struct
import threading
import urllib.request
import zlib

import aiohttp
import boto3
import brotli
import httpx
import ollama
import openai
import orjson
import pytest
import requests
import urllib3
import zstandard
from websockets.sync.server import serve

import relay
from tests import provider as mock_provider
from tests.loopback import LoopbackServer, SilentHandler
from tests.provider import ANSWER
from tests.support import get_status, make_user_message, summarize_steps

pytestmark = pytest.mark.usefixtures("instrumented")

REQUEST = {"model": "m", "messages": [make_user_message("Hi")]}
EXPECTED_STEPS = [("user", "Hi"), ("agent", ANSWER)]


@pytest.fixture
def serve_responses():
    """A function that queues response bodies and returns a URL that sends them in small chunks."""

    class Handler(SilentHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers.get("content-length") or 0))
            body = bodies.pop(0)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(200)
            for name, value in {"content-type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.send_header("transfer-encoding", "chunked")
            self.end_headers()
            for chunk in [body[offset : offset + 37] for offset in range(0, len(body), 37)] + [b""]:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))

        do_GET = do_POST

    def queue_responses(*response_bodies, **response_headers):
        bodies.extend(response_bodies)
        headers.update({name.replace("_", "-"): value for name, value in response_headers.items()})
        return f"http://127.0.0.1:{server.server_port}"

    bodies, headers = [], {}
    with LoopbackServer(Handler) as server:
        yield queue_responses


async def post_with_aiohttp(url, body):
    async with aiohttp.ClientSession() as session, session.post(url, json=body) as response:
        return await response.read()


async def post_with_async_httpx(url, body):
    async with httpx.AsyncClient() as client, client.stream("POST", url, json=body) as response:
        return b"".join([chunk async for chunk in response.aiter_bytes()])


def make_urllib_client(read_body):
    def post_with_urllib(url, body):
        with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
            return read_body(response)

    return post_with_urllib


CLIENTS = {
    "urllib": make_urllib_client(lambda response: response.read()),
    "urllib in chunks": make_urllib_client(
        lambda response: response.readline() + b"".join(iter(response.read1, b""))
    ),
    "httpx": lambda url, body: httpx.post(url, json=body).content,
    "async httpx": post_with_async_httpx,
    "requests": lambda url, body: b"".join(requests.post(url, json=body, stream=True)),
    "urllib3": lambda url, body: urllib3.request("POST", url, json=body).data,
    "aiohttp": post_with_aiohttp,
}


async def post_json(client, url, body):
    content = CLIENTS[client](url, body)
    return content if isinstance(content, bytes) else await content


def encode_sse(chunks):
    return "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks).encode()


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("encoding", ["identity", "deflate", "br"])
async def test_each_client_is_recorded_with_each_content_encoding(
    captured_events, serve_responses, client, is_stream, encoding
):
    full_response, chunks = mock_provider.build_chat_reply("m", [])
    body = encode_sse(chunks) if is_stream else json.dumps(full_response, indent=1).encode()
    compress = {"identity": bytes, "deflate": zlib.compress, "br": brotli.compress}[encoding]
    url = serve_responses(compress(body), content_encoding=encoding)
    request = REQUEST | {"stream": is_stream}
    content = await post_json(client, f"{url}/any/chat/completions?key=hush", request)
    is_raw = client in ("urllib", "urllib in chunks")  # It does not decompress.
    assert content == (compress(body) if is_raw else body)
    start, end = captured_events.events
    assert (start.data, end.data, get_status(end)) == (request, full_response, "ok")
    assert "hush" not in str(captured_events.events)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (b"NaN", "<not finite: nan>"),
        (b"1e999", "<not finite: inf>"),
        (rb'"\ud83d"', "\ufffd"),
        (b'"\xed\xa0\xbd"', "\ufffd"),
    ],
)
def test_a_nonstandard_json_body_is_sent_unchanged_and_recorded_as_standard_json(
    captured_events, value, expected
):
    body = b'{"model":"m","messages":[],"extra":%b}' % value
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=request.content))
    with relay.intercept(lambda call: None), httpx.Client(transport=transport) as client:
        assert client.post("http://model.invalid/chat/completions", content=body).content == body
    records = [orjson.loads(event.to_json()) for event in captured_events.events]
    assert [record["data"]["extra"] for record in records] == [expected, expected]


@pytest.mark.parametrize("depth", [1023, 1024, 1025])
def test_a_body_at_the_nesting_limit_is_recorded_in_readable_events(tmp_path, depth):
    body = b'{"model":"m","messages":[],"extra":%b}' % (b"[" * (depth - 1) + b"]" * (depth - 1))
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=body))
    with relay.JsonlSink(tmp_path / "log.jsonl"), httpx.Client(transport=transport) as client:
        assert client.post("http://model.invalid/chat/completions", content=body).content == body
    events = relay.read(tmp_path / "log.jsonl", strict=True)
    assert [event.data["model"] for event in events] == ["m", "m"]


def test_a_corrupt_compressed_query_response_reaches_the_program(captured_events, serve_responses):
    url = serve_responses(b"not gzip", content_encoding="gzip") + "/v1/messages/count_tokens"
    assert CLIENTS["urllib"](url, REQUEST) == b"not gzip"
    (event,) = captured_events.events
    assert (event.name, event.data["response"]) == ("relay.query", "")


@pytest.mark.parametrize("new_model", ["m", "other"])
def test_a_code_assist_call_through_nested_clients_is_recorded_once(
    captured_events, serve_responses, new_model
):
    def forward_request(request):
        response = urllib3.request("POST", str(request.url), body=request.content)
        return httpx.Response(200, content=response.data)

    response = {"response": mock_provider.build_gemini_reply("m", [])[0]}
    url = serve_responses(response) + "/v1internal:generateContent"
    body = {"model": "m", "request": {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}}
    with (
        relay.intercept(lambda call: call.input.update(model=new_model)),
        httpx.Client(transport=httpx.MockTransport(forward_request)) as client,
    ):
        assert client.post(url, json=body).json() == response
    assert [event.name for event in captured_events.events] == [new_model] * 2


@pytest.mark.parametrize(
    ("query", "params"),
    [
        ("?api-version=v1", None),
        ("?api-version=v1", {"other": 1}),
        ("", {"api-version": "v1"}),
        ("?other=1", [("api-version", "v1")]),
        ("", "api-version=v1"),
    ],
)
async def test_the_api_version_of_an_aiohttp_call_is_recorded(
    captured_events, serve_responses, query, params
):
    url = serve_responses(mock_provider.build_chat_reply("m", [])[0]) + f"/chat/completions{query}"
    async with aiohttp.ClientSession() as session:
        await (await session.post(url, json=REQUEST, params=params)).read()
    assert captured_events.events[0].metadata["relay.request_options"] == {"api-version": "v1"}


def test_a_zstd_encoded_stream_is_recorded(captured_events, serve_responses):
    body = zstandard.compress(encode_sse(mock_provider.build_chat_reply("m", [])[1]))
    url = serve_responses(body, content_encoding="zstd")
    with httpx.stream(
        "POST", f"{url}/chat/completions", json=REQUEST | {"stream": True}
    ) as response:
        assert b"".join(response.iter_raw()) == body
    assert summarize_steps(captured_events.trajectory()) == EXPECTED_STEPS


@pytest.mark.parametrize("client", CLIENTS)
async def test_other_requests_are_not_recorded(captured_events, serve_responses, client):
    for path, body in [("/orders", REQUEST), ("/messages", {"messages": ["Hello, team"]})]:
        assert await post_json(client, serve_responses(b"done") + path, body) == b"done"
    assert captured_events.events == []


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_truncated_stream_is_an_error_with_partial_output(
    captured_events, provider, client
):
    request = {"model": "m", "messages": [make_user_message("cut")], "stream": True}
    with pytest.raises(Exception, match=r"(?i)connection|prematurely|payload|incomplete"):
        await post_json(client, f"{provider.url}/v1/chat/completions", request)
    assert get_status(captured_events.ends()[0]) == "error"
    assert ANSWER.startswith(summarize_steps(captured_events.trajectory())[-1][1])


def encode_aws_event(event_type, payload):
    headers = b"".join(
        bytes([len(name)]) + name + b"\x07" + struct.pack(">H", len(value)) + value
        for name, value in ((b":event-type", event_type.encode()), (b":message-type", b"event"))
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


def make_bedrock_client(url):
    keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
    return boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)


def test_bedrock_converse_and_invoke_calls_are_recorded(captured_events, serve_responses):
    full_response, chunks = mock_provider.build_converse_reply("m", [])
    native_response, native_chunks = mock_provider.build_messages_reply("m", [])
    wrapped_chunks = [
        {"bytes": base64.b64encode(json.dumps(chunk).encode()).decode()} for chunk in native_chunks
    ]
    client = make_bedrock_client(
        serve_responses(
            full_response,
            b"".join(encode_aws_event(*next(iter(chunk.items()))) for chunk in chunks),
            native_response,
            b"".join(encode_aws_event("chunk", chunk) for chunk in wrapped_chunks),
        )
    )
    model = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    converse = {"modelId": model, "messages": [make_user_message([{"text": "Hi"}])]}
    invoke = {"modelId": model, "body": json.dumps({"messages": [make_user_message("Hi")]})}
    client.converse(**converse)
    assert list(client.converse_stream(**converse)["stream"]) == chunks
    client.invoke_model(**invoke)["body"].read()
    list(client.invoke_model_with_response_stream(**invoke)["body"])
    assert [(end.name, end.data) for end in captured_events.ends()] == [
        (model, response)
        for response in (full_response, full_response, native_response, native_response)
    ]
    assert {span.provider for span in captured_events.runs[0].walk()} == {"aws"}


def test_an_ollama_ndjson_stream_is_assembled(captured_events, serve_responses):
    def make_record(text, **fields):
        return {"model": "l:8b", "message": {"role": "assistant", "content": text}, **fields}

    counts = {"done": True, "prompt_eval_count": 7, "eval_count": 2}
    records = [
        make_record(ANSWER[:5], done=False),
        make_record(ANSWER[5:], done=False),
        make_record("", **counts),
    ]
    client = ollama.Client(
        serve_responses("".join(f"{json.dumps(record)}\n" for record in records).encode())
    )
    list(client.chat("l:8b", [make_user_message("Hi")], stream=True))
    assert captured_events.ends()[0].data == make_record(ANSWER, **counts)
    assert (
        summarize_steps(captured_events.trajectory()),
        captured_events.runs[0].totals.prompt_tokens,
    ) == (EXPECTED_STEPS, 7)


def test_a_background_response_is_one_call_that_ends_when_it_is_retrieved(
    captured_events, serve_responses
):
    completed = mock_provider.build_responses_reply("m", [])[0]
    queued = completed | {"status": "queued", "output": [], "usage": None}
    client = openai.OpenAI(base_url=serve_responses(queued, queued, completed, completed))
    response = client.responses.create(model="m", input="Hi", background=True)
    client.responses.retrieve(response.id)
    assert not captured_events.ends()
    for _ in range(2):
        client.responses.retrieve(response.id)
    assert (summarize_steps(captured_events.trajectory()), len(captured_events.ends())) == (
        EXPECTED_STEPS,
        1,
    )


def test_responses_over_a_websocket_are_recorded(captured_events):
    def handle_connection(socket):
        for _ in socket:
            for event in mock_provider.build_responses_reply("m", [])[1]:
                socket.send(json.dumps(event))

    with serve(handle_connection, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        client = openai.OpenAI(
            websocket_base_url=f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        )
        with client.responses.connect() as connection:
            connection.send({"type": "response.create", "model": "m", "input": "Hi"})
            while connection.recv().type != "response.completed":
                pass
    assert (
        summarize_steps(captured_events.trajectory()),
        get_status(captured_events.ends()[0]),
    ) == (EXPECTED_STEPS, "ok")


def test_usage_is_recorded_if_iteration_stops_and_resumes(captured_events):
    stream = openai.OpenAI().chat.completions.create(**REQUEST, stream=True)
    next(chunk for chunk in stream if chunk.choices[0].finish_reason)
    list(stream)
    assert captured_events.runs[0].totals.completion_tokens == 20


def test_without_capture_a_call_keeps_its_model_tokens_and_cost(captured_events, configure):
    client = openai.OpenAI()
    client.chat.completions.create(**REQUEST | {"model": "gpt-4.1"})
    configure(capture=False)
    list(client.chat.completions.create(**REQUEST | {"model": "gpt-4.1"}, stream=True))
    captured, uncaptured = captured_events.runs[0].walk()
    assert (uncaptured.input, uncaptured.output, uncaptured.model) == (None, None, "gpt-4.1")
    assert (uncaptured.usage, uncaptured.cost) == (
        captured.usage,
        captured.cost,
    ) and captured.cost > 0


@pytest.mark.parametrize("is_relay_first", [True, False])
@pytest.mark.parametrize(
    "tracer_setup",
    [
        "import logfire; logfire.configure(send_to_logfire=False, console=False, metrics=False);"
        " logfire.instrument_openai()",
        "from openinference.instrumentation.openai import OpenAIInstrumentor;"
        " OpenAIInstrumentor().instrument()",
    ],
    ids=["logfire", "openinference"],
)
@pytest.mark.framework
def test_calls_are_recorded_once_when_another_tracer_is_installed(
    run_program, tmp_path, tracer_setup, is_relay_first
):
    first, second = ("relay.instrument()", tracer_setup)[:: 1 if is_relay_first else -1]
    run_program(f"""
        {first}
        {second}
        import openai
        relay.JsonlSink("log.jsonl").register()
        openai.OpenAI().chat.completions.create(**{REQUEST})
        list(openai.OpenAI().chat.completions.create(**{REQUEST}, stream=True))
    """)
    (run,) = relay.runs(tmp_path / "log.jsonl")
    assert [span.response.message.content for span in run.walk()] == [ANSWER] * 2
