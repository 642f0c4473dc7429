"""The handle that undoes a registration."""

from collections.abc import Callable
from typing import Self


class Handle:
    """Undoes a registration when `remove` is called, or at the end of a ``with`` block."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo = [undo]

    def remove(self) -> None:
        """Undo the registration. Calling this again does nothing."""
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.remove()
