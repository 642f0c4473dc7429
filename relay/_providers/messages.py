"""The provider-neutral message model, and the `Codec` and `Assembler` base classes."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, overload

import attrs

from relay._atof.constants import Json
from relay._atof.text import to_text


@attrs.define
class Media:
    """An image or another attachment, either at a URL or inline as base64."""

    #: The MIME type, such as `"image/png"` or `"image/*"`. None if it is unknown.
    media_type: str | None = None
    #: The content's URL, or None if it is inline.
    url: str | None = None
    #: The content in base64, or None if only its location is known.
    base64: str | None = None


type Content = str | list[str | Media]


@attrs.define
class ToolCall:
    """A model's request to run a tool."""

    #: The id by which the result refers to this call. None if the provider gave none.
    id: str | None
    #: The tool's name.
    name: str
    #: The arguments as the provider gave them: a dict, JSON text, or None if there were none.
    arguments: Any = None


@attrs.define
class ToolResult:
    """The result of a tool call, as it was sent to the model."""

    #: The id of the corresponding `ToolCall`. None if the provider gave none.
    call_id: str | None
    #: The tool's name. None if the provider's format does not repeat it.
    name: str | None
    #: The result: text, or a list of texts and `Media`.
    content: Content
    #: Whether the result was marked as a failure.
    is_error: bool = False


@attrs.define
class Message:
    """One message of a conversation, in the same form for every provider."""

    #: The sender: `"system"`, `"user"`, `"assistant"` or `"tool"`.
    role: str
    #: The message body: text, or a list of texts and `Media`.
    content: Content = ""
    #: The model's reasoning, or None if there was none or the provider hides it.
    reasoning: str | None = None
    #: The tools that the model asks to run.
    tool_calls: Sequence[ToolCall] = ()
    #: The tool results in the message. A response has them if the provider ran the tools.
    results: Sequence[ToolResult] = ()
    #: The id of each generated token. None unless the server returned them.
    token_ids: Sequence[int] | None = None
    #: The log probability of each generated token. None unless the server returned them.
    logprobs: Sequence[float] | None = None
    #: For one of `Response.alternatives`: its own stop reason, or None if that is unknown.
    finish_reason: str | None = attrs.field(default=None, eq=False, repr=False)
    #: For one of `Response.alternatives`: whether the provider marked it as a refusal.
    is_refusal: bool = attrs.field(default=False, eq=False, repr=False)


@attrs.define
class Usage:
    """The token counts of one call. A count that the provider did not report is None, not zero."""

    #: All input tokens, including those read from the cache or written to it.
    prompt_tokens: int | None = None
    #: All output tokens, including reasoning.
    completion_tokens: int | None = None
    #: The input tokens that were read from the cache.
    cached_tokens: int | None = None
    #: The input tokens that were written to the cache.
    cache_write_tokens: int | None = None
    #: The output tokens that were spent on reasoning.
    reasoning_tokens: int | None = None
    #: The cost in US dollars, if the provider itself reported one.
    cost_usd: float | None = None
    #: The part of `cache_write_tokens` that is cached for an hour, which costs more.
    long_cache_write_tokens: int | None = None
    #: The provider's raw usage object, which may also count audio, images and searches.
    reported: Json | None = attrs.field(default=None, eq=False, repr=False)
    #: The tier that served the call, such as `"flex"`, on which the price may depend.
    service_tier: str | None = None
    #: The number of uses of each hosted tool that has a fee, such as `{"web_search": 2}`, or None.
    billed_tools: dict[str, int] | None = None


@attrs.define
class Request:
    """A request to a model, in the same form for every provider."""

    #: The messages, oldest first.
    messages: Sequence[Message]
    #: The system instructions, if they were passed separately from the messages. Otherwise None.
    system: Content | None = None
    #: The requested model. None if the request body does not name it.
    model: str | None = None
    #: The definitions of the available tools, in the provider's format.
    tools: Sequence[Any] = ()
    #: The requested reasoning effort, such as `"high"`. None if the request does not set it.
    reasoning_effort: str | float | None = None
    #: The `Response.id` that this request continues, if the server holds the history.
    previous_id: str | None = None
    #: The id of the conversation that this request continues, if the server holds the history.
    conversation_id: str | None = None


@attrs.define
class Response:
    """A model's response, in the same form for every provider."""

    #: The generated message. If several choices were sampled, this is the first.
    message: Message
    #: The model that generated the response. None if the response does not name it.
    model: str | None = None
    #: The token counts, or None if the response has none.
    usage: Usage | None = None
    #: The provider's stop reason, unmodified. None if the response has none.
    finish_reason: str | None = None
    #: The other choices, if several were sampled, each with its own `Message.finish_reason`.
    alternatives: Sequence[Message] = ()
    #: The id by which a later request can continue from this response, or None.
    id: str | None = None
    #: The id of each token of the prompt. None unless the server returned them.
    prompt_token_ids: Sequence[int] | None = None
    #: Whether the provider marked the response as a refusal, other than by `finish_reason`.
    is_refusal: bool = False


class Assembler:
    """Accumulates the chunks of one stream into the equivalent non-streaming response.

    A subclass implements `add` and `response`, and keeps the three attributes up to date.
    """

    #: Whether any text, reasoning or tool call has arrived.
    has_token = False
    #: Whether the provider has marked the response as complete.
    is_complete = False
    #: The error that the provider sent in the stream, or None.
    error: Any = None

    def add(self, chunk: Any) -> None:
        """Add the next chunk, which is a dict or an SDK object.

        The program receives the same chunk, so do not modify it, and copy any data that you retain.
        """
        raise NotImplementedError

    def response(self) -> Any:
        """Return the response so far, in the provider's format. The stream may have ended early."""
        raise NotImplementedError


class Codec:
    """Decodes one provider's request, response and stream formats.

    A subclass sets `schema` and overrides any of the methods. Each returns None for data that is
    not this provider's, and the next codec is then tried. An exception has the same effect; unless
    it is a `LookupError`, the first one is logged as a warning.
    """

    #: The name in an event's `data_schema` that selects this codec, such as `"acme/chat"`.
    schema: ClassVar[str]

    def request(self, data: Json) -> Request | None:
        """Decode the JSON body of a request, or return None if it is not this provider's."""
        return None

    def response(self, data: Json) -> Response | None:
        """Decode the JSON body of a response, or return None if it is not this provider's."""
        return None

    def assembler(self, first_chunk: Json) -> Assembler | None:
        """Return a new `Assembler` for a stream, or None if the stream is not this provider's.

        `first_chunk` is only for recognising the stream. It is given to `Assembler.add` as well.
        """
        return None


class LazyMessages(Sequence[Message]):
    """Messages that are decoded on access, since few messages of a long history are ever read."""

    __slots__ = ("_decode", "raw_items")

    def __init__(self, items: list[Any], decode: Callable[[Any], Message]) -> None:
        self.raw_items = items
        self._decode = decode

    def __len__(self) -> int:
        return len(self.raw_items)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> LazyMessages: ...
    def __getitem__(self, index: int | slice) -> Message | LazyMessages:
        item = self.raw_items[index]
        if isinstance(index, slice):
            return LazyMessages(item, self._decode)
        try:
            return self._decode(item)
        except AttributeError, KeyError, TypeError, ValueError:
            # The item is malformed, but it was sent to the model, so it is kept as text.
            return Message("user", to_text(item))


def to_parts(content: Content) -> list[str | Media]:
    return [content] if isinstance(content, str) else content
