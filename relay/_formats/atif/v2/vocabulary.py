"""The names and values that both directions of the translation between v1.7 and v2.0 use."""

from relay._atof.constants import Json

#: The extension in which the format's own migration keeps what only v1 has, such as ``extra``.
V1_NAMESPACE = "com.harborframework.v1"
#: The key of a v1.7 ``extra`` that keeps the v2.0 fields for which v1.7 has no equivalent.
V2_FIELDS_KEY = "atif_v2"

#: The v2.0 ``status`` of a trajectory for each status of a span. The vocabulary is open.
TRAJECTORY_STATUSES = {
    "completed": "completed",
    "error": "failed",
    "cancelled": "cancelled",
    "paused": "paused",
    "incomplete": "running",
}
#: The status of a model call for each ``stop_reason`` that does not mean ``completed``.
CALL_STATUSES = {"errored": "error", "timed_out": "error", "cancelled": "cancelled"}
#: The ``error`` of an action that was cancelled.
CANCELLATION_ERROR = {"code": "cancelled"}
#: The keys of a step's ``extra`` that each ``stop_reason`` implies.
STOP_REASON_EXTRAS: dict[str | None, Json] = {
    "completed": {"finish_reason": "stop"},
    "tools": {"finish_reason": "tool_calls"},
    "max_tokens": {"finish_reason": "length"},
    "context_limit": {"finish_reason": "model_context_window_exceeded"},
    "refused": {"finish_reason": "content_filter", "is_refusal": True},
}
#: The values of ``compaction.trigger`` for which the v1.7 type is ``compaction``.
COMPACTION_TRIGGERS = ("limit", "manual", "agent", "subagent_handoff")

#: The v1.7 name of each v2.0 field of a step's metrics.
METRIC_FIELDS = {
    "input_tokens": "prompt_tokens",
    "output_tokens": "completion_tokens",
    "cache_read_tokens": "cached_tokens",
    "cost_usd": "cost_usd",
    "prompt_token_ids": "prompt_token_ids",
    "completion_token_ids": "completion_token_ids",
    "logprobs": "logprobs",
}
#: The same, for the fields that v1.7 has in ``metrics.extra``.
METRIC_EXTRAS = {
    "cache_write_tokens": "cache_creation_input_tokens",
    "reasoning_tokens": "reasoning_tokens",
    "cost_source": "cost_source",
}
#: The v1.7 name of each v2.0 field of the final metrics.
TOTAL_FIELDS = {
    "total_input_tokens": "total_prompt_tokens",
    "total_output_tokens": "total_completion_tokens",
    "total_cache_read_tokens": "total_cached_tokens",
    "total_cost_usd": "total_cost_usd",
}


def format_subagent_overlay(trajectory_ids: list[str]) -> Json:
    """Return the ``canonical`` field of an action that started the subagents `trajectory_ids`."""
    overlays = [{"type": "subagent", "subagent": {"trajectory_id": key}} for key in trajectory_ids]
    return overlays[0] if len(overlays) == 1 else {"type": "multi", "multi": {"actions": overlays}}
