"""Encodes events as the body of a stream. It is the inverse of `StreamSplitter`."""

import base64
import struct
import zlib
from typing import Any

from relay._http.bodies import END_OF_STREAM, INVALID_EVENT, encode_body
from relay._util.dicts import ensure_dict

type NamedEvent = tuple[str | None, Any]


def infer_event_name(document: Any, stream_format: str) -> str | None:
    """Return the name that a provider would give to the event of `document`."""
    fields = ensure_dict(document)
    if stream_format == "sse":
        return fields.get("type") or fields.get("event_type")
    return "exception" if any(key.endswith("Exception") for key in fields) else None


def encode_stream(events: list[NamedEvent], stream_format: str) -> tuple[bytes, dict[str, str]]:
    """Return the body of a stream, and its default headers."""
    match stream_format:
        case "aws" | "aws_chunks":
            is_wrapped = stream_format == "aws_chunks"
            content_type = "application/vnd.amazon.eventstream"
            body = b"".join(_encode_aws_message(*event, is_wrapped=is_wrapped) for event in events)
        case "jsonl":
            content_type = "application/x-ndjson"
            body = b"".join(_encode_document(document) + b"\n" for _, document in events)
        case "array":
            content_type = "application/json"
            body = b"[%b]" % b",\r\n".join(_encode_document(document) for _, document in events)
        case _:
            content_type = "text/event-stream"
            body = b"".join(_encode_server_sent_event(*event) for event in events)
    return body, {"content-type": content_type}


def _encode_document(document: Any) -> bytes:
    if document is END_OF_STREAM:
        return b"[DONE]"
    return b"{" if document is INVALID_EVENT else encode_body(document)


def _encode_server_sent_event(name: str | None, document: Any) -> bytes:
    name_line = f"event: {name}\n".encode() if name else b""
    return b"%bdata: %b\n\n" % (name_line, _encode_document(document))


def _encode_aws_message(message_type: str | None, document: Any, *, is_wrapped: bool) -> bytes:
    if is_wrapped and not message_type:
        document = {"chunk": {"bytes": base64.b64encode(_encode_document(document)).decode()}}
    event_type, payload = next(iter(ensure_dict(document).items()), ("unknown", {}))
    message_type = message_type or "event"
    header_values = {":message-type": message_type, ":content-type": "application/json"}
    if message_type == "error":
        header_values |= {f":error-{key}": str(value) for key, value in payload.items()}
    else:
        header_values[f":{message_type}-type"] = event_type
    headers = b"".join(
        b"%c%b\x07%b%b" % (len(name), name, len(value).to_bytes(2), value)
        for name, value in ((name.encode(), text.encode()) for name, text in header_values.items())
    )
    body = encode_body(payload)
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + zlib.crc32(prelude).to_bytes(4) + headers + body
    return message + (zlib.crc32(message) ^ (document is INVALID_EVENT)).to_bytes(4)
