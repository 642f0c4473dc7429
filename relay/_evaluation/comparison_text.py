"""Formats a comparison as a terminal table or as Markdown. `relay ui` shows the same cells."""

import re
from collections.abc import Callable, Iterator, Sequence

lazy from rich.cells import cell_len

from relay._evaluation.comparison_result import ComparisonResult, Regression
from relay._evaluation.measures import Estimate
from relay._terminal.formatting import format_cost, format_duration, format_preview
from relay._util.escaping import escape_controls
from relay._util.plurals import format_quantity

#: Prepares a name or other recorded text for the output format.
type Quoter = Callable[[str], str]

_MAX_LISTED_ITEMS = 10
_MAX_QUOTED_LENGTH = 400
NO_DIFFERENCE = "no step differs"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e15 else f"{value:.3g}"


_METRIC_FORMATS: dict[str, tuple[str, Callable[[float], str]]] = {
    "cost": ("cost", format_cost),
    "judge_cost": ("judge cost", format_cost),
    "tokens": ("tokens", _format_number),
    "seconds": ("time", format_duration),
    "errors": ("errors", lambda rate: f"{_format_number(100 * rate)}%"),
}


def format_table(comparison: ComparisonResult) -> str:
    rows = build_rows(comparison, escape_controls)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = [format_title(comparison, escape_controls), ""]
    for row in rows:
        cells = [
            cell + padding if index in (0, len(row) - 1) else padding + cell
            for index, cell in enumerate(row)
            for padding in [" " * (widths[index] - cell_len(cell))]
        ]
        lines.append("  ".join(cells).rstrip())
    if notes := list(iter_notes(comparison, escape_controls)):
        lines += ["", *notes]
    if regressions := comparison.regressions:
        lines += ["", format_regression_heading(len(regressions), _MAX_LISTED_ITEMS)]
    for regression in regressions[:_MAX_LISTED_ITEMS]:
        lines += [
            escape_controls(
                f"  {regression.case}: {format_changes(regression, str)}"
                f" (runs {regression.baseline_run[-8:]} and {regression.candidate_run[-8:]})"
            ),
            f"    {escape_controls(regression.first_difference or NO_DIFFERENCE)}",
        ]
    if regressions:
        lines += ["", "Each shows the first difference. For all: relay diff --run ID --run ID"]
    return "\n".join(lines)


def format_markdown(comparison: ComparisonResult) -> str:
    def quote_cell(text: str) -> str:
        # A backslash before the pipe would cancel its escape in some parsers.
        return re.sub(r"(\\?)\|", lambda match: "\\ \\|" if match[1] else "\\|", _quote_code(text))

    header, *rows = build_rows(comparison, quote_cell)
    alignments = [":--", *["--:"] * (len(header) - 2), ":--"]
    lines = [f"### {format_title(comparison, _quote_code)}", ""]
    # GitHub reads the text between two dollar signs as a formula, but not across cells.
    rows = [[*row[:1], *(cell.replace("$", "\\$") for cell in row[1:])] for row in rows]
    lines += [f"| {' | '.join(row)} |" for row in (header, alignments, *rows)]
    if notes := [f"- {note}" for note in iter_notes(comparison, _quote_code)]:
        lines += ["", *notes]
    if regressions := comparison.regressions:
        lines += ["", format_regression_heading(len(regressions), _MAX_LISTED_ITEMS), ""]
    lines += [
        f"- Case {_quote_code(regression.case)}: {format_changes(regression, _quote_code)}; "
        + (_quote_code(text) if (text := regression.first_difference) else NO_DIFFERENCE)
        for regression in regressions[:_MAX_LISTED_ITEMS]
    ]
    return "\n".join(lines)


def _quote_code(text: str) -> str:
    """Return a code span, in which Markdown, HTML, links and mentions are all plain text."""
    text = escape_controls(text[:_MAX_QUOTED_LENGTH] + "…" * (len(text) > _MAX_QUOTED_LENGTH))
    fence = "`" * (1 + max(map(len, re.findall(r"`+", text)), default=0))
    padding = " " * (len(fence) > 1 or not text)
    return f"{fence}{padding}{text}{padding}{fence}"


def format_title(comparison: ComparisonResult, quote: Quoter) -> str:
    old, new = comparison.baseline, comparison.candidate
    return (
        f"{quote(old.name)} → {quote(new.name)}: {format_quantity(comparison.cases, 'case')},"
        f" with {old.trials:,} and {new.trials:,} trials"
    )


def build_rows(comparison: ComparisonResult, quote: Quoter) -> list[list[str]]:
    """Return the header, and a row for each score and metric."""
    names = quote(comparison.baseline.name), quote(comparison.candidate.name)
    rows = [["", *names, "difference", "95% interval", "verdict"]]
    for name, estimate in comparison.scores.items():
        rows.append([quote(name), *_format_estimate(estimate, _format_number, comparison.cases)])
    for name, estimate in comparison.metrics.items():
        label, format_value = _METRIC_FORMATS[name]
        rows.append([label, *_format_estimate(estimate, format_value, comparison.cases)])
    return rows


def _format_estimate(
    estimate: Estimate, format_value: Callable[[float], str], case_count: int
) -> list[str]:
    def format_mean(mean: float | None, missing_count: int) -> str:
        if mean is None:
            return "unknown"
        return format_value(mean) + (f" ({missing_count:,} missing)" if missing_count else "")

    def format_signed(value: float | None) -> str:
        if value is None:
            return "–"
        return ("+" if value > 0 else "-" if value else "") + format_value(abs(value))

    interval, verdict = "–", str(estimate.verdict)
    if estimate.low is None:
        verdict += f": {format_quantity(estimate.cases, 'case')} with both values"
    elif estimate.detectable_difference == 0:
        verdict += ": zero in every trial"
    else:
        interval = f"{format_signed(estimate.low)} to {format_signed(estimate.high)}"
        if estimate.cases < case_count:
            verdict += f" on {estimate.cases:,} cases"
        if estimate.verdict == "inconclusive":
            size = estimate.detectable_difference
            verdict += f": could detect ±{format_value(size)}" if size else ": too few cases"
    return [
        format_mean(estimate.baseline, estimate.baseline_missing),
        format_mean(estimate.candidate, estimate.candidate_missing),
        format_signed(estimate.difference),
        interval,
        verdict,
    ]


def iter_notes(comparison: ComparisonResult, quote: Quoter) -> Iterator[str]:
    """Yield a sentence about each thing that the table omits."""
    for side in (comparison.baseline, comparison.candidate):
        name = quote(side.name)
        if side.failed_trials:
            yield f"In {name}, {side.failed_trials:,} of {side.trials:,} trials failed."
        for scorer, count in side.scorer_errors.items():
            trial_count = format_quantity(count, "trial")
            yield f"In {name}, the scorer {quote(scorer)} raised on {trial_count}."
        for score, counts in side.labels.items():
            labels = [f"{quote(label)} ({count:,})" for label, count in counts.items()]
            yield f"In {name}, the labels of {quote(score)} are {_join_items(labels)}."
        if cases := [quote(case) for case in side.unpaired_cases]:
            yield f"Cases only in {name}, not compared: {_join_items(cases)}."
        if side.runs_without_case:
            yield f"Runs of {name} with no case tag, not compared: {side.runs_without_case:,}."
    estimates = {quote(name): estimate for name, estimate in comparison.scores.items()} | {
        _METRIC_FORMATS[name][0]: estimate for name, estimate in comparison.metrics.items()
    }
    if names := [name for name, item in estimates.items() if item.high and not item.changed_cases]:
        yield (
            f"No case changed in {_join_items(names)}. The interval allows for changes in cases"
            " that were not tried, and narrows with more cases."
        )
    if comparison.metrics["errors"].verdict != "inconclusive":
        yield "Cost, tokens and time include the failed trials, which may have stopped early."
    for score, estimate in comparison.scores.items():
        if estimate.has_more_missing and estimate.cases:
            yield (
                f"In {quote(comparison.candidate.name)}, significantly more trials lack"
                f" {quote(score)}, so its mean may be biased."
            )
    if cases := [quote(case) for case in comparison.changed_inputs]:
        yield f"Cases whose input differs between the experiments: {_join_items(cases)}."


def format_regression_heading(case_count: int, limit: int) -> str:
    suffix = f". The first {limit} (--json has all)" if case_count > limit else ""
    return f"{format_quantity(case_count, 'case')} got worse{suffix}:"


def format_changes(regression: Regression, quote: Quoter) -> str:
    changes = [
        f"{quote(name)} {_format_number(old)} → {_format_number(new)}"
        for name, old, new in regression.changes
    ]
    if regression.error:
        changes.append(f"failed with {quote(format_preview(regression.error))}")
    return ", ".join(changes)


def _join_items(items: Sequence[str]) -> str:
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(items[:_MAX_LISTED_ITEMS]) + suffix
