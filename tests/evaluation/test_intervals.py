"""The paired interval: agreement with SciPy, the rate of false verdicts, and degenerate inputs."""

import bisect
import math
import random

import pytest

from relay._evaluation.intervals import compute_interval

SAMPLERS = {
    "boolean": lambda rng, level: rng.random() < 0.4 + level / 5,
    "rare": lambda rng, level: rng.random() < level / 10,
    "common": lambda rng, level: rng.random() > level / 4,
    "normal": lambda rng, level: rng.gauss(level),
    "skewed": lambda rng, level: rng.lognormvariate(level, 1.5),
}


def has_verdict(pairs, is_rate=True):
    interval = compute_interval(pairs, is_rate)
    return not interval.low <= 0 <= interval.high


@pytest.mark.stress
@pytest.mark.parametrize("case_count", [2, 3, 10, 31, 300, 10_000])
def test_the_interval_equals_scipys(case_count):
    from scipy import stats

    rng = random.Random(case_count)
    old, new = ([rng.gauss() for _ in range(case_count)] for _ in range(2))
    expected = stats.ttest_rel(new, old).confidence_interval()
    interval = compute_interval(list(zip(old, new, strict=True)), is_rate=False)
    assert (interval.low, interval.high) == pytest.approx(tuple(expected))


@pytest.mark.stress
@pytest.mark.parametrize("case_count", [10, 16, 25, 30, 50, 100, 300])
def test_the_exact_rate_of_false_verdicts_on_booleans_is_under_five_percent(case_count):
    def compute_verdict_probability(changed_count):
        def is_inconclusive(gain_count):
            pairs = [(0, 1)] * gain_count + [(1, 0)] * (changed_count - gain_count)
            return not has_verdict(pairs + [(0, 0)] * (case_count - changed_count))

        threshold = bisect.bisect_left(range(changed_count // 2), True, key=is_inconclusive)
        return 2 * sum(math.comb(changed_count, k) for k in range(threshold)) / 2**changed_count

    probabilities = list(map(compute_verdict_probability, range(case_count + 1)))
    for success_percent in range(1, 51):  # Rare and common successes are symmetric.
        change_rate = 2 * success_percent * (100 - success_percent) / 100**2
        false_verdict_rate = sum(
            math.comb(case_count, k) * change_rate**k * (1 - change_rate) ** (case_count - k) * p
            for k, p in enumerate(probabilities)
        )
        assert false_verdict_rate < 0.045


@pytest.mark.stress
@pytest.mark.parametrize(
    ("name", "repeat_count"), [*((name, 3) for name in SAMPLERS), ("skewed", 1)]
)
def test_at_most_six_percent_of_verdicts_are_false(name, repeat_count):
    rng, sample = random.Random(0), SAMPLERS[name]
    population = [
        [sum(sample(rng, level) for _ in range(repeat_count)) / repeat_count for _ in range(2)]
        for level in (rng.random() for _ in range(4000))
    ]
    population += [pair[::-1] for pair in population]  # The true difference is exactly zero.
    for case_count in (10, 30, 300):
        samples = (rng.choices(population, k=case_count) for _ in range(2000))
        is_rate = name not in ("normal", "skewed")
        assert sum(has_verdict(pairs, is_rate) for pairs in samples) <= 120, case_count


def test_the_detectable_difference_is_detected_four_times_in_five():
    rng = random.Random(0)
    samples = [[(0, rng.gauss()) for _ in range(30)] for _ in range(500)]
    shift = sum(compute_interval(pairs, False).detectable_difference for pairs in samples) / 500
    verdicts = [has_verdict([(0, new + shift) for _, new in pairs], False) for pairs in samples]
    assert sum(verdicts) / 500 == pytest.approx(0.8, abs=0.05)


def test_a_large_difference_in_a_boolean_score_gets_a_verdict():
    rng = random.Random(0)

    def sample_case_mean(success_rate):
        return sum(rng.random() < success_rate for _ in range(3)) / 3

    samples = (
        [(sample_case_mean(0.9), sample_case_mean(0.6)) for _ in range(30)] for _ in range(100)
    )
    assert sum(map(has_verdict, samples)) >= 97


@pytest.mark.parametrize("case_count", [6, 10, 300])
def test_a_verdict_requires_six_changed_cases(case_count):
    for changed_count in range(7):
        pairs = [(1, 0)] * changed_count + [(1, 1)] * (case_count - changed_count)
        assert has_verdict(pairs) == (changed_count == 6)


def test_equal_differences_do_not_give_a_narrow_interval():
    assert compute_interval([(1, 0)], True) is None
    assert compute_interval([(1, 1)] * 30, True).high > 3 / 30
    assert compute_interval([(0.1 + 0.2, 0.3)] * 30, False).high > 0.03
    assert compute_interval([(0, 1)] * 10, True).high == 1
    low, high, _ = compute_interval([(index, index + 0.1) for index in range(30)], False)
    assert 0 < low < 0.09 < 0.11 < high < math.inf


def test_the_interval_of_an_unchanged_rate_is_the_exact_binomial_bound():
    low, high, _ = compute_interval([(1, 1)] * 10, True)
    assert (low, (1 - high) ** 10) == pytest.approx((-high, 0.025))
