"""Infers from the messages alone which model call continues which."""

from relay._providers.messages import Message, Request
from relay._providers.responses import list_added_tools
from relay._spans.compaction import is_quoted, is_summarized
from relay._spans.dialects import CallOrigin, Purpose, read_call_origin
from relay._spans.inlined_calls import match_inlined_calls
from relay._spans.request_items import (
    ContextReader,
    RequestItem,
    extract_text,
    find_answer_end,
    join_contents,
)
from relay._spans.span import Span
from relay._spans.turn import Turn
from relay._util.dicts import ensure_dict

# When many calls have an identical request, only this many of the latest are considered.
_MAX_CANDIDATES = 64
# The most calls between a conversation and its compacted form: drafts, and a routing call.
_MAX_SUMMARY_CALLS = 4
_EMPTY_ANSWER = Message("assistant")


def link_turns(spans: list[Span]) -> dict[Turn, Turn | None]:
    """Create a turn for each of one agent's model calls, and link each to its parent.

    Returns the turns in order, each with its successor: the child that continues the conversation.
    Any other child starts a new conversation. A turn does not reference its successor, because that
    cycle would leave every run for the garbage collector to free.
    """
    reader = ContextReader()
    turns_by_id: dict[tuple[str, str], Turn] = {}
    # Calls with different declared origins are never in one conversation.
    linkers: dict[tuple[str | None, Purpose | None], _TurnLinker] = {}
    compacted_agents: set[str | None] = set()
    successors: dict[Turn, Turn | None] = {}
    for span in spans:
        origin = read_call_origin(span)
        if (key := (origin.agent_id, origin.purpose)) not in linkers:
            linkers[key] = _TurnLinker(reader, turns_by_id)
        is_summary_pending = not origin.purpose and origin.agent_id in compacted_agents
        turn = linkers[key].add_turn(span, origin, is_summary_pending=is_summary_pending)
        successors[turn] = None
        if turn.is_compacted:
            compacted_agents.discard(origin.agent_id)
        elif turn.is_summary and span.status == "completed":
            compacted_agents.add(origin.agent_id)
    # The successor is the child whose conversation lasts longest, preferring those with the same
    # instructions and tools.
    ranks: dict[Turn, tuple[bool, int]] = {}
    for turn, successor in reversed(successors.items()):
        if parent := turn.parent:
            last_order = ranks[successor][1] if successor else turn.span.start_order
            ranks[turn] = turn.items is None or turn.has_same_setup(parent), last_order
            if not (best_child := successors[parent]) or ranks[turn] > ranks[best_child]:
                successors[parent] = turn
    for turn, successor in successors.items():
        if successor and successor.link == "rewrites" and not successor.has_replaced_calls:
            linkers[turn.origin.agent_id, turn.origin.purpose].mark_summaries(turn, successor)
    return successors


class _TurnLinker:
    def __init__(self, reader: ContextReader, turns_by_id: dict[tuple[str, str], Turn]) -> None:
        self._reader = reader
        self._turns: list[Turn] = []
        self._turn_indexes: dict[Turn, int] = {}
        self._by_request: dict[tuple[int, RequestItem | None], list[Turn]] = {}
        self._by_id = turns_by_id
        #: For each turn that the provider paused, the turn that generated the rest of its answer.
        self._resumed_by: dict[Turn, Turn] = {}
        # Built lazily, when a request continues no earlier one, which is rare.
        self._by_answer: dict[RequestItem, tuple[Turn, int]] = {}
        self._indexed_turn_count = 0

    def add_turn(self, span: Span, origin: CallOrigin, *, is_summary_pending: bool) -> Turn:
        response, request = span.response, span.request
        choices = [response.message, *response.alternatives] if response else [_EMPTY_ANSWER]
        turn = Turn(span, choices, origin, is_summary=origin.purpose == "compaction")
        previous = self._turns[-1] if self._turns else None
        if request:
            self._read_request(turn, request, previous)
        elif previous:
            turn.parent, turn.link = previous, "follows"
        if is_summary_pending and previous and turn.link not in ("continues", "follows"):
            turn.parent, turn.link, turn.is_compacted = turn.parent or previous, "rewrites", True
        if turn.link == "continues" and turn.parent and _is_paused(turn.parent):
            self._resumed_by[turn.parent] = turn
        if response and response.id:
            self._by_id["response", response.id] = turn
        self._turn_indexes[turn] = len(self._turns)
        self._turns.append(turn)
        return turn

    def mark_summaries(self, before: Turn, after: Turn) -> None:
        """Mark as summaries the turns between `before` and `after` whose answers `after` quotes."""
        candidates = self._turns[self._turn_indexes[before] + 1 : self._turn_indexes[after]]
        candidates = candidates[-_MAX_CANDIDATES:]
        for summary in [turn for turn in candidates if is_quoted(turn, after)]:
            summary.is_summary = True
            if summary.instructions and summary.instructions != after.instructions:
                for draft in candidates:  # A summariser may revise its answer in a second call.
                    draft.is_summary |= draft.has_same_setup(summary)

    def _read_request(self, turn: Turn, request: Request, previous: Turn | None) -> None:
        system_contents, items = self._reader.read_request(request)
        by_response = self._by_id.get(("response", request.previous_id or ""))
        referenced = by_response or self._by_id.get(("conversation", request.conversation_id or ""))
        if referenced:
            # The server stores the history, and the request has only the new items.
            history = list(referenced.items or ())
            if referenced.span.status == "completed":
                history += self._reader.iter_items(referenced.choices[0])
            if referenced in self._turn_indexes:
                turn.parent, turn.link, turn.first_new_index = referenced, "continues", len(history)
            if history:
                for content in system_contents:
                    history += self._reader.iter_items(Message("system", content))
                system_contents = []
            system_contents = [*referenced.system_contents, *system_contents]
            items = history + items
            turn.stored_tools = referenced.stored_tools
        turn.tools = [*turn.stored_tools, *request.tools] if turn.stored_tools else request.tools
        if added_tools := list_added_tools(ensure_dict(turn.span.input)):
            turn.stored_tools = [*turn.stored_tools, *added_tools]
        turn.system_contents, turn.items = system_contents, items
        instructions = [request.system, *system_contents] if request.system else system_contents
        turn.instructions = join_contents(instructions)
        if referenced and "thread" in ensure_dict(turn.span.input):
            # Anthropic's server also stores the system prompt and the tools.
            turn.instructions = turn.instructions if request.system else referenced.instructions
            turn.tools = turn.tools or referenced.tools
        if previous and not turn.parent and turn.origin.purpose != "warm-up":
            self._find_parent(turn, items, previous)
        items = turn.items
        if len(items) > turn.first_new_index and items[-1].role == "assistant":
            turn.prefill, turn.items = items[-1].content, (items := items[:-1])
        self._by_request.setdefault((len(items), items[-1] if items else None), []).append(turn)
        if request.conversation_id:
            self._by_id["conversation", request.conversation_id] = turn

    def _find_parent(self, turn: Turn, items: list[RequestItem], previous: Turn) -> None:
        if self._link_as_continuation(turn, items):
            # If the request has a further answer, a later call may have returned it as tool calls.
            if any(item.role == "assistant" for item in items[turn.first_new_index :]):
                self._link_as_inlined_calls(turn, items)
            last_recorded = previous
            while last_recorded.items is None and last_recorded.parent:
                last_recorded = last_recorded.parent
            if last_recorded is turn.parent and last_recorded is not previous:
                turn.parent, turn.parent_choice_index = previous, None
        elif (
            self._link_as_inlined_calls(turn, items)
            or self._link_as_replaced_calls(turn, items)
            or self._link_as_rewrite(turn, items)
        ):
            pass
        elif _may_be_trimmed(turn, items, previous):
            turn.parent, turn.link = previous, "follows"

    def _link_as_continuation(self, turn: Turn, items: list[RequestItem]) -> bool:
        """Link `turn` to the longest earlier request that, with its answer, is its prefix."""
        for length in range(len(items), -1, -1):
            candidates = self._by_request.get((length, items[length - 1] if length else None))
            if not candidates:
                continue
            prefix, unanswered = items[:length], None
            for earlier in reversed(candidates[-_MAX_CANDIDATES:]):
                if earlier.items != prefix:
                    continue
                if earlier in self._resumed_by and self._link_as_merged(turn, earlier):
                    return True
                for choice_index, answer in enumerate(earlier.choices):
                    end = find_answer_end(items, length, answer, earlier.prefill)
                    if end is not None and end > length and earlier.span.status == "completed":
                        turn.parent, turn.link = earlier, "continues"
                        turn.first_new_index, turn.parent_choice_index = end, choice_index
                        return True
                    has_no_answer = end == length or earlier.span.status != "completed"
                    if has_no_answer and earlier.span.end_order < turn.span.start_order:
                        unanswered = unanswered or earlier
            if unanswered and (length or turn.instructions == unanswered.instructions):
                turn.parent, turn.link, turn.first_new_index = unanswered, "continues", length
                return True
        return False

    def _link_as_merged(self, turn: Turn, paused_turn: Turn) -> bool:
        """Link `turn` to the last part of a paused answer, if it has all parts in one message."""
        turns = [paused_turn]
        while resumed_turn := self._resumed_by.get(turns[-1]):
            turns.append(resumed_turn)
        answer = Message(
            "assistant",
            "".join(extract_text(part.answer.content) for part in turns),
            tool_calls=[call for part in turns for call in part.answer.tool_calls],
        )
        end = find_answer_end(turn.items or [], len(paused_turn.items or ()), answer, None)
        if end is None or turns[-1].span.status != "completed":
            return False
        turn.parent, turn.link, turn.first_new_index = turns[-1], "continues", end
        return True

    def _link_as_inlined_calls(self, turn: Turn, items: list[RequestItem]) -> bool:
        """Link `turn` to the call whose tool calls this request has converted to text."""
        for earlier in reversed(self._turns[-_MAX_CANDIDATES:]):
            if (
                earlier.instructions == turn.instructions
                and (match := match_inlined_calls(earlier.items or [], earlier.answer, items))
                and match.end_index > turn.first_new_index
            ):
                turn.parent, turn.link, turn.parent_choice_index = earlier, "continues", None
                turn.first_new_index, turn.inlined_results, turn.merged_items = match
                return True
        return False

    def _link_as_replaced_calls(self, turn: Turn, items: list[RequestItem]) -> bool:
        """Link `turn` to the call whose tool calls this request has replaced by other text."""
        length = next((n for n in reversed(range(1, len(items))) if items[n].is_from_model), 0)
        if not length or items[length].call or items[length] in self._index_answers():
            return False
        candidates = self._by_request.get((length, items[length - 1]), [])
        for earlier in reversed(candidates[-_MAX_CANDIDATES:]):
            if (
                earlier.items == items[:length]
                and earlier.instructions == turn.instructions
                and earlier.answer.tool_calls
            ):
                turn.parent, turn.link, turn.first_new_index = earlier, "rewrites", length + 1
                turn.has_replaced_calls = True
                return True
        return False

    def _link_as_rewrite(self, turn: Turn, items: list[RequestItem]) -> bool:
        """Link `turn` to the last answer that it retains, or to the call before its summary."""
        for index in range(len(items) - 1, -1, -1):
            if items[index].is_from_model and (match := self._index_answers().get(items[index])):
                (turn.parent, turn.parent_choice_index), turn.link = match, "rewrites"
                turn.first_new_index = index + 1
                return True
        recent_turns = self._turns[-_MAX_SUMMARY_CALLS - 1 :]
        for index in reversed(range(len(recent_turns) - 1)):
            before, later_turns = recent_turns[index], recent_turns[index + 1 :]
            if turn.has_same_setup(before):
                if is_summarized(before, later_turns, turn):
                    turn.parent, turn.link = before, "rewrites"
                break
        return bool(turn.parent)

    def _index_answers(self) -> dict[RequestItem, tuple[Turn, int]]:
        for turn in self._turns[self._indexed_turn_count :]:
            for choice_index, answer in reversed(list(enumerate(turn.choices))):
                for item in self._reader.iter_items(answer):
                    self._by_answer[item] = turn, choice_index
        self._indexed_turn_count = len(self._turns)
        return self._by_answer


def _is_paused(turn: Turn) -> bool:
    response = turn.span.response
    return response is not None and response.finish_reason == "pause_turn"


def _may_be_trimmed(turn: Turn, items: list[RequestItem], previous: Turn) -> bool:
    """Whether `turn` could continue `previous`, with its history omitted by the producer."""
    return (
        turn.span.is_trimmed
        and turn.instructions == previous.instructions
        and previous.span.end_order < turn.span.start_order
        and sum(item.role == "user" for item in items) <= 1
    )
