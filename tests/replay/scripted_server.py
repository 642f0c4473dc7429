"""A server that sends queued replies, and the encoders of the providers' streams."""

import json
import struct
import threading
import zlib
from typing import NamedTuple

from tests.loopback import LoopbackServer, SilentHandler


class Reply(NamedTuple):
    chunks: list[bytes]
    status: int = 200
    headers: dict[str, str] = frozendict({"content-type": "application/json"})
    #: What follows the chunks: "end" of the body, "disconnect", or "stall" until the server stops.
    ending: str = "end"


NO_RESPONSE = Reply([], status=0, ending="disconnect")


def encode_json(document, status=200, headers=frozendict()):
    return Reply([json.dumps(document).encode()], status, Reply([]).headers | headers)


def encode_sse(events):
    def encode_event(event):
        if isinstance(event, str):
            return f"data: {event}\n\n"
        return (f"event: {event['type']}\n" if "type" in event else "") + encode_event(
            json.dumps(event)
        )

    chunks = [encode_event(event).encode() for event in events]
    return Reply(chunks, headers={"content-type": "text/event-stream"})


def encode_json_lines(events):
    chunks = [json.dumps(event).encode() + b"\n" for event in events]
    return Reply(chunks, headers={"content-type": "application/x-ndjson"})


def encode_aws_events(events):
    def encode_event(event):
        ((name, payload),) = event.items()
        kind = "exception" if name.endswith("Exception") else "event"
        headers = b"".join(
            bytes([len(key)]) + key.encode() + b"\x07" + len(value).to_bytes(2) + value.encode()
            for key, value in {":message-type": kind, f":{kind}-type": name}.items()
        )
        body = json.dumps(payload).encode()
        prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
        message = prelude + zlib.crc32(prelude).to_bytes(4) + headers + body
        return message + zlib.crc32(message).to_bytes(4)

    content_type = "application/vnd.amazon.eventstream"
    return Reply(list(map(encode_event, events)), headers={"content-type": content_type})


class _Handler(SilentHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.requests.append((self.path, self.headers, body))
        reply, self.close_connection = self.server.replies.pop(0), True
        if reply.status:
            self.send_response(reply.status)
            headers = {**reply.headers, "transfer-encoding": "chunked", "connection": "close"}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in reply.chunks + [b""] * (reply.ending == "end"):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        if reply.ending == "stall":
            self.server.stop_event.wait()


class ScriptedServer(LoopbackServer):
    def __init__(self):
        super().__init__(_Handler)
        self.replies, self.requests, self.stop_event = [], [], threading.Event()

    def __exit__(self, *exc_info):
        self.stop_event.set()
        super().__exit__(*exc_info)
