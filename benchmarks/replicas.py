"""Makes a large store from a small one, by replicating its index rows with new ids and times.

Every table that the UI queries gets its real size, including the full-text index. Each replica's
segments are hard links, and its frames have their own rows, so no replica is served from another's
cached frames. Three things differ from a recorded store: the vocabulary is that of the original
runs, each text occurs once in each replica, and the table `span`, which only indexing reads, is not
replicated. The result is fit only for measuring queries.
"""

import contextlib
import itertools
import sqlite3
from concurrent.futures import ThreadPoolExecutor

from relay._runs.search import extract_search_text
from relay._store.database import _SEARCH_SCHEMA
from relay._store.directory import StoreDirectory
from relay._store.search import TextBatch

_REPLICA_INTERVAL_MICROS = 3600 * 1_000_000


def _get_expressions(table, run_count, frame_count):
    """Return the SQL for each column that differs in the replica number `?1`."""
    run, time_offset = f"?1 * {run_count}", f"?1 * {_REPLICA_INTERVAL_MICROS}"
    frame = f"?1 * {frame_count}"
    summary = {"run": f"run + {run}", "start": f"start + {time_offset}"}
    return {
        "segment": {"name": "?1 || '-' || name"},
        "frame": {"number": f"number + {frame}", "segment": "?1 || '-' || segment"},
        "run": {"number": f"number + {run}", "key": "printf('%08x', ?1) || substr(key, 9)"}
        | {name: f"{name} + {time_offset}" for name in ("first_time", "last_time")},
        "location": {"run": f"run + {run}", "frame": f"frame + {frame}"},
        "summary": summary | {"id": "printf('%08x', ?1) || substr(id, 9)"},
        "document": summary,
        "attribute": summary,
    }[table]


def _collect_tokens(directory, run_numbers):
    """Return the rows of each full-text table, which does not store them."""
    batch = TextBatch()
    with StoreDirectory(directory) as store:
        for run in store.read_runs():
            batch.add_text(run_numbers[run.id], extract_search_text(run))
    return {"words": batch._word_rows, "trigrams": batch._trigram_rows}


def _build_search_index(path, rows_by_table, factor):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript(f"PRAGMA journal_mode = OFF; {_SEARCH_SCHEMA}")
        for table, rows in rows_by_table.items():
            database.execute(f"CREATE TEMP TABLE original_{table} (run INTEGER PRIMARY KEY, text)")
            database.executemany(f"INSERT INTO original_{table} VALUES (?, ?)", rows)
            source = f"SELECT run + ? * {len(rows)}, text FROM original_{table}"
            sql = f"INSERT INTO {table} (rowid, text) {source}"
            database.executemany(sql, [(number,) for number in range(factor)])


def _replicate_rows(database, factor):
    counts = [
        database.execute(f"SELECT max(number) FROM {table}").fetchone()[0]
        for table in ("run", "frame")
    ]
    for table in ("segment", "frame", "run", "location", "summary", "document", "attribute"):
        expressions = _get_expressions(table, *counts)
        cursor = database.execute(f"SELECT * FROM {table} LIMIT 0")
        columns = ", ".join(expressions.get(name, name) for name, *_ in cursor.description)
        database.execute(f"CREATE TEMP TABLE original_{table} AS SELECT * FROM {table}")
        sql = f"INSERT INTO {table} SELECT {columns} FROM original_{table}"
        database.executemany(sql, [(number,) for number in range(1, factor)])


def replicate_runs(directory, factor):
    """Multiply the number of runs in the store at `directory` by `factor`."""
    search_path = directory / "search.sqlite"
    with (
        contextlib.closing(sqlite3.connect(directory / "index.sqlite")) as database,
        ThreadPoolExecutor() as executor,
    ):
        run_numbers = dict(database.execute("SELECT id, run FROM summary"))
        rows = _collect_tokens(directory, run_numbers)
        # The full-text index takes half of the time, so another thread builds it in its own file.
        future = executor.submit(_build_search_index, search_path, rows, factor)
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -1000000")
        database.execute("PRAGMA synchronous = OFF")
        _replicate_rows(database, factor)
        future.result()
        database.commit()
        database.execute("ATTACH ? AS search", [str(search_path)])
        for name, suffix in itertools.product(rows, ("data", "idx", "docsize")):
            database.execute(f"DELETE FROM {name}_{suffix}")
            database.execute(f"INSERT INTO {name}_{suffix} SELECT * FROM search.{name}_{suffix}")
        database.executescript("DETACH search; PRAGMA journal_mode = WAL")
    search_path.unlink()
    for path, number in itertools.product(directory.glob("*.zst"), range(1, factor)):
        path.with_name(f"{number}-{path.name}").hardlink_to(path)
