"""The ``relay diff`` command."""

import argparse
from collections.abc import Callable, Iterator

from relay._atof.problems import LogError
from relay._cli.common import check_output_path, read_runs
from relay._cli.reporting import print_error
from relay._cli.view import format_title, write_or_open_page
from relay._formats.diff.pairing import pair_runs
from relay._formats.diff.runs import Comparison, compare_runs
from relay._formats.html.page import render_page
from relay._runs.run import Run
from relay._terminal.formatting import format_cost, format_duration
from relay._util.escaping import escape_controls

#: For each label: the function that formats the metric of a run. It returns "" if that is unknown.
_METRICS: dict[str, Callable[[Run], str]] = {
    "tokens in": lambda run: _format_tokens(run.totals.prompt_tokens),
    "tokens out": lambda run: _format_tokens(run.totals.completion_tokens),
    "cost": lambda run: format_cost(run.totals.cost, run.totals.cost_lower_bound),
    "time": lambda run: "" if run.seconds is None else format_duration(run.seconds),
}


def main(options: argparse.Namespace) -> int:
    paths = [path for path in (options.a, options.b) if path is not None]
    selectors = options.runs or [None]
    if len(selectors) > 2 or max(len(paths), len(selectors)) < 2:
        options.parser.error("expected two paths, or --run exactly twice")
    if options.view or options.output:
        check_output_path(options.output, options, paths)
    if paths[0] == paths[-1] == "-":
        options.parser.error("standard input can be only one of the two sides")
    old_runs, new_runs = (_load_runs(paths[side], selectors[side], options) for side in (0, -1))
    pairs = pair_runs(old_runs, new_runs)
    changed_pairs = []
    notes: dict[str, None] = {}
    lines: list[str] = []
    for old, new in pairs:
        if old and new:
            comparison = compare_runs(old, new)
            notes |= dict.fromkeys(comparison.notes)
            if not comparison.changes:
                continue
            lines += _format_comparison(comparison, old, new)
        elif run := old or new:
            side = 0 if old else -1
            source = paths[side] + f" --run {selectors[side]}" * (len(selectors) > 1)
            lines.append(f"Only in {source}: {run.name} {run.id}{_format_case(run)}")
        changed_pairs.append((old, new))
    if options.view or options.output:
        page = render_page([*old_runs, *new_runs], format_title(paths), changed_pairs or pairs[:1])
        write_or_open_page(page, options.output)
    for line in lines if options.output != "-" else ():
        print(escape_controls(line, keep_lines=True).replace("\n", "\n    "))
    for note in notes:
        print_error(note)
    return int(bool(changed_pairs))


def _load_runs(path: str, selector: str | None, options: argparse.Namespace) -> list[Run]:
    side_options = argparse.Namespace(**vars(options) | {"files": [path], "run": selector})
    if runs := list(read_runs(side_options)):
        return runs
    raise LogError(f"{path}: contains no runs")


def _format_case(run: Run) -> str:
    tags = [f"{key} {run.tags[key]}" for key in ("case", "repeat") if key in run.tags]
    return f" ({', '.join(tags)})" if tags else ""


def _format_comparison(comparison: Comparison, old_run: Run, new_run: Run) -> Iterator[str]:
    subject = f"{old_run.id} and {new_run.id}{_format_case(new_run)}"
    if settings := [row for row in comparison.changes if row.is_setting]:
        yield f"{subject} have different settings:"
        yield from (f"  {row.format_change()}" for row in settings)
    if divergence := comparison.divergence:
        agent_path = divergence.line.agent_path
        yield f"{subject} diverge after {divergence.step_index} steps, in {' > '.join(agent_path)}:"
        for row in comparison.changes:
            if not row.is_setting:
                if row.line.agent_path != agent_path:
                    agent_path = row.line.agent_path
                    yield f"in {' > '.join(agent_path)}:"
                yield f"  {row.format_change()}"
    for label, format_metric in _METRICS.items():
        texts = [format_metric(run) or "unknown" for run in (old_run, new_run)]
        yield f"{label}: {' → '.join(texts)}"


def _format_tokens(token_count: int | None) -> str:
    return "" if token_count is None else f"{token_count:,}"
