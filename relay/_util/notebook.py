"""Detects IPython, and tracks the registrations that each notebook cell makes."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

# Maps (cell, registration type) to the cell's execution count and the undo callbacks.
_registrations: dict[Hashable, tuple[int, list[Callable[[], object]]]] = {}


def get_ipython_shell() -> Any:
    """Return the running shell, or None. This never imports IPython."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def replace_cell_registration(registration_type: str, undo: Callable[[], object]) -> None:
    """Store `undo`, and undo the registrations of this type from the cell's previous execution.

    Otherwise, re-running a setup cell would add a second subscriber or intercept, and no variable
    would reference the first.
    """
    if not (ipython := get_ipython_shell()) or not ipython.history_manager:
        return
    message = ipython.get_parent() if hasattr(ipython, "get_parent") else {}
    cell_id = (message.get("metadata") or {}).get("cellId")
    key = cell_id or ipython.history_manager.input_hist_raw[-1], registration_type
    execution_count, undo_callbacks = _registrations.get(key, (ipython.execution_count, []))
    while undo_callbacks and execution_count != ipython.execution_count:
        undo_callbacks.pop()()
    _registrations[key] = ipython.execution_count, [*undo_callbacks, undo]
