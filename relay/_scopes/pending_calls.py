"""Model calls that a framework's callback registers before the request is sent.

The HTTP request is more accurate than the callback's payload. So the payload is recorded only if no
instrumented HTTP client records the request, as with a local model or a cache hit.
"""

from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic
from typing import Any

from relay._atof.constants import FIRST_TOKEN, LATE, Json
from relay._scopes.lifecycle import BaseScope
from relay._scopes.model_recording import ModelRecording
from relay._scopes.options import DEFAULT_OPTIONS, UNSET, ScopeOptions

_pending_calls: ContextVar[tuple[PendingModelCall, ...]] = ContextVar("relay.pending", default=())


class PendingModelCall:
    """A model call that a framework has registered, and that an HTTP client may still record.

    `describe_call` returns the model's name and the request. It is called only if they are needed.
    """

    def __init__(
        self, describe_call: Callable[[], tuple[str, Json]], parent: BaseScope | None
    ) -> None:
        self._describe_call = describe_call
        self._parent = parent
        self._start_time = monotonic()
        self._is_pending = True
        self._recording: ModelRecording | None = None
        #: The scope in which an HTTP client recorded this call, if any.
        self.http_scope: BaseScope | None = None
        #: Whether this call represents a request that no codec decodes.
        self.has_undecoded_request = False
        _pending_calls.set((*(call for call in _pending_calls.get() if call._is_pending), self))

    def record_first_token(self) -> None:
        if self._is_pending and (recording := self._start_recording()):
            recording.scope.metadata[FIRST_TOKEN] = monotonic() - self._start_time

    def end_call(
        self, read_response: Callable[[], Any], error: BaseException | None = None
    ) -> None:
        if recording := self._start_recording():
            recording.end_call(read_response(), error)

    def _start_recording(self) -> ModelRecording | None:
        if self._is_pending and not self.http_scope:
            name, request = self._describe_call()
            metadata = {LATE: monotonic() - self._start_time}
            self._recording = ModelRecording(
                "llm", name, request, DEFAULT_OPTIONS, metadata, self._parent
            )
        self._is_pending = False
        return self._recording


def start_request_recording(
    category: str, name: str, request: object, options: ScopeOptions, metadata: Json
) -> ModelRecording:
    """Start recording an HTTP call, under the parent of the most recent pending call if any.

    All pending calls are marked as recorded, because a framework registers the calls of a batch
    together, and they are indistinguishable.
    """
    calls = [call for call in _pending_calls.get() if call._is_pending]
    parents = [call._parent for call in calls if not call.http_scope]
    parent = parents[-1] if parents else UNSET
    recording = ModelRecording(category, name, request, options, metadata, parent)
    for call in calls if category == "llm" else ():
        call.http_scope = recording.scope
    return recording


def find_requestless_call() -> PendingModelCall | None:
    """Return a pending call that does not represent any HTTP request yet."""
    for call in reversed(_pending_calls.get()):
        if call._is_pending and not (call.http_scope or call.has_undecoded_request):
            return call
    return None
