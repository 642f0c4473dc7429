"""Checks logs against the ATOF 0.1 specification: a MUST is an error, a SHOULD a warning."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import attrs
import cattrs

from relay._atof.constants import ATTRIBUTE_FLAGS, CATEGORIES, UUID_PATTERN, VERSION, Json
from relay._atof.history import HistoryParser
from relay._atof.lines import LineReader, check_version
from relay._atof.problems import LogError, Problem
from relay._atof.splitting import LineSplitter
from relay._atof.structuring import (
    create_strict_converter,
    describe_event_errors,
    structure_timestamp,
)
from relay._atof.timestamps import to_micros
from relay._util.dicts import ensure_dict

_UUID = re.compile(UUID_PATTERN, re.IGNORECASE)
_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d:\d\d(\.\d+)?([Zz]|[+-]\d\d:\d\d)")
_PHASES = ("start", "end", "mark")
_SHARED_FIELDS = ("parent_uuid", "name", "attributes", "category")


@attrs.define
class _Schema:
    name: str
    version: str


@attrs.define
class _Profile:
    model_name: str | None = None
    tool_call_id: str | None = None
    subtype: str | None = None


@attrs.define(kw_only=True)
class _Mark:
    kind: Literal["scope", "mark"]
    atof_version: str
    uuid: str
    parent_uuid: str | None
    timestamp: str | int
    name: str
    category: str | None = None
    category_profile: _Profile | None = None
    data: Json | None = None
    data_schema: _Schema | None = None
    metadata: Json | None = None


@attrs.define(kw_only=True)
class _Scope(_Mark):
    scope_category: Literal["start", "end"]
    attributes: list[str]
    category: str


@attrs.define
class _EventSummary:
    """An event's location, and the fields that a scope's start and end must share."""

    file: str
    line: int
    micros: int | None
    shared_fields: tuple[Any, ...]


_converter = create_strict_converter()
_converter.register_structure_hook(str | int, structure_timestamp)


class LogValidator:
    """Validates logs in sequence. A scope may start in one log and end in another."""

    def __init__(self) -> None:
        self._events_by_phase = {phase: dict[str, _EventSummary]() for phase in _PHASES}

    def check_log(self, name: str, lines: LineSplitter) -> Iterator[Problem]:
        """Yield the problems of each line. Raises `LogError` if this is not a log at all."""
        parse_problems: list[Problem] = []
        reader = LineReader(
            name, HistoryParser().parse_json, parse_problems.append, _check_is_event
        )
        for record, _, _ in reader.iter_records(lines):
            yield from parse_problems
            parse_problems.clear()
            for message in _find_errors(record):
                yield Problem(name, reader.line_number, message)
            for message in _find_warnings(record):
                yield Problem(name, reader.line_number, message, is_warning=True)
            yield from self._register_event(record, name, reader.line_number)
        yield from parse_problems
        reader.check_format()
        if not reader.is_atof:
            raise LogError(f"{name}: empty, no events to read")
        if lines.is_reformatted or reader.is_repaired:
            message = "not standard JSON Lines, so other readers may reject it"
            yield Problem(name, 1, message, is_warning=True)

    def check_structure(self) -> Iterator[Problem]:
        """Yield the problems of pairing and nesting. Call this after checking every log."""
        starts, ends = self._events_by_phase["start"], self._events_by_phase["end"]
        for uuid, start in starts.items():
            if uuid not in ends:
                yield Problem(start.file, start.line, "the scope never ends", is_warning=True)
            if (parent := start.shared_fields[0]) and parent not in starts and parent not in ends:
                message = f"parent_uuid: {parent} is not in the log"
                yield Problem(start.file, start.line, message, is_warning=True)
        for uuid, end in ends.items():
            for message in _find_pair_errors(starts.get(uuid), end):
                yield Problem(end.file, end.line, message)
        for uuid, mark in self._events_by_phase["mark"].items():
            if uuid in starts:
                yield Problem(mark.file, mark.line, "uuid: a scope has the same one")
        yield from _find_cycles(starts)

    def _register_event(self, record: Json, file: str, line: int) -> Iterator[Problem]:
        phase = "mark" if record.get("kind") == "mark" else str(record.get("scope_category"))
        uuid = record.get("uuid")
        if phase not in self._events_by_phase or type(uuid) is not str:
            return
        try:
            micros = to_micros(record.get("timestamp"))
        except ValueError:
            micros = None
        shared_fields = tuple([str(record.get(field) or "") for field in _SHARED_FIELDS])
        current = _EventSummary(file, line, micros, shared_fields)
        first = self._events_by_phase[phase].setdefault(uuid, current)
        if first is not current:
            is_duplicate = (first.micros, first.shared_fields) == (micros, shared_fields)
            description = "a repeat of" if is_duplicate else f"uuid: a second {phase} after"
            yield Problem(
                file, line, f"{description} {first.file}:{first.line}", is_warning=is_duplicate
            )


def _check_is_event(record: object) -> int:
    """Accept any record that resembles an event, so that all of its errors are reported."""
    if not (type(record) is dict and record.get("kind") in ("scope", "mark")) or (
        "atof_version" in record
    ):
        check_version(record)
    return 0


def _find_errors(record: Json) -> Iterator[str]:
    try:
        _converter.structure(record, _Scope if record.get("kind") == "scope" else _Mark)
    except cattrs.BaseValidationError as error:
        yield from describe_event_errors(error)
    for field, pattern, expected in (
        ("atof_version", r"\d+\.\d+", "MAJOR.MINOR"),
        ("uuid", _UUID, "a UUID"),
        ("parent_uuid", _UUID, "a UUID"),
        ("timestamp", _RFC_3339, "in the form of RFC 3339"),
    ):
        if type(value := record.get(field)) is str and not re.fullmatch(pattern, value):
            yield f"{field}: {value[:40]!r} is not {expected}"
    if record.get("kind") == "mark":
        for field in ("scope_category", "attributes"):
            if field in record:
                yield f"{field}: a mark does not carry this field"
    if (flags := _get_flags(record)) != sorted(set(flags)):
        yield "attributes: the flags are not sorted, or one is repeated"
    if record.get("category") == "custom" and not _get_subtype(record):
        yield "category_profile.subtype: required when category is 'custom'"


def _find_warnings(record: Json) -> Iterator[str]:
    if record.get("atof_version") != VERSION:
        return  # A later minor version may have added to these vocabularies.
    category = record.get("category")
    if type(category) is str and category not in CATEGORIES:
        yield f"category: {category!r} is not in ATOF {VERSION}; use 'custom' with a subtype"
    if category != "custom" and _get_subtype(record):
        yield "category_profile.subtype: meant only for the category 'custom'"
    for flag in _get_flags(record):
        if flag not in ATTRIBUTE_FLAGS and "." not in flag:
            yield f"attributes: {flag!r} should have a vendor prefix, as in 'acme.{flag}'"


def _get_flags(record: Json) -> list[str]:
    flags = record.get("attributes")
    return [flag for flag in flags if type(flag) is str] if type(flags) is list else []


def _get_subtype(record: Json) -> object:
    return ensure_dict(record.get("category_profile")).get("subtype")


def _find_pair_errors(start: _EventSummary | None, end: _EventSummary) -> Iterator[str]:
    if start is None:
        yield "the scope ends but never starts"
        return
    if start.micros is not None and end.micros is not None and end.micros <= start.micros:
        yield f"timestamp: not later than the start at {start.file}:{start.line}"
    for field, start_value, end_value in zip(
        _SHARED_FIELDS, start.shared_fields, end.shared_fields, strict=True
    ):
        if start_value != end_value:
            yield f"{field}: differs from the start at {start.file}:{start.line}"


def _find_cycles(starts: dict[str, _EventSummary]) -> Iterator[Problem]:
    reached_from: dict[str, str] = {}
    for origin in starts:
        uuid = origin
        while uuid in starts and uuid not in reached_from:
            reached_from[uuid] = origin
            uuid = starts[uuid].shared_fields[0]
            if reached_from.get(uuid) == origin:
                start = starts[uuid]
                yield Problem(start.file, start.line, "parent_uuid: the scope is its own ancestor")
