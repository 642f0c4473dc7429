"""Copies the events of selected runs out of their logs."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator

import orjson

from relay._atof.constants import ROOT, TRAJECTORY_MARK
from relay._atof.reading import Log
from relay._atof.sources import Source
from relay._formats.detection import is_log
from relay._redaction.redactor import Redactor
from relay._runs.annotations import get_score_target, is_score
from relay._runs.losses import MAX_MICROS, is_loss, parse_loss
from relay._runs.run import Run
from relay._spans.span import walk_spans


def extract_events(
    selected_runs: Iterable[Run], files: Iterable[Source], redactor: Redactor | None
) -> Iterator[bytes]:
    """Yield the lines in `files` of `selected_runs`, of their scores and of their losses."""
    # A temporary database keeps the memory use independent of the number of spans.
    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE span (uuid PRIMARY KEY) WITHOUT ROWID")
        loss_periods = []
        for run in selected_runs:
            spans = [span for span, _ in walk_spans(run.spans)]
            database.executemany(
                "INSERT OR IGNORE INTO span VALUES (?)",
                [[run.id], *([span.uuid] for span in spans)],
            )
            if run.dropped is not None:
                end = max(MAX_MICROS if span.is_open else span.end or 0 for span in spans)
                loss_periods.append((run.start or 0, end))
        if not (logs := list(filter(is_log, files))):
            return
        log = Log(logs, False, id)  # Reading the runs reported problems.
        redact_block = redactor.redact_jsonl if redactor else None
        for _, record, micros, line in log.iter_records(orjson.loads, redact_block):
            if is_loss(record):
                loss = parse_loss(record, micros)
                is_selected = any(
                    loss.since <= end and start <= loss.until for start, end in loss_periods
                )
            else:
                uuid = str(get_score_target(record) if is_score(record) else record["uuid"])
                if record["name"] == TRAJECTORY_MARK:
                    uuid = str((record.get("metadata") or {}).get(ROOT))
                cursor = database.execute("SELECT 1 FROM span WHERE uuid = ?", [uuid])
                is_selected = cursor.fetchone() is not None
            if is_selected:
                yield line.strip() + b"\n"
