"""Formats messages as lines that are equal for equivalent messages."""

import contextlib
import hashlib
import re
from collections.abc import Iterator

from relay._atof.text import decode_base64
from relay._providers.messages import Content, Media, Message
from relay._spans.request_items import canonicalize_arguments

_match_stored_media = re.compile(r"media/([0-9a-f]{32})\.\w+").fullmatch


def format_message(message: Message) -> Iterator[str]:
    """Yield a message's lines.

    Reasoning and ids are omitted, because clients drop the former and may generate the latter.
    """
    for result in message.results:
        yield f"result: {format_content(result.content)}"
    if text := format_content(message.content):
        yield f"{message.role}: {text}"
    for call in message.tool_calls:
        yield f"call: {call.name} {canonicalize_arguments(call.arguments).decode()}"


def format_content(content: Content) -> str:
    if isinstance(content, str):
        return content.strip()
    return "\n".join(
        part.strip() if isinstance(part, str) else f"[{identify_media(part)}]" for part in content
    )


def identify_media(media: Media) -> str:
    """Return the URL of `media`, or the digest that names its file beside a trajectory."""
    if media.url:
        return match[1] if (match := _match_stored_media(media.url)) else media.url
    content = (media.base64 or "").encode(errors="replace")
    with contextlib.suppress(ValueError):
        content = decode_base64(media.base64 or "")
    return hashlib.sha256(content).hexdigest()[:32]
