"""Reads model calls that have only neutral messages: from a trajectory or a registered codec."""

import re
from collections.abc import Iterator

from relay._formats.datasets import omissions
from relay._formats.datasets.checksums import ChecksumCache
from relay._formats.datasets.contexts import (
    CONVERSION_ERRORS,
    ChoiceResult,
    Context,
    ContextBuilder,
    check_target,
    create_omission,
)
from relay._formats.datasets.history import ChatMessage, Fragment
from relay._formats.datasets.omissions import InexactError, Omission
from relay._formats.datasets.targets import check_choice, check_span
from relay._formats.datasets.wire_blocks import create_call, create_media
from relay._providers.messages import Content, Media, Message, to_parts
from relay._spans.request_items import extract_text
from relay._spans.span import Span
from relay._spans.transcript import AgentTranscript, Step
lazy from relay._formats.run_view import RunView

_STEPS_DIFFER = "the trajectory does not have the exact request and response; export from the log"
#: What `CallIdAllocator` appends to the id of a call that is copied after a boundary.
_COPY_SUFFIX = re.compile(r"#\d+$")
_search_media_placeholder = re.compile(r"\[[\w.+*/-]+: (?:\d+ bytes inline|not recorded)\]").search


class DecodedCallReader:
    def __init__(self, run: RunView, builder: ContextBuilder) -> None:
        self._run = run
        self._builder = builder
        self._checksums = ChecksumCache()

    def read_span(self, span: Span) -> list[ChoiceResult]:
        """Read a call whose format only a registered codec knows."""
        if not ((request := span.request) and (response := span.response)):
            raise InexactError(omissions.NOT_RECORDED)
        if request.previous_id or request.conversation_id:
            raise InexactError(omissions.MISSING_HISTORY)
        messages = [Message("system", request.system)] if request.system else []
        messages += request.messages
        node = self._builder.append_items(self._builder.tree.root, messages, self._convert_message)
        context = Context(self._builder.get_setup(None, list(request.tools)), node)
        if node.message.role == "assistant":
            raise InexactError(omissions.PREFILLED)
        choices = response.message, *response.alternatives
        return [self._read_choice(span, context, message) for message in choices]

    def _read_choice(self, span: Span, context: Context, message: Message) -> ChoiceResult:
        try:
            check_choice(span, message)
            if message.results:  # The neutral message does not say what precedes them.
                raise InexactError(omissions.HIDDEN_RESULT)
            fragments = self._convert_message(message)
            end_node = self._builder.tree.append_fragments(context.node, fragments, can_merge=False)
        except CONVERSION_ERRORS as error:
            return create_omission(error)
        return check_target(span, context, end_node, is_prefilled=False)

    def read_trajectory(
        self, transcript: AgentTranscript
    ) -> Iterator[tuple[Span, list[ChoiceResult]]]:
        """Read the calls of a trajectory, whose steps are the only record of their contexts."""
        has_gap = self._run.dropped is not None or bool(self._run.unrecorded)
        for step, instructions, steps in transcript.iter_contexts():
            if step.kind != "answer" or not (span := step.span) or span.has_failed:
                continue
            try:
                check_span(span)
                if has_gap or not span.request:
                    raise InexactError(omissions.NOT_RECORDED)
                node = self._builder.append_items(
                    self._builder.tree.root, instructions + steps, self._convert_step
                )
                context = Context(self._builder.get_setup(None, list(span.request.tools)), node)
                result = self._read_choice(span, context, next(step.iter_messages()))
                if not (
                    isinstance(result, Omission)
                    or step.row_checksum in (None, self._checksums.compute_checksum(*result))
                ):
                    raise InexactError(_STEPS_DIFFER)
            except CONVERSION_ERRORS as error:
                result = create_omission(error)
            # Later contexts include this step. A checksum would show whether they are complete.
            has_gap |= step.row_checksum is None and (span.is_withheld or not span.request)
            yield span, [result]

    def _convert_step(self, step: Step) -> Iterator[Fragment]:
        for message in step.iter_messages():
            for content in (message.content, *(result.content for result in message.results)):
                if _search_media_placeholder(extract_text(content)):
                    raise InexactError(omissions.NOT_RECORDED)
            if step.is_copied:
                for call in message.tool_calls:
                    call.id = call.id and _COPY_SUFFIX.sub("", call.id)
                for result in message.results:
                    result.call_id = result.call_id and _COPY_SUFFIX.sub("", result.call_id)
            yield from self._convert_message(message)

    def _convert_message(self, message: Message) -> Iterator[Fragment]:
        for result in message.results:
            fragments = self._convert_content("tool", result.content)
            parts = tuple(part for fragment in fragments for part in fragment.parts)
            yield ChatMessage("tool", parts, call_id=result.call_id, name=result.name)
        if message.role == "tool":
            return
        has_content = message.content or message.reasoning or message.tool_calls
        if has_content or message.role != "assistant":
            yield from (None, ChatMessage(message.role, reasoning=message.reasoning or ""))
        yield from self._convert_content(message.role, message.content)
        for call in message.tool_calls:
            yield create_call(call.id, call.name, call.arguments)

    def _convert_content(self, role: str, content: Content) -> Iterator[ChatMessage]:
        for part in to_parts(content):
            if isinstance(part, Media):
                media = self._run.inline_media(part)
                yield create_media(role, media.media_type or "", media.base64, media.url)
            elif part:
                yield ChatMessage(role, (part,))
