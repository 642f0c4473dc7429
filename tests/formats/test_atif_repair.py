"""Reading other producers' ATIF v1 files, valid or nearly so."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import relay
from relay._formats.atif.repair import repair_trajectory
from tests.support import validate_trajectory

CALL = {"tool_call_id": "a", "function_name": "read", "arguments": {"path": "a.txt"}}
RESULT = {"source_call_id": "a", "content": '{"size":3}'}
ANSWER = {
    "step_id": 2,
    "source": "agent",
    "message": "",
    "timestamp": "2027-01-01T00:00:00+00:00",
    "tool_calls": [CALL],
    "observation": {"results": [RESULT]},
    "metrics": {"prompt_tokens": 12, "cost_usd": 0.5},
}
TRAJECTORY = {
    "schema_version": "ATIF-v1.8",
    "session_id": "s",
    "agent": {"name": "coder", "version": "1"},
    "steps": [{"step_id": 1, "source": "user", "message": "Go"}, ANSWER],
}


def replace_answer_fields(**fields):
    return TRAJECTORY | {"steps": [TRAJECTORY["steps"][0], ANSWER | fields]}


@pytest.fixture
def read_run(tmp_path):
    def write_and_read(trajectory):
        (tmp_path / "t.json").write_text(json.dumps(trajectory))
        (run,) = relay.runs(tmp_path / "t.json", strict=True)
        return run

    return write_and_read


@pytest.mark.parametrize(
    "trajectory",
    [
        TRAJECTORY | {"schema_version": "ATIF-v1.9"},
        TRAJECTORY | {"agent": {"name": "coder", "version": 1}},
        replace_answer_fields(step_id=0),
        replace_answer_fields(message=None),
        replace_answer_fields(source="Assistant"),
        replace_answer_fields(timestamp=1798761600000),
        replace_answer_fields(metrics={"prompt_tokens": "12", "cost_usd": "0.5"}),
        replace_answer_fields(tool_calls=CALL),
        replace_answer_fields(tool_calls=[None, CALL | {"arguments": '{"path": "a.txt"}'}]),
        replace_answer_fields(
            tool_calls=[{"id": "a", "function": {"name": "read", "arguments": '{"path":"a.txt"}'}}]
        ),
        replace_answer_fields(observation=[RESULT]),
        replace_answer_fields(observation={"tool_call_id": "a", "output": {"size": 3}}),
        replace_answer_fields(observation={"results": [RESULT | {"content": {"size": 3}}]}),
    ],
)
def test_a_nearly_valid_file_is_read_but_fails_validation(read_run, tmp_path, call_cli, trajectory):
    assert read_run(trajectory).trajectory() == TRAJECTORY
    assert ": invalid" in call_cli("validate", tmp_path / "t.json", status=1)[0]


def test_unknown_keys_and_unconvertible_values_move_to_extra(read_run):
    metrics = {"prompt_tokens": "n/a", "completion_tokens": 9, "reasoning_tokens": 4}
    run = read_run(replace_answer_fields(metrics=metrics, mood="calm", extra={"mood": "other"}))
    step = validate_trajectory(run.trajectory())["steps"][1]
    assert step["extra"] == {"mood": "other", "original_mood": "calm"}
    assert step["metrics"]["extra"] == {"prompt_tokens": "n/a", "reasoning_tokens": 4}
    assert run.conversations[0].calls[0].usage.reasoning_tokens == 4


@pytest.mark.parametrize(
    "trajectory",
    [
        TRAJECTORY | {"schema_version": None, "agent": {"name": "", "version": ""}},
        TRAJECTORY | {"schema_version": "ATIF-v1.2", "session_id": None},
        replace_answer_fields(source="user"),
        replace_answer_fields(llm_call_count=0),
        replace_answer_fields(timestamp="yesterday"),
        replace_answer_fields(tool_calls=None),
        replace_answer_fields(message=[{"type": "text", "text": "Hi", "cache_control": {}}]),
        replace_answer_fields(observation=[{"subagent_trajectory_ref": [{"trajectory_id": "x"}]}]),
        TRAJECTORY | {"steps": [ANSWER | {"observation": None}, ANSWER | {"tool_calls": None}]},
    ],
)
def test_a_nearly_valid_file_converts_to_a_valid_one(read_run, tmp_path, call_cli, trajectory):
    tool_call_count = read_run(trajectory).totals.tool_calls
    call_cli("validate", tmp_path / "t.json", status=1)
    call_cli("convert", tmp_path / "t.json", "-o", path := tmp_path / "converted.json")
    call_cli("validate", path)
    if trajectory["steps"][1]["source"] == "agent":
        assert next(relay.runs(path)).totals.tool_calls == tool_call_count


def test_chat_messages_are_read_as_steps(read_run):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    steps = [
        {"role": "user", "content": ["Look", image, {"row": 1}]},
        {"role": "assistant", "tool_calls": [{"id": "a", "name": "read"}]},
        {"role": "tool", "tool_call_id": "a", "content": [{"row": 2}]},
        {"role": "assistant", "content": "Done"},
    ]
    (conversation,) = read_run({"steps": steps}).conversations
    question, _, tool_message, answer = conversation.messages
    text, media, data = question.content
    assert (text, media.base64, data) == ("Look", "AAAA", '{"row":1}')
    assert (tool_message.results[0].content, answer.content) == ('[{"row":2}]', "Done")


@pytest.mark.parametrize(
    "row",
    [{"type": "image", "url": "https://a.test/b", "title": "B"}, {"source": {"path": "a.py"}}],
)
def test_data_that_resembles_a_media_part_is_read_as_json_text(read_run, row):
    run = read_run(replace_answer_fields(observation=[RESULT | {"content": [row]}]))
    assert json.loads(run.conversations[0].messages[-1].results[0].content) == [row]


def test_an_inline_image_in_a_referenced_file_is_not_a_relative_path(read_run, tmp_path):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    (tmp_path / "more").mkdir()
    (tmp_path / "more/t.json").write_text(json.dumps(replace_answer_fields(message=[image])))
    run = read_run(TRAJECTORY | {"continued_trajectory_ref": "more/t.json"})
    assert run.conversations[-1].messages[1].content[0].base64 == "AAAA"


def test_subagents_without_ids_are_all_read(read_run):
    run = read_run(TRAJECTORY | {"subagent_trajectories": [TRAJECTORY, TRAJECTORY]})
    assert run.totals.prompt_tokens == 36


@pytest.mark.parametrize(
    ("trajectory", "message"),
    [
        (replace_answer_fields(source="oracle"), r"steps\[1\].source: expected .* found 'oracle'"),
        (replace_answer_fields(tool_calls=[{"id": "a"}]), "function_name: required field missing"),
        (TRAJECTORY | {"steps": None}, "steps: required field missing"),
        (TRAJECTORY | {"schema_version": "ATIF-v3.0"}, "'ATIF-v3.0' is not supported"),
    ],
)
def test_a_file_without_one_clear_meaning_is_an_error(read_run, trajectory, message):
    with pytest.raises(relay.LogError, match=message):
        read_run(trajectory)


def iter_locations(value):
    for key in value if type(value) is dict else range(len(value)) if type(value) is list else ():
        yield value, key
        yield from iter_locations(value[key])


@given(
    st.data(),
    st.recursive(
        st.sampled_from([None, True, -1, 1.5, 10**30, "", "7", "text", "[1]", "{}"]),
        lambda values: (
            st.lists(values, max_size=2)
            | st.dictionaries(st.sampled_from("type text source path results".split()), values)
        ),
        max_leaves=4,
    ),
)
def test_a_repaired_trajectory_needs_no_further_repair(data, value):
    trajectory = copy.deepcopy(TRAJECTORY)
    container, key = data.draw(st.sampled_from(list(iter_locations(trajectory))))
    container[key] = value
    try:
        repaired = repair_trajectory(trajectory)
    except ValueError as error:
        assert str(error).startswith("$")
    else:
        assert repair_trajectory(repaired) == repaired


def add_result_extra(**extra):
    return {"observation": {"results": [RESULT | {"extra": extra}]}}


@pytest.mark.parametrize(
    ("fields", "expected_status"),
    [
        (add_result_extra(tool_result_is_error=True), "error"),
        (add_result_extra(tool_result_is_error=False, error=None, status="success"), "completed"),
        (add_result_extra(error="no such file"), "error"),
        (add_result_extra(status="failed"), "error"),
        (add_result_extra(status="canceled"), "cancelled"),
        ({"observation": {"results": [RESULT | {"is_error": True}]}}, "error"),
        ({"extra": {"tool_result_is_error": True}}, "error"),
        ({"extra": {"tool_call_details": {"a": {"status": "failed"}}}}, "error"),
        ({"tool_calls": [CALL | {"extra": {"status": "in_progress"}}]}, "completed"),
    ],
)
def test_a_tool_has_the_status_that_its_producer_reports(read_run, fields, expected_status):
    run = read_run(replace_answer_fields(**fields))
    assert [span.status for span in run.walk() if span.category == "tool"] == [expected_status]
    result = run.conversations[0].messages[-1].results[0]
    assert result.is_error == (expected_status == "error")


@pytest.mark.parametrize("tool_calls", [None, [CALL, CALL | {"tool_call_id": "b"}]])
def test_an_observation_of_no_single_call_is_a_user_message(read_run, tool_calls):
    observation = {"results": [{"content": "notes.txt"}]}
    trajectory = replace_answer_fields(tool_calls=tool_calls, observation=observation)
    trajectory["steps"].append({"step_id": 3, "source": "agent", "message": "One file."})
    messages = read_run(trajectory).conversations[0].messages
    assert [(message.role, message.content) for message in messages[2:]] == [
        ("user", "notes.txt"),
        ("assistant", "One file."),
    ]
    assert len(messages[1].tool_calls) == len(tool_calls or ())
