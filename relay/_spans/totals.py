"""Sums over calls, in which an unknown value is never counted as zero."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import attrs

from relay._atof.constants import SCORER
from relay._providers.price_list import Cost
from relay._providers.usage import has_token_counts
from relay._spans.span import Span, walk_spans


@attrs.frozen(slots=False)
class Totals:
    """Counts, tokens and cost, summed over a set of spans. Add two of them with `+`.

    An unknown value is never counted as zero: a token sum is None if no call reported it.
    """

    #: The number of model calls, including those that failed. Embedders are not counted.
    llm_calls: int = 0
    #: The number of tool calls. Each retry counts as another.
    tool_calls: int = 0
    #: The number of errors. One that propagates through several scopes counts once.
    failures: int = 0
    #: All input tokens, cached or not, including those of embedders.
    prompt_tokens: int | None = None
    #: All output tokens, including reasoning.
    completion_tokens: int | None = None
    #: The input tokens that were read from a cache.
    cached_tokens: int | None = None
    #: The number of calls whose response had no token counts. The token sums exclude them.
    uncounted_calls: int = 0
    #: The number of calls that had a response and could not be priced, or only in part.
    unpriced_calls: int = 0
    #: The cost in US dollars of all that could be priced, or None.
    known_cost: float | None = None
    #: The number of calls that the scorers of `relay.evaluate` made to models and embedders. The
    #: fields above exclude everything that scorers did.
    judge_calls: int = 0
    #: `unpriced_calls` and `known_cost` for those calls.
    unpriced_judge_calls: int = 0
    known_judge_cost: float | None = None

    @property
    def judge_cost(self) -> float | None:
        """The cost of `judge_calls` in US dollars. None if it is unknown, or if there were none."""
        is_known = self.known_judge_cost is not None and not self.unpriced_judge_calls
        return round(self.known_judge_cost or 0, 10) if is_known else None

    @property
    def cost(self) -> float | None:
        """The cost in US dollars. None if any call could not be priced, or if there were none."""
        is_known = self.known_cost is not None and not self.unpriced_calls
        return round(self.known_cost or 0, 10) if is_known else None

    @property
    def cost_lower_bound(self) -> float | None:
        """`known_cost` if that is only a part of the cost. Otherwise None."""
        is_partial = self.known_cost is not None and self.unpriced_calls
        return round(self.known_cost or 0, 10) if is_partial else None

    @classmethod
    def of(cls, spans: Iterable[Span]) -> Self:
        """Return the totals of these spans themselves, without their children."""
        return cls.sum_spans(spans, Span.compute_cost)

    # The remaining members are internal.

    @classmethod
    def sum_spans(cls, spans: Iterable[Span], compute_cost: Callable[[Span], Cost | None]) -> Self:
        llm_calls = tool_calls = uncounted = unpriced = judge_calls = unpriced_judge_calls = 0
        failed_spans: list[Span] = []
        prompt_tokens = completion_tokens = cached_tokens = known_cost = judge_cost = None
        for span in spans:
            if span.is_mark:
                continue
            category, status = span.category, span.status
            if SCORER in span.metadata:
                judge_calls += category in ("llm", "embedder")
                if cost := compute_cost(span):
                    judge_cost = _add_optional(judge_cost, cost.dollars)
                    unpriced_judge_calls += not cost.is_complete
                continue
            if status == "error":
                failed_spans.append(span)
            tool_calls += category == "tool"
            llm_calls += category == "llm"
            if (cost := compute_cost(span)) is None:
                continue
            known_cost = _add_optional(known_cost, cost.dollars)
            unpriced += not cost.is_complete
            if usage := span.usage:
                prompt_tokens = _add_optional(prompt_tokens, usage.prompt_tokens)
                completion_tokens = _add_optional(completion_tokens, usage.completion_tokens)
                cached_tokens = _add_optional(cached_tokens, usage.cached_tokens)
            uncounted += not has_token_counts(usage)
        failed_uuids = {span.uuid for span in failed_spans}
        failures = sum(span.error_source_uuid not in failed_uuids for span in failed_spans)
        tokens = prompt_tokens, completion_tokens, cached_tokens
        judges = judge_calls, unpriced_judge_calls, judge_cost
        return cls(
            llm_calls, tool_calls, failures, *tokens, uncounted, unpriced, known_cost, *judges
        )

    @classmethod
    def compute_share(cls, spans: Sequence[Span]) -> Self:
        """Return what `spans` add to a run's totals, which omits the errors of their children."""
        failed_spans = (span for span in spans if span.has_failed and SCORER not in span.metadata)
        failures = sum(not span.error_source_uuid for span in failed_spans)
        totals = cls.of(spans)
        return totals if totals.failures == failures else attrs.evolve(totals, failures=failures)

    def __add__(self, other: Totals) -> Totals:
        left, right = vars(self).values(), vars(other).values()
        sums: Iterable[Any] = map(_add_optional, left, right, strict=False)
        return Totals(*sums)


def compute_subtree_totals(roots: Iterable[Span]) -> dict[Span, Totals]:
    """Return the totals of each span that has children, including all its descendants.

    In the dict, every span precedes its parent.
    """
    totals: dict[Span, Totals] = {}
    for span in reversed([span for span, _ in walk_spans(roots) if span.children]):
        leaves = [child for child in span.children if not child.children]
        branch_totals = (totals[child] for child in span.children if child.children)
        totals[span] = sum(branch_totals, Totals.compute_share([span, *leaves]))
    return totals


def _add_optional[N: (int, float)](first: N | None, second: N | None) -> N | None:
    return second if first is None else first if second is None else first + second
