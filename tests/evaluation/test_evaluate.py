"""`relay.evaluate`: trials, resuming, judges, budgets and baselines."""

import asyncio
import dataclasses
import functools
import json
import queue
import runpy
import shlex
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import openai
import pytest

import relay

CASES = [{"id": f"c{number}", "input": number, "expected": 2 * number} for number in range(3)]


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def evaluate(store):
    return functools.partial(relay.evaluate, name="new", store=store, quiet=True)


@pytest.fixture
def ask_model(provider):
    def send_prompt(text, model="gpt-4.1-mini"):
        messages = [{"role": "user", "content": str(text)}]
        response = client.chat.completions.create(model=model, messages=messages)
        return response.choices[0].message.content

    with openai.OpenAI(max_retries=0) as client:
        yield send_prompt


def double(number):
    return 2 * number


def correct(case, output):
    return output == case["expected"]


def test_sync_trials_run_concurrently_and_each_is_one_run(evaluate, store):
    barrier = threading.Barrier(6, timeout=10)

    @relay.agent
    def task(number):
        barrier.wait()
        return 2 * number

    with relay.Store(store), relay.agent("outer"):
        report = evaluate(task, CASES, [correct], repeats=2)
    assert report.scores["correct"][:3] == (1, 6, 0)
    runs = [run for run in relay.runs(store) if run.name != "outer"]
    assert sorted((run.tags["case"], run.tags["repeat"]) for run in runs) == [
        (case["id"], repeat) for case in CASES for repeat in (1, 2)
    ]
    assert all(run.scores == {"correct": True} for run in runs)
    assert len(list(relay.read(store))) == 6 * 7 + 2


@pytest.mark.stress
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_failures_are_false_or_missing_and_scorer_errors_are_separate(store, backend, capsys):
    async def task(number):
        if number == 0:
            raise ValueError("bad input")
        if number == 1:
            await anyio.sleep_forever()
        return 2 * number

    scorers = {"correct": correct, "size": lambda case, output: 3.0, "broken": lambda *_: None}
    options = {"name": "new", "store": store, "timeout": 1}
    run_evaluation = functools.partial(relay.aevaluate, task, CASES, scorers, **options)
    report = anyio.run(run_evaluation, backend=backend)
    assert capsys.readouterr().err == f"{report}\n"
    assert str(report).splitlines()[:5] == [
        "new: 3 trials of 3 cases",
        "  correct        0.333 (3 of 3 trials)",
        "  size           3.000 (1 of 3 trials, 2 missing)",
        "  broken         no value (0 of 3 trials, 3 missing)",
        "  errors         2",
    ]
    assert "must return a bool" in report.trials[2].scorer_errors["broken"]
    runs = {run.tags["case"]: run for run in relay.runs(store)}
    assert (runs["c2"].status, runs["c2"].totals.failures) == ("completed", 0)
    assert runs["c1"].scores == {"correct": False}
    assert runs["c1"].spans[0].error["type"] == "TimeoutError"


def test_evaluate_works_inside_a_running_loop_and_ignores_sampling(evaluate, configure):
    async def task(number):
        if not number:
            raise asyncio.CancelledError
        return 2 * number

    async def main():
        return evaluate(task, CASES, [correct])

    configure(sample=0)
    assert [trial.has_failed for trial in asyncio.run(main()).trials] == [True, False, False]


@dataclasses.dataclass
class Answer:
    value: int


def test_resuming_runs_only_what_changed(evaluate):
    inputs = []

    def task(number) -> Answer:
        inputs.append(number)
        return Answer(2 * number)

    def matches(case, output, run):
        assert run.tags["case"] == case["id"]
        assert not run.spans[0].children
        return output.value == case["expected"]

    assert evaluate(task, CASES, {"matches": lambda *_: 1 / 0}).scorer_errors == 3
    report = evaluate(task, CASES, [matches])
    assert (report.scorer_errors, report.scores["matches"].mean, len(inputs)) == (0, 1, 3)
    cases = [CASES[0], CASES[1] | {"expected": 9}, CASES[2] | {"input": 5, "expected": 10}]
    report = evaluate(task, cases, [matches])
    assert [trial.scores["matches"] for trial in report.trials] == [True, False, True]
    assert inputs[3:] == [5]


def test_an_output_that_cannot_be_restored_is_recomputed_without_paying(
    evaluate, ask_model, provider
):
    def task(number):
        return {ask_model(number)}

    evaluate(task, CASES[:1])
    report = evaluate(task, CASES[:1], {"is_set": lambda case, output: type(output) is set})
    assert (report.scores["is_set"][:2], len(provider.requests)) == ((1, 1), 1)


def test_a_judge_is_apart_from_the_agent(evaluate, store, ask_model, tmp_path):
    @relay.agent
    def judge(case, output):
        return bool(ask_model("Is it right?", "gpt-4.1"))

    report = evaluate(ask_model, CASES[:1], [judge])
    (run,) = relay.runs(store)
    assert 0 < report.cost == run.totals.cost < run.totals.judge_cost == report.judge_cost
    assert (run.totals.llm_calls, run.totals.prompt_tokens) == (1, 1210)
    assert [
        (row["scorer"], row["cost_usd"], row["judge_cost_usd"]) for row in run.rows("table")
    ] == [
        (None, pytest.approx(report.cost), None),
        ("judge", None, pytest.approx(report.judge_cost)),
    ]
    assert [row["messages"][0]["content"] for row in run.rows("chat")] == ["0"]
    (path := tmp_path / "trajectory.json").write_text(json.dumps(run.trajectory()))
    totals = next(relay.runs(path)).totals
    assert (totals.cost, totals.judge_cost) == (report.cost, report.judge_cost)


def test_a_budget_stops_the_evaluation_even_if_the_task_catches_it(evaluate, ask_model, provider):
    def task(number):
        try:
            return ask_model(number), ask_model("again")
        except Exception:
            return None

    with relay.budget(calls=3), pytest.raises(relay.BudgetExceeded, match="resume"):
        evaluate(task, CASES, concurrency=1)
    report = evaluate(task, CASES, {"answered": lambda case, output: bool(output)})
    assert (report.errors, report.scores["answered"].mean, len(provider.requests)) == (0, 1, 6)


def test_a_tasks_own_budget_is_its_failure(evaluate, ask_model):
    def task(number):
        with relay.budget(calls=0):
            ask_model(number)

    assert evaluate(task, CASES).errors == 3


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_baseline_answers_identical_successful_calls(evaluate, ask_model, provider, is_wrapped):
    call_model = relay.llm("gpt-4.1-mini")(ask_model) if is_wrapped else ask_model

    def task(number):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call_model, number or "refuse").result()

    old = evaluate(task, CASES, name="old")
    with relay.budget(calls=10) as budget:
        new = evaluate(task, CASES, baseline="old", repeats=2)
    assert (len(provider.requests), budget.calls) == (3 + 4, 4)
    assert [trial.reused_calls for trial in new.trials] == [0, 0, 1, 0, 1, 0]
    assert new.cost == 2 * old.cost > 0


def test_an_exhausted_budget_refuses_only_the_enclosed_requests_that_changed(
    evaluate, ask_model, provider
):
    prefix = ""
    task = relay.llm("gpt-4.1-mini")(lambda number: ask_model(f"{prefix}{number}"))
    evaluate(task, CASES, name="old")
    with relay.budget(calls=0):
        assert evaluate(task, CASES, baseline="old").errors == 0
    prefix = "changed "
    with relay.budget(calls=0), pytest.raises(relay.BudgetExceeded):
        evaluate(task, CASES, baseline="old", name="changed")
    assert len(provider.requests) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cases": []}, "no cases"),
        ({"cases": [CASES[0], CASES[0]]}, r"cases\[1\]: duplicate case id 'c0'"),
        ({"cases": [{"id": 1}]}, "has no 'input'"),
        ({"baseline": "absent"}, "unknown baseline 'absent'"),
        ({"scorers": [lambda case, output: True]}, "lambda has no name"),
        ({"scorers": [correct, functools.partial(correct)]}, "two scorers are named 'correct'"),
        ({"scorers": [double]}, r"cannot call double\(case, output\)"),
        ({"repeats": 0}, "repeats must be"),
    ],
)
def test_invalid_arguments_raise_before_any_trial(evaluate, store, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(double, **{"cases": CASES} | arguments)
    assert not store.exists()


def test_a_spreadsheets_csv_is_read_as_text(evaluate, tmp_path):
    text = 'ID;Input;expected\r\n007;"a;\nb";1,5\r\n7;é;2\r\n;;\r\n'
    (path := tmp_path / "cases.csv").write_bytes(text.encode("utf-8-sig"))
    report = evaluate(str, path, {"text": lambda case, output: output + case["expected"]})
    scores = [(trial.case, trial.scores["text"]) for trial in report.trials]
    assert scores == [("007", "a;\nb1,5"), ("7", "é2")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"id": 1, "input": 1}\n\n{"id"', "a.jsonl:3: invalid JSON"),
        ("a.csv", b'id,input\n1,"a\nb"\n1,c', "a.csv:4: duplicate case id '1', first at .*a.csv:2"),
        ("a.csv", b"id,input\n1,a,b", "a.csv:2: expected 2 fields"),
        ("a.csv", b'id,input\n1,"a\n2,b', "a.csv:2: invalid CSV"),
        ("a.csv", b"id,question\n1,a", "a.csv:1: no header"),
    ],
)
def test_an_invalid_case_file_names_its_line(evaluate, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        evaluate(str, tmp_path / name)


@pytest.mark.stress
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_a_signal_before_scoring_loses_no_trial(run_program, signal_name):
    source = """
        import os, signal, sys, threading

        def task(number):
            print(number, flush=True)
            if number == 2:
                threading.Event().wait()  # The process must exit although this never returns.
            return number

        def correct(case, output):
            if output == 1 and sys.argv[1:]:
                os.kill(os.getpid(), getattr(signal, sys.argv[1]))
                threading.Event().wait()
            return True

        signal.signal(signal.SIGINT, signal.default_int_handler)
        cases = [{"id": number, "input": number} for number in range(3)]
        relay.evaluate(task, cases, [correct], name="new", concurrency=1, timeout=1)
    """
    assert run_program(source, signal_name, status=-getattr(signal, signal_name))[0] == "0\n1\n"
    stdout, stderr = run_program(source)
    assert stdout == "2\n"
    assert "0.667 (3 of 3 trials)" in stderr


def test_the_progress_bar_shows_the_cost(evaluate, ask_model, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    report = evaluate(ask_model, CASES[:1], quiet=False)
    progress_text, _ = capsys.readouterr().err.split("new: 1 trial of 1 case\n")
    assert "1/1" in progress_text
    assert f"${report.cost:.5f}" in progress_text


@pytest.mark.stress
def test_relay_run_records_each_trial_once_with_its_scorer(run_cli, tmp_path):
    source = "relay.evaluate(str, [{'id': 1, 'input': 1}], {'ok': lambda *_: True}, name='new')"
    (tmp_path / "program.py").write_text(f"import relay\n{source}\n{source}")
    run_cli("run", "program.py")
    (run,) = relay.runs(tmp_path / ".relay")
    assert [span.name for span in run.walk()] == ["str", "ok"]


@pytest.mark.stress
def test_stats_applies_a_price_file_to_judges(evaluate, store, ask_model, run_cli, tmp_path):
    evaluate(ask_model, CASES[:1], {"judge": lambda case, output: ask_model(output, "house-judge")})
    prices = {"house-judge": {"input": 1000, "cache_read": 1000, "output": 1000}}
    (tmp_path / "prices.json").write_text(json.dumps(prices))
    stdout, _ = run_cli("stats", store, "--by", "run", "--json", "--prices", "prices.json")
    (row,) = json.loads(stdout)["runs"]
    assert row["cost_usd"] < row["judge_cost_usd"] == 1.23


@pytest.mark.stress
def test_stats_means_omit_superseded_and_interrupted_trials(evaluate, store, ask_model, run_cli):
    def task(number):
        relay.score("input", number)
        ask_model(number)
        return 2 * number

    evaluate(task, [CASES[0], CASES[1] | {"input": 9}], [correct], repeats=2)
    with relay.budget(calls=0), pytest.raises(relay.BudgetExceeded):
        evaluate(task, CASES[:2], [correct], repeats=2)
    report = evaluate(task, CASES[:2], [correct], repeats=2)
    stdout, _ = run_cli("stats", store, "--by", "tag:experiment", "--json")
    (row,) = json.loads(stdout)["tag:experiment"]
    assert row["scores"] == {"correct": 1, "input": 0.5}
    assert row["scores"] == {name: summary.mean for name, summary in report.scores.items()}
    assert row["score_counts"] == {"correct": 4, "input": 4}
    assert row["cost_usd"] == pytest.approx(report.cost * 6 / 4)


def test_a_runs_scores_are_those_of_its_trial(evaluate, store):
    @relay.agent
    def task(number):
        relay.score("steps", 3)
        return 2 * number

    evaluate(task, CASES[:1], [correct])
    assert next(relay.runs(store)).scores == {"steps": 3, "correct": True}
    report = evaluate(task, [{"id": "c0", "input": 0}], [correct])
    (run,) = relay.runs(store)
    assert (report.scorer_errors, run.scores) == (1, {"steps": 3})
    with relay.Store(store):
        relay.score("correct", False, on=run)
    assert next(relay.runs(store)).scores == {"steps": 3, "correct": False}


def call_in_thread(function, *arguments, daemon=None):
    thread = threading.Thread(target=function, args=arguments, daemon=daemon)
    thread.start()
    thread.join()


def test_a_judges_call_in_a_daemon_thread_is_not_the_agents(evaluate, store, ask_model):
    def judge(case, output):
        call_in_thread(ask_model, "Is it right?", daemon=True)
        return True

    report = evaluate(double, CASES[:1], [judge])
    (run,) = relay.runs(store)
    assert report.cost == run.totals.llm_calls == 0 < report.judge_cost == run.totals.judge_cost


def test_a_baseline_answers_calls_in_a_tasks_own_thread(evaluate, ask_model, provider):
    task = functools.partial(call_in_thread, ask_model)
    evaluate(task, CASES[:1], name="old")
    report = evaluate(task, CASES[:1], baseline="old")
    assert (report.trials[0].reused_calls, len(provider.requests)) == (1, 1)


def test_a_worker_thread_outlives_the_failed_trial_that_started_it(evaluate, ask_model, provider):
    jobs = queue.SimpleQueue()
    worker = threading.Thread(target=lambda: ask_model(jobs.get()), daemon=True)

    def task(number):
        if number == 0:
            worker.start()
            raise ValueError("bad input")
        jobs.put(number)
        worker.join()

    assert evaluate(task, CASES[:2], concurrency=1).errors == 1
    assert len(provider.requests) == 1


def test_repeated_interruptions_pay_for_each_call_once(evaluate, ask_model, provider):
    def task(number, call_count):
        for index in range(call_count):
            ask_model(index)
        if call_count < 3:
            raise KeyboardInterrupt

    for call_count in (2, 1):
        with pytest.raises(KeyboardInterrupt, match="resume 'new'") as interruption:
            evaluate(functools.partial(task, call_count=call_count), CASES[:1])
        assert [entry.name for entry in interruption.traceback[1:]] == ["evaluate"]
    evaluate(functools.partial(task, call_count=3), CASES[:1])
    assert len(provider.requests) == 3


def test_a_score_is_reported_as_missing_if_every_trial_failed(evaluate):
    assert evaluate(lambda number: 1 / 0, CASES, [correct]).scores["correct"][:3] == (None, 0, 3)


def test_tokens_are_unknown_if_a_call_lacks_prompt_tokens(evaluate):
    @relay.llm("gpt-4.1-mini")
    def task(number):
        choice = {"message": {"role": "assistant", "content": "a"}}
        usage = {"completion_tokens": 5} | ({"prompt_tokens": number} if number else {})
        return {"object": "chat.completion", "choices": [choice], "usage": usage}

    assert [trial.tokens for trial in evaluate(task, CASES).trials] == [None, 6, 7]


@pytest.mark.parametrize(
    ("content", "expected_input"),
    [
        (b'id, input\n1, "a, b"\n', "a, b"),
        (b"id,input\n1, a\n", " a"),
        (b"sep=;\r\nid;input\r\n1;a,b\r\n", "a,b"),
        (b"id,input,,\r1,a,,\r", "a"),
        ("id\tinput\r\n1\té\r\n".encode("utf-16"), "é"),
    ],
)
def test_csv_dialects(evaluate, tmp_path, content, expected_input):
    (path := tmp_path / "cases.csv").write_bytes(content)
    (trial,) = evaluate(str, path, {"text": lambda case, output: output}).trials
    assert trial.scores == {"text": expected_input}


def test_evaluate_works_in_a_loops_callback(evaluate):
    async def main():
        loop = asyncio.get_running_loop()
        loop.call_soon(lambda: reports.append(evaluate(double, CASES, [correct])))
        await anyio.lowlevel.checkpoint()

    reports = []
    asyncio.run(main())
    assert [report.scores["correct"].mean for report in reports] == [1]


def test_a_lambda_task_has_a_readable_name(evaluate, store):
    evaluate(lambda number: number, CASES[:1])
    assert [run.name for run in relay.runs(store)] == ["task"]


def test_first_use_costs_do_not_make_a_later_experiment_faster(evaluate, store, monkeypatch):
    @functools.cache
    def import_sdk():
        monkeypatch.setitem(sys.modules, "slow_sdk", sys)
        deadline = time.process_time() + 0.05
        while time.process_time() < deadline:
            pass

    async def task(number):
        await anyio.lowlevel.checkpoint()
        import_sdk()

    cases = [{"id": number, "input": number} for number in range(12)]
    for name in ("old", "new"):
        evaluate(task, cases, name=name)
    for names in (("old", "new"), ("new", "old")):
        assert relay.compare(*names, store).metrics["seconds"].verdict == "inconclusive"


def test_trials_from_an_earlier_call_are_counted_under_the_report(evaluate, capsys):
    evaluate(double, CASES[:2], quiet=False)
    assert "earlier call" not in capsys.readouterr().err
    evaluate(double, CASES, quiet=False)
    assert "2 of these trials ran in an earlier call" in capsys.readouterr().err


PROGRAM = """
import functools, itertools, uuid
import relay

PROMPT = "Be brief."
SESSION_ID = str(uuid.uuid4())
UNUSED = 1
call_count = 0

class Formatter:
    def format_text(self, text):
        return text.upper()

@relay.tool("lookup")
def look_up(number, suffix="!"):
    return Formatter().format_text(f"{PROMPT}{number}{suffix}")

def answer(number, model):
    global call_count
    call_count += bool(SESSION_ID)
    return look_up(number + 1)  # A comment.

task = functools.partial(answer, model="small")
"""


@pytest.fixture
def load_task(tmp_path):
    def write_and_load(source):
        (path := tmp_path / "program.py").write_text(source)
        return runpy.run_path(str(path))["task"]

    return write_and_load


@pytest.mark.parametrize(
    ("old", "new"),
    [("+ 1", "+ 2"), ("brief", "kind"), ("upper", "lower"), ('"!"', '"?"'), ("small", "large")],
)
def test_an_edited_task_is_an_error_under_the_same_name(evaluate, store, load_task, old, new):
    evaluate(load_task(PROGRAM), CASES[:1])
    with pytest.raises(ValueError, match=r"task 'answer'.* has changed") as error:
        evaluate(load_task(PROGRAM.replace(old, new)), CASES)
    assert str(error.value).endswith(f"relay delete {shlex.quote(str(store))} --tag experiment=new")
    assert len(list(relay.runs(store))) == 1


def test_state_comments_and_unused_code_do_not_prevent_resuming(evaluate, load_task):
    task = load_task(PROGRAM)
    report = evaluate(task, CASES[:1])
    assert evaluate(task, CASES[:1]) == report
    source = "\n" + PROGRAM.replace("A comment", "Edited").replace("UNUSED = 1", "UNUSED = 2")
    assert evaluate(load_task(source), CASES[:1]) == report


def test_fixing_a_failed_task_replaces_every_trial_without_paying(evaluate, ask_model, provider):
    def fixed_task(number):
        return ask_model(number) and 2 * number

    assert evaluate(lambda number: ask_model(number) and 1 / number, CASES, [correct]).errors == 1
    with pytest.raises(ValueError, match="has changed"):
        evaluate(fixed_task, CASES[:2], [correct])
    report = evaluate(fixed_task, CASES, [correct])
    assert (report.errors, report.scores["correct"].mean, len(provider.requests)) == (0, 1, 3)


@pytest.mark.parametrize("is_timeout", [False, True])
def test_a_transient_failure_does_not_let_an_edit_replace_the_trials(evaluate, is_timeout):
    def task(number):
        if number == 0 and is_timeout:
            raise TimeoutError
        if number == 0:
            with relay.llm("small", {"messages": []}):
                raise ConnectionError

    assert evaluate(task, CASES).errors == 1
    with pytest.raises(ValueError, match="has changed"):
        evaluate(double, CASES)


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        (
            "MODEL, reports = 'small', {}\ntask = lambda number: MODEL\n"
            "if not MODEL: reports[MODEL] = relay.evaluate(task, repeats=1)",
            "repeats=1",
            "repeats=2",
        ),
        (
            "class Experiment:\n def answer(self, number): return 1\n"
            " def main(self): relay.evaluate(self.answer, repeats=1)\n"
            "task = lambda number: Experiment().answer(number)",
            "repeats=1",
            "repeats=2",
        ),
        ("def task(number):\n if number: pass\n return 1", ": pass", ":\n  pass"),
        *(
            (f"task = (lambda {name}: lambda number: {name})({old!r})", str(old), str(new))
            for name, old, new in [
                ("directory", "/home/a/project", "/tmp/b"),
                ("base_url", "http://127.0.0.1:4001/v1", "http://127.0.0.1:4002/v1"),
                ("session", "1" * 32, "2" * 32),
                ("prompt", "Today is 2030-01-01.", "Today is 2030-01-02."),
                ("start_time", 1893456000.25, 1893456001.5),
                ("api_key", "first", "second"),
            ]
        ),
    ],
)
def test_the_caller_and_volatile_values_do_not_prevent_resuming(
    evaluate, load_task, source, old, new
):
    source = f"import relay\n{source}"
    report = evaluate(load_task(source), CASES[:1])
    assert evaluate(load_task(source.replace(old, new)), CASES[:1]) == report


@pytest.mark.parametrize(
    "source",
    [
        "from edited_prompts import PROMPT\ndef task(number): return PROMPT",
        "from edited_prompts import *\ndef task(number): return PROMPT",
        "import edited_prompts\ndef task(number): return edited_prompts.PROMPT",
        "def task(number):\n from edited_prompts import PROMPT\n return PROMPT",
        "def task(number):\n import edited_prompts\n return edited_prompts.PROMPT",
    ],
)
def test_an_edited_constant_in_another_module_is_detected(
    evaluate, load_task, tmp_path, monkeypatch, request, source
):
    (path := tmp_path / "edited_prompts.py").write_text("PROMPT = 'Be brief.'")
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("edited_prompts"))
    task = load_task(source)
    assert evaluate(task, CASES[:1]) == evaluate(task, CASES[:1])
    path.write_text("PROMPT = 'Be kind.'")
    with pytest.raises(ValueError, match="has changed"):
        evaluate(task, CASES[:1])


def test_an_edited_scorer_scores_the_stored_trials_again(evaluate, store):
    evaluate(double, CASES, {"size": lambda case, output: output})
    report = evaluate(double, CASES, {"size": lambda case, output: output + 1})
    assert (report.scores["size"].mean, len(list(relay.runs(store)))) == (3, 3)
