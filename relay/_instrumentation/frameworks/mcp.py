"""Records the client and server sides of an MCP tool call as one run."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._providers.parts import read_content
from relay._scopes import api
from relay._scopes.blocks import is_recording
from relay._scopes.layers import find_enclosing
from relay._scopes.outcomes import Paused
from relay._scopes.propagation import inject, resume
from relay._scopes.scope import Scope
from relay._scopes.stack import is_entered
from relay._util.dicts import ensure_dict
from relay._util.errors import RelayError
from relay._util.handle import Handle
from relay._values.snapshot import to_json_value

_CARRIER_KEY = "relay/carrier"


class ToolError(RelayError):
    """The error recorded for a tool result that has ``isError`` set. Never raised."""


def install_integration(module: ModuleType) -> Iterator[Handle]:
    if module.__name__.startswith("mcp.client"):
        yield patch_attribute(module.ClientSession, "call_tool", _wrap_call_tool)
    else:
        yield patch_attribute(module.OpenTelemetryMiddleware, "__call__", _wrap_middleware)


def _wrap_call_tool(call_tool: AnyFunction) -> AnyFunction:
    async def record_client_call(
        session: Any, name: str, arguments: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not is_recording():
            return await call_tool(session, name, arguments, *args, **kwargs)
        enclosing_tool = find_enclosing("tool")
        is_recorded = enclosing_tool and (
            enclosing_tool.name == name or not is_entered(enclosing_tool)
        )
        with api.scope(name, arguments, category="function" if is_recorded else "tool") as scope:
            kwargs["meta"] = {**(kwargs.get("meta") or {}), _CARRIER_KEY: inject()}
            return _end_scope(scope, await call_tool(session, name, arguments, *args, **kwargs))

    return record_client_call


def _wrap_middleware(middleware: AnyFunction) -> AnyFunction:
    async def record_server_call(self: Any, request: Any, call_next: Any) -> Any:
        if request.method != "tools/call" or not is_recording():
            return await middleware(self, request, call_next)
        parameters = request.params or {}
        carrier = ensure_dict(parameters.get("_meta")).get(_CARRIER_KEY)
        name, arguments = str(parameters.get("name") or "tool"), parameters.get("arguments")
        # With a carrier, the client has recorded the call, and this is its body.
        with (
            resume(carrier),
            api.scope(name, arguments, category="function" if carrier else "tool") as scope,
        ):
            return _end_scope(scope, await middleware(self, request, call_next))

    return record_server_call


def _end_scope(scope: Scope, result: Any) -> Any:
    result_fields = ensure_dict(to_json_value(result))
    blocks = result_fields.get("content") or []
    is_text = all(ensure_dict(block).get("type") == "text" for block in blocks)
    output = read_content(blocks) if is_text else blocks
    if question := result_fields.get("inputRequests") or result_fields.get("input_requests"):
        scope.end(error=Paused(question))
    elif result_fields.get("isError") or result_fields.get("is_error"):
        scope.end(error=ToolError(output))
    else:
        scope.end(output)
    return result
