"""Normalizes a run to a list of lines, which have no ids, times or order of concurrent work."""

import itertools
import math
import re
from collections.abc import Collection, Iterator

import attrs

from relay._atof.constants import Json
from relay._formats.diff.payloads import PayloadNormalizer, format_value, parse_json
from relay._formats.run_view import RunView
from relay._providers.messages import Content, to_parts
from relay._providers.parts import normalize_tool_definitions
from relay._providers.responses import is_warm_up
from relay._spans.call_keys import CallKey
from relay._spans.comparison import identify_media
from relay._spans.request_items import canonicalize_arguments
from relay._spans.span import Span
from relay._spans.transcript import AgentTranscript, Step, ToolInvocation
from relay._util.dicts import ensure_dict
from relay._util.sequences import count_common_prefix

# Steps of these kinds may run concurrently, so they are sorted. `ordering.py` compares their order.
_UNORDERED_STEP_KINDS = ("results", "delegation", "aside")
#: The text that a trajectory has in place of an attachment that it does not store.
_ATTACHMENT_PLACEHOLDER = re.compile(r"\[(?:[\w.+-]+/\S+|attachment): (?:\d+ bytes inline|\S+)\]")

type AgentPath = tuple[str, ...]


@attrs.frozen(order=True, cache_hash=True)
class Line:
    """One message, call, result, input, output or status. Equality uses only what is displayed."""

    #: The names of the enclosing agents, outermost first.
    agent_path: AgentPath
    label: str
    text: str
    span: Span | None = attrs.field(default=None, eq=False, order=False)
    #: The normalized payloads that `text` summarizes. Those of a model call include ``settings``.
    fields: Json = attrs.field(factory=dict, eq=False, order=False)


class LineBuilder:
    def __init__(
        self, run: RunView, *, steps_only: bool, replayed_tools: Collection[str] = ()
    ) -> None:
        """With `steps_only`, the lines have only what both a log and a trajectory record.

        The spans inside a tool whose name is in `replayed_tools` are omitted.
        """
        self._run, self._steps_only, self._replayed_tools = run, steps_only, replayed_tools
        self._normalizer = PayloadNormalizer(run.spans)
        self._settings: dict[bytes, Json] = {}
        transcripts = list(run.transcript.walk_transcripts())
        steps = [step for transcript in transcripts for step in transcript.steps]
        parents = [tool for step in steps for call in step.calls for tool in call.attempts]
        parents += filter(None, map(_get_own_scope, transcripts))
        parent_uuids = {span.uuid for span in parents}
        step_uuids = {step.span.uuid for step in steps if step.span and _displays_span(step)}
        #: The spans that have no step, by the uuid of the nearest tool or agent that encloses them.
        self._other_spans: dict[str | None, list[Span]] = {}
        stack: list[tuple[Span, str | None]] = [(span, None) for span in run.spans]
        while stack and not steps_only:
            span, parent_uuid = stack.pop()
            if span.uuid in parent_uuids:
                parent_uuid = span.uuid
            elif span.uuid not in step_uuids and not is_warm_up(span.input):
                self._other_spans.setdefault(parent_uuid, []).append(span)
            if not (span.category == "tool" and span.name in replayed_tools):
                stack += ((child, parent_uuid) for child in span.children)

    def build_lines(self) -> list[Line]:
        return list(self._iter_transcript_lines(self._run.transcript, ()))

    def _iter_transcript_lines(
        self, transcript: AgentTranscript, parent_path: AgentPath
    ) -> Iterator[Line]:
        calls = transcript.list_model_calls()
        if parent_path and calls and all(self._is_omitted(call) for call in calls):
            return
        path = (*parent_path, transcript.name)
        scope = _get_own_scope(transcript)
        spans = self._other_spans.pop(scope.uuid, []) if scope else []
        spans += [] if parent_path else self._other_spans.pop(None, [])
        spans.sort(key=_get_end_order, reverse=True)
        if scope and not self._steps_only:
            yield from self._iter_value_line(path, "input", scope, is_input=True)
        call_orders = [math.inf, *(call.start_order for call in reversed(calls))]
        tools = _collect_tools(transcript) if self._steps_only or self._run.is_trajectory else {}
        blocks: list[list[Line]] = []
        previous_request: list[bytes] = []
        for step in (*transcript.steps, None):
            if step and step.kind in _UNORDERED_STEP_KINDS:
                blocks += self._iter_blocks(step, path)
                continue
            # A span precedes the messages of the first model call that starts after its end.
            while spans and _get_end_order(spans[-1]) < call_orders[-1]:
                blocks.append(list(self._iter_span_lines(spans.pop(), path)))
            yield from _sort_blocks(blocks)
            blocks = []
            if step and step.kind == "answer" and step.span:
                call_orders.pop()
                if not self._is_omitted(step.span):
                    yield self._build_answer_line(step, step.span, path, previous_request, tools)
            elif step:
                yield from self._iter_message_line(step, path)
            if step:
                yield from itertools.chain.from_iterable(self._iter_blocks(step, path))
        if scope and not self._steps_only:
            yield from self._iter_value_line(path, "output", scope, is_input=False)
        if scope and (status := self._normalizer.format_status(scope)):
            yield Line(path, "status", status, scope)

    def _is_omitted(self, call: Span) -> bool:
        """Whether `call` is an optional warm-up. A trajectory does not mark those."""
        return not self._steps_only and is_warm_up(call.input)

    def _iter_message_line(self, step: Step, path: AgentPath) -> Iterator[Line]:
        if step.span and step.kind in ("input", "output", "mark") and not self._steps_only:
            if step.span.is_mark:
                yield from self._iter_span_lines(step.span, path)
        elif step.kind == "boundary":
            if not (step.span and step.span.category == "agent" and not self._steps_only):
                yield Line(path, "new context", step.cause or "", step.span)
        elif not step.retained_range and step.content:
            label = "mark" if step.kind == "mark" else step.source
            yield self._build_content_line(path, label, step.content, step.span, {})

    def _build_answer_line(
        self, step: Step, span: Span, path: AgentPath, previous_request: list[bytes], tools: Json
    ) -> Line:
        """Build the line of a model call, and replace `previous_request` with its messages."""
        fields: Json = {"error": self._normalizer.format_status(span) or None}
        if self._steps_only or self._run.is_trajectory:
            fields["settings"] = {"model": span.model, "tools": tools}
            fields["reasoning"] = step.reasoning
            fields["finish_reason"] = span.response and span.response.finish_reason
        else:
            request = self._normalizer.normalize_request(span)
            fields |= self._split_request(request, previous_request)
            fields["response"] = response = self._normalizer.normalize_output(span)
            if span.model != span.requested_model:
                fields["settings"] = fields["settings"] | {"response.model": span.model}
            if type(response) is dict:
                fields["response"] = {k: v for k, v in response.items() if v != span.model}
        label = "model" if span.status == "completed" else f"model ({span.status})"
        return self._build_content_line(path, label, step.content, span, fields)

    def _split_request(self, request: CallKey, previous_request: list[bytes]) -> Json:
        """Return the settings of `request`, and how its messages differ from `previous_request`."""
        settings, *messages = request
        if settings not in self._settings:
            value = parse_json(settings)
            self._settings[settings] = _index_tools(ensure_dict(value) or {"request": value})
        common_count = count_common_prefix(messages, previous_request)
        fields = {
            "settings": self._settings[settings],
            "new messages": list(map(parse_json, messages[common_count:])),
            "dropped messages": list(map(parse_json, previous_request[common_count:])),
        }
        previous_request[:] = messages
        return fields

    def _iter_blocks(self, step: Step, path: AgentPath) -> Iterator[list[Line]]:
        """Yield the lines of each call and each subagent of `step` as one list."""
        yield from (list(self._iter_call_lines(call, step, path)) for call in step.calls)
        yield from (list(self._iter_transcript_lines(child, path)) for child in step.transcripts)

    def _iter_call_lines(self, call: ToolInvocation, step: Step, path: AgentPath) -> Iterator[Line]:
        span, normalizer = call.attempts[-1] if call.attempts else step.span, self._normalizer
        if call.name and step.kind != "delegation":
            label = "earlier call" if step.is_copied else "call"
            arguments = normalizer.normalize_value(
                parse_json(canonicalize_arguments(call.arguments))
            )
            yield Line(path, label, f"{call.name} {format_value(arguments)}", span)
        children = [] if call.name in self._replayed_tools else call.transcripts
        blocks = [list(self._iter_transcript_lines(child, path)) for child in children]
        for tool in call.attempts:
            spans = self._other_spans.pop(tool.uuid, ())
            blocks += (list(self._iter_span_lines(child, path)) for child in spans)
        yield from _sort_blocks(blocks)
        attempts = [
            {
                "input": normalizer.normalize_input(tool),
                "output": normalizer.normalize_output(tool),
                "error": normalizer.format_status(tool) or None,
            }
            for tool in call.attempts
            if not self._steps_only
        ]
        outcomes = call.list_outcomes() if step.kind != "delegation" else []
        if self._steps_only and call.attempts and call.attempts[-1].status == "incomplete":
            return  # A trajectory has a placeholder for the result.
        if outcomes or attempts:
            content, has_failed = outcomes[-1] if outcomes else ("", False)
            fields = {} if self._steps_only else {"attempts": attempts, "is_error": has_failed}
            yield self._build_content_line(path, "result", content, span, fields)

    def _iter_span_lines(self, span: Span, path: AgentPath) -> Iterator[Line]:
        name = f"{'mark' if span.is_mark else span.category} {span.name}"
        if span.is_mark:
            yield from self._iter_value_line(path, name, span, is_input=True)
            return
        yield from self._iter_value_line(path, f"{name} input", span, is_input=True)
        yield from self._iter_value_line(path, f"{name} output", span, is_input=False)
        if status := self._normalizer.format_status(span):
            yield Line(path, f"{name} status", status, span)

    def _iter_value_line(
        self, path: AgentPath, label: str, span: Span, *, is_input: bool
    ) -> Iterator[Line]:
        normalizer = self._normalizer
        value = normalizer.normalize_input(span) if is_input else normalizer.normalize_output(span)
        if value is not None and not (is_input and value == {}):
            # The text of the string "1" equals that of the number 1.
            yield Line(path, label, format_value(value), span, {"is_text": type(value) is str})

    def _build_content_line(
        self, path: AgentPath, label: str, content: Content, span: Span | None, fields: Json
    ) -> Line:
        texts, attachments = [], []
        for part in to_parts(content):
            if isinstance(part, str):
                texts.append(self._normalizer.mask_text(part, role=label))
            else:
                attachments.append(identify_media(part))
                texts.append("[attachment]" if self._steps_only else f"[{attachments[-1]}]")
        text = "\n".join(texts)
        if self._steps_only:
            text, placeholder_count = _ATTACHMENT_PLACEHOLDER.subn("[attachment]", text)
            fields = fields if placeholder_count else fields | {"attachments": attachments}
        return Line(path, label, text, span, fields)


def _get_own_scope(transcript: AgentTranscript) -> Span | None:
    return None if transcript.role == "tool" or transcript.is_inferred else transcript.scope


def _displays_span(step: Step) -> bool:
    return step.kind == "answer" or bool(step.kind == "mark" and step.span and step.span.is_mark)


def _get_end_order(span: Span) -> int:
    return max(span.start_order, span.end_order)


def _sort_blocks(blocks: list[list[Line]]) -> Iterator[Line]:
    return itertools.chain.from_iterable(sorted(blocks))


def _collect_tools(transcript: AgentTranscript) -> Json:
    """Return the tools of all the model calls by name, as a trajectory defines them."""
    requests = [(step, step.span and step.span.request) for step in transcript.steps]
    tools = {
        id(tool): tool
        for step, request in requests
        for tool in step.tools or (request.tools if request else ())
    }
    return {tool["function"]["name"]: tool for tool in normalize_tool_definitions(tools.values())}


def _index_tools(settings: Json) -> Json:
    """Return `settings` with its tools by name, if their names are unique."""
    tools = settings.get("tools")
    if type(tools) is list:
        definitions = [ensure_dict(ensure_dict(tool).get("function", tool)) for tool in tools]
        names = [str(fields.get("name") or fields.get("type")) for fields in definitions]
        if len(set(names)) == len(tools):
            return settings | {"tools": dict(zip(names, tools, strict=True))}
    return settings
