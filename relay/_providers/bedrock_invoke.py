"""Amazon Bedrock's InvokeModel, for models with a format of their own: Llama, Titan and Mistral."""

from relay._atof import schemas
from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._providers.messages import Assembler, Codec, Message, Response, Usage
from relay._providers.parts import parse_count
from relay._util.dicts import ensure_dict, omit_nulls

_TEXT_KEYS = ("generation", "outputText", "text")
_STOP_KEYS = ("stop_reason", "completionReason", "finish_reason")
# Bedrock's own count, and then Llama's and Titan's.
_PROMPT_TOKEN_KEYS = ("inputTokenCount", "prompt_token_count", "inputTextTokenCount")
_COMPLETION_TOKEN_KEYS = (
    *("outputTokenCount", "generation_token_count", "totalOutputTextTokenCount", "tokenCount"),
)


class BedrockInvoke(Codec):
    schema = schemas.BEDROCK_INVOKE

    def response(self, data: Json) -> Response | None:
        fields = data | _get_result(data) | ensure_dict(data.get(schemas.BEDROCK_METRICS))
        text = _get_first_value(fields, _TEXT_KEYS)
        counts = (
            parse_count(_get_first_value(fields, _PROMPT_TOKEN_KEYS)),
            parse_count(_get_first_value(fields, _COMPLETION_TOKEN_KEYS)),
        )
        finish_reason = _get_first_value(fields, _STOP_KEYS)
        return Response(
            Message("assistant", to_text(data if text is None else text)),
            None,
            None if counts == (None, None) else Usage(*counts),
            None if finish_reason is None else to_text(finish_reason),
        )

    def assembler(self, first_chunk: Json) -> Assembler | None:
        is_supported = schemas.detect_response_schema(first_chunk) == self.schema
        has_text = not _get_result(first_chunk).keys().isdisjoint(_TEXT_KEYS)
        return _InvokeAssembler() if is_supported and has_text else None


def _get_result(data: Json) -> Json:
    """Return the object in a response or a chunk that has the text and the stop reason."""
    results = data.get("results") or data.get("outputs")
    return ensure_dict(results[0]) if type(results) is list else data


def _get_first_value(fields: Json, keys: tuple[str, ...]) -> object:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


class _InvokeAssembler(Assembler):
    """Merges the chunks into one, which a replay can send. Token counts are cumulative."""

    def __init__(self) -> None:
        self._fields: Json = {}
        self._text_fragments: list[str] = []

    def add(self, chunk: Json) -> None:
        if any(key.endswith("Exception") for key in chunk):
            self.error = chunk
            return
        self._fields = chunk | self._fields | omit_nulls(chunk)
        result = _get_result(chunk)
        self._text_fragments.append(to_text(_get_first_value(result, _TEXT_KEYS) or ""))
        self.has_token = True
        self.is_complete |= schemas.BEDROCK_METRICS in chunk or any(map(result.get, _STOP_KEYS))

    def response(self) -> Json:
        result = _get_result(self._fields)
        text_key = next(key for key in _TEXT_KEYS if key in result)
        result = result | {text_key: "".join(self._text_fragments)}
        return self._fields | {"outputs": [result]} if "outputs" in self._fields else result
