"""Removes runs from the segments and the index. Every caller must hold the index lock.

The hashes of the runs' spans are first written to a journal, so an interrupted removal is completed
by the next process that opens the store. Each segment is replaced atomically.
"""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from relay._store import layout
from relay._store.database import (
    IN_LIST,
    Database,
    IndexLocation,
    MemoryIndex,
    connect,
    encode_list,
    fetch_column,
    fetch_rows,
    fetch_value,
    is_corruption,
    is_disk_full,
    measure_index,
    remove_index,
)
from relay._store.indexer import update_index
from relay._store.reader import StaleSegmentError
from relay._store.search import purge_text
from relay._store.tombstones import TOMBSTONES_NAME, add_hashes, hash_span, read_hashes
lazy from relay._store.collector_files import remove_collected_runs
lazy from relay._store.rewriting import TEMPORARY_NAME, lock_segment, remove_runs

# The journals of `erase_runs` and of retention.
_ERASURE_JOURNAL, _EXPIRY_JOURNAL = "erasing.bin", "expiring.bin"
# Retention removes runs until the store is this fraction of `max_bytes`, so that it runs rarely.
_TARGET_FRACTION = 0.9
_MAX_RETENTION_PASSES = 5
_EMPTY_INDEX_BYTES = 88_000
_REWRITTEN_BYTES_PER_SECOND = 1_000_000


def has_pending_removal(directory: Path) -> bool:
    return any((directory / name).exists() for name in (_ERASURE_JOURNAL, _EXPIRY_JOURNAL))


def run_removal(directory: Path, remove: Callable[[IndexLocation], object]) -> None:
    """Locate every run, complete any interrupted removal, and then call `remove` with the index.

    If the disk is full, this deletes the index to free space, and works from one in memory.
    """
    index_path = directory / layout.INDEX_NAME
    try:
        run_with_repair(directory, index_path, remove)
    except (OSError, sqlite3.DatabaseError) as error:
        if not is_disk_full(error):
            raise
        with contextlib.closing(MemoryIndex()) as index:
            # Writers compete for the free space, so it is freed only when it is needed.
            update_index(directory, index, summarize_all=False)
            remove_index(index_path)
            run_with_repair(directory, index, remove)


def run_with_repair(
    directory: Path, index: IndexLocation, operation: Callable[[IndexLocation], object]
) -> None:
    """Complete any interrupted removal and call `operation`, again if the index was corrupt."""
    for is_last_attempt in (False, True):
        update_index(directory, index, summarize_all=False)
        try:
            _resume_removal(directory, index)
            operation(index)
            return
        except (StaleSegmentError, sqlite3.DatabaseError) as error:
            if is_last_attempt or not (type(error) is StaleSegmentError or is_corruption(error)):
                raise
            remove_index(index)


def _resume_removal(directory: Path, index: IndexLocation) -> None:
    """Complete the removal that a killed process left. The index must be up to date."""
    (directory / TEMPORARY_NAME).unlink(missing_ok=True)
    for journal_name in (_ERASURE_JOURNAL, _EXPIRY_JOURNAL):
        if (directory / journal_name).exists():
            hashes = {span_hash & ~1 for span_hash in read_hashes(directory / journal_name)}
            with connect(index) as database:
                rows = database.execute("SELECT uuid FROM span")
                uuids = {uuid for (uuid,) in rows if hash_span(uuid, False) in hashes}
            if journal_name == _ERASURE_JOURNAL:
                erase_runs(directory, index, uuids)
            else:
                _expire_runs(directory, index, uuids)


def erase_runs(directory: Path, index: IndexLocation, span_uuids: Iterable[str]) -> None:
    """Erase the runs that have these spans, and make writers discard their later events."""
    erased_spans = dict.fromkeys(span_uuids, False)
    is_first_pass = True
    # A live writer may add spans to the runs until it has seen the tombstones of their parents.
    while True:
        with connect(index) as database:
            runs, spans = _find_runs(database, erased_spans)
        if not is_first_pass and spans.keys() <= erased_spans.keys():
            break
        erased_spans, is_first_pass = erased_spans | spans, False
        for name in (_ERASURE_JOURNAL, TOMBSTONES_NAME):
            add_hashes(directory / name, (hash_span(*span) for span in spans.items()))
        for name in layout.list_segments(directory):
            with lock_segment(directory, name):
                pass  # Any append that began before the tombstones were written has now ended.
        update_index(directory, index, summarize_all=False)
    with connect(index) as database:
        # A torn or invalid line cannot be attributed to a run, so it is erased too.
        damaged = fetch_column(database, "SELECT DISTINCT segment FROM frame WHERE damage")
        remove_collected_runs(directory, set(erased_spans), is_erasing=True)
        remove_runs(directory, database, runs, damaged)
        is_purged = _compact_index(database)
    if not is_purged:
        remove_index(index)
    (directory / _ERASURE_JOURNAL).unlink()
    update_index(directory, index, summarize_all=False)


def enforce_limits(
    directory: Path, index: IndexLocation, max_bytes: int | None, max_age: float | None
) -> None:
    """Remove the oldest runs that have no open scope in a live writer."""
    inactive_runs = "FROM run WHERE number NOT IN (SELECT run FROM open_run)"
    first_span = "(SELECT uuid FROM span WHERE span.run = number)"
    if max_age is not None:
        with connect(index) as database:
            query = f"SELECT {first_span} {inactive_runs} AND last_time < ?"
            expiry_time = time.time() - max_age
            # A removal rewrites the index, so in a large store each one waits for more runs.
            delay = measure_index(database) // _REWRITTEN_BYTES_PER_SECOND
            is_due = fetch_value(database, query, (expiry_time - delay) * 1e6)
            uuids = fetch_column(database, query, expiry_time * 1e6) if is_due else []
        if uuids:
            _expire_runs(directory, index, uuids)
    # Several passes correct the estimate, but a fast writer must not keep the index locked.
    for _ in range(_MAX_RETENTION_PASSES):
        if max_bytes is None or (size := _measure_store(directory, index)) <= max_bytes:
            break
        excess_bytes, uuids = size - _TARGET_FRACTION * max_bytes, []
        with connect(index) as database:
            run_count = fetch_value(database, "SELECT count(*) FROM run") or 1
            index_share = max(measure_index(database) - _EMPTY_INDEX_BYTES, 0) / run_count
            index_share += layout.measure_trajectories(directory) / run_count
            columns = f"""last_time, number, {first_span}, (
                SELECT total(1.0 * size * location.content_size / frame.content_size)
                FROM location JOIN frame ON frame.number = frame WHERE location.run = run.number
            )"""
            # Each run frees at least its share of the index, which bounds the number of rows.
            row_limit = int(excess_bytes / max(index_share, 1)) + 1
            source = f"(SELECT * {inactive_runs} ORDER BY last_time LIMIT ?) AS run"
            for *_, uuid, segment_share in sorted(fetch_rows(database, columns, source, row_limit)):
                uuids.append(uuid)
                if (excess_bytes := excess_bytes - segment_share - index_share) <= 0:
                    break
        if not any(uuids):
            break
        _expire_runs(directory, index, uuids)


def _measure_store(directory: Path, index: IndexLocation) -> int:
    """Return the size that the store has with its index on disk."""
    with connect(index) as database:
        index_size = measure_index(database) if isinstance(index, MemoryIndex) else 0
    return layout.measure_size(directory) + index_size


def _expire_runs(directory: Path, index: IndexLocation, span_uuids: Iterable[str]) -> None:
    with connect(index) as database:
        runs, spans = _find_runs(database, span_uuids)
        add_hashes(directory / _EXPIRY_JOURNAL, (hash_span(*span) for span in spans.items()))
        remove_collected_runs(directory, set(spans), is_erasing=False)
        remove_runs(directory, database, runs, [])
        _compact_index(database)
    (directory / _EXPIRY_JOURNAL).unlink()
    update_index(directory, index, summarize_all=False)


def _find_runs(database: Database, span_uuids: Iterable[str]) -> tuple[list[int], dict[str, bool]]:
    """Return the runs that have these spans, and the `is_nested` of each of their spans."""
    rows = fetch_rows(database, "run", f"span WHERE uuid {IN_LIST}", encode_list(span_uuids))
    numbers = encode_list(runs := sorted({run for (run,) in rows}))
    # A run's key is not among its spans if it was imported, or its root was recorded elsewhere.
    keys = fetch_rows(database, "key, 1", f"run WHERE number {IN_LIST}", numbers)
    spans = fetch_rows(database, "uuid, is_nested", f"span WHERE run {IN_LIST}", numbers)
    return runs, dict(keys + spans)


def _compact_index(database: Database) -> bool:
    """Rewrite the index without deleted content. Returns False if a reader kept the old pages."""
    purge_text(database)
    database.executescript("VACUUM")
    return not fetch_value(database, "PRAGMA wal_checkpoint(TRUNCATE)")
