"""The result of `relay.evaluate`."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import attrs

from relay._evaluation.trials import Trial
from relay._terminal.formatting import format_cost, format_preview
from relay._util.plurals import format_quantity

_MAX_LISTED_ERRORS = 3


class ScoreSummary(NamedTuple):
    #: None if there is no value, or if the values are labels.
    mean: float | None
    #: The number of trials that have a value, and the number that lack one.
    trial_count: int
    missing_count: int
    #: The number of trials that have each label.
    labels: Mapping[str, int]


@attrs.frozen(kw_only=True, slots=False, repr=False)
class Report:
    """The trials of one experiment, including those of earlier calls. `str` formats it as text."""

    #: The experiment's name.
    name: str
    #: The finished trials, by case and then by repeat. Each has `run_id`, `case`, `repeat`,
    #: `error`, `scores`, `scorer_errors`, `cost`, `tokens`, `seconds`, `judge_cost`, `reused_calls`
    #: and `reused_cost`.
    trials: tuple[Trial, ...]
    _scorer_names: tuple[str, ...] = ()

    @cached_property
    def scores(self) -> Mapping[str, ScoreSummary]:
        """Each score's `mean`, `trial_count`, `missing_count` and counts of `labels`, by name.

        A failed trial counts as false in a boolean score, and is missing from any other.
        """
        names = (name for trial in self.trials for name in (*trial.scores, *trial.scorer_errors))
        unique_names = dict.fromkeys((*self._scorer_names, *names))
        return {name: self._summarize_score(name) for name in unique_names}

    @property
    def errors(self) -> int:
        """The number of trials whose task raised or timed out."""
        return sum(trial.has_failed for trial in self.trials)

    @property
    def scorer_errors(self) -> int:
        """The number of times that a scorer raised, timed out or returned no score."""
        return sum(len(trial.scorer_errors) for trial in self.trials)

    @property
    def cost(self) -> float | None:
        """The agent's cost in US dollars, as if reused calls had been made. None if unknown."""
        return _sum_costs([trial.cost for trial in self.trials])

    @property
    def judge_cost(self) -> float | None:
        """The cost of the scorers' model calls in US dollars. None if unknown."""
        return _sum_costs([trial.judge_cost for trial in self.trials])

    def __repr__(self) -> str:
        return "\n".join(self._iter_lines())

    # The remaining members are internal.

    def _summarize_score(self, name: str) -> ScoreSummary:
        values = [t.scores[name] for t in self.trials if name in t.scores and not t.has_failed]
        if self.is_boolean_score(name):
            values += [False] * self.errors
        numbers = [value for value in values if not isinstance(value, str)]
        labels = Counter(value for value in values if isinstance(value, str))
        mean = statistics.fmean(numbers) if numbers and not labels else None
        return ScoreSummary(mean, len(values), len(self.trials) - len(values), dict(labels))

    def is_boolean_score(self, name: str) -> bool:
        return {type(trial.scores[name]) for trial in self.trials if name in trial.scores} == {bool}

    def _iter_lines(self) -> Iterator[str]:
        trial_count, case_count = len(self.trials), len({trial.case for trial in self.trials})
        rows = []
        for name, summary in self.scores.items():
            value = (
                format_preview(summary.labels) if summary.mean is None else f"{summary.mean:.3f}"
            )
            missing = f", {summary.missing_count} missing" if summary.missing_count else ""
            counts = f"{summary.trial_count:,} of {format_quantity(trial_count, 'trial')}{missing}"
            rows.append((format_preview(name), f"{value or 'no value'} ({counts})"))
        rows.append(("errors", str(self.errors)))
        rows += _list_errors(trial.error for trial in self.trials if trial.error)
        if self.scorer_errors:
            rows.append(("scorer errors", str(self.scorer_errors)))
            rows += _list_errors(
                f"{name}: {error}"
                for trial in self.trials
                for name, error in trial.scorer_errors.items()
            )
        cost = format_cost(self.cost) or "unknown"
        if reused_count := sum(trial.reused_calls for trial in self.trials):
            saved_cost = format_cost(sum(trial.reused_cost for trial in self.trials))
            cost += f" (reusing {format_quantity(reused_count, 'call')} saved {saved_cost})"
        rows.append(("agent cost", cost))
        if self.judge_cost != 0:
            rows.append(("judge cost", format_cost(self.judge_cost) or "unknown"))
        size = f"{format_quantity(trial_count, 'trial')} of {format_quantity(case_count, 'case')}"
        yield f"{format_preview(self.name)}: {size}"
        width = max(len(label) for label, _ in rows)
        yield from (f"  {label:{width}}  {text}" for label, text in rows)


def _sum_costs(costs: list[float | None]) -> float | None:
    return None if None in costs else round(sum(filter(None, costs), 0.0), 10)


def _list_errors(errors: Iterable[str]) -> list[tuple[str, str]]:
    counts = Counter(errors).most_common(_MAX_LISTED_ERRORS)
    return [("", f"{count} x {format_preview(error, 160)}") for error, count in counts]
