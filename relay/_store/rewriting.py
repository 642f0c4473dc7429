"""Rewrites segments without some of their lines. Every caller must hold the index lock."""

import contextlib
import os
import zlib
from array import array
from bisect import bisect_left
from pathlib import Path

from relay._atof import frames
from relay._atof.zstd import LAST_BLOCK
from relay._store import layout
from relay._store.assignment import remove_run_rows
from relay._store.database import (
    IN_LIST,
    Database,
    commit_changes,
    encode_list,
    fetch_rows,
    is_disk_full,
    replace_rows,
)
from relay._store.locks import FileLock
from relay._store.parsing import parse_event
from relay._store.reader import Frame, StaleSegmentError, list_frames, read_segment
from relay._util.platform import open_file, replace_file, sync_directory

TEMPORARY_NAME = "rewrite.tmp"
_APPEND_LOCK_TIMEOUT = 30.0


def remove_runs(
    directory: Path, database: Database, runs: list[int], other_segments: list[str]
) -> None:
    """Remove `runs` from their segments and the index, and invalid lines from `other_segments`."""
    removed_lines: dict[str, dict[int, set[int]]] = {name: {} for name in other_segments}
    source = f"location JOIN frame ON number = frame WHERE run {IN_LIST}"
    rows = fetch_rows(database, "segment, frame, hex(lines)", source, encode_list(runs))
    for name, frame, lines in rows:
        line_numbers = array("I", bytes.fromhex(lines))
        removed_lines.setdefault(name, {}).setdefault(frame, set()).update(line_numbers)
    remove_run_rows(database, runs)
    for name, lines_by_frame in removed_lines.items():
        with lock_segment(directory, name):
            _rewrite_segment(directory, database, name, lines_by_frame)
    sync_directory(directory)
    # If this is never committed, the next update finds that the segments have changed.
    commit_changes(database)


def lock_segment(directory: Path, name: str) -> FileLock:
    return layout.acquire_lock(directory, f"{name}.append", _APPEND_LOCK_TIMEOUT)


def _rewrite_segment(
    directory: Path, database: Database, name: str, removed_lines: dict[int, set[int]]
) -> None:
    """Replace a segment with a copy that lacks `removed_lines`, and update the rows about it."""
    segment = read_segment(directory / name)
    indexed_frames = {frame.offset: frame for frame in list_frames(database, name)}
    if not all(frame.matches(segment) for frame in indexed_frames.values()):
        raise StaleSegmentError(name)
    output_size, kept_frames = 0, dict[int, bytes]()
    for offset, data in frames.split_frames(segment):
        frame = indexed_frames.get(offset)
        is_open = offset + len(data) == len(segment) and not data.endswith(frames.TRAILER)
        line_numbers = removed_lines.get(frame.number, set()) if frame else set()
        is_damaged = bool(frame and frame.damage)
        if line_numbers or is_damaged or is_open:
            data, removed_sizes = _recompress_frame(data, line_numbers, is_damaged)
            frame = frame and _renumber_lines(database, frame, removed_sizes)
        if frame:
            database.execute("DELETE FROM frame WHERE number = ?", [frame.number])
            if data:
                frame = frame._replace(
                    offset=output_size, size=len(data), checksum=zlib.crc32(data), damage=0
                )
                replace_rows(database, "frame", [frame])
        output_size += len(data)
        kept_frames[offset] = data
    database.execute("REPLACE INTO segment VALUES (?, NULL, NULL)", [name])
    if not (output := b"".join(kept_frames.values())):
        (directory / name).unlink(missing_ok=True)
        return
    temporary_path = directory / TEMPORARY_NAME
    try:
        with open(temporary_path, "wb", opener=open_file) as file:
            file.truncate()
            file.write(output + frames.TRAILER * (not output.endswith(frames.TRAILER)))
            file.flush()
            os.fsync(file.fileno())
        replace_file(temporary_path, directory / name)
    except OSError as error:
        if not is_disk_full(error):
            raise
        temporary_path.unlink(missing_ok=True)
        _move_frames(directory, name, kept_frames)
    finally:
        temporary_path.unlink(missing_ok=True)


def _move_frames(directory: Path, name: str, kept_frames: dict[int, bytes]) -> None:
    """Replace a segment with a new one, using free space for only one frame at a time.

    `kept_frames` has the new bytes of the frame at each offset. A kill can leave one frame in both
    segments, and readers ignore the duplicate events.
    """
    target_name = layout.make_segment_name()
    target_path = directory / target_name
    with lock_segment(directory, target_name):
        for offset, data in reversed(kept_frames.items()):
            target_size = target_path.stat().st_size if target_path.exists() else 0
            try:
                with open(target_path, "ab", opener=open_file) as file:
                    file.write(data + frames.TRAILER * (not offset))
                    file.flush()
                    os.fsync(file.fileno())
            except OSError:
                with contextlib.suppress(OSError):
                    if target_size:
                        os.truncate(target_path, target_size)
                    else:
                        target_path.unlink()
                raise
            sync_directory(directory)
            os.truncate(directory / name, offset)
    (directory / name).unlink()


def _recompress_frame(
    data: bytes, line_numbers: set[int], is_damaged: bool
) -> tuple[bytes, dict[int, int]]:
    """Return a closed frame, or b"" if no line remains, and the size of each removed line."""
    encoder, removed_sizes = frames.FrameEncoder(), {}
    chunks = [encoder.start_frame(frames.get_writer_id(data))]
    pending_lines = bytearray()
    for number, line in enumerate(frames.iter_lines(data)):
        if number in line_numbers or (is_damaged and not parse_event(line)):
            removed_sizes[number] = len(line)
            continue
        if len(pending_lines) > frames.CHUNK_BYTES:
            chunks.append(encoder.encode_chunk(pending_lines))
            pending_lines.clear()
        pending_lines += line
    if not pending_lines:
        return b"", removed_sizes
    return b"".join((*chunks, encoder.encode_chunk(pending_lines), LAST_BLOCK)), removed_sizes


def _renumber_lines(database: Database, frame: Frame, removed_sizes: dict[int, int]) -> Frame:
    removed = list(removed_sizes)
    query = "SELECT run, lines FROM location WHERE frame = ?"
    for run, lines in database.execute(query, [frame.number]).fetchall():
        numbers = array("I", [line - bisect_left(removed, line) for line in array("I", lines)])
        database.execute(
            "UPDATE location SET lines = ? WHERE run = ? AND frame = ?",
            (numbers.tobytes(), run, frame.number),
        )
    return frame._replace(
        line_count=frame.line_count - bisect_left(removed, frame.line_count),
        content_size=max(frame.content_size - sum(removed_sizes.values()), 1),
    )
