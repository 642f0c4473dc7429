"""Reads the events that are appended to a store, each once, without using the index."""

import contextlib
import functools
import heapq
import io
import itertools
import os
import time
import zlib
from array import array
from collections.abc import Callable, Iterator
from operator import itemgetter
from pathlib import Path

import attrs

from relay._atof import frames
from relay._atof.constants import Json
from relay._atof.history import HistoryParser
from relay._atof.problems import Problem
from relay._store import layout
from relay._store.migration import migrate_directory
from relay._store.parsing import parse_event
from relay._store.reader import describe_damage, may_be_incomplete_read, read_segment

# Merging by time holds a decompressor for each segment.
_MAX_MERGED_SEGMENTS = 16


class _SegmentCursor:
    """The position in one segment. It survives a rewrite, by 8 bytes for each line read."""

    def __init__(
        self,
        path: Path,
        on_problem: Callable[[Problem], object],
        skipped: os.stat_result | None = None,
    ) -> None:
        self._path = path
        self._on_problem = on_problem
        self.version = skipped and _get_version(skipped)
        #: The status of the file at the start, if its lines then are skipped and not yet hashed.
        self._skipped = skipped
        self._start_micros = time.time_ns() // 1000
        self._line_hashes = array("q")
        self._reported_offsets: set[int] = set()
        self._size = self._checksum = self._frame_offset = self._frame_line_count = 0

    def read_new_lines(self, file_stat: os.stat_result) -> Iterator[tuple[str, bytes]]:
        """Yield the writer's id and the bytes of each line that was not read before."""
        content = read_segment(self._path)
        skipped, self._skipped, self.version = self._skipped, None, _get_version(file_stat)
        if skipped and not os.path.samestat(skipped, file_stat):
            # The skipped lines have moved, so only their times identify them.
            for writer_id, line in self._read_lines(content):
                if (event := parse_event(line)) and event[1] >= self._start_micros:
                    yield writer_id, line
            return
        if skipped:
            for _ in self._read_lines(content[: skipped.st_size]):
                pass
        yield from self._read_lines(content)

    def _read_lines(self, content: bytes) -> Iterator[tuple[str, bytes]]:
        seen_hashes: set[int] = set()
        if zlib.crc32(memoryview(content)[: self._size]) != self._checksum:
            seen_hashes = set(self._line_hashes)
            self._frame_offset = self._frame_line_count = 0
        self._size, self._checksum = len(content), zlib.crc32(content)
        for offset, frame in frames.split_frames(content, self._frame_offset):
            if offset != self._frame_offset:
                self._frame_offset, self._frame_line_count = offset, 0
            writer_id = frames.get_writer_id(frame)
            on_damage = functools.partial(self._report_damage, offset, len(frame))
            lines = frames.iter_lines(frame, on_damage)
            for line in itertools.islice(lines, self._frame_line_count, None):
                self._frame_line_count += 1
                if (line_hash := hash(line)) not in seen_hashes:
                    self._line_hashes.append(line_hash)
                    yield writer_id, line

    def _report_damage(self, offset: int, size: int) -> None:
        is_last_frame = offset + size == self._size
        may_be_partial = is_last_frame and may_be_incomplete_read(self._path, self._size)
        if not may_be_partial and offset not in self._reported_offsets:
            self._reported_offsets.add(offset)
            self._on_problem(describe_damage(self._path, offset))


@attrs.define(eq=False)
class _ScopeTree:
    """The open scopes that one writer has nested in each other."""

    writer_id: str
    last_event_micros: int = 0

    @property
    def liveness_id(self) -> str:
        is_remote = self.writer_id == frames.REMOTE_WRITER_ID
        return layout.make_lease(self.last_event_micros) if is_remote else self.writer_id


class StoreFollower:
    """Follows the store at `path`, which need not exist yet, or the one segment at `path`."""

    def __init__(
        self,
        path: Path,
        redact: Callable[[bytes], bytes] | None,
        on_problem: Callable[[Problem], object],
        *,
        skips_existing: bool,
    ) -> None:
        self._segment_path = path if path.is_file() else None
        self._directory = directory = path.parent if self._segment_path else path
        if not self._segment_path:
            migrate_directory(directory)
            if not layout.is_empty(directory):
                layout.check_store(directory)
        self._redact = redact
        self._on_problem = on_problem
        self._parser = HistoryParser()
        self._trees_by_open_scope: dict[str, _ScopeTree] = {}
        self._dead_writer_ids: set[str] = set()
        segments = self._list_segments() if skips_existing else {}
        self._cursors = {
            name: _SegmentCursor(directory / name, on_problem, file_stat)
            for name, file_stat in segments.items()
        }

    def read_new_events(self) -> Iterator[tuple[Json, int]]:
        """Yield the record and the time of each event that was written since the last call."""
        # This precedes reading the segments, so that every event of these writers is then read.
        writer_ids = {tree.liveness_id for tree in self._trees_by_open_scope.values()}
        self._dead_writer_ids = {
            writer_id
            for writer_id in writer_ids
            if not layout.is_writer_alive(self._directory, writer_id)
        }
        segments = self._list_segments()
        self._cursors = {
            name: self._cursors.get(name)
            or _SegmentCursor(self._directory / name, self._on_problem)
            for name in segments
        }
        streams = [
            self._parse_lines(cursor.read_new_lines(segments[name]))
            for name, cursor in self._cursors.items()
            if cursor.version != _get_version(segments[name])
        ]
        for group in itertools.batched(streams, _MAX_MERGED_SEGMENTS, strict=False):
            for writer_id, record, micros in heapq.merge(*group, key=itemgetter(2)):
                self._track_scope(writer_id, record, micros)
                yield record, micros

    def pop_abandoned_scopes(self) -> list[str]:
        """Return the uuids of the open scopes whose writers died before `read_new_events`."""
        trees = self._trees_by_open_scope
        uuids = [uuid for uuid, tree in trees.items() if tree.liveness_id in self._dead_writer_ids]
        for uuid in uuids:
            del trees[uuid]
        return uuids

    def _track_scope(self, writer_id: str, record: Json, micros: int) -> None:
        trees, phase = self._trees_by_open_scope, record.get("scope_category")
        tree = trees.pop(record["uuid"], None) if phase == "end" else None
        tree = tree or trees.get(record.get("parent_uuid") or "")
        if not (tree and tree.writer_id == writer_id):
            tree = _ScopeTree(writer_id)
        tree.last_event_micros = max(tree.last_event_micros, micros)
        if phase == "start":
            trees[record["uuid"]] = tree

    def _parse_lines(self, lines: Iterator[tuple[str, bytes]]) -> Iterator[tuple[str, Json, int]]:
        for writer_id, group in itertools.groupby(lines, itemgetter(0)):
            for batch in itertools.batched(map(itemgetter(1), group), 16, strict=False):
                for line in io.BytesIO(self._redact(b"".join(batch))) if self._redact else batch:
                    if event := parse_event(line, self._parser.parse_json):
                        yield writer_id, *event

    def _list_segments(self) -> dict[str, os.stat_result]:
        with contextlib.suppress(FileNotFoundError):
            if self._segment_path:
                return {self._segment_path.name: self._segment_path.stat()}
            if layout.is_store(self._directory):
                layout.check_store(self._directory)
                return layout.list_segments(self._directory)
        return {}


def _get_version(file_stat: os.stat_result) -> tuple[int, int, int]:
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns
