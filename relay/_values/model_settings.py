"""Reads the settings that a model function gets from anywhere but its caller's arguments.

Only a name distinguishes a setting from a counter or a random id, which must not cause a miss.
"""

import dis
import enum
import functools
import inspect
import re
import types
from collections.abc import Container, Iterator, Mapping
from typing import Any

from relay._values.opaque_types import is_library_module
lazy from relay._values.converters import get_hidden_fields
lazy from relay._values.object_state import SCALAR_TYPES, get_attributes

_match_setting_name = re.compile(
    r"(?:[\w.]*[._])?(?:model(?:_name|_id)?|temperature|top_[pk]|max_\w*tokens|\w+_penalty"
    r"|reasoning_effort|prompt(?:_template)?|instructions?|system_message|(?<![^\W_]_)system)",
    re.IGNORECASE,
).fullmatch
_is_container_name = re.compile(
    r"(?:\w*_)?(?:config|cfg|settings|params|parameters|options|kwargs)", re.IGNORECASE
).fullmatch
_RECEIVER_NAMES = ("self", "cls")
_modified_names: dict[tuple[str, str], set[str]] = {}

#: The name of a variable, and then those of attributes or keys.
type _Path = tuple[str, list[str]]


@functools.lru_cache(2048)
def is_setting_name(name: str) -> bool:
    """Whether `name`, which may be a dotted path, ends in the name of a model's setting."""
    return bool(_match_setting_name(name))


class SettingReader:
    """Reads one function's settings: in ``self``, its globals, its closure and its defaults."""

    def __init__(self, function: types.FunctionType, keywords: Mapping[str, Any]) -> None:
        self._function, code = function, function.__code__
        names = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
        defaults |= {**(function.__kwdefaults__ or {}), **keywords}
        self._defaults = dict(select_settings(defaults, ""))
        self._paths = _find_paths(code)
        #: The settings that a call has modified, which a replayed call would not. The
        #: functions of a class or a module share it, since one may load what another reads.
        self.modified_names = _modified_names.setdefault(
            (str(function.__module__), function.__qualname__.rpartition(".")[0]), set()
        )

    def read_settings(self, receiver: object, known_names: Container[str]) -> dict[str, object]:
        """Return each setting by its expression, without `receiver`'s attributes `known_names`."""
        settings = self._defaults.copy()
        for label, (name, field_names) in self._paths.items():
            if name == "self" and field_names[0] in known_names:
                continue
            try:
                value = functools.reduce(
                    _get_field, field_names, self._get_variable(name, receiver)
                )
                if is_setting_name(label):
                    settings.update(select_settings({label: value}, ""))
                else:
                    settings.update(select_settings(_get_fields(value), f"{label}."))
            except Exception:  # The variable or the attribute has no value yet.
                continue
        return settings

    def _get_variable(self, name: str, receiver: object) -> Any:
        # This object holds no namespace, which cloudpickle would copy whole with the function.
        function = self._function
        if function.__closure__ and name in (names := function.__code__.co_freevars):
            return function.__closure__[names.index(name)].cell_contents
        return receiver if name in _RECEIVER_NAMES else function.__globals__[name]


def create_setting_reader(function: Any) -> SettingReader | None:
    """Return None if `function` is a library's, or reads no setting."""
    keywords = function.keywords if isinstance(function, functools.partial) else {}
    function = inspect.unwrap(getattr(function, "func", function))
    function = getattr(function, "__func__", function)
    if type(function) is not types.FunctionType or is_library_module(str(function.__module__)):
        return None
    reader = SettingReader(function, keywords)
    return reader if reader._paths or reader._defaults else None


def select_settings(fields: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, object]]:
    for name, value in fields.items():
        value = value._value_ if issubclass(type(value), enum.Enum) else value
        if type(name) is str and is_setting_name(name) and type(value) in SCALAR_TYPES:
            yield prefix + name, value


def _get_fields(owner: Any) -> Mapping[Any, Any]:
    """Return the items or the instance attributes of `owner`, except those with ``repr=False``."""
    owner_type: Any = type(owner)
    if owner_type is dict or owner_type is frozendict:
        items: Mapping[Any, Any] = owner
        return items
    if issubclass(owner_type, tuple):
        return dict(zip(owner_type._fields, tuple.__iter__(owner), strict=True))
    fields, masks = get_attributes(owner), _get_field_masks(owner_type)
    return fields | masks if masks else fields


@functools.lru_cache(2048)
def _get_field_masks(owner_type: Any) -> dict[str, object]:
    """Map each hidden field's name to a value that is not a setting."""
    return dict.fromkeys(get_hidden_fields(owner_type), ...)


def _get_field(owner: Any, name: str) -> Any:
    """Return an item or an attribute, without running a property."""
    fields = _get_fields(owner)
    return fields[name] if name in fields else inspect.getattr_static(owner, name)


@functools.lru_cache(1024)
def _find_paths(code: types.CodeType) -> dict[str, _Path]:
    """Return the paths by which `code` reads a setting or a container of them, by dotted name."""
    paths: list[list[str]] = []
    path: list[str] = []
    for instruction in _iter_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if path and operation == "LOAD_ATTR" and name == "get":
            continue
        is_attribute = operation == "LOAD_ATTR" and not (instruction.arg or 0) & 1  # Not a method.
        is_key = path and operation == "LOAD_CONST" and _is_container_name(path[-1])
        if path and (is_attribute or is_key) and type(name) is str:
            path.append(name)
            continue
        if "LOAD_FAST" in operation and type(name) is tuple:  # It loads two variables.
            name = name[-1]
        is_receiver = operation.endswith(("FAST", "BORROW", "DEREF")) and name in _RECEIVER_NAMES
        is_free = operation == "LOAD_DEREF" and name in code.co_freevars
        paths.append(path := [name] if is_receiver or is_free or operation == "LOAD_GLOBAL" else [])
    return {
        ".".join(path): (path[0], path[1:])
        for path in filter(None, paths)
        if is_setting_name(path[-1]) or _is_container_name(path[-1])
    }


def _iter_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _iter_instructions(constant)
