"""The filters that events pass before any subscriber: redaction, then sanitizers."""

import os
from collections.abc import Callable
from io import BytesIO
lazy import hashlib

import attrs

from relay._atof.constants import (
    ARGUMENT_DIGESTS,
    ARGUMENT_LABELS,
    CAPTURE_OFF,
    DROPPED,
    ERROR,
    QUERY_MARK,
    QUESTION,
    SANITIZED,
    STATUS,
    UNFINISHED,
    WIRE,
    WITHHELD,
    Json,
)
from relay._atof.encoding import encode_record, parse_envelope
from relay._atof.event import Event, decode_trusted_event
from relay._bus.reporting import log_warning
from relay._bus.subscription import CategoryFilter
from relay._redaction.redactor import Redactor, get_default_redactor
from relay._util.platform import is_importing_main

# A sanitizer may change these fields and the name. The others identify, order and pair events.
_EDITABLE_FIELDS = ("category_profile", "data_schema", "metadata", "data")
_WIRE_CONTENT_KEYS = frozenset(("large_integers", "request", "values"))
_LABEL_KEY = os.urandom(16)


@attrs.define(eq=False)
class Sanitizer:
    function: Callable[[Event], Event]
    categories: CategoryFilter = None
    #: Whether a child process added it while importing the main module, as its parent did too.
    is_reimported: bool = attrs.Factory(is_importing_main)

    @property
    def function_name(self) -> str:
        return getattr(self.function, "__qualname__", type(self.function).__name__)


@attrs.frozen
class FilterChain:
    """The redactor and the sanitizers that are in effect. Changing either makes a new chain."""

    redactor: Redactor | None = attrs.Factory(get_default_redactor)
    sanitizers: tuple[Sanitizer, ...] = ()

    def add_sanitizer(self, sanitizer: Sanitizer) -> FilterChain:
        return FilterChain(self.redactor, (*self.sanitizers, sanitizer))

    def remove_sanitizer(self, removed: Sanitizer | None) -> FilterChain:
        remaining = (sanitizer for sanitizer in self.sanitizers if sanitizer is not removed)
        return FilterChain(self.redactor, tuple(remaining))

    def adapt_to_child(self, applied_names: list[str], *, capture: bool) -> FilterChain:
        """Return the chain for the events of a child process that applies the named sanitizers."""
        chain = self
        for name in applied_names:
            copies = (
                sanitizer for sanitizer in chain.sanitizers if sanitizer.function_name == name
            )
            chain = chain.remove_sanitizer(next(copies, None))
        return chain if capture else chain.add_sanitizer(Sanitizer(_remove_content))

    def filter_lines(self, jsonl: bytes) -> bytes:
        """Return the same events, line for line, as subscribers may see them."""
        if self.redactor:
            jsonl = self.redactor.redact_new_events(jsonl)
        if self.sanitizers:
            jsonl = b"".join(map(self._sanitize_line, BytesIO(jsonl)))
        return jsonl

    def make_placeholder(self, line: bytes) -> bytes:
        """Return the event without its payload, to be sent when the payload is lost."""
        return self.filter_lines(_withhold_payload(line, DROPPED))

    def _sanitize_line(self, line: bytes) -> bytes:
        original = event = decode_trusted_event(line)
        try:
            for sanitizer in self.sanitizers:
                if sanitizer.categories is None or original.category in sanitizer.categories:
                    event = sanitizer.function(_remove_wire_values(event))
                    if not isinstance(event, Event):
                        raise TypeError(f"expected an Event, not {type(event).__name__}")
                elif original.name == QUERY_MARK and "llm" in sanitizer.categories:
                    # A token count has a model call's prompt, in a form that it does not expect.
                    return _withhold_payload(line, "sanitized")
            edits = {field: getattr(event, field) for field in _EDITABLE_FIELDS}
            if type(event.name) is not str or not all(
                isinstance(value, dict | frozendict | None) for value in edits.values()
            ):
                raise TypeError("a field of the Event has the wrong type")
            if original.category == "llm" and _has_edited_payload(line, event):
                edits["metadata"] = {**(event.metadata or {}), SANITIZED: True}
            return encode_record(original.to_dict() | edits | {"name": event.name})
        except BaseException as error:
            # The error's message is not logged, since it may quote what was to be removed.
            cause = f"Sanitizer {sanitizer.function_name} failed with {type(error).__name__}"
            log_warning(sanitizer, f"{cause}; payload withheld")
            return _withhold_payload(line, "sanitizer failed")


def _has_edited_payload(line: bytes, event: Event) -> bool:
    """Whether `event` has another request or response than `line`, from which it was sanitized."""
    if event.data is None and WITHHELD in (event.metadata or {}):
        return False
    original = decode_trusted_event(line)  # A sanitizer may have mutated the first copy.
    if event.data != original.data:
        return True
    request = _get_wire_request(original)
    return bool(request.get("fields") or request.get("omitted")) and not _get_wire_request(event)


def _get_wire_request(event: Event) -> Json:
    record = (event.metadata or {}).get(WIRE)
    request = record.get("request") if type(record) is dict else None
    return request if type(request) is dict else {}


def _remove_wire_values(event: Event) -> Event:
    """Remove the content that is not in ``data``, where a sanitizer cannot find it."""
    if ARGUMENT_DIGESTS in (metadata := event.metadata or {}):
        metadata = dict(metadata)
        if len(labels := _convert_to_labels(metadata.pop(ARGUMENT_DIGESTS))) > 1:
            metadata[ARGUMENT_LABELS] = labels
        event = attrs.evolve(event, metadata=metadata)
    if type(record := metadata.get(WIRE)) is not dict or _WIRE_CONTENT_KEYS.isdisjoint(record):
        return event
    record = {key: value for key, value in record.items() if key not in _WIRE_CONTENT_KEYS}
    return attrs.evolve(event, metadata={**metadata, WIRE: record})


def _convert_to_labels(digests: Json) -> Json:
    """Replace each digest by a keyed hash, which shows only whether two states are equal."""

    def compute_label(digest: str) -> str:
        return hashlib.blake2s(digest.encode(), key=_LABEL_KEY, digest_size=4).hexdigest()

    return {"": [compute_label("")]} | {
        name: list(map(compute_label, value))
        for name, value in digests.items()
        if type(value) is list  # The digests of ``self`` are a string, and cause no miss.
    }


def _remove_content(event: Event) -> Event:
    """Apply ``capture=False`` to the event of a child that was started before it was set."""
    if WITHHELD in (metadata := event.metadata or {}):
        return event
    metadata = {key: value for key, value in metadata.items() if key.startswith("relay.")}
    if ERROR in metadata:
        metadata[ERROR] = {"type": metadata[ERROR].get("type")}
    for key in (ARGUMENT_DIGESTS, ARGUMENT_LABELS, QUESTION, WIRE):
        metadata.pop(key, None)
    return attrs.evolve(event, data=None, metadata=metadata | {WITHHELD: CAPTURE_OFF})


def _withhold_payload(line: bytes, reason: str) -> bytes:
    record = parse_envelope(line)
    metadata = record["metadata"] or {}
    status = {key: metadata[key] for key in (STATUS, UNFINISHED) if key in metadata}
    record.update(data=None, data_schema=None, metadata={**status, WITHHELD: reason})
    return encode_record(record)
