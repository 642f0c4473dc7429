"""The translation between runs and ATIF v2.0, checked with the format's own package."""

import asyncio
import base64
import contextlib
import gzip
import json
import os
import subprocess
import sys
import tomllib
from compression import zstd
from pathlib import Path

import atif
import attrs
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import relay
from relay._inputs.atif_adapter import AtofAdapter
from relay._scopes.outcomes import Paused
from tests.conftest import SAMPLES
from tests.runs.test_round_trip import RandomProgram, summarize_run
from tests.support import make_response, make_user_message, record_llm_call

PROJECT_ROOT = Path(__file__).parents[2]
META = {"type": "meta", "meta": {"schema_version": "ATIF-v2.0", "document_type": "trajectories"}}


def write_records(path, records):
    """Write `records`, and check that the package validates them without a warning."""
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    assert atif.validate(path) == []
    atif.load(path)
    return path


def select_payloads(records, record_type):
    return [record[record_type] for record in records if record["type"] == record_type]


def list_messages(run):
    return [list(map(normalize_message, item.messages)) for item in run.conversations]


def normalize_message(message):
    """Return `message` with arguments as objects, and without the optional names of results."""
    calls = [
        attrs.evolve(call, arguments=json.loads(call.arguments))
        if isinstance(call.arguments, str)
        else call
        for call in message.tool_calls
    ]
    results = [attrs.evolve(result, name=None) for result in message.results]
    return attrs.evolve(message, tool_calls=calls, results=results)


@pytest.fixture
def read_back(tmp_path):
    def read_records(records):
        return list(relay.runs(write_records(tmp_path / "run.atif.jsonl", records), strict=True))

    return read_records


@pytest.mark.stress
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.randoms(use_true_random=True), st.booleans())
def test_a_generated_run_is_valid_and_reads_back_the_same(log_path, read_back, random, has_agent):
    program = RandomProgram(random)
    log_path.unlink(missing_ok=True)
    with relay.JsonlSink(log_path), relay.agent("root") if has_agent else contextlib.nullcontext():
        program.record_work(2)
    for scope in program.open_scopes:
        scope.end()
    for run in relay.runs(log_path):
        (stored_run,) = read_back(records := run.trajectory(format="atif-v2"))
        assert summarize_run(stored_run) == summarize_run(run)
        totals = [header["final_metrics"] for header in select_payloads(records, "trajectory")]
        assert sum(item["total_llm_calls"] for item in totals) == run.totals.llm_calls
        (v1_path := log_path.with_name("v1.json")).write_text(json.dumps(run.trajectory()))
        (v1_run,) = relay.runs(v1_path)
        assert sorted(list_messages(stored_run), key=str) == sorted(list_messages(run), key=str)
        assert [(span.uuid, span.seconds) for span in stored_run.walk()] == [
            (span.uuid, span.seconds) for span in v1_run.walk()
        ]


def test_what_relay_knows_is_in_native_fields(log_path, read_back):
    response = make_response(
        None, ("a", "read", {"path": "x"}), ("b", "delegate", {}), model="gpt-4.1"
    )
    response["id"] = "response-1"
    response["prompt_token_ids"] = [1, 2]
    response["usage"] = {
        "prompt_tokens": 100,
        "completion_tokens": 20,
        "prompt_tokens_details": {"cached_tokens": 40},
        "completion_tokens_details": {"reasoning_tokens": 5},
    }
    truncated_response = make_response("Partial")
    truncated_response["choices"][0]["finish_reason"] = "length"
    with (
        relay.JsonlSink(log_path),
        contextlib.suppress(RuntimeError),
        relay.agent("planner", metadata={"case": "7", "attempt": 2}),
    ):
        record_llm_call("Go", response)
        with contextlib.suppress(OSError), relay.tool("read", {"path": "x"}, call_id="a"):
            raise OSError("no such file")
        with relay.tool("delegate", {}, call_id="b"), relay.agent("worker"):
            record_llm_call("Help", make_response("Helped"))
        record_llm_call("Summary of the earlier work", truncated_response)
        relay.score("reward", 0.5)
        raise RuntimeError("gave up")
    (run,) = relay.runs(log_path)
    records = run.trajectory(format="atif-v2")
    root, worker = select_payloads(records, "trajectory")
    steps = [record["step"] for record in records[2:] if record["trajectory_id"] == run.id]
    first_answer, last_answer = (step for step in steps if "metrics" in step)
    read_action, delegate_action = first_answer["actions"]

    assert (root["status"], root["tags"]) == ("failed", ["case=7"])
    assert root["error"] == {"code": "RuntimeError", "message": "gave up"}
    assert root["start_time"] <= first_answer["start_time"] <= read_action["end_time"]
    assert root["final_metrics"]["total_llm_calls"] == 2
    assert (first_answer["stop_reason"], last_answer["stop_reason"]) == ("tools", "max_tokens")
    assert first_answer["model"]["provider"] == "openai"
    expected_metrics = {
        "input_tokens": 100,
        "cache_read_tokens": 40,
        "reasoning_tokens": 5,
        "prompt_token_ids": [1, 2],
        "response_id": "response-1",
        "cost_source": "estimated",
    }
    assert {key: first_answer["metrics"].get(key) for key in expected_metrics} == expected_metrics
    assert read_action["errored"] is True
    assert read_action["error"] == {"code": "OSError", "message": "no such file"}
    assert [delegate_action["canonical"]["subagent"]["trajectory_id"]] == root[
        "child_trajectory_ids"
    ]
    assert (worker["parent_reason"], worker["parent_action_id"]) == ("subagent", "b")
    assert [step["compaction"]["boundary"] for step in steps if "compaction" in step] == ["replace"]
    extensions = json.dumps(
        [owner.get("extensions") for owner in (root, worker, *steps, *first_answer["actions"])]
    )
    for key in ("status", "is_error", "_timestamp", "context_management", "_tokens", '"message"'):
        assert key not in extensions

    (stored_run,) = read_back(records)
    assert (stored_run.tags, stored_run.scores) == (run.tags, run.scores)
    assert (summarize_run(stored_run), stored_run.seconds) == (summarize_run(run), run.seconds)
    assert stored_run.trajectory(format="atif-v2") == records


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [(None, "completed"), (asyncio.CancelledError, "cancelled"), (OSError, "failed")],
)
def test_an_exporter_reports_running_and_then_the_final_status(tmp_path, error, expected_status):
    with relay.AtifExporter(format="atif-v2", agent_name="renamed") as exporter:
        assert exporter.export() == [META]
        with contextlib.suppress(asyncio.CancelledError, OSError), relay.agent("planner"):
            record_llm_call("Go", make_response("Done"))
            (header,) = select_payloads(exporter.export(), "trajectory")
            assert (header["status"], "start_time" in header) == ("running", True)
            if error:
                raise error
    (header,) = select_payloads(exporter.export(), "trajectory")
    assert (header["status"], header["agent"]["name"]) == (expected_status, "renamed")
    exporter.write(tmp_path / "run.atif.jsonl")
    assert (tmp_path / "run.atif.jsonl").read_text() == exporter.export_json()


@pytest.mark.stress
def test_every_interface_writes_the_same_records(tmp_path, log_path, run_cli, read_back):
    with relay.JsonlSink(log_path), relay.AtifSink(tmp_path / "sink", format="atif-v2"):
        for name in ("first", "second"):
            with relay.agent(name, metadata={"session_id": "shared"}):
                record_llm_call("Go", make_response(name))
    records = relay.to_atif(relay.read(log_path), format="atif-v2")
    assert [run.name for run in read_back(records)] == ["first", "second"]
    stdout = run_cli("convert", "log.jsonl", "--to", "atif-v2")[0]
    assert list(map(json.loads, stdout.splitlines())) == records
    run_cli("convert", "log.jsonl", "--to", "atif-v2", "-o", "all.atif.jsonl")
    assert (tmp_path / "all.atif.jsonl").read_text() == stdout
    run_cli("convert", "log.jsonl", "--to", "atif-v2", "-o", "converted/")
    for run in relay.runs(log_path):
        for directory in ("sink", "converted"):
            text = (tmp_path / directory / f"{run.name}-{run.id}.atif.jsonl").read_text()
            assert list(map(json.loads, text.splitlines())) == run.trajectory(format="atif-v2")


def remove_extensions(value):
    if isinstance(value, dict):
        return {key: remove_extensions(item) for key, item in value.items() if key != "extensions"}
    return list(map(remove_extensions, value)) if isinstance(value, list) else value


def test_a_tool_that_did_not_complete_is_not_a_success_in_native_fields(log_path, read_back):
    statuses = ["cancelled", "paused", "incomplete"]
    with relay.JsonlSink(log_path), relay.agent("planner"):
        record_llm_call("Go", make_response(None, *((name, name, {}) for name in statuses)))
        with contextlib.suppress(asyncio.CancelledError), relay.tool("cancelled"):
            raise asyncio.CancelledError
        with contextlib.suppress(Paused), relay.tool("paused"):
            raise Paused
        open_scope = relay.tool("incomplete").start()
    open_scope.end()
    (run,) = relay.runs(log_path)
    records = run.trajectory(format="atif-v2")
    cancelled_action, *pending_actions = select_payloads(records, "step")[1]["actions"]
    assert (cancelled_action["errored"], cancelled_action["error"]) == (True, {"code": "cancelled"})
    for action in pending_actions:
        assert not action.keys() & {"end_time", "output", "errored"}

    (stored_run,) = read_back(records)
    assert [span.status for span in stored_run.walk() if span.category == "tool"] == statuses
    assert summarize_run(stored_run) == summarize_run(run)
    assert stored_run.trajectory(format="atif-v2") == records
    (native_run,) = read_back(remove_extensions(records))
    assert [span.status for span in native_run.walk() if span.name == "cancelled"] == ["cancelled"]
    assert native_run.totals.failures == 0


def test_a_failed_call_and_an_unpriced_subagent_do_not_hide_an_agents_cost(log_path, read_back):
    with relay.JsonlSink(log_path), relay.agent("planner"):
        with contextlib.suppress(OSError), relay.llm("gpt-4.1", {"messages": []}):
            raise OSError
        record_llm_call("Go", make_response("Done", model="gpt-4.1"))
        with relay.agent("worker"):
            record_llm_call("Help", make_response("Helped", model="unpriced-model"))
    (run,) = relay.runs(log_path)
    records = run.trajectory(format="atif-v2")
    root_totals = select_payloads(records, "trajectory")[0]["final_metrics"]
    assert root_totals["total_cost_usd"] == run.totals.cost_lower_bound
    (stored_run,) = read_back(records)
    assert summarize_run(stored_run) == summarize_run(run)


def test_totals_count_undecoded_calls_and_agree_with_the_package(log_path, tmp_path):
    response = make_response("Done", model="gpt-4.1")
    with relay.JsonlSink(log_path), relay.agent("planner"):
        record_llm_call("Go", {key: response[key] for key in response.keys() - {"usage"}})
        with relay.agent("worker"):
            record_llm_call("Help", response)
        with relay.llm("m", metadata={"relay.undecoded": "POST /images"}):
            pass
    (run,) = relay.runs(log_path)
    path = write_records(tmp_path / "run.atif.jsonl", run.trajectory(format="atif-v2"))
    written, recomputed = (
        [entry.trajectory.final_metrics.to_json_dict() for entry in document.trajectories]
        for document in (atif.load(path), atif.hydrate(atif.load(path), recompute=True))
    )
    assert sum(totals["total_llm_calls"] for totals in written) == run.totals.llm_calls == 3
    recomputed[0]["total_llm_calls"] += 1  # An undecoded call has no step.
    for totals in (*written, *recomputed):
        del totals["total_duration_ms"]  # The package measures the steps, and not the agent.
        totals.pop("extensions", None)
    assert written == recomputed


def test_the_meta_record_is_kept_with_the_first_run(read_back):
    fields = {"create_time": "2026-01-01T00:00:00Z", "extensions": {"com.example": {"job": 7}}}
    meta_record = {"type": "meta", "meta": META["meta"] | fields}
    (run,) = read_back([meta_record, *make_trajectory("root", [make_step("user", "Go")])])
    assert run.trajectory()["extra"]["atif_v2"]["records"] == [{"type": "meta", "meta": fields}]


def test_invalid_options_are_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"'format' must be in \('atif', 'atif-v2'\)"):
        relay.AtifSink(tmp_path, format="v2")
    with pytest.raises(ValueError, match="observations='system' does not apply to atif-v2"):
        relay.to_atif([], format="atif-v2", observations="system")


def test_media_of_every_type_reads_back_unchanged(log_path, read_back):
    data = base64.b64encode(b"content").decode()
    content = [
        {"type": "text", "text": "First"},
        {"type": "text", "text": "Second"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
        {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{data}"}},
    ]
    with relay.JsonlSink(log_path):
        record_llm_call([make_user_message(content)], make_response("Seen"))
    (run,) = relay.runs(log_path)
    records = run.trajectory(format="atif-v2")
    part_types = [part["type"] for part in select_payloads(records, "step")[0]["content"]]
    assert part_types == ["text", "text", "image", "audio", "document"]
    (stored_run,) = read_back(records)
    assert list_messages(stored_run)[0][0].content == list_messages(run)[0][0].content
    atif.v1.Trajectory.model_validate(stored_run.trajectory())


def test_results_out_of_order_and_a_prefill_read_back_as_they_were_sent(log_path, read_back):
    with relay.JsonlSink(log_path), relay.agent("planner"):
        answer = record_llm_call("Go", make_response(None, ("a", "read", {}), ("b", "read", {})))
        results = [{"role": "tool", "tool_call_id": key, "content": key} for key in "ba"]
        prefill = {"role": "assistant", "content": "The answer is"}
        record_llm_call([make_user_message("Go"), answer, *results, prefill], make_response(" 42"))
    (run,) = relay.runs(log_path)
    (stored_run,) = read_back(run.trajectory(format="atif-v2"))
    assert list_texts(stored_run)[0][-1] == "The answer is 42"
    assert list_messages(stored_run) == list_messages(run)


def test_counts_that_exceed_their_total_are_kept_in_the_extension(log_path, read_back):
    response = make_response("Done")
    response["usage"] = {
        "prompt_tokens": 1,
        "completion_tokens": 2,
        "prompt_tokens_details": {"cached_tokens": 30},
        "completion_tokens_details": {"reasoning_tokens": 40},
    }
    with relay.JsonlSink(log_path):
        record_llm_call("Go", response)
    (run,) = relay.runs(log_path)
    (stored_run,) = read_back(run.trajectory(format="atif-v2"))
    assert summarize_run(stored_run) == summarize_run(run)


@pytest.mark.stress
def test_a_step_over_the_line_limit_loads_and_reads_back_whole(log_path, tmp_path, run_cli):
    text = 'é"\n word' * 2_000_000
    with relay.JsonlSink(log_path, buffer_bytes=1 << 28), relay.agent("planner"):
        record_llm_call(text, make_response("Done"))
    run_cli("convert", "log.jsonl", "--to", "atif-v2", "-o", path := tmp_path / "run.atif.jsonl")
    assert atif.validate(path) == []
    truncated_step = atif.load(path).trajectories[0].steps[0]
    assert text.startswith(truncated_step.message_text)
    assert truncated_step.modified_fields["content"].truncation.strategy == "head"
    (run,) = relay.runs(path)
    assert run.conversations[0].messages[0].content == text


def make_trajectory(trajectory_id, steps, first_step_id=1, **header):
    envelope = {"session_id": "session", "trajectory_id": trajectory_id}
    header = {"agent": {"name": trajectory_id}} | header
    return [{"type": "trajectory", **envelope, "trajectory": header}] + [
        {"type": "step", **envelope, "step": {"step_id": step_id} | step}
        for step_id, step in enumerate(steps, first_step_id)
    ]


def make_step(source, text, **fields):
    return {"source": source, "content": [{"type": "text", "text": text}]} | fields


def list_texts(run):
    return [[message.content for message in messages] for messages in list_messages(run)]


def test_another_producers_fields_are_read_and_written_again(read_back):
    action = {
        "action_id": "a",
        "name": "Task",
        "arguments": {},
        "errored": True,
        "error": {"code": "Timeout", "message": "too slow"},
        "approval": {"decision": "approved", "authority": "user"},
        "start_time": "2026-01-01T00:00:01Z",
        "end_time": "2026-01-01T00:00:03Z",
        "metrics": {"input_tokens": 1, "output_tokens": 1},
    }
    metrics = {
        "input_tokens": 100,
        "output_tokens": 10,
        "cache_read_tokens": 60,
        "cache_write_tokens": 30,
        "reasoning_tokens": 4,
    }
    citations = [{"uri": "https://example.com"}]
    header = {"title": "Fix it", "environments": [{"cwd": "/repo"}], "status": "max_steps"}
    records = [
        META,
        {"type": "session", "session_id": "session", "session": {"title": "Monday"}},
        *make_trajectory(
            "root",
            [
                make_step("user", "Go"),
                make_step("agent", "On it", actions=[action], metrics=metrics, citations=citations),
                {"source": "agent", "stop_reason": "errored", "error": {"message": "overloaded"}},
            ],
            tags=["nightly", "case=7"],
            **header,
        ),
        {"type": "extension", "extension": {"namespace": "com.example", "data": {"key": "marker"}}},
        *make_trajectory(
            "worker",
            [make_step("agent", "Helped", metrics={"input_tokens": 5, "output_tokens": 5})],
            parent_trajectory_id="root",
            parent_action_id="a",
        ),
    ]
    (run,) = read_back(records)
    assert (run.status, run.tags["case"], run.tags["nightly"]) == ("error", "7", True)
    totals = run.totals
    assert (totals.prompt_tokens, totals.cached_tokens, totals.llm_calls) == (106, 60, 4)
    (tool,) = (span for span in run.walk() if span.category == "tool")
    assert (tool.error_text, tool.seconds) == ("Timeout: too slow", 2)
    assert [child.name for child in tool.children] == ["worker"]
    assert "overloaded" in [span.error_text for span in run.walk() if span.has_failed]
    assert '"marker"' in json.dumps(run.trajectory())
    atif.v1.Trajectory.model_validate(run.trajectory())

    rewritten_records = run.trajectory(format="atif-v2")
    assert rewritten_records[1] == records[1]
    assert header.items() <= rewritten_records[2]["trajectory"].items()
    answer = select_payloads(rewritten_records, "step")[1]
    assert (answer["citations"], answer["metrics"]) == (citations, metrics)
    assert answer["actions"][0]["approval"] == action["approval"]
    assert read_back(rewritten_records)[0].totals == totals


def test_a_compaction_keeps_the_instructions_and_the_steps_outside_its_range(read_back):
    compaction = {"trigger": "limit", "boundary": "replace", "summary": "Summary", "step_id_end": 2}
    steps = [
        make_step("user", "One"),
        make_step("agent", "Two"),
        make_step("user", "Three"),
        make_step("system", "Summary", compaction=compaction),
        make_step("agent", "Four"),
    ]
    agent = {"name": "planner", "system_instructions": "Be brief"}
    (run,) = read_back([META, *make_trajectory("root", steps, agent=agent)])
    assert list_texts(run) == [["Be brief", "One", "Two"], ["Be brief", "Summary", "Three", "Four"]]
    assert run.totals.llm_calls == 2


def test_a_fork_is_a_run_whose_inherited_steps_are_not_counted(read_back):
    lineage = {"parent_trajectory_id": "root", "parent_reason": "fork"}
    _, fork = read_back(
        [
            META,
            *make_trajectory("root", [make_step("user", "One"), make_step("agent", "Two")]),
            *make_trajectory(
                "fork",
                [make_step("user", "Three"), make_step("agent", "Four")],
                3,
                parent_steps_excluded=True,
                **lineage,
            ),
        ]
    )
    assert (list_texts(fork), fork.totals.llm_calls) == ([["One", "Two", "Three", "Four"]], 1)


def test_a_migrated_file_has_the_status_and_totals_of_its_source(tmp_path, log_path):
    with relay.JsonlSink(log_path), relay.agent("planner"):
        record_llm_call("Go", make_response(None, ("a", "delegate", {})))
        with relay.tool("delegate", {}, call_id="a"), relay.agent("worker"):
            record_llm_call("Help", make_response("Helped"))
    (run,) = relay.runs(log_path)
    document = atif.upgrade_v1(atif.v1.Trajectory.model_validate(run.trajectory()))
    assert document.trajectories[0].trajectory.status == "running"
    (tmp_path / "run.atif.jsonl").write_bytes(atif.dumps(document))
    (stored_run,) = relay.runs(tmp_path / "run.atif.jsonl")
    assert summarize_run(stored_run) == summarize_run(run)


def test_an_events_file_keeps_its_extension_records(read_back):
    payloads = {"trajectory": {"agent": {"name": "planner"}}, "step": make_step("user", "Go")}
    events = [
        {"event_id": key, "timestamp": "2026-01-01T00:00:00Z", key: payload}
        for key, payload in payloads.items()
    ]
    extension = {"namespace": "com.example", "data": {"key": "marker"}}
    (run,) = read_back(
        [
            {"type": "meta", "meta": META["meta"] | {"document_type": "events"}},
            *({"type": "event", "trajectory_id": "root", "event": event} for event in events),
            {"type": "extension", "trajectory_id": "root", "extension": extension},
        ]
    )
    assert select_payloads(run.trajectory()["extra"]["atif_v2"]["records"], "extension") == [
        extension
    ]


def test_the_adapter_detects_only_logs():
    stored_directory = PROJECT_ROOT / "tests" / "stored"
    log = (stored_directory / "e6f4b4e" / "log.jsonl").read_bytes()
    segment = next((stored_directory / "store_v1").glob("*.zst")).read_bytes()
    trajectory = json.dumps({"steps": [], "extra": json.loads(log.splitlines()[0])}).encode()
    assert all(map(AtofAdapter().detect, (log, gzip.compress(log), zstd.compress(log), segment)))
    assert not any(map(AtofAdapter().detect, (b"", b"{}", trajectory, zstd.compress(log)[:9])))


def run_atif(*arguments, **environment):
    command = [sys.executable, "-m", "atif.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, env=os.environ | environment, check=False)


@pytest.mark.framework
def test_the_atif_command_accepts_every_stored_and_sample_file(tmp_path):
    source_paths = [
        *(PROJECT_ROOT / "tests" / "stored").rglob("*.jsonl*"),
        *(path for path in SAMPLES.rglob("*.json*") if "atif_v1.7_real" not in path.name),
    ]
    output_paths = []
    for source_path in source_paths:
        for run in relay.runs(source_path, on_problem=lambda problem: None):
            path = tmp_path / f"{len(output_paths)}.atif.jsonl"
            output_paths.append(write_records(path, run.trajectory(format="atif-v2")))
            (stored_run,) = relay.runs(path, strict=True)
            assert (stored_run.status, stored_run.totals.tool_calls, stored_run.totals.cost) == (
                run.status,
                run.totals.tool_calls,
                run.totals.cost,
            )
    process = run_atif("validate", "--strict", *output_paths)
    assert process.returncode == 0, process.stdout


@pytest.mark.framework
def test_atif_convert_reads_and_redacts_a_compressed_log(tmp_path, log_path):
    secret = "ghp_" + "a1B2c3D4e5F6" * 3
    with relay.JsonlSink(log_path), relay.agent("planner"):
        record_llm_call("Use PLACEHOLDER", make_response("Done"))
    log_path.write_bytes(
        zstd.compress(log_path.read_bytes().replace(b"PLACEHOLDER", secret.encode()))
    )
    # An editable installation may predate the entry point, so declare the project's again.
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
    (metadata_directory := tmp_path / "atof_relay-0.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: atof-relay\nVersion: 0\n")
    (metadata_directory / "entry_points.txt").write_text(
        f"[atif.adapters]\natof = {project['entry-points']['atif.adapters']['atof']}\n"
    )
    output_path = tmp_path / "run.atif.jsonl"
    process = run_atif(
        "convert", log_path, "-o", output_path, PYTHONPATH=f"{tmp_path}{os.pathsep}{PROJECT_ROOT}"
    )
    assert process.returncode == 0, process.stderr
    assert atif.validate(output_path) == []
    assert list_texts(next(relay.runs(output_path, redact=False))) == [["Use [REDACTED]", "Done"]]


def write_parent(path, **subagent):
    canonical = {"type": "subagent", "subagent": subagent}
    action = {"action_id": "a", "type": "tool", "name": "delegate", "canonical": canonical}
    step = make_step("agent", "Delegating", actions=[action])
    return write_records(path, [META, *make_trajectory("root", [make_step("user", "Go"), step])])


@pytest.mark.parametrize("child_kind", ["linked", "unlinked", "v1"])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_subagent_is_read_from_its_uri_once(tmp_path, child_kind, is_absolute):
    header = {"parent_trajectory_id": "root", "parent_reason": "subagent", "parent_action_id": "a"}
    steps = [make_step("user", "Help"), make_step("agent", "Helped")]
    records = make_trajectory("worker", steps, **(header if child_kind == "linked" else {}))
    child_path = tmp_path / "a child.jsonl"
    child_path.write_text("".join(json.dumps(record) + "\n" for record in [META, *records]))
    if child_kind == "v1":
        (child,) = relay.runs(child_path)
        child_path = child_path.rename(child_path.with_suffix(".json"))
        child_path.write_text(json.dumps(child.trajectory()))
    uri = child_path.as_uri() if is_absolute else "a%20" + child_path.name[2:]
    parent_path = write_parent(tmp_path / "parent.jsonl", uri=uri)
    for source in (parent_path, tmp_path):
        (run,) = relay.runs(source, strict=True)
        assert list_texts(run)[1:] == [["Help", "Helped"]]
    (copy,) = relay.runs(write_records(parent_path, run.trajectory(format="atif-v2")), strict=True)
    assert list_texts(copy)[1:] == [["Help", "Helped"]]


@pytest.mark.parametrize(
    ("uri", "expected_message"),
    [
        ("missing.jsonl", "not a file"),
        ("https://example.invalid/child.jsonl", "not a file"),
        ("parent.jsonl", "cycle"),
        ("other.jsonl", "has no trajectory 'worker'"),
    ],
)
def test_a_subagent_uri_that_cannot_be_followed_is_reported(tmp_path, uri, expected_message):
    write_records(
        tmp_path / "other.jsonl", [META, *make_trajectory("b", [make_step("user", "Go")])]
    )
    path = write_parent(tmp_path / "parent.jsonl", uri=uri, trajectory_id="worker")
    with pytest.raises(relay.LogError, match=expected_message):
        list(relay.runs(path, strict=True))


@pytest.mark.parametrize(
    "uri", ["../private.jsonl", "absolute", "notes.txt", *["link.jsonl"] * (os.name != "nt")]
)
def test_a_subagent_uri_does_not_embed_an_unrelated_file(tmp_path, uri):
    records = [META, *make_trajectory("private", [make_step("user", "Private")])]
    private_path = write_records(tmp_path / "private.jsonl", records)
    (directory := tmp_path / "download").mkdir()
    (directory / "notes.txt").write_text("Private")
    if uri == "link.jsonl":
        (directory / uri).symlink_to(private_path)
    uri = private_path.as_uri() if uri == "absolute" else uri
    path = write_parent(directory / "parent.jsonl", uri=uri)
    with pytest.raises(relay.LogError, match=r"outside its directory|not an ATIF file"):
        list(relay.runs(path, strict=True))
    parent, private = relay.runs(path, private_path, on_problem=id)
    assert ["Private" in json.dumps(run.trajectory()) for run in (parent, private)] == [False, True]
