"""The schema of the index, and connections to it."""

import contextlib
import errno
import functools
import itertools
import math
import os
import sqlite3
import time
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import orjson

from relay._atof.text import SURROGATE
from relay._util.platform import open_file

IN_LIST = "IN (SELECT value FROM json_each(?))"

type Database = sqlite3.Connection
type IndexLocation = Path | MemoryIndex

#: Increase this when the schema or the meaning of any value changes. The index is then rebuilt.
_SCHEMA_VERSION = 13
_BUSY_TIMEOUT = 5.0
_ROWS_PER_STATEMENT = 500

# A column that is joined to a row id must be declared INTEGER, or SQLite cannot use its index.
_SCHEMA = """
-- `generation` changes whenever the contents do.
CREATE TABLE state (generation);
-- The size and the modification time of each segment when it was indexed.
CREATE TABLE segment (name PRIMARY KEY, size, mtime) WITHOUT ROWID;
CREATE TABLE frame (
    number INTEGER PRIMARY KEY, segment, offset, size, checksum, writer,
    line_count, content_size, damage
);
CREATE UNIQUE INDEX frame_by_offset ON frame (segment, offset);
-- Every event belongs to one of these. `group_key` is set for a run of unparented calls.
-- `open_count` is the number of scope starts minus the number of their ends.
CREATE TABLE run (
    number INTEGER PRIMARY KEY AUTOINCREMENT, key UNIQUE, group_key,
    first_time, last_time, span_count, open_count
);
CREATE INDEX run_by_group ON run (group_key, last_time) WHERE group_key IS NOT NULL;
CREATE INDEX run_by_age ON run (last_time);
-- `lines` is an array of the line numbers of the run's events in the frame.
CREATE TABLE location (
    run INTEGER, frame INTEGER, lines, content_size, PRIMARY KEY (run, frame)
) WITHOUT ROWID;
CREATE INDEX location_by_frame ON location (frame);
CREATE TABLE span (uuid PRIMARY KEY, run INTEGER, is_nested) WITHOUT ROWID;
CREATE INDEX span_by_run ON span (run);
-- The events of `run` must be assigned again when the span `uuid` is.
CREATE TABLE dependency (uuid, run INTEGER, PRIMARY KEY (uuid, run)) WITHOUT ROWID;
CREATE INDEX dependency_by_run ON dependency (run);
-- The runs whose summaries are out of date.
CREATE TABLE dirty_run (run INTEGER PRIMARY KEY);
-- The runs that have an open scope in a live writer.
CREATE TABLE open_run (run INTEGER, writer, PRIMARY KEY (run, writer)) WITHOUT ROWID;
CREATE TABLE summary (
    run INTEGER PRIMARY KEY, id, name, status, session_id, start, seconds, cost, tokens, failures,
    call_count, prompt_tokens, completion_tokens, unpriced_calls, is_trial
);
CREATE INDEX summary_of_trial ON summary (is_trial) WHERE is_trial = 1;
CREATE INDEX summary_by_id ON summary (id);
CREATE INDEX summary_by_status ON summary (status, start);
CREATE INDEX summary_by_session ON summary (session_id, start) WHERE session_id IS NOT NULL;
CREATE INDEX summary_by_start ON summary (start);
CREATE INDEX summary_by_seconds ON summary (seconds, start);
CREATE INDEX summary_by_cost ON summary (cost, start);
CREATE INDEX summary_by_tokens ON summary (tokens, start);
CREATE INDEX summary_by_failures ON summary (failures, start);
-- `version` is the `get_summary_version` of the process that wrote the row.
CREATE TABLE document (run INTEGER PRIMARY KEY, version, content);
CREATE INDEX document_by_version ON document (version);
-- `name` is `tag:KEY`, `score:NAME`, or `sort:KEY` for a member of `TEXT_SORT_KEYS`.
CREATE TABLE attribute (
    name, value, start, run INTEGER, PRIMARY KEY (name, value, start, run)
) WITHOUT ROWID;
"""
_SEARCH_SCHEMA = """
CREATE TABLE vocabulary (word PRIMARY KEY) WITHOUT ROWID;
CREATE VIRTUAL TABLE words USING fts5(
    text, content='', contentless_delete=1, detail=none, tokenize='ascii'
);
CREATE VIRTUAL TABLE trigrams USING fts5(
    text, content='', contentless_delete=1, detail=none, tokenize='trigram case_sensitive 1'
);
-- With the default of 1 MB, a transaction writes each token several times and then merges them.
INSERT INTO words (words, rank) VALUES ('hashsize', 16000000);
INSERT INTO trigrams (trigrams, rank) VALUES ('hashsize', 16000000);
"""


@functools.cache
def supports_search() -> bool:
    """Whether SQLite has FTS5 with deletion (3.43). Without it, a search reads every run."""
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        try:
            database.executescript(_SEARCH_SCHEMA)
        except sqlite3.OperationalError:
            return False
    return True


class InvalidIndexError(sqlite3.DatabaseError):
    """The index is missing, corrupt, or has another schema."""


class MemoryIndex:
    """An index that only this process sees, for a store whose own index cannot be written."""

    def __init__(self) -> None:
        self.uri = f"file:/relay-{os.urandom(8).hex()}?vfs=memdb"
        # The database exists for as long as any connection to it does.
        self._database = sqlite3.connect(
            self.uri, timeout=_BUSY_TIMEOUT, uri=True, check_same_thread=False
        )
        self._database.execute("PRAGMA temp_store = MEMORY")
        self.close = weakref.finalize(self, self._database.close)

    def copy_from(self, path: Path) -> None:
        """Copy the index at `path`, if it can be read."""
        # Without write access, SQLite opens a database in WAL mode only as immutable.
        for parameter in ("mode=ro", "mode=ro&immutable=1"):
            uri = f"{_format_uri(path)}?{parameter}"
            with (
                contextlib.suppress(sqlite3.DatabaseError),
                contextlib.closing(sqlite3.connect(uri, timeout=0, uri=True)) as source,
            ):
                source.execute("VACUUM INTO ?", [self.uri])
                return

    def remove_tables(self) -> None:
        self._database.setconfig(sqlite3.SQLITE_DBCONFIG_RESET_DATABASE, True)
        self._database.execute("VACUUM")
        self._database.setconfig(sqlite3.SQLITE_DBCONFIG_RESET_DATABASE, False)


def _format_uri(path: Path) -> str:
    """Return the URI of an absolute `path`. `Path.as_uri` would import an HTTP client and SSL."""
    return "file:///" + quote(os.fsencode(path.as_posix()), safe="/:").removeprefix("/")


def _open_database(index: IndexLocation) -> contextlib.closing[Database]:
    uri = f"{_format_uri(index)}?mode=rw" if isinstance(index, Path) else index.uri
    database = sqlite3.connect(uri, timeout=_BUSY_TIMEOUT, uri=True)
    if isinstance(index, MemoryIndex):
        database.execute("PRAGMA temp_store = MEMORY")
    return contextlib.closing(database)


@contextlib.contextmanager
def connect(index: IndexLocation) -> Iterator[Database]:
    """Open the index. A connection lasts for one operation, since the file may be replaced."""
    if isinstance(index, Path) and not index.exists():
        raise InvalidIndexError(f"{index} does not exist")
    with _open_database(index) as database:
        if fetch_value(database, "PRAGMA user_version") != _get_schema_version():
            raise InvalidIndexError("the index has another schema version")
        try:
            database.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")
            yield database
        except UnicodeDecodeError:  # SQLite's error message quotes the corrupt bytes.
            raise InvalidIndexError("the index is corrupt") from None


def measure_index(database: Database) -> int:
    query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    return int(fetch_value(database, query))


def check_integrity(database: Database, max_bytes: float = math.inf) -> None:
    """Raise `InvalidIndexError` if the index is corrupt. One above `max_bytes` is not checked."""
    is_checked = measure_index(database) <= max_bytes
    if is_checked and fetch_value(database, "PRAGMA integrity_check(1)") != "ok":
        raise InvalidIndexError("the index is corrupt")


def create_index(index: IndexLocation) -> None:
    """Replace `index` with an empty one. The caller must hold the index lock."""
    remove_index(index)
    if isinstance(index, Path):  # SQLite would let other users read the file.
        os.close(open_file(index, os.O_WRONLY | os.O_CREAT))
    with _open_database(index) as database:
        database.executescript(
            f"""PRAGMA synchronous = OFF; PRAGMA page_size = 2048; PRAGMA journal_mode = WAL;
            BEGIN; {_SCHEMA} {_SEARCH_SCHEMA * supports_search()}
            INSERT INTO state VALUES ({time.time_ns() // 1000});
            PRAGMA user_version = {_get_schema_version()}; COMMIT"""
        )


def remove_index(index: IndexLocation) -> None:
    if isinstance(index, MemoryIndex):
        index.remove_tables()
        return
    for suffix in ("", "-wal", "-shm", "-journal"):
        Path(f"{index}{suffix}").unlink(missing_ok=True)


def is_disk_full(error: Exception) -> bool:
    """Whether `error` may be for lack of space. SQLite reports a full quota as an I/O error."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)


def is_corruption(error: Exception) -> bool:
    """Whether `error` is about the contents of the index, and not about access to it."""
    if isinstance(error, sqlite3.ProgrammingError):
        return False
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
    codes = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CONSTRAINT
    return isinstance(error, sqlite3.DatabaseError) and code in (*codes, sqlite3.SQLITE_ERROR)


def fetch_value(database: Database, query: str, *parameters: object) -> Any:
    """Return the first column of the first row, or None if there is no row."""
    row = database.execute(query, parameters).fetchone()
    return row and row[0]


def fetch_column(database: Database, query: str, *parameters: object) -> list[Any]:
    return [row[0] for row in database.execute(query, parameters)]


def fetch_rows(database: Database, columns: str, source: str, *parameters: object) -> list[Any]:
    """Return the rows of ``SELECT columns FROM source`` in one step, in no particular order.

    Each step releases the GIL, which takes 5 ms to get back while another thread is busy.
    """
    query = f"SELECT json_group_array(json_array({columns})) FROM {source}"
    rows: list[Any] = orjson.loads(fetch_value(database, query, *parameters))
    return rows


def replace_rows(database: Database, table: str, rows: Iterable[tuple[object, ...]]) -> None:
    """Insert or replace `rows` in few steps, whereas ``executemany`` takes one for each."""
    for batch in itertools.batched(rows, _ROWS_PER_STATEMENT, strict=False):
        placeholders = ", ".join([f"({', '.join('?' * len(batch[0]))})"] * len(batch))
        values = [value for row in batch for value in row]
        database.execute(f"REPLACE INTO {table} VALUES {placeholders}", values)


def to_sql_value(value: object) -> object:
    """Return `value`, or a substitute if SQLite cannot bind it."""
    if type(value) is str and not value.isascii() and SURROGATE.search(value):
        return value.encode(errors="surrogatepass")  # A blob, which equals no stored text.
    return float(value) if type(value) is int and abs(value) >= 1 << 63 else value


def encode_list(values: Iterable[object]) -> str:
    """Encode `values` as one parameter, for ``json_each``."""
    return orjson.dumps(list(values)).decode()


def commit_changes(database: Database) -> None:
    database.execute("UPDATE state SET generation = generation + 1")
    database.commit()


def _get_schema_version() -> int:
    return 2 * _SCHEMA_VERSION + supports_search()
