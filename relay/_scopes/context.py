"""What a scope passes on to its children: its run, its trace and the sampling decision."""

import dataclasses
from typing import Final

from relay._atof.constants import CALL_CATEGORIES, OUTSIDE, ROOT, SENT, Json
from relay._bus.recording_context import DEFAULT_CONTEXT, RecordingContext
from relay._scopes import tracing
from relay._scopes.sampling import get_session_key, is_sampled
from relay._scopes.tracing import Trace
from relay._spans.run_assignment import assign_run


# This is not a named tuple or a frozen class, for the same reason as `ScopeOptions`.
@dataclasses.dataclass(slots=True, eq=False)
class ScopeContext:
    """An immutable value, which most scopes share with their parent."""

    run_id: Final[str]
    #: Whether the scope is, or is inside, an agent or a tool, so that all under it is in its run.
    is_nested: Final[bool]
    #: The uuid of the innermost agent in this process, or an empty string.
    agent_id: Final[str] = ""
    is_sampled: Final[bool] = True
    #: The W3C trace, if the run was started inside one.
    trace: Final[Trace | None] = None
    recording: Final[RecordingContext] = DEFAULT_CONTEXT
    #: For a scope in another process: when its carrier was made, in microseconds by its clock.
    sent_micros: Final[int] = 0

    def get_run_links(self) -> Json:
        """Return the metadata that ties a child to its run when its parent is not visible."""
        links: Json = {ROOT: self.run_id}
        if self.sent_micros:
            links[SENT] = self.sent_micros
        if not self.is_nested:
            links[OUTSIDE] = True
        return links | {"trace_id": self.trace.id} if self.trace else links


def derive_context(
    parent: ScopeContext | None,
    uuid: str,
    category: str,
    recording: RecordingContext,
    metadata: Json | None,
) -> ScopeContext:
    """Return the context of a new scope. If the scope begins a run, this samples the run."""
    run_id, is_nested = assign_run(
        (parent.run_id, parent.is_nested) if parent else None, uuid, category
    )
    if parent and run_id != uuid:
        is_run_sampled = parent.is_sampled
    else:
        is_call = category in CALL_CATEGORIES
        is_run_sampled = is_sampled(get_session_key(recording.tags, metadata) if is_call else uuid)
    agent_id = uuid if category == "agent" else parent.agent_id if parent else ""
    trace = parent.trace if parent else tracing.get_current_trace()
    return ScopeContext(run_id, is_nested, agent_id, is_run_sampled, trace, recording)
