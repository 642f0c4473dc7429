"""The confidence interval of a mean paired difference."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

_CONFIDENCE = 0.95
#: Student's 95% interval covers only 94.6% for some tied differences, such as those of booleans.
_TIED_CONFIDENCE = 0.96
_POWER = 0.8
#: With fewer nonzero differences, no exact sign test is significant at the 5% level.
MIN_CHANGED_PAIRS = 6
#: With this many, equal differences exclude zero exactly when the sign test is significant.
_PSEUDO_DEVIATION_COUNT = 4
_RELATIVE_TOLERANCE = 1e-12


class Interval(NamedTuple):
    low: float
    high: float
    #: The true difference that would exclude zero from the interval in 80% of experiments.
    detectable_difference: float


def subtract_means(baseline: float, candidate: float) -> float:
    """Return `candidate` minus `baseline`, or zero if they differ only by rounding."""
    is_equal = math.isclose(baseline, candidate, rel_tol=_RELATIVE_TOLERANCE)
    return 0.0 if is_equal else candidate - baseline


def compute_mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def compute_interval(
    pairs: Sequence[tuple[float, float]], is_rate: bool, default_scale: float = 1
) -> Interval | None:
    """Return Student's paired 95% interval for (baseline, candidate) pairs, if there are two.

    If almost no pair changed, or all changed equally, the sample variance underestimates the true
    one. Pseudo-deviations of the size of the largest change are then added to it. `is_rate` means
    that the values are between 0 and 1. `default_scale` is that size if every value is zero.
    """
    if (pair_count := len(pairs)) < 2:
        return None
    differences = [subtract_means(*pair) for pair in pairs]
    mean = compute_mean(differences)
    deviations = [difference - mean for difference in differences]
    largest_change, confidence = max(map(abs, differences)), _CONFIDENCE
    is_sparse = sum(map(bool, differences)) < min(MIN_CHANGED_PAIRS, pair_count)
    if is_sparse or math.isclose(min(differences), max(differences), rel_tol=1e-6):
        values = [value for pair in pairs for value in pair]
        value_range = 1 if is_rate else subtract_means(min(values), max(values))
        scale = largest_change or value_range or abs(values[0]) or default_scale
        deviations += [scale] * _PSEUDO_DEVIATION_COUNT
    elif len(set(differences)) < pair_count:
        confidence = _TIED_CONFIDENCE
    standard_error = math.hypot(*deviations) / math.sqrt(pair_count * (pair_count - 1))
    margin = standard_error * _compute_t_quantile((1 + confidence) / 2, pair_count - 1)
    power_margin = standard_error * _compute_t_quantile(_POWER, pair_count - 1)
    limit = 1.0 if is_rate else math.inf
    if is_rate and not largest_change:
        # The difference is at most the rate of changed cases, which has this exact binomial bound.
        limit = 1 - ((1 - _CONFIDENCE) / 2) ** (1 / pair_count)
    return Interval(max(mean - margin, -limit), min(mean + margin, limit), margin + power_margin)


@functools.lru_cache(64)
def _compute_t_quantile(probability: float, degrees_of_freedom: int) -> float:
    """Invert Student's distribution by bisection, for a `probability` above one half."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        if _compute_central_probability(angle, degrees_of_freedom) < 2 * probability - 1:
            low = angle
        else:
            high = angle
    return math.sqrt(degrees_of_freedom) * math.tan(low)


def _compute_central_probability(angle: float, degrees_of_freedom: int) -> float:
    """Return P(|T| < sqrt(degrees_of_freedom) * tan(angle)): Abramowitz and Stegun, 26.7.3-4."""
    is_odd, cosine = degrees_of_freedom % 2, math.cos(angle)
    term, series = cosine if is_odd else 1.0, 0.0
    for power in range(is_odd, degrees_of_freedom - 1, 2):
        series += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    series *= math.sin(angle)
    return (angle + series) * 2 / math.pi if is_odd else series
