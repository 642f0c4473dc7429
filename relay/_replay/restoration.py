"""Restores the credentials in a recorded response from the live request."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import orjson

from relay._atof.constants import LITERAL_MARKERS, MARKER_LINKS, REDACTED, REDACTED_BYTES
from relay._atof.text import encode_json, to_text
from relay._providers.registry import read_response
from relay._redaction.marker_links import resolve_step
from relay._redaction.markers import extract_secrets, is_json_document, split_scheme
from relay._spans.call_keys import CallKey
from relay._spans.span import Span
from relay._spans.volatile import IGNORED
from relay._util.dicts import ensure_dict
lazy from relay._replay.differences import find_differences
lazy from relay._spans.request_items import extract_text

# Identifies one marker while a request is put in canonical form, which may move the marker.
_TAG = "\U0010fffd"
# A sanitizer may have changed the payloads since the links were recorded.
_INVALID_LINK_ERRORS = LookupError, TypeError, ValueError, AttributeError


def restore_secrets(span: Span, live_key: CallKey, build_key: Callable[[Any], CallKey]) -> Span:
    """Return `span` with each marker that is linked to its request replaced by the live value."""
    if not (links := ensure_dict(span.metadata.get(MARKER_LINKS))):
        return span

    @functools.cache
    def find_secret(
        pointer: str, index: int, marker_count: int, scheme: str | None = None
    ) -> str | None:
        replacements = [REDACTED + _TAG * (other == index) for other in range(marker_count)]
        tagged_key = build_key(_replace_markers(span.input, pointer.split("/")[1:], replacements))
        secret = _find_tagged_secret(tagged_key, live_key)
        return scheme + split_scheme(secret)[1] if secret and scheme is not None else secret

    output = span.output
    for pointer, sources in links.items():
        with contextlib.suppress(*_INVALID_LINK_ERRORS):
            secrets = [(source and find_secret(*source)) or REDACTED for source in sources]
            output = _replace_markers(output, pointer.split("/")[1:], secrets)
    return span.replace(output=output, response=read_response(output, span.schema))


def _replace_markers(value: Any, steps: list[str], replacements: list[str]) -> Any:
    """Return a copy of `value` with `replacements` for the markers of the string at `steps`."""
    if steps:
        step = resolve_step(value, steps[0])
        copy = value.copy()
        copy[step] = _replace_markers(value[step], steps[1:], replacements)
        return copy
    if is_json_document(value):
        replacements = [encode_json(text).decode()[1:-1] for text in replacements]
    pairs = zip(value.split(REDACTED), [*replacements, ""], strict=True)
    return "".join(segment + replacement for segment, replacement in pairs)


def _find_tagged_secret(tagged_key: CallKey, live_key: CallKey) -> str | None:
    tagged_marker = REDACTED + _TAG
    for tagged_json, live_json in zip(tagged_key, live_key, strict=True):
        if tagged_json is live_json or tagged_marker.encode() not in tagged_json:
            continue
        differences = list(find_differences(orjson.loads(tagged_json), orjson.loads(live_json)))
        if not all(type(tagged) is str and REDACTED in tagged for _, tagged, _ in differences):
            return None  # The credentials changed the order of a sorted list.
        for _, tagged, live in differences:
            if tagged_marker in tagged:
                index = tagged.partition(tagged_marker)[0].count(REDACTED)
                secret = extract_secrets(tagged.replace(tagged_marker, REDACTED), live)[index]
                return secret if secret and IGNORED not in secret else None
    return None


def has_redacted_response(span: Span) -> bool:
    """Whether the response has more markers than the model itself is known to have written."""
    marker_count = encode_json(span.output).count(REDACTED_BYTES)
    return marker_count not in (0, span.metadata.get(LITERAL_MARKERS))


def find_redacted_action(span: Span) -> str | None:
    """Describe a part of the response that has a marker, and that a program acts on."""
    if not span.response:
        return None if type(span.output) is str else "the response"
    for message in (span.response.message, *span.response.alternatives):
        # A call that has a result in the response was run by the provider.
        completed_ids = {result.call_id for result in message.results} - {None}
        for call in message.tool_calls:
            if call.id not in completed_ids and REDACTED in to_text(call.arguments):
                return f"the tool call {call.name}" + (f" ({call.id})" if call.id else "")
        text = extract_text(message.content).strip().strip("`").removeprefix("json")
        if REDACTED in text and is_json_document(text):  # It may be in a Markdown code block.
            return "the structured output"
    return None


def explain_redaction(subject: str) -> str:
    return (
        f"{subject} has {REDACTED} in place of a credential that cannot be restored from the "
        f"request. In the log, replace {REDACTED} with a test value, or record again with test "
        "credentials and relay.configure(redact=False)"
    )
