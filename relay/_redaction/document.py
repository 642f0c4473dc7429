"""Finds the credentials in encoded JSON, by field name and by string content."""

import functools
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator

import orjson

from relay._atof.constants import ERROR, REDACTED
from relay._redaction import (
    base64_text,
    colors,
    commands,
    fields,
    model_streams,
    private_keys,
    records,
    text,
)
from relay._redaction.edits import BACKSLASH_ESCAPES, Edit, merge_edits, shift_edits
from relay._redaction.false_positives import FALSE_POSITIVE_CHECKS
from relay._redaction.json_text import JsonText, Token, mask_escapes
from relay._redaction.known_secrets import known_secrets
from relay._redaction.matcher import ExtendedMatcher, Hit, Matcher
from relay._redaction.names import NameClass, normalize_name
from relay._redaction.patterns import compile_lazily
from relay._redaction.policy import Policy
from relay._redaction.text import TextSearch
from relay._redaction.values import is_conclusive_label, is_confirmed

_ERROR_KEY = ERROR.encode()
_FIELD_PREFILTERS = frozenset({*fields.PREFILTERS, re.escape(_ERROR_KEY) + b'"'})
_PREFILTERS = (
    *text.PREFILTERS,
    *_FIELD_PREFILTERS,
    *model_streams.PREFILTERS,
    base64_text.PREFILTER,
)
built_in_matcher = Matcher(_PREFILTERS, FALSE_POSITIVE_CHECKS, is_cached=True)

_MAX_NAME_BYTES = 200
_MAX_COMMAND_BYTES = 1000
_MAX_DOCUMENT_DEPTH = 4
_MAX_CACHED_STRINGS = 4096
_match_json_start = compile_lazily(rb'\s*(?:\{\s*"|\[\s*["\[{])').match
_match_escaped_json_start = compile_lazily(
    rb"%b(?:\{%b\\|\[%b[\\\[{])|%b\\u00" % ((rb"(?:\s|\\[nrtf])*+",) * 4)
).match
# An event's envelope fields. They are never redacted, even if a custom pattern or a known secret
# that is a UUID matches them.
_match_envelope_field = compile_lazily(
    rb'"(?:\w*uuid|relay\.root|relay\.same_as|trace_id|span_id|timestamp|since)":\s*"[\da-fTZ:.+-]+"'
    rb'|"(?:kind|scope_category|category|atof_version)":\s*"(?:[a-z]{1,9}|0\.\d+)"'
).fullmatch


class DocumentSearch:
    """Finds the edits that apply one `Policy` to JSON documents and to their strings."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        custom_prefilters = policy.build_prefilters()
        self._name_prefilters = _FIELD_PREFILTERS.union(custom_prefilters)
        matcher = (
            ExtendedMatcher(built_in_matcher, custom_prefilters)
            if custom_prefilters
            else built_in_matcher
        )
        self.scan_text = functools.partial(colors.scan_text, matcher)
        self._text_search = TextSearch(matcher, policy.classify_name, custom_prefilters)
        # Agents resend their history, so the same strings recur on every turn.
        self._edit_cache: dict[tuple[int, int, int, bool], list[Edit]] = {}

    def find_in_text(self, content: bytes, *, is_error: bool = False, depth: int = 0) -> list[Edit]:
        """Return the edits to a string's `content`, which may itself be a JSON document."""
        edits: list[Edit] = []
        if depth < _MAX_DOCUMENT_DEPTH and _match_json_start(content):
            hits = self.scan_text(content)
            edits = self.find_in_json(JsonText(content), hits, depth + 1, is_error)
            if _is_json(content):
                return edits
        text_edits = self._text_search.find_edits(content, is_error=is_error)
        for edit in merge_edits(text_edits):
            if edit.is_confirmed:
                known_secrets.add_secret(content[edit.start : edit.end])
        return [*edits, *text_edits, *self._policy.find_pattern_matches(content)]

    def find_in_json(
        self, json: JsonText, hits: list[Hit], depth: int = 0, is_error: bool = False
    ) -> list[Edit]:
        """Return the edits to the document `json`, given the matcher's `hits` in it."""
        # The hits in each string to search. A string with none is searched completely.
        strings: dict[Token, list[Hit]] = {}
        names: dict[Token, None] = {}
        descriptions: dict[Token, None] = {}
        edits: list[Edit] = []
        value_edits: list[Edit] = []
        command_end = 0
        for end, prefilter in hits:
            if string := json.find_string_at(end - 1):
                strings.setdefault(string, []).append((end - string.start - 1, prefilter))
                if prefilter in self._name_prefilters:
                    if previous := json.find_previous_string(string):
                        names[previous] = None
                    names[string] = None
                elif prefilter == private_keys.PREFILTER:  # Its lines may be the items of an array.
                    block_edits = private_keys.find_block_edits(json.raw, end)
                    edits += (edit for edit in block_edits if edit.start > string.end)
                elif not _is_single_line(json, string):
                    continue  # Only the search of its text applies.
                elif prefilter in records.PREFILTERS:
                    if records.can_describe_value(json, string, prefilter):
                        descriptions[string] = None
                elif prefilter in commands.PREFILTERS:
                    command_start = max(end - _MAX_COMMAND_BYTES, command_end)
                    command_end = max(string.end + 1, end)
                    value_edits += commands.find_list_edits(json.masked, command_start, command_end)
        allowed, errors = _Regions(), _Regions()
        edits += self._find_by_name(json, names, depth, allowed, errors)
        value_edits += records.find_edits(json, descriptions, self._policy.classify_name)
        for edit in value_edits:
            if edit.is_confirmed and edit.start not in allowed:
                known_secrets.add_secret(
                    BACKSLASH_ESCAPES.decode_text(json.raw[edit.start : edit.end])
                )
        edits += value_edits
        if self._policy.patterns or is_error:
            strings |= {
                token: [] for token in json.iter_strings() if not is_envelope_field(json, token)
            }
        for region in errors:
            strings |= {leaf: [] for leaf, _ in json.iter_leaves(region)}
        for string, string_hits in strings.items():
            is_in_error = is_error or string.start in errors
            escaped = json.get_content(string)
            ranges: Iterable[tuple[int, int]] = [(0, len(escaped))]
            if string_hits and not (is_in_error or _match_escaped_json_start(escaped)):
                ranges = self._text_search.split_escaped_text(escaped, string_hits)
            for start, end in ranges:
                # Lines from the middle of a string are not a document, even if they start as one.
                range_depth = _MAX_DOCUMENT_DEPTH if start else depth
                range_edits = self._find_in_escaped(escaped[start:end], range_depth, is_in_error)
                edits += shift_edits(range_edits, string.start + 1 + start)
        return _number_redacted_keys(json, [edit for edit in edits if edit.start not in allowed])

    def find_special_regions(self, json: JsonText) -> tuple[_Regions, _Regions]:
        """Return the regions that `Redaction.allow` exempts, and those that contain errors."""
        allowed, errors = _Regions(), _Regions()
        if self._policy.allowed_names or _ERROR_KEY in json.raw:
            list(self._find_by_name(json, json.iter_strings(), 0, allowed, errors))
        return allowed, errors

    def _find_by_name(
        self,
        json: JsonText,
        names: Iterable[Token],
        depth: int,
        allowed: _Regions,
        errors: _Regions,
    ) -> Iterator[Edit]:
        """Yield edits for the values that `names` label, and populate `allowed` and `errors`."""
        policy, searched = self._policy, _Regions()
        for token in names:
            if token.end - token.start > _MAX_NAME_BYTES:
                continue
            name = BACKSLASH_ESCAPES.decode_text(json.get_content(token)).decode(errors="replace")
            if "/" in name and json.get_key(token) in fields.LABEL_KEYS:
                name = name.rpartition("/")[2]  # Parameter stores use paths as names.
            name_class, normalized_name = policy.classify_name(name), normalize_name(name)
            is_allowed = normalized_name in policy.allowed_names
            if not (name_class or is_allowed or name == ERROR):
                continue
            start = fields.find_labeled_value(json, token)
            if start is None or (start in searched and json.raw[start : start + 1] in b"[{"):
                continue
            value = json.read_value(start)
            if name_class is NameClass.NONE:
                (allowed if is_allowed else errors).add_region(value)
                continue
            searched.add_region(value)
            if normalized_name in policy.custom_names:
                secrets = [value] if value.end > start else []
            else:
                secrets = [*fields.find_secrets(json, value, name, name_class, is_file=depth > 0)]
            for secret in secrets:
                if json.raw[secret.start] != ord('"'):
                    yield Edit(*secret, orjson.dumps(REDACTED))
                elif content := json.get_content(secret):
                    is_custom = normalized_name in policy.custom_names
                    is_conclusive = is_conclusive_label(name, content)
                    if secret.start not in allowed and (
                        is_custom or is_confirmed(content, is_conclusive=is_conclusive)
                    ):
                        known_secrets.add_secret(BACKSLASH_ESCAPES.decode_text(content))
                    yield Edit(secret.start + 1, secret.start + 1 + len(content))

    def _find_in_escaped(self, escaped: bytes, depth: int, is_error: bool) -> list[Edit]:
        key = hash(escaped), len(escaped), depth, is_error
        if (edits := self._edit_cache.get(key)) is None:
            edits = self.find_in_text(_unescape_string(escaped), is_error=is_error, depth=depth)
            edits = [
                Edit(start, end, replacement.replace(b"\\", b"\\\\").replace(b'"', b'\\"'))
                for start, end, replacement, _ in BACKSLASH_ESCAPES.map_edits(escaped, edits)
            ]
            if len(self._edit_cache) >= _MAX_CACHED_STRINGS:
                self._edit_cache.clear()
            self._edit_cache[key] = edits
        return edits


class _Regions:
    """Disjoint ranges of a document, which must be added in ascending order."""

    def __init__(self) -> None:
        self._tokens: list[Token] = []

    def add_region(self, token: Token) -> None:
        if token.start not in self:
            self._tokens.append(token)

    def __iter__(self) -> Iterator[Token]:
        return iter(self._tokens)

    def __contains__(self, position: int) -> bool:
        index = bisect_right(self._tokens, (position, float("inf")))
        return index > 0 and position < self._tokens[index - 1].end


def is_envelope_field(json: JsonText, string: Token) -> bool:
    """Whether `string` is the key or the value of one of an event's envelope fields."""
    if (start := json.find_value_start(string)) is not None:
        return bool(_match_envelope_field(json.raw, string.start, json.read_string(start).end))
    key = json.find_previous_string(string)
    return bool(key and _match_envelope_field(json.raw, key.start, string.end))


def _is_single_line(json: JsonText, string: Token) -> bool:
    """Whether `string` is one short line, as a label or a command's argument is."""
    is_short = string.end - string.start < _MAX_COMMAND_BYTES
    return is_short and b"\\n" not in mask_escapes(json.get_content(string))


def _number_redacted_keys(json: JsonText, edits: list[Edit]) -> list[Edit]:
    """Number the redacted keys, since duplicate ``[REDACTED]`` keys would be parsed as one."""
    edits, key_count = merge_edits(edits), 0
    for index, edit in enumerate(edits if len(edits) > 1 else ()):
        string = json.find_string_at(edit.start)
        is_in_key = string and edit.start < string.end and json.find_value_start(string) is not None
        if is_in_key and (key_count := key_count + 1) > 1:
            edits[index] = edit._replace(replacement=b"%b %d" % (edit.replacement, key_count))
    return edits


def _unescape_string(escaped: bytes) -> bytes:
    try:
        content: str = orjson.loads(b'"%b"' % escaped)
    except orjson.JSONDecodeError:
        return BACKSLASH_ESCAPES.decode_text(escaped)
    return content.encode()


def _is_json(content: bytes) -> bool:
    try:
        orjson.loads(content)
    except orjson.JSONDecodeError:
        return False
    return True
