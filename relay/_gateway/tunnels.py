"""Refuses or reports a program's own connection to a provider, and proxies its other ones."""

import asyncio
import contextlib
import re
from urllib.parse import urlsplit

from relay._bus.recording_context import DIRECT_CONNECTION, get_limiters
from relay._bus.reporting import log_warning
from relay._gateway.connection import (
    MAX_HEAD_BYTES,
    Connection,
    Head,
    RemoteProtocolError,
    copy_bytes,
    frame_chunks,
    pipe_connections,
)
from relay._gateway.errors import ConnectError
from relay._gateway.upstreams import Upstream
from relay._http.adapter import Target
from relay._scopes.interception import raise_if_replaying, registry
from relay._scopes.losses import report_loss

_match_head = re.compile(rb"(?s)(HTTP/\S+ (\d+).*?\n)(\r?\n)").match
_CONNECTION_HEADER = re.compile(rb"(?im)^(?:connection|proxy-connection|keep-alive):.*\n")


def check_direct_connection(host: str) -> None:
    """Raise if a replay or a limit forbids unrecorded calls to `host`, or else report the loss."""
    raise_if_replaying(registry.get_handlers(), f"CONNECT {host}")
    for limiter in get_limiters():
        limiter.reserve_call(host, {DIRECT_CONNECTION: True})
        limiter.release_call()
    reason = (
        f"A subprocess connected to {host} directly, so any model call on that connection is not"
        " recorded"
    )
    report_loss(reason)
    log_warning(reason, f"{reason}. Make it use its base URL variable, such as OPENAI_BASE_URL")


async def serve_tunnel(client: Connection, upstream: Upstream) -> None:
    """Answer a ``CONNECT`` request. An exception means that nothing has been written."""
    with contextlib.closing(await upstream.open_tunnel()) as connection:
        client.write_chunks([b"HTTP/1.1 200 Connection established\r\n\r\n"])
        await pipe_connections(client, connection)


async def serve_plain_request(client: Connection, request: Head, upstream: Upstream) -> None:
    """Proxy a request that is not for a model. Its response's body is copied unparsed."""
    request.is_keep_alive = False
    _, host, port = upstream.origin
    url = urlsplit(request.target.decode("latin-1"))
    target = Target(request.method.decode(), host, port, url.path or "/", url.query, None)
    headers = [(b"Host", request.headers.get("host", url.netloc).encode("latin-1"))]
    headers += request.select_headers(b"host")
    headers.append((b"Connection", b"Upgrade" if request.is_upgrade else b"close"))
    name = "upgrade" if request.is_upgrade else "transfer-encoding"
    if value := request.headers.get(name):
        headers.append((name.title().encode(), value.encode("latin-1")))
    try:
        connection = await upstream.send_request(target, headers, [], request.version)
    except ConnectError:
        client.reset()  # The program would attribute an error status to the server.
        return
    connection.disable_parser()
    with contextlib.closing(connection):
        await asyncio.gather(
            _copy_body(client, request, connection), _copy_response(connection, client)
        )


async def _copy_response(connection: Connection, client: Connection) -> None:
    """Add ``Connection: close``, which a server may omit, so that `client` is not reused."""
    data = b""
    with contextlib.suppress(RemoteProtocolError):
        while (match := _match_head(data)) or len(data) < MAX_HEAD_BYTES:
            if not match:
                data += b"".join((await connection.read_chunks())[0])
            elif (status := int(match[2])) < 200 and status != 101:
                client.write_chunks([match[0]])
                data = data[match.end() :]
            else:
                if status != 101:
                    head = _CONNECTION_HEADER.sub(b"", match[1]) + b"Connection: close\r\n"
                    data = head + data[match.end(1) :]
                break
    client.write_chunks([data] if data else [])
    await copy_bytes(connection, client)


async def _copy_body(client: Connection, request: Head, connection: Connection) -> None:
    is_chunked, is_complete = "transfer-encoding" in request.headers, False
    with contextlib.suppress(RemoteProtocolError), contextlib.closing(connection):
        while request.is_upgrade or not is_complete:
            chunks, is_complete = await client.read_chunks()
            connection.write_chunks(frame_chunks(chunks) if is_chunked else chunks)
            await connection.drain_output()
        connection.write_chunks([b"0\r\n\r\n"] * is_chunked)
        await client.read_head()  # A second request may be for another host, so it is not sent.
