"""Reads OTLP JSON files, in which each trace is a run."""

import contextlib
import dataclasses
import itertools
import pickle
import sqlite3
import sys
import uuid
from collections.abc import Iterator
from operator import itemgetter

import atif
from atif.adapters import otel

from relay._atof.constants import Json
from relay._formats.adapters.records import RecordReader, join_text

type _Signal = otel.OtelSpanRecord | otel.OtelLogRecord

# The defaults are for one request to a server, and reject a file that is one large request.
_LIMITS = dataclasses.replace(
    otel.DEFAULT_OTLP_LIMITS,
    max_spans=sys.maxsize,
    max_log_records=sys.maxsize,
    max_containers=sys.maxsize,
    max_attribute_values=sys.maxsize,
)
_SELECT_SIGNALS = """SELECT key, reader_index, signal FROM signal
    ORDER BY min(time) OVER (PARTITION BY key), key, time"""


def iter_traces(readers: list[RecordReader]) -> Iterator[tuple[RecordReader, list[_Signal]]]:
    """Yield the spans and logs of each trace, by start time, and the reader of its first file."""
    # A trace may be in several files. A temporary database keeps only one trace in memory.
    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE signal (key, time, reader_index, signal)")
        for index, reader in enumerate(readers):
            for signal in _iter_signals(reader):
                key = signal.trace_id or f"session {signal.session_id}"
                values = key, float(_get_time(signal)), index, pickle.dumps(signal)
                database.execute("INSERT INTO signal VALUES (?, ?, ?, ?)", values)
        for _, group in itertools.groupby(database.execute(_SELECT_SIGNALS), itemgetter(0)):
            rows = list(group)
            yield readers[rows[0][1]], [pickle.loads(row[2]) for row in rows]


def _iter_signals(reader: RecordReader) -> Iterator[_Signal]:
    for line_number, request in reader.iter_objects():
        try:
            if request.keys() & {"resourceSpans", "resource_spans"}:
                yield from otel.extract_otel_span_records(request, limits=_LIMITS)
            if request.keys() & {"resourceLogs", "resource_logs"}:
                yield from otel.extract_otel_log_records(request, limits=_LIMITS)
        except (atif.AtifError, ValueError) as error:
            reader.report_problem(line_number, f"invalid OTLP request: {error}")


def _get_time(signal: _Signal) -> int:
    if isinstance(signal, otel.OtelSpanRecord):
        return signal.start_time_unix_nano
    return signal.time_unix_nano or signal.observed_time_unix_nano


def read_trace(reader: RecordReader, signals: list[_Signal]) -> list[Json]:
    """Return the consolidated records of a trace, or no records if it is not an agent's."""
    spans = [signal for signal in signals if isinstance(signal, otel.OtelSpanRecord)]
    logs = [signal for signal in signals if isinstance(signal, otel.OtelLogRecord)]
    buffer = otel.OtlpBuffer(limits=_LIMITS)
    buffer.add_staged(spans=spans, logs=logs)
    events = buffer.flush()
    _replace_root_id(events, _derive_run_id(signals[0]))
    records = reader.consolidate_adapter_events(events)
    steps = [record["step"] for record in records if record["type"] == "step"]
    # The adapter makes an empty system step of any other trace, such as a health check.
    if all(step["source"] == "system" and not step.get("actions") for step in steps):
        return []
    prompts = {join_text(step.get("content")) for step in steps if step["source"] == "system"}
    has_root_span = any(not span.parent_span_id for span in spans)
    for trajectory in (record["trajectory"] for record in records if "trajectory" in record):
        # The adapter reports `running` without a finish reason, although only ended spans exist.
        if has_root_span and trajectory.get("status") == "running":
            trajectory["status"] = "completed"
        if trajectory["agent"].get("system_instructions") in prompts:
            del trajectory["agent"]["system_instructions"]  # It would be shown twice.
    return records


def _derive_run_id(first_signal: _Signal) -> str:
    if first_signal.scope_name == "relay":
        return str(uuid.UUID(first_signal.trace_id))  # The run's id in its ATOF log.
    return first_signal.trace_id or f"{first_signal.session_id}-{_get_time(first_signal)}"


def _replace_root_id(events: list[Json], run_id: str) -> None:
    """The adapter names the root after its session, which other traces share."""
    root_id = next(filter(None, (event.get("trajectory_id") for event in events)), None)
    for event in events if root_id else ():
        if event.get("trajectory_id") == root_id:
            event["trajectory_id"] = run_id
        header = event.get("event", {}).get("trajectory", {})
        if header.get("parent_trajectory_id") == root_id:
            header["parent_trajectory_id"] = run_id
