"""Reads a code object and those nested in it: their instructions, and the names that they use."""

import dis
import functools
import itertools
import types
from collections import defaultdict
from typing import NamedTuple

from relay._evaluation.hashing import compute_hash

_LOAD_OPERATIONS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR"
_APPEND_METHODS = "append", "extend", "add", "update"
_LOG_FUNCTIONS = "print", "debug", "info", "warning"


class CodeSummary(NamedTuple):
    #: One for each code object. They do not depend on comments or formatting.
    hashes: set[str]
    #: The names and the strings, by operation. ``ACCUMULATE`` has the variables and attributes that
    #: are loaded to be added to, and ``READ`` those loaded for anything else except logging.
    #: A method without parameters may only report statistics, so it has ``READ <its name>``.
    names: defaultdict[str, set[str]]


@functools.lru_cache(4096)
def summarize_code(root: types.CodeType) -> CodeSummary:
    summary = CodeSummary(set(), defaultdict(set))
    for code in (codes := [root]):
        codes += (item for item in code.co_consts if type(item) is types.CodeType)
        constants = [item for item in code.co_consts if type(item) is not types.CodeType]
        # The compiler emits NOP instructions according to where the lines break.
        items = [i for i in dis.get_instructions(code) if i.opname not in ("NOP", "EXTENDED_ARG")]
        if "__firstlineno__" not in code.co_names:  # A class's body has its line number.
            tokens = [(i.opname, i.arg if i.jump_target is None else i.argrepr) for i in items]
            summary.hashes.add(compute_hash((tokens, code.co_names, constants)))
        # An assignment to an item, or an augmented one, starts where its target does.
        assignments = (i for i in items if i.argrepr == "+=" or i.opname == "STORE_SUBSCR")
        target_starts = set(map(_get_start, assignments)) - {None}
        loads = (item for item in items if item.opname in _LOAD_OPERATIONS)
        log_lines = {item.line_number for item in loads if item.argval in _LOG_FUNCTIONS}
        log_lines &= {item.line_number for item in items if item.opname == "POP_TOP"}
        is_getter = code.co_varnames[: code.co_argcount] == ("self",) and code.co_name[0] != "_"
        is_dataclass_method = code.co_name in ("__eq__", "__repr__")
        read_key = f"READ {code.co_name}" if is_getter or is_dataclass_method else "READ"
        for item, successor in itertools.pairwise(items):
            if type(item.argval) is str:
                summary.names[item.opname].add(item.argval)
            if item.opname in _LOAD_OPERATIONS:
                is_append = successor.opname == "LOAD_ATTR" and successor.argval in _APPEND_METHODS
                if is_append or _get_start(item) in target_starts:
                    summary.names["ACCUMULATE"].add(item.argval)
                elif item.line_number not in log_lines:
                    summary.names[read_key].add(item.argval)
    return summary


def list_read_names(names: defaultdict[str, set[str]]) -> set[str]:
    """Return ``READ`` and the names in ``READ <name>`` for each method that the code refers to."""
    method_names = names["LOAD_ATTR"] | names["LOAD_CONST"]
    return names["READ"].union(*(names.get(f"READ {name}", ()) for name in method_names))


def _get_start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    positions = instruction.positions or dis.Positions()
    return None if positions.col_offset is None else (positions.lineno, positions.col_offset)
