"""Stores each run's `RunSummary` in the index, and loads it with the current prices."""

import functools
import importlib.util
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from compression import zstd
from pathlib import Path
from typing import Any

import attrs
import orjson

from relay._atof.constants import HOST, SCORER
from relay._atof.text import encode_json, to_text
from relay._providers import prices
from relay._providers.messages import Message, Response, Usage
from relay._providers.price_list import Cost
from relay._runs.filtering import get_field, get_sort_value, parse_number
from relay._runs.losses import MAX_MICROS
from relay._runs.run import Run
from relay._runs.summary import CallSummary, RunSummary, list_calls, summarize_run
from relay._spans.span import Span
from relay._spans.totals import Totals
from relay._store.database import (
    IN_LIST,
    Database,
    InvalidIndexError,
    encode_list,
    fetch_rows,
    replace_rows,
    to_sql_value,
)
from relay._store.search import remove_text
from relay._util.dicts import omit_nulls

#: The sort keys whose text is in the table ``attribute``.
TEXT_SORT_KEYS = "name", "question", "tags"

_COLUMNS = "id", "name", "status", "session_id", "start", "seconds", "cost", "tokens", "failures"
_COMPRESSION_OPTIONS: dict[int, int] = {zstd.CompressionParameter.checksum_flag: True}
# The text that most documents share. Changing it changes the schema.
_DICTIONARY = zstd.ZstdDict(
    b'{"name":"agent","status":"completed","seconds":0.0,"question":"",'
    b'"session_id":null,"tags":{"user_id":""},"scores":{},"totals":[],"calls":[["tool","",null,'
    b'[0,1,0,null,null,null,0,0,null],null],["model","",null,[1,0,0,null,0,0,0.00],'
    b'[{"prompt_tokens":,"completion_tokens":,"cached_tokens":0,"reported":{"input_tokens":,'
    b'"output_tokens":,"total_tokens":,"prompt_tokens_details":{}},"tool_calls","stop",null,null,'
    b'{"requested_model":"","status":"completed","end":1',
    is_raw=True,
)


@functools.cache
def get_summary_version() -> int:
    """Return a number that increases with the release of Relay, and then of genai-prices.

    Only a lower version is outdated. Otherwise two environments that share a store would keep
    replacing each other's summaries.
    """
    # Importing genai-prices or `importlib.metadata` would slow down every command.
    spec = importlib.util.find_spec("genai_prices")
    paths = Path(spec.origin).parents[1].glob("genai_prices-*") if spec and spec.origin else ()
    summary_version = 0
    for release in (sys.modules["relay"].__version__, next((path.name for path in paths), "")):
        for number in (*re.findall(r"\d+", release), 0, 0, 0)[:3]:
            summary_version = 1000 * summary_version + min(int(number), 999)
    return summary_version


class SummaryBatch:
    """Collects the rows of several runs, because each statement releases the GIL."""

    def __init__(self) -> None:
        self._rows: defaultdict[str, list[tuple[object, ...]]] = defaultdict(list)
        # Creating one costs more than using it. A global one could be locked during a fork.
        self._compressor = zstd.ZstdCompressor(
            None, _COMPRESSION_OPTIONS, _DICTIONARY.as_digested_dict
        )

    def add_run(self, number: int, run: Run) -> None:
        """Add the summary at list prices, since `set_price` applies only to its own process."""
        with prices.ignore_user_prices():
            summary = summarize_run(run)
        columns, totals = [get_field(summary, name) for name in _COLUMNS], summary.totals
        columns += len(summary.calls), totals.prompt_tokens, totals.completion_tokens
        columns += totals.unpriced_calls, bool(summary.input_hash)
        document = self._compressor.compress(
            _encode_document(summary, run), zstd.ZstdCompressor.FLUSH_FRAME
        )
        self._rows["summary"].append((number, *map(to_sql_value, columns)))
        self._rows["document"].append((number, get_summary_version(), document))
        self._rows["attribute"] += _iter_attribute_rows(number, summary)

    def insert_rows(self, database: Database) -> None:
        for table, rows in self._rows.items():
            replace_rows(database, table, rows)


def _encode_document(summary: RunSummary, run: Run) -> bytes:
    fields = attrs.asdict(summary, recurse=False)
    del fields["id"], fields["start"]
    fields["totals"] = _encode_totals(totals := summary.totals)
    if summary.input_hash is None:
        del fields["input_hash"]
    if totals.judge_calls:
        judge_calls = (span for span in run.walk() if SCORER in span.metadata and span.response)
        fields["judge_calls"] = list(map(_encode_pricing_inputs, judge_calls))
    fields["calls"] = [
        [*call[:-1], _encode_totals(call.totals), _encode_pricing_inputs(span)]
        for call, span in zip(summary.calls, list_calls(run), strict=True)
    ]
    return encode_json(fields)


def remove_summaries(database: Database, runs: Iterable[int]) -> None:
    numbers = encode_list(runs)
    database.execute(f"DELETE FROM open_run WHERE run {IN_LIST}", [numbers])
    source = f"summary JOIN document USING (run) WHERE run {IN_LIST}"
    rows = fetch_rows(database, "run, id, start, hex(content)", source, numbers)
    for number, run_id, start, document in rows:
        database.executemany(
            "DELETE FROM attribute WHERE name = ? AND value = ? AND start = ? AND run = ?",
            _iter_attribute_rows(number, _decode_summary(run_id, start, bytes.fromhex(document))),
        )
    remove_text(database, numbers)
    for table in ("summary", "document"):
        database.execute(f"DELETE FROM {table} WHERE run {IN_LIST}", [numbers])


def load_summaries(database: Database, run_ids: Iterable[str]) -> list[RunSummary]:
    """Return the summaries of those runs that exist, in the same order."""
    query = "SELECT id, start, content FROM summary JOIN document USING (run) WHERE id = ?"
    rows = (database.execute(query, [run_id]).fetchone() for run_id in run_ids)
    return [_decode_summary(*row) for row in rows if row]


def _decode_document(document: bytes) -> Any:
    try:
        return orjson.loads(zstd.decompress(document, _DICTIONARY.as_digested_dict))
    except zstd.ZstdError, TypeError, ValueError:
        raise InvalidIndexError("a summary is corrupt") from None


def _decode_summary(run_id: str, start: int | None, document: bytes) -> RunSummary:
    fields, has_user_prices = _decode_document(document), prices.has_user_prices()
    totals, calls, is_repriced = Totals(*fields.pop("totals")), [], False
    for *values, call_totals, pricing_inputs in fields.pop("calls"):
        call = CallSummary._make((*values, Totals(*call_totals)))
        if has_user_prices and pricing_inputs:
            costs = Totals.of([_build_priced_span(*pricing_inputs)])
            repriced_call = call._replace(totals=_replace_cost(call.totals, costs))
            call, is_repriced = repriced_call, is_repriced or repriced_call != call
        calls.append(call)
    if is_repriced:
        totals = _replace_cost(totals, sum((call.totals for call in calls), Totals()))
    judge_inputs = fields.pop("judge_calls", ())
    if has_user_prices and len(judge_inputs) == totals.judge_calls > 0 and all(judge_inputs):
        costs = Totals.of(_build_priced_span(*inputs) for inputs in judge_inputs)
        totals = attrs.evolve(
            totals, known_judge_cost=costs.known_cost, unpriced_judge_calls=costs.unpriced_calls
        )
    return RunSummary(**fields, id=run_id, start=start, totals=totals, calls=tuple(calls))


def _iter_attribute_rows(number: int, summary: RunSummary) -> Iterator[tuple[object, ...]]:
    """Yield a row for each score and sort key, and for each tag's text and any numeric value."""
    start = summary.start or MAX_MICROS
    for name, score in summary.scores.items():
        yield f"score:{name}", to_sql_value(score), start, number
    for key in TEXT_SORT_KEYS:
        if (text := get_sort_value(summary, key)) is not None:
            yield f"sort:{key}", to_sql_value(text.casefold()), start, number
    for key, tag in summary.tags.items():
        for item in tag if type(tag) is list else [tag]:
            yield f"tag:{key}", (text := to_text(item)), start, number
            if type(item) is not str and (numeric_value := parse_number(text)) is not None:
                yield f"tag:{key}", numeric_value, start, number


def _encode_totals(totals: Totals) -> list[object]:
    return list(vars(totals).values())


def _encode_pricing_inputs(span: Span) -> list[object] | None:
    """Return what `Span.compute_cost` reads, or None if no price affects the cost."""
    if not (span.response and (usage := span.usage)) or span.is_answered:
        return None
    usage_fields = attrs.asdict(usage, recurse=False)
    return [
        omit_nulls(usage_fields),
        span.model,
        span.response.finish_reason,
        span.metadata.get(HOST),
        span.stored_cost and list(span.stored_cost),
        {
            "requested_model": span.requested_model,
            "status": span.status,
            "end": span.end or span.start,
        },
    ]


def _build_priced_span(*pricing_inputs: Any) -> Span:
    usage_fields, model, finish_reason, host, stored_cost, span_fields = pricing_inputs
    span_fields["stored_cost"] = stored_cost and Cost(*stored_cost)
    response = Response(Message("assistant"), model, Usage(**usage_fields))
    response.finish_reason = finish_reason
    return Span.from_fields(span_fields | {"response": response, "metadata": {HOST: host}})


def _replace_cost(totals: Totals, source: Totals) -> Totals:
    return attrs.evolve(totals, known_cost=source.known_cost, unpriced_calls=source.unpriced_calls)
