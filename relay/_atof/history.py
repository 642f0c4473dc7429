"""Parses a conversation's requests without parsing its history again.

Agents resend every earlier message, so a log grows with the square of the turns. Comparing
bytes is some forty times cheaper than parsing them.
"""

import os
from typing import Any

import orjson

from relay._atof.schemas import HISTORY_KEYS
from relay._atof.text import encode_json

_ENCODED_KEYS = {key: b'"%b":' % key.encode() for key in HISTORY_KEYS}
# Replaces the cached messages while the rest of a line is parsed. It is random, so that no real
# message can equal it.
_PLACEHOLDER = os.urandom(16).hex()
_PLACEHOLDER_JSON = orjson.dumps(_PLACEHOLDER)
# A shorter line is parsed directly, which is faster than a cache lookup.
_MIN_LINE_BYTES = 16_000
_MAX_CONVERSATIONS = 128
_SUFFIX_BYTES = 64


class _History:
    """The cached messages of one conversation, both parsed and as their original bytes."""

    __slots__ = ("is_verified", "json", "messages", "suffix")

    def __init__(self, json: memoryview, messages: list[Any]) -> None:
        self.json = bytearray(json)
        self.suffix = bytes(json[-_SUFFIX_BYTES:])
        self.messages = messages.copy()
        #: Whether `json` is known to encode `messages`. The first cache hit checks it.
        self.is_verified = False


class HistoryParser:
    """`orjson.loads` for log lines and request bodies, for one thread at a time.

    Results share their cached messages, so callers must not mutate them.
    """

    def __init__(self, max_cached_bytes: int = 32 << 20) -> None:
        self._histories: list[_History] = []
        self._max_cached_bytes = max_cached_bytes

    def parse_json(self, line: bytes) -> Any:
        if len(line) >= _MIN_LINE_BYTES:
            for key, key_json in _ENCODED_KEYS.items():
                if (key_offset := line.find(key_json)) >= 0:
                    value_offset = key_offset + len(key_json)
                    if line.startswith((b"[", b" ["), value_offset):
                        return self._parse_request(line, key, line.index(b"[", value_offset) + 1)
        return orjson.loads(line)

    def _parse_request(self, line: bytes, key: str, start: int) -> Any:
        """Parse a line whose list of messages is under `key`, with its first item at `start`."""
        for history in reversed(self._histories):
            end = start + len(history.json)
            # Conversations often share a prefix, so comparing the suffix rejects a mismatch sooner.
            if line.endswith(history.suffix, start, end) and _has_items_at(
                line, history.json, start
            ):
                try:
                    record = orjson.loads(line[:start] + _PLACEHOLDER_JSON + line[end:])
                except orjson.JSONDecodeError:
                    # Parse the original line instead, so that the error's position is correct.
                    break
                messages = _get_messages(record, key)
                if messages and messages[0] == _PLACEHOLDER:
                    self._histories.remove(history)
                    if not (history.is_verified or _is_encoding_of(history.json, history.messages)):
                        break
                    history.is_verified = True
                    new_messages = messages[1:]
                    messages[:1] = history.messages
                    self._extend_history(history, new_messages, line, end)
                    return record
                break
        record = orjson.loads(line)
        messages = _get_messages(record, key)
        if messages and (end := _estimate_array_end(line, record, messages)) > start:
            self._cache_history(_History(memoryview(line)[start:end], messages))
        return record

    def _extend_history(
        self, history: _History, new_messages: list[Any], line: bytes, position: int
    ) -> None:
        """Cache `history` with `new_messages`, which are at `position` in `line`."""
        if new_messages:
            if not (json := _find_original_bytes(new_messages, line, position)):
                return
            history.json += json
            history.suffix = json[-_SUFFIX_BYTES:]
            history.messages += new_messages
        self._cache_history(history)

    def _cache_history(self, history: _History) -> None:
        self._histories.append(history)
        cached_bytes = sum([len(cached.json) for cached in self._histories])
        while len(self._histories) > _MAX_CONVERSATIONS or (
            cached_bytes > self._max_cached_bytes and self._histories[1:]
        ):
            cached_bytes -= len(self._histories.pop(0).json)


def _estimate_array_end(line: bytes, record: object, items: list[Any]) -> int:
    """Return the offset in `line` of the bracket that closes `items`, an array in `record`.

    It counts brackets from the end of `line`, so duplicate keys or escapes can make it incorrect.
    """
    original_items, items[:] = items.copy(), [_PLACEHOLDER]
    try:
        bracket_count = encode_json(record).partition(_PLACEHOLDER_JSON)[2].count(b"]")
    except RecursionError:
        return 0
    finally:
        items[:] = original_items
    end = len(line)
    for _ in range(bracket_count):
        end = line.rfind(b"]", 0, end)
    return end


def _is_encoding_of(json: bytes | bytearray, items: list[Any]) -> bool:
    try:
        return bool(orjson.loads(b"".join((b"[", json, b"]"))) == items)
    except RecursionError, orjson.JSONDecodeError:
        return False


def _find_original_bytes(items: list[Any], line: bytes, start: int) -> bytes | None:
    """Return the bytes of `line` from the comma at `start` to the array's end, if `items` match."""
    try:
        encoded = b"," + encode_json(items)[1:-1]
    except RecursionError:
        return None
    if _has_items_at(line, encoded, start):
        return encoded
    # Other encoders differ in whitespace and escapes, but write the same number of brackets.
    suffix = line[start:].split(b"]", encoded.count(b"]") + 1)[-1]
    original = line[start : len(line) - len(suffix) - 1]
    return original if _is_encoding_of(original[1:], items) else None


def _has_items_at(line: bytes, items: bytes | bytearray, start: int) -> bool:
    """Whether `items` are complete array items at `start`: ``1`` does not match ``12``."""
    return line.startswith((b",", b"]"), start + len(items)) and line.startswith(items, start)


def _get_messages(record: object, key: str) -> list[Any] | None:
    request = record.get("data", record) if type(record) is dict else None
    if type(request) is dict and key not in request:
        request = request.get("content")
    messages = request.get(key) if type(request) is dict else None
    return messages if type(messages) is list else None
