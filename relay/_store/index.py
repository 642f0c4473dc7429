"""Gives any thread a usable index: it updates, repairs or replaces the file as needed."""

import contextlib
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from relay._atof.problems import LogError
from relay._store import erasure, layout
from relay._store.database import (
    Database,
    IndexLocation,
    MemoryIndex,
    check_integrity,
    connect,
    create_index,
    encode_list,
    fetch_column,
    is_corruption,
)
from relay._store.indexer import invalidate_segment, is_index_current, lock_index, update_index
from relay._store.reader import StaleSegmentError

_LOCK_TIMEOUT = 30.0
_MAX_ATTEMPTS = 5
# Checking a larger index at each opening would be noticeable.
_MAX_CHECKED_INDEX_BYTES = 2 << 20
# About 5 ms of SQLite's work.
_INSTRUCTIONS_PER_CHECK = 200_000

_should_interrupt: ContextVar[Callable[[], bool] | None] = ContextVar("interrupt", default=None)


class QueryInterruptedError(Exception):
    """The predicate of `interrupt_queries` returned True."""


@contextlib.contextmanager
def interrupt_queries(predicate: Callable[[], bool]) -> Iterator[None]:
    """Call `predicate` before and during each query of this thread, and stop if it is True."""
    outer_predicate = _should_interrupt.get() or bool
    with _should_interrupt.set(lambda: predicate() or outer_predicate()):
        yield


class StoreIndex:
    """The index of the store at `path`, or a copy in memory if it cannot be written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._location: IndexLocation = path / layout.INDEX_NAME
        self._update_lock = threading.RLock()
        self.refresh()
        self.run_query(lambda database: check_integrity(database, _MAX_CHECKED_INDEX_BYTES))

    def close(self) -> None:
        index, self._location = self._location, self.path / layout.INDEX_NAME
        if isinstance(index, MemoryIndex):
            index.close()

    def refresh(self) -> int:
        """Index what writers appended. Returns a number that changes whenever the contents do."""
        is_current = self.run_query(lambda database: is_index_current(self.path, database))
        if not is_current or erasure.has_pending_removal(self.path):
            self._update_index()
        return int(self.fetch_rows("SELECT generation FROM state")[0][0])

    def delete_runs(self, run_ids: Iterable[str]) -> int:
        """Erase the runs with their scores, and return how many there were.

        Writers discard any later event of these runs. If this is interrupted, the next process that
        opens the store completes it.
        """
        encoded_ids, run_count = encode_list(run_ids), 0

        def erase_selected_runs(index: IndexLocation) -> None:
            nonlocal run_count
            update_index(self.path, index)  # A run's id is in its summary.
            query = """SELECT (SELECT uuid FROM span WHERE span.run = summary.run) FROM summary
                WHERE id IN (SELECT value FROM json_each(?1))
                UNION SELECT uuid FROM span WHERE uuid IN (SELECT value FROM json_each(?1))
                AND run NOT IN (SELECT run FROM summary)"""
            with connect(index) as database:
                check_integrity(database)
                uuids = fetch_column(database, query, encoded_ids)
            if uuids:
                run_count = max(run_count, len(uuids))
                erasure.erase_runs(self.path, index, uuids)

        with self._update_lock, lock_index(self.path, 10 * _LOCK_TIMEOUT):
            self.close()
            try:
                erasure.run_removal(self.path, erase_selected_runs)
            except (OSError, sqlite3.DatabaseError) as error:
                raise LogError(f"{self.path}: cannot erase the runs: {error}") from None
        self.refresh()
        return run_count

    def fetch_rows(self, sql: str, *parameters: object) -> list[Any]:
        return self.run_query(lambda database: database.execute(sql, parameters).fetchall())

    def run_query[R](self, operation: Callable[[Database], R]) -> R:
        """Call `operation` in a read transaction, repairing the index if that fails."""
        if (should_interrupt := _should_interrupt.get()) and should_interrupt():
            raise QueryInterruptedError
        for attempt in range(_MAX_ATTEMPTS):
            try:
                with connect(self._location) as database:
                    if should_interrupt:
                        database.set_progress_handler(should_interrupt, _INSTRUCTIONS_PER_CHECK)
                    database.execute("BEGIN")
                    return operation(database)
            except (StaleSegmentError, sqlite3.DatabaseError) as error:
                if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
                    raise QueryInterruptedError from None
                if attempt == _MAX_ATTEMPTS - 1:
                    raise LogError(f"{self.path}: cannot repair the index: {error!r}") from error
                self._update_index(error, is_repeated=attempt > 0)
        raise AssertionError

    def _update_index(self, error: Exception | None = None, *, is_repeated: bool = False) -> None:
        """Update the index, and repair the cause of `error`, which a query raised."""
        with self._update_lock:
            if isinstance(index_path := self._location, Path):
                try:
                    with lock_index(self.path, _LOCK_TIMEOUT):
                        self._repair_index(error, is_repeated)
                        if erasure.has_pending_removal(self.path):
                            erasure.run_removal(self.path, lambda _: None)
                        update_index(self.path, index_path)
                    return
                except OSError, sqlite3.DatabaseError:
                    layout.check_store(self.path)
                    (memory_index := MemoryIndex()).copy_from(index_path)
                    self._location = memory_index
            try:
                self._repair_index(error, is_repeated)
                update_index(self.path, self._location)
            except sqlite3.DatabaseError as index_error:
                raise LogError(f"{self.path}: cannot write an index: {index_error}") from None

    def _repair_index(self, error: Exception | None, is_repeated: bool) -> None:
        if isinstance(error, StaleSegmentError):
            with contextlib.suppress(sqlite3.DatabaseError), connect(self._location) as database:
                invalidate_segment(database, error.args[0])
        # The first error may only mean that another process was creating the index.
        elif error and is_repeated and is_corruption(error):
            create_index(self._location)
