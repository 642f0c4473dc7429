"""Instruments aiohttp, which aiobotocore and some async SDKs use."""

import asyncio
import contextlib
import functools
import http.client
import inspect
import sys
import weakref
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

lazy from multidict import CIMultiDict, CIMultiDictProxy

from relay._http import sending
from relay._http.adapter import ClientAdapter, Target
from relay._http.base_exchange import BaseExchange
from relay._http.decompression import Decompressor
from relay._http.destinations import find_session_model
from relay._http.replies import Reply
from relay._http.undecoded import start_undecoded_call
from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._scopes.interception import registry
from relay._util.handle import Handle

#: The calls being read, by the id of their `StreamReader`, whose slots allow no new attribute.
_exchanges: dict[int, BaseExchange] = {}


def install_integration(aiohttp: ModuleType) -> Iterator[Handle]:
    def wrap_request(request: AnyFunction) -> AnyFunction:
        async def intercept_request(session: Any, method: str, url: Any, **options: Any) -> Any:
            host, port, path = _split_url(session, url)
            if not sending.is_candidate_request(method.upper(), host, port, path):
                return await request(session, method, url, **options)
            adapter = _AiohttpAdapter(aiohttp, request, session, method, url, options)
            return await sending.handle_request(adapter, adapter.get_target(), adapter.get_body())

        return intercept_request

    yield patch_attribute(aiohttp.ClientSession, "_request", wrap_request)
    yield patch_attribute(aiohttp.ClientSession, "_ws_connect", _wrap_ws_connect)
    yield patch_attribute(aiohttp.ClientWebSocketResponse, "_set_closed", _wrap_set_closed)
    for name, notify in (
        ("feed_data", lambda exchange, data, *_: exchange.feed_bytes(bytes(data))),
        ("feed_eof", lambda exchange: exchange.end_call(is_exhausted=True)),
        ("set_exception", _end_with_reader_error),
    ):
        yield patch_attribute(
            aiohttp.StreamReader, name, functools.partial(_wrap_reader_method, notify)
        )


def _split_url(session: Any, url: Any) -> tuple[str, int | None, str]:
    """Return the host, port and path of a request. yarl caches the URL and these attributes."""
    try:
        url = session._build_url(url)
        return url.raw_host or "", url.explicit_port, url.raw_path
    except ValueError, TypeError:
        return "", None, ""  # aiohttp raises its own error for an invalid URL.


def _wrap_ws_connect(ws_connect: AnyFunction) -> AnyFunction:
    async def start_session(session: Any, url: Any, **options: Any) -> Any:
        host, port, path = _split_url(session, url)
        query = host and session._build_url(url).extend_query(options.get("params")).query_string
        if not (model := find_session_model(host, port, path, query)):
            return await ws_connect(session, url, **options)
        exchange = start_undecoded_call(registry.get_handlers(), model, host, port, path)
        with exchange.end_on_error():
            connection = await ws_connect(session, url, **options)
        connection._relay_session = exchange
        weakref.finalize(connection, exchange.end_call).atexit = False
        return connection

    return start_session


def _wrap_set_closed(set_closed: AnyFunction) -> AnyFunction:
    def end_session(connection: Any) -> Any:
        if exchange := getattr(connection, "_relay_session", None):
            exchange.end_call(connection.exception())
        return set_closed(connection)

    return end_session


def _wrap_reader_method(notify: AnyFunction, method: AnyFunction) -> AnyFunction:
    def notify_and_call(reader: Any, *args: Any, **kwargs: Any) -> Any:
        if exchange := _exchanges.get(id(reader)):
            notify(exchange, *args)
        return method(reader, *args, **kwargs)

    return notify_and_call


def _end_with_reader_error(exchange: BaseExchange, error: BaseException, *_: Any) -> None:
    if str(error) != "Connection closed":
        exchange.end_call(error)
    else:  # The program closed the response, possibly because it stopped waiting for it.
        cause = sys.exception()
        exchange.end_call(
            cause if isinstance(cause, TimeoutError | asyncio.CancelledError) else None
        )


def _discard_exchange(reader_id: int, exchange: BaseExchange) -> None:
    if _exchanges.get(reader_id) is exchange:
        del _exchanges[reader_id]
    exchange.end_call()


class _AiohttpAdapter(ClientAdapter):
    is_async = True

    def __init__(self, aiohttp: ModuleType, request: AnyFunction, *call_arguments: Any) -> None:
        self._aiohttp = aiohttp
        self._request = request
        self._session, self._method, self._url, self._options = call_arguments

    def get_target(self) -> Target:
        url = self._session._build_url(self._url)
        query = url.extend_query(self._options.get("params") or None).raw_query_string
        return Target(self._method.upper(), url.host or "", url.port, url.raw_path, query)

    def get_body(self) -> Any:
        if (value := self._options.get("json")) is not None:
            return self._session.json_serialize(value)
        data = self._options.get("data")
        # aiobotocore passes the body as a file object.
        return getattr(data, "_value", None) or getattr(data, "getvalue", lambda: data)()

    def get_request_headers(self) -> Any:
        return self._session._prepare_headers(self._options.get("headers")).items()

    async def send_request(self, body: bytes | None) -> Any:
        options = self._options
        if body is not None:
            headers = self._session._prepare_headers(options.get("headers"))
            headers.popall("content-length", None)
            headers.update(self.modified_headers)
            headers.setdefault("content-type", "application/json")
            options = options | {"data": body, "json": None, "headers": headers}
        return await self._request(self._session, self._method, self._url, **options)

    async def send_model_request(self, body: bytes | None) -> Any:
        options, self._options = self._options, self._options | {"raise_for_status": False}
        try:
            return await self.send_request(body)
        finally:
            self._options = options

    async def finish_response(self, response: Any) -> Any:
        if (check_status := self._options.get("raise_for_status")) is None:
            check_status = self._session.raise_for_status
        if callable(check_status):
            await check_status(response)
        elif check_status:
            response.raise_for_status()
        return response

    def attach_exchange(self, response: Any, exchange: BaseExchange) -> None:
        exchange.start_response(response.status, self._get_encoding(response))
        reader = response.content
        for chunk in getattr(reader, "_buffer", ()):
            exchange.feed_bytes(bytes(chunk))
        if reader.is_eof() or reader.exception():
            exchange.end_call(reader.exception(), is_exhausted=reader.is_eof())
        else:
            _exchanges[id(reader)] = exchange
            weakref.finalize(response, _discard_exchange, id(reader), exchange).atexit = False

    async def read_response(self, response: Any) -> tuple[int, bytes]:
        decompressor = Decompressor(self._get_encoding(response))
        return response.status, decompressor.decompress_chunk(await response.read())

    def _get_encoding(self, response: Any) -> str | None:
        auto_decompress = self._options.get("auto_decompress")
        is_decompressed = (
            self._session.auto_decompress if auto_decompress is None else auto_decompress
        )
        return None if is_decompressed else response.headers.get("content-encoding")

    def build_response(self, reply: Reply, body_error: Exception | None = None) -> Any:
        aiohttp, loop = self._aiohttp, asyncio.get_running_loop()
        url = self._session._build_url(self._url)
        headers = CIMultiDictProxy(CIMultiDict(reply.headers))
        arguments = {
            "request_info": aiohttp.RequestInfo(url, self._method, headers, url),
            "traces": [],
            "loop": loop,
            "session": self._session,
            "stream_writer": SimpleNamespace(output_size=0),
        }
        # The constructor's parameters differ between aiohttp releases.
        parameter_names = list(inspect.signature(aiohttp.ClientResponse).parameters)[2:]
        response = aiohttp.ClientResponse(
            self._method, url, **{name: arguments.get(name) for name in parameter_names}
        )
        response.status, response.reason = reply.status, http.client.responses.get(reply.status, "")
        response._headers = headers
        response._raw_headers = tuple(
            (name.encode(), value.encode()) for name, value in reply.headers.items()
        )
        response.content = aiohttp.StreamReader(_NullProtocol(), len(reply.body) + 1, loop=loop)
        response.content.feed_data(reply.body)
        if body_error and (failure := reply.failure):
            # A reader with an exception discards its buffer, so raise once that has been read.
            is_timeout = isinstance(body_error, TimeoutError)
            error = body_error if is_timeout else aiohttp.ClientPayloadError(failure.message)
            _fail_when_drained(weakref.ref(response), error, failure.cancellation_timeout)
        else:
            response.content.feed_eof()
        return response

    def build_connection_error(self, message: str, error_type_name: str) -> Exception:
        error_type = getattr(self._aiohttp, error_type_name, None)
        error: Exception = self._aiohttp.ClientConnectionError(message)
        if error_type is self._aiohttp.ClientConnectorError:
            url = self._session._build_url(self._url)
            key = SimpleNamespace(host=url.host, port=url.port, ssl=True, is_ssl=False)
            error = error_type(key, OSError(None, message))
        elif error_type_name.startswith(("Server", "Socket", "ConnectionTimeout", "ClientOS")):
            with contextlib.suppress(TypeError):
                error = error_type(message)  # type: ignore[misc]
        elif "Timeout" in error_type_name:
            error = TimeoutError(message)
        return error


def _fail_when_drained(reference: weakref.ref[Any], error: Exception, delay: float) -> None:
    """Make a response's body raise `error`, `delay` seconds after it is waiting for more data."""
    if (response := reference()) is None or response.content.exception():
        return
    loop, reader = asyncio.get_running_loop(), response.content
    if reader._waiter:
        loop.call_later(delay, reader.set_exception, error)
    else:
        loop.call_later(0.005, _fail_when_drained, reference, error, delay)


class _NullProtocol:
    _reading_paused = False

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None
