"""Writes rows to a terminal or a pipe. On a terminal, it also maintains a panel below them."""

import functools
import os
from collections.abc import Iterable
from typing import IO

lazy import rich.console
lazy from rich.text import Text

from relay._terminal.rows import Row, to_plain_text
from relay._util.platform import enable_escape_codes
lazy from relay._terminal.panel import Panel

# For encodings other than Unicode, such as that of a pipe on Windows. Each of these symbols would
# otherwise become "?", which would hide the status of a call.
_ASCII_FALLBACKS = str.maketrans("✓✗⊘‖▶◆·›│├└─", "+x/=>*->|+`-") | str.maketrans(
    {"→": "->", "←": "<-", "…": "..."}
)


class Screen:
    """An output stream for rows. On a terminal, other output scrolls above the panel."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self.is_terminal = (
            file.isatty() and not self._console.is_dumb_terminal and enable_escape_codes(file)
        )

    @functools.cached_property
    def _console(self) -> rich.console.Console:
        return rich.console.Console(
            file=self._file, markup=False, highlight=False, emoji=False, legacy_windows=False
        )

    @functools.cached_property
    def _panel(self) -> Panel:
        return Panel(self._file, self._write_text)

    @property
    def terminal_size(self) -> os.terminal_size:
        try:
            size = os.get_terminal_size(self._file.fileno())
        except OSError, ValueError:
            size = os.terminal_size((0, 0))
        return os.terminal_size((size.columns or 100, size.lines or 24))

    def write_rows(self, rows: Iterable[Row], *, wrap: bool = False) -> None:
        if self.is_terminal:
            width = None if wrap else self.terminal_size.columns
            self._write_text("".join(self._render_row(row, width) + "\n" for row in rows))
        else:
            self._write_text("".join(to_plain_text(row) + "\n" for row in rows))

    def set_panel(self, rows: list[Row]) -> None:
        """Show `rows` below the printed output. An empty list removes the panel."""
        width, height = self.terminal_size
        if rows := rows[: max(height - 2, 0)]:
            self._panel.draw_lines([self._render_row(row, width - 1) for row in rows])
        else:
            self._panel.erase_and_unpatch()

    def _render_row(self, row: Row, width: int | None) -> str:
        text = Text.assemble(*row, no_wrap=True, overflow="ellipsis")
        if width:
            text.truncate(width, overflow="ellipsis")
        with self._console.capture() as capture:
            self._console.print(text, end="", soft_wrap=True)
        return capture.get()

    def _write_text(self, text: str) -> None:
        if text:
            encoding = getattr(self._file, "encoding", None) or "utf-8"
            if not encoding.lower().startswith("utf"):
                text = text.translate(_ASCII_FALLBACKS)
            self._file.write(text.encode(encoding, "replace").decode(encoding))
            self._file.flush()
