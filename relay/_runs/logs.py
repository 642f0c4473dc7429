"""Reads the runs in logs of any size and order, in bounded memory."""

import tempfile
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import orjson

from relay._atof.constants import Json
from relay._atof.encoding import parse_envelope
from relay._atof.event import Event
from relay._atof.history import HistoryParser
from relay._atof.lines import check_record
from relay._atof.reading import Log
from relay._redaction.redactor import Redactor
from relay._runs.annotations import RunAnnotations
from relay._runs.builder import RunBuilder
from relay._runs.run import Run
from relay._runs.run_index import NO_RUN, Entry, RunIndex, build_run_index
from relay._util.platform import read_at

# If a pass would hold more of a log than this at once, it goes through a temporary file instead.
# Parsed events take about five times their size in memory.
_MAX_BUFFERED_BYTES = 16 << 20


def build_runs_from_events(
    events: Iterable[Event | Json], redactor: Redactor | None, annotations: RunAnnotations
) -> Iterator[Run]:
    """Yield the runs sorted by start time. `redactor` is for producers that do not redact."""
    if isinstance(events, Log) and events.is_unstarted:
        return read_runs_from_log(events, redactor, annotations)
    entries: list[Entry] = []
    for position, event in enumerate(events):
        record = event.to_dict() if isinstance(event, Event) else event
        micros = check_record(record)
        record = redactor.redact_value(record) if redactor else record
        entries.append((position, record, micros, b""))
    return _build_from_entries(entries, annotations)


def load_runs_from_log(log: Log, annotations: RunAnnotations) -> Iterator[Run]:
    """Yield the runs sorted by start time. It reads the log once, and holds all of its events."""
    records = log.iter_records(HistoryParser().parse_json)
    entries = [(position, record, micros, b"") for position, record, micros, _ in records]
    return _build_from_entries(entries, annotations)


def _build_from_entries(entries: list[Entry], annotations: RunAnnotations) -> Iterator[Run]:
    run_index = build_run_index(lambda: entries, annotations)
    return _build_in_memory(run_index, run_index.sort_by_start(), entries, annotations)


def read_runs_from_log(
    log: Log,
    redactor: Redactor | None,
    annotations: RunAnnotations,
    track_progress: Callable[[Iterator[Entry]], Iterator[Entry]] = iter,
) -> Iterator[Run]:
    """Yield the runs of a log sorted by start time. `track_progress` wraps each pass over it."""
    with log.make_rereadable() as log:
        run_index = build_run_index(
            lambda: track_progress(log.prescan_records(parse_envelope)), annotations
        )
        run_order = run_index.sort_by_start()
        redact_line = redactor.redact_jsonl if redactor else None
        if run_index.compute_peak_bytes(run_order) <= _MAX_BUFFERED_BYTES:
            entries = track_progress(log.iter_records(HistoryParser().parse_json, redact_line))
            yield from _build_in_memory(run_index, run_order, entries, annotations)
        else:
            entries = track_progress(log.iter_records(orjson.loads, redact_line))
            yield from _build_from_temporary_file(run_index, run_order, entries, annotations)


def _build_in_memory(
    run_index: RunIndex, run_order: list[int], entries: Iterable[Entry], annotations: RunAnnotations
) -> Iterator[Run]:
    """Build the runs in memory, yielding each once it and all earlier runs are complete."""
    builders: dict[int, RunBuilder] = {}
    pending_runs, run_numbers = deque(run_order), run_index.run_numbers
    event_count = len(run_numbers)
    for position, record, micros, _ in entries:
        if position < event_count and (run_number := run_numbers[position]) != NO_RUN:
            if (builder := builders.get(run_number)) is None:
                builder = builders[run_number] = RunBuilder(run_index.run_keys[run_number])
            builder.add_event(record, micros)
        while pending_runs and run_index.last_positions[pending_runs[0]] <= position:
            if builder := builders.pop(pending_runs.popleft(), None):
                yield builder.build_run(annotations)
    # A run remains if its last line was truncated.
    for builder in filter(None, map(builders.get, pending_runs)):
        yield builder.build_run(annotations)


def _build_from_temporary_file(
    run_index: RunIndex, run_order: list[int], entries: Iterable[Entry], annotations: RunAnnotations
) -> Iterator[Run]:
    """Build the runs one at a time, from a copy on disk with a linked list of each run's lines."""
    offsets, previous_lines = array("q", [0]), array("i")
    last_lines = array("i", [NO_RUN]) * len(run_order)
    with tempfile.TemporaryFile(prefix="relay-") as file:
        for position, _, _, line in entries:
            if run_index.is_assigned(position):
                run_number = run_index.run_numbers[position]
                previous_lines.append(last_lines[run_number])
                last_lines[run_number] = len(previous_lines) - 1
                offsets.append(offsets[-1] + file.write(line))
        file.flush()
        parser = HistoryParser()
        for run_number in run_order:
            line_indexes, line_index = [], last_lines[run_number]
            while line_index != NO_RUN:
                line_indexes.append(line_index)
                line_index = previous_lines[line_index]
            builder = RunBuilder(run_index.run_keys[run_number])
            for line_index in reversed(line_indexes):
                size = offsets[line_index + 1] - offsets[line_index]
                record = parser.parse_json(read_at(file.fileno(), size, offsets[line_index]))
                builder.add_event(record, check_record(record))
            if line_indexes:
                yield builder.build_run(annotations)
