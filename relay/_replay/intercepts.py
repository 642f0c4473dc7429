"""`relay.intercept`: runs a user's function before each call."""

import contextlib
from collections.abc import Callable, Iterable

from relay._bus.handler_runner import is_async
from relay._bus.subscription import parse_categories
from relay._instrumentation.instrument import Integrations, recording_integrations
from relay._instrumentation.sdk_boundaries import SDK_BOUNDARIES
from relay._scopes.interception import Call, Intercept, registry
from relay._util import notebook
from relay._util.handle import Handle

# These patches are needed only to block calls, so recording alone does not install them.
_interception_integrations = Integrations(dict.fromkeys(SDK_BOUNDARIES, "sdk_boundaries"))


def enable_interception() -> Handle:
    """Patch HTTP clients and SDKs, whether or not the program has called `relay.instrument`."""
    holder = object()
    stack = contextlib.ExitStack()
    stack.enter_context(recording_integrations.acquire_patches(holder))
    stack.enter_context(_interception_integrations.acquire_patches(holder))
    return Handle(stack.close)


def intercept(
    function: Callable[[Call], object], categories: Iterable[str] | None = None
) -> Handle:
    """Call `function` before each call of a decorated function, and each model call over HTTP.

    Intercepts apply to the whole process. They run in the caller's thread or task, in the order
    they were added, until one answers. They work without `relay.instrument`, and do not see scopes
    that are used as ``with`` blocks.

    Args:
        function: A plain function that takes a `Call`. It may change ``call.input``, skip the work
            with ``call.answer(value)``, or see the result with ``call.after(function)``. If it
            raises, the call is not made, and the caller gets the exception.
        categories: The categories to intercept, such as ``"tool"``, which is all by default.

    Returns:
        A handle. Call its ``remove()``, or use it in a ``with`` block, to remove the intercept.

    Raises:
        TypeError: `function` is async, or is not callable.
        ValueError: A category is unknown.
    """
    if not callable(function) or is_async(function):
        raise TypeError(
            f"function must be a synchronous callable that takes a Call, not {function!r}"
        )
    stack = contextlib.ExitStack()
    stack.enter_context(registry.add_intercept(Intercept(function, parse_categories(categories))))
    stack.enter_context(enable_interception())
    handle = Handle(stack.close)
    notebook.replace_cell_registration("intercept", handle.remove)
    return handle
