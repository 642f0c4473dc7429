"""Computes a call's cost: the reported cost, else from the user's price, else the list price."""

import functools
import math
import re
from contextlib import AbstractContextManager
from contextvars import ContextVar

import attrs

from relay._providers import price_list
from relay._providers.messages import Usage
from relay._providers.price_list import Cost
from relay._providers.usage import has_token_counts, read_extra_iterations, read_usage
from relay._util.dicts import omit_keys
from relay._util.handle import Handle

_GLOBAL_REGIONS = (None, "", "global", "not_available")
_is_regional_vertex_host = re.compile(r".+-aiplatform\.googleapis|aiplatform\.\w+\.rep\.").match


@attrs.frozen(kw_only=True)
class Price:
    """US dollars per million tokens. `cache_read` and `cache_write` default to `input`."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def compute_cost(self, usage: Usage) -> float:
        read_tokens, write_tokens = usage.cached_tokens or 0, usage.cache_write_tokens or 0
        microdollars = (
            max((usage.prompt_tokens or 0) - read_tokens - write_tokens, 0) * self.input
            + read_tokens * (self.input if self.cache_read is None else self.cache_read)
            + write_tokens * (self.input if self.cache_write is None else self.cache_write)
            + (usage.completion_tokens or 0) * self.output
        )
        return microdollars / 1e6


user_prices: dict[str, list[Price]] = {}
_is_ignoring_user_prices = ContextVar("is_ignoring_user_prices", default=False)


def has_user_prices() -> bool:
    return any(user_prices.values())


def ignore_user_prices() -> AbstractContextManager[object]:
    """Use only list prices in the block, for costs that other processes will read."""
    return _is_ignoring_user_prices.set(True)


def set_price(
    model: str,
    *,
    input: float,
    output: float,
    cache_read: float | None = None,
    cache_write: float | None = None,
) -> Handle:
    """Set a model's price for this process, in US dollars per million tokens.

    It replaces the list price of tokens and any earlier price, but not a cost that the provider
    reports. Returns a handle whose `remove()` undoes it, and which is also a context manager.
    Raises `ValueError` for a price that is negative or not a finite number.

    Args:
        model: The model's exact name, as it appears in the request or in the response.
        input: The price of input tokens.
        output: The price of output tokens, including reasoning.
        cache_read: The price of input that is read from the cache. None means the same as `input`.
        cache_write: The price of input that is written to the cache. None means the same as
            `input`.
    """
    cache_rates = {"cache_read": cache_read or 0, "cache_write": cache_write or 0}
    for name, rate in {"input": input, "output": output, **cache_rates}.items():
        if type(rate) not in (int, float) or not 0 <= rate < math.inf:
            raise ValueError(f"{name} price must be a finite, non-negative number, not {rate!r}")
    price = Price(input=input, output=output, cache_read=cache_read, cache_write=cache_write)
    user_prices.setdefault(model, []).append(price)
    return Handle(lambda: user_prices[model].remove(price))


def compute_cost(
    usage: Usage,
    model: str | None,
    requested_model: str | None,
    host: str | None,
    timestamp_micros: int | None,
) -> Cost:
    """Return the cost of a call's tokens and hosted tools, as far as their prices are known."""
    if usage.cost_usd is not None:
        return Cost(usage.cost_usd, True)
    if not model:
        return Cost()
    cost = _compute_token_cost(usage, model, requested_model, host, timestamp_micros)
    for name, count in (usage.billed_tools or {}).items():
        price = price_list.find_list_price(model, requested_model, host)
        cost = cost.add_cost(
            price.compute_tool_cost(name, count, timestamp_micros) if price else Cost()
        )
    return cost


def compute_user_cost(usage: Usage, model: str | None, requested_model: str | None) -> Cost | None:
    """Return the cost of a call's tokens at the price from `set_price`, or None without one."""
    overrides = user_prices.get(model or "") or user_prices.get(requested_model or "")
    if not overrides or _is_ignoring_user_prices.get() or not has_token_counts(usage):
        return None
    return Cost(overrides[-1].compute_cost(usage), _has_both_counts(usage))


def _has_both_counts(usage: Usage) -> bool:
    return usage.prompt_tokens is not None and usage.completion_tokens is not None


def _compute_token_cost(
    usage: Usage,
    model: str,
    requested_model: str | None,
    host: str | None,
    timestamp_micros: int | None,
) -> Cost:
    if not has_token_counts(usage):
        return Cost()
    if user_cost := compute_user_cost(usage, model, requested_model):
        return user_cost
    if usage.reported and "iterations" in usage.reported:
        main_usage = read_usage(omit_keys(usage.reported, "iterations"))
        costs = (
            _compute_token_cost(
                attrs.evolve(step_usage, service_tier=usage.service_tier),
                name or model,
                name or requested_model,
                host,
                timestamp_micros,
            )
            for name, step_usage in [(None, main_usage), *read_extra_iterations(usage.reported)]
        )
        return functools.reduce(Cost.add_cost, costs)
    list_price = price_list.find_list_price(model, requested_model, host)
    cost = list_price.compute_token_cost(usage, timestamp_micros) if list_price else Cost()
    is_complete = _has_both_counts(usage) and not _is_regional(usage, model, host)
    return cost if is_complete else Cost(cost.dollars)


def _is_regional(usage: Usage, model: str, host: str | None) -> bool:
    """Whether the call ran in a fixed region, which may have a surcharge on the list price."""
    if usage.reported and usage.reported.get("inference_geo") not in _GLOBAL_REGIONS:
        return True
    # On Vertex AI, the price list has the prices of Claude's global endpoint.
    return "claude" in model and bool(host and _is_regional_vertex_host(host))


def find_provider(model: str | None, requested_model: str | None, host: str | None) -> str | None:
    list_price = price_list.find_list_price(model, requested_model, host) if model else None
    return list_price.provider.id if list_price else price_list.find_provider_by_host(host)
