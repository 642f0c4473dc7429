"""Secrets that are matched by value: those in the environment, and those already redacted."""

import functools
import json
import os
from collections.abc import Callable, Iterator
from urllib.parse import quote

from ahocorasick_rs import BytesAhoCorasick, MatchKind

from relay._redaction import values
from relay._redaction.matcher import Matcher
from relay._redaction.names import NameClass
from relay._redaction.patterns import compile_lazily

_MAX_STORED_SECRETS = 4096
_MAX_SECRET_BYTES = 8192
_ANCHOR_BYTES = 16
# The searcher is several times faster with few literals, and is rebuilt whenever one is added.
_RECENT_COUNT = 32
# If all literals start with or contain one of three bytes, the automaton stops at each such byte
# instead of using the vectorised search. These literals, which are not UTF-8, prevent that.
_PADDING_LITERALS = [bytes([byte]) * _ANCHOR_BYTES for byte in range(0xF8, 0xFC)]
# With more anchors, the automaton is twenty times slower than a `Matcher`, which is slow to
# compile. Compiling an anchor costs as much as searching `_BREAK_EVEN_BYTES` with the automaton.
_MAX_VECTORIZED_ANCHORS = 64 - len(_PADDING_LITERALS)
_BREAK_EVEN_BYTES = 8 << 10
_SCHEME = compile_lazily(rb"\A[A-Za-z]{3,12} (?=\S+\Z)")
_GENERIC_SECRET = compile_lazily(
    rb"(?i)(?:[\W_\d]|passw(?:or)?d|secret|token|api|key|test|dummy|fake|my)*"
)
# A sentence, or the name that a secret is stored under, is long but is not a passphrase.
_is_sentence_or_name = compile_lazily(
    rb"[A-Z][a-z]*(?: [A-Za-z',]+){3,}[.!?]?"
    rb"|(?=.*\b(?:app|config|credentials|database|db|prod|secrets?|service|tls)\b)[a-z/-]+"
).fullmatch


class _LiteralSearcher:
    def __init__(self, encodings: list[bytes]) -> None:
        by_anchor: dict[bytes, list[bytes]] = {}
        for encoding in encodings:
            by_anchor.setdefault(encoding[-_ANCHOR_BYTES:], []).append(encoding)
        self._encodings_by_anchor = by_anchor
        self._anchors = list(by_anchor)
        self._searched_bytes = 0

    @functools.cached_property
    def _automaton(self) -> BytesAhoCorasick:
        # Only this kind of match uses the vectorised search, which is twenty times faster.
        literals = [*self._anchors, *_PADDING_LITERALS]
        return BytesAhoCorasick(literals, matchkind=MatchKind.LeftmostFirst)

    @functools.cached_property
    def _overlapping_automaton(self) -> BytesAhoCorasick:
        return BytesAhoCorasick(self._anchors)

    @functools.cached_property
    def _anchors_by_pattern(self) -> dict[bytes, bytes]:
        return {b"".join(rb"\x%02x" % byte for byte in anchor): anchor for anchor in self._anchors}

    @functools.cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self._anchors_by_pattern, {})

    def find_spans(self, text: bytes) -> Iterator[tuple[int, int]]:
        for anchor, end in self._find_anchors(text) if self._anchors else ():
            for encoding in self._encodings_by_anchor[anchor]:
                if text.endswith(encoding, 0, end):
                    yield end - len(encoding), end

    def _find_anchors(self, text: bytes) -> Iterator[tuple[bytes, int]]:
        """Yield every anchor in `text` and its end offset, including overlapping ones."""
        self._searched_bytes += len(text)
        if _MAX_VECTORIZED_ANCHORS < len(self._anchors) < self._searched_bytes // _BREAK_EVEN_BYTES:
            for end, pattern in self._matcher.scan_text(text):
                yield self._anchors_by_pattern[pattern], end
            return
        for _, match_start, match_end in self._automaton.find_matches_as_indexes(text):
            # The fast search skips each anchor that starts inside one of its matches.
            window = text[match_start : match_end + _ANCHOR_BYTES]
            matches = self._overlapping_automaton.find_matches_as_indexes(window, overlapping=True)
            for index, start, end in matches:
                if match_start + start < match_end:
                    yield self._anchors[index], match_start + end


class KnownSecrets:
    """Stores secrets, and finds their occurrences in any text.

    It is thread-safe without a lock, since each searcher is replaced atomically.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        #: Each encoding of a secret, oldest first, and whether it is also an ordinary word.
        self._redacted_secrets: dict[bytes, bool] = {}
        self._environment_secrets: dict[bytes, None] = {}
        self._environment_snapshot: object = None
        self._added_count = 0
        self._older_searcher = self._recent_searcher = 0, _LiteralSearcher([])

    def add_secret(self, secret: bytes) -> None:
        secret = _SCHEME.sub(b"", secret)
        if (
            secret in self._redacted_secrets
            or not 6 <= len(secret) <= _MAX_SECRET_BYTES
            or _GENERIC_SECRET.fullmatch(secret)
        ):
            return
        is_ordinary = not _is_distinctive(secret)
        if is_ordinary and len(secret) < 8:
            return
        for encoding in _list_encodings(secret):
            self._redacted_secrets[encoding] = is_ordinary
            self._added_count += 1

    def read_environment(self, classify: Callable[[str], NameClass]) -> None:
        """Add the environment's secrets if it has changed, since it is often loaded late."""
        # os.environ decodes every item on every access; its raw dict compares in a microsecond.
        environment = getattr(os.environ, "_data", os.environ)
        if (environment, classify) == self._environment_snapshot:
            return
        variables = environment.copy()
        for name, value in variables.items():
            secret, name_class = os.fsencode(value).strip(), classify(os.fsdecode(name))
            is_secret = values.is_random if name_class is NameClass.AMBIGUOUS else _is_distinctive
            if name_class and len(secret) >= 8 and is_secret(secret):
                self._environment_secrets |= dict.fromkeys(_list_encodings(secret))
                self._added_count += 1
        # Set last, so that no other thread returns before the secrets are added.
        self._environment_snapshot = variables, classify

    def find_occurrences(self, text: bytes) -> Iterator[tuple[int, int, bool]]:
        """Yield each known secret's start and end, and whether it could be an ordinary word."""
        if self._recent_searcher[0] != self._added_count:
            self._rebuild_searchers()
        for _, searcher in (self._older_searcher, self._recent_searcher):
            for start, end in searcher.find_spans(text):
                if end - start >= _ANCHOR_BYTES or _has_word_boundaries(text, start, end):
                    yield start, end, self._redacted_secrets.get(text[start:end], False)

    def _rebuild_searchers(self) -> None:
        added_count, encodings = self._added_count, list(self._redacted_secrets)
        new_count = added_count - self._older_searcher[0]
        if new_count > _RECENT_COUNT // 2 and len(encodings) > _RECENT_COUNT:
            for evicted in encodings[:-_MAX_STORED_SECRETS]:
                self._redacted_secrets.pop(evicted, None)
            self._older_searcher = added_count, _LiteralSearcher(encodings[-_MAX_STORED_SECRETS:])
        recent_encodings = [*self._environment_secrets, *encodings[-_RECENT_COUNT:]]
        self._recent_searcher = added_count, _LiteralSearcher(recent_encodings)


def _is_distinctive(secret: bytes) -> bool:
    """Whether `secret` is distinctive enough to redact everywhere, unlike "development"."""
    is_non_secret = (
        values.is_location(secret)
        or values.is_ordinary_token(secret)
        or _GENERIC_SECRET.fullmatch(secret)
        or _is_sentence_or_name(secret)
    )
    is_phrase = len(secret) >= 16 and not is_non_secret
    return is_phrase or values.is_password_like(secret)


def _list_encodings(secret: bytes) -> list[bytes]:
    """Return the encodings of `secret`: plain, URL-encoded and JSON-escaped."""
    # A backslash at either end is indistinguishable from the escape of an adjacent character.
    text = secret.decode(errors="replace").strip("\\")
    forms = {text, quote(text, safe=""), json.dumps(text)[1:-1]}
    for _ in range(2):  # Escaped once in an event, and twice in JSON embedded in one.
        forms |= {json.dumps(form, ensure_ascii=False)[1:-1] for form in forms}
    # Sorted, since the order decides which are evicted, and a set's depends on PYTHONHASHSEED.
    return sorted(form.encode() for form in forms)


def _has_word_boundaries(text: bytes, start: int, end: int) -> bool:
    preceding = text[max(start - 2, 0) : start]
    return not (
        text[end : end + 1].isalnum() or (preceding[-1:].isalnum() and preceding[0] != ord("\\"))
    )


known_secrets = KnownSecrets()
