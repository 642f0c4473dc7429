"""Writers, liveness, and the repair of the index."""

import errno
import importlib.metadata
import io
import os
import random
import shutil
import sqlite3
import zlib
from compression import zstd
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import attrs
import pytest

import relay
from relay._atof.frames import TRAILER
from relay._atof.sources import CorruptInputError, open_decompressed
from relay._atof.zstd import LAST_BLOCK
from relay._runs.filtering import RunFilter
from relay._store import indexer, summaries
from relay._store.directory import StoreDirectory
from relay._store.following import StoreFollower
from relay._store.parsing import parse_event
from relay._store.rewriting import lock_segment
from relay._store.writer import StoreWriter
from tests.store.support import (
    capture_lines,
    list_questions,
    list_segments,
    list_statuses,
    measure_size,
    record_run,
)
from tests.support import is_private, make_response, posix_only, record_llm_call, wait_until


@pytest.fixture
def directory(tmp_path):
    with relay.Store(tmp_path / "store"):
        record_run("first")
        record_run("second")
    assert list_questions(tmp_path / "store") == ["first", "second"]
    return tmp_path / "store"


def test_a_store_is_private_and_ignores_itself(directory):
    assert all(is_private(path) for path in directory.rglob("*") if path.is_file())
    assert (directory / ".gitignore").read_text() == "*\n"


def test_successive_writers_share_one_ordinary_log(directory):
    for _ in range(5):
        with relay.Store(directory):
            record_run("later")
    (segment,) = list_segments(directory)
    assert len(list(relay.runs(segment, strict=True))) == 7
    assert len(list(directory.glob("locks/*.lock"))) == 2


def test_a_later_format_version_is_refused_and_unchanged(directory):
    (directory / "store.json").write_text('{"format": "relay-store", "version": 2}')
    size = measure_size(directory)
    for open_store in (StoreDirectory, lambda path: relay.Store(path).register()):
        with pytest.raises(relay.LogError, match=r"format version 2.*upgrade Relay"):
            open_store(directory)
    assert measure_size(directory) == size


def test_a_directory_with_other_files_is_refused_and_unchanged(tmp_path):
    (tmp_path / "store.json").write_text("[]")
    with pytest.raises(relay.LogError, match="is not a store, and is not empty"):
        relay.Store(tmp_path).register()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[]"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda index: b"",
        lambda index: b"not a database" * 100,
        lambda index: index[: len(index) // 2],
        lambda index: index[:20_000] + b"\xff" * (len(index) - 20_000),
    ],
    ids=["empty", "garbage", "truncated", "overwritten"],
)
def test_a_damaged_index_is_rebuilt(directory, damage):
    index = directory / "index.sqlite"
    with StoreDirectory(directory) as store:
        index.write_bytes(damage(index.read_bytes()))
        assert store.count_runs(RunFilter(text=("second",))) == 1
    assert list_questions(directory) == ["first", "second"]


def test_a_stale_index_is_updated(directory):
    index = directory / "index.sqlite"
    stale_index = index.read_bytes()
    with StoreDirectory(directory) as store:
        store.delete_runs([store.list_summaries()[0].id])
    with relay.Store(directory):
        record_run("third")
    index.write_bytes(stale_index)
    assert list_questions(directory) == ["second", "third"]
    list_segments(directory)[0].unlink()
    assert list_questions(directory) == []


def test_a_corrupt_frame_does_not_hide_later_ones(directory):
    with relay.Store(directory):
        record_run("third")
    (segment,) = list_segments(directory)
    segment.write_bytes(segment.read_bytes().replace(b"\x28\xb5\x2f\xfd", b"????", 1))
    assert list_questions(directory) == ["third"]


def alter_last_batch(segment):
    """Flip a bit so that the last line of `segment` is another valid event."""
    original, file_stat = segment.read_bytes(), segment.stat()
    *lines, last_line = read_plain_lines(original)
    for index in reversed(range(len(original))):
        altered = original[:index] + bytes([original[index] ^ 1]) + original[index + 1 :]
        with suppress(CorruptInputError, ValueError):
            *new_lines, new_line = read_plain_lines(altered)
            if len(new_lines) == len(lines) and new_line != last_line and parse_event(new_line):
                segment.write_bytes(altered)
                os.utime(segment, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
                return
    raise AssertionError("no bit changes the last line")


def read_plain_lines(compressed):
    return open_decompressed(io.BufferedReader(io.BytesIO(compressed))).readlines()


@pytest.mark.parametrize("source", ["indexed", "unindexed", "rewritten", "open", "segment"])
def test_altered_events_are_skipped_and_reported(tmp_path, source):
    def read_questions():
        problems = []
        runs = relay.runs(segment if source == "segment" else tmp_path, on_problem=problems.append)
        questions = [run.transcript.extract_question() for run in runs]
        return questions, ["corrupt" in problem.message for problem in problems]

    with StoreDirectory(tmp_path, create=True) as store:
        for questions in (["first"], ["second", "third"]):
            with store.open_writer() as writer:
                for question in questions:
                    writer.write_lines(b"".join(capture_lines(partial(record_run, question))))
        (segment,) = list_segments(tmp_path)
        if source == "open":  # This is what a killed writer leaves.
            segment.write_bytes(segment.read_bytes().removesuffix(LAST_BLOCK + TRAILER))
        if source != "unindexed":
            store.refresh()
        if source == "rewritten":  # The frame is now one batch.
            store.delete_runs([store.list_summaries()[1].id])
    alter_last_batch(segment)
    intact_questions = ["first"] if source == "rewritten" else ["first", "second"]
    assert read_questions() == (intact_questions, [True])
    with StoreDirectory(tmp_path) as store:  # Erasure also removes what cannot be read.
        with store.open_writer() as writer:
            writer.write_lines(b"".join(capture_lines(partial(record_run, "fourth"))))
        store.refresh()
        store.delete_runs([store.list_summaries()[-1].id])
    assert read_questions() == (intact_questions, [])


def test_a_store_that_cannot_be_written_is_readable(directory, monkeypatch):
    with relay.Store(directory):
        record_run("third")
    index = (directory / "index.sqlite").read_bytes()

    def refuse_lock(path, name):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr("relay._store.index.lock_index", refuse_lock)
    assert list_questions(directory) == ["first", "second", "third"]
    assert (directory / "index.sqlite").read_bytes() == index


def test_a_writer_ignores_a_locked_index(directory):
    with (
        indexer.lock_index(directory, 0),
        closing(sqlite3.connect(directory / "index.sqlite")) as database,
    ):
        database.execute("BEGIN EXCLUSIVE")
        with relay.Store(directory):
            record_run("third")
    assert list_questions(directory) == ["first", "second", "third"]


def test_a_write_to_a_full_disk_can_be_repeated(directory, monkeypatch):
    lines, write = capture_lines(lambda: record_run("third")), os.write

    def write_half(descriptor, data):
        write(descriptor, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with StoreDirectory(directory) as store, store.open_writer() as writer:
        for line in lines:
            with monkeypatch.context() as patch, pytest.raises(OSError, match="space"):
                patch.setattr(os, "write", write_half)
                writer.write_lines(line)
            writer.write_lines(line)
    assert len(list(relay.read(*list_segments(directory), strict=True))) == 18


@posix_only
def test_a_writer_recreates_a_deleted_store(tmp_path):
    with relay.Store(tmp_path / "store") as subscriber:
        record_run("first")
        subscriber.flush()
        shutil.rmtree(tmp_path / "store")
        record_run("second")
    assert list_questions(tmp_path / "store") == ["second"]


@pytest.mark.stress
def test_a_writer_updates_the_index_in_the_background(tmp_path):
    def count_indexed_runs():
        with closing(sqlite3.connect(tmp_path / "index.sqlite")) as database:
            return database.execute("SELECT count(*) FROM summary").fetchone()[0]

    with relay.Store(tmp_path):
        assert list_questions(tmp_path) == []
        record_run("first")
        assert wait_until(count_indexed_runs) == 1


@pytest.mark.stress
def test_resent_history_is_stored_once(tmp_path):
    messages = []
    with relay.Store(tmp_path), relay.agent("long"):
        for _ in range(200):
            messages.append({"role": "user", "content": os.urandom(700).hex()})
            messages.append(record_llm_call(messages, make_response("ok")))
    assert sum(path.stat().st_size for path in list_segments(tmp_path)) < 200 * 1200
    with StoreDirectory(tmp_path) as store:
        (run,) = store.read_runs(RunFilter(text=(messages[-2]["content"][50:90],)))
    assert run.totals.llm_calls == 200


@posix_only
@pytest.mark.stress
def test_a_run_is_running_only_while_its_own_writer_lives(tmp_path, start_program):
    process = start_program(
        """
        import os, sys
        relay.Store().register()
        with relay.agent("parent"):
            relay.flush()
            if not os.fork():
                with relay.tool("in_child"):
                    pass
                relay.flush()
                print(flush=True)
            sys.stdin.read()
            os._exit(0)
        """
    )
    process.stdout.readline()
    with StoreDirectory(tmp_path / ".relay") as store:
        (run,) = store.read_runs()
        assert (run.status, run.totals.tool_calls) == ("running", 1)
        process.kill()
        process.wait()
        with relay.Store(store.path) as subscriber:
            relay.score("verdict", 0, on=run.id)
            subscriber.flush()
            assert list_statuses(store.path) == ["incomplete"]


@pytest.mark.stress
def test_flushed_events_survive_random_kills_of_concurrent_writers(tmp_path, start_program):
    source = """
        import os
        from relay._subscribers import store
        store._MAINTENANCE_DELAY = 0.01
        relay.Store().register()
        while True:
            with relay.agent("worker") as agent, relay.tool("work", os.urandom(3000).hex()):
                pass
            relay.flush()
            print(agent.uuid, flush=True)
            input()
        """
    generator, flushed_ids = random.Random(0), set()
    processes = [start_program(source) for _ in range(4)]
    for process in processes:
        process.stdin.write("\n" * 400)
        process.stdin.flush()
    for process in processes:
        flushed_ids.update(
            process.stdout.readline().strip() for _ in range(generator.randrange(300))
        )
        process.kill()
        process.wait()
    with StoreDirectory(tmp_path / ".relay") as store:
        statuses = {summary.id: summary.status for summary in store.list_summaries()}
    assert {statuses[run_id] for run_id in flushed_ids} == {"completed"}
    assert "running" not in statuses.values()


def test_the_stored_fixture_of_format_version_1_opens(tmp_path):
    source = Path(__file__).parents[1] / "stored" / "store_v1"
    with StoreDirectory(shutil.copytree(source, tmp_path / "store")) as store:
        assert [(run.question, run.status, run.scores) for run in store.list_summaries()] == [
            ("Where is my order?", "completed", {"correct": True}),
            ("Cancel it.", "incomplete", {}),
        ]
        with store.open_writer() as writer:
            erased_line = (source / "erased_event.txt").read_bytes()
            assert writer.write_lines(erased_line) == 1


@pytest.mark.parametrize(("version_change", "is_replaced"), [(1, True), (-1, False)])
def test_only_a_later_release_replaces_summaries(
    directory, monkeypatch, version_change, is_replaced
):
    questions = list_questions(directory)
    version, summarize_run = summaries.get_summary_version(), summaries.summarize_run
    for module in (indexer, summaries):
        monkeypatch.setattr(module, "get_summary_version", lambda: version + version_change)
    monkeypatch.setattr(
        summaries, "summarize_run", lambda run: attrs.evolve(summarize_run(run), question="new")
    )
    assert list_questions(directory) == (["new"] * len(questions) if is_replaced else questions)


def test_the_summary_version_has_the_releases_of_relay_and_its_prices():
    releases = relay.__version__, importlib.metadata.version("genai-prices")
    digits = (f"{int(part):03}" for release in releases for part in release.split(".")[:3])
    assert summaries.get_summary_version() == int("".join(digits))


def test_a_truncated_segment_is_reported(directory):
    problems = []
    list(relay.runs(directory, on_problem=problems.append))
    assert problems == []
    (segment,) = list_segments(directory)
    os.truncate(segment, segment.stat().st_size - 40)
    list(relay.runs(directory, on_problem=problems.append))
    assert [problem.file for problem in problems] == [str(segment)]
    assert "truncated or corrupt" in problems[0].message


def test_a_frame_of_an_earlier_version_must_match_its_checksum(tmp_path):
    StoreDirectory(tmp_path, create=True).close()
    frame = b"P*M\x18\x10\0\0\0relay\0F1writerid"
    frame += zstd.compress(b"".join(capture_lines(lambda: record_run("first"))))
    for checksum_error, questions in ((0, ["first"]), (1, [])):
        checksum = (zlib.crc32(frame) ^ checksum_error).to_bytes(4, "little")
        segment = frame + b"P*M\x18\x0c\0\0\0relay\0C1" + checksum + TRAILER * checksum_error
        (tmp_path / "old.jsonl.zst").write_bytes(segment)
        assert list_questions(tmp_path) == questions


def list_problem_counts(directory):
    """Return how many problems the index reports, and how many `relay tail` does."""
    problems = []
    list(StoreFollower(directory, None, problems.append, skips_existing=False).read_new_events())
    with StoreDirectory(directory) as store:
        return len(store.list_problems()), len(problems)


def write_run(writer, question):
    writer.write_lines(b"".join(capture_lines(partial(record_run, question))))


def test_damage_to_the_frame_of_a_live_writer_is_reported(tmp_path):
    with StoreWriter(tmp_path) as writer:
        write_run(writer, "first")
        alter_last_batch(*list_segments(tmp_path))
        write_run(writer, "second")
        assert list_problem_counts(tmp_path) == (1, 1)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_partial_batch_is_damage_only_after_its_append_has_ended(tmp_path, is_remote):
    with StoreWriter(tmp_path, is_remote=is_remote) as writer:
        write_run(writer, "first")
        write_run(writer, "second")
        (segment,) = list_segments(tmp_path)
        content = segment.read_bytes()
        with lock_segment(tmp_path, segment.name):
            segment.write_bytes(content[:-5])
            assert list_problem_counts(tmp_path) == (0, 0)
            assert list_questions(tmp_path) == ["first"]
        assert list_problem_counts(tmp_path) == (1, 1)
        segment.write_bytes(content)
        assert list_problem_counts(tmp_path) == (0, 0)
        assert list_questions(tmp_path) == ["first", "second"]


def test_a_segment_without_readable_events_does_not_stop_a_scan(tmp_path):
    with StoreWriter(tmp_path) as damaged_writer, StoreWriter(tmp_path) as writer:
        write_run(damaged_writer, "first")
        alter_last_batch(*list_segments(tmp_path))
        write_run(writer, "second")
    problems = []
    runs = relay.runs(*list_segments(tmp_path), on_problem=problems.append)
    assert [run.transcript.extract_question() for run in runs] == ["second"]
    assert ["corrupt" in problem.message for problem in problems] == [True]


def test_a_log_that_is_concatenated_to_a_segment_is_read(directory, tmp_path):
    log = zstd.compress(b"".join(capture_lines(partial(record_run, "third"))))
    (path := tmp_path / "all.jsonl.zst").write_bytes(list_segments(directory)[0].read_bytes() + log)
    assert len(list(relay.runs(path, strict=True))) == 3
