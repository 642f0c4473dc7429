"""Instruments DSPy's vendored, socket-based HTTP client."""

import dataclasses
from collections.abc import AsyncIterator, Iterator
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from relay._http import sending
from relay._http.adapter import ClientAdapter, Target
from relay._http.base_exchange import BaseExchange
from relay._http.replies import Reply, iterate_body, iterate_body_async
from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._util.handle import Handle


def install_integration(transports: ModuleType) -> Iterator[Handle]:
    def wrap_stream(is_async: bool, stream: AnyFunction) -> AnyFunction:
        def intercept_stream(transport: Any, request: Any) -> Any:
            url = urlsplit(request.url)
            target = Target(request.method, url.hostname or "", url.port, url.path, url.query)
            if not sending.is_candidate_request(*target[:4]):
                return stream(transport, request)
            adapter = _DspyAdapter(transports, partial(stream, transport), request, is_async)
            coroutine = sending.handle_request(adapter, target, request.body)
            return coroutine if is_async else sending.run_synchronously(coroutine)

        return intercept_stream

    yield patch_attribute(transports.StdlibTransport, "stream", partial(wrap_stream, False))
    yield patch_attribute(transports.StdlibAsyncTransport, "_do_stream", partial(wrap_stream, True))


class _DspyAdapter(ClientAdapter):
    def __init__(
        self, transports: ModuleType, send_original: AnyFunction, request: Any, is_async: bool
    ) -> None:
        self._transports = transports
        self._send_original = send_original
        self._request = request
        self.is_async = is_async

    def get_request_headers(self) -> Any:
        return self._request.headers

    async def send_request(self, body: bytes | None) -> Any:
        request = self._request
        if body is not None:
            names = {name.lower() for name in self.modified_headers}
            headers = [header for header in request.headers if header[0].lower() not in names]
            headers += self.modified_headers.items()
            request = dataclasses.replace(request, body=body, headers=headers)
        return await self._send_original(request) if self.is_async else self._send_original(request)

    def get_response_headers(self, response: Any) -> dict[str, str]:
        return {name.lower(): value for name, value in reversed(response.headers)}

    def attach_exchange(self, response: Any, exchange: BaseExchange) -> None:
        exchange.start_response(response.status, None)  # Its chunks are already decompressed.
        release = response._release

        def end_and_release(is_consumed: bool) -> Any:
            exchange.end_call()
            return release(is_consumed)

        tee_chunks = _tee_chunks_async if self.is_async else _tee_chunks
        response._chunks = tee_chunks(response._chunks, exchange)
        response._release = end_and_release

    async def read_response(self, response: Any) -> tuple[int, bytes]:
        return response.status, await response.read() if self.is_async else response.read()

    def build_response(self, reply: Reply, body_error: Exception | None = None) -> Any:
        async def release_nothing(is_consumed: bool) -> None:
            pass

        response_fields = {"status": reply.status, "reason": "", "http_version": "HTTP/1.1"}
        response_fields["headers"] = list(reply.headers.items())
        if self.is_async:
            return self._transports.AsyncTransportResponse(
                **response_fields,
                chunks=iterate_body_async(reply, body_error),
                release=release_nothing,
            )
        return self._transports.TransportResponse(
            **response_fields, chunks=iterate_body(reply, body_error), release=bool
        )


def _tee_chunks(chunks: Iterator[bytes], exchange: BaseExchange) -> Iterator[bytes]:
    with exchange.track_read() as feed_bytes:
        for chunk in chunks:
            feed_bytes(chunk)
            yield chunk


async def _tee_chunks_async(
    chunks: AsyncIterator[bytes], exchange: BaseExchange
) -> AsyncIterator[bytes]:
    with exchange.track_read() as feed_bytes:
        async for chunk in chunks:
            feed_bytes(chunk)
            yield chunk
