"""The targets that a score accepts."""

import json
import uuid

import pytest

import relay


@pytest.mark.parametrize(
    "get_target", [lambda run: run, lambda run: uuid.UUID(run.id), lambda run: run.id.upper()]
)
def test_a_run_or_a_uuid_in_any_form_is_a_target(relay_capture, get_target):
    with relay.agent("planner"):
        pass
    relay.score("correct", True, on=get_target(relay_capture.runs[0]))
    assert relay_capture.runs[0].scores == {"correct": True}


@pytest.mark.parametrize("target", ["undefined", "", "0190a1b2", f"{uuid.UUID(int=1)}\n"])
def test_a_string_that_is_not_a_uuid_raises_without_a_subscriber(target):
    with pytest.raises(ValueError, match="on must be a UUID"):
        relay.score("correct", True, on=target)


def test_a_trajectory_whose_id_is_not_a_uuid_is_scored_in_a_valid_log(tmp_path, run_cli):
    steps = [{"step_id": 1, "source": "user", "message": "Hi"}]
    agent = {"name": "planner", "version": "1"}
    trajectory, log = tmp_path / "run.json", tmp_path / "scores.jsonl"
    trajectory.write_text(
        json.dumps({"trajectory_id": 'trial "7"', "agent": agent, "steps": steps})
    )
    with relay.JsonlSink(log):
        relay.score("reward", 0.5, on=next(relay.runs(trajectory)))
    assert [run.scores for run in relay.runs(trajectory, log)] == [{"reward": 0.5}]
    run_cli("validate", "--strict", log)


def test_a_score_for_a_uuid_without_a_subscriber_is_reported(log_messages):
    relay.score("correct", True, on=uuid.uuid4())
    assert "'correct' was not recorded" in str(log_messages)
