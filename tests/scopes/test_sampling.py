"""Sampling records either all of a run's events or none."""

import collections
import enum
import random

import openai
import pytest

import relay
from tests.support import (
    make_response,
    make_user_message,
    read_jsonl,
    record_llm_call,
    record_tool_call,
)


def run_planner():
    with relay.agent("planner") as planner:
        record_llm_call("Go", make_response("Going"))
        with relay.tool("delegate"), relay.agent("helper"):
            record_tool_call("search")
            relay.mark("found", {})
        relay.score("good", True)
    return planner


def test_complete_runs_are_sampled_at_the_configured_rate(captured_events, configure):
    configure(sample=0.25)
    state = random.getstate()
    for _ in range(800):
        run_planner()
    assert random.getstate() == state
    counts = collections.Counter(event.name for event in captured_events.starts())
    assert len(set(counts.values())) == 1 and 120 < counts["planner"] < 280
    assert len(captured_events.events) == 12 * counts["planner"]


def test_each_agent_of_a_service_is_sampled_independently(configure, tmp_path, run_cli):
    configure(sample=0.5)
    with relay.JsonlSink(tmp_path / "log"):
        for _ in range(30):
            with relay.scope("service"):
                for _ in range(10):
                    run_planner()
    assert 90 < len(list(relay.runs(tmp_path / "log"))) < 210
    run_cli("validate", "--strict", "log")


def test_unparented_calls_are_sampled_by_session(captured_events, configure):
    configure(sample=0.5)
    for session in range(40):
        with relay.tags(session_id=f"s{session}"):
            record_llm_call("Go", make_response("Going"))
            record_tool_call("search")
            relay.mark("done", {})
    counts = collections.Counter(event.metadata["session_id"] for event in captured_events.events)
    assert set(counts.values()) == {5} and 5 < len(counts) < 35


@pytest.mark.parametrize(("caller_rate", "callee_rate", "event_count"), [(0, 1, 0), (1, 0, 4)])
def test_the_sampling_decision_propagates_across_processes(
    captured_events, configure, run_program, tmp_path, caller_rate, callee_rate, event_count
):
    configure(sample=caller_rate)
    with relay.agent("caller"):
        carrier = relay.inject()
    run_program(f"""
        relay.configure(sample={callee_rate})
        with relay.JsonlSink("log"), relay.resume({carrier}), relay.agent("callee"):
            with relay.tool("t"):
                pass
    """)
    assert len(read_jsonl(tmp_path / "log")) == event_count


def test_an_unsampled_run_reads_no_payload_but_enforces_its_budget(
    captured_events, configure, provider
):
    accessed_names = []

    class AccessCounter(enum.Enum):
        MEMBER = 1

        def __getattribute__(self, name):
            accessed_names.append(name)
            return super().__getattribute__(name)

    accessed_names.clear()
    request = {"model": "gpt-4.1", "messages": [make_user_message("Hi")]}
    configure(sample=0)
    with relay.agent("a"):
        record_tool_call("t", {"value": AccessCounter.MEMBER}, AccessCounter.MEMBER)
        openai.OpenAI().chat.completions.create(**request)
        with relay.budget(calls=1), pytest.raises(relay.BudgetExceeded):
            for _ in range(2):
                openai.OpenAI().chat.completions.create(**request)
    assert (accessed_names, captured_events.events, len(provider.requests)) == ([], [], 2)
    configure(sample=1)
    record_tool_call("t", {"value": AccessCounter.MEMBER})
    assert accessed_names


def test_a_score_for_an_unsampled_run_is_not_recorded(captured_events, configure):
    configure(sample=0)
    with relay.agent("a") as agent, relay.tool("t") as call:
        assert relay.inject()["traceparent"].endswith("-00")
    configure(sample=1)
    for scope in (agent, call):
        relay.score("good", True, on=scope.uuid)
    assert captured_events.events == []


def test_relay_run_samples_the_calls_outside_any_agent(run_cli, tmp_path):
    for rate in (0, 1):
        source = f"import relay\nrelay.configure(sample={rate})\n"
        source += "with relay.tool('t', 'private'): pass"
        (tmp_path / "agent.py").write_text(source)
        run_cli("run", "-o", f"{rate}.jsonl", "agent.py")
        assert ("private" in (tmp_path / f"{rate}.jsonl").read_text()) == bool(rate)


@pytest.mark.parametrize("sample_rate", [-0.1, 10, float("nan"), "0.5", True])
def test_an_invalid_sample_rate_is_rejected(sample_rate):
    with pytest.raises((TypeError, ValueError), match="sample must be"):
        relay.configure(sample=sample_rate)
