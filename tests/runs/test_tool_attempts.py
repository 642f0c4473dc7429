"""Tool calls are counted and timed identically in a log and in a trajectory."""

import json
import uuid

import pytest

import relay
from tests.support import make_response, make_user_message, validate_trajectory

START = 1_800_000_000


def make_scope_events(
    name, category, start, end, *, parent=None, input_data=None, output=None, **fields
):
    """Return a scope's events. Times are in seconds, and `end=None` omits the end event."""
    common = {"kind": "scope", "atof_version": "0.1", "uuid": str(uuid.uuid4()), "name": name}
    common |= {"parent_uuid": parent, "category": category, "attributes": [], **fields}
    return [
        common | {"scope_category": phase, "timestamp": (START + time) * 10**6, "data": data}
        for phase, time, data in (("start", start, input_data), ("end", end, output))
        if time is not None
    ]


def make_agent_events(*statuses, is_result_sent=False):
    """Return the events of an agent with one tool call, attempted once for each of `statuses`."""
    events = make_scope_events("agent", "agent", 0, 100)
    parent = events[0]["uuid"]
    call = {"id": "c1", "type": "function", "function": {"name": "pay", "arguments": "{}"}}
    answer = {"role": "assistant", "content": None, "tool_calls": [call]}

    def make_model_events(start, messages, output):
        input_data = {"messages": messages}
        return make_scope_events(
            "model", "llm", start, start + 1, parent=parent, input_data=input_data, output=output
        )

    events += make_model_events(1, [make_user_message("Pay")], {"choices": [{"message": answer}]})
    for number, status in enumerate(statuses, 1):
        events += make_scope_events(
            "pay",
            "tool",
            number * 10,
            None if status == "incomplete" else number * 11,
            parent=parent,
            output="paid" if status == "completed" else None,
            category_profile={"tool_call_id": "c1"},
            metadata={"relay.status": status},
        )
    if is_result_sent:
        result = {"role": "tool", "tool_call_id": "c1", "content": "paid"}
        events += make_model_events(
            90, [make_user_message("Pay"), answer, result], make_response("Done")
        )
    return events


def write_and_read_run(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    (run,) = relay.runs(path)
    return run


def get_attempts(run):
    tools = (span for span in run.walk() if span.category == "tool")
    return [(span.status, span.seconds) for span in tools]


@pytest.mark.parametrize(
    ("statuses", "is_result_sent"),
    [
        ((), False),
        (("error", "completed"), False),
        (("error", "completed"), True),
        (("paused", "completed"), False),
        (("paused", "completed"), True),
        (("paused", "error", "completed"), False),
        (("error", "paused"), False),
        (("error", "incomplete"), False),
    ],
)
def test_each_attempt_keeps_its_status_and_time_in_a_trajectory(tmp_path, statuses, is_result_sent):
    recorded = write_and_read_run(
        tmp_path / "run.jsonl", *make_agent_events(*statuses, is_result_sent=is_result_sent)
    )
    validate_trajectory(trajectory := recorded.trajectory())
    stored = write_and_read_run(tmp_path / "run.json", trajectory)
    assert get_attempts(stored) == get_attempts(recorded)
    assert stored.totals.tool_calls == recorded.totals.tool_calls == len(statuses)


def test_another_producers_tool_call_counts_without_a_result(tmp_path):
    calls = [{"tool_call_id": call_id, "function_name": "ls", "arguments": {}} for call_id in "abc"]
    step = {"source": "agent", "message": ""}
    observation = {"results": [{"source_call_id": "b", "content": "ok"}]}
    steps = [
        step | {"step_id": 1, "tool_calls": calls[:1], "is_copied_context": True},
        step | {"step_id": 2, "tool_calls": calls[1:], "observation": observation},
    ]
    run = write_and_read_run(
        tmp_path / "run.json", {"agent": {"name": "a", "version": "1"}, "steps": steps}
    )
    assert run.totals.tool_calls == 2


def test_a_repeated_start_that_was_recorded_late_is_no_conflict(tmp_path):
    events = make_scope_events("search", "tool", 1, 2, metadata={"relay.late": 0.5})
    run = write_and_read_run(tmp_path / "run.jsonl", *events, *events)
    assert (run.conflicts, run.is_complete) == (0, True)
