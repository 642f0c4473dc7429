"""The byte layout of the events that Relay writes. No other module depends on it.

An event is one line of JSON, with its fields in the order of `_FIELD_ORDER`. The timestamp comes
first, so that the dispatcher can prepend it. The payload comes last, so that a reader can skip it.

Lines are joined from byte templates, because building a dict would double the cost of a scope. The
arguments whose type is `bytes` are encoded JSON values.
"""

import contextlib
import itertools
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from relay._atof.constants import VALUE_SCHEMA, VERSION, Json
from relay._atof.text import encode_json
from relay._atof.timestamps import to_rfc3339

#: A line without its timestamp, as a prefix, a body and a suffix. A large payload is the body, so
#: that it is copied only once, into a batch. The body is empty if there was no memory to encode it.
type EncodedEvent = tuple[bytes, bytes, bytes]
#: A line consists of its timestamp and the three parts of an `EncodedEvent`.
PARTS_PER_LINE = 4

_FIELD_ORDER = (
    *("timestamp", "kind", "scope_category", "atof_version", "uuid", "parent_uuid", "name"),
    *("category", "attributes", "category_profile", "metadata", "data_schema", "data"),
)
_MARK_ENVELOPE_FIELD_COUNT, _SCOPE_ENVELOPE_FIELD_COUNT = 9, 11
_LINE_START = b'{"timestamp":"'
_TIMESTAMP_END = len(_LINE_START) + len("2027-01-31T09:00:00.000000Z")
_KIND_TEMPLATE = b'%%b"atof_version":"%b","uuid":' % VERSION.encode()
#: The kinds of event, for `encode_event`.
START = _KIND_TEMPLATE % b'"kind":"scope","scope_category":"start",'
END = _KIND_TEMPLATE % b'"kind":"scope","scope_category":"end",'
MARK = _KIND_TEMPLATE % b'"kind":"mark",'
NULL = b"null"
#: Stands for a value that there was no memory to encode.
NO_MEMORY = b'"<unreadable: MemoryError>"'

_LLM_EVENT_PATTERN = (
    rb'\{"timestamp":"[^"]*+","kind":"scope","scope_category":"(?:(start)|end)",'
    rb'"atof_version":"[^"]*+","uuid":"([^"]*+)","parent_uuid":[^,]*+,'
    rb'"name":"(?:[^"\\]++|\\.)*+","category":"llm"'
)
_OPENING_BRACE = ord("{")
_VALUE_SCHEMA = orjson.dumps({"name": VALUE_SCHEMA, "version": "1"})
# A smaller payload is copied into the line, because each result of orjson retains a 4 KB buffer.
_MIN_SHARED_PAYLOAD_BYTES = 4096


def encode_label(name: bytes, category: bytes, attributes: bytes | None) -> str:
    """Encode the fields that all scopes of one name share. A mark has no `attributes`."""
    attributes_field = b',"attributes":' + attributes if attributes else b""
    label = b',"name":%b,"category":%b%b,"category_profile":' % (name, category, attributes_field)
    return label.decode()


def encode_head(uuid: str, parent_uuid: str | None, label: str, profile: bytes) -> bytes:
    """Encode the fields that a scope's start and end share. The ids must need no escaping."""
    if parent_uuid:
        return f'"{uuid}","parent_uuid":"{parent_uuid}"{label}'.encode() + profile
    return f'"{uuid}","parent_uuid":null{label}'.encode() + profile


def replace_profile(head: bytes, old_profile: bytes, new_profile: bytes) -> bytes:
    return head.removesuffix(old_profile) + new_profile


def encode_event(
    kind: bytes, head: bytes, metadata: bytes, schema: bytes, data: bytes
) -> EncodedEvent:
    """Encode an event. `data` is `NULL` for no payload.

    ATOF's data must be an object, so any other value is wrapped in one.
    """
    if data is NULL:
        if metadata is NULL:
            return kind, head, b',"metadata":null,"data_schema":null,"data":null}\n'
        return kind, head + b',"metadata":' + metadata, b',"data_schema":null,"data":null}\n'
    if data[0] == _OPENING_BRACE:
        key, suffix = b',"data":', b"}\n"
    elif data is NO_MEMORY:
        return kind + head + b',"metadata":%b,"data_schema":null,"data":' % metadata, b"", b"}\n"
    else:
        key = b',"data":{"result":' if kind is END else b',"data":{"input":'
        schema, suffix = _VALUE_SCHEMA, b"}}\n"
    if len(data) < _MIN_SHARED_PAYLOAD_BYTES:
        body = b"".join((head, b',"metadata":', metadata, b',"data_schema":', schema, key, data))
        return kind, body, suffix
    prefix = b"".join((kind, head, b',"metadata":', metadata, b',"data_schema":', schema, key))
    return prefix, data, suffix


def encode_timestamps(base: int, offsets: list[int]) -> list[bytes]:
    """Encode increasing times as the beginnings of lines.

    Each is `base` plus one of `offsets`, in microseconds. `base` is a whole second since the epoch.
    """
    fields: list[bytes] = []
    while (start := len(fields)) < len(offsets):
        second = offsets[start] - offsets[start] % 1_000_000
        fractions = offsets[start : bisect_left(offsets, second + 1_000_000, start)]
        opening = _LINE_START + to_rfc3339(base + second).removesuffix("000000Z").encode()
        # orjson formats numbers five times faster than % does. A leading 1 keeps their zeros.
        if shift := 1_000_000 - second:
            fractions = [fraction + shift for fraction in fractions]
        digits = orjson.dumps(fractions)[2:-1]
        fields += (opening + digits.replace(b",1", b'Z",\n' + opening) + b'Z",').split(b"\n")
    return fields


def join_lines(parts: Sequence[bytes]) -> bytes:
    """Join `PARTS_PER_LINE` parts for each line. Raises `MemoryError` if a payload was lost."""
    if not all(parts[2::PARTS_PER_LINE]):
        raise MemoryError
    return b"".join(parts)


def join_without_large_payload(
    timestamp: bytes, prefix: bytes, body: bytes, suffix: bytes
) -> bytes:
    return b"".join((timestamp, prefix, body if prefix in (START, END, MARK) else NULL, suffix))


def split_line(line: bytes) -> tuple[bytes, bytes, bytes, bytes]:
    """Return the parts that `join_lines` would make `line` of."""
    body_start = _TIMESTAMP_END + len(b'",')
    kind = next(kind for kind in (START, END, MARK) if line.startswith(kind, body_start))
    return line[:body_start], kind, line[body_start + len(kind) :], b""


def encode_record(record: Json) -> bytes:
    """Encode a complete event as one line. This is the slow path, for edited events."""
    return encode_json({field: record[field] for field in _FIELD_ORDER if field in record}) + b"\n"


def encode_notice(
    name: str, uuid: str, timestamp: str, metadata: Json, parent_uuid: str | None = None
) -> bytes:
    """Encode a mark of Relay's own, which has no payload."""
    record: Json = dict.fromkeys(set(_FIELD_ORDER) - {"scope_category", "attributes"})
    record.update(kind="mark", atof_version=VERSION, uuid=uuid, name=name, metadata=metadata)
    return encode_record(record | {"timestamp": timestamp, "parent_uuid": parent_uuid})


def parse_envelope(line: bytes) -> Any:
    """Parse a line of any producer. The payload is skipped if the line has Relay's layout."""
    if line.startswith(_LINE_START) and line.endswith(b"}\n"):
        with contextlib.suppress(orjson.JSONDecodeError):
            envelope = orjson.loads(line[: line.find(b',"data_schema":')] + b"}")
            is_scope = envelope.get("kind") == "scope"
            if len(envelope) >= (
                _SCOPE_ENVELOPE_FIELD_COUNT if is_scope else _MARK_ENVELOPE_FIELD_COUNT
            ):
                return envelope
    return orjson.loads(line)


def get_timestamp(line: bytes) -> str:
    """Return the timestamp of one of Relay's own lines, even if there is no memory to parse it."""
    return line[len(_LINE_START) : _TIMESTAMP_END].decode()


def find_payload(jsonl: bytes, start: int, end: int) -> int:
    """Return the offset of the first payload between `start` and `end`, or `start` without one."""
    return max(jsonl.find(b',"data":', start, end), start)


def find_llm_events(lines: list[bytes]) -> Iterator[tuple[int, bytes, bool]]:
    """Yield the index and the uuid of each event of an LLM scope, and whether it is a start."""
    matches = list(map(re.compile(_LLM_EVENT_PATTERN).match, lines))
    for index, match in itertools.compress(enumerate(matches), matches):
        if match:
            yield index, match[2], bool(match[1])


def add_metadata(line: bytes, key: str, value: object) -> bytes:
    """Return one of Relay's own lines with a key in its metadata, unless it has that key."""
    head, separator, tail = line.partition(b',"metadata":')
    if key in (parse_envelope(line)["metadata"] or ()):
        return line
    field = encode_json({key: value})
    if tail.startswith((NULL, b"{}")):
        return head + separator + field + tail[tail.index(b",") :]
    return head + separator + field[:-1] + b"," + tail[1:]
