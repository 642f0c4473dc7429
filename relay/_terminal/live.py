"""Displays runs in progress: as a tree on a terminal, and otherwise as one line per event."""

import functools
import itertools
import time
from collections import Counter
from collections.abc import Iterable

import attrs

from relay._atof.constants import CALL_CATEGORIES, TRAJECTORY_MARK, Json
from relay._runs.assembler import SpanAssembler
from relay._runs.losses import is_loss, parse_loss
from relay._spans import dialects
from relay._spans.span import Span, walk_spans
from relay._spans.totals import Totals
from relay._terminal.formatting import format_preview
from relay._terminal.rows import Row, format_heading, format_span, format_tree, preview_input
from relay._terminal.screen import Screen
from relay._util.escaping import escape_controls
lazy from relay._runs.annotations import RunAnnotations
lazy from relay._runs.run import Run
lazy from relay._runs.trajectories import build_imported_run

FRAME_INTERVAL_SECONDS = 0.1
# A scope may have any number of children, so only this many finished ones are retained for display.
_MAX_RETAINED_CHILDREN = 60
_MAX_TREE_ROWS = 300
_MAX_PAYLOAD_CHARACTERS = 200
_MAX_AGGREGATION_DEPTH = 100


@attrs.define(eq=False)
class _Node:
    """A span, with the children that are retained for display."""

    span: Span
    run_id: str
    parent: _Node | None = None
    #: The outermost node of its run, or None if this is that node.
    root: _Node | None = None
    depth: int = 0
    children: list[_Node] = attrs.Factory(list)
    evicted_child_count: int = 0
    totals: Totals | None = None
    last_failed_child: Span | None = None


class LiveView:
    """Draws events as they arrive. It retains only runs in progress, and is not thread-safe."""

    def __init__(self, screen: Screen, *, is_live: bool) -> None:
        self._screen = screen
        self._is_live = is_live
        self._assembler = SpanAssembler()
        self._open_nodes: dict[str | None, _Node] = {}
        self._running_roots: dict[_Node, None] = {}
        self._pending_rows: list[Row] = []
        self._last_draw_time = 0.0
        self._trajectory_keys: dict[str, set[int]] = {}

    @property
    def is_animating(self) -> bool:
        """Whether the panel shows a run in progress, and so needs periodic `draw_frame` calls."""
        return self._is_live and bool(self._running_roots)

    def add_records(self, records: Iterable[tuple[Json, int]]) -> None:
        for record, micros in records:
            if is_loss(record):
                dropped_count = parse_loss(record, micros).dropped
                self._pending_rows.append([(f"! {dropped_count} events were dropped", "yellow")])
            elif record["name"] == TRAJECTORY_MARK:
                mark, run_id = self._assembler.add_event(record, micros)
                if run := build_imported_run([mark], RunAnnotations()):
                    self.add_trajectory(run)
                else:
                    self._start_span(mark, run_id)
            elif record.get("scope_category") == "end":
                self._end_span(*self._assembler.add_event(record, micros))
            elif record["uuid"] not in self._open_nodes:
                self._start_span(*self._assembler.add_event(record, micros))
        seconds_since_draw = time.monotonic() - self._last_draw_time
        if not self.is_animating or seconds_since_draw > 2 * FRAME_INTERVAL_SECONDS:
            self.draw_frame()

    def add_trajectory(self, run: Run, *, is_skipped: bool = False) -> None:
        """Print a line for each span of `run` that no earlier snapshot of it had in that status."""
        printed_keys = self._trajectory_keys.setdefault(run.id, set())
        # The uuids of a trajectory's spans are positional, so they differ between its snapshots.
        occurrences = Counter[object]()
        for span, depth in walk_spans(run.spans):
            occurrences[identity := (span.category, span.name, span.start)] += 1
            key = hash((identity, occurrences[identity], span.status))
            if key not in printed_keys and not is_skipped:
                self._add_log_line(_Node(span, run.id, depth=depth), span.start, format_span(span))
            printed_keys.add(key)
        self.draw_frame()

    def abandon_scopes(self, uuids: Iterable[str]) -> None:
        """Print these open scopes as unfinished, because their ends will not arrive."""
        for node in filter(None, (self._open_nodes.pop(uuid, None) for uuid in uuids)):
            if not self._is_live:
                self._add_log_line(node, node.span.start, format_span(node.span, node.totals))
            elif node in self._running_roots:
                del self._running_roots[node]
                self._pending_rows += _format_finished_tree(node)
        self.draw_frame()

    def draw_frame(self) -> None:
        self._last_draw_time = time.monotonic()
        rows, self._pending_rows = self._pending_rows, []
        if self._is_live and not self._running_roots:
            self._screen.set_panel([])
        self._screen.write_rows(rows)
        if self.is_animating:
            height = max(self._screen.terminal_size.lines // 2, 2)
            self._screen.set_panel(self._format_panel(height))

    def close(self) -> None:
        """Print the unfinished runs, and remove the panel."""
        if self._is_live:
            for root in self._running_roots:
                self._pending_rows += _format_finished_tree(root)
        self._running_roots.clear()
        self._open_nodes.clear()
        self.draw_frame()

    def _start_span(self, span: Span, run_id: str) -> None:
        if dialects.is_chunk(span):
            return
        node = _Node(span, run_id)
        if parent := self._open_nodes.get(span.parent_uuid):
            node.depth = parent.depth + 1
            if parent.run_id == run_id:
                node.parent, node.root = parent, parent.root or parent
                if self._is_live:
                    _add_child(parent, node)
        if not span.is_mark:
            self._open_nodes[span.uuid] = node
        if not self._is_live:
            preview = preview_input(span)
            start_row = [("▶", "dim"), *format_heading(span), (preview and f"  {preview}", "dim")]
            self._add_log_line(node, span.start, format_span(span) if span.is_mark else start_row)
        elif not node.root and span.is_mark:
            self._pending_rows.append(format_span(span))
        elif not node.root:
            self._running_roots[node] = None

    def _end_span(self, span: Span, run_id: str) -> None:
        node = self._open_nodes.pop(span.uuid, None) or _Node(span, run_id)
        if span.has_failed:
            if child := node.last_failed_child:
                source_uuid = span.replace(children=(child,)).error_source_uuid
                span = span.replace(stored_error_source=source_uuid)
            if node.parent:
                node.parent.last_failed_child = span.replace(input=None, output=None, request=None)
        if span.category in CALL_CATEGORIES or span.has_failed:
            totals = Totals.compute_share([span])
            ancestor: _Node | None = node
            for _ in range(_MAX_AGGREGATION_DEPTH):
                if ancestor is None:
                    break
                ancestor.totals = ancestor.totals + totals if ancestor.totals else totals
                ancestor = ancestor.parent
        if not self._is_live:
            self._add_log_line(node, span.end, format_span(span, node.totals))
            return
        node.span = _truncate_payloads(span)
        if node.root not in self._running_roots:
            self._running_roots.pop(node, None)
            self._pending_rows += _format_finished_tree(node)

    def _add_log_line(self, node: _Node, micros: int | None, row: Row) -> None:
        seconds, millis = divmod((micros or 0) // 1000, 1000)
        time_of_day = time.strftime("%H:%M:%S", time.localtime(seconds))
        clock = f"{time_of_day}.{millis:03}" if micros is not None else " " * 12
        # The run id's suffix distinguishes the lines of concurrent runs.
        prefix = f"{clock} {escape_controls(node.run_id[-6:])} "
        self._pending_rows.append([(prefix + "  " * min(node.depth, 20), "dim"), *row])

    def _format_panel(self, height: int) -> list[Row]:
        now, root_count = time.time_ns() // 1000, len(self._running_roots)
        run_count = len({root.run_id for root in self._running_roots})
        title = f"── {run_count} run{'s' * (run_count > 1)} in progress "
        rows: list[Row] = [[(title.ljust(self._screen.terminal_size.columns - 1, "─"), "dim")]]
        rows_per_root = (height - 1) // root_count
        max_roots = height - 1 if rows_per_root else height - 2
        for root in itertools.islice(self._running_roots, max_roots):
            rows += _format_running_tree(root, now, max(rows_per_root, 1))
        if not rows_per_root:
            rows.append([(f"  … and {root_count - max_roots} more", "dim")])
        return rows


def _format_finished_tree(root: _Node) -> list[Row]:
    tree = format_tree(root, _format_node, lambda node: node.children)
    rows = list(itertools.islice(tree, _MAX_TREE_ROWS))
    if next(tree, None) is not None:
        rows.append([("   … and more: see relay show", "dim")])
    return rows


def _format_running_tree(root: _Node, now: int, height: int) -> list[Row]:
    """Format a run in at most `height` rows, omitting the oldest finished spans first."""
    if height > 1:
        for recent_count in (height, 3, 1, 0):
            get_children = functools.partial(_get_visible_children, recent_count=recent_count)
            tree = format_tree(root, lambda node: _format_node(node, now), get_children)
            rows = list(itertools.islice(tree, height + 1))
            if len(rows) <= height:
                return rows
        return rows[:height]
    innermost = root
    while child := next((node for node in reversed(innermost.children) if node.span.is_open), None):
        innermost = child
    row = _format_node(root, now)
    breadcrumb = [] if innermost is root else [("  ›", "dim"), *format_heading(innermost.span)]
    return [[*row[:4], *breadcrumb, *row[4:]]]


def _get_visible_children(node: _Node, recent_count: int) -> list[_Node]:
    """Return an open node's last `recent_count` children, and any earlier ones that are open."""
    first_index = len(node.children) - recent_count
    children = enumerate(node.children if node.span.is_open else ())
    return [child for index, child in children if index >= first_index or child.span.is_open]


def _format_node(node: _Node, now: int | None = None) -> Row:
    row = format_span(node.span, node.totals, now)
    if node.evicted_child_count and not now:
        row.append((f"  ({node.evicted_child_count} earlier not shown)", "dim"))
    return row


def _add_child(parent: _Node, child: _Node) -> None:
    """Append `child`, and periodically evict old children, except open ones and recent failures."""
    children = parent.children
    children.append(child)
    if len(children) % (2 * _MAX_RETAINED_CHILDREN) == 0:
        old_children = children[:-_MAX_RETAINED_CHILDREN]
        failures = [node for node in old_children if node.span.has_failed]
        recent_failures = set(failures[-_MAX_RETAINED_CHILDREN // 4 :])
        retained = [node for node in old_children if node.span.is_open or node in recent_failures]
        parent.evicted_child_count += len(old_children) - len(retained)
        children[:-_MAX_RETAINED_CHILDREN] = retained


def _truncate_payloads(span: Span) -> Span:
    """Return `span` with its payloads truncated to what a row can display."""
    input_text = "" if span.request else format_preview(span.input, _MAX_PAYLOAD_CHARACTERS)
    output_text = "" if span.response else format_preview(span.output, _MAX_PAYLOAD_CHARACTERS)
    return span.replace(request=None, input=input_text or None, output=output_text or None)
