"""Structures untrusted JSON into attrs models with cattrs, and reports the invalid paths."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, get_args

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn

from relay._atof.constants import Json
from relay._atof.event import Event
from relay._atof.timestamps import to_micros

_JSON_TYPE_NAMES: dict[type, str] = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "a boolean",
    list: "an array",
    dict: "an object",
    type(None): "null",
}
_FIELDS = frozenset(attrs.fields_dict(Event)) - {"extra", "_line"}
_MARK_FIELDS = _FIELDS - {"scope_category", "attributes"}


def create_type_check(*allowed_types: type) -> Callable[[Any, Any], Any]:
    """Return a structure hook that checks a value's JSON type, where cattrs would coerce it."""

    def check_type(value: object, _: object) -> Any:
        if type(value) not in allowed_types:
            actual = _JSON_TYPE_NAMES.get(type(value), type(value).__name__)
            raise ValueError(f"expected {_JSON_TYPE_NAMES[allowed_types[0]]}, found {actual}")
        return value

    return check_type


def create_strict_converter() -> cattrs.Converter:
    """Return a converter that never coerces: ``1`` is not a string, nor ``"ab"`` an array."""
    converter = cattrs.Converter()
    check_object, check_array = create_type_check(dict), create_type_check(list)
    for target_type in (str, bool):
        converter.register_structure_hook(target_type, create_type_check(target_type))
    converter.register_structure_hook_func(lambda target_type: target_type == Json, check_object)

    @converter.register_structure_hook_factory(attrs.has)
    def create_model_hook(target_type: type) -> Callable[[Any, Any], Any]:
        # Generated on first use, because a model may contain itself.
        hook: Callable[[], Any] = functools.cache(
            lambda: make_dict_structure_fn(target_type, converter)
        )
        return lambda value, _: hook()(check_object(value, target_type), target_type)

    @converter.register_structure_hook_factory(
        lambda target_type: getattr(target_type, "__origin__", None) is list
    )
    def create_array_hook(target_type: type) -> Callable[[Any, Any], Any]:
        hook = cattrs.cols.list_structure_factory(target_type, converter)
        return lambda value, _: hook(check_array(value, target_type), target_type)

    return converter


def iter_validation_errors(error: Exception) -> Iterator[tuple[str, str]]:
    """Yield a JSON path and a message for each validation error in the cattrs `error`."""
    for line in cattrs.transform_error(error, format_exception=_describe_error):
        message, _, path = line.rpartition(" @ ")
        yield path, message


def describe_event_errors(error: Exception) -> list[str]:
    """Return a message for each invalid field of an event, prefixed with the field's path."""
    return [
        f"{path.removeprefix('$.')}: {message}" for path, message in iter_validation_errors(error)
    ]


def _describe_error(error: BaseException, target_type: type | None) -> str:
    if isinstance(error, ValueError):
        return str(error)
    if choices := [repr(choice) for choice in get_args(target_type) if isinstance(choice, str)]:
        expected = "expected " + " or ".join(choices)
        return "required field missing" if isinstance(error, KeyError) else expected
    return cattrs.v.format_exception(error, target_type)


def structure_timestamp(value: Any, _: object) -> Any:
    to_micros(value)
    return value


_converter = create_strict_converter()
_converter.register_structure_hook(str | int, structure_timestamp)
_check_optional_object = create_type_check(dict, type(None))
_check_optional_string = create_type_check(str, type(None))
_structure_record = make_dict_structure_fn(
    Event,
    _converter,
    scope_category=cattrs.override(struct_hook=_check_optional_string),
    parent_uuid=cattrs.override(struct_hook=_check_optional_string),
    category=cattrs.override(struct_hook=_check_optional_string),
    category_profile=cattrs.override(struct_hook=_check_optional_object),
    metadata=cattrs.override(struct_hook=_check_optional_object),
    # Real logs have invalid values in these two fields, and an event is usable without them.
    data_schema=cattrs.override(
        struct_hook=lambda value, _: value if type(value) is dict else None
    ),
    attributes=cattrs.override(
        struct_hook=lambda value, _: tuple(value) if type(value) is list else ()
    ),
    extra=cattrs.override(omit=True),
)


def structure_event(record: Json) -> Event:
    """Convert any producer's `record` to an `Event`. Raises `ValueError` if it is unusable.

    This is more lenient than the specification, which `relay._atof.validation` enforces.
    """
    try:
        event: Event = _structure_record(record, Event)
    except cattrs.BaseValidationError as error:
        raise ValueError("; ".join(describe_event_errors(error))) from None
    if event.kind == "scope" and event.scope_category not in ("start", "end"):
        raise ValueError("scope_category: expected 'start' or 'end'")
    known_fields = _FIELDS if event.kind == "scope" else _MARK_FIELDS
    if not known_fields.issuperset(record):
        event.extra.update((key, value) for key, value in record.items() if key not in known_fields)
    return event
