"""Creates spans from the ``extra`` and the metrics of an ATIF trajectory's objects."""

import contextlib
import itertools
from typing import get_args

from relay._atof.constants import INTERCEPTED, SCORER, UNDECODED, Json
from relay._atof.timestamps import to_micros
from relay._formats.atif import model
from relay._formats.atif.parts import parse_timestamp
from relay._formats.atif.provenance import FRAMEWORK
from relay._formats.atif.serialization import structure_model
from relay._providers.messages import Message, Request, Response, ToolCall, Usage
from relay._providers.parts import parse_count
from relay._providers.price_list import Cost
from relay._providers.usage import read_tool_counts
from relay._spans.span import Score, Span, Status
from relay._spans.transcript import AgentTranscript, Step
from relay._util.dicts import ensure_dict, get_nonempty_string

STATUSES = get_args(Status.__value__)


class SpanFactory:
    """Creates the spans of one run, and generates a uuid for each that has none."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._span_numbers = itertools.count()

    def generate_uuid(self) -> str:
        return f"{self._run_id}:{next(self._span_numbers)}"

    def create_span(
        self,
        name: str,
        category: str | None,
        extra: Json,
        parent: Span | None,
        uuid: str | None = None,
    ) -> Span:
        """Create a span from the `extra` of a trajectory, step, tool call or result."""
        invocation = ensure_dict(extra.get("invocation"))
        metadata = ensure_dict(extra.get("metadata"))
        if intercept := extra.get("intercepted"):
            metadata = metadata | {INTERCEPTED: intercept}
        if scorer := extra.get("scorer"):
            metadata = metadata | {SCORER: scorer}
        status, comments = invocation.get("status"), ensure_dict(extra.get("score_comments"))
        if has_relay_invocation(extra):
            uuid = uuid or get_nonempty_string(
                ensure_dict(extra.get("ancestry")).get("function_id")
            )
        span_fields: Json = {
            "uuid": uuid or self.generate_uuid(),
            "parent_uuid": parent and parent.uuid,
            "name": name,
            "category": category,
            "metadata": metadata,
            "status": status if status in STATUSES else "completed",
            "error": ensure_dict(extra.get("error")) or None,
            "stored_error_source": (get_nonempty_string(extra["error_source"]) or "")
            if "error_source" in extra
            else None,
            "commented_scores": {
                key: Score(value, get_nonempty_string(comments.get(key)))
                for key, value in ensure_dict(extra.get("scores")).items()
                if isinstance(value, int | float | str)
            },
        }
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
            span_fields["start"], span_fields["end"] = [
                to_micros(round(invocation[key] * 1e6))
                for key in ("start_timestamp", "end_timestamp")
            ]
        return Span.from_fields(span_fields)

    def create_mark(self, name: str, extra: Json, timestamp: object, parent: Span) -> Span:
        micros = parse_timestamp(get_nonempty_string(timestamp))
        span = self.create_span(name, None, extra, parent)
        return span.replace(is_mark=True, start=micros, end=micros, input=extra.get("data"))

    def create_stepless_span(self, entry: Json, category: str, parent: Span) -> Span:
        """Create the span of an `entry` that a trajectory's ``extra`` lists."""
        span = self.create_span(str(entry.get("name")), category, entry, parent)
        metrics = structure_model(ensure_dict(entry.get("metrics")), model.Metrics)
        if (usage := _read_usage(metrics)) or entry.get("usage_not_reported"):
            response = Response(Message("assistant"), span.name, usage)
            span = span.replace(response=response, stored_cost=_read_partial_cost(metrics))
        span = span.replace(output=entry.get("output"))
        if category == "llm":
            metadata = span.metadata | {UNDECODED: entry.get("endpoint")}
            span = span.replace(metadata=metadata, requested_model=span.name)
        return span

    def read_llm_call(
        self, atif_step: model.Step, step: Step, agent: model.Agent, parent: Span
    ) -> Span:
        """Set `step.choice` to the model's message, and return the span of the model call."""
        extra, metrics = atif_step.extra or {}, atif_step.metrics or model.Metrics()
        model_name = atif_step.model_name or agent.model_name
        if "row_checksum" in extra or extra.get("prefill"):
            step.row_checksum = get_nonempty_string(extra.get("row_checksum")) or ""
        step.prefill = get_nonempty_string(extra.get("prefill"))
        step.choice = message = Message(
            "assistant",
            step.content,
            step.reasoning,
            [ToolCall(call.id, call.name, call.arguments) for call in step.calls],
            token_ids=metrics.completion_token_ids,
            logprobs=metrics.logprobs,
        )
        span = self.create_span(model_name or "model", "llm", extra, parent)
        request = response = None
        if not (extra.get("request_not_recorded") or extra.get("withheld")):
            request = Request((), tools=agent.tool_definitions or ())
        usage = _read_usage(metrics)
        if usage or span.status == "completed" or extra.get("usage_not_reported"):
            response = Response(
                message,
                model_name,
                usage,
                get_nonempty_string(extra.get("finish_reason") or extra.get("stop_reason")),
                prompt_token_ids=metrics.prompt_token_ids,
                is_refusal=extra.get("is_refusal") is True,
            )
        first_token = extra.get("time_to_first_token")
        return span.replace(
            end=span.end or parse_timestamp(atif_step.timestamp),
            output=atif_step.message,
            requested_model=model_name,
            first_token=first_token if type(first_token) is float else None,
            request=request,
            response=response,
            stored_cost=_read_partial_cost(metrics) if is_written_by_relay(atif_step) else None,
        )


def get_subagent_spans(subagent: AgentTranscript, parent: Span) -> list[Span]:
    """Return the children that `subagent` adds to `parent`: its scope, if it had one of its own."""
    if not (scope := subagent.scope):
        return []
    if subagent.is_inferred or scope.uuid == parent.uuid:
        return [child.replace(parent_uuid=parent.uuid) for child in scope.children]
    return [scope]


def has_relay_invocation(extra: Json) -> bool:
    return ensure_dict(extra.get("invocation")).get("framework") == FRAMEWORK


def is_written_by_relay(step: model.Step) -> bool:
    # A delegation step has no invocation, but its call id is one that Relay generated.
    return has_relay_invocation(step.extra or {}) or any(
        call.tool_call_id.startswith("subagent:") for call in step.tool_calls or ()
    )


def _read_usage(metrics: model.Metrics) -> Usage | None:
    """Return the usage in `metrics`. Types are checked, as metrics in ``extra`` are unvalidated."""
    extra = ensure_dict(metrics.extra)
    usage = Usage(
        prompt_tokens=parse_count(metrics.prompt_tokens),
        completion_tokens=parse_count(metrics.completion_tokens),
        cached_tokens=parse_count(metrics.cached_tokens),
        cache_write_tokens=parse_count(extra.get("cache_creation_input_tokens")),
        reasoning_tokens=parse_count(extra.get("reasoning_tokens")),
        cost_usd=metrics.cost_usd if type(metrics.cost_usd) in (int, float) else None,
        billed_tools=read_tool_counts(extra.get("billed_tools")),
    )
    return None if usage == Usage() else usage


def _read_partial_cost(metrics: model.Metrics) -> Cost | None:
    """Return the known part of a call's cost, or None if `metrics` has the complete cost."""
    if metrics.cost_usd is not None:
        return None
    lower_bound = ensure_dict(metrics.extra).get("cost_lower_bound_usd")
    return Cost(lower_bound if type(lower_bound) in (int, float) else None)
