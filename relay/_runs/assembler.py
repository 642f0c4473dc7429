"""Assembles live events into spans as they start and end, and into runs as they finish."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from relay._atof.constants import LOSS_MARK, ROOT, Json
from relay._atof.encoding import get_timestamp
from relay._atof.event import Batch
from relay._atof.history import HistoryParser
from relay._atof.timestamps import to_micros
from relay._runs.annotations import RunAnnotations, get_score_target
from relay._runs.builder import RunBuilder
from relay._runs.losses import is_loss
from relay._runs.run import Run
from relay._spans.pairing import merge_event
from relay._spans.run_assignment import IDLE_TIMEOUT_MICROS, RunAssigner
from relay._spans.span import Span

# Finished runs are cached, because a task that outlives its run may add events to it.
_MAX_FINISHED_RUNS = 256
_MAX_FINISHED_EVENTS = 20_000
# A score can precede its scope's start, such as one that a child process has yet to forward.
_MAX_EARLY_SCORE_TARGETS = 256


class FinishedRun(NamedTuple):
    run: Run
    #: Whether the run was yielded before, and has changed since.
    is_update: bool


class BatchReader:
    """Parses a subscriber's batches into records and their times. Do not mutate the records."""

    def __init__(self) -> None:
        self._parser = HistoryParser()
        #: The parse errors of the last batch. A loss mark replaced each of those events.
        self.parse_errors: list[Exception] = []

    def read_batch(self, batch: Batch) -> Iterator[tuple[Json, int]]:
        self.parse_errors = []
        for line in batch.lines():
            try:
                record = self._parser.parse_json(line)
            except Exception as error:
                self.parse_errors.append(error.with_traceback(None))
                timestamp = get_timestamp(line)
                record = {"kind": "mark", "name": LOSS_MARK, "uuid": timestamp}
                record |= {"timestamp": timestamp, "metadata": {"dropped": 1, "since": timestamp}}
            yield record, to_micros(record["timestamp"])


class SpanAssembler:
    """Pairs live events into spans, holding only the scopes that are open."""

    def __init__(self) -> None:
        self._assigner = RunAssigner()
        self._open_spans: dict[str, Span] = {}

    def add_event(self, record: Json, micros: int) -> tuple[Span, str]:
        """Add an event, and return its span, without children, and the key of its run."""
        span = merge_event(self._open_spans.pop(record["uuid"], None), record, micros, 0)
        if span.is_open:
            self._open_spans[span.uuid] = span
        self._assigner.expired_runs.clear()
        return span, self._assigner.assign_event(record, micros)


class RunAssembler:
    """Groups live events into runs, and tracks which have changed or finished."""

    def __init__(self) -> None:
        self.annotations = RunAnnotations()
        self._assigner = RunAssigner()
        self._unfinished: dict[str, RunBuilder] = {}
        self._changed_keys: dict[str, None] = {}
        self._idle_keys: dict[str, None] = {}
        self._finished: dict[str, tuple[RunBuilder, int]] = {}
        self._finished_event_count = 0
        # A key is discarded with its builder. Later events with that key form a run with a new id,
        # because a run's id is the uuid of one of its own spans.
        self._yielded_keys: set[str] = set()
        #: The scored uuids that are in no run so far, oldest first.
        self._early_score_targets: dict[str, None] = {}

    @property
    def is_empty(self) -> bool:
        return not (self._unfinished or self._finished)

    def is_awaited(self, uuid: str) -> bool:
        """Whether `uuid` has scores that will be applied if its scope starts."""
        return uuid in self._early_score_targets

    def add_event(self, record: Json, micros: int) -> bool:
        """Add an event. Return False if it is a score whose target is in no run in memory."""
        if self.annotations.consume_event(record, micros):
            if not is_loss(record):
                return self._handle_score(record)
            self._changed_keys |= dict.fromkeys(self._unfinished)
            return True
        key = self._assigner.assign_event(record, micros)
        if (builder := self._unfinished.get(key)) is None:
            builder = self._unfinished[key] = self._pop_finished_builder(key) or RunBuilder(key)
        builder.add_event(record, micros)
        if self._early_score_targets:
            self._early_score_targets.pop(record["uuid"], None)
        self._changed_keys[key] = None
        if not builder.open_scope_count:
            self._idle_keys[key] = None
        return True

    def pop_finished_runs(self, now: int) -> Iterator[FinishedRun]:
        """Yield the non-empty runs that finished since the last call. `now` is in microseconds."""
        assigner = self._assigner
        assigner.expire_idle_runs(now)
        candidates = [*assigner.expired_runs, *self._idle_keys]
        self._idle_keys, assigner.expired_runs = {}, []
        for key in candidates:
            builder = self._unfinished.get(key)
            if builder and not builder.open_scope_count and not assigner.is_unparented_run(key):
                del self._unfinished[key]
                self._changed_keys.pop(key, None)
                self._finished[key] = builder, now
                self._finished_event_count += builder.event_count
                yield from self._finish_run(builder)
                self._evict_finished_runs(now)
        self._evict_finished_runs(now)

    def pop_remaining_runs(self) -> Iterator[FinishedRun]:
        """Yield the non-empty unfinished runs, after the last event."""
        builders, self._unfinished, self._changed_keys = self._unfinished, {}, {}
        for builder in builders.values():
            yield from self._finish_run(builder)

    def pop_changed_runs(self) -> Iterator[Run]:
        """Yield the unfinished runs that have had events since the last call."""
        keys, self._changed_keys = self._changed_keys, {}
        return (self._unfinished[key].build_run(self.annotations) for key in keys)

    def iter_unfinished_runs(self) -> Iterator[Run]:
        """Yield every run that `pop_finished_runs` has not yet yielded."""
        return (builder.build_run(self.annotations) for builder in self._unfinished.values())

    def _finish_run(self, builder: RunBuilder) -> Iterator[FinishedRun]:
        if (run := builder.build_run(self.annotations)).has_content:
            is_update = builder.key in self._yielded_keys
            self._yielded_keys.add(builder.key)
            yield FinishedRun(run, is_update)

    def _handle_score(self, record: Json) -> bool:
        """Mark the run that a score belongs to as changed, reopening it if it had finished."""
        target_uuid = str(get_score_target(record))
        root_key = str((record.get("metadata") or {}).get(ROOT))
        for key in itertools.chain([root_key], self._unfinished, self._finished):
            builder = self._unfinished.get(key) or self._finished.get(key, [None])[0]
            if builder and builder.is_score_target(target_uuid):
                self._unfinished[key] = self._pop_finished_builder(key) or builder
                self._changed_keys[key] = self._idle_keys[key] = None
                return True
        targets = self._early_score_targets
        targets[target_uuid] = None
        if len(targets) > _MAX_EARLY_SCORE_TARGETS:
            del targets[oldest_uuid := next(iter(targets))]
            self.annotations.discard_scores(oldest_uuid)
        return False

    def _pop_finished_builder(self, key: str) -> RunBuilder | None:
        if entry := self._finished.pop(key, None):
            self._finished_event_count -= entry[0].event_count
        return entry and entry[0]

    def _evict_finished_runs(self, now: int) -> None:
        while finished := self._finished:
            key, (_, finished_at) = next(iter(finished.items()))
            exceeds_event_limit = (
                len(finished) > 1 and self._finished_event_count > _MAX_FINISHED_EVENTS
            )
            if not (
                exceeds_event_limit
                or len(finished) > _MAX_FINISHED_RUNS
                or now - finished_at > IDLE_TIMEOUT_MICROS
            ):
                break
            self._yielded_keys.discard(key)
            builder = self._pop_finished_builder(key)
            for uuid in builder.get_scope_uuids() if builder and self.annotations.scores else ():
                self.annotations.discard_scores(uuid)
