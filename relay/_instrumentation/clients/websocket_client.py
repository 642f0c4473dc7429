"""Instruments the ``websockets`` package.

OpenAI's Responses API has a call for each response. Any other model session is one undecoded call.
"""

import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

lazy from websockets.exceptions import ConnectionClosedError
lazy from websockets.frames import OK_CLOSE_CODES, Close

from relay._http.base_exchange import BaseExchange
from relay._http.bodies import parse_json
from relay._http.destinations import find_session_model
from relay._http.undecoded import start_undecoded_call
from relay._http.websocket_calls import PendingCalls, WebSocketCall, start_call
from relay._instrumentation.patching import AnyFunction, patch_attribute, suppress_errors
from relay._scopes.interception import registry
from relay._util.handle import Handle

_TEXT_OPCODE, _CONTINUATION_OPCODE, _CLOSE_OPCODE = 1, 0, 8


class _Connection(PendingCalls):
    """Assembles the frames of one connection into the events of its calls."""

    def __init__(self) -> None:
        super().__init__()
        self._fragments: list[bytes] = []

    def receive_frame(self, frame: Any) -> None:
        if frame.opcode == _CLOSE_OPCODE:
            close = Close.parse(bytes(frame.data))
            error = None if close.code in OK_CLOSE_CODES else ConnectionClosedError(close, None)
            self.end_calls(error, is_exhausted=not error)
        elif frame.opcode == _TEXT_OPCODE or (
            frame.opcode == _CONTINUATION_OPCODE and self._fragments
        ):
            self._fragments.append(bytes(frame.data))
            if frame.fin:
                text, self._fragments = b"".join(self._fragments), []
                self.receive_event(parse_json(text))


def install_integration(client: ModuleType) -> Iterator[Handle]:
    yield patch_attribute(client.ClientProtocol, "send_text", _wrap_send_text)
    yield patch_attribute(client.ClientProtocol, "events_received", _wrap_events_received)
    yield patch_attribute(client.ClientProtocol, "connect", _wrap_connect)
    yield patch_attribute(client.ClientProtocol, "receive_eof", _wrap_receive_eof)


def _wrap_connect(connect: AnyFunction) -> AnyFunction:
    def start_session(protocol: Any) -> Any:
        uri = getattr(protocol, "uri", None)
        if (
            uri
            and not uri.path.endswith("/responses")
            and (model := find_session_model(uri.host, uri.port, uri.path, uri.query))
        ):
            exchange = start_undecoded_call(
                registry.get_handlers(), model, uri.host, uri.port, uri.path
            )
            protocol._relay_session = exchange
            weakref.finalize(protocol, exchange.end_call).atexit = False
        return connect(protocol)

    return start_session


def _wrap_receive_eof(receive_eof: AnyFunction) -> AnyFunction:
    def receive_and_end(protocol: Any) -> None:
        receive_eof(protocol)
        if session := getattr(protocol, "_relay_session", None):
            _end_session(protocol, session)
        elif connection := getattr(protocol, "_relay_connection", None):
            connection.end_calls(ConnectionClosedError(None, None))

    return receive_and_end


@suppress_errors("websockets")
def _end_session(protocol: Any, session: BaseExchange) -> None:
    error = protocol.handshake_exc or protocol.close_exc
    session.end_call(None if type(error).__name__ == "ConnectionClosedOK" else error)


def _wrap_send_text(send_text: AnyFunction) -> AnyFunction:
    def intercept_send_text(protocol: Any, data: bytes, *args: Any, **kwargs: Any) -> Any:
        uri = getattr(protocol, "uri", None)
        # A replayed connection starts the calls that it forwards.
        if (
            uri
            and uri.path.endswith("/responses")
            and not hasattr(protocol, "_relay_is_forwarded")
            and (call := start_call(uri.host, uri.port, uri.path, data, can_answer=False))
        ):
            track_call(protocol, call)
            data = call.message
        return send_text(protocol, data, *args, **kwargs)

    return intercept_send_text


def track_call(protocol: Any, call: WebSocketCall) -> None:
    """Pass the events that `protocol` receives for `call` to its exchange."""
    if not (connection := vars(protocol).get("_relay_connection")):
        connection = protocol._relay_connection = _Connection()
        weakref.finalize(protocol, connection.end_calls).atexit = False
    connection.add_call(call)


def _wrap_events_received(events_received: AnyFunction) -> AnyFunction:
    def record_received_frames(protocol: Any) -> Any:
        frames = events_received(protocol)
        if connection := getattr(protocol, "_relay_connection", None):
            for frame in frames:
                suppress_errors("websockets")(connection.receive_frame)(frame)
        elif (session := getattr(protocol, "_relay_session", None)) and protocol.handshake_exc:
            _end_session(protocol, session)
        return frames

    return record_received_frames
