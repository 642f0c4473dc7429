"""Records LangChain and LangGraph through a callback handler that is added to every run."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any
from uuid import UUID

from langchain_core.callbacks.base import BaseCallbackHandler
from langchain_core.tracers.base import BaseTracer
from langchain_core.tracers.context import register_configure_hook
lazy from langchain_core.messages import HumanMessage

from relay._atof.constants import QUESTION, STATUS, Json
from relay._bus.recording_context import get_recording_context
from relay._instrumentation.frameworks import langchain_messages
from relay._instrumentation.patching import suppress_errors
from relay._scopes import api
from relay._scopes.blocks import add_scope_finder, is_recording
from relay._scopes.layers import select_parent
from relay._scopes.losses import iter_calling_modules
from relay._scopes.outcomes import Paused, build_error_metadata
from relay._scopes.pending_calls import PendingModelCall
from relay._scopes.scope import Scope
from relay._util.errors import RelayError
from relay._util.handle import Handle

_CALLBACK_PREFIXES = ("relay.", "langchain_core.callbacks.")
_DEFAULT_GRAPH_NAME = "LangGraph"
_INTERNAL_METADATA_PREFIXES = ("ls_", "lc_", "langgraph_", "checkpoint_")
# Open model runs are capped, because LangChain never ends those that follow a failure in a batch.
_MAX_MODEL_RUNS = 10_000
_suppress_errors = suppress_errors("langchain")


class ToolError(RelayError):
    """The error recorded for a tool whose exception LangChain converted to a message."""


class _Handler(BaseCallbackHandler):
    # Make LangChain call this handler in the caller's task instead of a thread pool.
    run_inline = True

    def __init__(self) -> None:
        self._scopes: dict[UUID | None, Scope] = {}
        #: The parent scope of each hidden run. A hidden run's children attach to that scope.
        self._hidden_run_parents: dict[UUID | None, Scope | None] = {}
        self._model_runs: dict[UUID, PendingModelCall] = {}
        self._parent_run_ids: dict[UUID | None, UUID | None] = {}
        #: The runs with an interrupted child. An interrupted graph itself returns normally.
        self._pauses: dict[UUID | None, Paused] = {}
        self._cleanups: dict[UUID, Callable[[], object]] = {}

    def get_active_scope(self) -> Scope | None:
        """Return the scope of LangChain's current run."""
        if not self._scopes or not (module := sys.modules.get("langchain_core.runnables.config")):
            return None
        config = module.var_child_runnable_config.get()
        return self._get_scope(getattr(config and config.get("callbacks"), "parent_run_id", None))

    def _get_scope(self, run_id: UUID | None) -> Scope | None:
        return self._scopes.get(run_id) or self._hidden_run_parents.get(run_id)

    def _resolve_parent(self, run_id: UUID | None) -> Scope | None:
        return select_parent(self._get_scope(run_id), self.get_active_scope)

    @_suppress_errors
    def on_chain_start(
        self,
        serialized: Json | None,
        inputs: Any,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        **kwargs: Any,
    ) -> None:
        if not is_recording():
            return
        parent = self._resolve_parent(parent_run_id)
        self._parent_run_ids[run_id] = parent_run_id
        # A chain inside the user's LLM scope implements that call, and is not a separate step.
        is_in_model_call = parent and parent.category == "llm"
        if is_in_model_call or "langsmith:hidden" in (kwargs.get("tags") or ()):
            self._hidden_run_parents[run_id] = parent
            return
        name, metadata = _get_run_name(serialized, kwargs, "chain"), kwargs.get("metadata") or {}
        if _is_agent(name, metadata, parent, is_nested=bool(parent_run_id)):
            scope = api.agent(name, inputs, parent=parent)
        else:
            # Inside a graph, each step's input is the entire state again.
            scope = api.scope(name, None if "langgraph_step" in metadata else inputs, parent=parent)
        if not parent_run_id:
            scope.metadata = _extract_tags(kwargs)
        self._scopes[run_id] = scope.start()

    @_suppress_errors
    def on_chat_model_start(
        self, serialized: Json | None, messages: list[list[Any]], **kwargs: Any
    ) -> None:
        self._start_llm(serialized, messages[0], kwargs)

    @_suppress_errors
    def on_llm_start(self, serialized: Json | None, prompts: list[str], **kwargs: Any) -> None:
        self._start_llm(serialized, [HumanMessage(prompt) for prompt in prompts], kwargs)

    def _start_llm(self, serialized: Json | None, messages: list[Any], kwargs: Json) -> None:
        if not is_recording():
            return
        parameters, metadata = kwargs.get("invocation_params") or {}, kwargs.get("metadata") or {}
        model = metadata.get("ls_model_name") or _get_run_name(serialized, kwargs, "llm")
        if len(self._model_runs) >= _MAX_MODEL_RUNS:
            del self._model_runs[next(iter(self._model_runs))]
        self._model_runs[kwargs["run_id"]] = PendingModelCall(
            lambda: (model, langchain_messages.convert_request(model, messages, parameters)),
            self._resolve_parent(kwargs.get("parent_run_id")),
        )

    @_suppress_errors
    def on_llm_new_token(self, token: Any, *, run_id: UUID, **_: Any) -> None:
        if token and (pending_call := self._model_runs.get(run_id)):
            pending_call.record_first_token()

    @_suppress_errors
    def on_llm_end(self, response: Any, *, run_id: UUID, **_: Any) -> None:
        if pending_call := self._model_runs.pop(run_id, None):
            pending_call.end_call(lambda: langchain_messages.convert_response(response))

    @_suppress_errors
    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        result = kwargs.get("response")
        partial_response = result and langchain_messages.convert_response(result)
        has_content = partial_response and partial_response["choices"][0]["message"]["content"]
        if pending_call := self._model_runs.pop(run_id, None):
            pending_call.end_call(lambda: partial_response if has_content else None, error)

    @_suppress_errors
    def on_tool_start(
        self, serialized: Json | None, input_str: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        if is_recording():
            arguments = input_str if kwargs.get("inputs") is None else kwargs["inputs"]
            parent = self._resolve_parent(kwargs.get("parent_run_id"))
            name, call_id = _get_run_name(serialized, kwargs, "tool"), kwargs.get("tool_call_id")
            self._scopes[run_id] = api.tool(name, arguments, call_id=call_id, parent=parent).start()

    @_suppress_errors
    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if type(update := getattr(output, "update", None)) is dict:  # A LangGraph command.
            messages = reversed(list(update.get("messages") or ()))
            output = next(filter(_is_tool_message, messages), output)
        if not _is_tool_message(output):
            self._end_run(run_id, output)
        elif output.status == "error":
            self._end_run(run_id, error=ToolError(output.content))
        else:
            self._end_run(run_id, output.content)

    @_suppress_errors
    def on_retriever_start(
        self, serialized: Json | None, query: str, *, run_id: UUID, **kwargs: Any
    ) -> None:
        if is_recording():
            name = _get_run_name(serialized, kwargs, "retriever")
            parent = self._resolve_parent(kwargs.get("parent_run_id"))
            scope = api.scope(name, {"query": query}, category="retriever", parent=parent)
            self._scopes[run_id] = scope.start()
            self._end_with_task(run_id)

    def _end_with_task(self, run_id: UUID) -> None:
        """End a run when its task ends, since LangChain does not report a cancelled retriever."""
        with contextlib.suppress(RuntimeError):
            if task := asyncio.current_task():
                cancel_run = lambda _: self._end_run(run_id, error=GeneratorExit())  # noqa: E731
                task.add_done_callback(cancel_run)
                self._cleanups[run_id] = lambda: task.remove_done_callback(cancel_run)

    @_suppress_errors
    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        pause = self._pauses.get(run_id)
        self._end_run(run_id, None if pause else outputs, pause)

    @_suppress_errors
    def on_retriever_end(self, documents: Any, *, run_id: UUID, **_: Any) -> None:
        self._end_run(run_id, documents)

    @_suppress_errors
    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        outcome = build_error_metadata(error, capture=True)
        if outcome.get(STATUS) == "paused" and (parent_run_id := self._parent_run_ids.get(run_id)):
            self._pauses[parent_run_id] = Paused(outcome.get(QUESTION))
        self._end_run(run_id, error=error)

    on_tool_error = on_retriever_error = on_chain_error

    def _end_run(
        self, run_id: UUID, output: Any = None, error: BaseException | None = None
    ) -> None:
        self._hidden_run_parents.pop(run_id, None)
        self._parent_run_ids.pop(run_id, None)
        self._pauses.pop(run_id, None)
        if cleanup := self._cleanups.pop(run_id, None):
            cleanup()
        if scope := self._scopes.pop(run_id, None):
            scope.end(output, error=error)


# LangGraph applies a node's TracePolicy only to the payloads that it passes to tracers.
BaseTracer.register(_Handler)


def _extract_tags(kwargs: Json) -> Json:
    """Return the caller's metadata and tags for a run, with its ``thread_id`` as the session."""
    metadata = kwargs.get("metadata") or {}
    tags = {
        key: value
        for key, value in metadata.items()
        if not str(key).startswith(_INTERNAL_METADATA_PREFIXES)
    }
    if kwargs.get("tags"):
        tags["tags"] = kwargs["tags"]
    if "thread_id" in tags and "session_id" not in (get_recording_context().tags or ()):
        tags.setdefault("session_id", tags["thread_id"])
    return tags


def _is_tool_message(value: object) -> bool:
    return getattr(value, "type", None) == "tool"


def _get_run_name(serialized: Json | None, kwargs: Json, default: str) -> str:
    return str(kwargs.get("name") or (serialized or {}).get("name") or default)


def _is_agent(name: str, metadata: Json, parent: Scope | None, *, is_nested: bool) -> bool:
    """Whether a chain is an agent. A top-level graph is, and its nodes and subgraphs are not."""
    if name == "AgentExecutor":
        return True
    if not _is_graph_starting():
        return False
    if name == metadata.get("lc_agent_name") or parent is None or parent.category == "tool":
        return True
    # A graph without a name, run by the user's own agent, is that agent's body.
    return not is_nested and not (name == _DEFAULT_GRAPH_NAME and parent.category == "agent")


def _is_graph_starting() -> bool:
    # The callback receives only a name, which a graph and its nodes may share.
    callers = (name for name in iter_calling_modules() if not name.startswith(_CALLBACK_PREFIXES))
    return next(callers, None) in ("langgraph.pregel.main", "langgraph.pregel")


class _GlobalHandlerVariable:
    """Replaces the context variable that LangChain expects, so that all threads get the handler."""

    handler: _Handler | None = None

    def get(self, *_: object) -> _Handler | None:
        return self.handler


_hook = _GlobalHandlerVariable()
_hook_variable: ContextVar[Any] = _hook  # type: ignore[assignment]
register_configure_hook(_hook_variable, inheritable=True)


def install_integration(module: ModuleType) -> Iterator[Handle]:
    _hook.handler = handler = _Handler()
    yield Handle(lambda: setattr(_hook, "handler", None))
    yield add_scope_finder(handler.get_active_scope)
