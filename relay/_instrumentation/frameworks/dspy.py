"""Records DSPy's modules and tools through its callback API."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from dspy.utils import callback

from relay._atof.constants import Json
from relay._instrumentation.patching import suppress_errors
from relay._scopes import api
from relay._scopes.blocks import add_scope_finder, is_recording
from relay._scopes.pending_calls import PendingModelCall
from relay._scopes.scope import Scope, current
from relay._util.handle import Handle

_suppress_errors = suppress_errors("dspy")


class _Callback(callback.BaseCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self._scopes: dict[str | None, Scope] = {}
        self._model_calls: dict[str | None, PendingModelCall] = {}
        #: The parent scope of each model call in progress. The callback opens no scope for those.
        self._model_call_parents: dict[str | None, Scope | None] = {}

    def get_active_scope(self) -> Scope | None:
        call_id = callback.ACTIVE_CALL_ID.get()
        return self._scopes.get(call_id) or self._model_call_parents.get(call_id)

    @_suppress_errors
    def on_module_start(self, call_id: str, instance: Any, inputs: Json) -> None:
        if is_recording():
            # A module called by the program or by a tool is an agent. Nested modules are its steps.
            parent = self.get_active_scope()
            create_scope = api.scope if parent and parent.category != "tool" else api.agent
            module_input = inputs.get("kwargs") if not inputs.get("args") else inputs
            self._scopes[call_id] = create_scope(type(instance).__name__, module_input).start()

    @_suppress_errors
    def on_tool_start(self, call_id: str, instance: Any, inputs: Json) -> None:
        if is_recording():
            self._scopes[call_id] = api.tool(instance.name, inputs.get("kwargs", inputs)).start()

    @_suppress_errors
    def on_module_end(
        self, call_id: str, outputs: Any, exception: BaseException | None = None
    ) -> None:
        if scope := self._scopes.pop(call_id, None):
            scope.end(getattr(outputs, "_store", outputs), error=exception)

    on_tool_end = on_module_end

    @_suppress_errors
    def on_lm_start(self, call_id: str, instance: Any, inputs: Json) -> None:
        request = {"model": instance.model, "prompt": inputs.get("prompt")}
        self._model_call_parents[call_id] = parent = current()
        self._model_calls[call_id] = PendingModelCall(lambda: (instance.model, request), parent)

    @_suppress_errors
    def on_lm_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        self._model_call_parents.pop(call_id, None)
        if pending_call := self._model_calls.pop(call_id, None):
            pending_call.end_call(lambda: outputs, exception)


def install_integration(dspy: ModuleType) -> Iterator[Handle]:
    callback.register_callback(relay_callback := _Callback())
    yield Handle(lambda: callback.unregister_callback(relay_callback))
    yield add_scope_finder(relay_callback.get_active_scope)
