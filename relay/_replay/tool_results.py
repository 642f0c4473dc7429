"""Rebuilds a tool's result from its recorded span."""

import base64
import re
from typing import Any

from relay._atof.constants import (
    BASE64_BYTES,
    OMITTED_FIELDS,
    OMITTED_ITEMS,
    REDACTED_BYTES,
    TEXT_BYTES,
    TIME_ZONES,
)
from relay._redaction.base64_text import has_encoded_marker
from relay._replay.misses import REDACTED_CAUSE, LossyResultError
from relay._replay.restoration import has_redacted_response
from relay._spans.span import Span
from relay._values.ambiguities import Path
lazy from relay._replay.structuring import structure_result

# The placeholders that a snapshot has for a number that is not valid JSON, and for a lost value.
_match_number = re.compile(r"<not finite: (nan|-?inf)>|<integer beyond 64 bits: (-?\d+)>").fullmatch
_search_loss = re.compile(
    r"(?:<cut: (?:\d+ (?:more \w+|bytes)|deeper than \d+ levels|repeated too often"
    r"|an array .{,99})>"
    r"|\A<(?:cycle|not evaluated|unreadable: \w+|integer beyond 64 bits: \d+ bits)>)\Z"
).search


def rebuild_tool_result(span: Span, function: object) -> Any:
    """Return a tool's recorded result, converted to its return annotation.

    Raises `LossyResultError` if the log does not have the value that the tool returned.
    """
    if has_redacted_response(span):
        raise LossyResultError(REDACTED_CAUSE)
    if span.metadata.get(OMITTED_ITEMS):
        raise LossyResultError("the log has its generator's return value, and not its items")
    text_paths, base64_paths = _get_paths(span, TEXT_BYTES), _get_paths(span, BASE64_BYTES)

    details = {
        tuple(path): detail
        for key in (TIME_ZONES, OMITTED_FIELDS)
        for path, detail in span.metadata.get(key) or ()
    }
    details_by_id: dict[int, Any] = {}

    def restore_value(value: Any, path: Path) -> Any:
        value = decode_value(value, path)
        if path in details:
            # Equal strings in a log may be one object, and have different zones.
            value = value.encode().decode() if type(value) is str else value
            details_by_id[id(value)] = details[path]
        return value

    def decode_value(value: Any, path: Path) -> Any:
        if type(value) is list:
            return [restore_value(item, (*path, index)) for index, item in enumerate(value)]
        if type(value) is dict:
            indexes = {key: index for index, key in enumerate(sorted(value))}
            return {
                restore_value(key, (*path, ~indexes[key])): restore_value(
                    item, (*path, indexes[key])
                )
                for key, item in value.items()
            }
        if type(value) is not str:
            return value
        if loss := _search_loss(value[-200:]):
            raise LossyResultError(f"the log has {loss[0]} in place of a part of its result")
        if path not in base64_paths and has_encoded_marker(value.encode(errors="replace")):
            raise LossyResultError(REDACTED_CAUSE)
        if path in text_paths:
            return value.encode()
        if path in base64_paths:
            return _decode_binary(value)
        if number := _match_number(value):
            return float(number[1]) if number[1] else int(number[2])
        return value

    return structure_result(restore_value(span.output, ()), function, details_by_id)


def _get_paths(span: Span, key: str) -> set[Path]:
    paths = span.metadata.get(key)
    return set(map(tuple, paths)) if type(paths) is list else set()


def _decode_binary(text: str) -> bytes:
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError as error:
        raise LossyResultError(f"its result has invalid base64: {error}") from error
    if REDACTED_BYTES in data:
        raise LossyResultError(REDACTED_CAUSE)
    return data
