"""Records a model call that no codec decodes: its model, endpoint, status and times."""

from relay._atof.constants import HOST, HTTP_STATUS, INTERCEPTED, UNDECODED, Json
from relay._bus.recording_context import get_limiters
from relay._http.base_exchange import BaseExchange, create_status_error
from relay._http.decompression import decompress_for_record
from relay._http.exchange import UnrecordedExchange, report_unrecorded_call
from relay._http.isolation import describe_address
from relay._scopes.interception import UNRECORDED, CallHandlers, Interception
from relay._scopes.layers import find_enclosing
from relay._scopes.lifecycle import BaseScope
from relay._scopes.model_call import ModelCall
from relay._scopes.options import ScopeOptions
from relay._scopes.pending_calls import PendingModelCall, find_requestless_call
from relay._scopes.scope import Scope


def start_undecoded_call(
    handlers: CallHandlers, model: str, host: str, port: int | None, path: str
) -> BaseExchange:
    """Start recording a call, or raise the error of the replay or budget that blocks it."""
    # Intercepts are not called, because they expect a request that they can read and answer.
    interception = Interception(handlers, UNRECORDED, path, None)
    metadata = {**describe_address(host, port), UNDECODED: path, **interception.metadata}
    exchange: BaseExchange
    try:
        exchange = _UndecodedExchange(model, metadata)
    except Exception as error:
        report_unrecorded_call(error, model, metadata)
        exchange = UnrecordedExchange()
    exchange.raise_if_blocked(interception.error)
    return exchange


class _UndecodedExchange(BaseExchange):
    """Records neither body, since either may be binary, except for the text of an error.

    An enclosing `relay.llm` scope or a framework's callback has the call's content, so it records
    the call instead. Its scope is not claimed, because a replay could then not answer it.
    """

    def __init__(self, model: str, metadata: Json) -> None:
        self._scope: BaseScope | None = None
        self._outer_call: ModelCall | None = None
        self._pending_call: PendingModelCall | None = None
        self._status = 0
        self._encoding: str | None = None
        self._error_chunks: list[bytes] = []
        outer = find_enclosing("llm") or find_enclosing("embedder")
        # A scope represents only one request. A further request is a separate call.
        call = outer._model_call if outer else None
        if call and not (call.is_claimed or call.undecoded_metadata):
            call.complete_reservation(model, metadata)
            self._outer_call, call.undecoded_metadata = call, metadata
        elif pending_call := find_requestless_call():
            # Budgets get the usage from the callback, but only the request counts as a call.
            if INTERCEPTED not in metadata:
                ModelCall(None).reserve_call(get_limiters(), model, {HOST: metadata[HOST]})
            self._pending_call, pending_call.has_undecoded_request = pending_call, True
        else:
            options = ScopeOptions(capture=not outer or outer._options.capture)
            self._scope = Scope(model, "llm", None, options)
            self._scope.metadata = metadata
            self._scope.start()

    def start_response(self, status: int, encoding: str | None) -> None:
        self._status, self._encoding = status, encoding

    def feed_bytes(self, chunk: bytes) -> None:
        if self._status >= 300:
            self._error_chunks.append(chunk)

    def end_call(self, error: BaseException | None = None, *, is_exhausted: bool = False) -> None:
        if self._status >= 300:
            body = decompress_for_record(b"".join(self._error_chunks), self._encoding)
            error = create_status_error(self._status, body)
        elif self._status and isinstance(error, GeneratorExit):
            error = None  # An SDK closes a stream at its final event, which Relay cannot identify.
        scope, outer_call, pending_call = self._scope, self._outer_call, self._pending_call
        self._scope = self._outer_call = self._pending_call = None
        if scope:
            scope.metadata |= {HTTP_STATUS: self._status} if self._status else {}
            scope.end(error=error)
        elif outer_call and error:  # It may be around a retry loop, as may a pending call.
            outer_call.undecoded_metadata = None
        elif pending_call and error:
            pending_call.has_undecoded_request = False
