"""The ``relay_capture`` fixture and the ``relay`` marker. Each imports Relay only when used."""

import functools
import re
import sys
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

# Not ``lazy import``: pytest reads every attribute of a plugin, which would trigger it.
if TYPE_CHECKING:
    from relay._replay.marker import MarkerPlugin
    from relay._subscribers.capture import Capture

_PLUGIN_NAME = "relay-marker"


def pytest_addoption(parser: pytest.Parser) -> None:
    help_text = "make the real model calls of the tests marked 'relay', and record them"
    parser.addoption("--relay-record", action="store_true", help=help_text)


def pytest_configure(config: pytest.Config) -> None:
    help_text = (
        "relay(*logs, tools=False, on_miss='raise', on_tool_miss='raise', ignore=()): replay this "
        "test's model calls from its recording, or from logs relative to the test's file"
    )
    config.addinivalue_line("markers", help_text)


@pytest.fixture
def relay_capture() -> Iterator[Capture]:
    """Record this test, and provide its events, runs and trajectory.

    HTTP clients and frameworks are instrumented for the duration of the test, and work in any
    thread, task or event loop is included.
    """
    from relay._instrumentation.instrument import recording_integrations
    from relay._subscribers.capture import Capture

    with recording_integrations.acquire_patches(object()), Capture() as capture:
        yield capture


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Import a module of marked tests again with placeholders, if it failed for lack of an API key.

    Setting them before the first import would affect ``skipif`` conditions and ``load_dotenv``.
    """
    report = yield
    if (
        report.failed
        and isinstance(collector, pytest.Module)
        and not collector.config.getoption("--relay-record")
        and _needs_placeholders(report.longreprtext, [collector.path])
    ):
        from relay._replay.api_keys import use_placeholder_api_keys

        with use_placeholder_api_keys() as variable_names:
            if variable_names:  # Empty in the nested call.
                report = collector.ihook.pytest_make_collect_report(collector=collector)
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Do the same for a ``conftest.py`` above marked tests. pytest has no hook for its import."""
    plugin_manager = early_config.pluginmanager
    import_conftest = getattr(plugin_manager, "_importconftest", None)
    if not import_conftest or getattr(early_config.known_args_namespace, "relay_record", False):
        return

    @functools.wraps(import_conftest)
    def import_with_retry(path: Path, *args: Any, **kwargs: Any) -> Any:
        try:
            return import_conftest(path, *args, **kwargs)
        except Exception as error:
            if not _needs_placeholders(str(error), path.parent.rglob("*.py")):
                raise
        from relay._replay.api_keys import use_placeholder_api_keys

        for name, module in sys.modules.copy().items():  # --import-mode=importlib retains it.
            if name.endswith("conftest") and getattr(module, "__file__", None) == str(path):
                del sys.modules[name]
        with use_placeholder_api_keys():
            return import_conftest(path, *args, **kwargs)

    vars(plugin_manager)["_importconftest"] = import_with_retry


def _needs_placeholders(error_message: str, test_paths: Iterable[Path]) -> bool:
    """Whether an import failed for lack of an API key, and one of `test_paths` has the marker."""
    return bool(re.search(r"(?i)api.?key", error_message)) and any(
        path.is_file() and b"mark.relay" in path.read_bytes() for path in test_paths
    )


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(item.get_closest_marker("relay") for item in session.items):
        _get_marker_plugin(session)


def _get_marker_plugin(session: pytest.Session) -> MarkerPlugin:
    from relay._replay.marker import MarkerPlugin

    plugin_manager = session.config.pluginmanager
    if not isinstance(plugin := plugin_manager.get_plugin(_PLUGIN_NAME), MarkerPlugin):
        plugin_manager.register(plugin := MarkerPlugin(session.items), _PLUGIN_NAME)
    return plugin


@pytest.fixture(autouse=True)
def _apply_relay_marker(request: pytest.FixtureRequest) -> Iterator[None]:
    """Replay a test that is marked ``relay``, or record it under ``--relay-record``."""
    if request.node.get_closest_marker("relay"):
        with _get_marker_plugin(request.session).apply_marker(request):
            yield
    else:
        yield
