"""The ``relay tail`` command."""

import argparse
import functools
import io
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn, cast

from relay._atof.constants import Json
from relay._atof.frames import get_writer_id
from relay._atof.history import HistoryParser
from relay._atof.lines import LineReader
from relay._atof.problems import LogError, Problem
from relay._atof.sources import copy_pipe, get_display_name, open_decompressed, open_source
from relay._atof.splitting import LineSplitter
from relay._cli.common import disable_pydantic_plugins, load_prices
from relay._cli.reporting import print_error
from relay._formats.detection import detect_format, is_log
from relay._inputs.paths import DEFAULT_STORE, find_inputs, is_store_input, list_files
from relay._redaction.redactor import Redactor, get_default_redactor
from relay._runs.files import RunReader
from relay._runs.run import Run
from relay._terminal.live import FRAME_INTERVAL_SECONDS, LiveView
from relay._terminal.screen import Screen
from relay._util.platform import open_file, read_at
lazy from relay._store.following import StoreFollower


class _Snapshot(NamedTuple):
    run: Run
    is_skipped: bool


#: An event with its time, a trajectory, the uuids of a dead writer's open scopes, an invalid line,
#: a fatal error, or None at the end of an input.
type _Message = tuple[Json, int] | _Snapshot | list[str] | Problem | Exception | None

_MAX_QUEUED_MESSAGES = 1000


class _FollowedFile(io.RawIOBase):
    """A file whose reads block until it grows. It reports EOF only once rotated or truncated."""

    def __init__(self, path: Path, file: io.FileIO, on_idle: Callable[[], None]) -> None:
        self._path = path
        self._file = file
        self._on_idle = on_idle
        #: Compared with the file's content, to detect that it was truncated and has grown again.
        self._last_bytes_read = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        is_rotated = False
        while not self._is_rewritten():
            if byte_count := self._file.readinto(buffer):
                self._last_bytes_read = bytes(buffer[max(byte_count - 256, 0) : byte_count])
                return byte_count
            if is_rotated:
                break
            # Read once more after a rotation, for data that was written just before it.
            is_rotated = self._is_rotated()
            self._on_idle()
        return 0

    def _is_rewritten(self) -> bool:
        size = len(self._last_bytes_read)
        return read_at(self._file.fileno(), size, self._file.tell() - size) != self._last_bytes_read

    def _is_rotated(self) -> bool:
        try:
            return not os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))
        except FileNotFoundError:
            return False


def _is_read_once(path: str) -> bool:
    """Whether `path` is a pipe or a gzip file, which cannot be followed."""
    is_special = os.path.exists(path) and not os.path.isfile(path)
    return is_special or path == "-" or path.endswith(".gz")


def _follow_path(path: str, on_idle: Callable[[], None]) -> Iterator[io.BufferedReader]:
    """Yield the file at `path`, and then the new file after each rotation or truncation."""
    if _is_read_once(path):
        with open_source(path) as file:
            yield file
        return
    while True:
        with open(path, "rb", buffering=0, opener=open_file) as raw_file:
            followed_file = io.BufferedReader(_FollowedFile(Path(path), raw_file, on_idle), 1 << 18)
            yield open_decompressed(cast(io.BufferedReader, followed_file))


def _follow_log(
    path: str, redactor: Redactor | None, skips_existing: bool, send: Callable[[_Message], None]
) -> None:
    reader: LineReader | None = None
    redact = redactor.redact_jsonl if redactor else None

    def wait_for_data() -> None:
        nonlocal skips_existing
        skips_existing = False
        # A single invalid line may be a partial write, so it does not make the file invalid.
        if reader and reader.line_count > 1:
            reader.check_format()
        time.sleep(FRAME_INTERVAL_SECONDS)

    for file in _follow_path(path, wait_for_data):
        if detect_format(file) != "atof":
            if _is_read_once(path):
                with copy_pipe(file, get_display_name(path)) as source:
                    for run in RunReader(False, send, bool(redactor)).read_runs([source]):
                        send(_Snapshot(run, skips_existing))
                return
            _follow_trajectories(path, redactor, skips_existing, send)
        reader = LineReader(path, HistoryParser().parse_json, send)
        for record, micros, _ in reader.iter_records(LineSplitter(file, redact, is_followed=True)):
            if not skips_existing:
                send((record, micros))
        reader.check_format()


def _follow_trajectories(
    path: str, redactor: Redactor | None, skips_existing: bool, send: Callable[[_Message], None]
) -> NoReturn:
    """Read the runs of a file or a directory again after each change."""
    report_problem, report_error = functools.cache(send), functools.cache(print_error)
    previous_versions = None
    while True:
        start_time = time.monotonic()
        try:
            files = list_files(find_inputs([path]))
            versions = [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, files)]
            if versions != previous_versions:
                previous_versions = versions
                for run in RunReader(False, report_problem, bool(redactor)).read_runs(files):
                    send(_Snapshot(run, skips_existing))
        except (LogError, FileNotFoundError) as error:  # The writer may not have finished.
            report_error(f"{error}; waiting for a change")
        skips_existing = False
        # The whole input is read each time, so this limits the CPU use to half of a core.
        time.sleep(max(FRAME_INTERVAL_SECONDS, time.monotonic() - start_time))


def _has_trajectories(path: str) -> bool:
    """Whether `path` is a directory that is not a store, and has a file that is not an ATOF log."""
    if not os.path.isdir(path) or is_store_input(path):
        return False
    try:
        return not all(map(is_log, list_files(find_inputs([path]))))
    except LogError:
        return False


def _follow_store(
    path: str, redactor: Redactor | None, skips_existing: bool, send: Callable[[_Message], None]
) -> None:
    if _has_trajectories(path):
        _follow_trajectories(path, redactor, skips_existing, send)
    redact = redactor.redact_jsonl if redactor else None
    follower = StoreFollower(Path(path), redact, send, skips_existing=skips_existing)
    if not os.path.exists(path):
        print_error(f"waiting for a store at {os.path.abspath(path)}")
    while True:
        for event in follower.read_new_events():
            send(event)
        if uuids := follower.pop_abandoned_scopes():
            send(uuids)
        time.sleep(FRAME_INTERVAL_SECONDS)


def _is_store_path(path: str) -> bool:
    """Whether `path` is a directory or a store's segment, or is missing and has no extension."""
    if path != "-" and os.path.isfile(path):
        with open(path, "rb", opener=open_file) as file:
            return bool(get_writer_id(file.peek()))
    return path != "-" and (os.path.isdir(path) or not (os.path.exists(path) or Path(path).suffix))


def main(options: argparse.Namespace) -> None:
    load_prices(options.prices)
    disable_pydantic_plugins()
    screen = Screen(sys.stdout)
    view = LiveView(screen, is_live=screen.is_terminal)
    redactor = None if options.no_redact else get_default_redactor()
    messages: queue.Queue[_Message] = queue.Queue(_MAX_QUEUED_MESSAGES)

    def follow_input(path: str) -> None:
        try:
            follow = _follow_store if _is_store_path(path) else _follow_log
            follow(path, redactor, options.new, messages.put)
        except Exception as error:
            messages.put(error)
        messages.put(None)

    paths = {os.path.abspath(path): path for path in options.files or [DEFAULT_STORE]}.values()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Each input has a thread, because reading a pipe or a followed file blocks.
        for path in paths:
            threading.Thread(target=follow_input, args=[path], daemon=True).start()
        _draw_messages(messages, view, len(paths))
    except KeyboardInterrupt:
        pass  # Ctrl-C is the normal way to end this command.
    finally:
        view.close()


def _draw_messages(messages: queue.Queue[_Message], view: LiveView, input_count: int) -> None:
    while input_count:
        try:
            message = messages.get(timeout=FRAME_INTERVAL_SECONDS)
        except queue.Empty:
            view.draw_frame()
            continue
        if message is None:
            input_count -= 1
        elif isinstance(message, Exception):
            raise message
        elif isinstance(message, Problem):
            print_error(str(message) if message.is_warning else f"{message}; skipped")
        elif isinstance(message, _Snapshot):
            view.add_trajectory(message.run, is_skipped=message.is_skipped)
        elif isinstance(message, list):
            view.abandon_scopes(message)
        else:
            view.add_records([message])
