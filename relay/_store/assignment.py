"""Assigns events to runs incrementally, whatever their order and their segments.

The rules are those of `RunAssigner`, but its state is in the index. A run that was assigned without
knowing an ancestor is dissolved when that ancestor arrives, and its events are assigned again.
"""

from array import array
from collections.abc import Collection, Iterable
from typing import NamedTuple

import attrs

from relay._atof.constants import CALL_CATEGORIES, LOSS_MARK, OUTSIDE, ROOT, Json
from relay._runs.annotations import get_score_target, is_score
from relay._runs.losses import is_loss, parse_loss
from relay._spans import run_assignment
from relay._spans.run_assignment import IDLE_TIMEOUT_MICROS, RunAssignment, assign_run
from relay._store.database import (
    IN_LIST,
    Database,
    encode_list,
    fetch_column,
    fetch_rows,
    fetch_value,
    replace_rows,
)
from relay._store.parsing import parse_event
from relay._store.reader import EventReader
from relay._store.summaries import remove_summaries


class Entry(NamedTuple):
    """An event without its payload, and its location."""

    record: Json
    micros: int
    frame: int
    line_number: int
    size: int


@attrs.define
class _RunState:
    """A row of the table ``run``."""

    number: int
    key: str
    group_key: str | None
    first_time: int
    last_time: int
    span_count: int
    open_count: int


def make_entry(line: bytes, frame: int, line_number: int) -> Entry | None:
    if not (event := parse_event(line)):
        return None
    event[0].pop("data", None)
    return Entry(*event, frame, line_number, len(line))


def assign_entries(
    database: Database, reader: EventReader, entries: list[Entry], stale_runs: Iterable[int] = ()
) -> None:
    """Assign `entries`, and the events of `stale_runs` again. Mark the changed runs as dirty."""
    stale_runs, checked_count = set(stale_runs), 0
    while entries or stale_runs:
        uuids = encode_list(
            entry.record["uuid"]
            for entry in entries[checked_count:]
            if entry.record.get("scope_category") != "end"
        )
        checked_count = len(entries)
        query = "SELECT run FROM dependency WHERE uuid IN (SELECT value FROM json_each(?))"
        stale_runs.update(fetch_column(database, query, uuids))
        if not stale_runs:
            stale_runs = _BatchAssigner(database, entries).assign_all()
            entries, checked_count = [], 0
        for run in stale_runs:
            for frame, line_number, line in reader.iter_events(database, run):
                entries += filter(None, [make_entry(line, frame.number, line_number)])
        if stale_runs:
            remove_run_rows(database, stale_runs)
        stale_runs = set()


def remove_run_rows(database: Database, runs: Collection[int]) -> None:
    """Remove every row about `runs` from the index."""
    numbers = encode_list(runs)
    remove_summaries(database, runs)
    for table in ("location", "span", "dependency", "dirty_run"):
        database.execute(f"DELETE FROM {table} WHERE run {IN_LIST}", [numbers])
    database.execute(f"DELETE FROM run WHERE number {IN_LIST}", [numbers])


class _BatchAssigner:
    def __init__(self, database: Database, entries: list[Entry]) -> None:
        self._database = database
        self._entries = sorted(entries, key=lambda entry: entry.micros)
        self._assignments: dict[object, RunAssignment | None] = {None: None}
        self._runs: dict[str, _RunState] = {}
        self._new_spans: list[tuple[str, int, bool]] = []
        self._merged_runs: set[int] = set()
        # The event that determines each span's run, which is its start if there is one.
        self._unassigned: dict[object, Entry] = {}
        for entry in self._entries:
            uuid = entry.record["uuid"]
            if uuid not in self._unassigned or entry.record.get("scope_category") == "start":
                self._unassigned[uuid] = entry
        self._dependencies: list[tuple[str, int]] = []
        query = "SELECT seq FROM sqlite_sequence WHERE name = 'run'"
        self._last_stored_number = self._last_number = fetch_value(database, query) or 0
        # One query finds the spans that the batch refers to, and another the runs of those keys.
        uuids = {_get_parent_uuid(entry.record) for entry in self._unassigned.values()}
        self._assignments |= dict.fromkeys(queried_uuids := {*uuids, *self._unassigned})
        uuid_list = encode_list(queried_uuids)
        source = f"span JOIN run ON number = run WHERE uuid {IN_LIST}"
        for uuid, key, is_nested in fetch_rows(database, "uuid, key, is_nested", source, uuid_list):
            self._assignments[uuid] = key, bool(is_nested)
        stored_keys = fetch_rows(database, "key", f"run WHERE key {IN_LIST}", uuid_list)
        self._absent_keys = queried_uuids - {key for (key,) in stored_keys}

    def assign_all(self) -> set[int]:
        """Store the assignments, and return the runs that must be merged into earlier ones."""
        locations: dict[tuple[int, int], list[Entry]] = {}
        for entry in self._entries:
            run = self._get_run(self._resolve_span(entry.record["uuid"])[0], entry.micros)
            locations.setdefault((run.number, entry.frame), []).append(entry)
            phase = entry.record.get("scope_category")
            run.open_count += (phase == "start") - (phase == "end")
            if not (is_score(entry.record) or run.group_key == LOSS_MARK):
                run.first_time = min(run.first_time, entry.micros)
                run.last_time = max(run.last_time, entry.micros)
        database, location_rows = self._database, []
        for (number, frame), entries in locations.items():
            line_numbers = array("I", sorted(entry.line_number for entry in entries))
            size = sum(entry.size for entry in entries)
            query = "SELECT lines, content_size FROM location WHERE run = ? AND frame = ?"
            is_stored = number <= self._last_stored_number
            if is_stored and (row := database.execute(query, (number, frame)).fetchone()):
                line_numbers = array("I", sorted(array("I", row[0]) + line_numbers))
                size += row[1]
            location_rows.append((number, frame, line_numbers.tobytes(), size))
        replace_rows(database, "location", location_rows)
        replace_rows(database, "dirty_run", {(number,) for number, _ in locations})
        replace_rows(database, "span", self._new_spans)
        replace_rows(database, "dependency", self._dependencies)
        self._save_runs(self._runs.values())
        return self._merged_runs

    def _resolve_span(self, uuid: str) -> RunAssignment:
        """Return the assignment of a span in this batch, assigning its ancestors first."""
        ancestry: list[Entry] = []
        ancestor: object = uuid
        while not self._assignments[ancestor] and (entry := self._unassigned.pop(ancestor, None)):
            ancestry.append(entry)
            ancestor = _get_parent_uuid(entry.record)
        for entry in reversed(ancestry):
            self._assign_span(entry.record, entry.micros)
        assignment = self._assignments[uuid]
        assert assignment
        return assignment

    def _assign_span(self, record: Json, micros: int) -> None:
        uuid, phase = record["uuid"], record.get("scope_category")
        parent_uuid, metadata = _get_parent_uuid(record), record.get("metadata") or {}
        category = record.get("category") if phase else None
        parent = known_parent = self._assignments[parent_uuid]
        root_id = metadata[ROOT] if type(metadata.get(ROOT)) is str else None
        if is_loss(record):
            loss = parse_loss(record, micros)
            run = self._get_run(uuid, loss.since)
            run.group_key, run.last_time, parent = LOSS_MARK, loss.until, None
        elif is_score(record):
            parent = parent or (root_id or parent_uuid or uuid, True)
        elif parent is None:
            if parent_uuid and root_id:
                parent = root_id, root_id != uuid and OUTSIDE not in metadata
            elif category in CALL_CATEGORIES or not phase:
                group_key = encode_list([parent_uuid, str(metadata.get("session_id") or "")])
                parent = self._get_unparented_run(group_key, uuid, micros), False
        elif (
            parent == (parent_uuid, False)
            and category != "agent"
            and self._get_run(parent[0], micros).span_count >= run_assignment.MAX_SPANS_PER_RUN
        ):
            parent = self._get_unparented_run(encode_list([parent_uuid]), uuid, micros), False
        key, is_nested = self._assignments[uuid] = assign_run(parent, uuid, category)
        run = self._get_run(key, micros)
        run.span_count += parent == (key, False) and not is_score(record)
        run.open_count += phase == "end"  # Its start is missing.
        self._new_spans.append((uuid, run.number, is_nested))
        dependencies = [uuid] if phase == "end" else []
        if parent_uuid and not (known_parent and known_parent[0] == key):
            dependencies.append(parent_uuid)
        self._dependencies += ((dependency, run.number) for dependency in dependencies)

    def _get_unparented_run(self, group_key: str, uuid: str, micros: int) -> str:
        """Return the key of the group's run that is active at `micros`, creating it if needed."""
        self._save_runs(run for run in self._runs.values() if run.group_key == group_key)
        keys = fetch_column(
            self._database,
            "SELECT key FROM run WHERE group_key = ? AND last_time >= ? AND first_time <= ? "
            "AND span_count < ? ORDER BY first_time",
            group_key,
            micros - IDLE_TIMEOUT_MICROS,
            micros + IDLE_TIMEOUT_MICROS,
            run_assignment.MAX_SPANS_PER_RUN,
        )
        run, *later_runs = (self._get_run(key, micros) for key in keys or [uuid])
        self._merged_runs.update(later_run.number for later_run in later_runs)
        run.group_key = group_key
        run.first_time, run.last_time = min(run.first_time, micros), max(run.last_time, micros)
        return run.key

    def _get_run(self, key: str, micros: int) -> _RunState:
        if key not in self._runs:
            query = "SELECT * FROM run WHERE key = ?"
            row = key not in self._absent_keys and self._database.execute(query, [key]).fetchone()
            if not row:
                self._last_number += 1
                row = self._last_number, key, None, micros, micros, 0, 0
            self._runs[key] = _RunState(*row)
        return self._runs[key]

    def _save_runs(self, runs: Iterable[_RunState]) -> None:
        replace_rows(self._database, "run", (attrs.astuple(run, recurse=False) for run in runs))


def _get_parent_uuid(record: Json) -> str | None:
    uuid = get_score_target(record) if is_score(record) else record.get("parent_uuid")
    return uuid if type(uuid) is str else None
