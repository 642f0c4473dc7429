"""Calls a subscriber's handlers, sync or async, and counts the outcome of each event."""

import contextlib
import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from time import monotonic
from typing import Any

lazy import anyio.lowlevel

from relay._bus.reporting import log_warning
from relay._util.errors import RelayError
lazy from relay._bus.event_loops import LoopRunner

type Handler = Callable[[Any], object]
#: A handler's argument, and the number of events that it stands for.
type HandlerCall = tuple[object, int]

# The longest that an async subscriber runs before it yields to the program's tasks.
_TIME_SLICE_SECONDS = 0.001

#: The runner whose handler is executing in this context.
active_runner: ContextVar[HandlerRunner | None] = ContextVar("relay.handler", default=None)


class PartlyDelivered(RelayError, OSError):
    """Raised by ``on_batch`` to report that only `count` of the events failed."""

    def __init__(self, count: int, message: str) -> None:
        super().__init__(message)
        self.count = count


def is_async(function: object) -> bool:
    call = type(function).__call__
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def _may_have_running_loop() -> bool:
    """Check for an event loop without importing asyncio or AnyIO."""
    with contextlib.suppress(KeyError, RuntimeError):
        return bool(sys.modules["asyncio"].get_running_loop())
    return "trio" in sys.modules


class HandlerRunner:
    """Calls handlers on the worker's thread. No handler is called twice for one event.

    Create it on the thread that registers the subscriber, so that it finds the event loop.
    """

    def __init__(
        self, subscriber_name: str, shutdown_timeout: float, *, has_async_handler: bool
    ) -> None:
        self._subscriber_name = subscriber_name
        self._shutdown_timeout = shutdown_timeout
        self.delivered_count = self.failed_count = 0
        #: When the last call ended, by `time.monotonic`.
        self.progress_time = monotonic()
        # A plain function may turn out to return coroutines, so its loop is noted too.
        self._is_async = has_async_handler
        self._loops = (
            LoopRunner(shutdown_timeout) if has_async_handler or _may_have_running_loop() else None
        )

    def is_loop_blocked(self) -> bool:
        return bool(self._is_async and self._loops and self._loops.is_loop_blocked())

    def detach_loop(self) -> None:
        if self._loops:
            self._loops.detach_loop()

    def close(self) -> None:
        if self._loops:
            self._loops.close()

    def call_each(
        self, handler: Handler, calls: Iterable[HandlerCall], after_call: Callable[[], None]
    ) -> None:
        if self._is_async and is_async(handler):
            self._await_each(handler, deque(calls))
            return
        for argument, event_count in calls:
            self.call_handler(handler, argument, event_count)
            after_call()

    def call_handler(self, handler: Handler, argument: object, event_count: int) -> None:
        try:
            if (result := handler(argument)) is not None and inspect.iscoroutine(result):
                self._is_async = True
                self._await_each(lambda coroutine: coroutine, deque([(result, event_count)]))
            else:
                self.delivered_count += event_count
        except BaseException as error:
            self.record_failure(event_count, error)
        self.progress_time = monotonic()

    def record_failure(self, event_count: int, error: BaseException) -> None:
        failed_count = (
            min(error.count, event_count) if isinstance(error, PartlyDelivered) else event_count
        )
        self.failed_count += failed_count
        self.delivered_count += event_count - failed_count
        # A sink's failure to reach a disk or a server needs no traceback.
        message, trace = (
            f"Subscriber {self._subscriber_name} failed",
            not isinstance(error, OSError),
        )
        log_warning((id(self), type(error)), message, error, include_traceback=trace)

    def _await_each(self, handler: Callable[[Any], Any], calls: deque[HandlerCall]) -> None:
        """Await `handler` for each call, moving to another event loop if the current one ends."""
        loops = self._loops = self._loops or LoopRunner(self._shutdown_timeout)
        while calls:
            # Holds the event count of the call in progress. Whichever thread pops it counts it.
            unfinished: list[int] = []
            with contextlib.suppress(BaseException):
                loops.run_job(functools.partial(self._run_calls, handler, calls, unfinished))
            with contextlib.suppress(IndexError):
                cause = ConnectionAbortedError("its event loop stopped during the call")
                self.record_failure(unfinished.pop(), cause)

    async def _run_calls(
        self,
        handler: Callable[[Any], Any],
        calls: deque[HandlerCall],
        unfinished: list[int],
        can_continue: Callable[[], bool],
    ) -> None:
        yield_time = monotonic() + _TIME_SLICE_SECONDS
        while calls and can_continue():
            argument, event_count = calls.popleft()
            unfinished.append(event_count)
            try:
                await handler(argument)
            except BaseException as error:
                if unfinished:
                    self.record_failure(unfinished.pop(), error)
                # SystemExit would stop the program's loop.
                if not isinstance(error, Exception | SystemExit):
                    raise
            else:
                if unfinished:
                    self.delivered_count += unfinished.pop()
            self.progress_time = monotonic()
            if self.progress_time > yield_time:
                await anyio.lowlevel.checkpoint()
                yield_time = monotonic() + _TIME_SLICE_SECONDS
