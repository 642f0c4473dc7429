"""The gateway's HTTP server: what it forwards, what it records and what it rejects."""

import contextlib
import gc
import gzip
import http.client
import json
import ssl
import subprocess
import sys
import time
import zlib
from compression import zstd

import brotli
import openai
import pytest

import relay
from relay._gateway import forwarding
from relay._gateway.server import Gateway
from relay._http.decompression import BodyTooLargeError, Decompressor
from tests.gateway.peers import (
    CHAT_REQUEST,
    Client,
    ManualUpstream,
    get_error_message,
    post,
    read_request,
    serve_route,
)
from tests.gateway.programs import RELAY_RUN
from tests.provider import ANSWER, Provider, build_chat_reply
from tests.support import find_executable, wait_until

STREAM_REQUEST = CHAT_REQUEST | {"stream": True}
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n"
EVENTS = [b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in build_chat_reply("m", [])[1]]
EMPTY_RESPONSE = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}"


@pytest.fixture(autouse=True)
def _clear_proxy_variables(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def upstream():
    with ManualUpstream() as server:
        yield server


@contextlib.contextmanager
def record_route(log_path, url):
    with relay.JsonlSink(log_path), serve_route(openai=url) as route:
        yield route.get_base_url("openai")


def read_calls(log_path):
    return [span for run in relay.runs(log_path) for span in run.spans]


def test_an_sdk_call_is_recorded_in_the_context_of_its_route(provider, log_path):
    with relay.JsonlSink(log_path), relay.scope("task") as task:
        with serve_route(openai=f"{provider.url}/v1") as route:
            base_url = route.get_base_url("openai")
            with openai.OpenAI(base_url=base_url, api_key="client-key") as client:
                assert client.chat.completions.create(**CHAT_REQUEST).choices[0].message.content
    _, start, end, _ = relay.read(log_path)
    assert (start.parent_uuid, start.data) == (task.uuid, CHAT_REQUEST)
    assert start.metadata["relay.port"] == provider.server_port
    assert end.data["choices"][0]["message"]["content"] == ANSWER
    for secret in (base_url.split("/")[3], "client-key"):
        assert secret not in log_path.read_text()


@pytest.mark.parametrize("key", ["vX3kq9Lm2Pz7Rt5Wn8Yb4Hc6", "Zq81" * 6, "Zq8" * 9 + "Z"])
def test_a_token_or_a_key_in_a_body_is_redacted(provider, log_path, key):
    with record_route(log_path, provider.url) as url:
        body = CHAT_REQUEST | {"messages": [{"role": "user", "content": f"refuse {url}"}]}
        assert key in get_error_message(post(url, "/chat/completions", body, f"x-api-key: {key}"))
    assert key not in log_path.read_text()
    assert url.split("/")[3] not in log_path.read_text()


def test_instrument_does_not_record_the_forwarded_request(provider, log_path, instrumented):
    with record_route(log_path, provider.url) as url:
        post(url)
    assert len(read_calls(log_path)) == 1


def test_headers_status_and_body_pass_through(upstream):
    with serve_route(a=f"{upstream.url}/base?tenant=1") as route:
        with Client(route.get_base_url("a")) as client:
            headers = "X-Item: 1", "X-Item: 2", "Connection: x-hop", "X-Hop: 1"
            client.send_request("/a%2Fb//@c?q=%20", b"\xff", *headers, method="PUT")
            connection, lines, body = upstream.accept_request()
            assert lines == [
                "PUT /base/a%2Fb//@c?tenant=1&q=%20 HTTP/1.1",
                f"Host: 127.0.0.1:{upstream.port}",
                *headers[:2],
                "Content-Length: 1",
            ]
            assert body == b"\xff"
            connection.sendall(
                b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 307 Moved\r\nLocation: /next\r\n"
                b"Set-Cookie: a=1\r\nSet-Cookie: b=2\r\nContent-Length: 2\r\n\r\nno"
            )
            response = client.read_response()
            assert (response.status, response.reason, response.read()) == (307, "Moved", b"no")
            assert response.headers.get_all("set-cookie") == ["a=1", "b=2"]
            client.send_request("", b"", method="HEAD")
            assert "cookie" not in str(read_request(connection)).lower()
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
            assert client.read_response("HEAD").headers["content-length"] == "9"


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (["transfer-encoding: chunked"], b"1\r\n{\r\n1\r\n}\r\n0\r\n\r\n"),
        (["expect: 100-continue"], b"{}"),
        (["connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AA"], b"{}"),
    ],
)
def test_each_request_framing_is_forwarded(upstream, headers, body):
    with serve_route(a=upstream.url) as route, Client(route.get_base_url("a")) as client:
        client.send_request("/x", body, *headers)
        connection, lines, received_body = upstream.accept_request()
        assert (lines[2:], received_body) == (["Content-Length: 2"], b"{}")
        connection.sendall(EMPTY_RESPONSE)
        assert client.read_response().read() == b"{}"


@pytest.mark.parametrize(
    ("base_path", "path", "expected_path"),
    [
        ("", "/v1/messages", "/v1/messages"),
        ("", "/messages", "/v1/messages"),
        ("/v1", "/v1/messages", "/v1/messages"),
        ("/proxy", "/messages", "/proxy/messages"),
    ],
)
def test_anthropic_paths_work_with_and_without_v1(upstream, base_path, path, expected_path):
    with serve_route(anthropic=upstream.url + base_path) as route:
        with Client(route.get_base_url("anthropic")) as client:
            client.send_request(path)
            assert upstream.accept_request()[1][0] == f"POST {expected_path} HTTP/1.1"


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("zstd", zstd.compress),
        ("deflate", zlib.compress),
        ("br", brotli.compress),
    ],
)
def test_compressed_bodies_are_forwarded_unchanged_and_recorded_decoded(
    upstream, log_path, encoding, compress
):
    request, response = (compress(json.dumps(item).encode()) for item in (CHAT_REQUEST, {"a": 1}))
    with record_route(log_path, upstream.url) as url, Client(url) as client:
        headers = f"content-encoding: {encoding}", f"accept-encoding: {encoding}"
        client.send_request("/chat/completions", request, *headers)
        connection, lines, body = upstream.accept_request()
        assert set(headers) <= set(lines)
        head = f"HTTP/1.1 200 OK\r\ncontent-encoding: {encoding}\r\ncontent-length: {len(response)}"
        connection.sendall(f"{head}\r\n\r\n".encode() + response)
        assert (body, client.read_response().read()) == (request, response)
    (call,) = read_calls(log_path)
    assert (call.input, call.output) == (CHAT_REQUEST, {"a": 1})


def test_pipelined_requests_are_answered_in_order(upstream):
    with serve_route(a=upstream.url) as route, Client(route.get_base_url("a")) as client:
        client.send_request("/first")
        client.send_request("/second")
        connection, lines, _ = upstream.accept_request()
        connection.sendall(EMPTY_RESPONSE)
        assert (lines[0], read_request(connection)[0][0]) == (
            "POST /first HTTP/1.1",
            "POST /second HTTP/1.1",
        )


def test_each_event_reaches_the_client_before_the_next_is_sent(upstream, log_path):
    with record_route(log_path, upstream.url) as url, Client(url) as client:
        client.send_request("/chat/completions", STREAM_REQUEST)
        connection = upstream.accept_request()[0]
        connection.sendall(STREAM_HEAD)
        response = client.read_response()
        for event in EVENTS:
            connection.sendall(event)
            assert response.read(len(event)) == event
        connection.close()
        assert response.read() == b""
    (call,) = read_calls(log_path)
    assert (call.status, call.output["choices"][0]["message"]["content"]) == ("completed", ANSWER)


def test_a_call_starts_when_its_request_is_sent(upstream, log_path, monkeypatch):
    monkeypatch.setattr(forwarding, "_RECORDING_DELAY", 60)
    with record_route(log_path, upstream.url) as url, Client(url) as client:
        client.send_request("/chat/completions")
        connection = upstream.accept_request()[0]
        connection.sendall(EMPTY_RESPONSE[:-1])
        response = client.read_response()
        head_time = time.time_ns() // 1000
        connection.sendall(b"}")
        assert response.read() == b"{}"
    (call,) = read_calls(log_path)
    assert call.start < head_time < call.end


@pytest.mark.parametrize("recording_delay", [0, 60])
@pytest.mark.parametrize("has_response", [False, True])
@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_disconnect_or_a_stop_cancels_the_upstream_request(
    upstream, log_path, monkeypatch, is_stopped, has_response, recording_delay
):
    monkeypatch.setattr(forwarding, "_RECORDING_DELAY", recording_delay)
    with relay.JsonlSink(log_path), serve_route(a=upstream.url) as route:
        with Client(route.get_base_url("a")) as client:
            client.send_request("/chat/completions", STREAM_REQUEST)
            connection = upstream.accept_request()[0]
            if has_response:
                connection.sendall(STREAM_HEAD + EVENTS[0])
                client.read_response().read(len(EVENTS[0]))
            route.close() if is_stopped else client.socket.close()
            assert connection.recv(1) == b""
    assert [call.status for call in read_calls(log_path)] == ["cancelled"]


def test_a_truncated_stream_is_truncated_for_the_client_and_in_a_replay(log_path):
    request = STREAM_REQUEST | {"user": "cut"}
    with Provider() as provider, record_route(log_path, provider.url) as url:
        with pytest.raises(http.client.IncompleteRead, match="bytes read"):
            post(url, body=request)
    with relay.replay(log_path), serve_route(a=provider.url) as route:
        with pytest.raises(http.client.IncompleteRead) as error:
            post(route.get_base_url("a"), body=request)
    assert b"It is 4" in error.value.partial


@pytest.fixture
def reported_bugs(monkeypatch):
    errors = []
    for module in ("relay._gateway.forwarding", "relay._http.exchange", "relay._http.request_body"):
        monkeypatch.setattr(f"{module}.report_bug", lambda name, error: errors.append(error))
    return errors


@pytest.mark.parametrize("has_budget", [False, True])
@pytest.mark.parametrize(
    "name", ["exchange.Exchange", "sending.parse_request", "exchange.WireRecorder"]
)
def test_a_recording_failure_is_reported_and_the_call_succeeds(
    provider, log_path, monkeypatch, reported_bugs, name, has_budget
):
    monkeypatch.setattr(f"relay._http.{name}", None)
    with relay.budget(calls=1) if has_budget else contextlib.nullcontext():
        with record_route(log_path, provider.url) as url:
            assert json.loads(post(url).body)["choices"]
            assert post(url).status == (400 if has_budget else 200)
    assert reported_bugs
    assert len(provider.requests) == (1 if has_budget else 2)


def test_a_parser_failure_does_not_fail_a_call_under_an_intercept_or_a_cost_limit(
    provider, monkeypatch, reported_bugs
):
    monkeypatch.setattr("relay._atof.history.HistoryParser.parse_json", None)
    with relay.intercept(lambda call: call.input.update(seed=1)), relay.budget(cost=1) as budget:
        with serve_route(a=provider.url) as route:
            assert (
                post(route.get_base_url("a"), body=CHAT_REQUEST | {"model": "gpt-5"}).status == 200
            )
    assert (provider.requests[0]["seed"], len(reported_bugs)) == (1, 1)
    assert budget.cost > 0


def test_intercepts_apply_despite_a_recording_failure(provider, monkeypatch, reported_bugs):
    def check_call(call):
        if "seed" in call.input:
            raise ValueError("blocked")
        call.input["seed"] = 1

    monkeypatch.setattr("relay._http.exchange.Exchange", None)
    with relay.intercept(check_call), serve_route(a=provider.url) as route:
        url = route.get_base_url("a")
        assert (post(url).status, post(url, body=CHAT_REQUEST | {"seed": 2}).status) == (200, 400)
    assert ([request["seed"] for request in provider.requests], len(reported_bugs)) == ([1], 2)


@pytest.mark.parametrize("name", ["exchange.Exchange", "sending.parse_request"])
def test_a_replay_forwards_nothing_after_a_recording_failure(
    provider, log_path, monkeypatch, reported_bugs, name
):
    with record_route(log_path, provider.url) as url:
        post(url)
    monkeypatch.setattr(f"relay._http.{name}", None)
    with contextlib.suppress(relay.ReplayError), relay.replay(log_path):
        with serve_route(a=provider.url) as route:
            response = post(route.get_base_url("a"), body=CHAT_REQUEST | {"seed": 1})
    assert (response.status, len(provider.requests)) == (400, 1)


def receive_redirect(client, upstream, location, path="/chat/completions"):
    """Return the upstream's connection, and the location that the client receives."""
    client.send_request(path)
    connection = upstream.accept_request()[0]
    connection.sendall(
        f"HTTP/1.1 307 \r\nlocation: {location}\r\ncontent-length: 0\r\n\r\n".encode()
    )
    response = client.read_response()
    assert (response.status, response.read()) == (307, b"")
    return connection, response.headers["location"]


@pytest.mark.parametrize("has_budget", [False, True])
@pytest.mark.parametrize("location", ["/v2/x?a=1", "../../v2/x?a=1", "{origin}/v2/x?a=1"])
def test_a_followed_redirect_is_one_call_that_replays(upstream, log_path, location, has_budget):
    with relay.budget(calls=1) if has_budget else contextlib.nullcontext():
        with record_route(log_path, f"{upstream.url}/v1") as url, Client(url) as client:
            location = location.format(origin=upstream.url)
            connection, client.base_path = receive_redirect(client, upstream, location)
            client.send_request("")
            assert read_request(connection)[0][0] == "POST /v2/x?a=1 HTTP/1.1"
            connection.sendall(EMPTY_RESPONSE)
            assert client.read_response().read() == b"{}"
    assert [call.status for call in read_calls(log_path)] == ["completed"]
    with relay.replay(log_path), serve_route(a=f"{upstream.url}/v1") as route:
        assert post(route.get_base_url("a")).body == b"{}"


def test_a_redirect_to_another_origin_is_recorded_and_gets_no_credentials(upstream, log_path):
    with ManualUpstream() as other, record_route(log_path, upstream.url) as url:
        with Client(url) as client:
            client.base_path = receive_redirect(client, upstream, f"{other.url}/v1/x")[1]
            client.base_path = receive_redirect(client, other, "/v2/x", path="")[1]
            client.send_request("", CHAT_REQUEST, "Authorization: Bearer a", "Cookie: b", "X-Id: 1")
            lines, _ = read_request(connection := other.connections[0])
            assert lines[:-1] == ["POST /v2/x HTTP/1.1", f"Host: 127.0.0.1:{other.port}", "X-Id: 1"]
            connection.sendall(EMPTY_RESPONSE)
            assert client.read_response().read() == b"{}"
    assert [call.status for call in read_calls(log_path)] == ["completed"]


def test_a_redirect_that_is_not_followed_is_a_failed_call(upstream, log_path):
    with record_route(log_path, upstream.url) as url, Client(url) as client:
        receive_redirect(client, upstream, "/v2/x")
    assert [call.status for call in read_calls(log_path)] == ["error"]


def test_a_truncated_stream_is_an_error_for_an_http_1_0_client(upstream):
    with serve_route(a=upstream.url) as route, Client(route.get_base_url("a")) as client:
        client.socket.sendall(f"GET {client.base_path}/x HTTP/1.0\r\n\r\n".encode())
        connection = upstream.accept_request()[0]
        connection.sendall(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n")
        response = client.read_response()
        connection.close()
        with pytest.raises(ConnectionResetError):
            response.read()


def test_a_connection_that_closed_while_the_gateway_was_busy_is_not_reused(upstream):
    idle_connections = []

    def close_idle_connections(call):  # It runs on the gateway's thread.
        for connection in idle_connections:
            connection.close()

    with relay.intercept(close_idle_connections), serve_route(a=upstream.url) as route:
        with Client(route.get_base_url("a")) as client:
            for _ in range(2):
                client.send_request("/chat/completions")
                idle_connections.append(upstream.accept_request()[0])
                idle_connections[-1].sendall(EMPTY_RESPONSE)
                assert client.read_response().read() == b"{}"


def test_a_socks4_proxy_is_an_error_that_names_the_variables(upstream, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks4://127.0.0.1:{upstream.port}")
    with serve_route(a=upstream.url) as route:
        message = get_error_message(post(route.get_base_url("a")))
    assert "a socks4 proxy is not supported. Set HTTP_PROXY" in message


def test_a_stalled_tls_handshake_times_out(upstream, monkeypatch):
    monkeypatch.setattr("relay._gateway.upstreams._CONNECT_TIMEOUT", 0.05)
    with serve_route(a=upstream.url.replace("http", "https")) as route:
        assert "timed out after 0.05 s" in get_error_message(post(route.get_base_url("a")))


def test_an_upstream_that_is_not_http_is_an_error(upstream):
    with serve_route(a=upstream.url) as route, Client(route.get_base_url("a")) as client:
        client.send_request("/chat/completions")
        upstream.accept_request()[0].sendall(b"SSH-2.0\r\n")
        response = client.read_response()
        assert (response.status, b"invalid HTTP" in response.read()) == (502, True)


def test_the_gateway_and_an_instrumented_client_replay_each_other(log_path, tmp_path):
    def stream_text():
        with openai.OpenAI(base_url=provider.url, api_key="unused") as client:
            chunks = client.chat.completions.create(**STREAM_REQUEST)
            return "".join(item.delta.content or "" for chunk in chunks for item in chunk.choices)

    with Provider() as provider:
        with record_route(log_path, provider.url) as url:
            post(url, body=STREAM_REQUEST)
        with relay.JsonlSink(tmp_path / "direct.jsonl"), relay.instrument():
            assert stream_text() == ANSWER
    with relay.replay(log_path):
        assert stream_text() == ANSWER
    with relay.replay(tmp_path / "direct.jsonl"), serve_route(a=provider.url) as route:
        assert post(route.get_base_url("a"), body=STREAM_REQUEST).body.endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("path", ["/chat/completions", "/other"])
def test_a_replay_miss_is_not_forwarded_or_retried(provider, log_path, path):
    with record_route(log_path, provider.url) as url:
        post(url)
    with pytest.raises(relay.ReplayError), relay.replay(log_path):
        with serve_route(a=provider.url) as route:
            response = post(route.get_base_url("a"), path, CHAT_REQUEST | {"seed": 1})
    assert (response.status, response.headers["x-should-retry"]) == (400, "false")
    assert "ReplayError" in get_error_message(response)
    assert len(provider.requests) == 1


def test_a_live_miss_is_forwarded(provider, log_path):
    with record_route(log_path, provider.url) as url:
        post(url)
    with relay.replay(log_path, on_miss="live"), serve_route(a=provider.url) as route:
        assert [post(route.get_base_url("a")).status for _ in range(2)] == [200, 200]
    assert len(provider.requests) == 2


def test_an_exhausted_budget_blocks_the_request(provider):
    with relay.budget(calls=1), serve_route(a=provider.url) as route:
        first, second = post(route.get_base_url("a")), post(route.get_base_url("a"))
    assert (first.status, second.status, len(provider.requests)) == (200, 400, 1)
    assert "BudgetExceeded" in get_error_message(second)


@pytest.mark.parametrize("encoding", ["gzip", "deflate", "br", "zstd", "br, gzip"])
def test_decompression_stops_at_the_size_limit(encoding):
    body, modules = bytes(1 << 20), {"gzip": gzip, "deflate": zlib, "br": brotli, "zstd": zstd}
    for name in encoding.split(", "):
        body = modules[name].compress(body)
    assert len(Decompressor(encoding, 1 << 20).decompress_chunk(body)) == 1 << 20
    decompressor = Decompressor(encoding, 100_000)
    with pytest.raises(BodyTooLargeError):
        for index in range(len(body)):
            decompressor.decompress_chunk(body[index : index + 1])


@pytest.mark.stress
@pytest.mark.parametrize(("status", "is_stream"), [(200, False), (200, True), (500, False)])
def test_a_response_beyond_the_limit_is_forwarded_and_its_record_truncated(
    upstream, tmp_path, status, is_stream
):
    body = zstd.compress(EVENTS[0]) + zstd.compress(b" " * (1 << 20)) * 4096
    head = f"HTTP/1.1 {status} X\r\ncontent-encoding: zstd\r\ncontent-length: {len(body)}\r\n\r\n"
    with record_route(tmp_path / "run.jsonl", upstream.url) as url, Client(url) as client:
        client.send_request("/chat/completions", STREAM_REQUEST if is_stream else CHAT_REQUEST)
        upstream.accept_request()[0].sendall(head.encode() + body)
        assert client.read_response().read() == body
    log = (tmp_path / "run.jsonl").read_text()
    assert "<cut: more than " in log
    assert len(log) < 200_000


def test_an_intercept_changes_a_compressed_request_and_its_result(provider):
    def change_call(call):
        call.input["seed"] = 1
        call.after(lambda response: response | {"id": "changed"})

    with relay.intercept(change_call), serve_route(a=provider.url) as route:
        body = gzip.compress(json.dumps(CHAT_REQUEST).encode())
        url = route.get_base_url("a")
        response = post(url, "/chat/completions", body, "content-encoding: gzip")
    assert (provider.requests[0]["seed"], json.loads(response.body)["id"]) == (1, "changed")


@pytest.mark.parametrize(
    ("path", "expected_keys"),
    [
        ("/chat/completions", ["message", "type", "param", "code"]),
        ("/v1/messages", ["type", "message"]),
        ("/v1beta/models/m:generateContent", ["code", "message", "status"]),
    ],
)
def test_an_unreachable_upstream_is_an_error_in_the_format_of_the_provider(path, expected_keys):
    with ManualUpstream() as upstream:
        pass
    with serve_route(a=upstream.url) as route:
        response = post(route.get_base_url("a"), path)
    assert (response.status, list(json.loads(response.body)["error"])) == (502, expected_keys)
    assert f"cannot connect to 127.0.0.1:{upstream.port}" in get_error_message(response)


@pytest.mark.parametrize(
    ("target", "status", "cause"),
    [
        ("/a/chat/completions", 403, "token"),
        ("{upstream}/{token}/a/chat/completions", 407, "token"),
        ("/{token}/b/chat/completions", 404, "no upstream is named 'b'"),
        ("/{token}/a@b/chat/completions", 404, "no upstream"),
        ("/{token}/a/../chat/completions", 400, "'..'"),
        ("/{token}/a/%2e%2E%2fchat/completions", 400, "'..'"),
    ],
)
def test_an_invalid_url_is_rejected(provider, target, status, cause):
    with serve_route(a=f"{provider.url}/v1") as route:
        origin, token, _ = route.get_base_url("a").rsplit("/", 2)
        response = post(origin, target.format(token=token, upstream=provider.url))
    assert (response.status, provider.requests) == (status, [])
    assert cause in get_error_message(response)


def test_a_closed_route_is_rejected(provider):
    with serve_route(a=provider.url) as route:
        route.close()
        assert post(route.get_base_url("a")).status == 403


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_over_the_limit_is_rejected(provider, monkeypatch, is_chunked):
    monkeypatch.setattr(forwarding, "MAX_BODY_BYTES", 1000)
    body = b"x" * 4_000_000
    chunked = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body), "transfer-encoding: chunked"
    with serve_route(a=provider.url) as route:
        response = post(route.get_base_url("a"), "/x", *(chunked if is_chunked else [body]))
    assert (response.status, provider.requests) == (413, [])
    assert "limit of 1000 bytes" in get_error_message(response)


def test_a_port_in_use_and_an_invalid_upstream_raise(upstream):
    with pytest.raises(OSError, match=str(upstream.port)):
        Gateway(upstream.port).start()
    with pytest.raises(ValueError, match="upstream 'a'"), serve_route(a="localhost:1"):
        pass


@pytest.mark.parametrize("no_proxy", ["", "127.0.0.0/8", "example.invalid, 127.0.0.1", "*"])
def test_proxy_variables_are_honoured(upstream, monkeypatch, no_proxy):
    with ManualUpstream() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//user:pass@"))
        monkeypatch.setenv("NO_PROXY", no_proxy)
        with serve_route(a=upstream.url) as route, Client(route.get_base_url("a")) as client:
            client.send_request("/x")
            lines = (upstream if no_proxy else proxy).accept_request()[1]
    assert lines[0] == f"POST {'' if no_proxy else upstream.url}/x HTTP/1.1"
    assert ("Proxy-Authorization: Basic dXNlcjpwYXNz" in lines) == (not no_proxy)


@pytest.mark.system
@pytest.mark.parametrize("has_proxy", [False, True])
@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", None])
def test_tls_is_verified_with_the_certificate_variables(
    upstream, tmp_path, monkeypatch, variable, has_proxy
):
    command = "req -x509 -newkey ed25519 -nodes -keyout key.pem -out ca.pem -subj /CN=localhost"
    arguments = [*command.split(), "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([find_executable("openssl"), *arguments], cwd=tmp_path, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    if variable:
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    if has_proxy:  # The same server is the proxy, and the other end of its tunnel.
        monkeypatch.setenv("HTTPS_PROXY", upstream.url)
    with serve_route(a=f"https://localhost:{upstream.port}") as route:
        with Client(route.get_base_url("a")) as client:
            client.send_request("/x", b"{}")
            connection = upstream.accept_connection()
            if has_proxy:
                assert read_request(connection)[0][0].startswith("CONNECT localhost:")
                connection.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            with contextlib.suppress(OSError), context.wrap_socket(connection, True) as tls:
                read_request(tls)
                tls.sendall(EMPTY_RESPONSE)
            body = client.read_response().read()
    assert body == b"{}" if variable else b"certificate verify failed" in body


@pytest.mark.framework
@pytest.mark.parametrize("setup", ["", "from gevent import monkey; monkey.patch_all()"])
def test_the_gateway_survives_a_fork_gevent_and_an_exit(provider, run_program, setup):
    source = f"""
        {setup}
        import contextvars, json, os, sys, urllib.request
        from relay._gateway.server import Gateway

        gateway = Gateway()
        gateway.start()
        route = gateway.add_route(dict(a=sys.argv[1]), contextvars.copy_context())
        for _ in range(2):
            url = route.get_base_url("a") + "/chat/completions"
            response = urllib.request.urlopen(url, json.dumps({CHAT_REQUEST}).encode())
            print(response.status, flush=True)
            if not (pid := os.fork()):
                route.close()
                gateway.stop()
                sys.exit()
            assert os.waitpid(pid, 0)[1] == 0
    """
    assert run_program(source, provider.url.replace("127.0.0.1", "localhost")) == ("200\n200\n", "")


@pytest.mark.stress
def test_500_concurrent_streams_are_complete_and_leave_no_memory(upstream, log_path):
    resource = pytest.importorskip("resource")

    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    def count_blocks():
        relay.flush()
        gc.collect()
        return sys.getallocatedblocks()

    with record_route(log_path, upstream.url) as url:
        stream_concurrently(url, upstream, 500)
        block_limit = count_blocks() + 5 * 500
        stream_concurrently(url, upstream, 500)
        wait_until(lambda: count_blocks() < block_limit, timeout=10)
    texts = [call.output["choices"][0]["message"]["content"] for call in read_calls(log_path)]
    assert texts == [ANSWER] * 1000


def stream_concurrently(url, upstream, count):
    with contextlib.ExitStack() as stack:
        pairs = []
        for _ in range(count):
            client = stack.enter_context(Client(url))
            client.send_request("/chat/completions", STREAM_REQUEST)
            connection = stack.enter_context(upstream.accept_request()[0])
            connection.sendall(STREAM_HEAD)
            pairs.append((connection, client.read_response()))
        for event in EVENTS:
            for connection, _ in pairs:
                connection.sendall(event)
        for connection, response in pairs:
            connection.close()
            assert response.read() == b"".join(EVENTS)


@pytest.mark.system
def test_the_descriptor_limit_is_raised_for_the_gateway_but_not_for_its_command(upstream, log_path):
    pytest.importorskip("resource")
    script = 'echo "$OPENAI_BASE_URL"; read line; ulimit -Sn'
    command = [*RELAY_RUN, "-o", log_path, "--upstream", f"openai={upstream.url}"]
    arguments = ["sh", "-c", 'ulimit -Sn 128; exec "$@"', "sh", *command, "--", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(arguments, text=True, **pipes) as process:
        stream_concurrently(process.stdout.readline().strip(), upstream, 100)
        assert process.communicate("\n")[0] == "128\n"
