"""Continues a model call in the request with which a client follows its redirect."""

import weakref
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote, urlsplit

from relay._http.adapter import ClientAdapter
from relay._http.base_exchange import BaseExchange

#: Sends a call's request through an adapter. The bool is whether that request has a body.
type Sender = Callable[[ClientAdapter, bool], Coroutine[Any, Any, Any]]

pending_redirect: ContextVar[PendingRedirect | None] = ContextVar("relay.redirect", default=None)


class PendingRedirect:
    """A call that stays open until the next request of this context, which should continue it."""

    def __init__(self, response: Any, location: str, exchange: BaseExchange, send: Sender) -> None:
        self._path_suffix = unquote(urlsplit(location).path).rpartition("./")[2]
        self._send = send
        # The client may still reject the redirect, for example because there were too many.
        self._fail_call = weakref.finalize(response, exchange.record_response, response.status, b"")
        self._fail_call.atexit = False

    def pop_sender(self, path: str) -> Sender | None:
        """Return the call's sender if `path` is the redirect's location, or else end the call."""
        pending_redirect.set(None)
        if unquote(path).endswith(self._path_suffix) and self._fail_call.detach():
            return self._send
        self.end_call()
        return None

    def end_call(self) -> None:
        """Record the redirect as the call's response, unless a request has continued the call."""
        self._fail_call()
