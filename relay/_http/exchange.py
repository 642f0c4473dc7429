"""Records one model request and its response, independently of the HTTP client."""

import contextlib
import functools
import re
from typing import Any

from relay._atof.constants import HTTP_STATUS, INTERCEPTED, REQUEST_OPTIONS, Json
from relay._atof.schemas import BEDROCK_METRICS
from relay._bus.recording_context import get_limiters
from relay._bus.reporting import report_bug
from relay._bus.settings import settings
from relay._http.base_exchange import NOT_JSON_PREFIX, BaseExchange, HTTPError, create_status_error
from relay._http.bodies import END_OF_STREAM, INVALID_EVENT, StreamSplitter, parse_body
from relay._http.decompression import PREFIX_BYTES, BodyTooLargeError, Decompressor
from relay._http.enclosed_request import build_request_record
from relay._http.endpoints import Endpoint
from relay._http.wire_record import WireRecorder, select_headers
from relay._providers.embeddings import summarize_embeddings
from relay._scopes.layers import start_stream
from relay._scopes.model_call import ModelCall
from relay._scopes.options import ScopeOptions, encode_schema
from relay._scopes.pending_calls import start_request_recording
from relay._scopes.stream_accumulator import StreamAccumulator
from relay._util.dicts import ensure_dict
from relay._util.errors import RelayError
from relay._values.converters import MAX_BYTES
from relay._values.snapshot import Encoded
lazy from relay._http.code_assist import unwrap_response

_PENDING_STATUSES = ("queued", "in_progress")
_MAX_BACKGROUND_CALLS = 4096
_search_retrieval_path = re.compile(r"/(?:responses|interactions)/([^/]+?)(?:/cancel)?\Z").search

#: The calls that the provider is running in background mode, by response id.
background_calls: dict[str, Exchange] = {}


def _to_event_data(text: bytes, value: Any) -> Any:
    """Return the event data for a body from `parse_body`: `text` if it is one line, or `value`.

    Reusing `text` avoids encoding `value` again.
    """
    # The `in` operator of bytes first tries its operand as an integer, and discards the exception.
    is_one_line = text.startswith(b"{") and text.find(b"\n") < 0 and text.find(b"\r") < 0
    return Encoded(text, value) if is_one_line and len(text) < MAX_BYTES // 2 else value


@functools.cache
def _get_scope_options(schema: str | None, is_stream: bool) -> ScopeOptions:
    options = ScopeOptions(schema=encode_schema(schema))
    return options.add_attribute("streaming") if is_stream else options


def start_exchange(
    endpoint: Endpoint, model: str, metadata: Json, text: bytes, request: Json
) -> Exchange:
    """Start recording a call whose body is `text`. Only a budget's refusal propagates."""
    is_stream = request.get("stream", endpoint.streams_by_default) is True
    try:
        return Exchange(endpoint, model, metadata, text, request, is_stream)
    except Exception as error:
        report_unrecorded_call(error, model, metadata)
        return UnrecordedExchange(is_stream=is_stream)


def find_background_call(path: str) -> Exchange | None:
    """Return the background call that a request to `path` retrieves or cancels."""
    match = _search_retrieval_path(path)
    return background_calls.get(match[1]) if match else None


class Exchange(BaseExchange):
    """Records a model call in a format that Relay decodes."""

    def __init__(
        self,
        endpoint: Endpoint,
        model: str,
        metadata: Json,
        text: bytes,
        request: Json,
        is_stream: bool,
    ) -> None:
        self.is_stream, self._endpoint = is_stream, endpoint
        options = _get_scope_options(endpoint.schema, is_stream)
        self._recording = recording = start_request_recording(
            endpoint.category, model, _to_event_data(text, request), options, metadata
        )
        self.scope = recording.scope
        self._request_record: Json | None = None
        if not recording.owns_scope:
            request_options = metadata.get(REQUEST_OPTIONS)
            self._request_record = recording.get_request_record(
                functools.partial(build_request_record, request, model, request_options)
            )
            recording.call.build_wire_record = None  # The scope may have an earlier attempt's.
        self._is_ended = self._is_retrieval = self._has_end_marker = False
        self._accumulator: StreamAccumulator | None = None
        self._status = 200
        self._body_chunks: list[bytes] = []
        self._wire: WireRecorder | None = None

    def _record_bedrock_metrics(self, metrics: Json) -> None:
        """Put the token counts in the scope's profile, so that its output remains the body."""
        self._recording.call.response = {BEDROCK_METRICS: metrics}

    def start_retrieval(self, *, is_stream: bool) -> Exchange:
        """Prepare for the response to a request that polls this background call."""
        self.is_stream, self._is_retrieval = is_stream, True
        return self

    def start_response(self, status: int, encoding: str | None) -> None:
        # A failed retrieval does not mean that the background call failed.
        self._is_ended = self._is_retrieval and status >= 300
        self._status, self._body_chunks, self._accumulator = status, [], None
        if self._is_retrieval:  # A replay answers the original request with the final response.
            self._recording.discard_stream()
            self._wire = self._recording.call.build_wire_record = None
        self._decompressor = Decompressor(encoding) if encoding else None
        self._splitter: StreamSplitter | None = None
        if status < 300 and self.is_stream:
            self._splitter = StreamSplitter()
            self._accumulator = start_stream(self.scope, is_text=True)
            self._accumulator.must_complete = self._is_unread = True
        if not self._is_retrieval:
            is_invoke = self._endpoint.suffix == "/invoke"
            headers = select_headers(status, self.headers, is_invoke=is_invoke)
            self._wire = WireRecorder(status, headers, self._accumulator, self._splitter)
            if self._request_record:
                self._wire.record["request"] = self._request_record
            self._recording.call.build_wire_record = self._wire.build_record

    def feed_bytes(self, chunk: bytes) -> None:
        if self._is_ended:
            return
        try:
            if self._decompressor:
                chunk = self._decompressor.decompress_chunk(chunk)
            if not self._splitter:
                self._body_chunks.append(chunk)
                return
            if self._is_unread:
                self._is_unread = False
                self._recording.link_reader()
            for document in self._splitter.feed_bytes(chunk):
                self.add_document(document)
        except BodyTooLargeError as error:
            self._decompressor = None
            self.feed_bytes(error.prefix)
            prefix = b"".join(self._body_chunks)[:PREFIX_BYTES]
            self._body_chunks = [prefix, error.marker.encode()]
            self.end_call(error.with_traceback(None))
        except Exception as error:  # The client will raise its own error for these bytes.
            self.end_call(error)

    def add_document(self, document: Any) -> None:
        if self._endpoint.has_envelope:
            document = unwrap_response(document)
        if not (accumulator := self._accumulator) or accumulator.event_log.merge_delta(document):
            return
        name = self._splitter.get_event_name() if self._splitter else None
        if document is END_OF_STREAM:
            accumulator.mark_complete()
            self._has_end_marker = True
        is_chunk = document is not END_OF_STREAM and document is not INVALID_EVENT
        accumulator.add_event(name, document, is_chunk=is_chunk)
        if name and self._splitter and self._splitter.format in ("aws", "aws_chunks"):
            self.end_call(is_exhausted=True)  # botocore raises here, and leaves the body open.

    def end_call(self, error: BaseException | None = None, *, is_exhausted: bool = False) -> None:
        if self._is_ended:
            return
        self._is_ended = True
        try:
            # An SDK closes the body at the end marker, so that is not an interruption.
            is_read = is_exhausted or (self._has_end_marker and not isinstance(error, Exception))
            if self._wire and not is_read:
                self._wire.mark_interrupted(error, has_length="content-length" in self.headers)
            if self._status >= 300:
                self.scope.metadata[HTTP_STATUS] = self._status
                body = b"".join(self._body_chunks)
                self._recording.end_call(None, create_status_error(self._status, body))
            elif self._accumulator:
                self._end_stream(self._accumulator, error, is_exhausted)
            elif isinstance(error, BodyTooLargeError):
                text = b"".join(self._body_chunks).decode(errors="replace")
                self._recording.end_call(text, error)
            elif error is not None or not (is_exhausted or self._body_chunks):
                self._recording.end_call(None, error or GeneratorExit())
            else:
                self._end_unstreamed(b"".join(self._body_chunks).strip(), is_exhausted)
        except Exception as internal_error:
            report_bug("reading a response", internal_error)
            self._recording.end_call(None, internal_error)
        self._body_chunks = []

    def _end_unstreamed(self, text: bytes, is_exhausted: bool) -> None:
        try:
            text, response = parse_body(text)
        except ValueError:
            parse_error = HTTPError(NOT_JSON_PREFIX + text[:200].decode(errors="replace"))
            self._recording.end_call(None, parse_error if is_exhausted else GeneratorExit())
        else:
            self._end_with_response(response, text)

    def _end_with_response(self, response: Any, text: bytes = b"") -> None:
        if self._endpoint.has_envelope:
            response, text = unwrap_response(response), b""
        if type(response) is not dict:
            self._recording.end_call(response)
        elif self.scope.category == "embedder":
            summary = summarize_embeddings(response, keep_vectors=settings.records_vectors)
            self._recording.end_call(summary)
        elif not self._retain_if_pending(response):
            cancellation = GeneratorExit() if response.get("status") == "cancelled" else None
            if self._wire:
                self._wire.add_large_integers(text, response)
            if metrics := "usage" not in response and self._wire and self._wire.get_token_counts():
                if self._recording.owns_scope:
                    self._record_bedrock_metrics(metrics)
                else:
                    text, response = b"", response | {BEDROCK_METRICS: metrics}
            self._recording.end_call(_to_event_data(text, response), cancellation)

    def _retain_if_pending(self, response: Json) -> bool:
        """Store the call in `background_calls` if it is still running, and return whether it is."""
        if type(response_id := response.get("id")) is not str:
            return False
        background_calls.pop(response_id, None)
        if response.get("status") not in _PENDING_STATUSES or not self._recording.owns_scope:
            return False
        if len(background_calls) >= _MAX_BACKGROUND_CALLS:
            background_calls.pop(next(iter(background_calls))).scope.end(error=GeneratorExit())
        background_calls[response_id] = self
        return True

    def _end_stream(
        self, accumulator: StreamAccumulator, error: BaseException | None, is_exhausted: bool
    ) -> None:
        if self._splitter:
            with contextlib.suppress(ValueError):
                for document in self._splitter.flush_documents():
                    if not self._splitter.is_stream:
                        self._recording.discard_stream()  # The server sent a single document.
                        if self._wire:
                            self._wire.accumulator, self._wire.record["format"] = None, "json"
                        self._end_with_response(document)
                        return
                    # A client may discard an event that no blank line follows.
                    if self._wire and self._splitter.format == "sse":
                        self._wire.record["is_unterminated"] = True
                    self.add_document(document)
        if background_calls or not accumulator.is_complete:
            response = accumulator.assemble_output()
            if ensure_dict(response).get("background") and self._retain_if_pending(response):
                return
            # A stream in an unknown format is a list of its chunks.
            last_chunk = ensure_dict(response[-1]) if type(response) is list and response else {}
            if self._recording.owns_scope and (metrics := last_chunk.get(BEDROCK_METRICS)):
                self._record_bedrock_metrics(metrics)
        self._recording.end_stream(accumulator, error, is_exhausted=is_exhausted)


class UnrecordedExchange(Exchange):
    """Replaces an exchange that failed to start, and discards the response."""

    def __init__(self, *, is_stream: bool = False) -> None:
        self.is_stream, self._is_ended = is_stream, True

    def start_response(self, status: int, encoding: str | None) -> None:
        pass

    def add_document(self, document: Any) -> None:
        pass


def report_unrecorded_call(error: Exception, model: str, metadata: Json) -> None:
    """Report the `error` from starting a call, and count the call without its usage.

    A budget's refusal is raised, whether it is `error` or results from the count.
    """
    if isinstance(error, RelayError):
        raise error
    report_bug("recording a request", error)
    if INTERCEPTED not in metadata:
        ModelCall(None).reserve_call(get_limiters(), model, metadata)
