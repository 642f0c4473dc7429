"""The interface through which commands, the UI and the collector use a store."""

import functools
import os
from collections.abc import Iterable, Iterator
from itertools import batched, islice
from operator import itemgetter
from pathlib import Path
from typing import Self

import attrs

from relay._atof.constants import LOSS_MARK, Json
from relay._atof.problems import Problem
from relay._providers.prices import has_user_prices
from relay._runs.filtering import RunFilter, SortOrder
from relay._runs.run import Run
from relay._runs.statistics import Statistics
from relay._runs.summary import RunSummary
from relay._store import layout
from relay._store.aggregates import aggregate_runs
from relay._store.conditions import ALWAYS, NEVER, Condition, join_conditions
from relay._store.database import IN_LIST, Database, encode_list, fetch_column, fetch_value
from relay._store.index import StoreIndex
from relay._store.migration import migrate_directory
from relay._store.paging import select_page
from relay._store.parsing import parse_event
from relay._store.queries import Query, translate_filter
from relay._store.reader import TRUNCATED, EventReader, describe_damage, may_be_incomplete_read
from relay._store.summaries import load_summaries
lazy from relay._runs.search import contains_texts
lazy from relay._store.writer import StoreWriter

#: A run's summary, and whether the index proves that the run contains the filter's text.
type _Candidate = tuple[RunSummary, bool]

_ALL_RUNS = RunFilter()
_RUNS_PER_FETCH = 200
_RUNS_PER_BUILD = 32
_MAX_CACHED_MATCHES = 100_000
_MAX_ROWS = 1 << 62


class StoreDirectory(StoreIndex):
    """An open store. It is safe to use from several threads.

    Queries see the store as of the last `refresh`, which opening it also calls. Runs without
    content are never listed. If the index cannot be written, a copy in memory is used instead.
    Raises `LogError` if `path` is not a store, or has a later format version.

    Args:
        create: Whether to make a store of a missing or empty directory.
        redact: Whether to remove any credentials that the events still contain.
    """

    def __init__(
        self, path: str | os.PathLike[str], create: bool = False, *, redact: bool = True
    ) -> None:
        migrate_directory(path := Path(path).expanduser().absolute())
        (layout.create_store if create else layout.check_store)(path)
        super().__init__(path)
        self._redact = redact
        # By a run's id, the size of its events, and the queries: whether it contains them.
        self._text_matches: dict[tuple[str, int, tuple[str, ...]], bool] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def open_writer(self) -> StoreWriter:
        """Return a new writer, which the caller must close. `refresh` shows what it has written."""
        return StoreWriter(self.path)

    def list_summaries(
        self, run_filter: RunFilter = _ALL_RUNS, offset: int = 0
    ) -> list[RunSummary]:
        """Return up to `run_filter.limit` summaries in order, after skipping `offset` of them."""
        return list(self.iter_summaries(run_filter, offset))

    def iter_summaries(
        self, run_filter: RunFilter = _ALL_RUNS, offset: int = 0
    ) -> Iterator[RunSummary]:
        """Yield what `list_summaries` returns, in bounded memory."""
        query = self.run_query(lambda database: translate_filter(database, run_filter))
        row_offset = offset if query.is_exact and query.order and query.has_text == ALWAYS else 0
        offset, limit = offset - row_offset, run_filter.limit
        run_filter = attrs.evolve(run_filter, limit=None if limit is None else offset + limit)
        if query.order:
            summaries = self._iter_matches(query, run_filter, row_offset)
        elif query.has_text == ALWAYS:
            summaries = run_filter.sort_and_limit(self._iter_matches(query, run_filter, 0))
        else:
            summaries = self._verify_text(self._sort_candidates(query, run_filter), run_filter)
        return islice(summaries, offset, run_filter.limit)

    def read_summaries(self, run_ids: Iterable[str]) -> list[RunSummary]:
        """Return the summaries of those of `run_ids` that exist."""
        return self.run_query(functools.partial(load_summaries, run_ids=run_ids))

    def count_runs(self, run_filter: RunFilter = _ALL_RUNS) -> int:
        """Return the number of runs that match, ignoring `run_filter.limit`."""
        run_filter = attrs.evolve(run_filter, sort=None, limit=None)
        if not (where := self._resolve_filter(run_filter)):
            return sum(1 for _ in self.iter_summaries(run_filter))
        where_clause = "" if where == ALWAYS else f"WHERE {where.sql}"
        sql = f"SELECT count(*) FROM summary {where_clause}"
        run_count: int = self.fetch_rows(sql, *where.parameters)[0][0]
        return run_count

    def read_runs(self, run_filter: RunFilter = _ALL_RUNS) -> Iterator[Run]:
        """Yield the runs that match, by start time unless `run_filter.sort` is set."""
        reader = self._create_reader()
        for batch in batched(self.iter_summaries(run_filter), _RUNS_PER_BUILD, strict=False):
            # Large runs are built one at a time, to bound the memory.
            is_small = sum(len(summary.calls) for summary in batch) < 10 * _RUNS_PER_BUILD
            for group in [batch] if is_small else ([summary] for summary in batch):
                yield from self._build_runs(reader, [summary.id for summary in group])

    def read_run(self, run_id: str) -> Run | None:
        """Return the run whose id is exactly `run_id`, or None."""
        return next(iter(self._build_runs(self._create_reader(), [run_id])), None)

    def read_empty_runs(self) -> Iterator[Run]:
        """Yield the runs without content, which no query lists, by start time."""
        reader = self._create_reader()
        query = """SELECT number FROM run WHERE number NOT IN (SELECT run FROM summary)
            AND group_key IS NOT ? ORDER BY first_time"""
        for (number,) in self.fetch_rows(query, LOSS_MARK):
            run, writers = self.run_query(functools.partial(reader.build_run, run=number))
            if run and not run.has_content:
                is_live = any(layout.is_writer_alive(self.path, writer) for writer in writers)
                yield attrs.evolve(run, has_live_writer=is_live)

    def read_losses(self) -> list[tuple[Json, int]]:
        """Return each report of dropped events, with its time."""
        query = "SELECT number FROM run WHERE group_key = ?"
        return self._read_events(self._create_reader(), query, LOSS_MARK)

    def list_problems(self) -> list[Problem]:
        """Return a warning for each frame that has bytes which are not valid events."""
        query = """SELECT segment, offset, size, damage = ? AND offset = (
            SELECT max(offset) FROM frame AS other WHERE other.segment = frame.segment
        ) FROM frame WHERE damage ORDER BY 1, 2"""
        rows = self.fetch_rows(query, TRUNCATED)
        return [
            describe_damage(self.path / name, offset)
            for name, offset, size, is_truncated_last_frame in rows
            if not (
                is_truncated_last_frame and may_be_incomplete_read(self.path / name, offset + size)
            )
        ]

    def read_lines(self, run_id: str) -> list[bytes]:
        """Return the ATOF lines of a run, its scores and its losses. An absent run has none."""

        def read_run_lines(database: Database) -> list[bytes]:
            number = fetch_value(database, "SELECT run FROM summary WHERE id = ?", run_id)
            lines = self._create_reader().iter_run_lines(database, number)
            return list(dict.fromkeys(line for _, line in lines))

        return self.run_query(read_run_lines)

    def read_envelopes(self, uuids: list[str], reader: EventReader) -> list[tuple[Json, int]]:
        """Return the envelope and the time of each event of the runs with these ids or spans.

        Pass one `reader` to consecutive calls, because it caches frames.
        """
        query = """SELECT run FROM span WHERE uuid IN (SELECT value FROM json_each(?1))
            UNION SELECT number FROM run WHERE key IN (SELECT value FROM json_each(?1))"""
        return self._read_events(reader, query, encode_list(uuids))

    def aggregate_runs(self, run_filter: RunFilter) -> Statistics | None:
        """Return what `aggregates.aggregate_runs` does, or None if SQL cannot compute it."""
        if has_user_prices() or not (where := self._resolve_filter(run_filter)):
            return None
        score_names = self.list_score_names()
        return self.run_query(lambda database: aggregate_runs(database, where, score_names))

    def list_tag_values(self, key: str) -> list[str]:
        """Return the texts of the tag `key`, in the order of their first runs."""
        query = """SELECT value FROM attribute WHERE name = ? AND value >= ''
            GROUP BY value ORDER BY min(start)"""
        return [value for (value,) in self.fetch_rows(query, f"tag:{key}")]

    def list_tag_keys(self) -> list[str]:
        return self._list_attribute_names("tag:")

    def list_score_names(self) -> list[str]:
        return self._list_attribute_names("score:")

    def list_numeric_score_names(self) -> list[str]:
        """Return the names of the scores that have only numbers and booleans as values."""
        # In SQLite, every number sorts before every string.
        query = "SELECT 1 FROM attribute WHERE name = ? AND value >= '' LIMIT 1"
        names = self.list_score_names()
        return [name for name in names if not self.fetch_rows(query, f"score:{name}")]

    def _resolve_filter(self, run_filter: RunFilter) -> Condition | None:
        """Return a condition for exactly the runs that match, or None if SQL cannot express it.

        This reads the runs that may contain the filter's text but are not known to.
        """
        run_filter = attrs.evolve(run_filter, sort=None, limit=None)
        query = self.run_query(lambda database: translate_filter(database, run_filter))
        if not query.is_exact or query.has_text == ALWAYS:
            return query.where if query.is_exact else None
        is_unconfirmed = Condition(f"NOT ({query.has_text.sql})", query.has_text.parameters)
        where = join_conditions("AND", [query.where, is_unconfirmed])
        matches = self._iter_matches(
            attrs.evolve(query, where=where, has_text=NEVER), run_filter, 0
        )
        is_verified = Condition(f"id {IN_LIST}", (encode_list(run.id for run in matches),))
        has_text = join_conditions("OR", [query.has_text, is_verified])
        return join_conditions("AND", [query.where, has_text])

    def _read_events(self, reader: EventReader, query: str, value: str) -> list[tuple[Json, int]]:
        """Return the envelope and the time of each event of the runs that `query` selects."""

        def read_run_events(database: Database) -> list[tuple[Json, int]]:
            runs = fetch_column(database, query, value)
            lines = (line for run in runs for *_, line in reader.iter_events(database, run))
            return list(filter(None, map(parse_event, lines)))

        return self.run_query(read_run_events)

    def _create_reader(self) -> EventReader:
        return EventReader(self.path, redact=self._redact)

    def _list_attribute_names(self, prefix: str) -> list[str]:
        query = """WITH RECURSIVE names (last) AS (
            SELECT min(name) FROM attribute UNION ALL
            SELECT (SELECT min(name) FROM attribute WHERE name > last) FROM names
            WHERE last IS NOT NULL
        ) SELECT last FROM names WHERE last IS NOT NULL"""
        rows = self.fetch_rows(query)
        return [name.removeprefix(prefix) for (name,) in rows if name.startswith(prefix)]

    def _iter_matches(
        self, query: Query, run_filter: RunFilter, offset: int
    ) -> Iterator[RunSummary]:
        """Yield the summaries that match, in the order of `query`, from its row `offset`."""
        return self._verify_text(self._iter_candidates(query, run_filter, offset), run_filter)

    def _verify_text(
        self, candidates: Iterable[_Candidate], run_filter: RunFilter
    ) -> Iterator[RunSummary]:
        """Yield the candidates that contain `run_filter.text`. None is read beyond its limit."""
        reader, remaining_count = self._create_reader(), run_filter.limit

        def select_matches(database: Database, batch: Iterable[_Candidate]) -> list[RunSummary]:
            matches = (
                summary
                for summary, has_text in batch
                if has_text or self._contains_texts(database, reader, summary, run_filter.text)
            )
            return list(islice(matches, remaining_count))

        for batch in batched(candidates, _RUNS_PER_BUILD, strict=False):
            if all(has_text for _, has_text in batch):
                matches = [summary for summary, _ in batch]
            else:
                matches = self.run_query(functools.partial(select_matches, batch=batch))
            yield from matches
            remaining_count = remaining_count and max(remaining_count - len(matches), 0)

    def _contains_texts(
        self, database: Database, reader: EventReader, summary: RunSummary, queries: tuple[str, ...]
    ) -> bool:
        """Search a run once, since `relay ui` repeats a search for each page, retry and update."""
        if all(query.casefold() in summary.question.casefold() for query in queries):
            return True
        sql = "SELECT sum(content_size) FROM summary JOIN location USING (run) WHERE id = ?"
        key = summary.id, fetch_value(database, sql, summary.id), queries
        if (is_match := self._text_matches.get(key)) is None:
            if len(self._text_matches) >= _MAX_CACHED_MATCHES:
                self._text_matches.clear()
            run = _build_run(database, reader, summary.id)
            is_match = self._text_matches[key] = bool(run and contains_texts(run, queries))
        return is_match

    def _sort_candidates(self, query: Query, run_filter: RunFilter) -> Iterator[_Candidate]:
        """Yield the candidates in an order that SQL cannot express. Only sort keys are held."""
        order = run_filter.sort or SortOrder("start")
        candidates = self._iter_candidates(query, attrs.evolve(run_filter, limit=None), 0)
        rows = [(order.compute_key(run), run.id, has_text) for run, has_text in candidates]
        rows.sort(key=itemgetter(0), reverse=order.is_descending)
        return self._load_candidates((row[1:] for row in rows), run_filter.limit)

    def _load_candidates(
        self, rows: Iterable[tuple[str, bool]], limit: int | None
    ) -> Iterator[_Candidate]:
        """Replace each row's run id by its summary. No transaction stays open between batches."""
        for batch in batched(rows, min(limit or _RUNS_PER_FETCH, _RUNS_PER_FETCH), strict=False):
            has_text = dict(batch)
            for summary in self.read_summaries(has_text):
                yield summary, has_text[summary.id]

    def _iter_candidates(
        self, query: Query, run_filter: RunFilter, offset: int
    ) -> Iterator[_Candidate]:
        """Yield the rows of `query` that satisfy every criterion of `run_filter` except `text`."""
        limit = run_filter.limit
        row_limit = min(2 * limit + 50, _MAX_ROWS) if limit and query.order else _MAX_ROWS
        previous_ids: set[str] = set()
        # Usually the first rows suffice. Each further query starts at `offset` again, because rows
        # may have been inserted meanwhile.
        while True:
            rows = self.run_query(
                functools.partial(select_page, query=query, offset=offset, limit=row_limit)
            )
            new_rows = (row for row in rows if row[0] not in previous_ids)
            for summary, has_text in self._load_candidates(new_rows, limit):
                if query.is_exact or run_filter.matches_fields(summary):
                    yield summary, has_text
            if len(rows) < row_limit:
                return
            previous_ids.update(row[0] for row in rows)
            row_limit *= 8

    def _build_runs(self, reader: EventReader, run_ids: list[str]) -> list[Run]:
        def build_each_run(database: Database) -> list[Run]:
            return [run for run_id in run_ids if (run := _build_run(database, reader, run_id))]

        return self.run_query(build_each_run)


def _build_run(database: Database, reader: EventReader, run_id: str) -> Run | None:
    row = database.execute("SELECT run, status FROM summary WHERE id = ?", [run_id]).fetchone()
    run = reader.build_run(database, row[0])[0] if row else None
    return attrs.evolve(run, has_live_writer=True) if run and row[1] == "running" else run
