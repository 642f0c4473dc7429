"""Connects to the configured upstreams, through the proxy and with the CAs of the environment."""

import _socket
import asyncio
import base64
import contextlib
import functools
import os
import re
import ssl
import time
from asyncio.staggered import staggered_race
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from relay._gateway.connection import Connection, Head, Headers, RemoteProtocolError, encode_head
from relay._gateway.errors import ConnectError, GatewayError
from relay._gateway.proxies import SOCKS_SCHEMES, request_socks_tunnel, select_proxy
from relay._http.adapter import Target
from relay._http.isolation import is_forwarding
from relay._util.threads import BackgroundThread

# OpenSSL itself reads SSL_CERT_FILE and SSL_CERT_DIR.
_CA_FILE_VARIABLES = (
    *("NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "CODEX_CA_CERTIFICATE"),
)
# It covers name resolution, a proxy's tunnel and TLS, and equals that of `fetch` in Node.js.
_CONNECT_TIMEOUT = 10.0
SCHEME_PORTS = {"http": 80, "https": 443}
# The scheme of the Node.js preload's proxy, which is sent HTTPS requests too without a tunnel.
_FORWARDER_SCHEME = "forwarder"
# A NAT or a load balancer may drop a connection that is idle for longer, without closing it.
_MAX_IDLE_SECONDS = 50.0
_search_parent_segment = re.compile(r"[/\\]\.\.(?:[/\\;]|\Z)").search


class Upstream:
    """One base URL, and its idle connections.

    Without a `name`, it is an origin that the program or a redirect chose. `environment` has the
    proxy variables, and `excluded_names` are the lowercase headers that it is not sent.
    """

    def __init__(
        self,
        name: str | None,
        base_url: str,
        on_open: Callable[[Connection], None],
        environment: Mapping[str, str] = os.environ,
        excluded_names: tuple[bytes, ...] = (),
    ) -> None:
        self._name, self._on_open, self.excluded_names = name, on_open, excluded_names
        self._url = url = urlsplit(base_url)
        if url.scheme not in SCHEME_PORTS or not url.hostname:
            raise ValueError(f"the base URL of upstream {name!r} must be an http or https URL")
        self._host = (
            url.hostname if url.hostname.isascii() else url.hostname.encode("idna").decode()
        )
        self._port = url.port or SCHEME_PORTS[url.scheme]
        host = f"[{self._host}]" if ":" in self._host else self._host
        self.address = f"{host}:{self._port}"
        self._authority = (self.address if url.port else host).encode()
        self.base_path = quote(url.path.rstrip("/"), safe="/%:@!$&'()*+,;=")
        self._proxy_url = select_proxy(environment, url.scheme, self._host, self._port)
        self._is_forwarded = bool(self._proxy_url and self._proxy_url.scheme == _FORWARDER_SCHEME)
        self._has_socks_proxy = bool(self._proxy_url and self._proxy_url.scheme in SOCKS_SCHEMES)
        self.origin = url.scheme, self._host, self._port
        self._credentials = _build_basic_credentials(b"Authorization", url)
        self.get_target = functools.lru_cache(16)(self._build_target)
        self._idle_connections: list[tuple[Connection, float]] = []
        self._proxied_copies: dict[str, Upstream] = {}

    def get_proxied_copy(self, proxy_url: str) -> Upstream:
        """Return this upstream as reached through `proxy_url`, whatever the environment has."""
        if not (copy := self._proxied_copies.get(proxy_url)):
            environment, url = {"all_proxy": proxy_url}, self._url.geturl()
            copy = Upstream(self._name, url, self._on_open, environment, self.excluded_names)
            if not copy._is_forwarded:  # A forwarder's URL and connection serve one request.
                self._proxied_copies[proxy_url] = copy
        return copy

    def _build_target(self, method: str, path: str, query: str) -> Target:
        if _search_parent_segment(unquote(path)):
            raise GatewayError(400, "the request's path must not have a '..' segment")
        if self._name == "anthropic":
            # Anthropic's SDKs add /v1 to the base URL. Vercel's expects the base URL to have it.
            if not self.base_path and path.startswith("/messages"):
                path = f"/v1{path}"
            elif self.base_path.endswith("/v1") and path.startswith("/v1/"):
                path = path.removeprefix("/v1")
        query = "&".join(filter(None, (self._url.query, query)))
        path = self.base_path + path or "/"
        base_path = f"{self.base_path}/" if self._name else None
        return Target(method, self._host, self._port, path, query, base_path)

    async def send_request(
        self, target: Target, headers: Headers, body: list[bytes], version: str = "1.1"
    ) -> Connection:
        """Write a request, and return its connection. `headers` may start with a ``Host``."""
        path = (f"{target.path}?{target.query}" if target.query else target.path).encode("latin-1")
        if not (headers and headers[0][0] == b"Host"):
            headers = [(b"Host", self._authority), *headers]
        if self._credentials and all(name.lower() != b"authorization" for name, _ in headers):
            headers = headers + self._credentials
        with is_forwarding.set(True):
            connection = self._pop_idle_connection() or await self._open_connection()
            is_plain = self._url.scheme == "http" and not self._has_socks_proxy
            if self._proxy_url and (is_plain or self._is_forwarded):
                path = b"%b://%b%b" % (self._url.scheme.encode(), self._authority, path)
                headers = headers + _build_basic_credentials(
                    b"Proxy-Authorization", self._proxy_url
                )
            start_line = b"%b %b HTTP/%b" % (target.method.encode(), path, version.encode())
            connection.write_chunks([encode_head(start_line, headers), *body])
        return connection

    async def open_tunnel(self) -> Connection:
        """Return a connection to this origin that carries raw bytes, such as a client's TLS."""
        with is_forwarding.set(True):
            return await self._open_connection(is_tunnel=True)

    def release_connection(self, connection: Connection) -> None:
        """Keep `connection`, whose response has been read, for another request."""
        if connection.transport.get_write_buffer_size():  # The response preceded the request's end.
            connection.transport.abort()
        else:
            self._idle_connections.append((connection, time.monotonic()))

    def close(self) -> None:
        for copy in self._proxied_copies.values():
            copy.close()
        while self._idle_connections:
            self._idle_connections.pop()[0].transport.abort()

    def _pop_idle_connection(self) -> Connection | None:
        while self._idle_connections:
            connection, idle_since = self._idle_connections.pop()
            is_recent = time.monotonic() - idle_since < _MAX_IDLE_SECONDS
            if is_recent and connection.is_reusable():
                return connection
            connection.transport.abort()
        return None

    async def _open_connection(self, *, is_tunnel: bool = False) -> Connection:
        proxy = self._proxy_url
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                return await self._establish_connection(is_tunnel)
        except (OSError, ValueError) as error:
            route = f" through the proxy {proxy.hostname}" if proxy else ""
            is_timeout = isinstance(error, TimeoutError)
            cause = f"timed out after {_CONNECT_TIMEOUT:g} s" if is_timeout else str(error)
            cause = cause or type(error).__name__
            raise ConnectError(f"cannot connect to {self.address}{route}: {cause}") from error

    async def _establish_connection(self, is_tunnel: bool) -> Connection:
        if not (proxy := self._proxy_url):
            connection = await self._connect_socket(self._host, self._port, is_raw=is_tunnel)
        elif self._is_forwarded:
            return await self._connect_socket("127.0.0.1", proxy.port or 0)
        elif self._has_socks_proxy and proxy.hostname:
            connection = await self._connect_socket(proxy.hostname, proxy.port or 1080, is_raw=True)
        elif proxy.scheme in SCHEME_PORTS and proxy.hostname:
            port = proxy.port or SCHEME_PORTS[proxy.scheme]
            connection = await self._connect_socket(proxy.hostname, port)
        else:
            raise ValueError(
                f"a {proxy.scheme} proxy is not supported. Set {self._url.scheme.upper()}_PROXY to"
                f" an http, https or socks5 URL, or add {self._host} to NO_PROXY"
            )
        try:
            if proxy and proxy.scheme == "https":
                await _start_tls(connection, proxy.hostname or "")
            elif proxy and self._has_socks_proxy:
                data = await request_socks_tunnel(connection, proxy, self._host, self._port)
                connection.on_body(data) if is_tunnel else connection.reset_parser()
            if self._url.scheme == "https":
                if proxy and not self._has_socks_proxy:
                    await self._request_tunnel(connection, proxy)
                if not is_tunnel:
                    connection.reset_parser()
                    await _start_tls(connection, self._host)
                elif proxy:
                    connection.disable_parser()
        except BaseException:
            connection.transport.abort()
            raise
        return connection

    async def _connect_socket(self, host: str, port: int, *, is_raw: bool = False) -> Connection:
        """Connect to each address of `host` at intervals of 250 ms, until one accepts."""
        loop = asyncio.get_running_loop()
        create_protocol = functools.partial(
            Connection, is_server=False, on_open=self._on_open, is_raw=is_raw
        )
        attempts: list[Callable[[], Awaitable[tuple[object, Connection]]]] = [
            functools.partial(loop.create_connection, create_protocol, address, port)
            for address in await _resolve_host(host, port)
        ]
        if len(attempts) == 1:
            return (await attempts[0]())[1]
        winner, _, errors = await staggered_race(attempts, 0.25)
        if not winner:
            raise errors[-1] or OSError("no address accepted the connection")
        connection: Connection = winner[1]
        return connection

    async def _request_tunnel(self, connection: Connection, proxy: SplitResult) -> None:
        address = self.address.encode()
        headers = [(b"Host", address), *_build_basic_credentials(b"Proxy-Authorization", proxy)]
        connection.write_chunks([encode_head(b"CONNECT %b HTTP/1.1" % address, headers)])
        head = await read_response_head(connection)
        if head.status >= 300:
            raise OSError(f"the proxy answered {head.status} {head.reason.decode('latin-1')}")
        connection.take_chunks()


async def read_response_head(connection: Connection) -> Head:
    """Read the head of the final response, skipping informational ones."""
    try:
        while (head := await connection.read_head()).status < 200 and head.status != 101:
            await connection.read_chunks()
    except RemoteProtocolError as error:
        if connection.has_parse_error:  # Otherwise the client's connection is closed likewise.
            raise ConnectError(f"the upstream sent {error}") from error
        raise
    if head.status == 502 and (header := head.headers.get("relay-connect-error")):
        code, _, message = header.partition(" ")
        raise ConnectError(f"[Code {code}] {unquote(message)}")
    return head


async def _resolve_host(host: str, port: int) -> list[str]:
    """Return the addresses of `host`. asyncio would use `threading`, which gevent patches."""
    with contextlib.suppress(OSError):
        _socket.inet_pton(_socket.AF_INET6 if ":" in host else _socket.AF_INET, host)
        return [host]
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Any] = loop.create_future()

    def look_up_host() -> None:
        result: object
        try:
            result = _socket.getaddrinfo(host, port, 0, _socket.SOCK_STREAM)
        except Exception as error:
            result = error
        with contextlib.suppress(RuntimeError):  # The gateway has stopped.
            loop.call_soon_threadsafe(lambda: None if future.done() else future.set_result(result))

    BackgroundThread(look_up_host).start()
    if isinstance(entries := await future, Exception):
        raise entries
    return [entry[4][0] for entry in entries]


async def _start_tls(connection: Connection, host: str) -> None:
    names = ("SSL_CERT_FILE", "SSL_CERT_DIR", *_CA_FILE_VARIABLES)
    context = _create_tls_context(*map(os.environ.get, names))
    transport = await asyncio.get_running_loop().start_tls(
        connection.transport, connection, context, server_hostname=host
    )
    if not transport:
        raise OSError("the connection was closed after the TLS handshake")
    connection.transport = transport


@functools.lru_cache(4)
def _create_tls_context(*ca_paths: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    # Node.js and curl accept the certificates of corporate proxies that this flag rejects.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not any(ssl.get_default_verify_paths()[:2]):  # As in python.org's build for macOS.
        ca_paths += ("/etc/ssl/cert.pem",)
    for path in filter(None, ca_paths):
        with contextlib.suppress(OSError):  # Like Node.js, continue with the other CAs.
            context.load_verify_locations(path)
    return context


def _build_basic_credentials(header_name: bytes, url: SplitResult) -> Headers:
    credentials = unquote(f"{url.username}:{url.password or ''}").encode()
    return [(header_name, b"Basic " + base64.b64encode(credentials))] if url.username else []
