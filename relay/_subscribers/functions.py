"""The functions that subscribe a callable, and that wait for every subscriber."""

import functools
from collections import deque
from collections.abc import Callable
from queue import Queue, SimpleQueue
from typing import Unpack, overload

from relay._atof.event import Event
from relay._bus import registration
from relay._bus.dispatcher import bus
from relay._bus.registration import FLUSH_TIMEOUT
from relay._subscribers.base import Subscriber, SubscriberOptions, wait_in_thread


class _FunctionSubscriber(Subscriber):
    def __init__(self, function: Callable[[Event], object], **options: Unpack[SubscriberOptions]):
        super().__init__(**options)
        vars(self)["on_event"] = function
        receiver = getattr(function, "__self__", None)
        self._is_in_memory = isinstance(receiver, (list, set, deque, Queue, SimpleQueue))

    def _get_name(self) -> str:
        return getattr(self.on_event, "__qualname__", type(self.on_event).__name__)


@overload
def subscribe(
    function: Callable[[Event], object], **options: Unpack[SubscriberOptions]
) -> Subscriber: ...
@overload
def subscribe(
    **options: Unpack[SubscriberOptions],
) -> Callable[[Callable[[Event], object]], Subscriber]: ...
def subscribe(
    function: Callable[[Event], object] | None = None, **options: Unpack[SubscriberOptions]
) -> Subscriber | Callable[[Callable[[Event], object]], Subscriber]:
    """Call `function` with each event from now on, and return the registered `Subscriber`.

    Stop it with its `deregister`, or use it in a ``with`` block. It is also a decorator, with
    or without options: ``@relay.subscribe(categories=["tool"])``.

    Args:
        function: Takes an `Event`. A plain function runs on a dedicated thread, and a coroutine
            function on the event loop that is running now, or else on a private one.
        **options: The options of `Subscriber`.

    Raises:
        TypeError: `function` is not callable.
    """
    if function is None and options:
        return functools.partial(subscribe, **options)
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    return _FunctionSubscriber(function, **options).register()


def flush(timeout: float | None = FLUSH_TIMEOUT) -> bool:
    """Block until every subscriber has received the events that were emitted so far.

    Relay flushes automatically at exit. A serverless host may freeze the process instead, so call
    this before a handler returns. In async code use `relay.aflush`, because this function cannot
    wait for a subscriber that needs the caller's event loop.

    Args:
        timeout: The maximum seconds to wait, or None for no limit.

    Returns:
        True if none of those events is pending, and no current subscriber has ever had an event
            dropped or failed.
    """
    return registration.flush_subscriptions(bus.subscriptions.copy(), timeout)


async def aflush(timeout: float | None = FLUSH_TIMEOUT) -> bool:
    """Wait for the events so far as `relay.flush` does, without blocking the event loop.

    It works on asyncio and on Trio.

    Args:
        timeout: The maximum seconds to wait, or None for no limit.

    Returns:
        True if none of those events is pending, and no current subscriber has ever had an event
            dropped or failed.
    """
    return bool(await wait_in_thread(lambda: flush(timeout)))
