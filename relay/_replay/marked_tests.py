"""The recording of one test that has pytest's ``relay`` marker, and of its shared fixtures."""

import contextlib
import functools
import hashlib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import pytest

from relay._atof.constants import FIXTURE, STATUS
from relay._atof.event import Event
from relay._bus.settings import settings
from relay._inputs.public import read
from relay._instrumentation.instrument import recording_integrations
from relay._replay.activation import Replay, parse_options
from relay._replay.misses import ReplayError
from relay._replay.recordings import write_recording
from relay._replay.sources import find_recorded_addresses
from relay._replay.subprocesses import cover_subprocesses
from relay._runs.annotations import RunAnnotations
from relay._runs.logs import build_runs_from_events
from relay._runs.run import Run
from relay._subscribers.capture import Capture


class MarkedTest:
    """One marked test's recording, or the logs that its marker names."""

    def __init__(self, item: pytest.Item, marker: pytest.Mark) -> None:
        self._item, self._marker = item, marker
        self._path = _get_recording_path(item)
        self.has_recording = not marker.args
        self.is_recorded = self.has_recording and bool(item.config.getoption("--relay-record"))
        self.has_passed = False
        self.replay: Replay | None = None
        self.recorded_events: list[Event] = []
        self.shared_fixtures: list[SharedFixture] = []

    def check_marker(self) -> None:
        """Fail the test if its marker's arguments are invalid, or name a missing file."""
        try:
            parse_options(**self._marker.kwargs)
            sources = self._get_sources()
        except (TypeError, ValueError) as error:
            message = str(error).removeprefix("parse_options() ")
            raise pytest.fail.Exception(f"pytest.mark.relay: {message}", pytrace=False) from None
        for source in () if self.is_recorded else sources:
            if isinstance(source, Path) and not source.exists():
                command = (
                    f"pytest --relay-record {shlex.quote(self._item.nodeid)}"
                    if self.has_recording
                    else f"relay convert LOG --run ID --to atof -o {shlex.quote(str(source))}"
                )
                pytest.fail(f"{source} does not exist. Make it with: {command}", pytrace=False)

    def _get_sources(self) -> list[Path | Run]:
        return [
            source if isinstance(source, Run) else self._item.path.parent / source
            for source in self._marker.args
        ] or [self._path]

    def get_marker_arguments(self) -> object:
        """Return the options, and the logs that the marker names."""
        return parse_options(**self._marker.kwargs), self._marker.args and self._get_sources()

    def read_events(self, fixture_name: str) -> list[Event]:
        """Return the events of a shared fixture in this test's recording."""
        return self._events_by_fixture.get(fixture_name, [])

    @functools.cached_property
    def _events_by_fixture(self) -> dict[str | None, list[Event]]:
        """Empty if no shared fixture has events. The test's own events have the key None."""
        events: dict[str | None, list[Event]] = {}
        if self.has_recording and f'"{FIXTURE}"'.encode() in self._path.read_bytes():
            for event in read(self._path):
                events.setdefault((event.metadata or {}).get(FIXTURE), []).append(event)
        return events

    def create_replay(self, fixture_name: str | None) -> Replay:
        """Return the replay of a shared fixture, or with None, of the test itself."""
        options = parse_options(**self._marker.kwargs)
        if not self.has_recording:
            return Replay(self._get_sources(), options)
        if fixture_name is None and not self._events_by_fixture:
            # The recording of a test that made no calls is empty.
            return Replay([self._path] if self._path.stat().st_size else [], options)
        runs_by_fixture = {
            name: list(build_runs_from_events(events, None, RunAnnotations()))
            for name, events in self._events_by_fixture.items()
        }
        replay = Replay(runs_by_fixture.get(fixture_name, ()), options)
        replay.recorded_addresses.update(*map(find_recorded_addresses, runs_by_fixture.values()))
        return replay

    def save_recording(self) -> None:
        calls = [
            event
            for event in self.recorded_events
            if (event.category, event.scope_category) == ("llm", "end")
        ]
        have_calls_succeeded = calls and not any(STATUS in (call.metadata or {}) for call in calls)
        # A test that was skipped, or failed without an API key, must not overwrite a recording.
        if self.has_passed or have_calls_succeeded:
            sections = [(fixture.name, fixture.events) for fixture in self.shared_fixtures]
            write_recording(self._path, [*sections, (None, self.recorded_events)])


@attrs.define(eq=False)
class SharedFixture:
    """One instance of a shared fixture, from its setup to its teardown."""

    name: str
    request: Any
    #: The events that were recorded so far, or that are being replayed.
    events: list[Event]
    #: The fixtures that its setup may have requested with ``getfixturevalue``.
    dependencies: list[SharedFixture] = attrs.Factory(list)
    #: The recorded tests that have used this instance.
    recorded_tests: list[MarkedTest] = attrs.Factory(list)
    #: A miss during the setup, which the fixture may have caught.
    miss: ReplayError | None = None
    replay: Replay | None = None
    #: Those of the test whose marker configured `replay`.
    marker_arguments: object = None


class EventRecorder:
    """Gives each event to the innermost test or shared fixture that is running."""

    def __init__(self) -> None:
        self._event_lists: list[list[Event]] = []

    @contextlib.contextmanager
    def record_events(self, events: list[Event]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._event_lists:
                self._collect_events()
            else:
                stack.enter_context(recording_integrations.acquire_patches(self))
                stack.enter_context(cover_subprocesses())
                self._capture, self._collected_count = stack.enter_context(Capture()), 0
            self._event_lists.append(events)
            settings.is_recording_test = True
            try:
                yield
            finally:
                self._collect_events()
                self._event_lists.pop()
                settings.is_recording_test = bool(self._event_lists)

    def _collect_events(self) -> None:
        new_events = self._capture.events[self._collected_count :]
        self._collected_count += len(new_events)
        self._event_lists[-1] += new_events


def _get_recording_path(test: pytest.Item) -> Path:
    name = test.nodeid.partition("::")[2].replace("::", ".")
    file_stem = re.sub(r"[^\w.-]", "_", name)[:100]
    if file_stem != name:  # Distinct parameter ids must not map to the same file.
        file_stem += hashlib.sha256(name.encode()).hexdigest()[:8]
    return test.path.parent / "recordings" / test.path.stem / f"{file_stem}.jsonl"
