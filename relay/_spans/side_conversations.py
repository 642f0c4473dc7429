"""Distinguishes an agent's main conversations from its side conversations."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator

import attrs

from relay._providers.messages import Content
from relay._spans.request_items import RequestItem, extract_text
from relay._spans.transcript import ToolInvocation
from relay._spans.turn import Turn
from relay._util.sequences import count_common_prefix

# Only this many of the latest concurrent conversations are considered as the parent of another.
_MAX_PARENT_CANDIDATES = 16
_MIN_QUOTE_LENGTH = 4
# Different instructions come from one template if they share this many first and last words.
_MIN_TEMPLATE_WORDS = 6


@attrs.define(eq=False)
class TurnChain:
    """A series of turns, each of which is the successor of the one before."""

    turns: list[Turn]
    #: For a side conversation: the chain that it interrupts, and the call that started it.
    parent: TurnChain | None = None
    call: ToolInvocation | None = None
    is_side: bool = False

    @property
    def start_order(self) -> int:
        return self.turns[0].span.start_order

    @property
    def end_order(self) -> int:
        return self.turns[-1].span.end_order

    def get_pending_calls(self, side: TurnChain) -> list[ToolInvocation]:
        """Return the tool calls whose results this chain was waiting for throughout `side`."""
        index = bisect_left(self.turns, side.start_order, key=lambda turn: turn.span.start_order)
        if 0 < index < len(self.turns) and self.turns[index].span.start_order > side.end_order:
            previous_turn = self.turns[index - 1]
            if previous_turn.span.end_order < side.start_order:
                return [
                    call for call in previous_turn.calls if _may_be_running(call, side.start_order)
                ]
        return []


def _may_be_running(call: ToolInvocation, order: int) -> bool:
    """Whether `call` may have been running at `order`. True if no scope recorded its times."""
    return not call.attempts or any(
        tool.start_order < order and (tool.is_open or order < tool.end_order)
        for tool in call.attempts
    )


def build_chains(successors: dict[Turn, Turn | None]) -> list[TurnChain]:
    """Join turns into chains, and mark the side conversations. The others are in start order."""
    chains = []
    for turn in successors:
        if not (turn.parent and successors[turn.parent] is turn):
            chains.append(TurnChain(turns := [turn]))
            while successor := successors[turns[-1]]:
                turns.append(successor)
    conversations = _mark_auxiliary_chains(chains)
    # The first turn of each side conversation so far, and that of the chain that it interrupted.
    precedents: list[tuple[Turn, Turn]] = []
    for overlapping in list(_group_overlapping(conversations)):
        if len(overlapping) == 1:
            overlapping[0].is_side = _has_precedent(overlapping[0].turns[0], precedents)
        elif overlapping and (main := _mark_side_conversations(overlapping)):
            precedents += [(side.turns[0], main.turns[0]) for side in overlapping if side.is_side]
            # A judge that is sent the agent's history appears to continue the agent's last turn.
            *_, previous_turn, last_turn = main.turns
            forks = [(side_turn, previous_turn) for side_turn, _ in precedents if side_turn.parent]
            if _repeats_fork_prompt(main, forks) or (
                not last_turn.has_same_setup(previous_turn) and _has_precedent(last_turn, forks)
            ):
                chains.append(TurnChain([main.turns.pop()], is_side=True))
    return chains


def _mark_auxiliary_chains(chains: list[TurnChain]) -> list[TurnChain]:
    """Mark the chains that only serve a conversation, such as routing calls. Returns the others."""
    for index, chain in enumerate(chains):
        if chain.turns[0].origin.purpose:
            chain.is_side = True
        elif len(chain.turns) == 1 and not chain.turns[0].tools:
            following = chains[index + 1 : index + _MAX_PARENT_CANDIDATES]
            preceding = chains[max(index - _MAX_PARENT_CANDIDATES, 0) : index][::-1]
            served = (other for other in following + preceding if _is_about_prompt(chain, other))
            chain.parent = next(served, None)
            chain.is_side = chain.parent is not None
    return [chain for chain in chains if not chain.is_side]


def _is_about_prompt(chain: TurnChain, other: TurnChain) -> bool:
    """Whether the one call of `chain` classifies, routes or titles the first prompt of `other`.

    Such a call has that prompt but other instructions and no tools. Neither conversation is sent
    the other's answer, as it would be in a pipeline.
    """
    turn, first_turn = chain.turns[0], other.turns[0]
    if not (first_turn.tools and turn.items) or first_turn.origin.purpose:
        return False
    if turn.parent or turn.is_summary or turn.instructions in (None, first_turn.instructions):
        return False
    text, other_text = get_prompt(turn), get_prompt(first_turn)
    # A client may put its own context before the prompt, in the same message.
    prompt = other_text.rpartition("\n")[2]
    if len(prompt) < _MIN_QUOTE_LENGTH or prompt not in text:
        return False
    if chain.start_order < other.start_order:
        answer, later_text, earlier_text = turn.answer, other_text, text
    else:
        answer, later_text, earlier_text = other.turns[-1].answer, text, other_text
    answer_text = extract_text(answer.content).strip()
    return answer_text in earlier_text or answer_text not in later_text


def get_prompt(turn: Turn) -> str:
    """Return the text of the user messages after the model's last message in `turn`."""
    items = itertools.takewhile(lambda item: not item.is_from_model, reversed(turn.items or ()))
    texts = [extract_text(item.content).strip() for item in items if item.role == "user"]
    return "\n".join(reversed(texts))


def _repeats_fork_prompt(main: TurnChain, forks: list[tuple[Turn, Turn]]) -> bool:
    """Whether the last turn of `main` adds a prompt that only side conversations added before."""
    prompt = _get_new_items(main.turns[-1])
    return (
        bool(prompt)
        and any(_get_new_items(side_turn) == prompt for side_turn, _ in forks)
        and all(_get_new_items(turn) != prompt for turn in main.turns[:-1])
    )


def _get_new_items(turn: Turn) -> list[RequestItem]:
    return (turn.items or [])[turn.first_new_index :]


def _has_precedent(turn: Turn, precedents: list[tuple[Turn, Turn]]) -> bool:
    """Whether `turn` is more similar to an earlier side conversation than to the main one."""
    for side_turn, main_turn in precedents[-_MAX_PARENT_CANDIDATES:]:
        request, side_request = turn.span.request, side_turn.span.request
        if not (request and side_request and request.tools == side_request.tools):
            continue
        similarity = _compute_similarity(turn, side_turn)
        has_same_template = turn.instructions == side_turn.instructions or (
            _count_shared_words(turn.instructions, side_turn.instructions) >= _MIN_TEMPLATE_WORDS
        )
        if has_same_template and similarity > _compute_similarity(turn, main_turn):
            return True
    return False


def _compute_similarity(turn: Turn, other: Turn) -> tuple[int, int, bool]:
    """Compare the instructions, then the first messages, then the models. Greater is closer."""
    prompts = [member.items[0].content if member.items else None for member in (turn, other)]
    return (
        _count_shared_words(turn.instructions, other.instructions),
        _count_shared_words(*prompts),
        turn.span.requested_model == other.span.requested_model,
    )


def _count_shared_words(first: Content | None, second: Content | None) -> int:
    """Return the length in words of the common prefix plus that of the common suffix."""
    left, right = extract_text(first).split(), extract_text(second).split()
    return count_common_prefix(left, right) + count_common_prefix(left[::-1], right[::-1])


def _group_overlapping(chains: list[TurnChain]) -> Iterator[list[TurnChain]]:
    """Split `chains` into groups that overlap in time."""
    cluster: list[TurnChain] = []
    end = 0
    for chain in chains:
        if cluster and chain.start_order > end:
            yield cluster
            cluster = []
        cluster.append(chain)
        end = max(end, chain.end_order)
    yield cluster


def _mark_side_conversations(chains: list[TurnChain]) -> TurnChain | None:
    """Mark the overlapping `chains` as side conversations, except the main one, which is returned.

    If every chain is a single call, none is the main one.
    """
    first = chains[0]
    is_enclosing = len(first.turns) > 1 and first.end_order > chains[-1].start_order
    main = first if is_enclosing else max(chains, key=lambda chain: len(chain.turns))
    candidates: list[TurnChain] = []
    for chain in chains:
        if chain is main and len(chain.turns) > 1:
            continue
        chain.is_side = True
        candidates = [
            parent
            for parent in candidates[-_MAX_PARENT_CANDIDATES:]
            if parent.end_order > chain.start_order
        ]
        if not chain.turns[-1].is_summary:
            _find_starting_call(chain, [main, *candidates])
        candidates.append(chain)
    return None if main.is_side else main


def _find_starting_call(side: TurnChain, candidates: list[TurnChain]) -> None:
    """Set the chain and the call that started `side`. `candidates` are ordered outermost first."""
    pending = [(chain, calls) for chain in candidates if (calls := chain.get_pending_calls(side))]
    evidence = [
        (_count_evidence(call, side), parent, call) for parent, calls in pending for call in calls
    ]
    best_score = max((score for score, _, _ in evidence), default=(0, 0))
    matches = [entry for entry in evidence if entry[0] == best_score]
    if any(best_score) and len(matches) == 1:
        _, side.parent, side.call = matches[0]
        return
    if not any(best_score) and (call := _find_background_call(side, candidates[0])):
        side.parent, side.call = candidates[0], call
        return
    if not pending:
        return
    # If a candidate awaited several calls at once, the later candidates are probably subagents of
    # those calls, and so are siblings of `side` rather than its parent.
    side.parent, calls = next((entry for entry in pending if len(entry[1]) > 1), pending[-1])
    side.call = calls[0] if len(calls) == 1 else None


def _find_background_call(side: TurnChain, main: TurnChain) -> ToolInvocation | None:
    """Return a recent call that returned at once, but that has the prompt of `side` as argument."""
    first_turn = side.turns[0]
    if first_turn.parent or not first_turn.items:
        return None
    prompt = extract_text(first_turn.items[-1].content).strip()
    end = bisect_left(main.turns, side.start_order, key=lambda turn: turn.span.start_order)
    for turn in reversed(main.turns[max(end - _MAX_PARENT_CANDIDATES, 0) : end]):
        for call in turn.calls:
            if prompt and measure_quoted_arguments(call, prompt) >= len(prompt):
                return call
    return None


def _count_evidence(call: ToolInvocation, side: TurnChain) -> tuple[int, int]:
    """Return the number of indications that `call` started `side`, and a tie-breaker."""
    first_turn = side.turns[0]
    prompt = "\n".join(extract_text(item.content) for item in (first_turn.items or ())[-2:])
    answer = extract_text(side.turns[-1].answer.content).strip()
    was_running = any(
        tool.start_order < side.start_order < tool.end_order for tool in call.attempts
    )
    quoted_length = measure_quoted_arguments(call, prompt)
    is_answer_in_result = (
        len(answer) >= _MIN_QUOTE_LENGTH
        and call.sent_result
        and answer in extract_text(call.sent_result.content)
    )
    return was_running + bool(quoted_length) + bool(is_answer_in_result), quoted_length


def measure_quoted_arguments(call: ToolInvocation, prompt: str) -> int:
    """Return the total length of the text arguments of `call` that occur in `prompt`."""
    values = call.arguments.values() if type(call.arguments) is dict else ()
    texts = [value.strip() for value in values if type(value) is str]
    return sum(len(text) for text in texts if len(text) >= _MIN_QUOTE_LENGTH and text in prompt)
