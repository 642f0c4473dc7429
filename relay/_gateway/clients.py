"""Labels each request with the session and the subagent that its client's headers declare."""

import contextlib
from collections.abc import Mapping
from contextvars import ContextVar

from relay._atof.constants import CLIENT, Json
from relay._bus.recording_context import get_recording_context
from relay._http.adapter import Target
from relay._providers.clients import CLIENTS
from relay._scopes.blocks import override_recording_context

_MAX_VALUE_LENGTH = 256

#: Whether unrelated programs use the route. Each User-Agent without a session is then a session.
is_shared_route = ContextVar("relay.is_shared_route", default=False)


def tag_request(headers: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    """Return a block that tags the calls made in it. `headers` has lowercase names."""
    for client in CLIENTS:
        if client.identifying_header not in headers:
            continue
        fields = {
            field: value[:_MAX_VALUE_LENGTH]
            for field, name in client.headers.items()
            if (value := headers.get(name))
        }
        session_id = fields.pop("session_id", None)
        if client.has_main_agent_id and "parent_id" not in fields:
            fields.pop("agent_id", None)
        tags: Json = {"session_id": session_id} if session_id else {}
        tags |= get_recording_context().tags or {}
        return override_recording_context(tags=tags | {CLIENT: {"name": client.name, **fields}})
    if is_shared_route.get():
        session_id = headers.get("user-agent", "")[:_MAX_VALUE_LENGTH]
        return override_recording_context(tags={"session_id": session_id})
    return contextlib.nullcontext()


def is_catalog_refresh(target: Target) -> bool:
    """Whether Codex is listing models. If that fails, it uses its cached or built-in catalog."""
    is_listing = target.method == "GET" and target.path.endswith("/models")
    return is_listing and "client_version=" in target.query
