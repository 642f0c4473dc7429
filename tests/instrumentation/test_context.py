"""Under `relay.instrument()`, threads, pools and web requests inherit their parent scope."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

import relay
from tests.nats_server import find_free_port
from tests.support import get_parent_names, summarize_steps, wait_until

pytestmark = pytest.mark.usefixtures("instrumented")


def test_threads_and_pool_jobs_inherit_the_submitting_scope(captured_events):
    with ThreadPoolExecutor(1) as pool:
        for name in "ab":
            with relay.agent(name):
                pool.submit(relay.mark, f"job of {name}").result()
                (thread := threading.Thread(target=relay.mark, args=[f"thread of {name}"])).start()
                thread.join()
    parent_names = get_parent_names(captured_events.events)
    assert [
        parent_names[f"{worker_type} of {name}"]
        for name in "ab"
        for worker_type in ("job", "thread")
    ] == list("aabb")


def test_a_daemon_thread_loses_its_parent_when_the_run_ends(captured_events):
    def process_jobs():
        for name in iter(jobs.get, None):
            relay.mark(name)
            jobs.task_done()

    jobs = queue.Queue()
    with relay.agent("first"):
        threading.Thread(target=process_jobs, daemon=True).start()
        jobs.put("during")
        jobs.join()
    jobs.put("after")
    jobs.join()
    jobs.put(None)
    assert get_parent_names(captured_events.events) == {
        "first": None,
        "during": "first",
        "after": None,
    }


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.parametrize("job", ["relay.instrument() and job", "relay.bind(job)"])
def test_process_pool_jobs_inherit_the_submitting_scope(run_program, tmp_path, start_method, job):
    run_program(f"""
        import concurrent.futures, multiprocessing
        relay.JsonlSink("log.jsonl").register()
        def job(name):
            relay.mark(f"job of {{name}}")
        if __name__ == "__main__":
            context = multiprocessing.get_context({start_method!r})
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                for name in "ab":
                    with relay.agent(name):
                        target = {job}
                        pool.submit(target, name).result()
    """)
    parent_names = get_parent_names(list(relay.read(tmp_path / "log.jsonl")))
    assert (parent_names["job of a"], parent_names["job of b"]) == ("a", "b")


APPS = """
    relay.JsonlSink("log.jsonl").register()
    relay.instrument()
    def wsgi(environ, start_response):
        start_response("200 OK", [])
        if environ["PATH_INFO"] == "/ask":
            relay.mark("m", {"n": 1})
        yield b"ok"
    async def asgi(request, receive, send):
        if request["type"] == "http":
            body = b"".join(wsgi({"PATH_INFO": request["path"]}, lambda *_: None))
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": body})
"""
SERVERS = {
    "uvicorn": "import uvicorn; uvicorn.run(asgi, port=PORT, lifespan='off', access_log=False)",
    "hypercorn": "import asyncio, hypercorn.asyncio; config = hypercorn.Config();"
    " config.bind = ['127.0.0.1:PORT']; asyncio.run(hypercorn.asyncio.serve(asgi, config))",
    "waitress": "import waitress; waitress.serve(wsgi, listen='127.0.0.1:PORT')",
    "werkzeug": "import werkzeug; werkzeug.run_simple('127.0.0.1', PORT, wsgi)",
    "wsgiref": "from wsgiref.simple_server import make_server;"
    " make_server('127.0.0.1', PORT, wsgi).serve_forever()",
    "gunicorn": "import sys, gunicorn.app.wsgiapp as app;"
    " sys.argv[1:] = ['-b', '127.0.0.1:PORT', '--threads', '2', '__main__:wsgi']; app.run()",
}


@pytest.mark.parametrize("server", SERVERS)
def test_each_request_is_a_run_and_an_empty_request_is_not_recorded(
    start_program, tmp_path, server
):
    def try_get(path):
        try:
            return requests.get(f"http://127.0.0.1:{port}{path}").ok
        except requests.ConnectionError:
            return False

    port, log = find_free_port(), tmp_path / "log.jsonl"
    process = start_program(f"{APPS}    {SERVERS[server].replace('PORT', str(port))}")
    wait_until(lambda: try_get("/health"))
    assert try_get("/ask?q=private") and try_get("/ask")
    wait_until(lambda: log.read_bytes().count(b"\n") == 6)
    process.terminate()
    process.wait(60)
    assert [(run.name, run.status) for run in relay.runs(log)] == [("GET /ask", "completed")] * 2


def test_a_returned_generator_runs_in_the_scope_and_its_text_is_concatenated(captured_events):
    @relay.agent
    def answer(question):
        return (relay.mark("inside") or word for word in ("Hel", "lo"))

    words = answer("Hi")
    assert relay.current() is None and list(words) == ["Hel", "lo"]
    assert get_parent_names(captured_events.events)["inside"] == "answer"
    assert summarize_steps(captured_events.trajectory()) == [("user", "Hi"), ("agent", "Hello")]
