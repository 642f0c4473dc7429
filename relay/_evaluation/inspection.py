"""Reads objects without running their code, as `isinstance` and `getattr` would for a proxy."""

import contextlib
import gc
import re
import sys
import sysconfig
import types
from collections.abc import Iterable
from typing import Any

type Namespace = dict[str, Any]

is_installed_path = re.compile(r"[/\\](site|dist)-packages[/\\]").search
_STDLIB_DIRECTORY = sysconfig.get_path("stdlib")
_SLOT_TYPES = types.MemberDescriptorType, types.GetSetDescriptorType


def is_own_code(namespace: Namespace) -> bool:
    """Whether a module is neither Relay, nor the standard library, nor an installed package."""
    name, path = str(namespace.get("__name__")), namespace.get("__file__")
    if not isinstance(path, str):
        return name not in sys.modules or name == "__main__"
    is_library = is_installed_path(path) or path.startswith(_STDLIB_DIRECTORY)
    return not is_library and name.partition(".")[0] != "relay"


def is_routine(value: object) -> bool:
    """Return what `inspect.isroutine` would, without reading `value.__class__`."""
    if issubclass(type(value), (types.BuiltinFunctionType, types.MethodType)):
        return True
    names = {name for base in type(value).__mro__ for name in vars(base)}
    is_partial = {"func", "args", "keywords", "__call__"} <= names
    return names & {"__get__", "__set__", "__delete__"} == {"__get__"} and not is_partial


def read_attributes(value: object) -> dict[str, Any]:
    """Return the instance dictionary and the slots of `value`."""
    attributes: dict[str, Any] = {}
    for members in map(vars, type(value).__mro__):
        if issubclass(type(members.get("__dict__")), _SLOT_TYPES):
            attributes |= members["__dict__"].__get__(value)
        for name, descriptor in list(members.items()) if members.get("__slots__") else ():
            if type(descriptor) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    attributes[name] = descriptor.__get__(value)
    return attributes


def read_closure(function: types.FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            variables[name] = cell.cell_contents
    return variables


def list_cache_entries(wrapper: Any) -> Iterable[tuple[object, object]]:
    """Return the keys and the results that a `functools.lru_cache` holds."""
    # It refers to its type, to a key, a result and a type for each entry if it has a `maxsize`,
    # to its dictionary, and then to its function.
    referents = gc.get_referents(wrapper)
    _, *entries, cache = referents[: [*map(id, referents)].index(id(wrapper.__wrapped__))]
    return list(zip(entries[::3], entries[1::3], strict=True) if entries else cache.items())
