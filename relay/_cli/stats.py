"""The ``relay stats`` command."""

import argparse
import sys
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any
lazy import csv

import attrs
import orjson
lazy import rich.box
lazy import rich.console
lazy import rich.table

from relay._atof.spool import Spool
from relay._cli.common import read_summaries
from relay._runs.statistics import Grouping, StatisticsCollector, StatisticsRow
from relay._terminal.formatting import (
    format_cost,
    format_count,
    format_duration,
    format_preview,
    format_scores,
)
from relay._util.escaping import escape_controls
lazy from relay._formats.datasets.tables import escape_csv_cell

_MAX_RUNS_IN_TABLE = 30
#: For each statistic: its column header, and the function that formats its value.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "runs": ("runs", "{:,}".format),
    "calls": ("calls", "{:,}".format),
    "failures": ("failed", "{:,}".format),
    "seconds": ("time", format_duration),
    "p50_seconds": ("p50", format_duration),
    "p95_seconds": ("p95", format_duration),
    "first_token_p50_seconds": ("1st token", format_duration),
    "prompt_tokens": ("in", format_count),
    "completion_tokens": ("out", format_count),
    "cache_hit_rate": ("cached", "{:.0%}".format),
    "cost_usd": ("cost", format_cost),
    "judge_cost_usd": ("judge cost", format_cost),
    "scores": ("scores", format_scores),
}


def main(options: argparse.Namespace) -> None:
    groupings: list[Grouping] = list(dict.fromkeys(options.by or ("run", "model", "tool")))
    write_groups = _write_json if options.json else _write_csv if options.csv else _write_tables
    collector = StatisticsCollector(groupings)
    with Spool() as spool:
        for run in read_summaries(options, include_question=False):
            spool.append(attrs.astuple(collector.add_run(run), recurse=False))
        run_rows = (StatisticsRow(*values) for values in spool)
        write_groups(
            {key: run_rows if key == "run" else collector.iter_rows(key) for key in groupings}
        )


def _write_json(groups: dict[Grouping, Iterable[StatisticsRow]]) -> None:
    write = sys.stdout.buffer.write
    for group_index, (grouping, rows) in enumerate(groups.items()):
        key = orjson.dumps(grouping if ":" in grouping else f"{grouping}s")
        write(b"%b\n  %b: [" % (b"," if group_index else b"{", key))
        for row_index, row in enumerate(rows):
            write(b"%b\n    %b" % (b"," if row_index else b"", orjson.dumps(attrs.asdict(row))))
        write(b"\n  ]")
    write(b"\n}\n")


def _write_csv(groups: dict[Grouping, Iterable[StatisticsRow]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["by", *attrs.fields_dict(StatisticsRow)])
    for grouping, rows in groups.items():
        writer.writerows(map(escape_csv_cell, (grouping, *attrs.astuple(row))) for row in rows)


def _format_cell(row: StatisticsRow, key: str) -> str:
    if key == "cost_usd":
        return format_cost(row.cost_usd, row.cost_lower_bound_usd)
    if key == "scores" and row.scores and row.score_counts:
        return "\n".join(
            f"{format_scores({name: row.scores[name]})} ({count:,}/{row.runs:,})"
            for name, count in row.score_counts.items()
        )
    return "" if (value := getattr(row, key)) is None else _COLUMNS[key][1](value)


def _write_tables(groups: dict[Grouping, Iterable[StatisticsRow]]) -> None:
    width = None if sys.stdout.isatty() else 200
    console = rich.console.Console(markup=False, highlight=False, emoji=False, width=width)
    for grouping, all_rows in groups.items():
        max_rows = _MAX_RUNS_IN_TABLE if grouping == "run" else None
        numbered_rows = deque(enumerate(all_rows, 1), max_rows)
        if not numbered_rows:
            continue
        rows = [row for _, row in numbered_rows]
        keys = [key for key in _COLUMNS if any(_format_cell(row, key) for row in rows)]
        table = rich.table.Table(
            box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
        )
        table.add_column(escape_controls(grouping), overflow="fold", style="bold")
        for key in keys:
            table.add_column(_COLUMNS[key][0], justify="right", no_wrap=True)
        for row in rows:
            id_suffix = f" {escape_controls(row.uuid[-6:])}" if row.uuid else ""
            cells = (_format_cell(row, key) or "–" for key in keys)
            table.add_row(format_preview(row.name, 48) + id_suffix, *cells)
        console.print(table)
        if (row_count := numbered_rows[-1][0]) > len(rows):
            console.print(
                f"Showing the last {len(rows)} of {row_count:,} runs; use --csv or --json for all."
            )
        console.print()
