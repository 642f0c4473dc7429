"""Decorates functions, coroutine functions and generator functions with scopes."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from relay._atof.constants import CALL_CATEGORIES, RETURNED, Json
from relay._atof.encoding import NULL
from relay._atof.schemas import HISTORY_KEYS
from relay._bus.dispatcher import bus
from relay._bus.recording_context import DEFAULT_CONTEXT, recording_context
from relay._scopes.arguments import ArgumentBinder, copy_signature
from relay._scopes.generator_wrappers import wrap_generator
from relay._scopes.generators import GeneratorFunction, GeneratorRecorder
from relay._scopes.interception import Interception, registry
from relay._scopes.layers import find_enclosing, is_claimed
from relay._scopes.lifecycle import BaseScope
from relay._scopes.response_bodies import BodyRecorder, record_body
from relay._scopes.stack import deactivate_scope, is_entered, scope_finders
from relay._values.opaque_types import register_own_package
lazy from relay._scopes.streams import is_stream, wrap_stream
lazy from relay._values.model_settings import create_setting_reader
lazy from relay._values.receiver_states import (
    ReceiverState,
    add_arguments,
    read_receiver_state,
    read_state_with_settings,
)

_REQUEST_KEYS = frozenset(HISTORY_KEYS)
#: Result types that are never streams.
_PLAIN_TYPES = frozenset({str, dict, frozendict, list, int, float, bool, tuple, type(None)})


def decorate_function(template: BaseScope, function: Any) -> Any:
    """Wrap `function` so that each call runs in a new scope that is a copy of `template`."""
    if isinstance(function, classmethod | staticmethod):
        return type(function)(decorate_function(template, function.__func__))
    if isinstance(function, property):
        return function.getter(decorate_function(template, function.fget))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"function must be a function or a method, not {function!r}")
    register_own_package(function)
    is_routine = inspect.isroutine(function) or isinstance(function, functools.partial)
    body = function if is_routine else function.__call__
    is_async = inspect.iscoroutinefunction(body)
    prepare_call = _CallFactory(template, function, is_async=is_async).prepare_call

    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        return GeneratorFunction(function, body, prepare_call)

    @functools.wraps(function)
    async def record_async_call(*args: Any, **kwargs: Any) -> Any:
        scope, target = prepare_call(args, kwargs)
        scope.__enter__()
        try:
            result = await target(*args, **kwargs)
        except BaseException as error:
            scope.__exit__(type(error), error, None)
            raise
        return _end_with_result(scope, result)

    @functools.wraps(function)
    def record_call(*args: Any, **kwargs: Any) -> Any:
        scope, target = prepare_call(args, kwargs)
        scope.__enter__()
        try:
            result = target(*args, **kwargs)
        except BaseException as error:
            scope.__exit__(type(error), error, None)
            raise
        if type(result) is types.CoroutineType:
            # A synchronous function returned a coroutine, as another decorator's wrapper often
            # does. The coroutine has not run yet, so the scope stays open until it is awaited.
            _record_result_type(scope, result)
            deactivate_scope(scope)
            return _await_in_scope(scope, result)
        return _end_with_result(scope, result)

    return copy_signature(record_async_call if is_async else record_call, function)


def _end_with_result(scope: BaseScope, result: Any) -> Any:
    """End `scope` with `result` as its output, and return the value for the caller.

    If the result is a stream, the scope ends when the stream does.
    """
    is_model, is_object = scope._model_call is not None, type(result) not in _PLAIN_TYPES
    if is_model and is_object:
        # Tells a replay that it cannot rebuild this result from JSON.
        scope.metadata[RETURNED] = type(result).__name__
    if is_model and is_claimed(scope):
        pass  # Record the provider's response rather than the function's result.
    elif (is_object or (type(result) is tuple and scope.category == "agent")) and (
        stream := _wrap_if_stream(scope, result)
    ) is not None:
        return stream
    elif scope.output is None:
        scope.output = result
    scope.__exit__(None, None, None)
    return result


def _record_result_type(scope: BaseScope, result: object) -> None:
    """Tell a replay that a tool returned a coroutine or a generator, and not its output itself."""
    if scope.category == "tool":
        scope.metadata[RETURNED] = type(result).__name__


def _wrap_if_stream(scope: BaseScope, result: Any) -> Any:
    """Return `result` wrapped to be recorded as it is read, or None if it is not a stream."""
    if not bus.has_subscribers and recording_context.get() is DEFAULT_CONTEXT:
        return None
    if type(result) in (types.GeneratorType, types.AsyncGeneratorType):
        _record_result_type(scope, result)
        deactivate_scope(scope)
        return wrap_generator(GeneratorRecorder(scope), result, is_started=True)
    # A Flask view may return a tuple of a response, a status and headers.
    response = result[0] if type(result) is tuple and result else result
    if record_body(response, functools.partial(_create_body_recorder, scope)):
        return result
    if "Stream" in type(result).__name__ and is_stream(result):
        deactivate_scope(scope)
        return wrap_stream(scope, result)
    return None


def _create_body_recorder(scope: BaseScope) -> BodyRecorder:
    deactivate_scope(scope)
    return BodyRecorder(scope)


async def _await_in_scope(scope: BaseScope, coroutine: Any) -> Any:
    scope.__enter__()
    try:
        result = await coroutine
    except BaseException as error:
        scope.__exit__(type(error), error, None)
        raise
    return _end_with_result(scope, result)


def find_request(
    template: BaseScope, default_name: str, arguments: Json
) -> tuple[str, str | None, Json]:
    """Find a model's request among the arguments.

    Return the scope's name, the name of the argument that holds the request, and the request.
    If no single argument holds it, the argument name is None and the request is `arguments`.
    """
    key = None
    if template.category != "llm":
        return default_name, key, arguments
    if _REQUEST_KEYS.isdisjoint(arguments):
        for name, value in arguments.items():
            is_request = type(value) in (dict, frozendict) and _REQUEST_KEYS & value.keys()
            if is_request and name not in template._options.exclude:
                key, arguments = name, value
                break
    model = None if template.name else arguments.get("model")
    return model if type(model) is str and model else default_name, key, arguments


class _CallFactory:
    """Creates the scope for each call of one decorated function."""

    def __init__(self, template: BaseScope, function: Any, *, is_async: bool) -> None:
        unwrapped = getattr(function, "func", function)
        self._name = template.name or getattr(unwrapped, "__name__", type(unwrapped).__name__)
        self._template = template
        self._function = function
        self._is_async = is_async
        self._binder = ArgumentBinder(function, template._options.exclude)
        is_model = template.category in ("llm", "embedder")
        # A callable object's attributes may be a model's settings.
        body = function.__call__ if is_model and inspect.ismethod(function.__call__) else function
        self._bound_receiver = (body.__self__,) if inspect.ismethod(body) else ()
        self._has_receiver = bool(self._bound_receiver or self._binder.has_receiver)
        # This completes the lazy imports, which could fail in a call during finalization.
        self._read_receiver: Callable[[object], ReceiverState | None] | None = None
        self._add_arguments = add_arguments if is_model and not template._options.exclude else None
        # An attribute may hold the value of an excluded argument.
        if template.category in CALL_CATEGORIES and not template._options.exclude:
            if is_model and (reader := create_setting_reader(body)):
                self._read_receiver = functools.partial(read_state_with_settings, reader)
            elif self._has_receiver:
                self._read_receiver = read_receiver_state

    def prepare_call(
        self, args: tuple[Any, ...], kwargs: Json
    ) -> tuple[BaseScope, Callable[..., Any]]:
        """Return the call's scope, not yet started, and the function to call with the arguments."""
        template = self._template
        name, category, input = self._name, template.category, template._input
        options, metadata, target = template._options, template._metadata, self._function
        receiver = None
        if self._read_receiver and (bus.has_subscribers or registry.is_active):
            receivers = (self._bound_receiver or args) if self._has_receiver else (None,)
            receiver = self._read_receiver(receivers[0]) if receivers else None
        if registry.is_active:
            name, interception, target = self._run_intercepts(args, kwargs, receiver)
            receiver = interception.receiver
            input = interception.call.input if input is None else input
            metadata = (metadata or {}) | interception.metadata
        elif input is None and (bus.has_subscribers or template._model_call):
            input = self._binder.bind_arguments(args, kwargs)
            if template._model_call:
                name, key, request = find_request(template, name, input)
                if key and len(input) > 1 and self._add_arguments:
                    receiver = self._add_arguments(receiver, input)
                input = request
        if scope_finders and category == "tool" and _is_recorded_by_framework(name):
            category, options = "function", dataclasses.replace(options, profile=NULL)
        scope = type(template)(name, category, input, options, template._parent)
        if metadata:
            scope.metadata = metadata
        if receiver:
            scope._receiver = receiver
        return scope, target

    def _run_intercepts(
        self, args: tuple[Any, ...], kwargs: Json, receiver: ReceiverState | None
    ) -> tuple[str, Interception, Any]:
        """Run the intercepts. Return the scope's name, their result, and the function to call."""
        arguments = dict(self._binder.bind_arguments(args, kwargs))
        name, key, input = find_request(self._template, self._name, arguments)
        exclude = self._template._options.exclude
        other_arguments = {k: v for k, v in arguments.items() if key and k not in (key, *exclude)}
        if other_arguments and self._add_arguments:
            receiver = self._add_arguments(receiver, other_arguments)
        interception = Interception(
            registry.get_handlers(),
            self._template.category,
            name,
            dict(input),
            exclude=exclude,
            other_arguments=other_arguments,
            function=self._function,
            instance=args[0] if args and self._binder.has_receiver else None,
            receiver=receiver,
        )
        input = interception.call.input

        def call_function() -> Any:
            if interception.error:
                raise interception.error
            if interception.is_answered:
                return interception.answer
            new_arguments = arguments | {key: input} if key else input
            positional, keywords = self._binder.unbind_arguments(new_arguments, args)
            return self._function(*positional, **keywords)

        async def await_with_callbacks(result: Any) -> Any:
            return interception.apply_result_callbacks(
                await result if inspect.iscoroutine(result) else result
            )

        def call_with_callbacks(*_: Any, **__: Any) -> Any:
            result = call_function()
            is_async = self._is_async or inspect.iscoroutine(result)
            return (
                await_with_callbacks(result)
                if is_async
                else interception.apply_result_callbacks(result)
            )

        return name, interception, call_with_callbacks


def _is_recorded_by_framework(tool_name: str) -> bool:
    """Whether a framework's callback has already started a scope for this tool call."""
    outer = find_enclosing("tool")
    return outer is not None and outer.name == tool_name and not is_entered(outer)
