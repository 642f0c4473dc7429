"""Propagates an intercept's exception through an SDK, which would treat it as a network error."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_is_inside_sdk: ContextVar[bool] = ContextVar("relay.inside_sdk", default=False)


class TunneledError(BaseException):
    """Wraps `error` in a `BaseException`, which an SDK's ``except Exception`` does not catch."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _ErrorTunnel:
    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and _is_inside_sdk.get():
            raise TunneledError(error) from None


#: A context manager that wraps exceptions in `TunneledError` while inside an SDK boundary.
tunnel_errors = _ErrorTunnel()


def leave_sdk_boundary() -> None:
    """Stop tunneling in a copied context, whose errors no longer propagate through the SDK."""
    _is_inside_sdk.set(False)


@contextlib.contextmanager
def unwrap_errors() -> Iterator[None]:
    """Mark an SDK boundary. The outermost boundary re-raises the error in a `TunneledError`."""
    if _is_inside_sdk.get():
        yield
        return
    token = _is_inside_sdk.set(True)
    try:
        yield
    except TunneledError as tunneled_error:
        raise tunneled_error.error from tunneled_error.error.__cause__
    finally:
        _is_inside_sdk.reset(token)
