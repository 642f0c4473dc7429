"""Sends spans to a collector, and interprets its response by the OTLP specification.

OpenTelemetry's exporters send the requests, because they implement every ``OTEL_EXPORTER_OTLP_*``
setting. They report only success or failure, so the client intercepts the response.
"""

import email.utils
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import attrs
lazy from google.rpc.error_details_pb2 import RetryInfo
lazy from google.rpc.status_pb2 import Status

from relay._util.extras import require_extra

with require_extra("otlp", "OtlpSink"):
    import requests
    from google.protobuf.json_format import Parse, ParseError
    from google.protobuf.message import DecodeError
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.sdk.trace.export import SpanExporter

_RETRYABLE_STATUSES = (429, 502, 503, 504)
_STATUS_TOO_LARGE = 413
_RETRYABLE_GRPC_CODES = (
    "CANCELLED DEADLINE_EXCEEDED ABORTED OUT_OF_RANGE UNAVAILABLE DATA_LOSS".split()
)


@attrs.frozen
class ExportResult:
    """A collector's response to one request."""

    cause: str = ""
    #: The number of spans that it rejected permanently. None means all of them.
    rejected_count: int | None = 0
    is_too_large: bool = False
    #: If set, no span was accepted, and the request must be retried after this many seconds.
    retry_after: float | None = None


class OtlpClient:
    def __init__(self, endpoint: str | None, headers: Mapping[str, str] | None) -> None:
        protocols = (os.getenv(f"OTEL_EXPORTER_OTLP_{infix}PROTOCOL") for infix in ("TRACES_", ""))
        is_grpc = next(filter(None, protocols), None) == "grpc"
        self._result: ExportResult | None = None
        self._next_attempt_time = 0.0
        self._cause = ""
        create_exporter = self._create_grpc_exporter if is_grpc else self._create_http_exporter
        self._exporter = create_exporter(endpoint, dict(headers) if headers else None)

    def close(self) -> None:
        self._exporter.shutdown()

    def send_spans(self, spans: Sequence[ReadableSpan]) -> ExportResult:
        """Send spans and return the result. Raises `ConnectionError` if they must be retried."""
        if time.monotonic() >= self._next_attempt_time:
            self._result = None
            self._exporter.export(spans)
            result = self._result or ExportResult("no response", retry_after=0)
            if result.retry_after is None:
                return result
            self._next_attempt_time = time.monotonic() + result.retry_after
            self._cause = result.cause
        raise ConnectionError(f"the collector is not accepting spans ({self._cause})")

    def _create_http_exporter(
        self, endpoint: str | None, headers: dict[str, str] | None
    ) -> SpanExporter:
        if endpoint and urlsplit(endpoint).scheme not in ("http", "https"):
            raise ValueError("endpoint must begin with http:// or https://")
        if endpoint and urlsplit(endpoint).path in ("", "/"):
            endpoint = endpoint.rstrip("/") + "/v1/traces"

        def capture_result(response: requests.Response, **_: object) -> None:
            self._result = _parse_http_response(response)
            # Report success, or the exporter would do its own retries and logging.
            response.status_code = 200

        session = requests.Session()
        session.hooks["response"].append(capture_result)
        return OTLPSpanExporter(endpoint, headers=headers, session=session)

    def _create_grpc_exporter(
        self, endpoint: str | None, headers: dict[str, str] | None
    ) -> SpanExporter:
        with require_extra("otlp-grpc", "OTLP over gRPC"):
            import grpc
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter

        exporter = trace_exporter.OTLPSpanExporter(endpoint, headers=headers)
        stub: Any = exporter._client
        export = stub.Export

        def capture_result(*args: Any, **kwargs: Any) -> None:
            try:
                self._result = _parse_success(export(*args, **kwargs))
            except grpc.RpcError as error:
                self._result = _parse_grpc_error(error)

        stub.Export = capture_result
        return exporter


def _parse_success(response: ExportTraceServiceResponse) -> ExportResult:
    partial_success = response.partial_success
    return ExportResult(partial_success.error_message[:200], max(partial_success.rejected_spans, 0))


def _parse_http_response(response: requests.Response) -> ExportResult:
    status, cause = response.status_code, f"HTTP {response.status_code}"
    if status in _RETRYABLE_STATUSES:
        delay = _parse_retry_after(response.headers.get("retry-after", "0"))
        return ExportResult(cause, retry_after=delay)
    if response.is_redirect:  # Following it would leak credentials in the headers to another host.
        return ExportResult(
            f"{cause}, which redirects to {response.headers['location'][:200]}", None
        )
    if status >= 300:
        return ExportResult(cause, None, is_too_large=status == _STATUS_TOO_LARGE)
    try:
        if "json" in response.headers.get("content-type", ""):
            return _parse_success(Parse(response.text, ExportTraceServiceResponse(), True))
        return _parse_success(ExportTraceServiceResponse.FromString(response.content))
    except DecodeError, ParseError:
        # Some backends acknowledge with plain text, which counts as success.
        return ExportResult()


def _parse_retry_after(retry_after: str) -> float:
    """Parse ``Retry-After``, which is a number of seconds or a date, as seconds from now."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    return email.utils.mktime_tz(date) - time.time() if date else 0


def _parse_grpc_error(error: Any) -> ExportResult:
    code = error.code().name
    cause, delay = f"gRPC {code}", _parse_grpc_delay(dict(error.trailing_metadata() or ()))
    if code in _RETRYABLE_GRPC_CODES or (code == "RESOURCE_EXHAUSTED" and delay is not None):
        return ExportResult(cause, retry_after=delay or 0)
    # Without a delay, RESOURCE_EXHAUSTED means that the message is too large.
    return ExportResult(cause, None, is_too_large=code == "RESOURCE_EXHAUSTED")


def _parse_grpc_delay(trailers: dict[str, bytes]) -> float | None:
    """Return the seconds in ``RetryInfo``, which is in the status's details or its own trailer."""
    details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
    retry_info = next((detail.value for detail in details if detail.Is(RetryInfo.DESCRIPTOR)), None)
    retry_info = trailers.get("google.rpc.retryinfo-bin", retry_info)
    if retry_info is None:
        return None
    return float(RetryInfo.FromString(retry_info).retry_delay.ToTimedelta().total_seconds())
