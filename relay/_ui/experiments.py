"""The data from which experiments.mjs draws a comparison of two experiments."""

from collections.abc import Mapping
from pathlib import Path

from relay._atof.constants import Json
from relay._atof.problems import LogError
from relay._evaluation import comparison_text
from relay._evaluation.comparison import compare_experiments
from relay._store.directory import StoreDirectory


def serialize_experiments(
    store: StoreDirectory | None, path: Path, parameters: Mapping[str, str]
) -> Json:
    """Compare ``baseline`` and ``candidate``, which default to the two newest experiments."""
    values = store.list_tag_values("experiment") if store else []
    names = [name for name in values if name not in ("", "null")]
    candidate = parameters.get("candidate") or next(reversed(names), "")
    other_names = (name for name in reversed(names) if name != candidate)
    baseline = parameters.get("baseline") or next(other_names, "")
    fields: Json = {"names": names, "baseline": baseline, "candidate": candidate}
    if not baseline or baseline == candidate:
        return fields | {"message": "A comparison requires two values of the tag experiment."}
    try:
        comparison = compare_experiments(baseline, candidate, [path], lambda problem: None)
    except LogError as error:
        return fields | {"message": str(error)}
    return fields | {
        "message": comparison_text.format_title(comparison, str),
        "rows": comparison_text.build_rows(comparison, str),
        "notes": list(comparison_text.iter_notes(comparison, str)),
        "regressions": [
            {
                "case": regression.case,
                "changes": comparison_text.format_changes(regression, str),
                "firstDifference": regression.first_difference or comparison_text.NO_DIFFERENCE,
                "pair": [regression.baseline_run, regression.candidate_run],
            }
            for regression in comparison.regressions
        ],
    }
