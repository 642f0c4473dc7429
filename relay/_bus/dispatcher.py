"""The queue that the program appends events to, and the thread that distributes them."""

import contextlib
import itertools
from _queue import Empty, SimpleQueue  # gevent replaces those in queue.
from _thread import TIMEOUT_MAX
from bisect import bisect_left
from collections.abc import Callable, Iterable
from time import monotonic, perf_counter_ns
from typing import Any, Protocol

from relay._atof import encoding
from relay._atof.constants import CATEGORIES
from relay._atof.encoding import EncodedEvent
from relay._bus.clock import assign_timestamps
from relay._bus.distribution import Subscriptions as Subscriptions
from relay._bus.distribution import distribute_batch, distribute_loss
from relay._bus.recording_context import RecordingContext, disable_recording
from relay._bus.reporting import report_bug
from relay._util.platform import register_at_fork
from relay._util.threads import BackgroundThread, create_lock, create_reentrant_lock
lazy from relay._bus.filter_chain import FilterChain
lazy from relay._bus.subscription import Subscription

# The queue has five items for each event: its route, its reading of the monotonic clock, and the
# three parts of an `EncodedEvent`. An empty route is followed by an action in place of the reading.
# A tuple for each event would trigger garbage collections, and could not be unpacked by slicing.
_ITEMS_PER_EVENT = 5
_BODY_INDEX = 3

# How long the dispatcher lets events accumulate. Waking it for each would cost more than recording.
_LINGER_SECONDS = 0.005
# A batch is small enough to stay in the processor's cache between being joined and scanned.
_MAX_BATCH_BYTES = 256 << 10
_MAX_BATCH_EVENTS = 1024
# When more than this is queued, the program pauses for the dispatcher to catch up.
_BACKPRESSURE_BYTES = 1 << 20
_BACKPRESSURE_SECONDS = 0.25
# After a pause that timed out, the program emits this much before it pauses again.
_BACKPRESSURE_BACKOFF_BYTES = 64 << 20


class OpenScope(Protocol):
    """A scope whose start was emitted, and whose end was not."""

    @property
    def _recording_context(self) -> RecordingContext: ...

    def _end_unfinished(self) -> None: ...


class Bus:
    """Accepts events from any thread, and enqueues them on subscriptions from its own thread."""

    def __init__(self) -> None:
        #: Whether any subscriber is registered. Without one, scopes do almost nothing.
        self.has_subscribers = False
        #: The process-wide subscriptions for each category.
        self.routes: dict[str | None, Subscriptions] = dict.fromkeys((*CATEGORIES, None), ())
        #: Every subscription that has not finished, in order of registration.
        self.subscriptions: dict[Subscription, None] = {}
        self.open_scopes: dict[str, OpenScope] = {}
        #: The scopes that were open when this process was forked. The parent ends those.
        self.inherited_scope_ids: set[str] = set()
        #: The chain as the program last set it. `_active_filters` is the dispatcher's copy, which
        #: changes in order with the events.
        self.filters: FilterChain | None = None
        self._on_start: Callable[[], None] | None = None
        self._global_subscriptions: Subscriptions = ()
        self._attached: set[Subscription] = set()
        self._reset_state()

    def __reduce__(self) -> str:
        return "bus"  # cloudpickle copies the globals of a decorated function's wrapper.

    def _reset_state(self) -> None:
        # A signal handler or a finalizer can re-enter `emit_event`, so it takes no lock:
        # extending a list and `SimpleQueue.put` are both safe there.
        self._queue: list[Any] = []
        self._wakeups: SimpleQueue[bool] = SimpleQueue()
        self._active_filters = self.filters
        self._queued_bytes = 0
        self._is_asleep = True
        self._thread = BackgroundThread(self._run_dispatcher)
        # The thread that pops this item starts the dispatcher.
        self._start_token = [True]
        self._registry_lock = create_reentrant_lock()

    def reset_after_fork(self) -> None:
        self._reset_state()
        self.inherited_scope_ids.update(self.open_scopes)
        self.open_scopes.clear()
        self.subscriptions = dict.fromkeys(self.get_attached())
        for subscription in self.subscriptions:
            subscription.reset_after_fork()

    @property
    def is_started(self) -> bool:
        return not self._start_token

    @property
    def is_idle(self) -> bool:
        return self._is_asleep and not self._queue

    def get_attached(self) -> list[Subscription]:
        return [
            subscription for subscription in list(self.subscriptions) if subscription.is_attached
        ]

    def count_queued(self, subscription: Subscription) -> int:
        """Return the number of events for `subscription` that have not been dispatched."""
        return sum(subscription in route for route in self._queue[::_ITEMS_PER_EVENT])

    def select_subscriptions(
        self, category: str | None, context: RecordingContext
    ) -> Subscriptions:
        """Return the subscriptions that accept an event of `category`, including local ones."""
        if context.disabled:
            return ()
        subscriptions = self.routes[category]
        for subscription in context.local_subscriptions:
            if subscription.accepts_category(category):
                subscriptions += (subscription,)
        return subscriptions

    def emit_event(
        self,
        subscriptions: Subscriptions,
        now: int,
        event: EncodedEvent,
        scope_id: str,
        started_scope: OpenScope | None,
    ) -> None:
        """Publish an event that happened at `now`, a reading of the monotonic clock.

        A scope's start passes both `scope_id` and `started_scope`. Its end passes only `scope_id`,
        and is ignored if the scope has ended already. A mark passes neither.
        """
        # No call precedes the extension of the queue, so no signal handler or other thread can run
        # between marking a scope as ended and publishing its end.
        if started_scope is not None:
            self.open_scopes[scope_id] = started_scope
        elif scope_id:
            if scope_id not in self.open_scopes:
                return
            del self.open_scopes[scope_id]
        prefix, body, suffix = event
        self._queue += subscriptions, now, prefix, body, suffix
        self._queued_bytes += len(body)
        if self._is_asleep:
            self._wake_dispatcher(is_urgent=False)
        elif self._queued_bytes > _BACKPRESSURE_BYTES:
            # The dispatcher is not getting the GIL often enough. Waiting for it bounds the queue,
            # and costs only time that it would have taken later anyway.
            self._queued_bytes = 0
            if not self.wait_for_dispatch(_BACKPRESSURE_SECONDS):
                self._queued_bytes = -_BACKPRESSURE_BACKOFF_BYTES  # A sanitizer is blocking it.

    def emit_forwarded(
        self, lines: dict[bytes, Subscriptions], adapt_filters: Callable[[FilterChain], FilterChain]
    ) -> None:
        """Publish the events of a child process, which keep their own timestamps."""

        def dispatch_lines() -> None:
            if lines and self._active_filters:
                parts = [part for line in lines for part in encoding.split_line(line)]
                distribute_batch(adapt_filters(self._active_filters), parts, list(lines.values()))

        self.run_in_order(dispatch_lines)

    def record_loss(self, subscriptions: Subscriptions) -> None:
        """Count an event that could not be encoded."""

        def count_loss() -> None:
            (timestamp,) = encoding.encode_timestamps(*assign_timestamps([perf_counter_ns()]))
            distribute_loss(subscriptions, timestamp, None)

        self.run_in_order(count_loss)

    def wait_for_dispatch(self, timeout: float) -> bool:
        """Wait until the events so far have been dispatched. Return False on a timeout."""
        return self.run_in_order(lambda: None, monotonic() + timeout)

    def run_in_order(self, action: Callable[[], object], deadline: float = 0.0) -> bool:
        """Have the dispatcher call `action` after the events so far.

        Wait for that until `deadline`, and return whether it has happened.
        """
        finished = create_lock()
        finished.acquire()

        def run_action() -> None:
            try:
                action()
            finally:
                finished.release()

        self._enqueue_action(run_action)
        self._wake_dispatcher(is_urgent=True)
        if self._thread.is_current:
            return False
        return finished.acquire(timeout=min(max(deadline - monotonic(), 0), TIMEOUT_MAX))

    def update_filters(self, update: Callable[[FilterChain], FilterChain]) -> None:
        with self._registry_lock:
            self.filters = filters = update(self.filters or FilterChain())
            self._enqueue_action(lambda: setattr(self, "_active_filters", filters))

    def attach_subscription(
        self, subscription: Subscription, on_start: Callable[[], None], *, is_local: bool
    ) -> None:
        """Route events to `subscription`.

        `on_start` is called when the dispatcher starts, in this process and in each forked child.
        """
        if not self.filters:
            self.update_filters(lambda filters: filters)
        self._on_start = on_start
        self._start_threads()
        subscription.start_worker()
        with self._registry_lock:
            self.subscriptions[subscription] = None
            self._attached.add(subscription)
            self.has_subscribers = True
            if not is_local:
                self._update_routes((*self._global_subscriptions, subscription))

    def detach_subscription(self, subscription: Subscription) -> None:
        """Stop routing events to `subscription`, and close it after the earlier ones.

        A signal handler can raise at any step. Each is idempotent, so that a second call, such as
        the one at exit, completes them.
        """
        if subscription.is_finished:
            return
        with self._registry_lock:
            subscription.is_attached = False
            self._attached.discard(subscription)
            self.has_subscribers = bool(self._attached)
            self._update_routes(self._global_subscriptions)
        self.run_in_order(subscription.close)

    def remove_subscription(self, subscription: Subscription) -> None:
        self.subscriptions.pop(subscription, None)

    def _enqueue_action(self, action: Callable[[], None]) -> None:
        self._queue += (), action, b"", b"", b""

    def _update_routes(self, candidates: Iterable[Subscription]) -> None:
        self._global_subscriptions = tuple(item for item in candidates if item.is_attached)
        # Equal routes are made one object, so that comparing them is an identity check.
        interned: dict[Subscriptions, Subscriptions] = {}
        for category in self.routes:
            by_destination = {
                subscription.settings.destination: subscription
                for subscription in self._global_subscriptions
                if subscription.accepts_category(category)
            }
            route = tuple(by_destination.values())
            self.routes[category] = interned.setdefault(route, route)

    def _start_threads(self) -> None:
        try:
            self._start_token.pop()
        except IndexError:
            return
        try:
            # In a forked child the workers have not started. Start them now, because Python
            # refuses to start a thread once it is exiting.
            for subscription in list(self.subscriptions):
                subscription.start_worker()
            self._thread.start()
        except RuntimeError:
            self._start_token.append(True)
            raise
        if self._on_start:
            self._on_start()

    def _wake_dispatcher(self, *, is_urgent: bool) -> None:
        self._is_asleep = False
        self._wakeups.put(is_urgent)
        if self._start_token:
            try:
                self._start_threads()
            except RuntimeError as error:
                report_bug("starting its thread", error)

    def _run_dispatcher(self) -> None:
        disable_recording()
        queue, wakeups, thread = self._queue, self._wakeups, self._thread
        while True:
            thread.mark_idle()
            self._is_asleep = True
            is_urgent = False if queue else wakeups.get()
            self._is_asleep = False
            if not is_urgent:
                with contextlib.suppress(Empty):
                    wakeups.get(timeout=_LINGER_SECONDS)
            self._queued_bytes = 0
            # Events that arrive from now on wait for the next round, so that they form a batch.
            remaining_count = len(queue) // _ITEMS_PER_EVENT
            while remaining_count > 0:
                thread.mark_busy()
                remaining_count -= self._dispatch_next()

    def _dispatch_next(self) -> int:
        """Dispatch a batch of the oldest events, or run one action. Return their number."""
        # Each step is one pass in C. A Python loop would add a tenth to the cost of a small event.
        queue, step = self._queue, _ITEMS_PER_EVENT
        routes = list(itertools.takewhile(bool, queue[: _MAX_BATCH_EVENTS * step : step]))
        sizes = list(itertools.accumulate(map(len, queue[_BODY_INDEX : len(routes) * step : step])))
        count = max(bisect_left(sizes, _MAX_BATCH_BYTES), 1)  # A large event is a batch by itself.
        parts = queue[: count * step]
        del queue[: count * step], routes[count:], parts[::step]
        try:
            if not routes:
                parts[0]()
            elif self._active_filters:
                timestamps = assign_timestamps(parts[:: encoding.PARTS_PER_LINE])
                parts[:: encoding.PARTS_PER_LINE] = encoding.encode_timestamps(*timestamps)
                distribute_batch(self._active_filters, parts, routes)
        except Exception as error:
            report_bug("dispatching events", error)
        return count


bus = Bus()
register_at_fork(after_in_child=bus.reset_after_fork)
