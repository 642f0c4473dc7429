"""Computes each span's timeline bar, including for spans without timestamps."""

from relay._spans.span import Span

# A span without timestamps gets a bar of this duration, so that the order of spans is visible.
_DEFAULT_DURATION_MICROS = 1000


def compute_bars(spans_with_depth: list[tuple[Span, int]]) -> list[tuple[int, int]]:
    """Return the start and end of each span's bar, in microseconds.

    The bar of a span that never ended extends to the run's last timestamp.
    """
    bars: list[tuple[int, int | None]] = []
    ancestors: list[tuple[Span, int]] = []
    default_start = 0
    for span, depth in spans_with_depth:
        del ancestors[depth:]
        clock_offset = 0
        if ancestors:
            parent, clock_offset = ancestors[-1]
            # Another process's clock skew is corrected only if it puts a span outside its parent.
            if span.skew != parent.skew and not (
                (parent.start or 0) <= (span.start or 0)
                and (span.end or 0) <= (parent.end or 1 << 62)
            ):
                clock_offset += span.skew - parent.skew
        ancestors.append((span, clock_offset))
        start = default_start if span.start is None else span.start - clock_offset
        end = start + _DEFAULT_DURATION_MICROS if span.end is None else span.end - clock_offset
        start = min(start or end, end) if span.end else start
        default_start = start if span.children else end
        bars.append((start, None if span.is_open or (span.children and not span.end) else end))
    last_timestamp = max((end or start for start, end in bars), default=0)
    return [(start, max(end or last_timestamp, start)) for start, end in bars]
