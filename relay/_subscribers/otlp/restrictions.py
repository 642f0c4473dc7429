"""OpenTelemetry's environment variables that restrict what is exported.

The SDK applies them while it records a span. The sink builds finished spans, so it applies them.
"""

import contextlib
import hashlib
import itertools
import os
from typing import Any

import attrs

from relay._atof.constants import Json

_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
# Any other value turns content off, so that a misspelling does not export it.
_CONTENT_IN_SPANS = ("", "true", "span_only", "span_and_event")


@attrs.frozen
class AttributeLimits:
    """The limits on the attributes of one span or event. None means no limit."""

    max_count: int | None
    max_length: int | None

    def limit_attributes(self, attributes: Json) -> Json:
        """Return the first `max_count` attributes, with strings truncated to `max_length`."""
        if self.max_count is None and self.max_length is None:
            return attributes
        items = itertools.islice(attributes.items(), self.max_count)
        return {key: self._limit_value(value) for key, value in items}

    def _limit_value(self, value: Any) -> Any:
        if type(value) is list:
            return [self._limit_value(item) for item in value]
        return value[: self.max_length] if type(value) is str else value


@attrs.frozen(kw_only=True)
class ExportRestrictions:
    is_disabled: bool
    allows_content: bool
    sample_ratio: float
    span_limits: AttributeLimits
    event_limits: AttributeLimits
    max_events: int | None
    max_links: int | None

    def is_trace_sampled(self, trace_id: int, *, is_external: bool) -> bool:
        """Decide by the id alone, so that every process keeps or drops all of a trace."""
        if self.sample_ratio == 1:
            return True
        if not is_external:  # The low bits of a run's id are a counter, and not random.
            trace_id = int.from_bytes(hashlib.sha256(trace_id.to_bytes(16)).digest())
        # This is the rule of the SDK's `TraceIdRatioBased`, so the program's own spans agree.
        return trace_id % (1 << 64) < round(self.sample_ratio * (1 << 64))


def read_restrictions() -> ExportRestrictions:
    """Read the environment. Raises `ValueError` for a limit or a ratio that is invalid."""
    max_count = _read_limit("OTEL_ATTRIBUTE_COUNT_LIMIT")
    max_length = _read_limit("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT")
    max_span_length = _read_limit("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", max_length)
    return ExportRestrictions(
        is_disabled=_read_variable("OTEL_SDK_DISABLED") == "true"
        or _read_variable("OTEL_TRACES_EXPORTER") == "none",
        allows_content=_read_variable(_CONTENT_VARIABLE) in _CONTENT_IN_SPANS,
        sample_ratio=_read_sample_ratio(),
        span_limits=AttributeLimits(
            _read_limit("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", max_count), max_span_length
        ),
        event_limits=AttributeLimits(
            _read_limit("OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT", max_count),
            max_span_length if max_length is None else max_length,
        ),
        max_events=_read_limit("OTEL_SPAN_EVENT_COUNT_LIMIT"),
        max_links=_read_limit("OTEL_SPAN_LINK_COUNT_LIMIT"),
    )


def _read_variable(name: str) -> str:
    return os.getenv(name, "").strip().lower()


def _read_limit(name: str, default: int | None = None) -> int | None:
    if (text := _read_variable(name)) and not text.isdecimal():
        raise ValueError(f"{name} must be a non-negative integer, not {text!r}")
    return int(text) if text else default


def _read_sample_ratio() -> float:
    sampler = _read_variable("OTEL_TRACES_SAMPLER").removeprefix("parentbased_")
    if sampler != "traceidratio":
        return float(sampler != "always_off")
    text = _read_variable("OTEL_TRACES_SAMPLER_ARG") or "1"
    with contextlib.suppress(ValueError):
        if 0 <= (ratio := float(text)) <= 1:
            return ratio
    raise ValueError(f"OTEL_TRACES_SAMPLER_ARG must be a number from 0 to 1, not {text!r}")
