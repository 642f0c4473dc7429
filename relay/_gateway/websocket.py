"""Serves a WebSocket: a call for each response of the Responses API, or else one undecoded call."""

import asyncio
import base64
import contextlib
import hashlib
from collections.abc import AsyncIterator
from typing import Any

import orjson
import wsproto
from wsproto.connection import ConnectionState
from wsproto.events import CloseConnection, Event, Message, Ping, TextMessage

from relay._bus.recording_context import get_limiters
from relay._bus.reporting import report_bug
from relay._gateway.clients import tag_request
from relay._gateway.connection import Connection, RemoteProtocolError, encode_head, pipe_connections
from relay._gateway.errors import GatewayError, build_error_event
from relay._gateway.forwarding import MAX_BODY_BYTES, ForwardedRequest
from relay._http import websocket_calls
from relay._http.bodies import parse_json
from relay._http.destinations import find_session_model
from relay._http.replies import wait_for_response_barrier
from relay._http.undecoded import start_undecoded_call
from relay._http.websocket_calls import ABNORMAL_CLOSURE, Closure, PendingCalls, WebSocketCall
from relay._scopes.interception import raise_if_replaying, registry
from relay._util.dicts import ensure_dict, omit_nulls

_HANDSHAKE_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455, section 1.3.
_UPGRADE_HEADERS = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_NO_STATUS, _MESSAGE_TOO_BIG = 1005, 1009
_OK_CLOSE_CODES = (1000, 1001, _NO_STATUS)


class ConnectionClosedError(ConnectionError):
    """Has the name and the message of the ``websockets`` exception, so either replays the other."""

    def __init__(self, closure: Closure) -> None:
        has_frame = closure.code != ABNORMAL_CLOSURE
        message = f"received {closure.code} {closure.reason}".rstrip()
        super().__init__(message if has_frame else "no close frame received or sent")


class _Peer:
    """The frames of one connection, after its handshake."""

    def __init__(self, connection: Connection, role: wsproto.ConnectionType) -> None:
        self.connection = connection
        self._protocol = wsproto.connection.Connection(role)

    def send_event(self, event: Event) -> None:
        if self._protocol.state is ConnectionState.OPEN:
            self.connection.write_chunks([self._protocol.send(event)])

    def close(self, closure: Closure) -> None:
        is_open = self._protocol.state in (ConnectionState.OPEN, ConnectionState.REMOTE_CLOSING)
        if is_open and closure.code != ABNORMAL_CLOSURE:
            self.connection.write_chunks([self._protocol.send(CloseConnection(*closure))])
        self.connection.close()

    async def iterate_events(self) -> AsyncIterator[Event | Closure]:
        """Yield complete messages, pings and pongs, and finally the closure."""
        fragments: list[Any] = []
        length = 0
        while True:
            try:
                chunks, _ = await self.connection.read_chunks()
            except RemoteProtocolError:
                yield Closure(ABNORMAL_CLOSURE)
                return
            self._protocol.receive_data(b"".join(chunks))
            for event in self._protocol.events():
                if isinstance(event, CloseConnection):
                    yield Closure(int(event.code), event.reason or "")
                    return
                if not isinstance(event, Message):
                    yield event
                    continue
                fragments.append(event.data)
                if (length := length + len(event.data)) > MAX_BODY_BYTES:
                    yield Closure(_MESSAGE_TOO_BIG, f"a message exceeds {MAX_BODY_BYTES} bytes")
                    return
                if event.message_finished:
                    data, fragments, length = event.data[:0].join(fragments), [], 0
                    yield type(event)(data)


class ForwardedWebSocket(ForwardedRequest):
    """A request to upgrade to WebSocket, and the connection that follows it."""

    async def serve_request(self) -> None:
        self._register_credentials()
        try:
            if self._target.path.endswith("/responses"):
                await self._serve_responses()
            else:
                with tag_request(self._request.headers):
                    await self._serve_session()
        except RemoteProtocolError:
            pass
        finally:
            self.close_connection()

    async def _forward_handshake(self) -> bool:
        """Write the upstream's response to the client, and return whether it is an upgrade."""
        response = await self.send_request(None)
        if response.status != 101:
            self._request.is_keep_alive = False
            if self._exchange:
                self.attach_exchange(response, self._exchange)
            await self.write_response(response)
            return False
        self._write_upgrade(response.select_headers())
        return True

    def _write_upgrade(self, headers: list[tuple[bytes, bytes]]) -> None:
        head = encode_head(b"HTTP/1.1 101 Switching Protocols", _UPGRADE_HEADERS + headers)
        self._client.write_chunks([head])

    async def _serve_session(self) -> None:
        _, host, port, path, query, _ = self._target
        model = find_session_model(host, port, path, query) or path
        self._exchange = start_undecoded_call(self.get_handlers(), model, host, port, path)
        try:
            if await self._forward_handshake() and (connection := self.connection):
                await pipe_connections(self._client, connection)
        except ConnectionError as error:
            self._end_exchange(error)
            raise
        finally:
            self._end_exchange()

    async def _serve_responses(self) -> None:
        if replay := registry.get_replay():  # It connects only for a call that must go live.
            if replay.has_only_http_responses:
                # The recorded client fell back to HTTP, where its requests are different.
                raise GatewayError(426, "the recording has no WebSocket call, so use HTTP")
            self._accept_handshake()
        elif not await self._forward_handshake():
            return
        self._client_peer = _Peer(self._client, wsproto.ConnectionType.SERVER)
        self._upstream_peer: _Peer | None = None
        self._pending_calls = PendingCalls()
        with contextlib.ExitStack() as self._exit_stack:
            self._exit_stack.callback(self._pending_calls.end_calls)
            if self.connection:
                await self._connect_upstream()
            async for event in self._client_peer.iterate_events():
                if isinstance(event, Closure):
                    self._close_peers(event)
                elif isinstance(event, Message):
                    with tag_request(self._request.headers):
                        await self._handle_message(event)
                elif self._upstream_peer:
                    self._upstream_peer.send_event(event)
                elif isinstance(event, Ping):
                    self._client_peer.send_event(event.response())

    def _accept_handshake(self) -> None:
        key = self._request.headers.get("sec-websocket-key", "") + _HANDSHAKE_GUID
        digest = hashlib.sha1(key.encode("latin-1"), usedforsecurity=False).digest()
        headers = [(b"Sec-WebSocket-Accept", base64.b64encode(digest))]
        if protocols := self._request.headers.get("sec-websocket-protocol"):
            headers.append((b"Sec-WebSocket-Protocol", protocols.split(",")[0].encode("latin-1")))
        self._write_upgrade(headers)

    def _close_peers(self, closure: Closure) -> None:
        self._client_peer.close(closure)
        if self._upstream_peer:
            self._upstream_peer.close(closure)

    async def _connect_upstream(self) -> _Peer:
        if not self._upstream_peer:
            try:
                status = (await self.send_request(None)).status
            except ConnectionError as error:
                raise GatewayError(502, str(error)) from error
            if status != 101 or not self.connection:
                raise GatewayError(502, f"the upstream answered the handshake with {status}")
            self._upstream_peer = peer = _Peer(self.connection, wsproto.ConnectionType.CLIENT)
            task = asyncio.create_task(self._read_events(peer), eager_start=True)
            self._exit_stack.callback(task.cancel)
        return self._upstream_peer

    async def _handle_message(self, message: Message[Any]) -> None:
        call = None
        try:
            call = self._start_call(message)
            if call and call.interception and call.interception.is_answered:
                answers, closure = websocket_calls.record_answer(
                    call, call.interception, ConnectionClosedError
                )
                await wait_for_response_barrier()
                for answer in answers:
                    self._client_peer.send_event(TextMessage(answer.decode()))
                if closure:
                    self._close_peers(closure)
                await self._client.drain_output()
                return
            if not call:
                raise_if_replaying(registry.get_handlers(), self._target.path)
            peer = await self._connect_upstream()
        except BaseException as error:
            if call:
                call.exchange.end_call(error)
            if isinstance(error, asyncio.CancelledError):
                raise
            stream_id = _parse_object(message).get("stream_id")
            event = build_error_event(error) | omit_nulls({"stream_id": stream_id})
            self._client_peer.send_event(TextMessage(orjson.dumps(event).decode()))
            return
        peer.send_event(TextMessage(call.message.decode()) if call else message)
        if call:
            self._pending_calls.add_call(call)
        await peer.connection.drain_output()

    def _start_call(self, message: Message[Any]) -> WebSocketCall | None:
        if not isinstance(message, TextMessage):
            return None
        try:
            return websocket_calls.start_call(
                *self._target[1:4], message.data.encode(), can_answer=True
            )
        except Exception as error:
            if registry.is_active or get_limiters():
                raise
            report_bug("recording a gateway request", error)
            return None

    async def _read_events(self, peer: _Peer) -> None:
        async for event in peer.iterate_events():
            if isinstance(event, Closure):
                error = None if event.code in _OK_CLOSE_CODES else ConnectionClosedError(event)
                self._pending_calls.end_calls(error, is_exhausted=not error)
                self._close_peers(event)
                return
            self._client_peer.send_event(event)
            if isinstance(event, TextMessage):
                try:
                    self._pending_calls.receive_event(_parse_object(event))
                except Exception as internal_error:
                    report_bug("recording a gateway response", internal_error)
            await self._client.drain_output()


def _parse_object(message: Message[Any]) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        return ensure_dict(parse_json(message.data))
    return {}
