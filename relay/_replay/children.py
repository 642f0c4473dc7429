"""The environment that extends this process's recording, replay and limits to a child.

Each child gets variables for a route of this process's gateway. A Python child that has Relay
restores the original variables at startup, and records and replays its own calls instead.
"""

import contextlib
import contextvars
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
lazy import shutil

from relay._bus.reporting import log_warning
from relay._bus.shutdown.hooks import shutdown_contexts
from relay._http.destinations import ancestor_route_paths
from relay._replay import agent_shims, base_urls, direct_calls
from relay._replay.descendants import STATE_VARIABLE, DescendantTracker
from relay._replay.misses import is_subprocess_call, mark_as_subprocess
from relay._replay.shared_files import create_shared_directory, is_own_file
from relay._replay.successor import fork_successor
from relay._scopes.interception import registry
from relay._scopes.losses import report_loss
from relay._scopes.scope import current
from relay._util.platform import open_file, register_at_fork
from relay._util.threads import create_reentrant_lock
lazy from relay._gateway.commands import ACCOUNT_HOSTS, Launch, configure_command, find_agent
lazy from relay._gateway.server import Gateway, Route

_STARTUP_DIRECTORY = str(Path(__file__).with_name("startup"))
# Above this count, the routes of the oldest children that have exited are closed, unless
# a descendant is still running.
_MAX_CHILD_COUNT = 1024


class FinalEnvironment(dict[str, str]):
    """An environment that the patches pass to a child unchanged."""


class Child:
    """The environment of one child and its descendants, and the resources that it refers to."""

    # attrs would evaluate the annotation `Route`, and so import the gateway for every replay.
    def __init__(
        self, environment: Mapping[str, str], route: Route | None, state_path: Path
    ) -> None:
        self.original_environment, self.environment = environment, FinalEnvironment(environment)
        self.route, self.state_path = route, state_path
        #: Whether the child itself may be running.
        self.is_running: Callable[[], bool] = lambda: False
        self._scope = current()

    def configure_arguments(self, arguments: list[str], directory: Any = None) -> list[str]:
        """Return `arguments` with what a known coding agent needs in order to use the route."""
        agent_name = find_agent(arguments)[0]
        if "PATH" in self.environment and agent_name:
            # The agent's own shim would configure it a second time.
            self.environment["PATH"] = agent_shims.remove_shims(
                self.environment["PATH"], agent_name
            )
        if not self.route:
            return arguments
        if agent_name == "codex":
            for name in (direct_calls.CODEX_HOME_VARIABLE, direct_calls.CODEX_TRACE_VARIABLE):
                self.environment.pop(name, None)
                if name in self.original_environment:
                    self.environment[name] = self.original_environment[name]
        launch = Launch(self.original_environment, Path(os.fsdecode(directory or ".")))
        if agent_name:
            self.route.allowed_hosts.add(ACCOUNT_HOSTS[agent_name])
        elif registry.get_handlers().blocked_addresses is None:
            self._remove_dotenv_variables(self.route, launch.directory)
        settings_path = self.state_path.with_suffix(".json")
        return configure_command(arguments, launch, self.route.add_upstream, settings_path)

    def _remove_dotenv_variables(self, route: Route, directory: Path) -> None:
        """Keep a default URL from overriding a ``.env`` file, which would misdirect the API key."""
        for name, url in base_urls.read_dotenv_urls(directory).items():
            is_added = self.environment.get(name, "").startswith(route.get_base_url(""))
            if is_added and name not in self.original_environment:
                urls, names = base_urls.find_upstreams(self.original_environment)
                if url.rstrip("/") == urls.get(names.get(name, "")):
                    continue
                del self.environment[name]
                with contextlib.suppress(ValueError):  # A limit now refuses a tunnel to it.
                    route.add_upstream(f"dotenv-{name}", url)

    @property
    def trace_directory(self) -> Path:
        return self.state_path.with_suffix(".codex")

    def report_losses(self) -> None:
        """Report the calls that were not recorded, or that will not be once this process exits."""
        if self.trace_directory.exists():
            shutil.rmtree(self.trace_directory, ignore_errors=True)
            reason = "A subprocess started Codex by its path, so its model calls were not recorded"
            advice = "Start it as `codex`, with its directory on PATH"
        elif sys.platform != "linux" and self.is_running():
            reason = "A subprocess outlived Relay, so its later model calls are not recorded"
            advice = "Wait for it before the program exits"
        else:
            return
        report_loss(reason, self._scope)
        log_warning(reason, f"{reason}. {advice}")

    def close(self) -> None:
        self.report_losses()
        if self.route:
            self.route.close()
        for suffix in ("", ".sh", ".json"):
            self.state_path.with_suffix(suffix).unlink(missing_ok=True)


class ChildTable:
    """The gateway and the children of this process."""

    def __init__(self) -> None:
        self.lock = create_reentrant_lock()
        #: The children by the path of their state file.
        self._children: dict[str, Child] = {}
        self._tracker = DescendantTracker(self._children)
        #: Whether this process is about to execute a program that needs the gateway.
        self.is_executing = False
        self._max_count = _MAX_CHILD_COUNT

    @functools.cached_property
    def _gateway(self) -> Gateway:
        (gateway := Gateway()).start()
        shutdown_contexts.add(_hand_over_gateway)
        return gateway

    @functools.cached_property
    def _directory(self) -> Path:
        return create_shared_directory(self)

    def add_child(
        self,
        environment: Mapping[str, str],
        initializers: list[Callable[[], object]],
        *,
        has_route: bool = True,
    ) -> Child:
        upstreams = base_urls.find_upstreams(environment)[0]
        with self.lock:
            if len(self._children) >= self._max_count:
                self._close_unused(list(self._children)[: -_MAX_CHILD_COUNT // 2])
                self._max_count = len(self._children) + _MAX_CHILD_COUNT // 2
            if not self._directory.is_dir():  # The program has cleared its temporary directory.
                del self._directory
            state_path = self._directory / os.urandom(8).hex()
            route = self._add_route(upstreams) if has_route else None
            child = Child(environment, route, state_path)
            self._children[str(state_path)] = child
            self._tracker.start_marking()
            variables = agent_shims.add_shims(environment, self._directory) if route else {}
        variables[STATE_VARIABLE] = str(state_path)
        if route or direct_calls.must_block_calls():
            launcher = agent_shims.build_launcher_command([]) if route and sys.executable else []
            variables |= direct_calls.build_client_variables(
                environment, route, launcher, child.trace_directory
            )
        changes = {name: (environment.get(name), value) for name, value in variables.items()}
        paths = [urlsplit(route.get_base_url("")).path] if route else []
        with open(state_path, "xb", opener=open_file) as file:
            pickle.dump((changes, [*ancestor_route_paths, *paths], initializers), file)
        child.environment.update(variables)
        _add_startup_directory(child.environment)
        return child

    def _add_route(self, upstreams: Mapping[str, str]) -> Route | None:
        context = contextvars.copy_context()
        context.run(is_subprocess_call.set, True)
        try:
            return self._gateway.add_route(upstreams, context)
        except Exception as error:  # A sandbox or a test plugin may forbid sockets.
            message = "Only Python subprocesses are recorded or replayed: the gateway failed"
            log_warning("subprocesses", message, error)
            return None

    def stop_unused_gateway(self) -> None:
        if not self._tracker.find_descendants() and (gateway := vars(self).pop("_gateway", None)):
            gateway.stop()

    @contextlib.contextmanager
    def hand_over_gateway(self) -> Iterator[None]:
        """Enclose this process's shutdown, after which a successor may serve."""
        for child in list(self._children.values()):
            child.report_losses()
        is_needed = self._children and (self.is_executing or self._tracker.find_descendants())
        if is_needed and (gateway := vars(self).pop("_gateway", None)):
            with fork_successor(gateway, self._tracker, is_exec=self.is_executing):
                yield
        else:
            yield

    def close_exited(self) -> None:
        with self.lock:
            self._tracker.stop_marking()
            if self._children:
                self._close_unused(list(self._children), keeps_all_if_unknown=True)

    def _close_unused(self, paths: list[str], *, keeps_all_if_unknown: bool = False) -> None:
        used_paths = set(self._tracker.find_descendants().values())
        if keeps_all_if_unknown and "" in used_paths:
            return  # A descendant whose state file is unknown may be using any route.
        for path in paths:
            if not (path in used_paths or self._children[path].is_running()):
                self._children.pop(path).close()


def _hand_over_gateway() -> contextlib.AbstractContextManager[None]:
    # The context keeps `table` alive. A fork replaces it, and collecting it removes its directory.
    return table.hand_over_gateway()


table = ChildTable()
#: The variables for a gateway in another process, which outlives an ``exec`` of this one: for each,
#: its original value and its replacement.
inherited_changes: dict[str, tuple[str | None, str]] = {}


def apply_inherited_changes(environment: dict[str, str]) -> None:
    """Add `inherited_changes` to the environment of an ``exec``."""
    for name, (original_value, value) in inherited_changes.items():
        if name == "NODE_OPTIONS":
            environment[name] = direct_calls.add_preload(environment)
        elif environment.get(name) == original_value or (
            name not in ("PATH", direct_calls.CODEX_HOME_VARIABLE)
            and direct_calls.must_block_calls()
        ):
            environment[name] = value
    _add_startup_directory(environment)


def _add_startup_directory(environment: dict[str, str]) -> None:
    paths = _STARTUP_DIRECTORY, environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def connect_to_parent() -> None:
    """Take over from the gateway, in a Python child that is starting."""
    try:
        with open(os.environ[STATE_VARIABLE], "rb") as file:
            if not is_own_file(os.fstat(file.fileno())):
                return
            changes, route_paths, initializers = pickle.load(file)
    except Exception:
        return  # The parent has exited, or has another release. The base URLs still apply.
    ancestor_route_paths.extend(route_paths)
    for initialize in initializers:
        initialize()
    mark_as_subprocess()
    # Without this marker, pytest warns that a plugin's package was imported before it started.
    package = sys.modules["relay"]
    package.__doc__ = f"{package.__doc__}\n\nPYTEST_DONT_REWRITE"
    inherited_changes.update(changes)
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    python_path = os.pathsep.join(path for path in paths if path != _STARTUP_DIRECTORY)
    changes["PYTHONPATH"] = python_path or None, os.environ.get("PYTHONPATH")
    for name, (original_value, value) in changes.items():
        if value is not None and os.environ.get(name) == value:
            del os.environ[name]
            if original_value is not None:
                os.environ[name] = original_value


def _reset_after_fork() -> None:
    global table
    table = ChildTable()


register_at_fork(after_in_child=_reset_after_fork)
