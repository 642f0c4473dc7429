"""The files that each released version wrote are still read without loss."""

import json
import shutil
from pathlib import Path

import nats
import pytest

import relay
from tests.nats_server import NatsServer
from tests.support import read_jsonl, validate_trajectory, walk_trajectories

STORED = Path(__file__).parent / "stored"
# Each run's name, its subagents, and its model calls.
RUNS = [("planner", ["researcher"], 3), ("second", [], 1)]


def parametrize_releases(name):
    """Run a test on the directory of each release that has a stored file called ``name``."""
    directories = sorted(path.parent for path in STORED.glob(f"*/{name}"))
    assert directories, f"no release in {STORED} has {name}"
    return pytest.mark.parametrize("release_directory", directories, ids=lambda path: path.name)


def summarize_runs(*paths):
    summaries = []
    for run in relay.runs(*paths, strict=True):
        _, *subagents = walk_trajectories(validate_trajectory(run.trajectory()))
        assert (run.totals.prompt_tokens or 0) == 100 * run.totals.llm_calls
        summaries.append(
            (run.name, [subagent["agent"]["name"] for subagent in subagents], run.totals.llm_calls)
        )
    return sorted(summaries)


@pytest.mark.parametrize("name", ["log.jsonl", "log.jsonl.zst", "trajectory.json"])
@parametrize_releases("log.jsonl")
def test_stored_logs_and_trajectories_are_readable_and_valid(release_directory, name, run_cli):
    assert summarize_runs(release_directory / name) == RUNS
    assert "valid" in run_cli("validate", release_directory / name)[0]


@parametrize_releases("trajectory.json")
def test_a_stored_log_converts_to_every_step_of_its_stored_trajectory(release_directory):
    def summarize_messages(root):
        steps = [step for trajectory in walk_trajectories(root) for step in trajectory["steps"]]
        return [
            (step["source"], step["message"], len(step.get("tool_calls", ()))) for step in steps
        ]

    old = json.loads((release_directory / "trajectory.json").read_text())
    assert set(summarize_messages(old)) <= set(
        summarize_messages(relay.to_atif(relay.read(release_directory / "log.jsonl")))
    )


@parametrize_releases("carrier.json")
def test_a_stored_carrier_resumes_its_run(release_directory, tmp_path):
    carrier = json.loads((release_directory / "carrier.json").read_text())
    with relay.JsonlSink(tmp_path / "later.jsonl"), relay.resume(carrier):
        relay.mark("feedback", {"stars": 5})
    run, _ = relay.runs(release_directory / "log.jsonl", tmp_path / "later.jsonl")
    assert [span.tags["session_id"] for span in run.walk() if span.name == "feedback"] == ["s1"]


@pytest.mark.nats
@parametrize_releases("parcel.zst")
async def test_a_stored_nats_message_is_collected(release_directory, tmp_path, run_cli):
    with NatsServer(tmp_path / "nats") as server:
        run_cli("collect", server.url, "-o", "out", "--drain")
        client = await nats.connect(server.url)
        batch_message = (release_directory / "parcel.zst").read_bytes()
        await client.jetstream().publish(
            "relay.0", batch_message, headers={"Relay-Parcel": "1 a 0 1"}
        )
        await client.close()
        run_cli("collect", server.url, "-o", "out", "--drain")
    (log,) = tmp_path.glob("out/*.zst")
    assert len(list(relay.read(log))) == len(read_jsonl(release_directory / "log.jsonl"))
    assert summarize_runs(tmp_path / "out/trajectories") == RUNS


@pytest.mark.nats
@parametrize_releases("collector")
def test_a_collectors_index_still_finds_a_run_for_a_late_event(
    release_directory, tmp_path, run_cli
):
    shutil.copytree(
        release_directory / "collector", tmp_path / "out", copy_function=shutil.copyfile
    )
    carrier = json.loads((release_directory / "carrier.json").read_text())
    with NatsServer(tmp_path / "nats") as server:
        with relay.NatsSink(server.url), relay.resume(carrier):
            relay.mark("feedback", {"stars": 5})
        run_cli("collect", server.url, "-o", "out", "--drain")
    assert summarize_runs(tmp_path / "out/trajectories") == RUNS[:1]


@parametrize_releases("recordings")
def test_stored_pytest_recordings_replay_without_requests(release_directory, pytester, provider):
    shutil.copytree(release_directory, pytester.path, dirs_exist_ok=True)
    pytester.runpytest_subprocess("recorded_tests.py").assert_outcomes(passed=2)
    assert provider.requests == []


@parametrize_releases("recordings")
def test_stored_pytest_recordings_are_valid_logs(release_directory, run_cli):
    paths = sorted(release_directory.glob("recordings/*/*.jsonl"))
    for path in paths:  # Separately, because each recording numbers its uuids from 1.
        run_cli("validate", "--strict", path)
    totals = [run.totals for path in paths for run in relay.runs(path, strict=True)]
    assert [(total.llm_calls, total.prompt_tokens) for total in totals] == [(1, 1210), (2, 2420)]


@parametrize_releases("scores.jsonl")
def test_stored_score_marks_apply_to_their_scopes(release_directory):
    paths = release_directory / "run.jsonl", release_directory / "scores.jsonl"
    (run,) = relay.runs(*paths, strict=True)
    assert run.scores == {"steps": 3, "verdict": "good", "correct": True}
    planner, researcher = walk_trajectories(validate_trajectory(run.trajectory()))
    assert planner["extra"]["scores"] == run.scores
    assert planner["extra"]["score_comments"] == {"verdict": "Found the night train."}
    assert researcher["extra"]["scores"] == {"recall": 0.5}
