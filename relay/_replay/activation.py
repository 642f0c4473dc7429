"""Answers a program's calls from a log."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from relay._atof.constants import CALL_CATEGORIES
from relay._atof.sources import Source
from relay._inputs.paths import find_inputs, is_store_input
from relay._instrumentation.instrument import Integrations
from relay._instrumentation.spawning import PoolJob, call_in_spawned_processes
from relay._replay.api_keys import use_placeholder_api_keys
from relay._replay.claims import Claims
from relay._replay.intercepts import enable_interception
from relay._replay.matcher import Matcher
from relay._replay.misses import MissLog, ReplayError
from relay._replay.parent_replays import get_parent_table, own_replays
from relay._replay.sources import find_recorded_addresses, has_only_http_responses, load_runs
from relay._replay.subprocesses import cover_subprocesses
from relay._runs.run import Run
from relay._scopes.interception import QUERY, UNRECORDED, Address, Interception, registry

_socket_guard = Integrations(dict.fromkeys(("socket", "ssl"), "clients.socket_guard"))

type Patterns = Iterable[str | re.Pattern[str]] | re.Pattern[str]
type MissPolicy = Literal["raise", "live"]


class ReplayOptions(NamedTuple):
    tools: bool
    is_live_on_miss: bool
    is_live_on_tool_miss: bool
    ignore: list[str | re.Pattern[str]]


def parse_options(
    *,
    tools: bool = False,
    on_miss: MissPolicy = "raise",
    on_tool_miss: MissPolicy = "raise",
    ignore: Patterns = (),
) -> ReplayOptions:
    """Validate the keyword arguments of `replay`, or of the pytest marker."""
    for name, policy in (("on_miss", on_miss), ("on_tool_miss", on_tool_miss)):
        if policy not in ("raise", "live"):
            raise ValueError(f"{name} must be 'raise' or 'live', not {policy!r}")
    patterns = [ignore] if isinstance(ignore, str | re.Pattern) else list(ignore)
    return ReplayOptions(tools, on_miss == "live", on_tool_miss == "live", patterns)


class Replay:
    """The context manager that `replay` returns. While it is active, it answers each call."""

    def __init__(
        self,
        sources: Iterable[Source | Run],
        options: ReplayOptions,
        claims: Claims | None = None,
        miss_log: MissLog | None = None,
        table_path: Path | None = None,
    ) -> None:
        absolute_sources = [
            source if isinstance(source, Run) or source == "-" else os.path.abspath(source)
            for source in sources
        ]
        recorded_runs = load_runs(absolute_sources)
        self.miss_log = miss_log or MissLog()
        self.id = self.miss_log.id
        #: The file that lists the active replays of the process that created this one.
        self._table_path = table_path
        self.recorded_addresses = find_recorded_addresses(recorded_runs)
        self.has_only_http_responses = has_only_http_responses(recorded_runs)
        self.blocked_addresses: set[Address] | None = None
        #: Whether entering the block sets the missing API key variables.
        self.sets_api_keys = not options.is_live_on_miss
        #: Whether a model or a tool has been called in this process during the replay.
        self.has_calls = False
        self._options = options
        claims = claims or Claims()
        self._matcher = Matcher(recorded_runs, self.miss_log, claims, **options._asdict())
        # Another process cannot read a pipe again, and a store may have grown by then.
        is_rereadable = all(map(_is_rereadable, absolute_sources))
        child_sources = absolute_sources if is_rereadable else recorded_runs
        self._arguments = child_sources, options, claims, self.miss_log
        #: One for each ``with`` block that has entered this replay, and has not exited.
        self._exit_stacks: list[contextlib.ExitStack] = []
        #: The replays that enclose this one, innermost first.
        self._outer_replays: tuple[Replay, ...] = ()

    def __enter__(self) -> Self:
        if not self._exit_stacks:
            outer = registry.get_local_replay()
            self._set_outer_replay(outer.resolve_replay() if type(outer) is Replay else None)
        with contextlib.ExitStack() as stack:
            if self.sets_api_keys:
                stack.enter_context(use_placeholder_api_keys())
            stack.enter_context(registry.add_replay(self))
            stack.enter_context(enable_interception())
            if self.blocked_addresses is not None:
                stack.enter_context(_socket_guard.acquire_patches(stack))
            stack.enter_context(call_in_spawned_processes(_enter_replay, self._get_child_arguments))
            if self.miss_log.is_owner:
                own_replays.add_replay(self)
                stack.callback(own_replays.remove_replay, self)
            stack.enter_context(cover_subprocesses())
            self._exit_stacks.append(stack.pop_all())
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._exit_stacks.pop().close()
        self.raise_first_miss(error)

    def _set_outer_replay(self, outer: Replay | None) -> None:
        self._outer_replays = (outer, *outer._outer_replays) if outer else ()
        own_addresses = None if self._options.is_live_on_miss else self.recorded_addresses
        outer_addresses = outer.blocked_addresses if outer else None
        self.blocked_addresses = (
            own_addresses if outer_addresses is None else outer_addresses | (own_addresses or set())
        )

    def resolve_replay(self) -> Replay | None:
        """Return this replay or, if its block in a parent has ended, that parent's active one."""
        if self._table_path and not self.miss_log.is_owner:
            successor: Replay | None = get_parent_table(self._table_path).find_successor(self)
            return successor
        return self

    def _list_outer_replays(self) -> list[Replay]:
        """Return the enclosing replays that are still active, innermost first."""
        replays = [
            replay.resolve_replay()
            for replay in self._outer_replays
            if replay._exit_stacks or not replay.miss_log.is_owner
        ]
        return [replay for replay in dict.fromkeys(replays) if replay and replay is not self]

    def answer_call(self, interception: Interception) -> None:
        """Answer from the log. A request or a tool that would be live goes to the outer replays."""
        self.has_calls |= interception.is_http or interception.call.category in CALL_CATEGORIES
        self._matcher.answer_call(interception)
        # A decorated model function may run only so that this replay can answer its request.
        if interception.is_http or interception.call.category in ("tool", QUERY, UNRECORDED):
            for replay in self._list_outer_replays():
                if not (interception.is_answered or interception.error):
                    replay._matcher.answer_call(interception)

    def wrap_job(self, job: Callable[..., object]) -> Callable[..., object]:
        """Make `job` activate this replay in its worker process, which may predate the replay."""
        return PoolJob(job, _run_in_replay, lambda: self._arguments)

    def create_activator(self) -> Callable[[], object]:
        return functools.partial(_enter_replays, self._list_child_arguments())

    def create_loader(self) -> Callable[[], Replay | None]:
        return functools.partial(_load_nested_replays, self._list_child_arguments())

    def _list_child_arguments(self) -> list[tuple[Any, ...]]:
        replays = *reversed(self._list_outer_replays()), self
        return [replay._get_child_arguments() for replay in replays]

    def _get_child_arguments(self) -> tuple[Any, ...]:
        if self.miss_log.is_owner:
            self._table_path = own_replays.share_file()
        return *self._arguments, self._table_path

    def raise_first_miss(self, propagating_error: BaseException | None = None) -> None:
        """Raise the first miss, in case the program caught it or wrapped it in another error."""
        miss = self.miss_log.pop_first_miss()
        if miss and not isinstance(propagating_error, ReplayError | KeyboardInterrupt):
            raise miss


def _is_rereadable(source: Source | Run) -> bool:
    if isinstance(source, Run):
        return True
    is_device = str(source).startswith("/dev/fd/") or source in ("-", "/dev/stdin")
    if os.path.isdir(source):
        return not any(map(is_store_input, find_inputs([source])))
    return not is_device and os.path.isfile(source)


# A worker caches the replay of its last job, so that it reads the logs once and consumes the
# recorded responses in order.
_cached_replays: dict[str, Replay] = {}


def _run_in_replay(
    job: Callable[..., Any], arguments: tuple[Any, ...], /, *args: Any, **kwargs: Any
) -> Any:
    replay_id = arguments[-1].id
    replay = registry.get_replay()
    if isinstance(replay, Replay) and replay.id == replay_id:
        # The worker started inside the block, so the replay is already active.
        return job(*args, **kwargs)
    if replay_id not in _cached_replays:
        _cached_replays.clear()
        _cached_replays[replay_id] = Replay(*arguments)
    with _cached_replays[replay_id]:
        return job(*args, **kwargs)


def _enter_replay(*arguments: Any) -> None:
    Replay(*arguments).__enter__()


def _enter_replays(argument_tuples: list[tuple[Any, ...]]) -> None:
    for arguments in argument_tuples:
        _enter_replay(*arguments)


def _load_nested_replays(argument_tuples: list[tuple[Any, ...]]) -> Replay | None:
    """Return the innermost replay, to be used in place of an inherited one without entering it."""
    outer = None
    for arguments in argument_tuples:
        (inner := Replay(*arguments))._set_outer_replay(outer)
        outer = inner
    if outer and outer.blocked_addresses is not None:
        _socket_guard.acquire_patches(_load_nested_replays)
    return outer


def replay(
    *sources: Source | Run,
    tools: bool = False,
    on_miss: Literal["raise", "live"] = "raise",
    on_tool_miss: Literal["raise", "live"] = "raise",
    ignore: Patterns = (),
) -> Replay:
    """Return a ``with`` block in which model calls are answered from recorded logs.

    The logs are read immediately. A call is matched by its model and its request, and each recorded
    response is used once, in order. The block covers every thread of the process, the
    subprocesses and ``multiprocessing`` workers that start in it and the jobs that it submits to
    pools, and works without `relay.instrument`. Unless `on_miss` is ``"live"``, it blocks every
    other request to a provider or to a recorded host, and sets the providers' missing API key
    variables to a placeholder, so that their clients can be created.

    Args:
        *sources: Stores, logs, directories of either, or `Run` objects.
        tools: Whether decorated tools are answered too, instead of being run. A tool call that is
            repeated more often than it was recorded gets its last result again.
        on_miss: With ``"raise"``, a model call that was not recorded raises `ReplayError`, and so
            does the end of the block, even if the program caught the first. With ``"live"`` the
            call is sent to the provider.
        on_tool_miss: The same choice for a tool call, if `tools` is true. With ``"live"`` the tool
            runs.
        ignore: Regular expressions for text that may differ, such as today's date.

    Raises:
        TypeError: No source is given.
        ValueError: `on_miss` or `on_tool_miss` is neither ``"raise"`` nor ``"live"``.
        LogError: A source is not a log. An ATIF trajectory has no requests to match.
    """
    options = parse_options(tools=tools, on_miss=on_miss, on_tool_miss=on_tool_miss, ignore=ignore)
    if not sources:
        raise TypeError("replay() requires at least one log or Run")
    return Replay(sources, options)
