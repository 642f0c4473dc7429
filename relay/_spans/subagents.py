"""Finds the tool call that started each subagent that a client identified in its headers."""

from collections.abc import Iterator

from relay._providers.clients import find_client
from relay._spans.request_items import extract_text
from relay._spans.side_conversations import TurnChain, get_prompt, measure_quoted_arguments
from relay._spans.transcript import ToolInvocation
from relay._spans.turn import Turn

# A background subagent may make its first request this many of its parent's calls after its start.
_MAX_CANDIDATES = 256

type AgentTurns = dict[Turn, Turn | None]


def group_by_agent(successors: AgentTurns) -> dict[str | None, AgentTurns]:
    """Split `successors` by agent id, in order of first call. The main agent, None, is first."""
    agents: dict[str | None, AgentTurns] = {None: {}}
    for turn, successor in successors.items():
        agents.setdefault(turn.origin.agent_id, {})[turn] = successor
    return agents


def is_undeclared_subagent(chain: TurnChain) -> bool:
    """Whether a tool call started `chain`, which calls tools, in a client that sends no headers."""
    if not (chain.call and any(turn.calls for turn in chain.turns)):
        return False
    client = find_client(chain.turns[0].span.input)
    return client is not None and not client.identifying_header


def match_spawning_calls(
    agents: dict[str | None, AgentTurns],
) -> Iterator[tuple[str, str | None, ToolInvocation | None]]:
    """Yield each subagent's id, its parent's id, and the call that started it if that is known."""
    calls: dict[str | None, list[ToolInvocation]] = {}
    matched_calls: set[ToolInvocation] = set()
    for agent_id, turns in agents.items():
        if agent_id:
            first_turn = next(iter(turns))
            parent_id = (
                first_turn.origin.parent_id if first_turn.origin.parent_id in calls else None
            )
            # A client may run a tool while the rest of the response is still being streamed.
            start_order = first_turn.span.start_order
            candidates = [call for call in calls[parent_id] if call.start_order < start_order]
            task_turn = next((turn for turn in turns if not turn.origin.purpose), first_turn)
            call = _select_call(candidates[-_MAX_CANDIDATES:], task_turn, matched_calls)
            matched_calls.update(filter(None, [call]))
            yield agent_id, parent_id, call
        calls[agent_id] = [call for turn in turns for call in turn.calls]


def _select_call(
    calls: list[ToolInvocation], turn: Turn, matched_calls: set[ToolInvocation]
) -> ToolInvocation | None:
    """Select the call whose result names the subagent, or else whose arguments are its prompt."""
    results = {call: extract_text(call.sent_result.content) for call in calls if call.sent_result}
    agent_id, quoted_name = str(turn.origin.agent_id), f'"{turn.origin.agent_name}"'
    for call, result in results.items():
        if agent_id in result:
            return call
    # A name that is a path identifies one subagent, whereas any other is the name of a type.
    for call, result in results.items() if quoted_name.startswith('"/root/') else ():
        if quoted_name in result and call not in matched_calls:
            return call
    prompt = get_prompt(turn)
    ranks = {
        call: (length, call not in matched_calls, call.start_order)
        for call in calls
        if (length := measure_quoted_arguments(call, prompt))
    }
    if ranks:
        return max(ranks, key=ranks.__getitem__)
    order = turn.span.start_order
    pending_calls = [call for call in calls if call.sent_position and call.sent_position[0] > order]
    return pending_calls[0] if len(pending_calls) == 1 else None
