"""`relay.compare` and ``relay compare``."""

import contextlib
import json
import re
from datetime import UTC, datetime, timedelta

import pytest
from markdown_it import MarkdownIt

import relay
from relay._cli.main import main
from tests.support import make_response, make_user_message, record_llm_call

pytestmark = pytest.mark.usefixtures("sink")


@pytest.fixture
def sink(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with relay.JsonlSink("runs.jsonl") as sink:
        yield sink


def record_trial(experiment, case, answer="yes", error=None, response=None, **scores):
    with (
        relay.tags(experiment=experiment, case=case),
        contextlib.suppress(RuntimeError),
        relay.agent("assistant", "question"),
    ):
        record_llm_call([make_user_message("question")], response or make_response(answer))
        if error:
            raise RuntimeError(error)
        for name, value in scores.items():
            relay.score(name, value)


def compare_log():
    relay.flush()
    return relay.compare("old", "new", "runs.jsonl")


@pytest.fixture
def run_compare(capsys):
    def run_command(*options, names=("old", "new")):
        relay.flush()
        return main(["compare", *names, "runs.jsonl", *options]), *capsys.readouterr()

    return run_command


def test_the_interval_of_identical_values_is_explained():
    for case in range(10):
        record_trial("old", case, correct=True, reward=0)
        record_trial("new", case, correct=True, reward=(-1) ** case)
    text = str(compare_log())
    assert "-30.8% to +30.8%" in text
    assert re.search(r"No case changed in correct, [a-z, ]*errors\. ", text)
    assert compare_log().scores["reward"].changed_cases == 10


def test_repeats_are_averaged_and_cases_are_paired(run_compare):
    for case, old_values, new_values in [(1, [1, 1, 4], [5]), (2, [0], [0, 2]), (3, [9], [])]:
        for experiment, values in (("old", old_values), ("new", new_values)):
            for value in values:
                record_trial(experiment, case, reward=value)
    record_trial("new", None, reward=9)
    result = json.loads(run_compare("--json")[1])
    expected = {"baseline": 1, "candidate": 3, "difference": 2, "verdict": "inconclusive"}
    assert expected.items() <= result["scores"]["reward"].items()
    assert result["scores"]["reward"]["high"] == pytest.approx(2 + 12.7062)
    _, table, _ = run_compare()
    assert "inconclusive: could detect ±14.1" in table
    assert "Cases only in old, not compared: 3." in table
    assert "Runs of new with no case tag, not compared: 1." in table


def test_a_failed_trial_is_false_and_is_missing_from_a_numeric_mean(run_compare):
    for case in range(10):
        record_trial("old", case, correct=True, reward=1.0)
        record_trial("new", case, error=case > 1 and "crashed", correct=True, reward=1.0)
    comparison = compare_log()
    correct, reward = comparison.scores.values()
    assert (correct.candidate, correct.verdict, correct.candidate_missing) == (0.2, "worse", 0)
    assert (reward.candidate, reward.cases, reward.candidate_missing) == (1, 2, 8)
    assert comparison.metrics["errors"].verdict == "worse"
    exit_status, table, _ = run_compare("--fail-if-worse", "correct")
    assert exit_status == 1
    assert "1 (8 missing)" in table
    assert "Cost, tokens and time include the failed trials" in table
    assert "In new, significantly more trials lack reward, so its mean may be biased." in table
    assert "9: correct 1 → 0, errors 0 → 1, failed with RuntimeError: crashed" in table
    assert run_compare("--fail-if-worse", "correct", names=("new", "old"))[0] == 0


def test_fewer_tokens_are_better_and_an_unpriced_call_makes_the_cost_unknown():
    for case in range(6):
        record_trial("old", case, response=make_response("yes", model="gpt-4o"))
        model = "gpt-4o" if case else "unpriced"
        record_trial("new", case, response=make_response("yes", usage=(50, 20), model=model))
    metrics = compare_log().metrics
    assert (metrics["tokens"].difference, metrics["tokens"].verdict) == (-50, "better")
    assert metrics["cost"].baseline > 0
    assert (metrics["cost"].candidate, metrics["cost"].difference) == (None, None)


def test_experiments_without_model_calls_have_no_uncertainty_in_cost():
    for experiment in ("old", "new"):
        for case in range(3):
            with relay.tags(experiment=experiment, case=case), relay.agent("assistant"):
                relay.score("reward", 0.0)
    comparison = compare_log()
    assert comparison.metrics["cost"].high == 0
    assert comparison.scores["reward"].high > 0
    assert str(comparison).count("inconclusive: zero in every trial") == 2


def test_a_regression_pairs_a_better_repeat_with_a_worse_one():
    for experiment, answers in (("old", ["Nice", "Paris", "Paris"]), ("new", ["Paris", "Lyon"])):
        for answer in answers:
            record_trial(experiment, "capital", answer, correct=answer == "Paris")
        record_trial(experiment, "improved", correct=experiment == "new")
    [regression] = compare_log().regressions
    assert (regression.case, regression.changes) == ("capital", [("correct", 2 / 3, 0.5)])
    assert regression.first_difference.startswith("model: [-Paris-]{+Lyon+}")


@pytest.mark.parametrize(
    ("names", "score", "message"),
    [
        (("old", "typo"), "correct", "'typo' has no finished runs; the input has 'crashed', 'new'"),
        (("old", "old"), "correct", "are both 'old'"),
        (("old", "other"), "correct", "no value of the tag 'case' in common"),
        (("old", "new"), "typo", "no trial has this score; expected one of"),
        (("old", "new"), "tone", "its values are labels"),
        (("old", "new"), "correct", "with a value on both sides, not 0"),
        (("old", "new"), "reward", "with a value on both sides, not 1"),
        (("old", "crashed"), "correct", "every trial of crashed failed"),
    ],
)
def test_a_gate_does_not_pass_on_nothing(run_compare, names, score, message):
    for case in range(3):
        record_trial("old", case, correct=True, reward=1, tone="calm")
        record_trial("new", case, error=case == 2 and "crashed", reward=case or 1e308)
        record_trial("crashed", case, error="crashed")
        record_trial("other", case + 3, correct=True)
    exit_status, _, stderr = run_compare("--fail-if-worse", score, names=names)
    assert exit_status == 2
    assert message in stderr


@pytest.mark.parametrize(
    ("case_count", "new_rewards", "expected_status", "message"),
    [
        (10, [1, 1] + [None] * 8, 2, "new lacks a value on 8 of 10 trials, and old on 0 of 10"),
        (14, [2] * 7 + [None] * 7, 2, "new lacks a value on 7 of 14 trials"),
        (5, [1, 1, None, None, None], 2, "only 2 of the 5 cases of old"),
        (10, [1, 1], 2, "only 2 of the 10 cases of old"),
        (4, [0] * 4, 2, "all 4 cases got worse"),
        (14, [0] * 7 + [None] * 7, 1, "new is worse than old"),
        (10, [1] * 9 + [None], 0, ""),
        (14, [1] * 6, 0, ""),
        (3, [1, 1, 0], 0, ""),
    ],
)
def test_a_gate_requires_enough_scored_trials(
    run_compare, case_count, new_rewards, expected_status, message
):
    for case in range(case_count):
        record_trial("old", case, reward=1)
    for case, reward in enumerate(new_rewards):
        record_trial("new", case, error=reward is None and "crashed", reward=reward)
    exit_status, _, stderr = run_compare("--fail-if-worse", "reward")
    assert exit_status == expected_status
    assert message in stderr


@pytest.mark.stress
def test_a_scorers_exception_is_not_the_agents_failure():
    def correct(case, output):
        return 1 / case["input"] > 0

    for name in ("old", "new"):
        cases = [{"id": index, "input": index} for index in range(3)]
        relay.evaluate(str, cases, [correct], name=name, store=".relay")
    comparison = relay.compare("old", "new")
    estimate = comparison.scores["correct"]
    assert (estimate.candidate, estimate.candidate_missing) == (1, 1)
    assert comparison.metrics["errors"].candidate == 0
    assert "In new, the scorer correct raised on 1 trial." in str(comparison)


def test_labels_are_counted():
    for case, tone in enumerate(["calm", "rude", "rude"]):
        record_trial("old", case, tone="calm")
        record_trial("new", case, tone=tone)
    assert "In new, the labels of tone are rude (2), calm (1)." in str(compare_log())


@pytest.mark.parametrize("text", ["a|b", "a\\|<b>", "`<img src=x>``", "\n# [a](b) @c", "\x1b[2J"])
def test_recorded_text_is_not_markup(run_compare, text):
    record_trial("old", text, "yes", **{text: True})
    record_trial("new", text, text, **{text: False})
    tokens = MarkdownIt("commonmark").enable("table").parse(run_compare("--markdown")[1])
    children = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in children} == {"text", "code_inline"}
    cells = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "td_open"]
    assert [cell.content for cell in cells[1:4]] == ["1", "0", "-1"]
    assert "\x1b" not in run_compare()[1]


def test_a_detectable_difference_is_never_larger_than_a_rate_can_be(run_compare):
    for case in range(3):
        for experiment in ("old", "new"):
            record_trial(experiment, case, correct=bool(case))
    rows = {line.split()[0]: line for line in run_compare()[1].splitlines() if line}
    assert rows["correct"].endswith("inconclusive: too few cases")
    assert rows["errors"].endswith("inconclusive: too few cases")


@pytest.mark.parametrize(
    ("old_seconds", "new_seconds", "verdict"),
    [
        ([0.012] * 12, [0.002] * 12, "inconclusive"),
        ([2.1] * 12, [2] * 12, "inconclusive"),
        ([0.06] * 12, [0.01] * 12, "better"),
        ([2] * 12, [3] * 12, "worse"),
        ([0.01] * 12, [0.3] * 10 + [0.01] * 2, "inconclusive"),
        ([0.01] * 12, [3] * 10 + [0.01] * 2, "worse"),
    ],
)
def test_a_delay_that_load_can_explain_has_no_verdict(tmp_path, old_seconds, new_seconds, verdict):
    for name in ("old", "new"):
        for case in range(12):
            record_trial(name, case)
    relay.flush()
    events = [json.loads(line) for line in (tmp_path / "runs.jsonl").read_text().splitlines()]
    for event in events:
        tags = event["metadata"]
        seconds = {"old": old_seconds, "new": new_seconds}[tags["experiment"]][tags["case"]]
        seconds *= 1 + tags["case"] / 1e3
        offset = timedelta(seconds=seconds if event["scope_category"] == "end" else 0)
        event["timestamp"] = (datetime(2030, 1, 1, tzinfo=UTC) + offset).isoformat()
    (path := tmp_path / "timed.jsonl").write_text("".join(f"{json.dumps(e)}\n" for e in events))
    assert relay.compare("old", "new", path).metrics["seconds"].verdict == verdict
