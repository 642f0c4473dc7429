"""Context-local recording settings: tags, the disabled flag, limiters and local subscriptions."""

import gc
from collections import OrderedDict
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from relay._atof.constants import Json
lazy from relay._bus.subscription import Subscription
lazy from relay._providers.messages import Response

# An alias is evaluated on demand. In a `NamedTuple`, the class name would trigger its import.
type Subscriptions = tuple[Subscription, ...]
#: A key in the metadata for `reserve_call`: its `model` is a host, whose calls cannot be counted.
DIRECT_CONNECTION = "direct_connection"
#: A key like `DIRECT_CONNECTION`. Its value describes the sender, which Relay cannot instrument.
UNSUPPORTED_CLIENT = "unsupported_client"


class ResponseCache(Protocol):
    def __call__(self, interception: Any) -> None:
        """Answer the call, if there is an unused response for it."""

    def has_response(self, category: str, name: str, request: object) -> bool: ...

    def end_call(self, metadata: Json) -> None:
        """Complete the `metadata` of a scope whose end is about to be recorded."""


class UsageLimiter(Protocol):
    """Counts and limits model calls. `model` and `metadata` are those of the call's scope."""

    def reserve_call(self, model: str, metadata: Json) -> None:
        """Count the call, or raise if it must not be made."""

    def release_call(self) -> None:
        """Undo `reserve_call`, for a call that another limiter refused."""

    def record_refusal(self, limiter: UsageLimiter, error: Exception) -> None:
        """Note that `limiter`, which may be this one, refused a call with `error`."""

    def record_usage(
        self, model: str, metadata: Json, response: Response | None, *, has_failed: bool
    ) -> None:
        """Count the tokens and the cost of a call that has ended."""


class RecordingContext(NamedTuple):
    """The settings that blocks such as `relay.tags` and `relay.disabled` put in the context."""

    tags: Json | None = None
    disabled: bool = False
    #: Whether a framework is configured to keep content out of its traces.
    hides_content: bool = False
    limiters: tuple[UsageLimiter, ...] = ()
    #: Takes a call's `Interception`, and may answer it from the baseline of an evaluation.
    reuse_call: ResponseCache | None = None
    #: The subscriptions that were registered in this context with ``local=True``.
    local_subscriptions: Subscriptions = ()
    #: Empty while the block that created this value is open. If the block exits in another context,
    #: where it cannot reset the variable, it appends the value to restore.
    superseded: list[RecordingContext] | None = None


#: The limiters that apply in every context of this process.
process_limiters: list[UsageLimiter] = []

DEFAULT_CONTEXT = RecordingContext()
recording_context = ContextVar("relay.recording_context", default=DEFAULT_CONTEXT)
_RELAY_THREAD_CONTEXT = RecordingContext(disabled=True)

# The last key is the garbage collector's latest phase. The callback is not Python code, because
# the collector would swallow a KeyboardInterrupt that was raised in it.
_gc_phases = OrderedDict.fromkeys(("start", "stop"))
gc.callbacks.append(_gc_phases.move_to_end)  # type: ignore[arg-type]


def get_recording_context() -> RecordingContext:
    """Return the current settings, skipping those of blocks that exited in another context."""
    context = recording_context.get()
    if context is _RELAY_THREAD_CONTEXT and next(reversed(_gc_phases)) == "start":
        return DEFAULT_CONTEXT  # The collector is running a finalizer of the program on our thread.
    while context.superseded:
        context = context.superseded[0]._replace(local_subscriptions=context.local_subscriptions)
        recording_context.set(context)
    return context


def get_limiters() -> tuple[UsageLimiter, ...]:
    """Return the limiters that apply to a model call in this context."""
    if recording_context.get() is DEFAULT_CONTEXT and not process_limiters:
        return ()
    return *process_limiters, *get_recording_context().limiters


def disable_recording() -> None:
    """Stop recording in one of Relay's threads, so that a subscriber causes no feedback loop."""
    recording_context.set(_RELAY_THREAD_CONTEXT)
