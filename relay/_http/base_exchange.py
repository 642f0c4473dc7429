"""The interface through which an HTTP client passes a response to Relay."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from relay._util.errors import RelayError

NOT_JSON_PREFIX = "the response is not JSON: "
_MAX_ERROR_BYTES = 100_000


class HTTPError(RelayError):
    """The error recorded for a response with an error status or invalid JSON. Never raised."""


def create_status_error(status: int, body: bytes) -> HTTPError:
    return HTTPError(f"{status} {body[:_MAX_ERROR_BYTES].decode(errors='replace')}".strip())


class BaseExchange:
    """Receives the response to one model call, as the program reads it.

    Errors in parsing the response never propagate to the program.
    """

    #: The headers of the response. They are set before `start_response`.
    headers: Mapping[str, str] = frozendict()

    def start_response(self, status: int, encoding: str | None) -> None:
        """Set the response's status and encoding. Pass its body to `feed_bytes` afterwards."""
        raise NotImplementedError

    def feed_bytes(self, chunk: bytes) -> None:
        raise NotImplementedError

    def end_call(self, error: BaseException | None = None, *, is_exhausted: bool = False) -> None:
        """End the call: its body was exhausted or failed, or was closed or garbage-collected."""
        raise NotImplementedError

    def record_response(self, status: int, body: bytes, encoding: str | None = None) -> None:
        """Record a complete response, and end the call."""
        self.start_response(status, encoding)
        self.feed_bytes(body)
        self.end_call(is_exhausted=True)

    def raise_if_blocked(self, error: BaseException | None) -> None:
        """End the call with the `error` of an intercept or a replay, if any, and raise it."""
        if error:
            self.end_call(error)
            raise error

    @contextlib.contextmanager
    def end_on_error(self) -> Iterator[None]:
        """End the call with any exception that the block raises."""
        try:
            yield
        except BaseException as error:
            self.end_call(error)
            raise

    @contextlib.contextmanager
    def track_read(self) -> Iterator[Callable[[bytes], None]]:
        """Yield `feed_bytes` for a loop that reads the entire body, and end the call on exit."""
        with self.end_on_error():
            yield self.feed_bytes
        self.end_call(is_exhausted=True)
