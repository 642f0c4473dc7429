"""The ``relay compare`` command."""

import argparse
import os
import sys

import orjson

from relay._cli.common import load_prices
from relay._cli.reporting import print_error, print_os_error
from relay._evaluation.comparison import Comparison, compare_experiments
from relay._evaluation.intervals import MIN_CHANGED_PAIRS

_EXIT_WORSE = 1
_EXIT_NOT_COMPARABLE = 2


def main(options: argparse.Namespace) -> int:
    try:
        load_prices(options.prices)
        comparison = compare_experiments(
            options.baseline,
            options.candidate,
            options.files,
            lambda problem: print_error(f"{problem}; skipped"),
        )
    except ValueError as error:
        print_error(str(error))
        return _EXIT_NOT_COMPARABLE
    except OSError as error:
        print_os_error(error)
        return _EXIT_NOT_COMPARABLE
    failures = [
        failure for name in options.fail_if_worse if (failure := _check_gate(comparison, name))
    ]
    if options.json:
        text = orjson.dumps(comparison.to_json(), option=orjson.OPT_INDENT_2).decode()
    else:
        text = comparison.to_markdown() if options.markdown else str(comparison)
    try:
        print(text, flush=True)
    except BrokenPipeError:  # A reader such as `head` must not make a failed gate pass.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    for _, message in failures:
        print_error(message)
    return min((exit_status for exit_status, _ in failures), default=0)


def _check_gate(comparison: Comparison, name: str) -> tuple[int, str] | None:
    """Return an exit status and its reason, unless `name` can be judged and is not worse."""
    estimates = comparison.metrics | comparison.scores
    baseline, candidate = comparison.baseline, comparison.candidate
    baseline_case_count = comparison.cases + len(baseline.unpaired_cases)
    worse_case_count = sum(
        any(change[0] == name for change in regression.changes)
        for regression in comparison.regressions
    )
    prefix = f"--fail-if-worse {name}"
    if not (estimate := estimates.get(name)):
        if name in baseline.labels | candidate.labels:
            reason = "its values are labels, which have no order"
        else:
            reason = f"no trial has this score; expected one of {', '.join(estimates)}"
    elif estimate.verdict == "worse":
        return _EXIT_WORSE, f"{prefix}: {candidate.name} is worse than {baseline.name}"
    elif candidate.failed_trials == candidate.trials:
        reason = f"every trial of {candidate.name} failed"
    elif estimate.low is None:
        reason = f"an interval requires 2 cases with a value on both sides, not {estimate.cases}"
    elif estimate.has_more_missing:
        reason = (
            f"{candidate.name} lacks a value on {estimate.candidate_missing:,} of"
            f" {candidate.trials:,} trials, and {baseline.name} on {estimate.baseline_missing:,}"
            f" of {baseline.trials:,}"
        )
    elif estimate.cases >= MIN_CHANGED_PAIRS:
        return None
    elif 2 * estimate.cases <= baseline_case_count:
        reason = (
            f"only {estimate.cases} of the {baseline_case_count:,} cases of {baseline.name}"
            " have a value on both sides"
        )
    elif worse_case_count == estimate.cases:
        reason = f"all {estimate.cases} cases got worse, but they are too few for a verdict"
    else:
        return None
    return _EXIT_NOT_COMPARABLE, f"{prefix}: {reason}"
