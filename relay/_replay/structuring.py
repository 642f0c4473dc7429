"""Converts a recorded JSON value back to the type that a function's return annotation names."""

import annotationlib
import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import ipaddress
import itertools
import pathlib
import re
import sys
import types
import typing
import uuid
import zoneinfo
from collections import abc
from contextvars import ContextVar
from typing import Any

import attrs
import cattrs
import cattrs.cols
import cattrs.gen
import orjson

from relay._replay.misses import LossyResultError
from relay._values.binary import BINARY_TYPES, decode_base64
from relay._values.converters import get_qualified_name, to_json_form
from relay._values.snapshot import to_json_value

_SCALAR_TYPES = (str, int, float, bool, types.NoneType)
# Each of these is recorded as its `str`, which its constructor parses.
_PARSED_TYPES = (
    *(decimal.Decimal, fractions.Fraction, complex, uuid.UUID, pathlib.PurePath, zoneinfo.ZoneInfo),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network),
)
_STREAM_TYPES = (
    *(abc.Iterable, abc.Iterator, abc.Generator),
    *(abc.AsyncIterable, abc.AsyncIterator, abc.AsyncGenerator),
)
_match_timedelta = re.compile(r"(?:(-?\d+) days?, )?(\d+):(\d+):([\d.]+)").fullmatch
_is_url_class_name = re.compile(r"(?:pydantic|httpx|yarl)[\w.]*(?:Url|URL|Dsn)").fullmatch
# The placeholder for an object that has no JSON form.
_is_type_label = re.compile(r"<[\w.<>]+>").fullmatch


#: By a JSON value's `id`: the zone of a time, or the names of an object's unrecorded fields.
_details: ContextVar[abc.Mapping[int, Any]] = ContextVar("relay.details", default=frozendict())


def structure_result(
    value: Any, function: object, details: abc.Mapping[int, Any] = frozendict()
) -> Any:
    """Convert `value` to the return annotation of `function`, or return it if it has another type.

    Raises `LossyResultError` if it had that type, but the log has too little to rebuild it.
    """
    result_type = _get_result_type(function)
    try:
        with _details.set(details):
            result = _structure_value(value, result_type)
    except LossyResultError:
        raise
    except Exception as error:
        if (
            _is_record(result_type)
            and type(value) is dict
            and value.keys() & _get_field_names(result_type)
        ):
            cause = f"its result does not fit {result_type.__name__}: {error!r}"
            raise LossyResultError(cause) from error
    else:
        # cattrs would accept a string as a list of characters, or a dict as a list of its keys.
        if (type(to_json_form(result)) is list) == (type(value) is list):
            return result
    return _structure_unknown(value, typing.get_origin(result_type) or result_type)


def _get_field_names(cls: type) -> set[str]:
    return {name for base in cls.__mro__ for name in _get_annotations(base)}


def _get_annotations(owner: Any) -> dict[str, Any]:
    return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)


def _get_result_type(function: Any) -> Any:
    """Return the type of the recorded result of `function`, or `Any` if that is unknown."""
    try:
        function = inspect.unwrap(getattr(function, "func", function))
        function = function if inspect.isroutine(function) else type(function).__call__
        # Evaluate this annotation alone, since another may name a class that is not imported.
        owner = types.SimpleNamespace(__annotations__={"": _get_annotations(function)["return"]})
        [result_type] = typing.get_type_hints(owner, function.__globals__).values()
    except Exception:
        return Any
    origin, arguments = typing.get_origin(result_type), typing.get_args(result_type)
    if origin in (abc.Awaitable, abc.Coroutine) and arguments:
        return arguments[-1]
    if origin in _STREAM_TYPES and arguments:
        return types.GenericAlias(list, arguments[0])
    return result_type


def _structure_value(value: Any, value_type: Any) -> Any:
    return _get_converter().structure(value, value_type)


@functools.cache
def _get_converter() -> cattrs.Converter:
    converter = cattrs.Converter(
        detailed_validation=False, structure_fallback_factory=lambda _: _structure_unknown
    )
    hooks: dict[tuple[type, ...], abc.Callable[[Any, Any], Any]] = {
        _SCALAR_TYPES: _structure_scalar,
        BINARY_TYPES: _structure_binary,
        _PARSED_TYPES: lambda text, cls: cls(text) if type(text) is str else text,
        (datetime.date, datetime.time): _structure_date_or_time,
        (datetime.timedelta,): _structure_timedelta,
        (types.SimpleNamespace,): lambda fields, cls: cls(**fields),
        (enum.Enum,): _structure_enum,
    }
    for classes, hook in hooks.items():
        for cls in classes:
            converter.register_structure_hook(cls, hook)
    converter.register_structure_hook_func(_is_record, _structure_record)
    converter.register_structure_hook_factory(
        cattrs.cols.is_namedtuple, cattrs.cols.namedtuple_dict_structure_factory
    )
    converter.register_structure_hook_func(
        _is_untyped_namedtuple, lambda fields, cls: cls(**fields)
    )
    converter.register_structure_hook_factory(
        _is_abstract_list, lambda cls: cattrs.cols.list_structure_factory(cls, converter)
    )
    converter.register_structure_hook_func(_is_keyed_mapping, _structure_mapping)
    converter.register_structure_hook_func(_is_union, _structure_union)
    return converter


def _is_record(cls: Any) -> bool:
    return isinstance(cls, type) and (
        dataclasses.is_dataclass(cls) or attrs.has(cls) or _is_pydantic_model(cls)
    )


def _is_pydantic_model(cls: Any) -> bool:
    return hasattr(cls, "model_validate") and hasattr(cls, "model_fields")


def _is_untyped_namedtuple(cls: Any) -> bool:
    is_tuple = isinstance(cls, type) and issubclass(cls, tuple)
    return is_tuple and hasattr(cls, "_fields") and not _get_field_names(cls)


def _is_union(cls: Any) -> bool:
    return isinstance(cls, types.UnionType)


def _is_abstract_list(cls: Any) -> bool:
    return (typing.get_origin(cls) or cls) in (abc.Sequence, abc.Collection, abc.Iterable)


def _is_keyed_mapping(cls: Any) -> bool:
    origin = typing.get_origin(cls)
    is_mapping = isinstance(origin, type) and issubclass(origin, abc.Mapping)
    return is_mapping and not typing.is_typeddict(origin) and len(typing.get_args(cls)) == 2


def _structure_unknown(value: Any, cls: Any) -> Any:
    if isinstance(cls, type) and type(value) is str and _is_type_label(value):
        raise LossyResultError(f"its result has an object that Relay cannot record: {value}")
    class_name = get_qualified_name(cls) if isinstance(cls, type) else ""
    if class_name == "numpy.ndarray" and type(value) is list:
        return sys.modules["numpy"].array(value)
    return cls(value) if _is_url_class_name(class_name) and type(value) is str else value


def _structure_scalar(value: Any, cls: type) -> Any:
    # cattrs would coerce a value that differs from its annotation, such as None to "None".
    return value if cls in _SCALAR_TYPES else cls(value)


def _structure_binary(value: str | bytes | None, cls: type) -> Any:
    # Only the log of another release or producer has a string in place of the bytes.
    if type(value) is str and decode_base64(value):
        raise LossyResultError(
            "the log does not say whether the bytes in its result are text or base64; record the "
            "call again"
        )
    return None if value is None else cls(value.encode() if isinstance(value, str) else value)


def _structure_date_or_time(text: str | None, cls: Any) -> Any:
    if text is None:
        return None
    # `datetime` is a subclass of `date`.
    result = (datetime.datetime if cls is datetime.date and "T" in text else cls).fromisoformat(
        text
    )
    if not (zone_name := _details.get().get(id(text))):
        return result
    try:
        zone = zoneinfo.ZoneInfo(zone_name)
    except zoneinfo.ZoneInfoNotFoundError as error:
        raise LossyResultError(f"its result has the unknown time zone {zone_name}") from error
    result_in_zone = result.replace(tzinfo=zone)
    # A repeated hour has two offsets.
    is_first = result.utcoffset() in (None, result_in_zone.utcoffset())
    return result_in_zone if is_first else result_in_zone.replace(fold=1)


def _structure_enum(value: Any, cls: Any) -> Any:
    """Find a member by its recorded form, since its value may be a tuple, for example."""
    members = (member for member in cls if to_json_value(member) == value)
    with contextlib.suppress(StopIteration):
        return next(members)
    return None if value is None else cls(value)


def _structure_timedelta(text: str, cls: type) -> Any:
    if not (match := _match_timedelta(text)):
        raise ValueError(f"expected a timedelta, not {text!r}")
    days, hours, minutes, seconds = map(float, match.groups("0"))
    return cls(days=days, hours=hours, minutes=minutes, seconds=seconds)


def _structure_mapping(value: dict[str, Any], cls: Any) -> Any:
    origin, (key_type, item_type) = typing.get_origin(cls), typing.get_args(cls)
    items = {
        _structure_key(key, key_type): _structure_value(item, item_type)
        for key, item in value.items()
    }
    if origin is collections.defaultdict:
        return origin(item_type if callable(item_type) else None, items)
    return items if inspect.isabstract(origin) else origin(items)


def _structure_key(key: str | bytes, key_type: Any) -> Any:
    """Convert a dict's key, which was recorded as its JSON text unless it was a string."""
    candidates = [key]
    with contextlib.suppress(ValueError):
        candidates.append(orjson.loads(key))
    for candidate in candidates:
        for result in _iter_conversions(candidate, key_type):
            return result
    return key


def _structure_union(value: Any, cls: Any) -> Any:
    """Prefer the first member whose instance would be recorded as `value`."""
    results, loss = [], None
    for member in _iter_members(cls):
        try:
            for result in _iter_conversions(value, member):
                is_encoded = type(value) is str and isinstance(result, BINARY_TYPES)
                if not is_encoded and to_json_value(result) == to_json_value(value):
                    return result
                results.append(result)
        except LossyResultError as error:
            if type(value) is str and _is_type_label(value):
                raise
            loss = error
    if loss:
        raise loss
    # The order of a set may differ, and a class may have gained a field.
    form_type = type(to_json_form(value))
    return next((result for result in results if type(to_json_form(result)) is form_type), value)


def _iter_members(cls: Any) -> abc.Iterator[Any]:
    """Yield each member of `cls`, which need not be a union."""
    if isinstance(cls, typing.TypeAliasType | typing.NewType):
        yield from _iter_members(
            cls.__supertype__ if isinstance(cls, typing.NewType) else cls.__value__
        )
    elif _is_union(cls):
        for member in typing.get_args(cls):
            yield from _iter_members(member)
    else:
        yield cls


def _iter_conversions(value: Any, cls: Any) -> abc.Iterator[Any]:
    """Yield `value` as each member of `cls` that accepts it."""
    for member in _iter_members(cls):
        try:
            result = _structure_value(value, member)
        except LossyResultError:
            raise
        except Exception:
            continue
        # The hooks of these types return a value of another type unchanged.
        is_unchanged = (
            type(result) is not member
            if member in _SCALAR_TYPES
            else member in _PARSED_TYPES and result is value
        )
        if not is_unchanged or (member, type(result)) == (float, int):
            yield result


def _structure_record(value: Any, cls: Any) -> Any:
    """Rebuild an instance of a dataclass, an attrs class or a Pydantic model, or of a subclass."""
    if getattr(cls, "__pydantic_root_model__", False):
        return cls.model_validate(_structure_value(value, cls.model_fields["root"].annotation))
    if value is None:
        return None
    cls = _select_subclass(cls, value.keys())
    if names := _details.get().get(id(value)):
        raise LossyResultError(
            f"the log lacks {cls.__name__}.{names[0]}, which has repr=False or exclude=True"
        )
    is_model = _is_pydantic_model(cls)
    instance = (_structure_pydantic_model if is_model else _get_record_hook(cls))(value, cls)
    # The recorded fields have already been through the class's converters and validators.
    for name, item in to_json_form(instance).items():
        if name in value and to_json_value(item) != to_json_value(value[name]):
            field_type = Any
            with contextlib.suppress(NameError):
                field_type = typing.get_type_hints(cls).get(name, Any)
            if type(recorded_item := _structure_union(value[name], field_type)) is type(item):
                object.__setattr__(instance, name, recorded_item)
    return instance


@functools.lru_cache(256)
def _get_record_hook(cls: type) -> abc.Callable[[Any, Any], Any]:
    return cattrs.gen.make_dict_structure_fn(cls, _get_converter(), _cattrs_include_init_false=True)


def _select_subclass(cls: type, keys: abc.Set[str]) -> type:
    """Return the nearest subclass that has a field for each key, or else `cls`."""
    classes: list[type] = [cls]
    while classes:
        matches = [candidate for candidate in classes if keys <= _get_field_names(candidate)]
        if len(names := sorted(set(map(get_qualified_name, matches)))) > 1:
            raise LossyResultError(f"its result fits several subclasses: {', '.join(names)}")
        if matches:
            return matches[-1]
        classes = list(itertools.chain.from_iterable(map(type.__subclasses__, classes)))
    return cls


def _structure_pydantic_model(value: Any, cls: Any) -> Any:
    """Convert the fields first, since Pydantic would read base64 as text, for example."""
    fields = dict(value)
    for name, field in cls.model_fields.items():
        for key in fields.keys() & {name, field.alias}:
            fields[key] = _structure_union(fields[key], field.annotation)
    return cls.model_validate(fields, by_name=True)
