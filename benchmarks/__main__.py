"""Runs each workload in fresh processes, alternating libraries, and prints medians and ratios."""

import argparse
import compileall
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import (  # noqa: F401
    against_peers,
    instrumenting,
    interfaces,
    payloads,
    replay_and_rows,
)
from benchmarks.measure import WORKLOADS
from benchmarks.texts import KINDS


def run_in_subprocess(name, library, text_type):
    command = [sys.executable, "-m", "benchmarks", "--one", name, library, text_type]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def iter_results(name, text_type, rounds):
    """Yield each unit, with each library's median."""
    runs = {library: [] for library in WORKLOADS[name].libraries}
    for _ in range(rounds):
        for library, results in runs.items():
            results.append(run_in_subprocess(name, library, text_type))
    for unit in runs["relay"][0]:
        medians = {
            library: statistics.median(result[unit] for result in results)
            for library, results in runs.items()
        }
        yield unit, medians


def compare_with_peers(medians, peers):
    """Return the ratio of the best of `peers` to Relay, and the cells of its row."""
    relay_cell = _format_number(medians["relay"])
    if not peers:
        return 0, [relay_cell, "", ""]
    best = min(peers, key=medians.get)
    ratio = medians[best] / medians["relay"]
    return ratio, [relay_cell, f"{_format_number(medians[best])} ({best})", f"{ratio:.1f}x"]


def print_report(name, text_types, options):
    workload = WORKLOADS[name]
    peers = workload.libraries[1:]
    comparisons = {name: peers}
    if "logfire" in peers:  # The only peer that also redacts.
        comparisons[f"{name}, beside Logfire"] = ("logfire",)
    rows_by_heading = {}
    for text_type in text_types if workload.uses_each_corpus else ["source"]:
        corpus_label = text_type.replace("_", " ") * workload.uses_each_corpus
        for unit, medians in iter_results(name, text_type, options.rounds):
            for label, compared_peers in comparisons.items():
                ratio, cells = compare_with_peers(medians, compared_peers)
                rows_by_heading.setdefault((label, unit), []).append((ratio, corpus_label, cells))
    for (label, unit), rows in rows_by_heading.items():
        best = f" (best {max(rows)[0]:.1f}x)" * (len(rows) > 1 and not options.each)
        for _, corpus_label, cells in rows if options.each else [min(rows)]:
            print(f"| {label} | {corpus_label} | {unit} | {' | '.join(cells)}{best} |", flush=True)


def _format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main():
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the workloads with one of these in the name")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--text", action="append", choices=KINDS, help="only this text_type of text"
    )
    parser.add_argument(
        "--each", action="store_true", help="a row for each type of text, not the worst"
    )
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        name, library, payloads.text_type = options.one
        with tempfile.TemporaryDirectory() as directory:
            print(json.dumps(WORKLOADS[name].function(library, Path(directory))))
        return
    # As an installer would have done for every library.
    compileall.compile_dir(Path(__file__).parents[1] / "relay", quiet=1)
    text_types = [
        text_type for text_type in options.text or KINDS if len(KINDS[text_type]()) > 30_000
    ]
    print("| Workload | Text | Unit | Relay | Best peer | Ratio |\n|---|---|---|--:|--:|--:|")
    for name in WORKLOADS:
        if not options.only or any(word in name for word in options.only):
            print_report(name, text_types, options)


main()
