"""The HTTP server of ``relay ui``: authentication, response headers and routing."""

import contextlib
import re
import secrets
import select
import socket
import socketserver
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urljoin

import orjson

from relay._atof.problems import LogError
from relay._atof.text import encode_json
from relay._formats.html.page import render_served_page
from relay._store.index import QueryInterruptedError, interrupt_queries
from relay._ui.api import Parameters, StoreApi

_MAX_BODY_BYTES = 64 << 10
# The port is not checked, because a tunnel may forward another one.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_COMMON_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class _RequestError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


# Unlike this base class, `HTTPServer` looks up the host's name when it binds.
class UiServer(socketserver.ThreadingTCPServer):
    """Listens on loopback. Every request needs the token in `url`."""

    # On Windows, this option would allow binding a port that is in use.
    allow_reuse_address = not hasattr(socket, "SO_EXCLUSIVEADDRUSE")
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, api: StoreApi, title: str, port: int) -> None:
        super().__init__(("127.0.0.1", port), _RequestHandler)
        self.api = api
        self.page, self.page_policy = render_served_page(title)
        # A cookie would be sent to every other port of this host.
        self.token = secrets.token_urlsafe(24)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/?token={self.token}"
        self.launch_paths: dict[str, bool] = {}

    def create_launch_url(self) -> str:
        """Return a URL that redirects to `url` once. Other users can read a browser's arguments."""
        path = f"/launch/{secrets.token_urlsafe(24)}"
        self.launch_paths[path] = True
        return urljoin(self.url, path)


class _RequestHandler(BaseHTTPRequestHandler):
    server: UiServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, because a request line may contain the token."""

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        parameters = dict(parse_qsl(query))
        try:
            self._check_origin()
            if self.server.launch_paths.pop(path, False):
                self._send_body(HTTPStatus.SEE_OTHER, "text/plain", b"")
                return
            self._check_token(parameters.get("token") if path == "/" else None)
            content_type, body = self._route_request(path, parameters)
        except _RequestError as error:
            self._send_error(error.status, error)
        except QueryInterruptedError:
            self.close_connection = True
        except ConnectionError, TimeoutError:
            raise
        except (LogError, OSError) as error:
            self._send_error(HTTPStatus.INTERNAL_SERVER_ERROR, error)
        except ValueError as error:
            self._send_error(HTTPStatus.BAD_REQUEST, error)
        except LookupError as error:
            self._send_error(HTTPStatus.NOT_FOUND, error)
        except Exception as error:
            # Without a response, the page would report that the server has stopped.
            self._send_error(HTTPStatus.INTERNAL_SERVER_ERROR, error)
            raise
        else:
            self._send_body(HTTPStatus.OK, content_type, body)

    do_POST = do_GET

    def _check_origin(self) -> None:
        host, origin = self.headers.get("Host", ""), self.headers.get("Origin")
        if not _LOOPBACK_HOST.fullmatch(host):
            raise _RequestError(HTTPStatus.FORBIDDEN, "the Host header must name a loopback host")
        if origin not in (None, f"http://{host}"):
            raise _RequestError(HTTPStatus.FORBIDDEN, "the Origin header must be this server's")

    def _check_token(self, url_token: str | None) -> None:
        token = url_token or self.headers.get("Authorization", "").removeprefix("Bearer ")
        if not secrets.compare_digest(token.encode(), self.server.token.encode()):
            message = "the token is missing or outdated; open the URL that relay ui printed"
            raise _RequestError(HTTPStatus.FORBIDDEN, message)

    def _route_request(self, path: str, parameters: Parameters) -> tuple[str, bytes]:
        """Return the content type and the body of the response."""
        api = self.server.api
        result: object = None
        match self.command, path:
            case "GET", "/":
                return "text/html", self.server.page
            case "GET", "/api/log":
                return "application/jsonl", api.read_log(parameters)
            case "GET", "/api/version":
                result = api.read_version()
            case "GET", "/api/runs":
                with interrupt_queries(self._is_cancelled):
                    result = api.list_runs(parameters)
            case "GET", "/api/statistics":
                with interrupt_queries(self._is_cancelled):
                    result = api.compute_statistics(parameters)
            case "GET", "/api/matches":
                result = api.find_runs(parameters)
            case "GET", "/api/bundle":
                result = api.read_bundle(parameters)
            case "GET", "/api/experiments":
                result = api.compare_experiments(parameters)
            case "POST", "/api/scores":
                api.add_score(orjson.loads(self._read_body()))
            case _:
                raise LookupError(f"there is no route for {self.command} {path}")
        return "application/json", encode_json(result)

    def _read_body(self) -> bytes:
        if not re.fullmatch(r"[0-9]{1,18}", length := self.headers.get("Content-Length", "")):
            raise _RequestError(HTTPStatus.LENGTH_REQUIRED, "Content-Length is required")
        if int(length) > _MAX_BODY_BYTES:
            message = f"the request body has {length} bytes, but the limit is {_MAX_BODY_BYTES}"
            raise _RequestError(HTTPStatus.CONTENT_TOO_LARGE, message)
        return self.rfile.read(int(length))

    def _is_cancelled(self) -> bool:
        """Whether the client has closed the connection."""
        readable_sockets, _, _ = select.select([self.connection], [], [], 0)
        try:
            return bool(readable_sockets) and not self.connection.recv(1, socket.MSG_PEEK)
        except ConnectionError:
            return True

    def _send_error(self, status: HTTPStatus, error: Exception) -> None:
        self.close_connection = True  # The request's body may be unread.
        self._send_body(status, "text/plain", str(error).encode(errors="replace"))

    def _send_body(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        policy = self.server.page_policy if body is self.server.page else "default-src 'none'"
        self.send_response(status)
        for name, value in _COMMON_HEADERS.items():
            self.send_header(name, value)
        self.send_header("Content-Security-Policy", f"{policy}; frame-ancestors 'none'")
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        if status is HTTPStatus.SEE_OTHER:
            self.send_header("Location", self.server.url)
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)
