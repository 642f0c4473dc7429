"""Keeps the body of a streaming response in the run of the endpoint that created it."""

import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._scopes.blocks import is_recording
from relay._scopes.response_bodies import bind_body, cancel_unsent_body
from relay._util.handle import Handle

_RESPONSE_CLASSES = {
    "starlette.responses": "StreamingResponse",
    "sse_starlette.sse": "EventSourceResponse",
    "werkzeug.wrappers.response": "Response",
}


def install_integration(module: ModuleType) -> Iterator[Handle]:
    response_class = getattr(module, _RESPONSE_CLASSES[module.__name__])
    yield patch_attribute(response_class, "__init__", _wrap_constructor)
    if inspect.iscoroutinefunction(response_class.__call__):
        yield patch_attribute(response_class, "__call__", _wrap_asgi_call)


def _wrap_constructor(initialize: AnyFunction) -> AnyFunction:
    def initialize_and_bind(response: object, /, *args: Any, **kwargs: Any) -> None:
        initialize(response, *args, **kwargs)
        # Werkzeug's test client uses a subclass for the responses that it receives.
        if is_recording() and type(response).__module__ != "werkzeug.test":
            bind_body(response)

    return initialize_and_bind


def _wrap_asgi_call(send_response: AnyFunction) -> AnyFunction:
    async def send_and_end_scopes(response: object, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return await send_response(response, *args, **kwargs)
        finally:
            # After a disconnect, Starlette leaves the body suspended until it is collected.
            cancel_unsent_body(response)

    return send_and_end_scopes
