"""Scopes as OpenTelemetry spans, sent by OpenTelemetry's own exporters."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Unpack

import attrs

from relay._atof.constants import ROOT, Json
from relay._atof.event import Batch
from relay._atof.text import to_text
from relay._bus.clock import may_be_trace_id
from relay._runs.annotations import is_score
from relay._runs.assembler import BatchReader, SpanAssembler
from relay._spans.span import Span
from relay._subscribers.base import PartlyDelivered, Subscriber, SubscriberOptions
from relay._subscribers.otlp.attributes import (
    build_attributes,
    build_score_attributes,
    get_span_name,
    truncate_value,
)
from relay._subscribers.otlp.client import ExportResult, OtlpClient
from relay._subscribers.otlp.restrictions import read_restrictions
from relay._util.extras import require_extra
from relay._util.recent import RecentValues

with require_extra("otlp", "OtlpSink"):
    from opentelemetry import trace
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import Event, ReadableSpan
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope

_MAX_REQUEST_SPANS = 512
_MAX_REQUEST_CHARACTERS = 2 << 20
_MAX_EVENTS_PER_SPAN = 128
_MAX_ENDED_SPANS = 50_000
_UNKNOWN_TRACE = (
    "{count} scores were not sent, because on= is the uuid of a span whose trace this process does"
    " not know; pass its Run, or score inside relay.resume"
)
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)
_match_hex_id = re.compile("[0-9a-f]{16,32}").fullmatch


class _SharedResource(Resource):
    """The exporter hashes each span's resource, which `Resource` does by encoding it as JSON."""

    __hash__ = object.__hash__


@attrs.define
class _PendingSpan:
    """A span that has not been sent yet, with its trace and parent ids."""

    span: Span
    trace_id: int
    parent_id: int | None
    run: str
    #: Whether the program or its caller started the trace, rather than Relay for this run.
    has_external_trace: bool
    #: For a run that began inside a scope of another trace, the ids of that trace and that scope.
    link: tuple[int, int] | None = None
    marks: list[Span] = attrs.Factory(list)


class OtlpSink(Subscriber):
    """A subscriber that sends each run to an OpenTelemetry collector as a trace.

    Scopes become spans when they end, and marks become span events. It needs the `otlp` extra.
    Settings that are not passed here are read from the standard `OTEL_EXPORTER_OTLP_*` variables.
    It also obeys the variables that disable, sample or limit export, and sends no content if
    `OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT` is `NO_CONTENT` or `false`.

    Args:
        endpoint: The collector's URL. Over HTTP, `/v1/traces` is added if it has no path.
        headers: Headers to send with each request, such as an API key.
        service_name: The name of the service, instead of `OTEL_SERVICE_NAME`.
        **options: The options of `Subscriber`.
    """

    #: Seconds that exit waits for one call, such as to a collector that is down.
    shutdown_timeout = 2.0

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        service_name: str | None = None,
        **options: Unpack[SubscriberOptions],
    ) -> None:
        super().__init__(**options)
        self._restrictions = read_restrictions()
        self._endpoint = endpoint
        self._headers = dict(headers) if headers else None
        resource = Resource.create({"service.name": service_name} if service_name else {})
        self._resource = _SharedResource(resource.attributes, resource.schema_url)
        self._instrumentation_scope = InstrumentationScope("relay")
        self.on_fork()

    def _get_destination(self) -> str:
        service = self._resource.attributes.get("service.name")
        return f"OTLP {self._endpoint} {self._headers} {service!r}"

    def on_fork(self) -> None:
        """Start a forked child with its own connection and no open spans."""
        self._open_spans: dict[str | None, _PendingSpan] = {}
        #: Each ended span's `trace_id` and `has_external_trace`, for a score that has only its id.
        self._ended_traces = RecentValues[str | None, tuple[int, bool]](_MAX_ENDED_SPANS)
        self._reader, self._assembler = BatchReader(), SpanAssembler()
        #: The cause of each failure in the current batch, with its number of spans.
        self._failures = Counter[str]()
        self._client = (
            None if self._restrictions.is_disabled else OtlpClient(self._endpoint, self._headers)
        )

    def on_close(self) -> None:
        """Close the connection to the collector."""
        if client := self._client:
            self._client = None
            client.close()

    def on_batch(self, events: Batch) -> None:
        """Send the spans that these events complete, retrying while the collector is down."""
        if self._restrictions.is_disabled:
            return
        self._failures.clear()
        ended_spans = [
            pending
            for record in self._reader.read_batch(events)
            if (pending := self._process_event(*record))
            and self._restrictions.is_trace_sampled(
                pending.trace_id, is_external=pending.has_external_trace
            )
        ]
        for request in self._split_into_requests(ended_spans):
            self._send_request(request)
        if failures := self._failures:
            causes = (cause.replace("{count}", str(count)) for cause, count in failures.items())
            raise PartlyDelivered(failures.total(), "; ".join(causes))

    def _process_event(self, record: Json, micros: int) -> _PendingSpan | None:
        """Process an event, and return the span that it completes, if any."""
        span, run = self._assembler.add_event(record, micros)
        if not (span.is_mark or span.is_open):
            if pending := self._open_spans.pop(span.uuid, None):
                pending.span = span
                self._ended_traces[span.uuid] = pending.trace_id, pending.has_external_trace
            return pending
        parent = self._open_spans.get(span.parent_uuid)
        if span.is_mark and parent:
            max_events = self._restrictions.max_events
            if len(parent.marks) < (_MAX_EVENTS_PER_SPAN if max_events is None else max_events):
                parent.marks.append(span)
                return None
            if max_events is not None:
                return None
        external_trace_id = _parse_id(span.metadata.get("trace_id"))
        parent_id = _parse_id(span.parent_uuid, external_trace_id and span.metadata.get("span_id"))
        if parent and (parent.run == run or parent.has_external_trace):
            pending = _PendingSpan(span, parent.trace_id, parent_id, run, parent.has_external_trace)
        elif is_score(record) and (ended_trace := self._ended_traces.get(span.parent_uuid)):
            pending = _PendingSpan(span, ended_trace[0], parent_id, run, ended_trace[1])
        elif is_score(record) and not (external_trace_id or may_be_trace_id(run)):
            self._failures[_UNKNOWN_TRACE] += 1
            return None
        else:
            trace_id = external_trace_id or _parse_id(run) or 1
            is_external = external_trace_id not in (None, _parse_id(run))
            pending = _PendingSpan(span, trace_id, parent_id, run, is_external)
            if not external_trace_id and span.metadata.get(ROOT, span.uuid) == span.uuid:
                pending.parent_id = None
                pending.link = (parent.trace_id, parent_id) if parent and parent_id else None
        # A mark that cannot be an event of its parent is sent as a span of no duration.
        if span.is_mark:
            return pending
        self._open_spans[span.uuid] = pending
        return None

    def _split_into_requests(
        self, ended_spans: list[_PendingSpan]
    ) -> Iterator[list[tuple[_PendingSpan, ReadableSpan]]]:
        request: list[tuple[_PendingSpan, ReadableSpan]] = []
        request_size = 0
        for pending in ended_spans:
            attributes = build_attributes(
                pending.span, with_content=self._restrictions.allows_content
            )
            span_size = sum([len(value) for value in attributes.values() if type(value) is str])
            if request and (
                request_size + span_size > _MAX_REQUEST_CHARACTERS
                or len(request) >= _MAX_REQUEST_SPANS
            ):
                yield request
                request, request_size = [], 0
            request.append((pending, self._convert_span(pending, attributes)))
            request_size += span_size
        if request:
            yield request

    def _send_request(self, request: list[tuple[_PendingSpan, ReadableSpan]]) -> None:
        """Send a request, halving it if it is too large, and count the rejected spans."""
        result = self._export_spans([span for _, span in request])
        if result.is_too_large and (half := len(request) // 2):
            self._send_request(request[:half])
            self._send_request(request[half:])
            return
        if result.is_too_large:
            pending = attrs.evolve(request[0][0], marks=[])
            attributes = build_attributes(pending.span, with_content=False)
            attributes["relay.payloads_dropped"] = True
            self.warn("sent a span without its payloads, which were too large for the collector")
            result = self._export_spans([self._convert_span(pending, attributes)])
        if result.rejected_count != 0:
            cause = f"the collector rejected {{count}} spans ({result.cause or 'no reason given'})"
            self._failures[cause] += min(result.rejected_count or len(request), len(request))

    def _export_spans(self, spans: list[ReadableSpan]) -> ExportResult:
        self._client = self._client or OtlpClient(self._endpoint, self._headers)
        return self.retrying(self._client.send_spans, spans)

    def _convert_span(self, pending: _PendingSpan, attributes: Json) -> ReadableSpan:
        span, parent_id, restrictions = pending.span, pending.parent_id, self._restrictions
        start, end = (span.start or 0) * 1000, (span.end or 0) * 1000
        events = [self._convert_mark(mark) for mark in pending.marks]
        links = [trace.Link(_create_context(*pending.link))] if pending.link else []
        status = trace.Status()
        if span.has_failed:
            error, description = span.error or {}, None
            details = {"exception.type": error.get("type")}
            if restrictions.allows_content:  # An error's message often quotes the input.
                details["exception.message"] = error.get("message")
                details["exception.stacktrace"] = error.get("traceback")
                description = span.error_text[:1000]
            events.append(self._create_event("exception", _format_event_attributes(**details), end))
            status = trace.Status(trace.StatusCode.ERROR, description)
        elif span.status == "completed":
            status = trace.Status(trace.StatusCode.OK)
        if restrictions.max_events is not None and len(events) > restrictions.max_events:
            del events[0]  # The marks alone are within the limit.
        is_model_call = span.category in ("llm", "embedder")
        return ReadableSpan(
            name=get_span_name(span),
            context=_create_context(pending.trace_id, _parse_id(span.uuid) or 1),
            parent=_create_context(pending.trace_id, parent_id) if parent_id else None,
            resource=self._resource,
            attributes=restrictions.span_limits.limit_attributes(attributes),
            events=events,
            links=links[: restrictions.max_links],
            kind=trace.SpanKind.CLIENT if is_model_call else trace.SpanKind.INTERNAL,
            status=status,
            start_time=start,
            end_time=end,
            instrumentation_scope=self._instrumentation_scope,
        )

    def _convert_mark(self, mark: Span) -> Event:
        allows_content = self._restrictions.allows_content
        attributes = build_score_attributes(mark, with_content=allows_content)
        if allows_content and not attributes:
            attributes = _format_event_attributes(data=mark.input, metadata=mark.metadata or None)
        return self._create_event(get_span_name(mark), attributes, (mark.start or 0) * 1000)

    def _create_event(self, name: str, attributes: Json, nanos: int) -> Event:
        return Event(name, self._restrictions.event_limits.limit_attributes(attributes), nanos)


def _create_context(trace_id: int, span_id: int) -> trace.SpanContext:
    return trace.SpanContext(trace_id, span_id & (1 << 64) - 1, False, _SAMPLED)


def _parse_id(*candidates: object) -> int | None:
    """Return the first of `candidates` that is a UUID or an OpenTelemetry id, as an integer."""
    for candidate in candidates:
        if type(candidate) is str and _match_hex_id(digits := candidate.replace("-", "")):
            return int(digits, 16)
    return None


def _format_event_attributes(**values: object) -> dict[str, str]:
    return {
        key: truncate_value(to_text(value)) for key, value in values.items() if value is not None
    }
