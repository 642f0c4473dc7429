"""Fragments of SQL that carry their parameters."""

from collections.abc import Iterable
from typing import NamedTuple

from relay._store.database import Database, fetch_value, to_sql_value

_MIN_LARGE_SET_SIZE = 2000
_ANY_RUN_NUMBER = f"BETWEEN 0 AND {(1 << 63) - 1}"


class Condition(NamedTuple):
    """An SQL expression or query, and the values of its parameters."""

    sql: str
    parameters: tuple[object, ...] = ()

    @property
    def has_large_set(self) -> bool:
        return _ANY_RUN_NUMBER in self.sql

    def narrow_sets(self, first_run: int, last_run: int) -> Condition:
        """Return a faster condition, which is equivalent for this range of run numbers."""
        run_range = f"BETWEEN {first_run:d} AND {last_run:d}"
        return Condition(self.sql.replace(_ANY_RUN_NUMBER, run_range), self.parameters)


ALWAYS, NEVER = Condition("1"), Condition("0")


def join_conditions(operator: str, conditions: Iterable[Condition]) -> Condition:
    conditions = [condition for condition in conditions if (condition, operator) != (ALWAYS, "AND")]
    sql = f" {operator} ".join(f"({condition.sql})" for condition in conditions)
    values = (value for condition in conditions for value in condition.parameters)
    return Condition(sql, tuple(map(to_sql_value, values))) if conditions else ALWAYS


class RunSets:
    """Makes conditions of queries that select a column ``run`` and end in a WHERE clause."""

    def __init__(self, database: Database, *, is_paged: bool) -> None:
        self.database = database
        self._is_paged = is_paged

    def count_rows(self, query: Condition, limit: int) -> int:
        sql = f"SELECT count(*) FROM ({query.sql} LIMIT {limit})"
        row_count: int = fetch_value(self.database, sql, *map(to_sql_value, query.parameters))
        return row_count

    def is_large(self, query: Condition) -> bool:
        """Whether a page is found faster by scanning the runs in order than by sorting `query`."""
        return self._is_paged and self.count_rows(query, _MIN_LARGE_SET_SIZE) == _MIN_LARGE_SET_SIZE

    def select_union(self, *queries: Condition) -> Condition:
        parameters = tuple(value for query in queries for value in query.parameters)
        sql = " UNION ALL ".join(query.sql for query in queries)
        if not self.is_large(Condition(sql, parameters)):
            return Condition(f"run IN ({sql})", parameters)
        sql = " UNION ALL ".join(f"{query.sql} AND run {_ANY_RUN_NUMBER}" for query in queries)
        return Condition(f"+run IN ({sql})", parameters)  # The plus makes SQLite scan in order.
