"""The fields of a comparison, which are also the keys of its JSON."""

import attrs

from relay._evaluation.measures import Estimate


@attrs.frozen(kw_only=True)
class Experiment:
    """One side of a comparison. The counts are for the common cases."""

    name: str
    trials: int
    failed_trials: int
    #: The number of trials for which each scorer raised.
    scorer_errors: dict[str, int]
    #: For each score whose values are labels, the number of trials that have each label.
    labels: dict[str, dict[str, int]]
    #: The cases that the other side lacks, and the number of runs that have no ``case`` tag.
    unpaired_cases: list[str]
    runs_without_case: int


@attrs.frozen(kw_only=True)
class Regression:
    """A case for which a score fell, or more trials failed."""

    case: str
    #: The name, the baseline's mean and the candidate's mean of each of those.
    changes: list[tuple[str, float, float]]
    #: The ids of the baseline's best run and the candidate's worst, by the first of `changes`.
    baseline_run: str
    candidate_run: str
    #: The exception of the candidate's run, if it failed.
    error: str | None
    #: The first step at which those two runs differ, or None if no step does.
    first_difference: str | None = None


@attrs.frozen(kw_only=True)
class ComparisonResult:
    #: The experiment's `name`, and [its counts](evaluation.md#compare).
    baseline: Experiment
    #: The same for the candidate.
    candidate: Experiment
    #: The number of cases that both experiments have.
    cases: int
    #: For each score: `baseline`, `candidate`, `difference`, `low`, `high` and `verdict`.
    scores: dict[str, Estimate]
    #: The same for `cost`, `tokens`, `seconds` and `errors`, and for `judge_cost` if there is any.
    metrics: dict[str, Estimate]
    #: The cases that got worse, each with `case`, `changes` and `first_difference`.
    regressions: list[Regression]
    #: The cases whose input differs between the experiments.
    changed_inputs: list[str]
