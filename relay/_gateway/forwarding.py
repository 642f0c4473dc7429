"""Passes one HTTP request through `handle_request`, and writes its response to the client."""

import asyncio
import contextlib
import http
import time
from collections.abc import Iterable

from relay._atof.constants import UNDECODED
from relay._bus.recording_context import get_limiters
from relay._bus.reporting import report_bug
from relay._gateway.clients import is_catalog_refresh, tag_request
from relay._gateway.connection import (
    Connection,
    Head,
    Headers,
    RemoteProtocolError,
    encode_head,
    frame_chunks,
)
from relay._gateway.errors import ConnectError, GatewayError
from relay._gateway.routing import Destination, Router
from relay._gateway.upstreams import read_response_head
from relay._http.adapter import ClientAdapter
from relay._http.base_exchange import BaseExchange
from relay._http.decompression import Decompressor
from relay._http.exchange import report_unrecorded_call
from relay._http.queries import CATALOG_ENDPOINT, handle_query
from relay._http.replies import Reply, wait_for_response_barrier
from relay._http.sending import handle_request
from relay._redaction.known_secrets import known_secrets
from relay._scopes.interception import CallHandlers
from relay._scopes.model_call import request_time
from relay._util.platform import yield_processor

#: The limit on a request's body, and on a WebSocket message.
MAX_BODY_BYTES = 128 << 20
_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
# A shorter key is a placeholder such as "lm-studio", which may also be ordinary text.
_MIN_CREDENTIAL_LENGTH = 20
# How long a replay waits for the client to close a response that it closed in the recording.
_CLOSE_TIMEOUT = 5.0
# Recording waits this long after a request, so that it does not delay a prompt response.
_RECORDING_DELAY = 0.005


def check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise GatewayError(413, f"the request's body exceeds the limit of {MAX_BODY_BYTES} bytes")


def write_reply(client: Connection, request: Head, reply: Reply) -> None:
    headers = [(name.encode(), value.encode()) for name, value in reply.headers.items()]
    if not (reply.headers.keys() & {"content-length", "transfer-encoding"}):
        headers.append((b"content-length", b"%d" % len(reply.body)))
    if not request.is_keep_alive:
        headers.append((b"connection", b"close"))
    reason = http.HTTPStatus(reply.status).phrase if reply.status in http.HTTPStatus else ""
    head = encode_head(f"HTTP/1.1 {reply.status} {reason}".encode(), headers)
    body = [reply.body] if reply.body and request.method != b"HEAD" else []
    is_chunked = "transfer-encoding" in reply.headers  # Only an interrupted reply has it.
    client.write_chunks([head, *(frame_chunks(body) if is_chunked else body)])


def _decompress_body(body: bytes, encoding: str) -> bytes:
    """Return the decoded `body`, or `body` if it is corrupt, too large, or in an unknown format."""
    with contextlib.suppress(Exception):  # Each library has its own error for corrupt data.
        return Decompressor(encoding, MAX_BODY_BYTES, max_ratio=0).decompress_chunk(body) or body
    return body


class ForwardedRequest(ClientAdapter):
    """One request of a client. Its response is the upstream's `Head`, or a `Reply`.

    If no intercept, replay or budget can block or change the request, it is forwarded first.
    `handle_request` then runs while the upstream works, and sees what has happened so far.
    """

    is_async = True

    def __init__(
        self, client: Connection, request: Head, router: Router, destination: Destination
    ) -> None:
        self._client, self._request = client, request
        self._router, self._destination = router, destination
        self._upstream, self._target = destination
        self._handlers = super().get_handlers()
        self._body: list[bytes] = []
        #: The connection to the upstream, from the request until the end of the response.
        self.connection: Connection | None = None
        self._response: Head | None = None
        #: A connection failure or a cancellation from before the call was recorded.
        self._early_error: BaseException | None = None
        self._exchange: BaseExchange | None = None
        #: The part of the response that the client has received, and the exchange has not.
        self._unrecorded_chunks: list[bytes] = []
        self._is_recording_started = False
        self._is_head_written = self._is_chunked = self._is_complete = False

    async def serve_request(self) -> None:
        """Answer the client. An exception means that nothing has been written to it."""
        handlers = self._handlers
        is_controlled = any(handlers) or bool(get_limiters())
        try:
            await self._read_body(is_forwarded=not is_controlled)
            if not is_controlled:
                request_time.set(time.perf_counter_ns())
                await self._forward_early()
            elif (
                handlers.blocked_addresses is not None
                and self._target.method == "HEAD"
                and self._target.sdk_base_path
            ):
                # Clients probe the base URL to open a connection early. That is not a miss.
                write_reply(self._client, self._request, Reply(200, {}, b""))
                return
            self._register_credentials()
            with tag_request(self._request.headers):
                try:
                    if is_catalog_refresh(self._target):
                        response = await handle_query(self, CATALOG_ENDPOINT, self._decode_body())
                    else:
                        response = await handle_request(self, self._target, self._decode_body())
                except Exception as error:
                    # An intercept or a replay has either raised it, or not seen the request.
                    if any(handlers) or isinstance(error, ConnectError | RemoteProtocolError):
                        raise
                    if self._response:
                        report_bug("recording a gateway response", error)
                    else:
                        path = self._target.path
                        report_unrecorded_call(error, path, {UNDECODED: path})
                    response = await self.send_request(None)
                await wait_for_response_barrier()
                await self.write_response(response)
        except RemoteProtocolError:
            self._client.close()
        except Exception as error:
            if not self._is_head_written:
                raise
            report_bug("forwarding a gateway response", error)
            self._client.close()
        finally:
            self.close_connection()
            self._early_error = None  # Its traceback refers to this object.

    async def _read_body(self, *, is_forwarded: bool) -> None:
        client, headers = self._client, self._request.headers
        check_body_size(length := int(headers.get("content-length", 0)))
        if headers.get("expect", "").lower() == "100-continue":
            client.write_chunks([b"HTTP/1.1 100 Continue\r\n\r\n"])
        self._body, is_complete = client.take_chunks()
        if is_forwarded and length:  # Without a length, the limit is checked before forwarding.
            try:
                await self._write_request(None, length)
            except ConnectError as error:
                self._early_error = error
        byte_count = sum(map(len, self._body))
        while not is_complete:
            chunks, is_complete = await client.read_chunks()
            if self.connection:
                self.connection.write_chunks(chunks)
            self._body += chunks
            check_body_size(byte_count := byte_count + sum(map(len, chunks)))
        self._request.is_body_read = True

    async def _forward_early(self) -> None:
        """Forward the request, and as much of the response as arrives in `_RECORDING_DELAY`."""
        try:
            if not (self.connection or self._early_error):
                await self._write_request(None)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RECORDING_DELAY):
                    response = await self.send_request(None)
                    if self.will_follow_redirect(response):
                        return  # The call must have started before the client continues it.
                    await self._stream_response(response)
                    yield_processor()  # The kernel may have queued the client behind this thread.
        except (ConnectError, RemoteProtocolError, asyncio.CancelledError) as error:
            self._early_error = error

    def _register_credentials(self) -> None:
        """Redact the client's key wherever it is repeated. It may not be in this environment."""
        for name in _CREDENTIAL_HEADERS:
            key = self._request.headers.get(name, "").rpartition(" ")[2]
            if len(key) >= _MIN_CREDENTIAL_LENGTH:
                known_secrets.add_secret(key.encode("latin-1"))

    def _decode_body(self) -> bytes:
        self._body = [body := b"".join(self._body)]
        encoding = self._request.headers.get("content-encoding")
        return _decompress_body(body, encoding) if encoding else body

    def close_connection(self) -> None:
        if self.connection:
            self.connection.transport.abort()
            self.connection = None

    async def _write_request(self, modified_body: bytes | None, length: int = 0) -> Connection:
        """Send the request. `length` is that of a body of which only a part has been read."""
        request, body = self._request, self._body
        excluded_names = [b"host", b"content-length", b"expect", *self._upstream.excluded_names]
        added_headers = []
        if modified_body is not None:
            body = [modified_body]
            added_headers = [(n.encode(), v.encode()) for n, v in self.modified_headers.items()]
            excluded_names += [b"content-encoding", *(name.lower() for name, _ in added_headers)]
        if request.is_upgrade:
            # The gateway reads the frames of some connections, so they must not be compressed.
            excluded_names.append(b"sec-websocket-extensions")
            added_headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
        elif "content-length" in request.headers or "transfer-encoding" in request.headers:
            added_headers.append((b"Content-Length", b"%d" % (length or sum(map(len, body)))))
        headers = request.select_headers(*excluded_names) + added_headers
        self.connection = await self._upstream.send_request(self._target, headers, body)
        return self.connection

    async def write_response(self, response: Head | Reply) -> None:
        client = self._client
        if self._is_head_written and self._response:
            response = self._response
        if isinstance(response, Reply):
            write_reply(client, self._request, response)
            if failure := response.failure:
                timeout = 0 if failure.error_type_name else _CLOSE_TIMEOUT
                await asyncio.sleep(failure.cancellation_timeout or timeout)
                client.close()
            return
        self._body, self._is_recording_started = [], True
        try:
            self._record_chunks([])
            if self._early_error and not self._is_complete:
                raise self._early_error
            await self._stream_response(response)
            self._end_exchange(is_exhausted=True)
        except RemoteProtocolError as error:
            if self._request.version == "1.0":  # Without chunks, a close is the end of the body.
                client.reset()
            client.close()
            self._end_exchange(error)
        finally:
            self._end_exchange()

    async def _stream_response(self, response: Head) -> None:
        """Write the rest of the response to the client. It can be cancelled and called again."""
        while not self._is_complete and (connection := self.connection):
            has_body = self._request.method != b"HEAD" and response.status not in (204, 304)
            if self._is_head_written:
                await self._client.drain_output()
                output = []
                chunks, self._is_complete = await connection.read_chunks()
            else:
                output, self._is_head_written = [self._encode_head(response, has_body)], True
                chunks, self._is_complete = connection.take_chunks() if has_body else ([], True)
            output += frame_chunks(chunks) if self._is_chunked else chunks
            if self._is_chunked and self._is_complete:
                output.append(b"0\r\n\r\n")
            self._client.write_chunks(output)
            if self._is_complete and has_body and response.is_keep_alive:
                self._upstream.release_connection(connection)
                self.connection = None
            self._record_chunks(chunks)

    def _encode_head(self, response: Head, has_body: bool) -> bytes:
        headers = self._select_response_headers(response)
        has_length = not has_body or "content-length" in response.headers
        self._is_chunked = not has_length and self._request.version != "1.0"
        if self._is_chunked:
            headers.append((b"Transfer-Encoding", b"chunked"))
        if not self._request.is_keep_alive:
            headers.append((b"Connection", b"close"))
        return encode_head(b"HTTP/1.1 %d %b" % (response.status, response.reason), headers)

    def _select_response_headers(self, response: Head) -> Headers:
        """Return the headers for the client, which follows a redirect through the gateway."""
        if not (destination := self._router.resolve_redirect(self._destination, response)):
            return response.select_headers()
        location = self._router.add_redirect(destination, response).encode()
        return [*response.select_headers(b"location"), (b"Location", location)]

    def _record_chunks(self, chunks: list[bytes]) -> None:
        self._unrecorded_chunks += chunks
        if self._is_recording_started:
            chunks, self._unrecorded_chunks = self._unrecorded_chunks, []
            if self._exchange and chunks:
                self._exchange.feed_bytes(b"".join(chunks))

    def _end_exchange(self, error: Exception | None = None, *, is_exhausted: bool = False) -> None:
        exchange, self._exchange = self._exchange, None
        try:
            if exchange:
                exchange.end_call(error, is_exhausted=is_exhausted)
        except Exception as internal_error:
            report_bug("recording a gateway response", internal_error)

    def get_handlers(self) -> CallHandlers:
        return self._handlers

    def get_request_headers(self) -> Iterable[tuple[str, str]]:
        return self._request.headers.items()

    async def send_request(self, body: bytes | None) -> Head:
        if not self._response:
            if self._early_error:
                raise self._early_error
            connection = self.connection or await self._write_request(body)
            self._response = await read_response_head(connection)
        return self._response

    def attach_exchange(self, response: Head, exchange: BaseExchange) -> None:
        self._exchange = exchange
        try:
            exchange.start_response(response.status, response.headers.get("content-encoding"))
        except Exception as error:
            report_bug("recording a gateway response", error)
            self._end_exchange(error)

    def will_follow_redirect(self, response: Head) -> bool:
        return self._router.resolve_redirect(self._destination, response) is not None

    async def read_response(self, response: Head) -> tuple[int, bytes]:
        assert self.connection
        body, is_complete = [], False
        while not is_complete:
            chunks, is_complete = await self.connection.read_chunks()
            body += chunks
        if response.is_keep_alive:
            self._upstream.release_connection(self.connection)
            self.connection = None
        decompressor = Decompressor(response.headers.get("content-encoding"))
        return response.status, decompressor.decompress_chunk(b"".join(body))

    def build_response(self, reply: Reply, body_error: Exception | None = None) -> Reply:
        return reply

    def build_connection_error(self, message: str, error_type_name: str) -> Exception:
        is_unreachable = error_type_name in ("ConnectError", "ClientConnectorError")
        return ConnectError(message) if is_unreachable else RemoteProtocolError(message)
