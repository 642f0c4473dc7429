"""A request's destination decides whether it is a model call, whatever its body is."""

import base64
import gzip
import io
import json
import urllib.request
import zlib

import anthropic
import httpx
import httpx2
import openai
import pytest
import requests
import urllib3
from fastapi import FastAPI
from fastapi.testclient import TestClient
from langchain_core.language_models import SimpleChatModel

import relay
from tests.instrumentation.test_clients import (
    CLIENTS,
    EXPECTED_STEPS,
    REQUEST,
    encode_aws_event,
    encode_sse,
    make_bedrock_client,
    post_json,
)
from tests.loopback import LoopbackServer, SilentHandler
from tests.provider import ANSWER, build_chat_reply, build_responses_reply
from tests.support import get_status, summarize_steps

pytestmark = pytest.mark.usefixtures("instrumented")

CHAT_RESPONSE, CHAT_CHUNKS = build_chat_reply("gpt-4.1", [])
CHAT_BODY = json.dumps(CHAT_RESPONSE).encode()
METRICS = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 10, "outputTokenCount": 2}}


class Handler(SilentHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers.get("content-length") or 0)))
        replies = self.server.replies
        status, headers, body = replies.pop(0) if replies else (200, {}, CHAT_BODY)
        self.send_response(status)
        headers = {"content-type": "application/json", "content-length": len(body), **headers}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST


@pytest.fixture
def server():
    """A server that sends its `replies`, and then a chat response. No SDK variable names it."""
    with LoopbackServer(Handler, poll_interval=0.001) as server:
        server.replies, server.bodies = [], []
        yield server


def make_mock_client(status=200, content=b"\x89PNG binary"):
    transport = httpx.MockTransport(lambda _: httpx.Response(status, content=content))
    return httpx.Client(transport=transport)


@pytest.mark.parametrize(
    ("url", "body", "expected_count"),
    [
        ("https://api.openai.com/v1/new-endpoint", {}, 1),
        ("https://api.openai.com/v1/threads/runs", {}, 1),
        ("https://api.openai.com/v1/threads/thread_1/runs", {}, 1),
        ("https://api.cohere.com/v2/chat", REQUEST, 1),
        ("https://api.mistral.ai/v1/conversations", {}, 1),
        ("https://bedrock-runtime.eu-west-1.amazonaws.com/model/stability.x/invoke", REQUEST, 1),
        ("https://us-east1-aiplatform.googleapis.com/v1/publishers/g/models/imagen:predict", {}, 1),
        ("https://proxy.test/v1/ocr", {"model": "ocr"}, 1),
        ("https://proxy.test/v1/audio/speech", {}, 1),
        ("https://proxy.test/v1/responses", {"prompt": {"id": "pmpt_1"}}, 1),
        ("https://proxy.test/v1/environments/test/messages", REQUEST, 1),
        ("https://proxy.test/publishers/a/models/count-tokens:rawPredict", REQUEST, 0),
        ("https://api.openai.com/v1/conversations", {}, 0),
        ("https://api.openai.com/v1/threads/thread_1/messages", {}, 0),
        ("https://api.openai.com/v1/files", {}, 0),
        ("https://api.openai.com/v1/traces/ingest", {}, 0),
        ("https://api.anthropic.com/v1/messages/count_tokens", REQUEST, 0),
        ("https://us-east1-aiplatform.googleapis.com/v1/reasoningEngines/1/sessions", {}, 0),
        ("https://us-east1-aiplatform.googleapis.com/v1/projects/p/cachedContents", {}, 1),
        ("https://us-east1-aiplatform.googleapis.com/v1/projects/p/tuningJobs", {}, 1),
        ("https://bedrock.us-east-1.amazonaws.com/model-invocation-job", {}, 1),
        ("https://api.mistral.ai/v1/agents/completions", REQUEST, 1),
        ("https://api.openai.com/v1/agents/sessions", {}, 1),
        ("https://api.openai.com/v1/evals/eval_1/runs", {}, 1),
        ("https://api.openai.com/v1/evals", {}, 0),
        ("https://api.openai.com/v1/agents/agent_1", {}, 0),
        ("https://api.openai.com/v1/agents/memory_stores/store_1/notes", {}, 0),
        ("https://api.openai.com/v1/realtime/calls/call_1/hangup", {}, 0),
        ("https://api.openai.com/v1/realtime/sessions", {}, 0),
        ("https://api.anthropic.com/v1/user_profiles", {}, 0),
        ("https://generativelanguage.googleapis.com/v1alpha/auth_tokens", {}, 0),
        ("https://proxy.test/v1/images/variations", {}, 1),
        ("https://proxy.test/llm/images/edits", {"model": "m"}, 1),
        ("https://shop.test/v1/products/1/images/variations", {"size": 64}, 0),
        ("https://shop.test/newsletter/messages/batches", {"to": []}, 0),
        ("https://shop.test/jobs/async-invoke", {}, 0),
        ("https://api.openai.com.shop.test/v1/orders", {}, 0),
        ("https://shop.test/v1/messages", {"messages": ["Hello"]}, 0),
        ("https://shop.test/v1/responses", {"answers": []}, 0),
        ("https://shop.test/v1/videos", {"title": "Cats"}, 0),
        ("https://shop.test/chain/invoke", {"input": "Hello"}, 0),
    ],
)
def test_the_url_decides_whether_a_request_is_counted(captured_events, url, body, expected_count):
    with relay.budget(calls=5) as usage, make_mock_client() as client:
        client.post(url, json=body)
        client.get(url)
    assert (usage.calls, len(captured_events.ends())) == (expected_count, expected_count)


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_base_url_variable_applies_from_when_it_is_set(
    captured_events, server, monkeypatch, client
):
    await post_json(client, f"{server.url}/llm/new", {"model": "before"})
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/llm")
    await post_json(client, f"{server.url}/llm-admin/new", {"model": "outside"})
    assert await post_json(client, f"{server.url}/llm/new", {"model": "inside"}) == CHAT_BODY
    assert [(end.name, get_status(end)) for end in captured_events.ends()] == [("inside", "ok")]


def test_an_sdk_base_url_is_a_provider(captured_events, server):
    server.replies.append((200, {}, json.dumps(build_responses_reply("m", [])[0]).encode()))
    client = openai.OpenAI(base_url=server.url)
    client.responses.create(prompt={"id": "pmpt_1"})
    client.post("/new", cast_to=object, body={})
    assert captured_events.runs[0].totals.llm_calls == 2
    assert summarize_steps(captured_events.trajectory())[-1] == ("agent", ANSWER)


@pytest.mark.parametrize(
    ("client_type", "create_http_client"),
    [
        (openai.OpenAI, lambda: None),
        (openai.OpenAI, openai.DefaultHttpxClient),
        (openai.OpenAI, httpx2.Client),
        (anthropic.Anthropic, httpx2.Client),
    ],
)
def test_an_sdk_base_url_applies_with_any_http_client(server, client_type, create_http_client):
    client = client_type(base_url=f"{server.url}/llm", http_client=create_http_client())
    with relay.budget(calls=1), pytest.raises(relay.BudgetExceeded):
        for _ in range(2):
            client.post("/new", cast_to=object, body={})
    assert len(server.bodies) == 1


@pytest.mark.parametrize("base_path", ["", "/llm", "/v1"])
def test_requests_are_free_under_any_base_url(captured_events, server, monkeypatch, base_path):
    with relay.budget(calls=0):
        client = openai.OpenAI(base_url=server.url + base_path)
        client.files.create(file=b"text", purpose="batch")
        client.conversations.create()
        client.moderations.create(input="Hi")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url + base_path)
        for path in ("/vector_stores", "/mcp/", "/v1/traces"):
            requests.post(server.url + base_path + path, json={})
    assert len(server.bodies) == 6
    assert {event.name for event in captured_events.events} <= {"relay.query"}


@pytest.mark.parametrize("path", ["/chat/completions", "/v1/messages"])
@pytest.mark.parametrize("wrap_body", [bytes, io.BytesIO])
def test_an_encoded_body_is_sent_intact_and_not_recorded(captured_events, server, path, wrap_body):
    body = gzip.compress(json.dumps(REQUEST).encode())
    requests.post(server.url + path, data=wrap_body(body), headers={"x-trace": "header-value"})
    assert server.bodies == [body]
    assert [event.data for event in captured_events.events] == [None, None]
    assert "header-value" not in str([event.to_dict() for event in captured_events.events])


def test_a_form_upload_to_an_application_is_not_a_call(captured_events):
    make_mock_client().post("https://shop.test/v1/messages", files={"photo": b"\x89PNG"})
    assert captured_events.events == []


def test_an_undecoded_call_has_an_unknown_cost_and_no_step(captured_events, server, tmp_path):
    client = openai.OpenAI(base_url=server.url)
    with relay.agent("artist"):
        client.chat.completions.create(**REQUEST)
        client.audio.transcriptions.create(model="whisper-1", file=b"sound")
    (run,) = captured_events.runs
    trajectory = captured_events.trajectory()
    assert summarize_steps(trajectory) == EXPECTED_STEPS
    assert "total_cost_usd" not in trajectory["final_metrics"]
    (tmp_path / "run.json").write_text(json.dumps(trajectory))
    (stored_run,) = relay.runs(tmp_path / "run.json")
    for totals in (run.totals, stored_run.totals):
        assert (totals.llm_calls, totals.unpriced_calls, totals.cost) == (2, 1, None)


def test_a_failed_undecoded_call_has_the_status_and_message(captured_events):
    make_mock_client(429, b"slow down").post("https://api.openai.com/v1/images/generations")
    (span,) = captured_events.runs[0].walk()
    assert (span.metadata["relay.http_status"], span.error["message"]) == (429, "429 slow down")


@pytest.mark.parametrize(
    ("limits", "expected_count"), [({"calls": 2}, 2), ({"tokens": 9000}, 1), ({"cost": 5}, 0)]
)
def test_budgets_limit_undecoded_calls(server, limits, expected_count):
    client = openai.OpenAI(base_url=server.url)
    with relay.budget(**limits), pytest.raises(relay.BudgetExceeded):
        for _ in range(3):
            client.images.generate(model="gpt-image-1", prompt="A cat")
    assert len(server.bodies) == expected_count


def test_an_undecoded_call_replays_only_through_its_decorator(server, tmp_path):
    def draw_image(model):
        return requests.post(f"{server.url}/v1/images/generations", json={"model": model}).text

    with relay.JsonlSink(tmp_path / "run.jsonl"), relay.budget(calls=5) as usage:
        expected_text = relay.llm(draw_image)("m")
        draw_image("m")
    with pytest.raises(relay.ReplayError), relay.replay(tmp_path / "run.jsonl"):
        assert relay.llm(draw_image)("m") == expected_text
        draw_image("m")
    assert (usage.calls, len(server.bodies)) == (2, 2)


@pytest.mark.parametrize("is_undecoded_first", [True, False])
def test_a_decorated_function_counts_each_of_its_calls(captured_events, server, is_undecoded_first):
    client = openai.OpenAI(base_url=server.url)

    @relay.llm
    def answer_question(model):
        if is_undecoded_first:
            client.audio.transcriptions.create(model="whisper-1", file=b"sound")
        response = client.chat.completions.create(**REQUEST)
        if not is_undecoded_first:
            client.audio.speech.create(model="tts-1", voice="alloy", input="Hi")
        return response

    with relay.budget(calls=5) as usage, relay.agent("assistant"):
        answer_question("gpt-4.1")
    totals = captured_events.runs[0].totals
    assert (usage.calls, totals.llm_calls, totals.unpriced_calls) == (2, 2, 1)
    assert totals.completion_tokens == CHAT_RESPONSE["usage"]["completion_tokens"]
    assert summarize_steps(captured_events.trajectory())[1:] == [("agent", ANSWER)]
    with relay.budget(calls=1), pytest.raises(relay.BudgetExceeded):
        answer_question("gpt-4.1")
    assert len(server.bodies) == 3


class UndecodedChatModel(SimpleChatModel):
    url: str
    request_count: int = 1
    _llm_type = "undecoded"

    def _call(self, *args, **kwargs):
        for _ in range(self.request_count):
            requests.post(f"{self.url}/v2/chat", json=REQUEST)
        return ANSWER


def test_a_framework_callback_records_an_undecoded_call(captured_events, server):
    UndecodedChatModel(url=server.url).invoke("Hi")
    assert len(captured_events.ends()) == 1
    assert summarize_steps(captured_events.trajectory()) == EXPECTED_STEPS


def test_a_budget_limits_the_undecoded_calls_of_a_framework(captured_events, server):
    with relay.budget(calls=2) as usage, pytest.raises(relay.BudgetExceeded):
        for _ in range(3):
            UndecodedChatModel(url=server.url).invoke("Hi")
    assert (usage.calls, len(server.bodies)) == (2, 2)


def test_a_framework_callback_represents_only_one_undecoded_call(captured_events, server):
    with relay.budget(calls=5) as usage:
        UndecodedChatModel(url=server.url, request_count=3).invoke("Hi")
    assert (usage.calls, len(captured_events.ends())) == (3, 3)


async def test_only_the_calls_inside_an_in_process_application_count(captured_events, server):
    app = FastAPI()

    @app.post("/v1/chat/completions")
    def forward_request(body: dict):
        return requests.post(f"{server.url}/chat/completions", json=body).json()

    def serve_wsgi(environ, start_response):
        start_response("200 OK", [])
        return [json.dumps(forward_request(REQUEST)).encode()]

    url = "http://app.test/v1/chat/completions"
    with relay.budget(calls=3) as usage:
        TestClient(app).post(url, json=REQUEST)
        await httpx.AsyncClient(transport=httpx.ASGITransport(app)).post(url, json=REQUEST)
        httpx.Client(transport=httpx.WSGITransport(serve_wsgi)).post(url, json=REQUEST)
    assert [end.metadata["relay.host"] for end in captured_events.ends()] == ["127.0.0.1"] * 3
    assert usage.calls == 3


@pytest.mark.parametrize(
    ("post_request", "status"),
    [
        (lambda url: requests.post(url, json=REQUEST), 307),
        (lambda url: requests.post(url, json=REQUEST), 303),
        (lambda url: urllib3.request("POST", url, json=REQUEST), 308),
        (lambda url: httpx.post(url, json=REQUEST, follow_redirects=True), 307),
        (lambda url: urllib.request.urlopen(url, json.dumps(REQUEST).encode()).read(), 303),
    ],
)
def test_followed_redirects_are_one_call(captured_events, server, post_request, status):
    for location in ("/second/chat/completions", f"{server.url}/result?id=1"):
        server.replies.append((status, {"location": location}, b""))
    with relay.budget(calls=1):
        post_request(f"{server.url}/chat/completions")
    assert [(get_status(end), end.data) for end in captured_events.ends()] == [
        ("ok", CHAT_RESPONSE)
    ]


def test_intercepts_apply_once_across_a_redirect(server):
    def change_call(call):
        call.input["model"] += "-changed"
        call.after(lambda response: response | {"id": "changed"})

    server.replies.append((307, {"location": "/moved/chat/completions"}, b""))
    with relay.intercept(change_call):
        response = requests.post(f"{server.url}/chat/completions", json=REQUEST)
    assert [json.loads(body)["model"] for body in server.bodies] == ["m-changed"] * 2
    assert response.json()["id"] == "changed"


def test_a_redirect_that_is_not_followed_is_an_error(captured_events, server):
    server.replies.append((307, {"location": "/moved"}, b""))
    response = requests.post(f"{server.url}/chat/completions", json=REQUEST, allow_redirects=False)
    (end,) = captured_events.ends()
    assert end.metadata["relay.http_status"] == response.status_code == 307


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("deflate", zlib.compress(CHAT_BODY, wbits=-15)),
        ("gzip", gzip.compress(CHAT_BODY[:99]) + gzip.compress(CHAT_BODY[99:]) + b"\0\0\0"),
        ("deflate, gzip", gzip.compress(zlib.compress(CHAT_BODY))),
    ],
    ids=["raw deflate", "gzip members", "two encodings"],
)
@pytest.mark.parametrize("read_size", [1, 10_000])
def test_each_compression_is_decoded(captured_events, server, encoding, body, read_size):
    server.replies.append((200, {"content-encoding": encoding}, body))
    url = f"{server.url}/chat/completions"
    with urllib.request.urlopen(url, json.dumps(REQUEST).encode()) as response:
        assert b"".join(iter(lambda: response.read(read_size), b"")) == body
    assert captured_events.ends()[0].data == CHAT_RESPONSE


@pytest.mark.parametrize("line_ending", [b"\r", b"\n", b"\r\n"])
@pytest.mark.parametrize("chunk_size", [1, 10_000])
def test_events_are_split_at_any_line_ending(captured_events, line_ending, chunk_size):
    body = encode_sse(CHAT_CHUNKS).replace(b' "model"', b'\r\ndata: "model"')
    body = b"\xef\xbb\xbf" + body.replace(b"\r\n", line_ending)
    chunks = (body[offset : offset + chunk_size] for offset in range(0, len(body), chunk_size))
    client = make_mock_client(content=chunks)
    url = "https://proxy.test/chat/completions"
    with client.stream("POST", url, json=REQUEST | {"stream": True}) as response:
        response.read()
    assert captured_events.ends()[0].data == CHAT_RESPONSE


def test_a_stream_that_is_iterated_twice_is_recorded_once(captured_events):
    stream = httpx.ByteStream(encode_sse(CHAT_CHUNKS))
    client = httpx.Client(
        transport=httpx.MockTransport(lambda _: httpx.Response(200, stream=stream))
    )
    url = "https://proxy.test/chat/completions"
    with client.stream("POST", url, json=REQUEST | {"stream": True}) as response:
        first_iterator = iter(response.stream)
        assert next(first_iterator) == response.read()
    assert captured_events.ends()[0].data == CHAT_RESPONSE


@pytest.mark.parametrize(
    ("response", "headers"),
    [
        ({"generation": "Hello", "prompt_token_count": 10, "generation_token_count": 2}, {}),
        ({"inputTextTokenCount": 10, "results": [{"outputText": "Hello", "tokenCount": 2}]}, {}),
        (
            {"outputs": [{"text": "Hello", "stop_reason": "stop"}]},
            {"x-amzn-bedrock-input-token-count": 10, "x-amzn-bedrock-output-token-count": 2},
        ),
    ],
    ids=["llama", "titan", "mistral"],
)
def test_invoke_model_has_token_counts(captured_events, server, response, headers):
    server.replies.append((200, headers, json.dumps(response).encode()))
    client = make_bedrock_client(server.url)
    with relay.budget(tokens=99) as usage:
        client.invoke_model(modelId="m", body='{"prompt": "Hi"}')["body"].read()
    (span,) = captured_events.runs[0].walk()
    assert (span.output, span.response.message.content) == (response, "Hello")
    assert (span.usage.prompt_tokens, span.usage.completion_tokens, usage.tokens) == (10, 2, 12)


@pytest.mark.parametrize(
    ("make_chunk", "get_text"),
    [
        (
            lambda text: {"generation": text, "generation_token_count": 1},
            lambda chunk: chunk["generation"],
        ),
        (lambda text: {"outputText": text, "index": 0}, lambda chunk: chunk["outputText"]),
        (
            lambda text: {"outputs": [{"text": text, "stop_reason": None}]},
            lambda chunk: chunk["outputs"][0]["text"],
        ),
        (lambda text: {"new_field": text}, lambda chunk: chunk["new_field"]),
    ],
    ids=["llama", "titan", "mistral", "unknown"],
)
def test_an_invoke_model_stream_is_counted_and_replays(server, tmp_path, make_chunk, get_text):
    def read_text():
        stream = client.invoke_model_with_response_stream(modelId="m", body='{"prompt": "Hi"}')
        return "".join(get_text(json.loads(event["chunk"]["bytes"])) for event in stream["body"])

    events = (
        encode_aws_event("chunk", {"bytes": base64.b64encode(json.dumps(chunk).encode()).decode()})
        for chunk in (make_chunk("Hel"), make_chunk("lo") | METRICS)
    )
    server.replies.append((200, {}, b"".join(events)))
    client = make_bedrock_client(server.url)
    with relay.JsonlSink(tmp_path / "run.jsonl"):
        read_text()
    with relay.replay(tmp_path / "run.jsonl"):
        assert read_text() == "Hello"
    totals = next(relay.runs(tmp_path / "run.jsonl")).totals
    assert (totals.prompt_tokens, totals.completion_tokens, totals.failures) == (10, 2, 0)
