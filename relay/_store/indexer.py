"""Brings the index up to date with the segments. Building and repairing it are the same."""

import contextlib
import itertools
import math
import sqlite3
import time
import zlib
from pathlib import Path

import attrs

from relay._atof import frames
from relay._atof.problems import LogError
from relay._store import layout, search
from relay._store.database import (
    IN_LIST,
    Database,
    IndexLocation,
    commit_changes,
    connect,
    create_index,
    encode_list,
    fetch_column,
    fetch_rows,
    fetch_value,
    is_corruption,
    replace_rows,
)
from relay._store.locks import FileLock
from relay._store.reader import (
    INVALID_LINE,
    MAX_SMALL_FRAME_BYTES,
    TRUNCATED,
    EventReader,
    Frame,
    StaleSegmentError,
    list_frames,
    read_segment,
)
from relay._store.summaries import SummaryBatch, get_summary_version, remove_summaries
lazy from relay._runs.search import extract_search_text, extract_span_text
lazy from relay._store.assignment import Entry, assign_entries, make_entry

_EVENTS_PER_TRANSACTION = 5000
_RUNS_PER_TRANSACTION = 500
_RUNS_PER_DEADLINE_CHECK = 20
_SELECT_OUTDATED_RUNS = "SELECT run FROM document WHERE version < ?"


def is_index_current(directory: Path, database: Database) -> bool:
    """Whether `update_index` has nothing to do. This needs no lock."""
    writers = fetch_column(database, "SELECT DISTINCT writer FROM open_run")
    return (
        not _list_changed_segments(directory, database)
        and not fetch_value(database, "SELECT 1 FROM dirty_run")
        and not fetch_value(database, _SELECT_OUTDATED_RUNS, get_summary_version())
        and all(layout.is_writer_alive(directory, writer) for writer in writers)
    )


def lock_index(directory: Path, timeout: float) -> FileLock:
    """Acquire the lock under which the index is changed and segments are rewritten."""
    (directory / layout.LOCKS_NAME).mkdir(0o700, exist_ok=True)
    return layout.acquire_lock(directory, "index", timeout)


def update_index(
    directory: Path, index: IndexLocation, deadline: float = math.inf, *, summarize_all: bool = True
) -> bool:
    """Index what has changed, and rebuild an index that is missing or corrupt.

    The caller must hold the index lock. Returns False if it stopped at `deadline`, a monotonic
    time. The next call then continues from there. Without `summarize_all`, finished runs are
    located but stay dirty, which is all that their removal needs.
    """
    is_rebuilt = False
    while True:
        try:
            with connect(index) as database:
                try:
                    return _Indexer(directory, database, deadline).apply_changes(summarize_all)
                except StaleSegmentError as error:
                    database.rollback()
                    invalidate_segment(database, error.args[0])
        except sqlite3.DatabaseError as error:
            if is_rebuilt or not is_corruption(error):
                raise
            create_index(index)
            is_rebuilt = True


def invalidate_segment(database: Database, name: str) -> None:
    """Make the next update compare the segment's frames with their checksums."""
    with database:
        database.execute("REPLACE INTO segment VALUES (?, NULL, NULL)", [name])


def _list_changed_segments(
    directory: Path, database: Database
) -> dict[str, tuple[int, int] | None]:
    """Return the size and modification time of each changed segment, or None if it is deleted."""
    indexed = {row[0]: row[1:] for row in database.execute("SELECT * FROM segment")}
    current = {
        name: (file_stat.st_size, file_stat.st_mtime_ns)
        for name, file_stat in layout.list_segments(directory).items()
    }
    return {
        name: current.get(name)
        for name in current | indexed
        if current.get(name) != indexed.get(name)
    }


class _Indexer:
    def __init__(self, directory: Path, database: Database, deadline: float) -> None:
        self._directory = directory
        self._database = database
        self._deadline = deadline
        self._reader = EventReader(directory, redact=True)
        self._entries: list[Entry] = []
        # This precedes reading the segments. Otherwise a run whose writer has just finished would
        # appear to be incomplete.
        self._live_writers = self._find_live_writers()

    def apply_changes(self, summarize_all: bool) -> bool:
        database = self._database
        for writer in fetch_column(database, "SELECT DISTINCT writer FROM open_run"):
            if writer not in self._live_writers and not layout.is_lease_valid(writer):
                query = "INSERT OR IGNORE INTO dirty_run SELECT run FROM open_run WHERE writer = ?"
                database.execute(query, [writer])
        if fetch_value(database, _SELECT_OUTDATED_RUNS, version_limit := get_summary_version()):
            query = f"INSERT OR IGNORE INTO dirty_run {_SELECT_OUTDATED_RUNS}"
            database.execute(query, [version_limit])
        changed_segments = _list_changed_segments(self._directory, database)
        self._remove_stale_frames(list(changed_segments))
        for name, version in changed_segments.items():
            if version is None:
                database.execute("DELETE FROM segment WHERE name = ?", [name])
            elif self._index_segment(name):
                database.execute("REPLACE INTO segment VALUES (?, ?, ?)", (name, *version))
            else:
                break
        self._commit_entries()
        return self._summarize_dirty_runs(summarize_all) and time.monotonic() < self._deadline

    def _find_live_writers(self) -> set[str]:
        """Return the ids of the live writers, and delete the lock files that are obsolete."""
        live_writers = set()
        for path in (self._directory / layout.LOCKS_NAME).glob("*.lock"):
            subject, _, kind = path.stem.rpartition(".")
            lock = FileLock(path)
            if kind == "writer" and lock.is_held_elsewhere():
                live_writers.add(subject)
            elif subject and not (self._directory / subject).exists():
                with contextlib.suppress(OSError):
                    lock.acquire()
                    lock.release(remove=True)
        return live_writers

    def _remove_stale_frames(self, segment_names: list[str]) -> None:
        """Forget each segment from its first frame that was rewritten, truncated or deleted."""
        database, stale_runs = self._database, set()
        for name in segment_names:
            if indexed_frames := list_frames(database, name):
                segment, is_stale = read_segment(self._directory / name), False
                for frame in indexed_frames:
                    if is_stale := is_stale or not frame.matches(segment):
                        query = "SELECT run FROM location WHERE frame = ?"
                        stale_runs.update(fetch_column(database, query, frame.number))
                        database.execute("DELETE FROM location WHERE frame = ?", [frame.number])
                        database.execute("DELETE FROM frame WHERE number = ?", [frame.number])
        assign_entries(database, self._reader, [], stale_runs)

    def _index_segment(self, name: str) -> bool:
        """Index the lines that were appended. Returns False if it stopped at the deadline."""
        self._database.execute("REPLACE INTO segment VALUES (?, NULL, NULL)", [name])
        segment = read_segment(self._directory / name)
        last_frame = next(reversed(list_frames(self._database, name)), None)
        if last_frame and not last_frame.matches(segment):
            raise StaleSegmentError(name)
        for offset, data in frames.split_frames(segment, last_frame.offset if last_frame else 0):
            self._index_frame(name, offset, data, last_frame)
            if len(self._entries) >= _EVENTS_PER_TRANSACTION:
                self._commit_entries()
                if time.monotonic() > self._deadline:
                    return False
            last_frame = None
        return True

    def _index_frame(self, name: str, offset: int, data: bytes, indexed: Frame | None) -> None:
        """Index the lines of a frame, except those that its earlier row `indexed` counts."""
        database = self._database
        query = "SELECT coalesce(max(number), 0) + 1 FROM frame"
        number = indexed.number if indexed else fetch_value(database, query)
        indexed_count = indexed.line_count if indexed else 0
        line_count = content_size = 0
        lines = []
        # A frame that was read during an append is no longer truncated.
        damage = {indexed.damage & INVALID_LINE if indexed else 0}
        for line in frames.iter_lines(data, lambda: damage.add(TRUNCATED)):
            if line_count >= indexed_count:
                if entry := make_entry(line, number, line_count):
                    self._entries.append(entry)
                else:
                    damage.add(INVALID_LINE)
            line_count += 1
            if (content_size := content_size + len(line)) <= MAX_SMALL_FRAME_BYTES:
                lines.append(line)
        identity = number, name, offset, len(data), zlib.crc32(data), frames.get_writer_id(data)
        frame = Frame(*identity, line_count, content_size, sum(damage))
        replace_rows(database, "frame", [frame])
        if len(lines) == line_count:  # The summaries read the same lines next.
            self._reader.cache_lines(frame, lines)

    def _commit_entries(self) -> None:
        entries, self._entries = self._entries, []
        assign_entries(self._database, self._reader, entries)
        if self._database.in_transaction:
            commit_changes(self._database)

    def _summarize_dirty_runs(self, summarize_all: bool) -> bool:
        """Returns False if it stopped at the deadline."""
        database = self._database
        source = """(SELECT run FROM dirty_run WHERE ? OR run IN (SELECT run FROM open_run)
            OR (SELECT open_count FROM run WHERE number = dirty_run.run) LIMIT ?)"""
        while rows := fetch_rows(database, "run", source, summarize_all, _RUNS_PER_TRANSACTION):
            numbers = sorted(number for (number,) in rows)
            summary_batch, text_batch = SummaryBatch(), search.TextBatch()
            is_overdue = False
            for batch in itertools.batched(numbers, _RUNS_PER_DEADLINE_CHECK, strict=False):
                remove_summaries(database, batch)
                for number in batch:
                    self._summarize_run(number, summary_batch, text_batch)
                database.execute(f"DELETE FROM dirty_run WHERE run {IN_LIST}", [encode_list(batch)])
                if is_overdue := time.monotonic() > self._deadline:
                    break
            summary_batch.insert_rows(database)
            text_batch.insert_rows(database)
            commit_changes(database)
            if is_overdue:
                return False
        return True

    def _summarize_run(
        self, number: int, summary_batch: SummaryBatch, text_batch: search.TextBatch
    ) -> None:
        database = self._database
        run, writers = self._reader.build_run(database, number)
        if frames.REMOTE_WRITER_ID in writers:
            last_time = fetch_value(database, "SELECT last_time FROM run WHERE number = ?", number)
            writers.add(layout.make_lease(last_time))
        live_writers = [
            writer
            for writer in writers
            if writer in self._live_writers or layout.is_writer_alive(self._directory, writer)
        ]
        replace_rows(database, "open_run", [(number, writer) for writer in live_writers])
        if not (run and run.has_content):
            return
        run = attrs.evolve(run, has_live_writer=bool(live_writers))
        try:
            text = extract_search_text(run)
        except LogError, RecursionError:
            # The run has no transcript. Its root is listed, so that it can be found and erased.
            run = attrs.evolve(run, spans=tuple(span.replace(children=()) for span in run.spans))
            text = extract_span_text(run.spans, [], run.id)
        summary_batch.add_run(number, run)
        text_batch.add_text(number, text)
