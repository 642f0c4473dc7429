"""Lets a script's own modules, such as a ``queue.py``, shadow those that Relay imports."""

import builtins
import contextlib
import importlib.util
import os
import sys
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder
from types import ModuleType
from typing import Any
lazy import pkgutil

lazy from relay._instrumentation.spawning import call_in_spawned_processes

# Importing these has side effects, or needs a display.
_UNUSED_MODULES = frozenset({"antigravity", "idlelib", "this", "tkinter", "turtle", "turtledemo"})
# Python itself looks these up in `sys.modules` while Relay runs.
_REQUIRED_MODULES = frozenset(
    {"copyreg", "dataclasses", "functools", "threading", "traceback", "typing", "weakref"}
)
_STANDARD_LIBRARY = os.path.dirname(contextlib.__file__)


def set_script_directory(directory: str) -> None:
    """Put `directory` first on `sys.path`, with the effect that it has under ``python``.

    Relay and the installed libraries still import the modules that it shadows.
    """
    if not sys.flags.safe_path:
        del sys.path[0]
    shadowed_names = _find_shadowed_names(directory)
    sys.path.insert(0, directory)
    for name in sorted(shadowed_names & _REQUIRED_MODULES):
        message = f"the local module {name!r} is ignored, because Relay needs the standard one"
        print(f"relay: {message}", file=sys.stderr)
    if shadowed_names:
        _preserve_modules(directory, shadowed_names)


def _preserve_modules(directory: str, shadowed_names: set[str]) -> None:
    """Keep the originals of `shadowed_names` for libraries, here and in spawned processes."""
    hidden_names = shadowed_names - _REQUIRED_MODULES
    # A fork server may have imported the program, and so its modules.
    local_modules = _pop_modules({name for name in hidden_names if _is_local(name, directory)})
    path = sys.path.copy()
    sys.path[:] = [entry for entry in path if os.path.realpath(entry) != directory]
    for name in shadowed_names - _UNUSED_MODULES:
        _import_with_submodules(name)
    call_in_spawned_processes(_preserve_modules, lambda: (directory, shadowed_names))
    sys.path[:] = path
    originals = _pop_modules(hidden_names)
    sys.modules.update(local_modules)
    import_module = builtins.__import__

    def import_for_caller(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        # C code passes a list, and then expects the module to be in `sys.modules`.
        if name in originals and not level and type(fromlist) is not list and _is_library(globals):
            return originals[name if fromlist else name.partition(".")[0]]
        return import_module(name, globals, locals, fromlist, level)

    if originals:
        builtins.__import__ = import_for_caller


def _is_local(name: str, directory: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None)
    return bool(path and os.path.abspath(path).startswith(os.path.join(directory, name)))


def _pop_modules(package_names: set[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in package_names]
    return {name: sys.modules.pop(name) for name in names}


def _find_shadowed_names(directory: str) -> set[str]:
    """Return the names of the standard or loaded modules that `directory` has another file for."""
    try:
        names = {entry.partition(".")[0] for entry in os.listdir(directory)}
    except OSError:
        return set()
    names &= (sys.stdlib_module_names | sys.modules.keys()) - {"__main__", "encodings", "relay"}
    return {
        name
        for name in names
        if not (BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name))
        and (local_spec := PathFinder.find_spec(name, [directory]))
        and local_spec.origin  # A directory without `__init__.py` shadows nothing.
        and (spec := importlib.util.find_spec(name))
        and spec.origin != local_spec.origin
    }


def _import_with_submodules(name: str) -> None:
    """Import now what a library may need later, when `name` resolves to the script's module."""
    with contextlib.suppress(Exception):
        package_path = getattr(importlib.import_module(name), "__path__", None)
        if package_path and name in sys.stdlib_module_names:
            for submodule in pkgutil.iter_modules(package_path, f"{name}."):
                if not submodule.name.endswith(".__main__"):
                    _import_with_submodules(submodule.name)


def _is_library(namespace: Any) -> bool:
    path = str(namespace.get("__file__")) if isinstance(namespace, dict) else ""
    is_installed = path.startswith(_STANDARD_LIBRARY) or f"-packages{os.sep}" in path
    return is_installed or (bool(path) and str(namespace.get("__name__")).startswith("relay."))
