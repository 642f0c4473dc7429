"""Serializes a run for data.js. An omitted field is unknown, or does not apply."""

import itertools
import re
from collections.abc import Container, Sequence
from typing import get_args

from relay._atof.constants import ERROR, INTERCEPTED, QUESTION, STATUS, Json
from relay._formats.atif.parts import is_serialization_of
from relay._formats.html.payloads import PayloadTable
from relay._formats.html.requests import serialize_requests
from relay._formats.html.timeline import compute_bars
from relay._formats.run_view import RunView
from relay._providers.messages import Content, Media, to_parts
from relay._spans import dialects
from relay._spans.context_marks import get_mark_uuid, insert_context_marks
from relay._spans.span import Span, Status, walk_spans
from relay._spans.totals import Totals, compute_subtree_totals
from relay._spans.transcript import AgentTranscript, Step, ToolInvocation
from relay._util.dicts import omit_keys

_STATUSES = get_args(Status.__value__)
# The base64 signatures of PNG, JPEG, GIF and WebP. No other file type is embedded in a page.
# WAV also has a RIFF header, and differs from WebP only from the tenth byte.
_IMAGE_SIGNATURE = re.compile("iVBORw0KGgo|/9j/|R0lGOD|UklGR.{7}RUJQ")


class RunSerializer:
    def __init__(
        self,
        run: RunView,
        payloads: PayloadTable,
        run_index: int,
        repeated_steps: Container[Step],
    ) -> None:
        self._repeated_steps = repeated_steps
        self.run = run
        self.run_index = run_index
        self._payloads = payloads
        self._intern_value = payloads.intern_value
        roots = insert_context_marks(run.spans, run.transcript) if run.has_content else run.spans
        entries = list(walk_spans(roots))
        visible_entries = [entry for entry in entries if not dialects.is_chunk(entry[0])]
        self._spans_with_depth = visible_entries or entries[:1]
        self._indexes = {span.uuid: index for index, (span, _) in enumerate(self._spans_with_depth)}
        self._requests_by_uuid: dict[str, Json] = {}
        # The figures of a run's only root are those of the run.
        self._subtree_totals = compute_subtree_totals(
            roots[0].children if len(roots) == 1 else roots
        )
        self._turn_numbers: dict[str, int] = {}

    def get_index(self, span: Span | None) -> int | None:
        """Return the index of the span's row, or None if it has no row."""
        return self._indexes.get(span.uuid) if span else None

    def to_json(self) -> Json:
        run, totals = self.run, self.run.totals
        transcript = self._serialize_transcript(run.transcript) if run.has_content else None
        bars = compute_bars(self._spans_with_depth)
        run_start = min(start for start, _ in bars)
        return {
            "id": run.id,
            "name": run.name,
            "status": run.status,
            "isComplete": run.is_complete,
            "dropped": run.dropped,
            "start": run.spans[0].start,
            "sessionId": run.session_id,
            "hasContent": run.has_content,
            "notes": run.notes,
            "seconds": run.seconds if run.status != "incomplete" else None,
            "length": max(end for _, end in bars) - run_start,
            "question": run.transcript.extract_question() if transcript else "",
            "tags": [(key, self._intern_value(value)) for key, value in run.tags.items()],
            "scores": list(run.scores.items()),
            "modelCalls": totals.llm_calls,
            "toolCalls": totals.tool_calls,
            "failures": totals.failures,
            "tokens": [totals.prompt_tokens, totals.completion_tokens, totals.cached_tokens],
            "uncounted": totals.uncounted_calls,
            "cost": totals.cost,
            "costLowerBound": totals.cost_lower_bound,
            "unpriced": totals.unpriced_calls,
            **({"judgeCost": totals.judge_cost} if totals.judge_calls else {}),
            "talk": transcript,
            "rows": [
                self._serialize_span(span, depth, start - run_start, end - start)
                for (span, depth), (start, end) in zip(self._spans_with_depth, bars, strict=True)
            ],
        }

    def _serialize_span(self, span: Span, depth: int, start: int, duration: int) -> list[object]:
        """Return the fields of data.js's `Span` as a list, which is smaller than an object."""
        intern, metadata = self._intern_value, span.metadata
        extras: Json = {}
        if request := self._requests_by_uuid.get(span.uuid):
            extras["request"] = request
        if turn_number := self._turn_numbers.get(span.uuid):
            extras["turn"] = turn_number
        if span.response and (early_stop := span.early_stop):
            extras["earlyStop"], extras["finishReason"] = early_stop, span.response.finish_reason
        if (totals := self._subtree_totals.get(span)) and totals.llm_calls:
            extras["totals"] = _serialize_totals(totals)
        if span.error_source_uuid:
            extras["isPropagated"] = True
        if usage := span.usage:
            extras["tokens"] = [usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens]
            extras["cost"] = cost = span.cost
            if cost is None and (lower_bound := span.cost_lower_bound) is not None:
                extras["costLowerBound"] = lower_bound
        if span.first_token is not None:
            extras["firstToken"] = span.first_token
        if span.start is None or span.end is None:
            extras["isUntimed"], extras["hasStart"] = True, span.start is not None
            extras["hasEnd"] = span.end is not None
        if span.error:
            extras["error"] = intern(span.error_text)
            extras["traceback"] = intern(span.error.get("traceback"))
        if span.commented_scores:
            extras["scores"] = [(name, *score) for name, score in span.commented_scores.items()]
        if metadata:
            extras["metadata"] = intern(omit_keys(metadata, ERROR, STATUS) or None)
            extras["intercepted"] = intern(metadata.get(INTERCEPTED))
            extras["question"] = intern(metadata.get(QUESTION))
            extras["isWithheld"] = span.is_withheld
        return [
            depth,
            intern((span.category == "llm" and span.model) or span.name),
            intern("mark" if span.is_mark else span.category or "unknown"),
            start,
            duration,
            _STATUSES.index(span.status),
            0 if request else intern(span.input),
            intern(span.output),
            span.uuid,
            _omit_defaults(extras) or 0,
        ]

    def _serialize_transcript(self, transcript: AgentTranscript) -> Json:
        steps: list[Json] = []
        turn_numbers = itertools.count(1)
        for step, request in serialize_requests(transcript, self._payloads, self._read_image):
            fields = self._serialize_step(step)
            if step.cause:
                fields["span"] = self._indexes.get(get_mark_uuid(transcript, len(steps)))
            if step.kind == "answer" and step.span:
                self._turn_numbers[step.span.uuid] = next(turn_numbers)
                if request:
                    self._requests_by_uuid[step.span.uuid] = request
            steps.append(fields)
        # The outermost agent's figures are those of the run.
        totals = None if transcript is self.run.transcript else _sum_transcript(transcript)
        return {
            "name": transcript.name,
            "role": transcript.role,
            "span": self.get_index(transcript.scope),
        } | _omit_defaults({"steps": steps, "totals": totals, "isMissing": transcript.is_missing})

    def _serialize_step(self, step: Step) -> Json:
        fields: Json = {"kind": step.kind, "source": step.source}
        if step.content and step.kind == "mark" and step.span:
            fields["content"] = self._intern_value(step.span.mark_data)
        elif step.content:
            fields["content"] = self._serialize_content(step.content)
        if step.kind in ("answer", "mark"):
            fields["span"] = self.get_index(step.span)
        if step.calls:
            # Prefer the model's own argument text, which preserves the formatting of numbers.
            raw_calls = step.choice.tool_calls if step.choice else ()
            sources = raw_calls if len(raw_calls) == len(step.calls) else step.calls
            fields["calls"] = [
                card
                for index, call in enumerate(step.calls)
                for card in self._serialize_attempts(call, sources[index].arguments)
            ]
        if step.kind == "answer" and step.span and not step.span.request:
            fields["lacksRequest"] = True
        extras: Json = {
            "reasoning": step.reasoning and self._intern_value(step.reasoning),
            "prefill": step.prefill and self._serialize_content(step.prefill),
            "markdown": step.kind != "mark" and self._serialize_markdown(step),
            "isCopied": step.is_copied,
            "isRepeated": step in self._repeated_steps,
            "cause": step.cause,
            "kept": step.retained_range and len(step.retained_range),
            "talks": step.transcripts and list(map(self._serialize_transcript, step.transcripts)),
        }
        return fields | {key: value for key, value in extras.items() if value}

    def _serialize_markdown(self, step: Step) -> list[tuple[int, int]]:
        """Return the payload ids of each Markdown text in `step` and of its parsed tree."""
        parts = to_parts(step.content)
        return [
            (self._intern_value(text), tree_id)
            for text in (*parts, step.reasoning)
            if text and isinstance(text, str) and (tree_id := self._payloads.intern_markdown(text))
        ]

    def _serialize_attempts(self, call: ToolInvocation, arguments: object) -> list[Json]:
        """Return a card for each attempt of `call`, or a single one if no scope recorded it."""
        arguments_id = self._intern_value(arguments)
        attempts: Sequence[Span | None] = call.attempts or (None,)
        cards: list[Json] = []
        for number, span in enumerate(attempts, 1):
            card = _omit_defaults(
                {"name": call.name, "arguments": arguments_id, "span": self.get_index(span)}
            )
            if call.provider_id:
                card["id"] = call.provider_id
            if span and _has_changed_argument(span.input, call.arguments):
                card["ranWith"] = self._intern_value(span.input)
            if len(attempts) > 1:
                card["attempt"] = [number, len(attempts)]
            cards.append(card)
        if result := call.sent_result:
            last_attempt = attempts[-1]
            is_tool_output = not last_attempt or (
                not last_attempt.error
                if last_attempt.output is None
                else is_serialization_of(last_attempt.output, result.content)
            )
            key = "result" if is_tool_output else "shown"
            cards[-1][key] = self._serialize_content(result.content)
            cards[-1] |= _omit_defaults(
                {"isError": result.is_error, "isPairingInferred": call.is_pairing_inferred}
            )
        if call.transcripts:
            cards[-1]["talks"] = list(map(self._serialize_transcript, call.transcripts))
        return cards

    def _serialize_content(self, content: Content) -> int | list[int | Json]:
        if isinstance(content, str):
            return self._intern_value(content)
        return [
            self._intern_value(part) if isinstance(part, str) else self._serialize_media(part)
            for part in content
        ]

    def _serialize_media(self, media: Media) -> Json:
        if content := self._read_image(media):
            return {"image": self._intern_value(content)}
        return {"type": media.media_type or "file", "url": media.url}

    def _read_image(self, media: Media) -> str | None:
        """Return the base64 of `media`, or None if it is not an image that a page may embed."""
        content = self.run.inline_media(media).base64 or ""
        return content if _IMAGE_SIGNATURE.match(content) else None


def _sum_transcript(transcript: AgentTranscript) -> Json | None:
    """Return the figures of an agent or a side conversation, including its subagents."""
    spans: list[Span] = []
    for agent in transcript.walk_transcripts():
        spans += agent.list_model_calls()
        spans += agent.stepless_spans
    totals = Totals.of(spans)
    return _serialize_totals(totals) if totals.llm_calls else None


def _serialize_totals(totals: Totals) -> Json:
    return {"modelCalls": totals.llm_calls} | serialize_usage(totals)


def serialize_usage(totals: Totals) -> Json:
    return {
        "tokens": [totals.prompt_tokens, totals.completion_tokens],
        "uncounted": totals.uncounted_calls,
        "cost": totals.cost,
        "costLowerBound": totals.cost_lower_bound,
    }


def _has_changed_argument(actual: object, requested: object) -> bool:
    """Whether a tool ran with a different value for an argument than the model requested.

    Added and missing arguments do not count, because frameworks add and remove their own.
    """
    if type(actual) is not dict or type(requested) is not dict:
        return False
    return any(actual.get(name, value) != value for name, value in requested.items())


def _omit_defaults(fields: Json) -> Json:
    """Return `fields` without the values None and False, which are the page's defaults."""
    return {key: value for key, value in fields.items() if value is not None and value is not False}
