"""A scope's lifecycle: created, started, possibly current, and ended."""

import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, cast

from relay._atof.constants import HOST, INTERCEPTED, REUSED
from relay._atof.encoding import NULL
from relay._bus.dispatcher import bus
from relay._bus.recording_context import get_limiters, get_recording_context
from relay._scopes.model_call import ModelCall, decode_response, get_json_form
from relay._scopes.options import UNSET
from relay._scopes.recorded_scope import RecordedScope
from relay._scopes.stack import get_current_entry, stack_top
from relay._values.snapshot import exclude_fields

# These are bound once, for the reason given in `recorded_scope`.
_get_stack_top, _set_stack_top, _reset_stack_top = stack_top.get, stack_top.set, stack_top.reset


class BaseScope(RecordedScope):
    """All of `relay.Scope` but decorators and streams, which are built on this."""

    __slots__ = ()

    def start(self) -> Self:
        """Start the scope without making it current, and return it.

        This is for callback APIs, where no ``with`` block fits. Put other scopes under it with
        ``parent=``, and finish it with `end`. Starting it again does nothing.

        Raises:
            TypeError: The scope has no name.
            BudgetExceeded: The scope is a model call, and a `relay.budget` around it is exhausted.
        """
        if self._is_started:
            return self
        if not self.name:
            raise TypeError("name is required, unless the scope decorates a function")
        if self._model_call:
            self._prepare_model_call(self._model_call)
        self._is_started = True
        if bus.has_subscribers:
            self._record_start(False)
        return self

    def end(self, output: Any = UNSET, *, error: BaseException | None = None) -> None:
        """End the scope, from any task or thread.

        This does nothing if the scope has not started, or has already ended.

        Args:
            output: What the work produced. By default it is the scope's `output` attribute.
            error: The exception that ended the work. It is recorded, and not raised. With an error,
                an output is recorded only if it is passed here, as a partial result.
        """
        if self._is_ended or not self._is_started:
            return
        if output is not UNSET:
            self.output = output
            self._has_partial_output = True
        self.__exit__(None, error, None)

    def __enter__(self) -> Self:
        if self._is_started:
            if self._token or self._is_ended:
                raise RuntimeError(f"the scope {self.name!r} was already used; make a new one")
        elif not self.name:
            self.start()
        else:
            if self._model_call:
                self._prepare_model_call(self._model_call)
            self._is_started = True
            if bus.has_subscribers:
                self._record_start(True)
        self._token = _set_stack_top(self)
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._is_ended:
            return
        if token := self._token:
            if _get_stack_top() is self and error_type is not GeneratorExit:
                try:
                    _reset_stack_top(token)
                    self._token = None
                except ValueError, RuntimeError:  # It was entered in another context.
                    self._mark_stale()
            else:
                self._pop_out_of_order(token, is_abandoned=error_type is GeneratorExit)
        if (accumulator := self._accumulator) and accumulator.defer_scope_end(error):
            return
        self._is_ended, self._input = True, None
        if self._metadata and (cache := get_recording_context().reuse_call):
            cache.end_call(self._metadata)
        if self._subscriptions:
            self._record_end(error, None)
        if model_call := self._model_call:
            model_call.request = model_call.request_record = model_call.build_wire_record = None
            model_call.encoded_input, model_call.argument_states = NULL, None
            if model_call.limiters:
                output = model_call.response or (
                    accumulator.assemble_output() if accumulator else self.output
                )
                decode = functools.partial(
                    decode_response, output, self.category, self.name, self._options.schema
                )
                model_call.record_usage(
                    self.name, self.metadata, decode, has_failed=error is not None
                )

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(error_type, error, traceback)

    def _prepare_model_call(self, model_call: ModelCall) -> None:
        """Ask the budgets around a model call. If one refuses, record it as blocked and raise."""
        if ModelCall.copies_request:
            model_call.copy_request(self._options.exclude)
        if not (limiters := get_limiters()) or REUSED in self.metadata:
            return
        if model_call.limiters or self.metadata.get(INTERCEPTED) == "blocked":
            return
        if HOST not in self.metadata and (cache := get_recording_context().reuse_call):
            request = exclude_fields(get_json_form(model_call.request), self._options.exclude)
            if cache.has_response(self.category, self.name, request):
                model_call.is_reservation_deferred = True
                return
        try:
            model_call.reserve_call(limiters, self.name, self.metadata)
        except Exception as error:
            self.metadata[INTERCEPTED] = "blocked"
            self.start().end(error=error)
            raise


get_current_scope = cast("Callable[[], BaseScope | None]", get_current_entry)
