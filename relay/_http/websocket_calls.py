"""Records and answers the calls of the Responses API over a WebSocket, for every client."""

import contextlib
import re
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from relay._atof.constants import Json
from relay._http import endpoints, replies
from relay._http.bodies import parse_json
from relay._http.endpoints import Endpoint
from relay._http.exchange import Exchange, start_exchange
from relay._http.isolation import describe_address
from relay._scopes.interception import Interception, registry
from relay._values.snapshot import take_snapshot

TERMINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed", "error")
NORMAL_CLOSURE, ABNORMAL_CLOSURE = 1000, 1006
_match_close_message = re.compile(r"received (\d{4})(?: \(.*?\))? ?([^;]*)").match


class WebSocketCall(NamedTuple):
    exchange: Exchange
    endpoint: Endpoint
    request: Json
    #: The message to send, which an intercept may have changed.
    message: bytes
    interception: Interception | None


class Closure(NamedTuple):
    """How a connection closed. The code is `ABNORMAL_CLOSURE` if there was no close frame."""

    code: int
    reason: str = ""


class PendingCalls:
    """The calls on one connection. Calls with the same ``stream_id`` complete in order."""

    def __init__(self) -> None:
        self._exchanges: dict[Any, deque[Exchange]] = {}

    def add_call(self, call: WebSocketCall) -> None:
        call.exchange.start_response(200, None)
        self._exchanges.setdefault(call.request.get("stream_id"), deque()).append(call.exchange)

    def receive_event(self, event: Json) -> None:
        if pending_exchanges := self._exchanges.get(event.get("stream_id")):
            pending_exchanges[0].add_document(event)
            if event.get("type") in TERMINAL_EVENT_TYPES:
                pending_exchanges.popleft().end_call(is_exhausted=True)

    def end_calls(self, error: Exception | None = None, *, is_exhausted: bool = False) -> None:
        while self._exchanges:
            for exchange in self._exchanges.popitem()[1]:
                exchange.end_call(error, is_exhausted=is_exhausted)


def start_call(
    host: str, port: int | None, path: str, message: bytes, *, can_answer: bool
) -> WebSocketCall | None:
    """Run the intercepts for `message` and start its exchange, if it is a model call."""
    request: Any = None
    with contextlib.suppress(ValueError):
        request = parse_json(bytes(message))
    is_model_call = type(request) is dict and request.get("type") == "response.create"
    endpoint_match = is_model_call and endpoints.match_endpoint(path, request, is_provider=True)
    if not endpoint_match:
        return None
    (endpoint, model), interception = endpoint_match, None
    if registry.is_active:
        interception = Interception(
            registry.get_handlers(),
            "llm",
            model,
            request,
            is_http=True,
            path=path,
            schema=endpoint.schema,
        )
        request, message = interception.call.input, take_snapshot(interception.call.input)
        needs_answer = interception.is_answered or interception.has_result_callbacks
        if needs_answer and not (can_answer and interception.is_answered):
            interception.error = interception.error or RuntimeError(
                "a call over a WebSocket cannot be answered, or have its result replaced, unless"
                " it is replayed on a connection that was opened during the replay"
            )
    metadata = describe_address(host, port) | (interception.metadata if interception else {})
    endpoint = endpoint._replace(streams_by_default=True)
    exchange = start_exchange(endpoint, model, metadata, b"", request)
    exchange.raise_if_blocked(interception.error if interception else None)
    return WebSocketCall(exchange, endpoint, request, message, interception)


def record_answer(
    call: WebSocketCall, interception: Interception, build_error: Callable[[Closure], Exception]
) -> tuple[list[bytes], Closure | None]:
    """Record the answer to `call`. Return its messages, and any closure that follows them."""
    exchange = call.exchange
    with exchange.end_on_error():
        reply = replies.build_reply(
            interception.answer, interception, call.endpoint, call.request, is_stream=True
        )
    events = replies.split_documents(reply.body) if reply.status < 300 else []
    if "stream_id" in call.request:
        events = [event | {"stream_id": call.request["stream_id"]} for event in events]
    messages = [take_snapshot(event) for event in events]
    is_finished = bool(events) and events[-1].get("type") in TERMINAL_EVENT_TYPES
    closure = None if is_finished else _parse_closure(reply.failure)
    exchange.start_response(200, None)
    for event in events:
        exchange.add_document(event)
    close_error = build_error(closure) if closure and reply.failure else None
    exchange.end_call(close_error, is_exhausted=not close_error)
    return messages, closure


def _parse_closure(failure: replies.Failure | None) -> Closure:
    if not failure:
        return Closure(NORMAL_CLOSURE)
    match = _match_close_message(failure.message)
    return Closure(int(match[1]), match[2]) if match else Closure(ABNORMAL_CLOSURE)
