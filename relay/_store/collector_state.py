"""What a collector keeps about its transport. It is not in the index, which may be deleted."""

import contextlib
import errno
import os
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from relay._store.database import Database, fetch_value, is_disk_full
from relay._store.locks import FileLock
from relay._util.platform import open_file

#: How long a duplicate batch is detected, and an incomplete one is kept.
RETENTION_SECONDS = 24 * 3600

_SCHEMA_VERSION = 1
_BUSY_TIMEOUT = 60.0
# There is no write-ahead log, because it would keep the rows that erasure deletes.
_SCHEMA = f"""
BEGIN IMMEDIATE;
-- A row is added before its batch is written, and `is_stored` is set afterwards.
CREATE TABLE IF NOT EXISTS batch (id PRIMARY KEY, received, is_stored) WITHOUT ROWID;
-- The runs whose trajectories are out of date, by their keys in the batches' manifests.
CREATE TABLE IF NOT EXISTS pending_run (key PRIMARY KEY, changed, is_open) WITHOUT ROWID;
-- Chunks of incomplete batches that an earlier release acknowledged. Only migration adds rows.
-- Erasure keeps them, because a batch has many runs and cannot be decompressed without any chunk.
CREATE TABLE IF NOT EXISTS chunk (batch, number, body, received, PRIMARY KEY (batch, number));
PRAGMA user_version = {_SCHEMA_VERSION};
COMMIT;
"""


def list_shards(directory: Path) -> list[str]:
    """Return the name, such as ``1of2``, of each shard that has a state file in `directory`."""
    return [path.stem.removeprefix(".collector-") for path in directory.glob(".collector-*.db")]


def make_shard_lock(directory: Path, shard: str) -> FileLock:
    """Return the lock that the collector of `shard` holds, in every release."""
    return FileLock(directory / f".lock-{shard}")


@contextlib.contextmanager
def convert_sqlite_errors(path: Path) -> Iterator[None]:
    """Raise SQLite's errors as `OSError`, with `ENOSPC` if the disk may be full."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        error_number = errno.ENOSPC if is_disk_full(error) else errno.EIO
        raise OSError(error_number, str(error), str(path)) from None


class CollectorState:
    """The state file of one shard. Every change is on disk when its method returns."""

    def __init__(self, directory: Path, shard: str) -> None:
        self._path = directory / f".collector-{shard}.db"
        os.close(open_file(self._path, os.O_WRONLY | os.O_CREAT))  # SQLite would make it readable.
        with convert_sqlite_errors(self._path):
            self._database = database = sqlite3.connect(self._path, timeout=_BUSY_TIMEOUT)
            database.executescript("PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON")
            if (version := fetch_value(database, "PRAGMA user_version")) > _SCHEMA_VERSION:
                database.close()
                raise OSError(f"{self._path} was written by a later version of Relay")
            if not version:
                database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def is_stored(self, batch_id: str) -> bool:
        with self._begin_transaction() as database:
            return bool(fetch_value(database, "SELECT is_stored FROM batch WHERE id = ?", batch_id))

    def begin_batches(self, batch_ids: Collection[str]) -> dict[str, float]:
        """Record that the batches will be written. Returns the time of each earlier attempt."""
        with self._begin_transaction() as database:
            query, now = "SELECT id, received FROM batch WHERE id = ?", time.time()
            attempts = dict(row for id_ in batch_ids for row in database.execute(query, [id_]))
            rows = [(batch_id, now) for batch_id in batch_ids]
            database.executemany("INSERT OR IGNORE INTO batch VALUES (?, ?, 0)", rows)
        return attempts

    def commit_batches(self, batch_ids: Iterable[str], run_keys: Iterable[str]) -> None:
        """Record that the batches are in the store, and that these runs have changed."""
        now = time.time()
        batch_rows = [(batch_id,) for batch_id in batch_ids]
        with self._begin_transaction() as database:
            database.executemany(f"REPLACE INTO batch VALUES (?, {now}, 1)", batch_rows)
            database.executemany("DELETE FROM chunk WHERE batch = ?", batch_rows)
            run_rows = [(key, now) for key in run_keys]
            database.executemany("REPLACE INTO pending_run VALUES (?, ?, 0)", run_rows)

    def add_chunks(self, rows: Iterable[tuple[str, int, bytes]]) -> None:
        """Store each (batch id, chunk index, body)."""
        with self._begin_transaction() as database:
            database.executemany(f"REPLACE INTO chunk VALUES (?, ?, ?, {time.time()})", rows)

    def read_chunks(self, batch_id: str) -> dict[int, bytes]:
        with self._begin_transaction() as database:
            query = "SELECT number, body FROM chunk WHERE batch = ?"
            return dict(database.execute(query, [batch_id]))

    def list_due_runs(
        self, settle_seconds: float, abandon_seconds: float, limit: int
    ) -> dict[str, bool]:
        """Return whether each run that is due has had no event for `abandon_seconds`.

        A run that is not known to be open is due after `settle_seconds` without events.
        """
        query = """SELECT key, changed <= :abandoned FROM pending_run
            WHERE changed <= :abandoned OR changed <= :settled AND NOT is_open LIMIT :limit"""
        now = time.time()
        # With 0, every run is due even if the clock was set back.
        abandoned = now - abandon_seconds if abandon_seconds else float("inf")
        parameters = {"settled": now - settle_seconds, "abandoned": abandoned, "limit": limit}
        with self._begin_transaction() as database:
            return dict(database.execute(query, parameters))

    def update_runs(self, converted_keys: Iterable[str], open_keys: Iterable[str] = ()) -> None:
        with self._begin_transaction() as database:
            query = "DELETE FROM pending_run WHERE key = ?"
            database.executemany(query, [(key,) for key in converted_keys])
            query = "UPDATE pending_run SET is_open = 1 WHERE key = ?"
            database.executemany(query, [(key,) for key in open_keys])

    def delete_expired(self) -> int:
        """Delete the rows older than `RETENTION_SECONDS`, and return the number of chunks."""
        cutoff_time = [time.time() - RETENTION_SECONDS]
        with self._begin_transaction() as database:
            database.execute("DELETE FROM batch WHERE received < ?", cutoff_time)
            return database.execute("DELETE FROM chunk WHERE received < ?", cutoff_time).rowcount

    @contextlib.contextmanager
    def _begin_transaction(self) -> Iterator[Database]:
        with convert_sqlite_errors(self._path), self._database as database:
            yield database
