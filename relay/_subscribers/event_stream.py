"""Events as an async iterator."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Self, Unpack

import anyio
import anyio.lowlevel
import attrs

from relay._atof.event import Batch, Event
from relay._bus.event_buffer import EventBuffer
from relay._bus.subscription import DEFAULT_BUFFER_BYTES, DEFAULT_SPILL_BYTES, Stats
from relay._subscribers.base import PartlyDelivered, Subscriber, SubscriberOptions


class EventStream(Subscriber, AsyncIterator[Event]):
    """A subscriber that is an async iterator of its events. `events` describes it.

    Its worker moves the events to a second buffer, which the readers consume. So a flush, the end
    of the block and exit never wait for a reader, or for its event loop.
    """

    _is_in_memory = True

    def __init__(self, **options: Unpack[SubscriberOptions]) -> None:
        super().__init__(**options)
        self._options = options
        self._is_closed = False
        self._reader_wakeups: set[Callable[[], object]] = set()
        self.on_fork()

    def on_fork(self) -> None:
        options = self._options
        can_spill = options.get("overflow") != "drop"
        self._current_events: Iterator[Event] = iter(())
        self._unread = EventBuffer(
            self._get_name(),
            options.get("buffer_bytes", DEFAULT_BUFFER_BYTES),
            options.get("spill_bytes", DEFAULT_SPILL_BYTES) if can_spill else 0,
        )
        # The spill file outlives `on_close`, and the program may never read it to the end.
        weakref.finalize(self, self._unread.close).atexit = False

    def register(self) -> Self:
        self._is_closed = False
        return super().register()

    @property
    def stats(self) -> Stats:
        # `on_batch` can report its drops only as failures.
        stats = super().stats
        count = min(self._unread.dropped_count, stats.failed)
        return attrs.evolve(stats, dropped=stats.dropped + count, failed=stats.failed - count)

    def on_batch(self, events: Batch) -> None:
        jsonl, previous_count = events.to_jsonl(), self._unread.dropped_count
        self._unread.append_batch(jsonl, jsonl.count(b"\n"))
        self._wake_readers()
        if count := self._unread.dropped_count - previous_count:
            raise PartlyDelivered(
                count, f"dropped {count} events: its unread events fill its buffer"
            )

    def on_close(self) -> None:
        self._is_closed = True
        self._wake_readers()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while (event := next(self._current_events, None)) is None:
            state_changed = anyio.Event()
            # Add the wakeup and read the flag before popping, so that no change is missed.
            self._reader_wakeups.add(wakeup := _bind_to_current_loop(state_changed.set))
            try:
                is_closed = self._is_closed
                if jsonl := self._unread.pop_batch()[0]:
                    self._current_events = iter(Batch(jsonl))
                elif is_closed:
                    raise StopAsyncIteration
                else:
                    await state_changed.wait()
            finally:
                self._reader_wakeups.discard(wakeup)
        return event

    def _wake_readers(self) -> None:
        for wakeup in self._reader_wakeups.copy():
            with contextlib.suppress(RuntimeError):  # The reader's loop has closed.
                wakeup()


def _bind_to_current_loop(callback: Callable[[], None]) -> Callable[[], object]:
    """Return a function that schedules `callback` on the running loop, from any thread.

    Unlike `anyio.from_thread.run_sync`, it does not wait, since the loop may be blocked in a flush.
    """
    loop: Any = anyio.lowlevel.current_token().native_token
    is_asyncio = isinstance(loop, asyncio.AbstractEventLoop)
    return functools.partial(
        loop.call_soon_threadsafe if is_asyncio else loop.run_sync_soon, callback
    )


def events(**options: Unpack[SubscriberOptions]) -> EventStream:
    """Return a subscriber whose events are read with ``async for``.

    Enter it first, as in ``async with relay.events() as stream``. Iteration waits for new events,
    and ends once the block has exited, or `deregister` was called, and the earlier events have been
    read. Unread events are kept after the block too: in memory up to `buffer_bytes`, and then in a
    temporary file up to `spill_bytes`.

    Args:
        **options: The options of `Subscriber`.
    """
    return EventStream(**options)
