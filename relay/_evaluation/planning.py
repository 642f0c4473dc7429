"""Decides what remains to be done for each trial, given the runs that a store already has."""

import contextlib
import logging
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from relay._atof.constants import DEPENDENCIES, OUTPUT_HASH, SCORER
from relay._atof.text import to_text
from relay._evaluation.cases import Case
from relay._evaluation.dependencies import Dependencies
from relay._evaluation.hashing import compute_hash
from relay._evaluation.reuse import list_reusable_calls, merge_calls
from relay._evaluation.scorers import Scorer, get_function_name
from relay._evaluation.trials import Trial, select_trials
from relay._inputs.selection import RunSelector
from relay._replay.misses import LossyResultError
from relay._replay.tool_results import rebuild_tool_result
from relay._runs.files import RunReader
from relay._runs.filtering import RunFilter, TagCondition
from relay._runs.run import Run
from relay._runs.trials import INTERRUPTED_STATUSES
from relay._spans.span import Span
from relay._store.layout import is_store
from relay._util.plurals import format_quantity

_MAX_LISTED_CHANGES = 5

#: A case's id and a repeat's number, as text.
type TrialKey = tuple[str | None, str | None]


class PendingTrial(NamedTuple):
    case: Case
    repeat: int
    input_hash: str
    case_hash: str
    revision: int
    scorers: Sequence[Scorer]
    reusable_calls: Sequence[Span] = ()
    #: The recorded run and its output, if only `scorers` have to run.
    run: Run | None = None
    output: object = None


def read_stored_trials(store: Path, experiment: str) -> dict[TrialKey, Trial]:
    return _index_trials(_read_runs(store, experiment))


def _index_trials(runs: Iterator[Run]) -> dict[TrialKey, Trial]:
    return {(trial.case, trial.repeat): trial for trial in select_trials(runs)}


def plan_trials(
    task: Callable[..., object],
    dependencies: Dependencies,
    cases: Mapping[str, Case],
    scorers: Sequence[Scorer],
    *,
    store: Path,
    name: str,
    repeats: int,
    baseline: str | None,
) -> list[PendingTrial]:
    """Return the trials that are not finished.

    Raises `ValueError` if `baseline` is unknown, or if `name` has another version of `task`.
    """
    baseline_calls = {} if baseline is None else _read_baseline_calls(store, baseline)
    recorded_calls: dict[TrialKey, list[Span]] = {}
    provider_failure_ids: set[str] = set()
    modified_labels: set[str] = set()

    def inspect_run(run: Run) -> Run:
        for span in run.walk():
            if span.is_mark:
                modified_labels.update(span.metadata.get(DEPENDENCIES, ()))
        if run.status == "error" and any(s.category == "llm" and s.has_failed for s in run.walk()):
            provider_failure_ids.add(run.id)
        if run.status in INTERRUPTED_STATUSES:
            key = to_text(run.tags.get("case")), to_text(run.tags.get("repeat"))
            # An attempt may have been interrupted before it reused all the calls of earlier ones.
            earlier_calls = recorded_calls.get(key, [])
            recorded_calls[key] = merge_calls(earlier_calls, list_reusable_calls(run))
        return run

    stored_trials = _index_trials(map(inspect_run, _read_runs(store, name)))
    trials, code_hash = list(stored_trials.values()), dependencies.code_hash
    revision = max((trial.revision for trial in trials), default=0)
    changes = dependencies.find_changes(
        (t.digests for t in trials if (t.code_hash, t.revision) == (code_hash, revision)),
        modified_labels,
    )
    # A change makes every trial stale, even one that did not read the changed file.
    revision += bool(changes)
    stale_keys = {
        trial.run_id: key
        for key, trial in stored_trials.items()
        if trial.code_hash not in (None, code_hash) or trial.revision < revision
    }
    if stale_keys:
        # If the edited task has started to replace the trials, it continues. It must replace all
        # of them, or the results would be mixed.
        is_fix = _needs_fix(trials, provider_failure_ids) or any(
            (trial.code_hash, trial.revision) == (code_hash, revision) for trial in trials
        )
        planned_keys = {(case, str(index + 1)) for case in cases for index in range(repeats)}
        kept_trials = [stored_trials[key] for key in stale_keys.values() if key not in planned_keys]
        if not is_fix or kept_trials:
            labels = sorted({label for label, _ in changes})
            raise ValueError(_describe_edit(task, labels, len(stale_keys), store, name))
        for run in _read_runs(store, name):
            if stale_key := stale_keys.get(run.id):
                later_calls = recorded_calls.get(stale_key, [])
                recorded_calls[stale_key] = merge_calls(list_reusable_calls(run), later_calls)
                del stored_trials[stale_key]
    list_pending_scorers = _create_scorer_filter(scorers, trials, modified_labels)
    hashes = {key: (compute_hash(case["input"]), compute_hash(case)) for key, case in cases.items()}
    pending: dict[TrialKey, PendingTrial] = {}
    unscored_keys: dict[str, TrialKey] = {}
    for repeat in range(1, repeats + 1):
        for case_id, case in cases.items():
            key: TrialKey = case_id, str(repeat)
            input_hash, case_hash = hashes[case_id]
            trial = stored_trials.get(key)
            if trial and trial.input_hash == input_hash:
                if trial.has_failed or not list_pending_scorers(trial, case_hash):
                    continue
                unscored_keys[trial.run_id] = key
            # An interrupted trial may have reused some of the baseline's calls already.
            calls = merge_calls(recorded_calls.get(key, []), baseline_calls.get(key, []))
            pending[key] = PendingTrial(
                case, repeat, input_hash, case_hash, revision, scorers, calls
            )
    for run in _read_runs(store, name) if unscored_keys else ():
        if run.id in unscored_keys:
            item = pending[key := unscored_keys[run.id]]
            # If the output cannot be restored, the task runs again on the recorded responses.
            pending[key] = item._replace(reusable_calls=list_reusable_calls(run))
            for output in _iter_output_candidates(run.spans[0], task):
                if compute_hash(output) == run.spans[0].metadata.get(OUTPUT_HASH):
                    pending_scorers = list_pending_scorers(stored_trials[key], item.case_hash)
                    run_without_scorers = _remove_scorer_spans(run)
                    pending[key] = item._replace(
                        scorers=pending_scorers, run=run_without_scorers, output=output
                    )
                    break
    return list(pending.values())


def _needs_fix(trials: Sequence[Trial], provider_failure_ids: set[str]) -> bool:
    """Whether the failures suggest a bug, unlike an occasional timeout or failed model call."""
    return all(trial.has_failed for trial in trials) or any(
        trial.error
        and not trial.error.startswith("TimeoutError")
        and trial.run_id not in provider_failure_ids
        for trial in trials
    )


def _describe_edit(
    task: object, changes: list[str], trial_count: int, store: Path, name: str
) -> str:
    causes = ", ".join(changes[:_MAX_LISTED_CHANGES]) or "its code, or code that it uses"
    if len(changes) > _MAX_LISTED_CHANGES:
        causes += f", and {len(changes) - _MAX_LISTED_CHANGES:,} more"
    command = shlex.join(["relay", "delete", str(store), "--tag", f"experiment={name}"])
    return (
        f"the task {get_function_name(task)!r} has changed since experiment {name!r} stored"
        f" {format_quantity(trial_count, 'trial')}: {causes}. Pass another name, with"
        f" baseline={name!r} to reuse unchanged model calls, or erase the experiment: {command}"
    )


def _read_runs(store: Path, experiment: str) -> Iterator[Run]:
    reader = RunReader(False, logging.getLogger("relay").warning, redact=False)
    selector = RunSelector(reader, RunFilter(tags=(TagCondition("experiment", experiment),)))
    return selector.select_runs([store]) if is_store(store) else iter(())


def _read_baseline_calls(store: Path, baseline: str) -> dict[TrialKey, list[Span]]:
    calls: dict[str, list[Span]] = {}

    def collect_calls(run: Run) -> Run:
        calls[run.id] = list_reusable_calls(run)
        return run

    if not (trials := select_trials(map(collect_calls, _read_runs(store, baseline)))):
        raise ValueError(f"unknown baseline {baseline!r}: {store} has no trial of that experiment")
    return {(trial.case, trial.repeat or "1"): calls[trial.run_id] for trial in trials}


def _create_scorer_filter(
    scorers: Sequence[Scorer], trials: Sequence[Trial], modified_labels: set[str]
) -> Callable[[Trial, str], list[Scorer]]:
    """Return a function that lists the scorers to run, given a stored trial and its case's hash."""
    changes = {
        name: dependencies.find_changes(
            (t.scorer_digests.get(name, {}) for t in trials), modified_labels
        )
        for name, _, _, dependencies in scorers
    }
    return lambda trial, case_hash: [
        scorer
        for scorer in scorers
        if trial.case_hashes.get(scorer.name) != scorer.combine_hash(case_hash)
        or not changes[scorer.name].isdisjoint(trial.scorer_digests[scorer.name].items())
    ]


def _iter_output_candidates(span: Span, task: Callable[..., object]) -> Iterator[object]:
    yield span.output
    if type(span.output) is list:
        yield tuple(span.output)
    with contextlib.suppress(LossyResultError):
        yield rebuild_tool_result(span, task)


def _remove_scorer_spans(run: Run) -> Run:
    root, *other_roots = run.spans
    children = tuple(span for span in root.children if SCORER not in span.metadata)
    return attrs.evolve(run, spans=(root.replace(children=children), *other_roots))
