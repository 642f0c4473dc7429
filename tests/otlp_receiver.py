"""An OTLP collector on loopback that decodes the spans in each request."""

import contextlib
import threading
import time

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages

from tests.loopback import LoopbackServer, SilentHandler


def get_spans(request):
    return [
        span
        for resource in request.resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def get_attributes(item):
    return {
        attribute.key: getattr(attribute.value, attribute.value.WhichOneof("value"))
        for attribute in item.attributes
    }


class Handler(SilentHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["content-length"])), self.server
        server.requests.append((self.path, self.headers))
        server.times.append(time.monotonic())
        status = (
            server.statuses.pop(0) if server.statuses else 413 if len(body) > server.limit else 200
        )
        if status is None:
            server.released.wait(120)
            return
        if status == 200:
            server.spans += get_spans(messages.ExportTraceServiceRequest.FromString(body))
        self.send_response(status)
        self.send_header("retry-after", server.retry_after)
        self.send_header("content-type", "application/json" * server.body.startswith(b"{"))
        self.send_header("location", "/elsewhere")
        self.end_headers()
        self.wfile.write(server.body)


@contextlib.contextmanager
def run_receiver():
    with LoopbackServer(Handler) as server:
        vars(server).update(
            spans=[], times=[], requests=[], statuses=[], limit=1 << 30, released=threading.Event()
        )
        server.retry_after, server.body = "0", b""
        yield server
        server.released.set()
