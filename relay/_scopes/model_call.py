"""The state that the scope of a model call has, and other scopes do not."""

import dataclasses
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ClassVar

import orjson

from relay._atof.constants import REUSED, Json
from relay._atof.encoding import NULL
from relay._bus.recording_context import UsageLimiter, get_limiters
from relay._scopes.emitter import MAX_NAME_BYTES
from relay._scopes.options import ScopeOptions, encode_schema
from relay._values.converters import to_json_form
from relay._values.snapshot import Encoded, exclude_fields, take_snapshot, to_json_value
lazy from relay._providers.embeddings import read_embedding_usage
lazy from relay._providers.messages import Message, Response
lazy from relay._providers.registry import read_response
lazy from relay._providers.usage import serialize_usage
lazy from relay._values.argument_states import copy_arguments

#: For a call that is recorded after its request was sent: the `time.perf_counter_ns` of sending.
request_time: ContextVar[int] = ContextVar("relay.request_time", default=0)


class ModelCall:
    """An LLM or embedder call, which several layers may see and only the outermost records.

    The first inner layer that sees the call, such as the HTTP client, *claims* it: that layer
    supplies the response instead of recording the call again.
    """

    __slots__ = (
        *("build_wire_record", "is_claimed", "is_reservation_deferred", "limiters"),
        *("argument_states", "encoded_input", "request", "request_record", "response"),
        "undecoded_metadata",
    )

    #: Whether a replay is active. It matches the input as it was before the program modified it.
    copies_request: ClassVar[bool] = False

    def __init__(self, request: object) -> None:
        #: The scope's input, which the scope itself releases when it starts.
        self.request = request
        #: From `read_argument_states`, during a replay.
        self.argument_states: Json | None = None
        #: The input as the scope's start has it, in JSON.
        self.encoded_input = NULL
        #: The provider's response, from the layer that claimed the call.
        self.response: object = None
        self.is_claimed = False
        #: Whether a baseline may answer the call, so that the layer that claims it must count it.
        self.is_reservation_deferred = False
        #: Returns the encoded ``relay.wire`` for the scope's output. It is set by the HTTP layer.
        self.build_wire_record: Callable[[object], bytes | None] | None = None
        #: The record of the first HTTP request that claimed the call, which a replay answers.
        self.request_record: Json | None = None
        #: The metadata of the undecoded request that the scope represents, if any.
        self.undecoded_metadata: Json | None = None
        #: The limiters that have counted the call, and must be told of its usage.
        self.limiters: tuple[UsageLimiter, ...] = ()

    def copy_request(self, exclude: frozenset[str]) -> None:
        """Keep the input as a recording of the scope's start would have it, for a replay."""
        if type(self.request) is not Encoded:
            request = exclude_fields(self.request, exclude)
            self.request, self.argument_states = copy_arguments(request)

    def complete_reservation(self, model: str, metadata: Json) -> None:
        """Count the call if that was deferred, now that its request will be sent."""
        if self.is_reservation_deferred:
            self.reserve_call(get_limiters(), model, metadata)
            self.is_reservation_deferred = False

    def reserve_call(self, limiters: tuple[UsageLimiter, ...], model: str, metadata: Json) -> None:
        """Count the call in every limiter, or in none if one of them raises."""
        for index, limiter in enumerate(limiters):
            try:
                limiter.reserve_call(model, metadata)
            except Exception as error:
                for reserved in limiters[:index]:
                    reserved.release_call()
                for observer in limiters:
                    observer.record_refusal(limiter, error)
                raise
        self.limiters = limiters

    def record_usage(
        self, model: str, metadata: Json, decode: Callable[[], Response | None], *, has_failed: bool
    ) -> None:
        """Pass the response that `decode` returns to the limiters that counted the call."""
        limiters, self.limiters = self.limiters, ()
        if REUSED in metadata:  # An inner layer was answered after the scope had started.
            for limiter in limiters:
                limiter.release_call()
            return
        response = decode()
        for limiter in limiters:
            limiter.record_usage(model, metadata, response, has_failed=has_failed)


@functools.lru_cache(256)
def get_llm_options(options: ScopeOptions, model: str, is_stream: bool) -> ScopeOptions:
    options = dataclasses.replace(
        options, profile=take_snapshot({"model_name": model}, MAX_NAME_BYTES)
    )
    return options.add_attribute("streaming") if is_stream else options


def get_json_form(value: object) -> Any:
    if type(value) is Encoded:
        return value.value
    return value if type(value) is dict else to_json_form(value)


def detect_schema(value: object, detect: Callable[[Json], str | None]) -> bytes:
    try:
        form = value if type(value) is dict else get_json_form(value)
        return encode_schema(detect(form)) if type(form) is dict else NULL
    except Exception:
        return NULL  # An unreadable object is reported when it is encoded.


def decode_response(output: object, category: str, model: str, schema: bytes) -> Response | None:
    data = output.value if type(output) is Encoded else to_json_value(output)
    if category == "embedder":
        return Response(Message("assistant"), model, read_embedding_usage(data))
    return read_response(data, None if schema is NULL else orjson.loads(schema)["name"])


def encode_usage_profile(response: Response | None, model: str) -> bytes | None:
    """Return a profile with the token counts, for an end whose payload does not have them."""
    if not (response and response.usage):
        return None
    return take_snapshot(
        {"model_name": response.model or model, "usage": serialize_usage(response.usage)}
    )
