"""Records what a task or a scorer depends on besides its code, and finds what has changed since."""

import contextlib
import functools
import os
import re
import sys
import time
import types
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from pathlib import Path
from typing import Any
lazy import hashlib

from relay._atof.constants import REDACTED
from relay._bus.recording_context import get_limiters
from relay._evaluation.bytecode import list_read_names
from relay._evaluation.inspection import is_installed_path, is_own_code
from relay._evaluation.settings import (
    MAX_TEXT_LENGTH,
    Settings,
    compute_content_digest,
    list_secrets,
)
from relay._redaction.names import classify_name
from relay._values.digests import MAX_FILE_BYTES, compute_digest

#: By label. None marks state, such as a cache or a log: the trials themselves modified it.
type Digests = Mapping[str, str | None]

_FILE_PREFIX = "the file "
_MISSING_DIGEST = compute_digest(b"missing")
_is_digest = re.compile(r"[0-9a-f]{16}").fullmatch
_is_login_file = re.compile(r"[._](netrc|pgpass|htpasswd|my\.cnf)").fullmatch
#: Every call stores the first files that were read, since a later call may get them from a cache.
_MAX_SHARED_FILES = 16
#: The time between two snapshots of the values, as a multiple of the time that one takes.
_SNAPSHOT_INTERVAL_FACTOR = 100
_LIST_EVENTS = frozenset({"os.listdir", "os.scandir"})
_PROCESS_EVENTS = frozenset({"subprocess.Popen", "os.system"})
_WRITE_EVENTS = frozenset(
    {"os.mkdir", "os.rmdir", "os.remove", "os.rename", "sqlite3.connect", "shutil.rmtree"}
)
_EVENTS = _LIST_EVENTS | _PROCESS_EVENTS | _WRITE_EVENTS | {"open"}
#: A tool that searches the project reads these too.
_GENERATED_DIRECTORIES = frozenset({".relay", ".git", "__pycache__"})
#: These modules read source files, which count by their code and not by their text.
_SOURCE_READERS = frozenset(
    {
        "importlib._bootstrap_external",
        "_frozen_importlib_external",
        "importlib.metadata",
        "linecache",
    }
)

#: The label and the digest of each value as an evaluation in this process modified it.
_modified_values: set[tuple[str, str]] = set()
#: The files that each function has read during an evaluation in this process.
_read_paths: defaultdict[object, set[Path]] = defaultdict(set)


class Dependencies:
    """The dependencies of one task or scorer, during one evaluation."""

    def __init__(self, function: object) -> None:
        self._function, settings = function, Settings(function)
        self.code_hash, self._directory = settings.code_hash, settings.project_directory
        self.read_names = list_read_names(settings.hasher.names)
        self._initial_digests = settings.digests
        self._value_digests = {
            label: None if (label, digest) in _modified_values else digest
            for label, digest in settings.digests.items()
        }
        self._file_digests: dict[str, str | None] = {}
        self._digest_file = functools.cache(self._compute_file_digest)
        self._start_time, self._next_snapshot_time = time.time(), 0.0
        self.shared_digests: dict[str, str | None] = {}
        #: The labels whose digests a trial has stored.
        self._stored_labels: set[str] = set()
        self._memoized_code = {
            getattr(item, "__code__", None) for item in settings.hasher.memoized_functions
        }
        for code in self._memoized_code:
            for path in sorted(_read_paths.get(code, ())):
                self.record_read(path, code)
        _install_audit_hook()

    def find_changes(
        self, stored_digests: Iterable[Digests], modified_labels: Set[str]
    ) -> set[tuple[str, str]]:
        """Return the stored labels and digests that differ from the current ones."""
        items = {item for digests in stored_digests for item in digests.items()}
        modified_labels = {*modified_labels, *(label for label, digest in items if not digest)}
        self._stored_labels = {label for label, _ in items} - modified_labels
        return {
            (label, digest)
            for label, digest in items
            # Redaction may have replaced a digest.
            if digest and _is_digest(digest) and label not in modified_labels
            if self._get_current_digest(label) not in (None, digest)
        }

    def has_equal_files(self, digests: object) -> bool:
        """Whether the files in stored `digests` are known to be unchanged, or are credentials."""
        return isinstance(digests, dict) and all(
            digest == self._get_current_digest(label)
            if digest
            else _is_secret(self.get_path(label))
            for label, digest in digests.items()
        )

    def _get_current_digest(self, label: str) -> str | None:
        if label.startswith(_FILE_PREFIX):
            return None if REDACTED in label else self._digest_file(label)
        return self._value_digests.get(label)

    def get_digests(self, file_labels: Set[str]) -> Digests:
        """Return what to store for a call that has ended, and that read `file_labels`."""
        if (start_time := time.monotonic()) >= self._next_snapshot_time:
            self._next_snapshot_time = start_time
            self.detect_state()
            self._next_snapshot_time += (time.monotonic() - start_time) * _SNAPSHOT_INTERVAL_FACTOR
        digests = {label: self._file_digests[label] for label in sorted(file_labels)}
        self._share_labels(label for label in digests if digests[label])
        self._stored_labels.update(label for label in digests if digests[label])
        return self._value_digests | digests

    def detect_state(self) -> None:
        """Exclude the values that have been modified since the evaluation started."""
        if self._next_snapshot_time and self._initial_digests:
            digests = Settings(self._function).digests
            _modified_values.update(digests.items() - self._initial_digests.items())
            for label, _ in self._initial_digests.items() - digests.items():
                self._value_digests[label] = None

    def list_modified_paths(self, file_labels: Set[str]) -> list[Path]:
        """Return the files of `file_labels` that are no longer as digested."""
        paths = []
        for label in file_labels:
            path = self.get_path(label)
            if (digest := self._file_digests[label]) and (
                self._is_output(path) or os.path.exists(path) == (digest == _MISSING_DIGEST)
            ):
                paths.append(path)
        return paths

    def _is_output(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            return self._start_time < path.stat().st_mtime <= time.time()
        return False

    def record_write(self, path: Path) -> set[str]:
        """Exclude `path` and its directory. Return those of their labels that a trial stores."""
        labels = {self._get_label(path), self._get_label(path.parent)}
        self._file_digests |= dict.fromkeys(labels)
        stored_labels = labels & self._stored_labels
        self._stored_labels -= labels
        return stored_labels

    def record_read(self, path: Path, reader: object) -> Digests:
        """Return what to store for `path`. `reader` is own code, or None for a library."""
        # Libraries read their own caches and the system's configuration.
        if not (reader or self._is_project_file(path)) or _GENERATED_DIRECTORIES & {*path.parts}:
            return {}
        if (label := self._get_label(path)) not in self._file_digests:
            digest = self._file_digests.setdefault(
                label, None if self._is_output(path) else self._digest_file(label)
            )
            # Any other file is shared when the call ends, since a subprocess may modify it first.
            if digest and (not reader or reader in self._memoized_code):
                self._share_labels([label])
        return {label: self._file_digests[label]}

    def get_path(self, label: str) -> Path:
        return Path(os.path.abspath(self._directory / label.removeprefix(_FILE_PREFIX)))

    def _share_labels(self, labels: Iterable[str]) -> None:
        for label in labels:
            if len(self.shared_digests) < _MAX_SHARED_FILES:
                self.shared_digests[label] = self._file_digests[label]

    def _list_roots(self, path: Path) -> list[Path]:
        return [root for root in (self._directory, Path.cwd()) if path.is_relative_to(root)]

    def _is_project_file(self, path: Path) -> bool:
        return not is_installed_path(str(path)) and any(
            root.name and not any(part[0] == "." for part in path.relative_to(root).parent.parts)
            for root in self._list_roots(path)
        )

    def _get_label(self, path: Path) -> str:
        if self._list_roots(path):
            path = Path(os.path.relpath(path, self._directory))
        return _FILE_PREFIX + path.as_posix()

    def _compute_file_digest(self, label: str) -> str | None:
        path = self._directory / (name := label.removeprefix(_FILE_PREFIX))
        if _is_secret(path):
            return None
        with contextlib.suppress(OSError):
            if not path.exists():
                is_temporary = os.path.isabs(name) or "/tmp" in f"/{name}"
                return None if is_temporary else _MISSING_DIGEST
            if path.is_dir() and path.resolve() not in (self._directory.resolve(), Path.cwd()):
                names = sorted(item for item in os.listdir(path) if item[0] not in "._")
                return compute_digest(os.fsencode("/".join(names)))
            if not path.is_file():
                return None
            if (size := path.stat().st_size) > MAX_FILE_BYTES:
                return compute_digest(b"%d" % size)
            with path.open("rb") as file:
                if size <= MAX_TEXT_LENGTH:
                    return compute_content_digest(file.read(size), list_secrets())
                return compute_digest(hashlib.file_digest(file, "sha256").digest())
        return None


class FileObserver:
    """Collects the files that one call uses, if it is among the context's limiters.

    Limiters are the only part of the context that every thread and pool inherits.
    """

    def __init__(self, dependencies: Dependencies, on_write: Callable[[set[str]], None]) -> None:
        #: `on_write` is called before the call modifies files whose digests are stored.
        self.dependencies, self._on_write = dependencies, on_write
        #: The files that have been read so far, by this call or perhaps for it.
        self.file_digests = ChainMap({}, dependencies.shared_digests)
        self.has_subprocess = False

    def record_access(self, path: Path, reader: object, *, is_write: bool) -> None:
        if not is_write:
            self.file_digests.update(self.dependencies.record_read(path, reader))
        elif labels := self.dependencies.record_write(path):
            self._on_write(labels)

    def detect_subprocess_writes(self) -> None:
        """Record what the call's subprocesses have modified, which the audit hook does not see."""
        if self.has_subprocess:
            for path in self.dependencies.list_modified_paths(set(self.file_digests)):
                self.record_access(path, None, is_write=True)

    def get_digests(self) -> Digests:
        self.detect_subprocess_writes()
        return self.dependencies.get_digests(set(self.file_digests))


def _is_secret(path: Path) -> bool:
    return any(map(classify_name, (path.stem, path.parent.name))) or bool(_is_login_file(path.name))


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        # An exception would propagate to the program's own `open`.
        with contextlib.suppress(Exception):
            if observers := [item for item in get_limiters() if isinstance(item, FileObserver)]:
                _record_event(event, arguments, observers, sys._getframe().f_back)


def _record_event(
    event: str,
    arguments: tuple[Any, ...],
    observers: Iterable[FileObserver],
    frame: types.FrameType | None,
) -> None:
    if event in _PROCESS_EVENTS:
        for observer in observers:
            observer.has_subprocess = True
        return
    if not (caller := _find_caller(frame)):
        return
    is_write = event in _WRITE_EVENTS
    if event == "open":
        is_write = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    elif is_write and type(arguments[-1]) is int and arguments[-1] != -1:
        return  # The path is relative to a directory's descriptor.
    reader = caller.f_code if is_own_code(caller.f_globals) else None
    for name in arguments[: 1 + (event == "os.rename")]:
        path = Path(os.path.abspath(os.fsdecode(name)))
        if reader and not is_write:
            _read_paths[reader].add(path)
        for observer in observers:
            observer.record_access(path, reader, is_write=is_write)


def _find_caller(frame: types.FrameType | None) -> types.FrameType | None:
    """Return the innermost frame outside the standard library, unless it is Relay's."""
    while frame:
        name = str(frame.f_globals.get("__name__"))
        if (package := name.partition(".")[0]) == "relay" or name in _SOURCE_READERS:
            break
        if package not in sys.stdlib_module_names or is_own_code(frame.f_globals):
            return frame
        frame = frame.f_back
    return None
