"""Removes the copies of redacted text that a model's tokens, bytes and token ids contain.

A token is kept only if the redacted text beside it still contains it. Token ids cannot be decoded
without the model's tokenizer, so a list of them is removed completely.
"""

import json
from collections.abc import Iterator
from io import BytesIO
from typing import Any

from relay._atof.constants import REDACTED, REDACTED_BYTES, Json
from relay._atof.encoding import find_payload
from relay._redaction.patterns import compile_lazily

# "top_logprobs" is excluded, since every token has it.
TOKENS_PREFILTER = rb'"(?:logprobs(?:Result|_result)?|completion_probabilities)\\*": ?[\[{]'
PREFILTERS = (
    TOKENS_PREFILTER,
    rb'(?:prompt_logprobs|token_ids)\\*": ?\[',
    rb'"context\\*": ?\[(?:\s|\\+n)*\d',
)

TOKEN_KEYS = ("logprobs", "logprobsResult", "logprobs_result", "completion_probabilities")
# Ollama's "context" has the ids of both the prompt and the response.
_PROMPT_ID_KEYS = ("prompt_token_ids", "prompt_logprobs", "context")
ID_KEYS = (*_PROMPT_ID_KEYS, "token_ids", "completion_token_ids")
_MAX_REMEMBERED_SCOPES = 4096
_search_uuid = compile_lazily(rb'"uuid": ?"([^"]+)"').search
_has_token_data = compile_lazily(b"|".join(PREFILTERS)).search
_find_document_starts = compile_lazily(r"""(?m)^(?:data: ?)?(?=[\[{]\s*["\[{])""").finditer
_decode_prefix = json.JSONDecoder().raw_decode
_MAX_ENVELOPE_BYTES = 8 << 10


class TokenRedactor:
    """Redacts the tokens in events, given in order."""

    def __init__(self) -> None:
        #: The uuids of the scopes with a redacted input, which a response may repeat as token ids.
        self._redacted_scopes: dict[bytes, None] = {}

    def add_edited_line(self, line: bytes, edit_offset: int) -> None:
        """Remember the scope of the event `line`, if `edit_offset` is in its payload."""
        if edit_offset >= find_payload(line, 0, _MAX_ENVELOPE_BYTES) and (uuid := _get_uuid(line)):
            self._redacted_scopes[uuid] = None
        if len(self._redacted_scopes) > 2 * _MAX_REMEMBERED_SCOPES:
            uuids = list(self._redacted_scopes)
            self._redacted_scopes = dict.fromkeys(uuids[-_MAX_REMEMBERED_SCOPES:])

    def redact_lines(self, jsonl: bytes) -> bytes:
        """Return `jsonl`, whose text is already redacted, with its tokens redacted to match."""
        if not self._redacted_scopes and REDACTED_BYTES not in jsonl:
            return jsonl
        redacted = b"".join(map(self._redact_line, BytesIO(jsonl)))
        return jsonl if redacted == jsonl else redacted

    def _redact_line(self, line: bytes) -> bytes:
        has_marker = line.find(REDACTED_BYTES, find_payload(line, 0, _MAX_ENVELOPE_BYTES)) >= 0
        if (has_marker or _get_uuid(line) in self._redacted_scopes) and _has_token_data(line):
            return _redact_document(line, is_prompt_only=not has_marker)
        return line


def _get_uuid(line: bytes) -> bytes | None:
    match = _search_uuid(line, 0, _MAX_ENVELOPE_BYTES)
    return match[1] if match else None


def _redact_document(encoded: bytes, *, is_prompt_only: bool) -> bytes:
    """Return the JSON document `encoded` with its tokens redacted, or the same object."""
    try:
        documents = [json.loads(encoded)]  # Unlike orjson, it preserves NaN and large integers.
    except ValueError, RecursionError:
        return encoded
    if not _redact_containers(documents, is_prompt_only=is_prompt_only):
        return encoded
    return encode_document(documents[0]) + encoded[len(encoded.rstrip()) :]


def _redact_containers(document: object, *, is_prompt_only: bool) -> bool:
    """Redact the tokens in `document` in place, and return whether that changed it."""
    original = encode_document(document)
    for container in _iter_containers(document):
        is_object = isinstance(container, dict)
        for key, value in list(container.items() if is_object else enumerate(container)):
            if isinstance(value, str):
                if _has_token_data(encode_text(value)):
                    parts = parse_embedded(value)
                    if _redact_containers(parts[1::2], is_prompt_only=is_prompt_only):
                        container[key] = join_embedded(parts)
            elif key in (_PROMPT_ID_KEYS if is_prompt_only else ID_KEYS):
                if isinstance(value, list) and (key != "context" or {*map(type, value)} == {int}):
                    container[key] = None
            elif key in TOKEN_KEYS and not is_prompt_only:
                _redact_tokens(value, list(_iter_texts(container)))
    return encode_document(document) != original


def parse_embedded(text: str) -> list[Any]:
    """Parse JSON, JSON lines or server-sent events. The odd items are the parsed documents."""
    parts: list[Any] = []
    position = 0
    for match in _find_document_starts(text):
        if match.end() >= position:
            try:
                document, end = _decode_prefix(text, match.end())
            except ValueError, RecursionError:
                break
            parts += [text[position : match.end()], document]
            position = end
    return [*parts, text[position:]]


def join_embedded(parts: list[Any]) -> str:
    """Return the text for a result of `parse_embedded`."""
    return "".join(
        encode_document(part).decode() if index % 2 else part for index, part in enumerate(parts)
    )


def _redact_tokens(logprobs: object, texts: list[bytes]) -> None:
    """Blank the tokens in `logprobs` that `texts` do not contain, and their alternatives."""
    if isinstance(logprobs, list):  # Responses, transcriptions, Ollama, Cohere and llama.cpp.
        logprobs = {"content": logprobs}
    if not isinstance(logprobs, dict):
        return
    for key in ("content", "refusal", "chosenCandidates", "chosen_candidates", "tokens"):
        if not isinstance(entries := logprobs.get(key), list):
            continue
        # Completions and Gemini list the alternatives separately, in the order of the tokens.
        alternatives = [
            items
            for name, items in logprobs.items()
            if name.startswith("top") and type(items) is list
        ]
        previous_index = None
        for index in _find_removed_tokens(list(map(_get_token_bytes, entries)), texts):
            replacement = "" if previous_index == index - 1 else REDACTED
            previous_index = index
            if isinstance(entries[index], dict):
                _replace_token(entries[index], replacement)
            else:
                entries[index] = replacement
            for items in alternatives:
                if index < len(items) and isinstance(items[index], dict | list):
                    items[index].clear()


def _find_removed_tokens(tokens: list[bytes | None], texts: list[bytes]) -> Iterator[int]:
    """Yield the index of each token that is not completely inside the unredacted `texts`."""
    joined = b"".join(filter(None, tokens))
    is_kept = bytearray(len(joined))
    for text in texts:
        segments, position = text.split(REDACTED_BYTES), 0
        for index, segment in enumerate(segments):
            find = joined.rfind if 0 < index == len(segments) - 1 else joined.find
            if (start := find(segment, position)) >= 0:
                position = start + len(segment)
                is_kept[start:position] = b"\1" * len(segment)
    start = 0
    for index, token in enumerate(tokens):
        if token is not None:
            if not token or 0 in is_kept[start : start + len(token)]:
                yield index
            start += len(token)


def _get_token_bytes(entry: object) -> bytes | None:
    """Return the text of a token, or None if `entry` is only a number."""
    if isinstance(entry, dict):
        try:
            return bytes(map(int, entry["bytes"]))  # A token may be part of a UTF-8 character.
        except KeyError, TypeError, ValueError, OverflowError:
            entry = entry.get("token") or entry.get("text") or entry.get("content") or ""
    return encode_text(entry) if isinstance(entry, str) else None


def _replace_token(entry: Json, replacement: str) -> None:
    for key, value in entry.items():
        if key in ("token", "text", "content"):
            entry[key] = replacement
        elif key in ("id", "tokenId", "token_id"):
            entry[key] = None
        elif key == "bytes" and value is not None:
            entry[key] = list(replacement.encode())
        elif key.startswith(("top", "probs")) and isinstance(value, list):
            value.clear()


def _iter_containers(document: object, skipped_keys: tuple[str, ...] = ()) -> Iterator[Any]:
    pending = [document]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
            pending += (member for key, member in value.items() if key not in skipped_keys)
        elif isinstance(value, list):
            yield value
            pending += value


def _iter_texts(choice: Json) -> Iterator[bytes]:
    """Yield the strings in `choice`, apart from its tokens."""
    for container in _iter_containers(choice, TOKEN_KEYS):
        members = container.values() if isinstance(container, dict) else container
        yield from (encode_text(member) for member in members if isinstance(member, str))


def encode_document(document: object) -> bytes:
    return encode_text(json.dumps(document, ensure_ascii=False, separators=(",", ":")))


def encode_text(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
