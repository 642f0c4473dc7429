"""Writes model calls as steps, from which each call's request can be rebuilt exactly."""

import itertools
from collections.abc import Iterator, Sequence

from relay._providers.messages import Content
from relay._spans.request_items import RequestItem
from relay._spans.span import Span
from relay._spans.tool_matching import CallIdAllocator, attach_results
from relay._spans.transcript import Step
from relay._spans.turn import Turn

#: The sort key of the first instructions and of any earlier history, which precede every event of
#: the run.
INITIAL_ORDER = -2
# After a boundary the new context is copied as steps, up to the larger of two limits: a fixed
# number, and a number for each step since the last boundary. Beyond that, unchanged ranges are only
# referenced, so that frequent boundaries do not make the transcript grow quadratically.
_MIN_COPY_LIMIT = 64
_COPIES_PER_STEP = 8
_MIN_RETAINED_LENGTH = 4


class StepWriter:
    """Converts the model calls of one conversation to steps, writing only the new items of each."""

    def __init__(self, call_ids: CallIdAllocator) -> None:
        self.steps: list[Step] = []
        self._call_ids = call_ids
        self._last_turn: Turn | None = None
        self._last_recorded_turn: Turn | None = None
        self._instructions: Content | None = None
        self._sent_items: set[RequestItem] = set()
        self._order = 0
        self._steps_at_boundary = 0
        #: The items of each step that is in the context. None represents a recorded answer.
        self._context: list[list[RequestItem] | None] = []

    def add_turn(self, turn: Turn) -> None:
        span = turn.span
        self._order = max(self._order, span.start_order)
        if turn.items is not None:
            # A step can replace the instructions, but no step can remove them.
            has_lost_instructions = self._instructions and not turn.instructions
            is_child = turn.parent is self._last_turn
            if is_child and turn.link in ("continues", "follows") and not has_lost_instructions:
                new_items = [*turn.merged_items, *turn.items[turn.first_new_index :]]
                self._extend_context(turn, new_items)
            else:
                self._start_context(turn, turn.items)
            self._last_recorded_turn = turn
        self._order = max(self._order, span.end_order)
        answer = turn.answer
        step = Step(
            "answer", "agent", self._order, answer.content, span, turn.calls, answer.reasoning
        )
        step.prefill, step.choice, step.tools = turn.prefill, answer, turn.tools
        step.choice_index = turn.choice_index
        step.alternatives = [choice for choice in turn.choices if choice is not answer]
        self.steps.append(step)
        if span.status == "completed":
            self._context.append(None)
        self._last_turn = turn

    def _extend_context(self, turn: Turn, new_items: list[RequestItem]) -> None:
        """Write what a request adds to the context of the turn before it."""
        if turn.instructions and turn.instructions != self._instructions:
            self._write_instructions(turn, self._order)
        # The results of the last answer's calls are already attached to those calls.
        order, calls = turn.span.start_order, self._last_turn.calls if self._last_turn else ()
        attached_indexes = {
            call.sent_position[1]
            for call in calls
            if call.sent_position and call.sent_position[0] == order
        }
        result_indexes = itertools.count()
        new_items = [
            item
            for item in new_items
            if not (item.result and next(result_indexes) in attached_indexes)
        ]
        self._sent_items.update(new_items)
        for group in _group_items(new_items):
            self.steps.append(self._create_step(group, turn.span, self._order, is_new=True))
            self._context.append(group)

    def _start_context(self, turn: Turn, items: list[RequestItem]) -> None:
        """Write a request's full context, preceded by a boundary unless it is the first."""
        groups = list(_group_items(items))
        previous_turn = self._last_recorded_turn
        retained_ranges: dict[int, range] = {}
        if self._last_turn:
            copy_limit = _COPIES_PER_STEP * (len(self.steps) - self._steps_at_boundary)
            if previous_turn and len(groups) > max(_MIN_COPY_LIMIT, copy_limit):
                retained_ranges = _find_retained_ranges(self._context, groups)
            cause = _classify_boundary(turn, items, previous_turn, self._sent_items)
            self.steps.append(Step("boundary", "system", self._order, span=turn.span, cause=cause))
        history_order = self._order if self._last_turn else INITIAL_ORDER
        if turn.instructions:
            self._write_instructions(turn, history_order)
        self._instructions = turn.instructions
        # With no earlier request to compare with, everything up to the model's last message is
        # taken to be history.
        last_history_index = max(
            (index for index, group in enumerate(groups) if group[0].is_from_model), default=-1
        )
        index = 0
        while index < len(groups):
            group = groups[index]
            if retained_range := retained_ranges.get(index):
                self.steps.append(
                    Step(
                        "kept",
                        "system",
                        history_order,
                        is_copied=True,
                        retained_range=retained_range,
                    )
                )
                index += len(retained_range)
                continue
            is_new = (
                group[0] not in self._sent_items if previous_turn else index > last_history_index
            )
            is_new = is_new or (index == len(groups) - 1 and not turn.is_compacted)
            order = self._order if is_new and not group[0].is_from_model else history_order
            history_order = max(history_order, order)
            self.steps.append(self._create_step(group, turn.span, order, is_new=is_new))
            index += 1
        self._sent_items.update(items)
        self._steps_at_boundary = len(self.steps)
        self._context = list(groups)

    def _write_instructions(self, turn: Turn, order: int) -> None:
        is_copied = turn.instructions == self._instructions
        self._instructions = content = turn.instructions or ""
        self.steps.append(
            Step("instructions", "system", order, content, turn.span, is_copied=is_copied)
        )

    def _create_step(
        self, group: Sequence[RequestItem], span: Span, order: int, *, is_new: bool
    ) -> Step:
        first = group[0]
        if first.role in ("system", "user"):
            return Step("message", first.role, order, first.content, span, is_copied=not is_new)
        calls = [
            self._call_ids.create_invocation(item.call, "copied", order, order)
            for item in group
            if item.call
        ]
        results = [item.result for item in group if item.result]
        calls += attach_results(calls, results, order)
        if not first.is_from_model:
            return Step("message", "system", order, "", span, calls, is_copied=not is_new)
        content = next((item.content for item in group if item.role == "assistant"), "")
        return Step(
            "message", "agent", order, content, span, calls, first.reasoning, is_copied=True
        )


def _group_items(items: list[RequestItem]) -> Iterator[list[RequestItem]]:
    """Group items into steps: a message, or the model's text with its calls and their results."""
    group: list[RequestItem] = []
    call_count = result_count = 0
    for item in items:
        if item.result:
            # A result with no remaining call begins a step that has only such results.
            is_same_group = bool(group) and (
                result_count < call_count or group[0].result is not None
            )
        elif item.call:
            is_same_group = bool(group) and group[0].is_from_model and not result_count
        else:
            has_only_calls = all(member.call for member in group)
            is_same_group = bool(group) and item.role == "assistant" and has_only_calls
        if not is_same_group:
            if group:
                yield group
            group, call_count, result_count = [], 0, 0
        group.append(item)
        call_count += item.call is not None
        result_count += item.result is not None
    if group:
        yield group


def _find_retained_ranges(
    previous_context: list[list[RequestItem] | None], groups: list[list[RequestItem]]
) -> dict[int, range]:
    """Find long ranges of `groups` that were also in `previous_context`.

    Returns a dict from each range's start index in `groups` to its indexes in `previous_context`.
    """
    previous_indexes = {
        tuple(group): index for index, group in reversed(list(enumerate(previous_context))) if group
    }
    ranges: dict[int, range] = {}
    index = 0
    while index < len(groups):
        length, start = 0, previous_indexes.get(tuple(groups[index]), len(previous_context))
        while start + length < len(previous_context) and index + length < len(groups):
            if previous_context[start + length] != groups[index + length]:
                break
            length += 1
        if length >= _MIN_RETAINED_LENGTH:
            ranges[index] = range(start, start + length)
        index += max(length, 1)
    return ranges


def _classify_boundary(
    turn: Turn, items: list[RequestItem], previous_turn: Turn | None, sent_items: set[RequestItem]
) -> str:
    """Return the reason why `turn` does not continue the previous context."""
    if turn.link is None or not previous_turn:
        return "restart"
    if turn.is_compacted:
        return "compaction"
    if turn.has_replaced_calls:
        return "edit"
    if (response := previous_turn.span.response) and response.finish_reason == "compaction":
        return "compaction"
    history = items[: turn.first_new_index] or items
    if all(item in sent_items or item.is_from_model for item in history):
        return "pruning"
    return "compaction" if len(history) <= len(previous_turn.items or ()) else "edit"
