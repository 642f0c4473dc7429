"""Formats numbers and payloads as short text that is safe to print."""

import math
from collections.abc import Mapping

from relay._atof.text import to_text
from relay._providers.messages import Content
from relay._util.escaping import escape_controls


def format_scores(scores: Mapping[str, object]) -> str:
    texts = {
        name: f"{value:.3g}" if type(value) is float else to_text(value)
        for name, value in scores.items()
    }
    return format_preview(texts, 60)


def format_preview(value: object, width: int = 80) -> str:
    """Return a payload on one line, truncated to `width` characters and then escaped."""
    if value is None or value == {}:
        return ""
    if type(value) is dict:
        items = list(value.items())[:8]
        text = ", ".join(f"{key}={to_text(item)[: 2 * width]}" for key, item in items)
    else:
        text = to_text(value)
    text = " ".join(text[: 4 * width].split())
    return escape_controls(text if len(text) <= width else text[: width - 1] + "…")


def flatten_content(content: Content) -> str:
    """Return a message's content as text, with each attachment replaced by its media type."""
    if isinstance(content, str):
        return content
    return "\n".join(
        part if isinstance(part, str) else f"[{part.media_type or 'file'}]" for part in content
    )


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1e3:.{1 if seconds < 0.01 else 0}f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}m{seconds:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def format_count(count: int) -> str:
    if count < 1000:
        return str(count)
    return f"{count / 1e3:.1f}k" if count < 999_950 else f"{count / 1e6:.2f}M"


def format_cost(dollars: float | None, lower_bound: float | None = None) -> str:
    """Format `dollars`, or else `lower_bound`. Return an empty string if both are None."""
    if dollars is None:
        if lower_bound is None:
            return ""
        # A lower bound is rounded down, so that it remains one.
        scale = 10 ** _count_decimals(lower_bound)
        return "≥" + format_cost(round(lower_bound * scale, 6) // 1 / scale)
    return f"${dollars:,.{_count_decimals(dollars)}f}"


def _count_decimals(dollars: float) -> int:
    """Return the number of decimals to show, which gives at least two significant digits."""
    if dollars >= 1:
        return 2
    return max(4, 1 - math.floor(math.log10(dollars))) if dollars > 0 else 4
