"""Limits the cost, tokens and number of model calls in a block."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import orjson

from relay._atof.constants import HOST, INTERCEPTED, UNDECODED, Json
from relay._bus.recording_context import (
    DIRECT_CONNECTION,
    UNSUPPORTED_CLIENT,
    UsageLimiter,
    get_recording_context,
)
from relay._providers import prices
from relay._providers.messages import Response, Usage
from relay._replay.intercepts import enable_interception
from relay._replay.shared_files import create_shared_directory
from relay._scopes.blocks import override_recording_context
from relay._util.dicts import omit_nulls
from relay._util.errors import RelayError
from relay._util.platform import lock_log, open_file
from relay._util.threads import create_reentrant_lock


class BudgetExceeded(RelayError):
    """Raised in place of a model call that a `relay.budget` does not allow.

    The call is not made, and is recorded as blocked. The message names the limit that was reached,
    or explains why the budget cannot be enforced.
    """


class Budget:
    """The limits of one `budget` block, and the usage so far.

    A call in progress counts in `calls`, but not yet in `cost` or `tokens`.
    """

    def __init__(self, limits: dict[str, float]) -> None:
        self.cost = 0.0
        self.tokens = 0
        self.calls = 0
        self._limits = limits
        self._lock = create_reentrant_lock()
        self._missing_usage_message: str | None = None
        self._is_closed = False

    def _lock_usage(self) -> contextlib.AbstractContextManager[object]:
        lock: contextlib.AbstractContextManager[object] = self._lock
        return lock

    def reserve_call(self, model: str, metadata: Json) -> None:
        with self._lock_usage():
            if self._is_closed:
                return
            for name, limit in self._limits.items():
                if (used_amount := getattr(self, name)) >= limit:
                    raise BudgetExceeded(
                        f"the budget of {name}={limit:g} is exhausted ({used_amount:g} used)"
                    )
            if self._missing_usage_message:
                raise BudgetExceeded(self._missing_usage_message)
            if DIRECT_CONNECTION in metadata:
                raise BudgetExceeded(
                    f"a subprocess tried to connect to {model} directly, where the budget cannot be"
                    " enforced; make it use the base URL in its environment"
                )
            if client := metadata.get(UNSUPPORTED_CLIENT):
                raise BudgetExceeded(
                    f"a request to {model} from {client} cannot be counted, so the budget cannot be"
                    " enforced; put `with relay.llm(...)` around the call"
                )
            if "cost" in self._limits and UNDECODED in metadata:
                raise BudgetExceeded(
                    f"the cost of a request to {metadata[UNDECODED]} is unknown, so the cost limit"
                    " cannot be enforced"
                )
            if "cost" in self._limits and _compute_cost(model, metadata, Usage(1, 1), None) is None:
                raise BudgetExceeded(
                    f"the price of {model!r} is unknown, so the cost limit cannot be enforced;"
                    " set it with relay.set_price(), or --prices for relay run"
                )
            self.calls += 1

    def release_call(self) -> None:
        with self._lock_usage():
            self.calls -= 1

    def record_refusal(self, limiter: UsageLimiter, error: Exception) -> None:
        pass

    def record_usage(
        self, model: str, metadata: Json, response: Response | None, *, has_failed: bool
    ) -> None:
        usage = response.usage if response else None
        is_answered = metadata.get(INTERCEPTED) == "answered"
        with self._lock_usage():
            if response and usage and usage.prompt_tokens is not None:
                self.tokens += usage.prompt_tokens + (usage.completion_tokens or 0)
                self.cost += _compute_cost(model, metadata, usage, response.model) or 0
            elif not (has_failed or is_answered or self._limits.keys() == {"calls"}):
                hint = "; a stream may need stream_options={'include_usage': True}"
                self._missing_usage_message = (
                    f"a call to {model!r} reported no tokens, so the budget cannot be enforced"
                    + ("" if UNDECODED in metadata else hint)
                )


class SharedBudget(Budget):
    """A budget whose usage is in a file, so that its copies in other processes share one count."""

    _SHARED_FIELDS = ("cost", "tokens", "calls", "refusal", "_missing_usage_message")

    def __init__(self, limits: dict[str, float], path: Path | None = None) -> None:
        super().__init__(limits)
        #: The message of the first `BudgetExceeded` in any process.
        self.refusal: str | None = None
        self._path = path or create_shared_directory(self) / "usage.json"
        self._thread_state = threading.local()

    def __reduce__(self) -> tuple[object, ...]:
        return SharedBudget, (self._limits, self._path)

    @contextlib.contextmanager
    def _lock_usage(self) -> Iterator[None]:
        # A finalizer or a signal handler may end a call while its thread has the lock.
        if getattr(self._thread_state, "has_lock", False):
            yield
            return
        with contextlib.ExitStack() as stack:
            self._thread_state.has_lock = True
            stack.callback(setattr, self._thread_state, "has_lock", False)
            try:
                # Each open file has its own lock, which excludes the other threads too.
                descriptor = open_file(self._path, os.O_RDWR | os.O_CREAT)
            except FileNotFoundError:
                raise BudgetExceeded("the `relay run` that set the budget has exited") from None
            file = stack.enter_context(open(descriptor, "r+b", buffering=0))
            stack.enter_context(lock_log(descriptor, self._path))
            vars(self).update(orjson.loads((text := file.read()) or b"{}"))
            try:
                yield
            except BudgetExceeded as error:
                self.refusal = self.refusal or str(error)
                raise
            finally:
                usage = {name: getattr(self, name) for name in self._SHARED_FIELDS}
                file.seek(0)
                file.write(orjson.dumps(usage).ljust(len(text)))

    def get_refusal(self) -> str | None:
        with self._lock_usage():
            return self.refusal


def _compute_cost(
    model: str, metadata: Json, usage: Usage, response_model: str | None
) -> float | None:
    cost = prices.compute_cost(usage, response_model or model, model, metadata.get(HOST), None)
    return cost.dollars


@contextlib.contextmanager
def budget(
    *, cost: float | None = None, tokens: int | None = None, calls: int | None = None
) -> Iterator[Budget]:
    """Return a ``with`` block that limits the model calls made inside it.

    Once a limit has been reached, the next call raises `BudgetExceeded`. A call's cost and tokens
    are known only when it ends, so the calls that were already allowed can take the total past a
    limit. The next call also raises if a limit cannot be enforced, because a model's price is
    unknown or a response reported no tokens.

    Subagents, tasks and threads that start inside the block count, and other processes do not.
    Budgets nest. They work without `relay.instrument`, and without any subscriber. The block's
    value has the ``cost``, ``tokens`` and ``calls`` used so far.

    Args:
        cost: The limit in US dollars.
        tokens: The limit on prompt and completion tokens together.
        calls: The limit on the number of calls to models and embedders.

    Raises:
        TypeError: No limit is given.
        ValueError: A limit is negative, or is not a number.
    """
    if not (limits := omit_nulls({"cost": cost, "tokens": tokens, "calls": calls})):
        raise TypeError("budget() requires at least one of cost, tokens and calls")
    for name, limit in limits.items():
        if type(limit) not in (int, float) or not 0 <= limit <= math.inf:
            raise ValueError(f"{name} must be a non-negative int or float, not {limit!r}")
    limiter = Budget(limits)
    with (
        enable_interception(),
        override_recording_context(limiters=(*get_recording_context().limiters, limiter)),
    ):
        try:
            yield limiter
        finally:
            limiter._is_closed = True
