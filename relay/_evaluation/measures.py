"""Compares one score or metric of two experiments, with the case as the unit."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import attrs

from relay._evaluation.intervals import Interval, compute_interval, compute_mean, subtract_means
from relay._evaluation.trials import Trial
from relay._evaluation.warm_up import estimate_warm_up

#: The baseline's and the candidate's trials of each common case.
type PairedTrials = Mapping[str, tuple[Sequence[Trial], Sequence[Trial]]]
#: Returns None for a trial that has no value.
type ValueGetter = Callable[[Trial], float | None]

#: Excludes NaN, infinities, and numbers whose sum could overflow.
_MAX_MAGNITUDE = 1e290
#: How much the load on the machine or the provider may slow all the trials of one experiment.
_DRIFT_SECONDS, _DRIFT_FRACTION = 0.02, 0.1
_MAX_PAUSE_SECONDS = 0.5


@attrs.frozen(kw_only=True)
class Estimate:
    """The difference in one score or metric. An unknown value is None."""

    #: The means over the cases that have a value on both sides.
    baseline: float | None
    candidate: float | None
    #: The candidate's mean minus the baseline's, and its 95% interval.
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: Literal["better", "worse", "inconclusive"] = "inconclusive"
    #: The true difference that these cases would detect 80% of the time. None if no possible
    #: difference in a rate is that large.
    detectable_difference: float | None = None
    #: The number of cases that have a value on both sides.
    cases: int
    #: The number of those whose two values differ.
    changed_cases: int
    #: The number of trials of the common cases that have no value.
    baseline_missing: int
    candidate_missing: int
    #: Whether the candidate lacks the value on significantly more trials than the baseline.
    has_more_missing: bool


@attrs.frozen
class Measure:
    """A score or a metric, with a function that reads it for the baseline and for the candidate."""

    getters: tuple[ValueGetter, ValueGetter]
    is_rate: bool = False
    #: 1 if a higher value is better, and -1 if a lower one is.
    sign: int = 1
    #: The size of a plausible change if every value is zero.
    default_scale: float = 1
    #: Takes one side's trials by case, and returns how much too high their mean may be.
    estimate_bias: Callable[[Sequence[Sequence[Trial]]], float] = lambda cases: 0.0

    def list_values(self, side: int, trials: Sequence[Trial]) -> list[tuple[float, Trial]]:
        values = ((self.getters[side](trial), trial) for trial in trials)
        return [(value, trial) for value, trial in values if value is not None]

    def compute_case_means(self, side: int, cases: PairedTrials) -> dict[str, float]:
        """Return the mean of each case that has a value."""
        return {
            case: compute_mean(values)
            for case, sides in cases.items()
            if (values := [value for value, _ in self.list_values(side, sides[side])])
        }

    def _count_missing(self, side: int, trials: Sequence[Trial]) -> int:
        return sum(self.getters[side](trial) is None for trial in trials)

    def _has_more_missing(self, cases: PairedTrials) -> bool:
        missing_rates = [
            (self._count_missing(0, old) / len(old), self._count_missing(1, new) / len(new))
            for old, new in cases.values()
        ]
        interval = compute_interval(missing_rates, is_rate=True)
        return interval is not None and interval.low > 0

    def estimate_difference(self, cases: PairedTrials) -> Estimate:
        old, new = (self.compute_case_means(side, cases) for side in (0, 1))
        pairs = [(old[case], new[case]) for case in old if case in new]
        columns = zip(*pairs, strict=True) if pairs else (old.values(), new.values())
        baseline, candidate = (compute_mean([*column]) if column else None for column in columns)
        estimate = Estimate(
            baseline=baseline,
            candidate=candidate,
            difference=subtract_means(baseline or 0, candidate or 0) if pairs else None,
            cases=len(pairs),
            changed_cases=sum(bool(subtract_means(*pair)) for pair in pairs),
            baseline_missing=sum(self._count_missing(0, trials) for trials, _ in cases.values()),
            candidate_missing=sum(self._count_missing(1, trials) for _, trials in cases.values()),
            has_more_missing=self._has_more_missing(cases),
        )
        if not (interval := compute_interval(pairs, self.is_rate, self.default_scale)):
            return estimate
        old_bias, new_bias = (
            self.estimate_bias([cases[case][side] for case in old if case in new])
            for side in (0, 1)
        )
        interval = Interval(
            interval.low - new_bias,
            interval.high + old_bias,
            interval.detectable_difference + max(old_bias, new_bias),
        )
        estimate = attrs.evolve(estimate, **interval._asdict())
        if self.is_rate and interval.detectable_difference > 1:
            estimate = attrs.evolve(estimate, detectable_difference=None)
        if interval.low <= 0 <= interval.high:
            return estimate
        return attrs.evolve(estimate, verdict="better" if interval.low * self.sign > 0 else "worse")


def build_score_measure(name: str, sides: Sequence[Sequence[Trial]]) -> Measure | None:
    """Return the measure of the score `name`, or None if its values are all labels."""
    values = [trial.scores.get(name, "") for trials in sides for trial in trials]
    if not (types := set(map(type, values)) - {str}):
        return None
    is_boolean = types == {bool}

    def get_recorded_value(trial: Trial) -> float | None:
        value = trial.scores.get(name, "")
        return float(value) if not isinstance(value, str) and abs(value) < _MAX_MAGNITUDE else None

    def select_getter(trials: Sequence[Trial]) -> ValueGetter:
        if not is_boolean:
            return get_recorded_value
        # If this side was not scored at all, its failures alone would make a mean of zero.
        is_scored = any(name in trial.scores for trial in trials)
        if not (is_scored or all(trial.has_failed for trial in trials)):
            return get_recorded_value
        return lambda trial: 0.0 if trial.has_failed else get_recorded_value(trial)

    return Measure((select_getter(sides[0]), select_getter(sides[1])), is_rate=is_boolean)


def _estimate_time_bias(cases: Sequence[Sequence[Trial]]) -> float:
    """Return a bound on the delays that trials share, which their variance cannot reveal."""
    mean = compute_mean([compute_mean([t.seconds or 0 for t in trials]) for trials in cases])
    drift_seconds = max(_DRIFT_SECONDS, _DRIFT_FRACTION * mean)
    return min(max(estimate_warm_up(cases), _estimate_pause(cases)) + drift_seconds, mean)


def _estimate_pause(cases: Sequence[Sequence[Trial]]) -> float:
    """Return the most that one pause, as for garbage collection, may have added to the mean time.

    A pause delays every trial that is running, each by at most its excess over the fastest trial.
    """
    fastest_seconds = min(trial.seconds or 0 for trials in cases for trial in trials)
    changes: list[tuple[float, float]] = []
    for trials in cases:
        for trial in trials:
            if trial.seconds and trial.start is not None:
                excess_seconds = min(trial.seconds - fastest_seconds, _MAX_PAUSE_SECONDS)
                share = excess_seconds / (len(trials) * len(cases))
                changes += (trial.start, share), (trial.start + trial.seconds * 1e6, -share)
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0.0)


def build_metric_measures(sides: Sequence[Sequence[Trial]]) -> dict[str, Measure]:
    def select_getter(name: str, trials: Sequence[Trial]) -> ValueGetter:
        # A mean that omits only the calls of an unpriced model would be too low.
        unknown_trials = [trial for trial in trials if getattr(trial, name) is None]
        is_unknown = unknown_trials and not (
            all(trial.has_failed for trial in unknown_trials)
            and any(getattr(trial, name) for trial in trials)
        )
        return lambda trial: None if is_unknown else getattr(trial, name)

    def get_failure_count(trial: Trial) -> float:
        return float(trial.has_failed)

    names = ["cost", "tokens", "seconds"]
    if any(trial.judge_cost != 0 for trials in sides for trial in trials):
        names.insert(1, "judge_cost")
    measures = {
        name: Measure(
            (select_getter(name, sides[0]), select_getter(name, sides[1])), sign=-1, default_scale=0
        )
        for name in names
    }
    return measures | {
        "seconds": attrs.evolve(measures["seconds"], estimate_bias=_estimate_time_bias),
        "errors": Measure((get_failure_count, get_failure_count), is_rate=True, sign=-1),
    }
