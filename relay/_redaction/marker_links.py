"""Records which credentials in a model's response were also in its request, for a replay.

A link has the positions of two markers, and at most a scheme such as ``Bearer``. Nothing in it is
derived from the credential.
"""

import contextlib
import functools
from collections.abc import Iterator
from io import BytesIO
from typing import Any

from relay._atof import encoding
from relay._atof.constants import MARKER_LINKS, REDACTED, VALUE_SCHEMA, Json
from relay._atof.history import HistoryParser
from relay._redaction.markers import extract_secrets, split_scheme
from relay._redaction.patterns import compile_lazily

_MAX_PENDING_BYTES = 64 << 20
_MAX_CACHED_HISTORY_BYTES = 8 << 20
_MAX_LINKED_STRINGS = 256
_is_field_name = compile_lazily(r"[A-Za-z_]{1,64}").fullmatch


class MarkerLinker:
    """Adds links to the events of model calls, which it must be given in order."""

    def __init__(self) -> None:
        #: The original and the redacted start of each open call whose request had a credential.
        self._starts: dict[bytes, tuple[bytes, bytes]] = {}
        self._pending_bytes = 0
        # An agent may use one credential on every turn, with a growing history.
        self._parser = HistoryParser(_MAX_CACHED_HISTORY_BYTES)

    def add_links(self, original: bytes, redacted: bytes) -> bytes:
        """Return the JSON Lines `redacted` with links, given the same events before redaction."""
        if redacted is original and not self._starts:
            return redacted
        lines, has_links = BytesIO(redacted).readlines(), False
        original_lines = lines if redacted is original else BytesIO(original).readlines()
        for index, uuid, is_start in encoding.find_llm_events(original_lines):
            event = original_lines[index], lines[index]
            start = self._pop_start(uuid)
            if event[0] == event[1]:
                continue
            if is_start:
                self._starts[uuid] = event
                self._pending_bytes += len(event[0])
                while self._pending_bytes > _MAX_PENDING_BYTES:
                    self._pop_start(next(iter(self._starts)))
            elif start and (links := _find_links(start, event, self._parser)):
                lines[index] = encoding.add_metadata(lines[index], MARKER_LINKS, links)
                has_links = True
        return b"".join(lines) if has_links else redacted

    def _pop_start(self, uuid: bytes) -> tuple[bytes, bytes] | None:
        if start := self._starts.pop(uuid, None):
            self._pending_bytes -= len(start[0])
        return start


def _find_links(
    start: tuple[bytes, bytes], end: tuple[bytes, bytes], parser: HistoryParser
) -> Json:
    """Map the pointer of each linked string in the response to the sources of its markers."""
    links: Json = {}
    parse = functools.partial(_parse_payload, parser)
    with contextlib.suppress(ValueError, RecursionError):
        response_secrets = list(_iter_secrets(*map(parse, end)))[:_MAX_LINKED_STRINGS]
        remaining = {split_scheme(s)[1] for _, secrets in response_secrets for s in secrets if s}
        sources: dict[str, tuple[str, list[Any]]] = {}
        for pointer, secrets in _iter_secrets(*map(parse, start)) if remaining else ():
            for index, secret in enumerate(secrets):
                scheme, credential = split_scheme(secret or "")
                if credential in remaining:
                    sources[credential] = scheme, [pointer, index, len(secrets)]
                    remaining.remove(credential)
            if not remaining:
                break

        def find_source(secret: str | None) -> list[Any] | None:
            scheme, credential = split_scheme(secret or "")
            source_scheme, source = sources.get(credential, (scheme, None))
            return [*source, scheme] if source and scheme != source_scheme else source

        for pointer, secrets in response_secrets:
            if any(marker_sources := list(map(find_source, secrets))):
                links[pointer] = marker_sources
    return links


def _parse_payload(parser: HistoryParser, line: bytes) -> Any:
    """Return an event's data as a span has it."""
    record = parser.parse_json(line)
    data, schema = record["data"], record["data_schema"] or {}
    return next(iter(data.values())) if schema.get("name") == VALUE_SCHEMA else data


def _iter_secrets(
    original: Any, redacted: Any, pointer: str = ""
) -> Iterator[tuple[str, list[str | None]]]:
    """Yield the pointer of each string that has markers, and the text that each marker replaced."""
    if type(redacted) is not type(original):
        return
    if type(redacted) is str and REDACTED in redacted:
        yield pointer, extract_secrets(redacted, original)
    elif type(redacted) is list and len(redacted) == len(original):
        for index, item in enumerate(redacted):
            if item != original[index]:
                yield from _iter_secrets(original[index], item, f"{pointer}/{index}")
    elif type(redacted) is dict:
        for index, key in enumerate(sorted(redacted)):
            # A nested key may be content, which a sanitizer could not remove from a pointer.
            step = key if not pointer and _is_field_name(key) else f"{index}:{len(redacted)}"
            yield from _iter_secrets(original.get(key), redacted[key], f"{pointer}/{step}")


def resolve_step(container: Any, step: str) -> Any:
    """Return the index or the key that a step of a pointer selects in `container`."""
    if type(container) is list:
        return int(step)
    index, _, key_count = step.partition(":")
    if key_count and int(key_count) != len(container):
        raise KeyError(step)
    return sorted(container)[int(index)] if key_count else step
