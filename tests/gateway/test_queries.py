"""Token counts and Codex's model catalog, through the gateway."""

import contextvars
import http.server
import json
import socket
import threading
from urllib.parse import urlsplit

import pytest

import relay
from relay._gateway.server import Gateway
from tests.support import make_response, make_user_message, record_llm_call

COUNT_PATH = "/v1/messages/count_tokens?beta=true"


class CountingHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.server.request_count += 1
        body = json.dumps({"count": self.server.request_count}).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST


@pytest.fixture
def send_query():
    """Return a function that sends a request, and returns its status and its count."""

    def send_request(path, text=None):
        route = gateway.add_route({"test": base_url}, contextvars.copy_context())
        body = json.dumps({"messages": [make_user_message(text)]}) if text else ""
        route_path = urlsplit(route.get_base_url("test")).path
        request = (
            f"{'POST' if text else 'GET'} {route_path}{path} HTTP/1.1"
            f"\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n{body}"
        )
        with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
            connection.sendall(request.encode())
            with connection.makefile("rb") as reader:
                head, _, content = reader.read().partition(b"\r\n\r\n")
        return int(head.split()[1]), json.loads(content).get("count")

    with http.server.HTTPServer(("127.0.0.1", 0), CountingHandler) as server:
        server.request_count, base_url = 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        (gateway := Gateway()).start()
        yield send_request
        gateway.stop()
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (COUNT_PATH, "Go"),
        ("/v1beta/models/m:countTokens", "Go"),
        ("/models?client_version=1", None),
    ],
)
def test_a_query_is_replayed_and_is_not_a_model_call(send_query, captured_events, path, text):
    with relay.scope("coder", category="agent"), relay.budget(calls=1):
        assert send_query(path, text) == (200, 1)
        record_llm_call("Go", make_response("Done"))
    (run,) = captured_events.runs
    assert run.totals.llm_calls == 1
    assert [step["source"] for step in run.trajectory()["steps"]] == ["user", "agent"]
    with relay.replay(run):
        assert [send_query(path, text) for _ in range(2)] == [(200, 1)] * 2


def test_a_count_of_other_text_is_a_miss(send_query, tmp_path):
    template = "Context\n# currentDate\nToday's date is 2030-01-0{}."
    with relay.JsonlSink(tmp_path / "run.jsonl"):
        send_query(COUNT_PATH, template.format(1))
    statuses = []
    with pytest.raises(relay.ReplayError, match="same body"), relay.replay(tmp_path / "run.jsonl"):
        statuses += [send_query(COUNT_PATH, text)[0] for text in (template.format(2), "Other")]
    assert statuses == [200, 400]
