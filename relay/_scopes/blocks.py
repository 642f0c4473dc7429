"""Context managers that set the current scope and the recording context."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from relay._bus.dispatcher import bus
from relay._bus.recording_context import RecordingContext, get_recording_context, recording_context
from relay._scopes.lifecycle import get_current_scope
from relay._scopes.stack import StackEntry, scope_finders, stack_top
from relay._util.handle import Handle
from relay._values.snapshot import to_json_value


@contextlib.contextmanager
def set_variable[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set `variable` to `value` for the duration of a ``with`` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        # A generator can be closed in a context other than the one it ran in.
        with contextlib.suppress(ValueError):
            variable.reset(token)


class _ContextOverride:
    """Applies `transform` to the recording context for the duration of a ``with`` block."""

    def __init__(self, transform: Callable[[RecordingContext], RecordingContext]) -> None:
        self._transform = transform

    def __enter__(self) -> None:
        self._previous = get_recording_context()
        self._superseded: list[RecordingContext] = []
        self._token = recording_context.set(
            self._transform(self._previous)._replace(superseded=self._superseded)
        )

    def __exit__(self, *exc_info: object) -> None:
        subscriptions = recording_context.get().local_subscriptions
        try:
            recording_context.reset(self._token)
        except ValueError:  # A generator that yielded in the block is closed in another context.
            self._superseded.append(self._previous)
        else:
            # Keep any local subscriber that was registered inside the block.
            if subscriptions is not self._previous.local_subscriptions:
                recording_context.set(self._previous._replace(local_subscriptions=subscriptions))


def tags(**metadata: Any) -> contextlib.AbstractContextManager[None]:
    """Return a ``with`` block that adds `metadata` to every scope and mark made inside it.

    The values are copied immediately. Blocks nest: an inner tag overrides an outer one of the same
    name, and an event's metadata overrides both. The tag ``session_id`` also groups the calls that
    are outside any scope into one run for each session.
    """
    new_tags = to_json_value(metadata)
    return _ContextOverride(
        lambda recording: recording._replace(tags=(recording.tags or {}) | new_tags)
    )


def is_recording() -> bool:
    return bus.has_subscribers and not get_recording_context().disabled


def is_in_unsampled_run() -> bool:
    """Whether the current run is unsampled, so that no scope started here can be recorded."""
    scope = get_current_scope()
    context = scope and scope._context
    return bool(context and context.is_nested and not context.is_sampled)


def override_recording_context(**fields: Any) -> contextlib.AbstractContextManager[None]:
    """Return a ``with`` block that overrides `fields` of the current `RecordingContext`."""
    return _ContextOverride(lambda recording: recording._replace(**fields))


def disabled() -> contextlib.AbstractContextManager[None]:
    """Return a ``with`` block in which nothing is recorded.

    It also applies to tasks that are created inside it. A scope that started before the block still
    records its end, and intercepts and budgets still apply.
    """
    return override_recording_context(disabled=True)


class ScopeActivation:
    """Makes a scope and a recording context current during a ``with`` block. It is reusable."""

    __slots__ = ("_tokens", "recording", "scope")

    def __init__(self, scope: StackEntry | None, recording: RecordingContext) -> None:
        self.scope = scope
        self.recording = recording

    def __enter__(self) -> None:
        self._tokens = stack_top.set(self.scope), recording_context.set(self.recording)

    def __exit__(self, *exc_info: object) -> None:
        # Save the state: a generator may yield inside its own scopes, and must resume in them.
        self.scope, self.recording = stack_top.get(), recording_context.get()
        try:
            stack_top.reset(self._tokens[0])
            recording_context.reset(self._tokens[1])
        except ValueError:
            pass  # A suspended generator is being collected, in a context that was never changed.


def add_scope_finder(find_scope: Callable[[], StackEntry | None]) -> Handle:
    """Register `find_scope`, whose result is the current scope if it started more recently.

    This makes scopes that a framework's callbacks started the parents of the user's scopes.
    """
    scope_finders.append(find_scope)
    return Handle(lambda: scope_finders.remove(find_scope))
