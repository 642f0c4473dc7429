import datetime
import errno
import os
import subprocess

import pytest

import relay
from benchmarks import payloads
from tests.support import (
    find_executable,
    is_private,
    posix_only,
    read_jsonl,
    record_llm_call,
    record_tool_call,
)


def test_the_log_is_private_valid_and_named_by_day_and_process(tmp_path, run_cli):
    with relay.JsonlSink(tmp_path / "new" / "{date}-{pid}-{x}.jsonl", fsync=True) as sink:
        with relay.agent("a"):
            record_tool_call("t", "é\n\u2028")
    today = datetime.datetime.now(datetime.UTC).date()
    assert sink.path.name == f"{today}-{os.getpid()}-{{x}}.jsonl"
    assert is_private(sink.path)
    assert run_cli("validate", "--strict", sink.path)[0].endswith(": valid\n")


@pytest.mark.parametrize("name", ["log.jsonl", "log.jsonl.zst"])
def test_four_processes_share_a_file(start_program, tmp_path, name):
    source = f"""
        import os
        relay.JsonlSink({name!r}).register()
        input()
        for n in range(200):
            relay.mark("m", {{"text": os.urandom(10_000).hex()}})
            n % 10 or relay.flush()
    """
    writers = [start_program(source) for _ in range(4)]
    for writer in writers:
        print(file=writer.stdin, flush=True)
    assert [writer.wait(60) for writer in writers] == [0] * 4
    assert [len(event.data["text"]) for event in relay.read(tmp_path / name, strict=True)] == [
        20_000
    ] * 800


@pytest.mark.parametrize("name", ["log.jsonl", "log.jsonl.zst"])
@pytest.mark.parametrize("rotation", ["moved", "truncated"])
def test_writing_follows_rotation(tmp_path, name, rotation):
    log, old = tmp_path / name, tmp_path / "old"
    with relay.JsonlSink(log):
        relay.mark("before")
        relay.flush()
        if rotation == "moved":
            log.rename(old)
        else:
            old.write_bytes(log.read_bytes())
            log.write_bytes(b"")
        relay.mark("after")
    assert [[event.name for event in relay.read(path, strict=True)] for path in (old, log)] == [
        ["before"],
        ["after"],
    ]


@pytest.mark.parametrize("name", ["log.jsonl", "log.jsonl.zst"])
@posix_only
def test_a_full_disk_is_reported_and_writing_resumes(run_program, tmp_path, name):
    _, stderr = run_program(f"""
        import logging, os, resource, threading
        reported = threading.Event()
        logging.getLogger("relay").addFilter(lambda record: reported.set() or True)
        sink = relay.JsonlSink({name!r}).register()
        relay.mark("first")
        relay.flush()
        _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, hard_limit))
        for n in range(100):
            relay.mark("m", {{"text": os.urandom(500).hex()}})
        assert reported.wait(30) and not relay.flush(0.1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard_limit, hard_limit))
        assert relay.flush() and sink.stats.delivered == 101
    """)
    assert "File too large" in stderr
    assert len(list(relay.read(tmp_path / name, strict=True))) == 101


@posix_only
def test_events_that_cannot_be_written_are_counted(log_messages):
    sink = relay.JsonlSink("/dev/full")
    sink.shutdown_timeout = 1
    with sink:
        relay.mark("m")
    assert "No space left" in log_messages[0]
    assert sink.stats.failed + sink.stats.pending == 1 and not sink.flush()


@pytest.mark.system
def test_zstd_stores_resent_history_once(tmp_path):
    plain, compressed = tmp_path / "log.jsonl", tmp_path / "log.jsonl.zst"
    messages = []
    with relay.JsonlSink(plain), relay.JsonlSink(compressed):
        for turn in range(300):
            messages.append({"role": "user", "content": payloads.get_passage(1000, turn)})
            messages.append(record_llm_call(messages, payloads.build_response(turn)))
            relay.flush()
    assert plain.stat().st_size > 200 * compressed.stat().st_size
    assert [event.uuid for event in relay.read(compressed)] == [
        line["uuid"] for line in read_jsonl(plain)
    ]
    assert (
        subprocess.check_output([find_executable("zstd"), "-dc", compressed]) == plain.read_bytes()
    )


def test_a_plain_log_is_never_appended_to_as_zstd(tmp_path):
    (tmp_path / "log.zst").write_text("{}\n")
    with pytest.raises(ValueError, match="not a zstd file"):
        relay.JsonlSink(tmp_path / "log.zst").register()


def test_a_shared_zstd_log_survives_being_truncated_and_refilled(tmp_path):
    log = tmp_path / "log.zst"
    with relay.JsonlSink(log, categories=["tool"]), relay.JsonlSink(log, categories=[None]):
        record_tool_call("first")
        relay.flush()
        log.write_bytes(b"")
        for _ in range(200):
            relay.mark("m", os.urandom(50).hex())
        relay.flush()
        record_tool_call("last")
    assert len(list(relay.read(log, strict=True))) == 202


@posix_only
def test_a_reused_file_descriptor_is_not_written_to(run_program, tmp_path):
    run_program("""
        import os
        relay.JsonlSink("log").register()
        if not os.fork():
            os.closerange(3, 100)
            with open("other_file", "w") as file:
                relay.mark("m")
                relay.flush()
                file.write("kept")
            os._exit(0)
        os.wait()
    """)
    assert ((tmp_path / "other_file").read_text(), len(read_jsonl(tmp_path / "log"))) == ("kept", 1)


def test_two_sinks_on_one_file_write_each_event_once(tmp_path):
    with relay.JsonlSink(tmp_path / "log"), relay.agent("outer"):
        with relay.JsonlSink(tmp_path / "." / "log", categories=["tool"]):
            record_tool_call("inside")
            relay.mark("mark")
        record_tool_call("after")
    names = sorted(record["name"] for record in read_jsonl(tmp_path / "log"))
    assert names == ["after", "after", "inside", "inside", "mark", "outer", "outer"]


@posix_only
def test_a_plain_log_is_written_on_a_file_system_without_locks(tmp_path, monkeypatch, log_messages):
    def reject_lock(descriptor, operation):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", reject_lock)
    with relay.JsonlSink(tmp_path / "log.jsonl") as sink:
        for name in ("first", "second"):
            relay.mark(name)
            assert sink.flush()
    assert [event["name"] for event in read_jsonl(sink.path)] == ["first", "second"]
    (warning,) = log_messages
    assert "log.jsonl cannot be locked" in warning
