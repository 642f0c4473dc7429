"""Selects the proxy for an upstream, and speaks SOCKS5 to one (RFC 1928 and RFC 1929)."""

import contextlib
import ipaddress
from collections.abc import Mapping
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from relay._gateway.connection import Connection

SOCKS_SCHEMES = ("socks", "socks5", "socks5h")
_NO_AUTHENTICATION, _PASSWORD = 0, 2
_IPV4, _DOMAIN, _IPV6 = 1, 3, 4


def get_proxy_variable(environment: Mapping[str, str], name: str) -> str:
    return environment.get(name, environment.get(name.upper(), ""))


def find_proxy_url(environment: Mapping[str, str], scheme: str) -> str:
    """Return the URL of the proxy for `scheme`, or an empty string."""
    url = get_proxy_variable(environment, f"{scheme}_proxy")
    url = url or get_proxy_variable(environment, "all_proxy")
    return url if "://" in url or not url else f"http://{url}"


def is_supported_proxy(url: str) -> bool:
    return url.lower().partition(":")[0] in ("http", "https", *SOCKS_SCHEMES)


def select_proxy(
    environment: Mapping[str, str], scheme: str, host: str, port: int
) -> SplitResult | None:
    url = find_proxy_url(environment, scheme)
    patterns = get_proxy_variable(environment, "no_proxy").lower().replace(",", " ").split()
    if not url or any(_matches_no_proxy(pattern, host, port) for pattern in patterns):
        return None
    return urlsplit(url)


def _matches_no_proxy(pattern: str, host: str, port: int) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(pattern.strip("[]"), strict=False)
    domain = pattern.removesuffix(f":{port}").lstrip("*.").strip("[]")
    return pattern == "*" or f".{host}".endswith(f".{domain}")


async def request_socks_tunnel(
    connection: Connection, proxy: SplitResult, host: str, port: int
) -> bytes:
    """Make the raw `connection` to `proxy` a tunnel, and return the bytes already read from it."""
    buffer = bytearray()

    async def read_bytes(count: int) -> bytes:
        while len(buffer) < count:
            buffer.extend(b"".join((await connection.read_chunks())[0]))
        return buffer.take_bytes(count)

    methods = [_NO_AUTHENTICATION, _PASSWORD] if proxy.username else [_NO_AUTHENTICATION]
    connection.write_chunks([b"\5", _prefix_length(bytes(methods))])
    version, method = await read_bytes(2)
    if version != 5 or method not in methods:
        raise OSError("the proxy is not SOCKS5, or requires another kind of authentication")
    if method == _PASSWORD:
        fields = (unquote_to_bytes(text or "") for text in (proxy.username, proxy.password))
        connection.write_chunks([b"\1", *map(_prefix_length, fields)])
        if (await read_bytes(2))[1]:
            raise OSError("the proxy rejected the username or the password")
    connection.write_chunks([b"\5\1\0", _encode_host(host), port.to_bytes(2)])
    _, status, _, address_type = await read_bytes(4)
    if status:
        raise OSError(f"the proxy answered with SOCKS status {status}")
    address_length = {_IPV4: 4, _IPV6: 16}.get(address_type) or (await read_bytes(1))[0]
    await read_bytes(address_length + 2)
    return bytes(buffer)


def _prefix_length(data: bytes) -> bytes:
    return bytes([len(data)]) + data


def _encode_host(host: str) -> bytes:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return bytes([_IPV4 if address.version == 4 else _IPV6]) + address.packed
    return bytes([_DOMAIN]) + _prefix_length(host.encode())
