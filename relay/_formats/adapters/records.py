"""Reads the JSON records of a file, and consolidates ATIF v2 events."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import atif
import attrs
import orjson
from atif.v2 import AtifRecord
from pydantic import ValidationError

from relay._atof.constants import Json
from relay._atof.problems import Problem
from relay._atof.sources import CorruptInputError, Source, get_display_name, open_source
from relay._atof.splitting import LineSplitter
from relay._atof.text import parse_with_repair
from relay._atof.timestamps import to_micros, to_rfc3339
from relay._formats.atif.parts import format_arguments
from relay._providers.parts import parse_arguments

# This bounds the time that a small compressed file of invalid lines can take.
_MAX_CONSECUTIVE_INVALID_LINES = 1000
_MAX_MESSAGE_LENGTH = 500
_MAX_REPAIRS = 200


@attrs.frozen
class RecordReader:
    """Reads one file, and reports each part of it that cannot be used."""

    source: Source
    on_problem: Callable[[Problem], object]

    @property
    def name(self) -> str:
        return get_display_name(self.source)

    def report_problem(self, location: int | str, message: str, is_warning: bool = False) -> None:
        message = " ".join(message.split())[:_MAX_MESSAGE_LENGTH]
        self.on_problem(Problem(self.name, location, message, is_warning))

    def iter_objects(self) -> Iterator[tuple[int, Json]]:
        """Yield each JSON object with its line number. The adapters skip invalid lines silently."""
        line_number = invalid_count = 0
        with open_source(self.source) as file:
            try:
                for line_number, line in LineSplitter(file):
                    try:
                        record = _parse_object(line)
                    except ValueError as error:
                        if (invalid_count := invalid_count + 1) > _MAX_CONSECUTIVE_INVALID_LINES:
                            message = "too many consecutive lines are invalid"
                            self.report_problem(f"{line_number}-", message)
                            return
                        self.report_problem(line_number, str(error))
                        continue
                    invalid_count = 0
                    yield line_number, record
            except CorruptInputError as error:
                self.report_problem(line_number + 1, str(error))

    def parse_record(self, location: int | str, line: bytes) -> AtifRecord | None:
        """Return the ATIF v2 record in `line`, or None if it is invalid even after repairs.

        An invalid field is converted if possible, and otherwise reported and removed.
        """
        for _ in range(_MAX_REPAIRS):
            try:
                return atif.parse_record(line)
            except atif.AtifError as error:
                if not isinstance(error.__cause__, ValidationError):
                    self.report_problem(location, f"invalid ATIF v2 record: {error}")
                    return None
                detail = error.__cause__.errors()[0]
            record = orjson.loads(line)
            path = detail["loc"][1:]  # The first item is the record's type.
            if detail["type"] == "missing" or not (field := _find_field(record, path)):
                message = f"{'.'.join(map(str, path))}: {detail['msg']}"
                self.report_problem(location, f"invalid ATIF v2 record: {message}")
                return None
            parent, key, field_path = field
            if not _convert_field(parent, key):
                self.report_problem(
                    location, f"invalid ATIF v2 field {field_path}: {detail['msg']}"
                )
                del parent[key]
            line = orjson.dumps(record)
        self.report_problem(location, f"more than {_MAX_REPAIRS} invalid fields")
        return None

    def consolidate_events(self, events: Iterable[AtifRecord]) -> list[Json]:
        """Return the records of the trajectories that `events` describe."""
        findings: list[atif.Finding] = []
        document = atif.consolidate(events, on_finding=findings.append)
        for finding in findings:
            # `finding.line` is an index in `events`, and not a line of the file.
            message = f"{finding.message} ({finding.rule_id})"
            is_warning = finding.severity != atif.Severity.ERROR
            self.report_problem(finding.trajectory_id or "$", message, is_warning)
        records: list[Json] = list(map(orjson.loads, atif.dumps(document).splitlines()[1:]))
        for record in records:
            if record["type"] == "trajectory":  # No event need name the agent.
                record["trajectory"].setdefault("agent", {}).setdefault("name", "unknown")
        return records

    def consolidate_adapter_events(self, events: Iterable[Json]) -> list[Json]:
        records = (
            self.parse_record(event.get("trajectory_id") or "$", orjson.dumps(event))
            for event in events
        )
        return self.consolidate_events(list(filter(None, records)))


def join_text(parts: list[Json] | None) -> str:
    return "".join(part.get("text") or "" for part in parts or ())


def _parse_object(line: bytes) -> Json:
    try:
        record = parse_with_repair(line)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"not valid JSON ({error.msg}, column {error.pos + 1})") from None
    if type(record) is not dict:
        raise ValueError("not a JSON object")
    return record


def _find_field(record: Json, path: Sequence[int | str]) -> tuple[Json, str, str] | None:
    """Return the object, the key and the path of the innermost field in `path`."""
    field = None
    value: Any = record
    for length, key in enumerate(path, 1):
        if type(value) is dict and type(key) is str and key in value:
            field = value, key, ".".join(map(str, path[:length]))
        elif not (type(value) is list and type(key) is int):
            break  # The remainder names a member of a union.
        value = value[key]
    return field


def _convert_field(parent: Json, key: str) -> bool:
    """Convert a value that other producers write in another form. Return whether it had one."""
    value = parent[key]
    if key == "arguments":
        parent[key] = format_arguments(parse_arguments(value))
    elif key in ("content", "output") and type(value) is str:
        parent[key] = [{"type": "text", "text": value}]
    elif key == "timestamp" or key.endswith("_time"):
        with contextlib.suppress(ValueError):
            parent[key] = to_rfc3339(to_micros(value))
    return bool(parent[key] != value)
