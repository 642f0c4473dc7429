"""Builds one run from its events, which may arrive in any order."""

from collections.abc import Collection
from typing import Any

from relay._atof.constants import INPUT_HASH, ROOT, TRAJECTORY_MARK, UNRECORDED_MARK, Json
from relay._atof.schemas import HISTORY_KEYS, unwrap_request
from relay._atof.text import encode_json
from relay._runs.annotations import RunAnnotations
from relay._runs.losses import MAX_MICROS
from relay._runs.run import Run
from relay._runs.tree import link_spans
from relay._runs.trials import normalize_trial
from relay._spans.pairing import merge_event
from relay._spans.span import ORDER_BITS, Span
lazy from relay._runs.trajectories import build_imported_run

# Message history is deduplicated only after this many requests. In a short run, the comparisons
# cost more than they save.
_DEDUPLICATION_THRESHOLD = 8


class RunBuilder:
    """Builds one run. A message is held only once, however often the history is resent."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.open_scope_count = 0
        self.event_count = 0
        self._scopes: dict[str, Span] = {}
        self._marks: dict[tuple[str, int], Span] = {}
        self._conflict_count = 0
        self._request_count = 0
        # By a request's key: its latest history, and the last message of that as it was parsed.
        self._histories: dict[str, tuple[list[Any], object]] = {}
        # By a request's key: its latest value, and the JSON of that.
        self._settings: dict[str, tuple[object, bytes]] = {}
        self._messages: dict[int, object] = {}

    def add_event(self, record: Json, micros: int) -> None:
        self.event_count += 1
        uuid = record["uuid"]
        if record["kind"] == "mark":
            if (uuid, micros) not in self._marks:
                self._marks[uuid, micros] = merge_event(None, record, micros, self.event_count)
            return
        existing_span = self._scopes.get(uuid)
        is_start = record["scope_category"] == "start"
        if existing_span and (existing_span.start if is_start else existing_span.end) is not None:
            # `start` is moved back for a scope that was recorded late, but its sort key is not.
            existing_micros = (
                existing_span.start_order >> ORDER_BITS if is_start else existing_span.end
            )
            self._conflict_count += existing_micros != micros
            return
        if is_start and record.get("category") == "llm":
            self._request_count += 1
            is_long = self._request_count > _DEDUPLICATION_THRESHOLD
            if is_long and type(data := unwrap_request(record.get("data"))) is dict:
                record = record | {"data": self._deduplicate_request(data)}
        self._scopes[uuid] = merge_event(existing_span, record, micros, self.event_count)
        # A start that follows its end neither opens nor closes the scope.
        self.open_scope_count += is_start - 1 if existing_span else is_start

    def build_run(self, annotations: RunAnnotations) -> Run:
        """Return a snapshot of the run. More events can be added afterwards."""
        spans = [*self._scopes.values(), *self._marks.values()]
        if any(mark.name == TRAJECTORY_MARK for mark in self._marks.values()):
            # A run's own events have more detail than its imported trajectory, so they replace it.
            if logged_spans := [span for span in spans if span.name != TRAJECTORY_MARK]:
                spans = logged_spans
            elif imported_run := build_imported_run(spans, annotations):
                return imported_run
        if annotations.scores:
            for index, span in enumerate(spans):
                if commented_scores := annotations.get_scores(span.uuid):
                    spans[index] = span.replace(commented_scores=commented_scores)
        roots = link_spans(spans, self._scopes)
        if INPUT_HASH in roots[0].metadata:
            roots = normalize_trial(roots[0], annotations), *roots[1:]
        root_span = next(
            (span for span in roots if span.uuid == self.key and span.children), roots[0]
        )
        root_id = root_span.metadata.get(ROOT)
        dropped = None
        if annotations.losses.dropped_count:
            end = MAX_MICROS if self.open_scope_count else max(span.end or 0 for span in spans)
            dropped = annotations.losses.count_dropped_between(root_span.start or 0, end)
        loss_reasons = (
            str(mark.metadata.get("reason", "Some work is not recorded"))
            for mark in self._marks.values()
            if mark.name == UNRECORDED_MARK
        )
        return Run(
            id=root_span.uuid,
            spans=roots,
            part_of=root_id if type(root_id) is str and root_id != root_span.uuid else None,
            dropped=dropped,
            unrecorded=tuple(dict.fromkeys(loss_reasons)),
            conflicts=self._conflict_count,
            scores=frozendict(root_span.scores),
        )

    def is_score_target(self, uuid: str) -> bool:
        """Whether `uuid` is one of the run's scopes, or the mark that gives the run its id.

        The key alone is not enough: a part of a run has the key of a scope that it lacks.
        """
        return uuid in self._scopes or (uuid == self.key and uuid in dict(self._marks.keys()))

    def get_scope_uuids(self) -> Collection[str]:
        return self._scopes.keys()

    def _deduplicate_request(self, request: Json) -> Json:
        """Return a request with the same JSON, which reuses the objects of earlier requests."""
        deduplicated = {}
        for key, value in request.items():
            if key in HISTORY_KEYS and type(value) is list:
                value = self._deduplicate_history(key, value)
            elif type(value) in (list, dict, str):
                # This compares JSON, because in Python 1 equals True.
                json = encode_json(value)
                if key not in self._settings or self._settings[key][1] != json:
                    self._settings[key] = value, json
                value = self._settings[key][0]
            deduplicated[key] = value
        return deduplicated

    def _deduplicate_history(self, key: str, messages: list[Any]) -> list[Any]:
        history, last_message = self._histories.get(key, ([], None))
        prefix = messages[: len(history)]
        # `HistoryParser` shares a message only if the bytes up to its end are the same.
        if prefix != history or not (
            (type(last_message) is dict and prefix[-1] is last_message)
            or encode_json(prefix) == encode_json(history)
        ):
            history = []
        history = history + list(map(self._deduplicate_message, messages[len(history) :]))
        self._histories[key] = history, messages[-1] if messages else None
        return history

    def _deduplicate_message(self, message: object) -> object:
        cached_message = self._messages.setdefault(hash(encode_json(message)), message)
        return cached_message if cached_message == message else message
