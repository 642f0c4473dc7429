"""Encodes any Python value as strict JSON, without raising, hanging or consuming an iterator."""

import gc
from collections.abc import Collection
from operator import length_hint
from typing import Any, NamedTuple

import orjson

from relay._atof.constants import Json
from relay._atof.encoding import NO_MEMORY
from relay._atof.text import encode_json
from relay._util.platform import has_memory_limit
from relay._values.converters import ITEM_BYTES, MAX_BYTES, to_json_form

MAX_DEPTH = 100
#: The maximum number of repeated references to lists and dicts that are encoded.
MAX_REPEATS = 100_000


_LARGE_BYTES = 256 << 10
_SCALAR_TYPES = frozenset({int, bool, type(None)})
_PLAIN_TYPES = _SCALAR_TYPES | {str, dict, list, tuple}
# A wide level, such as the messages of a long conversation, is traversed in bulk. That
# overestimates its containers, so the estimate is kept well under `MAX_REPEATS`.
_MIN_WIDE_LEVEL_ITEMS = 32
_MAX_ESTIMATED_CONTAINERS = MAX_REPEATS // 4
_PASSTHROUGH_OPTIONS = (
    orjson.OPT_PASSTHROUGH_DATACLASS
    | orjson.OPT_PASSTHROUGH_DATETIME
    | orjson.OPT_PASSTHROUGH_SUBCLASS
)
_dumps = orjson.dumps


class Encoded(NamedTuple):
    """A JSON object that is already one line of JSON, and so needs no snapshot."""

    json: bytes
    value: Json


def take_snapshot(value: Any, max_bytes: int = MAX_BYTES) -> bytes:
    """Encode `value`. Parts that are not valid JSON, or exceed `max_bytes`, become markers."""
    try:
        level: Collection[Any]
        children: Collection[Any]
        if type(value) is dict:
            level = value.values()
        elif type(value) is Encoded:
            return value.json
        else:
            level = (value,)
        # orjson is fast, but it encodes NaN as null, and hangs on a list that references one
        # sublist 2**40 times. A breadth-first traversal excludes both cases first.
        size, depth, container_count = ITEM_BYTES * len(level), 1, 0
        forms: dict[int, Any] | None = None
        while True:
            next_level: list[Any] = []
            if len(level) >= _MIN_WIDE_LEVEL_ITEMS and (
                container_count + len(level) <= _MAX_ESTIMATED_CONTAINERS
                and _PLAIN_TYPES.issuperset(map(type, level))
                and size + ITEM_BYTES * (length := sum(map(length_hint, level))) <= max_bytes
            ):
                # These passes run in C, and take half the time of the loop below. `length` counts
                # characters and children, and the referents of a plain container are its children.
                next_level = gc.get_referents(*level)
                size += length + (ITEM_BYTES - 1) * len(next_level)
                container_count += min(len(level), len(next_level))
                level = ()
            for item in level:
                if type(item) is str:
                    size += len(item)
                    continue
                if type(item) is dict:
                    children = item.values()
                elif type(item) in _SCALAR_TYPES:
                    continue
                elif type(item) is list or type(item) is tuple:
                    children = item
                elif type(item) is float:
                    if item - item:  # This is 0, except for NaN and the infinities.
                        raise OverflowError
                    continue
                else:
                    forms = forms or {}
                    forms[id(item)] = form = to_json_form(item)
                    if type(form) is str:
                        if (size := size + len(form)) > max_bytes:
                            raise OverflowError
                        continue
                    children = form.values() if type(form) is dict else _ensure_list(form)
                container_count += 1
                if (size := size + ITEM_BYTES * len(children)) > max_bytes:
                    raise OverflowError
                next_level += children
            if not next_level:
                break
            level, depth = next_level, depth + 1
            if depth >= MAX_DEPTH or container_count > MAX_REPEATS:
                raise OverflowError
        if size > max_bytes or (size > _LARGE_BYTES and has_memory_limit()):
            raise OverflowError
        json = (
            _dumps(value, _create_default_hook(forms), _PASSTHROUGH_OPTIONS)
            if forms
            else _dumps(value)
        )
        if len(json) <= max_bytes:
            return json
    except Exception:
        pass
    try:
        return encode_json(_RepairingCopier(max_bytes).copy_value(value, 0))
    except MemoryError:
        return NO_MEMORY
    except Exception as error:
        return _dumps(_format_unreadable(error))


def to_json_value(value: object) -> Any:
    """Return a deep copy of `value` that contains only JSON types."""
    return orjson.loads(take_snapshot(value))


def exclude_fields(value: object, names: frozenset[str]) -> Any:
    """Return `value`, a mapping, a model or JSON text, without the fields in `names`.

    A value that cannot be read is replaced by a marker, since it might hold one of the fields.
    """
    if not names:
        return value
    try:
        form = to_json_form(value)
        if type(form) is dict:
            return {key: item for key, item in form.items() if key not in names}
        if type(form) is str and form.lstrip().startswith("{"):
            fields = orjson.loads(form)
            return (
                value
                if names.isdisjoint(fields)
                else encode_json(exclude_fields(fields, names)).decode()
            )
    except orjson.JSONDecodeError as error:
        return _format_unreadable(error) if any(name in form for name in names) else value
    except Exception as error:
        return _format_unreadable(error)
    return form  # Not `value`: orjson may encode fields that `to_json_form` omits.


def _ensure_list(form: Any) -> Any:
    return form if type(form) is list else (form,)


def _create_default_hook(forms: dict[int, Any]) -> Any:
    return lambda item: forms[id(item)]


def _measure_encoded_size(text: str) -> int:
    if len(text) <= _LARGE_BYTES:
        return len(_dumps(text))
    return sum(
        len(_dumps(text[offset : offset + _LARGE_BYTES]))
        for offset in range(0, len(text), _LARGE_BYTES)
    )


def _format_unreadable(error: Exception) -> str:
    return f"<unreadable: {type(error).__name__}>"


class _RepairingCopier:
    """Copies a value that the fast path rejected, replacing only the invalid or oversized parts."""

    def __init__(self, max_bytes: int) -> None:
        # Reserve space for the markers and for the event's envelope.
        self._remaining_bytes = max_bytes - (16 << 10)
        self._repeat_count = 0
        self._ancestor_ids: set[int] = set()
        # Holding each container keeps its id from being reused.
        self._visited: dict[int, object] = {}

    def copy_value(self, value: Any, depth: int) -> Any:
        self._remaining_bytes -= ITEM_BYTES
        try:
            form = to_json_form(value)
            item_type = type(form)
            if item_type is str:
                return self._copy_string(form)
            if item_type is dict or item_type is list:
                return self._copy_container(value, form, depth)
        except MemoryError:
            raise
        except Exception as error:
            return _format_unreadable(error)
        if item_type is float:
            self._remaining_bytes -= 16
            return f"<not finite: {form}>" if form - form else form
        if item_type is int and not -(10**6) < form < 10**6:
            self._remaining_bytes -= 13
            if not -(2**63) <= form < 2**64:
                digits = form if form.bit_length() < 4096 else f"{form.bit_length()} bits"
                return self._copy_string(f"<integer beyond 64 bits: {digits}>")
        return form

    def _copy_string(self, text: str) -> str:
        # A truncated string takes half the remaining bytes, so that later values still fit.
        kept_length = (
            len(text) if len(text) <= self._remaining_bytes else self._remaining_bytes // 2
        )
        while True:
            prefix = text[: max(kept_length, 0)]
            try:
                size = _measure_encoded_size(prefix)
            except orjson.JSONEncodeError:  # Lone surrogates.
                prefix = prefix.encode(errors="backslashreplace").decode()
                size = _measure_encoded_size(prefix)
            if size <= self._remaining_bytes or kept_length <= 0:
                break
            kept_length = kept_length * self._remaining_bytes // size // 2
        self._remaining_bytes -= size
        return (
            prefix
            if kept_length >= len(text)
            else f"{prefix}<cut: {len(text) - max(kept_length, 0)} more characters>"
        )

    def _copy_container(self, owner: object, form: Json | list[Any], depth: int) -> Any:
        owner_id = id(owner)
        if owner_id in self._ancestor_ids:
            return "<cycle>"
        if depth >= MAX_DEPTH:
            return f"<cut: deeper than {MAX_DEPTH} levels>"
        if owner_id in self._visited and form:
            self._repeat_count += 1
            if self._repeat_count > MAX_REPEATS:
                self._remaining_bytes -= 24
                return "<cut: repeated too often>"
        self._visited[owner_id] = owner
        self._ancestor_ids.add(owner_id)
        try:
            if isinstance(form, dict):
                return self._copy_dict(form.copy(), depth + 1)
            return self._copy_list(form, depth + 1)
        finally:
            self._ancestor_ids.remove(owner_id)

    def _copy_list(self, items: list[Any], depth: int) -> list[Any]:
        copied: list[Any] = []
        for item in items:
            if self._remaining_bytes <= 0:
                copied.append(f"<cut: {len(items) - len(copied)} more items>")
                break
            copied.append(self.copy_value(item, depth))
        return copied

    def _copy_dict(self, fields: dict[Any, Any], depth: int) -> Json:
        copied: Json = {}
        for key, value in fields.items():
            if self._remaining_bytes <= 0:
                copied["<cut>"] = f"<cut: {len(fields) - len(copied)} more items>"
                break
            name = self.copy_value(key, depth)
            if type(name) is not str:
                name = encode_json(name).decode()
            if name in copied or (type(key) is not str and name != key and name in fields):
                name = f"{name} <{type(key).__name__} {len(copied)}>"
            copied[name] = self.copy_value(value, depth)
        return copied
