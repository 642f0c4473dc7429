"""Scores, run selection, and data set export."""

import contextlib
import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

import relay
from tests.nats_server import NatsServer
from tests.otlp_receiver import get_attributes
from tests.spans.provider_formats import FORMATS
from tests.support import (
    make_response,
    make_user_message,
    read_jsonl,
    record_llm_call,
    record_tool_call,
    summarize_steps,
    validate_trajectory,
    walk_trajectories,
)

ROOT = Path(__file__).parents[2]

UNKNOWN_UUID = "00000000-0000-4000-8000-000000000001"


def test_a_log_of_scores_applies_to_every_span_of_a_trajectory(tmp_path):
    with relay.AtifSink(tmp_path / "runs"), relay.agent("planner"):
        with relay.tool("lookup", {"city": "Oslo"}) as tool:
            tool.output = "Rain"
        with relay.scope("moderation", category="guardrail") as guardrail:
            guardrail.output = True
    with relay.JsonlSink(tmp_path / "scores.jsonl"):
        relay.score("useful", True, on=tool.uuid)
        relay.score("correct", False, on=guardrail.uuid)

    (run,) = relay.runs(tmp_path)
    assert {span.name: span.scores for span in run.walk()} == {
        "planner": {},
        "lookup": {"useful": True},
        "moderation": {"correct": False},
    }


@pytest.mark.parametrize("source", ["log.jsonl", "runs"])
def test_immediate_and_late_scores_attach_to_runs_subagents_and_calls(tmp_path, source):
    with relay.JsonlSink(tmp_path / "log.jsonl"), relay.AtifSink(tmp_path / "runs"):
        with relay.agent("outer") as outer:
            relay.score("reward", 0)
            with (
                relay.agent("inner"),
                relay.llm("m", {"messages": [make_user_message("Hi")]}) as call,
            ):
                relay.score("polite", True)
                call.output = make_response("Hello")
        relay.flush()
        relay.score("reward", 0.5, on=outer)
    with relay.JsonlSink(tmp_path / "later.jsonl"):
        relay.score("tone", "warm", on=call.uuid, comment="Friendly.")
        relay.score("reward", 1, on=UNKNOWN_UUID)
    problems = []
    (run,) = relay.runs(tmp_path / source, tmp_path / "later.jsonl", on_problem=problems.append)
    root, inner = walk_trajectories(validate_trajectory(run.trajectory()))
    assert (run.scores, root["extra"]["scores"]) == ({"reward": 0.5},) * 2
    assert (inner["extra"]["scores"], summarize_steps(inner)) == (
        {"polite": True},
        [("user", "Hi"), ("agent", "Hello")],
    )
    extra = inner["steps"][1]["extra"]
    assert (extra["scores"], extra["score_comments"]) == ({"tone": "warm"}, {"tone": "Friendly."})
    assert next(run.rows("table"))["scores"] == {"reward": 0.5, "polite": True, "tone": "warm"}
    assert [UNKNOWN_UUID in str(problem) for problem in problems] == [True]


@pytest.mark.nats
def test_scores_are_exported_to_otlp_and_nats(otlp_receiver, tmp_path, run_cli):
    with NatsServer(tmp_path / "nats") as server:
        with relay.OtlpSink(otlp_receiver.url), relay.NatsSink(server.url):
            with relay.agent("a", "go") as agent:
                relay.score("steps", 2)
            relay.score("verdict", "good", on=agent.uuid)
        run_cli("collect", server.url, "-o", "out", "--drain")
    (path,) = tmp_path.glob("out/trajectories/*")
    assert json.loads(path.read_text())["extra"]["scores"] == {"steps": 2, "verdict": "good"}
    span, late_span = otlp_receiver.spans
    assert get_attributes(span.events[0])["gen_ai.evaluation.score.value"] == 2
    assert get_attributes(late_span)["gen_ai.evaluation.score.label"] == "good"
    assert (late_span.trace_id, late_span.parent_span_id) == (span.trace_id, span.span_id)


@pytest.mark.parametrize("value", [float("nan"), None, [1]])
def test_an_invalid_score_value_is_rejected(value):
    with pytest.raises((TypeError, ValueError)):
        relay.score("reward", value, on=UNKNOWN_UUID)


@pytest.fixture
def scored_log(tmp_path):
    with relay.JsonlSink(tmp_path / "log"):
        for name, user_id, reward in [("x", "ann", 0.2), ("b", "bo", 1), ("=c", "ann", 0.8)]:
            with contextlib.suppress(OSError), relay.tags(user_id=user_id), relay.agent(name):
                record_llm_call(f"Question {name}", make_response("ok"))
                record_tool_call(name)
                relay.score("reward", reward)
                if name == "b":
                    raise OSError


@pytest.mark.parametrize(
    ("selectors", "names"),
    [
        (["--tag", "user_id=ann"], ["x", "=c"]),
        (["--tag", "user_id=ann", "--score", "reward>=0.5"], ["=c"]),
        (["--failed"], ["b"]),
        (["--run", "x", "--since", "1h", "--until", "2999-01-01"], ["x"]),
    ],
)
def test_commands_select_the_same_runs(scored_log, run_cli, selectors, names):
    run_statistics = json.loads(run_cli("stats", "log", "--json", *selectors)[0])["runs"]
    rows = map(json.loads, run_cli("convert", "log", "--to", "chat", *selectors)[0].splitlines())
    questions = [f"Question {name}" for name in names]
    assert [run["name"] for run in run_statistics] == names
    assert [row["messages"][0]["content"] for row in rows] == questions
    assert re.findall(r"Question \S+", run_cli("show", "log", "--list", *selectors)[0]) == questions


def test_an_empty_selection_is_an_error_and_writes_no_file(scored_log, run_cli, tmp_path):
    _, stderr = run_cli(
        "convert", "log", "--to", "chat", "--until", "1d", "-o", "out.jsonl", status=1
    )
    assert "no run matches" in stderr and not (tmp_path / "out.jsonl").exists()


def test_stats_groups_by_tag_and_grep_matches_tags(scored_log, run_cli):
    groups = json.loads(run_cli("stats", "log", "--by", "tag:user_id", "--json")[0])["tag:user_id"]
    assert [(group["name"], group["runs"], group["scores"]) for group in groups] == [
        ("ann", 2, {"reward": 0.5}),
        ("bo", 1, {"reward": 1}),
    ]
    (line,) = run_cli("show", "log", "--list", "--grep", "bo")[0].splitlines()
    assert "error" in line and "reward=1" in line and "user_id=bo" in line


def test_formulas_are_escaped_in_a_table(scored_log, run_cli):
    rows = list(csv.DictReader(run_cli("convert", "log", "--to", "table")[0].splitlines()))
    assert [(row["name"], row["prompt_tokens"]) for row in rows[-2:]] == [
        ("test-model", "100"),
        ("'=c", ""),
    ]
    assert json.loads(rows[-1]["tags"]) == {"user_id": "ann"}


@pytest.mark.manual
def test_the_manuals_queries_return_the_expected_rows(quickstart, run_cli, tmp_path, monkeypatch):
    run_cli("convert", quickstart[0] / "quickstart.jsonl", "--to", "table", "-o", "calls.parquet")
    monkeypatch.chdir(tmp_path)
    queries = re.findall(r"^SELECT .*", (ROOT / "docs/training.md").read_text(), re.MULTILINE)
    models, tools, runs = (duckdb.sql(query).fetchall() for query in queries)
    assert (models[0][:2], tools[0], runs[0][2]) == (("gpt-4.1", 5), ("flights", 1), 2495)


@pytest.mark.parametrize("format_name", FORMATS)
def test_chat_rows_have_each_answer_as_a_target_once_and_no_judge_or_failure(
    captured_events, format_name
):
    build_request, build_response, _ = FORMATS[format_name]

    def record_answer(messages, text, *calls):
        with relay.llm("m", build_request("Be brief.", messages)) as call:
            call.output = build_response([(text, list(calls))])
        return "agent", text, list(calls)

    with relay.agent("a"):
        messages = [("user", "Go")]
        relay.llm("m", build_request("Be brief.", messages)).start().end(error=OSError())
        messages += [
            record_answer(messages, "", ("c", "t", {"x": 1})),
            ("result", "c", "t", "found"),
        ]
        messages += [record_answer(messages, "First"), ("user", "More")]
        with relay.scope("judge", category="evaluator"):
            record_answer([("user", "The reference")], "Wrong")
        record_answer([("user", "So far"), *messages[3:]], "Second")
    rows = [row["messages"] for row in captured_events.runs[0].rows("chat")]
    targets = [
        message
        for row in rows
        for message in row
        if message["role"] == "assistant" and "weight" not in message
    ]
    assert [target["content"] for target in targets] == ["", "First", "Second"]
    assert [(message["content"], message.get("weight")) for message in rows[-1][1:]] == [
        ("So far", None),
        ("First", 0),
        ("More", None),
        ("Second", None),
    ]
    assert json.loads(targets[0]["tool_calls"][0]["function"]["arguments"]) == {"x": 1}


@pytest.mark.framework
def test_hugging_face_loads_chat_rows_and_rollouts(
    quickstart, run_cli, run_program, monkeypatch, tmp_path
):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    run_cli("convert", quickstart[0] / "quickstart.jsonl", "--to", "chat", "-o", "chat.jsonl")
    response = make_response("ab") | {"prompt_token_ids": [1, 2]}
    response["choices"][0] |= {"token_ids": [7], "logprobs": {"content": [{"logprob": -0.5}]}}
    with relay.JsonlSink(tmp_path / "log"):
        for name in ("reward", "length"):
            with relay.agent("a"):
                record_llm_call("Hi", response)
                relay.score(name, 1)
    run_cli("convert", "log", "--to", "rollouts", "-o", "rollouts.jsonl")
    stdout, _ = run_program("""
        import datasets
        rollout = datasets.Dataset.from_json("rollouts.jsonl")[1]
        assert (rollout["loss_mask"], rollout["logprobs"]) == ([1], [-0.5])
        assert rollout["scores"]["length"] == 1
        rows = datasets.Dataset.from_json("chat.jsonl")
        print(*(row["messages"][1]["content"] for row in rows), sep="|")
    """)
    assert stdout == "Oslo or Lisbon this weekend?\n"  # The subagent's messages have a credential.


def test_token_rows_skip_calls_without_token_ids(run_cli, tmp_path):
    response = make_response("ab") | {"prompt_token_ids": [1, 2]}
    response["choices"][0] |= {"token_ids": [7], "logprobs": {"content": [{"logprob": -0.5}]}}
    with relay.JsonlSink(tmp_path / "log"), relay.agent("a") as agent:
        record_llm_call("Hi", response, temperature=0.7)
        record_llm_call("Again", make_response("no ids"))
        relay.score("reward", 1)
    stdout, stderr = run_cli("convert", "log", "--to", "tokens")
    expected = {"run_id": agent.uuid, "prompt_token_ids": [1, 2], "completion_token_ids": [7]}
    expected |= {"logprobs": [-0.5], "sampling": {"temperature": 0.7}, "scores": {"reward": 1}}
    assert json.loads(stdout).items() >= expected.items() and "omitted 1 response: " in stderr


@pytest.mark.manual
def test_the_experiment_example_exports_only_correct_answers(tmp_path):
    command = [sys.executable, ROOT / "examples/experiment.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    means = re.findall(r"correct +([\d.]+) \(50 of 50 trials\)", result.stderr)
    assert re.search(r"correct .* better", result.stdout)
    rows = [
        [message["content"] for message in row["messages"]]
        for row in read_jsonl(tmp_path / "best.jsonl")
    ]
    assert len(rows) == round(50 * sum(map(float, means))) < 100
    assert all(int(question.split()[0]) + 7 == int(answer) for _, question, answer in rows)
