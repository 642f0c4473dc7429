"""The W3C trace that a run is part of."""

import re
import sys
from contextvars import ContextVar
from typing import NamedTuple, Self

_TRACEPARENT = re.compile(
    r"(?!ff)(?P<version>[0-9a-f]{2})-(?!0{32})(?P<trace>[0-9a-f]{32})"
    r"-(?!0{16})(?P<span>[0-9a-f]{16})-(?P<flags>[0-9a-f]{2})(?P<suffix>-.*)?"
)
_TRACESTATE = re.compile(r"[\t -~]{1,8192}")
_SAMPLED = 0x01
_RANDOM_ID = 0x02


class Trace(NamedTuple):
    id: str
    #: The id of the run's parent span, or an empty string.
    span_id: str = ""
    flags: int = _SAMPLED
    state: str = ""

    @classmethod
    def from_run_id(cls, run_id: str) -> Self:
        """Return the trace of a run that was started outside any trace."""
        return cls(run_id.replace("-", ""))

    @classmethod
    def from_headers(cls, headers: dict[str, str]) -> Self | None:
        match = _TRACEPARENT.fullmatch(headers.get("traceparent", "").strip())
        if not match or (match["version"] == "00" and match["suffix"]):
            return None
        state = headers.get("tracestate", "").strip()
        flags = int(match["flags"], 16) & (_SAMPLED | _RANDOM_ID)
        return cls(match["trace"], match["span"], flags, state * bool(_TRACESTATE.fullmatch(state)))

    def to_headers(self, span_id: str) -> dict[str, str]:
        """Return the headers that propagate this trace, with `span_id` as the parent span."""
        parent = {"traceparent": f"00-{self.id}-{span_id}-{self.flags:02x}"}
        return parent | {"tracestate": self.state} if self.state else parent


#: The trace from the carrier of the enclosing `relay.resume`.
resumed_trace: ContextVar[Trace | None] = ContextVar("relay.trace", default=None)


def get_current_trace() -> Trace | None:
    """Return the trace for a root scope: the resumed one, or else OpenTelemetry's."""
    resumed = resumed_trace.get()
    get_current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    context = get_current_span and get_current_span().get_span_context()
    if not (context and context.is_valid):
        return resumed
    ids = f"{context.trace_id:032x}", f"{context.span_id:016x}"
    active_trace = Trace(*ids, int(context.trace_flags), context.trace_state.to_header())
    # Within the same trace, the active span is the more direct parent.
    return resumed if resumed and resumed.id != active_trace.id else active_trace
