"""WebSockets through the gateway."""

import contextlib
import json
import threading

import pytest
import wsproto
from websockets.sync.client import connect
from websockets.sync.server import serve
from wsproto import events

import relay
from tests.gateway.peers import Client, post, serve_route
from tests.provider import build_responses_reply

REQUEST = {"type": "response.create", "model": "m", "input": "Hi"}


@contextlib.contextmanager
def serve_upstream(**options):
    """Answers a request with a response, or with a partial one and a closure. Echoes the rest."""

    def handle_connection(connection):
        for message in connection:
            if isinstance(message, bytes):
                connection.send(message)
                continue
            for event in build_responses_reply("m", [])[1]:
                connection.send(json.dumps(event))
                if "close" in message:
                    return connection.close(1011, "overloaded")
        return None

    with serve(handle_connection, "127.0.0.1", 0, **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.socket.getsockname()[1]}/v1"


@contextlib.contextmanager
def open_websocket(route, path="/responses"):
    """Yield the handshake's response, and a function that returns the events for a message."""
    protocol = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)

    def iterate_events():
        while True:
            protocol.receive_data(client.socket.recv(1 << 20) or None)
            yield from protocol.events()

    def send_message(message):
        if isinstance(message, bytes):
            client.socket.sendall(protocol.send(events.BytesMessage(message)))
            return next(received_events).data
        client.socket.sendall(protocol.send(events.TextMessage(json.dumps(message))))
        documents = []
        while not documents or documents[-1]["type"] not in ("response.completed", "error"):
            if isinstance(event := next(received_events), events.CloseConnection):
                return [*documents, (event.code, event.reason)]
            documents.append(json.loads(event.data))
        return documents

    with Client(route.get_base_url("a")) as client:
        client.socket.sendall(protocol.send(events.Request("localhost", client.base_path + path)))
        received_events = iterate_events()
        yield next(received_events), send_message


def send_messages(url, *messages):
    with serve_route(a=url) as route, open_websocket(route) as (_, send_message):
        return [send_message(message) for message in messages]


def test_responses_are_recorded_and_replayed_without_the_provider(log_path):
    messages = REQUEST, REQUEST | {"input": "close"}
    with serve_upstream() as url, relay.JsonlSink(log_path):
        recorded_events = send_messages(url, *messages)
    assert recorded_events[1][-1] == (1011, "overloaded")
    statuses = [span.status for run in relay.runs(log_path) for span in run.spans]
    assert statuses == ["completed", "error"]
    with relay.replay(log_path):
        replayed_events = send_messages(url, *messages)
    assert replayed_events[0][-1]["response"] == recorded_events[0][-1]["response"]
    assert replayed_events[1] == recorded_events[1]
    with relay.replay(log_path), connect(f"ws{url[4:]}/responses") as connection:
        connection.send(json.dumps(REQUEST))
        assert json.loads(connection.recv()) == recorded_events[0][0]


def test_a_miss_is_an_error_event_unless_it_is_live(log_path):
    with serve_upstream() as url:
        with relay.JsonlSink(log_path):
            send_messages(url, REQUEST)
        with relay.replay(log_path, on_miss="live"):
            replayed_events, live_events = send_messages(url, REQUEST, REQUEST)
        with pytest.raises(relay.ReplayError), relay.replay(log_path):
            _, (error,) = send_messages(url, REQUEST, REQUEST)
    assert live_events[-1]["response"]["id"] != replayed_events[-1]["response"]["id"]
    assert (error["type"], error["status"]) == ("error", 400)


def test_a_budget_applies_to_each_response():
    with serve_upstream() as url, relay.budget(calls=1):
        _, (error,) = send_messages(url, REQUEST, REQUEST)
    assert "BudgetExceeded" in error["error"]["message"]


def test_a_rejected_handshake_passes_through():
    with serve_upstream(process_request=lambda peer, _: peer.respond(426, "Use HTTP")) as url:
        with serve_route(a=url) as route, open_websocket(route) as (response, _):
            assert response.status_code == 426


def test_a_replay_of_http_calls_makes_the_client_fall_back_to_http(provider, log_path):
    with relay.JsonlSink(log_path), serve_route(a=provider.url) as route:
        post(route.get_base_url("a"), "/responses", {"model": "m", "input": "Hi"})
    with relay.replay(log_path), serve_route(a=provider.url) as route:
        with open_websocket(route) as (response, _):
            assert response.status_code == 426


def test_another_websocket_is_one_undecoded_call(log_path):
    with serve_upstream() as url, relay.JsonlSink(log_path), serve_route(a=url) as route:
        with open_websocket(route, "/realtime?model=voice") as (_, send_message):
            assert send_message(b"\x00\xff") == b"\x00\xff"
    ((call,),) = [run.spans for run in relay.runs(log_path)]
    assert (call.name, call.status) == ("voice", "completed")
