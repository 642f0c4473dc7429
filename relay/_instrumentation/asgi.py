"""A scope for each request to an ASGI application."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from relay._scopes import api
from relay._scopes.propagation import resume

type Message = MutableMapping[str, Any]
type Receive = Callable[[], Awaitable[Message]]
type Send = Callable[[Message], Awaitable[None]]
type App = Callable[[Message, Receive, Send], Awaitable[None]]


def format_asgi_request(request: Message) -> str | None:
    """Return the method and path of an ASGI scope, or None if it is not HTTP or a WebSocket."""
    is_request = request["type"] in ("http", "websocket")
    return f"{request.get('method', 'WEBSOCKET')} {request['path']}" if is_request else None


class AsgiMiddleware:
    """ASGI middleware that opens a scope for each HTTP request and WebSocket connection.

    It records the method, the path and the status, and never the query, the headers or the body.

    Args:
        app: The ASGI application to wrap.
        trust: Whether to continue the caller's run, from the headers that `relay.inject` set.
            Anyone can send those headers, so by default each request is a new run. A function is
            called with each request's ASGI scope, and decides for that request.
    """

    def __init__(self, app: App, *, trust: bool | Callable[[Message], bool] = False) -> None:
        self._app = app
        self._trust = trust

    async def __call__(self, request: Message, receive: Receive, send: Send) -> None:
        if not (name := format_asgi_request(request)):
            await self._app(request, receive, send)
            return
        carrier = None
        if self._trust(request) if callable(self._trust) else self._trust:
            carrier = {
                key.decode("latin-1"): value.decode("latin-1") for key, value in request["headers"]
            }
        with resume(carrier), api.scope(name) as scope:

            async def send_and_record_status(message: Message) -> None:
                if message["type"] == "http.response.start":
                    scope.metadata["http.status"] = message["status"]
                await send(message)

            await self._app(request, receive, send_and_record_status)
