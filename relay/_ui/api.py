"""Answers the requests of server_source.mjs from a store. runs.d.ts has the result types."""

import contextlib
import functools
import hashlib
import math
import re
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs

from relay._atof.constants import ROOT, SCORE, UUID_PATTERN, Json
from relay._atof.encoding import encode_notice
from relay._atof.problems import LogError
from relay._atof.text import to_text
from relay._atof.timestamps import to_rfc3339
from relay._formats.html.page import serialize_bundle
from relay._formats.html.run_data import serialize_usage
from relay._redaction.redactor import get_default_redactor
from relay._runs.filtering import Comparison, RunFilter, SortOrder
from relay._runs.query import parse_query
from relay._runs.sessions import SessionHistories
from relay._runs.statistics import StatisticsRow, compute_statistics
from relay._runs.summary import RunSummary
from relay._spans.span import walk_spans
from relay._store.directory import StoreDirectory
from relay._store.index import QueryInterruptedError, interrupt_queries
from relay._store.layout import is_store
lazy from relay._ui.experiments import serialize_experiments

type Parameters = Mapping[str, str]

_MAX_ROWS = 1000
#: The number of a session's runs that are sent on each side of the selected one.
_SESSION_MARGIN = 25
#: A preview of the statistics has at most this many runs, and ends at this timeout.
_PREVIEW_RUN_COUNT = 2000
_PREVIEW_TIMEOUT = 0.3
_NEWEST_FIRST = SortOrder("start", is_descending=True)
_is_uuid = re.compile(UUID_PATTERN).fullmatch


class StoreApi:
    """Thread-safe. Invalid input raises `ValueError`, and an absent run or span `LookupError`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._store: StoreDirectory | None = None
        self._lock = threading.Lock()
        if path.exists() and not (path.is_dir() and not any(path.iterdir())):
            self._store = StoreDirectory(path)

    def close(self) -> None:
        if self._store:
            self._store.close()

    def read_version(self) -> int | None:
        """Index new events. Returns a number that changes with the store, if there is one."""
        store = self._open_store()
        return store.refresh() if store else None

    def warm_up(self) -> None:
        """Serialize the newest run, so that no request waits for the price list to be loaded."""
        with contextlib.suppress(LogError, OSError):  # A request reports the same error.
            for row in self.list_runs({"sort": "start:desc", "limit": "1"})["rows"]:
                self.read_bundle({"run": row["id"]})

    def list_runs(self, parameters: Parameters) -> Json:
        """Return a page. After ``timeout`` milliseconds, return the part of it that is known."""
        store, run_filter = self._open_store(), self._parse_filter(parameters)
        offset, limit = (_parse_count(parameters, name) for name in ("offset", "limit"))
        limit = min(limit, _MAX_ROWS)
        version = store.refresh() if store else 0
        summaries: list[RunSummary] = []
        count, is_partial, is_lower_bound = 0, True, True
        with _stop_after(_parse_count(parameters, "timeout") / 1000 or math.inf):
            page_filter = attrs.evolve(run_filter, limit=limit + 1)
            for summary in store.iter_summaries(page_filter, offset) if store else ():
                summaries.append(summary)
                count = offset + len(summaries)
            # Counting the runs that contain a text may read each of them, which the statistics do.
            if not (run_filter.text and len(summaries) > limit):
                if len(summaries) > limit or (offset and not summaries):
                    count = _count_runs(store, version, attrs.evolve(run_filter, sort=None))
                is_lower_bound = False
            is_partial = False
        return {
            "rows": list(map(_serialize_summary, summaries[:limit])),
            "count": count,
            "isCountLowerBound": is_lower_bound,
            "isPartial": is_partial,
            "textQueries": run_filter.text,
            "totalCount": _count_runs(store, version, RunFilter()),
            "tagKeys": store.list_tag_keys() if store else [],
            "problems": list(map(str, store.list_problems())) if store else [],
            "scoreNames": store.list_score_names() if store else [],
        }

    def compute_statistics(self, parameters: Parameters) -> Json:
        store, run_filter = self._open_store(), self._parse_filter(parameters)
        grouping = parameters.get("grouping")
        if grouping and not re.fullmatch(r"(?s)model|tool|tag:.+", grouping):
            raise ValueError(f"grouping must be model, tool or tag:KEY, not {grouping!r}")
        selection, is_preview = attrs.evolve(run_filter, sort=_NEWEST_FIRST), False
        if store and "preview" in parameters:
            summaries, is_preview = [], True
            selection = attrs.evolve(selection, limit=_PREVIEW_RUN_COUNT)
            with _stop_after(_PREVIEW_TIMEOUT):
                for summary in store.iter_summaries(selection):
                    summaries.append(summary)
                is_preview = len(summaries) == _PREVIEW_RUN_COUNT
            statistics = compute_statistics(summaries, grouping)
        elif store and not grouping and (aggregates := store.aggregate_runs(run_filter)):
            statistics = aggregates
        else:
            statistics = compute_statistics(
                store.iter_summaries(selection) if store else (), grouping
            )
        return {
            "totals": _serialize_statistics(statistics.total),
            "groups": list(map(_serialize_statistics, statistics.groups[:_MAX_ROWS])),
            "bucketSeconds": statistics.bucket_seconds,
            "buckets": [
                {"start": bucket.start, "runs": bucket.runs, "errors": bucket.failed_runs}
                | {"tokens": bucket.tokens, "cost": bucket.cost_usd}
                for bucket in statistics.buckets
            ],
            "isPreview": is_preview,
        }

    def find_runs(self, parameters: Parameters) -> list[str]:
        """Return the ids of the runs that may display ``text``, or else that have failures."""
        store, run_filter = self._open_store(), self._parse_filter(parameters)
        if text := parameters.get("text"):
            # The viewer lays out JSON and Markdown, so only the words are stored as displayed.
            words = re.findall(r'[^\s:"]+', text) or [text]
            run_filter = attrs.evolve(run_filter, text=(*run_filter.text, *words))
        else:
            comparisons = *run_filter.comparisons, Comparison("failures", ">", "0")
            run_filter = attrs.evolve(run_filter, comparisons=comparisons)
        run_filter = attrs.evolve(run_filter, limit=_parse_count(parameters, "limit") or None)
        return [summary.id for summary in store.iter_summaries(run_filter)] if store else []

    def read_bundle(self, parameters: Parameters) -> Json:
        """Return the requested runs, or only their digest if it equals the parameter ``digest``."""
        if not (store := self._open_store()):
            return serialize_bundle([]) | {"digest": ""}
        run_ids, omitted_counts = [parameters.get("run", "")], (0, 0)
        if "versus" in parameters:
            run_ids.append(parameters["versus"])
        summaries = store.read_summaries(run_ids)
        if "session" in parameters and summaries and (session_id := summaries[0].session_id):
            summaries = store.list_summaries(RunFilter(session_id=session_id))
            index = next((i for i, summary in enumerate(summaries) if summary.id == run_ids[0]), 0)
            start, end = max(index - _SESSION_MARGIN, 0), index + _SESSION_MARGIN + 1
            omitted_counts, summaries = (start, len(summaries[end:])), summaries[start:end]
        digest = hashlib.sha256(repr((omitted_counts, "versus" in parameters)).encode())
        for summary in summaries:
            for line in (summary.status.encode(), *store.read_lines(summary.id)):
                digest.update(line)
        fields: Json = {"digest": digest.hexdigest(), "omitted": omitted_counts}
        if parameters.get("digest") == fields["digest"]:
            return fields
        runs = [run for summary in summaries if (run := store.read_run(summary.id))]
        pairs = [runs] if "versus" in parameters and len(runs) == len(run_ids) else []
        return serialize_bundle(runs, pairs, SessionHistories().add_run) | fields

    def compare_experiments(self, parameters: Parameters) -> Json:
        return serialize_experiments(self._open_store(), self._path, parameters)

    def read_log(self, parameters: Parameters) -> bytes:
        store, run_id = self._open_store(), parameters.get("run", "")
        if not (lines := store and store.read_lines(run_id)):
            raise LookupError(f"run {run_id} is not in the store")
        return b"".join(line.rstrip(b"\n") + b"\n" for line in lines)

    def add_score(self, fields: object) -> None:
        """Append a redacted score event, as `relay.score` would."""
        match fields:
            case {
                "run": str(run_id),
                "span": str(target),
                "name": str(name),
                "value": int() | float() | str() as value,
                "comment": str(comment),
            } if name and (isinstance(value, str) or math.isfinite(value)):
                score: Json = {"name": name, "value": value}
            case _:
                raise ValueError(
                    "a score requires the strings run, span, name and comment, "
                    "and a value that is a finite number, a boolean or a string"
                )
        store = self._open_store()
        if not (store and (run := store.read_run(run_id))):
            raise LookupError(f"run {run_id} is not in the store")
        if target != run_id and all(span.uuid != target for span, _ in walk_spans(run.spans)):
            raise LookupError(f"span {target} is not in run {run_id}")
        # ATOF requires a UUID as the parent. Any other id is only in `ROOT`.
        line = encode_notice(
            SCORE,
            str(uuid.uuid7()),
            to_rfc3339(time.time_ns() // 1000),
            {SCORE: score | ({"comment": comment} if comment else {}), ROOT: run_id},
            parent_uuid=target if _is_uuid(target) else None,
        )
        with store.open_writer() as writer:
            writer.write_lines(get_default_redactor().redact_jsonl(line), sync=True)
        store.refresh()

    def _open_store(self) -> StoreDirectory | None:
        """Return the store, or None while it does not exist."""
        with self._lock:
            if not is_store(self._path):
                self.close()
                self._store = None
            elif not self._store:
                self._store = StoreDirectory(self._path)
            return self._store

    def _parse_filter(self, parameters: Parameters) -> RunFilter:
        store, text = self._open_store(), parameters.get("filter", "")
        sort = _parse_sort_order(parameters["sort"]) if "sort" in parameters else None
        if not (store and text):
            return attrs.evolve(parse_query(text, ()), sort=sort)
        tag_keys = store.list_tag_keys()
        numeric_names = set(store.list_numeric_score_names()).difference(tag_keys)
        run_filter = parse_query(text, [*tag_keys, *store.list_score_names()], numeric_names)
        return attrs.evolve(run_filter, sort=sort)


@contextlib.contextmanager
def _stop_after(timeout: float) -> Iterator[None]:
    """Leave the block without an error if a query is running after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    with (
        contextlib.suppress(QueryInterruptedError),
        interrupt_queries(lambda: time.monotonic() >= deadline),
    ):
        yield


@functools.lru_cache(16)
def _count_runs(store: StoreDirectory | None, version: int, run_filter: RunFilter) -> int:
    """Cached by `version`, so that scrolling does not count the runs again."""
    return store.count_runs(run_filter) if store else 0


def _parse_sort_order(text: str) -> SortOrder:
    """Parse what ``--sort`` accepts, or one of the two columns that only the viewer sorts by."""
    if match := re.fullmatch(r"(question|tags):(asc|desc)", text):
        return SortOrder(match[1], is_descending=match[2] == "desc")
    return SortOrder.from_text(text)


def _parse_count(parameters: Parameters, name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,12}", text := parameters.get(name, "0")):
        raise ValueError(f"{name} must be a non-negative integer, not {text!r}")
    return int(text)


def _serialize_summary(summary: RunSummary) -> Json:
    totals = summary.totals
    return {
        "address": summary.id,
        "id": summary.id,
        "name": summary.name,
        "status": summary.status,
        "start": summary.start,
        "seconds": summary.seconds,
        "question": summary.question,
        "sessionId": summary.session_id,
        "tags": [(key, to_text(tag), type(tag) is not str) for key, tag in summary.tags.items()],
        "scores": list(summary.scores.items()),
        "failures": totals.failures,
        **serialize_usage(totals),
    }


def _serialize_statistics(row: StatisticsRow) -> Json:
    return {
        "name": row.name,
        "runs": row.runs,
        "errors": row.failed_runs,
        "calls": row.calls,
        "failures": row.failures,
        "p50": row.run_p50_seconds if row.runs else row.p50_seconds,
        "p95": row.run_p95_seconds if row.runs else row.p95_seconds,
        "tokens": [row.prompt_tokens, row.completion_tokens],
        "cost": row.cost_usd,
        "costLowerBound": row.cost_lower_bound_usd,
        "scores": [
            (name, mean, (row.score_counts or {})[name])
            for name, mean in (row.scores or {}).items()
        ],
    }
