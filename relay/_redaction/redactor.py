"""Replaces the characters of each credential, and leaves every other byte unchanged."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson

from relay._atof.text import encode_json
from relay._redaction import base64_text, model_streams, model_tokens
from relay._redaction.chunks import redact_joined_text, redact_split_secrets
from relay._redaction.document import DocumentSearch, is_envelope_field
from relay._redaction.edits import Edit, apply_edits, shift_edits
from relay._redaction.incremental_scanner import IncrementalScanner
from relay._redaction.json_text import JsonText
from relay._redaction.known_secrets import known_secrets
from relay._redaction.marker_links import MarkerLinker
from relay._redaction.matcher import Hit
from relay._redaction.patterns import compile_lazily
from relay._redaction.policy import Policy, Redaction

_is_media = compile_lazily(
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|%PDF|OggS|fLaC|ID3|II\*\0|MM\0\*|\x1a\x45\xdf\xa3|....ftyp",
    re.DOTALL,
).match
_is_printable = compile_lazily(rb"[\s -~]{6,}").fullmatch


class Redactor:
    """Applies a `Redaction`.

    `redact_jsonl` and `redact_value` return the same object if it contains no credentials.
    """

    def __init__(self, redaction: Redaction) -> None:
        self.redaction = redaction
        self._policy = Policy(redaction)
        self._search = DocumentSearch(self._policy)
        self._scanner = IncrementalScanner(self._search.scan_text)
        self._token_redactor = model_tokens.TokenRedactor()
        self._marker_linker = MarkerLinker()

    def redact_new_events(self, jsonl: bytes) -> bytes:
        """Redact the events that are being recorded, and link their markers for a replay."""
        return self._marker_linker.add_links(jsonl, self.redact_jsonl(jsonl))

    def redact_jsonl(self, jsonl: bytes) -> bytes:
        """Return `jsonl` with its credentials redacted. Its lines need not be valid JSON."""
        known_secrets.read_environment(self._policy.classify_name)
        redacted, stream_hits = self._redact_strings(jsonl)
        # Fragments are joined after the secrets of every line are known, but in the original text:
        # redacting one fragment alone would hide the rest of its credential.
        if stream_hits and (joined := self._redact_fragments(jsonl, stream_hits)) is not jsonl:
            redacted, _ = self._redact_strings(joined)
        # Known secrets are searched for second, so that they include those just removed.
        occurrences = sorted(
            (end, (end - start, is_word))
            for start, end, is_word in known_secrets.find_occurrences(redacted)
        )
        redacted = self._edit_lines(redacted, occurrences, self._find_known_secret_edits)
        has_tokens = any(hit[1] in model_tokens.PREFILTERS for hit in stream_hits)
        return self._token_redactor.redact_lines(redacted) if has_tokens else redacted

    def _redact_strings(self, jsonl: bytes) -> tuple[bytes, list[Hit]]:
        """Return `jsonl` with each string redacted, and the hits of its deltas and tokens."""
        hits = self._scanner.scan_lines(jsonl)
        stream_hits = [hit for hit in hits if hit[1] in model_streams.PREFILTERS]
        hits = [hit for hit in hits if hit[1] not in model_streams.PREFILTERS]
        if self._policy.patterns:
            line_ends = [(match.end(), b"") for match in re.finditer(rb"\S\n|\Z", jsonl)]
            hits = sorted(hits + line_ends)
        return self._edit_lines(jsonl, hits, self._find_in_line), stream_hits

    def _find_in_line(self, line: JsonText, hits: list[Hit]) -> list[Edit]:
        text_hits = [hit for hit in hits if hit[1] != base64_text.PREFILTER]
        edits = self._search.find_in_json(line, text_hits)
        if len(text_hits) < len(hits):
            allowed, _ = self._search.find_special_regions(line)
            ends = [end for end, prefilter in hits if prefilter == base64_text.PREFILTER]
            ends = [end for end in ends if end not in allowed]
            edits += base64_text.find_edits(line.raw, ends, self._find_in_text)
        return edits

    def _redact_fragments(self, jsonl: bytes, hits: list[Hit]) -> bytes:
        edits = []
        for start, line, line_hits in _group_by_line(jsonl, hits):
            if model_streams.has_fragments(line, line_hits):
                allowed_names = self._policy.allowed_names
                redacted = model_streams.redact_fragments(line, self._find_in_text, allowed_names)
                edits += [Edit(start, start + len(line), redacted)] * (redacted is not line)
        return apply_edits(jsonl, edits)

    def redact_value(self, value: Any) -> Any:
        """Return the JSON value `value` with its credentials redacted."""
        redacted = self.redact_jsonl(json := encode_json(value))
        return value if redacted is json else orjson.loads(redacted)

    def redact_message(self, text: str) -> str:
        """Return an error message or traceback with its credentials redacted."""
        raw = text.encode(errors="replace")
        return apply_edits(raw, self._find_in_text(raw, is_error=True)).decode(errors="replace")

    def redact_binary(self, data: bytes) -> bytes:
        """Redact the credentials in `data`, before base64 encoding hides them from the search."""
        if _is_media(data):
            return data
        edits = [edit for edit in self._find_in_text(data) if _is_printable(data, *edit[:2])]
        return apply_edits(data, edits)

    def redact_patterns(self, data: bytes) -> bytes:
        """Redact `data` without the known secrets, so that earlier input cannot affect it."""
        return apply_edits(data, self._search.find_in_text(data, is_error=False))

    def redact_chunks(self, chunks: list[bytes]) -> list[bytes]:
        """Redact the credentials that are split across a stream's `chunks`."""
        return redact_split_secrets(chunks, self._find_in_text)

    def redact_deltas(self, deltas: list[bytes]) -> list[bytes]:
        """Redact the one text that `deltas` are the consecutive parts of."""
        return redact_joined_text(deltas, self._find_in_text)

    def _find_in_text(self, text: bytes, *, is_error: bool = False) -> list[Edit]:
        known_secrets.read_environment(self._policy.classify_name)
        edits = self._search.find_in_text(text, is_error=is_error)
        occurrences = known_secrets.find_occurrences(text)
        return edits + [
            Edit(start, end) for start, end, is_word in occurrences if is_error or not is_word
        ]

    def _find_known_secret_edits(
        self, line: JsonText, occurrences: list[tuple[int, tuple[int, bool]]]
    ) -> Iterator[Edit]:
        """Yield edits for known secrets. An ordinary word is removed only from an error."""
        allowed, errors = self._search.find_special_regions(line)
        for end, (size, is_word) in occurrences:
            start = end - size
            string = line.find_string_at(start)
            if (
                string
                and string.start < start
                and end <= string.end - line.is_closed(string)
                and not (line.is_inside_escape(start) or line.is_inside_escape(end))
                and not is_envelope_field(line, string)
                and start not in allowed
                and (start in errors or not is_word)
            ):
                yield Edit(start, end)

    def _edit_lines[T](
        self,
        jsonl: bytes,
        hits: list[tuple[int, T]],
        find_edits: Callable[[JsonText, list[tuple[int, T]]], Iterable[Edit]],
    ) -> bytes:
        """Apply `find_edits` to each line that has `hits`, with offsets relative to the line."""
        edits: list[Edit] = []
        for start, line, line_hits in _group_by_line(jsonl, hits):
            if line_edits := list(find_edits(JsonText(line), line_hits)):
                self._token_redactor.add_edited_line(line, max(line_edits).start)
                edits += shift_edits(line_edits, start)
        return apply_edits(jsonl, edits) if edits else jsonl


def _group_by_line[T](
    jsonl: bytes, hits: list[tuple[int, T]]
) -> Iterator[tuple[int, bytes, list[tuple[int, T]]]]:
    """Yield the offset and text of each line that has `hits`, and its hits relative to it."""
    index = 0
    while index < len(hits):
        start = jsonl.rfind(b"\n", 0, max(hits[index][0] - 1, 0)) + 1
        end = jsonl.find(b"\n", start) + 1 or len(jsonl)
        line_hits = []
        while index < len(hits) and hits[index][0] <= end:
            line_hits.append((hits[index][0] - start, hits[index][1]))
            index += 1
        yield start, jsonl[start:end], line_hits


@functools.cache
def get_default_redactor() -> Redactor:
    return Redactor(Redaction())


#: What `relay.configure` last chose, if it has been asked. None stands for no redaction.
redactor_override: list[Redactor | None] = []


def get_configured_redactor() -> Redactor | None:
    """The redactor for whatever leaves the program other than as an event."""
    return redactor_override[0] if redactor_override else get_default_redactor()
