"""The subscribers of an evaluation: its store, and the runs that its scorers ask for."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from relay._atof.constants import ROOT
from relay._atof.event import Batch
from relay._bus.dispatcher import bus
from relay._bus.registration import FLUSH_TIMEOUT, flush_subscriptions
from relay._bus.subscription import Subscription
from relay._runs.annotations import RunAnnotations, is_score
from relay._runs.assembler import BatchReader
from relay._runs.builder import RunBuilder
from relay._runs.run import Run
from relay._spans.run_assignment import RunAssigner
from relay._subscribers.base import Subscriber
from relay._subscribers.store import Store
from relay._util.threads import create_reentrant_lock

# Concurrent evaluations share one subscriber for each directory, because only the latest of several
# would get the events, and it may be the first to close.
_shared_stores: dict[str, Store] = {}
_user_counts: Counter[str] = Counter()
_lock = create_reentrant_lock()


def _find_subscriptions(store: Store) -> list[Subscription]:
    """Return the process-wide subscriptions that write to the directory of `store`."""
    destination = store._get_destination()
    routed = {subscription for route in list(bus.routes.values()) for subscription in route}
    return [item for item in routed if item.settings.destination == destination]


def flush_store(store: Store) -> None:
    flush_subscriptions(_find_subscriptions(store), FLUSH_TIMEOUT)


@contextlib.contextmanager
def record_to_store(store: Store) -> Iterator[list[Subscription]]:
    """Register `store` unless its directory already gets every event. Yield the subscriptions."""
    destination = store._get_destination()
    with _lock:
        if all(item.settings.categories is not None for item in _find_subscriptions(store)):
            _shared_stores[destination] = store.register()
        _user_counts[destination] += 1
    try:
        yield _find_subscriptions(store)
    finally:
        flush_store(store)
        with _lock:
            _user_counts[destination] -= 1
            if not _user_counts[destination] and destination in _shared_stores:
                _shared_stores.pop(destination).deregister()


class RunCollector(Subscriber):
    """Builds the runs of the trials in progress, which is faster than reading the store."""

    _is_in_memory = True

    def __init__(self) -> None:
        super().__init__()
        self._reader, self._assigner = BatchReader(), RunAssigner()
        self._runs: dict[object, tuple[RunBuilder, RunAnnotations]] = {}
        self._lock = create_reentrant_lock()

    def add_run(self, run_id: str) -> None:
        self._runs[run_id] = RunBuilder(run_id), RunAnnotations()

    def pop_run(self, run_id: str) -> Run:
        """Block until the events so far have arrived, and return the run."""
        self.flush()
        with self._lock:
            builder, annotations = self._runs.pop(run_id)
        return builder.build_run(annotations)

    def on_batch(self, events: Batch) -> None:
        with self._lock:
            for record, micros in self._reader.read_batch(events):
                if is_score(record):
                    if entry := self._runs.get((record.get("metadata") or {}).get(ROOT)):
                        entry[1].consume_event(record, micros)
                elif entry := self._runs.get(self._assigner.assign_event(record, micros)):
                    entry[0].add_event(record, micros)
            self._assigner.expired_runs.clear()
