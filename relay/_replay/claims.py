"""Lets the processes of one replay use each recorded response once."""

import hashlib
import os
from collections import Counter
from pathlib import Path

from relay._replay.shared_files import create_shared_directory
from relay._util.threads import create_reentrant_lock


class Claims:
    """The recorded calls that have been replayed. From its first pickling, each is a file."""

    def __init__(self, directory: Path | None = None) -> None:
        self._directory = directory
        #: Counts by uuid, since several logs may have the same one.
        self._counts: Counter[str] = Counter()
        self._lock = create_reentrant_lock()

    def __reduce__(self) -> tuple[object, ...]:
        with self._lock:
            if not self._directory:
                self._directory = create_shared_directory(self)
                for uuid, count in self._counts.items():
                    for index in range(count):
                        self._create_file(uuid, index)
        return Claims, (self._directory,)

    def claim_call(self, uuid: str) -> bool:
        """Return whether this process is the first to replay the recorded call `uuid`."""
        with self._lock:
            self._counts[uuid] += 1
            return self._create_file(uuid, self._counts[uuid] - 1)

    def _create_file(self, uuid: str, index: int) -> bool:
        if self._directory:
            name = hashlib.sha256(f"{index} {uuid}".encode(errors="replace")).hexdigest()
            try:
                os.close(os.open(self._directory / name, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
            except OSError as error:  # The directory is missing once its owner has exited.
                return not isinstance(error, FileExistsError)
        return True
