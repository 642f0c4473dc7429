"""Adds the tool calls that have no scope to a run's tree, with their subagents' model calls."""

from collections.abc import Iterable

from relay._runs.run import Run
from relay._spans.inferred_tools import create_tool_span, has_unmatched_calls
from relay._spans.span import Span, walk_spans


def insert_tool_spans(run: Run) -> tuple[Span, ...]:
    """Return copies of `run.spans`, with a span for each tool call inferred from the messages."""
    spans = [span for span, _ in walk_spans(run.spans)]
    if not has_unmatched_calls(spans):
        return run.spans
    #: The tool spans to insert after each model call.
    tool_spans: dict[Span, list[Span]] = {}
    nested_calls: set[Span] = set()
    copies: dict[Span, Span] = {}

    def rebuild_siblings(siblings: Iterable[Span]) -> tuple[Span, ...]:
        return tuple(
            item
            for span in siblings
            for item in (copies.get(span, span), *tool_spans.get(span, ()))
        )

    # In reverse, so that a subagent's own subagents are nested before it is.
    for transcript in reversed(list(run.transcript.walk_transcripts())):
        for step in transcript.steps:
            if step.kind != "answer" or not (model_call := step.span):
                continue
            for call in step.calls:
                children = {
                    span
                    for subagent in (() if call.attempts else call.transcripts)
                    for descendant in subagent.walk_transcripts()
                    for item in descendant.steps
                    if item.kind == "answer" and (span := item.span) and span not in nested_calls
                    if span.parent_uuid == model_call.parent_uuid
                }
                if children or (call.sent_result and not call.attempts):
                    nested_calls |= children
                    ordered = rebuild_siblings(sorted(children, key=lambda span: span.start_order))
                    tool_span = create_tool_span(model_call, call).replace(children=ordered)
                    tool_spans.setdefault(model_call, []).append(tool_span)
    if not tool_spans:
        return run.spans
    for span in reversed(spans):
        if span.children:
            remaining = (child for child in span.children if child not in nested_calls)
            copies[span] = span.replace(children=rebuild_siblings(remaining))
    return rebuild_siblings(span for span in run.spans if span not in nested_calls)
