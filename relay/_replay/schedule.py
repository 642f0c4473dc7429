"""Makes the gateway return the responses of concurrent subagents in their recorded order.

A coding agent inserts a background subagent's result into its next request. If a replay answered
that subagent at once, the result would be in an earlier request than in the recording.
"""

import functools
import time
from collections.abc import Iterable
lazy import asyncio

from relay._atof.constants import CLIENT
from relay._http.replies import response_barrier
from relay._providers.responses import is_warm_up
from relay._runs.run import Run
from relay._spans.span import Span, walk_spans
from relay._util.dicts import ensure_dict

_POLL_INTERVAL = 0.005
# A call may never come, so a response is delayed by at most this long after its recorded time.
_ORDER_TIMEOUT = 10.0
# The longest pause between two agents' responses, in which the client processes the first.
_MAX_PAUSE = 0.5


def _get_agent_id(span: Span) -> object:
    return ensure_dict(span.metadata.get(CLIENT)).get("agent_id")


class ResponseSchedule:
    def __init__(self, runs: Iterable[Run]) -> None:
        #: For each call of a run that has subagents, all the calls of that run.
        self._run_calls: dict[Span, list[Span]] = {}
        self._requested_calls: set[Span] = set()
        #: The time of each run's first request in this replay, by the run's first call.
        self._start_times: dict[Span, float] = {}
        self._response_times: dict[Span, float] = {}
        for run in runs:
            calls = [
                span
                for span, _ in walk_spans(run.spans)
                if span.category == "llm" and span.status == "completed" and CLIENT in span.metadata
                if not (span.is_undecoded or is_warm_up(span.input))
            ]
            if any(map(_get_agent_id, calls)):
                self._run_calls |= dict.fromkeys(calls, calls)

    def add_request(self, span: Span) -> None:
        """Note that the current request is answered by `span`, and set its barrier."""
        if span in self._run_calls:
            self._requested_calls.add(span)
            self._start_times.setdefault(self._run_calls[span][0], time.monotonic())
            response_barrier.set(functools.partial(self._wait_for_predecessors, span))

    async def _wait_for_predecessors(self, span: Span) -> None:
        """Wait for the other agents' requests and responses that preceded the end of `span`."""
        agent_id = _get_agent_id(span)
        calls = [call for call in self._run_calls[span] if _get_agent_id(call) != agent_id]
        started = {call for call in calls if call.start_order < span.end_order}
        ended = {call for call in started if call.end_order < span.end_order}
        first_call = self._run_calls[span][0]
        offset = ((span.end or 0) - (first_call.start or 0)) / 1e6
        deadline = max(time.monotonic(), self._start_times[first_call] + offset) + _ORDER_TIMEOUT
        try:
            while not (started <= self._requested_calls and ended <= self._response_times.keys()):
                if time.monotonic() > deadline:
                    for call in self._run_calls[span]:  # The run has diverged, so stop waiting.
                        self._requested_calls.add(call)
                        self._response_times.setdefault(call, 0)
                    return
                await asyncio.sleep(_POLL_INTERVAL)
            if previous := max(ended, key=lambda call: call.end_order, default=None):
                pause = min(((span.end or 0) - (previous.end or 0)) / 1e6, _MAX_PAUSE)
                await asyncio.sleep(self._response_times[previous] + pause - time.monotonic())
        finally:
            self._response_times[span] = time.monotonic()
