"""Hashes what determines the result of a decorated model call, besides its arguments and files."""

import collections
import contextlib
import contextvars
import itertools
import threading
import types
from collections.abc import Iterator
from typing import Any

from relay._atof.constants import Json
from relay._evaluation.bytecode import list_read_names, summarize_code
from relay._evaluation.hashing import compute_hash
from relay._evaluation.inspection import is_own_code, is_routine, read_closure
from relay._evaluation.settings import MAX_OBJECTS, Settings
from relay._redaction.names import classify_name
from relay._scopes.interception import Interception
from relay._values.opaque_types import is_array_type

_LOG_TYPES = list, set, dict, collections.deque
#: These read attributes without naming them.
_SERIALIZER_NAMES = "vars", "__dict__", "asdict", "astuple", "model_dump", "model_dump_json", "repr"


class _CallSettings(Settings):
    """Includes state, dates and ids, since a false difference here costs only one model call."""

    def __init__(
        self, function: object, arguments: list[object], variables: Json, read_names: set[str]
    ) -> None:
        self._task_read_names = read_names
        #: False if a value is too large to read, such as a model's weights, or is an iterator.
        self.is_complete = True
        super().__init__(function, *arguments, **variables)

    def _read_skipped_variables(self, function: types.FunctionType) -> dict[str, Any]:
        if not is_own_code(function.__globals__):
            return super()._read_skipped_variables(function)
        names = summarize_code(function.__code__).names
        variables = function.__globals__ | read_closure(function)
        assigned_names = names.get("STORE_GLOBAL", set()) | names.get("STORE_DEREF", set())
        return {name: variables.get(name) for name in filter(self._is_read, assigned_names)}

    def _is_read(self, name: str) -> bool:
        return name in self._task_read_names or name in list_read_names(self.hasher.names)

    def _is_setting(self, name: str, value: object) -> bool:
        """Exclude a cache, and a counter, a log or a timestamp that no code reads."""
        value_type, is_accumulated = type(value), name in self.hasher.names["ACCUMULATE"]
        if is_accumulated and issubclass(value_type, dict) and "cache" in name.lower():
            return False
        is_counter = is_accumulated and value_type in (int, float)
        is_log = is_accumulated and issubclass(value_type, _LOG_TYPES)
        is_timestamp = value_type in (float, str) and name in self._volatile_names
        is_serialized = not self.hasher.names["READ"].isdisjoint(_SERIALIZER_NAMES)
        if is_counter or ((is_log or is_timestamp) and not is_serialized):
            return self._is_read(name)
        return super()._is_setting(name, value)

    def _iter_tokens(self, *arguments: Any) -> Iterator[tuple[str, str]]:
        self.is_complete &= self._object_count < MAX_OBJECTS
        return super()._iter_tokens(*arguments)

    def _read_attributes(self, value: Any, is_library: bool) -> list[tuple[str, Any]]:
        if is_array_type(type(value)) or _is_opaque_iterator(type(value)):
            self.is_complete = False
        if type(value) is contextvars.ContextVar:
            return [("value", value.get(None))]
        if type(value) is threading.local:
            return list(vars(value).items())
        attributes = super()._read_attributes(value, is_library)
        if is_library:
            return attributes
        # The hasher misses these in a class that is local, or whose module is not in `sys.modules`.
        if issubclass(type(value), type):
            methods = [item for item in vars(value).values() if is_routine(item)]
            attributes += ("methods", methods), ("bases", value.__bases__)
        return [item for item in (*attributes, ("type", type(value))) if self._is_setting(*item)]

    def _remove_volatile_parts(self, name: str, value: object, text: str) -> str:
        return text.replace(str(self.project_directory), "")


def _is_opaque_iterator(value_type: type) -> bool:
    is_builtin = value_type.__module__ in ("builtins", "itertools")
    return is_builtin and "__next__" in vars(value_type) and value_type is not itertools.count


def compute_call_hashes(interception: Interception, read_names: set[str]) -> tuple[str, str] | None:
    """Return the hashes of the function and of its mutable arguments, or None if they are unknown.

    `read_names` has the variables and the attributes that the task reads.
    """
    function, instance = interception.function, interception.instance
    if not (callable(function) and all(map(classify_name, interception.exclude))):
        return None
    if instance is not None:
        function = types.MethodType(function, instance)
    # An error would block the call. Another thread may be modifying `os.environ`.
    with contextlib.suppress(Exception):
        # The matcher compares the arguments' values, but not their code.
        arguments = list(interception.call.input.values())
        settings = _CallSettings(function, arguments, interception.other_arguments, read_names)
        if settings.is_complete:
            containers = [item for item in arguments if type(item) in (list, dict)]
            return compute_hash((settings.code_hash, settings.digests)), compute_hash(containers)
    return None
