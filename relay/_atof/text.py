"""Encodes JSON values as bytes or text, and repairs nonstandard JSON."""

import base64
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson

from relay._util.platform import has_memory_limit

_ITEMS_PER_CHUNK = 20
SURROGATE = re.compile(r"[\ud800-\udfff]")
_FILE_OPTIONS = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE


def encode_json(value: object, *, indent: bool = False, sort_keys: bool = False) -> bytes:
    """Return compact JSON, or indented JSON with a final newline. May raise `MemoryError`."""
    # orjson allocates several times the size of its output, and crashes if the allocation fails.
    if not has_memory_limit():
        try:
            return orjson.dumps(
                value, option=_FILE_OPTIONS * indent | orjson.OPT_SORT_KEYS * sort_keys
            )
        except orjson.JSONEncodeError:
            pass  # orjson reads 1,024 levels but writes only 254, and nested subagents add up.
    format_options: dict[str, Any] = {"indent": 2} if indent else {"separators": (",", ":")}
    text = json.dumps(
        value, ensure_ascii=False, allow_nan=False, sort_keys=sort_keys, **format_options
    )
    return text.encode() + b"\n" * indent


def encode_in_chunks(document: dict[str, Any]) -> Iterator[bytes]:
    """Yield `document` as indented JSON, a few list items at a time, since it may be gigabytes.

    A top-level iterable of any other type is encoded as a list.
    """
    if all(
        type(value) in (str, dict) or (type(value) is list and len(value) <= _ITEMS_PER_CHUNK)
        for value in document.values()
    ):
        yield encode_json(document, indent=True)
        return
    for index, (key, value) in enumerate(document.items()):
        yield b",\n" if index else b"{\n"
        if isinstance(value, str | dict) or not isinstance(value, Iterable) or value == []:
            yield encode_json({key: value}, indent=True)[2:-3]
            continue
        # Encode each batch as {key: batch}, and strip the braces and brackets around its items.
        batches = itertools.batched(value, _ITEMS_PER_CHUNK, strict=False)
        for batch_index, batch in enumerate(batches):
            text = encode_json({key: batch}, indent=True)
            yield b"," + text[text.index(b"[\n") + 1 : -7] if batch_index else text[2:-7]
        yield b"\n  ]"
    yield b"\n}\n"


def repair_json(text: bytes) -> bytes:
    """Return standard JSON for what only `json.dumps` accepts, or `text` if it is invalid.

    NaN and infinities become the markers that Relay records, and a lone surrogate becomes U+FFFD.
    """
    try:
        value = json.loads(text.decode(), parse_constant=_parse_float, parse_float=_parse_float)
        repaired = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    except ValueError, RecursionError:
        return text
    return SURROGATE.sub("\ufffd", repaired).encode() + b"\n"


def parse_with_repair(text: bytes, parse: Callable[[bytes], Any] = orjson.loads) -> Any:
    """Parse `text`, with `repair_json` if it is nonstandard. Raises `orjson.JSONDecodeError`."""
    try:
        return parse(text)
    except orjson.JSONDecodeError:
        return parse(repair_json(text))


def _parse_float(token: str) -> float | str:
    return number if math.isfinite(number := float(token)) else f"<not finite: {number}>"


def to_text(value: object) -> str:
    """Return a string unchanged, and anything else as JSON."""
    if type(value) is str:
        return value
    return str(value) if type(value) is int else encode_json(value).decode()


def decode_base64(text: str) -> bytes:
    """Decode the standard or the URL-safe alphabet, with optional padding. Raises `ValueError`."""
    return base64.b64decode(text.replace("-", "+").replace("_", "/"), padded=False)
