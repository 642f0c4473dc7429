"""Keeps the clients that Relay does not instrument from reaching a provider during a replay.

The model calls of a client whose integration could not be installed are reported as losses, and a
budget refuses them.
"""

import contextlib
import functools
import re
import socket
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from relay._http.destinations import find_session_model, is_paid_url
from relay._http.endpoints import is_model_api_path
from relay._http.isolation import (
    LOOPBACK_HOST,
    block_request,
    is_blocked_address,
    is_forwarding,
    normalize_address,
    raise_if_limited,
)
from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._scopes.interception import registry
from relay._scopes.losses import (
    get_package_name,
    iter_calling_modules,
    report_loss,
    unsupported_clients,
)
from relay._scopes.scope import current
from relay._util.handle import Handle

_MAX_HEAD_BYTES = 16 << 10
_match_request_line = re.compile(rb"([A-Z]{3,8}) ([!-~]+) HTTP/1\.[01]\r?\n").match
_search_host_header = re.compile(rb"(?i)\nhost:[ \t]*([!-~]+)").search
_search_upgrade = re.compile(rb"(?i)\nupgrade:[ \t]*websocket").search


def install_integration(module: ModuleType) -> Iterator[Handle]:
    if module.__name__ == "ssl":
        yield patch_attribute(module.SSLSocket, "send", _wrap_send)
        yield patch_attribute(module.SSLSocket, "write", _wrap_send)
        yield patch_attribute(module.SSLObject, "write", _wrap_send)
        return
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
        yield patch_attribute(module, name, _wrap_lookup)
    for name in ("connect", "connect_ex"):
        yield patch_attribute(module.socket, name, _wrap_connect)
    for name in ("send", "sendall"):
        yield patch_attribute(module.socket, name, _wrap_send)
    if hasattr(module.socket, "sendmsg"):  # Windows lacks it.
        yield patch_attribute(module.socket, "sendmsg", _wrap_sendmsg)


def _check_address(method: str, host: object, port: object, path: str = "") -> None:
    host = host.decode("latin-1") if isinstance(host, bytes) else host
    if isinstance(host, str) and not is_forwarding.get():
        handlers, port = registry.get_handlers(), _parse_port(port)
        if is_blocked_address(handlers, host, port):
            block_request(handlers, method, host, port, path)


def _parse_port(port: Any) -> int | None:
    try:
        return int(port) or None
    except TypeError, ValueError:
        return None  # It is absent, or is the name of a service such as "https".


def _wrap_lookup(look_up: AnyFunction) -> AnyFunction:
    """Check a host's name, since `connect` receives only its IP address."""

    def check_and_look_up(host: Any, *args: Any, **kwargs: Any) -> Any:
        # A server looks up a loopback address in order to listen on it.
        if isinstance(host, bytes | str):
            name = host.decode("latin-1") if isinstance(host, bytes) else host
            if normalize_address(name, None)[0] != LOOPBACK_HOST:
                _check_address("CONNECT", name, args[0] if args else kwargs.get("port"))
        return look_up(host, *args, **kwargs)

    return check_and_look_up


def _wrap_connect(connect: AnyFunction) -> AnyFunction:
    def check_and_connect(connection: Any, address: Any) -> Any:
        is_tcp = connection.type == socket.SOCK_STREAM and isinstance(address, tuple)
        if is_tcp and len(address) > 1:
            try:
                _check_address("CONNECT", *address[:2])
            except BaseException:
                connection.close()  # Callers close it only after an `OSError`.
                raise
        return connect(connection, address)

    return check_and_connect


def _wrap_send(send: AnyFunction) -> AnyFunction:
    """Check each HTTP/1 request, since its connection may predate the replay or go to a proxy."""

    def check_and_send(connection: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        _check_request(connection, data)
        return send(connection, data, *args, **kwargs)

    return check_and_send


def _wrap_sendmsg(send: AnyFunction) -> AnyFunction:
    """Check the first buffer, which has the head of a request from asyncio's ``writelines``."""

    def check_and_send(connection: Any, buffers: Any, *args: Any) -> Any:
        if buffers := list(buffers):
            _check_request(connection, buffers[0])
        return send(connection, buffers, *args)

    return check_and_send


def _check_request(connection: Any, data: object) -> None:
    if not (
        isinstance(data, bytes | bytearray | memoryview)
        and memoryview(data).c_contiguous
        and (request_line := _match_request_line(data))
        and not is_forwarding.get()
    ):
        return
    method, target = (group.decode() for group in request_line.groups())
    head = bytes(data[:_MAX_HEAD_BYTES])
    host_header = _search_host_header(head.partition(b"\r\n\r\n")[0])
    if target.startswith("/"):
        target = f"//{host_header[1].decode() if host_header else ''}{target}"
    host, port, path, query = "", None, "", ""
    with contextlib.suppress(ValueError):
        url = urlsplit(target if "//" in target else f"//{target}")
        path, query, host, port = url.path, url.query, url.hostname or "", url.port
    check_address = functools.partial(_check_address, method, path=path)
    # A client of a Unix socket sends "localhost" as a placeholder.
    if normalize_address(host, port) != (LOOPBACK_HOST, None):
        check_address(host, port)
    with contextlib.suppress(AttributeError, OSError):  # An `SSLObject` has no peer address.
        if isinstance(peer_address := connection.getpeername(), tuple):
            check_address(*peer_address[:2])
    handlers = registry.get_handlers()
    if method == "POST" and handlers.blocked_addresses is not None and is_model_api_path(path):
        block_request(handlers, method, host, port, path)
    if not unsupported_clients:
        return
    if method == "POST":
        is_model_call = is_model_api_path(path) or is_paid_url(host, port, path)
    else:
        is_model_call = bool(_search_upgrade(head) and find_session_model(host, port, path, query))
    if is_model_call:
        _report_unrecorded_call(host)


def _report_unrecorded_call(host: str) -> None:
    """If an unsupported client is sending the call, report it, or raise if a budget applies."""
    if (scope := current()) and scope.category in ("llm", "embedder"):
        return  # That scope records the call, and the budget has counted it.
    reasons = {get_package_name(name): text for name, text in unsupported_clients.copy().items()}
    for module_name in iter_calling_modules():
        if module_name.startswith(f"{__package__}.") and module_name.endswith("_client"):
            return  # An instrumented client, which the unsupported one uses, records the call.
        if reason := reasons.get(client := get_package_name(module_name)):
            raise_if_limited(host, f"this version of {client}")
            report_loss(reason)
            return
