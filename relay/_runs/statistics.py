"""Statistics by run, model, tool and tag."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

import attrs

from relay._atof.text import to_text
from relay._runs.summary import CallSummary, RunSummary
from relay._runs.trials import INTERRUPTED_STATUSES, TrialIdentity, select_current_trials
from relay._spans.totals import Totals

#: ``run``, ``total``, ``model``, ``tool``, or ``tag:`` and comma-separated keys.
type Grouping = str
type _Scores = Mapping[str, float | bool | str]
#: The sum and the count of each score's numeric values.
type _ScoreSums = dict[str, tuple[float, int]]

PERCENTILES = 50, 95

_MAX_PENDING_CALLS = 2000
_MAX_BUCKETS = 60
_BUCKET_SECONDS = (1, 5, 30, 60, 300, 900, 3600, 21_600, 86_400, 604_800, 2_419_200, 31_449_600)


@attrs.frozen
class StatisticsRow:
    """One row of statistics. An unknown value is None. Latencies are those of the calls."""

    name: str
    uuid: str | None
    status: str | None
    calls: int
    failures: int
    #: A run's duration, or the sum over a model's or a tool's calls.
    seconds: float | None
    p50_seconds: float | None
    p95_seconds: float | None
    first_token_p50_seconds: float | None
    prompt_tokens: int | None
    completion_tokens: int | None
    cached_tokens: int | None
    cache_hit_rate: float | None
    cost_usd: float | None
    #: For a group of runs: their number.
    runs: int | None = None
    #: A run's scores, or the mean of each over the runs of a group that have it as a number.
    #: A mean omits the trials of `relay.evaluate` that were interrupted or superseded.
    scores: dict[str, float | bool | str] | None = None
    #: The known part of the cost, if `cost_usd` is None because of `unpriced_calls`.
    cost_lower_bound_usd: float | None = None
    unpriced_calls: int = 0
    #: For a group of runs: those whose status is ``error``, and percentiles of their durations.
    failed_runs: int | None = None
    run_p50_seconds: float | None = None
    run_p95_seconds: float | None = None
    #: For a group of runs: the number of them in each mean of `scores`.
    score_counts: dict[str, int] | None = None
    #: The cost of an evaluation's scorers, which all the other fields exclude.
    judge_cost_usd: float | None = None


@attrs.frozen
class TimeBucket:
    """The runs that started in one interval."""

    #: In microseconds since the epoch.
    start: int
    runs: int
    failed_runs: int
    tokens: int
    #: The known part of the cost.
    cost_usd: float


@attrs.frozen
class Statistics:
    """The totals of a set of runs, their groups, and their distribution over time."""

    total: StatisticsRow
    groups: list[StatisticsRow]
    bucket_seconds: int
    #: In order of time. An interval without runs has no bucket.
    buckets: list[TimeBucket]


def round_duration(seconds: float) -> float:
    """Round to four significant digits, as every percentile is."""
    return float(f"{seconds:.4g}")


class _DurationHistogram:
    """A histogram of durations, which are rounded so that it stays small."""

    def __init__(self) -> None:
        self._counts: Counter[float] = Counter()
        self.total_seconds: float | None = None

    def add_durations(self, seconds: Iterable[float | None]) -> None:
        if durations := [duration for duration in seconds if duration is not None]:
            self._counts.update(map(round_duration, durations))
            self.total_seconds = sum(durations, self.total_seconds or 0.0)

    def compute_percentiles(self) -> tuple[float | None, float | None]:
        """Return the 50th and the 95th percentile, by nearest rank."""
        if not self._counts:
            return None, None
        durations = sorted(self._counts)
        ranks = list(accumulate(map(self._counts.__getitem__, durations)))
        p50, p95 = (bisect_left(ranks, ranks[-1] * percent / 100) for percent in PERCENTILES)
        return durations[p50], durations[p95]


class Accumulator:
    def __init__(self) -> None:
        self.call_count = self.run_count = self.failed_run_count = 0
        self.score_sums: _ScoreSums = {}
        #: The start, identity and scores of each finished trial, which a later one may supersede.
        self.trials: list[tuple[int, TrialIdentity, _Scores]] = []
        self.totals = Totals()
        self.latencies, self.first_tokens = _DurationHistogram(), _DurationHistogram()
        self.run_durations = _DurationHistogram()

    def add_calls(self, calls: Sequence[CallSummary], totals: Iterable[Totals]) -> None:
        self.call_count += len(calls)
        self.totals = _sum_totals([self.totals, *totals])
        self.latencies.add_durations(call.seconds for call in calls)
        self.first_tokens.add_durations(call.first_token for call in calls)

    def add_runs(self, runs: list[RunSummary]) -> None:
        self.add_calls([call for run in runs for call in run.calls], [run.totals for run in runs])
        self.run_count += len(runs)
        self.run_durations.add_durations(run.seconds for run in runs)
        for run in runs:
            self.failed_run_count += run.status == "error"
            self.add_scores(run)

    def add_scores(self, run: RunSummary) -> None:
        if not run.input_hash:
            _add_scores(self.score_sums, run.scores)
        elif run.status not in (*INTERRUPTED_STATUSES, "running"):
            identity = TrialIdentity.from_tags(run.tags, run.input_hash)
            self.trials.append((run.start or 0, identity, run.scores))

    def build_row(self, name: str, run: RunSummary | None = None) -> StatisticsRow:
        totals, seconds = self.totals, run.seconds if run else self.latencies.total_seconds
        prompt_tokens, cached_tokens = totals.prompt_tokens, totals.cached_tokens
        cache_hit_rate = None
        if prompt_tokens and cached_tokens is not None:
            cache_hit_rate = round(cached_tokens / prompt_tokens, 4)
        score_sums = self.score_sums.copy()
        trials = sorted(self.trials, key=lambda trial: trial[0])
        for scores in select_current_trials(trial[1:] for trial in trials):
            _add_scores(score_sums, scores)
        mean_scores = {key: round(total / count, 6) for key, (total, count) in score_sums.items()}
        return StatisticsRow(
            name,
            run.id if run else None,
            run.status if run else None,
            self.call_count,
            totals.failures,
            seconds and round(seconds, 6),
            *self.latencies.compute_percentiles(),
            self.first_tokens.compute_percentiles()[0],
            prompt_tokens,
            totals.completion_tokens,
            cached_tokens,
            cache_hit_rate,
            totals.cost,
            self.run_count or None,
            dict(run.scores if run else mean_scores) or None,
            totals.cost_lower_bound,
            totals.unpriced_calls,
            self.failed_run_count if self.run_count else None,
            *self.run_durations.compute_percentiles(),
            {key: count for key, (_, count) in score_sums.items()} or None,
            totals.judge_cost,
        )


def _add_scores(score_sums: _ScoreSums, scores: _Scores) -> None:
    for name, value in scores.items():
        if not isinstance(value, str):
            total, count = score_sums.get(name, (0, 0))
            score_sums[name] = total + value, count + 1


class StatisticsCollector:
    def __init__(self, groupings: Iterable[Grouping]) -> None:
        self._tag_keys = [key.removeprefix("tag:") for key in groupings if key.startswith("tag:")]
        self._accumulators: defaultdict[tuple[Grouping, str], Accumulator]
        self._accumulators = defaultdict(Accumulator, {("total", "total"): Accumulator()})
        self._pending_runs: list[RunSummary] = []
        self._pending_call_count = 0

    def add_run(self, summary: RunSummary) -> StatisticsRow:
        """Add a run to the groups, and return the row of the run itself."""
        self.add_summary(summary)
        (accumulator := Accumulator()).add_calls(summary.calls, [summary.totals])
        return accumulator.build_row(summary.name, summary)

    def add_summary(self, summary: RunSummary) -> None:
        self._pending_runs.append(summary)
        self._pending_call_count += len(summary.calls) + 1
        if self._pending_call_count > _MAX_PENDING_CALLS:
            self._flush_pending_runs()

    def iter_rows(self, grouping: Grouping) -> Iterator[StatisticsRow]:
        """Yield a row for each model, tool or tag value, by descending call count."""
        self._flush_pending_runs()
        accumulators = {
            name: accumulator
            for (group_type, name), accumulator in self._accumulators.items()
            if group_type == grouping
        }
        names = sorted(accumulators, key=lambda name: (-accumulators[name].call_count, name))
        return (accumulators[name].build_row(name) for name in names)

    def _flush_pending_runs(self) -> None:
        runs_by_group = defaultdict(list, {("total", "total"): self._pending_runs})
        calls_by_group: defaultdict[tuple[Grouping, str], list[CallSummary]] = defaultdict(list)
        for run in self._pending_runs:
            for key in self._tag_keys:
                runs_by_group[f"tag:{key}", _format_group_name(run.tags, key)].append(run)
            for call in run.calls:
                calls_by_group[call.grouping, call.name].append(call)
        for group, runs in runs_by_group.items():
            self._accumulators[group].add_runs(runs)
        for group, calls in calls_by_group.items():
            self._accumulators[group].add_calls(calls, [call.totals for call in calls])
        self._pending_runs, self._pending_call_count = [], 0


def _format_group_name(tags: Mapping[str, Any], keys_text: str) -> str:
    """Return the value of the tag `keys_text`, or else those of its comma-separated keys."""
    if keys_text in tags:
        return to_text(tags[keys_text])
    keys = [key.strip().removeprefix("tag:") for key in keys_text.split(",")]
    values = [to_text(tags[key]) if key in tags else "(none)" for key in keys]
    # Quoting keeps the names of different groups distinct.
    return ", ".join(repr(value) if "," in value else value for value in values)


def compute_statistics(summaries: Iterable[RunSummary], grouping: Grouping | None) -> Statistics:
    """Return the totals and time buckets of `summaries`, and the rows of `grouping`, if any."""
    collector, points = StatisticsCollector([grouping or ""]), []
    for run in summaries:
        collector.add_summary(run)
        if run.start is not None:
            tokens = (run.totals.prompt_tokens or 0) + (run.totals.completion_tokens or 0)
            points.append((run.start, run.status == "error", tokens, run.totals.known_cost or 0.0))
    points.sort()
    seconds = choose_bucket_seconds(points[0][0], points[-1][0]) if points else _BUCKET_SECONDS[0]
    buckets, width = [], seconds * 1_000_000
    for start, group in groupby(points, lambda point: point[0] - point[0] % width):
        starts, failures, token_counts, costs = zip(*group, strict=True)
        buckets.append(TimeBucket(start, len(starts), sum(failures), sum(token_counts), sum(costs)))
    groups = list(collector.iter_rows(grouping)) if grouping else []
    return Statistics(next(collector.iter_rows("total")), groups, seconds, buckets)


def choose_bucket_seconds(first_start: int, last_start: int) -> int:
    """Return the smallest width of which `_MAX_BUCKETS` cover the period."""
    for seconds in _BUCKET_SECONDS:
        micros = seconds * 1_000_000
        if last_start // micros - first_start // micros < _MAX_BUCKETS:
            break
    return seconds


def _sum_totals(totals: list[Totals]) -> Totals:
    """Add by column, which is several times faster than ``+``."""
    columns = zip(*(vars(item).values() for item in totals), strict=True)
    known_values = ([value for value in column if value is not None] for column in columns)
    sums: list[Any] = [sum(values) if values else None for values in known_values]
    return Totals(*sums)
