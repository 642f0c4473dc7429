"""The files of a store, and its creation. docs/store.md specifies the format."""

import contextlib
import os
import time
from pathlib import Path

import orjson

from relay._atof.problems import LogError
from relay._store.locks import FileLock
from relay._util.files import write_atomically

FORMAT_VERSION = 1
SEGMENT_SUFFIX = ".jsonl.zst"
INDEX_NAME = "index.sqlite"
LOCKS_NAME = "locks"
TRAJECTORIES_NAME = "trajectories"

_MARKER_NAME = "store.json"
_LEASE_PREFIX = "lease-"
# A model call or a tool can take minutes without an event.
_LEASE_MINUTES = 10
_FORMAT_NAME = "relay-store"
# A directory that has only these counts as empty. The last is a concurrent creator's.
_IGNORED_PREFIXES = (".gitignore", ".gitkeep", ".DS_Store", "lost+found", ".relay-")


def is_store(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a store, of any format version."""
    return _read_version(Path(path)) is not None


def check_store(directory: Path) -> None:
    """Raise `LogError` unless `directory` is a store that this release can read and write."""
    if (version := _read_version(directory)) is None:
        reason = f"it has no valid {_MARKER_NAME}" if directory.exists() else "it does not exist"
        raise LogError(f"{directory} is not a store: {reason}")
    if version != FORMAT_VERSION:
        raise LogError(
            f"{directory} has store format version {version}, but this release of Relay supports "
            f"only version {FORMAT_VERSION}; upgrade Relay"
        )


def create_store(directory: Path, *, allow_other_files: bool = False) -> None:
    """Make `directory` a store, unless it is one. Raises `LogError` if it has other files."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    # List the directory first, because a concurrent creator writes the marker before other files.
    names = [name for name in os.listdir(directory) if not name.startswith(_IGNORED_PREFIXES)]
    if not is_store(directory):
        if names and not allow_other_files:
            raise LogError(
                f"{directory} is not a store, and is not empty (it has {min(names)!r}); "
                "use a new or empty directory"
            )
        marker = {"format": _FORMAT_NAME, "version": FORMAT_VERSION}
        write_atomically(directory / _MARKER_NAME, [orjson.dumps(marker), b"\n"], sync=True)
    check_store(directory)
    if not (directory / ".gitignore").exists():
        write_atomically(directory / ".gitignore", [b"*\n"])
    (directory / LOCKS_NAME).mkdir(0o700, exist_ok=True)


def is_empty(directory: Path) -> bool:
    """Whether `directory` is missing, or has no files that prevent it from becoming a store."""
    names = os.listdir(directory) if directory.exists() else ()
    return all(name.startswith(_IGNORED_PREFIXES) for name in names)


def make_segment_name() -> str:
    timestamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
    return f"{timestamp}-{os.urandom(4).hex()}{SEGMENT_SUFFIX}"


def list_segments(directory: Path) -> dict[str, os.stat_result]:
    """Return the status of each segment by its file name, oldest first."""
    segments = {}
    for name in sorted(os.listdir(directory)):
        if name.endswith(SEGMENT_SUFFIX):
            with contextlib.suppress(FileNotFoundError):
                segments[name] = os.stat(os.path.join(directory, name))
    return segments


def measure_size(directory: Path) -> int:
    """Return the bytes of the store and its trajectories, without SQLite's temporary files."""
    names = [name for name in os.listdir(directory) if not name.endswith(("-wal", "-shm"))]
    return _sum_file_sizes(directory, names) + measure_trajectories(directory)


def measure_trajectories(directory: Path) -> int:
    entries = os.walk(directory / TRAJECTORIES_NAME)
    return sum(_sum_file_sizes(parent, names) for parent, _, names in entries)


def _sum_file_sizes(directory: str | Path, names: list[str]) -> int:
    size = 0
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            size += os.path.getsize(os.path.join(directory, name))
    return size


def make_lock(directory: Path, name: str) -> FileLock:
    """Return one of the store's locks, not yet acquired.

    `name` is ``index``, a writer's id with ``.writer``, or a segment's name with ``.owner`` or
    ``.append``.
    """
    return FileLock(directory / LOCKS_NAME / f"{name}.lock")


def acquire_lock(directory: Path, name: str, timeout: float) -> FileLock:
    """Return one of the store's locks, which a ``with`` block releases, or raise `TimeoutError`."""
    if not (lock := make_lock(directory, name)).acquire(timeout):
        raise TimeoutError(f"another process has held {lock.path} for more than {timeout:g} s")
    return lock


def make_lease(last_event_micros: int) -> str:
    """Return a writer id for a remote process, which is alive until its run has long been idle."""
    return f"{_LEASE_PREFIX}{last_event_micros // 60_000_000 + 1 + _LEASE_MINUTES}"


def is_lease_valid(writer_id: str) -> bool:
    expiry_minute = writer_id.removeprefix(_LEASE_PREFIX)
    return expiry_minute != writer_id and time.time() < 60 * int(expiry_minute)


def is_writer_alive(directory: Path, writer_id: str) -> bool:
    if is_lease_valid(writer_id):
        return True
    return make_lock(directory, f"{writer_id}.writer").is_held_elsewhere()


def _read_version(directory: Path) -> object:
    try:
        marker = orjson.loads((directory / _MARKER_NAME).read_bytes())
    except FileNotFoundError, NotADirectoryError, IsADirectoryError, orjson.JSONDecodeError:
        return None
    is_marker = type(marker) is dict and marker.get("format") == _FORMAT_NAME
    return marker.get("version") if is_marker else None
