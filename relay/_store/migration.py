"""Makes a store of the directory of an earlier collector, which has plain logs and index 1.

Every step can be repeated, and a file is deleted only once its replacement is on disk. The store's
marker is written last, so until then commands read the directory as logs, and skip duplicates.
"""

import contextlib
import os
import re
import shutil
import sqlite3
import zlib
from pathlib import Path

from relay._atof.problems import LogError
from relay._store import layout
from relay._store.collector_state import (
    CollectorState,
    convert_sqlite_errors,
    list_shards,
    make_shard_lock,
)
from relay._store.database import fetch_column, fetch_value, remove_index
from relay._store.writer import StoreWriter
from relay._util.platform import replace_file, sync_directory

_LEGACY_NAME = re.compile(r"events-(\d+of\d+)-\d+\.jsonl|\.index-(\d+of\d+)\.sqlite")
_LEGACY_INDEX_VERSION = 1
_STAGING_NAME = ".migration"
_BLOCK_BYTES = 1 << 20


def needs_migration(directory: Path) -> bool:
    """Whether `directory` has an earlier collector's files, or an interrupted migration's."""
    return directory.is_dir() and bool(
        _list_legacy_shards(directory)
        or (not layout.is_store(directory) and list_shards(directory))
    )


def migrate_directory(directory: Path) -> None:
    """Migrate `directory` if it needs that. Raises `LogError` if an earlier collector uses it."""
    if not needs_migration(directory):
        return
    if layout.is_store(directory):
        layout.check_store(directory)
    with contextlib.ExitStack() as stack:
        (migration_lock := make_shard_lock(directory, "migration")).acquire(float("inf"))
        stack.enter_context(migration_lock)
        shards = _list_legacy_shards(directory)
        for shard in shards:
            if not (lock := make_shard_lock(directory, shard)).acquire():
                raise LogError(
                    f"{directory} cannot become a store while an earlier release of Relay is "
                    f"collecting shard {shard} in it; stop that collector"
                )
            stack.enter_context(lock)
        for shard in shards:
            index_path = directory / f".index-{shard}.sqlite"
            with contextlib.closing(CollectorState(directory, shard)) as state:
                if index_path.exists():
                    _import_index(index_path, shard, state)
            for log_path in sorted(directory.glob(f"events-{shard}-*.jsonl")):
                if _LEGACY_NAME.fullmatch(log_path.name):
                    _convert_log(log_path)
            remove_index(index_path)
        sync_directory(directory)
        layout.create_store(directory, allow_other_files=True)


def _list_legacy_shards(directory: Path) -> list[str]:
    matches = filter(None, map(_LEGACY_NAME.fullmatch, os.listdir(directory)))
    return sorted({match[1] or match[2] for match in matches})


def _import_index(index_path: Path, shard: str, state: CollectorState) -> None:
    """Copy the transport's rows to `state`, and truncate the latest log to its committed size."""
    with (
        convert_sqlite_errors(index_path),
        contextlib.closing(sqlite3.connect(index_path)) as index,
    ):
        if (version := fetch_value(index, "PRAGMA user_version")) > _LEGACY_INDEX_VERSION:
            raise LogError(f"{index_path} was written by a later version of Relay")
        if not version:  # Its collector was killed while creating it.
            return
        # Bytes beyond that size were never acknowledged, so the stream will deliver them again.
        for segment, size in index.execute("SELECT segment, size FROM log"):
            log_path = index_path.with_name(f"events-{shard}-{segment:06}.jsonl")
            if log_path.exists() and log_path.stat().st_size > size:
                os.truncate(log_path, size)
        state.add_chunks(index.execute("SELECT parcel, number, body FROM part"))
        state.commit_batches(
            fetch_column(index, "SELECT id FROM parcel"),
            fetch_column(index, "SELECT id FROM run WHERE is_due"),
        )


def _convert_log(log_path: Path) -> None:
    """Replace a log with segments, whose names and contents depend only on the log."""
    directory = log_path.parent
    shutil.rmtree(staging_directory := directory / _STAGING_NAME, ignore_errors=True)
    with log_path.open("rb") as log, StoreWriter(staging_directory, is_remote=True) as writer:
        # The checksum distinguishes a log that an earlier release wrote after a migration.
        prefix = f"0-{log_path.stem}-{zlib.crc32(log.read(_BLOCK_BYTES)):08x}"
        log.seek(0)
        while lines := log.readlines(_BLOCK_BYTES):
            writer.write_lines(b"".join(lines))
    segments = layout.list_segments(staging_directory)
    for number, name in enumerate(sorted(segments, key=lambda name: segments[name].st_mtime_ns)):
        with (staging_directory / name).open("r+b") as segment:
            os.fsync(segment.fileno())
        target_path = directory / f"{prefix}-{number:03}{layout.SEGMENT_SUFFIX}"
        replace_file(staging_directory / name, target_path)
    shutil.rmtree(staging_directory)
    sync_directory(directory)
    log_path.unlink()
