"""Monkey-patches other libraries, and keeps Relay's exceptions from propagating into them."""

import functools
import inspect
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

from relay._util.handle import Handle
lazy from relay._scopes.losses import get_package_name, report_loss

type AnyFunction = Callable[..., Any]

_warned_modules: set[str] = set()


def warn_incompatible(module_name: str, error: Exception) -> str:
    """Warn, once for each module, that its integration has failed. Return the warning."""
    reason = (
        f"Relay is incompatible with this version of {get_package_name(module_name)}"
        f" ({type(error).__name__}), so some calls are not recorded"
    )
    if module_name not in _warned_modules:
        _warned_modules.add(module_name)
        logging.getLogger("relay").warning(reason)
    return reason


def suppress_errors[F: AnyFunction](package: str) -> Callable[[F], F]:
    """Decorate a framework's callback so that, on an error, it reports it and returns None."""

    def decorate_callback(callback: F) -> F:
        @functools.wraps(callback)
        def call_safely(*args: Any, **kwargs: Any) -> Any:
            try:
                return callback(*args, **kwargs)
            except Exception as error:
                report_loss(warn_incompatible(package, error))
                return None

        return cast(F, call_safely)

    return decorate_callback


def wrap_in_context(
    create_context: Callable[..., AbstractContextManager[object]],
    function: AnyFunction,
    *,
    is_async: bool = False,
) -> AnyFunction:
    """Wrap `function` so that each call runs inside ``create_context(*args, **kwargs)``.

    The result is awaited inside the context if `function` is a coroutine function, or `is_async`.
    """

    def call_sync(*args: Any, **kwargs: Any) -> Any:
        with create_context(*args, **kwargs):
            return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with create_context(*args, **kwargs):
            return await function(*args, **kwargs)

    return call_async if is_async or inspect.iscoroutinefunction(function) else call_sync


def patch_attribute(owner: object, name: str, wrap: Callable[[AnyFunction], AnyFunction]) -> Handle:
    """Replace ``owner.name`` by ``wrap(original)``. `name` may be dotted, as in ``Class.method``.

    If another library has wrapped the replacement since, removing it makes it a pass-through.
    """
    *owner_names, name = name.split(".")
    owner = functools.reduce(getattr, owner_names, owner)
    original, was_defined_on_owner = getattr(owner, name), name in vars(owner)
    implementation = [wrap(original)]

    def call_sync(*args: Any, **kwargs: Any) -> Any:
        return implementation[0](*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await implementation[0](*args, **kwargs)

    is_async = inspect.iscoroutinefunction(original)
    replacement = functools.wraps(original)(call_async if is_async else call_sync)
    setattr(owner, name, replacement)

    def remove_patch() -> None:
        implementation[0] = original
        if vars(owner).get(name) is replacement:
            setattr(owner, name, original) if was_defined_on_owner else delattr(owner, name)

    return Handle(remove_patch)
