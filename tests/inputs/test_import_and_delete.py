import base64
import contextlib
import gzip
import io
import json
import multiprocessing
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import relay
from relay._replay.recordings import write_recording
from relay._subscribers.capture import Capture
from tests.support import make_response, record_llm_call

SECRET = "sk-proj-" + "aB3dE5gH7j" * 5


class TerminalInput(io.StringIO):
    def isatty(self):
        return True


def record_run(sink, user_id):
    with sink, relay.agent("assistant", metadata={"user_id": user_id}) as agent:
        record_llm_call(f"question of {user_id}", make_response("answer"))
    return agent


def write_trajectory(path, *messages, **fields):
    steps = [
        {"step_id": index + 1, "source": ("user", "agent")[index % 2], "message": message}
        for index, message in enumerate(messages)
    ]
    path.parent.mkdir(exist_ok=True)
    header = {"schema_version": "ATIF-v1.7", "agent": {"name": "other", "version": "1"}}
    path.write_text(json.dumps(header | fields | {"steps": steps}))


def list_user_ids():
    return [run.tags["user_id"] for run in relay.runs()]


def test_importing_again_adds_only_new_events_and_scores(call_cli, tmp_path):
    agent = record_run(relay.JsonlSink("log.jsonl"), "u1")
    assert "added 1 run " in call_cli("import", "log.jsonl")[1]
    (tmp_path / "log.gz").write_bytes(gzip.compress((tmp_path / "log.jsonl").read_bytes()))
    assert "(0 new events)" in call_cli("import", "log.gz", "log.jsonl", ".")[1]
    with relay.JsonlSink("log.jsonl"):
        relay.score("correct", True, on=agent)
    assert "(1 new event)" in call_cli("import", "log.jsonl")[1]
    call_cli("import", ".relay", "-o", "copy")
    assert list(relay.read("copy")) == list(relay.read("log.jsonl"))
    assert [run.scores for run in relay.runs("copy")] == [{"correct": True}]


def test_pytest_recordings_stay_separate_although_their_ids_are_equal(call_cli, tmp_path):
    for user_id in ("u1", "u2"):
        record_run(relay.JsonlSink(f"{user_id}.log"), user_id)
        events = list(relay.read(f"{user_id}.log"))
        write_recording(tmp_path / f"{user_id}.jsonl", [(None, events)])
    call_cli("import", "u1.jsonl", "u2.jsonl")
    assert "(0 new events)" in call_cli("import", "u2.jsonl")[1]
    assert sorted(list_user_ids()) == ["u1", "u2"]
    assert [run.totals.llm_calls for run in relay.runs()] == [1, 1]


def test_an_import_is_redacted_by_default(call_cli, tmp_path):
    record_run(relay.JsonlSink("log.jsonl"), "u1")
    log_path = tmp_path / "log.jsonl"
    log_path.write_text(log_path.read_text().replace("question of", SECRET))
    write_trajectory(tmp_path / "other.json", SECRET)
    call_cli("import", "log.jsonl", "other.json")
    call_cli("import", "log.jsonl", "other.json", "--no-redact", "-o", "raw")
    for store_path, expected_count in ((".relay", 0), ("raw", 2)):
        events = json.dumps([event.to_dict() for event in relay.read(store_path)])
        assert events.count(SECRET) == expected_count


def test_a_trajectory_reads_back_unchanged_until_its_log_replaces_it(call_cli):
    record_run(relay.JsonlSink("log.jsonl"), "u1")
    call_cli("convert", "log.jsonl", "-o", "run.json")
    call_cli("import", "run.json")
    (original,), (imported,) = relay.runs("run.json"), relay.runs()
    assert (imported.trajectory(), imported.totals) == (original.trajectory(), original.totals)
    assert imported.conversations[0].messages == original.conversations[0].messages
    call_cli("import", "log.jsonl", "run.json")
    (run,) = relay.runs()
    assert run.conversations[0].calls[0].request.messages


def test_trajectories_are_identified_by_their_steps_and_keep_their_media(call_cli, tmp_path):
    image = {"type": "image", "source": {"media_type": "image/png", "path": "a.png"}}
    write_trajectory(tmp_path / "in/a.json", [image], trajectory_id="main")
    write_trajectory(tmp_path / "in/b.json", "Hi", trajectory_id="main")
    write_trajectory(tmp_path / "in/c.json", "No id")
    (tmp_path / "in/a.png").write_bytes(content := base64.b64decode("iVBORw0KGgo="))
    assert "added 3 runs" in call_cli("import", "in")[1]
    assert "(0 new events)" in call_cli("import", tmp_path / "in")[1]
    write_trajectory(tmp_path / "in/b.json", "Hi", "Hello", trajectory_id="main")
    assert "added 0 runs" in call_cli("import", "in")[1]
    assert len(list(relay.runs(grep="hello"))) == 1
    shutil.rmtree(tmp_path / "in")
    with relay.Store():
        relay.score("correct", 1, on=next(relay.runs(run="main")))
    call_cli("convert", "--score", "correct=1", "-o", "out/")
    assert [path.read_bytes() for path in (tmp_path / "out").rglob("*.png")] == [content]
    call_cli("delete", "--run", "main", "--yes")
    assert [event.name for event in relay.read()] == ["relay.trajectory"] * 3


@pytest.mark.parametrize(
    "arguments", [[], ["--limit", "1"], ["--run", ""], ["--grep", "", "--status", "completed"]]
)
def test_delete_refuses_without_a_selector(call_cli, arguments):
    record_run(relay.Store(), "u1")
    assert "selector" in call_cli("delete", "--yes", *arguments, status=2)[1]
    assert list_user_ids() == ["u1"]


def test_delete_erases_only_the_runs_that_were_shown_and_confirmed(call_cli, monkeypatch):
    agent = record_run(relay.Store(), "u1")
    record_run(relay.Store(), "u2")
    command = "delete", "--tag", "user_id=u1"
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert "pass --yes" in call_cli(*command, status=1)[1]
    monkeypatch.setattr("sys.stdin", TerminalInput("\n"))
    assert "nothing was deleted" in call_cli(*command, status=1)[1]

    class LateConfirmation(TerminalInput):
        def readline(self):
            record_run(relay.Store(), "u1")
            return "y\n"

    monkeypatch.setattr("sys.stdin", LateConfirmation())
    assert agent.uuid in call_cli(*command)[0]
    assert list_user_ids() == ["u2", "u1"]


def test_delete_erases_a_run_of_plain_scopes_but_not_the_agents_inside_it(call_cli):
    with relay.Store(), relay.scope("handler", input="private text"):
        record_run(contextlib.nullcontext(), "u1")
    assert "erased 1 run " in call_cli("delete", "--grep", "private text", "--yes")[1]
    assert "handler" not in {event.name for event in relay.read()}
    assert list_user_ids() == ["u1"]


def test_delete_erases_an_incomplete_run_of_plain_scopes_unless_it_is_running(call_cli):
    with relay.Store():
        with relay.scope("lossy", input="private text"):
            relay.mark("relay.unrecorded")
        abandoned_scope = relay.scope("abandoned", input="private text").start()
    abandoned_scope.end()
    with relay.Store(), relay.scope("running", input="private text"):
        relay.flush()
        assert "erased 2 runs " in call_cli("delete", "--grep", "private text", "--yes")[1]
    assert {event.name for event in relay.read()} == {"running"}


def test_a_replay_ignores_the_replays_in_its_store(call_cli):
    live_answers = iter(["first", "second", "third"])

    @relay.llm
    def ask_model(messages):
        return make_response(next(live_answers))

    def run_agent(call_count):
        with relay.agent("assistant"):
            responses = [ask_model([{"role": "user", "content": "Hi"}]) for _ in range(call_count)]
        return [response["choices"][0]["message"]["content"] for response in responses]

    with relay.Store():
        run_agent(1)
    for call_count in (1, 2, 3):
        with relay.Store(), relay.replay(".relay", on_miss="live"):
            assert run_agent(call_count) == ["first", "second", "third"][:call_count]


def test_convert_refuses_to_write_files_into_a_store(call_cli, tmp_path):
    with relay.Store(".relay"), relay.agent("support"):
        pass
    assert "relay import" in call_cli("convert", "-o", ".relay", status=2)[1]
    assert not list(tmp_path.glob(".relay/support*"))


@pytest.mark.parametrize("path", [".relay", "run.jsonl"])
def test_a_failure_outside_any_agent_is_a_run_and_an_agents_failure_is_one_run(call_cli, path):
    def fail_in_agent():
        with relay.agent("planner"):
            raise KeyError("inner")

    with relay.Store(), relay.JsonlSink("run.jsonl"):
        with contextlib.suppress(KeyError), relay.scope("early"):
            raise KeyError("outer")
        with contextlib.suppress(KeyError), relay.scope("propagated"):
            fail_in_agent()
        with contextlib.suppress(ValueError), relay.scope("wrapped"):
            try:
                fail_in_agent()
            except KeyError as error:
                raise ValueError from error
        with contextlib.suppress(SystemExit), relay.scope("handled"):
            try:
                fail_in_agent()
            except KeyError:
                sys.exit(1)
        with contextlib.suppress(KeyError), relay.scope("late"):
            with contextlib.suppress(KeyError):
                fail_in_agent()
            raise KeyError("inner")
    names = [run.name for run in relay.runs(path, failed=True)]
    assert names == ["early", "planner", "planner", "planner", "late", "planner"]
    call_cli("delete", "--failed", "--yes")
    assert not list(relay.runs())
    assert not any(b"inner" in file.read_bytes() for file in Path(".relay").glob("*.*"))


def test_an_agents_failure_is_one_run_in_a_log_of_an_earlier_release(tmp_path):
    with Capture() as capture, contextlib.suppress(KeyError):
        with relay.scope("main"), relay.agent("planner"):
            raise KeyError("inner")
    events = [event.to_dict() for event in capture.events]
    for event in events[2:]:
        event["metadata"] = {key: event["metadata"][key] for key in ("relay.status", "relay.error")}
    (log_path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, events)))
    assert [run.name for run in relay.runs(log_path, failed=True)] == ["planner"]


@relay.agent
def parse_in_agent(text):
    return int(text)


@pytest.mark.stress
def test_an_agents_failure_in_a_process_pool_is_not_the_callers_own():
    spawn_context = multiprocessing.get_context("spawn")
    with Capture() as capture, ProcessPoolExecutor(1, spawn_context) as pool:
        for function in (parse_in_agent, int):
            with contextlib.suppress(ValueError), relay.scope(f"call {function.__name__}"):
                pool.submit(function, "text").result()
    assert [run.name for run in capture.runs if run.name.startswith("call")] == ["call int"]


def import_agents(call_cli, names_by_id):
    with relay.JsonlSink("log.jsonl"):
        agents = {run_id: relay.agent(name) for run_id, name in names_by_id.items()}
        for agent in agents.values():
            agent.start().end()
    text = Path("log.jsonl").read_text()
    for run_id, agent in agents.items():
        text = text.replace(agent.uuid, run_id)
    Path("log.jsonl").write_text(text)
    call_cli("import", "log.jsonl")


NAMES_BY_ID = {
    "01a00000-0000-7000-8000-ff0000111100": "db",
    "01a00000-0000-7000-8000-ff00002222db": "suffix",
    "db000000-0000-7000-8000-ff0000333300": "prefix",
}


@pytest.mark.parametrize("path", [".relay", "log.jsonl"])
def test_only_six_or_more_characters_select_a_run_by_part_of_its_id(call_cli, path):
    import_agents(call_cli, NAMES_BY_ID)
    for query, expected_names in [
        ("db", ["db"]),
        ("222db", []),
        ("db000", []),
        ("2222db", ["suffix"]),
        ("db0000", ["prefix"]),
    ]:
        assert [run.name for run in relay.runs(path, run=query)] == expected_names
    (line,) = call_cli("show", path, "--run", "db")[0].splitlines()
    assert line.startswith("111100 ")


def test_delete_refuses_part_of_an_id_that_matches_several_runs(call_cli):
    import_agents(call_cli, NAMES_BY_ID)
    assert "matches 2 runs" in call_cli("delete", "--run", "01a00000", "--yes", status=1)[1]
    call_cli("delete", "--run", "db", "--yes")
    assert [run.name for run in relay.runs()] == ["suffix", "prefix"]
    call_cli("delete", "--run", "2222db", "--yes")
    assert [run.name for run in relay.runs()] == ["prefix"]
