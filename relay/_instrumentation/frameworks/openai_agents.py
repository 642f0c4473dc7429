"""Records the OpenAI Agents SDK through a trace processor."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from agents import RunConfig, tracing

from relay._atof.constants import Json
from relay._instrumentation.frameworks.openai_agents_disabled import (
    get_mirror,
    mirror_disabled_traces,
)
from relay._instrumentation.patching import (
    AnyFunction,
    patch_attribute,
    suppress_errors,
    warn_incompatible,
    wrap_in_context,
)
from relay._providers.parts import parse_arguments
from relay._scopes import api
from relay._scopes.blocks import (
    add_scope_finder,
    is_recording,
    override_recording_context,
    set_variable,
)
from relay._scopes.layers import select_parent
from relay._scopes.losses import report_loss
from relay._scopes.model_recording import get_response
from relay._scopes.outcomes import Paused
from relay._scopes.pending_calls import PendingModelCall
from relay._scopes.scope import Scope, current
from relay._util.errors import RelayError
from relay._util.handle import Handle
from relay.codecs import decode_response

_HAS_TOOL_START_HOOK = hasattr(tracing.TracingProcessor, "on_local_tool_start")
#: The input of the run that is starting, until its first agent consumes it.
_run_input: ContextVar[list[Any] | None] = ContextVar("relay.agents_input", default=None)


class SpanError(RelayError):
    """The error recorded for a span that the SDK marked as failed."""


class _OpenSpan:
    """A span or trace that has started."""

    def __init__(
        self, parent_scope: Scope | None, parent_span: _OpenSpan | None, data: Any
    ) -> None:
        self.parent_scope = parent_scope
        self.parent_span = parent_span
        self.data = data
        #: The trace's metadata. Agents carry it too, because each outermost agent is a run.
        self.metadata: Json = parent_span.metadata if parent_span else {}
        #: None for a model call, and for a tool until its arguments are known.
        self.scope: Scope | None = None
        self.call_id: str | None = None
        #: The exception that was being handled at the start, which is not this span's.
        self.preexisting_error = sys.exception()
        #: For an agent, its model's latest response.
        self.response: Any = None
        self.model_call: PendingModelCall | None = None
        #: For a tool, whether it ran, as opposed to waiting for approval.
        self.has_run = not _HAS_TOOL_START_HOOK
        #: For an agent, whether one of its tools is waiting for approval.
        self.is_paused = False
        #: The handoff scope that becomes the parent of the next agent started under this span.
        self.handoff: Scope | None = None
        #: The scopes of agents that handed off, and of their handoffs. They end with this span.
        self.deferred_scopes: list[Scope] = []


class _Processor(tracing.TracingProcessor):
    def __init__(self) -> None:
        self.is_active = False
        self._open_spans: dict[str | None, _OpenSpan] = {}

    def get_active_scope(self) -> Scope | None:
        if not self._open_spans:
            return None
        span, trace = map(get_mirror, (tracing.get_current_span(), tracing.get_current_trace()))
        open_span = self._open_spans.get(
            span.span_id if span else trace.trace_id if trace else None
        )
        return self._ensure_scope(open_span) if open_span else None

    def _ensure_scope(self, open_span: _OpenSpan) -> Scope | None:
        if open_span.scope is None and (data := open_span.data).type == "function":
            arguments, parent = data.input and parse_arguments(data.input), open_span.parent_scope
            tool = api.tool(data.name, arguments, call_id=open_span.call_id, parent=parent)
            open_span.scope = tool.start()
        return open_span.scope or open_span.parent_scope

    def on_trace_start(self, trace: Any) -> None:
        if self.is_active and is_recording():
            open_span = _OpenSpan(current(), None, None)
            open_span.metadata = dict(getattr(trace, "metadata", None) or {})
            if group_id := getattr(trace, "group_id", None):
                open_span.metadata["session_id"] = group_id
            open_span.scope = api.scope(trace.name, metadata=open_span.metadata).start()
            self._open_spans[trace.trace_id] = open_span

    def on_trace_end(self, trace: Any) -> None:
        if open_span := self._open_spans.pop(trace.trace_id, None):
            _close_span(open_span, None, None)

    def on_span_end(self, span: Any) -> None:
        if open_span := self._open_spans.pop(span.span_id, None):
            try:
                self._end_span(span, open_span)
            except Exception as error:
                reason = warn_incompatible("openai-agents", error)
                report_loss(reason, open_span.scope or open_span.parent_scope)
                _close_span(open_span, None, None)

    def on_function_tool_call_id(self, span: Any, call_id: str) -> None:
        if open_span := self._open_spans.get(span.span_id):
            open_span.call_id = call_id

    def on_local_tool_start(self, span: Any) -> None:
        if (current_span := get_mirror(tracing.get_current_span())) and (
            open_span := self._open_spans.get(current_span.span_id)
        ):
            open_span.has_run = True
            self._ensure_scope(open_span)  # The tool's arguments are known by now.

    def shutdown(self) -> None:
        pass

    def force_flush(self) -> None:
        pass

    @suppress_errors("openai-agents")
    def on_span_start(self, span: Any) -> None:
        if not (self.is_active and is_recording()):
            return
        data, parent_span = span.span_data, self._open_spans.get(span.parent_id or span.trace_id)
        span_scope = self._ensure_scope(parent_span) if parent_span else None
        parent = select_parent(span_scope, self.get_active_scope)
        open_span = self._open_spans[span.span_id] = _OpenSpan(parent, parent_span, data)
        if data.type == "agent":
            if parent_span and parent_span.handoff:
                parent, parent_span.handoff = parent_span.handoff, None
            agent_input = pending_inputs.pop() if (pending_inputs := _run_input.get()) else None
            open_span.scope = api.agent(
                data.name, agent_input, parent=parent, metadata=open_span.metadata
            ).start()
        elif data.type in ("response", "generation"):
            open_span.model_call = PendingModelCall(lambda: _build_request(data), parent)
        elif data.type == "function" and not _HAS_TOOL_START_HOOK:
            self._ensure_scope(open_span)
        elif data.type == "guardrail":
            open_span.scope = api.scope(data.name, category="guardrail", parent=parent).start()
        elif data.type == "custom":
            open_span.scope = api.scope(data.name, data.data or None, parent=parent).start()
        elif data.type not in ("function", "handoff"):
            name = getattr(data, "name", None) or data.type
            open_span.scope = api.scope(name, parent=parent).start()

    def _end_span(self, span: Any, open_span: _OpenSpan) -> None:
        data, output = open_span.data, None
        error = sys.exception()
        # The SDK reports a cancellation as an error, or not at all. A span ends while the exception
        # is propagating, so a cancellation is read from `sys.exception`, and other errors from the
        # span.
        if error is open_span.preexisting_error or error is None or isinstance(error, Exception):
            error = SpanError(_format_span_error(span.error)) if span.error else None
        if data.type == "function":
            self._ensure_scope(open_span)
            output = data.output
            if not (open_span.has_run or error or output):
                error = Paused({"tool": data.name, "arguments": parse_arguments(data.input)})
                if agent := _find_enclosing_agent(open_span):
                    agent.is_paused = True
        elif data.type == "agent":
            error = error or (Paused() if open_span.is_paused else None)
            response = decode_response(open_span.response)
            if response and not response.message.tool_calls:
                output = response.message.content
        elif data.type == "guardrail":
            output = {"triggered": data.triggered}
        elif data.type == "custom":
            output = data.data or None  # The program may have added to it since the start.
        elif data.type == "handoff":
            _record_handoff(open_span)
        elif call := open_span.model_call:
            call.end_call(lambda: _build_response(data), error)
            if agent := _find_enclosing_agent(open_span):
                agent.response = (
                    get_response(call.http_scope) if call.http_scope else _build_response(data)
                )
        if not (open_span.parent_span and open_span.scope in open_span.parent_span.deferred_scopes):
            _close_span(open_span, None if error else output, error)


def _close_span(open_span: _OpenSpan, output: Any, error: BaseException | None) -> None:
    while open_span.deferred_scopes:
        open_span.deferred_scopes.pop().end()
    if open_span.scope:
        open_span.scope.end(output, error=error)


def _find_enclosing_agent(open_span: _OpenSpan) -> _OpenSpan | None:
    parent_span = open_span.parent_span
    while parent_span and not (parent_span.data and parent_span.data.type == "agent"):
        parent_span = parent_span.parent_span
    return parent_span


def _record_handoff(open_span: _OpenSpan) -> None:
    """Nest the next agent under the tool call that selected it, so that both are in one run."""
    target, agent = open_span.data.to_agent, _find_enclosing_agent(open_span)
    if not (target and agent and agent.scope and agent.parent_span):
        return
    # The span does not identify the call. The SDK uses the first call that names no tool.
    response = decode_response(agent.response)
    calls = response.message.tool_calls if response else ()
    hosted_call_ids = {result.call_id for result in response.message.results} if response else set()
    tool_names = agent.data.tools or ()
    call = next(
        (call for call in calls if call.name not in tool_names and call.id not in hosted_call_ids),
        None,
    )
    name, arguments, call_id = (
        (call.name, call.arguments, call.id) if call else ("handoff", None, None)
    )
    handoff = api.tool(
        name, parse_arguments(arguments), call_id=call_id, parent=open_span.parent_scope
    ).start()
    handoff.output = {"assistant": target}
    agent.parent_span.handoff = handoff
    agent.parent_span.deferred_scopes += [agent.scope, handoff]


def _build_request(data: Any) -> tuple[str, Json]:
    if data.type == "response":
        model = getattr(data.response, "model", None) or "unknown"
        return model, {"model": model, "input": data.input}
    model = str(data.model or "unknown")
    return model, {"model": model, "messages": list(data.input or ())}


def _build_response(data: Any) -> Any:
    if data.type == "response":
        return data.response
    first_output = data.output[0] if data.output else None
    if first_output and first_output.get("object") == "response":
        return first_output
    return {"choices": [{"message": first_output}], "usage": data.usage}


def _format_span_error(error: Json) -> str:
    cause = (error.get("data") or {}).get("error")
    return f"{error['message']}: {cause}" if cause else str(error["message"])


_processor = _Processor()


def _wrap_set_processors(set_processors: AnyFunction) -> AnyFunction:
    # Users replace the processors to stop the upload to OpenAI, not to disable Relay.
    return lambda provider, processors: set_processors(
        provider,
        [*(processor for processor in processors if processor is not _processor), _processor],
    )


@contextlib.contextmanager
def _enter_run(
    runner: object, starting_agent: object, input: object, **kwargs: Any
) -> Iterator[None]:
    config, key = kwargs.get("run_config"), "trace_include_sensitive_data"
    includes_content = config.get(key) if type(config) is dict else getattr(config, key, None)
    includes_content = getattr(RunConfig(), key) if includes_content is None else includes_content
    is_resuming = not isinstance(input, str | list)
    with contextlib.ExitStack() as stack:
        stack.enter_context(set_variable(_run_input, None if is_resuming else [input]))
        if not includes_content:
            stack.enter_context(override_recording_context(hides_content=True))
        yield


def install_integration(agents: ModuleType) -> Iterator[Handle]:
    provider = tracing.get_trace_provider()
    # The SDK cannot remove a single processor, so Relay's stays registered and is deactivated.
    processors = getattr(getattr(provider, "_multi_processor", None), "_processors", ())
    if _processor not in processors:
        provider.register_processor(_processor)
    _processor.is_active = True
    yield Handle(lambda: setattr(_processor, "is_active", False))
    yield add_scope_finder(_processor.get_active_scope)
    yield patch_attribute(type(provider), "set_processors", _wrap_set_processors)
    yield from mirror_disabled_traces(type(provider), _processor)
    wrap_run = functools.partial(wrap_in_context, _enter_run)
    yield patch_attribute(agents.run.AgentRunner, "run", functools.partial(wrap_run, is_async=True))
    yield patch_attribute(agents.run.AgentRunner, "run_streamed", wrap_run)
