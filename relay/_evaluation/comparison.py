"""`relay.compare`: pairs the cases of two experiments, and finds those that got worse."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from relay._atof.problems import LogError
from relay._atof.sources import Source, make_rereadable
from relay._atof.text import to_text
from relay._evaluation import comparison_text
from relay._evaluation.comparison_result import ComparisonResult, Experiment, Regression
from relay._evaluation.intervals import subtract_means
from relay._evaluation.measures import (
    Measure,
    PairedTrials,
    build_metric_measures,
    build_score_measure,
)
from relay._evaluation.trials import Trial, select_trials
from relay._formats.diff.runs import describe_first_difference
from relay._inputs.paths import DEFAULT_STORE
from relay._inputs.public import runs
from relay._runs.run import Run

_MAX_LISTED_EXPERIMENTS = 20


class Comparison(ComparisonResult):
    """The result of `relay.compare`. Printing it gives the table of `relay compare`."""

    __slots__ = ()

    def to_json(self) -> dict[str, Any]:
        """Return what `relay compare --json` prints, as a dict."""
        return attrs.asdict(self)

    def to_markdown(self) -> str:
        """Return what `relay compare --markdown` prints."""
        return comparison_text.format_markdown(self)

    def __repr__(self) -> str:
        return comparison_text.format_table(self)


def compare(baseline: str, candidate: str, *paths: Source) -> Comparison:
    """Compare two values of the tag `experiment`, [pairing runs by case](evaluation.md#compare).

    Raises `LogError` if an experiment has no finished runs or the two have no case in common, and
    `ValueError` if the names are equal.

    Args:
        baseline: The name of the experiment before the change.
        candidate: The name of the experiment after it.
        *paths: Stores, logs or directories, as for `relay.runs`. The default is the store `.relay`.
    """
    return compare_experiments(baseline, candidate, paths, logging.getLogger("relay").warning)


def compare_experiments(
    baseline: str, candidate: str, paths: Sequence[Source], on_problem: Callable[[str], object]
) -> Comparison:
    for name in (names := (baseline, candidate)):
        if not isinstance(name, str):
            raise TypeError(f"an experiment's name must be str, not {type(name).__name__}")
    if baseline == candidate:
        raise ValueError(f"the baseline and the candidate are both {baseline!r}")
    problems: dict[str, None] = {}
    # `runs` reports a missing default store, and says how to create it.
    directories = [
        path for path in paths if path == DEFAULT_STORE or (path != "-" and os.path.isdir(path))
    ]
    with make_rereadable([path for path in paths if path not in directories]) as files:

        def read_runs(experiment: str | None) -> Iterator[Run]:
            return runs(
                *directories,
                *files,
                tag={} if experiment is None else {"experiment": experiment},
                on_problem=lambda problem: problems.setdefault(str(problem)),
            )

        sides = [select_trials(read_runs(name)) for name in names]
        for problem in problems:
            on_problem(problem)
        for name, trials in zip(names, sides, strict=True):
            if not trials:
                raise _build_unknown_experiment_error(name, read_runs(None))
        comparison = _compare_trials(names, sides)
        regressions = _describe_regressions(comparison.regressions, *map(read_runs, names))
        return attrs.evolve(comparison, regressions=regressions)


def _build_unknown_experiment_error(name: str, all_runs: Iterable[Run]) -> LogError:
    names = {to_text(run.tags["experiment"]) for run in all_runs if "experiment" in run.tags}
    listing = ", ".join(map(repr, sorted(names)[:_MAX_LISTED_EXPERIMENTS])) or "no experiments"
    return LogError(f"the experiment {name!r} has no finished runs; the input has {listing}")


def _compare_trials(names: Sequence[str], all_trials: Sequence[list[Trial]]) -> Comparison:
    old, new = groups = [_group_by_case(trials) for trials in all_trials]
    if not (cases := {case: (old[case], new[case]) for case in old if case in new}):
        raise LogError(
            f"the experiments {names[0]!r} and {names[1]!r} have no value of the tag 'case' in"
            f" common; they have {len(old):,} and {len(new):,} cases"
        )
    sides = [[trial for case in cases for trial in group[case]] for group in groups]
    score_names = sorted(
        {name for side in sides for trial in side for name in (*trial.scores, *trial.scorer_errors)}
    )
    scores = {name: score for name in score_names if (score := build_score_measure(name, sides))}
    metrics = build_metric_measures(sides)
    baseline, candidate = (
        Experiment(
            name=name,
            trials=len(side),
            failed_trials=sum(trial.has_failed for trial in side),
            scorer_errors=dict(Counter(key for trial in side for key in trial.scorer_errors)),
            labels=_count_labels(side, [key for key in score_names if key not in scores]),
            unpaired_cases=[case for case in group if case not in cases],
            runs_without_case=sum(trial.case is None for trial in trials),
        )
        for name, side, group, trials in zip(names, sides, groups, all_trials, strict=True)
    )
    return Comparison(
        baseline=baseline,
        candidate=candidate,
        cases=len(cases),
        scores={name: measure.estimate_difference(cases) for name, measure in scores.items()},
        metrics={name: measure.estimate_difference(cases) for name, measure in metrics.items()},
        regressions=_find_regressions(cases, [*scores.items(), ("errors", metrics["errors"])]),
        changed_inputs=[
            case
            for case in cases
            if len({trial.input_hash for trial in old[case] + new[case]} - {None}) > 1
        ],
    )


def _group_by_case(trials: Iterable[Trial]) -> Mapping[str, list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        if trial.case is not None:
            groups[trial.case].append(trial)
    return groups


def _count_labels(trials: Sequence[Trial], names: Iterable[str]) -> dict[str, dict[str, int]]:
    counts = {
        name: Counter(str(trial.scores[name]) for trial in trials if name in trial.scores)
        for name in names
    }
    return {name: dict(counter.most_common()) for name, counter in counts.items() if counter}


def _find_regressions(
    cases: PairedTrials, measures: Sequence[tuple[str, Measure]]
) -> list[Regression]:
    """Order the cases by their first measure that got worse, rates first, and then by how much."""
    regressions: dict[str, Regression] = {}
    for name, measure in sorted(measures, key=lambda item: not item[1].is_rate):
        old, new = (measure.compute_case_means(side, cases) for side in (0, 1))
        gains = {
            case: subtract_means(old[case], new[case]) * measure.sign for case in old if case in new
        }
        for case in sorted((case for case in gains if gains[case] < 0), key=gains.__getitem__):
            if case not in regressions:
                best, worst = _select_trial_pair(measure, *cases[case])
                regressions[case] = Regression(
                    case=case,
                    changes=[],
                    baseline_run=best.run_id,
                    candidate_run=worst.run_id,
                    error=worst.error,
                )
            regressions[case].changes.append((name, old[case], new[case]))
    return list(regressions.values())


def _select_trial_pair(
    measure: Measure, old_trials: Sequence[Trial], new_trials: Sequence[Trial]
) -> tuple[Trial, Trial]:
    """Return a best old trial and a worst new one, of the same repeat if possible."""
    extremes = []
    for side, trials, sign in ((0, old_trials, measure.sign), (1, new_trials, -measure.sign)):
        values = measure.list_values(side, trials)
        extreme = max(value * sign for value, _ in values)
        extremes.append({t.repeat: t for value, t in values if value * sign == extreme})
    best, worst = extremes
    pairs = ((best[repeat], worst[repeat]) for repeat in best if repeat in worst)
    return next(pairs, (next(iter(best.values())), next(iter(worst.values()))))


def _describe_regressions(
    regressions: list[Regression], old_runs: Iterable[Run], new_runs: Iterable[Run]
) -> list[Regression]:
    """Set each `first_difference`. Only the baseline runs that this needs are held in memory."""
    if not regressions:
        return []
    old_ids = {regression.candidate_run: regression.baseline_run for regression in regressions}
    required_ids = set(old_ids.values())
    required_runs = {run.id: run for run in old_runs if run.id in required_ids}
    descriptions = {
        run.id: describe_first_difference(old_run, run)
        for run in new_runs
        if (old_run := required_runs.pop(old_ids.get(run.id, ""), None))
    }
    return [
        attrs.evolve(regression, first_difference=descriptions.get(regression.candidate_run))
        for regression in regressions
    ]
