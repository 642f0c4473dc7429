"""Generates docs/reference.md from the public names' docstrings: ``python -m tests.reference``."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import relay
from relay import codecs

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTERNAL_MARKER = "# The remaining members are internal."
FUNCTION_NODES = ast.FunctionDef | ast.AsyncFunctionDef


def build_reference():
    sections = ["# Reference", "Generated from the docstrings by `python -m tests.reference`."]
    for module in (relay, codecs):
        sections += [f"## {module.__name__}", format_docstring(module.__doc__)]
        for name in sorted(set(module.__all__) - {"codecs"}, key=lambda name: (name.lower(), name)):
            sections += format_entry(name, getattr(module, name))
    return "\n\n".join(sections) + "\n"


def find_definition(value):
    """Return the syntax tree of a class or a function, and the lines of its module."""
    source = inspect.getsource(inspect.getmodule(value))
    nodes = [node for node in ast.parse(source).body if getattr(node, "name", "") == value.__name__]
    return nodes[-1], source.splitlines()  # Any before the last are overloads.


def format_entry(name, value):
    node, _ = find_definition(value)
    yield f"### {name}"
    for function in [node] if isinstance(node, FUNCTION_NODES) else node.body:
        if isinstance(function, FUNCTION_NODES) and (
            function is node or (function.name == "__init__" and not function.decorator_list)
        ):
            yield f"`{format_signature(name, function)}`"
    yield format_docstring(ast.get_docstring(node))
    # The members of a private base class are listed with its public subclass.
    classes = [
        base
        for base in reversed(getattr(value, "__mro__", ()))
        if base is value
        or (
            base.__module__.startswith("relay.")
            and base.__name__ not in relay.__all__ + codecs.__all__
        )
    ]
    if rows := [row for base in classes for row in format_members(*find_definition(base))]:
        yield "\n".join(["| Member | Meaning |", "|---|---|", *rows])


def format_members(class_node, source_lines):
    """Yield a row for each public field and method. `INTERNAL_MARKER` hides the later ones."""
    is_hidden, previous_end = {"field": False, "method": False}, class_node.lineno
    for node in class_node.body:
        comments = [line.strip() for line in source_lines[previous_end : node.lineno - 1]]
        previous_end = node.end_lineno
        member_type = "method" if isinstance(node, FUNCTION_NODES) else "field"
        is_hidden[member_type] |= INTERNAL_MARKER in comments
        if member_type == "method":
            is_property = any("property" in ast.unparse(item) for item in node.decorator_list)
            name, description = node.name, ast.get_docstring(node)
            label = name if is_property else format_signature(name, node)
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            label = name = ast.unparse(getattr(node, "target", None) or node.targets[0])
            description = " ".join(line[3:] for line in comments if line.startswith("#: "))
        else:
            continue
        if description and not (is_hidden[member_type] or name.startswith("_")):
            cell = " ".join(re.sub(r"(?m)^(Args:|- )", "", format_docstring(description)).split())
            yield f"| `{label}` | {cell.replace('|', '&#124;')} |"


def format_signature(name, function):
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    parameters = re.sub(r"^(self|cls)(, )?", "", ast.unparse(function.args))
    parameters = re.sub(r"=[A-Z_]{4,}", "=...", parameters)
    return f"{'async ' * isinstance(function, ast.AsyncFunctionDef)}{name}({parameters})"


def format_docstring(docstring):
    """Return Markdown, in which the items under ``Args:`` and similar headings are a list."""

    def format_section(section):
        items = re.sub(r"(?m)^(\*{0,2}[\w.]+):", r"- `\1`:", textwrap.dedent(section[2]))
        return f"{section[1]}:\n\n{items.replace('    ', '  ')}"

    text = inspect.cleandoc(docstring or "").replace("``", "`")
    return re.sub(r"(?m)^(Args|Raises|Returns|Attributes):\n((?:    .*\n?)+)", format_section, text)


if __name__ == "__main__":
    PAGE.write_text(build_reference(), "utf-8")
