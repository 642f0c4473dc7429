"""Pending calls, and the intercepts that may block, answer or modify them."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from relay._atof.constants import INTERCEPTED, Json
from relay._bus.recording_context import get_recording_context
from relay._scopes.layers import find_enclosing
from relay._scopes.model_call import ModelCall
from relay._scopes.options import UNSET
from relay._util.handle import Handle
from relay._values.snapshot import exclude_fields
lazy from relay._values.argument_states import ArgumentState, copy_arguments
lazy from relay._values.receiver_states import ReceiverState


class Call:
    """A call that is about to be made, as a `relay.intercept` function sees it.

    It is either a call of a decorated function, or a call to a model over HTTP.

    Attributes:
        category: The call's ATOF category, such as ``"llm"`` or ``"tool"``.
        name: The name of the model, or of the function's scope.
        input: A function's arguments by name, or a model's request. Mutate or replace it to modify
            the call.
    """

    def __init__(self, category: str, name: str, input: Any) -> None:
        self.category = category
        self.name = name
        self.input = input
        self._answer: Any = UNSET
        self._result_callbacks: list[Callable[[Any], Any]] = []

    def answer(self, value: Any) -> None:
        """Skip the call and any later intercepts, and return `value` to the caller.

        For a call to a model over HTTP, `value` is the provider's response as a dict, or only its
        text.
        """
        self._answer = value

    def after(self, function: Callable[[Any], Any]) -> None:
        """Call `function` with the call's result, in the caller's thread or task.

        If `function` returns anything but None, that value replaces the result. It is not called if
        the call fails. A stream from a model over HTTP is read to its end first, and `function`
        receives the complete response. Several callbacks run in reverse order of registration.
        """
        self._result_callbacks.append(function)

    def __repr__(self) -> str:
        return f"<relay.Call {self.category} {self.name!r}>"


class RecordableInput(NamedTuple):
    """A call's name and input, as one of the layers that see the call would record them."""

    name: str
    request: Any
    argument_states: dict[str, ArgumentState]
    receiver: ReceiverState | None = None


class Intercept(NamedTuple):
    function: Callable[[Call], object]
    categories: frozenset[str | None] | None


#: The category of a provider request that Relay cannot record. Only a replay receives it.
UNRECORDED = "unrecorded"
#: The categories of free requests, such as token counts. Only a replay receives them,
#: and it reports no miss for an optional one.
QUERY, OPTIONAL_QUERY = "query", "optional query"

#: A host and a port, which is None for the default port of HTTP or HTTPS.
type Address = tuple[str, int | None]


class CallHandlers(NamedTuple):
    """The handlers for one call. A caller that serves several programs can pass its own."""

    #: In the order they run.
    intercepts: tuple[Intercept, ...] = ()
    #: A replay's matcher, which is called if no intercept has answered the call.
    answer_call: Callable[[Interception], None] | None = None
    #: The addresses that a replay blocks besides those of providers. None if it blocks nothing.
    blocked_addresses: set[Address] | None = None
    #: An evaluation's matcher for the current trial, which is called before the replay's.
    reuse_call: Callable[[Interception], None] | None = None


_NO_HANDLERS = CallHandlers()


class ActiveReplay(Protocol):
    blocked_addresses: set[Address] | None
    #: Whether the recording has calls of the Responses API, and none used a WebSocket.
    has_only_http_responses: bool

    def answer_call(self, interception: Interception) -> None: ...

    def resolve_replay(self) -> ActiveReplay | None:
        """Return the replay to use, which differs once a parent process has left this one."""

    def wrap_job(self, job: Callable[..., object]) -> Callable[..., object]:
        """Wrap a pool's `job` so that the replay is active in the process that runs it."""

    def create_activator(self) -> Callable[[], object]:
        """Return a picklable function that activates the replay in a subprocess."""


class _HandlerRegistry:
    """The intercepts and the replays of this process."""

    def __init__(self) -> None:
        #: Whether any intercept or replay is registered. Calls check this first.
        self.is_active = False
        self._intercepts: list[Intercept] = []
        self._replays: list[ActiveReplay] = []
        self._reuse_holders: list[object] = []
        self._local_replay: ContextVar[ActiveReplay | None] = ContextVar(
            "relay.replay", default=None
        )

    def __reduce__(self) -> str:
        return "registry"  # cloudpickle copies the globals of a decorated function's wrapper.

    def add_intercept(self, intercept: Intercept) -> Handle:
        return self._add_item(self._intercepts, intercept)

    def add_replay(self, replay: ActiveReplay) -> Handle:
        token, handle = self._local_replay.set(replay), self._add_item(self._replays, replay)

        def remove_replay() -> None:
            handle.remove()
            with contextlib.suppress(ValueError):  # A fixture may end in another context.
                self._local_replay.reset(token)

        return Handle(remove_replay)

    def enable_reuse(self) -> Handle:
        """Make calls consult the `reuse_call` of their recording context."""
        return self._add_item(self._reuse_holders, object())

    def get_replay(self) -> ActiveReplay | None:
        """Return the replay of this context.

        A context without one uses the most recent replay, so that an unrelated thread cannot reach
        a provider.
        """
        replay = self.get_local_replay() or (self._replays[-1] if self._replays else None)
        return replay and replay.resolve_replay()

    def get_local_replay(self) -> ActiveReplay | None:
        """Return the replay that this context entered or inherited, if it is still active."""
        return replay if (replay := self._local_replay.get()) in self._replays else None

    def get_handlers(self) -> CallHandlers:
        if not self.is_active:
            return _NO_HANDLERS
        intercepts = tuple(self._intercepts)
        reuse_call = get_recording_context().reuse_call if self._reuse_holders else None
        if replay := self.get_replay():
            return CallHandlers(
                intercepts, replay.answer_call, replay.blocked_addresses, reuse_call
            )
        return CallHandlers(intercepts, None, None, reuse_call)

    def _add_item[T](self, items: list[T], item: T) -> Handle:
        def remove_item() -> None:
            items.remove(item)
            self._update_flags()

        items.append(item)
        self._update_flags()
        return Handle(remove_item)

    def _update_flags(self) -> None:
        self.is_active = bool(self._intercepts or self._replays or self._reuse_holders)
        ModelCall.copies_request = bool(self._replays or self._reuse_holders)


registry = _HandlerRegistry()
_running_intercepts: ContextVar[tuple[Intercept, ...]] = ContextVar(
    "relay.intercepting", default=()
)


class Interception:
    """Runs the intercepts on one call, and holds their result.

    Each layer that can modify a call, such as a decorator or an HTTP client, creates an instance.
    """

    def __init__(
        self,
        handlers: CallHandlers,
        category: str,
        name: str,
        input: Any,
        *,
        is_http: bool = False,
        exclude: frozenset[str] = frozenset(),
        other_arguments: Json | None = None,
        function: object = None,
        instance: object = None,
        receiver: ReceiverState | None = None,
        path: str = "",
        schema: str | None = None,
        request_options: Json | None = None,
    ) -> None:
        self.exclude, self.receiver = exclude, receiver
        self.call = call = Call(category, name, input)
        self.is_http = is_http
        #: The arguments beside the one that is a request, and so is the input of `call`.
        self.other_arguments = other_arguments or {}
        #: The decorated function, or None for an HTTP call, and a method's ``self`` or ``cls``.
        self.function, self.instance = function, instance
        #: The path of an HTTP call, and the schema of its API if that is known.
        self.path, self.schema = path, schema
        #: The ``relay.request_options`` of an HTTP call.
        self.request_options = request_options
        self._has_intercepts = bool(handlers.intercepts)
        #: The exception to raise instead of making the call, if it was blocked.
        self.error: BaseException | None = None
        #: The metadata to add to the call's scope.
        self.metadata: Json = {}
        running_intercepts = _running_intercepts.get()
        try:
            for intercept in handlers.intercepts if category != UNRECORDED else ():
                is_applicable = intercept.categories is None or category in intercept.categories
                # An intercept may itself make calls, such as to a judge model. It is not re-entered
                # for those.
                if is_applicable and intercept not in running_intercepts and not self.is_answered:
                    token = _running_intercepts.set((*running_intercepts, intercept))
                    try:
                        intercept.function(call)
                    finally:
                        _running_intercepts.reset(token)
            if self.is_answered:
                self.metadata[INTERCEPTED] = "answered"
            elif handlers.reuse_call:
                handlers.reuse_call(self)
            if handlers.answer_call and not self.is_answered:
                handlers.answer_call(self)
        except BaseException as error:
            self.error, self.metadata[INTERCEPTED] = error, "blocked"

    def list_recordable_inputs(self) -> list[RecordableInput]:
        """Return each input that a log may have for this call, outermost layer first."""
        call = self.call
        if self.is_http and not self._has_intercepts:
            inputs = [RecordableInput(call.name, call.input, {})]
        else:
            arguments = exclude_fields(call.input, self.exclude)
            inputs = [RecordableInput(call.name, *copy_arguments(arguments), self.receiver)]
        outer = find_enclosing(call.category) if self.is_http else None
        if outer and (model_call := outer._model_call) and not model_call.is_claimed:
            request, states = copy_arguments(
                exclude_fields(model_call.request, outer._options.exclude)
            )
            states = model_call.argument_states or states
            inputs.insert(0, RecordableInput(outer.name, request, states, outer._receiver))
        return inputs

    @property
    def is_answered(self) -> bool:
        return self.call._answer is not UNSET

    @property
    def answer(self) -> Any:
        return self.call._answer

    @property
    def has_result_callbacks(self) -> bool:
        return bool(self.call._result_callbacks)

    def apply_result_callbacks(self, value: Any) -> Any:
        """Pass `value` through the `Call.after` callbacks, in reverse order of registration."""
        for function in reversed(self.call._result_callbacks):
            if (replacement := function(value)) is not None:
                value = replacement
        return value


def raise_if_replaying(handlers: CallHandlers, name: str) -> None:
    """Raise the replay's error, if any, for a provider call that Relay cannot record."""
    if error := Interception(handlers, UNRECORDED, name, None).error:
        raise error
