"""Instruments urllib3, which requests and boto3 use."""

import http.client
import io
import re
import traceback
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from relay._http import sending
from relay._http.adapter import ClientAdapter, Target
from relay._http.base_exchange import BaseExchange
from relay._http.replies import Reply
from relay._instrumentation.clients.stdlib_responses import build_stdlib_response
from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._util.handle import Handle

# The functions above a connection pool that follow redirects, and the variable that enables that.
_REDIRECT_VARIABLES = {"Session.send": "allow_redirects", "PoolManager.urlopen": "redirect"}
_search_cause = re.compile(r"\(Caused by (\w+)").search


def install_integration(urllib3: ModuleType) -> Iterator[Handle]:
    def wrap_urlopen(urlopen: AnyFunction) -> AnyFunction:
        def intercept_urlopen(
            pool: Any, method: str, url: str, body: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            path, _, query = url.partition("?")
            host, port = pool.host, pool.port
            if path[:1] != "/":  # A proxy gets an absolute URL.
                _, _, host, port, path, _, _ = urllib3.util.parse_url(url)
                host, path = host or pool.host, path or "/"
            if not sending.is_candidate_request(method.upper(), host, port, path):
                return urlopen(pool, method, url, body, *args, **kwargs)
            adapter = _Urllib3Adapter(urllib3, urlopen, pool, method, url, body, args, kwargs)
            target = Target(method.upper(), host, port, path, query)
            return sending.run_synchronously(sending.handle_request(adapter, target, body))

        return intercept_urlopen

    yield patch_attribute(urllib3.HTTPConnectionPool, "urlopen", wrap_urlopen)
    # Every read method passes the still-compressed body through one of these two.
    yield patch_attribute(urllib3.HTTPResponse, "_raw_read", _wrap_raw_read)
    yield patch_attribute(urllib3.HTTPResponse, "_handle_chunk", _wrap_handle_chunk)
    yield patch_attribute(urllib3.HTTPResponse, "read_chunked", _wrap_read_chunked)
    yield patch_attribute(urllib3.HTTPResponse, "close", _wrap_close)


class _Urllib3Adapter(ClientAdapter):
    def __init__(self, urllib3: ModuleType, urlopen: AnyFunction, *call_arguments: Any) -> None:
        self._urllib3 = urllib3
        self._urlopen = urlopen
        self._pool, self._method, self._url, self._body, self._args, self._kwargs = call_arguments
        self._is_preloaded = self._kwargs.get("preload_content", True)

    def get_request_headers(self) -> Any:
        headers = self._args[0] if self._args else self._kwargs.get("headers")
        return (headers or self._pool.headers).items()

    async def send_request(self, body: bytes | None) -> Any:
        args, kwargs = self._args, self._kwargs
        if body is not None:
            headers = self._urllib3.HTTPHeaderDict(self.get_request_headers())
            headers.discard("content-length")
            headers.update(self.modified_headers)
            args, kwargs = (
                ((headers, *args[1:]), kwargs) if args else ((), kwargs | {"headers": headers})
            )
        return self._urlopen(
            self._pool, self._method, self._url, body or self._body, *args, **kwargs
        )

    def will_follow_redirect(self, response: Any) -> bool:
        # Only the pool's callers have this setting, and patching them would slow every request.
        return bool(response.get_redirect_location()) and any(
            frame.f_locals.get(_REDIRECT_VARIABLES.get(frame.f_code.co_qualname, ""))
            for frame, _ in traceback.walk_stack(None)
        )

    def attach_exchange(self, response: Any, exchange: BaseExchange) -> None:
        if self._is_preloaded:
            encoding = None if response.decode_content else response.headers.get("content-encoding")
            exchange.record_response(response.status, response.data or b"", encoding)
        else:
            exchange.start_response(response.status, response.headers.get("content-encoding"))
            response._relay_exchange = exchange
            weakref.finalize(response, exchange.end_call).atexit = False

    async def read_response(self, response: Any) -> tuple[int, bytes]:
        body = response.data if self._is_preloaded else response.read(decode_content=True)
        return response.status, body

    def build_response(self, reply: Reply, body_error: Exception | None = None) -> Any:
        # Parsing the headers again is a tenth of a replay's cost, and only a failure needs it.
        response = build_stdlib_response(reply) if reply.failure else None
        return self._urllib3.HTTPResponse(
            response or io.BytesIO(reply.body),
            reply.headers,
            reply.status,
            reason=http.client.responses.get(reply.status, ""),
            preload_content=self._is_preloaded,
            original_response=response,
            request_url=self._url,
        )

    def build_connection_error(self, message: str, error_type_name: str) -> Exception:
        exceptions = self._urllib3.exceptions
        error: Exception = exceptions.ProtocolError(message)
        if error_type_name == "MaxRetryError":  # requests selects its exception by the cause.
            cause = _search_cause(message)
            reason = self.build_connection_error(message, cause[1] if cause else "")
            error = exceptions.MaxRetryError(self._pool, self._url, reason)
        elif error_type_name in ("NewConnectionError", "NameResolutionError"):
            error = exceptions.NewConnectionError(self._pool, message)
        elif error_type_name == "ProxyError":
            error = exceptions.ProxyError(message, OSError(message))
        elif error_type_name in ("ConnectTimeoutError", "SSLError", "ResponseError"):
            error = getattr(exceptions, error_type_name)(message)
        elif "Timeout" in error_type_name:
            error = exceptions.ReadTimeoutError(self._pool, self._url, message)
        return error


def _wrap_raw_read(read: AnyFunction) -> AnyFunction:
    def read_and_feed(response: Any, *args: Any, **kwargs: Any) -> Any:
        if not (exchange := getattr(response, "_relay_exchange", None)):
            return read(response, *args, **kwargs)
        try:
            chunk = read(response, *args, **kwargs)
        except BaseException as error:
            exchange.end_call(error)
            raise
        exchange.feed_bytes(chunk or b"")
        if response.isclosed():
            exchange.end_call(is_exhausted=True)
        return chunk

    return read_and_feed


def _wrap_handle_chunk(read: AnyFunction) -> AnyFunction:
    def read_and_feed(response: Any, *args: Any) -> Any:
        chunk = read(response, *args)
        if exchange := getattr(response, "_relay_exchange", None):
            exchange.feed_bytes(chunk)
        return chunk

    return read_and_feed


def _wrap_read_chunked(read_chunked: AnyFunction) -> AnyFunction:
    def track_chunks(response: Any, chunks: Iterator[bytes]) -> Iterator[bytes]:
        exchange, response._relay_is_reading = response._relay_exchange, True
        try:
            with exchange.track_read():
                for chunk in chunks:
                    response._relay_is_reading = False
                    yield chunk
                    response._relay_is_reading = True
        finally:
            response._relay_is_reading = False

    def read_and_end(response: Any, *args: Any, **kwargs: Any) -> Any:
        chunks = read_chunked(response, *args, **kwargs)
        return track_chunks(response, chunks) if hasattr(response, "_relay_exchange") else chunks

    return read_and_end


def _wrap_close(close: AnyFunction) -> AnyFunction:
    def end_and_close(response: Any) -> Any:
        # A close during a read comes from urllib3, and the read is about to raise the cause.
        is_reading = getattr(response, "_relay_is_reading", False)
        if not is_reading and (exchange := getattr(response, "_relay_exchange", None)):
            exchange.end_call()
        return close(response)

    return end_and_close
