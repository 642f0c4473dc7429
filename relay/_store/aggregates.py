"""Computes the totals and the time buckets of runs in SQL, without loading their summaries."""

import math
from collections.abc import Iterable
from itertools import batched

import attrs

from relay._runs.statistics import (
    PERCENTILES,
    Accumulator,
    Statistics,
    TimeBucket,
    choose_bucket_seconds,
    round_duration,
)
from relay._spans.totals import Totals
from relay._store.conditions import ALWAYS, Condition
from relay._store.database import Database, fetch_column, fetch_value, to_sql_value
from relay._store.summaries import load_summaries

# `total` cannot overflow, and `count` tells whether any value is known.
_SUMS = """count(*), total(status = 'error'), total(tokens), total(cost), count(cost),
    total(call_count), total(failures), total(unpriced_calls), count(seconds),
    total(prompt_tokens), count(prompt_tokens),
    total(completion_tokens), count(completion_tokens)"""


def aggregate_runs(database: Database, where: Condition, score_names: Iterable[str]) -> Statistics:
    """Return the statistics without groups, call latencies, cached tokens and scorers' costs."""
    source, parameters = f"FROM summary WHERE {where.sql}", where.parameters
    first_start, last_start = (
        fetch_value(database, f"SELECT {function}(start) {source}", *parameters) or 0
        for function in ("min", "max")
    )
    bucket_seconds = choose_bucket_seconds(first_start, last_start)
    sql = f"SELECT start - start % ?, {_SUMS} {source} GROUP BY 1 ORDER BY 1"
    rows = database.execute(sql, (bucket_seconds * 1_000_000, *parameters)).fetchall()
    accumulator, buckets, duration_count = Accumulator(), [], 0
    for start, run_count, error_count, tokens, cost, cost_count, *sums in rows:
        call_count, failures, unpriced_calls, timed_count, *token_sums = map(int, sums)
        accumulator.run_count += run_count
        accumulator.failed_run_count += int(error_count)
        accumulator.call_count += call_count
        accumulator.totals += Totals(
            failures=failures,
            prompt_tokens=token_sums[0] if token_sums[1] else None,
            completion_tokens=token_sums[2] if token_sums[3] else None,
            unpriced_calls=unpriced_calls,
            known_cost=cost if cost_count else None,
        )
        duration_count += timed_count
        if start is not None:
            buckets.append(TimeBucket(start, run_count, int(error_count), int(tokens), cost))
    _add_scores(database, accumulator, where, score_names)
    sql = f"SELECT seconds {source} AND seconds NOT NULL ORDER BY seconds LIMIT 1 OFFSET ?"
    p50, p95 = (
        round_duration(fetch_value(database, sql, *parameters, rank - 1)) if rank else None
        for rank in (math.ceil(duration_count * percent / 100) for percent in PERCENTILES)
    )
    total = attrs.evolve(accumulator.build_row("total"), run_p50_seconds=p50, run_p95_seconds=p95)
    return Statistics(total, [], bucket_seconds, buckets)


def _add_scores(
    database: Database, accumulator: Accumulator, where: Condition, score_names: Iterable[str]
) -> None:
    """Sum the numeric scores in SQL, except those of trials, which supersede each other."""
    selection = f"SELECT run FROM summary WHERE {where.sql}"
    sql = """SELECT total(value), count(*) FROM attribute WHERE name = ? AND value < ''
        AND run NOT IN (SELECT run FROM summary WHERE is_trial = 1)"""
    sql += f" AND run IN ({selection})" * (where != ALWAYS)
    for name in score_names:
        parameters = to_sql_value(f"score:{name}"), *where.parameters
        if (sums := database.execute(sql, parameters).fetchone())[1]:
            accumulator.score_sums[name] = sums
    sql = f"SELECT id FROM summary WHERE is_trial = 1 AND {where.sql}"
    for run_ids in batched(fetch_column(database, sql, *where.parameters), 200, strict=False):
        for summary in load_summaries(database, run_ids):
            accumulator.add_scores(summary)
