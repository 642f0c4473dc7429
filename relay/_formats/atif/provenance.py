"""Formats the ``extra`` keys that describe a span: its parent, times, status, scores and error."""

from relay._atof.constants import INTERCEPTED, QUESTION, SCORER, Json
from relay._formats.atif import parts
from relay._providers.usage import has_token_counts
from relay._spans.span import Span, walk_spans

#: The ``framework`` of each ``invocation``, by which a reader recognises steps written by Relay.
FRAMEWORK = "relay"


class ProvenanceFormatter:
    """Formats the spans of one run. `scope_names` maps each scope's uuid to its name.

    Unless `allows_one_time`, a span that lacks its start or its end has neither.
    """

    def __init__(self, scope_names: dict[str | None, str], *, allows_one_time: bool) -> None:
        self._scope_names = scope_names
        self._allows_one_time = allows_one_time
        #: The uuids of the tools to which a subagent or a side conversation is attached.
        self.delegating_tool_uuids: set[str] = set()

    def format_ancestry(self, span: Span) -> Json:
        ancestry: Json = {"function_id": span.uuid, "function_name": span.name}
        if (parent_name := self._scope_names.get(span.parent_uuid)) is not None:
            ancestry["parent_id"], ancestry["parent_name"] = span.parent_uuid, parent_name
        return ancestry

    def _may_nest_failure(self, span: Span) -> bool:
        return span.uuid in self.delegating_tool_uuids or any(
            descendant.has_failed for descendant, _ in walk_spans(span.children)
        )

    def format_span(
        self, span: Span, invocation_id: str, inherited_tags: Json | None = None
    ) -> Json:
        """Return the ``extra`` keys for the parent, times, status, scores and error of `span`.

        If `inherited_tags` is not None, the tags that differ from it are included too.
        """
        invocation: Json = {
            "invocation_id": invocation_id,
            "status": span.status,
            "framework": FRAMEWORK,
        }
        has_both_times = span.start is not None and span.end is not None
        for key, micros in (("start_timestamp", span.start), ("end_timestamp", span.end)):
            if micros is not None and (has_both_times or self._allows_one_time):
                invocation[key] = micros / 1e6
        extra: Json = {"ancestry": self.format_ancestry(span), "invocation": invocation}
        if span.commented_scores:
            parts.update_scores(extra, span.commented_scores)
        if span.error:
            extra["error"] = span.error
        # A trajectory nests spans only under their agent, so a reader cannot find this child.
        if span.category != "agent" and (source_uuid := span.error_source_uuid):
            extra["error_source"] = source_uuid
        elif span.has_failed and not span.error_source_uuid and self._may_nest_failure(span):
            # A reader makes nested calls this span's children, and could infer a wrong source.
            extra["error_source"] = None
        may_be_free = span.status != "completed" or span.category != "llm"
        if may_be_free and span.response and not has_token_counts(span.usage):
            # This distinguishes an unknown cost from a call without a response, which is free.
            extra["usage_not_reported"] = True
        for key in (QUESTION, INTERCEPTED, SCORER):
            if key in span.metadata:
                extra[key.removeprefix("relay.")] = span.metadata[key]
        if (
            span.metadata
            and inherited_tags is not None
            and span.metadata != inherited_tags
            and (added_tags := parts.get_added_tags(span, inherited_tags))
        ):
            extra["metadata"] = added_tags
        return extra
