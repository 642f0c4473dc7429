"""The types with which readers report corrupt or invalid input."""

import attrs

from relay._util.errors import RelayError


class LogError(RelayError, ValueError):
    """Raised when a log or a trajectory cannot be used. The message names the cause."""


@attrs.frozen
class Problem:
    """An error or a warning in a file. `place` is a line number or a JSON path."""

    file: str
    place: int | str
    message: str
    is_warning: bool = False

    def __str__(self) -> str:
        return f"{self.file}:{self.place}: {'warning: ' * self.is_warning}{self.message}"
