"""Retries a subscriber's I/O until it succeeds, or until the subscriber must shut down."""

import inspect
import itertools
from collections.abc import Awaitable, Callable, Iterator
from time import monotonic
from typing import Any, cast

lazy import anyio

from relay._bus.subscription import Subscription
from relay._util.threads import sleep

# The share of `shutdown_timeout` to retry for, so that the error is raised before a wait times out.
_TIMEOUT_SHARE = 0.8


def _iter_retry_delays() -> Iterator[float]:
    return itertools.chain((0.05, 0.1, 0.2, 0.4), itertools.repeat(0.5))


class Retrier:
    """Implements `Subscriber.retrying` for one subscription."""

    def __init__(
        self, subscription: Subscription, log_failure: Callable[[str, OSError], None]
    ) -> None:
        self._subscription = subscription
        self._log_failure = log_failure
        self._first_failure_time = 0.0

    def call_function[*Args, R](self, attempt: Callable[[*Args], R], *args: *Args) -> R:
        delays = _iter_retry_delays()
        while True:
            start_time = monotonic()
            try:
                result = attempt(*args)
            except OSError as error:
                self._record_failure(error, start_time)
                sleep(next(delays))
            else:
                if result is not None and inspect.isawaitable(result):
                    return cast(R, self._retry_awaitable(result, lambda: attempt(*args)))
                self._record_success()
                return result

    async def _retry_awaitable(
        self, first_attempt: Awaitable[object], attempt: Callable[[], Any]
    ) -> object:
        awaitable: Awaitable[object] | None = first_attempt
        delays = _iter_retry_delays()
        while True:
            start_time = monotonic()
            try:
                result = await (attempt() if awaitable is None else awaitable)
            except OSError as error:
                self._record_failure(error, start_time)
                awaitable = None
                await anyio.sleep(next(delays))
            else:
                self._record_success()
                return result

    def _record_failure(self, error: OSError, start_time: float) -> None:
        """Log `error`, or raise it if there must be no more attempts."""
        self._first_failure_time = self._first_failure_time or start_time
        timeout = _TIMEOUT_SHARE * self._subscription.settings.shutdown_timeout
        if not self._subscription.is_attached and monotonic() - self._first_failure_time > timeout:
            raise error
        self._log_failure("failed, and will retry", error)

    def _record_success(self) -> None:
        self._first_failure_time = 0.0
        self._subscription.runner.progress_time = monotonic()
