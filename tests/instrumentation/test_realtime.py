"""A WebSocket session with a model is one undecoded call."""

import threading

import aiohttp
import openai
import pytest
from websockets.asyncio.client import connect
from websockets.sync.server import serve

import relay
from tests.support import get_status

pytestmark = pytest.mark.usefixtures("instrumented")


@pytest.fixture
def server():
    """An echo server that has its handshakes' `paths`, and rejects the model ``forbidden``."""

    def check_request(connection, request):
        server.paths.append(request.path)
        return connection.respond(403, "no access") if "forbidden" in request.path else None

    def echo_messages(connection):
        for message in connection:
            connection.send(message)

    with serve(echo_messages, "127.0.0.1", 0, process_request=check_request) as server:
        server.paths, server.url = [], f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server


async def echo_with_websockets(url):
    async with connect(url) as connection:
        await connection.send("Hi")
        return await connection.recv()


async def echo_with_aiohttp(url):
    async with aiohttp.ClientSession() as session, session.ws_connect(url) as connection:
        await connection.send_str("Hi")
        return await connection.receive_str()


with_each_client = pytest.mark.parametrize("echo_text", [echo_with_websockets, echo_with_aiohttp])


def test_a_realtime_session_is_a_call_of_unknown_cost(captured_events, server):
    client = openai.OpenAI(websocket_base_url=server.url)
    with relay.agent("voice"), client.realtime.connect(model="gpt-realtime") as connection:
        connection.send({"type": "response.create"})
        assert connection.recv().type == "response.create"
        assert captured_events.ends() == []
    session_end, _ = captured_events.ends()
    assert (session_end.name, get_status(session_end)) == ("gpt-realtime", "ok")
    totals = captured_events.runs[0].totals
    assert (totals.llm_calls, totals.unpriced_calls, totals.cost) == (1, 1, None)


@with_each_client
@pytest.mark.parametrize(
    ("path", "expected_count"),
    [
        ("/v1/realtime?model=m&key=query-value", 1),
        ("/openai/realtime?deployment=m", 1),
        ("/v1/realtime?intent=transcription", 1),
        ("/v1/live/sessions", 1),
        ("/ws/google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent", 1),
        ("/llm/new", 1),
        ("/llm/realtime?call_id=call_1", 0),
        ("/llm/live/sessions/session_1/attach", 0),
        ("/v1/realtime?project=shop", 0),
        ("/chat?model=m", 0),
    ],
)
async def test_the_url_decides_whether_a_session_is_counted(
    captured_events, server, monkeypatch, echo_text, path, expected_count
):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url.replace('ws', 'http')}/llm")
    with relay.budget(calls=5) as usage:
        assert await echo_text(server.url + path) == "Hi"
    assert usage.calls == expected_count
    assert [get_status(end) for end in captured_events.ends()] == ["ok"] * expected_count
    assert "query-value" not in str([event.to_dict() for event in captured_events.events])


@with_each_client
async def test_a_rejected_handshake_is_a_failed_call(captured_events, server, echo_text):
    with pytest.raises(Exception, match="403"):
        await echo_text(f"{server.url}/realtime?model=forbidden")
    assert [get_status(end) for end in captured_events.ends()] == ["error"]


@with_each_client
async def test_a_replay_blocks_a_session(server, tmp_path, echo_text):
    with relay.JsonlSink(tmp_path / "run.jsonl"):
        await echo_text(f"{server.url}/realtime?model=m")
    with pytest.raises(relay.ReplayError), relay.replay(tmp_path / "run.jsonl"):
        await echo_text(f"{server.url}/realtime?model=m")
    assert len(server.paths) == 1


async def test_a_budget_blocks_a_session_of_an_sdk(server):
    options = {"websocket_base_url": server.url}
    with relay.budget(cost=5):
        with pytest.raises(relay.BudgetExceeded):
            openai.OpenAI(**options).realtime.connect(model="gpt-realtime").enter()
        with pytest.raises(relay.BudgetExceeded):
            await openai.AsyncOpenAI(**options).realtime.connect(model="gpt-realtime").enter()
    assert server.paths == []
