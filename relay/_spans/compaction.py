"""Recognizes the model calls that summarize a conversation's history."""

import re

from relay._spans.request_items import extract_text
from relay._spans.turn import Turn

_MIN_SUMMARY_LENGTH = 6
_search_summary_request = re.compile(r"(?i)summar(?:y|i[sz])|compact").search
_search_tagged_summary = re.compile(r"(?s)<summary>(.*)</summary>").search


def is_summarized(before: Turn, later_turns: list[Turn], turn: Turn) -> bool:
    """Whether one of `later_turns` summarized the history of `before` for the request of `turn`."""
    # A writer and a critic also quote each other's answers. Unlike an agent that is being
    # summarised, neither has a history.
    if not (before.link == "continues" or before.answer.tool_calls):
        return False
    first = later_turns[0]
    if not first.parent:
        return len(later_turns) == 1 and is_quoted(first, turn)
    is_summariser = first.parent is before and _requests_summary(first)
    is_summariser |= not (first.tools or first.instructions == before.instructions)
    return is_summariser and any(
        later.has_same_setup(first) and is_quoted(later, turn) for later in later_turns
    )


def _requests_summary(turn: Turn) -> bool:
    """Whether the request of `turn` ends with a user message that mentions a summary."""
    if not turn.items or turn.items[-1].role != "user":
        return False
    return bool(_search_summary_request(extract_text(turn.items[-1].content)))


def is_quoted(turn: Turn, later: Turn) -> bool:
    """Whether the request of `later` contains the answer of `turn` outside assistant messages."""
    answer = extract_text(turn.answer.content)
    answer = (match[1] if (match := _search_tagged_summary(answer)) else answer).strip()
    contents = [item.content for item in later.items or () if not item.is_from_model]
    texts = map(extract_text, [later.instructions, *contents])
    return len(answer) >= _MIN_SUMMARY_LENGTH and any(answer in text for text in texts)
