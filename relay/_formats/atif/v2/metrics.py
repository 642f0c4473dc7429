"""Translates the metrics of a model call between ATIF v1.7 and v2.0."""

from typing import Any

from relay._atof.constants import Json
from relay._formats.atif.v2.extensions import (
    add_compat,
    add_unmapped_fields,
    pop_compat,
    pop_v2_fields,
)
from relay._formats.atif.v2.vocabulary import METRIC_EXTRAS, METRIC_FIELDS
from relay._util.dicts import ensure_dict, get_nonempty_string, omit_nulls

_RESTORED_FIELDS = frozenset("retry_count duration_ms response_id granular extensions".split())
#: The total that includes each count.
_TOKEN_SUBTOTALS = {
    "cache_read_tokens": "input_tokens",
    "cache_write_tokens": "input_tokens",
    "reasoning_tokens": "output_tokens",
}
_MAX_COUNT = 2**63 - 1


def format_metrics(v1_metrics: Json) -> Json:
    extra = dict(ensure_dict(v1_metrics.get("extra")))
    metrics = {
        name: value
        for name, v1_name in METRIC_FIELDS.items()
        if (value := v1_metrics.get(v1_name)) is not None
    }
    for name, v1_name in METRIC_EXTRAS.items():
        if extra.get(v1_name) is not None:
            metrics[name] = extra.pop(v1_name)
    compat: Json = {}
    for name, value in pop_invalid_counts(metrics).items():
        if name == "cache_read_tokens":
            compat["unpromoted_cached_tokens"] = value
        else:
            extra[METRIC_EXTRAS.get(name) or METRIC_FIELDS[name]] = value
    metrics |= pop_v2_fields(extra, _RESTORED_FIELDS)
    add_compat(metrics, compat, extra)
    return metrics


def pop_invalid_counts(metrics: Json) -> Json:
    """Remove and return the values that v2.0 rejects, such as a part that exceeds its total."""
    invalid_values = {
        name: value for name, value in metrics.items() if not is_valid_metric(name, value)
    }
    for name in invalid_values:
        del metrics[name]
    for name, total_name in _TOKEN_SUBTOTALS.items():
        if name in metrics:
            limit = metrics.get(total_name, -1)
            if name == "cache_write_tokens":
                limit -= metrics.get("cache_read_tokens", 0)
            if metrics[name] > limit:
                invalid_values[name] = metrics.pop(name)
    return invalid_values


def is_valid_metric(name: str, value: Any) -> bool:
    if name.endswith("_tokens"):
        return type(value) is int and 0 <= value <= _MAX_COUNT
    if name == "cost_usd":
        return is_amount(value)
    if name == "cost_source":
        return bool(get_nonempty_string(value))
    item_types = {int, float} if name == "logprobs" else {int}
    return type(value) is list and set(map(type, value)) <= item_types


def is_amount(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0


def read_metrics(fields: Json) -> Json:
    compat = pop_compat(fields)
    metrics = {v1_name: fields.pop(name, None) for name, v1_name in METRIC_FIELDS.items()}
    if metrics["cached_tokens"] is None:
        metrics["cached_tokens"] = compat.get("unpromoted_cached_tokens")
    extra = omit_nulls({v1_name: fields.pop(name, None) for name, v1_name in METRIC_EXTRAS.items()})
    metrics["extra"] = add_unmapped_fields(extra | (compat.get("extra") or {}), fields)
    return {key: value for key, value in metrics.items() if value not in (None, [])}
