"""Assigns each scope and mark to a run, for the recorder and for every reader."""

from relay._atof.constants import CALL_CATEGORIES, OUTSIDE, ROOT, Json

#: The key of the span's run, and whether the span is, or is inside, an agent or a tool.
type RunAssignment = tuple[str, bool]

#: Work outside any agent may never end, so a new run begins after this many spans.
MAX_SPANS_PER_RUN = 10_000
#: Unparented calls also begin a new run after this much idle time.
IDLE_TIMEOUT_MICROS = 600_000_000


def assign_run(parent: RunAssignment | None, uuid: str, category: str | None) -> RunAssignment:
    """Assign a span to a run: an outermost scope, or an agent outside any other agent or tool."""
    if parent is not None and parent[1]:
        return parent
    if parent is None or category == "agent":
        return uuid, category == "agent" or category == "tool"
    return (parent[0], True) if category == "tool" else parent


class RunAssigner:
    """Applies `assign_run` to a stream of events, and groups the calls outside any scope.

    These unparented calls form one run for each value of the ``session_id`` tag.
    """

    def __init__(self) -> None:
        self.open_scopes: dict[str | None, RunAssignment] = {}
        #: The unparented runs that accept no more calls. The caller must clear this list.
        self.expired_runs: list[str] = []
        self._span_counts: dict[str, int] = {}
        self._unparented_runs: dict[object, str] = {}
        # The group key and last activity time of each unparented run, least recently active first.
        self._activity: dict[str, tuple[object, int]] = {}

    def assign_event(self, record: Json, micros: int) -> str:
        """Process an event, and return the key of its run."""
        uuid, phase = record["uuid"], record.get("scope_category")
        if phase == "end" and (assignment := self.open_scopes.pop(uuid, None)):
            if assignment[0] in self._activity:
                self._record_activity(assignment[0], micros)
            elif uuid == assignment[0]:
                self._span_counts.pop(uuid, None)
            return assignment[0]
        parent_uuid, category = record.get("parent_uuid"), record.get("category") if phase else None
        parent = self.open_scopes.get(parent_uuid)
        if parent is None:
            metadata = record.get("metadata") or {}
            if parent_uuid and type(root := metadata.get(ROOT)) is str:
                parent = root, root != uuid and OUTSIDE not in metadata
            elif category in CALL_CATEGORIES or not phase:
                group_key = parent_uuid, str(metadata.get("session_id") or "")
                parent = self._get_unparented_run(group_key, uuid, micros), False
        elif parent_uuid == parent[0] and category != "agent" and self._is_full(parent_uuid):
            parent = self._get_unparented_run(parent_uuid, uuid, micros), False
        assignment = assign_run(parent, uuid, category)
        run = assignment[0]
        # Only spans outside any agent or tool count towards the run's limit.
        if parent == (run, False) and (run in self.open_scopes or self.is_unparented_run(run)):
            self._span_counts[run] = self._span_counts.get(run, 0) + 1
        if phase == "start":
            self.open_scopes[uuid] = assignment
        return run

    def is_unparented_run(self, run: str) -> bool:
        """Whether `run` consists of unparented calls and can still accept more."""
        return run in self._activity

    def expire_idle_runs(self, now: int) -> None:
        """Expire the unparented runs that have been idle for more than `IDLE_TIMEOUT_MICROS`."""
        while self._activity:
            run, (_, last_active) = next(iter(self._activity.items()))
            if now - last_active <= IDLE_TIMEOUT_MICROS:
                break
            self._expire_run(run)

    def _get_unparented_run(self, group_key: object, uuid: str, micros: int) -> str:
        self.expire_idle_runs(micros)
        run = self._unparented_runs.get(group_key)
        if run and self._is_full(run):
            self._expire_run(run)
        elif run:
            self._record_activity(run, micros)
            return run
        self._unparented_runs[group_key], self._activity[uuid] = uuid, (group_key, micros)
        return uuid

    def _is_full(self, run: str) -> bool:
        return self._span_counts.get(run, 0) >= MAX_SPANS_PER_RUN

    def _record_activity(self, run: str, micros: int) -> None:
        group_key, last_active = self._activity.pop(run)
        self._activity[run] = group_key, max(last_active, micros)

    def _expire_run(self, run: str) -> None:
        del self._unparented_runs[self._activity.pop(run)[0]]
        self._span_counts.pop(run, None)
        self.expired_runs.append(run)
