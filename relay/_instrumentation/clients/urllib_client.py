"""Instruments the standard library's ``urllib.request``."""

import builtins
import functools
import http.client
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from urllib.error import URLError
from urllib.parse import urlsplit

from relay._http import sending
from relay._http.adapter import ClientAdapter, Target
from relay._http.base_exchange import BaseExchange
from relay._http.replies import Reply
from relay._instrumentation.clients.stdlib_responses import build_stdlib_response
from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._util.handle import Handle


def install_integration(urllib_request: ModuleType) -> Iterator[Handle]:
    def wrap_do_open(do_open: AnyFunction) -> AnyFunction:
        def intercept_do_open(handler: Any, http_class: Any, req: Any, **options: Any) -> Any:
            method, (host, port, path, query) = req.get_method(), _split_url(req.full_url)
            if not sending.is_candidate_request(method, host, port, path):
                return do_open(handler, http_class, req, **options)
            adapter = _UrllibAdapter(req, lambda: do_open(handler, http_class, req, **options))
            target = Target(method, host, port, path, query)
            return sending.run_synchronously(sending.handle_request(adapter, target, req.data))

        return intercept_do_open

    yield patch_attribute(urllib_request.AbstractHTTPHandler, "do_open", wrap_do_open)


def _split_url(text: str) -> tuple[str, int | None, str, str]:
    url = urlsplit(text)
    return *_split_authority(url.netloc), url.path, url.query


@functools.lru_cache(256)
def _split_authority(authority: str) -> tuple[str, int | None]:
    try:
        url = urlsplit(f"//{authority}")
        return url.hostname or "", url.port
    except ValueError:
        return "", None  # urllib raises its own error for an invalid port.


class _UrllibAdapter(ClientAdapter):
    def __init__(self, request: Any, send_original: Callable[[], Any]) -> None:
        self._request = request
        self._send_original = send_original

    def get_request_headers(self) -> Any:
        return self._request.header_items()

    async def send_request(self, body: bytes | None) -> Any:
        if body is None:
            return self._send_original()
        # The program owns the request object and may send it again, so restore it afterwards.
        request, original_body = self._request, self._request.data
        original_headers = dict(request.unredirected_hdrs)
        request.data = body
        for name, value in {"Content-length": str(len(body)), **self.modified_headers}.items():
            request.add_unredirected_header(name, value)
        try:
            return self._send_original()
        finally:
            request.data, request.unredirected_hdrs = original_body, original_headers

    def will_follow_redirect(self, response: Any) -> bool:
        return response.status in (301, 302, 303)  # urllib raises for other redirects of a POST.

    def attach_exchange(self, response: Any, exchange: BaseExchange) -> None:
        exchange.start_response(response.status, response.headers.get("content-encoding"))
        response.__class__ = _create_recording_subclass(response.__class__)
        response.relay_exchange = exchange
        weakref.finalize(response, exchange.end_call).atexit = False

    async def read_response(self, response: Any) -> tuple[int, bytes]:
        return response.status, response.read()

    def build_response(self, reply: Reply, body_error: Exception | None = None) -> Any:
        response = build_stdlib_response(reply)
        response.url, response.msg = self._request.full_url, response.reason
        return response

    def build_connection_error(self, message: str, error_type_name: str) -> Exception:
        # urllib wraps only the errors of sending a request in `URLError`.
        error_type = getattr(http.client, error_type_name, getattr(builtins, error_type_name, None))
        if isinstance(error_type, type) and issubclass(error_type, OSError):
            return error_type(message)
        reason = message.removeprefix("<urlopen error ").removesuffix(">")
        return TimeoutError(message) if "Timeout" in error_type_name else URLError(reason)


def _wrap_read(read: AnyFunction) -> AnyFunction:
    def read_and_feed(response: Any, *args: Any, **kwargs: Any) -> Any:
        exchange = response.relay_exchange
        if exchange is None:  # A nested call: one read method is calling another.
            return read(response, *args, **kwargs)
        response.relay_exchange = None
        try:
            result = read(response, *args, **kwargs)
        except BaseException as error:
            if isinstance(error, http.client.IncompleteRead):
                exchange.feed_bytes(error.partial)
            exchange.end_call(error)
            raise
        finally:
            response.relay_exchange = exchange
        # `readinto` returns the number of bytes that it wrote into its argument.
        exchange.feed_bytes(bytes(memoryview(args[0])[:result]) if type(result) is int else result)
        if response.isclosed() or response.length == 0:
            exchange.end_call(is_exhausted=True)
        return result

    return read_and_feed


@functools.cache
def _create_recording_subclass(response_type: Any) -> type:
    """Return a subclass of `response_type` that copies the body to the exchange as it is read."""

    def end_and_close(response: Any) -> None:
        if response.relay_exchange:
            response.relay_exchange.end_call()
        response_type.close(response)

    read_method_names = ("read", "read1", "readinto", "readline")
    methods = {name: _wrap_read(getattr(response_type, name)) for name in read_method_names}
    namespace = {**methods, "close": end_and_close, "__module__": response_type.__module__}
    return type(response_type.__name__, (response_type,), namespace)
