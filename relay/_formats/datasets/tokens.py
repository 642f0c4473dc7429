"""Rows of token ids: one for each sampled response, or for each sequence of responses."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from relay._atof.constants import SCORER, Json
from relay._formats.datasets.omissions import REPLAYED, InexactError, Omission
from relay._formats.datasets.targets import check_choice, check_span, get_sent_request
from relay._providers.messages import Message, Response
from relay._providers.parts import get_number_list
from relay._spans.dialects import read_call_origin
from relay._spans.span import Span
from relay._spans.transcript import AgentTranscript, Step
from relay._util.dicts import ensure_dict, select_keys
lazy from relay._formats.run_view import RunView

_SAMPLING_PARAMETERS = (
    "temperature top_p top_k min_p seed n stop max_tokens max_completion_tokens max_output_tokens"
    " frequency_penalty presence_penalty repetition_penalty logit_bias"
    " topP topK maxOutputTokens stopSequences"
).split()
_NO_TOKEN_IDS = "the server did not return the token ids of both the prompt and the response"
_MAX_OPEN_ROLLOUTS = 64


class _Sample(NamedTuple):
    span: Span
    choice_index: int
    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    logprobs: Sequence[float] | None
    finish_reason: object


def _iter_samples(transcript: AgentTranscript) -> Iterator[_Sample | Omission]:
    for step in transcript.steps:
        span = step.span
        if step.kind != "answer" or not span or span.has_failed or SCORER in span.metadata:
            continue
        response = span.response or Response(Message("assistant"))
        for index, message in enumerate((response.message, *response.alternatives)):
            try:
                yield _read_sample(span, response, index, message)
            except InexactError as error:
                yield Omission(str(error))


def _read_sample(span: Span, response: Response, index: int, message: Message) -> _Sample:
    check_span(span)
    if span.is_answered:
        raise InexactError(REPLAYED)
    output = ensure_dict(span.output)
    choices = output.get("choices") or output.get("candidates")
    choice = ensure_dict(choices[index]) if type(choices) is list and index < len(choices) else {}
    reason = check_choice(span, message, is_reason_optional=span.first_token is None)
    prompt_ids = get_number_list(choice.get("prompt_token_ids"), int) or response.prompt_token_ids
    prompt_ids = prompt_ids or _read_sent_prompt_ids(span, response)
    completion_ids = message.token_ids or _read_logprob_ids(choice, response)
    if not (prompt_ids and completion_ids):
        raise InexactError(_NO_TOKEN_IDS)
    logprobs = message.logprobs if len(message.logprobs or ()) == len(completion_ids) else None
    return _Sample(span, index, prompt_ids, completion_ids, logprobs, reason)


def _read_sent_prompt_ids(span: Span, response: Response) -> list[int] | None:
    """Return a prompt that was sent as token ids, unless the server added tokens to it."""
    if span.input is None or not response.usage:
        return None
    token_ids = get_number_list(ensure_dict(get_sent_request(span)).get("prompt"), int)
    return token_ids if token_ids and len(token_ids) == response.usage.prompt_tokens else None


def _read_logprob_ids(choice: Json, response: Response) -> list[int] | None:
    """Return the ids that llama.cpp has in ``logprobs``, unless it omitted a token from those."""
    tokens = ensure_dict(choice.get("logprobs")).get("content")
    if type(tokens) is not list or not response.usage:
        return None
    token_ids = get_number_list([ensure_dict(token).get("id") for token in tokens], int)
    if choice.get("index"):
        # The usage is the first choice's. A token is omitted if it is only a part of a character.
        text = "".join(str(ensure_dict(token).get("token")) for token in tokens)
        return token_ids if text.isascii() and text == choice.get("text") else None
    return token_ids if len(tokens) == response.usage.completion_tokens else None


def _get_transcript(run: RunView) -> AgentTranscript:
    """Return the transcript of `run`, or a cheaper equivalent if its agent only made one call."""
    match run.spans:
        case [Span(category="agent", children=[Span(category="llm", children=[]) as call]) as root]:
            is_special = call.is_mark or run.is_trajectory or any(read_call_origin(call))
            if call.request and not is_special:
                steps = [Step("answer", "agent", call.end_order, span=call)]
                return AgentTranscript(root.uuid, root.name or "agent", "agent", root, steps=steps)
    return run.transcript


def _walk_transcripts(
    transcript: AgentTranscript, run_columns: Json
) -> Iterator[tuple[AgentTranscript, Json]]:
    """Yield each transcript with its columns, whose tags and scores override its parent's."""
    columns = run_columns | {"agent": transcript.name}
    if transcript.scope:
        columns = _merge_annotations(columns, transcript.scope)
    yield transcript, columns
    for child in transcript.children:
        yield from _walk_transcripts(child, columns)


def _merge_annotations(columns: Json, span: Span) -> Json:
    return columns | {
        "tags": columns["tags"] | span.tags,
        "scores": columns["scores"] | span.scores,
    }


def iter_token_rows(run: RunView) -> Iterator[Json | Omission]:
    """Yield a row for each sampled response."""
    for transcript, columns in _walk_transcripts(_get_transcript(run), run.run_columns):
        for sample in _iter_samples(transcript):
            if isinstance(sample, Omission):
                yield sample
                continue
            span = sample.span
            request = ensure_dict(span.input)
            options = request.get("generationConfig") or request.get("options")
            settings = request | ensure_dict(options)
            yield _merge_annotations(columns, span) | {
                "uuid": span.uuid,
                "choice_index": sample.choice_index,
                "role": transcript.role,
                "model": span.model,
                "prompt_token_ids": sample.prompt_ids,
                "completion_token_ids": sample.completion_ids,
                "logprobs": sample.logprobs,
                "finish_reason": sample.finish_reason,
                "sampling": select_keys(settings, *_SAMPLING_PARAMETERS),
            }


@attrs.define(eq=False)
class _Rollout:
    samples: list[_Sample]
    #: The last prompt followed by its response.
    token_ids: list[int]

    def is_prefix_of(self, sample: _Sample) -> bool:
        length, prompt_ids = len(self.token_ids), sample.prompt_ids
        return (
            length <= len(prompt_ids)
            and self.samples[-1].span.model == sample.span.model
            and prompt_ids[length - 1] == self.token_ids[-1]
            and prompt_ids[:length] == self.token_ids
        )


def iter_rollout_rows(run: RunView) -> Iterator[Json | Omission]:
    """Yield a row for each sequence of an agent's calls whose token ids extend each other."""
    for transcript, columns in _walk_transcripts(_get_transcript(run), run.run_columns):
        rollouts: list[_Rollout] = []
        for sample in _iter_samples(transcript) if transcript.role == "agent" else ():
            if isinstance(sample, Omission):
                yield sample
                continue
            token_ids = [*sample.prompt_ids, *sample.completion_ids]
            recent_rollouts = reversed(rollouts[-_MAX_OPEN_ROLLOUTS:])
            if rollout := next(
                (item for item in recent_rollouts if item.is_prefix_of(sample)), None
            ):
                rollout.samples.append(sample)
                rollout.token_ids = token_ids
                continue
            if rollouts and not sample.choice_index:
                reason = "a prompt does not begin with the token ids of an earlier call"
                yield Omission(reason, "new row", "started")
            rollouts.append(_Rollout([sample], token_ids))
        for rollout in rollouts:
            yield _format_rollout(rollout, columns)


def _format_rollout(rollout: _Rollout, columns: Json) -> Json:
    first_sample = rollout.samples[0]
    prompt_length = len(first_sample.prompt_ids)
    loss_mask: list[int] = []
    logprobs: list[float] = []
    for sample in rollout.samples:
        columns = _merge_annotations(columns, sample.span)
        input_length = len(sample.prompt_ids) - prompt_length - len(loss_mask)
        loss_mask += [0] * input_length + [1] * len(sample.completion_ids)
        logprobs += [0.0] * input_length + list(map(float, sample.logprobs or ()))
    return columns | {
        "model": first_sample.span.model,
        "prompt_ids": first_sample.prompt_ids,
        "completion_ids": rollout.token_ids[prompt_length:],
        "loss_mask": loss_mask,
        "logprobs": logprobs if len(logprobs) == len(loss_mask) else None,
    }
