"""Instruments httpx and httpx2, which most providers' SDKs use."""

import contextlib
import datetime
import functools
import itertools
import traceback
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from types import ModuleType
from typing import Any

from relay._http import sending
from relay._http.adapter import ClientAdapter, Target
from relay._http.base_exchange import BaseExchange
from relay._http.replies import Reply, iterate_body, iterate_body_async
from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._util.handle import Handle


def install_integration(httpx: ModuleType) -> Iterator[Handle]:
    def wrap_send(is_async: bool, send: AnyFunction) -> AnyFunction:
        def intercept_send(client: Any, request: Any, **options: Any) -> Any:
            url, method = request.url, request.method
            parts = url._uri_reference  # The public properties would double the cost of this check.
            host, port, path = parts.host, parts.port, parts.path or "/"
            base_path = getattr(request, "_relay_base_path", None)  # Set by `sdk_client`.
            is_candidate = base_path or sending.is_candidate_request(method, host, port, path)
            if not is_candidate or _is_application(client._transport_for_url(url).__class__):
                return send(client, request, **options)
            adapter = _HttpxAdapter(httpx, send, is_async, client, request, options)
            target = Target(method, host, port, path, parts.query or "", base_path)
            body = getattr(request, "_content", request.stream)
            coroutine = sending.handle_request(adapter, target, body)
            return coroutine if is_async else sending.run_synchronously(coroutine)

        return intercept_send

    yield patch_attribute(httpx.Client, "send", functools.partial(wrap_send, False))
    yield patch_attribute(httpx.AsyncClient, "send", functools.partial(wrap_send, True))


@functools.lru_cache(64)
def _is_application(transport_type: type) -> bool:
    """Whether the transport calls an ASGI or WSGI application in this process."""
    suffixes = ("ASGITransport", "WSGITransport", "TestClientTransport")
    return any(base.__name__.endswith(suffixes) for base in transport_type.__mro__)


def _find_rejected_response(error: Exception) -> Any:
    """Return the response for which a response hook raised `error`, or None.

    Only httpx's frame has it, and patching a second method would slow every request.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for caller, callee in itertools.pairwise(frames):
        if caller.f_code.co_name == "_send_handling_redirects":
            is_hook = callee.f_code.co_name not in ("_send_single_request", "read", "aread")
            return caller.f_locals.get("response") if is_hook else None
    return None


class _HttpxAdapter(ClientAdapter):
    _is_sent = False
    _hook_error: Exception | None = None

    def __init__(self, httpx: ModuleType, send: AnyFunction, is_async: bool, *call: Any) -> None:
        self._httpx, self._send, self.is_async = httpx, send, is_async
        self._client, self._request, self._options = call

    def get_request_headers(self) -> Any:
        return self._request.headers.raw

    async def send_request(self, body: bytes | None) -> Any:
        request = self._request
        if body is not None:
            headers = [
                header for header in request.headers.raw if header[0].lower() != b"content-length"
            ]
            request = self._httpx.Request(
                "POST", request.url, headers=headers, content=body, extensions=request.extensions
            )
            request.headers.update(self.modified_headers)
        self._is_sent = True
        response = self._send(self._client, request, **self._options)
        return await response if self.is_async else response

    async def send_model_request(self, body: bytes | None) -> Any:
        try:
            return await self.send_request(body)
        except Exception as error:
            has_hooks = self._client.event_hooks["response"]
            if not has_hooks or (response := _find_rejected_response(error)) is None:
                raise
            self._hook_error = error
            return response

    async def _call_function(self, function: AnyFunction, *args: Any) -> Any:
        return await function(*args) if self.is_async else function(*args)

    async def run_request_hooks(self) -> None:
        for hook in self._client.event_hooks["request"]:
            await self._call_function(hook, self._request)

    async def finish_response(self, response: Any) -> Any:
        self._raise_hook_error()
        if not self._is_sent:
            for hook in self._client.event_hooks["response"]:
                await self._call_function(hook, response)
            if not self._options.get("stream"):
                await self._call_function(response.aread if self.is_async else response.read)
        return response

    def _raise_hook_error(self) -> None:
        if self._hook_error:
            try:
                raise self._hook_error
            finally:
                self._hook_error = None  # Its traceback refers to this adapter.

    def attach_exchange(self, response: Any, exchange: BaseExchange) -> None:
        if (content := getattr(response, "_content", None)) is not None:
            exchange.record_response(response.status_code, content)
        else:
            exchange.start_response(response.status_code, response.headers.get("content-encoding"))
            response.stream = _get_stream_type(self._httpx)(response.stream, exchange)
            if self._hook_error:  # httpx has closed the response.
                exchange.end_call()

    async def read_response(self, response: Any) -> tuple[int, bytes]:
        self._raise_hook_error()
        return response.status_code, await response.aread() if self.is_async else response.read()

    def build_response(self, reply: Reply, body_error: Exception | None = None) -> Any:
        content: Any = reply.body
        if body_error:
            content = (iterate_body_async if self.is_async else iterate_body)(reply, body_error)
        response = self._httpx.Response(
            reply.status, headers=reply.headers, content=content, request=self._request
        )
        response.elapsed = datetime.timedelta()
        if not self._is_sent:
            response.headers._relay_is_replayed = True  # Read by `sdk_client`.
        return response

    def build_connection_error(self, message: str, error_type_name: str) -> Exception:
        error_type = getattr(self._httpx, error_type_name, None)
        if not (isinstance(error_type, type) and issubclass(error_type, self._httpx.RequestError)):
            is_timeout = "Timeout" in error_type_name
            error_type = self._httpx.ReadTimeout if is_timeout else self._httpx.ConnectError
        error: Exception = error_type(message, request=self._request)
        return error


class _RecordingStream:
    """Wraps a response's byte stream, and copies each chunk to the exchange."""

    def __init__(self, stream: Any, exchange: BaseExchange) -> None:
        self._stream = stream
        self._exchange = exchange
        self._first_chunk: bytes | None = None
        self._fed_chunk_count = 0
        weakref.finalize(self, exchange.end_call).atexit = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_stream"), name)

    @contextlib.contextmanager
    def _track_read(self) -> Iterator[Callable[[bytes], None]]:
        """Like `track_read`, but skip the chunks that an earlier iteration has fed.

        A second iteration continues a network stream, but restarts an in-memory stream.
        """
        repeat_count: int | None = None

        def feed_new_chunk(chunk: bytes) -> None:
            nonlocal repeat_count
            if repeat_count is None:
                repeat_count = self._fed_chunk_count if chunk == self._first_chunk else 0
                self._first_chunk = self._first_chunk or chunk
            if repeat_count:
                repeat_count -= 1
            else:
                self._fed_chunk_count += 1
                self._exchange.feed_bytes(chunk)

        with self._exchange.track_read():
            yield feed_new_chunk

    def __iter__(self) -> Iterator[bytes]:
        with self._track_read() as feed_bytes:
            for chunk in self._stream:
                feed_bytes(chunk)
                yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            with self._track_read() as feed_bytes:
                async for chunk in chunks:
                    feed_bytes(chunk)
                    yield chunk
        finally:
            if close := getattr(chunks, "aclose", None):
                await close()

    def close(self) -> None:
        self._exchange.end_call()
        self._stream.close()

    async def aclose(self) -> None:
        self._exchange.end_call()
        await self._stream.aclose()


@functools.cache
def _get_stream_type(httpx: ModuleType) -> type[_RecordingStream]:
    return type("Body", (_RecordingStream, httpx.SyncByteStream, httpx.AsyncByteStream), {})
