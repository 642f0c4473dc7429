"""Lets a Python child follow its parent's replays, through a file that lists the active ones.

The file has two pickles: their ids, and a function that loads the most recent one.
"""

import contextlib
import functools
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from relay._replay.shared_files import create_shared_directory, is_own_file
from relay._util.files import write_atomically
from relay._util.platform import register_at_fork
from relay._util.threads import create_reentrant_lock


class SharedReplay(Protocol):
    #: Identifies the replay across all of its processes.
    id: str

    def create_loader(self) -> Callable[[], SharedReplay | None]:
        """Return a picklable function that loads the replay in another process."""


class ReplayTable:
    """The active replays that this process created. It has a file once a child needs one."""

    def __init__(self) -> None:
        self._reset_state()
        register_at_fork(after_in_child=self._reset_state)

    def _reset_state(self) -> None:
        self._lock = create_reentrant_lock()
        self._replays: list[SharedReplay] = []
        self._path: Path | None = None

    def add_replay(self, replay: SharedReplay) -> None:
        with self._lock:
            self._replays.append(replay)
            self._write_file()

    def remove_replay(self, replay: SharedReplay) -> None:
        with self._lock:
            if replay in self._replays:  # A forked child may exit its parent's block.
                self._replays.remove(replay)
                self._write_file()

    def share_file(self) -> Path:
        """Return the path of the file, which is kept up to date from now on."""
        with self._lock:
            if not (self._path and self._path.parent.is_dir()):
                self._path = create_shared_directory(self) / "replays"
                self._write_file()
            return self._path

    def _write_file(self) -> None:
        if self._path and self._path.parent.is_dir():
            replay_ids = [replay.id for replay in self._replays]
            loader = self._replays[-1].create_loader() if self._replays else None
            with contextlib.suppress(OSError):  # Each child then keeps its current replay.
                write_atomically(self._path, map(pickle.dumps, (replay_ids, loader)))


class ParentTable:
    """Reads the file of an ancestor's `ReplayTable`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = create_reentrant_lock()
        #: None until the file has been read. It keeps its value once the ancestor has exited.
        self._active_ids: list[str] | None = None
        self._loaded_replay: SharedReplay | None = None

    def find_successor(self, replay: SharedReplay) -> Any:
        """Return `replay` if it is still active, or else the most recent one that is, or None."""
        with self._lock:
            loader = None
            with contextlib.suppress(OSError), open(self._path, "rb") as file:
                if is_own_file(os.fstat(file.fileno())):
                    self._active_ids = replay_ids = pickle.load(file)
                    loaded_id = self._loaded_replay and self._loaded_replay.id
                    if replay_ids and replay.id not in replay_ids and loaded_id != replay_ids[-1]:
                        loader = pickle.load(file)
            if loader:
                self._loaded_replay = loader()
            if self._active_ids is None or replay.id in self._active_ids:
                return replay
            return (self._loaded_replay or replay) if self._active_ids else None


own_replays = ReplayTable()
get_parent_table = functools.cache(ParentTable)
register_at_fork(after_in_child=get_parent_table.cache_clear)  # Another thread may hold a lock.
