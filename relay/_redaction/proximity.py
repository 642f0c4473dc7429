"""Finds a value that looks generated, and closely follows a word for a credential.

This is the fallback for the layouts that no rule knows. The less the value's own shape says, the
more the text between the word and the value must.
"""

import re
from collections.abc import Iterator

from relay._redaction import values
from relay._redaction.edits import Edit
from relay._redaction.labels import NameClassifier
from relay._redaction.names import NameClass, split_words
from relay._redaction.patterns import compile_lazily

_MAX_GAP_BYTES = 100
_MAX_VALUE_BYTES = 200
_SYMBOL = rb"[!#$%&*@^]"
_KEYWORD = rb"(?:pass(?:w(?:or)?d|phrase|code)|_pass|pwd|secret|credential|token|key|login)s?"
_GAP = rb"(?s:.{0,%d})" % _MAX_GAP_BYTES
_PREPOSITION = rb"[ ](?:for|of|to|on|in)"
_PASSWORD_PART = rb"[a-z]\d+%b|[a-z\d]%b[a-z]*\d|\d[a-z]+%b" % ((_SYMBOL,) * 3)
_KEY_START = rb"""(?:[\s"'`*\\]|\\t)*[a-z\d+/-]{16}"""
#: A hit ends inside the value. One pattern is scanned faster than one for each shape.
#: A key must start a line or end an introduction, since a log has ids near such words.
PREFILTER = rb"(?i)%b(?:%b|%b)" % (
    _KEYWORD,
    rb"[^a-z\d_]%b(?:%b|(?:\n|\\n)%b)" % (_GAP, _PASSWORD_PART, _KEY_START),
    rb"(?:,|[ ]\(|%b[ ])%b(?::|[ ]is)[ ]%b" % (_PREPOSITION, _GAP, _KEY_START),
)

_DELIMITERS = rb"""\s"'`\\<>\[\]{}(),;|"""
_match_reversed_start = compile_lazily(rb"[^%b:]*+" % _DELIMITERS).match
_match_value = compile_lazily(
    rb"(?:[\w.-]++=(?!=*+(?:[%b]|\Z)))?(?P<value>[^%b]*[^%b.:?])" % ((_DELIMITERS,) * 3)
).match
_is_key = compile_lazily(rb"(?=\D*+\d)[A-Za-z\d+/_-]{16,}+=*+").fullmatch
# An id is usually hexadecimal, or has a prefix that names its type.
_is_unlike_id = compile_lazily(rb"(?=.*[a-z].*[A-Z].*[a-z])(?![a-z]{2,10}[_-]).{20,}").fullmatch
_has_every_character_class = compile_lazily(
    rb"(?=.*%b)(?=.*\d)(?=.*[A-Z])(?=.*[a-z])[A-Za-z\d][\w!#$%%&*@^+=?~-]{7,63}" % _SYMBOL
).fullmatch
_search_other_syntax = compile_lazily(
    rb"""(?x) %[\dA-F]{2} | &\#?\w+\Z | &\w+=             # A URL or an entity
            | %\d*\$?[sd] | \$[A-Z_]{3} | \$\d[a-z]?\Z    # A format or a variable
            | [=!]= | [*^&]\d\d?\Z | ![$A-Z]{1,3}\d+\Z    # A formula
            | \A[A-Za-z]+\#\d+\Z | \A\w+[*$]\Z            # A ticket or a type
            | @v?\dx?\Z                                   # A version or a scale
            | \$\w+\$                                     # A password's hash
            | @(?=\d*[a-f])[\da-f]{5,8}\Z                 # A Java object
    """
).search
# One other symbol may join two names, as in ``User01@REALM`` or ``Base64#encode``.
_is_joined_names = compile_lazily(rb"[\w+-]++(?:[#$%&*@^][\w+*-]++|!)").fullmatch
_can_precede_value = compile_lazily(
    rb"""(?:\A\W*|(?:[:=/>"'`*\n]|\b(?:is|was|type|enter|use|try))\s*)\Z"""
).search
_find_names = compile_lazily(
    rb"(?i)(?<![\w.-])(?:[a-z]++[ ])?[\w.-]*?(?:%b)(?![\w-])" % _KEYWORD
).finditer
_search_field_name = compile_lazily(rb"""([\w-]++)(?:["'] ?[=:]| ?=)>? *+[(\["'`]*+\Z""").search
_VALUE_WORDS = frozenset(b"value val data default text content string plaintext".split())
_IDENTIFIER_WORDS = frozenset(
    "id ids uuid guid hash hashed digest checksum fingerprint thumbprint sha md commit revision"
    " request trace arn public pub version ref reference serial etag nonce salt kid cursor page"
    " signature integrity".split()
)
# What follows "token for tenant:" is the tenant.
_has_owner_label = compile_lazily(
    rb"%b[ ](?:user|tenant|account|client|customer|org\w*|project|session|subscription|vault"
    rb"|workspace):|[ ]these[ ]" % _PREPOSITION
).search
# The value is on the name's line, or starts the next one.
_is_adjacent = compile_lazily(rb"[^\n]*+\s*+").fullmatch
_is_introduction = compile_lazily(
    rb"""(?x) (?: (?: %b (?:[ ][\w.@'/-]++){1,8}? | [ ]\([^()\n]*+\) ){1,2}
                  (?: : | [ ]is:? ) \s++
                | ,[ ][a-z ]*[ ]is:?[ ]
                | [ ][\w ,;.'-]*[:.][ ]*+\r?\n\s*+ ) ["'`*]*+"""
    % _PREPOSITION
).fullmatch
# "Your token" is the subject of a sentence, unlike "refreshed token" in a log.
_search_definite_name = compile_lazily(
    rb"(?i)(?:\b(?:(?P<personal>this|your|my|our|following)|the) "
    rb"|(?:\A|\n)[\s#*-]*+(?!\w+(?:ed|ing|id) ))(?:\w++ )?[\w.-]++\Z"
).search


def is_ordinary_value(text: bytes, end: int) -> bool:
    """Whether the hit at `end` is in a value that does not look generated."""
    _, value = _read_value(text, end)
    return not (_is_strong_password(value) or _is_random_key(value))


def find_edits(text: bytes, hit_ends: list[int], classify: NameClassifier) -> Iterator[Edit]:
    for start, value in dict.fromkeys(_read_value(text, end) for end in hit_ends):
        context = text[max(start - 2 * _MAX_GAP_BYTES, 0) : start]
        names = (
            name for name in _find_names(context) if len(context) - name.end() <= _MAX_GAP_BYTES
        )
        if any(_is_named_by(value, name, classify(name[0].decode())) for name in names):
            yield Edit(start, start + len(value), is_confirmed=True)


def _is_named_by(value: bytes, name: re.Match[bytes], name_class: NameClass) -> bool:
    gap = name.string[name.end() :]
    if _has_other_label(gap):
        return False
    is_explicit = name_class in (NameClass.KEY, NameClass.PASSWORD)
    if _is_strong_password(value):
        if not (is_explicit or name[0].lower().endswith(b"_pass")):
            # Other text has the remaining symbols more often, and ends a sentence with this one.
            return b"!" in value.rstrip(b"!")
        if _is_joined_names(value) and not values.is_scrambled(value):
            return bool(_can_precede_value(gap)) and not values.has_technical_part(value)
        return True
    if not (name_class and _is_adjacent(gap) and _is_random_key(value)) or _has_owner_label(gap):
        return False
    if is_explicit and b"\n" in gap and _is_unlike_id(value):
        return True
    subject = _is_introduction(gap) and _search_definite_name(name.string, 0, name.end())
    # "Rotate the key in CI." is a commit's subject, and the next commit's hash follows it.
    return bool(subject and (subject["personal"] or not gap.rstrip().endswith(b".")))


def _read_value(text: bytes, end: int) -> tuple[int, bytes]:
    """Return the offset and the text of the value that contains the byte before `end`."""
    prefix = _match_reversed_start(text[max(end - _MAX_VALUE_BYTES, 0) : end][::-1])
    start = end - (prefix.end() if prefix else 0)
    # The letter of an escape, such as ``\n``, is not part of the value.
    start += text[start - 1 : start] == b"\\"
    match = _match_value(text, start, start + _MAX_VALUE_BYTES)
    return (match.start("value"), match["value"]) if match else (end, b"")


def _is_strong_password(value: bytes) -> bool:
    return bool(_has_every_character_class(value)) and not _search_other_syntax(value)


def _is_random_key(value: bytes) -> bool:
    return bool(_is_key(value)) and values.is_random(value)


def _has_other_label(gap: bytes) -> bool:
    """Whether the text before a value says that it is something other than a credential."""
    field = _search_field_name(gap)
    is_other_field = bool(field and field[1].lower() not in _VALUE_WORDS)
    words = split_words(gap.decode(errors="replace"))
    return is_other_field or not _IDENTIFIER_WORDS.isdisjoint(words)
