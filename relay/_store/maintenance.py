"""The indexing and retention that a recording process does in the background."""

import contextlib
import sqlite3
import time
from pathlib import Path

from relay._store import layout
from relay._store.database import IndexLocation
from relay._store.erasure import enforce_limits, has_pending_removal, run_removal
from relay._store.indexer import lock_index, update_index


def maintain_store(
    directory: Path, max_bytes: int | None, max_age: float | None, seconds: float
) -> bool:
    """Update the index for about `seconds`, and enforce the limits.

    Returns False if work remains, or if another process has the index. A limit that may be exceeded
    is enforced however long that takes, since a busy store is never fully indexed.
    """
    layout.check_store(directory)

    def is_oversized() -> bool:
        return max_bytes is not None and layout.measure_size(directory) > max_bytes

    def remove_runs(index: IndexLocation) -> None:
        enforce_limits(directory, index, max_bytes, max_age)

    with contextlib.suppress(TimeoutError), lock_index(directory, seconds):
        try:
            if max_age or is_oversized() or has_pending_removal(directory):
                run_removal(directory, remove_runs)
            deadline = time.monotonic() + seconds
            is_done = update_index(directory, directory / layout.INDEX_NAME, deadline)
            if is_oversized():  # The index has grown.
                run_removal(directory, remove_runs)
            return is_done
        except sqlite3.Error as error:
            raise OSError(f"{directory / layout.INDEX_NAME}: {error}") from None
    return False
