"""`relay tail` follows a store, or several logs."""

import io
import subprocess
import sys
import time

import pytest

import relay
from relay._atof import frames
from relay._atof.zstd import LAST_BLOCK
from relay._store.directory import StoreDirectory
from relay._store.following import StoreFollower
from relay._store.writer import StoreWriter
from relay._terminal.live import LiveView
from relay._terminal.screen import Screen
from tests.support import wait_until


def record_run(name):
    with relay.agent(name) as agent:
        pass
    assert relay.flush()
    return agent.uuid


def read_started_names(follower):
    events = follower.read_new_events()
    return [record["name"] for record, _ in events if record["scope_category"] == "start"]


def delete_run(directory, run_id):
    with StoreDirectory(directory) as store:
        assert store.delete_runs([run_id]) == 1


@pytest.mark.parametrize("skips_existing", [False, True])
@pytest.mark.parametrize("reads_before_delete", [False, True])
def test_a_rewritten_segment_repeats_no_event(tmp_path, skips_existing, reads_before_delete):
    with relay.Store(tmp_path / "store") as sink:
        run_id, _ = record_run("erased"), record_run("old")
        follower = StoreFollower(sink.path, None, pytest.fail, skips_existing=skips_existing)
        assert read_started_names(follower) == ([] if skips_existing else ["erased", "old"])
        record_run("before")
        names = read_started_names(follower) if reads_before_delete else []
        delete_run(sink.path, run_id)
        record_run("after")
        assert names + read_started_names(follower) == ["before", "after"]
        record_run("last")
        assert read_started_names(follower) == ["last"]
    assert read_started_names(follower) == []


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("is_live", [False, True])
def test_a_dead_writers_open_scopes_are_unfinished(tmp_path, monkeypatch, is_remote, is_live):
    lines = []
    with relay.subscribe(lambda event: lines.append(event.to_json() + b"\n")):
        with relay.agent("killed") as agent, relay.tool("lookup"):
            pass
    output = io.StringIO()
    view = LiveView(Screen(output), is_live=is_live)
    follower = StoreFollower(tmp_path / "store", None, pytest.fail, skips_existing=False)
    with StoreWriter(tmp_path / "store", is_remote=is_remote) as writer:
        writer.write_lines(b"".join(lines[:2]))
        for _ in range(2):
            view.add_records(follower.read_new_events())
            assert follower.pop_abandoned_scopes() == []
        writer.write_lines(lines[2])
    if is_remote:
        view.add_records(follower.read_new_events())
        assert follower.pop_abandoned_scopes() == []
        expiry_time = time.time() + 3600
        monkeypatch.setattr(time, "time", lambda: expiry_time)
    view.add_records(follower.read_new_events())
    uuids = follower.pop_abandoned_scopes()
    assert uuids == [str(agent.uuid)]
    view.abandon_scopes(uuids)
    assert not view.is_animating and "agent killed  unfinished" in output.getvalue()


@pytest.mark.stress
@pytest.mark.parametrize("paths", [[], ["a.jsonl", "b.jsonl"]], ids=["default store", "logs"])
def test_tail_follows_every_input(tmp_path, paths):
    for path in paths:
        (tmp_path / path).touch()
    output = tmp_path / "output"
    command = [sys.executable, "-m", "relay", "tail", *paths]
    with (
        output.open("w") as file,
        subprocess.Popen(command, cwd=tmp_path, stdout=file, stderr=file) as tail,
    ):
        try:
            wait_until(lambda: paths or "waiting for a store" in output.read_text())
            sinks = [relay.JsonlSink(tmp_path / path) for path in paths]
            for index, sink in enumerate(sinks or [relay.Store(tmp_path / ".relay")] * 2):
                with sink:
                    relay.mark(name := f"event{index}")
                wait_until(lambda name=name: name in output.read_text())
        finally:
            tail.terminate()
    assert output.read_text().count(" event") == 2


@pytest.mark.stress
def test_tail_rejects_a_directory_that_is_not_a_store(tmp_path, run_cli):
    (tmp_path / "notes.txt").touch()
    assert "is not a store" in run_cli("tail", tmp_path, status=1)[1]


def test_a_damaged_frame_is_reported_once(tmp_path):
    with relay.Store(tmp_path), relay.agent("first"):
        pass
    (segment,) = tmp_path.glob("*.zst")
    segment.write_bytes(segment.read_bytes().replace(b"\x28\xb5\x2f\xfd", b"????", 1))
    problems = []
    follower = StoreFollower(tmp_path, None, problems.append, skips_existing=False)
    assert list(follower.read_new_events()) == []
    with relay.Store(tmp_path), relay.agent("second"):
        pass
    assert [record["name"] for record, _ in follower.read_new_events()] == ["second"] * 2
    assert [(problem.file, problem.place) for problem in problems] == [(str(segment), "byte 0")]


@pytest.mark.stress
def test_a_single_segment_is_read_up_to_its_last_correct_checksum(tmp_path):
    with relay.Store(tmp_path / "store"):
        record_run("intact")
        record_run("damaged")
    (segment,) = tmp_path.glob("store/*.zst")
    content = bytearray(segment.read_bytes())
    content[-len(frames.TRAILER + LAST_BLOCK) - 1] ^= 1  # The last byte of the last checksum.
    (tmp_path / "copy.zst").write_bytes(content)
    command = [sys.executable, "-m", "relay", "tail", tmp_path / "copy.zst"]
    with open(output_path := tmp_path / "output", "wb") as output:
        with subprocess.Popen(command, stdout=output, stderr=output) as process:
            try:
                wait_until(lambda: b"truncated or corrupt" in output_path.read_bytes())
                wait_until(lambda: b"intact" in output_path.read_bytes())
            finally:
                process.terminate()
