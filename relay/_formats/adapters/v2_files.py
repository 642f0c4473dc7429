"""Splits an ATIF v2 file, of events or of trajectories, into the records of each run."""

import contextlib
import sqlite3
from collections import Counter
from collections.abc import Iterator

import atif
import orjson

from relay._atof.constants import Json
from relay._formats.adapters.records import RecordReader
from relay._formats.atif.v2.overflow import restore_records
from relay._util.dicts import ensure_dict, get_nonempty_string

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE record (trajectory_id, session_id, line_number, line);
CREATE INDEX record_by_owner ON record (trajectory_id, session_id);
CREATE TABLE trajectory (id UNIQUE, parent_id);
CREATE INDEX trajectory_by_parent ON trajectory (parent_id);
"""
_ADD_TRAJECTORY = """INSERT INTO trajectory VALUES (?, ?)
    ON CONFLICT DO UPDATE SET parent_id = coalesce(excluded.parent_id, parent_id)"""
# A trajectory that no root precedes is in a cycle of parents, so the second query selects any.
_ROOT_QUERIES = (
    """SELECT rowid, id FROM trajectory AS child WHERE rowid > ? AND NOT EXISTS
        (SELECT 1 FROM trajectory WHERE id = child.parent_id) ORDER BY rowid LIMIT 1""",
    "SELECT rowid, id FROM trajectory WHERE rowid > ? ORDER BY rowid LIMIT 1",
)
_TREE = """WITH RECURSIVE tree(id) AS (
    VALUES (?) UNION SELECT trajectory.id FROM trajectory JOIN tree ON parent_id = tree.id) """
_SELECT_RECORDS = """SELECT line_number, line FROM record WHERE trajectory_id IN tree
    OR trajectory_id IS NULL
        AND session_id IN (SELECT session_id FROM record WHERE trajectory_id IN tree)
    ORDER BY rowid"""


def iter_record_groups(reader: RecordReader) -> Iterator[list[Json]]:
    """Yield the consolidated records of each root trajectory, its descendants and its sessions."""
    # Records may be in any order. A temporary database keeps only one run's in memory.
    with contextlib.closing(sqlite3.connect("")) as database:
        database.executescript(_SCHEMA)
        # The file's own fields, such as `create_time`, are kept with its first run.
        meta_records: list[Json] = []
        for line_number, record in reader.iter_objects():
            if record.get("type") != "meta":
                _add_record(database, reader, line_number, record)
                continue
            version = str(ensure_dict(record.get("meta")).get("schema_version", "ATIF-v2.0"))
            if not version.startswith("ATIF-v2."):
                message = f"{version[:20]} is not supported; Relay reads ATIF v1 and v2"
                reader.report_problem(line_number, message)
                return
            meta_records = meta_records or [
                {"type": "meta", "meta": ensure_dict(record.get("meta"))}
            ]
        for query in _ROOT_QUERIES:
            row_id = 0
            while row := database.execute(query, [row_id]).fetchone():
                row_id, root_id = row
                lines = database.execute(_TREE + _SELECT_RECORDS, [root_id]).fetchall()
                database.execute(_TREE + "DELETE FROM trajectory WHERE id IN tree", [root_id])
                yield meta_records + _parse_records(reader, lines)
                meta_records = []


def _add_record(
    database: sqlite3.Connection, reader: RecordReader, line_number: int, record: Json
) -> None:
    kind = record.get("type")
    body = ensure_dict(record.get("event")) if kind == "event" else record
    trajectory_id = get_nonempty_string(record.get("trajectory_id"))
    session_id = get_nonempty_string(record.get("session_id"))
    if trajectory_id:
        parent_id = ensure_dict(body.get("trajectory")).get("parent_trajectory_id")
        database.execute(_ADD_TRAJECTORY, [trajectory_id, get_nonempty_string(parent_id)])
    elif kind == "extension" and not session_id:
        # It may continue the previous record, so it is stored with that record's run.
        query = "SELECT trajectory_id, session_id FROM record ORDER BY rowid DESC LIMIT 1"
        trajectory_id, session_id = database.execute(query).fetchone() or (None, None)
    elif kind == "session":
        # Concatenated files repeat it, and each run of the session would read every copy.
        query = "DELETE FROM record WHERE trajectory_id IS NULL AND session_id = ?"
        database.execute(query, [session_id])
    elif type(kind) is not str or body.keys() & {"trajectory", "step", "action"}:
        reader.report_problem(line_number, "invalid ATIF v2 record: no type or trajectory_id")
        return
    values = trajectory_id, session_id, line_number, orjson.dumps(record)
    database.execute("INSERT INTO record VALUES (?, ?, ?, ?)", values)


def _parse_records(reader: RecordReader, lines: list[tuple[int, bytes]]) -> list[Json]:
    parsed = [record for entry in lines if (record := reader.parse_record(*entry))]
    if events := [record for record in parsed if record.type == "event"]:
        extensions = (record for record in parsed if record.type == "extension")
        return reader.consolidate_events(events) + [record.to_json_dict() for record in extensions]
    # The last copy of a repeated record is used, so concatenated files give each run once.
    records = {
        (record["type"], record.get("trajectory_id"), _get_record_key(record, index)): record
        for index, record in enumerate(
            restore_records(orjson.loads(atif.dump_record(record)) for record in parsed)
        )
    }
    headers = {key[1]: record for key, record in records.items() if key[0] == "trajectory"}
    step_counts = Counter(key[1] for key in records if key[0] == "step")
    for trajectory_id, header in headers.items():
        step_count = step_counts.pop(trajectory_id, 0)
        if step_count < (expected_count := header["trajectory"].get("step_count") or 0):
            message = f"step_count is {expected_count}, but the file has {step_count} steps"
            reader.report_problem(header["trajectory_id"], message)
    for trajectory_id in step_counts:
        reader.report_problem(str(trajectory_id), "the steps have no valid trajectory record")
    return [record for key, record in records.items() if key[1] not in step_counts]


def _get_record_key(record: Json, index: int) -> int | None:
    if record["type"] == "step":
        return int(record["step"]["step_id"])
    return None if record["type"] == "trajectory" else index
