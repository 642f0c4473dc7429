"""Replays the Responses API over a WebSocket. It connects only for a call that must go live."""

import contextlib
import functools
import queue
from collections import deque
from collections.abc import AsyncIterator, Iterator
from types import ModuleType
from typing import Any, Self
lazy import asyncio

from websockets.exceptions import ConnectionClosed, ConnectionClosedError, ConnectionClosedOK
from websockets.frames import Close
from websockets.protocol import State
from websockets.uri import parse_uri

from relay._http.bodies import parse_json
from relay._http.sending import run_synchronously
from relay._http.websocket_calls import (
    ABNORMAL_CLOSURE,
    NORMAL_CLOSURE,
    TERMINAL_EVENT_TYPES,
    Closure,
    record_answer,
    start_call,
)
from relay._instrumentation.clients.websocket_client import track_call
from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._scopes.interception import raise_if_replaying, registry
from relay._util.dicts import ensure_dict
from relay._util.handle import Handle

# In the queue of messages, this represents the events of one call that was sent to the provider.
_LIVE_RESPONSE = sentinel("_LIVE_RESPONSE")


def install_integration(client: ModuleType) -> Iterator[Handle]:
    is_async = "asyncio" in client.__name__
    connector_type = getattr(client, "connect" if is_async else "reconnect", None)
    # In an earlier release of websockets, the replay blocks the connection instead.
    if hasattr(connector_type, "connect"):
        yield patch_attribute(connector_type, "connect", functools.partial(_wrap_connect, is_async))


def _wrap_connect(is_async: bool, connect: AnyFunction) -> AnyFunction:
    def connect_unless_replaying(connector: Any) -> Any:
        uri = parse_uri(connector.uri)
        if not (registry.get_replay() and uri.path.endswith("/responses")):
            return connect(connector)
        connection_type = _AsyncConnection if is_async else _SyncConnection
        connection = connection_type(uri, functools.partial(connect, connector))
        return asyncio.sleep(0, connection) if is_async else connection

    return connect_unless_replaying


class _ReplayedConnection:
    """Replaces a ``ClientConnection``. The coroutines of a sync connection never suspend."""

    _is_async = False

    def __init__(self, uri: Any, connect: AnyFunction) -> None:
        self._uri, self._connect = uri, connect
        self._notifications: Any = asyncio.Queue() if self._is_async else queue.Queue()
        self._live_connection: Any = None
        self._messages: deque[Any] = deque()
        self._close_error: ConnectionClosed | None = None
        self.state = State.OPEN

    async def _call_function(self, function: AnyFunction, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return await result if self._is_async else result

    async def _send_message(self, message: Any, **options: Any) -> None:
        if self._close_error:
            raise self._close_error
        data = message.encode() if isinstance(message, str) else message
        uri, call = self._uri, None
        if isinstance(data, bytes):
            call = start_call(uri.host, uri.port, uri.path, data, can_answer=True)
        if call and call.interception and call.interception.is_answered:
            messages, closure = record_answer(call, call.interception, _build_close_error)
            self._messages += [*messages, _build_close_error(closure)] if closure else messages
        elif call:
            with call.exchange.end_on_error():
                connection = await self._get_live_connection()
            track_call(connection.protocol, call)
            await self._call_function(connection.send, call.message.decode())
            self._messages.append(_LIVE_RESPONSE)
        else:
            raise_if_replaying(registry.get_handlers(), self._uri.path)
            await self._call_function((await self._get_live_connection()).send, message, **options)
        self._notifications.put_nowait(None)

    async def _get_live_connection(self) -> Any:
        if not self._live_connection:
            self._live_connection = connection = await self._call_function(self._connect)
            connection.protocol._relay_is_forwarded, connection.pending_legacy_warning = True, False
        return self._live_connection

    async def _receive_message(self, decode: bool | None, **options: Any) -> str | bytes:
        while not self._messages:
            if self._close_error:
                raise self._close_error
            try:
                await self._call_function(self._notifications.get, **options)
            except queue.Empty:
                raise TimeoutError(f"timed out in {options['timeout']:.1f}s") from None
        if self._messages[0] is _LIVE_RESPONSE:
            message = await self._call_function(self._live_connection.recv, decode=False, **options)
            if ensure_dict(parse_json(message)).get("type") in TERMINAL_EVENT_TYPES:
                self._messages.popleft()
        elif isinstance(message := self._messages.popleft(), ConnectionClosed):
            self._close_error, self.state = message, State.CLOSED
            raise message
        text: bytes = message
        return text if decode is False else text.decode()

    async def _close_connection(self, code: int, reason: str) -> None:
        close, self.state = Close(code, reason), State.CLOSED
        self._close_error = self._close_error or ConnectionClosedOK(close, close, False)
        self._notifications.put_nowait(None)
        if self._live_connection:
            await self._call_function(self._live_connection.close, code, reason)


def _build_close_error(closure: Closure) -> ConnectionClosed:
    if closure.code == ABNORMAL_CLOSURE:
        return ConnectionClosedError(None, None)
    error_type = ConnectionClosedOK if closure.code == NORMAL_CLOSURE else ConnectionClosedError
    return error_type(Close(*closure), Close(*closure), True)


class _SyncConnection(_ReplayedConnection):
    def send(self, message: Any, **options: Any) -> None:
        run_synchronously(self._send_message(message, **options))

    def recv(self, timeout: float | None = None, decode: bool | None = None) -> Any:
        return run_synchronously(self._receive_message(decode, timeout=timeout))

    def close(self, code: int = 1000, reason: str = "") -> None:
        run_synchronously(self._close_connection(code, reason))

    def __iter__(self) -> Iterator[Any]:
        with contextlib.suppress(ConnectionClosedOK):
            while True:
                yield self.recv()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class _AsyncConnection(_ReplayedConnection):
    _is_async = True

    async def send(self, message: Any, **options: Any) -> None:
        await self._send_message(message, **options)

    async def recv(self, decode: bool | None = None) -> Any:
        return await self._receive_message(decode)

    async def close(self, code: int = 1000, reason: str = "") -> None:
        await self._close_connection(code, reason)

    async def __aiter__(self) -> AsyncIterator[Any]:
        with contextlib.suppress(ConnectionClosedOK):
            while True:
                yield await self.recv()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
