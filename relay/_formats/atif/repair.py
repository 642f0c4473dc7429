"""Converts another producer's nearly valid v1 trajectory to the types of the ATIF model.

One rule applies to every field, by its annotation in `model`: a value of the right type is kept,
any other is converted, and one that has no conversion moves to the ``extra`` of its object, as
does an unknown key. So a valid trajectory is unchanged, and no content is lost.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable
from datetime import UTC, datetime
from types import NoneType
from typing import Any, Union, get_args, get_origin

import attrs

from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._formats.atif import model
from relay._formats.atif.parts import format_arguments, format_exact_media
from relay._providers.messages import Media
from relay._providers.parts import parse_arguments, read_content
from relay._spans.grouping import MAX_AGENT_DEPTH
from relay._util.dicts import ensure_dict, get_nonempty_string, omit_keys

#: Takes a value and its JSON path. Raises `_ConversionError` if the value has no conversion.
type _Converter = Callable[[Any, str], Any]

_LATEST_MINOR_VERSION = 8
_VERSION_PATTERN = re.compile(r"(?:ATIF-)?v?(\d{1,9})(?:\.(\d{1,9}))?.*", re.IGNORECASE)
_SOURCES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("agent", "assistant", "model", "ai"), "agent"),
}
#: The keys that chat APIs use for a field, which are read if the field is missing.
_ALIASES: dict[type, dict[str, tuple[str, ...]]] = {
    model.Step: {"source": ("role",), "message": ("content", "text")},
    model.ToolCall: {
        "tool_call_id": ("id", "call_id"),
        "function_name": ("name", "tool_name"),
        "arguments": ("args", "input", "parameters"),
    },
    model.ObservationResult: {
        "source_call_id": ("tool_call_id", "call_id"),
        "content": ("output", "result"),
    },
}
#: An object with any other key is data that a tool returned, even if it has a type and a URL.
_MEDIA_PART_KEYS = frozenset(
    "type source image_url input_audio data url media_type mime_type detail cache_control".split()
)
#: The field that takes a value which was written in place of the whole object.
_PRIMARY_FIELDS: dict[type, str] = {
    model.Agent: "name",
    model.ObservationResult: "content",
    model.SubagentRef: "trajectory_path",
}
#: The values of required fields that are missing or null. Any other is an error.
_DEFAULTS: Json = {
    "agent": {},
    "name": "unknown",
    "version": "unknown",
    "step_id": 0,
    "message": "",
    "arguments": {},
    "results": [],
}


class _ConversionError(Exception):
    """A value has no conversion to the type of its field. The argument describes that type."""


def repair_trajectory(document: object, path: str = "$") -> Json:
    """Return a copy of `document` that conforms to `model.Trajectory`. Payloads are shared.

    Raises `ValueError`, with a JSON path, if the steps, their sources or a tool's name are unknown.
    """
    if path.count("subagent_trajectories") > MAX_AGENT_DEPTH + 1:
        raise ValueError(f"{path}: nested deeper than the limit of {MAX_AGENT_DEPTH}")
    trajectory = _convert_object(model.Trajectory, document, path)
    for step_id, step in enumerate(trajectory["steps"], 1):
        step["step_id"] = step_id
    subagent_ids = set()
    for index, subagent in enumerate(trajectory.get("subagent_trajectories") or ()):
        if not (subagent_id := subagent.get("trajectory_id")) or subagent_id in subagent_ids:
            subagent["trajectory_id"] = _generate_id(subagent_id or "subagent", f"{path}[{index}]")
        subagent_ids.add(subagent["trajectory_id"])
    return trajectory


def _convert_object(model_class: type, value: Any, path: str) -> Json:
    fields = _get_fields(model_class)
    value = _reshape_object(model_class, value, path)
    converted: Json = {}
    unmapped_fields: Json = {}
    for key, item in value.items():
        if key not in fields:
            unmapped_fields[key] = item
        elif item is not None:
            convert, is_required = fields[key]
            try:
                converted[key] = convert(item, f"{path}.{key}")
            except _ConversionError as error:
                if is_required and key not in _DEFAULTS:
                    raise ValueError(f"{path}.{key}: expected {error}") from None
                unmapped_fields[key] = item
        elif key != "schema_version" and not fields[key][1]:
            converted[key] = None
    for key, (convert, is_required) in fields.items():
        if is_required and key not in converted:
            if key not in _DEFAULTS:
                raise ValueError(f"{path}.{key}: required field missing")
            converted[key] = convert(_DEFAULTS[key], f"{path}.{key}")
    store_unmapped_fields(converted, unmapped_fields)
    return converted


def store_unmapped_fields(owner: Json, unmapped_fields: Json) -> None:
    """Add `unmapped_fields` to a copy of ``owner["extra"]``, renaming any key that collides."""
    if unmapped_fields:
        extra = owner["extra"] = dict(owner.get("extra") or {})
        for key, item in unmapped_fields.items():
            while key in extra:
                key = f"original_{key}"
            extra[key] = item


def _reshape_object(model_class: type, value: Any, path: str) -> Json:
    """Return `value` as an object that has the keys of `model_class` where it has equivalents."""
    if model_class is model.Observation:
        # `_reshape_step` has moved any key beside ``results`` to the step.
        results = value["results"] if "results" in ensure_dict(value) else value or None
        return {"results": results}
    if type(value) is not dict:
        if model_class in _PRIMARY_FIELDS:
            return {_PRIMARY_FIELDS[model_class]: value}
        if model_class in (model.Trajectory, model.Step):
            raise ValueError(f"{path}: expected an object")
        value = _convert_json_object(value, path)
    reshaped: Json = dict(value)
    if model_class is model.ToolCall and type(value.get("function")) is dict:
        reshaped = reshaped.pop("function") | reshaped
    for field, aliases in _ALIASES.get(model_class, {}).items():
        for alias in aliases:
            if reshaped.get(field) is None and alias in reshaped:
                reshaped[field] = reshaped.pop(alias)
    if (
        model_class is model.ObservationResult
        and value
        and reshaped.keys().isdisjoint(_get_fields(model_class))
    ):
        return {"content": value}
    if model_class is model.ToolCall and reshaped.get("tool_call_id") is None:
        reshaped["tool_call_id"] = _generate_id("call", path)
    elif model_class is model.Step:
        _reshape_step(reshaped)
    return reshaped


def _reshape_step(step: Json) -> None:
    observation = ensure_dict(step.get("observation"))
    if "results" in observation and len(observation) > 1:
        step["observation_extra"] = omit_keys(observation, "results")
    is_result = str(step.get("source")).lower() in ("tool", "function", "environment")
    if is_result and not step.get("observation"):
        result = {"source_call_id": step.pop("tool_call_id", None), "content": step.get("message")}
        step |= {"message": "", "observation": {"results": [result]}}
    if is_result:
        step["source"] = "system"


def _generate_id(prefix: str, path: str) -> str:
    """Return an id that is unique in the document, from the array indexes in `path`."""
    return "_".join([prefix, *re.findall(r"\d+", path)])


@functools.cache
def _get_fields(model_class: type) -> dict[str, tuple[_Converter, bool]]:
    """Return the converter of each field, and whether the field is required."""
    return {
        field.name: (
            _FIELD_CONVERTERS.get(field.name) or _get_converter(field.type),
            field.default is attrs.NOTHING,
        )
        for field in attrs.fields(model_class)
    }


def _get_converter(annotation: Any) -> _Converter:
    if get_origin(annotation) is Union:
        (annotation,) = (member for member in get_args(annotation) if member is not NoneType)
    if get_origin(annotation) is list:
        return functools.partial(_convert_array, _get_converter(get_args(annotation)[0]))
    if attrs.has(annotation):
        return functools.partial(_convert_object, annotation)
    return _TYPE_CONVERTERS[annotation]


def _convert_array(convert_item: _Converter, value: Any, path: str) -> list[Any]:
    if type(value) is not list:
        return [convert_item(value, f"{path}[0]")]
    if convert_item in (_convert_integer, _convert_number):
        # Token ids are most of an RL trajectory, and a null cannot be dropped: they are positional.
        item_types = {int} if convert_item is _convert_integer else {int, float}
        is_valid = set(map(type, value)) <= item_types
        return value if is_valid else [convert_item(item, path) for item in value]
    return [
        convert_item(item, f"{path}[{index}]")
        for index, item in enumerate(value)
        if item is not None
    ]


def _convert_number(value: Any, path: str) -> float:
    if type(value) is str:
        with contextlib.suppress(ValueError):
            value = float(value)
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    raise _ConversionError("a number")


def _convert_integer(value: Any, path: str) -> int:
    if not (number := _convert_number(value, path)).is_integer():
        raise _ConversionError("an integer")
    return int(number)


def _convert_boolean(value: Any, path: str) -> bool:
    if (text := str(value).lower()) not in ("true", "false", "1", "0"):
        raise _ConversionError("a boolean")
    return text in ("true", "1")


def _convert_json_object(value: Any, path: str) -> Json:
    if type(value) is str:
        value = parse_arguments(value)
    if type(value) is not dict:
        raise _ConversionError("an object")
    return value


def _convert_string(value: Any, path: str) -> str:
    if type(value) in (dict, list):
        raise _ConversionError("a string")
    return to_text(value)


def _convert_content(value: Any, path: str) -> model.Content:
    """Convert the content parts of ATIF and of chat APIs, and any other value to JSON text."""
    if type(value) is dict and value.get("type") in ("text", "image", "audio"):
        value = [value]
    if type(value) is not list:
        return to_text(value)
    parts = list(map(_convert_part, value))
    if value and not any(parts):
        return to_text(value)
    return [
        part or {"type": "text", "text": to_text(item)}
        for part, item in zip(parts, value, strict=True)
    ]


def _convert_part(value: Any) -> Json | None:
    """Return `value` as a content part, or None if it is data of another kind."""
    if type(value) is str:
        return {"type": "text", "text": value}
    part = ensure_dict(value)
    source, part_type = ensure_dict(part.get("source")), str(part.get("type"))
    is_text = part_type.endswith("text") or part.keys() == {"text"}
    if is_text and type(part.get("text")) is str and not part.get("source"):
        return part | {"type": "text"}
    if part_type in ("image", "audio") and get_nonempty_string(source.get("path")):
        media_type = str(source.get("media_type") or f"{part_type}/*")
        return part | {"source": source | {"media_type": media_type}}
    if not part.keys() <= _MEDIA_PART_KEYS:
        return None
    match read_content([part]):
        case [Media() as media] if media.url or media.base64:
            return format_exact_media(media, None)
    return None


def _convert_tool_calls(value: Any, path: str) -> list[Json]:
    calls = parse_arguments(value) if type(value) is str else value
    return _convert_array(_get_converter(model.ToolCall), calls or [], path)


def _convert_source(value: Any, path: str) -> str:
    if (source := _SOURCES.get(str(value).lower())) is None:
        raise _ConversionError(f"'system', 'user' or 'agent', found {to_text(value)[:40]!r}")
    return source


def _convert_timestamp(value: Any, path: str) -> str:
    """Convert a Unix time, in seconds or any smaller metric unit, to ISO 8601."""
    if type(value) is str and not value.replace(".", "", 1).isdecimal():
        return value
    seconds = _convert_number(value, path)
    while seconds > 1e11:
        seconds /= 1000
    if seconds < 1e8:  # An offset from the start of the run, or a date without separators.
        raise _ConversionError("a timestamp")
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def _convert_schema_version(value: Any, path: str) -> str:
    """Read a later minor version as the latest known one: its new keys move to ``extra``."""
    if not (match := _VERSION_PATTERN.fullmatch(str(value))):
        raise _ConversionError("an ATIF version")
    if int(match[1]) > 2:
        raise ValueError(f"{path}: {value!r} is not supported; Relay reads ATIF v1 and v2")
    return f"ATIF-v1.{min(int(match[2] or 0) if match[1] == '1' else 7, _LATEST_MINOR_VERSION)}"


_TYPE_CONVERTERS: dict[Any, _Converter] = {
    str: _convert_string,
    int: _convert_integer,
    float: _convert_number,
    bool: _convert_boolean,
    Json: _convert_json_object,
    model.Content: _convert_content,
    model.StepSource: _convert_source,
    model.ReasoningEffort: lambda value, _: (
        value if type(value) in (int, float) else to_text(value)
    ),
}
#: The fields whose annotation does not determine their conversion.
_FIELD_CONVERTERS: dict[str, _Converter] = {
    "arguments": lambda value, _: format_arguments(value),
    "reasoning_content": lambda value, _: to_text(value),
    "schema_version": _convert_schema_version,
    "subagent_trajectories": functools.partial(_convert_array, repair_trajectory),
    "tool_calls": _convert_tool_calls,
    "timestamp": _convert_timestamp,
}
