"""Runs the intercepts for a model request, sends it, and records it, for every HTTP client."""

import functools
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, NamedTuple

lazy import anyio

from relay._atof.constants import INTERCEPTED, REQUEST_OPTIONS, Json
from relay._bus.recording_context import get_limiters
from relay._http import endpoints, isolation, replies
from relay._http.adapter import ClientAdapter, Target
from relay._http.base_exchange import BaseExchange
from relay._http.bodies import encode_body, find_large_integers, parse_body, parse_json
from relay._http.destinations import (
    QUERY_SUFFIXES,
    ancestor_route_paths,
    is_account_path,
    is_paid_url,
    is_provider_url,
)
from relay._http.endpoints import Endpoint
from relay._http.exchange import background_calls, find_background_call, start_exchange
from relay._http.queries import find_query_endpoint, handle_query
from relay._http.redirects import PendingRedirect, pending_redirect
from relay._http.replies import Reply
from relay._http.request_body import is_encoded, parse_request
from relay._http.request_options import select_request_options
from relay._http.signing import sign_modified_body
from relay._http.tunneling import tunnel_errors
from relay._http.undecoded import start_undecoded_call
from relay._http.wire_record import select_headers
from relay._scopes.blocks import is_in_unsampled_run, is_recording
from relay._scopes.interception import CallHandlers, Interception, raise_if_replaying, registry
from relay._values.snapshot import take_snapshot, to_json_value
lazy from relay._http import code_assist

_CANDIDATE_SUFFIXES = (*endpoints.MODEL_CALL_SUFFIXES, *QUERY_SUFFIXES)
# One lookup of a path's last characters is faster than comparing it with each suffix.
_ENDING_LENGTH = min(map(len, _CANDIDATE_SUFFIXES))
_CANDIDATE_ENDINGS = frozenset(suffix[-_ENDING_LENGTH:] for suffix in _CANDIDATE_SUFFIXES)


class _Call(NamedTuple):
    """A model call whose exchange has started, and whose request is to be sent."""

    exchange: BaseExchange
    path: str
    #: The JSON body that is sent, or None for an undecoded call.
    text: bytes | None = None
    #: The body from the intercepts, if they changed it.
    modified_body: bytes | None = None
    #: Builds the reply from the response's status, headers and body, if intercepts need the result.
    build_reply: Callable[[int, dict[str, str], bytes], Reply] | None = None


# The call that is being sent, so that it is not recorded twice: one client may be another's
# transport, and urllib3 calls itself to retry.
_in_flight_call: ContextVar[_Call | None] = ContextVar("relay.in_flight", default=None)


def is_candidate_request(method: str, host: str, port: int | None, path: str) -> bool:
    """Whether a request may be a model call. Most requests incur only this cheap check."""
    if method == "POST" and (
        path[-_ENDING_LENGTH:] in _CANDIDATE_ENDINGS or is_provider_url(host, port, path)
    ):
        return True
    if registry.is_active and isolation.is_blocked_address(registry.get_handlers(), host, port):
        return True
    return pending_redirect.get() is not None or bool(
        (background_calls or replies.background_responses)
        and ("/respon" in path or "/inter" in path)
    )


def run_synchronously(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a `handle_request` coroutine for a sync client, without an event loop."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("the adapter of a sync HTTP client suspended its coroutine")


async def handle_request(adapter: ClientAdapter, target: Target, body: object) -> Any:
    """Send a request. If it is a model call, run the intercepts and record it."""
    if (redirect := pending_redirect.get()) and (send := redirect.pop_sender(target.path)):
        return await send(adapter, target.method == "POST")
    handlers = adapter.get_handlers()
    has_handlers, path = any(handlers), target.path
    if not (has_handlers or (is_recording() and not is_in_unsampled_run()) or get_limiters()):
        return await adapter.send_request(None)
    if handlers.blocked_addresses is None and path.startswith(tuple(ancestor_route_paths)):
        return await adapter.send_request(None)
    if target.method != "POST" or path.endswith("/cancel"):
        return await _handle_retrieval(adapter, target, handlers)
    if query_endpoint := find_query_endpoint(target.host, path):
        if isinstance(body, bytes | bytearray | str):
            content = body.encode(errors="replace") if isinstance(body, str) else bytes(body)
            return await handle_query(adapter, query_endpoint, content)
        with tunnel_errors:
            raise_if_replaying(handlers, path)
        return await adapter.send_request(None)
    is_provider = endpoints.is_model_api_path(path) or is_paid_url(
        target.host, target.port, path, target.sdk_base_path
    )
    text, request = parse_request(body)
    outer_call = _in_flight_call.get()
    if outer_call and (outer_call.text == text if outer_call.text else outer_call.path == path):
        return await adapter.send_request(None)
    if text and (match := endpoints.match_endpoint(path, request, is_provider=is_provider)):
        endpoint, model = match
        metadata = isolation.describe_address(target.host, target.port)
        headers = adapter.get_request_headers()
        metadata[REQUEST_OPTIONS] = select_request_options(path, target.query, headers)
        if has_handlers or endpoint.has_envelope:
            return await _intercept_call(adapter, target, handlers, text, request, metadata, *match)
        with tunnel_errors:
            exchange: BaseExchange = start_exchange(endpoint, model, metadata, text, request)
        return await _send_call(_Call(exchange, path, text), adapter)
    # An undecoded request inside another call is that call, compressed or otherwise re-encoded.
    if outer_call or not (
        is_provider
        or endpoints.is_undecoded_model_request(path, request, is_encoded=is_encoded(body))
    ):
        return await _send_unrecorded(adapter, target, handlers)
    with tunnel_errors:
        model = endpoints.find_model(path, request) or path
        exchange = start_undecoded_call(handlers, model, target.host, target.port, path)
    return await _send_call(_Call(exchange, path), adapter)


async def _send_unrecorded(adapter: ClientAdapter, target: Target, handlers: CallHandlers) -> Any:
    """Send a request that is not a model call, unless a replay blocks its destination."""
    if handlers.blocked_addresses is not None and (
        target.sdk_base_path or isolation.is_blocked_address(handlers, target.host, target.port)
    ):
        if target.path.endswith("/traces/ingest"):
            # The OpenAI Agents SDK uploads traces on a timer, which must not fail a replay.
            return adapter.build_response(Reply(204, {}, b""))
        if not is_account_path(target.path):
            isolation.block_request(handlers, *target[:4])
    return await adapter.send_request(None)


async def _intercept_call(
    adapter: ClientAdapter,
    target: Target,
    handlers: CallHandlers,
    sent_text: bytes,
    request: Json,
    metadata: Json,
    endpoint: Endpoint,
    model: str,
) -> Any:
    """Pass a decoded call, without any envelope, to `handlers`. Send it unless they answer it."""
    if handlers.blocked_addresses is not None:  # The recording may have used another base URL.
        handlers.blocked_addresses.add(isolation.normalize_address(target.host, target.port))
    text, modified_body = sent_text, None
    if has_envelope := endpoint.has_envelope:
        text = take_snapshot(request := code_assist.unwrap_request(request))
    original_json = take_snapshot(request) if handlers.intercepts else None
    interception = Interception(
        handlers,
        endpoint.category,
        model,
        # Parsed requests share their earlier messages, so intercepts get a separate copy.
        parse_json(text) if original_json else request,
        is_http=True,
        path=target.path,
        schema=endpoint.schema,
        request_options=metadata[REQUEST_OPTIONS],
    )
    if original_json and (modified_json := take_snapshot(interception.call.input)) != original_json:
        text, request = modified_json, to_json_value(interception.call.input)
        body = code_assist.wrap_request(request) if has_envelope else request
        modified_body = encode_body(body, find_large_integers(sent_text))
        sent_text, _ = parse_body(modified_body)
        match = endpoints.match_endpoint(target.path, body, is_provider=True)
        endpoint, model = match or (endpoint, model)
        if not (interception.is_answered or interception.error):
            try:
                headers = adapter.get_request_headers()
                adapter.modified_headers = sign_modified_body(headers, modified_body)
            except Exception as error:
                interception.error, interception.metadata[INTERCEPTED] = error, "blocked"
    with tunnel_errors:
        exchange = start_exchange(endpoint, model, metadata | interception.metadata, text, request)
        exchange.raise_if_blocked(interception.error)

    def build_reply(result: Any) -> Reply:
        with tunnel_errors, exchange.end_on_error():
            reply = replies.build_reply(result, interception, endpoint, request, exchange.is_stream)
            return replies.add_envelopes(reply) if has_envelope else reply

    def convert_response(status: int, headers: dict[str, str], body: bytes) -> Reply:
        with exchange.end_on_error():
            if has_envelope and status < 300:
                body = code_assist.convert_body(body, code_assist.unwrap_response)
            result = replies.decode_result(status, headers, body, exchange.is_stream)
        return build_reply(result)

    if interception.is_answered:
        reply = build_reply(interception.answer)
        with exchange.end_on_error():
            await adapter.run_request_hooks()
        return await _deliver_reply(adapter, exchange, reply)
    convert = convert_response if interception.has_result_callbacks else None
    call = _Call(exchange, target.path, sent_text, modified_body, convert)
    return await _send_call(call, adapter)


async def _send_call(call: _Call, adapter: ClientAdapter, has_body: bool = True) -> Any:
    exchange, token = call.exchange, _in_flight_call.set(call)
    try:
        response = await adapter.send_model_request(call.modified_body if has_body else None)
    except BaseException as error:
        exchange.end_call(error)
        raise
    finally:
        _in_flight_call.reset(token)
    headers = adapter.get_response_headers(response)
    if adapter.will_follow_redirect(response) and (location := headers.get("location")):
        send = functools.partial(_send_call, call)
        pending_redirect.set(PendingRedirect(response, location, exchange, send))
        return response
    if not call.build_reply:
        exchange.headers = headers
        adapter.attach_exchange(response, exchange)
        return await adapter.finish_response(response)
    with exchange.end_on_error():
        status, content = await adapter.read_response(response)
    reply = call.build_reply(status, select_headers(status, headers, is_invoke=True), content)
    return await _deliver_reply(adapter, exchange, reply)


async def _deliver_reply(adapter: ClientAdapter, exchange: BaseExchange, reply: Reply) -> Any:
    """Record `reply` and return it as the client's response, reproducing any recorded failure."""
    exchange.headers = reply.headers
    if not (failure := reply.failure):
        exchange.record_response(reply.status, reply.body)
        return await adapter.finish_response(adapter.build_response(reply))
    error = adapter.build_connection_error(failure.message, failure.error_type_name)
    if reply.status:
        exchange.start_response(reply.status, None)
        exchange.feed_bytes(reply.body)
        # A failure without a type is a body that the recorded program stopped reading.
        exchange.end_call(error if failure.error_type_name else None)
        return await adapter.finish_response(adapter.build_response(reply, body_error=error))
    if failure.cancellation_timeout and adapter.is_async:
        with exchange.end_on_error():  # Wait for the program to cancel the call.
            await anyio.sleep(failure.cancellation_timeout)
    exchange.end_call(error)
    raise error


async def _handle_retrieval(adapter: ClientAdapter, target: Target, handlers: CallHandlers) -> Any:
    """Handle a request for the result of a background-mode call."""
    is_stream = "stream=true" in target.query.lower()
    if reply := replies.find_background_reply(target.path, is_stream=is_stream):
        await adapter.run_request_hooks()
        return await adapter.finish_response(adapter.build_response(reply))
    response = await _send_unrecorded(adapter, target, handlers)
    if _in_flight_call.get() is None and (exchange := find_background_call(target.path)):
        adapter.attach_exchange(response, exchange.start_retrieval(is_stream=is_stream))
    return response
