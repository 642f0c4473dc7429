"""An endpoint that returns a streaming response is one run."""

import asyncio
import contextlib
import gc
import io

import flask
import pytest
import werkzeug.sansio.response
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from sse_starlette import EventSourceResponse
from starlette.requests import ClientDisconnect

import relay
from tests.support import make_response, record_llm_call


def iter_text(error=None):
    yield "Hel"
    record_llm_call("Hi", make_response("Hello"))
    if error:
        raise error
    yield "lo"


async def iter_text_async():
    for text in iter_text():
        yield text


def get_body(endpoint):
    app = FastAPI()
    app.get("/")(endpoint)
    return TestClient(app).get("/").text


def summarize_runs(capture):
    return [
        (run.name, run.status, run.totals.llm_calls, run.spans[0].output) for run in capture.runs
    ]


@pytest.mark.parametrize("create_body", [iter_text, iter_text_async])
@pytest.mark.parametrize("response_class", [StreamingResponse, EventSourceResponse])
def test_an_agent_block_ends_with_the_body(relay_capture, create_body, response_class):
    async def answer():
        with relay.tags(user="ada"), relay.agent("assistant"):
            return response_class(create_body())

    assert "Hel" in get_body(answer)
    assert summarize_runs(relay_capture) == [("assistant", "completed", 1, "Hello")]
    assert relay_capture.starts(category="llm")[0].metadata["user"] == "ada"
    assert relay_capture.events[-1].name == "assistant"


@pytest.mark.parametrize("instrument", [relay.instrument, contextlib.nullcontext])
def test_a_decorated_endpoint_ends_with_the_body(tmp_path, instrument):
    @relay.agent
    def answer():
        return StreamingResponse(iter_text())

    with instrument(), relay.JsonlSink(tmp_path / "log.jsonl"):
        assert get_body(answer) == "Hello"
    (run,) = relay.runs(tmp_path / "log.jsonl")
    assert (run.name, run.totals.llm_calls, run.spans[0].output) == ("answer", 1, "Hello")


def test_a_failure_in_a_flask_body_fails_the_agent(relay_capture):
    app = flask.Flask(__name__)

    @app.get("/")
    def answer():
        with relay.agent("assistant"):
            return flask.Response(iter_text(KeyError("city")))

    with pytest.raises(KeyError):
        app.test_client().get("/").get_data()
    assert summarize_runs(relay_capture) == [("assistant", "error", 1, "Hel")]


def test_a_body_that_is_never_sent_cancels_the_agent(relay_capture):
    with relay.agent("assistant"):
        response = flask.Response(iter_text())
    del response
    gc.collect()
    assert summarize_runs(relay_capture) == [("assistant", "cancelled", 0, None)]


def test_a_body_that_is_used_inside_the_block_does_not_end_it(relay_capture):
    with relay.agent("tester") as agent:
        flask.Response(iter_text())
        gc.collect()
        assert flask.Response(iter_text()).get_data() == b"Hello"
        assert not relay_capture.ends("tester")
        agent.output = "passed"
    assert summarize_runs(relay_capture) == [("tester", "completed", 1, "passed")]


def test_the_middleware_does_not_record_the_body(relay_capture):
    app = FastAPI()
    app.get("/")(lambda: StreamingResponse(iter_text()))
    assert TestClient(relay.AsgiMiddleware(app)).get("/").text == "Hello"
    assert summarize_runs(relay_capture) == [("GET /", "completed", 1, None)]


@pytest.mark.parametrize("error", [None, KeyError("city")])
@pytest.mark.parametrize("create_inner_scope", [relay.scope, relay.agent])
def test_an_outer_agent_ends_with_the_body(relay_capture, create_inner_scope, error):
    async def answer():
        with relay.agent("assistant"), create_inner_scope("inner"):
            return StreamingResponse(iter_text(error))

    with contextlib.suppress(KeyError):
        get_body(answer)
    status, output = ("error", "Hel") if error else ("completed", "Hello")
    assert summarize_runs(relay_capture) == [("assistant", status, 1, output)]
    assert relay_capture.events[-1].name == "assistant"


def test_an_agent_in_http_middleware_ends_with_the_body(relay_capture):
    app, body_started, block_exited = FastAPI(), asyncio.Event(), asyncio.Event()

    @app.middleware("http")
    async def open_agent(request, call_next):
        with relay.agent("assistant"):
            response = await call_next(request)
            await body_started.wait()
        block_exited.set()
        return response

    async def iter_late_text():
        body_started.set()
        await block_exited.wait()
        for text in iter_text():
            yield text

    app.get("/")(lambda: StreamingResponse(iter_late_text()))
    assert TestClient(app).get("/").text == "Hello"
    assert summarize_runs(relay_capture) == [("assistant", "completed", 1, "Hello")]
    assert relay_capture.events[-1].name == "assistant"


class TextIterator:
    """A body that is not a generator."""

    def __init__(self):
        self.chunks, self.close_count = iter_text(), 0

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.chunks)

    def close(self):
        self.close_count += 1


class AsyncTextIterable:
    def __aiter__(self):
        return iter_text_async()


def test_an_async_iterable_body_is_in_the_run(relay_capture):
    async def answer():
        with relay.agent("assistant"):
            return StreamingResponse(AsyncTextIterable())

    assert get_body(answer) == "Hello"
    assert summarize_runs(relay_capture) == [("assistant", "completed", 1, "Hello")]


def test_an_iterator_body_is_in_the_run_and_is_closed_once(relay_capture):
    body = TextIterator()
    with relay.agent("assistant"):
        response = flask.Response(body)
    with response:
        assert list(response.iter_encoded()) == [b"Hel", b"lo"]
    assert body.close_count == 1
    assert summarize_runs(relay_capture) == [("assistant", "completed", 1, "Hello")]


def test_a_file_is_not_wrapped(relay_capture):
    with flask.Flask(__name__).test_request_context(), relay.agent("assistant"):
        response = flask.send_file(io.BytesIO(b"Hello"), "text/plain")
    assert type(response.response).__name__ == "FileWrapper"
    assert summarize_runs(relay_capture) == [("assistant", "completed", 0, None)]


@pytest.mark.parametrize("is_decorated", [True, False])
def test_an_encoded_body_is_recorded_as_text(relay_capture, is_decorated):
    def answer():
        return StreamingResponse(bytes([byte]) for byte in "Tromsø".encode())

    def answer_in_block():
        with relay.agent("answer"):
            return answer()

    assert get_body(relay.agent(answer) if is_decorated else answer_in_block) == "Tromsø"
    assert summarize_runs(relay_capture) == [("answer", "completed", 0, "Tromsø")]


def test_a_binary_body_is_recorded_as_chunks(relay_capture):
    chunks = [b"\xff\xfb", b"\x90\x00"]
    with relay.agent("assistant"):
        response = flask.Response(chunk for chunk in chunks)
    assert response.get_data() == b"".join(chunks)
    assert len(relay_capture.runs[0].spans[0].output) == 2


def test_a_decorated_view_can_return_a_status_with_its_response(relay_capture):
    app = flask.Flask(__name__)

    @app.get("/")
    @relay.agent
    def answer():
        return flask.Response(iter_text()), 201

    response = app.test_client().get("/")
    assert (response.status_code, response.text) == (201, "Hello")
    assert summarize_runs(relay_capture) == [("answer", "completed", 1, "Hello")]


@pytest.mark.parametrize("is_decorated", [True, False])
async def test_a_disconnect_cancels_the_agent_at_once(relay_capture, is_decorated):
    async def send(message):
        if message.get("body"):
            raise OSError("the client disconnected")

    if is_decorated:
        response = relay.agent("assistant")(lambda: StreamingResponse(iter_text()))()
    else:
        with relay.agent("assistant"):
            response = StreamingResponse(iter_text())
    with pytest.raises(ClientDisconnect):
        await response({"type": "http", "asgi": {"spec_version": "2.4"}}, None, send)
    assert summarize_runs(relay_capture) == [("assistant", "cancelled", 0, "Hel")]


def test_a_test_clients_response_does_not_extend_the_agent(relay_capture):
    app = flask.Flask(__name__)
    app.get("/")(lambda: "Hello")
    with relay.agent("tester"):
        response = app.test_client().get("/")
    assert summarize_runs(relay_capture) == [("tester", "completed", 0, None)]
    assert response.text == "Hello"


def test_the_body_object_of_another_framework_is_not_replaced(relay_capture):
    # Quart has this layout, and also uses the body as a context manager.
    response = werkzeug.sansio.response.Response()
    response.response = body = AsyncTextIterable()
    assert relay.agent("assistant")(lambda: response)().response is body
