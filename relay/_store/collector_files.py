"""Removes runs from the files that a collector keeps beside the segments."""

import contextlib
import re
from pathlib import Path

from relay._runs.output import get_file_id
from relay._store.collector_state import CollectorState, list_shards
from relay._store.layout import TRAJECTORIES_NAME

_find_media_names = re.compile(rb'"media/([0-9a-f]{32})\.').findall


def remove_collected_runs(directory: Path, uuids: set[str], *, is_erasing: bool) -> None:
    """Remove the files of the runs whose spans are `uuids`. The caller must hold the index lock.

    A run's id can change when earlier events arrive, so any of its spans may name a trajectory.
    """
    for shard in list_shards(directory) if is_erasing else ():
        with contextlib.closing(CollectorState(directory, shard)) as state:
            state.update_runs(uuids)
    if not (trajectory_directory := directory / TRAJECTORIES_NAME).is_dir():
        return
    file_ids = set(map(get_file_id, uuids))
    removed_paths: list[Path] = []
    kept_paths: list[Path] = []
    for path in trajectory_directory.glob("*.json"):
        parts = path.stem.split("-")
        suffixes = ("-".join(parts[index:]) for index in range(1, len(parts)))
        (kept_paths if file_ids.isdisjoint(suffixes) else removed_paths).append(path)
    # Media go first, so that an interrupted removal still finds the references to them.
    if (media_directory := trajectory_directory / "media").is_dir() and (
        is_erasing or _read_media_names(removed_paths)
    ):
        kept_names = _read_media_names(kept_paths)
        for path in media_directory.iterdir():
            if path.name.partition(".")[0] not in kept_names and path.is_file():
                path.unlink(missing_ok=True)
    # A temporary file is a killed collector's, because a live one holds the index lock to write.
    for path in (*removed_paths, *trajectory_directory.glob(".relay-*.tmp")):
        path.unlink(missing_ok=True)


def _read_media_names(trajectory_paths: list[Path]) -> set[str]:
    names: set[str] = set()
    for path in trajectory_paths:
        with contextlib.suppress(FileNotFoundError):
            names.update(map(bytes.decode, _find_media_names(path.read_bytes())))
    return names
