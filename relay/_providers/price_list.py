"""List prices, from the data that is bundled with genai-prices. Nothing is fetched."""

import contextlib
import functools
import re
import time
from datetime import datetime
from typing import NamedTuple
lazy from decimal import Decimal

lazy from genai_prices.types import ModelInfo, Provider

from relay._atof.constants import Json
from relay._atof.timestamps import to_datetime
from relay._providers.messages import Usage
from relay._util.dicts import omit_keys
lazy from relay._providers.price_source import PriceSource, get_price_source

# Some prices depend on the time of day, and change on the half hour.
_HALF_HOUR_MICROS = 1_800_000_000
# An unknown host may be a self-hosted server, for which a list price would be wrong. So its calls
# are priced only for these vendors' closed-weight models.
_CLOSED_WEIGHT_VENDORS = ("openai", "anthropic", "google", "x-ai", "aws")
_has_open_weights = re.compile(r"gpt-oss|gemma|whisper|:[\w.-]*\db\b|:latest").search
_is_bedrock_name = re.compile(r"(?:[a-z-]+\.)?[a-z]+\d*\.[a-z]").match
_PATTERN_PATH = re.compile(r"(?<=[a-z)])/[a-z(].*")
# For each usage format: a key that identifies it, its key in the response, and genai-prices'
# provider id and API flavor.
_USAGE_FORMATS = (
    ("promptTokenCount", "usageMetadata", "google", "default"),
    ("inputTokens", "usage", "aws", "default"),
    ("prompt_tokens", "usage", "openai", "chat"),
    ("input_tokens_details", "usage", "openai", "responses"),
    ("input_tokens", "usage", "anthropic", "default"),
)
_BASIC_UNITS = ("input_tokens", "output_tokens", "cache_read_tokens")
# genai-prices' unit for each key of `Usage.billed_tools` that it has prices for.
_TOOL_UNITS = {"web_search": "web_searches", "file_search": "storage_searches"}
# These models have one fee for a grounded prompt, however many searches it needs.
_has_fee_per_prompt = re.compile(r"gemini-[12]\b").match
_STANDARD_TIERS = ("standard", "default", "auto", "on_demand", "unspecified")
_PREMIUM_TIERS = ("priority", "fast", "ultrafast", "performance")
# Batch and flex tiers cost half the standard price or more.
_MIN_DISCOUNT_FACTOR = 0.5

#: A tier's minimum prompt token count, the cost at that count, and the marginal cost of a prompt,
#: an output and a cached token.
type _Tier = tuple[int, float, float, float, float]


class Cost(NamedTuple):
    """An amount in US dollars, which is only a lower bound unless `is_complete`."""

    #: None if no part of the cost is known.
    dollars: float | None = None
    is_complete: bool = False

    def add_cost(self, other: Cost) -> Cost:
        amounts = [cost.dollars for cost in (self, other) if cost.dollars is not None]
        return Cost(sum(amounts) if amounts else None, self.is_complete and other.is_complete)


class ListPrice:
    """One provider's prices for one model."""

    def __init__(self, source: PriceSource, provider: Provider, model: ModelInfo) -> None:
        self._usage_class = source.usage_class
        self.provider = provider
        self._model = model
        self._is_resold = not any(model is listed_model for listed_model in provider.models)

    def compute_token_cost(self, usage: Usage, timestamp_micros: int | None) -> Cost:
        conditions = _read_conditions(usage, timestamp_micros)
        if (dollars := self._price_tokens(usage, conditions)) is None:
            return Cost()
        if not (conditions.service_tier or conditions.speed):
            return Cost(dollars, True)
        unlisted_values = [
            value
            for key, value in conditions.price_context.items()
            if not self._has_variant(key, value, conditions.start_time)
        ]
        if any(value not in _PREMIUM_TIERS for value in unlisted_values):
            dollars *= _MIN_DISCOUNT_FACTOR
        return Cost(dollars, not unlisted_values)

    def compute_tool_cost(self, name: str, count: int, timestamp_micros: int | None) -> Cost:
        """Return the fee for `count` uses of the hosted tool `name`."""
        rates = self._model.get_prices(_read_conditions(Usage(), timestamp_micros).start_time)
        rate = vars(rates).get(f"{_TOOL_UNITS.get(name)}_kcount")
        if not isinstance(rate, Decimal):
            return Cost()
        return Cost(float(rate) * (1 if _has_fee_per_prompt(self._model.id) else count) / 1e3, True)

    def _has_variant(self, key: str, value: str, start_time: datetime) -> bool:
        # genai-prices ignores the variants of a model that a provider only resells.
        return not self._is_resold and any(
            variant.when.get(key) == value
            and (variant.constraint is None or variant.constraint.active(start_time))
            for variant in self._model.price_variants or ()
        )

    def _price_tokens(self, usage: Usage, conditions: _PriceConditions) -> float | None:
        units = _get_billable_units(usage)
        try:
            if len(units) > len(_BASIC_UNITS):
                return self._calculate_total(units, conditions)
            # genai-prices takes several times as long to price a call as Relay takes to convert it.
            # The price of basic units is linear within a tier, so its coefficients are cached.
            prompt, output, cached = units.values()
            for start, base, per_prompt, per_output, per_cached in _get_cached_tiers(
                self, conditions
            ):
                if prompt >= start:
                    prompt_cost = base + (prompt - start) * per_prompt
                    return prompt_cost + output * per_output + cached * per_cached
        except ValueError:  # The counts are inconsistent, or have no price.
            pass
        return None

    def compute_tiers(self, conditions: _PriceConditions) -> list[_Tier]:
        """Return the linear price coefficients of each tier, largest tier first."""
        rates = vars(self._model.get_prices(conditions.start_time, conditions.price_context))
        if rates.get("input_mtok") is None:
            return []
        starts = {tier.start + 1 for rate in rates.values() for tier in getattr(rate, "tiers", ())}
        tiers = []
        for start in sorted({0, *starts}, reverse=True):
            base, *incremented_costs = (
                self._calculate_total(dict(zip(_BASIC_UNITS, counts, strict=True)), conditions)
                for counts in ((start, 0, 0), (start + 1, 0, 0), (start, 1, 0), (start + 1, 0, 1))
            )
            per_prompt, per_output, per_cached_prompt = (
                round(cost - base, 15) for cost in incremented_costs
            )
            tiers.append((start, base, per_prompt, per_output, per_cached_prompt - per_prompt))
        return tiers

    def _calculate_total(self, units: dict[str, int], conditions: _PriceConditions) -> float:
        price = self._model.calc_price(
            self._usage_class(**units),
            self.provider,
            genai_request_timestamp=conditions.start_time,
            price_context=conditions.price_context,
        )
        return float(price.total_price)


class _PriceConditions(NamedTuple):
    half_hour_index: int
    service_tier: str | None
    speed: str | None

    @property
    def start_time(self) -> datetime:
        return to_datetime(self.half_hour_index * _HALF_HOUR_MICROS)

    @property
    def price_context(self) -> dict[str, str]:
        tier_key = "processing" if self.service_tier == "batch" else "service_tier"
        context = {tier_key: self.service_tier, "speed": self.speed}
        return {key: value for key, value in context.items() if value}


def _read_conditions(usage: Usage, timestamp_micros: int | None) -> _PriceConditions:
    speed = usage.reported and usage.reported.get("speed")
    half_hour_index = (timestamp_micros or time.time_ns() // 1000) // _HALF_HOUR_MICROS
    return _PriceConditions(half_hour_index, _read_tier(usage.service_tier), _read_tier(speed))


def _read_tier(name: object) -> str | None:
    """Return the lower-case name of a service tier or a speed, or None for the standard one."""
    return tier if type(name) is str and (tier := name.lower()) not in _STANDARD_TIERS else None


_get_cached_tiers = functools.lru_cache(1024)(ListPrice.compute_tiers)


def find_list_price(model: str, requested_model: str | None, host: str | None) -> ListPrice | None:
    """Return the list price of `model`, or else of `requested_model`, or else None."""
    return _find_source_price(get_price_source(), model, requested_model, host)


@functools.lru_cache(1024)
def _find_source_price(
    source: PriceSource, model: str, requested_model: str | None, host: str | None
) -> ListPrice | None:
    names = [name.removeprefix("models/") for name in (model, requested_model) if name]
    # Try Bedrock's names first, since only they include the region, which affects the price.
    names.sort(key=lambda name: not _is_bedrock_name(name))
    host_provider_id = find_provider_by_host(host)
    for name in names:
        # "openai/gpt-4.1" is how gateways name models.
        inferred_id = "litellm" if "/" in name else "aws" if _is_bedrock_name(name) else None
        for provider_id in [host_provider_id] if host_provider_id else [inferred_id, "openai"]:
            with contextlib.suppress(LookupError):
                provider, model_info = source.snapshot.find_provider_model(
                    name, None, provider_id, None
                )
                is_closed = provider.id in _CLOSED_WEIGHT_VENDORS or not host
                if host_provider_id or (is_closed and not _has_open_weights(name)):
                    return ListPrice(source, provider, model_info)
    return None


@functools.lru_cache(256)
def find_provider_by_host(host: str | None) -> str | None:
    if not host:
        return None
    snapshot, url = get_price_source().snapshot, f"https://{host}/"
    with contextlib.suppress(LookupError):
        return snapshot.find_provider(None, None, url).id
    # Some providers' patterns include a path, which is not recorded. The host decides if it is
    # only one provider's.
    provider_ids = [
        provider.id
        for provider in snapshot.providers
        if re.match(_PATTERN_PATH.sub("[:/]", provider.api_pattern), url)
    ]
    return provider_ids[0] if len(provider_ids) == 1 else None


def _get_billable_units(usage: Usage) -> dict[str, int]:
    """Return the billable counts under genai-prices' names, with `_BASIC_UNITS` first."""
    counts = usage.prompt_tokens or 0, usage.completion_tokens or 0, usage.cached_tokens or 0
    units = dict(zip(_BASIC_UNITS, counts, strict=True))
    if usage.reported and any(map(_has_details, usage.reported.values())):
        units = units | _extract_units(usage.reported) | units
    if usage.cache_write_tokens:
        units["cache_write_tokens"] = usage.cache_write_tokens
    if usage.long_cache_write_tokens:
        units["cache_write_1h_tokens"] = usage.long_cache_write_tokens
    return units


def _has_details(value: object) -> bool:
    if type(value) is dict:
        return any(count and key != "cached_tokens" for key, count in value.items())
    return type(value) is list


def _extract_units(reported: Json) -> dict[str, int]:
    for key, usage_key, provider_id, flavor in _USAGE_FORMATS:
        if key in reported:
            provider = get_price_source().snapshot.find_provider(None, provider_id, None)
            with contextlib.suppress(ValueError):
                _, units = provider.extract_usage({usage_key: reported}, api_flavor=flavor)
                counts = omit_keys(vars(units), *_TOOL_UNITS.values())
                return {name: count for name, count in counts.items() if count}
    return {}
