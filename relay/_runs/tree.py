"""Links the spans of a run into trees."""

from relay._atof.constants import SENT
from relay._spans.span import ORDER_BITS, Span
from relay._spans.tool_matching import get_start_order


def link_spans(spans: list[Span], scopes: dict[str, Span]) -> tuple[Span, ...]:
    """Attach each span's children, and return the root spans in order.

    A span is a root if its parent is missing, or if a cycle of parents was broken at it.
    """
    spans.sort(key=get_start_order)
    children: dict[str | None, list[Span]] = {}
    for span in spans:
        parent = span.parent_uuid
        children.setdefault(parent if parent in scopes else None, []).append(span)
    roots = children.pop(None, [])
    # Visit parents before their children. `visit_order` grows as the loop reads it.
    visit_order = roots.copy()
    children_by_span: dict[Span, list[Span]] = {}
    index = 0
    while index < len(visit_order) or children:
        if index == len(visit_order):
            roots.append(cycle_root := _break_cycle(children))
            visit_order.append(cycle_root)
        span = visit_order[index]
        index += 1
        if not span.is_mark and (siblings := children.pop(span.uuid, None)):
            children_by_span[span] = siblings
            visit_order += siblings
    has_remote_spans = any(SENT in span.metadata for span in spans)
    skews = _estimate_clock_skews(children_by_span) if has_remote_spans else {}
    linked_spans: dict[Span, Span] = {}
    for span in reversed(visit_order if skews else children_by_span):
        changes: dict[str, object] = {}
        if siblings := children_by_span.get(span):
            linked_children = [linked_spans.get(child, child) for child in siblings]
            changes["children"] = tuple(
                sorted(linked_children, key=get_start_order) if skews else linked_children
            )
        if skew := skews.get(span):
            shift = skew << ORDER_BITS
            changes.update(
                skew=skew, start_order=span.start_order - shift, end_order=span.end_order - shift
            )
        linked_spans[span] = span.replace(**changes)
    return tuple(sorted((linked_spans.get(root, root) for root in roots), key=get_start_order))


def _break_cycle(children: dict[str | None, list[Span]]) -> Span:
    """Find a span that is its own ancestor, remove it from its parent's children, and return it."""
    spans_by_uuid = {
        span.uuid: span for siblings in children.values() for span in siblings if not span.is_mark
    }
    span, visited = next(iter(children.values()))[0], set()
    while span not in visited:
        visited.add(span)
        span = spans_by_uuid[span.parent_uuid or ""]
    siblings = children[span.parent_uuid]
    siblings.remove(span)
    if not siblings:
        del children[span.parent_uuid]
    return span


def _estimate_clock_skews(children_by_span: dict[Span, list[Span]]) -> dict[Span, int]:
    """Estimate how far each span's clock is ahead of the root's, in microseconds.

    Work that was resumed in another process is assumed to have started when its carrier was sent.
    A mark alone, such as feedback, may really be much later, so only a negative skew is corrected.
    """
    skews: dict[Span, int] = {}
    for parent, children in children_by_span.items():
        skews_by_carrier: dict[int, int] = {}
        for span in sorted(children, key=lambda child: child.is_mark):
            skew = 0
            if type(sent_micros := span.metadata.get(SENT)) is int and span.start is not None:
                offset = span.start - sent_micros
                skew = skews_by_carrier.setdefault(
                    sent_micros, min(offset, 0) if span.is_mark else offset
                )
            skews[span] = skews.get(parent, 0) + skew
    return skews
