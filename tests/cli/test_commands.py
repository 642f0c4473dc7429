import csv
import io
import json
import os
import random
import signal
import subprocess
import sys

import pytest

import relay
from relay._cli.main import main
from tests.support import (
    make_response,
    record_llm_call,
    record_tool_call,
    validate_trajectory,
    wait_until,
)

UNSAFE_TEXT = "=cmd|\x1b[2J\x9b[bold]<b>\u202e"


@pytest.fixture
def log_path(quickstart):
    return quickstart[0] / "quickstart.jsonl"


def test_input_errors_exit_with_1_and_usage_errors_with_2(run_cli, log_path):
    assert "No such file" in run_cli("convert", "missing", status=1)[1]
    assert "pass --run 29650a" in run_cli("show", "29650a", status=1)[1]
    run_cli("convert", "--to", "xml", status=2)
    assert "would replace the input" in run_cli("convert", log_path, "-o", log_path, status=2)[1]
    assert "expected prices" in run_cli("stats", log_path, "--prices", log_path, status=1)[1]


def test_convert_writes_one_file_per_run(run_cli, tmp_path):
    with relay.JsonlSink(tmp_path / "log"):
        for name in ("../up", "b"):
            with relay.agent(name):
                record_llm_call(name, make_response("ok"))
    run_cli("convert", "log", "-o", "runs/", "--agent-version", "7")
    trajectories = [
        validate_trajectory(json.loads(path.read_text()))
        for path in sorted((tmp_path / "runs").iterdir())
    ]
    assert [
        (trajectory["steps"][0]["message"], trajectory["agent"]["version"])
        for trajectory in trajectories
    ] == [
        ("b", "7"),
        ("../up", "7"),
    ]


def test_show_finds_a_tool_that_has_no_scope(call_cli):
    question = {"role": "user", "content": "Count the lines"}
    tool_use = {"type": "tool_use", "id": "call-1", "name": "bash", "input": {"command": "wc a"}}
    result = {"type": "tool_result", "tool_use_id": "call-1", "content": "ENOENT", "is_error": True}
    answer = {"type": "message", "role": "assistant", "content": [tool_use]}
    with relay.JsonlSink("log.jsonl"), relay.agent("counter"):
        record_llm_call([question], answer)
        messages = [question, answer, {"role": "user", "content": [result]}]
        record_llm_call(messages, answer | {"content": [{"type": "text", "text": "Sorry"}]})
    tool_row = "✗ tool bash  command=wc a  ENOENT"
    assert call_cli("show", "log.jsonl")[0].splitlines()[2].endswith(tool_row)
    for options in (["--failures"], ["--category", "tool"]):
        root_row, *rows = call_cli("show", "log.jsonl", *options)[0].splitlines()
        assert "1 failed" in root_row and [row.strip() for row in rows] == [f"└─ {tool_row}"]
        assert "counter" in call_cli("show", "log.jsonl", "--list", *options)[0]
        transcript = call_cli("show", "log.jsonl", "--conversation", *options)[0]
        assert "✗ ENOENT" in transcript and "Sorry" not in transcript


def test_a_conversation_ends_with_the_error_of_its_run(call_cli):
    with relay.JsonlSink("log.jsonl"), pytest.raises(ValueError), relay.agent("counter"):
        record_llm_call("Count the lines", make_response("Three"))
        raise ValueError("not an integer")
    for options in ([], ["--failures"]):
        last_row = call_cli("show", "log.jsonl", "--conversation", *options)[0].splitlines()[-1]
        assert last_row.startswith("✗ agent counter")
        assert last_row.endswith("ValueError: not an integer")
    assert "ValueError" not in call_cli("show", "log.jsonl", "--conversation", "--category=llm")[0]


def test_show_filters_spans(run_cli, log_path):
    def get_span_names(*options):
        rows = [
            line.replace("│", "").split()
            for line in run_cli("show", log_path, *options)[0].splitlines()
        ]
        return [line[3] for line in rows]

    assert len(get_span_names()) == 12
    assert get_span_names("--failures") == ["planner", "find_route", "travel_desk", "flights"]
    assert get_span_names("--run", "travel_desk", "--category", "tool") == [
        "travel_desk",
        "flights",
        "trains",
    ]
    assert get_span_names("--grep", "CELSIUS") == ["planner", "weather", "weather"]
    assert "has runs named planner" in run_cli("show", log_path, "--run", "nope", status=1)[1]
    stderr = run_cli("show", log_path, "--score", "correct=yes", status=1)[1]
    assert "'yes' was read as a label" in stderr and "pass true, false or a number" in stderr
    transcript = run_cli("show", "--conversation", log_path)[0]
    expected_order = [
        "Oslo or Lisbon",
        "→ find_route",
        "agent travel_desk",
        "✗ ConnectionError",
        "Lisbon: 17°C",
    ]
    assert sorted(expected_order, key=transcript.index) == expected_order


def test_stats_aggregates_by_run_model_and_tool(run_cli, tmp_path):
    def make_scope_events(uuid, category, name, start, seconds, parent="run", **end_fields):
        event = {
            "atof_version": "0.1",
            "kind": "scope",
            "uuid": uuid,
            "parent_uuid": parent,
            "category": category,
            "name": name,
        }
        yield event | {"scope_category": "start", "timestamp": start * 10**6}
        yield event | {
            "scope_category": "end",
            "timestamp": (start + seconds) * 10**6,
            **end_fields,
        }

    events = [
        *make_scope_events("service", "function", "service", 1, 999, None),
        *make_scope_events("run", "agent", "a", 2, 500, "service"),
    ]
    for n in range(1, 21):
        events += make_scope_events(
            f"t{n}",
            "tool",
            "search",
            n + 2,
            n,
            metadata={"relay.status": "error"} if n < 3 else None,
        )
    response = make_response("ok", usage=(1000, 10), model="mine")
    response["usage"]["prompt_tokens_details"] = {"cached_tokens": 250}
    events += make_scope_events("sub", "agent", "sub", 4, 9, "t9")
    events += make_scope_events(
        "l", "llm", "mine", 5, 2, "sub", data=response, metadata={"relay.time_to_first_token": 0.5}
    )
    random.Random(0).shuffle(events := events * 2)
    (tmp_path / "log").write_text("\n".join(map(json.dumps, events)))
    (tmp_path / "prices").write_text('{"mine": {"input": 4, "output": 100, "cache_read": 0}}')

    statistics = json.loads(run_cli("stats", "log", "--json", "--prices", "prices")[0])
    (run,), (model,), (tool,) = statistics.values()
    assert (
        run.items()
        >= {"name": "a", "calls": 21, "failures": 2, "seconds": 500, "cost_usd": 0.004}.items()
    )
    assert (
        model.items()
        >= {"first_token_p50_seconds": 0.5, "cache_hit_rate": 0.25, "prompt_tokens": 1000}.items()
    )
    assert (
        tool.items()
        >= {"calls": 20, "p50_seconds": 10, "p95_seconds": 19, "prompt_tokens": None}.items()
    )
    rows = list(csv.DictReader(io.StringIO(run_cli("stats", "log", "--csv")[0])))
    assert [(row["by"], row["calls"], row["cost_usd"]) for row in rows] == [
        ("run", "21", ""),
        ("model", "1", ""),
        ("tool", "20", ""),
    ]
    assert "25%" in run_cli("stats", "log")[0]


def test_the_conversation_shows_each_attempt_at_a_call(run_cli, tmp_path):
    with relay.JsonlSink(tmp_path / "log"), relay.agent("a"):
        record_llm_call("Look it up", make_response(None, ("c1", "fetch", {})))
        with pytest.raises(TimeoutError), relay.tool("fetch", {}, call_id="c1"):
            raise TimeoutError("too slow")
        record_tool_call("fetch", {}, "found", "c1")
    output_lines = [line.strip() for line in run_cli("show", "-c", "log")[0].splitlines()]
    assert output_lines[-3:] == ["→ fetch {}", "✗ TimeoutError: too slow", "← found"]


def test_control_characters_markup_and_formulas_are_escaped(run_cli, tmp_path):
    console_output = io.StringIO()
    with (
        relay.JsonlSink(tmp_path / "log"),
        relay.Console(console_output),
        relay.agent(UNSAFE_TEXT, UNSAFE_TEXT),
    ):
        record_llm_call(
            UNSAFE_TEXT,
            make_response(
                UNSAFE_TEXT,
                (UNSAFE_TEXT, UNSAFE_TEXT, {UNSAFE_TEXT: UNSAFE_TEXT}),
                model=UNSAFE_TEXT,
            ),
        )
        record_tool_call(UNSAFE_TEXT, {UNSAFE_TEXT: UNSAFE_TEXT}, UNSAFE_TEXT)
    outputs = [
        run_cli(*command, "log")[0]
        for command in (["show"], ["show", "-c"], ["stats"], ["stats", "--csv"])
    ]
    for output in (console_output.getvalue(), *outputs):
        assert "[bold]<b>" in output
        assert not {"\x1b", "\x9b", "\u202e"} & set(output)
    assert {row["name"][:2] for row in csv.DictReader(io.StringIO(outputs[-1]))} == {"'="}


@pytest.mark.parametrize("name", ["log.jsonl", "log.jsonl.zst"])
def test_tail_follows_partial_lines_and_rotation(tmp_path, name):
    log, output = tmp_path / name, tmp_path / "output"

    def emit_and_wait(text):
        relay.mark(text)
        wait_until(lambda: f" {text}\n" in output.read_text())

    with relay.JsonlSink(log), output.open("w") as file:
        tail = subprocess.Popen(
            [sys.executable, "-m", "relay", "tail", log], stdout=file, stderr=file
        )
        try:
            emit_and_wait("first")
            if name == "log.jsonl":
                line = log.read_bytes().replace(b"first", b"halves")
                for half in (line[:50], line[50:]):
                    with log.open("ab") as appended:
                        appended.write(half)
                wait_until(lambda: "halves" in output.read_text())
            log.rename(tmp_path / "old")
            emit_and_wait("moved")
            log.write_bytes(b"")
            emit_and_wait("truncated")
        finally:
            tail.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
        assert tail.wait(30) == (os.name != "posix")  # On Windows, SIGTERM exits with 1.
    assert "relay:" not in output.read_text()


@pytest.mark.parametrize(
    "dump_records",
    [
        json.dumps,
        lambda records: "\n".join(map(json.dumps, records)),
        lambda records: "".join(json.dumps(record, indent=2) + "\n" for record in records),
    ],
    ids=["array", "no final newline", "indented"],
)
def test_tail_shows_the_last_event_of_a_saved_log(tmp_path, dump_records):
    log, output = tmp_path / "log", tmp_path / "output"
    with relay.JsonlSink(log):
        relay.mark("first")
        relay.mark("last", {"text": 'a"}', "rows": list(range(70_000))})
    log.write_text(dump_records([json.loads(line) for line in log.read_text().splitlines()]))
    command = [sys.executable, "-m", "relay", "tail", log]
    with output.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as tail:
        try:
            wait_until(lambda: " last" in output.read_text())
        finally:
            tail.terminate()
    assert "relay:" not in output.read_text()


def test_relay_without_arguments_lists_the_commands(capsys):
    with pytest.raises(SystemExit, match="0"):
        main([])
    assert "record a Python script or any command" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("show --lst", "relay show: error: unrecognized arguments: --lst; maybe you meant --list?"),
        ("convert -o calls.csv", "for calls.csv, pass --to table"),
        ("compare old new", "there is no store at"),
        ("show store --score corect=true", "'corect' (scores in the input: correct)"),
        ("show run.jsonl --score corect=true", "'corect' (scores in the input: correct)"),
    ],
)
def test_a_usage_mistake_is_explained_and_creates_no_file(
    arguments, expected_message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    with relay.Store("store"), relay.JsonlSink("run.jsonl"), relay.agent("planner", "Where to?"):
        relay.score("correct", True)
    with pytest.raises(SystemExit) as exit_info:
        sys.exit(main(arguments.split()))
    assert exit_info.value.code and expected_message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["run.jsonl", "store"]


def test_help_is_a_command(call_cli):
    assert call_cli("help") == call_cli("--help")
    assert call_cli("help", "show") == call_cli("show", "--help")
    assert "invalid choice" in call_cli("help", "shwo", status=2)[1]


def test_a_jsonl_output_needs_a_format(call_cli, log_path):
    assert "pass --to" in call_cli("convert", log_path, "-o", "rows.jsonl", status=2)[1]
    call_cli("convert", log_path, "-o", "rows.jsonl", "--to", "atif")


@pytest.mark.parametrize("arguments", [("show", "log"), ("stats", "store"), ("delete", "store")])
def test_an_unknown_tag_key_lists_the_known_ones(call_cli, arguments):
    with relay.JsonlSink("log"), relay.Store("store"), relay.tags(user_id="u1"), relay.agent("a"):
        pass
    _, stderr = call_cli(*arguments, "--tag", "userid=u1", status=1)
    assert "no run has the tag 'userid' (tags in the input: user_id)" in stderr


def test_show_omits_a_scope_that_only_encloses_runs(call_cli):
    with relay.JsonlSink("log"):
        with relay.scope("setup"):
            pass
        with relay.scope("program"), relay.agent("planner"):
            pass
    stdout, _ = call_cli("show", "log")
    assert [name in stdout for name in ("setup", "program", "planner")] == [True, False, True]


def test_show_marks_a_completed_response_that_reached_its_token_limit(call_cli):
    request = {"model": "m", "input": "Hi", "max_output_tokens": 30}
    usage = {"input_tokens": 11, "output_tokens": 30}
    with relay.JsonlSink("log"), relay.llm("m", request) as call:
        call.output = {"object": "response", "status": "completed", "output": [], "usage": usage}
    assert "truncated" in call_cli("show", "log")[0]
