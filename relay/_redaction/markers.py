"""Recovers the text that redaction markers replace, given a text that still has it."""

import re

import orjson

from relay._atof.constants import REDACTED
from relay._redaction.patterns import compile_lazily

_match_scheme = compile_lazily(r"(?:bearer|basic|token) (?=\S)", re.IGNORECASE).match


def find_replaced_text(segments: list[str], text: str) -> list[str] | None:
    """Return the parts of `text` between `segments`, each as short as possible, or None."""
    prefix, *inner_segments, suffix = segments
    position, end = len(prefix), len(text) - len(suffix)
    if not (text.startswith(prefix) and text.endswith(suffix) and position <= end):
        return None
    parts = []
    for segment in inner_segments:
        if (index := text.find(segment, position, end)) < 0:
            return None
        parts.append(text[position:index])
        position = index + len(segment)
    return [*parts, text[position:end]]


def extract_secrets(redacted: str, original: object) -> list[str | None]:
    """Return the text in `original` for each marker in `redacted`, or None if that is uncertain."""
    segments = redacted.split(REDACTED)
    if type(original) is not str or not (secrets := find_replaced_text(segments, original)):
        return [None] * (len(segments) - 1)
    # Matching from the other end gives the same parts, unless their boundaries are ambiguous.
    reversed_segments = [segment[::-1] for segment in reversed(segments)]
    reversed_secrets = find_replaced_text(reversed_segments, original[::-1]) or []
    is_escaped = is_json_document(redacted)
    return [
        None
        if not secret or REDACTED in secret or secret != reversed_secret[::-1]
        else (_unescape_text(secret) if is_escaped else secret)
        for secret, reversed_secret in zip(secrets, reversed(reversed_secrets), strict=True)
    ]


def split_scheme(secret: str) -> tuple[str, str]:
    """Split `secret` into its authentication scheme, such as ``"Bearer "``, and the credential."""
    end = match.end() if (match := _match_scheme(secret)) else 0
    return secret[:end], secret[end:]


def is_json_document(text: str) -> bool:
    """Whether `text` is a JSON object or array, as a tool call's arguments often are."""
    try:
        return type(orjson.loads(text)) in (dict, list)
    except orjson.JSONDecodeError:
        return False


def _unescape_text(text: str) -> str | None:
    try:
        return str(orjson.loads(f'"{text}"'))
    except orjson.JSONDecodeError:
        return None
