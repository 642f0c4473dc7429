"""Rebuilds a provider's HTTP response, or its failure, from a recorded span."""

import itertools
from typing import Any

from relay._atof.constants import HTTP_STATUS
from relay._atof.schemas import detect_response_schema
from relay._http.base_exchange import NOT_JSON_PREFIX, HTTPError
from relay._http.bodies import encode_body
from relay._http.framing import NamedEvent, encode_stream
from relay._http.references import ReferenceResolver
from relay._http.replies import (
    Failure,
    Reply,
    TruncatedStream,
    WireResult,
    create_reply,
    interrupt_reply,
)
from relay._http.wire_record import CANCELLED, CLOSED, EVENT_MARKERS
from relay._providers.messages import Response
from relay._providers.registry import read_response
from relay._providers.stream_events import split_delta
from relay._scopes.stream_accumulator import StreamAccumulator, StreamError
from relay._spans.span import Span
from relay._util.dicts import ensure_dict, ensure_list
from relay._values.snapshot import to_json_value
lazy from relay._spans.request_items import extract_text


def rebuild_http_result(span: Span) -> Any:
    """Return a recorded call's result, for `build_reply`."""
    record, error = span.wire_record or {}, span.error or {}
    message, error_type_name = str(error.get("message", span.status)), str(error.get("type", ""))
    headers = {name: str(value) for name, value in ensure_dict(record.get("headers")).items()}
    status = record.get("status", span.metadata.get(HTTP_STATUS))
    if type(status) is int and status >= 300 and (record or span.status != "completed"):
        if error_type_name != HTTPError.__name__:
            headers["x-should-retry"] = "false"  # An enclosing scope recorded all attempts as one.
        body = message.removeprefix(str(status)).removeprefix(" ").encode()
        return WireResult(create_reply(status, body, headers))
    status = status if type(status) is int and status < 300 else 200
    failure = _rebuild_failure(span, record.get("interruption"), message, error_type_name)
    if (events := _rebuild_events(span)) is not None:
        return _rebuild_stream(span, events, status, headers, failure)
    if span.output is None:
        if error_type_name == HTTPError.__name__ and message.startswith(NOT_JSON_PREFIX):
            body = message.removeprefix(NOT_JSON_PREFIX).encode()
            return WireResult(create_reply(status, body, headers))
        if "interruption" not in record:
            return WireResult(Reply(0, {}, b"", failure))
        reply = create_reply(status, b"", headers)
        return WireResult(interrupt_reply(reply, failure, has_length="has_length" in record))
    if _has_partial_output(span):
        if type(span.output) is dict:
            return TruncatedStream(to_json_value(span.output), failure)
        if error_type_name != StreamError.__name__:  # Otherwise, the chunks include the error.
            return WireResult(Reply(0, {}, b"", failure))
    is_document = record.get("format") in (None, "json") if record else span.first_token is None
    if is_document and type(span.output) is dict:
        large_integers = map(str, ensure_list(record.get("large_integers")))
        reply = create_reply(status, encode_body(span.output, large_integers), headers)
        return WireResult(reply, span.output, is_stream="format" in record)
    return to_json_value(span.output)


def _has_partial_output(span: Span) -> bool:
    """Whether the call failed before its response was received in full."""
    if not span.has_failed:
        return False
    if "type" not in (span.error or {}):
        return "error" not in ensure_dict(span.output)  # The response itself reports an error.
    # A decorated function may have raised after it received a response.
    is_streamed = span.first_token is not None or ensure_dict(span.input).get("stream")
    return bool(is_streamed) or not (span.response and span.response.finish_reason)


def _rebuild_failure(span: Span, interruption: Any, message: str, error_type_name: str) -> Failure:
    if interruption == CLOSED:
        return Failure("the recorded program closed this response before reading the rest of it")
    if interruption == CANCELLED or span.status == "cancelled":
        return Failure(message, cancellation_timeout=compute_cancellation_timeout(span))
    return Failure(message, str(interruption or error_type_name))


def compute_cancellation_timeout(span: Span) -> float:
    """A test's recording has no durations, and the program's own timeout must expire first."""
    return max(2 * (span.seconds or 0), 120.0)


def is_content_removed(span: Span) -> bool:
    """Whether a sanitizer removed all the content that a stream's events refer to."""
    record = span.wire_record
    if not record or (
        _list_content(span.response) and detect_response_schema(ensure_dict(span.output))
    ):
        return False
    resolver = ReferenceResolver(span.output, ())
    resolver.resolve_references(record.get("events"))
    return resolver.has_missing_target


def _rebuild_events(span: Span) -> list[NamedEvent] | None:
    """Return a stream's events. None if they are absent or disagree with the span's output.

    Redaction, a sanitizer or an edit of the log may have moved the text that they refer to.
    """
    record = span.wire_record or {}
    entries = record.get("events")
    if type(entries) is not list or not all(type(item) is list and item[1:] for item in entries):
        return None
    resolver = ReferenceResolver(span.output, record.get("values"))
    deltas = {index: iter(_list_deltas(entry, resolver)) for index, entry in enumerate(entries)}
    order = record["order"] if type(record.get("order")) is list else ()
    events = [event for index in order for event in itertools.islice(deltas.get(index, ()), 1)]
    events += itertools.chain(*deltas.values())
    if resolver.has_invalid_reference:
        return None
    if type(span.output) is not dict:  # It is a list of the events themselves.
        return events
    accumulator = StreamAccumulator(0)
    for _, document in events:
        if type(document) is dict:
            accumulator.add_chunk(document)
    response = read_response(accumulator.assemble_output(), span.schema)
    is_consistent = not response or _list_content(response) == _list_content(span.response)
    return events if is_consistent else None


def _list_content(response: Response | None) -> list[Any]:
    """Return the text, the reasoning and the tool calls of each choice."""
    return [
        content
        for message in ((response.message, *response.alternatives) if response else ())
        for content in (
            extract_text(message.content),
            message.reasoning,
            [(call.name, call.arguments) for call in message.tool_calls],
        )
        if content
    ]


def _rebuild_stream(
    span: Span, events: list[NamedEvent], status: int, headers: dict[str, str], failure: Failure
) -> WireResult:
    record = span.wire_record or {}
    body, default_headers = encode_stream(events, str(record.get("format")))
    if record.get("is_unterminated"):
        body = body.removesuffix(b"\n\n")
    reply = create_reply(status, body, default_headers | headers)
    interruption = record.get("interruption")
    if interruption and not (interruption == CLOSED and span.status != "cancelled"):
        reply = interrupt_reply(reply, failure, has_length="has_length" in record)
    return WireResult(reply, None if span.has_failed else span.output, is_stream=True)


def _list_deltas(entry: list[Any], resolver: ReferenceResolver) -> list[NamedEvent]:
    """Return the event of `entry`, split into its deltas if it has their lengths."""
    name, encoded, *lengths = entry
    if type(encoded) is str and encoded in EVENT_MARKERS:
        return [(name, EVENT_MARKERS[encoded])]
    documents = resolver.resolve_references([encoded])
    if lengths and documents and type(documents[0]) is dict:
        documents = split_delta(documents[0], lengths[0])
    return [(name, document) for document in documents]
