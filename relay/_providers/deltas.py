"""Merges the fragments of a stream by their JSON types, which preserves unknown fields."""

import base64
import itertools
from typing import Any

from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._providers.parts import parse_arguments
from relay._util.dicts import ensure_dict
from relay._values.snapshot import to_json_value

# Servers repeat these fields in every fragment, so a new value replaces the old one. The text of
# any other field is appended.
_REPEATED_KEYS = frozenset(
    "id type role name format model object status call_id mime_type uri finish_reason stop_reason"
    " native_finish_reason matched_stop".split()
)
_SCALAR_TYPES = (str, int, float, bool)


class _StringBuffer(list[str]):
    """The fragments of a streamed string, which `finalize_value` concatenates."""


class _ListBuffer(list[Any]):
    """A streamed list. Fragments that have the same ``index`` merge into one item."""

    def __init__(self) -> None:
        super().__init__()
        self._items_by_index: dict[Any, Json] = {}

    def add_item(self, item: Any) -> None:
        if type(item) is not dict or "index" not in item:
            self.append(item)
            return
        key = item["index"], item.get("type")
        existing = self._items_by_index.get(key)
        if existing is None or _has_other_id(existing, item):
            existing = self._items_by_index[key] = {}
            self.append(existing)
        merge_fragment(existing, item)


class _ToolCallBuffer(_ListBuffer):
    """Streamed tool calls. Servers may omit a fragment's ``index`` or ``id``, or reuse either."""

    #: Whether the server has sent arguments without a name, and so does not repeat names.
    _omits_names = False

    def add_item(self, item: Any) -> None:
        if type(item) is not dict:
            self.append(item)
            return
        index, call_id = item.get("index"), item.get("id")
        calls_by_key = self._items_by_index
        call = calls_by_key.get((index, call_id or None)) or calls_by_key.get((index, None))
        name_starts_call = self._omits_names and index is None and not call_id
        function = ensure_dict(item.get("function"))
        self._omits_names |= bool(function.get("arguments") and not function.get("name"))
        if (
            call is None
            or _has_other_id(call, item)
            or _starts_next_call(call, item, name_starts_call)
        ):
            self.append(call := {})
        merge_fragment(call, item)
        for key in itertools.product((index, None), (call_id or None, None)):
            calls_by_key[key] = call


_LIST_TYPES = (_ListBuffer, _ToolCallBuffer)


def _has_other_id(existing: Json, fragment: Json) -> bool:
    return bool(fragment.get("id")) and existing.get("id") not in (None, "", fragment["id"])


def _starts_next_call(call: Json, fragment: Json, name_starts_call: bool) -> bool:
    """Whether `fragment` names another function, or begins a call after complete arguments."""
    old_function, new_function = (ensure_dict(item.get("function")) for item in (call, fragment))
    if not (old_function.get("name") and new_function.get("name")):
        return False
    if old_function["name"] != new_function["name"]:
        return True
    if not (name_starts_call or str(new_function.get("arguments")).startswith("{")):
        return False
    arguments = finalize_value(old_function.get("arguments"))
    return bool(arguments) and type(parse_arguments(to_text(arguments))) is dict


def merge_fragment(target: Json, fragment: Json) -> None:
    """Merge `fragment` into `target`. `fragment` is neither modified nor retained."""
    for key, value in fragment.items():
        value_type, existing = type(value), target.get(key)
        if value_type is str and key not in _REPEATED_KEYS and type(existing) not in _LIST_TYPES:
            if type(existing) is _StringBuffer:
                existing.append(value)
            else:
                target[key] = _StringBuffer([existing, value] if type(existing) is str else [value])
        elif value is None or value == "":
            target.setdefault(key, value)
        elif value_type is str and isinstance(existing, _ListBuffer):
            _add_block(existing, {"type": "text", "text": value})
        elif value_type in _SCALAR_TYPES:
            target[key] = value
        elif type(value := value if value_type in (dict, list) else to_json_value(value)) is dict:
            if type(existing) is not dict:
                existing = target[key] = {}
            merge_fragment(existing, value)
        elif type(value) is list:
            _extend_list(target, key, value)
        else:
            target[key] = value


def finalize_value(value: Any, key: str = "") -> Any:
    """Return a merged value as plain JSON, with each `_StringBuffer` concatenated."""
    if type(value) is _StringBuffer:
        return _join_base64(value) if key == "data" else "".join(value)
    if type(value) is dict:
        return {name: finalize_value(item, name) for name, item in value.items()}
    return [finalize_value(item) for item in value] if type(value) in _LIST_TYPES else value


def _extend_list(target: Json, key: str, items: list[Any]) -> None:
    existing = target.get(key)
    if not isinstance(existing, _ListBuffer):
        previous = finalize_value(existing)
        existing = target[key] = _ToolCallBuffer() if key == "tool_calls" else _ListBuffer()
        if previous and type(previous) is str:
            _add_block(existing, {"type": "text", "text": previous})
        elif type(previous) is list:
            existing += previous
    for item in items:
        item = item if type(item) in (*_SCALAR_TYPES, dict) else to_json_value(item)
        if type(item) is dict and item.get("type") in ("text", "thinking") and "index" not in item:
            _add_block(existing, item)
        else:
            existing.add_item(item)


def _add_block(blocks: _ListBuffer, block: Json) -> None:
    """Add a content block, merging it into the last one if both have the same type."""
    if not (blocks and type(blocks[-1]) is dict and blocks[-1].get("type") == block["type"]):
        blocks.append({})
    merge_fragment(blocks[-1], block)


def _join_base64(fragments: _StringBuffer) -> str:
    """Concatenate fragments of audio or image data, each of which may have base64 padding."""
    if not any(fragment.endswith("=") for fragment in fragments[:-1]):
        return "".join(fragments)
    return base64.b64encode(b"".join(map(base64.b64decode, fragments))).decode()
