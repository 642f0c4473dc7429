"""The subscriber that writes to a store."""

import contextlib
import math
import os
import time
from datetime import timedelta
from pathlib import Path
from typing import Self, Unpack

from relay._atof.event import Batch
from relay._atof.problems import LogError
from relay._store.layout import measure_size
from relay._store.writer import StoreWriter
from relay._subscribers.base import Subscriber, SubscriberOptions
from relay._util.platform import register_at_fork
from relay._util.threads import BackgroundThread, create_lock, sleep
lazy from relay._store.maintenance import maintain_store

# A program that exits sooner never loads SQLite, the codecs or the prices.
_MAINTENANCE_DELAY = 2.0
_SLICE_SECONDS = 0.25
# The pause between slices, in which another process can lock the index.
_PAUSE_SECONDS = 0.025
_BACKOFF_BYTES_PER_SECOND = 10_000_000
_MAX_AGE_CHECK_INTERVAL = 60.0
_DEREGISTRATION_SECONDS = 60.0
_FORK_TIMEOUT = 2.0

# Held while this process has the index open. A fork waits for it, because SQLite's state is invalid
# in the child. If that wait times out, the lock stays held in the child, which then only appends.
_maintenance_lock = create_lock()


def _wait_for_maintenance() -> None:
    if _maintenance_lock.acquire(timeout=_FORK_TIMEOUT):
        _maintenance_lock.release()


register_at_fork(before=_wait_for_maintenance)


class Store(Subscriber):
    """A subscriber that adds events to a store, which many processes can write to at once.

    The index is updated in the background. Nothing is deleted unless a limit is given, and a run
    that is still running is never deleted. A new store can be read only by its owner.

    Args:
        path: The directory. It must be a store, empty or missing.
        max_bytes: The size of the directory above which the oldest runs are deleted.
        max_age: How long a run is kept after its last event, in seconds or as a `timedelta`.
        **options: The options of `Subscriber`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = ".relay",
        *,
        max_bytes: int | None = None,
        max_age: float | timedelta | None = None,
        **options: Unpack[SubscriberOptions],
    ) -> None:
        super().__init__(**options)
        max_age = max_age.total_seconds() if isinstance(max_age, timedelta) else max_age
        for name, limit in {"max_bytes": max_bytes, "max_age": max_age}.items():
            if limit is not None and type(limit) not in (int, float):
                expected = "a number" if name == "max_bytes" else "seconds or a timedelta"
                raise TypeError(f"{name} must be {expected}, not {limit!r}")
            if limit is not None and not 0 < limit < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {limit}")
        # Make the path absolute now, in case the program changes directory later.
        self._path = Path(path).expanduser().absolute()
        self._max_bytes, self._max_age = max_bytes, max_age
        self._writer: StoreWriter | None = None
        self._is_maintaining = self._has_maintained = self._has_overrun = False
        self._is_age_check_due = True

    @property
    def path(self) -> Path:
        """The store's directory, as an absolute path."""
        return self._path

    def register(self) -> Self:
        """Create the store if needed, and start receiving events.

        Raises `OSError` if it cannot be written, and `LogError` if `path` is a directory with other
        files or a store of a later format version.
        """
        self._get_writer()
        return super().register()

    def on_batch(self, events: Batch) -> None:
        """Append the events, retrying for as long as the store cannot be written."""
        delay = max(_MAINTENANCE_DELAY, self._get_backoff_seconds())
        self.call_later(delay, self._start_maintenance)
        if self._max_age and not self._has_maintained:
            self.call_later(_MAINTENANCE_DELAY, self._check_age)
        self.retrying(lambda: self._get_writer().write_lines(events.to_jsonl()))

    def on_fork(self) -> None:
        """Make a forked child append to a segment of its own."""
        self._writer = None
        self._is_maintaining = self._has_maintained = self._has_overrun = False

    def on_close(self) -> None:
        """Close the segment, and enforce the limits."""
        is_indexing_cheap = (
            self._has_maintained and not self._has_overrun and self._get_backoff_seconds() < 1
        )
        if writer := self._writer:
            self._writer = None
            writer.close()
        is_oversized = (
            self._max_bytes and self._path.exists() and measure_size(self._path) > self._max_bytes
        )
        if self._max_age or is_oversized or is_indexing_cheap:
            self._is_age_check_due = True
            timeout = self.shutdown_timeout / 2 if self._max_age or is_oversized else _SLICE_SECONDS
            self._maintain_slice(timeout)

    def _complete_deregistration(self) -> None:
        # The index grows as it catches up, so the size is known only once it is complete.
        if self._max_bytes and self._path.exists():
            self._maintain_slice(_DEREGISTRATION_SECONDS)

    def _get_destination(self) -> str:
        return os.path.normcase(os.path.realpath(self._path))

    def _get_writer(self) -> StoreWriter:
        self._writer = self._writer or StoreWriter(self._path)
        return self._writer

    def _get_backoff_seconds(self) -> float:
        """Return a delay that keeps the repeated indexing of a long run to a small share of CPU."""
        return self._writer.frame_content_bytes / _BACKOFF_BYTES_PER_SECOND if self._writer else 0

    def _start_maintenance(self) -> None:
        """Start a thread, so that events never wait for the index."""
        if self._is_maintaining:
            self.call_later(_MAINTENANCE_DELAY, self._start_maintenance)
            return

        def maintain_until_current() -> None:
            try:
                is_done = False
                while self._writer and not is_done:
                    start_time = time.thread_time()
                    is_done = self._maintain_slice(_SLICE_SECONDS)
                    # A slice cannot stop inside a large run, and the next would index it again.
                    overrun_seconds = max(time.thread_time() - start_time - 2 * _SLICE_SECONDS, 0)
                    self._has_overrun = overrun_seconds > 0
                    thread.mark_idle()
                    # A pause would let a fast writer exceed `max_bytes`.
                    pause_factor = 0 if self._max_bytes else 10
                    sleep(_PAUSE_SECONDS + pause_factor * overrun_seconds)
                    thread.mark_busy()
            finally:
                self._is_maintaining = False

        thread = BackgroundThread(maintain_until_current)
        self._is_maintaining = self._has_maintained = True
        with contextlib.suppress(RuntimeError):  # No thread can start once Python is exiting.
            thread.start()

    def _check_age(self) -> None:
        """Start maintenance periodically, because runs expire even if no event arrives."""
        if self._max_age:
            self._is_age_check_due = True
            self._start_maintenance()
            interval = min(max(self._max_age / 4, _MAINTENANCE_DELAY), _MAX_AGE_CHECK_INTERVAL)
            self.call_later(interval, self._check_age)

    def _maintain_slice(self, seconds: float) -> bool:
        """Return False if work remains."""
        if not _maintenance_lock.acquire(timeout=seconds):
            return False
        try:
            max_age = self._max_age if self._is_age_check_due else None
            is_done = maintain_store(self._path, self._max_bytes, max_age, seconds)
            self._is_age_check_due &= not (is_done and max_age)
            return is_done
        except (OSError, LogError) as error:
            # A reader builds the index itself, so only a limit needs this to succeed.
            if self._max_bytes or self._max_age:
                self.warn("could not enforce max_bytes or max_age", error)
            return True
        finally:
            _maintenance_lock.release()
