"""Reads the runs that a command's paths and selectors name."""

import argparse
import contextlib
import functools
import gc
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs
import orjson

from relay._atof.problems import LogError, Problem
from relay._cli.reporting import ProgressReporter, print_error
from relay._inputs.paths import is_store_input
from relay._util.escaping import escape_controls
lazy from relay._cli.selection import build_run_filter, describe_unknown_names
lazy from relay._inputs.selection import RunSelector
lazy from relay._providers.prices import set_price
lazy from relay._runs.annotations import RunAnnotations
lazy from relay._runs.files import RunReader
lazy from relay._runs.filtering import RunFilter
lazy from relay._runs.run import Run
lazy from relay._runs.run_index import Entry
lazy from relay._runs.summary import RunSummary

_MAX_REPORTED_PROBLEMS = 20
_EVENTS_PER_PROGRESS_UPDATE = 4096


def disable_pydantic_plugins() -> None:
    # The `atif` package uses Pydantic, whose plugins can take longer to import than a log to read.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")


def load_prices(path: str | None) -> None:
    if not path:
        return
    try:
        for model, rates in orjson.loads(Path(path).read_text("utf-8-sig")).items():
            set_price(model, **rates)
    except (ValueError, TypeError, AttributeError) as error:
        example = '{"MODEL": {"input": 2.0, "output": 8.0}}'
        raise LogError(f"{path}: expected prices as {example}: {error.args[0]}") from None


class NoMatchError(LogError):
    """The command has selectors, and no run matches them."""


def read_runs(
    options: argparse.Namespace,
    annotations: RunAnnotations | None = None,
    *,
    include_empty: bool = False,
) -> Iterator[Run]:
    """Yield the runs in ``options.files`` that match the command's selectors.

    Runs without content are yielded only if `include_empty` is true and there is no selector but
    ``--grep``. Raises `NoMatchError` if there is a selector and no run matches it.
    """
    return select_items(RunSelector.select_runs, options, annotations, include_empty=include_empty)


def read_summaries(
    options: argparse.Namespace,
    annotations: RunAnnotations | None = None,
    *,
    include_question: bool = True,
) -> Iterator[RunSummary]:
    """Yield the summaries of what `read_runs` yields. A store's index has them already."""
    select = functools.partial(RunSelector.select_summaries, include_question=include_question)
    return select_items(select, options, annotations)


def select_items[T](
    select: Callable[[RunSelector, list[str]], Iterator[T]],
    options: argparse.Namespace,
    annotations: RunAnnotations | None = None,
    *,
    include_empty: bool = False,
) -> Iterator[T]:
    """Yield the results of `select`, a method of `RunSelector`, for the command's options."""
    load_prices(options.prices)
    run_filter = build_run_filter(options)
    has_match = False
    with create_reader(options, annotations) as (reader, clear_progress):
        selector = RunSelector(
            reader,
            run_filter,
            include_subagents=options.command == "show",
            include_empty=include_empty and attrs.evolve(run_filter, text=()) == RunFilter(),
        )
        for item in select(selector, options.files):
            has_match = True
            if sys.stdout.isatty():
                clear_progress()
            yield item
    has_selector = attrs.evolve(run_filter, sort=None, limit=None) != RunFilter()
    if has_selector and not has_match and run_filter.limit != 0:
        raise NoMatchError(_describe_no_match(selector, options.files))


def _describe_no_match(selector: RunSelector, paths: list[str]) -> str:
    names = ", ".join(selector.rejected_names)
    contents = f"runs named {names}" if names else "no runs"
    hints = describe_unknown_names(selector.run_filter, *selector.list_attribute_names(paths))
    return f"no run matches the selectors; the input has {contents}{hints}"


@contextlib.contextmanager
def create_reader(
    options: argparse.Namespace, annotations: RunAnnotations | None = None
) -> Iterator[tuple[RunReader, Callable[[], None]]]:
    """Yield a reader that reports on standard error, and a function that erases its progress."""
    progress = ProgressReporter()
    problem_count = 0
    pass_indexes = itertools.count()

    def report_problem(problem: Problem) -> None:
        nonlocal problem_count
        problem_count += 1
        if problem_count <= _MAX_REPORTED_PROBLEMS:
            print_error(str(problem) if problem.is_warning else f"{problem}; skipped")

    def chunk_with_progress(entries: Iterator[Entry]) -> Iterator[Iterator[Entry]]:
        verb = "read" if next(pass_indexes) else "scanned"
        for first_entry in entries:
            progress.show_message(f"{verb} {first_entry[0]:,} events")
            remainder = itertools.islice(entries, _EVENTS_PER_PROGRESS_UPDATE)
            yield itertools.chain([first_entry], remainder)

    reader = RunReader(
        options.strict,
        report_problem,
        not options.no_redact,
        lambda entries: itertools.chain.from_iterable(chunk_with_progress(entries)),
        annotations or RunAnnotations(),
    )
    # A large run is many small objects, which the garbage collector would traverse repeatedly.
    gc.set_threshold(100_000)
    disable_pydantic_plugins()
    try:
        yield reader, progress.clear_line
    finally:
        progress.clear_line()
    if problem_count > _MAX_REPORTED_PROBLEMS:
        print_error(f"skipped {problem_count:,} invalid lines or scores in total")


def check_output_path(
    output_path: str | None, options: argparse.Namespace, input_paths: list[str] | None = None
) -> None:
    """Exit with a usage error if `output_path` is a store, or the same file as an input."""
    if output_path and is_store_input(output_path):
        # `relay delete` would not erase files that are written there.
        message = f"--output {output_path} is a store; add runs to it with `relay import`"
        options.parser.error(escape_controls(message))
    if output_path and os.path.isfile(output_path):
        for input_path in input_paths or options.files:
            if os.path.exists(input_path) and os.path.samefile(input_path, output_path):
                message = f"--output would replace the input {input_path}"
                options.parser.error(escape_controls(message))
