"""The base class of subscribers."""

import sys
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Literal, Self, TypedDict

lazy import anyio

from relay._atof.event import Batch, Event
from relay._bus import registration
from relay._bus.dispatcher import bus
from relay._bus.forwarding import send_subscribers_notice
from relay._bus.handler_runner import Handler
from relay._bus.handler_runner import PartlyDelivered as PartlyDelivered
from relay._bus.registration import FLUSH_TIMEOUT
from relay._bus.reporting import log_warning
from relay._bus.subscription import (
    DEFAULT_BUFFER_BYTES,
    DEFAULT_SPILL_BYTES,
    CategoryFilter,
    Stats,
    Subscription,
    SubscriptionSettings,
    parse_categories,
)
from relay._instrumentation.child_processes import enable_child_forwarding
from relay._subscribers.retries import Retrier
from relay._util import notebook
lazy from relay._formats.atif.scored_file import ScoreTable
lazy from relay._runs.run import Run
lazy from relay._subscribers.run_feed import RunFeed


class SubscriberOptions(TypedDict, total=False):
    categories: Iterable[str | None] | None
    local: bool
    overflow: Literal["spill", "drop"]
    buffer_bytes: int
    spill_bytes: int
    shutdown_timeout: float | None


class Subscriber:
    """The base class for consumers of events.

    A subscriber gets events in order, without blocking the program or other subscribers. Override
    one of `on_event`, `on_batch` and `on_run`, and then call `register`, or use the subscriber in a
    ``with`` or ``async with`` block.

    A ``def`` runs on the subscriber's own thread. An ``async def`` runs on the event loop that
    registered the subscriber, or on a private loop when there is none. Nothing that a subscriber
    does is recorded. If it raises, the error is logged on the ``relay`` logger, the events count as
    failed, and delivery continues.

    Events wait in memory, and then in a temporary file. When both are full, new events are dropped,
    and a mark reports the count. If a scope's start was delivered, its end is always delivered too.

    Args:
        categories: The categories to deliver, which is all of them by default. ``None`` among them
            selects marks that have no category.
        local: True delivers only the work that starts in the thread or task that registers the
            subscriber, and in those that inherit its context.
        overflow: Whether events that do not fit in memory go to a temporary file (``"spill"``), or
            are dropped (``"drop"``).
        buffer_bytes: The size of the buffer in memory, which is 16 MB by default.
        spill_bytes: The maximum size of the temporary file, which is 2 GB by default.
        shutdown_timeout: The seconds that one call of a handler may take before exit and
            `deregister` stop waiting for it. The default is the class attribute of this name.
    """

    #: The default of the option `shutdown_timeout`. A subclass may override it.
    shutdown_timeout = 5.0

    #: Whether its output stays in the process, so that a child must forward events to it.
    _is_in_memory = False

    # Defaults live on the class, so that a subclass need not call __init__.
    __categories: CategoryFilter = None
    __local = False
    __buffer_bytes = DEFAULT_BUFFER_BYTES
    __spill_bytes = DEFAULT_SPILL_BYTES
    __subscription: Subscription | None = None
    __retrier: Retrier | None = None

    def __init__(
        self,
        *,
        categories: Iterable[str | None] | None = None,
        local: bool = False,
        overflow: Literal["spill", "drop"] = "spill",
        buffer_bytes: int = DEFAULT_BUFFER_BYTES,
        spill_bytes: int = DEFAULT_SPILL_BYTES,
        shutdown_timeout: float | None = None,
    ) -> None:
        if overflow not in ("spill", "drop"):
            raise ValueError(f"overflow must be 'spill' or 'drop', not {overflow!r}")
        if buffer_bytes <= 0 or spill_bytes < 0:
            raise ValueError(
                f"expected {buffer_bytes=} to be positive, and {spill_bytes=} not to be negative"
            )
        if shutdown_timeout is not None:
            if not shutdown_timeout > 0:
                raise ValueError(f"shutdown_timeout must be positive, not {shutdown_timeout}")
            self.shutdown_timeout = shutdown_timeout
        self.__categories = parse_categories(categories)
        self.__local = local
        self.__buffer_bytes = buffer_bytes
        self.__spill_bytes = spill_bytes if overflow == "spill" else 0

    def on_event(self, event: Event) -> Awaitable[None] | None:
        """Override this to handle one event at a time. The event is this subscriber's own copy."""
        raise NotImplementedError

    def on_batch(self, events: Batch) -> Awaitable[None] | None:
        """Override this to handle the events that have accumulated since the last call.

        It is faster than `on_event`, which is not called if both are overridden. If it raises, the
        entire batch counts as failed.
        """
        raise NotImplementedError

    def on_run(self, run: Run) -> Awaitable[None] | None:
        """Override this to handle each run once, when all its scopes have ended.

        Unfinished runs are delivered when the subscriber closes. Calls outside any scope are
        delivered as a run after ten minutes without another. Later changes to a run go to
        `on_run_update`.
        """
        raise NotImplementedError

    def on_run_update(self, run: Run) -> Awaitable[None] | None:
        """Override this, together with `on_run`, to handle a run that changes after `on_run`.

        A score changes a run, and so does a task that outlives it. `run` is the complete run, and
        replaces the earlier one with the same id. A score whose run is not in memory is logged, and
        counts as failed.
        """
        return None

    def on_progress(self, run: Run) -> Awaitable[None] | None:
        """Override this, together with `on_run`, to see runs in progress.

        It is called for each run that has changed, at most twice a second, and less often if the
        calls are slow.
        """
        raise NotImplementedError

    def on_fork(self) -> None:
        """Override this to release the parent's files and connections in a forked child.

        It is called on the subscriber's thread in the child, before the child's first event.
        """

    def on_close(self) -> Awaitable[None] | None:
        """Override this to release resources.

        It is called after the last event, when the subscriber is deregistered or the process exits.
        """
        return None

    def retrying[*Args, R](self, attempt: Callable[[*Args], R], *args: *Args) -> R:
        """Call ``attempt(*args)`` until it raises no `OSError`, and return its result.

        If `attempt` is a coroutine function, or returns an awaitable, await the result in an
        ``async def`` handler. Otherwise call this from a ``def`` handler, because it blocks.

        It sleeps for up to half a second between attempts, while later events wait in the buffer.
        Once the subscriber is being shut down, it stops and raises the error after failing for most
        of `shutdown_timeout`.
        """
        return self.__retrier.call_function(attempt, *args) if self.__retrier else attempt(*args)

    def call_later(self, seconds: float, function: Callable[[], object]) -> None:
        """Schedule a call of `function` on the subscriber's thread after `seconds`.

        Call this only from that thread. The function is called between batches, and never after
        `on_close`. If it is already scheduled, this does nothing.
        """
        if self.__subscription:
            self.__subscription.call_later(seconds, function)

    def warn(self, message: str, error: BaseException | None = None) -> None:
        """Log `message`, after the subscriber's name, as a warning on the ``relay`` logger.

        The text of `error` is added, and credentials are removed. The same message is logged at
        most once in 30 seconds.
        """
        log_warning((id(self), message), f"{self._get_name()} {message}", error)

    @property
    def stats(self) -> Stats:
        """The counts of events that are ``delivered``, ``dropped``, ``failed`` and ``pending``.

        They start at the latest `register`. An event is counted only once Relay's own thread has
        dispatched it, so call `flush` first for exact figures.
        """
        return self.__subscription.get_stats() if self.__subscription else Stats()

    def register(self) -> Self:
        """Start delivery, and return the subscriber. This does nothing if it is registered.

        Scopes that are already open are not delivered, not even their ends. If several built-in
        process-wide sinks have the same destination, only the latest gets each event. In a
        notebook, this replaces a subscriber of the same class from an earlier run of the cell.

        Raises:
            TypeError: The subscriber overrides no handler, has `on_run` as well as `on_event` or
                `on_batch`, or has `on_run_update` without `on_run`.
        """
        if self.__subscription and self.__subscription.is_attached:
            return self
        _resolve_recording_functions()
        self.__subscription = subscription = registration.create_subscription(
            self.__build_settings()
        )
        self.__retrier = Retrier(subscription, self.warn)
        registration.attach_subscription(subscription, is_local=self.__local)
        enable_child_forwarding()
        send_subscribers_notice()
        if not self.__local:
            notebook.replace_cell_registration(
                type(self).__name__, lambda: bus.detach_subscription(subscription)
            )
        return self

    def deregister(self) -> None:
        """Stop accepting events, and block until the earlier ones and `on_close` are done.

        If one call takes longer than `shutdown_timeout`, or the subscriber needs the event loop
        that is calling this, it returns early and delivery continues in the background.
        """
        if subscription := self.__detach_subscription():
            self.__wait_for_close(subscription)

    def flush(self, timeout: float | None = FLUSH_TIMEOUT) -> bool:
        """Block until this subscriber has received the events so far, as `relay.flush` does.

        Args:
            timeout: The maximum seconds to wait, or None for no limit.

        Returns:
            True if none of its events is pending, and none has ever been dropped or failed.
        """
        return registration.flush_subscriptions(
            [self.__subscription] if self.__subscription else [], timeout
        )

    def __enter__(self) -> Self:
        return self.register()

    def __exit__(self, *exc_info: object) -> None:
        self.deregister()

    async def __aenter__(self) -> Self:
        return self.register()

    async def __aexit__(self, *exc_info: object) -> None:
        if subscription := self.__detach_subscription():
            # Wait even when cancelled, because the record of a cancelled run matters most.
            with anyio.CancelScope(shield=True):
                await wait_in_thread(lambda: self.__wait_for_close(subscription))

    def __wait_for_close(self, subscription: Subscription) -> None:
        registration.wait_for_close(subscription)
        self._complete_deregistration()

    def _complete_deregistration(self) -> None:
        """Do work that may exceed `shutdown_timeout`, and that must therefore not delay an exit."""

    def _deliver_aggregate(self, handler: Handler, argument: object) -> None:
        if self.__subscription:
            self.__subscription.deliver_aggregate(handler, argument)

    def _deliver_late_scores(self, scores: ScoreTable, run_ids: Collection[str]) -> ScoreTable:
        """Handle scores whose runs are not in memory, and return those that are not delivered."""
        return scores if self.__is_overridden("on_run_update") else {}

    def _get_destination(self) -> str | None:
        """Identify the output, if a second subscriber with the same one would write duplicates."""
        return None

    def _get_name(self) -> str:
        return type(self).__name__

    def __is_overridden(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(Subscriber, name)

    def __build_settings(self) -> SubscriptionSettings:
        handler_names = list(filter(self.__is_overridden, ("on_run", "on_batch", "on_event")))
        if not handler_names:
            raise TypeError(f"{type(self).__name__} must override on_event, on_batch or on_run")
        if handler_names[0] != "on_run" and self.__is_overridden("on_run_update"):
            raise TypeError(f"{type(self).__name__} cannot have on_run_update without on_run")
        handler: Handler = getattr(self, handler_names[0])
        on_fork: tuple[Callable[[], object], ...] = (self.on_fork,)
        on_close: tuple[Callable[[], object], ...] = (self.on_close,)
        if handler_names[0] == "on_run":
            if len(handler_names) > 1:
                raise TypeError(
                    f"{type(self).__name__} cannot have both on_run and {handler_names[1]}"
                )
            on_progress = self.on_progress if self.__is_overridden("on_progress") else None
            run_feed = RunFeed(self.on_run, self.on_run_update, on_progress, self)
            handler = run_feed.add_batch
            on_fork, on_close = (run_feed.reset_state, *on_fork), (run_feed.close, *on_close)
        name, destination = self._get_name(), self._get_destination()
        # Only Relay's own sinks count as duplicates. A user's subclass may write different content
        # to the same destination.
        is_built_in = type(self).__module__.startswith("relay.")
        # Lambdas share one name, so the line number distinguishes them.
        line_number = getattr(getattr(handler, "__code__", None), "co_firstlineno", None)
        lambda_line = line_number if name.endswith("<lambda>") else None
        return SubscriptionSettings(
            name=name,
            handler=handler,
            takes_batches=handler_names[0] != "on_event",
            on_fork=on_fork,
            on_close=on_close,
            categories=self.__categories,
            destination=(is_built_in and destination) or object(),
            process_key=None if self._is_in_memory else f"{name} {destination} {lambda_line}",
            buffer_bytes=self.__buffer_bytes,
            spill_bytes=self.__spill_bytes,
            shutdown_timeout=self.shutdown_timeout,
        )

    def __detach_subscription(self) -> Subscription | None:
        if subscription := self.__subscription:
            registration.detach_subscription(subscription)
            send_subscribers_notice()
        return subscription


def _resolve_recording_functions() -> None:
    """Resolve the package's lazy imports of the functions that a signal handler may call.

    A handler or a finalizer that used one while it was being resolved would get an `ImportError`.
    """
    for name in ("agent", "current", "flush", "llm", "mark", "scope", "score", "tags", "tool"):
        getattr(sys.modules["relay"], name)


async def wait_in_thread(wait: Callable[[], object]) -> object:
    # Use a separate limiter, so that waiting is independent of the program's thread quota.
    limiter = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(wait, abandon_on_cancel=True, limiter=limiter)
