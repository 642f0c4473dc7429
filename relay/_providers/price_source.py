"""Loads the installed genai-prices at a small fraction of the cost of importing it.

An import loads pydantic, its plugins and an HTTP client, which only price updates need, and runs
2 MB of data. This module runs the package's own pricing code in private modules without those
dependencies, and evaluates each field of the data on first access.
"""

import builtins
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import re
import sys
import typing
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

lazy from genai_prices.data_snapshot import DataSnapshot
lazy from genai_prices.types import Usage

_PACKAGE_NAME = "genai_prices"
_DATA_ASSIGNMENT = b"\nproviders: list[Provider] = "
_LAZY_CLASS_NAMES = (b"Provider", b"ModelInfo")
_INDENT = b"    "
# The pricing code uses these names only to declare the schema of price updates.
_PYDANTIC_NAMES = ("ConfigDict", "Discriminator", "Field", "Tag", "TypeAdapter")
_SUBSTITUTE_MODULES = {
    "pydantic": SimpleNamespace(dict.fromkeys(_PYDANTIC_NAMES, lambda *_, **__: None)),
    "typing_extensions": typing,
}


class PriceSource:
    """A snapshot of prices, and the class in which its models take token counts."""

    # A `NamedTuple` would evaluate these annotations, and so import genai-prices.
    def __init__(self, snapshot: DataSnapshot, usage_class: type[Usage]) -> None:
        self.snapshot = snapshot
        self.usage_class = usage_class


def get_price_source() -> PriceSource:
    """Return the prices that the program gave to genai-prices, or else the bundled ones."""
    module = sys.modules.get("genai_prices.data_snapshot")
    if snapshot := getattr(module, "_custom_snapshot", None):
        return _get_custom_source(id(snapshot))
    return _load_bundled_source()


@functools.lru_cache(1)
def _get_custom_source(snapshot_id: int) -> PriceSource:
    """Return the same source until the snapshot, which is not hashable, is replaced."""
    return _import_price_source()


@functools.cache
def _load_bundled_source() -> PriceSource:
    # Another release may have a different layout, and a frozen program has no source files.
    with contextlib.suppress(Exception):
        return _PrivatePackage().load_price_source()
    return _import_price_source()


def _import_price_source() -> PriceSource:
    try:
        import genai_prices.data_snapshot
    except RuntimeError:
        # The import makes pydantic load its plugins. Logfire's starts threads, which Python refuses
        # once the program is exiting. Pydantic tries them only once, and prices need none.
        import genai_prices.data_snapshot

    return PriceSource(genai_prices.data_snapshot.get_snapshot(), genai_prices.Usage)


class _PrivatePackage:
    """A copy of genai-prices' modules, which the program's own imports do not see."""

    def __init__(self) -> None:
        spec = importlib.util.find_spec(_PACKAGE_NAME)
        if not (spec and spec.origin):
            raise ModuleNotFoundError(f"No module named {_PACKAGE_NAME!r}")
        self._directory = Path(spec.origin).parent
        self._builtins = vars(builtins) | {"__import__": self._import_module}
        self._modules: dict[str, ModuleType] = {}

    def load_price_source(self) -> PriceSource:
        source = (self._directory / "data.py").read_bytes()
        header_end = source.index(_DATA_ASSIGNMENT)
        data = _DataSource(source, {"__builtins__": self._builtins})
        exec(source[:header_end], data.namespace)
        start, end = header_end + len(_DATA_ASSIGNMENT), source.rindex(b"]") + 1
        if source[end:].strip():
            raise ValueError("data.py has code after its list of providers")
        providers = data.evaluate_expression(start, end, b"\n")
        snapshot = self._load_module("data_snapshot").DataSnapshot(providers, False)
        usage_class = self._load_module("types").Usage
        # If pricing needs a substituted module, fail now, while the caller can still import it.
        providers[0].models[0].calc_price(usage_class(input_tokens=1), providers[0])
        return PriceSource(snapshot, usage_class)

    def _import_module(
        self,
        name: str,
        module_globals: dict[str, object] | None = None,
        module_locals: dict[str, object] | None = None,
        from_names: Sequence[str] | None = (),
        level: int = 0,
    ) -> object:
        """Implement `__import__` for the private modules."""
        if not level:
            if not name.startswith(_PACKAGE_NAME):
                return _SUBSTITUTE_MODULES.get(name) or __import__(name, fromlist=from_names)
            name = name[len(_PACKAGE_NAME) + 1 :]
        if name:
            return self._modules.get(name) or self._load_module(name)
        return SimpleNamespace({child: self._load_module(child) for child in from_names or ()})

    def _load_module(self, name: str) -> ModuleType:
        if name in self._modules:
            return self._modules[name]
        # Threads may load a module concurrently, so each copy has its own name.
        module = ModuleType(name)
        module.__name__ = unique_name = f"_{_PACKAGE_NAME}_{name}_{id(module):x}"
        vars(module)["__builtins__"] = self._builtins
        # `dataclasses` resolves annotations through `sys.modules`.
        sys.modules[unique_name] = module
        try:
            SourceFileLoader(unique_name, str(self._directory / f"{name}.py")).exec_module(module)
        finally:
            del sys.modules[unique_name]
        return self._modules.setdefault(name, module)


class _DataSource:
    """The source of the data, which is addressed by offsets because copying it is slow."""

    def __init__(self, source: bytes, namespace: dict[str, Any]) -> None:
        self.source = source
        self.namespace = namespace

    def evaluate_expression(self, start: int, end: int, line_start: bytes) -> Any:
        """Evaluate ``source[start:end]``. `line_start` is a newline and its line's indentation.

        The data is formatted code, where brackets with a trailing comma have one item per line.
        That locates the items without parsing them. Any other layout is evaluated whole.
        """
        source, item_start = self.source, line_start + _INDENT
        opening = source[start : max(source.find(b"\n", start, end), start)]
        class_name = opening.removesuffix(b"(")
        is_expanded = source.startswith(item_start, start + len(opening), end)
        if is_expanded and source.endswith(b"," + line_start, start, end - 1):
            if opening == b"[":
                matches = re.compile(item_start + rb"(?=[^\s)\]}])").finditer(source, start, end)
                offsets = [*map(re.Match.start, matches), end - 1 - len(line_start)]
                if all(source.endswith(b",", start, offset) for offset in offsets[1:]):
                    return [
                        self.evaluate_expression(first + len(item_start), last - 1, item_start)
                        for first, last in itertools.pairwise(offsets)
                    ]
            elif class_name in _LAZY_CLASS_NAMES:
                entry: Any = object.__new__(_build_lazy_class(self.namespace[class_name.decode()]))
                entry.lazy_state = self, start, end, item_start
                return entry
        return eval(source[start:end], self.namespace)


@functools.cache
def _build_lazy_class(base: Any) -> type:
    if hasattr(base, "__post_init__"):
        raise TypeError(f"{base.__name__} cannot be lazy, because it has __post_init__")
    fields = {field.name: _LazyField(field) for field in dataclasses.fields(base)}
    return type(base.__name__, (base,), fields)


class _LazyField:
    """A descriptor that evaluates one keyword argument in the source of a constructor call."""

    def __init__(self, field: dataclasses.Field[object]) -> None:
        self._field = field

    def __get__(self, entry: Any, owner: type) -> object:
        data, start, end, item_start = entry.lazy_state
        source, field = data.source, self._field
        keyword = item_start + f"{field.name}=".encode()
        if (start := source.find(keyword, start, end)) >= 0:
            next_keyword = re.compile(item_start + rb"\w").search(source, start + 1, end)
            end = source.rindex(b",", start, next_keyword.start() if next_keyword else end)
            value = data.evaluate_expression(start + len(keyword), end, item_start)
        elif field.default_factory is not dataclasses.MISSING:
            value = field.default_factory()
        else:
            value = field.default
        # genai-prices compares models by identity, so all threads must get the same value.
        return vars(entry).setdefault(field.name, value)
