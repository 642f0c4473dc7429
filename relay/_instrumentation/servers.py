"""Makes each request to an ASGI or WSGI server a separate run, if anything is recorded in it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from relay._instrumentation.asgi import format_asgi_request
from relay._instrumentation.patching import patch_attribute, suppress_errors, wrap_in_context
from relay._scopes.blocks import is_recording
from relay._scopes.parents import DeferredScope
from relay._scopes.propagation import resume
from relay._util.handle import Handle


def _format_gunicorn_request(worker: object, listener: object, request: Any, *_: object) -> str:
    return f"{request.method} {request.path}"


def _format_stdlib_request(request: Any) -> str:
    return f"{request.command} {request.path}"


#: For each module: the method that handles one request, and a function that returns the request's
#: name from that method's arguments.
REQUEST_HANDLERS: dict[str, tuple[str, Callable[..., str | None]]] = {
    **dict.fromkeys(
        ("uvicorn.protocols.http.h11_impl", "uvicorn.protocols.http.httptools_impl"),
        ("RequestResponseCycle.run_asgi", lambda cycle, *_: format_asgi_request(cycle.scope)),
    ),
    "hypercorn.app_wrappers": (
        "ASGIWrapper.__call__",
        lambda _, request, *__: format_asgi_request(request),
    ),
    "gunicorn.workers.sync": ("SyncWorker.handle_request", _format_gunicorn_request),
    "gunicorn.workers.base_async": ("AsyncWorker.handle_request", _format_gunicorn_request),
    "gunicorn.workers.gthread": (
        "ThreadWorker.handle_request",
        lambda worker, request, *_: _format_gunicorn_request(worker, None, request),
    ),
    "waitress.task": ("WSGITask.execute", lambda task: _format_stdlib_request(task.request)),
    "werkzeug.serving": ("WSGIRequestHandler.run_wsgi", _format_stdlib_request),
    "wsgiref.simple_server": (
        "ServerHandler.run",
        lambda handler, *_: _format_stdlib_request(handler.request_handler),
    ),
}


def install_integration(module: ModuleType) -> Iterator[Handle]:
    method_name, format_request = REQUEST_HANDLERS[module.__name__]
    format_request = suppress_errors(module.__name__)(format_request)
    wrap = functools.partial(
        wrap_in_context, lambda *args, **kwargs: _open_request_scope(format_request(*args))
    )
    yield patch_attribute(module, method_name, wrap)


@contextlib.contextmanager
def _open_request_scope(name: str | None) -> Iterator[None]:
    if name and is_recording():
        with resume(None), DeferredScope(name.partition("?")[0], "function"):
            yield
    else:
        yield
