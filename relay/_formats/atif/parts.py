"""Formats the components of an ATIF v1.7 trajectory: content, arguments, metrics and scores."""

import mimetypes
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from urllib.parse import urlsplit

import orjson

from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._atof.timestamps import to_micros, to_rfc3339
from relay._formats.atif import model
from relay._formats.atif.documents import iter_part_lists, walk_trajectories
from relay._providers.messages import Content, Media, Message
from relay._providers.parts import parse_arguments, parse_media_url
from relay._providers.price_list import Cost
from relay._spans.span import Score, Span
from relay._spans.totals import Totals
from relay._util.dicts import ensure_dict, omit_keys

IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
TOKEN_FIELDS = ("prompt_tokens", "completion_tokens", "cached_tokens")
# In v2.0, longer base64 goes to a file if there is a directory, since lines have a length limit.
_MAX_INLINE_MEDIA_LENGTH = 1 << 20
# An image part of v1.7 must have one of `IMAGE_TYPES`, so a URL of another type is a text part.
_match_image_placeholder = re.compile(r"\[(image/[^\s:]+): (\S+://.*)\]").fullmatch

#: Saves an inline image, and returns its path relative to the trajectory's file.
type MediaStore = Callable[[Media], str | None]


def format_content(content: Content, store_media: MediaStore | None) -> model.Content:
    if isinstance(content, str):
        return content
    parts = [_format_part(part, store_media) for part in content]
    return parts if any(map(get_media_source, parts)) else "\n".join(part["text"] for part in parts)


def get_media_source(part: Json) -> Json | None:
    """Return the ``source`` of a media part, or of the image URL that a text part stands for."""
    if match := _match_image_placeholder(part.get("text") or ""):
        return {"media_type": match[1], "path": match[2]}
    return part.get("source")


def format_exact_content(content: Content, store_media: MediaStore | None) -> model.Content:
    """Like `format_content`, but for a translation to v2.0, which can hold every part."""
    if isinstance(content, str):
        return content
    return [
        _format_part(part, None) if isinstance(part, str) else format_exact_media(part, store_media)
        for part in content
    ]


def format_exact_media(media: Media, store_media: MediaStore | None) -> Json:
    media_type, uri = media.media_type or "application/octet-stream", media.url
    if store_media and len(media.base64 or "") > _MAX_INLINE_MEDIA_LENGTH:
        uri = store_media(media)
    if media.base64 and not uri:
        uri = f"data:{media_type};base64,{media.base64}"
    return format_media_part(media_type, uri) if uri else _format_part(media, None)


def downgrade_media(trajectory: Json, store_media: MediaStore | None) -> Json:
    """Replace, in place, the media parts that only v2.0 allows. Return `trajectory`."""
    for document in walk_trajectories(trajectory):
        allows_audio = document["schema_version"] == "ATIF-v1.8"
        for parts in iter_part_lists(document):
            for index, part in enumerate(parts):
                if not (source := part.get("source")) or (part["type"] == "audio" and allows_audio):
                    continue
                is_storable = store_media and source["path"].startswith("data:")
                if is_storable or source["media_type"] not in IMAGE_TYPES:
                    media = parse_media_url(source["path"], source["media_type"])
                    parts[index] = _format_part(media, store_media)
    return trajectory


def _format_part(part: str | Media, store_media: MediaStore | None) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    media_type, path = part.media_type, None
    if part.url and "://" in part.url:
        path = part.url
        if media_type in (None, "image/*"):
            # An extension such as `.php` is not the type of the image that the URL returns.
            guessed_type = _guess_media_type(path)
            media_type = guessed_type if guessed_type in IMAGE_TYPES else media_type or guessed_type
    elif part.base64 and store_media and media_type in IMAGE_TYPES:
        path = store_media(part)
    if path and media_type in IMAGE_TYPES:
        return format_media_part(media_type, path)
    location = part.url or f"{len(part.base64 or '') * 3 // 4} bytes inline"
    return {"type": "text", "text": f"[{media_type or 'attachment'}: {location}]"}


def format_media_part(media_type: str, uri: str) -> Json:
    """Return a part for any media that v2.0 allows. See `downgrade_media` for v1.7 output."""
    part_type = "audio" if media_type.startswith("audio/") else "image"
    return {"type": part_type, "source": {"media_type": media_type, "path": uri}}


def _guess_media_type(url: str) -> str | None:
    try:
        path = urlsplit(url).path.lower()
    except ValueError:
        return None
    return "image/webp" if path.endswith(".webp") else mimetypes.guess_type(path)[0]


def format_timestamp(timestamp: str | int) -> str:
    """Return RFC 3339 text. A string is only converted to upper case, which Harbor requires."""
    return timestamp.upper() if isinstance(timestamp, str) else to_rfc3339(timestamp)


def parse_timestamp(timestamp: str | None) -> int | None:
    """Return microseconds since the epoch, or None if `timestamp` is missing or invalid."""
    try:
        if timestamp and timestamp.endswith("Z"):
            return to_micros(timestamp)
        parsed = datetime.fromisoformat((timestamp or "").upper())
        return to_micros(parsed.replace(tzinfo=parsed.tzinfo or UTC).isoformat())
    except ValueError:
        return None


def format_arguments(value: object) -> Json:
    """Return a tool call's arguments as the object that ATIF requires, parsing JSON text."""
    if type(value) is str and type(value := parse_arguments(value)) is str:
        return {"raw": value}
    if type(value) is dict:
        return value
    return {} if value is None else {"value": value}


def format_span_arguments(span: Span) -> Json:
    is_plain_text = type(span.input) is str and not span.input.startswith("{")
    return {"value": span.input} if is_plain_text else format_arguments(span.input)


def format_alternative(choice: Message, store_media: MediaStore | None) -> Json:
    """Format an unused choice for a step's ``extra``. Its tool calls may have no id."""
    alternative: Json = {"message": format_content(choice.content, store_media)}
    if choice.reasoning:
        alternative["reasoning_content"] = choice.reasoning
    if choice.tool_calls:
        alternative["tool_calls"] = [
            {
                "tool_call_id": call.id,
                "function_name": call.name,
                "arguments": format_arguments(call.arguments),
            }
            for call in choice.tool_calls
        ]
    return alternative


def format_metrics(span: Span, cost: Cost | None) -> model.Metrics:
    """Return the token counts and the cost of a call. Every field is None if it has no usage."""
    if (usage := span.usage) is None:
        return model.Metrics()
    extra: Json = {}
    if usage.reasoning_tokens is not None:
        extra["reasoning_tokens"] = usage.reasoning_tokens
    if usage.cache_write_tokens is not None:
        extra["cache_creation_input_tokens"] = usage.cache_write_tokens
    if usage.billed_tools:
        extra["billed_tools"] = usage.billed_tools
    dollars = None if cost is None or cost.dollars is None else round(cost.dollars, 10)
    if cost and dollars is not None and not cost.is_complete:
        extra["cost_lower_bound_usd"], dollars = dollars, None
    return model.Metrics(
        usage.prompt_tokens,
        usage.completion_tokens,
        usage.cached_tokens,
        dollars,
        extra=extra or None,
    )


def add_extra(
    owner: model.Trajectory | model.Step | model.Metrics | model.ObservationResult, extra: Json
) -> None:
    owner.extra = (owner.extra or {}) | extra


def update_scores(extra: Json, commented_scores: Mapping[str, Score]) -> None:
    """Add `commented_scores` to `extra`, where they replace the scores of the same names."""
    values = {name: score.value for name, score in commented_scores.items()}
    comments = omit_keys(ensure_dict(extra.pop("score_comments", None)), *values)
    comments |= {name: score.comment for name, score in commented_scores.items() if score.comment}
    extra["scores"] = ensure_dict(extra.get("scores")) | values
    if comments:
        extra["score_comments"] = comments


def get_added_tags(span: Span, inherited_tags: Json) -> Json:
    """Return the tags of `span` that are missing from `inherited_tags` or differ there."""
    return {
        key: value
        for key, value in span.tags.items()
        if key not in inherited_tags or inherited_tags[key] != value
    }


def format_final_metrics(
    root_totals: Totals, overall_totals: Totals, step_count: int
) -> model.FinalMetrics:
    """Report `overall_totals`, with the tokens split between the root agent and its subagents."""
    breakdown: Json = {}
    for name in TOKEN_FIELDS:
        if (total := getattr(overall_totals, name)) is not None:
            breakdown[f"root_{name}"] = root_count = getattr(root_totals, name) or 0
            breakdown[f"subagent_{name}"] = total - root_count
    if (lower_bound := overall_totals.cost_lower_bound) is not None:
        breakdown["cost_lower_bound_usd"] = lower_bound
        breakdown["unpriced_calls"] = overall_totals.unpriced_calls
    return model.FinalMetrics(
        total_prompt_tokens=overall_totals.prompt_tokens,
        total_completion_tokens=overall_totals.completion_tokens,
        total_cached_tokens=overall_totals.cached_tokens,
        total_cost_usd=overall_totals.cost,
        total_steps=step_count,
        extra=breakdown or None,
    )


def format_tool_result(tool: Span, *, has_output: bool = True) -> model.ObservationResult:
    """Return the result for a tool span's output, error or status."""
    status = tool.status
    content = to_text(tool.output) if has_output and tool.output is not None else None
    if status == "completed":
        return model.ObservationResult(content="[not recorded]" if tool.is_withheld else content)
    extra: Json = {"status": status}
    if status == "paused":
        return model.ObservationResult(extra=extra)
    if status == "incomplete":
        return model.ObservationResult(content="[the tool did not finish]", extra=extra)
    if tool.has_failed:
        extra = {"is_error": True} | extra
    return model.ObservationResult(
        content=tool.error_text if content is None else content, extra=extra
    )


def is_serialization_of(value: object, text: Content) -> bool:
    """Whether `text` equals `value`, its JSON encoding or `str(value)`."""
    if type(value) is str or type(text) is not str:
        return value == text
    try:
        return bool(orjson.loads(text) == value)
    except orjson.JSONDecodeError:
        return text == str(value)
