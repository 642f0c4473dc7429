"""The ``relay delete`` command."""

import argparse
import os
import sys
from pathlib import Path

import attrs

from relay._atof.problems import LogError
from relay._cli.reporting import print_error
from relay._cli.selection import build_run_filter, describe_unknown_names
from relay._inputs.paths import find_inputs, is_store_input
from relay._runs.filtering import RunFilter
from relay._runs.summary import summarize_run
from relay._store.directory import StoreDirectory
from relay._store.migration import needs_migration
from relay._terminal.rows import format_run_summary
from relay._terminal.screen import Screen
from relay._util.plurals import format_quantity


def main(options: argparse.Namespace) -> int:
    run_filter = build_run_filter(options)
    # An empty value is usually an unset shell variable. Ignoring it would select more runs.
    for option, values in (("--run", [options.run]), ("--grep", options.grep)):
        if any(value is not None and not value.strip() for value in values):
            options.parser.error(f"{option} is empty, so it is not a selector")
    if attrs.evolve(run_filter, sort=None, limit=None) == RunFilter():
        options.parser.error("expected a selector, such as --run, --tag or --until")
    if not (is_store_input(options.store) or needs_migration(Path(options.store))):
        if not os.path.exists(options.store):
            find_inputs([options.store])  # It explains a missing default store.
        raise LogError(f"{options.store}: not a store; runs can be deleted only from a store")
    with StoreDirectory(options.store) as store:
        summaries = store.list_summaries(run_filter)
        if run_filter.limit is None:
            # A run of plain scopes has inputs and tags too. A running one may be the root
            # scope of a live program, whose later calls would be discarded.
            summaries += (
                summarize_run(run)
                for run in store.read_empty_runs()
                if run.status != "running" and run_filter.matches(run)
            )
        if not summaries:
            hints = describe_unknown_names(
                run_filter, store.list_tag_keys(), store.list_score_names()
            )
            raise LogError(f"no run matches the selectors; nothing was deleted{hints}")
        Screen(sys.stdout).write_rows([format_run_summary(summary) for summary in summaries])
        sys.stdout.flush()
        # Runs that start within a minute share the first eight characters of their ids.
        is_abbreviated = any(options.run not in (None, run.name, run.id) for run in summaries)
        if is_abbreviated and len(summaries) > 1:
            raise LogError(
                f"--run {options.run} is part of an id, and matches {len(summaries):,} runs; "
                "pass a whole id; nothing was deleted"
            )
        description = f"{format_quantity(len(summaries), 'run')} from {options.store}"
        if not options.yes:
            if not (sys.stdin and sys.stdin.isatty()):
                raise LogError(
                    f"standard input is not a terminal; pass --yes to erase {description}"
                )
            prompt = f"Erase {description}? This cannot be undone. [y/N] "
            print(prompt, end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                print_error("nothing was deleted")
                return 1
        store.delete_runs([summary.id for summary in summaries])
    print_error(f"erased {description}")
    return 0
