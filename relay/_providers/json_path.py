"""Assigns a value at a JSONPath (RFC 9535) that consists of only names and indexes."""

import re
from typing import Any

import orjson

from relay._atof.constants import Json

_SEGMENT = re.compile(
    r"""\.(?P<name>[^.\[]+)|\[(?:(?P<index>\d{1,5})|'(?P<single>(?:\\.|[^'\\])*)'"""
    r"""|"(?P<double>(?:\\.|[^"\\])*)")\]"""
)


def merge_at_path(root: Json, path: str, value: object) -> None:
    """Set `value` at `path`, or append it if both it and the existing value are strings.

    A path that cannot be parsed is used as a key of `root`, so that its value is not lost.
    """
    parent: Any = {"$": root}
    key: str | int = "$"
    for next_key in _parse_path(path) or [path]:
        container_type = list if isinstance(next_key, int) else dict
        if type(parent[key]) is not container_type:
            parent[key] = container_type()
        parent, key = parent[key], next_key
        if isinstance(key, int):
            parent += [None] * (key + 1 - len(parent))
        else:
            parent.setdefault(key, None)
    existing = parent[key]
    parent[key] = existing + value if type(existing) is str and type(value) is str else value


def _parse_path(path: str) -> list[str | int] | None:
    if _SEGMENT.sub("", path) != "$":
        return None
    try:
        keys = list(map(_read_segment, _SEGMENT.finditer(path)))
    except orjson.JSONDecodeError:
        return None
    return keys if keys and isinstance(keys[0], str) else None


def _read_segment(match: re.Match[str]) -> str | int:
    if match["index"]:
        return int(match["index"])
    quoted_name = match["double"] or (match["single"] or "").replace("\\'", "'").replace('"', '\\"')
    return match["name"] or str(orjson.loads(f'"{quoted_name}"'))
