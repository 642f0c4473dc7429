"""`relay.instrument`: installs the integration for each library that the program imports."""

import functools
import importlib
import sys
import threading
from collections.abc import Iterator
from types import ModuleType

import wrapt
from wrapt.importer import ImportHookFinder  # type: ignore[import-untyped]

from relay._instrumentation.patching import warn_incompatible
from relay._instrumentation.servers import REQUEST_HANDLERS
from relay._scopes.losses import get_package_name, report_if_called_by, unsupported_clients
from relay._scopes.recorded_scope import start_hooks
from relay._util.handle import Handle

# Maps a module to the integration that is installed when it is imported. An integration defines
# `install_integration(module)`, which yields a handle for each patch that it applies.
_INTEGRATIONS = {
    "httpx": "clients.httpx_client",
    "httpx2": "clients.httpx_client",
    "openai._base_client": "clients.sdk_client",
    "anthropic._base_client": "clients.sdk_client",
    "groq._base_client": "clients.sdk_client",
    "urllib3": "clients.urllib3_client",
    "aiohttp": "clients.aiohttp_client",
    "urllib.request": "clients.urllib_client",
    "botocore.auth": "clients.aws_signer",
    "botocore.eventstream": "clients.aws_event_stream",
    "websockets.client": "clients.websocket_client",
    "websockets.sync.client": "clients.websocket_replay",
    "websockets.asyncio.client": "clients.websocket_replay",
    "dspy._vendor.lm15.transports": "clients.dspy_client",
    "grpc._channel": "clients.grpc_client",
    "grpc.aio._channel": "clients.grpc_client",
    "langchain_core.tracers.context": "frameworks.langchain",
    "agents": "frameworks.openai_agents",
    "pydantic_ai": "frameworks.genai_spans",
    "google.adk.telemetry.tracing": "frameworks.genai_spans",
    "google.adk.telemetry._instrumentation": "frameworks.genai_spans",
    "strands.telemetry.tracer": "frameworks.genai_spans",
    "mcp.client.session": "frameworks.mcp",
    "mcp.server._otel": "frameworks.mcp",
    "dspy": "frameworks.dspy",
    **dict.fromkeys(REQUEST_HANDLERS, "servers"),
    "starlette.responses": "streaming_responses",
    "sse_starlette.sse": "streaming_responses",
    "werkzeug.wrappers.response": "streaming_responses",
    "celery.signals": "frameworks.celery",
    "threading": "workers",
    "concurrent.futures.thread": "workers",
    "concurrent.futures.process": "workers",
    "multiprocessing.pool": "workers",
}


class Integrations:
    """A set of integrations that stay installed while at least one holder has acquired them."""

    def __init__(self, integration_names: dict[str, str]) -> None:
        self._integration_names = integration_names
        self._lock = threading.RLock()
        self._holders: set[object] = set()
        self._hooked_modules: set[str] = set()
        self._handles_by_module: dict[str, list[Handle]] = {}

    @property
    def is_active(self) -> bool:
        return bool(self._holders)

    def is_held_by(self, holder: object) -> bool:
        return holder in self._holders

    def acquire_patches(self, holder: object) -> Handle:
        """Install each integration on its module's import, until every holder has released."""
        with self._lock:
            self._holders.add(holder)
        for module_name in self._integration_names:
            if module_name not in self._hooked_modules:
                self._hooked_modules.add(module_name)
                wrapt.register_post_import_hook(
                    functools.partial(self._patch_module, module_name), module_name
                )
            elif module := sys.modules.get(module_name):
                self._patch_module(module_name, module)
        # wrapt installs its finder only once, and code that restores sys.meta_path removes it.
        if not any(isinstance(finder, ImportHookFinder) for finder in sys.meta_path):
            sys.meta_path.insert(0, ImportHookFinder())
        return Handle(lambda: self._release_patches(holder))

    def _patch_module(self, module_name: str, module: ModuleType) -> None:
        with self._lock:
            if not self._holders or module_name in self._handles_by_module:
                return
            handles = self._handles_by_module[module_name] = []
        # The program may have an unrelated package named "agents".
        if module_name == "agents" and not hasattr(module, "TracingProcessor"):
            return
        try:
            integration = importlib.import_module(
                f"relay._instrumentation.{self._integration_names[module_name]}"
            )
            for handle in integration.install_integration(module):
                handles.append(handle)
        except Exception as error:
            while handles:
                handles.pop().remove()
            reason = warn_incompatible(module_name, error)
            if self is recording_integrations:
                handles += _watch_unsupported_module(module_name, reason)

    def _release_patches(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            while self._handles_by_module and not self._holders:
                for handle in reversed(self._handles_by_module.popitem()[1]):
                    handle.remove()


recording_integrations = Integrations(_INTEGRATIONS)
_socket_guard = Integrations(dict.fromkeys(("socket", "ssl"), "clients.socket_guard"))


def _watch_unsupported_module(module_name: str, reason: str) -> Iterator[Handle]:
    """Report `reason` in each run that loses work because `module_name` is not instrumented."""
    integration_name = _INTEGRATIONS[module_name]
    if integration_name.startswith("frameworks."):
        hook = functools.partial(report_if_called_by, get_package_name(module_name), reason)
        start_hooks.append(hook)
        yield Handle(lambda: start_hooks.remove(hook))
    elif integration_name.endswith("_client"):
        unsupported_clients[module_name] = reason
        yield Handle(lambda: unsupported_clients.pop(module_name))
        yield _socket_guard.acquire_patches(module_name)


class _InstrumentationHandle(Handle):
    def __init__(self) -> None:
        self._is_outermost = not recording_integrations.is_held_by(instrument)
        super().__init__(recording_integrations.acquire_patches(instrument).remove)

    def __exit__(self, *exc_info: object) -> None:
        if self._is_outermost:  # A nested block leaves the patches installed.
            self.remove()


def instrument() -> Handle:
    """Record model calls over HTTP, and the agents and tools of supported frameworks.

    This patches those libraries for the whole process, whether they are imported before or after.
    Threads and pools then inherit their caller's scope, and each web server request is a run if
    anything is recorded in it. The function is idempotent. If a library's version is incompatible,
    Relay logs one warning on the ``relay`` logger, and a run that calls a model through that
    library is incomplete.

    Returns:
        A handle whose ``remove()`` undoes the patches. As a ``with`` block, it undoes them at the
            end, unless they were already installed.
    """
    return _InstrumentationHandle()
