"""Reads ATOF logs from any producer, tolerating corrupt lines and duplicate events."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson

from relay._atof.constants import Json
from relay._atof.event import Event
from relay._atof.lines import LineReader
from relay._atof.problems import LogError, Problem
from relay._atof.sources import Source, get_display_name, make_rereadable, open_source
from relay._atof.splitting import BlockRedactor, LineSplitter
lazy from relay._atof.structuring import structure_event


class Log(Iterator[Event]):
    """An iterator over the events of one or more logs."""

    def __init__(
        self, paths: Iterable[Source], strict: bool, on_problem: Callable[[Problem], object]
    ) -> None:
        self._paths = paths
        self._strict = strict
        self._on_problem = on_problem
        self._events: Iterator[Event] | None = None
        # The line count of each file during `prescan_records`. A file may have grown since.
        self._line_counts: list[int] = []

    def __next__(self) -> Event:
        if self._events is None:
            self._events = self._iter_events()
        return next(self._events)

    def _iter_events(self) -> Iterator[Event]:
        seen_events = _EventDeduplicator()
        for _, record, micros, line in self.iter_records(orjson.loads):
            if seen_events.add_if_new(record, micros):
                yield structure_event(record)._attach_line(line.strip())

    @property
    def is_unstarted(self) -> bool:
        """Whether iteration has not begun, so that the files may be read in another way instead."""
        return self._events is None

    @contextlib.contextmanager
    def make_rereadable(self) -> Iterator[Log]:
        """Yield a copy of this log with its pipes copied to files, so that it can be read twice."""
        with make_rereadable(list(self._paths)) as paths:
            yield Log(paths, self._strict, self._on_problem)

    def prescan_records(
        self, parse: Callable[[bytes], Any]
    ) -> Iterator[tuple[int, Json, int, bytes]]:
        """Yield the same as `iter_records`, as a first pass that reports no invalid lines.

        `parse` may skip payloads. The line count of each file is stored, so that the next pass
        reads the same lines at the same indexes, even if more have been appended.
        """
        silent_log = Log(self._paths, self._strict, id)
        self._line_counts = []
        yield from silent_log.iter_records(
            orjson.loads if self._strict else parse, line_counts=self._line_counts
        )

    def iter_records(
        self,
        parse: Callable[[bytes], Any],
        redact_block: BlockRedactor | None = None,
        line_counts: list[int] | None = None,
    ) -> Iterator[tuple[int, Json, int, bytes]]:
        """Yield each event's line index across all files, its record, its time and its line.

        Duplicates are included. `redact_block` may rewrite each block of complete lines before it
        is parsed. The line count of each file is appended to `line_counts`.
        """
        empty_names, has_events, line_offset = [], False, 0
        for path, line_count in itertools.zip_longest(self._paths, self._line_counts):
            name = get_display_name(path)
            with open_source(path) as file:
                reader = LineReader(name, parse, self._report_problem)
                lines = LineSplitter(file, redact_block)
                # Read one line beyond the prescan, so that corruption at the end is reported.
                for record, micros, line in reader.iter_records(
                    itertools.islice(lines, None if line_count is None else line_count + 1)
                ):
                    if line_count is None or reader.line_count <= line_count:
                        yield line_offset + reader.line_count - 1, record, micros, line
                if line_count != 0:  # Otherwise its writer may be in the middle of the first line.
                    reader.check_format()
            if line_count is not None and reader.line_count < line_count:
                raise LogError(
                    f"{name}: the file was truncated or replaced while it was being read"
                )
            line_offset += reader.line_count if line_count is None else line_count
            if line_counts is not None:
                line_counts.append(reader.line_count)
            has_events = has_events or reader.is_atof
            if not reader.is_atof:
                empty_names.append(name)
        # One empty file among several is normal just after rotation.
        if not has_events:
            raise LogError(f"{', '.join(empty_names) or 'the input'}: empty, no events to read")

    def _report_problem(self, problem: Problem) -> None:
        if self._strict:
            raise LogError(str(problem))
        self._on_problem(problem)


class _EventDeduplicator:
    """Detects duplicate events, using eight bytes for each distinct event."""

    def __init__(self) -> None:
        self._buckets: dict[int, bytearray] = {}

    def add_if_new(self, record: Json, micros: int) -> bool:
        """Add the event's hash, and return whether it is new."""
        uuid = record["uuid"]
        # Two hashes, 80 bits in all, so that distinct events do not collide at any real size.
        digest = hash((uuid, record.get("scope_category") or "", micros)).to_bytes(8, signed=True)
        bucket = self._buckets.get(key := hash(uuid) & 0xFFFF)
        if bucket is None:
            self._buckets[key] = bytearray(digest)
        elif bucket.find(digest) < 0:
            bucket += digest
        else:
            return False
        return True
