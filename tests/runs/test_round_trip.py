"""A run has the same counts, statuses, marks and costs in its log and in its trajectory."""

import asyncio
import contextlib
import itertools
import json
from collections import Counter

import attrs
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import relay
from tests.support import make_response, make_user_message, record_llm_call, validate_trajectory

ERRORS = {"error": OSError, "cancelled": asyncio.CancelledError}
CALL_CATEGORIES = ("llm", "tool", "embedder")


class RandomProgram:
    """Records random, nested work. The open scopes are ended only after the log is closed."""

    def __init__(self, random):
        self.random = random
        self.numbers = itertools.count()
        self.open_scopes = []

    def choose_status(self):
        return self.random.choice(["completed"] * 4 + ["error", "cancelled", "incomplete"])

    def record_scope(self, scope, status, depth, output=None):
        if status == "incomplete":
            self.open_scopes.append(scope.start())
            return
        with contextlib.suppress(*ERRORS.values()), scope:
            if depth and self.random.random() < 0.5:
                self.record_work(depth - 1)
            scope.output = output
            if status in ERRORS:
                raise ERRORS[status]

    def record_work(self, depth):
        actions = [self.record_conversation, self.record_mark, self.record_other_scope]
        for _ in range(self.random.randint(1, 3)):
            self.random.choice(actions)(depth)

    def record_mark(self, depth):
        data, metadata = self.random.choice([(None, None), ({"n": 1}, None), (None, {"n": 2})])
        relay.mark(f"mark{next(self.numbers)}", data, metadata=metadata)

    def record_other_scope(self, depth):
        categories = ["agent", "tool", "function", "evaluator", "guardrail", "embedder", "unknown"]
        category = self.random.choice(categories)
        scope = relay.scope(f"{category}{next(self.numbers)}", category=category)
        output = self.random.choice([None, {"usage": {"prompt_tokens": 5}}])
        if self.random.random() < 0.1:
            metadata = {"relay.undecoded": "POST /v1/images/generations"}
            scope, depth, output = relay.llm("image-model", metadata=metadata), 0, None
        self.record_scope(scope, self.choose_status(), depth, output)

    def record_conversation(self, depth):
        messages = [make_user_message(f"task{next(self.numbers)}")]
        if self.random.random() < 0.2:  # Resume a call that is only in the history.
            call = self.make_call()
            messages += [make_response(None, call)["choices"][0]["message"]]
            messages += [self.record_tool(call, depth)]
        for _ in range(self.random.randint(1, 3)):
            calls = [self.make_call() for _ in range(self.random.randint(0, 2))]
            model = self.random.choice(["gpt-4.1", "gpt-4.1", "unpriced-model"])
            response = make_response(f"answer{next(self.numbers)}", *calls, model=model)
            if self.random.random() < 0.1:
                del response["usage"]
            if (status := self.choose_status()) != "completed":
                scope = relay.llm(model, {"messages": messages})
                self.record_scope(scope, status, 0, self.random.choice([None, response]))
                continue
            messages += [record_llm_call(messages, response)]
            messages += [self.record_tool(call, depth) for call in calls]
            messages += [make_user_message("Continue")]

    def make_call(self):
        number = next(self.numbers)
        return f"call{number}", self.random.choice(["read", "write"]), {"number": number}

    def record_tool(self, call, depth):
        """Record no scope or several attempts for `call`, and return the result's message."""
        call_id, name, arguments = call
        for _ in range(self.random.randint(0, 2)):
            scope = relay.tool(name, arguments, call_id=self.random.choice([call_id, None]))
            self.record_scope(scope, self.choose_status(), depth, self.random.choice([None, "ok"]))
        if depth and self.random.random() < 0.1:
            self.record_work(depth - 1)
        return {"role": "tool", "tool_call_id": call_id, "content": "ok"}


def summarize_run(run):
    # A trajectory omits completed scopes that only contain other work, and its root is an agent.
    spans = [
        span
        for span in run.walk()
        if not span.is_mark and (span.category in CALL_CATEGORIES or span.status != "completed")
    ]
    totals = attrs.evolve(run.totals, known_cost=None)
    row_keys = "category", "status", "error", "prompt_tokens"
    return {
        "status": (run.status, run.is_complete),
        "totals": totals,
        "cost": (run.totals.cost, run.totals.cost_lower_bound),
        "spans": Counter((span.model or span.name, span.status, span.error_text) for span in spans),
        "marks": {span.name: (span.input, span.tags) for span in run.walk() if span.is_mark},
        "rows": Counter(tuple(row[key] for key in row_keys) for row in run.rows("table")),
    }


def read_trajectory(run, path, **options):
    path.write_text(json.dumps(validate_trajectory(run.trajectory(**options))))
    (stored_run,) = relay.runs(path, strict=True)
    return stored_run


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.randoms(use_true_random=True), st.booleans(), st.sampled_from(["agent", "system"]))
def test_a_run_is_the_same_in_its_log_and_its_trajectory(tmp_path, random, has_agent, layout):
    program, log_path = RandomProgram(random), tmp_path / "log.jsonl"
    log_path.unlink(missing_ok=True)
    with relay.JsonlSink(log_path), relay.agent("root") if has_agent else contextlib.nullcontext():
        program.record_work(2)
    for scope in program.open_scopes:
        scope.end()
    for run in relay.runs(log_path):
        stored_run = read_trajectory(run, tmp_path / "run.json", observations=layout)
        assert summarize_run(stored_run) == summarize_run(run)


@pytest.mark.parametrize("category", ["tool", "guardrail", "agent"])
def test_a_failed_scope_does_not_absorb_a_failure_that_a_nested_scope_handled(tmp_path, category):
    def raise_error():
        raise OSError

    with relay.JsonlSink(tmp_path / "log.jsonl"), relay.agent("planner"):
        answer = record_llm_call("Go", make_response(None, ("a", "read", {})))
        with contextlib.suppress(OSError), relay.scope("read", {}, category=category):
            with (
                relay.scope("helper", category="function"),
                contextlib.suppress(OSError),
                relay.llm("gpt-4.1", {"messages": [make_user_message("Help")]}),
            ):
                raise_error()
            raise_error()
        result = {"role": "tool", "tool_call_id": "a", "content": "ok"}
        record_llm_call([make_user_message("Go"), answer, result], make_response("Done"))
    (run,) = relay.runs(tmp_path / "log.jsonl")
    stored_run = read_trajectory(run, tmp_path / "run.json")
    assert stored_run.totals.failures == run.totals.failures == 2


@pytest.mark.parametrize("is_result_sent", [False, True])
def test_a_tool_without_a_scope_counts_once_its_result_is_sent(tmp_path, run_cli, is_result_sent):
    with relay.JsonlSink(tmp_path / "log.jsonl"), relay.agent("planner"):
        answer = record_llm_call("Go", make_response(None, ("a", "read", {})))
        if is_result_sent:
            result = {"role": "tool", "tool_call_id": "a", "content": "ok"}
            record_llm_call([make_user_message("Go"), answer, result], make_response("Done"))
    (run,) = relay.runs(tmp_path / "log.jsonl")
    assert run.totals.tool_calls == is_result_sent
    statistics = json.loads(run_cli("stats", "--json", "log.jsonl")[0])
    assert [(row["name"], row["calls"]) for row in statistics["tools"]] == [
        ("read", 1)
    ] * is_result_sent


@pytest.mark.parametrize("scope_count", [0, 1, 2])
def test_scopes_without_call_ids_are_not_counted_twice(tmp_path, scope_count):
    with relay.JsonlSink(tmp_path / "log.jsonl"), relay.agent("planner"):
        answer = record_llm_call("Go", make_response(None, ("a", "read", {}), ("b", "read", {})))
        for _ in range(scope_count):
            with relay.tool("read"):
                pass
        results = [{"role": "tool", "tool_call_id": call_id, "content": "ok"} for call_id in "ab"]
        record_llm_call([make_user_message("Go"), answer, *results], make_response("Done"))
    (run,) = relay.runs(tmp_path / "log.jsonl")
    assert run.totals.tool_calls == 2
