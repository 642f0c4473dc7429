"""Reads the exact context and responses of a model call from its recorded payloads."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from relay._atof.constants import Json
from relay._formats.datasets import omissions
from relay._formats.datasets.checksums import ChecksumCache
from relay._formats.datasets.contexts import (
    CONVERSION_ERRORS,
    ChoiceResult,
    Context,
    ContextBuilder,
    check_target,
    create_omission,
)
from relay._formats.datasets.history import Fragment, Node
from relay._formats.datasets.omissions import InexactError, Omission
from relay._formats.datasets.targets import check_finish_reason, check_span, get_sent_request
from relay._formats.datasets.wire_items import convert_item, convert_output
from relay._formats.datasets.wire_payloads import apply_compaction, split_request, split_response
from relay._providers.registry import has_custom_codec
from relay._spans.span import Span, walk_spans
from relay._spans.tool_matching import get_start_order
from relay._util.dicts import ensure_dict
lazy from relay._formats.datasets.decoded_calls import DecodedCallReader
lazy from relay._formats.run_view import RunView


class _StoredState(NamedTuple):
    """What a provider keeps of a call, for a request that names its response."""

    node: Node
    system: Any
    tools: list[Any]
    added_tools: list[Any]


def read_wire_calls(run: RunView) -> list[tuple[Span, list[ChoiceResult]]]:
    """Read each model call of `run` that did not fail."""
    spans = [
        span
        for span, _ in walk_spans(run.spans)
        if span.category == "llm" and not (span.is_mark or span.has_failed)
    ]
    spans.sort(key=get_start_order)
    reader = _WireCallReader(run)
    return [(span, reader.read_call(span)) for span in spans]


def compute_row_checksums(run: RunView) -> dict[Span, list[str | None]]:
    """Return the checksum of each choice of each call, or None for one that has no exact row."""
    compute_checksum = ChecksumCache().compute_checksum
    return {
        span: [
            None if isinstance(result, Omission) else compute_checksum(*result)
            for result in results
        ]
        for span, results in read_wire_calls(run)
    }


class _WireCallReader:
    """Reads a run's calls in start order, since one may continue another's stored response."""

    def __init__(self, run: RunView) -> None:
        self._run = run
        self._builder = ContextBuilder()
        self._stored: dict[str, _StoredState | Omission] = {}
        self._items_by_id: dict[str, Json] = {}
        self._untrimmed_nodes: set[Node] = set()
        #: A prefix of a recent request's items that has no compaction block.
        self._uncompacted_items: list[Any] = []

    def read_call(self, span: Span) -> list[ChoiceResult]:
        """Return a result for each sampled choice of the response."""
        try:
            return self._read_span(span)
        except CONVERSION_ERRORS as error:
            omission, response = create_omission(error), span.response
            if response and response.id:
                self._stored.setdefault(response.id, omission)
            return [omission] * (1 + len(response.alternatives if response else ()))

    def _read_span(self, span: Span) -> list[ChoiceResult]:
        check_span(span)
        data = get_sent_request(span)
        if has_custom_codec(data, span.output):
            return DecodedCallReader(self._run, self._builder).read_span(span)
        request = split_request(data)
        system, tools, added_tools = request.system, request.tools, request.added_tools
        node = self._builder.tree.root
        if request.previous_id:
            stored = self._stored.get(request.previous_id, Omission(omissions.MISSING_HISTORY))
            if isinstance(stored, Omission):
                raise InexactError(stored.reason)
            node, added_tools = stored.node, stored.added_tools + added_tools
            if "thread" in data:  # Anthropic's server also stores the system prompt and the tools.
                system, tools = system or stored.system, tools or stored.tools
        try:
            node = self._builder.append_items(node, request.items, self._convert_wire_item)
        except InexactError:
            # Searching only now keeps the time of an ordinary history linear.
            if not (items := self._apply_compaction(request.items)):
                raise
            root = self._builder.tree.root
            node = self._builder.append_items(root, items, self._convert_wire_item)
        if span.is_trimmed:
            self._check_trimmed_history(span, node)
        context = Context(self._builder.get_setup(system, tools + added_tools), node)
        is_prefilled = node.message.role == "assistant" and not request.has_whole_items
        is_streamed = bool(ensure_dict(data).get("stream")) or span.first_token is not None
        results: list[ChoiceResult] = []
        for choice in split_response(span.output):
            try:
                end_node = self._builder.tree.append_fragments(
                    node, convert_output(choice.items), can_merge=False
                )
                if not results and len(choice.items) == 1:
                    self._builder.cache_response(choice.items[0], end_node)
                if span.response and span.response.id:
                    state = _StoredState(end_node, system, tools, added_tools)
                    self._stored[span.response.id] = state
                    self._items_by_id |= {item["id"]: item for item in choice.items if "id" in item}
                has_reason = not is_streamed or type(span.output) is str
                check_finish_reason(choice.finish_reason, is_optional=has_reason)
                results.append(check_target(span, context, end_node, is_prefilled=is_prefilled))
            except CONVERSION_ERRORS as error:
                results.append(omission := create_omission(error))
                if span.response and span.response.id:
                    self._stored.setdefault(span.response.id, omission)
        return results or [Omission(omissions.REFUSED)]

    def _apply_compaction(self, items: list[Any]) -> list[Any] | None:
        """Search only the new items, since a history that is inexact remains so in every call."""
        length = len(self._uncompacted_items)
        start = length if items[:length] == self._uncompacted_items else 0
        if not (compacted_items := apply_compaction(items[start:])):
            self._uncompacted_items = items[:-4]  # A cache marker may move in the last items.
        return compacted_items

    def _convert_wire_item(self, item: Any) -> Iterator[Fragment]:
        if type(item) is dict and (item.get("type") == "item_reference" or item.keys() == {"id"}):
            if item["id"] not in self._items_by_id:
                raise InexactError(omissions.MISSING_HISTORY)
            item = self._items_by_id[item["id"]]
        return convert_item(item)

    def _check_trimmed_history(self, span: Span, node: Node) -> None:
        """NeMo Relay may record only the last user turn of any request but an agent's first."""
        is_first = any(
            span is next((step.span for step in transcript.steps if step.kind == "answer"), None)
            for transcript in self._run.transcript.walk_transcripts()
        )
        user_count = 0
        ancestor = node
        while ancestor.parent and ancestor not in self._untrimmed_nodes:
            user_count += ancestor.message.role == "user"
            ancestor = ancestor.parent
        if not (is_first or user_count > 1 or (ancestor.parent and ancestor is not node)):
            raise InexactError(omissions.NOT_RECORDED)
        self._untrimmed_nodes.add(node)
