"""How an inner layer, such as a decorator or an HTTP client, cooperates with a scope."""

from collections.abc import Callable
from typing import cast

from relay._scopes.lifecycle import BaseScope, get_current_scope
lazy from relay._scopes.stream_accumulator import StreamAccumulator


def find_enclosing(category: str) -> BaseScope | None:
    """Return the caller's open scope of `category`, if only function scopes are in between."""
    scope = get_current_scope()
    while scope and scope.category == "function":
        scope = cast("BaseScope | None", scope._get_outer())
    return scope if scope and scope.category == category and not scope._is_ended else None


def select_parent[S: BaseScope](
    framework_parent: S | None, get_active_scope: Callable[[], S | None]
) -> S | None:
    """Return a framework's parent for a new scope, unless the user has opened one under it."""
    current_scope = cast("S | None", get_current_scope())
    is_active = not framework_parent or framework_parent is get_active_scope()
    return current_scope if current_scope and is_active else framework_parent


def is_claimed(scope: BaseScope) -> bool:
    """Whether an inner layer supplies the response of `scope`."""
    return bool(scope._model_call and scope._model_call.is_claimed)


def start_stream(scope: BaseScope, *, is_text: bool, is_stream: bool = True) -> StreamAccumulator:
    """Start `scope` if necessary, and return the accumulator that will produce its output."""
    if not scope._is_started:
        scope._options = scope._options.add_attribute("streaming") if is_stream else scope._options
        scope.start()
    accumulator = StreamAccumulator(scope._start_time, is_text=is_text)
    accumulator.ends_scope = (
        scope._accumulator.ends_scope if scope._accumulator else not scope._token
    )
    scope._accumulator = accumulator
    return accumulator
