"""Matches tool scopes, and the results in requests, to a model's tool calls."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from operator import attrgetter

from relay._providers.messages import ToolCall, ToolResult
from relay._providers.parts import parse_arguments
from relay._spans.span import Span
lazy from relay._spans.request_items import canonicalize_arguments
lazy from relay._spans.transcript import ToolInvocation

_MAX_TURNS_SEARCHED = 8
get_start_order = attrgetter("start_order")


class CallIdAllocator:
    """Assigns unique ids to tool calls, because a server may omit an id or reuse one."""

    def __init__(self) -> None:
        self._used_ids: set[str] = set()

    def create_invocation(
        self, tool_call: ToolCall, prefix: str, start_order: int, order: int
    ) -> ToolInvocation:
        call_id = tool_call.id or f"{prefix}:{len(self._used_ids)}"
        if call_id in self._used_ids:
            call_id = f"{call_id}#{len(self._used_ids)}"
        self._used_ids.add(call_id)
        arguments = tool_call.arguments
        if type(arguments) is str and type(parsed := parse_arguments(arguments)) is not str:
            arguments = parsed
        return ToolInvocation(call_id, tool_call.name, arguments, tool_call.id, start_order, order)


def attach_results(
    calls: Sequence[ToolInvocation], results: Sequence[ToolResult], order: int
) -> list[ToolInvocation]:
    """Attach to `calls` their results from the request whose sort key is `order`.

    Returns a synthetic call for each result that matches none of them.
    """
    pending: dict[str | None, list[ToolInvocation]] = {}
    for call in reversed(calls) if results else ():
        for key in {call.provider_id, call.name, None}:
            pending.setdefault(key, []).append(call)
    unmatched = []
    for index, result in enumerate(results):
        # Match by id, or else by name. Results with neither go to the calls in order.
        candidates = (result.call_id and pending.get(result.call_id)) or pending.get(
            result.name, []
        )
        while candidates and candidates[-1].sent_result:
            candidates.pop()
        has_other_id = (
            candidates
            and result.call_id
            and candidates[-1].provider_id not in (None, result.call_id)
        )
        if candidates and not has_other_id:
            call = candidates.pop()
        else:
            call = ToolInvocation("", result.name or "", provider_id=result.call_id, order=order)
            unmatched.append(call)
        call.sent_result, call.sent_position = result, (order, index)
    return unmatched


def has_same_arguments(call: ToolInvocation | ToolCall, tool: Span) -> bool:
    """Whether the tool scope has the name and the arguments of `call`."""
    return call.name == tool.name and canonicalize_arguments(
        call.arguments
    ) == canonicalize_arguments(tool.input)


def _is_retried_by(call: ToolInvocation, tool: Span) -> bool:
    last = call.attempts[-1]
    return last.status in ("error", "cancelled", "paused") and last.end_order < tool.start_order


def match_by_id(
    calls: Iterable[ToolInvocation], tools: list[Span], *, same_name: bool = False
) -> list[Span]:
    """Add each tool scope to the attempts of the call with its id. Returns the unmatched tools."""
    by_id: dict[str | None, list[ToolInvocation]] = {}
    for call in sorted(calls, key=get_start_order):
        if call.provider_id:
            by_id.setdefault(call.provider_id, []).append(call)
    unmatched = []
    for tool in tools:
        candidates = by_id.get(tool.call_id, ())
        if len(candidates) > 1:
            # Some servers use one id on every turn.
            count = bisect_left(candidates, tool.start_order, key=get_start_order)
            recent = candidates[max(count - _MAX_TURNS_SEARCHED, 0) : count][::-1]
            candidates = sorted(recent, key=lambda call: not has_same_arguments(call, tool))
        for call in candidates:
            is_available = not call.attempts or _is_retried_by(call, tool)
            if is_available and (not same_name or call.name == tool.name):
                call.attempts.append(tool)
                break
        else:
            unmatched.append(tool)
    return unmatched


class TurnIndex:
    """The tool calls of each model turn, indexed by when the turn began and ended."""

    def __init__(self, turns: list[list[ToolInvocation]]) -> None:
        self.calls = turns
        self._end_orders = [calls[0].order for calls in turns]
        self._start_orders = sorted(
            (calls[0].start_order, index) for index, calls in enumerate(turns)
        )

    def find_last_ended(self, order: int) -> int:
        """Return the index of the last turn that had ended by `order`, or -1."""
        return bisect_left(self._end_orders, order) - 1

    def find_streaming(self, order: int) -> int:
        """Return the index of the turn that was still being streamed at `order`, or -1."""
        count = bisect_left(self._start_orders, (order, 0))
        index = self._start_orders[count - 1][1] if count else -1
        return index if count and self._end_orders[index] > order else -1


def match_by_name(turns: TurnIndex, tools: list[Span]) -> list[Span]:
    """Match each tool scope to a call of the latest turn. Returns the unmatched tools.

    Calls with the same name and arguments are matched first, and then those with the same name.
    """
    for exact in (True, False):
        for find_turn in (turns.find_streaming, turns.find_last_ended):
            by_turn: dict[int, list[Span]] = defaultdict(list)
            for tool in tools:
                by_turn[find_turn(tool.start_order)].append(tool)
            tools = by_turn.pop(-1, [])
            for index, turn_tools in by_turn.items():
                tools += _match_within_turn(turns.calls[index], turn_tools, exact=exact)
            tools.sort(key=get_start_order)
    return tools


def _match_within_turn(
    calls: list[ToolInvocation], tools: list[Span], *, exact: bool
) -> list[Span]:
    queues: dict[tuple[str, bytes, bool], deque[ToolInvocation]] = defaultdict(deque)
    for call in calls:
        if not call.attempts:
            key = call.name, canonicalize_arguments(call.arguments) if exact else b""
            queues[*key, False].append(call)
            if call.provider_id is None:
                queues[*key, True].append(call)
    unmatched = []
    matched_calls: dict[tuple[str, bytes], ToolInvocation] = {}
    for tool in tools:
        arguments = canonicalize_arguments(tool.input)
        # An id that matched nothing may only claim a call that had none.
        queue = queues[tool.name, arguments if exact else b"", bool(tool.call_id)]
        while queue and queue[0].attempts:
            queue.popleft()
        earlier = matched_calls.get((tool.name, arguments))
        if earlier and _is_retried_by(earlier, tool) and not (exact and queue):
            earlier.attempts.append(tool)
        elif queue:
            matched_calls[tool.name, arguments] = queue[0]
            queue.popleft().attempts.append(tool)
        else:
            unmatched.append(tool)
    return unmatched
