"""Redacts the text that a model's deltas or tokens spell, although no one string contains it."""

import contextlib
import json
from collections.abc import Callable, Hashable
from typing import Any

import orjson

from relay._redaction import model_tokens
from relay._redaction.chunks import redact_joined_text
from relay._redaction.edits import Edit
from relay._redaction.names import normalize_name
from relay._redaction.patterns import compile_lazily

# Matches a chunk of most APIs, of Gemini, of Ollama, of Completions or of LangChain.
_DELTA_PREFILTER = (
    rb'"delta\\*": ?[\\"{]|"candidates\\*": ?\[|"done\\*": ?[ft]'
    rb'|"(?:text_completion|AIMessageChunk)\\*"'
)
PREFILTERS = frozenset({_DELTA_PREFILTER, *model_tokens.PREFILTERS})

_STREAM_KEYS = frozenset({"delta", *model_tokens.TOKEN_KEYS})
# These are not part of the text.
_SKIPPED_KEYS = frozenset(
    "top_logprobs top_probs topCandidates top_candidates probs prompt_logprobs bytes token_ids"
    " prompt_token_ids id item_id type role model object".split()
)
_search_stream = compile_lazily(b"|".join(sorted(PREFILTERS)).decode()).search
# The events of a ``relay.wire`` that has no ``values``. Their deltas are references, not text.
_search_references = compile_lazily(
    rb'"relay\.wire":\{"status":\d+,"headers":\{[^{}]*\},[^{}]*"events":\[\['
).search
_MAX_DEPTH = 50


class _Fragments:
    """The strings of chunks and tokens, grouped by their path without array indices."""

    def __init__(self, allowed_names: frozenset[str]) -> None:
        self._allowed_names = allowed_names
        #: The container and the key of each string, in order.
        self.groups: dict[Hashable, list[tuple[Any, Any]]] = {}
        #: The strings that contain JSON, innermost first, each with its parts.
        self.embedded: list[tuple[Any, Any, list[Any]]] = []

    def add_members(self, container: Any, path: tuple[Hashable, ...], is_stream: bool) -> None:
        if is_object := type(container) is dict:
            is_stream = is_stream or _is_chunk(container)
            if type(index := container.get("index")) is int:  # Choices are interleaved.
                path = (*path, index)
        for key, value in container.items() if is_object else enumerate(container):
            if key in _SKIPPED_KEYS or type(value) not in (str, dict, list):
                continue
            if self._allowed_names and normalize_name(str(key)) in self._allowed_names:
                continue
            member_path = (*path, key if is_object else None)
            if type(value) is not str:
                if len(path) < _MAX_DEPTH:
                    self.add_members(value, member_path, is_stream)
            elif is_stream:
                self.groups.setdefault(member_path, []).append((container, key))
            elif _search_stream(value):
                parts = model_tokens.parse_embedded(value)
                self.add_members(parts[1::2], member_path, is_stream=False)
                self.embedded.append((container, key, parts))


def _is_chunk(fields: dict[str, Any]) -> bool:
    if not _STREAM_KEYS.isdisjoint(fields) or ("done" in fields and "model" in fields):
        return True
    if type(candidates := fields.get("candidates")) is list:
        return any(type(candidate) is dict and "content" in candidate for candidate in candidates)
    return fields.get("object") == "text_completion" or fields.get("type") == "AIMessageChunk"


def has_fragments(line: bytes, hits: list[tuple[int, bytes]]) -> bool:
    """Whether `line`, given its prefilters' `hits`, has tokens or more than one delta."""
    match = _search_references(line)
    start, end = (match.end(), line.find(b"]]}", match.end())) if match else (0, 0)
    prefilters = [prefilter for offset, prefilter in hits if not start < offset <= end]
    return model_tokens.TOKENS_PREFILTER in prefilters or prefilters.count(_DELTA_PREFILTER) > 1


def redact_fragments(
    line: bytes, find_edits: Callable[[bytes], list[Edit]], allowed_names: frozenset[str]
) -> bytes:
    """Return the JSON `line` without the credentials that span its deltas or its tokens."""
    # orjson is several times faster, but rejects NaN and rounds large integers.
    with contextlib.suppress(orjson.JSONDecodeError):
        if not _redact_document([orjson.loads(line)], find_edits, allowed_names):
            return line
    try:
        documents = [json.loads(line)]
    except ValueError, RecursionError:
        return line
    if not _redact_document(documents, find_edits, allowed_names):
        return line
    return model_tokens.encode_document(documents[0]) + line[len(line.rstrip()) :]


def _redact_document(
    document: list[Any], find_edits: Callable[[bytes], list[Edit]], allowed_names: frozenset[str]
) -> bool:
    """Redact the fragments in `document` in place, and return whether that changed it."""
    fragments, is_changed = _Fragments(allowed_names), False
    fragments.add_members(document, (), is_stream=False)
    for locations in fragments.groups.values():
        texts = [model_tokens.encode_text(container[key]) for container, key in locations]
        if len(set(texts)) == 1:
            continue
        redacted_texts = redact_joined_text(texts, find_edits)
        for (container, key), text, redacted in zip(locations, texts, redacted_texts, strict=True):
            if redacted != text:
                container[key], is_changed = redacted.decode(errors="replace"), True
    for container, key, parts in fragments.embedded if is_changed else ():
        container[key] = model_tokens.join_embedded(parts)
    return is_changed
