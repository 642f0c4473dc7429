import json
import threading

import pytest
import requests
import uvicorn
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

import relay
from tests.support import (
    RESTART_BOUNDARY,
    get_parent_names,
    get_results,
    make_response,
    record_llm_call,
    summarize_steps,
    wait_until,
    walk_trajectories,
)

REMOTE_PROGRAM = """
    import json, sys, time
    real_time_ns = time.time_ns
    time.time_ns = lambda: real_time_ns() + int(sys.argv[2]) * 10**9
    relay.JsonlSink("remote.jsonl").register()
    with relay.resume(json.loads(sys.argv[1])), relay.agent("remote", "the task") as agent:
        agent.output = "done"
"""


@pytest.mark.parametrize("skew_seconds", [-30, 30])
def test_two_processes_produce_one_trajectory_despite_clock_skew(
    run_program, tmp_path, skew_seconds
):
    with relay.JsonlSink(tmp_path / "local.jsonl"), relay.agent("local"):
        record_llm_call("Go", make_response(None, ("c", "delegate", {})))
        with relay.tool("delegate", {}):
            run_program(REMOTE_PROGRAM, json.dumps(relay.inject()), skew_seconds)
        run_program(REMOTE_PROGRAM, json.dumps(relay.inject()), skew_seconds)
        record_llm_call("And?", make_response("Finished."))
    root, first, second = walk_trajectories(relay.to_atif(relay.read(*tmp_path.glob("*.jsonl"))))
    assert (
        summarize_steps(first)
        == summarize_steps(second)
        == [("user", "the task"), ("agent", "done")]
    )
    assert [step[:2] for step in summarize_steps(root)] == [
        ("user", "Go"),
        ("agent", ""),
        ("agent", ""),
        RESTART_BOUNDARY,
        ("user", "And?"),
        ("agent", "Finished."),
    ]
    assert (
        get_results(root["steps"][1])[0]["subagent_trajectory_ref"][0]["trajectory_id"]
        == first["trajectory_id"]
    )


def test_the_carrier_is_valid_w3c_and_includes_tags_only_on_request(captured_events):
    assert relay.inject() == {}
    with relay.tags(user_id="é\r\nX: 1", api_key="hush"), relay.agent("a") as agent:
        untagged, tagged = relay.inject(), relay.inject(tags=True)
    context = trace.get_current_span(
        TraceContextTextMapPropagator().extract(untagged)
    ).get_span_context()
    assert context.is_valid and f"{context.trace_id:032x}" == agent.uuid.replace("-", "")
    assert all(value.isascii() and value.isprintable() for value in tagged.values())
    for carrier in (untagged, {key.title(): value for key, value in tagged.items()}):
        with relay.resume(carrier):
            relay.mark("there")
    assert [mark.metadata.get("user_id") for mark in captured_events.marks()] == [None, "é\r\nX: 1"]
    assert get_parent_names(captured_events.events)["there"] == "a" and "hush" not in str(tagged)


TRACE_ID, SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def test_an_external_traceparent_is_propagated_with_its_flags_and_state(captured_events):
    incoming_carrier = {"traceparent": f"00-{TRACE_ID}-{SPAN_ID}-00", "tracestate": "v=1,w=2"}
    with relay.resume(incoming_carrier):
        assert relay.inject() == incoming_carrier
        with relay.scope("request"), relay.agent("a") as agent:
            first = relay.inject()
    with relay.resume(first), relay.tool("t") as tool:
        second = relay.inject()
    for carrier, scope in ((first, agent), (second, tool)):
        assert carrier["traceparent"] == f"00-{TRACE_ID}-{scope.uuid.replace('-', '')[16:]}-00"
        assert carrier["tracestate"] == "v=1,w=2"
    request = captured_events.starts("request")[0]
    assert request.parent_uuid is None
    assert (request.metadata["trace_id"], request.metadata["span_id"]) == (TRACE_ID, SPAN_ID)


def test_the_flags_and_state_of_an_active_span_are_propagated(captured_events):
    context = trace.SpanContext(
        int(TRACE_ID, 16), 7, True, trace_state=trace.TraceState([("v", "1")])
    )
    with trace.use_span(trace.NonRecordingSpan(context)), relay.agent("a"):
        carrier = relay.inject()
    assert (carrier["traceparent"][-3:], carrier["tracestate"]) == ("-00", "v=1")


@pytest.mark.parametrize(
    "carrier",
    [
        None,
        7,
        "text",
        {},
        {1: 2},
        {"relay-context": '1;";x;1'},
        {"relay-context": b"1"},
        {"relay-tags": "%5B"},
    ],
)
def test_a_malformed_carrier_starts_a_new_run(captured_events, carrier):
    with relay.agent("worker"), relay.resume(carrier), relay.agent("job"):
        pass
    assert get_parent_names(captured_events.events)["job"] is None


@pytest.mark.parametrize("trust", [False, True])
def test_the_asgi_middleware_resumes_a_carrier_only_if_trusted(captured_events, trust):
    def handle_request(request):
        relay.mark("handled")
        return PlainTextResponse("ok", 201)

    app = relay.AsgiMiddleware(Starlette(routes=[Route("/ask", handle_request)]), trust=trust)
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_config=None))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        port = server.servers[0].sockets[0].getsockname()[1]
        with relay.tool("caller"):
            assert (
                requests.get(f"http://127.0.0.1:{port}/ask?q=private", headers=relay.inject()).text
                == "ok"
            )
    finally:
        server.should_exit = True
        thread.join()
    assert get_parent_names(captured_events.events) == {
        "caller": None,
        "GET /ask": "caller" if trust else None,
        "handled": "GET /ask",
    }
    assert captured_events.ends("GET /ask")[0].metadata == {"http.status": 201}
    assert "private" not in str(captured_events.events)
