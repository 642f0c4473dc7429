"""Infers spans for the tools that have no scope, but whose results were sent to a model."""

from collections.abc import Iterator

from relay._spans.request_items import extract_text
from relay._spans.span import Span
from relay._spans.tool_matching import get_start_order
from relay._spans.transcript import AgentTranscript, ToolInvocation


def has_unmatched_calls(spans: list[Span]) -> bool:
    """Whether a tool call may have no scope. This is much faster than a transcript."""
    call_ids = [span.call_id for span in spans if span.call_id]
    requested_ids = [
        call.id
        for span in spans
        if (response := span.response)
        for message in (response.message, *response.alternatives)
        for call in message.tool_calls
    ]
    # Some servers reuse an id, and then a scope may belong to any of the calls.
    is_matched_by_id = len(set(requested_ids).intersection(call_ids)) == len(requested_ids)
    return not (is_matched_by_id or _is_matched_by_name(spans))


def _is_matched_by_name(spans: list[Span]) -> bool:
    """Whether model calls are sequential, each followed by a sibling scope for each tool call."""
    pending_names: list[str] = []
    model_call = None
    for span in sorted(spans, key=get_start_order):
        if span.is_mark or span.category not in ("llm", "tool"):
            continue
        # The transcript decides which call a retry, or a concurrent scope, belongs to.
        if span.status != "completed" or (model_call and span.start_order < model_call.end_order):
            return False
        if span.category == "llm":
            if pending_names or not span.response or span.response.alternatives:
                return False
            model_call = span
            pending_names = [call.name for call in span.response.message.tool_calls]
        elif model_call and span.name in pending_names:
            if span.call_id or span.parent_uuid != model_call.parent_uuid:
                return False
            pending_names.remove(span.name)
    return not pending_names


def infer_tool_spans(root: AgentTranscript) -> Iterator[Span]:
    """Yield a span without times for each tool call that has a result but no scope."""
    for transcript in root.walk_transcripts():
        for step in transcript.steps:
            if step.kind != "answer" or not (model_call := step.span):
                continue
            for call in step.calls:
                if call.sent_result and not call.attempts:
                    yield create_tool_span(model_call, call)


def get_tool_span_uuid(model_call: Span, call: ToolInvocation) -> str:
    return f"{model_call.uuid}:{call.id}"


def create_tool_span(model_call: Span, call: ToolInvocation) -> Span:
    """Create a span without times for a tool call that `model_call` requested."""
    result = call.sent_result
    return Span.from_fields(
        {
            "uuid": get_tool_span_uuid(model_call, call),
            "parent_uuid": model_call.parent_uuid,
            "name": call.name,
            "category": "tool",
            "metadata": {},
            "status": ("error" if result.is_error else "completed") if result else "incomplete",
            "input": call.arguments,
            "output": result and extract_text(result.content),
            "call_id": call.provider_id,
        }
    )
