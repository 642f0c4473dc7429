"""Propagates the current scope to another process."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from time import perf_counter_ns
from typing import Any
from urllib.parse import quote, unquote

import orjson

from relay._atof.constants import UUID_PATTERN, Json
from relay._bus.clock import get_epoch_micros
from relay._bus.recording_context import get_recording_context
from relay._redaction.redactor import get_configured_redactor
from relay._scopes import blocks, tracing
from relay._scopes.context import ScopeContext
from relay._scopes.parents import RemoteScope
from relay._scopes.scope import Scope, current
from relay._scopes.stack import resume_time, stack_top
from relay._scopes.tracing import Trace

_CONTEXT_HEADER = re.compile(rf"1;({UUID_PATTERN});({UUID_PATTERN});([0-9]{{1,17}})")
_MAX_TAGS_LENGTH = 8192


def inject(*, tags: bool = False) -> dict[str, str]:
    """Return the current scope as a dict of strings, for `relay.resume` in another process.

    The dict is valid as HTTP headers, and includes a W3C ``traceparent`` and the run's sampling
    decision. Outside any scope or resumed trace it holds only the tags, if `tags` is true.

    Args:
        tags: Whether to include the tags of `relay.tags`, with credentials redacted. They are
            omitted by default because they may hold personal data.
    """
    scope = current()
    carrier = {}
    if scope:
        context = scope._get_context()
        trace = context.trace or Trace.from_run_id(context.run_id)._replace(
            flags=int(context.is_sampled)
        )
        carrier = trace.to_headers(scope.uuid.replace("-", "")[16:])
        carrier["relay-context"] = f"1;{context.run_id};{scope.uuid};{get_epoch_micros()}"
        if not context.is_nested:  # An agent that is started under this starts a new run.
            carrier["relay-outside"] = "1"
        if not context.is_sampled:
            carrier["relay-left-out"] = "1"
    elif resumed_trace := tracing.resumed_trace.get():
        carrier = resumed_trace.to_headers(resumed_trace.span_id)
    if tags and (values := get_recording_context().tags):
        if redactor := get_configured_redactor():
            values = redactor.redact_value(values)
        carrier["relay-tags"] = quote(orjson.dumps(values), safe="")
    return carrier


@contextlib.contextmanager
def resume(carrier: Mapping[str, Any] | None) -> Iterator[None]:
    """Return a ``with`` block that continues under the scope that `relay.inject` was called in.

    The block's scopes join the sender's run, and inherit any tags that were sent. The carrier is
    not authenticated, so accept it only from a trusted sender.

    Args:
        carrier: The result of `relay.inject`, or HTTP headers that include it. Keys are
            case-insensitive. With only a W3C ``traceparent``, the block's scopes start new runs in
            that trace. With a carrier that is None or malformed they start new runs, and nothing is
            raised.
    """
    headers = _normalize_headers(carrier)
    trace = Trace.from_headers(headers)
    with (
        blocks.set_variable(stack_top, _parse_remote_scope(headers, trace)),
        blocks.set_variable(tracing.resumed_trace, trace),
        blocks.set_variable(resume_time, perf_counter_ns()),
        blocks.tags(**_parse_tags(headers)),
    ):
        yield


def _normalize_headers(carrier: Any) -> dict[str, str]:
    try:
        return {key.lower(): value for key, value in carrier.items() if isinstance(value, str)}
    except Exception:
        return {}


def _parse_remote_scope(headers: dict[str, str], trace: Trace | None) -> Scope | None:
    if not (match := _CONTEXT_HEADER.fullmatch(headers.get("relay-context", ""))):
        return None
    run_id, uuid, sent_micros = match.groups()
    if trace and trace._replace(span_id="") == Trace.from_run_id(run_id):
        trace = None
    context = ScopeContext(
        run_id,
        is_nested="relay-outside" not in headers,
        is_sampled="relay-left-out" not in headers,
        trace=trace,
        sent_micros=0 if "relay-local" in headers else int(sent_micros),
    )
    return RemoteScope(uuid, context)


def _parse_tags(headers: dict[str, str]) -> Json:
    text = headers.get("relay-tags", "")
    with contextlib.suppress(orjson.JSONDecodeError):
        if ("relay-local" in headers or len(text) <= _MAX_TAGS_LENGTH) and type(
            values := orjson.loads(unquote(text))
        ) is dict:
            return {key: value for key, value in values.items() if not key.startswith("relay.")}
    return {}
