"""Erasure and retention."""

import contextlib
import errno
import os
import random
import time
from datetime import timedelta

import pytest

import relay
from relay._store import erasure, indexer, rewriting
from relay._store import writer as writer_module
from relay._store.directory import StoreDirectory
from tests.store.support import (
    capture_lines,
    list_questions,
    list_segments,
    measure_size,
    read_all_bytes,
    record_run,
)
from tests.support import record_tool_call, wait_until


def delete_runs(directory, *run_ids):
    with StoreDirectory(directory) as store:
        return store.delete_runs(run_ids)


def assert_absent(directory, *texts):
    contents = read_all_bytes(directory)
    assert [text for text in texts if text.encode() in contents] == []


def test_erasure_leaves_no_byte_of_a_run_or_its_scores(tmp_path):
    with relay.Store(tmp_path):
        kept_id = record_run("first")
        run_id = record_run("zanzibar 秘密 qzj7", user="quixotic")
        record_run("last")
    with StoreDirectory(tmp_path) as store:
        kept_lines = store.read_lines(kept_id)
        with relay.Store(tmp_path):
            relay.score("verdict", 1, comment="xylophone", on=run_id)
        assert b"xylophone" in read_all_bytes(tmp_path)
        assert store.delete_runs([run_id, "absent"]) == 1
        assert_absent(tmp_path, run_id, "zanzibar", "秘", "qzj", "quixotic", "xylophone", "verdict")
        assert store.read_lines(kept_id) == kept_lines
        assert [run.spans[0].children[1].input for run in store.read_runs()] == [
            {"query": "first"},
            {"query": "last"},
        ]
    assert len(list(relay.read(*list_segments(tmp_path), strict=True))) == 12


def test_a_live_writer_discards_the_rest_of_an_erased_run(tmp_path):
    with relay.Store(tmp_path) as subscriber:
        record_run("before")
        with relay.agent("private") as agent:
            record_tool_call("lookup", "zanzibar")
            subscriber.flush()
            assert delete_runs(tmp_path, agent.uuid) == 1
            with relay.scope("step"):
                record_run("zanzibar again")
        relay.score("verdict", 1, comment="zanzibar", on=agent.uuid)
        record_run("after")
    assert_absent(tmp_path, "zanzibar", "private", agent.uuid)
    assert list_questions(tmp_path) == ["before", "after"]


def test_erasing_an_outer_scope_keeps_the_agents_in_it(tmp_path):
    with relay.Store(tmp_path) as subscriber, relay.scope("server") as server:
        record_tool_call("lookup", "zanzibar")
        record_run("before")
        subscriber.flush()
        assert delete_runs(tmp_path, server.uuid) == 1
        record_run("after")
    assert_absent(tmp_path, "zanzibar")
    assert list_questions(tmp_path) == ["before", "after"]


def test_erasure_removes_a_line_that_a_killed_writer_tore(tmp_path):
    lines = capture_lines(lambda: record_run("zanzibar"))
    with StoreDirectory(tmp_path, create=True) as store:
        with store.open_writer() as writer, store.open_writer() as other_writer:
            writer.write_lines(b"".join(lines))
            other_writer.write_lines(lines[1][:-5])
        store.refresh()
        store.delete_runs(summary.id for summary in store.list_summaries())
    assert_absent(tmp_path, "zanzibar")
    assert list_segments(tmp_path) == []


@pytest.mark.parametrize(
    ("module", "step"),
    [
        (erasure, "update_index"),
        (rewriting, "replace_file"),
        (rewriting, "commit_changes"),
        (erasure, "purge_text"),
    ],
)
def test_the_next_reader_completes_an_interrupted_erasure(tmp_path, monkeypatch, module, step):
    with relay.Store(tmp_path):
        run_id = record_run("zanzibar")
        record_run("kept")
    original_function = getattr(module, step)

    def interrupt_erasure(*arguments, **options):
        if erasure.has_pending_removal(tmp_path):
            raise KeyboardInterrupt
        return original_function(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, step, interrupt_erasure)
        delete_runs(tmp_path, run_id)
    assert list_questions(tmp_path) == ["kept"]
    assert_absent(tmp_path, "zanzibar", run_id)


@pytest.mark.stress
def test_erasure_survives_random_kills_beside_a_live_writer(tmp_path, start_program):
    directory, generator, kept_questions = tmp_path / "store", random.Random(1), []
    with relay.Store(directory) as subscriber:
        for index in range(4):
            run_id = record_run(f"zanzibar{'abcdef'[index]}")
            subscriber.flush()
            process = start_program(
                """
                import sys
                from relay._store.directory import StoreDirectory
                store = StoreDirectory("store")
                print(flush=True)
                store.delete_runs(sys.argv[1:])
                """,
                run_id,
            )
            process.stdout.readline()
            for _ in range(generator.randrange(1, 20)):
                kept_questions.append(f"kept {len(kept_questions)}")
                record_run(kept_questions[-1])
                subscriber.flush()
            process.kill()
            process.wait()
            with StoreDirectory(directory) as store:
                if run := store.read_run(run_id):
                    assert run.is_complete
                    store.delete_runs([run_id])
            assert_absent(directory, "zanzibar", run_id)
    assert list_questions(directory) == kept_questions
    assert len(list(relay.read(*list_segments(directory), strict=True))) == 6 * len(kept_questions)


@pytest.mark.stress
def test_max_bytes_removes_the_oldest_runs_but_not_a_running_one(tmp_path):
    start, *_ = capture_lines(lambda: record_run("open", name="long-lived"))
    with StoreDirectory(tmp_path, create=True) as store, store.open_writer() as writer:
        writer.write_lines(start)
        with relay.Store(tmp_path, max_bytes=400_000):
            run_ids = [record_run(os.urandom(5000).hex()) for _ in range(100)]
        assert 250_000 < measure_size(tmp_path) <= 400_000
        store.refresh()
        running_run, *runs = store.read_runs()
    assert (running_run.name, running_run.status) == ("long-lived", "running")
    assert [run.id for run in runs] == run_ids[-len(runs) :]
    assert all(run.is_complete and len(list(run.walk())) == 3 for run in runs)


@pytest.mark.stress
def test_max_bytes_still_holds_after_a_reader_has_indexed_a_burst(tmp_path):
    # With this timeout, closing leaves most of the runs out of the index.
    with relay.Store(tmp_path, max_bytes=500_000, shutdown_timeout=0.1):
        for _ in range(200):
            record_run(os.urandom(1500).hex())
    assert len(list_questions(tmp_path)) > 20
    assert measure_size(tmp_path) <= 500_000


def test_max_age_removes_runs_by_their_last_event(tmp_path):
    year = time.strftime('"%Y-', time.gmtime()).encode()
    lines = capture_lines(lambda: record_run("zanzibar"))
    with StoreDirectory(tmp_path, create=True) as store, store.open_writer() as writer:
        writer.write_lines(b"".join(lines).replace(year, b'"2020-'))
    with relay.Store(tmp_path, max_age=timedelta(days=30)):
        record_run("recent")
    assert_absent(tmp_path, "zanzibar")
    assert list_questions(tmp_path) == ["recent"]


@pytest.mark.stress
def test_an_idle_writer_enforces_max_age(tmp_path):
    with relay.Store(tmp_path, max_age=2.5) as subscriber:
        record_run("expires")
        subscriber.flush()
        wait_until(lambda: not list_segments(tmp_path))
        record_run("recent")
    assert list_questions(tmp_path) == ["recent"]


@pytest.mark.parametrize("limit", [{"max_bytes": 0}, {"max_age": "7d"}, {"max_age": timedelta(0)}])
def test_an_invalid_limit_is_rejected(limit):
    with pytest.raises((TypeError, ValueError), match=next(iter(limit))):
        relay.Store(**limit)


@pytest.mark.stress
def test_retention_keeps_runs_whole_when_its_writers_are_killed(tmp_path, start_program):
    source = """
        import os
        from relay._subscribers import store
        store._MAINTENANCE_DELAY = 0.01
        relay.Store(max_bytes=300_000).register()
        while not input():
            with relay.agent("worker"), relay.tool("work", os.urandom(3000).hex()):
                pass
            relay.flush()
            print(flush=True)
        """
    directory, processes = tmp_path / ".relay", [start_program(source) for _ in range(2)]

    def record_and_check_removal():
        for process in processes:
            print(file=process.stdin, flush=True)
            process.stdout.readline()
        return erasure.has_pending_removal(directory)

    wait_until(record_and_check_removal)
    for process in processes:
        process.kill()
    assert [process.communicate()[1] for process in processes] == ["", ""]
    with StoreDirectory(directory) as store:
        runs = list(store.read_runs())
    assert not erasure.has_pending_removal(directory)
    assert {run.name for run in runs} == {"worker"}
    assert all(run.totals.tool_calls == 1 for run in runs if run.status == "completed")
    assert [run.id for run in runs] == [
        run.id for run in relay.runs(*list_segments(directory), on_problem=id)
    ]


def test_a_run_that_cannot_be_converted_can_be_erased(tmp_path):
    with relay.Store(tmp_path):
        with contextlib.ExitStack() as stack:
            agents = [stack.enter_context(relay.agent("recursive")) for _ in range(110)]
        record_run("kept")
    assert delete_runs(tmp_path, agents[0].uuid) == 1
    assert list_questions(tmp_path) == ["kept"]


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_erasure_needs_no_space_for_a_copy_of_a_segment(tmp_path, monkeypatch, is_interrupted):
    monkeypatch.setattr(writer_module, "_LONGEST_LINES_PER_FRAME", 1)
    monkeypatch.setattr(writer_module, "_MIN_FRAME_CONTENT_BYTES", 2000)
    with relay.Store(tmp_path):
        run_ids = [record_run(question) for question in ("first", "zanzibar", "last")]
    monkeypatch.setattr(rewriting, "replace_file", raise_disk_full)

    def interrupt_erasure(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        if is_interrupted:
            patch.setattr(os, "truncate", interrupt_erasure)
        delete_runs(tmp_path, run_ids[1])
    assert list_questions(tmp_path) == ["first", "last"]
    assert [len(list(run.walk())) for run in relay.runs(tmp_path)] == [3, 3]
    assert_absent(tmp_path, "zanzibar", run_ids[1])


@pytest.mark.parametrize("is_erasing", [False, True])
def test_removal_frees_the_space_of_the_index_on_a_full_disk(tmp_path, monkeypatch, is_erasing):
    with relay.Store(tmp_path):
        run_id = record_run("zanzibar")
    assert list_questions(tmp_path) == ["zanzibar"]
    add_hashes = erasure.add_hashes

    def add_hashes_if_space(*arguments):
        return raise_disk_full() if (tmp_path / "index.sqlite").exists() else add_hashes(*arguments)

    monkeypatch.setattr(erasure, "add_hashes", add_hashes_if_space)
    if is_erasing:
        assert delete_runs(tmp_path, run_id) == 1
    else:
        with relay.Store(tmp_path, max_bytes=1):
            pass
    assert list_questions(tmp_path) == []
    assert_absent(tmp_path, "zanzibar")


def test_retention_does_not_summarize_the_runs_that_it_deletes(tmp_path, monkeypatch):
    start, *_ = capture_lines(lambda: record_run("open", name="long-lived"))
    names = []
    monkeypatch.setattr(indexer.SummaryBatch, "add_run", lambda _, __, run: names.append(run.name))
    with StoreDirectory(tmp_path, create=True) as store, store.open_writer() as writer:
        writer.write_lines(start)
        with relay.Store(tmp_path, max_bytes=1):
            record_run("zanzibar")
    assert set(names) == {"long-lived"}
    assert_absent(tmp_path, "zanzibar")
    assert b"long-lived" in read_all_bytes(tmp_path)
