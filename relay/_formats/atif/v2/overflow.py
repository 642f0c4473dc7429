"""Keeps each line of a file within the length that every ATIF v2.0 reader must accept.

A longer record is written truncated. Its complete JSON follows in chunks, as extension records.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from relay._atof.constants import Json
from relay._atof.text import encode_json

MAX_LINE_BYTES = 16 << 20
_NAMESPACE = "urn:relay:overflow"
# A character of JSON text takes at most four bytes inside a JSON string.
_CHUNK_CHARACTERS = MAX_LINE_BYTES // 8
_MIN_VALUE_LENGTH = 64


def encode_records(records: Iterable[Json]) -> Iterator[bytes]:
    """Yield the lines of `records`, none of which is longer than `MAX_LINE_BYTES`."""
    for record in records:
        if len(line := encode_json(record)) <= MAX_LINE_BYTES:
            yield line + b"\n"
            continue
        yield _encode_truncated(record) + b"\n"
        text = line.decode()
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            stop = start + _CHUNK_CHARACTERS
            data = {"json": text[start:stop], "is_last": stop >= len(text)}
            extension = {"namespace": _NAMESPACE, "data": data}
            yield encode_json({"type": "extension", "extension": extension}) + b"\n"


def restore_records(records: Iterable[Json]) -> Iterator[Json]:
    """Yield `records`, with each truncated record replaced by the chunks that follow it."""
    previous_record: Json | None = None
    chunks: list[str] = []
    for record in records:
        if record["type"] == "extension" and record["extension"]["namespace"] == _NAMESPACE:
            chunks.append(record["extension"]["data"]["json"])
            if record["extension"]["data"]["is_last"]:
                complete_record, chunks = orjson.loads("".join(chunks)), []
                # Another program may have moved the chunks away from their record.
                if previous_record and _get_key(previous_record) == _get_key(complete_record):
                    previous_record = complete_record
            continue
        if previous_record:
            yield previous_record
        previous_record, chunks = record, []
    if previous_record:
        yield previous_record


def _get_key(record: Json) -> tuple[object, ...]:
    return record["type"], record.get("trajectory_id"), record.get("step", {}).get("step_id")


def _encode_truncated(record: Json) -> bytes:
    payload, max_length = record[record["type"]], MAX_LINE_BYTES
    while True:
        max_length //= 4
        truncated = _truncate_value(payload, max_length)
        if record["type"] in ("trajectory", "step"):
            truncated["modified_fields"] = truncated.get("modified_fields", {}) | {
                key: {"truncation": {"strategy": "head"}}
                for key, value in payload.items()
                if truncated[key] != value
            }
        line = encode_json(record | {record["type"]: truncated})
        if len(line) <= MAX_LINE_BYTES or max_length <= _MIN_VALUE_LENGTH:
            return line


def _truncate_value(value: Any, max_length: int) -> Any:
    if isinstance(value, dict):
        items = itertools.islice(value.items(), max_length)
        return {key[:max_length]: _truncate_value(item, max_length) for key, item in items}
    if isinstance(value, list | tuple):
        return [_truncate_value(item, max_length) for item in value[:max_length]]
    return value[:max_length] if isinstance(value, str) else value
