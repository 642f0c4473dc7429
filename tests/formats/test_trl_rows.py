"""The ``trl`` and ``preference`` data sets. ``nox -s trl`` loads and renders them."""

import json
import tracemalloc

import pytest

import relay
from tests.support import make_response, make_user_message, read_jsonl, record_llm_call

TOOLS = [{"type": "function", "function": {"name": "find"}}]
QUESTION = make_user_message("Go")
UNPAIRED = (
    "a pair needs another response to an identical prompt, system prompt included, "
    "in an unpaired run with another score"
)


@pytest.fixture
def read_runs(tmp_path):
    with relay.JsonlSink(tmp_path / "log.jsonl"):

        def flush_and_read():
            relay.flush()
            return relay.runs(tmp_path / "log.jsonl")

        yield flush_and_read


def export_trl_rows(runs):
    reasons = []
    return [row for run in runs for row in run.rows("trl", on_omission=reasons.append)], reasons


def export_pairs(runs, **options):
    reasons = []
    return list(relay.to_preference(runs, on_omission=reasons.append, **options)), reasons


def summarize_pairs(rows):
    return [(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in rows]


def make_result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def record_trial(answer, reward, *, question="Go", result=None, tools=(), tags=None):
    """Record a run that answers `question`, after a tool call if there is a `result`."""
    with relay.tags(**{"case": 1} if tags is None else tags), relay.agent("agent") as agent:
        messages = [make_user_message(question)]
        if result:
            call = make_response(None, (agent.uuid, "find", {"x": 1}))
            messages += [record_llm_call(messages, call), make_result(agent.uuid, result)]
        record_llm_call(messages, make_response(answer), tools=list(tools))
        if reward is not None:
            relay.score("reward", reward)
    return agent.uuid


def test_each_response_is_one_completion_and_history_is_only_in_prompts(read_runs):
    history = [make_user_message("Example"), {"role": "assistant", "content": "Given"}, QUESTION]
    with relay.tags(case=7), relay.agent("agent") as agent:
        message = record_llm_call(
            history, make_response(None, ("a", "find", {"x": 1})), tools=TOOLS
        )
        messages = [*history, message, make_result("a", "Found")]
        record_llm_call(messages, make_response("Done"), tools=TOOLS)
        relay.score("reward", 1)
    (first, second), reasons = export_trl_rows(read_runs())
    function = {"name": "find", "arguments": {"x": 1}}
    calls = [{"id": "call00001", "type": "function", "function": function}]
    call_message = {"role": "assistant", "content": "", "tool_calls": calls}
    assert (first["prompt"], first["completion"], reasons) == (history, [call_message], [])
    assert second == {
        "prompt": [*history, call_message, make_result("call00001", "Found") | {"name": "find"}],
        "completion": [{"role": "assistant", "content": "Done"}],
        "tools": first["tools"],
        "run_id": agent.uuid,
        "tags": {"case": 7},
        "scores": {"reward": 1},
    }
    assert json.loads(first["tools"])[0]["function"] == {
        "name": "find",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    }


@pytest.mark.parametrize("arguments", [[1], {"x": 1e-12}, {"x": [2**64]}, {"x": 0.12345678901}])
def test_arguments_that_would_not_load_omit_their_response_and_the_later_ones(read_runs, arguments):
    with relay.agent("agent"):
        messages = [QUESTION]
        for value in ({"id": "1e5 123456789012345678901234", "time": 1799517600123}, arguments):
            message = record_llm_call(messages, make_response(None, ("a", "find", value)))
            messages = [*messages, message, make_result("a", "Found")]
        record_llm_call(messages, make_response("Done"))
    rows, reasons = export_trl_rows(read_runs())
    assert [row["prompt"] for row in rows] == [[QUESTION]]
    assert ["argument" in reason for reason in reasons] == [True, True]


@pytest.mark.parametrize(
    ("content", "tools", "expected_reason"),
    [
        ([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}], [], "image"),
        ("Go", [{"type": "custom", "custom": {"name": "patch"}}], "free-form input"),
    ],
)
def test_what_text_templates_cannot_express_is_omitted(read_runs, content, tools, expected_reason):
    record_trial("Done", 1, question=content, tools=tools)
    rows, (reason,) = export_trl_rows(read_runs())
    assert rows == []
    assert expected_reason in reason


def test_a_pair_has_the_responses_at_which_its_runs_diverge(read_runs):
    rejected_id = record_trial("Bad", False, result="Found")
    chosen_id = record_trial("Good", True, result="Found")
    (row,), reasons = export_pairs(read_runs())
    assert [message["role"] for message in row["prompt"]] == ["user", "assistant", "tool"]
    assert (summarize_pairs([row]), reasons) == ([("Good", "Bad")], [])
    assert (row["run_id"], row["scores"]) == (chosen_id, {"reward": True})
    assert (row["rejected_run_id"], row["rejected_scores"]) == (rejected_id, {"reward": False})


@pytest.mark.parametrize(
    "difference",
    [{"question": "Stop"}, {"result": "Missing"}, {"tools": TOOLS}, {"answer": "Good"}],
    ids=str,
)
def test_runs_that_do_not_diverge_at_a_response_are_not_paired(read_runs, difference):
    record_trial("Good", 1, result="Found")
    record_trial(**{"answer": "Bad", "reward": 0, "result": "Found"} | difference)
    assert export_pairs(read_runs()) == ([], [UNPAIRED] * 2)


def test_the_best_run_is_paired_with_the_worst_and_no_run_twice(read_runs):
    for reward in (2, 0, 4, 1, 3):
        record_trial(f"a{reward}", reward, tags={"task": "a"})
        record_trial(f"b{reward}", reward, tags={"task": "b"}, question=str(reward % 2))
    rows, reasons = export_pairs(read_runs(), reward="reward", group="task")
    assert summarize_pairs(rows) == [("a4", "a0"), ("a3", "a1"), ("b4", "b0"), ("b3", "b1")]
    assert reasons == [UNPAIRED] * 2


def test_each_unpaired_run_is_reported_with_its_reason(read_runs):
    record_trial("A", None)
    record_trial("B", "label")
    record_trial("C", 1, tags={})
    record_trial("D", 1)
    with relay.tags(case=1), relay.agent("agent"):
        for answer in "EF":
            record_llm_call("Go", make_response(answer))
        relay.score("reward", 0)
    assert export_pairs(read_runs(), reward="reward") == (
        [],
        [
            *["the run has no numeric or boolean score 'reward'"] * 2,
            "the run has no tag 'case'",
            "the run has several different responses to each prompt",
            "no run with the same tag 'case' has another score",
        ],
    )


@pytest.mark.stress
def test_pairing_keeps_no_runs_in_memory(read_runs):
    for index in range(400):
        record_trial(
            str(index), index // 200, question="word " * 10_000, tags={"case": index % 200}
        )
    next(relay.to_preference(read_runs()))  # Imports the modules.
    tracemalloc.start()
    try:
        assert sum(1 for _ in relay.to_preference(read_runs())) == 200
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 400 * 50_000 / 3


@pytest.mark.stress
def test_the_command_needs_a_reward_only_if_there_are_several(read_runs, run_cli, tmp_path):
    run_id = record_trial("Good", 1)
    record_trial("Bad", 0)
    record_trial("Unscored", None)
    expected_rows, _ = export_pairs(read_runs())
    command = ["convert", "log.jsonl", "--to", "preference", "-o", "pairs.jsonl"]
    _, stderr = run_cli(*command)
    assert "1 run: the run has no numeric or boolean score" in stderr
    assert read_jsonl(tmp_path / "pairs.jsonl") == expected_rows

    relay.score("seconds", 3, on=run_id)
    with pytest.raises(ValueError, match="several numeric scores: 'reward', 'seconds'"):
        export_pairs(read_runs())
    assert "--reward" in run_cli(*command, status=2)[1].splitlines()[-1]
    assert "wrote 1 row" in run_cli(*command, "--reward", "reward")[1]
    _, stderr = run_cli("convert", "log.jsonl", "--to", "trl", "--reward", "reward", status=2)
    assert "require --to preference" in stderr


@pytest.mark.stress
@pytest.mark.parametrize(("run_count", "expected_row_count"), [(1, 0), (2, 2)])
def test_a_date_in_the_only_row_of_a_file_omits_it(
    log_path, run_cli, run_count, expected_row_count
):
    with relay.JsonlSink(log_path):
        for _ in range(run_count):
            with relay.agent("agent"):
                record_llm_call("When?", make_response("2026-01-01"))
    stdout, stderr = run_cli("convert", log_path, "--to", "trl")[:2]
    assert len(stdout.splitlines()) == expected_row_count
    assert ("timestamp" in stderr) == (run_count == 1)
    assert ('"_":null' in stdout) == (run_count == 2)
