"""Proxies that record a stream's chunks in a scope, and otherwise behave as the stream does."""

import inspect
import weakref
from typing import Any

import wrapt

from relay._bus.recording_context import recording_context
from relay._scopes.blocks import ScopeActivation
from relay._scopes.layers import is_claimed, start_stream
from relay._scopes.lifecycle import BaseScope


class StreamRecorder:
    """Records the chunks of a stream in one scope, as the program reads them."""

    def __init__(self, scope: BaseScope) -> None:
        self.scope = scope
        self.accumulator = start_stream(scope, is_text=True)

    def stop_recording(
        self, error: BaseException | None = None, *, is_exhausted: bool = False
    ) -> None:
        """Finish recording a stream that was exhausted, failed, or was closed or collected."""
        scope = self.scope
        self.accumulator.mark_stopped(error, is_exhausted=is_exhausted)
        if scope.output is None or issubclass(type(scope.output), _StreamProxy):
            scope.output = self.accumulator.assemble_output()
        if self.accumulator.ends_scope:
            scope.end()

    def stop_if_complete(self) -> None:
        if self.accumulator.is_complete:
            self.stop_recording()


class _StreamProxy(wrapt.ObjectProxy):  # type: ignore[misc,type-arg,unused-ignore]
    def __init__(self, stream: Any, recorder: StreamRecorder, owner: object = None) -> None:
        super().__init__(stream)
        self._self_recorder = recorder
        self._self_accumulator = recorder.accumulator
        # The first read runs in the scope, because it may send the request, or read the response to
        # one that was sent before the scope started.
        self._self_activation: ScopeActivation | None = ScopeActivation(
            recorder.scope, recording_context.get()
        )
        # An iterator keeps its stream alive, so that only collecting both counts as abandonment.
        self._self_owner = owner
        weakref.finalize(
            self, recorder.stop_recording if owner is None else recorder.stop_if_complete
        ).atexit = False

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def _self_wrap_inner(self, inner: Any) -> Any:
        return (
            self
            if inner is self.__wrapped__
            else _select_proxy_type(inner)(inner, self._self_recorder, self)
        )

    def _self_handle_error(self, error: BaseException) -> None:
        is_exhausted = isinstance(error, StopIteration | StopAsyncIteration)
        self._self_recorder.stop_recording(
            None if is_exhausted else error, is_exhausted=is_exhausted
        )

    def _self_read_chunk(self, step: Any, *args: Any) -> Any:
        accumulator = self._self_accumulator
        accumulator.is_reading = True
        try:
            if activation := self._self_activation:
                self._self_activation = None
                with activation:
                    chunk = step(*args)
            else:
                chunk = step(*args)
        except BaseException as error:
            self._self_handle_error(error)
            raise
        accumulator.add_chunk(chunk)
        return chunk

    async def _self_await_chunk(self, step: Any, *args: Any) -> Any:
        accumulator = self._self_accumulator
        accumulator.is_reading = True
        try:
            if activation := self._self_activation:
                self._self_activation = None
                with activation:
                    chunk = await step(*args)
            else:
                chunk = await step(*args)
        except BaseException as error:
            self._self_handle_error(error)
            raise
        accumulator.add_chunk(chunk)
        return chunk

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.__wrapped__, name)
        if name in ("send", "throw"):
            return lambda *args: self._self_read_chunk(attribute, *args)
        if name in ("asend", "athrow"):
            return lambda *args: self._self_await_chunk(attribute, *args)
        if name not in ("close", "aclose"):
            return attribute

        def close_stream(*args: Any, **kwargs: Any) -> Any:
            self._self_recorder.stop_recording()
            return attribute(*args, **kwargs)

        return close_stream

    def __enter__(self) -> Any:
        return self._self_wrap_inner(self.__wrapped__.__enter__())

    def __exit__(self, *exc_info: Any) -> Any:
        self._self_recorder.stop_recording(exc_info[1])
        return self.__wrapped__.__exit__(*exc_info)

    async def __aenter__(self) -> Any:
        return self._self_wrap_inner(await self.__wrapped__.__aenter__())

    async def __aexit__(self, *exc_info: Any) -> Any:
        self._self_recorder.stop_recording(exc_info[1])
        return await self.__wrapped__.__aexit__(*exc_info)


class _IterableProxy(_StreamProxy):
    def __iter__(self) -> Any:
        return self._self_wrap_inner(iter(self.__wrapped__))


class _IteratorProxy(_IterableProxy):
    def __next__(self) -> Any:
        return self._self_read_chunk(self.__wrapped__.__next__)


class _AsyncIterableProxy(_StreamProxy):
    __iter__ = None  # type: ignore[assignment,unused-ignore]

    def __aiter__(self) -> Any:
        return self._self_wrap_inner(aiter(self.__wrapped__))


class _AsyncIteratorProxy(_AsyncIterableProxy):
    def __anext__(self) -> Any:
        return self._self_await_chunk(self.__wrapped__.__anext__)


def _select_proxy_type(stream: object) -> type[_StreamProxy]:
    for method_name, proxy_type in (
        ("__anext__", _AsyncIteratorProxy),
        ("__aiter__", _AsyncIterableProxy),
        ("__next__", _IteratorProxy),
        ("__iter__", _IterableProxy),
        ("__enter__", _StreamProxy),
        ("__aenter__", _StreamProxy),
    ):
        if getattr(stream, method_name, None):
            return proxy_type
    suggestion = "; await it first" if inspect.isawaitable(stream) else ""
    raise TypeError(
        f"chunks must be iterable or async iterable, not {type(stream).__name__}{suggestion}"
    )


def wrap_stream[S](scope: BaseScope, stream: S) -> S:
    """Return a proxy of `stream` that records its chunks in `scope`."""
    proxy_type = _select_proxy_type(stream)  # Raises for a non-stream, before the scope is started.
    if is_claimed(scope):  # The HTTP client is reading it into this scope already.
        return stream
    return proxy_type(stream, StreamRecorder(scope))  # type: ignore[return-value,unused-ignore]


def is_stream(value: object) -> bool:
    """Whether a function's result is an SDK's stream, and not a file, a cursor or a container."""
    value_type = type(value)
    is_iterator = hasattr(value_type, "__next__") or hasattr(value_type, "__anext__")
    return (
        "Stream" in value_type.__name__
        and not hasattr(value_type, "read")
        and (is_iterator or "Event" in value_type.__name__)
    )
