"""Blocks the requests to a provider that a replay does not answer, or a budget cannot count."""

import functools
import ipaddress
from contextvars import ContextVar

from relay._atof.constants import HOST, PORT, Json
from relay._bus.recording_context import UNSUPPORTED_CLIENT, get_limiters
from relay._http.destinations import DEFAULT_PORTS, is_provider_address
from relay._http.tunneling import tunnel_errors
from relay._scopes.interception import Address, CallHandlers, raise_if_replaying

LOOPBACK_HOST = "localhost"
#: Whether the gateway is sending a request that has already been checked.
is_forwarding: ContextVar[bool] = ContextVar("relay.forwarding", default=False)


@functools.lru_cache(256)
def normalize_address(host: str, port: int | None) -> Address:
    """Return an address with one name for all loopback hosts, and None for a default port."""
    host = host.lower().strip("[]").removesuffix(".")
    try:
        ip_address = ipaddress.ip_address(host)
        is_loopback = ip_address.is_loopback or ip_address.is_unspecified
    except ValueError:
        is_loopback = not host
    return LOOPBACK_HOST if is_loopback else host, None if port in DEFAULT_PORTS else port


def describe_address(host: str, port: int | None) -> Json:
    """Return the metadata that tells a replay which address of a model call to block."""
    return {HOST: host} if port in DEFAULT_PORTS else {HOST: host, PORT: port}


def is_blocked_address(handlers: CallHandlers, host: str, port: int | None) -> bool:
    """Whether a replay is active, and the address is a provider's, configured or recorded."""
    if (recorded_addresses := handlers.blocked_addresses) is None:
        return False
    host, port = normalize_address(host, port)
    # A log from an earlier release has no ports. On a remote host, any port may be the provider's.
    if (host, port) in recorded_addresses or (
        host != LOOPBACK_HOST and (host, None) in recorded_addresses
    ):
        return True
    aliases = (host, "127.0.0.1", "::1", "0.0.0.0") if host == LOOPBACK_HOST else (host,)
    return any(is_provider_address(alias, port) for alias in aliases)


def block_request(
    handlers: CallHandlers, method: str, host: str, port: int | None, path: str = ""
) -> None:
    """Report a request as a miss of the replay, and raise its error."""
    authority = host if port in DEFAULT_PORTS else f"{host}:{port}"
    with tunnel_errors:
        raise_if_replaying(handlers, f"{method} {authority}{path}")


def raise_if_limited(host: str, client: str) -> None:
    """Raise the error of a budget, if one applies, for a call that `client` sends uncounted."""
    with tunnel_errors:
        for limiter in get_limiters():
            limiter.reserve_call(host, {UNSUPPORTED_CLIENT: client})
            limiter.release_call()
