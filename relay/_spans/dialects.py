"""Reads the conventions of coding agents, and of other producers: NeMo Relay and Hermes."""

from typing import Any, Literal, NamedTuple

from relay._atof.constants import CLIENT, Json
from relay._atof.text import to_text
from relay._providers.clients import read_turn_metadata
from relay._providers.messages import Message, Request, Response
from relay._providers.registry import read_request, read_response
from relay._providers.responses import is_warm_up
from relay._providers.usage import read_usage
from relay._spans.span import Span, Status
from relay._util.dicts import ensure_dict, get_nonempty_string

type Purpose = Literal["compaction", "warm-up", "auxiliary"]


class CallOrigin(NamedTuple):
    """What a client declared about a model call. Each field is None if it declared nothing."""

    #: The subagent that made the call, and the subagent that started that one.
    agent_id: str | None = None
    parent_id: str | None = None
    agent_name: str | None = None
    #: Why the call was made, if it is not a part of the agent's conversation.
    purpose: Purpose | None = None


def read_call_origin(span: Span) -> CallOrigin:
    request, client = ensure_dict(span.input), ensure_dict(span.metadata.get(CLIENT))
    turn_metadata = read_turn_metadata(request)
    request_class = client.get("request_class") or turn_metadata.get("request_kind")
    purpose: Purpose | None = None
    if is_warm_up(request):
        purpose = "warm-up"
    elif request_class in ("compaction", "auxiliary"):
        purpose = request_class
    return CallOrigin(
        get_nonempty_string(client.get("agent_id")),
        get_nonempty_string(client.get("parent_id")),
        get_nonempty_string(client.get("agent_name") or turn_metadata.get("agent_name")),
        purpose,
    )


def is_telemetry(mark: Span) -> bool:
    """Whether a mark describes the recorder rather than the program."""
    name = mark.name
    return (
        is_chunk(mark) or name.startswith("relay.") or (mark.schema or "").startswith("nemo.relay.")
    )


def is_chunk(span: Span) -> bool:
    return span.is_mark and span.name == "llm.chunk"


def is_structural_scope(agent: Span) -> bool:
    """Whether a nested agent scope is only a turn of its parent agent, or a node of its graph."""
    metadata = agent.metadata
    return "langchain_run_id" in metadata or metadata.get("nemo_relay_scope_role") == "turn"


def read_annotated_request(data: Any, profile: Json) -> tuple[Request | None, bool]:
    """Return NeMo Relay's own decoding of a request, and whether to prefer it to `data`."""
    messages = ensure_dict(data).get("messages")
    first_message = ensure_dict(messages[0]) if type(messages) is list and messages else {}
    is_serialized_by_langchain = "data" in first_message and "content" not in first_message
    return read_request(profile.get("annotated_request"), None), is_serialized_by_langchain


def read_annotated_response(profile: Json) -> Response | None:
    if annotated := ensure_dict(profile.get("annotated_response")):
        message = {"content": annotated.get("message"), "tool_calls": annotated.get("tool_calls")}
        return read_response({**annotated, "message": message}, None)
    return None


def add_profile_usage(response: Response | None, profile: Json) -> Response | None:
    """Add the profile's token counts to `response`. A log without payloads has them only there."""
    if (usage := ensure_dict(profile.get("usage"))) and not (response and response.usage):
        response = response or Response(Message("assistant"))
        response.usage = read_usage(usage)
    return response


def unwrap_tool_output(data: Any) -> Any:
    """Return a tool's result without the envelope that NeMo Relay puts around LangChain's."""
    is_envelope = type(data) is dict and "content" in data and "is_error" in data
    return data["content"] if is_envelope and "kind" in ensure_dict(data.get("result")) else data


def read_failure(metadata: Json, start_metadata: Json) -> tuple[Status, Json | None] | None:
    """Return the status and error in another producer's end event, or None if it did not fail."""
    # Relay's end events repeat the start's metadata, in which a user may have set any "status". So
    # only a status that is new in the end event counts.
    is_hermes = metadata.get("status") == "error" and start_metadata.get("status") != "error"
    if not (is_hermes or metadata.get("otel.status_code") == "ERROR"):
        return None
    error_type = metadata.get("exception.type")
    message = to_text(metadata.get("otel.status_description") or "")
    message = message.removeprefix("internal error: ").removeprefix(f"{error_type}: ")
    is_cancelled = error_type == "CancelledError" if error_type else message.endswith("cancelled")
    error = {key: value for key, value in (("type", error_type), ("message", message)) if value}
    return "cancelled" if is_cancelled else "error", error or None
