"""Normalizes the payloads of a run's spans, so that they have no ids, times or usage."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import orjson

from relay._atof.constants import Json
from relay._atof.text import encode_json
from relay._providers.responses import is_warm_up
from relay._spans.call_keys import CallKey, KeyBuilder
from relay._spans.canonical import Canonicalizer
from relay._spans.span import Span, walk_spans
from relay._spans.volatile import IGNORED
from relay._util.dicts import ensure_dict, omit_keys

#: The keys of a provider's response that describe its delivery. Every other key is compared.
_is_volatile_key = re.compile(
    r"id|(call|tool_call|tool_use|item|request|response|run|invocation)_id|(toolUse|response)Id"
    r"|created|(created|completed|expires)_at|create_?[tT]ime|timestamp|\w+_duration|timings"
    r"|(token_)?usage(_metadata|Metadata)?|(prompt_)?eval_count|metrics|service_tier"
    r"|system_fingerprint|obfuscation|(thought_?)?[sS]ignature|encrypted_(content|index)"
    r"|ResponseMetadata|sdk_http_response"
).fullmatch
#: A dict with all the keys of one of these sets is a response or a message, wherever it occurs.
_RESPONSE_KEY_SETS = (
    {"choices", "model", "usage"},
    {"candidates", "usageMetadata"},
    {"candidates", "usage_metadata"},
    {"role", "stop_reason"},
    {"stopReason", "usage"},
    {"role", "tool_calls"},
    {"role", "tool_call_id"},
    {"type", "tool_call_id"},
    {"type", "additional_kwargs"},
)
#: The values of these keys are the program's data, even inside a response.
_DATA_KEYS = ("arguments", "args", "input", "parsed", "artifact")
_OBJECT_ADDRESS = re.compile(r"(?<= at )0x[0-9a-fA-F]{6,}(?=>)")
_MAX_DEPTH = 100


class PayloadNormalizer:
    """Normalizes the payloads of one run. Requests are equal if a replay would match them."""

    def __init__(self, roots: Sequence[Span]) -> None:
        self._roots = roots
        self._canonicalizer = canonicalizer = Canonicalizer((), is_single_run=True)
        #: The ids and signatures in the run's responses, which later requests may repeat.
        self._generated_values: set[str] = set()
        self._masker = None
        spans = [span for span, _ in walk_spans(roots) if span.category == "llm"]
        self._calls = sorted(spans, key=lambda span: span.start_order)
        id_collector = KeyBuilder(canonicalizer)
        for span in self._calls:
            if is_warm_up(span.input):
                canonicalizer.add_warm_up(span.input, ensure_dict(span.output).get("id"))
            if masker := canonicalizer.find_masker(span.input):
                # This collects the client's generated ids, so that every occurrence is masked.
                self._masker = masker
                id_collector.build_key("llm", span.name, span.input)
        self._responses = {span.uuid: self._normalize_response(span) for span in self._calls}
        self._key_builder = KeyBuilder(canonicalizer)
        self._request_parts: dict[bytes, bytes] = {}

    def mask_text(self, text: str, role: str = "") -> str:
        """Return `text` without the parts that vary between runs of a known coding agent."""
        if self._masker:
            return str(self._masker.mask_fields({"role": role, "text": text})["text"])
        return text

    def normalize_request(self, span: Span) -> CallKey:
        """Return the settings and then each message of a model call's request, as JSON."""
        name = span.requested_model or span.name
        _, *parts = self._key_builder.build_key("llm", name, span.input)
        for part in parts:
            if part not in self._request_parts:
                self._request_parts[part] = _encode_value(self.normalize_value(parse_json(part)))
        return tuple(map(self._request_parts.__getitem__, parts))

    def normalize_input(self, span: Span) -> Any:
        value = span.input
        if span.category == "embedder":
            value = self._canonicalizer.convert_call("embedder", span.name, value)
        return self._normalize_scope_value(value)

    def normalize_output(self, span: Span) -> Any:
        if span.category == "llm":
            return self._responses.get(span.uuid)
        if span.category == "embedder" and "usage" in ensure_dict(span.output):
            return self.normalize_value(span.output, is_response=True)
        return self._normalize_scope_value(span.output)

    def format_status(self, span: Span) -> str:
        """Return the status and the error of `span`, or an empty string if it completed."""
        if span.status == "completed" or span.is_mark:
            return ""
        text = (
            span.status if span.error_text == span.status else f"{span.status}: {span.error_text}"
        )
        return str(self.normalize_value(text))

    def _normalize_response(self, span: Span) -> Any:
        output = span.output
        if ensure_dict(output).get("object") == "response":
            # The Responses API repeats the request's settings.
            repeated_keys = {*ensure_dict(span.input), "previous_response_id"} - {"model"}
            output = omit_keys(output, *repeated_keys)
        is_response = span.response is not None or span.has_failed
        return self.normalize_value(output, is_response=is_response, collect_ids=True)

    def _normalize_scope_value(self, value: Any) -> Any:
        return self.normalize_value(self._canonicalizer.convert_value(value), find_responses=True)

    def normalize_value(
        self,
        value: Any,
        *,
        is_response: bool = False,
        find_responses: bool = False,
        collect_ids: bool = False,
    ) -> Any:
        """Return a copy of a JSON value without its volatile parts.

        `is_response` says that `value` is a provider's response, and `find_responses` that it may
        contain some. With `collect_ids`, the ids that are removed are also masked in later values.
        """

        def convert(node: Any, is_response: bool, depth: int) -> Any:
            if type(node) is str:
                return _OBJECT_ADDRESS.sub(IGNORED, self.mask_text(node))
            if isinstance(node, list) and depth < _MAX_DEPTH:
                return [convert(item, is_response, depth + 1) for item in node]
            if type(node) is not dict or depth >= _MAX_DEPTH:
                return node
            is_response = is_response or (find_responses and _is_response(node))
            fields: Json = {}
            for key, item in node.items():
                if is_response and (item in (None, [], {}) or _is_volatile_key(key)):
                    if collect_ids and type(item) is str:
                        self._generated_values.add(item)
                elif (
                    type(item) is str
                    and item in self._generated_values
                    and (_is_volatile_key(key) or key == "previous_response_id")
                ):
                    fields[key] = IGNORED
                else:
                    if is_response and key == "arguments" and type(item) is str:
                        item = parse_json(item)
                    fields[key] = convert(item, is_response and key not in _DATA_KEYS, depth + 1)
            return fields

        return convert(value, is_response, 0)

    def compute_digests(self) -> tuple[bytes, dict[Span, bytes]]:
        """Return a digest of the run, and one of each span's subtree. Both ignore order."""
        digests: dict[Span, bytes] = {}

        def join_digests(spans: Sequence[Span]) -> bytes:
            return b"".join(sorted(digests.get(span, b"") for span in spans))

        requests = {span: self.normalize_request(span) for span in self._calls}
        for span, _ in reversed(list(walk_spans(self._roots))):
            if is_warm_up(span.input) or (span.is_mark and span.input is None):
                continue
            fields = [span.category, self.format_status(span), self.normalize_output(span)]
            if span not in requests:
                fields += [span.name, self.normalize_input(span)]
            digest = hashlib.sha256(_encode_value(fields) + join_digests(span.children))
            for part in requests.get(span, ()):
                digest.update(part)
            digests[span] = digest.digest()
        return join_digests(self._roots), digests


def _is_response(fields: Json) -> bool:
    return fields.get("object") in ("response", "chat.completion") or any(
        fields.keys() >= keys for keys in _RESPONSE_KEY_SETS
    )


def _encode_value(value: Any) -> bytes:
    return encode_json(value, sort_keys=True)


def parse_json(text: str | bytes) -> Any:
    """Return the value of `text`, or the text itself if it is not valid JSON."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return text if isinstance(text, str) else text.decode(errors="replace")


def format_value(value: Any) -> str:
    """Return a string as it is, and any other value as JSON."""
    return value if type(value) is str else _encode_value(value).decode()
