"""The interface between an HTTP client and `handle_request`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from relay._http.base_exchange import BaseExchange
from relay._http.replies import Reply
from relay._scopes.interception import CallHandlers, registry


class Target(NamedTuple):
    method: str
    host: str
    port: int | None
    path: str
    query: str = ""
    #: The path of the base URL of the provider's SDK client that built the request, if any.
    sdk_base_path: str | None = None


class ClientAdapter:
    """Adapts one request of one HTTP client to `handle_request`.

    The methods are coroutines for every client, but those of a sync client never suspend.
    """

    is_async = False
    #: The headers that `send_request` replaces when it replaces the body.
    modified_headers: Mapping[str, str] = frozendict()

    def get_handlers(self) -> CallHandlers:
        """Return the intercepts and the matcher for this request."""
        return registry.get_handlers()

    def get_request_headers(self) -> Iterable[tuple[Any, Any]]:
        """Return the request's header names and values, as strings or bytes."""
        raise NotImplementedError

    async def send_request(self, body: bytes | None) -> Any:
        """Send the request to the server. A `body` that is not None replaces the original."""
        raise NotImplementedError

    async def send_model_request(self, body: bytes | None) -> Any:
        """Like `send_request`, but leave it to `finish_response` to raise for the response."""
        return await self.send_request(body)

    def get_response_headers(self, response: Any) -> Mapping[str, str]:
        """Return a mapping for lowercase names, which must not keep `response` alive."""
        headers: Mapping[str, str] = response.headers
        return headers

    def will_follow_redirect(self, response: Any) -> bool:
        """Whether `response` is a redirect that a layer above the patched one will follow."""
        return False

    def attach_exchange(self, response: Any, exchange: BaseExchange) -> None:
        """Arrange for `exchange` to receive the response's bytes as the program reads them."""
        raise NotImplementedError

    async def read_response(self, response: Any) -> tuple[int, bytes]:
        """Read the response to its end, and return its status and its decompressed body."""
        raise NotImplementedError

    def build_response(self, reply: Reply, body_error: Exception | None = None) -> Any:
        """Convert `reply` to the client's response type. Its body ends with `body_error`."""
        raise NotImplementedError

    async def run_request_hooks(self) -> None:
        """Run the client's request hooks, for a request that is answered without being sent."""

    async def finish_response(self, response: Any) -> Any:
        """Do what the client has left to do with `response`, such as run hooks, and return it."""
        return response

    def build_connection_error(self, message: str, error_type_name: str) -> Exception:
        """Return the client's closest equivalent of the recorded connection error."""
        return TimeoutError(message) if "Timeout" in error_type_name else ConnectionError(message)
