"""``relay convert --to atof`` copies the selected runs, and nothing else."""

import json

import pytest

import relay
from tests.support import make_response, make_user_message, record_llm_call


@pytest.fixture
def log_path(tmp_path):
    """Two interleaved runs under one scope, each with a score that follows its end."""
    with relay.JsonlSink(tmp_path / "log.jsonl"), relay.scope("server", input="server input"):
        with relay.agent("alice") as alice:
            relay.mark("alice mark")
            with relay.agent("bob", parent=None) as bob:
                record_llm_call("bob question", make_response("bob answer"))
            record_llm_call("alice question", make_response("alice answer"))
        relay.score("alice score", 0, on=alice)
        relay.score("bob score", 1, on=bob)
    return tmp_path / "log.jsonl"


def test_the_selected_run_and_its_scores_are_copied_verbatim(log_path, run_cli, tmp_path):
    _, stderr = run_cli("convert", log_path, "--run", "alice", "--to", "atof", "-o", "out.jsonl")
    assert "wrote 1 run to" in stderr
    expected_lines = [
        line
        for line in log_path.read_text().splitlines()
        if "bob" not in line and '"server"' not in line
    ]
    assert (tmp_path / "out.jsonl").read_text().splitlines() == expected_lines
    [run] = relay.runs(tmp_path / "out.jsonl", strict=True)
    assert run.trajectory() == next(relay.runs(log_path)).trajectory()
    assert run.scores == {"alice score": 0}


def test_without_a_filter_every_event_is_copied_from_a_pipe(log_path, run_cli, tmp_path):
    run_cli("convert", "-", "--to", "atof", "-o", "out.jsonl.zst", stdin=log_path.read_bytes())
    assert (tmp_path / "out.jsonl.zst").read_bytes().startswith(b"\x28\xb5\x2f\xfd")
    assert run_cli("convert", "out.jsonl.zst", "--to", "atof")[0] == log_path.read_text()


def test_only_the_losses_during_a_selected_run_are_copied(log_path, run_cli):
    events = list(map(json.loads, log_path.read_text().splitlines()))
    with log_path.open("a") as file:
        for index, timestamp in enumerate([events[2]["timestamp"], "2001-01-01T00:00:00Z"], 1):
            loss = events[2] | {"uuid": f"loss-{index}", "name": "relay.loss", "parent_uuid": None}
            loss |= {"timestamp": timestamp, "metadata": {"dropped": index, "since": timestamp}}
            print(json.dumps(loss), file=file)
    stdout, _ = run_cli("convert", log_path, "--run", "alice", "--to", "atof")
    assert "loss-1" in stdout and "loss-2" not in stdout


def test_a_trajectory_is_refused_by_replay_even_as_an_event(log_path, run_cli, tmp_path):
    run_cli("convert", log_path, "-o", path := tmp_path / "run.json")
    run_cli("convert", path, "--to", "atof", "-o", "events.jsonl")
    for source in (path, next(relay.runs(path)), tmp_path / "events.jsonl"):
        with pytest.raises(relay.LogError, match=r"trajectory .* has no requests"):
            relay.replay(source)


def test_a_run_is_a_source_of_a_replay(log_path):
    model = relay.llm(lambda model, messages: None)
    alice, _ = relay.runs(log_path)
    [model_name] = {span.name for span in alice.walk() if span.category == "llm"}
    with pytest.raises(relay.ReplayError, match="bob"), relay.replay(alice):
        answer = model(model_name, [make_user_message("alice question")])
        assert answer == make_response("alice answer")
        model(model_name, [make_user_message("bob question")])
