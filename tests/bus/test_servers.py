"""Relay under real servers, and under gevent."""

import contextlib
import json
import signal
import subprocess
import sys

import pytest
import requests

from tests.nats_server import find_free_port
from tests.support import read_jsonl, wait_until

pytestmark = pytest.mark.framework

PATCH = "from gevent import monkey; monkey.patch_all()"
SINKS = "relay.JsonlSink('log.jsonl').register(); relay.AtifSink('runs').register()"
CALL = """
def record_answer():
    with relay.llm("m", {"messages": [{"role": "user", "content": "hi"}]}) as call:
        call.output = {"content": "ANSWER"}
"""
ASGI = f"""
import contextlib, relay
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
{CALL}
@contextlib.asynccontextmanager
async def lifespan(app):
    {SINKS}
    yield
app = Starlette(routes=[Route("/", lambda _: record_answer() or Response())], lifespan=lifespan)
"""
WSGI = f"""
import relay
{SINKS}
{CALL}
def app(environment, start_response):
    relay.agent("request")(record_answer)()
    start_response("200 OK", [])
    return []
"""


def count_answers(directory):
    trajectories = [json.loads(path.read_text()) for path in directory.glob("runs/*.json")]
    return sum(
        step["message"] == "ANSWER" for trajectory in trajectories for step in trajectory["steps"]
    )


@pytest.mark.parametrize(
    ("source", "command", "exit_status"),
    [
        (ASGI, "uvicorn --port {}", -signal.SIGTERM),
        (ASGI, "uvicorn --workers 2 --port {}", 0),
        (WSGI, "gunicorn --preload --workers 2 --bind 127.0.0.1:{}", 0),
        (WSGI, "gunicorn --preload --worker-class gevent --bind 127.0.0.1:{}", 0),
        (f"{PATCH}{WSGI}", "gunicorn --preload --worker-class gevent --bind 127.0.0.1:{}", 0),
    ],
    ids=["uvicorn", "uvicorn's workers", "gunicorn", "gevent worker", "gevent first"],
)
def test_a_graceful_shutdown_keeps_every_call(tmp_path, monkeypatch, source, command, exit_status):
    def is_serving():
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}", timeout=30).ok

    monkeypatch.setenv("HOME", str(tmp_path))  # gunicorn creates its control socket there.
    (tmp_path / "app.py").write_text(source)
    port = find_free_port()
    arguments = [sys.executable, "-m", *command.format(port).split(), "app:app"]
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            for _ in range(100):
                wait_until(is_serving)
        finally:
            server.terminate()
        assert "Traceback" not in server.communicate(timeout=60)[1]
    assert (server.returncode, count_answers(tmp_path)) == (exit_status, 100)


@pytest.mark.parametrize(
    "setup",
    [
        f"{PATCH}; import relay; {SINKS}",
        f"from relay import agent; import relay; {PATCH}; {SINKS}",
        f"import relay; {SINKS}; {PATCH}",
    ],
    ids=["patch first", "import first", "register first"],
)
@pytest.mark.parametrize(
    ("exit_statement", "exit_status"), [("", 0), ("os.killpg(0, 15); gevent.sleep(99)", -15)]
)
def test_gevent_can_patch_before_or_after_registration(
    tmp_path, setup, exit_statement, exit_status
):
    source = f"""{setup}
import asyncio, gevent, os
{CALL}
async def collect_event(event):
    await asyncio.sleep(0)
    events.append(event)
@relay.agent
def run_agent():
    gevent.sleep(0.001)
    record_answer()
events = []
relay.subscribe(collect_event)
gevent.joinall([gevent.spawn(run_agent) for _ in range(100)])
assert relay.flush() and len(events) == 400
relay.mark("last")
{exit_statement}
"""
    process = subprocess.run(
        [sys.executable, "-c", source],
        cwd=tmp_path,
        capture_output=True,
        start_new_session=True,
        timeout=60,
    )
    assert (process.returncode, process.stderr, count_answers(tmp_path)) == (exit_status, b"", 100)
    assert len(read_jsonl(tmp_path / "log.jsonl")) == 401
