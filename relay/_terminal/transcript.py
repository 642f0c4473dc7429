"""Formats a run as a conversation, with each subagent nested under the call that started it."""

from collections.abc import Container, Iterator

from relay._atof.text import to_text
from relay._spans.inferred_tools import get_tool_span_uuid
from relay._spans.span import Span
from relay._spans.transcript import AgentTranscript, Step, ToolInvocation
from relay._terminal.formatting import flatten_content
from relay._terminal.rows import Row
from relay._util.escaping import escape_controls

_SOURCE_STYLES = {"system": "dim", "user": "bold green", "agent": "bold blue"}


def format_transcript(
    transcript: AgentTranscript,
    visible_uuids: set[str] | None,
    hidden_steps: Container[Step] = (),
    indent: str = "",
) -> Iterator[Row]:
    """Yield rows for the steps and calls of the spans in `visible_uuids`. None selects all."""
    has_title = False
    for step in transcript.steps:
        if step in hidden_steps:
            continue
        for row in _format_step(
            step, step.span or transcript.scope, visible_uuids, hidden_steps, indent
        ):
            if not has_title:
                has_title = True
                name = escape_controls(f"{transcript.role} {transcript.name}")
                label = escape_controls(f"  {transcript.id}")
                label += "  (inferred)" * transcript.is_inferred
                yield [(indent, "dim"), (name, "bold magenta"), (label, "dim")]
            yield row


def _format_step(
    step: Step,
    span: Span | None,
    visible_uuids: set[str] | None,
    hidden_steps: Container[Step],
    indent: str,
) -> Iterator[Row]:
    is_visible = _is_visible(span, visible_uuids)
    if is_visible and step.kind == "boundary":
        yield [(indent, "dim"), (escape_controls(f"── new context ({step.cause}) ──"), "yellow")]
    if is_visible and step.retained_range:
        step_count = len(step.retained_range)
        yield [(indent, "dim"), (f"({step_count} steps of the earlier context)", "dim")]
    elif is_visible and (step.content or step.source == "agent"):
        label = (span and {"mark": span.name, "answer": span.model}.get(step.kind)) or ""
        label = label or step.cause or ""
        note = escape_controls(f"  {label}" + "  (earlier context)" * step.is_copied).rstrip()
        yield [(indent, "dim"), (step.source, _SOURCE_STYLES[step.source]), (note, "dim")]
        yield from _format_text(step.reasoning or "", indent + "  ", "dim italic")
        yield from _format_text(flatten_content(step.content), indent + "  ", "")
        if step.kind == "answer" and span and span.early_stop:
            yield from _format_text(f"({span.early_stop})", indent + "  ", "yellow")
        if step.kind == "answer" and span and span.status != "completed":
            cause = [span.status, to_text((span.error or {}).get("message", ""))]
            yield from _format_text(": ".join(filter(None, cause)), indent + "  ", "red")
    for call in step.calls:
        uuids = [attempt.uuid for attempt in call.attempts]
        if span and not uuids:
            uuids = [span.uuid, get_tool_span_uuid(span, call)]
        is_call_visible = visible_uuids is None or not visible_uuids.isdisjoint(uuids)
        yield from _format_call(call, is_call_visible, visible_uuids, hidden_steps, indent)
    for child in step.transcripts:
        yield from format_transcript(child, visible_uuids, hidden_steps, indent + "  │ ")


def _format_call(
    call: ToolInvocation,
    is_visible: bool,
    visible_uuids: set[str] | None,
    hidden_steps: Container[Step],
    indent: str,
) -> Iterator[Row]:
    if is_visible and call.name:
        arguments = escape_controls(to_text({} if call.arguments is None else call.arguments))
        name = f"→ {escape_controls(call.name)}"
        yield [(indent + "  ", "dim"), (name, "cyan"), (f" {arguments}", "dim")]
    for child in call.transcripts:
        yield from format_transcript(child, visible_uuids, hidden_steps, indent + "    │ ")
    if is_visible:
        for content, has_failed in call.list_outcomes() or [("(no result was recorded)", False)]:
            icon, style = ("✗", "red") if has_failed else ("←", "")
            yield from _format_text(f"{icon} {flatten_content(content)}", indent + "    ", style)
        if call.is_pairing_inferred:
            yield from _format_text("(inferred: the result names no call)", indent + "    ", "dim")


def _is_visible(span: Span | None, visible_uuids: set[str] | None) -> bool:
    return visible_uuids is None or bool(span and span.uuid in visible_uuids)


def _format_text(text: str, indent: str, style: str) -> Iterator[Row]:
    if text := text.strip():
        for line in escape_controls(text.replace("\r\n", "\n"), keep_lines=True).split("\n"):
            yield [(indent, "dim"), (line, style)]
