"""A private temporary directory, for the state that a process shares with its descendants."""

import contextlib
import functools
import os
import re
import shutil
import socket
import sys
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path

from relay._bus.shutdown.hooks import final_handlers
from relay._util.platform import IS_WINDOWS, try_lock

#: The process that created each directory. A forked child inherits its parent's entries.
_owner_pids: dict[str, int] = {}


def find_temporary_directory() -> str:
    try:
        return tempfile.gettempdir()
    except OSError:
        # A container with a read-only file system still has this, and `multiprocessing` needs it.
        return "/dev/shm"


def create_shared_directory(owner: object) -> Path:
    """Create a directory that is removed when `owner` is collected, or this process exits."""
    _schedule_cleanup()
    prefix = f"{_get_name_prefix()}{os.getpid()}-"
    path = tempfile.mkdtemp(prefix=prefix, dir=find_temporary_directory())
    _owner_pids[path] = os.getpid()
    weakref.finalize(owner, _remove_directory, path).atexit = False
    return Path(path)


@contextlib.contextmanager
def transfer_directories() -> Iterator[None]:
    """Give this process's directories to a child that is forked in the block."""
    pid = os.getpid()
    paths = [path for path, owner_pid in _owner_pids.copy().items() if owner_pid == pid]
    for path in paths:
        with contextlib.suppress(OSError):
            try_lock(os.open(path, os.O_RDONLY))  # The pid in its name no longer marks it as used.
    yield
    _owner_pids.update(dict.fromkeys(paths, 0 if os.getpid() == pid else os.getpid()))


def remove_directories() -> None:
    for path in list(_owner_pids):
        _remove_directory(path)


def _is_process_running(pid: int) -> bool:
    """Whether this user has a process `pid`. It is for POSIX only."""
    with contextlib.suppress(OSError, OverflowError):
        os.kill(pid, 0)
        return True
    return False


def is_own_file(status: os.stat_result) -> bool:
    return sys.platform == "win32" or status.st_uid == os.geteuid()


def _get_name_prefix() -> str:
    """Identify the host and PID namespace, since several may share a temporary directory."""
    namespace = socket.gethostname()
    with contextlib.suppress(OSError):
        namespace += os.readlink("/proc/self/ns/pid")
    return f"relay-{zlib.crc32(os.fsencode(namespace)):08x}-"


def _remove_directory(path: str) -> None:
    if _owner_pids.pop(path, None) == os.getpid():
        shutil.rmtree(path, ignore_errors=True)


@functools.cache
def _schedule_cleanup() -> None:
    """Remove this process's directories at exit, and now those of processes that were killed."""
    final_handlers.append(remove_directories)
    if IS_WINDOWS:
        return
    match_name = re.compile(rf"{_get_name_prefix()}(\d+)-\w+").fullmatch
    with contextlib.suppress(OSError), os.scandir(find_temporary_directory()) as entries:
        for entry in entries:
            if (match := match_name(entry.name)) and not _is_process_running(int(match[1])):
                with contextlib.suppress(OSError):
                    if entry.is_dir() and is_own_file(entry.stat(follow_symlinks=False)):
                        _remove_unless_locked(entry.path)


def _remove_unless_locked(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if try_lock(descriptor):
            shutil.rmtree(path)
    finally:
        os.close(descriptor)
