"""The hooks that record and replay the tests with pytest's ``relay`` marker, and their fixtures.

A fixture that outlives one test is a shared fixture. Each test's recording has a copy of the events
of its shared fixtures, so that the test can run alone or in any order.
"""

import contextlib
import functools
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from relay._atof.constants import CALL_CATEGORIES
from relay._atof.event import Event
from relay._atof.problems import LogError
from relay._replay.activation import Replay, parse_options
from relay._replay.marked_tests import EventRecorder, MarkedTest, SharedFixture
from relay._replay.misses import ReplayError

type FixtureDef = pytest.FixtureDef[Any]


class MarkerPlugin:
    """The hooks of a pytest session that has at least one marked test."""

    def __init__(self, items: list[pytest.Item]) -> None:
        self._items = items
        self._tests: dict[pytest.Item, MarkedTest] = {}
        self._current_item: pytest.Item | None = None
        self._active_fixtures: dict[FixtureDef, SharedFixture] = {}
        self._recorder = EventRecorder()

    def _get_test(self, item: pytest.Item) -> MarkedTest | None:
        if item not in self._tests and (marker := item.get_closest_marker("relay")):
            self._tests[item] = MarkedTest(item, marker)
        return self._tests.get(item)

    @functools.cached_property
    def _items_by_fixture(self) -> dict[FixtureDef, dict[pytest.Item, None]]:
        """The tests that declare each fixture, in order. Each is removed after its teardown."""
        items: dict[FixtureDef, dict[pytest.Item, None]] = {}
        for item in self._items:
            for definition in _get_declared_fixtures(item):
                items.setdefault(definition, {})[item] = None
        return items

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._current_item = item
        if not (test := self._get_test(item)):
            return
        test.check_marker()
        if test.is_recorded:
            return
        # Tests can have different options, logs or recorded responses for one fixture.
        declared_fixtures = _get_declared_fixtures(item)
        for definition, fixture in reversed(list(self._active_fixtures.items())):
            expected_calls = _summarize_calls(test.read_events(fixture.name))
            is_used = expected_calls or definition in declared_fixtures
            has_other_calls = (
                test.has_recording and _summarize_calls(fixture.events) != expected_calls
            )
            has_other_arguments = (
                fixture.replay
                and fixture.replay.has_calls
                and fixture.marker_arguments != test.get_marker_arguments()
            )
            if is_used and (has_other_calls or has_other_arguments):
                definition.finish(fixture.request)

    @contextlib.contextmanager
    def apply_marker(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """Record or replay the current test and its function-scoped fixtures."""
        test = self._get_test(request.node)
        assert test is not None
        test.check_marker()  # A fixture may have added the marker.
        if test.is_recorded:
            with self._recorder.record_events(test.recorded_events):
                yield
            test.shared_fixtures = self._find_active_fixtures(request)
            for fixture in test.shared_fixtures:
                fixture.recorded_tests.append(test)
            test.save_recording()
        else:
            for fixture in self._find_active_fixtures(request):
                if fixture.miss:
                    raise fixture.miss
            with test.create_replay(None) as test.replay:
                yield

    def _find_active_fixtures(self, request: pytest.FixtureRequest) -> list[SharedFixture]:
        names = request.fixturenames
        fixtures = [fixture for fixture in self._active_fixtures.values() if fixture.name in names]
        fixtures += [dependency for fixture in fixtures for dependency in fixture.dependencies]
        return sorted(dict.fromkeys(fixtures), key=lambda fixture: fixture.name)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """Fail the test itself, and not only its teardown, if it caught a `ReplayError`."""
        test = self._tests.get(item)
        try:
            yield
        except BaseException as error:
            if test and test.replay:
                test.replay.raise_first_miss(error)
            raise
        if test:
            if test.replay:
                test.replay.raise_first_miss()
            test.has_passed = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        try:
            yield
        finally:
            self._tests.pop(item, None)
            for definition in _get_declared_fixtures(item):
                self._items_by_fixture.get(definition, {}).pop(item, None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: FixtureDef, request: Any
    ) -> Generator[None, Any, Any]:
        """Record or replay a shared fixture that a marked test uses, whichever test sets it up."""
        if fixturedef.scope == "function" or not self._current_item:
            return (yield)
        items = self._find_users(self._current_item, fixturedef, request)
        tests = [test for item in items if (test := self._get_test(item))]
        fixture = SharedFixture(fixturedef.argname, request, [])
        if any(test.is_recorded for test in tests):
            create_context: Any = functools.partial(self._recorder.record_events, fixture.events)
        elif replay := _create_fixture_replay(fixture, tests, self._tests.get(items[0])):
            # An unmarked test must not get a client that has a placeholder for its API key.
            replay.sets_api_keys &= len(tests) == len(items)
            fixture.replay = replay
            create_context = lambda: replay  # noqa: E731
        else:
            return (yield)
        self._active_fixtures[fixturedef] = fixture
        teardown_stack = contextlib.ExitStack()
        # Finalizers run in reverse order, so these two surround those that the setup adds.
        request.addfinalizer(functools.partial(self._finish_fixture, fixturedef, teardown_stack))
        try:
            with create_context():
                return (yield)
        except ReplayError as miss:
            fixture.miss = miss
            raise
        finally:
            if "request" in fixturedef.argnames:
                fixture.dependencies = self._find_active_fixtures(request)
            request.addfinalizer(lambda: teardown_stack.enter_context(create_context()))

    def _find_users(
        self, current_item: pytest.Item, definition: FixtureDef, request: Any
    ) -> list[pytest.Item]:
        """Return the current test, and the later ones that may use this instance of a fixture."""
        names = (definition.argname, *definition.argnames)
        indexes = _get_parameter_indexes(current_item, names)
        return [current_item] + [
            item
            for item in self._items_by_fixture.get(definition, ())
            if item is not current_item
            and request.node in item.iter_parents()
            and _get_parameter_indexes(item, names) == indexes
        ]

    def _finish_fixture(self, definition: FixtureDef, teardown_stack: contextlib.ExitStack) -> None:
        fixture = self._active_fixtures.pop(definition)
        event_count = len(fixture.events)
        teardown_stack.close()
        for test in fixture.recorded_tests if len(fixture.events) > event_count else ():
            test.save_recording()


def _create_fixture_replay(
    fixture: SharedFixture, tests: list[MarkedTest], current_test: MarkedTest | None
) -> Replay | None:
    """Return a replay from the first of `tests` whose log is usable, if there is one."""
    for test in tests:
        try:
            test.check_marker()
            fixture.events = test.read_events(fixture.name)
            fixture.marker_arguments = test.get_marker_arguments()
            return test.create_replay(fixture.name)
        except pytest.fail.Exception, LogError, OSError:
            if test is current_test:  # Any other test reports its own error later.
                return Replay([], parse_options())
    return None


def _get_declared_fixtures(item: pytest.Item) -> list[FixtureDef]:
    """Return the definitions of a test's fixtures, for which pytest has no public interface."""
    definitions_by_name = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    return [
        definition
        for definitions in definitions_by_name.values()
        for definition in definitions
        if definition.scope != "function"
    ]


def _get_parameter_indexes(item: pytest.Item, names: tuple[str, ...]) -> list[int | None]:
    indexes = getattr(getattr(item, "callspec", None), "indices", {})
    return [indexes.get(name) for name in names]


def _summarize_calls(events: list[Event]) -> list[object]:
    return [(event.name, event.data) for event in events if event.category in CALL_CATEGORIES]
