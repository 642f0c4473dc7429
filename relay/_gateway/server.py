"""The gateway's listener, and the routes that admit requests to it."""

import asyncio
import base64
import contextlib
import contextvars
import functools
import secrets
import socket
import weakref
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlsplit

from relay._gateway.connection import Connection, Head, RemoteProtocolError
from relay._gateway.descriptors import redirect_to_null
from relay._gateway.errors import GatewayError, build_error_reply
from relay._gateway.event_loop import LoopThread
from relay._gateway.forwarding import ForwardedRequest, write_reply
from relay._gateway.proxies import find_proxy_url, get_proxy_variable
from relay._gateway.routing import Router
from relay._gateway.tunnels import check_direct_connection, serve_plain_request, serve_tunnel
from relay._gateway.upstreams import Upstream
from relay._http.redirects import pending_redirect
from relay._http.replies import Reply
from relay._http.tunneling import leave_sdk_boundary
from relay._redaction.known_secrets import known_secrets
from relay._util.platform import raise_descriptor_limit, register_at_fork
lazy from relay._gateway.websocket import ForwardedWebSocket

_HOST = "127.0.0.1"
# The Node.js preload requests this path, followed by a host, before it connects to that host.
_CONNECTION_CHECK_PREFIX = ":connect/"
# It starts a connection with a request for this path and an origin, which gets no response. The
# other requests on that connection are for the origin.
_ORIGIN_PREFIX = ":origin/"
# How long the rest of a rejected request is discarded, so that its client can read the error.
_LINGER_TIMEOUT = 5.0
_running_gateways: set[Gateway] = set()


class Route:
    """A token, the upstreams that it gives access to, and the context of its requests."""

    def __init__(
        self, gateway: Gateway, upstreams: Mapping[str, str], context: contextvars.Context
    ) -> None:
        self._gateway = gateway
        self._token = gateway._token_prefix + secrets.token_hex(8)
        self._router = Router(f"/{self._token}/", gateway._connections.add)
        #: The providers' hosts that a replay or a limit does not refuse a tunnel to.
        self.allowed_hosts: set[str] = set()
        #: The program's original proxy variables. None unless this route is its proxy.
        self._proxy_environment: Mapping[str, str] | None = None
        for name, url in upstreams.items():
            self.add_upstream(name, url)
        self._context = context.copy()
        self._context.run(leave_sdk_boundary)
        self._context.run(pending_redirect.set, None)
        self._tasks: set[asyncio.Task[None]] = set()

    def add_upstream(self, name: str, url: str) -> str:
        """Add an upstream, and return its URL at the gateway. An invalid URL raises ValueError."""
        self._router.add_upstream(name, url)
        return self.get_base_url(name)

    def get_base_url(self, name: str) -> str:
        """Return the URL that replaces the base URL of upstream `name`."""
        return f"http://{self.address}/{self._token}/{quote(name, safe='')}"

    def enable_proxy(self, environment: Mapping[str, str], scheme: str = "https") -> str:
        """Return the proxy URL for `scheme`, for a program that would have had `environment`."""
        self._proxy_environment = environment
        return f"http://{scheme}:{self._token}@{self.address}"

    @property
    def address(self) -> str:
        return f"{_HOST}:{self._gateway.port}"

    def close(self) -> None:
        """Revoke the token, and interrupt the calls in flight. They are recorded on return."""
        if self._token in self._gateway._routes:
            self._gateway._thread.run_coroutine(self._end_calls)

    async def _end_calls(self) -> None:
        if not self._gateway._routes.pop(self._token, None):
            return
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._router.close()

    def _create_proxied_upstream(self, request: Head, target: str) -> Upstream:
        """Return the origin of a request to the proxy, as the program would have reached it."""
        if (environment := self._proxy_environment) is None:
            raise GatewayError(403, "this route is not a proxy")
        is_tunnel = request.method == b"CONNECT"
        url = urlsplit(f"https://{target}" if is_tunnel else target)
        # The username says which variable the client read. npm reads HTTPS_PROXY for plain HTTP.
        scheme = "http" if _get_proxy_credentials(request)[0] == "http" else "https"
        proxy_url = find_proxy_url(environment, scheme)
        if not (proxy_url or is_tunnel):
            proxy_url = find_proxy_url(environment, url.scheme)
        variables = {
            "all_proxy": proxy_url,
            "no_proxy": f"{get_proxy_variable(environment, 'no_proxy')},{self.address}",
        }
        return Upstream(
            None, f"{url.scheme}://{url.netloc}", self._gateway._connections.add, variables
        )

    async def _serve_request(self, client: Connection, request: Head, url: str | None) -> None:
        """Serve a request whose `url` is what follows the token, or None if it is for the proxy."""
        try:
            method, target = request.method.decode(), request.target.decode("latin-1")
            if url is None:
                upstream = self._create_proxied_upstream(request, target)
                if method == "CONNECT":
                    host = upstream.origin[1]
                    if host not in self.allowed_hosts and self._router.is_provider(upstream):
                        check_direct_connection(host)
                    return await serve_tunnel(client, upstream)
                is_plain = upstream.origin[0] == "http"
                if is_plain and not self._router.is_model_request(
                    upstream, method, urlsplit(target).path
                ):
                    return await serve_plain_request(client, request, upstream)
                destination = self._router.resolve_url(method, target)
            elif url.startswith(_CONNECTION_CHECK_PREFIX):
                request.is_keep_alive = False
                check_direct_connection(unquote(url.removeprefix(_CONNECTION_CHECK_PREFIX)))
                return write_reply(client, request, Reply(200, {}, b""))
            elif url.startswith(_ORIGIN_PREFIX):
                client.target_prefix = request.target.replace(_ORIGIN_PREFIX.encode(), b"", 1)
                await client.read_chunks()
                return None
            else:
                destination = self._router.resolve_request(method, url)
            request_type = ForwardedWebSocket if request.is_upgrade else ForwardedRequest
            await request_type(client, request, self._router, destination).serve_request()
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # An intercept may raise anything, even `SystemExit`.
            await _reject_request(client, request, error)


class Gateway:
    """Serves on 127.0.0.1, from one background thread. Intercepts run on that thread."""

    def __init__(self, port: int = 0) -> None:
        #: The port to listen on. `start` replaces 0 with the port that the system assigned.
        self.port = port
        # A tool may print any route's URL. A common prefix makes them one secret to redact.
        self._token_prefix = secrets.token_hex(16)
        self._thread = LoopThread()
        self._routes: dict[str, Route] = {}
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._rejection_tasks: set[asyncio.Task[None]] = set()
        self._server: asyncio.Server | None = None

    def start(self) -> None:
        """Start listening, or raise `OSError` if the port is unavailable."""
        self._thread.start()
        try:
            self._thread.run_coroutine(self._start_server)
        except BaseException:
            self._thread.stop()
            raise
        _running_gateways.add(self)

    def stop(self) -> None:
        """Close every route and connection. The calls in flight are recorded as interrupted."""
        _running_gateways.discard(self)
        self._thread.run_coroutine(self._stop_server)
        self._thread.stop()

    def suspend(self) -> set[int]:
        """Stop serving, so that a forked child can `resume`. Return the descriptors it needs."""
        descriptors = self._thread.suspend()
        _running_gateways.discard(self)
        return descriptors | self._list_descriptors()

    def resume(self) -> None:
        self._thread.resume()
        _running_gateways.add(self)

    @property
    def has_requests(self) -> bool:
        return any(route._tasks for route in self._routes.values())

    def add_route(self, upstreams: Mapping[str, str], context: contextvars.Context) -> Route:
        """Add a route to `upstreams`, which maps names to base URLs.

        Each request is handled in a copy of `context`. An invalid URL raises `ValueError`.
        """
        known_secrets.add_secret(self._token_prefix.encode())
        route = Route(self, upstreams, context)
        self._routes[route._token] = route
        return route

    async def _start_server(self) -> None:
        create_protocol = functools.partial(Connection, is_server=True, on_open=self._accept_client)
        self._server = await asyncio.get_running_loop().create_server(
            create_protocol, _HOST, self.port, backlog=socket.SOMAXCONN
        )
        self.port = self._server.sockets[0].getsockname()[1]

    async def _stop_server(self) -> None:
        if self._server:
            self._server.close()
        for route in list(self._routes.values()):
            await route._end_calls()
        for connection in list(self._connections):
            connection.transport.abort()
        await asyncio.gather(*self._rejection_tasks, return_exceptions=True)
        await asyncio.sleep(0)  # An aborted transport closes its socket in the next iteration.

    def _accept_client(self, client: Connection) -> None:
        self._connections.add(client)
        # Each client needs a second descriptor for its upstream. The limit is raised only on
        # demand, because a child that starts afterwards inherits it.
        raise_descriptor_limit(3 * client.socket.fileno())
        client.on_head = self._start_request

    def _start_request(self, client: Connection, request: Head) -> None:
        """Serve `request` in a task that starts at once, without an iteration of the loop."""
        url: str | None = None
        if request.target.startswith(b"/"):
            target = client.target_prefix + request.target
            token, _, url = target[1:].decode("latin-1").partition("/")
        else:
            token = _get_proxy_credentials(request)[1]
        if route := self._routes.get(token):
            coroutine = route._serve_request(client, request, url)
            tasks, context = route._tasks, route._context.copy()
        else:
            # A client such as Git sends a proxy's credentials only after status 407.
            status = 407 if url is None else 403
            error = GatewayError(status, "the URL's token is missing, incorrect or revoked")
            coroutine = _reject_request(client, request, error)
            tasks, context = self._rejection_tasks, contextvars.Context()
        task = asyncio.Task(coroutine, loop=client.loop, context=context, eager_start=True)
        tasks.add(task)
        # A WebSocket must first read the frames that precede its end.
        client.on_close = None if request.is_upgrade else task.cancel

        def finish_request(task: asyncio.Task[None]) -> None:
            tasks.discard(task)
            client.on_close = None
            if task.cancelled() or request.is_upgrade or not request.is_keep_alive:
                client.close()
            elif not client.transport.is_closing():
                client.on_head = self._start_request
                client.dispatch_head()

        task.add_done_callback(finish_request)

    def _list_descriptors(self) -> set[int]:
        sockets = [item.socket for item in self._connections]
        listeners = self._server.sockets if self._server else ()
        return {item.fileno() for item in (*sockets, *listeners)} - {-1}

    def release_sockets(self) -> None:
        """Drop this process's copies of the sockets, which another process serves and closes."""
        redirect_to_null(self._list_descriptors())


def _release_inherited_sockets() -> None:
    while _running_gateways:
        _running_gateways.pop().release_sockets()


register_at_fork(after_in_child=_release_inherited_sockets)


def _get_proxy_credentials(request: Head) -> tuple[str, str]:
    credentials = request.headers.get("proxy-authorization", "").rpartition(" ")[2]
    with contextlib.suppress(ValueError):
        return base64.b64decode(credentials).decode().partition(":")[::2]
    return "", ""


async def _reject_request(client: Connection, request: Head, error: BaseException) -> None:
    request.is_keep_alive &= request.is_body_read
    reply = build_error_reply(request, error)
    if client.target_prefix and reply.status == 502:  # The client expects a connection error.
        client.reset()
        return
    write_reply(client, request, reply)
    if request.is_body_read:
        return
    # Closing before the end of the body would reset the connection.
    with contextlib.suppress(TimeoutError, RemoteProtocolError):
        async with asyncio.timeout(_LINGER_TIMEOUT):
            while not (request.is_upgrade or (await client.read_chunks())[1]):
                pass
