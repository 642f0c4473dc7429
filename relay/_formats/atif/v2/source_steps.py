"""Formats the v1.7 steps from which v2.0 is translated, with the values that only v2.0 can hold."""

from relay._atof.constants import Json
from relay._formats.atif import model, parts
from relay._formats.atif.steps import StepFormatter
from relay._formats.atif.v2.vocabulary import V2_FIELDS_KEY
from relay._spans.span import Span
from relay._spans.transcript import Step, ToolInvocation
from relay._util.dicts import ensure_dict, get_nonempty_string


class SourceStepFormatter(StepFormatter):
    _format_content = staticmethod(parts.format_exact_content)
    _allows_one_time = True

    def _add_llm_call(
        self, step: Step, span: Span, atif_step: model.Step, agent_tags: Json
    ) -> None:
        super()._add_llm_call(step, span, atif_step, agent_tags)
        if provider := span.provider:
            parts.add_extra(atif_step, {V2_FIELDS_KEY: {"model": {"provider": provider}}})
        if (metrics := atif_step.metrics) and metrics.cost_usd is not None:
            is_reported = span.usage and span.usage.cost_usd is not None
            parts.add_extra(metrics, {"cost_source": "reported" if is_reported else "estimated"})
        body = ensure_dict(span.response and span.output)
        if response_id := get_nonempty_string(body.get("id") or body.get("responseId")):
            atif_step.metrics = metrics or model.Metrics()
            parts.add_extra(atif_step.metrics, {V2_FIELDS_KEY: {"response_id": response_id}})

    def _format_results(
        self, call: ToolInvocation, *, is_delegation: bool
    ) -> list[tuple[int, model.ObservationResult]]:
        """Also note where each result differs from what a later request sent to the model."""
        results = super()._format_results(call, is_delegation=is_delegation)
        for _, result in results if call.id and not is_delegation else ():
            if call.sent_result is None:
                parts.add_extra(result, {"is_sent": False})
            elif "is_error" in (result.extra or ()) and not call.sent_result.is_error:
                parts.add_extra(result, {"is_sent_as_error": False})
        return results
