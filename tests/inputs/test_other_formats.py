"""ATIF v2, coding agents' logs and OTLP JSON as inputs.

``tests/gateway/test_coding_agents.py`` reads the logs that the real agents write.
"""

import base64
import contextlib
import gzip
import itertools
import json
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import atif
import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import relay
from tests.support import make_response, record_llm_call, record_tool_call

SESSION_ID = "376dc38c-6fc8-4ee4-a5b5-5190c6d5b22a"
SECRET = "ghp_" + "aB3dE5fG7hJ9kL1mN2pQ4rS6tU8vW0xY1z2A"
EVENTS_META = {"type": "meta", "meta": {"schema_version": "ATIF-v2.0", "document_type": "events"}}


@pytest.fixture(autouse=True)
def _enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_records(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def summarize_run(run):
    """Return each step's source, its text, and the name and the result of each of its calls."""
    return [
        (
            step["source"],
            step["message"],
            *(call["function_name"] for call in step.get("tool_calls", ())),
            *(result.get("content") for result in step.get("observation", {}).get("results", ())),
        )
        for step in run.trajectory()["steps"]
    ]


def make_events(trajectory_id="main", question="Hi", **header):
    action = {"action_id": "c1", "name": "lookup", "arguments": {"x": 1}}
    payloads = [
        {"trajectory": {"agent": {"name": "planner"}, **header}},
        {"step": {"source": "user", "content": [{"type": "text", "text": question}]}},
        {
            "step": {
                "source": "agent",
                "actions": [action],
                "metrics": {"input_tokens": 100, "output_tokens": 5},
            }
        },
        {"action": {"action_id": "c1", "errored": True, "output": [{"text": "no such key"}]}},
    ]
    return [
        {
            "type": "event",
            "session_id": "s1",
            "trajectory_id": trajectory_id,
            "event": {"event_id": f"e{index}", "timestamp": f"2026-01-01T00:00:0{index}Z"} | body,
        }
        for index, body in enumerate(payloads)
    ]


def write_trajectories(path, *events):
    write_records("source.tmp", [EVENTS_META, *events])
    atif.dump(atif.load_trajectories("source.tmp"), path)


def make_claude_records(question, *, agent_id=None, tool_result="hi", prompt=None):
    call = {"type": "tool_use", "id": "t1", "name": "Bash", "input": {"command": "echo hi"}}
    if prompt:
        call |= {"name": "Agent", "input": {"prompt": prompt}}
    usage = {"input_tokens": 100, "output_tokens": 5}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": tool_result}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "id": "m1", "content": [call], "usage": usage},
        {"role": "user", "content": [result | {"is_error": tool_result == "denied"}]},
    ]
    return [
        {
            "parentUuid": f"u{index - 1}" if index else None,
            "isSidechain": bool(agent_id),
            "agentId": agent_id,
            "type": message["role"],
            "message": message,
            "uuid": f"u{index}",
            "timestamp": f"2026-01-01T00:00:0{index}Z",
            "sessionId": SESSION_ID,
        }
        for index, message in enumerate(messages)
    ]


EXPECTED_STEPS = [("user", "Hi"), ("agent", "", "lookup", "no such key")]


def test_every_encoding_of_a_v2_run_is_one_run():
    write_records("runs/events.jsonl", [EVENTS_META, *make_events()])
    write_records("runs/headerless.ndjson", make_events())
    write_trajectories("runs/main.atif.jsonl", *make_events())
    content = Path("runs/main.atif.jsonl").read_bytes()
    Path("runs/main.atif.jsonl.gz").write_bytes(gzip.compress(content))
    Path("runs/windows.jsonl").write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))
    Path("runs/concatenated.jsonl").write_bytes(content * 2)
    for path in ["runs", *Path("runs").iterdir()]:
        (run,) = relay.runs(path, strict=True)
        assert summarize_run(run) == EXPECTED_STEPS
        assert (run.id, run.totals.prompt_tokens, run.totals.failures) == ("main", 100, 1)


def test_interleaved_runs_and_subagents_are_separated():
    lineage = {"parent_trajectory_id": "a", "parent_reason": "subagent", "parent_action_id": "c1"}
    streams = make_events("child", **lineage), make_events("a"), make_events("b", "Other")
    write_records("events.jsonl", [event for row in zip(*streams, strict=True) for event in row])
    runs = relay.runs("events.jsonl", strict=True)
    assert [(run.id, run.totals.prompt_tokens) for run in runs] == [("a", 200), ("b", 100)]


def test_different_runs_with_one_id_are_both_kept(call_cli):
    write_records("runs/first.jsonl", make_events())
    write_records("runs/second.jsonl", make_events(question="Other"))
    assert "added 2 runs" in call_cli("import", "runs")[1]
    assert "added 0 runs to .relay (0 new events)" in call_cli("import", "runs")[1]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("producer", ["relay", "other"])
def test_a_v1_and_a_v2_file_of_a_run_are_one_run(call_cli, producer, order):
    with relay.JsonlSink("run.jsonl"), relay.agent("planner"):
        record_llm_call("Hi", make_response("Hello"))
    trajectory = next(relay.runs("run.jsonl")).trajectory()
    if producer == "other":
        trajectory = trajectory | {"session_id": "s1", "trajectory_id": None, "extra": None}
    paths = ["runs/trajectory.json", "runs/trajectory.atif.jsonl"]
    write_records(paths[0], [trajectory])
    atif.dump(atif.load_trajectories(paths[0]), paths[1])
    assert [run.totals.llm_calls for run in relay.runs(*paths[::order])] == [1]
    for path in [*paths[::order], "runs", *paths]:
        call_cli("import", path)
    assert [run.totals.llm_calls for run in relay.runs()] == [1]


def test_a_v2_file_without_the_continuation_is_not_another_run():
    def make_trajectory(message):
        steps = [{"step_id": 1, "source": "user", "message": message}]
        agent = {"name": "planner", "version": "1"}
        return {"schema_version": "ATIF-v1.6", "session_id": "s1", "agent": agent, "steps": steps}

    reference = {"continued_trajectory_ref": "second.json"}
    write_records("runs/first.json", [make_trajectory("First") | reference])
    write_records("runs/second.json", [make_trajectory("Second")])
    atif.dump(atif.load_trajectories("runs/first.json"), "runs/first.atif.jsonl")
    (run,) = relay.runs("runs")
    assert summarize_run(run)[-1] == ("user", "Second")


def test_nearly_valid_events_are_read():
    events = make_events()
    events[1]["event"]["step"]["content"] = "Hi"
    events[2]["event"]["step"]["actions"][0]["arguments"] = '{"x": 1}'
    events[3]["event"]["timestamp"] = "2026-01-01 00:00:03+0000"
    write_records("events.jsonl", events)
    (run,) = relay.runs("events.jsonl", strict=True)
    assert summarize_run(run) == EXPECTED_STEPS
    assert run.trajectory()["steps"][1]["tool_calls"][0]["arguments"] == {"x": 1}


def test_an_invalid_optional_field_does_not_lose_its_record():
    events, problems = make_events(), []
    events[2]["event"]["step"]["metrics"]["output_tokens"] = "n/a"
    write_records("events.jsonl", events)
    (run,) = relay.runs("events.jsonl", on_problem=problems.append)
    assert (summarize_run(run), run.totals.prompt_tokens) == (EXPECTED_STEPS, 100)
    (problem,) = problems
    assert "events.jsonl:3: invalid ATIF v2 field event.step.metrics.output_tokens" in str(problem)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"ATIF-v2.0", b"ATIF-v3.0", "bad.jsonl:1: ATIF-v3.0 is not supported"),
        (b'"source":"user"', b'"source":[]', "bad.jsonl:4: invalid ATIF v2 field step.source: "),
        (b'"source":"user"', b'"source":', "bad.jsonl:4: not valid JSON"),
        (b'"step_count":2', b'"step_count":3', "step_count is 3, but the file has 2 steps"),
        (b'"name":"planner"', b'"name":5', "bad.jsonl:3: invalid ATIF v2 field trajectory.agent"),
    ],
)
def test_an_invalid_v2_file_is_reported_and_its_directory_is_read(call_cli, old, new, message):
    write_records("runs/good.jsonl", make_events("good", "Other"))
    write_trajectories("runs/bad.jsonl", *make_events())
    Path("runs/bad.jsonl").write_bytes(Path("runs/bad.jsonl").read_bytes().replace(old, new))
    stdout, stderr = call_cli("show", "runs", "--conversation")
    assert "Other" in stdout
    assert message in stderr
    assert message in call_cli("show", "runs", "--strict", status=1)[1]


def test_a_truncated_gzip_file_is_read_up_to_the_damage(call_cli):
    write_records("events.jsonl", make_events())
    Path("events.gz").write_bytes(gzip.compress(Path("events.jsonl").read_bytes())[:-6])
    stdout, stderr = call_cli("show", "events.gz")
    assert "lookup" in stdout
    assert "events.gz:5: the compressed data is corrupt or truncated" in stderr


def test_a_file_without_a_run_is_an_error(call_cli):
    write_records("empty.jsonl", [EVENTS_META])
    assert "empty.jsonl: no readable messages" in call_cli("show", "empty.jsonl", status=1)[1]


@pytest.fixture
def _restore_sigterm():
    previous_handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, previous_handler)


@pytest.mark.usefixtures("_restore_sigterm")
def test_tail_prints_a_session_and_its_atof_conversion(call_cli):
    write_records("session.jsonl", make_claude_records("Hi", tool_result=f"token {SECRET}"))
    call_cli("convert", "session.jsonl", "--to", "atof", "-o", "events.jsonl")
    for name in ("session", "events"):
        Path(f"{name}.gz").write_bytes(gzip.compress(Path(f"{name}.jsonl").read_bytes()))
    stdout, _ = call_cli("tail", "session.gz")
    assert "tool Bash" in stdout and "token [REDACTED]" in stdout
    assert call_cli("tail", "events.gz", "--no-redact")[0] == stdout


@pytest.mark.stress
@pytest.mark.parametrize("path", ["project", "project/session.jsonl"])
def test_tail_follows_a_growing_session(path):
    records = make_claude_records("Hi", tool_result="finished")
    write_records("project/session.jsonl", records[:2])
    command = [sys.executable, "-m", "relay", "tail", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        try:
            assert any("Bash()" in line for line in process.stdout)
            with open("project/session.jsonl", "a") as file:
                file.write(json.dumps(records[2]) + "\n")
            lines = list(itertools.takewhile(lambda line: "→ finished" not in line, process.stdout))
            assert process.poll() is None
            assert not any("llm" in line for line in lines)
        finally:
            process.terminate()


def test_atof_output_keeps_logged_runs_and_trajectories_that_share_an_id(call_cli):
    write_records("runs/first.jsonl", make_events())
    write_records("runs/second.jsonl", make_events(question="Other"))
    with relay.JsonlSink("runs/run.jsonl"), relay.agent("planner"):
        record_llm_call("Logged", make_response("Hello"))
    assert "wrote 3 runs" in call_cli("convert", "runs", "--to", "atof", "-o", "all.jsonl")[1]
    call_cli("validate", "--strict", "all.jsonl")
    assert sorted(map(summarize_run, relay.runs("all.jsonl"))) == sorted(
        map(summarize_run, relay.runs("runs"))
    )


def test_a_v2_subagent_in_another_file_joins_its_parent():
    lineage = {"parent_reason": "subagent", "parent_action_id": "c1"}
    for directory in ("first", "second"):
        write_records(f"runs/{directory}/root.jsonl", make_events("main", directory))
        for name, parent_id in (("a", "b"), ("b", "main")):
            events = make_events(name, parent_trajectory_id=parent_id, **lineage)
            write_records(f"runs/{directory}/{name}.jsonl", events)
    assert [run.totals.prompt_tokens for run in relay.runs("runs", strict=True)] == [300, 300]
    (run,) = relay.runs("runs/first/a.jsonl", "runs/first/b.jsonl")
    assert (run.id, run.totals.prompt_tokens) == ("b", 200)


@pytest.mark.parametrize(
    "document",
    [
        {"steps": [{"step_id": "build", "run": "make"}]},
        [{"step_id": 1, "source": "ci"}],
        {"properties": {"schema_version": {"default": "ATIF-v1.7"}, "step_id": {}}},
        {"trajectory_format": "ATIF-v1.7"},
        {"trajectory_format": "ATIF-v2.0"},
    ],
)
def test_json_that_only_mentions_atif_is_ignored_in_a_directory(document):
    write_records("runs/events.jsonl", make_events())
    Path("runs/result.json").write_text(json.dumps(document, indent=2))
    assert [run.id for run in relay.runs("runs", strict=True)] == ["main"]


def test_replay_explains_what_it_requires():
    write_records("session.jsonl", make_claude_records("Hi"))
    with pytest.raises(relay.LogError, match="no requests to match"), relay.replay("session.jsonl"):
        pass


def test_a_finding_of_the_consolidation_is_a_warning(call_cli):
    events = make_events()
    events[2]["event"]["branch"] = {"after_event_id": "missing"}
    write_records("events.jsonl", events)
    _, stderr = call_cli("show", "events.jsonl", "--strict")
    assert stderr.startswith("relay: events.jsonl:main: warning: ")
    assert "missing" in stderr


def test_an_agent_without_a_name_is_reported_and_read():
    problems = []
    write_records("events.jsonl", make_events()[1:])
    (run,) = relay.runs("events.jsonl", on_problem=problems.append)
    assert summarize_run(run) == EXPECTED_STEPS
    assert "consolidation-missing-agent-name" in problems[0].message


def test_a_claude_code_session_has_its_subagents():
    write_records(f"project/{SESSION_ID}.jsonl", make_claude_records("Hi", prompt="Outer"))
    directory = f"project/{SESSION_ID}/subagents"
    outer = make_claude_records("Outer", agent_id="a1", prompt="Other", tool_result="agentId: b2")
    write_records(f"{directory}/agent-a1.jsonl", outer)
    inner = make_claude_records("Inner", agent_id="b2", tool_result="denied")
    write_records(f"{directory}/agent-b2.jsonl", inner)
    write_records(f"{directory}/agent-c3.jsonl", [])
    write_records("project/empty.jsonl", [{"type": "queue-operation", "sessionId": "other"}])
    write_records("project/chat.jsonl", [{"messages": [{"role": "user", "content": "Hi"}]}])
    for path in ("project", f"project/{SESSION_ID}.jsonl"):
        (run,) = relay.runs(path, strict=True)
        assert (run.id, run.totals.prompt_tokens, run.totals.failures) == (SESSION_ID, 300, 1)
        (subagent,) = run.trajectory()["subagent_trajectories"]
        assert subagent["subagent_trajectories"][0]["steps"][0]["message"] == "Inner"
    (run,) = relay.runs(f"{directory}/agent-b2.jsonl")
    assert summarize_run(run) == [("user", "Inner"), ("agent", "", "Bash", "denied")]
    durations = {span.category: span.seconds for span in run.walk()}
    assert durations == {"agent": 2, "llm": 1, "tool": 1}


def test_an_imported_session_is_redacted_searchable_and_updated(call_cli):
    records = make_claude_records("Find the needle", tool_result=f"token {SECRET}")
    write_records("session.jsonl", records[:2])
    assert "added 1 run " in call_cli("import", "session.jsonl")[1]
    write_records("session.jsonl", records)
    assert "added 0 runs to .relay (1 new event)" in call_cli("import", "session.jsonl")[1]
    stdout, _ = call_cli("show", "--grep", "needle", "--conversation", "--no-redact")
    assert "token " in stdout
    assert SECRET not in stdout + call_cli("convert", "session.jsonl")[0]
    assert SECRET in call_cli("convert", "session.jsonl", "--no-redact")[0]


def test_a_trajectory_beside_its_native_log_is_one_run():
    """Harbor keeps both in a trial's directory."""
    write_records(f"trial/sessions/{SESSION_ID}.jsonl", make_claude_records("Hi"))
    steps = [{"step_id": 1, "source": "user", "message": "Hi"}]
    trajectory = {"schema_version": "ATIF-v1.6", "agent": {"name": "trial", "version": "1"}}
    write_records("trial/run.json", [trajectory | {"session_id": SESSION_ID, "steps": steps}])
    assert [run.name for run in relay.runs("trial")] == ["trial"]


def test_a_cursor_transcript_has_its_subagents():
    def make_records(question, block):
        return [
            {"role": "user", "message": {"content": [{"type": "text", "text": question}]}},
            {"role": "assistant", "message": {"content": [block]}},
        ]

    directory = f"agent-transcripts/{SESSION_ID}"
    call = {"type": "tool_use", "name": "Task", "input": {"prompt": "Inner"}}
    write_records(f"{directory}/{SESSION_ID}.jsonl", make_records("Hi", call))
    answer = {"type": "text", "text": "done"}
    write_records(f"{directory}/subagents/{SESSION_ID[:-1]}0.jsonl", make_records("Inner", answer))
    (run,) = relay.runs("agent-transcripts", strict=True)
    assert [step[:3] for step in summarize_run(run)] == [("user", "Hi"), ("agent", "", "Task")]
    (subagent,) = run.trajectory()["subagent_trajectories"]
    assert [step["message"] for step in subagent["steps"]] == ["Inner", "done"]


def encode_otlp_json(request):
    """Return OTLP JSON, which differs from Protobuf's JSON mapping in its hexadecimal ids."""
    document = MessageToDict(request, use_integers_for_enums=True)
    for span in document["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
            span[key] = base64.b64decode(span[key]).hex()
    return document


def test_spans_of_the_opentelemetry_sdk_are_read():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("application")

    def encode_message(role, text):
        return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])

    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "test-model",
        "gen_ai.input.messages": encode_message("user", "Hi"),
        "gen_ai.output.messages": encode_message("assistant", "Hello"),
        "gen_ai.usage.input_tokens": 100,
    }
    tracer.start_span("chat test-model", attributes=attributes).end()
    tracer.start_span("GET /health").end()
    request = encode_spans(exporter.get_finished_spans())
    Path("otlp.json").write_text(json.dumps(encode_otlp_json(request), indent=2))
    Path("protobuf.json").write_text(json.dumps(MessageToDict(request)))
    for path in ("otlp.json", "protobuf.json", "."):
        (run,) = relay.runs(path, strict=True)
        assert summarize_run(run) == [("user", "Hi"), ("agent", "Hello")]
        assert (run.status, run.totals.prompt_tokens) == ("completed", 100)


def test_spans_of_the_otlp_sink_are_read_from_several_files(otlp_receiver):
    with relay.OtlpSink(otlp_receiver.url), relay.agent("planner"):
        messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
        calls = ("c1", "lookup", {"x": 1}), ("c2", "fetch", {})
        messages.append(record_llm_call(messages, make_response(None, *calls)))
        record_tool_call("lookup", {"x": 1}, "found", call_id="c1")
        with contextlib.suppress(KeyError), relay.tool("fetch", {}, call_id="c2"):
            raise KeyError("page")
        messages.append({"role": "tool", "tool_call_id": "c1", "content": "found"})
        messages.append({"role": "tool", "tool_call_id": "c2", "content": "failed"})
        record_llm_call(messages, make_response("Hello"))
    for index, span in enumerate(otlp_receiver.spans):
        request = ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": [span]}]}])
        write_records(f"traces/{index}.jsonl", [encode_otlp_json(request)])
    (run,) = relay.runs("traces", strict=True)
    *prompt, call_step, answer = summarize_run(run)
    assert (*prompt, answer) == (("system", "Be brief"), ("user", "Hi"), ("agent", "Hello"))
    assert call_step[:5] == ("agent", "", "lookup", "fetch", "found")
    totals = run.totals
    assert (run.name, totals.llm_calls, totals.tool_calls, totals.failures) == ("planner", 2, 2, 1)
    assert (totals.prompt_tokens, totals.completion_tokens) == (200, 40)


def test_each_trace_of_a_session_is_the_run_that_relay_recorded(otlp_receiver):
    with relay.JsonlSink("run.jsonl"), relay.OtlpSink(otlp_receiver.url):
        for question in ("First", "Second"):
            with relay.tags(session_id="s1"), relay.agent("planner"):
                record_llm_call(question, make_response(None, ("c1", "delegate", {})))
                with relay.tool("delegate", {}, call_id="c1"), relay.agent("worker"):
                    record_llm_call("Inner", make_response("Done"))
    scope_spans = [{"scope": {"name": "relay"}, "spans": otlp_receiver.spans}]
    request = ExportTraceServiceRequest(resource_spans=[{"scope_spans": scope_spans}])
    write_records("traces.json", [encode_otlp_json(request)])

    def summarize_runs(path):
        return [
            (run.id, run.session_id, run.totals.prompt_tokens, [span.name for span in run.walk()])
            for run in relay.runs(path, strict=True)
        ]

    assert summarize_runs("traces.json") == summarize_runs("run.jsonl") == summarize_runs(".")


@pytest.mark.stress
def test_memory_does_not_grow_with_the_number_of_runs(call_cli):
    def measure_peak_bytes(run_count):
        with relay.JsonlSink(log_path := f"{run_count}.jsonl"), relay.tags(session_id="s1"):
            for _ in range(run_count):
                with relay.agent("planner"):
                    record_llm_call("word " * 10_000, make_response("Hello"))
        call_cli("convert", log_path, "--to", "atif-v2", "-o", "runs.jsonl")
        tracemalloc.start()
        try:
            assert sum(1 for _ in relay.runs("runs.jsonl")) == run_count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(1)
    assert measure_peak_bytes(150) < measure_peak_bytes(30) + (2 << 20)


@pytest.mark.stress
def test_standard_input_is_read_and_atof_does_not_import_atif():
    with relay.JsonlSink("run.jsonl"), relay.agent("planner"):
        record_tool_call("lookup")
    write_records("session.jsonl", make_claude_records("Hi"))
    code = "import relay, sys; print(*(run.name for run in relay.runs('-')), 'atif' in sys.modules)"
    for path, expected in (("run.jsonl", b"planner False"), ("session.jsonl", b"claude-code True")):
        content = Path(path).read_bytes()
        stdout = subprocess.check_output([sys.executable, "-c", code], input=content)
        assert stdout.strip() == expected
