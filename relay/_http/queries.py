"""Records and replays queries: token counts, moderations and Codex's model catalog.

A query is free and has no side effect. It is a mark, so that it is never counted as a model call.
"""

import contextlib
import functools
from contextvars import ContextVar
from typing import Any

from relay._atof.constants import QUERY_MARK, Json
from relay._http.adapter import ClientAdapter
from relay._http.base_exchange import BaseExchange
from relay._http.bodies import parse_json
from relay._http.decompression import decompress_for_record
from relay._http.destinations import QUERY_SUFFIXES, is_free_url
from relay._http.endpoints import find_model
from relay._http.replies import create_reply
from relay._http.tunneling import tunnel_errors
from relay._scopes.api import mark
from relay._scopes.interception import OPTIONAL_QUERY, QUERY, Interception
from relay._scopes.layers import find_enclosing
from relay._util.dicts import ensure_dict
from relay._values.snapshot import take_snapshot

CATALOG_ENDPOINT = "/models"
_is_in_flight = ContextVar("relay.query_in_flight", default=False)


@functools.lru_cache(256)
def find_query_endpoint(host: str, path: str) -> str | None:
    """Return the part of a query's path that is independent of the base URL, or else None."""
    suffix = next(filter(path.endswith, QUERY_SUFFIXES), None)
    return (find_model(path, {}) or "") + suffix if suffix and is_free_url(host, path) else None


async def handle_query(adapter: ClientAdapter, endpoint: str, body: bytes) -> Any:
    """Answer a query from the active replay, or else send it. Record it in either case."""
    if _is_in_flight.get():  # One client may be another's transport.
        return await adapter.send_request(None)
    query = {"endpoint": endpoint, "request": _decode_body(body)}
    handlers = adapter.get_handlers()._replace(intercepts=())
    # Codex has a fallback for its catalog, so a recording that lacks it is not a miss.
    category = OPTIONAL_QUERY if endpoint == CATALOG_ENDPOINT else QUERY
    interception = Interception(handlers, category, endpoint, query["request"])
    if interception.error:
        with tunnel_errors:
            raise interception.error
    exchange = _QueryExchange(query)
    if interception.is_answered:
        status, content = interception.answer
        content = content.encode() if type(content) is str else take_snapshot(content)
        exchange.record_response(status, content)
        await adapter.run_request_hooks()
        return await adapter.finish_response(adapter.build_response(create_reply(status, content)))
    if handlers.blocked_addresses is not None:
        error = {"error": {"message": f"the recording has no response for {endpoint}"}}
        return adapter.build_response(create_reply(404, take_snapshot(error)))
    token = _is_in_flight.set(True)
    try:
        response = await adapter.send_model_request(None)
    finally:
        _is_in_flight.reset(token)
    adapter.attach_exchange(response, exchange)
    return await adapter.finish_response(response)


def _decode_body(body: bytes) -> Any:
    """Return the JSON object in `body`, or else its text."""
    with contextlib.suppress(ValueError, RecursionError):
        if value := ensure_dict(parse_json(body)):
            return value
    return body.decode(errors="replace")


class _QueryExchange(BaseExchange):
    def __init__(self, query: Json) -> None:
        outer = find_enclosing("llm")
        # The request has the prompt, which the enclosing scope may withhold.
        self._is_recorded = not outer or (outer._options.capture and not outer._options.exclude)
        self._query = query
        self._chunks: list[bytes] = []

    def start_response(self, status: int, encoding: str | None) -> None:
        self._status, self._encoding = status, encoding

    def feed_bytes(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def end_call(self, error: BaseException | None = None, *, is_exhausted: bool = False) -> None:
        if is_exhausted and self._is_recorded:
            body = decompress_for_record(b"".join(self._chunks), self._encoding)
            mark(QUERY_MARK, self._query | {"status": self._status, "response": _decode_body(body)})
