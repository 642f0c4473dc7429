"""Selects the codec for a payload: by its schema, or else by its structure."""

import logging
from collections.abc import Callable
from typing import Any

from relay._atof import schemas
from relay._atof.constants import Json
from relay._providers.anthropic import AnthropicMessages
from relay._providers.bedrock import BedrockConverse
from relay._providers.bedrock_invoke import BedrockInvoke
from relay._providers.chat import OpenAIChat, OpenAICompletions
from relay._providers.gemini import Gemini
from relay._providers.interactions import GeminiInteractions
from relay._providers.messages import Assembler, Codec, Request, Response
from relay._providers.ollama import Ollama
from relay._providers.responses import OpenAIResponses
from relay._util.handle import Handle
from relay._values.snapshot import to_json_value

_BUILT_IN_CODECS = {
    codec.schema: codec
    for codec in (
        OpenAIChat(),
        OpenAICompletions(),
        OpenAIResponses(),
        AnthropicMessages(),
        Gemini(),
        GeminiInteractions(),
        BedrockConverse(),
        Ollama(),
        BedrockInvoke(),
    )
}
# The codecs that users have registered, newest first.
_custom_codecs: list[Codec] = []
_warned_codec_types: set[type] = set()


def register(codec: Codec) -> Handle:
    """Register a codec, and return a handle whose `remove()` unregisters it.

    The handle is also a context manager. A payload goes first to the registered codecs that have
    its schema, then to the other registered ones, newest first, and then to the built-in ones.
    Raises `TypeError` unless `codec` is an instance of `Codec` that has a `schema`.
    """
    if not isinstance(codec, Codec) or not getattr(codec, "schema", None):
        raise TypeError("codec must be an instance of a Codec subclass that sets `schema`")
    _custom_codecs.insert(0, codec)
    return Handle(lambda: _custom_codecs.remove(codec))


def decode_request(data: Any, schema: str | None = None) -> Request | None:
    """Decode a request to a model, or return None if no codec recognises it.

    Args:
        data: The request's body, as a dict that may contain SDK objects.
        schema: The name of its format, such as `"anthropic/messages"`. If that is missing or does
            not match, the format is inferred from the data.
    """
    return read_request(to_json_value(data), schema)


def decode_response(data: Any, schema: str | None = None) -> Response | None:
    """Decode a model's response, or return None if no codec recognises it.

    Args:
        data: The response, as a dict or an SDK object.
        schema: The name of its format, such as `"anthropic/messages"`. If that is missing or does
            not match, the format is inferred from the data.
    """
    return read_response(to_json_value(data), schema)


def read_request(data: object, schema: str | None) -> Request | None:
    """Like `decode_request`, for `data` that already consists of JSON types."""
    decoded = _decode_payload(
        "request", data, schema, schemas.detect_request_schema, schemas.RESPONSES
    )
    return decoded if isinstance(decoded, Request) else None


def read_response(data: object, schema: str | None) -> Response | None:
    """Like `decode_response`, for `data` that already consists of JSON types."""
    decoded = _decode_payload(
        "response", data, schema, schemas.detect_response_schema, schemas.CHAT
    )
    return decoded if isinstance(decoded, Response) else None


def has_custom_codec(request: object, response: object) -> bool:
    """Whether a registered codec decodes `request` or `response`."""
    return any(
        type(data) is dict and _call_codec(codec, method_name, data)
        for codec in _custom_codecs
        for method_name, data in (("request", request), ("response", response))
    )


def create_assembler(first_chunk: Json) -> Assembler | None:
    for codec in (*_custom_codecs, *_BUILT_IN_CODECS.values()):
        if assembler := _call_codec(codec, "assembler", first_chunk):
            return assembler  # type: ignore[no-any-return]
    return None


def _decode_payload(
    method_name: str,
    data: object,
    schema: str | None,
    infer_schema: Callable[[Json], str | None],
    default_schema: str,
) -> object:
    if type(data) is not dict:
        return None
    if _custom_codecs:
        for codec in sorted(_custom_codecs, key=lambda codec: codec.schema != schema):
            if decoded := _call_codec(codec, method_name, data):
                return decoded
    # A producer may name the wrong schema, so infer it if that schema's codec returns None.
    if schema in _BUILT_IN_CODECS and (
        decoded := _call_codec(_BUILT_IN_CODECS[schema], method_name, data)
    ):
        return decoded
    return _call_codec(_BUILT_IN_CODECS[infer_schema(data) or default_schema], method_name, data)


def _call_codec(codec: Codec, method_name: str, data: Json) -> Any:
    try:
        return getattr(codec, method_name)(data)
    except Exception as error:
        # A LookupError from a custom codec only means that the data is in another format.
        if (
            codec in _custom_codecs
            and not isinstance(error, LookupError)
            and type(codec) not in _warned_codec_types
        ):
            _warned_codec_types.add(type(codec))
            codec_name, error_name = type(codec).__name__, type(error).__name__
            logging.getLogger("relay").warning(
                "%s.%s raised %s", codec_name, method_name, error_name
            )
        return None
