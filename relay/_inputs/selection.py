"""Selects runs: through its index from a single store, and by a scan from any other input."""

import contextlib
import heapq
import math
from collections.abc import Iterable, Iterator

import attrs

from relay._atof.sources import Source, make_rereadable
from relay._inputs.paths import find_inputs, is_store_input, list_files
from relay._runs.files import RunReader
from relay._runs.filtering import RunFilter
from relay._runs.run import Run
from relay._runs.summary import RunSummary, summarize_run
lazy from relay._inputs.importing import iter_selected_lines
lazy from relay._store.directory import StoreDirectory

_MAX_REJECTED_NAMES = 8
_RUNNING = RunFilter(status="running")


@attrs.define
class RunSelector:
    reader: RunReader
    run_filter: RunFilter = attrs.Factory(RunFilter)
    #: Whether `RunFilter.name_or_id` may match a subagent of the run.
    include_subagents: bool = False
    #: Whether to select runs that have no content too.
    include_empty: bool = False
    #: The names of a few runs that did not match, for an error message.
    rejected_names: dict[str, None] = attrs.Factory(dict)
    #: The tag keys and the score names of the runs that were read and did not match.
    _rejected_tag_keys: set[str] = attrs.field(factory=set, init=False)
    _rejected_score_names: set[str] = attrs.field(factory=set, init=False)
    #: The number of runs with content whose lines `select_lines` has selected.
    extracted_run_count: int = 0

    def select_runs(self, paths: Iterable[Source]) -> Iterator[Run]:
        inputs = find_inputs(paths)
        if not self._can_use_index(inputs):
            yield from self._scan_runs(inputs, list_files(inputs))
            return
        with self._open_store(inputs[0]) as store:
            if self._may_match_subagents():
                run_ids = [summary.id for summary in self._query_summaries(store)]
                runs: Iterable[Run] = filter(None, map(store.read_run, run_ids))
            else:
                runs = store.read_runs(self.run_filter)
            if self.include_empty:
                empty_runs = filter(self.run_filter.matches, store.read_empty_runs())
                runs = heapq.merge(runs, empty_runs, key=lambda run: run.start or 0)
            yield from runs

    def select_summaries(
        self, paths: Iterable[Source], include_question: bool = True
    ) -> Iterator[RunSummary]:
        inputs = find_inputs(paths)
        if self._can_use_index(inputs):
            with self._open_store(inputs[0]) as store:
                yield from self._query_summaries(store)
        else:
            for run in self._scan_runs(inputs, list_files(inputs)):
                yield summarize_run(run, include_question=include_question)

    def select_lines(self, paths: Iterable[Source]) -> Iterator[bytes]:
        """Yield the ATOF lines of the selected runs, of their scores and of their losses."""
        inputs = find_inputs(paths)
        if self._can_use_index(inputs) and not self.include_empty:
            with self._open_store(inputs[0]) as store:
                for summary in self._query_summaries(store):
                    self.extracted_run_count += 1
                    yield from store.read_lines(summary.id)
            return
        with make_rereadable(list_files(inputs)) as files:
            runs = self._scan_runs(inputs, files)
            yield from iter_selected_lines(runs, files, self.reader.redactor)

    def list_attribute_names(self, paths: Iterable[Source]) -> tuple[list[str], list[str]]:
        """Return the tag keys and the score names of all runs in `paths`, after none matched."""
        if self._can_use_index(inputs := find_inputs(paths)):
            with StoreDirectory(inputs[0], redact=self.reader.redact) as store:
                return sorted(store.list_tag_keys()), sorted(store.list_score_names())
        return sorted(self._rejected_tag_keys), sorted(self._rejected_score_names)

    def _can_use_index(self, inputs: list[Source]) -> bool:
        # Events and scores in other inputs may belong to a store's runs, and the index does not
        # record invalid lines.
        return len(inputs) == 1 and is_store_input(inputs[0]) and not self.reader.strict

    def _may_match_subagents(self) -> bool:
        return self.include_subagents and bool(self.run_filter.name_or_id)

    @contextlib.contextmanager
    def _open_store(self, path: Source) -> Iterator[StoreDirectory]:
        with StoreDirectory(path, redact=self.reader.redact) as store:
            for problem in (problems := store.list_problems()):
                self.reader.on_problem(problem)
            for record, micros in store.read_losses():
                self.reader.annotations.consume_event(record, micros)
            for summary in store.iter_summaries(RunFilter(limit=_MAX_REJECTED_NAMES)):
                self.rejected_names[summary.name] = None
            yield store
            # Corruption of a frame that was already indexed is detected when the frame is read.
            for problem in store.list_problems():
                if problem not in problems:
                    self.reader.on_problem(problem)

    def _query_summaries(self, store: StoreDirectory) -> Iterator[RunSummary]:
        if not self._may_match_subagents():
            return store.iter_summaries(self.run_filter)
        run_filter = attrs.evolve(self.run_filter, sort=None, limit=None)
        summaries = {summary.id: summary for summary in store.iter_summaries(run_filter)}
        # A subagent's name and id are in its run's searchable text.
        text = *run_filter.text, run_filter.name_or_id or ""
        for summary in store.iter_summaries(attrs.evolve(run_filter, name_or_id=None, text=text)):
            run = None if summary.id in summaries else store.read_run(summary.id)
            if run and run_filter.matches(run, include_subagents=True):
                summaries[summary.id] = summary
        return self.run_filter.sort_and_limit(
            sorted(summaries.values(), key=lambda summary: summary.start or math.inf)
        )

    def _scan_runs(self, inputs: list[Source], files: list[Source]) -> Iterator[Run]:
        for run in self.run_filter.sort_and_limit(self._scan_matching_runs(inputs, files)):
            self.extracted_run_count += run.has_content
            yield run

    def _scan_matching_runs(self, inputs: list[Source], files: list[Source]) -> Iterator[Run]:
        running_ids: set[str] = set()
        for path in filter(is_store_input, inputs):
            with StoreDirectory(path) as store:
                running_ids.update(run.id for run in store.iter_summaries(_RUNNING))
        for run in self.reader.read_runs(files) if files else ():
            if run.id in running_ids:
                run = attrs.evolve(run, has_live_writer=True)
            if not (self.include_empty or run.has_content):
                continue
            if self.run_filter.matches(run, include_subagents=self.include_subagents):
                yield run
                continue
            if self.run_filter.tags:
                self._rejected_tag_keys.update(run.tags)
            if self.run_filter.scores:
                self._rejected_score_names.update(run.scores)
            if len(self.rejected_names) < _MAX_REJECTED_NAMES:
                self.rejected_names[run.name] = None
