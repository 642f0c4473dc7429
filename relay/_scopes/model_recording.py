"""How an inner layer, such as an HTTP client or a framework, records a model call."""

import dataclasses
from collections.abc import Callable
from typing import Any

import orjson

from relay._atof.constants import HOST, LATE, REUSED, SAME_AS, Json
from relay._bus.recording_context import get_limiters
from relay._scopes.layers import find_enclosing
from relay._scopes.lifecycle import BaseScope
from relay._scopes.model_call import ModelCall, get_json_form
from relay._scopes.options import UNSET, ScopeOptions
from relay._scopes.scope import Scope
lazy from relay._scopes.stream_accumulator import StreamAccumulator


class ModelRecording:
    """One layer's record of a model call, in an outer scope that it claims or in a new scope."""

    def __init__(
        self,
        category: str,
        name: str,
        request: object,
        options: ScopeOptions,
        metadata: Json,
        parent: BaseScope | None = UNSET,
    ) -> None:
        outer = find_enclosing(category)
        self.scope: BaseScope
        if outer and (call := outer._model_call):
            if call.undecoded_metadata and HOST in metadata:
                # It becomes an undecoded call, since its result would repeat this call's usage.
                call.is_claimed = True
                outer.metadata.update(call.undecoded_metadata)
            elif not call.is_claimed:
                self.scope, self.call, self.owns_scope = outer, call, False
                if REUSED not in metadata:
                    call.complete_reservation(name, metadata)
                call.is_claimed = True
                outer.metadata.update(metadata)
                return
        if outer and not outer._options.capture:
            options = dataclasses.replace(options, capture=False)
        self.scope, self.owns_scope = Scope(name, category, request, options, parent), True
        self.scope._metadata = metadata
        self.call = self.scope._model_call = self.scope._model_call or ModelCall(request)
        if LATE in metadata:  # The call has been made, so budgets can count it but not stop it.
            self.call.limiters = get_limiters()
        self.scope.start()

    def end_call(self, response: object = None, error: BaseException | None = None) -> None:
        if self.owns_scope:
            self.scope.end(response, error=error)
        elif error is None:
            self.call.response, self.scope._accumulator = response, None
        else:
            self.call.is_claimed = False  # The outer scope may be around a retry loop.

    def end_stream(
        self, accumulator: StreamAccumulator, error: BaseException | None, *, is_exhausted: bool
    ) -> None:
        accumulator.mark_stopped(error, is_exhausted=is_exhausted)
        if self.scope.output is None and (self.owns_scope or accumulator.is_complete):
            self.scope.output = accumulator.assemble_output()
        self.call.is_claimed = accumulator.is_complete
        if accumulator.ends_scope:
            self.scope.end()

    def get_request_record(self, build_record: Callable[[Any], Json]) -> Json | None:
        """Return the record of the first request that claimed an outer scope.

        `build_record` takes that scope's input. It is not called if the scope withholds content.
        """
        scope, call = self.scope, self.call
        if not scope._subscriptions:
            return None
        if not (call.request_record or scope._options.exclude) and scope._can_capture():
            call.request_record = build_record(orjson.loads(call.encoded_input))
        return call.request_record

    def discard_stream(self) -> None:
        self.scope._accumulator = None

    def link_reader(self) -> None:
        """Mark a model scope that reads this stream, but began after it, as the same call."""
        reader = find_enclosing("llm")
        if reader and (call := reader._model_call) and not (call is self.call or call.is_claimed):
            call.is_claimed = True
            reader.metadata[SAME_AS] = self.scope.uuid


def get_response(scope: BaseScope) -> Any:
    """Return the provider's response to a call that has ended."""
    return get_json_form((scope._model_call and scope._model_call.response) or scope.output)
