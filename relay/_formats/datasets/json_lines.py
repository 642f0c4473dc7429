"""Encodes rows as JSON Lines whose values Hugging Face's ``datasets`` loads with their own types.

Its loader infers one Arrow schema from the first 10 MiB of a file. Objects become structs, which
reject any later key and coerce dates to timestamps and integers to floats. The exception is a
column whose objects have different keys in that sample: it gets the schemaless ``Json`` type.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson

from relay._atof.constants import Json
from relay._atof.text import encode_json
from relay._formats.datasets.omissions import Omission

_OVERSIZED_ROW = Omission("it is over 1 MB, which makes a file unreadable to datasets", "row")
_DATE_IN_ONLY_ROW = Omission(
    "datasets would load a date in a file's only row as a timestamp; export more runs together",
    "row",
)
#: PyArrow's limit is 1,000,000 bytes. The margin is for `_PADDING`.
_MAX_LINE_BYTES = 999_000
#: Less than the loader's 10 MiB, which must also contain the rows that are moved forward.
_SAMPLE_BYTES = 6 << 20
#: The item that makes one object's keys differ from the others' in its column.
_PADDING = frozendict({"_": None})
_match_date = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d[\d:.Z+-]*)?").fullmatch

#: For each byte, how many bytes the loader adds when it escapes a ``Json`` value twice, as ASCII.
_ESCAPE_SIZES = bytes(
    {0x22: 1, 0x2F: 3, 0x5C: 1}.get(byte, 0) if byte < 0xC0 else (5, 5, 4, 10)[(byte >> 4) - 0xC]
    for byte in range(256)
)
_UNESCAPED_BYTES = bytes(byte for byte in range(256) if not _ESCAPE_SIZES[byte])


def encode_json_lines(items: Iterable[Json | Omission]) -> Iterator[bytes | Omission]:
    """Yield a line for each row. A column that a struct would alter gets `_PADDING` in one row."""
    items = iter(items)
    lines: list[bytes] = []
    sample_bytes = 0
    schema = _Schema()
    for row in items:
        if isinstance(row, Omission):
            yield row
        elif isinstance(line := _encode_row(row), Omission):
            yield line
        else:
            schema.merge_value(row)
            lines.append(line)
            if (sample_bytes := sample_bytes + len(line)) > _SAMPLE_BYTES:
                break
    if lines:
        last_row = orjson.loads(lines.pop())
        has_more_rows = sample_bytes > _SAMPLE_BYTES
        for name, value in last_row.items():
            if not (objects := _get_objects(value)):
                continue
            if not lines and len(objects) == 1:  # There is no other object to differ from.
                if type(value) is list and _has_date(value):
                    yield _DATE_IN_ONLY_ROW
                    break
            elif schema.get_child(name).needs_padding(objects, has_more_rows=has_more_rows):
                objects[-1].update(_PADDING)
        else:
            lines.append(encode_json(last_row) + b"\n")
    yield from lines
    lines.clear()
    if schema.has_untyped_child():  # Padding cannot give a type to a column that has only nulls.
        yield from _reorder_lines(items, _encode_row, schema, sample_bytes)
    for row in items:
        yield row if isinstance(row, Omission) else _encode_row(row)


def encode_unaltered_lines(items: Iterable[Json | Omission]) -> Iterator[bytes | Omission]:
    """Yield a line for each row, without padding or a size limit, which OpenAI's format needs."""
    return _reorder_lines(items, lambda row: encode_json(row) + b"\n", _Schema(), 0)


def _reorder_lines(
    items: Iterable[Json | Omission],
    encode_row: Callable[[Json], bytes | Omission],
    schema: _Schema,
    sample_bytes: int,
) -> Iterator[bytes | Omission]:
    """Yield the rows in order, but move each that changes `schema` to the end of the sample."""
    with tempfile.SpooledTemporaryFile(1, prefix="relay-") as file:
        for row in items:
            if isinstance(row, Omission):
                yield row
            elif isinstance(line := encode_row(row), Omission):
                yield line
            elif schema.merge_value(row) or sample_bytes <= _SAMPLE_BYTES:
                sample_bytes += len(line)
                yield line
            else:
                file.write(line)
        file.seek(0)
        yield from file


def _encode_row(row: Json) -> bytes | Omission:
    line = encode_json(row) + b"\n"
    size = len(line)
    if _MAX_LINE_BYTES // 4 < size <= _MAX_LINE_BYTES:  # Escaping turns a byte into at most 4.
        size += sum(line.translate(_ESCAPE_SIZES, _UNESCAPED_BYTES))
    return line if size <= _MAX_LINE_BYTES else _OVERSIZED_ROW


def _get_objects(value: object) -> list[Json]:
    if type(value) is dict:
        return [value]
    return value if type(value) is list and value and type(value[0]) is dict else []


def _has_date(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_date, value.values() if isinstance(value, dict) else value))
    return type(value) is str and bool(_match_date(value))


class _Schema:
    """The type that the loader infers from the values at one path."""

    def __init__(self) -> None:
        self._type: type | None = None
        self._is_schemaless = False
        self._last_list: object = None
        #: The schema of each key of an object. That of a list's items has the key None.
        self._children: defaultdict[str | None, _Schema] = defaultdict(_Schema)

    def merge_value(self, value: Any) -> bool:
        """Add `value`, and return whether that changed the type."""
        if self._is_schemaless or value is None:
            return False
        value_type, children = type(value), self._children
        if is_changed := self._type is None:
            self._type, self._is_schemaless = value_type, value == {}
        elif value_type is not self._type or (
            value_type is dict and value.keys() != children.keys()
        ):
            # An integer may become a float without changing its meaning.
            if {value_type, self._type} == {int, float}:
                is_changed, self._type = self._type is int, float
                return is_changed
            self._is_schemaless = True
            return True
        if value_type is dict:
            for key, item in value.items():
                child = children[key]
                if not (child._is_schemaless or type(item) is child._type is str):
                    is_changed |= child.merge_value(item)
        elif value_type in (list, tuple) and value and value != self._last_list:
            self._last_list = value  # Consecutive rows usually have equal tools.
            child = children[None]
            for item in value if type(value[0]) is dict else value[:1]:
                if child._is_schemaless:
                    break
                is_changed |= child.merge_value(item)
        return is_changed

    def get_child(self, key: str) -> _Schema:
        """Return the schema of the values of `key`, or that of their items if they are lists."""
        child = self._children[key]
        return child._children[None] if child._type in (list, tuple) else child

    def has_untyped_child(self) -> bool:
        return any(child._type is None for child in self._children.values())

    def needs_padding(self, last_objects: list[Json], *, has_more_rows: bool) -> bool:
        """Whether these objects would become a struct that may reject or coerce a value."""
        return not self._is_schemaless and (
            has_more_rows
            or any(child._is_schemaless for child in self._children.values())
            or any(
                value is None or type(value) in (dict, list) or _has_date(value)
                for item in last_objects
                for value in item.values()
            )
        )
