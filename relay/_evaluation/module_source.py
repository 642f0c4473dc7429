"""Parses a module's source, to find the statements that define each of its global names."""

import ast
import contextlib
import functools
import importlib.machinery
import types
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeGuard

from relay._evaluation.inspection import Namespace
from relay._evaluation.volatility import Assignment, iter_assignments


class ModuleSource(NamedTuple):
    #: For each global name, the statements that bind it or register a function with it.
    statements: dict[str, list[ast.stmt]]
    #: The names in `global` statements, whose values change as the program runs.
    mutable_names: set[str]
    #: The names of the functions that call `relay.evaluate`, which are not part of a task.
    caller_names: set[str]
    assignments: list[Assignment]


def find_namespace(module_name: str) -> Namespace:
    """Return the variables that locate a module, without importing it. Raises `ImportError`."""
    search_path = None
    for part in module_name.split("."):
        if not (spec := importlib.machinery.PathFinder.find_spec(part, search_path)):
            raise ImportError(module_name)
        search_path = list(spec.submodule_search_locations or ())
    if not spec or not spec.origin:
        raise ImportError(module_name)
    package = module_name if search_path else module_name.rpartition(".")[0]
    return {"__name__": module_name, "__file__": spec.origin, "__package__": package}


def load_source(path: str) -> ModuleSource:
    try:
        return parse_module(Path(path).read_bytes())
    except OSError, ValueError:
        return parse_module(b"")


@functools.lru_cache(256)
def parse_module(content: bytes) -> ModuleSource:
    source = ModuleSource({}, set(), set(), [])
    with contextlib.suppress(RecursionError, SyntaxError, ValueError):
        tree = ast.parse(content)
        source.assignments.extend(iter_assignments(tree))
        for node in ast.walk(tree):
            if isinstance(node, ast.Global):
                source.mutable_names.update(node.names)
            elif isinstance(node, ast.Module | ast.ClassDef):
                callers = [item for item in node.body if _is_evaluate_caller(item)]
                source.caller_names.update(item.name for item in callers)
                node.body = [item for item in node.body if item not in callers] or [ast.Pass()]
        for name, statement in _iter_bindings(ast.fix_missing_locations(tree)):
            source.statements.setdefault(name, []).append(statement)
    return source


@functools.lru_cache(4096)
def compile_statement(statement: ast.stmt) -> tuple[str, types.CodeType | None]:
    """Return the text of `statement` without comments and formatting, and its code."""
    try:
        return ast.dump(statement), compile(ast.Module([statement]), "<string>", "exec")
    except SyntaxError:
        return ast.dump(statement), None


@functools.lru_cache(4096)
def list_imports(statement: ast.stmt) -> list[tuple[str, list[str]]]:
    """Return each module that `statement` imports, and the names that it may use of that module."""
    nodes, imports = list(ast.walk(statement)), []
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            module_name = "." * node.level + (node.module or "")
            imports.append((module_name, [item.name for item in node.names]))
        elif isinstance(node, ast.Import):
            attributes = [item.attr for item in nodes if isinstance(item, ast.Attribute)]
            imports += ((alias.name, attributes) for alias in node.names)
    return imports


def _is_evaluate_caller(node: ast.AST) -> TypeGuard[ast.FunctionDef | ast.AsyncFunctionDef]:
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and any(
        isinstance(item, ast.Attribute)
        and item.attr in ("evaluate", "aevaluate")
        and getattr(item.value, "id", None) == "relay"
        for item in ast.walk(node)
    )


def _iter_bindings(block: ast.AST) -> Iterator[tuple[str, ast.stmt]]:
    for node in ast.iter_child_nodes(block):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name, node
                for decorator in node.decorator_list:
                    # `@agent.tool` makes the function a part of `agent`.
                    match decorator.func if isinstance(decorator, ast.Call) else decorator:
                        case ast.Attribute(value=ast.Name(id=name)):
                            yield name, node
            case ast.ImportFrom():
                yield from ((item.asname or item.name, node) for item in node.names)
            case ast.Assign() | ast.AnnAssign() | ast.AugAssign():
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    while isinstance(target, ast.Subscript | ast.Attribute):
                        target = target.value  # `reports[model] = ...` does not bind `model`.
                    names = (item.id for item in ast.walk(target) if isinstance(item, ast.Name))
                    yield from ((name, node) for name in names)
            case ast.stmt() | ast.ExceptHandler() | ast.match_case():
                yield from _iter_bindings(node)
