"""Formats a span as one row, and a run as a tree of rows."""

from collections.abc import Callable, Iterator, Sequence

from relay._atof.constants import INTERCEPTED, QUESTION, SCORE
from relay._atof.timestamps import to_rfc3339
from relay._runs.summary import RunSummary
from relay._spans.dialects import read_call_origin
from relay._spans.span import Span
from relay._spans.totals import Totals
from relay._terminal.formatting import (
    flatten_content,
    format_cost,
    format_count,
    format_duration,
    format_preview,
    format_scores,
)
from relay._util.escaping import escape_controls

#: The segments of a line, as (text, rich style). The text is never parsed as markup.
type Row = list[tuple[str, str]]

_SPINNER_FRAMES = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_STATUS_ICONS = {
    "completed": ("✓", "green"),
    "error": ("✗", "bold red"),
    "cancelled": ("⊘", "yellow"),
    "paused": ("‖", "cyan"),
    "incomplete": ("…", "yellow"),
    "running": ("…", "green"),
}
_CATEGORY_STYLES = {"agent": "magenta", "llm": "blue", "tool": "cyan"}
_MAX_INDENT_DEPTH = 20


def format_span(span: Span, totals: Totals | None = None, now: int | None = None) -> Row:
    """Return the row of `span`. `totals` covers the span and its descendants.

    If `now` is set, in microseconds, an open span is shown as running instead of unfinished.
    """
    is_running = now is not None and span.is_open
    icon = ("◆", "dim") if span.is_mark else _STATUS_ICONS[span.status]
    seconds = span.seconds
    if now is not None and is_running:
        icon = _SPINNER_FRAMES[now // 100_000 % len(_SPINNER_FRAMES)], "yellow"
        seconds = max(now - (span.start or now), 0) / 1e6
    row = [icon, *format_heading(span)]
    metrics = [] if seconds is None else [format_duration(seconds)]
    if totals is None and span.response:
        totals = Totals.of([span])
    if totals:
        if totals.prompt_tokens is not None:
            metrics.append(_format_tokens(totals))
        if cost := format_cost(totals.cost, totals.cost_lower_bound):
            metrics.append(cost)
        if totals.judge_calls:
            metrics.append(_format_judge_cost(totals))
    if metrics:
        row.append(("  " + " · ".join(metrics), "dim"))
    if span.category == "llm" and (origin := _describe_origin(span)):
        row.append((f"  {format_preview(origin, 60)}", "magenta"))
    if span.commented_scores:
        row.append((f"  {format_scores(span.scores)}", "green"))
        comments = (score.comment for score in span.commented_scores.values())
        row += [(f'  "{format_preview(comment)}"', "green") for comment in comments if comment]
    elif type(score := span.metadata.get(SCORE)) is dict:
        row.append((f"  {format_scores({str(score.get('name')): score.get('value')})}", "green"))
    if interception := span.metadata.get(INTERCEPTED):
        row.append((f"  {format_preview(interception)}", "cyan"))
    if early_stop := span.early_stop:
        row.append((f"  {early_stop}", "yellow"))
    has_own_error = span.has_failed and not span.error_source_uuid
    if totals and (failure_count := totals.failures - has_own_error) > 0:
        row.append((f"  {failure_count} failed", "red"))
    if span.category == "tool" and (arguments := format_preview(span.input, 48)):
        row.append((f"  {arguments}", "dim"))
    if span.has_failed:
        cause = span.error_text if span.error or span.output is None else span.output
        row.append((f"  {format_preview(cause, 160)}", "red"))
    elif span.status == "paused":
        question = format_preview(span.metadata.get(QUESTION))
        row.append((f"  paused  {question}".rstrip(), "cyan"))
    elif span.status == "cancelled" or (span.status == "incomplete" and not is_running):
        row.append(("  cancelled" if span.status == "cancelled" else "  unfinished", "yellow"))
    elif span.is_mark or is_running:
        if span.category != "tool" and (input_preview := preview_input(span)):
            row.append((f"  {input_preview}", "dim"))
    elif output_preview := _preview_output(span):
        row += [("  → ", "dim"), (output_preview, "")]
    return row


def _describe_origin(span: Span) -> str:
    """Return the subagent and the purpose that a coding agent declared for a model call."""
    origin = read_call_origin(span)
    subagent = origin.agent_id and f"subagent {origin.agent_id[-6:]}"
    return " ".join(filter(None, (subagent, origin.purpose)))


def format_run_summary(run: RunSummary) -> Row:
    totals = run.totals
    start_time = run.start and to_rfc3339(run.start)[:19].replace("T", " ") + " UTC"
    icon, status_style = _STATUS_ICONS[run.status]
    segments = [
        (start_time or "", "dim"),
        (escape_controls(run.id), "dim"),
        (f"{icon} {run.status}", status_style),
        (format_preview(run.name, 40), "bold"),
        ("" if totals.prompt_tokens is None else _format_tokens(totals), "dim"),
        (format_cost(totals.cost, totals.cost_lower_bound), "dim"),
        (_format_judge_cost(totals) if totals.judge_calls else "", "dim"),
        (format_scores(run.scores), "green"),
        (format_preview(dict(run.tags), 60), "cyan"),
        (format_preview(run.question, 60), ""),
    ]
    return [(f"{text}  ", style) for text, style in segments if text]


def _format_judge_cost(totals: Totals) -> str:
    return f"judge {format_cost(totals.judge_cost, totals.known_judge_cost) or 'cost unknown'}"


def _format_tokens(totals: Totals) -> str:
    counts = totals.prompt_tokens or 0, totals.completion_tokens or 0
    return "→".join(map(format_count, counts)) + " tok"


def format_heading(span: Span) -> Row:
    category = "mark" if span.is_mark else escape_controls(span.category or "unknown")
    name = (span.category == "llm" and span.model) or span.name
    category_style = _CATEGORY_STYLES.get(category, "dim")
    label = [] if category == "function" else [(f" {category}", category_style)]
    return [*label, (f" {format_preview(name, 60)}", "bold red" if span.has_failed else "bold")]


def preview_input(span: Span) -> str:
    if span.category == "llm":
        message = span.request.messages[-1] if span.request and span.request.messages else None
        content = message.content if message and message.role == "user" else ""
        return format_preview(flatten_content(content))
    return format_preview(span.input)


def _preview_output(span: Span) -> str:
    if span.category != "llm" or not span.response:
        return format_preview(span.output)
    message = span.response.message
    calls = ", ".join(f"{call.name}()" for call in message.tool_calls)
    return format_preview(calls or flatten_content(message.content))


def format_tree[Node](
    root: Node,
    format_node: Callable[[Node], Row],
    get_children: Callable[[Node], Sequence[Node]],
) -> Iterator[Row]:
    yield format_node(root)
    stack = [(list(reversed(get_children(root))), "")]
    while stack:
        siblings, indent = stack[-1]
        if not siblings:
            stack.pop()
            continue
        node = siblings.pop()
        yield [(indent + ("├─ " if siblings else "└─ "), "dim"), *format_node(node)]
        if children := get_children(node):
            extra_indent = ("│  " if siblings else "   ") * (len(stack) < _MAX_INDENT_DEPTH)
            stack.append((list(reversed(children)), indent + extra_indent))


def to_plain_text(row: Row) -> str:
    return "".join([text for text, _ in row])
