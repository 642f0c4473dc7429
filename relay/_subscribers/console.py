"""The live view of this process's runs."""

import sys
from typing import IO, Any, Self, Unpack

from relay._atof.event import Batch
from relay._runs.assembler import BatchReader
from relay._subscribers.base import Subscriber, SubscriberOptions
from relay._terminal.live import FRAME_INTERVAL_SECONDS, LiveView
from relay._terminal.screen import Screen
from relay._util import notebook

_CELL_FLUSH_TIMEOUT_SECONDS = 5.0


class Console(Subscriber):
    """A subscriber that displays runs in progress: as a tree on a terminal, otherwise as lines.

    Args:
        file: The text stream to write to. None means standard error.
        live: Whether to draw the tree on a terminal. If false, a terminal gets one line per event.
        **options: The options of `Subscriber`.
    """

    def __init__(
        self,
        file: IO[str] | None = None,
        *,
        live: bool = True,
        **options: Unpack[SubscriberOptions],
    ) -> None:
        super().__init__(**options)
        self._file = file
        self._is_live_enabled = live
        self._shell: Any = None
        self._reset_view()

    def _reset_view(self) -> None:
        self._screen = Screen(self._file or sys.stderr)
        is_live = self._is_live_enabled and self._screen.is_terminal
        self._view = LiveView(self._screen, is_live=is_live)
        self._reader = BatchReader()

    def register(self) -> Self:
        """Start receiving events. In a notebook, the output is flushed after each cell."""
        if (shell := notebook.get_ipython_shell()) and not self._shell:
            self._shell = shell
            shell.events.register("post_run_cell", self._flush_after_cell)
        return super().register()

    def _get_destination(self) -> str:
        file = self._file or sys.stderr
        return f"stream {getattr(file, 'name', None) or id(file)}"

    def _flush_after_cell(self, result: object) -> None:
        """Flush after a cell, since a notebook attributes output to the cell that is running."""
        self.flush(_CELL_FLUSH_TIMEOUT_SECONDS)

    def on_batch(self, events: Batch) -> None:
        """Show the events."""
        self._view.add_records(self._reader.read_batch(events))
        if self._view.is_animating:
            self.call_later(0, self._draw_frame)

    def on_fork(self) -> None:
        """Switch to plain lines in a forked child, since the parent draws the live tree."""
        self._is_live_enabled = False
        self._reset_view()

    def on_close(self) -> None:
        """Print any unfinished runs, and remove the live tree."""
        self._view.close()
        if shell := self._shell:
            self._shell = None
            shell.events.unregister("post_run_cell", self._flush_after_cell)

    def _draw_frame(self) -> None:
        self._view.draw_frame()
        if self._view.is_animating:
            self.call_later(FRAME_INTERVAL_SECONDS, self._draw_frame)
