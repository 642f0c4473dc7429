"""The ``relay show`` command."""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator

from relay._cli.common import NoMatchError, read_runs, read_summaries
from relay._cli.reporting import print_error
from relay._runs.annotations import RunAnnotations
from relay._runs.filtering import RunFilter
from relay._runs.run import Run
from relay._runs.search import extract_span_text
from relay._runs.sessions import SessionHistory, group_sessions
from relay._runs.summary import extract_question, summarize_run
from relay._spans import dialects
from relay._spans.context_marks import has_growing_history, insert_context_marks
from relay._spans.span import Span, walk_spans
from relay._spans.totals import compute_subtree_totals
from relay._terminal.formatting import format_preview
from relay._terminal.nesting import insert_tool_spans
from relay._terminal.rows import (
    Row,
    format_run_summary,
    format_span,
    format_tree,
)
from relay._terminal.screen import Screen
from relay._util.escaping import escape_controls
lazy from relay._terminal.transcript import format_transcript

_ROWS_PER_WRITE = 1000


def main(options: argparse.Namespace) -> None:
    annotations, screen = RunAnnotations(), Screen(sys.stdout)
    rows = _format_output(options, annotations)
    is_empty = True
    try:
        for batch in itertools.batched(rows, _ROWS_PER_WRITE, strict=False):
            screen.write_rows(batch, wrap=options.conversation)
            is_empty = False
    except NoMatchError:
        if not any(options.grep):  # A search that finds nothing is not an error.
            raise
    if is_empty:
        print_error("no spans match")
    if annotations.losses.dropped_count:
        print_error(
            f"the recorder dropped {annotations.losses.dropped_count:,} events from this log"
        )


def _format_output(options: argparse.Namespace, annotations: RunAnnotations) -> Iterator[Row]:
    if not (options.failures or options.category):
        if options.list:
            return map(format_run_summary, read_summaries(options, annotations))
        runs = _omit_bare_roots(read_runs(options, annotations, include_empty=True))
    else:
        # The limit counts only the runs that have a matching span.
        unlimited_options = argparse.Namespace(**vars(options) | {"limit": None})
        runs = read_runs(unlimited_options, annotations, include_empty=True)
        runs = (run for run in runs if _find_matches(run, _build_span_tree(run, options), options))
        runs = itertools.islice(runs, options.limit)
    if options.list:
        return (format_run_summary(summarize_run(run)) for run in runs if run.has_content)
    if options.conversation:
        return _format_conversations((run for run in runs if run.has_content), options)
    if options.sort:
        return (row for run in runs for row in _format_run_tree(run, options))
    return _format_session_trees(runs, options)


def _omit_bare_roots(runs: Iterator[Run]) -> Iterator[Run]:
    """Omit a scope that has nothing but the following run inside it, as that of ``relay run``."""
    bare_run = None
    for run in runs:
        root = run.spans[0]
        if bare_run and root.parent_uuid != bare_run.id:
            yield bare_run
        has_data = root.children or run.scores or (root.input, root.output) != (None, None)
        if run.has_content or has_data or run.spans[1:] or run.status != "completed":
            bare_run = None
            yield run
        else:
            bare_run = run
    if bare_run:
        yield bare_run


def _build_span_tree(run: Run, options: argparse.Namespace) -> tuple[Span, ...]:
    """Return the outermost spans of `run`, with inferred tools and, for a tree, context marks."""
    spans = insert_tool_spans(run)
    if options.list or options.conversation or has_growing_history(run.spans):
        return spans
    return insert_context_marks(spans, run.transcript)


def _format_run_tree(run: Run, options: argparse.Namespace) -> Iterator[Row]:
    spans = _build_span_tree(run, options)
    roots = _find_roots(run, spans, options)
    return _format_trees(run, roots, _find_matches(run, spans, options))


def _format_session_trees(runs: Iterator[Run], options: argparse.Namespace) -> Iterator[Row]:
    """Yield the trees of each session together, and before each of them its run's question."""
    for run_count, session_runs in group_sessions(runs):
        for index, run in enumerate(session_runs):
            if run_count > 1:
                if not index:
                    yield _format_session_title(run, run_count)
                if question := format_preview(extract_question(run)):
                    yield [("user   ", "bold green"), (question, "")]
            yield from _format_run_tree(run, options)
        if run_count > 1:
            yield []


def _format_session_title(run: Run, run_count: int) -> Row:
    title = escape_controls(f"session {run.session_id}")
    return [(title, "bold cyan"), (f"  {run_count:,} runs", "dim")]


def _format_conversations(runs: Iterator[Run], options: argparse.Namespace) -> Iterator[Row]:
    is_filtered = options.run or options.failures or options.category or any(options.grep)
    for run_count, session_runs in group_sessions(runs):
        history = SessionHistory()
        for index, run in enumerate(session_runs):
            if run_count > 1 and not index:
                yield _format_session_title(run, run_count)
            repeated_steps = history.add_run(run) if run_count > 1 else set()
            visible_uuids = None
            if is_filtered:
                visible_uuids = _find_matches(run, _build_span_tree(run, options), options)
            yield from format_transcript(run.transcript, visible_uuids, repeated_steps)
            scope = run.transcript.scope
            if (
                scope
                and scope.has_failed
                and (visible_uuids is None or scope.uuid in visible_uuids)
            ):
                yield format_span(scope)
            if run.status != "running" and not run.is_complete:
                yield [("Incomplete: some of this run is missing from the recording.", "yellow")]
                yield from ([(f"{reason}.", "yellow")] for reason in run.unrecorded)


def _find_roots(run: Run, spans: tuple[Span, ...], options: argparse.Namespace) -> tuple[Span, ...]:
    """Return the outermost `spans` of `run`, or the subagents in them that ``--run`` names."""
    run_filter = RunFilter(name_or_id=options.run)
    return spans if run_filter.matches(run) else _find_agents(spans, run_filter)


def _find_matches(run: Run, spans: tuple[Span, ...], options: argparse.Namespace) -> set[str]:
    """Return the uuids of the spans that satisfy the span filters."""
    roots = _find_roots(run, spans, options)
    uuids = {span.uuid for span, _ in walk_spans(roots) if _is_match(span, options)}
    if uuids or options.failures or options.category or roots is not spans:
        return uuids
    # The text is in the run but in no span's own payload, such as in the instructions.
    return {span.uuid for span, _ in walk_spans(roots) if not dialects.is_chunk(span)}


def _find_agents(roots: tuple[Span, ...], run_filter: RunFilter) -> tuple[Span, ...]:
    """Return the outermost agents in `roots` whose name or uuid satisfies `run_filter`."""
    agents: list[Span] = []
    match_depth = None
    for span, depth in walk_spans(roots):
        if match_depth is not None and depth > match_depth:
            continue
        match_depth = None
        is_agent = span.category == "agent" and not span.is_mark
        if is_agent and run_filter.matches_name_or_id(span.name, span.uuid):
            agents.append(span)
            match_depth = depth
    return tuple(agents)


def _is_match(span: Span, options: argparse.Namespace) -> bool:
    if options.failures and not span.has_failed:
        return False
    if options.category and span.category not in options.category:
        return span.is_mark and "mark" in options.category and _has_text(span, options.grep)
    return not dialects.is_chunk(span) and _has_text(span, options.grep)


def _has_text(span: Span, queries: list[str]) -> bool:
    return not any(queries) or any(map(extract_span_text([span]).contains, filter(None, queries)))


def _format_trees(run: Run, roots: tuple[Span, ...], visible_uuids: set[str]) -> Iterator[Row]:
    """Yield trees of the visible spans and their ancestors, labelled with the run id's suffix."""
    totals = compute_subtree_totals(roots)
    for span in totals:  # Children precede their parents.
        if any(child.uuid in visible_uuids for child in span.children):
            visible_uuids.add(span.uuid)
    if len(run.spans) == len(roots) == 1 and roots[0].uuid == run.spans[0].uuid:
        totals[roots[0]] = run.totals
    now = time.time_ns() // 1000 if run.status == "running" else None
    label = escape_controls(run.id[-6:]).ljust(7)
    for root in (span for span in roots if span.uuid in visible_uuids):
        for row in format_tree(
            root,
            lambda span: format_span(span, totals.get(span), now),
            lambda span: [child for child in span.children if child.uuid in visible_uuids],
        ):
            yield [(label, "dim"), *row]
            label = " " * 7
