"""Hashes a function and the program's own code that it refers to, to detect an edit.

The hash must be equal whenever an unedited program resumes. So a global variable counts by the
statements that assign it, not by its value, which may be a counter, a port or the current time.
Stored experiments have this hash, so it must not change. `settings.py` digests the values.
"""

import ast
import contextlib
import functools
import importlib.util
import inspect
import os
import re
import sys
import types
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from relay._evaluation.bytecode import summarize_code
from relay._evaluation.hashing import compute_hash
from relay._evaluation.inspection import Namespace, is_own_code, is_routine, read_closure
from relay._evaluation.module_source import (
    ModuleSource,
    compile_statement,
    find_namespace,
    list_imports,
    load_source,
    parse_module,
)
from relay._evaluation.volatility import (
    LOGGING_FLAG,
    VOLATILE_TEXT,
    find_volatile_names,
    is_option,
    remove_volatile_words,
)
from relay._util.notebook import get_ipython_shell

_is_variable_name = re.compile(r"\w{3,80}", re.ASCII).fullmatch
_PERSISTENT_STORES = "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR"
_FILE_READERS = frozenset({"open", "read_text", "read_bytes"})
# An argument or a closure's variable is hashed by value, except for what varies between processes.
_is_volatile_name = re.compile(r"(?i)(^|_)(api_?key|token|secret|password|port)$").search


class CodeHasher:
    """Hashes code without its comments and formatting, and collects what the code refers to."""

    def __init__(self) -> None:
        #: The names and the strings in the code, by operation.
        self.names: defaultdict[str, set[str]] = defaultdict(set)
        #: The top-level names of the modules that the code uses, and that are not the program's.
        self.packages: set[str] = set()
        #: The functions that may keep what they read, in a cache, a variable or an attribute.
        self.memoized_functions: list[object] = []
        #: The functions that were found, whether the program's or a library's.
        self.functions: list[types.FunctionType] = []
        #: The names and the values of the variables that were found. The caller may remove them.
        self.variables: list[tuple[str, object]] = []
        #: The variables that pydantic-settings reads, and whether each is a credential.
        self._field_variables: dict[str, bool] = {}
        self._tokens: set[object] = set()
        #: The key in the hash, the variable's name and the text of each string or number.
        self._scalars: set[tuple[object, str, str]] = set()
        #: The objects whose code the next `compute_hash` adds.
        self.pending_values: list[object] = []
        self._visited_values: dict[int, object] = {}
        self._visited_names: set[tuple[int, str, frozenset[str]]] = set()
        self._sources: dict[str, ModuleSource] = {}
        self._find_namespace = functools.cache(find_namespace)

    def compute_hash(self, function: object = None) -> str:
        """Return the hash of `function`, and of everything that was added before."""
        if function is not None:
            self._add_instance(function)
        while self.pending_values:
            if id(value := self.pending_values.pop()) not in self._visited_values:
                self._visited_values[id(value)] = value
                # A metaclass may be unhashable, and another thread may be modifying the value.
                with contextlib.suppress(Exception):
                    self._add_value(value)
        volatile_names = self.find_volatile_names() if self._scalars else set()
        return compute_hash(
            self._tokens
            | {
                (key, remove_volatile_words(text) if name in volatile_names else text)
                for key, name, text in self._scalars
            }
        )

    def get_project_directory(self) -> Path:
        """Return the directory of the first source file, or else the working directory."""
        path = next(filter(None, self._sources), "")
        return Path(os.path.abspath(os.path.dirname(path)))

    def find_volatile_names(self) -> set[str]:
        self._load_source(vars(sys.modules["__main__"]).get("__file__") or "")
        assignments = [item for source in self._sources.values() for item in source.assignments]
        history = getattr(get_ipython_shell(), "history_manager", None)
        later_names: set[str] = set()
        # In a notebook, only the last cell that assigns a name determines its value.
        for cell in reversed(history.input_hist_parsed if history else ()):
            items = parse_module(cell.encode(errors="replace")).assignments
            assignments += (item for item in items if item[0] not in later_names)
            later_names.update(name for name, _ in items)
        return find_volatile_names(assignments)

    def list_environment_names(self) -> set[str]:
        """Return the environment variables that the code's strings name, or are an affix of."""
        variables = set(self._field_variables)
        if any({"environ", "getenv"} & names for names in self.names.values()):
            strings = set(filter(_is_variable_name, self.names["LOAD_CONST"]))
            affixes = {text for text in strings if text.strip("_") != text and text.isupper()}
            variables.update(filter(str.isupper, strings - affixes), strings & set(os.environ))
            variables.update(name for name in os.environ for text in affixes if text in name)
        return {name for name in variables if not self._field_variables.get(name)}

    def _load_source(self, path: str) -> ModuleSource:
        if path not in self._sources:
            self._sources[path] = load_source(path)
        return self._sources[path]

    def _add_instance(self, value: object) -> None:
        """Add `value`, and the statements of the main module that construct it."""
        self.pending_values.append(value)
        if not is_routine(value) and type(value) is not functools.partial:
            self.variables.append(("self", value))
            namespace = vars(sys.modules["__main__"])
            names = [name for name, item in list(namespace.items()) if item is value]
            self._add_globals(namespace, names, ())

    def _add_value(self, value: Any) -> None:
        # `isinstance` and `getattr` would run the code of proxies.
        value_type = type(value)
        self.pending_values.append(wrapped := inspect.getattr_static(value, "__wrapped__", None))
        if value_type is functools._lru_cache_wrapper:
            self.memoized_functions.append(wrapped)
            # It may have read a file before any evaluation could observe that.
            if type(wrapped) is types.FunctionType and _has_file_read(wrapped):
                self.variables.append((f"{wrapped.__name__}()", value))
        if value_type is types.FunctionType:
            self._add_function(value)
        elif value_type is types.MethodType:
            self.pending_values.append(value.__func__)
            self._add_instance(value.__self__)
        elif value_type in (staticmethod, classmethod):
            self.pending_values.append(value.__func__)
        elif value_type in (types.BuiltinFunctionType, types.MethodDescriptorType):
            self._tokens.add(value.__qualname__)
            if type(text := getattr(value, "__self__", None)) is str:  # Such as `template.format`.
                self.variables.append((value.__qualname__, text))
        elif issubclass(value_type, functools.partial):
            self.pending_values.append(value.func)
            self._add_arguments(value, value.args, value.keywords)
        elif value_type in (list, tuple, dict):
            items = list(value.values() if value_type is dict else value)
            self.pending_values += (item for item in items if type(item) is types.FunctionType)
        elif not issubclass(value_type, type):
            self.pending_values.append(value_type)
        elif (module := sys.modules.get(value.__module__)) and is_own_code(vars(module)):
            caller_names = self._load_source(vars(module).get("__file__") or "").caller_names
            members = (item for name, item in vars(value).items() if name not in caller_names)
            self.pending_values += *value.__bases__, *filter(is_routine, members)
            self._add_globals(vars(module), [value.__qualname__], ())
            if type(config := vars(value).get("model_config")) is dict and "env_prefix" in config:
                for name, field in vars(value).get("__pydantic_fields__", {}).items():
                    is_secret = "Secret" in repr(field.annotation)
                    self._field_variables[f"{config['env_prefix']}{name}".upper()] = is_secret
        elif module:
            self.packages.add(str(value.__module__).partition(".")[0])

    def _add_function(self, function: types.FunctionType) -> None:
        self.functions.append(function)
        if not is_own_code(function.__globals__):
            self._tokens.add(function.__qualname__)
            self.packages.add(str(function.__globals__.get("__name__")).partition(".")[0])
            return
        self._tokens |= summarize_code(function.__code__).hashes
        names = self._add_references(function.__globals__, function.__code__)
        if function.__name__ != "__init__" and any(map(names.get, _PERSISTENT_STORES)):
            self.memoized_functions.append(function)
        if names["LOAD_ATTR"] & {"argv", "parse_args"} == {"argv"}:
            self.variables.append(
                ("sys.argv", LOGGING_FLAG.sub("", " ".join(sys.argv)).split()[1:])
            )
        for name in names["STORE_GLOBAL"] if _has_file_read(function) else ():
            if (value := function.__globals__.get(name)) is not None:
                self.variables.append((name, value))
        self._add_globals(function.__globals__, [function.__qualname__], ())
        self._add_arguments(function, function.__defaults__ or (), function.__kwdefaults__ or {})
        for name, value in read_closure(function).items():
            if name not in names["STORE_DEREF"]:
                self._add_variable(name, name, value)
                self.variables.append((name, value))

    def _add_arguments(self, function: Any, values: tuple[Any, ...], keywords: Namespace) -> None:
        """Add the defaults of a function, or the arguments of a partial."""
        names = [f"argument {index + 1}" for index in range(len(values))]
        is_partial = type(function) is not types.FunctionType
        callee = function.func if is_partial else function
        is_method = type(callee) is types.MethodType
        if type(callee := callee.__func__ if is_method else callee) is types.FunctionType:
            parameters = callee.__code__.co_varnames[is_method : callee.__code__.co_argcount]
            start = 0 if is_partial else len(parameters) - len(values)
            names[: len(parameters)] = parameters[start : start + len(values)]
        for key, value in (*enumerate(values), *keywords.items()):
            name = names[key] if isinstance(key, int) else str(key)
            self._add_variable(key, name, value, int, bool)
            self.variables.append((name, value))

    def _add_references(self, namespace: Namespace, root: types.CodeType) -> dict[str, set[str]]:
        """Add the globals that `root` reads. Return the names that it uses, by operation."""
        names = summarize_code(root).names.copy()
        for operation, items in names.items():
            self.names[operation] |= items
        global_names = (names["LOAD_GLOBAL"] | names["LOAD_NAME"]) - names["STORE_GLOBAL"]
        self._add_globals(namespace, global_names, names["LOAD_ATTR"])
        return names

    def _add_variable(self, key: object, name: str, value: object, *more_types: type) -> None:
        """Add strings, floats and `more_types` by value, and any other value by its code."""
        if type(value) not in (str, float, *more_types):
            self.pending_values.append(value)
        elif not _is_volatile_name(str(key)):
            text = str(type(value)() if is_option(name, value) else value)
            self._scalars.add((key, name, VOLATILE_TEXT.sub("", text)))

    def _add_globals(
        self, namespace: Namespace, names: Iterable[str], attributes: Iterable[str]
    ) -> None:
        """Add the globals `names`, and the `attributes` of those that are modules."""
        if not is_own_code(namespace):
            self.packages.add(str(namespace.get("__name__")).partition(".")[0])
            return
        attributes, path = frozenset(attributes), namespace.get("__file__") or ""
        source = self._load_source(path)
        for name in names:
            value = namespace.get(name)
            if type(value) is types.LazyImportType:
                with contextlib.suppress(Exception):
                    value = value.resolve()
            is_module = type(value) is types.ModuleType
            key = id(namespace), name, attributes if is_module else frozenset()
            if key in self._visited_names:
                continue
            self._visited_names.add(key)
            if is_module:
                self._add_globals(vars(value), attributes, attributes)
                continue
            # The source of a module that a function imports is hashed without its live namespace.
            module = None if "__builtins__" in namespace else sys.modules.get(namespace["__name__"])
            if name in (variables := vars(module) if module else namespace):
                self.variables.append((name, variables[name] if module else value))
            for statement in source.statements.get(name) or source.statements.get("*", []):
                self._add_statement(namespace, name, statement)
            if not path and (get_ipython_shell() or hasattr(sys, "ps1")):
                # An interactive session has no source file. A lowercase integer may be a counter.
                self._add_variable(name, name, value, *(int, bool) * name.isupper())
            elif name not in source.mutable_names:
                self.pending_values.append(value)

    def _add_statement(self, namespace: Namespace, name: str, statement: ast.stmt) -> None:
        imports = list_imports(statement)
        if isinstance(statement, ast.ImportFrom):
            names = [item.name for item in statement.names if name in (item.asname, item.name)]
            self._add_import(namespace, imports[0][0], names or [name])
            return
        text, code = compile_statement(statement)
        self._tokens.add(text)
        # The hash must not depend on whether an import inside a function has run yet.
        for module_name, names in imports:
            self._add_import({"__package__": namespace.get("__package__")}, module_name, names)
        if code:
            self._add_references(namespace, code)

    def _add_import(self, namespace: Namespace, module_name: str, names: list[str]) -> None:
        """Add `names` of the imported module, from its source alone if `namespace` is not live."""
        with contextlib.suppress(ImportError, KeyError):
            module_name = importlib.util.resolve_name(module_name, namespace.get("__package__"))
            if "__builtins__" in namespace:
                self._add_globals(vars(sys.modules[module_name]), names, ())
            else:
                self._add_globals(self._find_namespace(module_name), names, ())


def _has_file_read(function: types.FunctionType) -> bool:
    return not _FILE_READERS.isdisjoint(function.__code__.co_names)
