"""Records evaluation scores for a run, a subagent or a call."""

import math
import re
from collections.abc import Mapping
from typing import Protocol, runtime_checkable
lazy from uuid import UUID

from relay._atof.constants import ROOT, SCORE, UUID_PATTERN, Json
from relay._bus.clock import may_be_trace_id
from relay._bus.dispatcher import bus
from relay._bus.recording_context import get_recording_context
from relay._bus.reporting import log_warning
from relay._bus.settings import settings
from relay._scopes.emitter import emit_mark
from relay._scopes.sampling import is_marked_unsampled
from relay._scopes.scope import Scope, current
from relay._values.converters import to_json_form

_is_uuid = re.compile(UUID_PATTERN, re.IGNORECASE).fullmatch


@runtime_checkable
class _Run(Protocol):
    """What a score needs of `relay.Run`, which recording must not import."""

    @property
    def id(self) -> str: ...

    @property
    def tags(self) -> Mapping[str, object]: ...


def score(
    name: str,
    value: float | bool | str,
    *,
    on: Scope | _Run | UUID | str | None = None,
    comment: str | None = None,
) -> None:
    """Record an evaluation score for a run, a subagent or a call.

    If a scope has several scores with the same name, the last one is used. A score never becomes a
    conversation turn.

    Args:
        name: The metric's name, such as ``"correct"``.
        value: A finite number, a boolean or a label.
        on: A `Scope`, a `Run`, or the uuid of a scope from any process and any time. By default it
            is the enclosing agent, or the run if there is no agent. With a `Run` or a uuid and no
            subscriber, the score is lost, and a warning is logged.
        comment: The reason for the score. It is omitted when capture is off.

    Raises:
        TypeError: An argument has the wrong type, or the name is empty.
        ValueError: The value is infinite or NaN, or `on` is a string that is not a UUID.
        RuntimeError: Relay is recording, `on` is None, and there is no current scope.
    """
    value = to_json_form(value)  # Converts numpy scalars, for example.
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a non-empty str, not {name!r}")
    if not isinstance(value, int | float | str):
        raise TypeError(f"value must be int, float, bool or str, not {type(value).__name__}")
    if not isinstance(comment, str | None):
        raise TypeError(f"comment must be str or None, not {type(comment).__name__}")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"value must be finite, not {value}")
    if isinstance(on, str) and not _is_uuid(on):
        raise ValueError(
            f"on must be a UUID, not {on[:80]!r}; for a shortened id or a trajectory's id, "
            "pass its Run from relay.runs(run=ID)"
        )
    trace_id = (on.tags.get("trace_id") or on.id) if isinstance(on, _Run) else None
    if isinstance(on, str):
        on = on.lower()  # Some databases and languages print a UUID in upper case.
    elif not isinstance(on, Scope | None):
        if not isinstance(on, _Run | UUID):
            raise TypeError(f"on must be a Scope, a Run or a uuid, not {type(on).__name__}")
        on = str(on) if isinstance(on, UUID) else on.id
    recording = get_recording_context()
    if not (subscriptions := bus.select_subscriptions(None, recording)):
        if isinstance(on, str) and not recording.disabled:
            log_warning(
                "lost score",
                f"The score {name!r} was not recorded: no subscriber is registered. Call"
                " relay.score inside `with relay.Store():`, or with another sink.",
            )
        return
    if isinstance(on, str):
        if is_marked_unsampled(on):
            return
        target = run_id = on
    elif scope := on or current():
        if not (context := scope._get_context()).is_sampled:
            return
        run_id = context.run_id
        trace_id = context.trace.id if context.trace else run_id
        target = on.uuid if on else context.agent_id or run_id
    else:
        raise RuntimeError("there is no current scope to score; pass on=")
    fields: Json = {"name": name, "value": value}
    if comment and settings.capture and not recording.hides_content:
        fields["comment"] = comment
    metadata = {SCORE: fields, ROOT: run_id}
    if trace_id and not (trace_id == run_id and may_be_trace_id(run_id)):
        metadata["trace_id"] = str(trace_id).replace("-", "")
    # ATOF requires a UUID as the parent. Any other id, such as a trajectory's, is only in `ROOT`.
    emit_mark(subscriptions, target if _is_uuid(target) else None, SCORE, metadata)
