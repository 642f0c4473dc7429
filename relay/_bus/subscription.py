"""One subscriber's side of the bus: its buffer, its worker thread and its counts."""

import contextlib
import operator
from _queue import Empty, SimpleQueue  # gevent replaces those in queue.
from _thread import LockType
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from time import monotonic

import attrs

from relay._atof.constants import CATEGORIES, DROPPED, LOSS_MARK, WITHHELD
from relay._atof.event import Batch, decode_trusted_event
from relay._bus.event_buffer import BufferReadError, EventBuffer
from relay._bus.handler_runner import Handler, HandlerCall, HandlerRunner, active_runner, is_async
from relay._bus.reporting import log_warning
from relay._util.threads import BackgroundThread, create_lock

DEFAULT_BUFFER_BYTES = 16 << 20
DEFAULT_SPILL_BYTES = 2 << 30

#: The categories to accept, or None for all. None in the set stands for plain marks.
type CategoryFilter = frozenset[str | None] | None


def parse_categories(categories: Iterable[str | None] | None) -> CategoryFilter:
    if categories is None:
        return None
    selected = frozenset([categories] if isinstance(categories, str) else categories)
    if unknown := selected - {*CATEGORIES, None}:
        raise ValueError(
            f"unknown category {min(map(repr, unknown))}; ATOF has {', '.join(CATEGORIES)}"
        )
    return selected


@attrs.frozen
class Stats:
    """The outcomes of one subscriber's events. Each event is counted exactly once."""

    delivered: int = 0
    #: Never passed to the subscriber, because its buffer was full or memory ran out.
    dropped: int = 0
    #: Passed to the subscriber, which raised.
    failed: int = 0
    pending: int = 0


@attrs.frozen(kw_only=True)
class SubscriptionSettings:
    """All that a subscription knows of its subscriber."""

    name: str
    handler: Handler
    takes_batches: bool
    on_fork: tuple[Callable[[], object], ...]
    #: Called in order after the last event.
    on_close: tuple[Callable[[], object], ...]
    categories: CategoryFilter = None
    #: Where the subscriber writes. Of the subscriptions that share a destination, only the latest
    #: gets each event.
    destination: Hashable = attrs.Factory(object)
    #: Equal for the same subscriber in a parent and in its child. None if it has no equivalent.
    process_key: str | None = None
    buffer_bytes: int = DEFAULT_BUFFER_BYTES
    spill_bytes: int = DEFAULT_SPILL_BYTES
    shutdown_timeout: float
    #: The seconds that a pool's worker waits for delivery before it sends a result.
    result_timeout: float = 0.05


class Subscription:
    """Delivers one subscriber's events, on a worker thread of its own.

    Three kinds of thread use it, and its methods are grouped by them: the dispatcher enqueues
    events, the program's threads wait for delivery, and the worker calls the subscriber.

    The worker calls `on_thread_start` first. `on_finished` is called after the last event.
    """

    def __init__(
        self,
        settings: SubscriptionSettings,
        on_thread_start: Callable[[], None],
        on_finished: Callable[[Subscription], None],
    ) -> None:
        self.settings = settings
        #: False from the moment that new events are no longer routed to this subscription.
        self.is_attached = True
        self._on_thread_start = on_thread_start
        self._on_finished = on_finished
        self._is_forked = False
        self._reset_state()

    def _reset_state(self) -> None:
        settings = self.settings
        self.buffer = EventBuffer(settings.name, settings.buffer_bytes, settings.spill_bytes)
        has_async_handler = any(map(is_async, (settings.handler, *settings.on_close)))
        self.runner = HandlerRunner(
            settings.name, settings.shutdown_timeout, has_async_handler=has_async_handler
        )
        self.is_finished = False
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._is_asleep = self._is_closing = self._is_started = False
        self._thread = BackgroundThread(self._run_worker)
        self._timers: dict[Callable[[], object], float] = {}
        self._waiters: deque[LockType] = deque()
        self._delivered_position = self._reported_drop_count = 0

    def reset_after_fork(self) -> None:
        """Discard the queued events in a forked child, since the parent delivers those."""
        self.buffer.close()
        self._reset_state()
        self.runner.detach_loop()
        self._is_forked = True

    def start_worker(self) -> None:
        if not self._is_started:
            self._thread.start()
            self._is_started = True

    @property
    def is_idle(self) -> bool:
        return self._delivered_position >= self.buffer.position

    def get_stats(self) -> Stats:
        delivered, failed = max(self.runner.delivered_count, 0), self.runner.failed_count
        pending = self.buffer.accepted_count - delivered - failed
        return Stats(delivered, self.buffer.dropped_count, failed, pending)

    def accepts_category(self, category: str | None) -> bool:
        categories = self.settings.categories
        return self.is_attached and (categories is None or category in categories)

    # Methods that the dispatcher calls.

    def enqueue_batch(self, jsonl: bytes, event_count: int) -> None:
        if self._is_closing:
            return
        self.buffer.append_batch(jsonl, event_count)
        if (dropped_count := self.buffer.dropped_count) > self._reported_drop_count:
            self._reported_drop_count, settings = dropped_count, self.settings
            log_warning(
                (settings.name, "drop"),
                f"Subscriber {settings.name} dropped {dropped_count} events: its buffer is full"
                f" (buffer_bytes={settings.buffer_bytes}, spill_bytes={settings.spill_bytes})",
            )
        self._wake_worker()

    def record_loss(self, timestamp: str, placeholder: bytes | None) -> None:
        if not self._is_closing:
            self.buffer.record_loss(timestamp, placeholder)
            self._reported_drop_count += 1
            self._wake_worker()

    def close(self) -> None:
        """Deliver what is queued, and then stop."""
        self._is_closing = True
        if self._is_started:
            self._wake_worker()
        else:  # A forked child that never emitted anything.
            self._mark_finished()

    def _wake_worker(self) -> None:
        if not self._is_started:
            self.start_worker()
        elif self._is_asleep:
            self._is_asleep = False
            self.runner.progress_time = monotonic()
            self._wakeups.put(None)

    # Methods that wait for the worker. They take no lock that the worker needs, so they are safe in
    # a signal handler. With `skip_if_stalled`, they also return once one call of the subscriber has
    # taken its `shutdown_timeout`.

    def can_wait(self) -> bool:
        """Whether the worker can advance while the caller waits for it."""
        return active_runner.get() is not self.runner and not self.runner.is_loop_blocked()

    def wait_for_position(self, position: int, deadline: float, *, skip_if_stalled: bool) -> bool:
        return self._wait_until(
            lambda: self._delivered_position >= position, deadline, skip_if_stalled
        )

    def wait_until_finished(self, deadline: float) -> bool:
        return self._wait_until(lambda: self.is_finished, deadline, True)

    def _wait_until(
        self, is_done: Callable[[], bool], deadline: float, skip_if_stalled: bool
    ) -> bool:
        latch = create_lock()
        while not is_done() and self.can_wait():
            stall_time = self.runner.progress_time + self.settings.shutdown_timeout
            remaining = (min(deadline, stall_time) if skip_if_stalled else deadline) - monotonic()
            if remaining <= 0:
                break
            latch.acquire(blocking=False)
            self._waiters.append(latch)
            if is_done() or not latch.acquire(timeout=min(remaining, 3600)):
                with contextlib.suppress(ValueError, IndexError, RuntimeError):
                    self._waiters.remove(latch)
                latch = create_lock()
        return is_done()

    # Methods that run on the worker's thread.

    def call_later(self, seconds: float, function: Callable[[], object]) -> None:
        self._timers.setdefault(function, monotonic() + seconds)

    def deliver_aggregate(self, handler: Handler, argument: object) -> None:
        """Call `handler` with a value that was built from delivered events, such as a run.

        If the call fails, one of those events is counted as failed instead of delivered.
        """
        self.runner.delivered_count -= 1
        self.runner.call_handler(handler, argument, 1)
        self._thread.mark_busy()

    def _run_worker(self) -> None:
        self._on_thread_start()
        active_runner.set(self.runner)
        self._call_hooks(self.settings.on_fork if self._is_forked else ())
        while True:
            self._thread.mark_busy()
            self._is_asleep = True
            is_closing = self._is_closing
            has_delivered = self._deliver_next_batch()
            if is_closing and not has_delivered:
                break
            if self._timers and not is_closing:
                self._call_due_timers()
            if not has_delivered:
                self._wait_for_work()
        self.runner.progress_time = monotonic()
        self._call_hooks(self.settings.on_close)
        self.runner.close()
        self._mark_finished()

    def _deliver_next_batch(self) -> bool:
        """Deliver one batch, and return whether there was one."""
        try:
            jsonl, event_count = self.buffer.pop_batch()
        except BufferReadError as error:
            size = error.size
            self.runner.record_failure(error.event_count, error)
        else:
            if not (size := len(jsonl)):
                return False
            self._is_asleep = False
            batch = Batch(jsonl)
            calls = (
                [(batch, event_count)]
                if self.settings.takes_batches
                else self._decode_events(batch)
            )
            self.runner.call_each(self.settings.handler, calls, self._thread.mark_busy)
        self._delivered_position += size
        self._notify_waiters()
        return True

    def _decode_events(self, batch: Batch) -> Iterator[HandlerCall]:
        """Yield each event with its count, which is 0 for a notice of loss and otherwise 1."""
        for line in batch.lines():
            try:
                event = decode_trusted_event(line)
            except Exception as error:  # Out of memory, which orjson reports in several ways.
                self.runner.record_failure(1, error)
                continue
            metadata = event.metadata
            is_loss = event.name == LOSS_MARK or (metadata and metadata.get(WITHHELD) == DROPPED)
            yield event, 0 if is_loss else 1

    def _call_hooks(self, hooks: Iterable[Callable[[], object]]) -> None:
        for hook in hooks:
            self.runner.call_handler(operator.call, hook, 0)

    def _call_due_timers(self) -> None:
        now = monotonic()
        for function in [function for function, due in self._timers.items() if due <= now]:
            del self._timers[function]
            self._call_hooks([function])

    def _wait_for_work(self) -> None:
        self._thread.mark_idle()
        due = min(self._timers.values(), default=None)
        with contextlib.suppress(Empty):
            self._wakeups.get(timeout=None if due is None else max(due - monotonic(), 0))

    def _mark_finished(self) -> None:
        self.buffer.close()
        self._on_finished(self)
        self.is_finished = True
        self._notify_waiters()

    def _notify_waiters(self) -> None:
        with contextlib.suppress(IndexError):
            while self._waiters:
                self._waiters.popleft().release()
