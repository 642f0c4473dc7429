"""The conditions that a model call must meet to be a target in any data set."""

import re
from typing import Any

from relay._atof.constants import SANITIZED
from relay._atof.text import to_text
from relay._formats.datasets.omissions import NOT_RECORDED, REFUSED, TRUNCATED, InexactError
from relay._providers.finish_reasons import (
    classify_finish_reason,
    get_choice_outcome,
    has_reached_limit,
    normalize_finish_reason,
)
from relay._providers.messages import Message
from relay._spans.span import Span
from relay._util.dicts import ensure_dict

_NORMAL_FINISH_REASONS = frozenset(
    "stop end_turn stop_sequence eos eos_token finish completed complete"
    " tool_calls tool_call tool_use function_call requires_action".split()
)
_search_hermes_truncation = re.compile(r"\.\.\.\[truncated \d+ \w+\]").search


def check_span(span: Span) -> None:
    """Raise `InexactError` unless the call completed, and was recorded in full."""
    if span.status != "completed":
        raise InexactError(TRUNCATED)
    if span.is_withheld or span.is_undecoded or not span.response:
        raise InexactError(NOT_RECORDED)
    if has_reached_limit(span.response, span.input):
        raise InexactError(TRUNCATED)
    if SANITIZED in span.metadata:
        raise InexactError("a sanitizer changed the request or the response")
    # Hermes shortens the long strings of the payloads that it records.
    is_hermes = "telemetry_schema_version" in span.metadata
    if is_hermes and _search_hermes_truncation(to_text([span.input, span.output])):
        raise InexactError(NOT_RECORDED)


def check_choice(span: Span, choice: Message, *, is_reason_optional: bool = True) -> str | None:
    """Return the finish reason of a decoded choice. Raises `InexactError` if it is not whole."""
    if not span.response:
        raise InexactError(NOT_RECORDED)
    reason, is_refusal = get_choice_outcome(span.response, choice)
    if is_refusal:
        raise InexactError(REFUSED)
    check_finish_reason(reason, is_optional=is_reason_optional)
    return reason


def check_finish_reason(reason: object, *, is_optional: bool = True) -> None:
    """Raise `InexactError` unless `reason` means that the model ended its turn."""
    if not reason:
        if is_optional:
            return
        raise InexactError(TRUNCATED)
    if normalize_finish_reason(reason) in _NORMAL_FINISH_REASONS:
        return
    if early_stop := classify_finish_reason(reason):
        raise InexactError(REFUSED if early_stop == "refused" else TRUNCATED)
    raise InexactError(f"the response has the finish reason {str(reason)[:60]!r}")


def get_sent_request(span: Span) -> Any:
    """Return the body of the request, which may differ from the input of a `relay.llm` scope."""
    record = ensure_dict(span.wire_record and span.wire_record.get("request"))
    if record.get("omitted") or (not record and span.input is None):
        raise InexactError(NOT_RECORDED)
    if not record:
        return span.input
    arguments = ensure_dict(span.input)
    fields = {key: arguments.get(key) for key in record.get("in_input") or ()}
    return fields | ensure_dict(record.get("fields"))
