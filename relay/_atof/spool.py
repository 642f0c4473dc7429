"""A list of JSON values that is kept on disk once it is large."""

import tempfile
from collections.abc import Iterator
from typing import Any, Self

import orjson

from relay._atof.text import encode_json

_MEMORY_BYTES = 4 << 20


class Spool:
    """A list in a temporary file. Append all items before iterating: both move the file offset."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES, prefix="relay-")  # noqa: SIM115
        self._count = 0

    def append(self, value: object) -> None:
        self._file.write(encode_json(value) + b"\n")
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return map(orjson.loads, self._file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._file.close()
