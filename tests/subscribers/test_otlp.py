"""OTLP, as decoded by a receiver on loopback."""

import collections
import concurrent.futures
import contextlib
import json

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.sdk.trace import TracerProvider

import relay
from tests.otlp_receiver import get_attributes, get_spans
from tests.support import make_response, record_llm_call, record_tool_call


def test_a_run_becomes_a_trace(otlp_receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", otlp_receiver.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=blue")
    with relay.OtlpSink(), relay.tags(session_id="s1"), relay.agent("a", "task") as agent:
        record_llm_call("Hi", make_response(None, ("c1", "t", {"x": 1})))
        relay.mark("checkpoint", {"turn": 1})
        with (
            contextlib.suppress(KeyError),
            relay.tool("t", {"x": 1, "password": "hush"}, call_id="c1"),
        ):
            raise KeyError("x")
    llm, tool, root = otlp_receiver.spans
    assert [span.name for span in otlp_receiver.spans] == [
        "chat test-model",
        "execute_tool t",
        "invoke_agent a",
    ]
    assert {span.trace_id.hex() for span in otlp_receiver.spans} == {agent.uuid.replace("-", "")}
    assert (llm.parent_span_id, tool.parent_span_id, root.parent_span_id) == (
        root.span_id,
        root.span_id,
        b"",
    )
    assert root.start_time_unix_nano < llm.start_time_unix_nano < llm.end_time_unix_nano
    assert (
        get_attributes(llm).items()
        >= {
            "openinference.span.kind": "LLM",
            "session.id": "s1",
            "gen_ai.usage.input_tokens": 100,
            "llm.token_count.total": 120,
            "llm.input_messages.0.message.content": "Hi",
            "llm.output_messages.0.message.tool_calls.0.tool_call.function.name": "t",
        }.items()
    )
    assert json.loads(get_attributes(llm)["gen_ai.output.messages"])[0]["parts"][0][
        "arguments"
    ] == {"x": 1}
    assert not [key for key in get_attributes(root) if "token" in key]
    assert (tool.status.code, get_attributes(tool)["error.type"], tool.events[0].name) == (
        2,
        "KeyError",
        "exception",
    )
    assert (root.events[0].name, get_attributes(root.events[0])["data"]) == (
        "checkpoint",
        '{"turn":1}',
    )
    assert "hush" not in str(otlp_receiver.spans)
    assert {(path, headers["x-team"]) for path, headers in otlp_receiver.requests} == {
        ("/v1/traces", "blue")
    }


def test_spans_and_resumed_work_join_the_active_trace(otlp_receiver, captured_events):
    with relay.OtlpSink(otlp_receiver.url):
        with TracerProvider().get_tracer("app").start_as_current_span("request") as outer:
            with relay.scope("handler"), relay.agent("a"):
                carrier = relay.inject()
        with relay.resume(carrier), relay.agent("remote"):
            record_tool_call("t")
    context = outer.get_span_context()
    ids = {"trace_id": f"{context.trace_id:032x}", "span_id": f"{context.span_id:016x}"}
    agent, handler, _, remote = otlp_receiver.spans
    assert captured_events.starts("handler")[0].metadata == ids
    assert {span.trace_id.hex() for span in otlp_receiver.spans} == {ids["trace_id"]}
    assert (handler.parent_span_id.hex(), remote.parent_span_id) == (ids["span_id"], agent.span_id)


def record_private_run():
    """Record a run that has the word "private" in every field that can hold content."""
    with relay.agent("a", "private task", metadata={"note": "private"}) as agent:
        record_llm_call("private prompt", make_response("private answer", ("c1", "t", {})))
        relay.mark("checkpoint", "private data", metadata={"note": "private"})
        relay.score("good", True, comment="private comment")
        with contextlib.suppress(KeyError), relay.tool("t", {"x": "private"}):
            relay.mark("lookup", "private data")
            raise KeyError("private key")
        agent.output = "private result"
    relay.score("late", 1, on=agent, comment="private comment")
    relay.mark("unparented", "private data")


@pytest.mark.parametrize(
    ("mode", "has_content"),
    [
        *[(mode, False) for mode in ("NO_CONTENT", "False", "EVENT_ONLY", "misspelled")],
        *[(mode, True) for mode in ("SPAN_ONLY", "true")],
    ],
)
def test_the_environment_can_turn_content_off(otlp_receiver, monkeypatch, mode, has_content):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", mode)
    with relay.OtlpSink(otlp_receiver.url):
        record_private_run()
    assert ["private" in str(span) for span in otlp_receiver.spans] == [has_content] * 5
    llm, tool, *_ = otlp_receiver.spans
    assert get_attributes(llm)["gen_ai.usage.input_tokens"] == 100
    assert (tool.status.code, get_attributes(tool)["error.type"]) == (2, "KeyError")


@pytest.mark.parametrize("mode", ["NO_CONTENT", "true"])
def test_names_events_and_statuses_leak_nothing(otlp_receiver, monkeypatch, mode):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", mode)
    key = "sk-proj-" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7" * 3
    with relay.OtlpSink(otlp_receiver.url), relay.agent(f"agent {key}"):
        relay.mark(f"mark {key}", f"private {key}")
        with contextlib.suppress(ExceptionGroup), relay.tool("t"):
            raise ExceptionGroup(f"private {key}", [ValueError(key)])
        with relay.llm("m") as call:
            list(call.stream(iter([{"error": {"type": "private", "message": key}}])))
        with relay.llm("m") as call:
            call.output = {"id": "private customer", "name": "Ada"}
    assert key[8:30] not in str(otlp_receiver.spans)
    assert ["private" in str(span) for span in otlp_receiver.spans] == [mode == "true"] * 4


@pytest.mark.parametrize(
    "setting",
    ["OTEL_SDK_DISABLED=TRUE", "OTEL_TRACES_EXPORTER=none", "OTEL_TRACES_SAMPLER=always_off"],
)
def test_the_environment_can_turn_export_off(otlp_receiver, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    with relay.OtlpSink(otlp_receiver.url) as sink:
        record_private_run()
        assert sink.flush()
    assert otlp_receiver.requests == []


def test_the_environment_limits_attributes_and_events(otlp_receiver, monkeypatch):
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "6")
    monkeypatch.setenv("OTEL_ATTRIBUTE_COUNT_LIMIT", "2")
    monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "5")
    monkeypatch.setenv("OTEL_SPAN_EVENT_COUNT_LIMIT", "1")
    with relay.OtlpSink(otlp_receiver.url):
        record_private_run()
    spans = otlp_receiver.spans
    events = [event for span in spans for event in span.events]
    assert [event.name for event in events] == ["exception", "checkpoint"]
    assert [len(item.attributes) for item in (*spans, *events)] == [5] * 5 + [2] * 2
    values = [value for item in (*spans, *events) for value in get_attributes(item).values()]
    assert max(len(value) for value in values if isinstance(value, str)) == 6


def test_a_ratio_sampler_keeps_entire_traces_and_agrees_with_the_sdk(otlp_receiver, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.25")
    tracer, sampled_ids = TracerProvider().get_tracer("app"), []
    with relay.OtlpSink(otlp_receiver.url):
        for _ in range(200):
            with relay.agent("a"):
                record_tool_call("t")
            with tracer.start_as_current_span("request") as outer, relay.scope("handler"):
                if outer.is_recording():
                    sampled_ids.append(outer.get_span_context().trace_id.to_bytes(16))
    trace_ids = collections.defaultdict(list)
    for span in otlp_receiver.spans:
        trace_ids[span.name].append(span.trace_id)
    assert trace_ids["handler"] == sampled_ids
    assert trace_ids["invoke_agent a"] == trace_ids["execute_tool t"]
    assert 15 < len(trace_ids["invoke_agent a"]) < 90


@pytest.mark.parametrize("name", ["OTEL_ATTRIBUTE_COUNT_LIMIT", "OTEL_TRACES_SAMPLER_ARG"])
def test_an_invalid_restriction_raises(otlp_receiver, monkeypatch, name):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv(name, "-1")
    with pytest.raises(ValueError, match=f"{name} must be .*, not '-1'"):
        relay.OtlpSink(otlp_receiver.url)


def test_a_model_call_has_the_genai_attributes(otlp_receiver):
    request = {"messages": [], "temperature": 1, "max_completion_tokens": 50, "seed": "text"}
    usage = {"input_tokens": 3, "output_tokens": 1, "cache_creation_input_tokens": 7}
    with relay.OtlpSink(otlp_receiver.url):
        with relay.llm("in-house", request, metadata={"relay.host": "models.test"}) as call:
            call.output = {"id": "msg_7", "type": "message", "content": [], "usage": usage}
    attributes = get_attributes(otlp_receiver.spans[0])
    assert "gen_ai.request.seed" not in attributes
    assert (
        attributes.items()
        >= {
            "gen_ai.provider.name": "unknown",
            "server.address": "models.test",
            "gen_ai.response.id": "msg_7",
            "gen_ai.usage.cache_write.input_tokens": 7,
            "gen_ai.request.temperature": 1.0,
            "gen_ai.request.max_tokens": 50,
        }.items()
    )


def test_a_503_is_retried_and_a_400_is_not(otlp_receiver, log_messages):
    with relay.OtlpSink(otlp_receiver.url) as sink:
        otlp_receiver.statuses = [503] * 8
        record_tool_call("kept")
        assert sink.flush()
        otlp_receiver.statuses, otlp_receiver.requests = [400], []
        record_tool_call("refused")
        assert not sink.flush()
    assert [span.name for span in otlp_receiver.spans] == ["execute_tool kept"]
    assert (len(otlp_receiver.requests), sink.stats.failed) == (1, 1)
    assert "HTTP 400" in log_messages[-1]


def test_an_oversized_span_does_not_fail_its_batch(otlp_receiver, log_messages):
    otlp_receiver.limit = 20_000
    with relay.OtlpSink(otlp_receiver.url) as sink:
        for n in range(9):
            record_tool_call(f"t{n}", "x" * (50_000 if n == 4 else 10))
    assert ["input.value" in get_attributes(span) for span in otlp_receiver.spans] == [
        n != 4 for n in range(9)
    ]
    assert sink.stats.delivered == 18 and "without its payloads" in log_messages[0]


def test_an_unresponsive_collector_does_not_block_exit(otlp_receiver, run_program, tmp_path):
    otlp_receiver.statuses = [None] * 9
    _, stderr = run_program(f"""
        import os
        os.environ["OTEL_EXPORTER_OTLP_TIMEOUT"] = "1000"
        relay.OtlpSink({otlp_receiver.url!r}).register()
        with relay.tool("t"):
            pass
    """)
    assert "not delivered to OtlpSink" in stderr


REJECTION = messages.ExportTraceServiceResponse(
    partial_success={"rejected_spans": 1, "error_message": "too old"}
)


@pytest.mark.parametrize(
    ("status", "body", "expected_message"),
    [
        (200, REJECTION.SerializeToString(), "too old"),
        (200, b'{"partialSuccess": {"rejectedSpans": "1", "errorMessage": "too old"}}', "too old"),
        (307, b"", "redirects to /elsewhere"),
    ],
)
def test_spans_that_the_collector_rejects_are_counted(
    otlp_receiver, log_messages, status, body, expected_message
):
    otlp_receiver.statuses, otlp_receiver.body = [status], body
    with relay.OtlpSink(otlp_receiver.url) as sink:
        record_tool_call("t")
        assert not sink.flush()
    assert sink.stats.failed == 1 and expected_message in log_messages[0]


def test_retry_after_is_honoured_beyond_the_exporters_timeout(
    otlp_receiver, log_messages, monkeypatch
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
    otlp_receiver.statuses, otlp_receiver.retry_after = [429], "2"
    with relay.OtlpSink(otlp_receiver.url) as sink:
        record_tool_call("t")
        assert sink.flush()
    rejected_time, accepted_time = otlp_receiver.times
    assert accepted_time - rejected_time >= 2 and "HTTP 429" in log_messages[0]


@pytest.fixture
def grpc_receiver(monkeypatch):
    class Service(service.TraceServiceServicer):
        def Export(self, request, context):
            response = (
                self.answers.pop(0) if self.answers else messages.ExportTraceServiceResponse()
            )
            if type(response) is tuple:
                context.set_trailing_metadata(response[1])
                context.abort(response[0], "not now")
            self.spans.extend(get_spans(request))
            return response

    receiver = Service()
    options = [("grpc.max_receive_message_length", 20_000)]
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1), options=options)
    service.add_TraceServiceServicer_to_server(receiver, server)
    port = server.add_insecure_port("127.0.0.1:0")
    vars(receiver).update(spans=[], answers=[], url=f"http://127.0.0.1:{port}")
    server.start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    yield receiver
    server.stop(0).wait()


def test_throttled_grpc_exports_are_retried(grpc_receiver, log_messages):
    status = status_pb2.Status()
    status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"nanos": 10**8}))
    grpc_receiver.answers = [
        (grpc.StatusCode.UNAVAILABLE, []),
        (
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            [("grpc-status-details-bin", status.SerializeToString())],
        ),
    ]
    with relay.OtlpSink(grpc_receiver.url) as sink:
        record_tool_call("t", "in")
        assert sink.flush()
    assert [get_attributes(span)["input.value"] for span in grpc_receiver.spans] == ["in"]


def test_grpc_size_errors_drop_payloads_and_permanent_errors_fail(grpc_receiver, log_messages):
    with relay.OtlpSink(grpc_receiver.url) as sink:
        record_tool_call("large", "x" * 50_000)
        assert sink.flush()
        for response in (REJECTION, (grpc.StatusCode.INVALID_ARGUMENT, [])):
            grpc_receiver.answers = [response]
            record_tool_call("refused")
            assert not sink.flush()
    assert (
        get_attributes(grpc_receiver.spans[0])["relay.payloads_dropped"] and sink.stats.failed == 2
    )


def test_a_score_on_the_uuid_of_an_ended_span_is_in_its_trace(otlp_receiver):
    with relay.OtlpSink(otlp_receiver.url):
        with relay.agent("planner"), relay.agent("helper") as subagent:
            pass
        relay.score("good", True, on=subagent.uuid)
    helper, _, score = otlp_receiver.spans
    assert (score.trace_id, score.parent_span_id) == (helper.trace_id, helper.span_id)


def test_a_score_goes_to_its_trace_or_fails(otlp_receiver, relay_capture, log_messages):
    with relay.scope("program"), relay.agent("planner") as planner, relay.agent("helper") as helper:
        pass
    with relay.resume({"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}), relay.agent("x") as joined:
        carrier = relay.inject()
    with relay.OtlpSink(otlp_receiver.url) as sink:
        for target in (planner.uuid, helper.uuid, joined.uuid, relay_capture.runs[-1]):
            relay.score("good", True, on=target)
        with relay.resume(carrier):
            relay.score("good", True)
    trace_ids = [span.trace_id.hex() for span in otlp_receiver.spans]
    assert trace_ids == [planner.uuid.replace("-", ""), "a" * 32, "a" * 32]
    assert sink.stats.failed == 2
    assert "scores were not sent" in log_messages[0]
