"""Reads the events of one run from the frames that the index lists for it."""

import io
import zlib
from array import array
from collections.abc import Iterator, Sequence
from itertools import batched, groupby, islice, repeat
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import orjson

from relay._atof.constants import LOSS_MARK
from relay._atof.frames import iter_lines
from relay._atof.problems import Problem
from relay._runs.annotations import RunAnnotations
from relay._runs.losses import MAX_MICROS
from relay._runs.run import Run
from relay._store.database import Database, InvalidIndexError, fetch_column
from relay._store.layout import make_lock
from relay._store.parsing import parse_event
from relay._util.platform import open_file
lazy from relay._atof.history import HistoryParser
lazy from relay._redaction.redactor import get_default_redactor
lazy from relay._runs.builder import RunBuilder

INVALID_LINE, TRUNCATED = 1, 2
#: The lines of a frame with at most this much content are cached.
MAX_SMALL_FRAME_BYTES = 16 << 20

_MAX_CACHED_BYTES = 2 * MAX_SMALL_FRAME_BYTES
_MAX_CACHED_FRAMES = 256
_LINES_PER_SCAN = 16
# In a smaller run, parsing resent history again is faster than recognizing it.
_MIN_HISTORY_BYTES = 1 << 18


class Frame(NamedTuple):
    """A row of the table ``frame``."""

    number: int
    segment: str
    offset: int
    size: int
    checksum: int
    writer: str
    line_count: int
    content_size: int
    #: The sum of `INVALID_LINE` and `TRUNCATED`, for those that apply.
    damage: int

    def matches(self, segment: bytes) -> bool:
        """Whether the frame is unchanged in `segment`, the contents of its file."""
        return zlib.crc32(memoryview(segment)[self.offset :][: self.size]) == self.checksum


def describe_damage(segment_path: Path, offset: int) -> Problem:
    message = "the frame is truncated or corrupt, and has events that cannot be read"
    return Problem(str(segment_path), f"byte {offset}", message, is_warning=True)


def may_be_incomplete_read(segment_path: Path, size: int) -> bool:
    """Whether a read of a segment that returned `size` bytes may have ended inside an append."""
    # The lock is checked first, because an append that has released it has changed the size.
    if make_lock(segment_path.parent, f"{segment_path.name}.append").is_held_elsewhere():
        return True
    try:
        return segment_path.stat().st_size != size
    except FileNotFoundError:
        return True


class StaleSegmentError(Exception):
    """The segment whose name is the argument no longer has the bytes that were indexed."""


def read_segment(path: Path, offset: int = 0, size: int = -1) -> bytes:
    """Read a part of a segment, or all of it. A missing segment is empty."""
    try:
        with open(path, "rb", opener=open_file) as file:
            file.seek(offset)
            return file.read(size)
    except FileNotFoundError:
        return b""


def list_frames(database: Database, segment_name: str) -> list[Frame]:
    query = "SELECT * FROM frame WHERE segment = ? ORDER BY offset"
    return [Frame(*row) for row in database.execute(query, [segment_name])]


class EventReader:
    """Reads runs by their numbers in the index, and caches the frames that it decompressed last."""

    def __init__(self, directory: Path, *, redact: bool) -> None:
        self._directory = directory
        self._redact = redact
        self._cache: dict[Frame, list[bytes]] = {}

    def iter_events(self, database: Database, run: int) -> Iterator[tuple[Frame, int, bytes]]:
        """Yield the frame, the line number and the unredacted line of each event of `run`."""
        query = "SELECT lines, frame.* FROM location JOIN frame ON number = frame WHERE run = ?"
        for encoded_numbers, *columns in database.execute(query, [run]).fetchall():
            frame, line_numbers = Frame(*columns), array("I", encoded_numbers)
            if max(line_numbers) >= frame.line_count:
                raise InvalidIndexError(f"frame {frame.number} has no line {max(line_numbers)}")
            if frame.content_size <= MAX_SMALL_FRAME_BYTES:
                lines = self._get_cached_lines(frame, max(line_numbers) + 1)
                yield from ((frame, number, lines[number]) for number in line_numbers)
                continue
            selected_numbers = set(line_numbers)
            for number, line in zip(
                range(max(line_numbers) + 1), self._decompress_frame(frame), strict=False
            ):
                if number in selected_numbers:
                    yield frame, number, line

    def iter_run_lines(self, database: Database, run: int) -> Iterator[tuple[Frame, bytes]]:
        """Yield the redacted lines of `run`, and of the losses that may overlap it."""
        loss_query = """
            SELECT loss.number FROM run AS loss, run WHERE run.number = ? AND loss.group_key = ?
            AND loss.last_time >= run.first_time
            AND loss.first_time <= CASE
                WHEN (SELECT status FROM summary WHERE summary.run = run.number)
                IN ('incomplete', 'running')
                THEN ? ELSE run.last_time END"""
        for number in (run, *fetch_column(database, loss_query, run, LOSS_MARK, MAX_MICROS)):
            for frame, events in groupby(self.iter_events(database, number), itemgetter(0)):
                for batch in batched(map(itemgetter(2), events), _LINES_PER_SCAN, strict=False):
                    yield from zip(repeat(frame), self._redact_lines(batch))

    def _redact_lines(self, lines: Sequence[bytes]) -> Sequence[bytes]:
        if not self._redact:
            return lines
        redacted = get_default_redactor().redact_jsonl(jsonl := b"".join(lines))
        return lines if redacted == jsonl else io.BytesIO(redacted).readlines()

    def build_run(self, database: Database, run: int) -> tuple[Run | None, set[str]]:
        """Return the run, or None if it has no spans, and the writers of its open scopes."""
        row = database.execute(
            "SELECT key, (SELECT sum(content_size) FROM location WHERE run = number) "
            "FROM run WHERE number = ?",
            [run],
        ).fetchone()
        if not row:
            return None, set()
        builder, annotations = RunBuilder(row[0]), RunAnnotations()
        parse = HistoryParser().parse_json if row[1] > _MIN_HISTORY_BYTES else orjson.loads
        writers_by_scope: dict[str, str | None] = {}
        for frame, line in self.iter_run_lines(database, run):
            if (event := parse_event(line, parse)) and not annotations.consume_event(*event):
                builder.add_event(*event)
                if (phase := event[0].get("scope_category")) == "start":
                    writers_by_scope.setdefault(event[0]["uuid"], frame.writer)
                elif phase == "end":
                    writers_by_scope[event[0]["uuid"]] = None
        writers = set(filter(None, writers_by_scope.values()))
        return builder.build_run(annotations) if builder.event_count else None, writers

    def cache_lines(self, frame: Frame, lines: list[bytes]) -> None:
        """Cache the lines of a small frame, and evict the least recently used frames."""
        while len(self._cache) > _MAX_CACHED_FRAMES or (
            sum(key.content_size for key in (*self._cache, frame)) > _MAX_CACHED_BYTES
        ):
            del self._cache[next(iter(self._cache))]
        self._cache[frame] = lines

    def _get_cached_lines(self, frame: Frame, line_count: int) -> list[bytes]:
        """Return at least the first `line_count` lines of a small frame."""
        if len(lines := self._cache.pop(frame, [])) < line_count:
            # A search usually reads one run of a frame, so the rest waits for a second read.
            lines = list(islice(self._decompress_frame(frame), None if lines else line_count))
            self.cache_lines(frame, lines)
        self._cache[frame] = lines
        return lines

    def _decompress_frame(self, frame: Frame) -> Iterator[bytes]:
        compressed = read_segment(self._directory / frame.segment, frame.offset, frame.size)
        if zlib.crc32(compressed) != frame.checksum:
            raise StaleSegmentError(frame.segment)
        return iter_lines(compressed, max_bytes=frame.content_size)
