"""Appends each batch to a store exactly once.

A batch's id is recorded before its events are written, and marked as stored after they are synced.
So a redelivered batch is skipped, or compared with the segments if its write was interrupted.
"""

import contextlib
import io
import os
from pathlib import Path

from relay._atof import frames
from relay._store import layout
from relay._store.collector_state import CollectorState, make_shard_lock
from relay._store.migration import migrate_directory
from relay._store.writer import StoreWriter
from relay._subscribers.nats.message import RunEntry
from relay._util.platform import open_file, sync_directory

# How far a file's modification time may be behind the clock.
_CLOCK_TOLERANCE_SECONDS = 60


class BatchWriter:
    """The only writer of `shard` in `directory`, which it makes a store."""

    def __init__(self, directory: Path, shard: str) -> None:
        self._directory = directory
        migrate_directory(directory)
        layout.create_store(directory, allow_other_files=True)
        with contextlib.ExitStack() as stack:
            if not (lock := make_shard_lock(directory, shard)).acquire():
                raise OSError(f"another collector is writing shard {shard} in {directory}")
            stack.enter_context(lock)
            self.state = stack.enter_context(contextlib.closing(CollectorState(directory, shard)))
            self._writer = stack.enter_context(StoreWriter(directory, is_remote=True))
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def write_batches(self, batches: dict[str, tuple[list[RunEntry], bytes]]) -> None:
        """Write each batch's events durably. Its messages may be acknowledged once this returns."""
        if not batches:
            return
        jsonl = b"".join(batch_jsonl for _, batch_jsonl in batches.values())
        if attempt_times := self.state.begin_batches(batches):
            jsonl = self._omit_stored_lines(jsonl, min(attempt_times.values()))
        self._writer.write_lines(jsonl, sync=True)
        run_keys = {entry.run for entries, _ in batches.values() for entry in entries}
        self.state.commit_batches(batches, run_keys)

    def _omit_stored_lines(self, jsonl: bytes, attempt_time: float) -> bytes:
        """Return the lines that no segment has been given since `attempt_time`."""
        missing_lines = dict.fromkeys(io.BytesIO(jsonl))
        for name, file_stat in layout.list_segments(self._directory).items():
            if file_stat.st_mtime < attempt_time - _CLOCK_TOLERANCE_SECONDS:
                continue
            with (
                contextlib.suppress(FileNotFoundError),
                open(self._directory / name, "r+b", opener=open_file) as segment,
            ):
                content = segment.read()
                os.fsync(segment.fileno())  # The interrupted write may not have been synced.
                for _, frame in frames.split_frames(content):
                    for line in frames.iter_lines(frame):
                        missing_lines.pop(line, None)
        sync_directory(self._directory)
        return b"".join(missing_lines)
