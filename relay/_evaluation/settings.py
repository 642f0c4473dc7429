"""Digests the settings that a function refers to: variables, environment variables and packages."""

import argparse
import collections
import contextlib
import datetime
import enum
import functools
import itertools
import numbers
import os
import re
import string
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any
lazy import importlib.metadata

import orjson

from relay._atof.constants import REDACTED
from relay._evaluation.code_hash import CodeHasher
from relay._evaluation.hashing import ADDRESS
from relay._evaluation.inspection import (
    is_own_code,
    is_routine,
    list_cache_entries,
    read_attributes,
    read_closure,
)
from relay._evaluation.volatility import (
    VOLATILE_DATA,
    is_option,
    is_version_name,
    is_volatile_name,
    remove_volatile_text,
    remove_volatile_words,
)
from relay._redaction.names import classify_name
from relay._values.digests import compute_digest
from relay._values.object_state import StateReader, encode_state
from relay._values.opaque_types import is_array_type
lazy from relay._redaction.redactor import get_configured_redactor, get_default_redactor

_SCALAR_TYPES = str, bytes, types.NoneType, PurePath, enum.Enum, datetime.timedelta, numbers.Number
_SEQUENCE_TYPES = list, tuple, set, frozenset, collections.deque
_MAPPING_TYPES = dict, frozendict, types.MappingProxyType
_CONTAINER_TYPES = _SEQUENCE_TYPES + _MAPPING_TYPES
#: The other objects of the standard library are resources, such as locks, loggers and files.
_RECORD_TYPES = argparse.Namespace, types.SimpleNamespace, string.Template
_IGNORED_PACKAGES = sys.stdlib_module_names | {"relay"}
#: The other attributes of a library's client describe its connections.
_is_client_setting = re.compile(r"model|prompt|instruction|temperature|config|args").search
#: Such a variable may be empty until its first use.
_is_cache_name = re.compile(r"(?i)^_|cache").search
#: Bounds the time of a snapshot: this many objects of each variable or attribute are read.
MAX_OBJECTS = 20_000
_MAX_DEPTH, _MAX_LIBRARY_DEPTH = 50, 3
#: A member has a digest of its own within these limits, so that a counter hides no other member.
_MAX_LABEL_DEPTH, _MAX_LABELED_KEYS = 2, 16
_MIN_DATA_SET_LENGTH, _MIN_SECRET_LENGTH = 1000, 6
#: Longer content is data: it is digested as it is, since all of it would have to be guessed.
MAX_TEXT_LENGTH = 1_000_000
_MIN_CLOCK_SECONDS, _MIN_EPOCH_SECONDS, _MAX_EPOCH_SECONDS = 10, 1.5e9, 4e9


class Settings:
    """A snapshot of what `function` refers to. `digests` has labels for an error message."""

    def __init__(self, function: object, /, *arguments: object, **variables: object) -> None:
        self.hasher = hasher = CodeHasher()
        hasher.pending_values += arguments
        self.code_hash = hasher.compute_hash(function)
        hasher.variables += variables.items()
        self.project_directory = hasher.get_project_directory()
        self._secrets = list_secrets()
        self._volatile_names: set[str] = set()
        self._texts: dict[str, set[str]] = collections.defaultdict(set)
        self.digests: dict[str, str] = {}
        #: The objects of libraries whose attributes are beyond `_MAX_LIBRARY_DEPTH`.
        self._truncated_objects: list[object] = []
        if (code_hash := self._read_variables("the value of")) != self.code_hash:
            self.digests["the code of an object that it uses"] = code_hash
        self._read_closures(code_hash)
        self._volatile_names = set()
        for name in hasher.list_environment_names():
            if not (classify_name(name) or is_option(name, None)):
                text = self._format_scalar(name, os.environ.get(name))
                self._texts[f"the environment variable {name}"].add(text)
        for package in hasher.packages - _IGNORED_PACKAGES:
            self._texts[f"the version of {package}"].add(_find_version(package))
        for label, texts in self._texts.items():
            content = "\n".join(sorted(texts)).encode(errors="replace")
            self.digests[label] = compute_content_digest(content, self._secrets)

    def _read_closures(self, code_hash: str) -> None:
        """Read libraries' closures. They have separate labels, which a stored trial may lack."""
        for value in self._truncated_objects.copy():
            self._read_tokens("", value)  # This only finds more functions.
        while (hasher := self.hasher).functions or hasher.pending_values:
            while hasher.functions:
                hasher.variables += self._read_skipped_variables(hasher.functions.pop()).items()
            if (new_hash := self._read_variables("the closure variable")) != code_hash:
                self.digests["the code in a closure"] = new_hash

    def _read_skipped_variables(self, function: types.FunctionType) -> dict[str, Any]:
        """Return the variables that the hasher does not collect: those of a library's closure."""
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        is_library = not is_own_code(function.__globals__) and package not in _IGNORED_PACKAGES
        return read_closure(function) if is_library else {}

    def _read_variables(self, prefix: str) -> str:
        """Consume the hasher's variables, and return its hash with the code that they contain."""
        while True:  # A value may have functions and classes, which refer to more variables.
            code_hash = self.hasher.compute_hash()
            variables, self.hasher.variables = self.hasher.variables, []
            if not variables:
                return code_hash
            self._volatile_names = self.hasher.find_volatile_names()
            for name, value in variables:
                for label, tokens in self._read_tokens(name, value).items():
                    self._texts[f"{prefix} {label}"].add("\n".join(tokens))

    def _read_tokens(self, name: str, value: object) -> dict[str, list[str]]:
        self._visited: dict[int, object] = {}
        self._object_count, tokens = 0, collections.defaultdict(list)
        # A value's own methods may raise, and another thread may be modifying it.
        with contextlib.suppress(Exception):
            if self._is_setting(name, value):
                for label, token in self._iter_tokens(name, name, value, 0, 0):
                    tokens[label].append(token)
        return tokens

    def _is_setting(self, name: str, value: object) -> bool:
        return not name.endswith("__")

    def _iter_tokens(
        self, label: str, name: str, value: Any, depth: int, library_depth: int
    ) -> Iterator[tuple[str, str]]:
        """Yield the text of `value`, which is called `name`, each part with its digest's label."""
        value_type = type(value)  # `isinstance` and `getattr` would run the code of proxies.
        if classify_name(name) or is_option(name, value) or depth > _MAX_DEPTH:
            return
        if _is_cache_name(name) and (value is None or (value_type is dict and not value)):
            return
        self._object_count += 1
        if value_type is functools._lru_cache_wrapper and name.endswith("()"):
            for key, item in list_cache_entries(value):
                # The arguments may be a path such as /run/secrets/db.
                words = re.findall(r"[\w-]+", f"{name} {key}")
                if not any(map(classify_name, words)):
                    label = f"{name[:-2]}({self._format_key(key)})"
                    yield from self._iter_tokens(label, name[:-2], item, _MAX_LABEL_DEPTH, 0)
            return
        if type(value_type).__hash__ is None:  # `issubclass` would raise for an abstract class.
            return
        if issubclass(value_type, _SCALAR_TYPES):
            yield label, self._format_scalar(name, value)
            return
        if value_type is not tuple and id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if name not in self._volatile_names and (text := _encode_data_set(value)):
            yield label, text.replace(str(self.project_directory), "")
            return
        # A subclass's own methods may load the items.
        base: Any = next((item for item in value_type.__mro__ if item in _CONTAINER_TYPES), None)
        if base in _SEQUENCE_TYPES:
            is_set, items = base in (set, frozenset), []
            names = getattr(value_type, "_fields", itertools.repeat(name))
            for key, item in zip(names, list(base.__iter__(value)), strict=False):
                # A set's order varies, and so would the items that are within the limit.
                if self._object_count > MAX_OBJECTS and not is_set:
                    break
                item_tokens = self._iter_tokens("", key, item, depth + 1, library_depth)
                items.append("\n".join(text for _, text in item_tokens))
            yield label, f"[{', '.join(sorted(items) if is_set else items)}]"
            if label and items and base is list:
                # The trials may append to a history, whose first message is still a setting.
                yield f"{label}[0]", items[0]
            return
        if base:
            entries = list(itertools.islice(base.items(value), MAX_OBJECTS))
            members = [(self._format_key(key), item) for key, item in entries]
            keys = sorted(key for key, _ in members)
            is_labeled = len(keys) <= _MAX_LABELED_KEYS and all(map(str.isidentifier, keys))
            yield label, " ".join(keys)
        else:
            self.hasher.pending_values.append(value)
            is_class = issubclass(value_type, type)
            if not (is_class or value_type is types.FunctionType):
                yield label, value.pattern if value_type is re.Pattern else value_type.__qualname__
            elif depth:
                yield label, value.__qualname__
            module = sys.modules.get((value if is_class else value_type).__module__)
            is_library = (
                module and not is_own_code(vars(module)) and value_type not in _RECORD_TYPES
            )
            library_depth += bool(is_library)
            if is_library and (is_class or library_depth > _MAX_LIBRARY_DEPTH):
                self._truncated_objects.append(value)
                return
            members = self._read_attributes(value, bool(is_library))
            is_labeled = library_depth < 2
        for key, item in sorted(members, key=lambda member: member[0]):
            if is_labeled and not depth:
                self._object_count = 0
            elif self._object_count > MAX_OBJECTS:
                break
            member_label = f"{label}.{key}" if is_labeled and depth < _MAX_LABEL_DEPTH else label
            tokens = self._iter_tokens(member_label, key, item, depth + 1, library_depth)
            yield from ((token_label, f"{key}: {text}") for token_label, text in tokens)

    def _read_attributes(self, value: Any, is_library: bool) -> list[tuple[str, Any]]:
        value_type = type(value)
        if is_library and value_type.__module__.partition(".")[0] in _IGNORED_PACKAGES:
            return []
        if issubclass(value_type, type):  # The code hash has the methods.
            attributes = {n: item for n, item in vars(value).items() if not is_routine(item)}
        else:
            attributes = read_attributes(value)
        names = {name for name in attributes if not name.endswith("_")}
        if value_type is argparse.Namespace:  # It also has options that the task does not read.
            names = names & self.hasher.names["LOAD_ATTR"] or names
        elif is_library and any("close" in vars(base) for base in value_type.__mro__):
            names = set(filter(_is_client_setting, names))
        return [(name, attributes[name]) for name in names]

    def _format_key(self, key: object) -> str:
        if type(key) is tuple:
            return ", ".join(map(self._format_key, key))
        if issubclass(type(key), _SCALAR_TYPES):
            return self._format_scalar("", key)
        return type(key).__qualname__

    def _format_scalar(self, name: str, value: Any) -> str:
        if is_volatile_name(name) or (type(value) is str and value in self._secrets):
            return ""
        text = hex(value) if type(value) is int else ADDRESS.sub("", _format_builtin(value))
        return self._remove_volatile_parts(name, value, text)

    def _remove_volatile_parts(self, name: str, value: object, text: str) -> str:
        if name in self._volatile_names:
            text = remove_volatile_words(text)
        elif type(value) is float:
            is_clock_value = value > _MIN_CLOCK_SECONDS and value != round(value, 4)
            return "" if is_clock_value or _MIN_EPOCH_SECONDS < value < _MAX_EPOCH_SECONDS else text
        elif is_version_name(name) or len(text) > MAX_TEXT_LENGTH:
            return text.replace(str(self.project_directory), "")
        return remove_volatile_text(text, self.project_directory)


def compute_content_digest(content: bytes, secrets: set[str]) -> str:
    """Return a digest that cannot confirm a guess of a credential, and is equal in each process."""
    if len(content) <= MAX_TEXT_LENGTH:
        for secret in sorted(secrets, key=lambda item: (-len(item), item)):
            if len(secret) >= _MIN_SECRET_LENGTH:
                content = content.replace(os.fsencode(secret), REDACTED.encode())
        content = (get_configured_redactor() or get_default_redactor()).redact_patterns(content)
    return compute_digest(content)


def list_secrets() -> set[str]:
    return {os.environ.get(name, "") for name in os.environ if classify_name(name)}


def _format_builtin(value: object) -> str:
    """Return `str(value)`, without calling the `__str__` of a lazy string."""
    return str.__str__(value) if type(value).__base__ is str else str(value)


def _encode_data_set(value: Any) -> str | None:
    """Return the text of an array, a table, or a long collection of JSON values."""
    with contextlib.suppress(OverflowError, TypeError):
        if type(value) in (list, dict, set) and len(value) >= _MIN_DATA_SET_LENGTH:
            if type(value) is set:
                value = sorted(map(str.__str__, value))
            return VOLATILE_DATA.sub("", orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode())
        if is_array_type(type(value)):
            return encode_state(StateReader().read_state(value)).decode()
    return None


@functools.cache
def _find_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        names = _find_distributions().get(package, ())
        return " ".join(sorted(map(importlib.metadata.version, names)))


@functools.cache
def _find_distributions() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()
