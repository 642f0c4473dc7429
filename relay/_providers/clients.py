"""The table of known coding agents: their headers, and what varies between their runs."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import orjson

from relay._atof.constants import UUID_PATTERN, Json
from relay._util.dicts import ensure_dict

#: The start of a system block that Anthropic's API consumes, so that the model never receives it.
BILLING_PREFIX = "x-anthropic-billing-header:"
_CODEX_METADATA = "x-codex-turn-metadata"


@attrs.frozen(eq=False)
class Client:
    name: str
    #: Whether a request's body is from this client.
    is_sender: Callable[[Json], bool]
    #: A header that only this client sends.
    identifying_header: str | None = None
    #: Whether the main agent also sends an ``agent_id``, and differs only in having no parent.
    has_main_agent_id: bool = False
    #: The header that has each field of ``relay.client``. No other header is recorded.
    headers: Mapping[str, str] = frozendict()
    #: The keys of a request, and of each item of its history, that a replay does not compare.
    volatile_keys: frozenset[str] = frozenset()
    #: Each pattern's groups match text that a replay does not compare. Such a pattern includes
    #: the client's own surrounding text, so that it does not match a prompt or a command's output.
    volatile_text: tuple[str, ...] = ()
    #: Further patterns, which apply only to system messages in the history.
    volatile_system_text: tuple[str, ...] = ()
    #: The separator of each list in a text whose order varies, by a pattern that matches the list.
    unordered_text: Mapping[str, str] = frozendict()
    #: The keys, at any depth, of the lists whose order varies.
    unordered_keys: frozenset[str] = frozenset()
    #: Each pattern's group matches an id that the client generated, and that the model may repeat.
    generated_ids: tuple[str, ...] = ()
    #: Likewise for the id of the session, which any tool's result may be the first to have.
    session_ids: tuple[str, ...] = ()


def _get_first_text(blocks: Any) -> str:
    return str(ensure_dict(blocks[0]).get("text")) if type(blocks) is list and blocks else ""


def has_billing_block(request: Json) -> bool:
    return _get_first_text(request.get("system")).startswith(BILLING_PREFIX)


def _is_from_claude_code(request: Json) -> bool:
    user_id = str(ensure_dict(request.get("metadata")).get("user_id"))
    return has_billing_block(request) or '"cc_entrypoint":' in user_id


def _is_from_codex(request: Json) -> bool:
    return any(key.startswith("x-codex-") for key in ensure_dict(request.get("client_metadata")))


def _is_from_gemini_cli(request: Json) -> bool:
    if type(contents := request.get("contents")) is not list or not contents:
        return False
    instructions = _get_first_text(ensure_dict(request.get("systemInstruction")).get("parts"))
    context = _get_first_text(ensure_dict(contents[0]).get("parts"))
    return instructions.startswith("You are Gemini CLI") or context.startswith(
        "<session_context>\nThis is the Gemini CLI."
    )


CLIENTS = (
    Client(
        "claude-code",
        _is_from_claude_code,
        identifying_header="x-claude-code-session-id",
        headers={
            "session_id": "x-claude-code-session-id",
            "agent_id": "x-claude-code-agent-id",
            "parent_id": "x-claude-code-parent-agent-id",
            "agent_name": "x-claude-code-agent-type",
            "request_class": "x-claude-code-request-class",
        },
        volatile_text=(
            rf"\A{BILLING_PREFIX}(.*)",
            r"\n# currentDate\nToday's date is ([-\d]+)\.",
            r"<duration_ms>(\d+)</duration_ms></usage>",
            r"\nduration_ms: (\d+)</usage>",
        ),
        volatile_system_text=(r"(?m)^Today's date is ([-\d]+)\.$",),
        generated_ids=(
            r"agentId: (a[0-9a-f]{16}) \(",
            r"(?m)^Command running in background with ID: (\w{6,})",
            rf"/{UUID_PATTERN}/tool-results/(\w{{6,}})\.txt",
        ),
        session_ids=(
            rf"/claude[-\w]*/[-\w]+/({UUID_PATTERN})/",
            rf"/projects/[-\w]+/({UUID_PATTERN})(?:\.jsonl|/tool-results/)",
        ),
    ),
    Client(
        "codex",
        _is_from_codex,
        identifying_header=_CODEX_METADATA,
        has_main_agent_id=True,
        headers={
            "session_id": "session-id",
            "agent_id": "thread-id",
            "parent_id": "x-codex-parent-thread-id",
        },
        volatile_keys=frozenset(
            {"client_metadata", "id", "internal_chat_message_metadata_passthrough"}
        ),
        volatile_text=(
            r"\A(?:Chunk ID: (\w+)\n|Exit code: -?\d+\n|Script .*\n)?Wall time:? ([\d.]+) seconds",
            r'"chunk_id": ?"(\w+)", ?"wall_time_seconds": ?([-\d.e]+)',
            r"(?s)\A<environment_context>.*?<current_date>([-\d]+)</current_date>",
            r'\A\{"(?:agent_id|task_name)":"[^"]+","nickname":"([^"]+)"',
        ),
        generated_ids=(
            rf'\A\{{"agent_id":"({UUID_PATTERN})"',
            r'\A\{"chunk_id":[^{}]*?"session_id":(\d{4,})',
            r"\nProcess running with session ID (\d{4,})\n",
        ),
    ),
    Client(
        "gemini-cli",
        _is_from_gemini_cli,
        volatile_text=(
            r"\A<session_context>\n.*\nToday's date is (.*) \(formatted",
            r"\nProcess Group PGID: (\d+)(?:\n</\w+>)?\Z",
        ),
        # It lists its skills in the order in which concurrent directory reads finish.
        unordered_text={
            r"(?s)(?<=\n<available_skills>\n  <skill>).*?(?=</skill>\n</available_skills>)": (
                "</skill>\n  <skill>"
            ),
            r"(?<= skill by name \(Available: )'.*'(?=\))": ", ",
        },
        unordered_keys=frozenset({"enum"}),
    ),
)


def find_client(request: Any) -> Client | None:
    """Return the known client that sent the body `request`, or None."""
    if type(request) is not dict:
        return None
    return next((client for client in CLIENTS if client.is_sender(request)), None)


def read_turn_metadata(request: Json) -> Json:
    """Return Codex's description of one request. A WebSocket's headers describe only its first."""
    if type(text := ensure_dict(request.get("client_metadata")).get(_CODEX_METADATA)) is str:
        with contextlib.suppress(orjson.JSONDecodeError):
            return ensure_dict(orjson.loads(text))
    return {}
