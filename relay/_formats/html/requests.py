"""Serializes each model request as its fields and a linked list of messages."""

import functools
from collections.abc import Callable, Iterator, Sequence

from relay._atof.constants import Json
from relay._atof.schemas import HISTORY_KEYS
from relay._formats.html.payloads import MESSAGES_PLACEHOLDER, PayloadTable
from relay._providers.messages import Content, LazyMessages, Media, Message
from relay._spans.comparison import format_message
from relay._spans.span import Span
from relay._spans.text_diff import iter_blocks, iter_word_changes, shorten_text
from relay._spans.transcript import AgentTranscript, Step
from relay._util.dicts import omit_keys

#: Returns the base64 of an image, or None for any other attachment.
type ImageReader = Callable[[Media], str | None]
#: The path of a text in a request, and its segments: unchanged text, or a pair of old and new text.
type _Edit = tuple[str, list[str | tuple[str, str]]]

_MAX_EDIT_DEPTH = 10
#: The changes in a shorter text are visible without a word diff.
_MIN_EDITED_CHARACTERS = 80
_SAMPLE_COUNT, _SAMPLE_CHARACTERS = 16, 16


def serialize_requests(
    transcript: AgentTranscript, payloads: PayloadTable, read_image: ImageReader
) -> Iterator[tuple[Step, Json | None]]:
    """Yield each step, with its request if the step is a model's response to a list of messages."""
    recorded = _RecordedRequestSerializer(payloads)
    rebuilt = _RebuiltRequestSerializer(payloads, read_image)
    for step, instructions, context in transcript.iter_contexts():
        span = step.span if step.kind == "answer" else None
        if span and span.input is None and span.request:
            yield step, rebuilt.serialize_request(instructions, context, span.request.tools)
        else:
            yield step, recorded.serialize_request(span) if span else None


class _RecordedRequestSerializer:
    """Serializes the requests of a log, which stores them as they were sent."""

    def __init__(self, payloads: PayloadTable) -> None:
        self._payloads = payloads
        self._previous_messages: list[object] = []
        self._previous_fields: Json = {}
        self._link_index = 0

    def serialize_request(self, span: Span) -> Json | None:
        body, request, payloads = span.input, span.request, self._payloads
        keys = HISTORY_KEYS if type(body) is dict else ()
        if not (history_key := next((key for key in keys if type(body.get(key)) is list), None)):
            return None
        messages = body[history_key]
        decoded_messages = request.messages if request else ()
        is_lazy = isinstance(decoded_messages, LazyMessages)
        is_decoded = is_lazy and len(decoded_messages) == len(messages)
        other_fields = omit_keys(body, history_key)
        edits = list(_iter_edits("", self._previous_fields, other_fields))
        self._previous_fields = other_fields
        if messages[: len(self._previous_messages)] != self._previous_messages:
            edits += self._iter_message_edits(history_key, messages)
            self._previous_messages, self._link_index = [], 0

        def normalize_message(index: int) -> Iterator[str]:
            return format_message(decoded_messages[index]) if is_decoded else iter(())

        for index in range(len(self._previous_messages), len(messages)):
            normalize = functools.partial(normalize_message, index)
            self._link_index = payloads.intern_link(self._link_index, messages[index], normalize)
        self._previous_messages = messages
        fields = [
            (name, MESSAGES_PLACEHOLDER if name == history_key else payloads.intern_shared(value))
            for name, value in body.items()
        ]
        fields_id = payloads.intern_value(fields)
        serialized: Json = {"fields": fields_id, "key": history_key, "link": self._link_index}
        if span.is_trimmed or (request and (request.previous_id or request.conversation_id)):
            serialized["isPartial"] = True
        if edits:
            serialized["edits"] = payloads.intern_value(edits)
        return serialized

    def _iter_message_edits(self, key: str, messages: list[object]) -> Iterator[_Edit]:
        """Yield the edits of the messages that replace one of the previous request."""
        old_messages = self._previous_messages
        ids = (list(map(self._payloads.intern_shared, items)) for items in (old_messages, messages))
        for is_equal, old_range, new_range in iter_blocks(*ids):
            pairs = zip(old_messages[old_range], messages[new_range], strict=False)
            for index, pair in enumerate(() if is_equal else pairs, new_range.start):
                yield from _iter_edits(f"{key}[{index}]", *pair)


def _iter_edits(path: str, old: object, new: object, depth: int = 0) -> Iterator[_Edit]:
    """Yield a word diff for each text that is in both values, and is mostly unchanged."""
    if old is new or depth > _MAX_EDIT_DEPTH or old == new:
        return
    if type(old) is dict and type(new) is dict:
        for key in filter(old.__contains__, new):
            yield from _iter_edits(f"{path}.{key}".lstrip("."), old[key], new[key], depth + 1)
    elif type(old) is list and type(new) is list:
        for index, (old_item, new_item) in enumerate(zip(old, new, strict=False)):
            yield from _iter_edits(f"{path}[{index}]", old_item, new_item, depth + 1)
    elif type(old) is str and type(new) is str:
        lengths = sorted((len(old), len(new)))
        if lengths[0] < _MIN_EDITED_CHARACTERS or lengths[1] > 2 * lengths[0]:
            return
        if not _has_common_samples(old, new):
            return
        segments = list(iter_word_changes(old, new))
        if 2 * sum(len(before) for before, after in segments if before == after) >= lengths[1]:
            yield path, [shorten_text(pair[0]) if pair[0] == pair[1] else pair for pair in segments]


def _has_common_samples(old: str, new: str) -> bool:
    """Whether over a quarter of evenly spaced substrings of `new` occur in `old`.

    This rejects unrelated texts much faster than a word diff.
    """
    starts = (len(new) * index // _SAMPLE_COUNT for index in range(_SAMPLE_COUNT))
    match_count = sum(new[start : start + _SAMPLE_CHARACTERS] in old for start in starts)
    return 4 * match_count > _SAMPLE_COUNT


class _RebuiltRequestSerializer:
    """Rebuilds the requests of a trajectory from its steps, since it stores no requests."""

    def __init__(self, payloads: PayloadTable, read_image: ImageReader) -> None:
        self._payloads = payloads
        self._read_image = read_image
        self._context: list[Step] = []
        self._linked_step_count = self._link_index = 0

    def serialize_request(
        self, instructions: list[Step], context: list[Step], tools: Sequence[object]
    ) -> Json:
        payloads = self._payloads
        if context is not self._context:
            self._context, self._linked_step_count, self._link_index = context, 0, 0
        for step in context[self._linked_step_count :]:
            for message in step.iter_messages():
                self._link_index = payloads.intern_link(
                    self._link_index,
                    self._serialize_message(message, step),
                    functools.partial(format_message, message),
                )
        self._linked_step_count = len(context)
        fields = [
            ("instructions", payloads.intern_value(self._serialize_content(step.content)))
            for step in instructions
        ]
        if tools:
            fields.append(("tools", payloads.intern_shared(tools)))
        return {
            "fields": payloads.intern_value([*fields, ("messages", MESSAGES_PLACEHOLDER)]),
            "key": "messages",
            "link": self._link_index,
            "isRebuilt": True,
        }

    def _serialize_message(self, message: Message, step: Step) -> Json:
        serialized: Json = {"role": message.role}
        content = message.content
        if message.results:
            call_id, content = message.results[0].call_id, message.results[0].content
            if call_id and not any(
                call.id == call_id and call.is_pairing_inferred for call in step.calls
            ):
                serialized["tool_call_id"] = call_id
            else:
                serialized["role"] = "observation"
                serialized["note"] = "The trajectory does not say which call produced this."
                if call_id:
                    serialized["inferred_tool_call_id"] = call_id
        serialized["content"] = self._serialize_content(content)
        if calls := [
            {"id": call.id, "name": call.name, "arguments": call.arguments}
            for call in message.tool_calls
            if call.name
        ]:
            serialized["tool_calls"] = calls
        return serialized

    def _serialize_content(self, content: Content) -> object:
        if isinstance(content, str):
            return content
        return [part if isinstance(part, str) else self._serialize_media(part) for part in content]

    def _serialize_media(self, media: Media) -> Json:
        serialized: Json = {"media_type": media.media_type}
        if image := self._read_image(media):
            return serialized | {"image": image}
        return serialized | ({"url": media.url} if media.url else {})
