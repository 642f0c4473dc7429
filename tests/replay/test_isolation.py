"""No request reaches a provider during a replay. Every host name here resolves to loopback."""

import asyncio
import contextlib
import http.client
import os
import socket
import ssl
import urllib.request

import aiohttp
import httpx
import openai
import pytest
import requests
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

import relay
from tests.loopback import LoopbackServer, SilentHandler
from tests.support import make_response, make_user_message, record_llm_call

REQUEST = {"model": "m", "messages": [make_user_message("Hi")]}


class RequestHandler(SilentHandler):
    protocol_version = "HTTP/1.1"

    def send_reply(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.paths.append(self.path)
        self.send_response(200)
        self.send_header("content-length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    do_GET = do_POST = do_DELETE = send_reply


@contextlib.contextmanager
def run_server():
    with LoopbackServer(RequestHandler) as server:
        server.paths, server.port = [], server.server_port
        yield server


@pytest.fixture
def model_server():
    with run_server() as server:
        yield server


@pytest.fixture
def other_server():
    with run_server() as server:
        yield server


@pytest.fixture(autouse=True)
def _resolve_to_loopback(monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *args, **kwargs: resolve("127.0.0.1", *args, **kwargs)
    )
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)


@pytest.fixture
def log_path(tmp_path, model_server):
    """A log with one call to `model_server`, which no environment variable names."""
    with relay.instrument(), relay.JsonlSink(tmp_path / "log.jsonl"):
        requests.post(f"{model_server.url}/v1/chat/completions", json=REQUEST)
    model_server.paths.clear()
    return tmp_path / "log.jsonl"


def send_with_http_client(host, port, method="GET", path="/v1/models"):
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=30)) as connection:
        connection.request(method, path)
        connection.getresponse().read()


def send_with_socket(host, port):
    with socket.create_connection((host, port), timeout=30) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.0\r\n\r\n")
        while connection.recv(4096):
            pass


async def send_with_asyncio(host, port):
    reader, writer = await asyncio.open_connection(host, port)
    writer.write(b"GET /v1/models HTTP/1.0\r\n\r\n")
    await reader.read()
    writer.close()
    await writer.wait_closed()


async def send_with_aiohttp(host, port):
    connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver())
    async with aiohttp.ClientSession(connector=connector) as session:
        await session.delete(f"http://{host}:{port}/v1/models")


def send_with_httpx(host, port):
    httpx.post(f"http://{host}:{port}/v1/models", verify=False)


SENDERS = {
    "requests": lambda host, port: requests.get(f"http://{host}:{port}/v1/models"),
    "urllib": lambda host, port: urllib.request.urlopen(f"http://{host}:{port}/v1/models").close(),
    "httpx": send_with_httpx,
    "aiohttp": lambda host, port: asyncio.run(send_with_aiohttp(host, port)),
    "http.client": send_with_http_client,
    "socket": send_with_socket,
    "asyncio": lambda host, port: asyncio.run(send_with_asyncio(host, port)),
}


@pytest.mark.parametrize("send_request", SENDERS.values(), ids=SENDERS)
def test_a_recorded_address_is_blocked_but_another_port_is_not(
    log_path, model_server, other_server, send_request
):
    for host in ("127.0.0.1", "localhost"):
        with pytest.raises(relay.ReplayError, match=str(model_server.port)):
            with relay.replay(log_path), contextlib.suppress(relay.ReplayError):
                send_request(host, model_server.port)
    with relay.replay(log_path):
        send_request("127.0.0.1", other_server.port)
    assert (model_server.paths, other_server.paths) == ([], ["/v1/models"])
    with relay.replay(log_path, on_miss="live"):
        send_request("127.0.0.1", model_server.port)
    send_request("127.0.0.1", model_server.port)
    assert model_server.paths == ["/v1/models"] * 2


@pytest.mark.parametrize("send_request", SENDERS.values(), ids=SENDERS)
def test_a_provider_and_a_configured_base_url_are_blocked(
    log_path, other_server, monkeypatch, send_request
):
    with pytest.raises(relay.ReplayError), relay.replay(log_path):
        send_request("api.openai.com", other_server.port)
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://localhost:{other_server.port}/v1")
    with pytest.raises(relay.ReplayError), relay.replay(log_path):
        send_request("127.0.0.1", other_server.port)
    assert not other_server.paths


def test_an_sdk_is_blocked_at_its_own_base_url_without_retries(log_path, other_server):
    client = openai.OpenAI(base_url=f"{other_server.url}/v1", api_key="-")
    for call in (client.models.list, client.conversations.create, lambda: client.files.delete("f")):
        with relay.replay(log_path) as replay:
            with pytest.raises(relay.ReplayError):
                call()
            assert replay.miss_log.pop_first_miss()
    assert not other_server.paths


def test_a_connection_that_predates_the_replay_is_blocked(log_path, model_server):
    with socket.create_connection(("127.0.0.1", model_server.port)) as connection:
        with pytest.raises(relay.ReplayError, match="GET"), relay.replay(log_path):
            connection.sendall(b"GET /v1/models HTTP/1.0\r\n\r\n")


def test_a_request_over_tls_is_blocked_by_its_host_header(log_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    connection = context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="localhost")
    with pytest.raises(relay.ReplayError, match="anthropic"), relay.replay(log_path):
        connection.write(b"GET /v1/models HTTP/1.1\r\nHost: api.anthropic.com\r\n\r\n")


@pytest.mark.parametrize(
    ("method", "target"),
    [
        ("GET", "http://api.openai.com/v1/models"),
        ("CONNECT", "api.openai.com:443"),
        ("POST", "/v1/chat/completions"),
    ],
)
def test_a_request_to_a_proxy_or_a_model_path_is_blocked(log_path, other_server, method, target):
    with pytest.raises(relay.ReplayError, match=method), relay.replay(log_path):
        send_with_http_client("127.0.0.1", other_server.port, method, target)
    assert not other_server.paths


def test_an_address_that_answers_a_replayed_call_is_blocked_too(tmp_path, other_server):
    with relay.JsonlSink(tmp_path / "decorated.jsonl"), relay.llm("m", REQUEST) as call:
        call.output = make_response("Hello")
    with pytest.raises(relay.ReplayError, match="GET"), relay.replay(tmp_path / "decorated.jsonl"):
        assert requests.post(f"{other_server.url}/v1/chat/completions", json=REQUEST).ok
        requests.get(f"{other_server.url}/v1/models")
    assert not other_server.paths


def test_a_trace_upload_is_discarded_without_failing_the_replay(log_path):
    sent_requests = []
    with (
        relay.replay(log_path),
        httpx.Client(transport=httpx.MockTransport(sent_requests.append)) as client,
    ):
        assert client.post("https://api.openai.com/v1/traces/ingest", json={}).is_success
    assert not sent_requests


def test_the_applications_own_route_runs(tmp_path):
    async def answer_chat(request):
        return JSONResponse({"reply": "from the route"})

    client = TestClient(Starlette(routes=[Route("/api/chat", answer_chat, methods=["POST"])]))
    with relay.instrument(), relay.JsonlSink(tmp_path / "app.jsonl"):
        record_llm_call("Hi", make_response("Hello"))
        client.post("/api/chat", json=REQUEST)
    with relay.replay(tmp_path / "app.jsonl"):
        assert client.post("/api/chat", json=REQUEST).json() == {"reply": "from the route"}


@pytest.mark.skipif(not hasattr(socket.socket, "sendmsg"), reason="requires sendmsg")
def test_sendmsg_is_blocked_only_for_a_recorded_address(log_path, model_server, other_server):
    buffers = [b"GET /v1/models HTTP/1.0\r\n", b"\r\n"]
    with (
        socket.create_connection(("127.0.0.1", model_server.port)) as model_connection,
        socket.create_connection(("127.0.0.1", other_server.port)) as other_connection,
    ):
        with pytest.raises(relay.ReplayError, match="GET"), relay.replay(log_path):
            other_connection.sendmsg(iter(buffers))
            assert other_connection.makefile("rb").read().endswith(b"{}")
            model_connection.sendmsg(buffers)
    assert (model_server.paths, other_server.paths) == ([], ["/v1/models"])


def test_a_udp_port_with_the_recorded_number_is_not_blocked(log_path, model_server):
    with relay.replay(log_path), socket.socket(type=socket.SOCK_DGRAM) as connection:
        connection.connect(("127.0.0.1", model_server.port))
        assert connection.getpeername()[1] == model_server.port


def test_a_nested_replay_keeps_the_restrictions_of_the_outer_one(tmp_path, log_path, model_server):
    refunds, tool_log_path = [], tmp_path / "tool.jsonl"
    refund = relay.tool("refund")(lambda: refunds.append("refund"))
    with relay.JsonlSink(tool_log_path):
        refund()
    with relay.replay(tool_log_path, tools=True), relay.replay(log_path):
        refund()
    assert refunds == ["refund"]
    for on_miss in ("raise", "live"):
        with pytest.raises(relay.ReplayError), relay.replay(log_path):
            with relay.replay(tool_log_path, on_miss=on_miss):
                send_with_http_client("127.0.0.1", model_server.port)
    with relay.replay(log_path), relay.replay(tool_log_path, on_miss="live"):
        assert requests.post(f"{model_server.url}/v1/chat/completions", json=REQUEST).ok
    assert not model_server.paths


def test_a_replay_that_is_entered_twice_ends_with_its_last_block(log_path, model_server):
    replay = relay.replay(log_path)
    with pytest.raises(relay.ReplayError), replay:
        with replay:
            pass
        send_with_socket("127.0.0.1", model_server.port)
    send_with_socket("127.0.0.1", model_server.port)
    assert model_server.paths == ["/v1/models"]


def test_a_placeholder_api_key_lasts_until_the_last_concurrent_replay_ends(log_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with contextlib.ExitStack() as first_stack:
        first_stack.enter_context(relay.replay(log_path))
        with relay.replay(log_path):
            first_stack.close()
            assert os.environ["OPENAI_API_KEY"]
    assert "OPENAI_API_KEY" not in os.environ
