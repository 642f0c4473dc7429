"""Reads and filters JSON objects whose shape is not known."""

from collections.abc import Mapping
from typing import Any


def get_nonempty_string(value: object) -> str | None:
    return value if type(value) is str and value else None


def ensure_dict(value: object) -> dict[str, Any]:
    """Return `value` if it is a dict, and otherwise an empty one."""
    return value if type(value) is dict else {}


def ensure_list(value: object) -> list[Any]:
    """Return `value` if it is a list, and otherwise an empty one."""
    return value if type(value) is list else []


def list_dicts(value: object) -> list[dict[str, Any]]:
    """Return the items of the list `value`, with an empty dict for each that is not a dict."""
    return list(map(ensure_dict, ensure_list(value)))


def omit_keys(data: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key not in keys}


def omit_nulls(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if value is not None}


def select_keys(data: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: data[key] for key in keys if key in data}
