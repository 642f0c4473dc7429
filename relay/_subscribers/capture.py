"""Keeps every event in memory, for assertions in tests."""

from typing import Any, Unpack

from relay._atof.event import Batch, Event
from relay._runs.annotations import RunAnnotations
from relay._runs.combining import to_atif
from relay._runs.logs import build_runs_from_events
from relay._runs.run import Run
from relay._subscribers.base import Subscriber, SubscriberOptions


class Capture(Subscriber):
    """A subscriber that keeps every event. Each accessor first waits for those emitted so far."""

    _is_in_memory = True

    def __init__(self, **options: Unpack[SubscriberOptions]) -> None:
        super().__init__(**options)
        self._events: list[Event] = []

    def on_batch(self, events: Batch) -> None:
        self._events += events

    @property
    def events(self) -> list[Event]:
        """Every event so far, in order, as a new list."""
        self.flush()
        return self._events.copy()

    def starts(self, name: str | None = None, *, category: str | None = None) -> list[Event]:
        """Return the starts of scopes, or only those with this name or category."""
        return self._select_events("start", name, category)

    def ends(self, name: str | None = None, *, category: str | None = None) -> list[Event]:
        """Return the ends of scopes, or only those with this name or category."""
        return self._select_events("end", name, category)

    def marks(self, name: str | None = None, *, category: str | None = None) -> list[Event]:
        """Return the marks, or only those with this name or category."""
        return self._select_events(None, name, category)

    @property
    def runs(self) -> list[Run]:
        """The runs so far, in order of starting, including unfinished ones."""
        runs = build_runs_from_events(self.events, None, RunAnnotations())
        return [run for run in runs if run.has_content]

    def trajectory(self, **options: Any) -> Any:
        """Return the events as one ATIF trajectory. The options are those of `relay.to_atif`."""
        return to_atif(self.events, **{"redact": False, **options})

    def _select_events(
        self, scope_category: str | None, name: str | None, category: str | None
    ) -> list[Event]:
        return [
            event
            for event in self.events
            if event.scope_category == scope_category
            and name in (None, event.name)
            and category in (None, event.category)
        ]
