"""Filters a batch of events, and enqueues each event on the subscriptions of its route."""

import contextlib
import itertools
from collections.abc import Sequence
from io import BytesIO

from relay._atof import encoding
from relay._bus.reporting import log_warning, report_bug
lazy from relay._bus.filter_chain import FilterChain
lazy from relay._bus.subscription import Subscription

type Subscriptions = tuple[Subscription, ...]


def distribute_batch(
    filters: FilterChain, parts: Sequence[bytes], routes: Sequence[Subscriptions]
) -> None:
    """Distribute the events whose lines consist of `parts`, as for `encoding.join_lines`.

    If the batch fails, its events are retried one at a time, so that only the faulty one is lost.
    """
    try:
        jsonl = filters.filter_lines(encoding.join_lines(parts))
    except Exception as error:
        if len(routes) > 1:
            lines = itertools.batched(parts, encoding.PARTS_PER_LINE, strict=True)
            for line_parts, route in zip(lines, routes, strict=True):
                distribute_batch(filters, line_parts, [route])
            return
        if isinstance(error, MemoryError):
            log_warning(
                "memory", "An event's payload was dropped: there was no memory to encode it"
            )
        else:
            report_bug("filtering an event", error)
        placeholder = None
        with contextlib.suppress(Exception):
            placeholder = filters.make_placeholder(encoding.join_without_large_payload(*parts))
        distribute_loss(routes[0], parts[0], placeholder)
    else:
        _enqueue_lines(jsonl, routes)


def distribute_loss(route: Subscriptions, timestamp: bytes, placeholder: bytes | None) -> None:
    for subscription in route:
        subscription.record_loss(encoding.get_timestamp(timestamp), placeholder)


def _enqueue_lines(jsonl: bytes, routes: Sequence[Subscriptions]) -> None:
    if routes.count(routes[0]) == len(routes):
        for subscription in routes[0]:
            subscription.enqueue_batch(jsonl, len(routes))
        return
    lines_by_subscription: dict[Subscription, list[bytes]] = {}
    for line, route in zip(BytesIO(jsonl), routes, strict=True):
        for subscription in route:
            lines_by_subscription.setdefault(subscription, []).append(line)
    for subscription, lines in lines_by_subscription.items():
        subscription.enqueue_batch(b"".join(lines), len(lines))
