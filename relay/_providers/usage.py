"""Reads token counts in OpenAI's two formats, in Anthropic's, and in compatible formats."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import attrs

from relay._atof.constants import Json
from relay._providers.messages import Usage
from relay._providers.parts import parse_count, sum_counts
from relay._util.dicts import ensure_dict, get_nonempty_string, list_dicts, omit_nulls

# Anthropic bills these iterations of a call, but excludes them from its totals.
_EXTRA_ITERATION_TYPES = ("compaction", "advisor_message")


def read_usage(usage: Json, service_tier: object = None, tool_names: Iterable[str] = ()) -> Usage:
    """Decode `usage`. `tool_names` has an item for each use of a hosted tool that has a fee."""
    decoded = _read_counts(usage)
    search_count = ensure_dict(usage.get("server_tool_use")).get("web_search_requests")
    if (tool_counts := usage.get("billed_tools")) or search_count or tool_names:
        decoded.billed_tools = read_tool_counts(
            tool_counts or {"web_search": search_count, **Counter(tool_names)}
        )
    decoded.reported = ensure_dict(usage.get("reported")) or usage
    decoded.service_tier = get_nonempty_string(service_tier or usage.get("service_tier"))
    if "iterations" in usage:
        for _, iteration_usage in read_extra_iterations(usage):
            for name in ("prompt", "completion", "cached", "cache_write", "long_cache_write"):
                key = f"{name}_tokens"
                setattr(
                    decoded, key, sum_counts(getattr(decoded, key), getattr(iteration_usage, key))
                )
    return decoded


def read_tool_counts(counts: object) -> dict[str, int] | None:
    """Return the valid, non-zero items of `counts`, as a value for `Usage.billed_tools`."""
    items = ensure_dict(counts).items()
    return {name: count for name, value in items if (count := parse_count(value))} or None


def read_extra_iterations(usage: Json) -> list[tuple[str | None, Usage]]:
    """Return the model, if named, and the counts of each step that is billed separately."""
    return [
        (get_nonempty_string(step.get("model")), read_usage(step))
        for step in list_dicts(usage.get("iterations"))
        if step.get("type") in _EXTRA_ITERATION_TYPES
    ]


def serialize_usage(usage: Usage) -> Json:
    """Return `usage` as JSON, in a form that `read_usage` can read back."""
    return omit_nulls(attrs.asdict(usage, recurse=False))


def has_token_counts(usage: Usage | None) -> bool:
    return usage is not None and (usage.prompt_tokens, usage.completion_tokens) != (None, None)


def _read_counts(usage: Json) -> Usage:
    get = usage.get
    input_details = ensure_dict(
        get("prompt_tokens_details") or get("input_tokens_details") or get("input_token_details")
    )
    output_details = ensure_dict(
        get("completion_tokens_details")
        or get("output_tokens_details")
        or get("output_token_details")
    )
    prompt = get("prompt_tokens")
    cache_read = input_details.get(
        "cached_tokens", input_details.get("cache_read", get("cache_read_tokens"))
    )
    cache_write = input_details.get(
        "cache_write_tokens", input_details.get("cache_creation", get("cache_write_tokens"))
    )
    long_cache_write = get("long_cache_write_tokens")
    if cache_read is None:
        cache_read = get("cached_tokens", get("prompt_cache_hit_tokens"))
    if "cache_read_input_tokens" in usage or "cache_creation_input_tokens" in usage:
        # Only Anthropic excludes cached tokens from its input count.
        cache_read, cache_write = get("cache_read_input_tokens"), get("cache_creation_input_tokens")
        long_cache_write = ensure_dict(get("cache_creation")).get("ephemeral_1h_input_tokens")
        if prompt is None:
            prompt = sum_counts(get("input_tokens"), cache_read, cache_write)
    elif get("uncached_input_tokens") is not None:
        prompt = sum_counts(usage["uncached_input_tokens"], cache_read, cache_write)
    prompt = parse_count(get("input_tokens") if prompt is None else prompt)
    completion = parse_count(get("completion_tokens", get("output_tokens")))
    reasoning = get("reasoning_tokens")
    if output_details:
        names = ("reasoning_tokens", "reasoning", "thinking_tokens")
        reasoning = next(
            (output_details[name] for name in names if name in output_details), reasoning
        )
    if parse_count(reasoning) and parse_count(get("total_tokens")) == sum_counts(
        prompt, completion, reasoning
    ):
        completion = sum_counts(completion, reasoning)  # xAI's completion count excludes reasoning.
    return Usage(
        prompt,
        completion,
        parse_count(cache_read),
        parse_count(cache_write),
        parse_count(reasoning),
        _read_cost(usage),
        parse_count(long_cache_write),
    )


def _read_cost(usage: Json) -> float | None:
    cost: Any = usage.get("cost", usage.get("cost_usd"))
    if type(cost) is dict:  # Perplexity itemizes its cost, which includes its search fees.
        cost = cost.get("total_cost")
    if type(cost) not in (float, int):
        return None
    if usage.get("is_byok"):  # With bring-your-own-key, OpenRouter's `cost` is only its fee.
        upstream: float = ensure_dict(usage.get("cost_details")).get("upstream_inference_cost", "")
        return float(cost + upstream) if type(upstream) in (float, int) else None
    return float(cost)
