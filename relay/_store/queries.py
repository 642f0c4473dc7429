"""Translates a `RunFilter` to SQL. Every value from the filter is a bound parameter."""

import attrs

from relay._providers.prices import has_user_prices
from relay._runs.filtering import (
    NUMERIC_FIELDS,
    TEXT_FIELDS,
    Comparison,
    RunFilter,
    ScoreCondition,
    SortOrder,
    parse_number,
)
from relay._runs.search import MIN_ID_QUERY_LENGTH
from relay._store.conditions import ALWAYS, Condition, RunSets, join_conditions
from relay._store.database import Database, fetch_value, to_sql_value
from relay._store.search import translate_text
from relay._store.summaries import TEXT_SORT_KEYS

# SQL text is taken from this table, never from the filter.
_OPERATORS = {symbol: symbol for symbol in ("=", "!=", "<", "<=", ">", ">=")}
_COLUMNS = {name: name for name in (*NUMERIC_FIELDS, *TEXT_FIELDS)}


@attrs.frozen
class Query:
    """Selects rows of ``summary``: all the runs that match a filter, and possibly others."""

    where: Condition
    #: None if only Python can sort the runs.
    order: SortOrder | None
    #: Whether each selected run satisfies `RunFilter.matches_fields`.
    is_exact: bool
    #: True for a selected run that is known to contain the filter's text.
    has_text: Condition


def translate_filter(database: Database, run_filter: RunFilter) -> Query:
    run_sets = RunSets(database, is_paged=run_filter.limit is not None)
    conditions = [
        _select_attribute(run_sets, [f"tag:{tag.key}"], Condition("value = ?", (tag.value,)))
        for tag in run_filter.tags
    ]
    conditions += (_translate_score(run_sets, score) for score in run_filter.scores)
    if query := run_filter.name_or_id:
        condition = Condition("? IN (name, id)", (query,))
        if len(query) >= MIN_ID_QUERY_LENGTH:
            sql = "? IN (name, substr(id, 1, ?), substr(id, ?))"
            condition = Condition(sql, (query, len(query), -len(query)))
        conditions.append(condition)
    for sql, value in (
        ("start >= ?", run_filter.since),
        ("start < ?", run_filter.until),
        ("status = ?", run_filter.status),
        ("session_id = ?", run_filter.session_id),
    ):
        if value is not None:
            conditions.append(Condition(sql, (value,)))
    comparisons = [_translate_comparison(run_sets, item) for item in run_filter.comparisons]
    texts = [translate_text(run_sets, text) for text in run_filter.text]
    conditions += (condition for condition, _ in (*comparisons, *texts))
    where, order = join_conditions("AND", conditions), run_filter.sort or SortOrder("start")
    return Query(
        where,
        order if _is_indexed_order(run_sets, order, where) else None,
        all(is_exact for _, is_exact in comparisons),
        join_conditions("AND", (sufficient_condition for _, sufficient_condition in texts)),
    )


def _select_attribute(
    run_sets: RunSets, names: list[object], value_condition: Condition
) -> Condition:
    sql = f"name IN ({', '.join('?' * len(names))}) AND ({value_condition.sql})"
    parameters = *names, *value_condition.parameters
    return run_sets.select_union(Condition(f"SELECT run FROM attribute WHERE {sql}", parameters))


def _translate_score(run_sets: RunSets, score: ScoreCondition) -> Condition:
    # In SQLite, every number sorts before every string.
    operator, number = _OPERATORS[score.operator], score.numeric_operand
    numeric = Condition(f"value < '' AND value {operator} ?", (number,))
    if operator == "!=":
        numeric = Condition("value < '' AND value IS NOT ?", (number,))
    textual = Condition(f"value >= '' AND value {operator} ?", (score.operand,))
    alternatives = [numeric, textual] if operator in ("=", "!=") else [numeric]
    return _select_attribute(run_sets, [f"score:{score.name}"], join_conditions("OR", alternatives))


def _translate_comparison(run_sets: RunSets, comparison: Comparison) -> tuple[Condition, bool]:
    """Return a necessary condition, and whether it is also sufficient."""
    database = run_sets.database
    name, operator, operand = comparison.name, _OPERATORS[comparison.operator], comparison.operand
    names = [to_sql_value(f"{kind}:{name}") for kind in ("score", "tag")]
    number = parse_number(operand)
    if name in _COLUMNS or name == "question":
        is_shadowed = fetch_value(database, "SELECT 1 FROM attribute WHERE name IN (?, ?)", *names)
        if is_shadowed or (name == "cost" and has_user_prices()):
            return ALWAYS, False
        if name in NUMERIC_FIELDS and number is not None and operator not in ("=", "!="):
            return Condition(f"{_COLUMNS[name]} {operator} ?", (number,)), True
        if name in TEXT_FIELDS and operator in ("=", "!="):
            return Condition(f"{_COLUMNS[name]} {operator} ?", (operand,)), True
        return ALWAYS, False
    if operator == "!=":  # An empty list satisfies this, and has no row in `attribute`.
        return ALWAYS, False
    score_name, tag_name = names
    is_numeric_score = not (
        fetch_value(database, "SELECT 1 FROM attribute WHERE name = ?", tag_name)
        or _has_text_values(database, score_name)
    )
    # An integer is compared with digits as text, so 1 does not equal "01".
    is_padded = operand.isdigit() and not (operand.isascii() and operand == str(int(operand[:15])))
    if is_numeric_score and number is not None and abs(number) < 1 << 53 and not is_padded:
        value_condition = Condition(f"value {operator} ?", (number,))
        return _select_attribute(run_sets, [score_name], value_condition), True
    if operator == "=":
        condition = _select_attribute(
            run_sets, names, Condition("value IN (?, ?)", (operand, number))
        )
        query = "SELECT 1 FROM attribute WHERE name = ?"
        is_unambiguous = not all(fetch_value(database, query, name) for name in names)
        return condition, number is None and is_unambiguous and operand != "null"
    return _select_attribute(
        run_sets, names, Condition(f"value >= '' OR value {operator} ?", (number,))
    ), False


def _is_indexed_order(run_sets: RunSets, order: SortOrder, where: Condition) -> bool:
    if order.key in (*NUMERIC_FIELDS, "status"):
        return not (order.key == "cost" and has_user_prices())
    is_numeric_score = order.key.startswith("score:") and not _has_text_values(
        run_sets.database, to_sql_value(order.key)
    )
    # The table `attribute` has no index by run, so a few runs are sorted faster in Python.
    selection = Condition(f"SELECT run FROM summary WHERE {where.sql}", where.parameters)
    return (is_numeric_score or order.key in TEXT_SORT_KEYS) and (
        where.has_large_set or run_sets.is_large(selection)
    )


def _has_text_values(database: Database, name: object) -> bool:
    query = "SELECT 1 FROM attribute WHERE name = ? AND value >= ''"
    return bool(fetch_value(database, query, name))
