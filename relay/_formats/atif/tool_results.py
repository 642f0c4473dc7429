"""Pairs the results in an ATIF trajectory with their tool calls, and creates the tools' spans."""

import itertools

from relay._atof.constants import Json
from relay._formats.atif import model
from relay._formats.atif.parts import get_media_source
from relay._formats.atif.span_factory import (
    STATUSES,
    SpanFactory,
    get_subagent_spans,
    has_relay_invocation,
)
from relay._providers.messages import Content, ToolResult, to_parts
from relay._providers.parts import parse_media_url
from relay._spans.span import Span
from relay._spans.transcript import Step, ToolInvocation
from relay._util.dicts import ensure_dict, list_dicts

#: The values of ``extra.status`` with which other producers report a tool that did not complete.
_FOREIGN_STATUSES = {
    **dict.fromkeys(("error", "errored", "failed", "failure", "timeout", "timed_out"), "error"),
    **dict.fromkeys(("cancelled", "canceled", "aborted", "interrupted"), "cancelled"),
    **dict.fromkeys(("incomplete", "in_progress", "pending", "running"), "incomplete"),
}
_FOREIGN_ERROR_KEYS = ("is_error", "isError", "tool_result_is_error", "error")


class ToolCallReader:
    """Reads the tool calls and the results of one agent, whose span is `parent`."""

    def __init__(self, spans: SpanFactory, parent: Span) -> None:
        self._spans = spans
        self._parent = parent
        self._result_indexes = itertools.count()
        # Each tool call and its ``extra``, by call id.
        self._calls: dict[str, tuple[ToolInvocation, Json]] = {}
        # Attempts that took their times from the tool call, because their result has none.
        self._attempts_timed_by_call: set[Span] = set()

    def read_calls(self, atif_step: model.Step) -> list[ToolInvocation]:
        calls = []
        tool_calls, step_extra = atif_step.tool_calls or (), atif_step.extra or {}
        for tool_call in tool_calls:
            call_id, extra = tool_call.tool_call_id, tool_call.extra or {}
            # Some of Harbor's converters report a call's outcome on its step.
            details = ensure_dict(ensure_dict(step_extra.get("tool_call_details")).get(call_id))
            if "status" in details:
                extra = {"status": details["status"]} | extra
            if len(tool_calls) == 1 and step_extra.get("tool_result_is_error"):
                extra = extra | {"is_error": True}
            calls.append(
                ToolInvocation(call_id, tool_call.function_name, tool_call.arguments, call_id)
            )
            self._calls[call_id] = calls[-1], extra
        return calls

    def has_scope(self, call: ToolInvocation) -> bool:
        """Whether Relay recorded a scope that executed `call`."""
        return call.id in self._calls and has_relay_invocation(self._calls[call.id][1])

    def attach_result(self, result: model.ObservationResult, step: Step) -> ToolInvocation | None:
        """Attach one result of `step` to its call and return that, or None if it has no call.

        A result that describes its own call appends that call to `step.calls`.
        """
        extra = result.extra or {}
        call_id = str(result.source_call_id or extra.get("source_call_id"))
        call, call_extra = self._calls.get(call_id, (None, extra))
        if call is None:
            pending_ids = [
                candidate.id
                for candidate in step.calls
                if candidate.id and not candidate.sent_result
            ]
            # Relay writes these for a tool message without a call, and for a mark's summary.
            is_unpaired = result.content is not None and (
                "from_message" in extra or step.kind == "mark"
            )
            if len(pending_ids) == 1:
                call, call_extra = self._calls[pending_ids[0]]
                call.is_pairing_inferred = True
            elif is_unpaired or extra.get("function_name") is not None:
                call = ToolInvocation(
                    "", str(extra.get("function_name") or ""), extra.get("arguments")
                )
                step.calls = [*step.calls, call]
            else:
                return None
        if not (has_relay_invocation(extra) or has_relay_invocation(call_extra)):
            extra = extra | _read_foreign_status(extra, call_extra)
        content = read_content(result.content or "")
        is_retry = call.attempts and call.attempts[-1].status in ("error", "cancelled")
        if call.sent_result and not is_retry:  # One result, split into several parts.
            content = [*to_parts(call.sent_result.content), *to_parts(content)]
        elif call.name and (not step.is_copied or self.has_scope(call)):
            self._add_attempts(call, call_extra, extra, result.content)
        # Relay 0.1 set ``is_error`` for a cancelled tool.
        is_error = bool(extra.get("is_error")) and not extra.get("status") == content == "cancelled"
        if extra.get("is_sent") is not False:
            is_error = is_error and extra.get("is_sent_as_error") is not False
            call.sent_result = ToolResult(call.id or None, call.name, content, is_error)
            call.sent_position = (0, next(self._result_indexes))
        return call

    def _add_attempts(
        self, call: ToolInvocation, call_extra: Json, extra: Json, content: model.Content | None
    ) -> None:
        """Append to `call` the earlier attempts in a result's `extra`, then the result's own.

        `call_extra` has the times and the error of only the last attempt. So they are removed from
        a previous attempt that took them from there.
        """
        parent = self._parent
        if call.attempts and call.attempts[-1] in self._attempts_timed_by_call:
            call.attempts[-1] = call.attempts[-1].replace(
                uuid=self._spans.generate_uuid(), start=None, end=None, error=None
            )
        for attempt in list_dicts(extra.get("earlier_attempts")):
            tool = self._spans.create_span(call.name, "tool", attempt, parent)
            call.attempts.append(tool.replace(input=call.arguments))
        has_invocation = "invocation" in extra
        span_extra = extra if has_invocation else call_extra
        tool = self._spans.create_span(call.name, "tool", span_extra, parent)
        # The status of a recorded scope takes precedence over what the model was sent.
        if not has_relay_invocation(span_extra):
            tool = tool.replace(status="error" if extra.get("is_error") else "completed")
        if extra.get("status") in STATUSES:
            tool = tool.replace(status=extra["status"])
        output = extra.get("tool_output", content)
        is_placeholder = tool.status != "completed" and output == tool.error_text
        tool = tool.replace(
            input=call.arguments,
            output=None if is_placeholder else output,
            call_id=call.provider_id,
        )
        call.attempts.append(tool)
        if not has_invocation:
            self._attempts_timed_by_call.add(tool)

    def finish_call(self, call: ToolInvocation) -> list[Span]:
        """Return a span for each attempt of `call`, with its subagents as their children."""
        if call.id.startswith("subagent:"):
            return [subagent.scope for subagent in call.transcripts if subagent.scope]
        call_extra = self._calls[call.id][1] if call.id in self._calls else {}
        is_invocation_used = call.attempts and call.attempts[-1] in self._attempts_timed_by_call
        if not is_invocation_used and "invocation" in call_extra:
            # The last attempt ran, although it produced no result.
            span = self._spans.create_span(call.name, "tool", call_extra, self._parent)
            if not call.attempts or span.status in ("incomplete", "paused"):
                call.attempts.append(span.replace(input=call.arguments))
        for subagent in call.transcripts if call.attempts else ():
            uuids = [tool.uuid for tool in call.attempts]
            tool = call.attempts[index := uuids.index(subagent.id) if subagent.id in uuids else -1]
            children = (*tool.children, *get_subagent_spans(subagent, tool))
            call.attempts[index] = tool.replace(children=children)
        return call.attempts


def _read_foreign_status(result_extra: Json, call_extra: Json) -> Json:
    """Return Relay's ``status`` and ``is_error`` keys for the outcome that a producer reports."""
    extras = (result_extra, call_extra, ensure_dict(call_extra.get("invocation")))
    for extra in extras:
        status = _FOREIGN_STATUSES.get(str(extra.get("status")).lower())
        # A call that has a result is no longer pending, whatever its status was when it was made.
        if status and (status != "incomplete" or extra is result_extra):
            return {"status": status} | ({"is_error": True} if status == "error" else {})
    if any(
        extra.get(key) not in (None, False, "", "false", {}, [])
        for extra in extras
        for key in _FOREIGN_ERROR_KEYS
    ):
        return {"status": "error", "is_error": True}
    return {}


def read_content(content: model.Content) -> Content:
    if isinstance(content, str):
        return content
    return [
        parse_media_url(source["path"], source["media_type"])
        if (source := get_media_source(part))
        else part.get("text") or ""
        for part in content
    ]
