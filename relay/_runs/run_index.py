"""Indexes each event's run in a first pass over logs, so that the second can free runs early."""

import contextlib
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any
lazy import sqlite3

import orjson

from relay._atof.constants import CALL_CATEGORIES, OUTSIDE, ROOT, Json
from relay._atof.text import encode_json
from relay._runs.annotations import RunAnnotations
from relay._spans.run_assignment import IDLE_TIMEOUT_MICROS, RunAssigner

#: An event's position among the lines of all the logs, the event, its time, and its line.
type Entry = tuple[int, Json, int, bytes]

NO_RUN = -1


class RunIndex:
    """Maps each event to its run, in 4 bytes per event and about 100 bytes per run."""

    def __init__(self) -> None:
        #: The number of the run of the event at each position.
        self.run_numbers = array("i")
        self.run_keys: list[str] = []
        #: For each run: when it started, the position of its last event, and its size in bytes.
        self.start_times, self.last_positions, self.byte_sizes = array("q"), array("q"), array("q")
        self._numbers_by_key: dict[str, int] = {}

    def assign_event(self, position: int, key: str, micros: int, size: int) -> None:
        run_number = self._numbers_by_key.get(key)
        if run_number is None:
            run_number = self._numbers_by_key[key] = len(self.run_keys)
            self.run_keys.append(key)
            self.start_times.append(micros)
            self.last_positions.append(position)
            self.byte_sizes.append(size)
        else:
            self.byte_sizes[run_number] += size
            if position > self.last_positions[run_number]:
                self.last_positions[run_number] = position
        run_numbers = self.run_numbers
        if position == len(run_numbers):
            run_numbers.append(run_number)
        else:
            run_numbers.extend([NO_RUN] * (position + 1 - len(run_numbers)))
            run_numbers[position] = run_number

    def is_assigned(self, position: int) -> bool:
        return position < len(self.run_numbers) and self.run_numbers[position] != NO_RUN

    def sort_by_start(self) -> list[int]:
        """Return the run numbers, sorted by start time."""
        return sorted(range(len(self.run_keys)), key=self.start_times.__getitem__)

    def compute_peak_bytes(self, run_order: list[int]) -> int:
        """Return the peak bytes that a pass in `run_order` buffers, excluding the largest run."""
        runs_by_first_event: dict[int, None] = dict.fromkeys(self.run_numbers)
        runs_by_first_event.pop(NO_RUN, None)
        if not runs_by_first_event:
            return 0
        largest_run = max(runs_by_first_event, key=self.byte_sizes.__getitem__)
        # A run is buffered from its first event until it and all earlier runs are complete.
        last_positions = map(self.last_positions.__getitem__, run_order)
        releases = zip(run_order, itertools.accumulate(last_positions, max), strict=True)
        run_number, release_position = next(releases)
        buffered_bytes = peak_bytes = position = 0
        for started_run in runs_by_first_event:
            position = self.run_numbers.index(started_run, position)
            while release_position < position:
                buffered_bytes -= self.byte_sizes[run_number] * (run_number != largest_run)
                run_number, release_position = next(releases)
            buffered_bytes += self.byte_sizes[started_run] * (started_run != largest_run)
            peak_bytes = max(peak_bytes, buffered_bytes)
        return peak_bytes


def build_run_index(
    read_entries: Callable[[], Iterable[Entry]], annotations: RunAnnotations
) -> RunIndex:
    """Index the events from `read_entries`, which may be called twice and may omit payloads."""
    run_index = _index_sequentially(read_entries(), annotations)
    return run_index or _index_by_tree(read_entries(), annotations)


def _index_sequentially(entries: Iterable[Entry], annotations: RunAnnotations) -> RunIndex | None:
    """Index a log in one pass. Returns None if earlier events do not determine an event's run."""
    run_index, assigner = RunIndex(), RunAssigner()
    agent_keys: set[str] = set()
    is_open, latest_micros = assigner.open_scopes.__contains__, 0
    for position, record, micros, line in entries:
        parent, phase = record.get("parent_uuid"), record.get("scope_category")
        if phase == "end":
            if not is_open(record["uuid"]):
                return None
        elif not phase and annotations.consume_event(record, micros):
            continue
        elif parent is None:
            is_unparented = not phase or record.get("category") in CALL_CATEGORIES
            if is_unparented and micros < latest_micros - IDLE_TIMEOUT_MICROS // 2:
                return None
            latest_micros = max(latest_micros, micros) if is_unparented else latest_micros
        elif (
            not is_open(parent) and str((record.get("metadata") or {}).get(ROOT)) not in agent_keys
        ):
            return None
        key = assigner.assign_event(record, micros)
        run_index.assign_event(position, key, micros, len(line))
        if phase == "start" and key == record["uuid"] and record.get("category") == "agent":
            agent_keys.add(key)
        assigner.expired_runs.clear()
    return run_index


def _index_by_tree(entries: Iterable[Entry], annotations: RunAnnotations) -> RunIndex:
    """Index a log in any order, by sorting its events on disk to visit parents before children."""
    run_index, assigner = RunIndex(), RunAssigner()
    with contextlib.closing(sqlite3.connect("")) as database:
        database.executescript(_CREATE_EVENTS)
        database.executemany(
            "INSERT INTO event VALUES (?,?,?,?,?,?,?,?)", _iter_event_rows(entries, annotations)
        )
        database.executescript(_CREATE_SPANS)
        # The second query finds the spans that the first cannot reach, as their parents form a
        # cycle.
        for root_query in (_SELECT_ROOTS, f"{_SELECT_SPANS} ORDER BY start"):
            stack: list[tuple[Iterator[Any], Json | None, int]] = [
                (database.execute(root_query), None, 0)
            ]
            while stack:
                if (row := next(stack[-1][0], None)) is None:
                    _, scope_record, end = stack.pop()
                    if scope_record:
                        assigner.assign_event(scope_record | {"scope_category": "end"}, end)
                    continue
                uuid, parent, category, is_scope, metadata = row[:5]
                start, end, size, position_list, has_children = row[5:]
                positions = list(map(int, position_list.split(",")))
                if run_index.is_assigned(positions[0]):
                    continue
                record = {"uuid": uuid, "parent_uuid": parent, "category": category}
                record["metadata"] = metadata and orjson.loads(metadata)
                phase = "start" if is_scope else None
                key = assigner.assign_event(record | {"scope_category": phase}, start)
                for position in positions:
                    run_index.assign_event(position, key, start, size // len(positions))
                if is_scope:
                    children = (
                        database.execute(_SELECT_CHILDREN, [uuid]) if has_children else iter(())
                    )
                    stack.append((children, record, end))
                assigner.expired_runs.clear()
            (event_count,) = database.execute("SELECT count(*) FROM event").fetchone()
            if len(run_index.run_numbers) - run_index.run_numbers.count(NO_RUN) == event_count:
                break
    return run_index


def _iter_event_rows(
    entries: Iterable[Entry], annotations: RunAnnotations
) -> Iterator[tuple[Any, ...]]:
    for position, record, micros, line in entries:
        if annotations.consume_event(record, micros):
            continue
        metadata = record.get("metadata") or {}
        assignment_metadata = {
            key: metadata[key] for key in (ROOT, OUTSIDE, "session_id") if key in metadata
        }
        is_end = record.get("scope_category") == "end"
        identity = record["uuid"], record.get("parent_uuid"), record.get("category")
        encoded_metadata = (
            encode_json(assignment_metadata) if assignment_metadata and not is_end else None
        )
        yield *identity, record["kind"] == "scope", encoded_metadata, micros, len(line), position


_CREATE_EVENTS = """
PRAGMA journal_mode = OFF;
CREATE TABLE event (uuid, parent, category, is_scope, metadata, micros, size, position);
"""
_CREATE_SPANS = """
CREATE TABLE span AS
SELECT uuid, max(parent) AS parent, max(category) AS category, is_scope, max(metadata) AS metadata,
       min(micros) AS start, max(micros) AS end, sum(size) AS size,
       group_concat(position) AS positions
FROM event GROUP BY uuid, is_scope;
CREATE INDEX by_parent ON span (parent, start);
"""
_SELECT_SPANS = """
SELECT *, EXISTS (SELECT 1 FROM span AS child WHERE child.parent = span.uuid) FROM span
"""
_SELECT_ROOTS = f"""{_SELECT_SPANS}
WHERE parent IS NULL OR parent NOT IN (SELECT uuid FROM span WHERE is_scope) ORDER BY start
"""
_SELECT_CHILDREN = f"{_SELECT_SPANS} WHERE parent = ? ORDER BY start"
