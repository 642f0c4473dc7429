"""Encodes table rows as CSV or Parquet, in chunks."""

import csv
import io
import itertools
from collections.abc import Buffer, Iterable, Iterator

from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._atof.timestamps import to_rfc3339
from relay._formats.datasets.rows import COLUMN_TYPES
from relay._util.escaping import escape_controls
from relay._util.extras import require_extra

_ROWS_PER_BATCH = 10_000


def escape_csv_cell(value: object) -> object:
    """Prepare `value` for a CSV file, so that a spreadsheet never evaluates it as a formula."""
    if isinstance(value, dict):
        value = to_text(value)
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return "'" * is_formula + escape_controls(value)


def encode_csv(rows: Iterable[Json]) -> Iterator[bytes]:
    yield ",".join(COLUMN_TYPES).encode() + b"\n"
    for batch in itertools.batched(rows, _ROWS_PER_BATCH, strict=False):
        for row in batch:
            row["start"] = row["start"] and to_rfc3339(row["start"])
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerows(map(escape_csv_cell, row.values()) for row in batch)
        yield text.getvalue().encode(errors="replace")


def encode_parquet(rows: Iterable[Json]) -> Iterator[bytes]:
    with require_extra("parquet", "Parquet"):
        import pyarrow
        import pyarrow.parquet

    arrow_types = {
        "time": pyarrow.timestamp("us", "UTC"),
        "float": pyarrow.float64(),
        "int": pyarrow.int64(),
    }
    schema = pyarrow.schema(
        {
            name: arrow_types.get(column_type, pyarrow.string())
            for name, column_type in COLUMN_TYPES.items()
        }
    )
    buffer = _DrainableBuffer()
    with pyarrow.parquet.ParquetWriter(buffer, schema, compression="zstd") as writer:
        for batch in itertools.batched(rows, _ROWS_PER_BATCH, strict=False):
            for row in batch:
                row["tags"], row["scores"] = to_text(row["tags"]), to_text(row["scores"])
            writer.write_table(pyarrow.Table.from_pylist(batch, schema))
            yield buffer.drain_bytes()
    yield buffer.drain_bytes()


class _DrainableBuffer(io.RawIOBase):
    """An in-memory file whose written bytes can be removed incrementally."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, chunk: Buffer) -> int:
        self._chunks.append(bytes(chunk))
        return len(self._chunks[-1])

    def drain_bytes(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)
