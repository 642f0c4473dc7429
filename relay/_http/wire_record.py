"""Builds ``relay.wire``: what a replay needs to know of a response, besides the event's data."""

import contextlib
import math
import time
from collections.abc import Mapping
from typing import Any
lazy from email.utils import parsedate_to_datetime

from relay._atof.constants import Json
from relay._atof.text import encode_json
from relay._bus.reporting import report_bug
from relay._http.bodies import END_OF_STREAM, INVALID_EVENT, StreamSplitter, find_large_integers
from relay._http.references import ReferenceEncoder
from relay._providers.stream_events import StreamEventLog
from relay._redaction.redactor import get_configured_redactor
from relay._scopes.stream_accumulator import StreamAccumulator
from relay._values.snapshot import take_snapshot

#: The strings that represent the events which are not JSON documents.
EVENT_MARKERS = {"[DONE]": END_OF_STREAM, "[INVALID]": INVALID_EVENT}
#: The ``interruption`` of a body that the program closed, or stopped waiting for.
CLOSED, CANCELLED = "closed", "cancelled"
JSON_TYPE = "application/json"

# SDKs act on these headers. Request ids and dates are omitted, so that a recording is stable.
_ERROR_HEADERS = (
    *("content-type", "retry-after", "retry-after-ms", "x-should-retry"),
    *("x-amzn-errortype", "x-amz-retry-after"),
)
_INVOKE_HEADERS = ("x-amzn-bedrock-input-token-count", "x-amzn-bedrock-output-token-count")
_MAX_HEADER_LENGTH = 256


def select_headers(status: int, headers: Mapping[str, str], *, is_invoke: bool) -> dict[str, str]:
    """Return the headers of a response that are recorded."""
    names = _ERROR_HEADERS if status >= 300 else ("content-type", *_INVOKE_HEADERS * is_invoke)
    headers = {name: value[:_MAX_HEADER_LENGTH] for name in names if (value := headers.get(name))}
    if "retry-after" in headers:
        with contextlib.suppress(ValueError):  # A date would be in the past during a replay.
            delay = parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
            headers["retry-after"] = str(max(math.ceil(delay), 0))
    return headers


class WireRecorder:
    """The wire form of one response. It has no reference to the scope that holds it."""

    def __init__(
        self,
        status: int,
        headers: dict[str, str],
        accumulator: StreamAccumulator | None,
        splitter: StreamSplitter | None,
    ) -> None:
        self.record: Json = {"status": status, "headers": headers}
        self.accumulator, self.splitter = accumulator, splitter

    def mark_interrupted(self, error: BaseException | None, *, has_length: bool = False) -> None:
        """Record why the body was not read to its end."""
        if isinstance(error, Exception):
            self.record["interruption"] = type(error).__name__
            if has_length:
                self.record["has_length"] = True
        else:
            is_closed = error is None or isinstance(error, GeneratorExit)
            self.record["interruption"] = CLOSED if is_closed else CANCELLED

    def add_large_integers(self, text: bytes, response: Json) -> None:
        """Record the integers of `text` that are floats in `response`, unless they are redacted."""
        if integers := find_large_integers(text):
            redactor = get_configured_redactor()
            json = take_snapshot(redactor.redact_value(response) if redactor else response)
            if integers := [digits for digits in integers if take_snapshot(float(digits)) in json]:
                self.record["large_integers"] = integers

    def get_token_counts(self) -> Json | None:
        """Return InvokeModel's token counts, which the bodies of some models lack."""
        headers = self.record["headers"]
        input_count, output_count = (headers.get(name, "") for name in _INVOKE_HEADERS)
        if not (input_count.isdecimal() and output_count.isdecimal()):
            return None
        return {"inputTokenCount": int(input_count), "outputTokenCount": int(output_count)}

    def build_record(self, output: Any) -> bytes | None:
        """Encode the record for an end event whose data is `output`. None if it is implied."""
        record, accumulator = self.record, self.accumulator
        if not accumulator:
            headers = {"content-type": JSON_TYPE} | record["headers"]
            is_plain = len(record) == 2 and record["status"] == 200 and len(headers) == 1
            is_implied = is_plain and headers["content-type"].startswith(JSON_TYPE)
            return None if is_implied else take_snapshot(record)
        record["format"] = (self.splitter and self.splitter.format) or "sse"
        try:
            # An enclosing scope may have recorded its own result instead of the response.
            if accumulator.is_output(output):
                if not accumulator.is_stopped:
                    self.mark_interrupted(None)
                if accumulator.event_log.is_oversized:
                    return take_snapshot(record | {"is_truncated": True})
                if accumulator.event_log.is_truncated:
                    return take_snapshot(record)
                record = record | self._encode_events(accumulator.event_log, output)
                with contextlib.suppress(ValueError):  # It has NaN or a lone surrogate.
                    return encode_json(record)
        except RecursionError:
            pass
        except Exception as error:
            report_bug("recording a stream's events", error)
        return take_snapshot(record)

    def _encode_events(self, event_log: StreamEventLog, output: Any) -> Json:
        events, order = event_log.events, event_log.list_order()
        markers = {id(marker): text for text, marker in EVENT_MARKERS.items()}
        documents = [event.document for event in events if id(event.document) not in markers]
        fields: Json = {"order": order} if order else {}
        if type(output) is dict:
            encoder = ReferenceEncoder(output)
            documents = encoder.encode_events(documents)
            fields |= {"values": encoder.values} if encoder.values else {}
        elif len(documents) == len(output or ()) and type(output) is not str:
            documents = [f"/{index}" for index in range(len(documents))]  # An unknown format.
        else:
            return fields
        # A program that stops early may be counting deltas, so it must get the same ones again.
        has_lengths = order or self.record.get("interruption") in (CLOSED, CANCELLED)
        entries, remaining_documents = [], iter(documents)
        for name, document, fragments in events:
            entry = [name, markers.get(id(document)) or next(remaining_documents)]
            entries.append([*entry, [*map(len, fragments)]] if has_lengths and fragments else entry)
        return fields | {"events": entries}
