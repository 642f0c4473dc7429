"""Answers calls from recorded runs. It patches nothing, so that several can be used at once."""

import re
from collections.abc import Iterable

from relay._atof.constants import HOST, INTERCEPTED, REDACTED_BYTES, RETURNED
from relay._providers.embeddings import has_omitted_vectors
from relay._providers.responses import is_warm_up
from relay._replay.claims import Claims
from relay._replay.http_results import is_content_removed, rebuild_http_result
from relay._replay.misses import MissLog
from relay._replay.queries import RecordedQueries
from relay._replay.recorded_calls import RecordedCalls
from relay._replay.restoration import (
    explain_redaction,
    find_redacted_action,
    has_redacted_response,
    restore_secrets,
)
from relay._replay.schedule import ResponseSchedule
from relay._runs.run import Run
from relay._scopes.interception import OPTIONAL_QUERY, QUERY, UNRECORDED, Interception
from relay._spans.span import Span
from relay._values.snapshot import take_snapshot
lazy from relay._replay.results import rebuild_exception, rebuild_function_result
lazy from relay._replay.tools import ToolMatcher

_UNRECORDED_CAUSE = (
    "Relay does not record the content of this request, and a replay does not send it; make it in "
    "a function that is decorated with relay.llm, or with relay.tool under tools=True"
)


class Matcher:
    """Returns each recorded response once, to a call with a matching request."""

    def __init__(
        self,
        runs: Iterable[Run],
        miss_log: MissLog,
        claims: Claims,
        *,
        tools: bool,
        is_live_on_miss: bool,
        is_live_on_tool_miss: bool = False,
        ignore: Iterable[str | re.Pattern[str]],
    ) -> None:
        runs = list(runs)
        self._calls = RecordedCalls(runs, ignore)
        self._queries = RecordedQueries(runs, self._calls.build_query_key)
        self._schedule = ResponseSchedule(runs)
        self._miss_log = miss_log
        self._claims = claims
        self._tools = (
            ToolMatcher(self._calls, miss_log, claims, is_live_on_miss=is_live_on_tool_miss)
            if tools
            else None
        )
        self._is_live_on_miss = is_live_on_miss
        #: The model whose text was replayed with a redaction marker, which a tool must not get.
        self._redacted_model: str | None = None

    def answer_call(self, interception: Interception) -> None:
        call = interception.call
        if call.category == UNRECORDED:
            return self._report_miss(call.name, _UNRECORDED_CAUSE)
        if call.category == "tool":
            return self._answer_tool_call(interception)
        if call.category in (QUERY, OPTIONAL_QUERY):
            with self._calls.lock:
                response = self._queries.find_response(call.name, call.input)
            if response:
                call.answer(response)
            elif call.category == QUERY:
                self._report_miss(call.name, "no request with the same body was recorded")
        if call.category in ("llm", "embedder"):
            self.answer_model_call(interception)
        return None

    def answer_model_call(self, interception: Interception) -> Span | None:
        """Return the recorded call that supplied the answer, if any did."""
        call = interception.call
        with self._calls.lock:
            while True:
                match = self._calls.find_match(interception)
                if not (match and match.unused_spans):
                    if self._is_live_on_miss:
                        return None
                    if is_warm_up(call.input) and interception.is_http:
                        interception.metadata[INTERCEPTED] = "replayed"
                        call.answer(self._calls.create_warm_up_response(call.input))
                        return None
                    self._report_miss(call.name, self._calls.explain_miss(interception))
                    return None
                span = next(iter(match.unused_spans))
                has_inner_http_call = HOST in span.metadata or RETURNED in span.metadata
                if has_inner_http_call and not interception.is_http:
                    # Run the function and answer its HTTP call, so that it gets the SDK's objects.
                    return None
                del match.unused_spans[span]
                self._schedule.add_request(span)
                if self._claims.claim_call(span.uuid):
                    break
            if span.is_withheld or is_content_removed(span):
                self._report_miss(call.name, "it was recorded without its content")
                return None
            if interception.is_http and "is_truncated" in (span.wire_record or ()):
                self._report_miss(call.name, "its stream's events were too large to record")
                return None
            if call.category == "embedder" and has_omitted_vectors(span.output):
                self._report_miss(call.name, "record it with relay.configure(vectors=True)")
                return None
            span = restore_secrets(span, match.live_key, match.build_key)
            span = self._calls.translate_ids(span, call.input)
            if call.category == "llm" and has_redacted_response(span):
                if action := find_redacted_action(span):
                    self._report_miss(call.name, explain_redaction(action))
                    return None
                self._redacted_model = call.name
            interception.metadata[INTERCEPTED] = "replayed"
            self._calls.apply_argument_changes(span, match)
        if interception.is_http:
            call.answer(rebuild_http_result(span))
        elif span.has_failed:
            interception.error = rebuild_exception(span)
        else:
            call.answer(rebuild_function_result(span, interception.function))
        return span

    def has_http_response(self, interception: Interception) -> bool:
        with self._calls.lock:
            match = self._calls.find_match(interception)
            return bool(match and any(HOST in span.metadata for span in match.unused_spans))

    def _answer_tool_call(self, interception: Interception) -> None:
        if self._tools:
            self._tools.answer_call(interception)
        if self._redacted_model and not (interception.is_answered or interception.error):
            call = interception.call  # Its input includes the arguments that are not recorded.
            if REDACTED_BYTES in take_snapshot(call.input):
                cause = explain_redaction(f"the response of {self._redacted_model}")
                raise self._miss_log.record_miss(f"the tool {call.name} was not run: {cause}")

    def _report_miss(self, name: str, cause: str) -> None:
        if not self._is_live_on_miss:
            raise self._miss_log.record_miss(f"no answer for the call to {name}: {cause}")
