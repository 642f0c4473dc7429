"""The subscriber that writes an ATOF log to disk."""

import os
import time
from pathlib import Path
from typing import Self, Unpack

from relay._atof.event import Batch
from relay._subscribers.base import Subscriber, SubscriberOptions
from relay._subscribers.log_file import LogFile
lazy from relay._subscribers.zstd_file import ZstdLogFile


class JsonlSink(Subscriber):
    """A subscriber that appends events to an ATOF log, which several processes can share.

    A new file can be read only by its owner. If the file is rotated, a new one is created.

    Args:
        path: The file. `{date}` stands for the day in UTC, and `{pid}` for the process's id. A name
            that ends in `.zst` is compressed, and one that ends in `.gz` raises `ValueError`.
        fsync: Whether to wait for the disk after each batch, so that a flush survives power loss.
        **options: The options of `Subscriber`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        fsync: bool = False,
        **options: Unpack[SubscriberOptions],
    ) -> None:
        super().__init__(**options)
        # Make the path absolute now, in case the program changes directory later.
        self._path_pattern = str(Path(path).expanduser().absolute())
        if self._path_pattern.endswith(".gz"):
            raise ValueError("JsonlSink does not write gzip; name the file .jsonl.zst instead")
        self._fsync = fsync
        self._file: LogFile | None = None

    @property
    def path(self) -> Path:
        """The path to which an event would be written now."""
        date = time.strftime("%Y-%m-%d", time.gmtime())
        return Path(self._path_pattern.replace("{date}", date).replace("{pid}", str(os.getpid())))

    def register(self) -> Self:
        """Open the file and start receiving events. Raises `OSError` if it cannot be written."""
        # Open the file here, so that an unwritable path raises in the caller's thread.
        if self._file is None:
            self._get_current_file()
        return super().register()

    def on_batch(self, events: Batch) -> None:
        """Append the events atomically, retrying for as long as the file cannot be written."""
        self.retrying(lambda: self._get_current_file().append_lines(events.to_jsonl()))

    def on_fork(self) -> None:
        """Close the inherited file, so that a forked child opens its own."""
        if self._file:
            self._file.close()
            self._file = None

    def on_close(self) -> None:
        """Finalize the file and close it."""
        if file := self._file:
            self._file = None
            file.finalize_and_close()

    def _get_destination(self) -> str:
        return os.path.normcase(os.path.realpath(self._path_pattern))

    def _get_current_file(self) -> LogFile:
        if self._file and "{" in self._path_pattern and self._file.path != self.path:
            self._file.finalize_and_close()
            self._file = None
        if self._file is None:
            file_class = ZstdLogFile if self._path_pattern.endswith(".zst") else LogFile
            self._file = file_class(self.path, fsync=self._fsync)
        return self._file
