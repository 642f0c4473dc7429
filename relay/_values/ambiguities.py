"""Describes the values in a tool's output that a replay could otherwise misread."""

import dataclasses
import datetime
from collections.abc import Iterator
from typing import Any

import attrs
import orjson

from relay._atof.constants import (
    BASE64_BYTES,
    LITERAL_MARKERS,
    OMITTED_FIELDS,
    REDACTED,
    REDACTED_BYTES,
    TEXT_BYTES,
    TIME_ZONES,
    Json,
)
from relay._values.binary import BINARY_TYPES, decode_text, state
from relay._values.converters import get_hidden_fields, to_json_form

#: An item's index at each level. The items of a dict are in the order of their sorted keys, and the
#: key at `index` is ``~index``.
type Path = tuple[int, ...]


def describe_ambiguities(
    value: object, json: bytes, metadata: Json | None = None, root: Path = ()
) -> Json | None:
    """Add to `metadata` for `value`, whose snapshot is `json`, and whose path is `root`."""
    has_marker = json.find(REDACTED_BYTES) >= 0
    if not (has_marker or state.is_ambiguous):
        return metadata
    state.is_ambiguous = False
    metadata = metadata or {}
    try:
        # Parsing the snapshot of large bytes would take as long as encoding them did.
        snapshot = "" if type(value) is bytes and not has_marker else orjson.loads(json)
        for path, item, text in _iter_values(value, snapshot, root):
            if type(text) is dict:
                if names := list(_iter_lost_fields(item)):
                    metadata.setdefault(OMITTED_FIELDS, []).append([path, names])
            elif isinstance(item, datetime.datetime | datetime.time):
                # The attributes of `zoneinfo` and of pytz.
                if zone := getattr(item.tzinfo, "key", None) or getattr(item.tzinfo, "zone", None):
                    metadata.setdefault(TIME_ZONES, []).append([path, zone])
            elif isinstance(item, BINARY_TYPES):
                key = BASE64_BYTES if decode_text(bytes(item)) is None else TEXT_BYTES
                metadata.setdefault(key, []).append(path)
            # A `SecretStr` is recorded as a marker, but is not one.
            if (
                has_marker
                and isinstance(item, (str, *BINARY_TYPES))
                and (count := text.count(REDACTED))
            ):
                metadata[LITERAL_MARKERS] = metadata.get(LITERAL_MARKERS, 0) + count
    except Exception:
        pass  # Another thread changed the value.
    return metadata


def _iter_lost_fields(instance: object) -> Iterator[str]:
    """Yield each unrecorded field whose value a new instance of the class would not have."""
    for name, field in () if type(instance) is dict else get_hidden_fields(type(instance)).items():
        default, factory = field.default, getattr(field, "default_factory", None)
        factory = getattr(default, "factory", factory)
        if factory in (list, dict, set):
            default = factory()
        elif getattr(field, "init", True) is False and (
            default in (dataclasses.MISSING, attrs.NOTHING) or callable(factory)
        ):
            continue  # The constructor computes it.
        value = getattr(instance, name, default)
        is_comparable = type(value) is type(default) and type(value).__module__ == "builtins"
        if not (value is default or (is_comparable and value == default)):
            yield name


def _iter_values(value: Any, snapshot: Any, path: Path) -> Iterator[tuple[Path, object, Any]]:
    """Yield the path, the original and the snapshot of each string and object in `snapshot`."""
    if type(snapshot) is str:
        is_root_model = getattr(type(value), "__pydantic_root_model__", False)
        yield path, value.root if is_root_model else value, snapshot
    elif type(snapshot) is list and type(form := to_json_form(value)) is list:
        for index, (item, item_snapshot) in enumerate(zip(form, snapshot, strict=False)):
            yield from _iter_values(item, item_snapshot, (*path, index))
    elif type(snapshot) is dict and type(form := to_json_form(value)) is dict:
        yield path, value, snapshot
        items = dict(zip(snapshot, form.items(), strict=False))
        for index, name in enumerate(sorted(snapshot)):
            key, item = items[name]
            yield (*path, ~index), key, name
            yield from _iter_values(item, snapshot[name], (*path, index))
