"""A client and an upstream that exchange exact bytes with a gateway."""

import _socket
import contextlib
import contextvars
import http.client
import io
import json
import socket
from urllib.parse import urlsplit

from relay._gateway.server import Gateway

TIMEOUT = 20
CHAT_REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


@contextlib.contextmanager
def serve_route(**upstreams):
    """Yield a route in the current context. Its calls have been recorded when the block ends."""
    gateway = Gateway()
    gateway.start()
    try:
        yield gateway.add_route(upstreams, contextvars.copy_context())
    finally:
        gateway.stop()


class Client(io.RawIOBase):
    """Uses `_socket`, so that, like another process, it is neither instrumented nor blocked."""

    def __init__(self, base_url):
        url = urlsplit(base_url)
        self.base_path, self.socket = url.path, _socket.socket()
        self.socket.settimeout(TIMEOUT)
        self.socket.connect((url.hostname, url.port))

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.socket.recv_into(buffer)

    def makefile(self, mode):
        return io.BufferedReader(self)

    def close(self):
        pass  # `HTTPResponse` closes its file, and the connection must remain usable.

    def __exit__(self, *exc_info):
        self.socket.close()

    def send_request(self, path, body=CHAT_REQUEST, *headers, method="POST"):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if not any(header.startswith(("content-length", "transfer-")) for header in headers):
            headers += (f"content-length: {len(body)}",)
        lines = [f"{method} {self.base_path}{path} HTTP/1.1", "host: other.invalid", *headers]
        self.socket.sendall("\r\n".join([*lines, "\r\n"]).encode() + body)

    def read_response(self, method=None):
        response = http.client.HTTPResponse(self, method=method)
        response.begin()
        return response


def post(base_url, path="/chat/completions", body=CHAT_REQUEST, *headers):
    """Return the response, with its bytes as ``body``."""
    with Client(base_url) as client:
        client.send_request(path, body, *headers)
        response = client.read_response()
        response.body = response.read()
        return response


def get_error_message(response):
    return json.loads(response.body)["error"]["message"]


def read_request(connection):
    """Return the lines of a request's head, and its body."""
    with connection.makefile("rb") as file:
        lines = list(iter(lambda: file.readline().decode().rstrip(), ""))
        lengths = [line[15:] for line in lines if line.lower().startswith("content-length:")]
        return lines, file.read(int(lengths[0]) if lengths else 0)


class ManualUpstream:
    """Accepts connections, which the test itself reads and writes."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._listener.settimeout(TIMEOUT)
        self.connections = []
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def accept_connection(self):
        connection, _ = self._listener.accept()
        connection.settimeout(TIMEOUT)
        self.connections.append(connection)
        return connection

    def accept_request(self):
        connection = self.accept_connection()
        return connection, *read_request(connection)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for item in (self._listener, *self.connections):
            item.close()
