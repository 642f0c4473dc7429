"""Replaces the content of a stream's events by references to the recorded response, and back.

Content is then stored once, so whatever removes it from the response removes it from the events.
docs/atof.md has the syntax of a reference.
"""

import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from relay._atof.constants import REDACTED, Json
from relay._http.bodies import find_large_integers
from relay._providers.parts import parse_arguments
from relay._redaction.model_tokens import ID_KEYS, TOKEN_KEYS
from relay._redaction.redactor import get_configured_redactor
from relay._values.snapshot import to_json_value

_MISSING = sentinel("_MISSING")
_TOKEN_KEYS = frozenset((*TOKEN_KEYS, *ID_KEYS))
# These fields identify the block, choice or call that a delta belongs to.
_POSITION_KEYS = (
    *("index", "output_index", "content_index", "summary_index", "contentBlockIndex"),
    *("thought", "jsonPath"),
)
_TYPE_KEYS = ("type", "event_type", "object", "role")
_JSON_ENCODERS: dict[str, Callable[[Any], str]] = {
    "json": json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode,
    "spaced_json": json.JSONEncoder(ensure_ascii=False).encode,
    "ascii_json": json.JSONEncoder(separators=(",", ":")).encode,
    "spaced_ascii_json": json.JSONEncoder().encode,
}
# Searching a long response for each fragment of its audio would take quadratic time.
_MAX_SEARCHED_CHARACTERS = 256 << 20
_cache = functools.lru_cache(1024)
# Labels and counters are not content, so they stay in an event if the response lacks them.
_is_label_key = _cache(
    re.compile(r"(?i)(?:type|object|role|status|(?:finish|stop|done)_?reason|\Acode|_at)\Z").search
)
_is_label = re.compile(r"[A-Za-z][\w.]{0,63}|\d{4}-\d\d-\d\dT[\d:.Z+-]{8,30}").fullmatch
_is_counter_key = _cache(
    re.compile(
        r"(?i:index|sequence|tokens|status|created|duration)|(?:_count|Count|\Acode|_at)\Z"
    ).search
)
_parse_reference = re.compile(r"([/@=][^|#]*)(?:\|([\w,]+))?(?:#(\d+):(\d*))?").fullmatch

#: The index of an event, and then the keys and indexes that lead to one of its values.
type _Path = tuple[Any, ...]


class _Fragment(NamedTuple):
    """A value of an event, and the position at which its reference is to be stored."""

    value: Any
    key: str
    container: Any
    path: _Path


class _ResponseIndex:
    """Finds the pointers to the values of a response."""

    def __init__(self, response: Any) -> None:
        self.scalars: dict[tuple[str, Any], str] = {}
        self.strings: dict[str, str] = {}
        self._searched_characters = 0
        self.token_lists: list[tuple[list[Any], str]] = []
        self._containers: dict[int, list[tuple[Any, str]]] = defaultdict(list)
        self._containers[len(response)].append((response, "/"))
        self._add_children(response, "", "", is_tokens=False)

    def _add_children(self, node: Any, key: str, prefix: str, *, is_tokens: bool) -> None:
        for step, value in node.items() if type(node) is dict else enumerate(node):
            if type(step) is str and not (key := step).isidentifier():
                continue  # Such a key may itself be content.
            pointer, value_type = f"{prefix}/{step}", type(value)
            if value_type is not dict and value_type is not list:
                self.scalars.setdefault((key, value), pointer)
                if value_type is str:
                    self.strings.setdefault(value, pointer)
            elif value:
                has_tokens = is_tokens or key in _TOKEN_KEYS
                if has_tokens and value_type is list:
                    self.token_lists.append((value, pointer))
                    continue
                self._containers[len(value)].append((value, pointer))
                if pointer != "/tools":  # Events repeat the request's tools only as a whole.
                    self._add_children(value, key, pointer, is_tokens=has_tokens)

    def find_container(self, value: Json | list[Any]) -> str | None:
        for candidate, pointer in self._containers.get(len(value), ()):
            if candidate == value:
                return pointer
        return None

    def find_text(self, key: str, text: str) -> str | None:
        """Return a reference to a string equal to `text`, or to the object that `text` encodes."""
        if pointer := self.scalars.get((key, text)) or self.strings.get(text):
            return pointer
        value = parse_arguments(text) if text.lstrip()[:1] == "{" else None
        if type(value) is not dict or not (pointer := self.find_container(value)):
            return None
        if find_large_integers(text.encode(errors="replace")):
            # The response has them rounded, so `text` is kept, unless it has a secret.
            redactor = get_configured_redactor()
            if not redactor or redactor.redact_value(value) == value:
                return None
        styles = (style for style, encode in _JSON_ENCODERS.items() if encode(value) == text)
        return f"{pointer}|{next(styles, 'json')}"

    def find_substring(self, text: str) -> str | None:
        for string, pointer in self.strings.items():
            if self._searched_characters > _MAX_SEARCHED_CHARACTERS:
                break
            self._searched_characters += len(string) + 100
            if (start := string.find(text)) >= 0:
                end = start + len(text)
                return f"{pointer}#{start}:{end if end < len(string) else ''}"
        return None

    def find_tokens(self, tokens: list[Any]) -> str | None:
        """Return a reference to `tokens`, which may have fewer fields than the response's."""
        keys = tokens[0] if type(tokens[0]) is dict else ()
        for candidate, pointer in self.token_lists:
            if candidate == tokens:
                return pointer
            if keys and len(candidate) == len(tokens) and _select_keys(candidate, keys) == tokens:
                return f"{pointer}|{','.join(keys)}"
        return None


class ReferenceEncoder:
    """Copies events, with references in place of their content."""

    def __init__(self, response: Json) -> None:
        self._response = response
        self._index = _ResponseIndex(response)
        # The fragments of each field, which may be spread over events that are not consecutive.
        self._fields: dict[str, list[_Fragment]] = defaultdict(list)
        self._documents: list[Any] = []
        self._redacted_documents: dict[int, Any] = {}
        #: The content that the response lacks, each value with its key.
        self.values: list[Json] = []

    def encode_events(self, documents: list[Any]) -> list[Any]:
        self._documents = documents
        encoded: list[Any] = [None] * len(documents)
        for position, document in enumerate(documents):
            field_id = str(document.get("type")) if type(document) is dict else ""
            self._encode_items([(position, document)], encoded, (), "", field_id, is_tokens=False)
        for fragments in self._fields.values():
            for fragment, reference in zip(fragments, self._encode_field(fragments), strict=True):
                fragment.container[fragment.path[-1]] = reference
        return encoded

    def _encode_items(
        self, items: Any, output: Any, parent: _Path, key: str, field_id: str, *, is_tokens: bool
    ) -> None:
        for position, value in items:
            if type(position) is str:
                key = position
            output[position], value_type = value, type(value)
            if not value or value is True:
                continue
            path = (*parent, position)
            if value_type is str:
                if key == "obfuscation":  # Random padding.
                    output[position] = ""
                elif _is_label_key(key) and _is_label(value):
                    if key not in _TYPE_KEYS:
                        output[position] = self._index.scalars.get((key, value), value)
                elif self._response.get(key) == value and key.isidentifier():
                    output[position] = f"/{key}"
                else:
                    self._fields[field_id + key].append(_Fragment(value, key, output, path))
            elif value_type is not dict and value_type is not list:
                if not _is_counter_key(key):
                    output[position] = self._index.scalars.get((key, value)) or self._add_value(
                        key, self._redact_in_event(value, path)
                    )
            elif value_type is list and (is_tokens or key in _TOKEN_KEYS):
                self._fields[f"{field_id}{key}[]"].append(_Fragment(value, key, output, path))
            elif pointer := self._index.find_container(value):
                output[position] = pointer
            elif value_type is list:
                output[position] = copy = list(value)
                self._encode_items(enumerate(value), copy, path, key, field_id, is_tokens=False)
            else:
                output[position] = fields = dict(value)
                child_id = f"{field_id}{key}{[*map(value.get, _POSITION_KEYS)]}"
                has_tokens = is_tokens or key in _TOKEN_KEYS
                self._encode_items(value.items(), fields, path, key, child_id, is_tokens=has_tokens)

    def _encode_field(self, fragments: list[_Fragment]) -> list[Any]:
        """Return a reference for each fragment of one field."""
        index, key = self._index, fragments[0].key
        values = [fragment.value for fragment in fragments]
        if type(values[0]) is list:
            # Redaction cannot check tokens without their text, so those not found are omitted.
            if pointer := index.find_tokens([*itertools.chain(*values)]):
                return list(_slice_reference(pointer, values))
            return [index.find_tokens(tokens) or [] for tokens in values]
        if pointer := index.find_text(key, "".join(values)):
            return list(_slice_reference(pointer, values))
        pointers = {
            text: index.find_text(key, text) or index.find_substring(text) for text in set(values)
        }
        if not all(pointers.values()):
            values = self._redact_fragments(fragments, pointers)
        for text in values:
            pointers[text] = pointers.get(text) or self._add_value(key, text)
        return [pointers[text] for text in values]

    def _redact_fragments(
        self, fragments: list[_Fragment], pointers: dict[str, str | None]
    ) -> list[str]:
        """Return the fragments' text, redacted both as one stream and as parts of their events."""
        texts = [fragment.value for fragment in fragments]
        if len(pointers) > 1 and (redactor := get_configured_redactor()):
            chunks = redactor.redact_deltas([text.encode(errors="replace") for text in texts])
            texts = [chunk.decode(errors="replace") for chunk in chunks]
        for index, (value, _, _, path) in enumerate(fragments):
            if not pointers[value] and (redacted := self._redact_in_event(value, path)) != value:
                texts[index] = redacted if texts[index] == value else REDACTED
        return texts

    def _redact_in_event(self, value: Any, path: _Path) -> Any:
        """Redact `value` in its event, where an enclosing or adjacent name may mark it a secret."""
        if not (redactor := get_configured_redactor()):
            return value
        if path[0] not in self._redacted_documents:
            document = to_json_value(self._documents[path[0]])
            self._redacted_documents[path[0]] = redactor.redact_value(document)
        node: Any = self._redacted_documents
        for step in path:
            try:
                node = REDACTED if type(node) is str else node[step]
            except LookupError, TypeError:
                return REDACTED
        return node

    def _add_value(self, key: str, value: Any) -> str:
        self.values.append({key: value})
        return f"{'@' if type(value) is str else '='}{len(self.values) - 1}"


def _slice_reference(reference: str, fragments: list[Any]) -> Iterator[str]:
    """Partition a value. The last slice has no end, because redaction may lengthen the value."""
    offsets = [0, *itertools.accumulate(map(len, fragments[:-1])), ""]
    for start, end in itertools.pairwise(offsets):
        yield f"{reference}#{start}:{end}" if len(fragments) > 1 else reference


def _select_keys(value: Any, keys: Any) -> Any:
    if type(value) is dict:
        return {key: _select_keys(item, keys) for key, item in value.items() if key in keys}
    return [_select_keys(item, keys) for item in value] if type(value) is list else value


class ReferenceResolver:
    """Copies events, with content in place of their references."""

    def __init__(self, response: Any, values: Any) -> None:
        self._response, self._values = response, values
        #: Whether a reference's target was removed from the response. Such a field is omitted.
        self.has_missing_target = False
        #: Whether a redaction pattern matched a part of a reference.
        self.has_invalid_reference = False

    def resolve_references(self, node: Any) -> Any:
        if type(node) is dict:
            fields = zip(node, map(self.resolve_references, node.values()), strict=True)
            return {key: item for key, item in fields if item is not _MISSING}
        if type(node) is list:
            return [item for item in map(self.resolve_references, node) if item is not _MISSING]
        if not (type(node) is str and node.startswith(("/", "@", "="))):
            return node
        if REDACTED in node or not (match := _parse_reference(node)):
            self.has_invalid_reference = True
            return _MISSING
        pointer, conversion, start, end = match.groups()
        try:
            if pointer[0] == "/":
                value = self._response
                for step in filter(None, pointer.split("/")):
                    value = value[int(step) if type(value) is list else step]
            else:
                (value,) = self._values[int(pointer[1:])].values()
        except LookupError, TypeError, ValueError, AttributeError:
            self.has_missing_target |= pointer[0] == "/"
            return "" if pointer[0] == "@" else _MISSING
        if conversion:
            encode = _JSON_ENCODERS.get(conversion)
            value = encode(value) if encode else _select_keys(value, conversion.split(","))
        is_sliced = start and type(value) in (str, list)
        return value[int(start) : int(end) if end else None] if is_sliced else value
