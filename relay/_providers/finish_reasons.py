"""Classifies the finish reasons of all providers."""

from typing import Literal

from relay._providers.messages import Message, Response
from relay._util.dicts import ensure_dict

type EarlyStop = Literal["truncated", "refused"]

_TRUNCATION_REASONS = frozenset(
    "length max_tokens max_output_tokens model_length model_context_window_exceeded"
    " incomplete".split()
)
_REFUSAL_REASONS = frozenset(
    "refusal content_filter content_filtered guardrail_intervened safety recitation blocklist"
    " prohibited_content spii model_armor jailbreak image_safety image_recitation"
    " image_prohibited_content".split()
)


def get_choice_outcome(response: Response, choice: Message) -> tuple[str | None, bool]:
    """Return the finish reason of one choice of `response`, and whether it is a refusal."""
    if not any(choice is alternative for alternative in response.alternatives):
        return response.finish_reason, response.is_refusal
    # None would mean that the format has no finish reasons.
    return choice.finish_reason or (response.finish_reason and "unknown"), choice.is_refusal


def classify_early_stop(response: Response, request: object) -> EarlyStop | None:
    """Return why `response` is not a whole answer, or None if it ended normally."""
    if response.is_refusal:
        return "refused"
    default: EarlyStop | None = "truncated" if has_reached_limit(response, request) else None
    return classify_finish_reason(response.finish_reason) or default


def has_reached_limit(response: Response, request: object) -> bool:
    # llama.cpp's Responses API reports "completed" for a response that reached the limit.
    limit, usage = ensure_dict(request).get("max_output_tokens"), response.usage
    return type(limit) is int and usage is not None and usage.completion_tokens == limit


def normalize_finish_reason(finish_reason: object) -> str:
    # A framework may record an enum member as "FinishReason.MAX_TOKENS".
    return str(finish_reason).rpartition(".")[2].lower()


def classify_finish_reason(finish_reason: object) -> EarlyStop | None:
    reason = normalize_finish_reason(finish_reason)
    if reason in _REFUSAL_REASONS:
        return "refused"
    return "truncated" if reason in _TRUNCATION_REASONS else None
