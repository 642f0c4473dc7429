"""Writes that are atomic or complete."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from relay._util.platform import open_file, replace_file


def write_atomically(path: Path, content: Iterable[bytes], *, sync: bool = False) -> None:
    """Replace `path` with an owner-only file that holds the chunks of `content`.

    With `sync`, a power loss cannot leave the file empty.
    """
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        path.write_bytes(b"".join(content))
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".relay-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary_path, "xb", opener=open_file) as file:
            file.writelines(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        replace_file(temporary_path, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary_path)
        if isinstance(error, OSError) and error.filename == os.fspath(temporary_path):
            error.filename = os.fspath(path)
        raise


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of `data`, continuing after a partial write."""
    remaining = memoryview(data)
    while remaining:
        remaining = remaining[os.write(descriptor, remaining) :]
