"""Counts the events that were dropped, from the ``relay.loss`` marks that report them."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import NamedTuple

from relay._atof.constants import LOSS_MARK, Json
from relay._atof.timestamps import to_micros

MAX_MICROS = 1 << 62


class Loss(NamedTuple):
    dropped: int
    since: int
    until: int


def is_loss(record: Json) -> bool:
    return bool(record["name"] == LOSS_MARK and record["kind"] == "mark")


def parse_loss(record: Json, micros: int) -> Loss:
    metadata = record.get("metadata") or {}
    dropped = count if type(count := metadata.get("dropped")) is int else 0
    try:
        return Loss(dropped, to_micros(metadata.get("since")), micros)
    except ValueError:
        return Loss(dropped, 0, MAX_MICROS)


class LossCounter:
    def __init__(self) -> None:
        self.dropped_count = 0
        self._losses_by_uuid: dict[str, Loss] = {}
        self._prefix_sums: list[tuple[list[int], list[int]]] | None = None

    def add_event(self, record: Json, micros: int) -> None:
        loss = parse_loss(record, micros)
        if self._losses_by_uuid.setdefault(record["uuid"], loss) is loss:
            self.dropped_count += loss.dropped
            self._prefix_sums = None

    def count_dropped_between(self, start: int, end: int) -> int | None:
        """Sum the losses whose periods overlap `start` to `end`. Returns None if there are none."""
        if not self._losses_by_uuid:
            return None
        # The overlapping losses are those that started before `end`, minus those that ended before
        # `start`. Prefix sums by start time and by end time give both.
        if self._prefix_sums is None:
            self._prefix_sums = []
            for field_index in (1, 2):
                sorted_losses = sorted(
                    (loss[field_index], loss.dropped) for loss in self._losses_by_uuid.values()
                )
                totals = [0, *accumulate(dropped for _, dropped in sorted_losses)]
                self._prefix_sums.append(([time for time, _ in sorted_losses], totals))
        (start_times, started_totals), (end_times, ended_totals) = self._prefix_sums
        ended_count, started_count = bisect_left(end_times, start), bisect_right(start_times, end)
        if started_count <= ended_count:
            return None
        return started_totals[started_count] - ended_totals[ended_count]
