"""Prints errors and progress on standard error."""

import sys
import time

from relay._util.escaping import escape_controls

_ERASE_LINE = "\r\x1b[K"


def print_error(message: str) -> None:
    """Print an error or a status message on standard error, replacing any progress line."""
    prefix = _ERASE_LINE if sys.stderr.isatty() else ""
    print(f"{prefix}relay: {escape_controls(message)}", file=sys.stderr)


def print_os_error(error: OSError) -> None:
    print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))


class ProgressReporter:
    """Reports progress on one updating line on a terminal, and otherwise every five seconds."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._next_update_time = time.monotonic() + (0.5 if self._is_terminal else 5)
        self._is_visible = False

    def show_message(self, message: str) -> None:
        if (now := time.monotonic()) >= self._next_update_time:
            self._next_update_time = now + (0.1 if self._is_terminal else 5)
            self._is_visible = self._is_terminal
            text = _ERASE_LINE + message if self._is_terminal else f"relay: {message}\n"
            print(text, end="", file=sys.stderr, flush=True)

    def clear_line(self) -> None:
        if self._is_visible:
            self._is_visible = False
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
