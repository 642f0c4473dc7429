"""Answers the calls of decorated tools from recorded runs."""

import inspect
from collections.abc import AsyncIterator, Iterator
from typing import Any

lazy import anyio

from relay._atof.constants import INTERCEPTED, RETURNED
from relay._replay.claims import Claims
from relay._replay.http_results import compute_cancellation_timeout
from relay._replay.misses import LossyResultError, MissLog
from relay._replay.recorded_calls import RecordedCalls
from relay._replay.results import rebuild_exception
from relay._replay.tool_results import rebuild_tool_result
from relay._scopes.interception import Interception
from relay._spans.span import Span


class ToolMatcher:
    """Returns the results recorded for a call's arguments in order, and then repeats the last."""

    def __init__(
        self, calls: RecordedCalls, miss_log: MissLog, claims: Claims, *, is_live_on_miss: bool
    ) -> None:
        self._claims = claims
        self._calls = calls
        self._miss_log = miss_log
        self._is_live_on_miss = is_live_on_miss

    def answer_call(self, interception: Interception) -> None:
        name = interception.call.name
        with self._calls.lock:
            if not (match := self._calls.find_match(interception)):
                return self._report_miss(name, self._calls.explain_miss(interception))
            while match.unused_spans:
                span, _ = match.unused_spans.popitem(last=False)
                if self._claims.claim_call(span.uuid):
                    break
            else:
                span = match.last_span
        try:
            self._apply_outcome(span, interception)
        except LossyResultError as error:
            return self._report_miss(name, str(error))
        interception.metadata[INTERCEPTED] = "replayed"
        with self._calls.lock:
            self._calls.apply_argument_changes(span, match)
        return None

    def _apply_outcome(self, span: Span, interception: Interception) -> None:
        if span.is_withheld:
            raise LossyResultError("it was recorded without its content")
        function = interception.function
        result_type = _get_native_result_type(function) or span.metadata.get(RETURNED)
        if result_type in ("generator", "async_generator"):
            items = rebuild_tool_result(span, function)
            if type(items) is not list and items is not None:
                raise LossyResultError("its recorded result is not the items of a generator")
            yield_items = (
                self._yield_items if result_type == "generator" else self._yield_items_async
            )
            interception.call.answer(yield_items(span, items or []))
            return
        is_async = result_type == "coroutine" or inspect.iscoroutinefunction(function)
        if span.has_failed:
            interception.error = rebuild_exception(span)
        elif span.status == "completed" or span.output is not None:
            result = rebuild_tool_result(span, function)
            interception.call.answer(_return_async(result) if is_async else result)
        elif span.status == "cancelled" and is_async:
            interception.call.answer(self._wait_for_cancellation(span))
        else:
            raise LossyResultError(f"the recorded call was {span.status}, and has no result")

    def _yield_items(self, span: Span, items: list[Any]) -> Iterator[Any]:
        # Unlike ``yield from``, this accepts the values that the program sends.
        for item in items:  # noqa: UP028
            yield item
        self._end_generator(span, len(items))

    async def _yield_items_async(self, span: Span, items: list[Any]) -> AsyncIterator[Any]:
        for item in items:
            yield item
        if span.status == "cancelled":
            await self._wait_for_cancellation(span)
        self._end_generator(span, len(items))

    def _end_generator(self, span: Span, item_count: int) -> None:
        if span.has_failed:
            raise rebuild_exception(span)
        if span.status != "completed":
            raise self._miss_log.record_miss(
                f"no answer for item {item_count + 1} of {span.name}: the recorded generator was "
                f"{span.status} before it"
            )

    async def _wait_for_cancellation(self, span: Span) -> None:
        await anyio.sleep(timeout := compute_cancellation_timeout(span))
        raise self._miss_log.record_miss(
            f"no answer for the call to {span.name}: the recorded call was cancelled, but this one "
            f"was not cancelled within {timeout:g} seconds"
        )

    def _report_miss(self, name: str, cause: str) -> None:
        if not self._is_live_on_miss:
            raise self._miss_log.record_miss(
                f"no answer for the call to {name}: {cause}\nTo run the tool instead, pass "
                "on_tool_miss='live', or --live-on-tool-miss to relay run."
            )


def _get_native_result_type(function: Any) -> str | None:
    """Return the name of the generator type that `function` returns, if its code shows that."""
    for body in (function, type(function).__call__):
        if inspect.isgeneratorfunction(body):
            return "generator"
        if inspect.isasyncgenfunction(body):
            return "async_generator"
    return None


async def _return_async(result: Any) -> Any:
    return result
