"""Builds lookup keys from canonical requests, without converting a conversation's history again."""

import itertools
import json
import operator
from typing import Any, NamedTuple

import attrs
import orjson

from relay._spans.canonical import (
    CallNumbers,
    Canonicalizer,
    SortKey,
    find_result_key,
    sort_results,
    split_request,
)
from relay._spans.volatile import ClientMasker
from relay._util.sequences import count_common_prefix

#: A call's category, and then its settings and each of its messages as canonical JSON.
type CallKey = tuple[bytes, ...]

_MAX_CONVERSATIONS = 128
_MAX_CACHED_BYTES = 64 << 20


class _Message(NamedTuple):
    json: bytes
    result_key: SortKey | None
    #: The ids of the tool calls that first appear in this message.
    new_call_ids: tuple[str, ...]
    #: A hash of the client's masker and of the call ids up to the end of this message, which
    #: determine the calls' numbers.
    call_ids_hash: int


@attrs.define
class _Conversation:
    """The state after the latest request of a conversation."""

    raw_messages: list[Any] = attrs.Factory(list)
    messages: list[_Message] = attrs.Factory(list)
    sorted_json: list[bytes] = attrs.Factory(list)
    call_numbers: CallNumbers = attrs.Factory(dict)


class KeyBuilder:
    """Builds keys, for one thread at a time. A request must not be mutated afterwards."""

    def __init__(self, canonicalizer: Canonicalizer) -> None:
        self._canonicalizer = canonicalizer
        # By the `id` of the first message. Requests from `HistoryParser` share their old messages.
        self._conversations: dict[int, _Conversation] = {}
        # By the original JSON, for requests that share no objects.
        self._messages: dict[tuple[bytes, int], _Message] = {}
        self._settings: dict[bytes, bytes] = {}
        self._cached_bytes = 0

    def build_key(self, category: str, name: str, request: Any) -> CallKey:
        if self._cached_bytes > _MAX_CACHED_BYTES:
            self._messages, self._settings, self._cached_bytes = {}, {}, 0
        request = self._canonicalizer.inline_warm_up(request)
        settings, history_key = split_request(category, name, request)
        if masker := self._canonicalizer.find_masker(request):
            settings = masker.mask_fields(settings)
        if not (settings_json := self._settings.get(raw_json := _encode_value(settings))):
            settings_json = _encode_value(self._canonicalizer.convert_settings(settings))
            self._settings[raw_json] = settings_json
            self._cached_bytes += len(raw_json)
        history = self._encode_history(request[history_key], masker) if history_key else ()
        return f"{category} {history_key}".encode(), settings_json, *history

    def _encode_history(self, raw_messages: list[Any], masker: ClientMasker | None) -> list[bytes]:
        if not raw_messages:
            return []
        conversation = self._conversations.pop(id(raw_messages[0]), None) or _Conversation()
        messages, numbers = conversation.messages, conversation.call_numbers
        # This compares identity, because in Python 1 equals True.
        start = count_common_prefix(raw_messages, conversation.raw_messages, operator.is_not)
        for message in messages[start:]:
            for call_id in message.new_call_ids:
                del numbers[call_id]
        del messages[start:]
        for raw_message in raw_messages[start:]:
            call_ids_hash = messages[-1].call_ids_hash if messages else id(masker)
            messages.append(self._convert_message(raw_message, numbers, call_ids_hash, masker))
        while start and messages[start - 1].result_key:  # A new result may sort before these.
            start -= 1
        indexes = sort_results([message.result_key for message in messages[start:]])
        conversation.sorted_json[start:] = [messages[start + index].json for index in indexes]
        conversation.raw_messages = raw_messages
        self._conversations[id(raw_messages[0])] = conversation
        if len(self._conversations) > _MAX_CONVERSATIONS:
            del self._conversations[next(iter(self._conversations))]
        return conversation.sorted_json

    def _convert_message(
        self,
        raw_message: Any,
        numbers: CallNumbers,
        call_ids_hash: int,
        masker: ClientMasker | None,
    ) -> _Message:
        raw_json = _encode_value(raw_message)
        if message := self._messages.get((raw_json, call_ids_hash)):
            for call_id in message.new_call_ids:
                numbers[call_id] = len(numbers) + 1
            return message
        call_count = len(numbers)
        masked_message = masker.mask_fields(raw_message) if masker else raw_message
        converted = self._canonicalizer.convert_message(masked_message, numbers)
        new_call_ids = tuple(itertools.islice(reversed(numbers), len(numbers) - call_count))[::-1]
        message = _Message(
            _encode_value(converted),
            find_result_key(converted),
            new_call_ids,
            hash((call_ids_hash, *new_call_ids)) if new_call_ids else call_ids_hash,
        )
        self._messages[raw_json, call_ids_hash] = message
        self._cached_bytes += len(raw_json)
        return message


def _encode_value(value: Any) -> bytes:
    try:
        # The result is copied, because each result of orjson retains a 4 KB buffer.
        return bytes(memoryview(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)))
    except orjson.JSONEncodeError:  # Deep nesting, a large integer or a lone surrogate.
        return json.dumps(value, sort_keys=True).encode()
