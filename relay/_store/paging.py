"""Selects a page of a query's rows, in time that depends little on the number of runs.

The order is divided into consecutive sections, each of which SQLite reads from an index without
sorting much. A section is evaluated only if the page reaches it. Each order ends with the run
number, so that runs with equal values and times have the same positions in every page.
"""

from collections.abc import Iterator
from typing import NamedTuple

from relay._runs.filtering import SortOrder
from relay._store.conditions import ALWAYS, Condition, join_conditions
from relay._store.database import Database, fetch_value, to_sql_value
from relay._store.queries import Query
from relay._store.summaries import TEXT_SORT_KEYS

#: The numbers of runs, from the first in order of time, after which a section ends.
_WINDOW_ENDS = 10_000, 50_000, 250_000


class _Section(NamedTuple):
    #: ``summary`` or ``attribute``.
    table: str
    bounds: Condition
    order_sql: str
    #: The lowest and the highest run number, if they are known.
    run_range: tuple[int, int] | None = None


def select_page(
    database: Database, query: Query, offset: int, limit: int
) -> list[tuple[str, bool]]:
    """Return the id and the value of `query.has_text` for up to `limit` rows from `offset`."""
    rows: list[tuple[str, bool]] = []
    for section in _iter_sections(database, query, offset, limit):
        where, has_text, id_sql = query.where, query.has_text, "id"
        if section.run_range:
            where = where.narrow_sets(*section.run_range)
            has_text = has_text.narrow_sets(*section.run_range)
        if section.table == "attribute":
            source = "FROM summary WHERE summary.run = section.run"
            id_sql = f"(SELECT id {source})"
            if where != ALWAYS:
                where = Condition(f"EXISTS (SELECT 1 {source} AND {where.sql})", where.parameters)
        where = join_conditions("AND", [section.bounds, where])
        source = f"FROM {section.table} AS section WHERE {where.sql}"
        if offset:
            sql = f"SELECT count(*) FROM (SELECT 1 {source} LIMIT ?)"
            if (row_count := fetch_value(database, sql, *where.parameters, offset + 1)) <= offset:
                offset -= row_count
                continue
        sql = f"""SELECT {id_sql}, {has_text.sql} {source}
            ORDER BY {section.order_sql} LIMIT ? OFFSET ?"""
        rows += database.execute(
            sql, (*has_text.parameters, *where.parameters, limit - len(rows), offset)
        )
        offset = 0
        if len(rows) == limit:
            break
    return rows


def _iter_sections(database: Database, query: Query, offset: int, limit: int) -> Iterator[_Section]:
    order = query.order or SortOrder("start")
    has_large_set = query.where.has_large_set or query.has_text.has_large_set
    direction = "DESC" if order.is_descending else "ASC"
    if order.key == "start":
        if has_large_set and order.is_descending:
            yield from _iter_windows(database)
        else:
            yield _Section("summary", ALWAYS, f"start {direction}, run {direction}")
        return
    if order.key in TEXT_SORT_KEYS or ":" in order.key:
        name = to_sql_value(order.key if ":" in order.key else f"sort:{order.key}")
        table, column, has_value = "attribute", "value", Condition("name = ?", (name,))
        has_no_value = Condition("run NOT IN (SELECT run FROM attribute WHERE name = ?)", (name,))
    else:
        table, column = "summary", order.key
        has_value, has_no_value = Condition(f"{column} NOT NULL"), Condition(f"{column} IS NULL")
    section = _Section(table, has_value, f"{column} {direction}, start, run")
    if order.is_descending and not has_large_set:  # Each section would compute the set again.
        yield from _split_at_ties(database, section, column, offset, limit)
    else:
        yield section
    yield _Section("summary", has_no_value, "start, run")


def _split_at_ties(
    database: Database, section: _Section, column: str, offset: int, limit: int
) -> Iterator[_Section]:
    """Give the first and the last value of the page their own sections.

    Ties are in ascending order of time, so a descending scan would sort all the rows of a value.
    """
    sql = f"""SELECT min({column}), max({column}) FROM (SELECT {column} FROM {section.table}
        WHERE {section.bounds.sql} ORDER BY {column} DESC LIMIT ? OFFSET ?)"""
    values = database.execute(sql, (*section.bounds.parameters, limit, offset)).fetchone()
    upper_bound = ALWAYS
    for value in sorted(set(values) - {None}, reverse=True):
        bounds = [section.bounds, upper_bound, Condition(f"{column} > ?", (value,))]
        yield section._replace(bounds=join_conditions("AND", bounds))
        bounds = [section.bounds, Condition(f"{column} = ?", (value,))]
        yield _Section(section.table, join_conditions("AND", bounds), "start, run")
        upper_bound = Condition(f"{column} < ?", (value,))
    yield section._replace(bounds=join_conditions("AND", [section.bounds, upper_bound]))


def _iter_windows(database: Database) -> Iterator[_Section]:
    """Yield growing periods, from the newest. The runs of a period have adjacent numbers."""
    upper_bound = Condition("start NOT NULL")
    for run_count in (*_WINDOW_ENDS, None):
        sql = "SELECT start FROM summary ORDER BY start DESC LIMIT 1 OFFSET ?"
        start = run_count and fetch_value(database, sql, run_count)
        lower_bound = ALWAYS if start is None else Condition("start >= ?", (start,))
        bounds = join_conditions("AND", [upper_bound, lower_bound])
        sql = f"SELECT ifnull(min(run), 0), ifnull(max(run), 0) FROM summary WHERE {bounds.sql}"
        run_range = database.execute(sql, bounds.parameters).fetchone()
        yield _Section("summary", bounds, "start DESC, run DESC", run_range)
        if start is None:
            break
        upper_bound = Condition("start < ?", (start,))
    yield _Section("summary", Condition("start IS NULL"), "run DESC")
