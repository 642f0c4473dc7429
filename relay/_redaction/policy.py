"""The user's redaction options: additional names and patterns, and exemptions."""

import re
from collections.abc import Iterable, Iterator

import attrs

from relay._redaction.edits import Edit
from relay._redaction.names import NameClass, classify_name, normalize_name
from relay._redaction.patterns import compile_lazily

_EMAIL = compile_lazily(r"(?<![\w.+-])[\w.+-]{1,64}+@(?:[\w-]{1,63}+\.){1,8}[A-Za-z]{2,24}\b")
_CARD = compile_lazily(r"(?<![\w.-])[2-6](?:[ -]?\d){12,18}(?![\w-]|\.\d)")


def _convert_strings(values: Iterable[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)


def _compile_patterns(values: Iterable[str | re.Pattern[str]]) -> tuple[re.Pattern[str], ...]:
    return tuple(map(re.compile, [values] if isinstance(values, str | re.Pattern) else values))


@attrs.frozen(kw_only=True)
class Redaction:
    """What to redact in addition to the credentials that Relay detects, and what to exempt.

    Pass it to `relay.configure` as ``redact``. Each redacted value becomes ``[REDACTED]``.

    Args:
        names: Additional field names whose values are removed. Case and separators do not matter.
        patterns: Regular expressions whose matches are removed from every string.
        allow: Field names whose values are never redacted. Case and separators do not matter.
        emails: Whether to remove email addresses.
        cards: Whether to remove payment card numbers that pass the Luhn check.
    """

    names: tuple[str, ...] = attrs.field(default=(), converter=_convert_strings)
    patterns: tuple[re.Pattern[str], ...] = attrs.field(default=(), converter=_compile_patterns)
    allow: tuple[str, ...] = attrs.field(default=(), converter=_convert_strings)
    emails: bool = False
    cards: bool = False


class Policy:
    """Applies the options of a `Redaction` to field names and strings."""

    def __init__(self, redaction: Redaction) -> None:
        self.custom_names = frozenset(map(normalize_name, redaction.names))
        self.allowed_names = frozenset(map(normalize_name, redaction.allow))
        #: If there are any, every string must be searched: the matcher has no prefilter for them.
        self.patterns = (
            *redaction.patterns,
            *[_EMAIL] * redaction.emails,
            *[_CARD] * redaction.cards,
        )

    def classify_name(self, name: str) -> NameClass:
        """Classify the field `name`, taking the custom and allowed names into account."""
        if self.allowed_names and normalize_name(name) in self.allowed_names:
            return NameClass.NONE
        is_custom = self.custom_names and normalize_name(name) in self.custom_names
        return NameClass.PASSWORD if is_custom else classify_name(name)

    def build_prefilters(self) -> list[bytes]:
        """Return prefilters that match the custom and allowed names with any case or separators."""
        return [
            b"(?i)" + rb"[\W_]*".join(map(_build_letter_pattern, name))
            for name in self.custom_names | self.allowed_names
            if name
        ]

    def find_pattern_matches(self, content: bytes) -> Iterator[Edit]:
        """Yield an edit for each match of `patterns` in `content`, which is UTF-8."""
        if not self.patterns:
            return
        text = content.decode(errors="surrogateescape")
        for pattern in self.patterns:
            char_offset = byte_offset = 0
            for match in pattern.finditer(text):
                if match[0] and (pattern is not _CARD or _is_luhn_valid(match[0])):
                    start = byte_offset + _count_bytes(text[char_offset : match.start()])
                    char_offset, byte_offset = match.end(), start + _count_bytes(match[0])
                    yield Edit(start, byte_offset)


def _build_letter_pattern(letter: str) -> bytes:
    return letter.encode() if letter.isascii() else rb"(?:[\x80-\xff]+|\\+u\w+)"


def _count_bytes(text: str) -> int:
    return len(text.encode(errors="surrogateescape"))


def _is_luhn_valid(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0
