"""Labels: the column headers, selectors and captions that identify a credential in a structure."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from relay._redaction import values
from relay._redaction.edits import Edit
from relay._redaction.names import (
    KEY_QUALIFIERS,
    PIN,
    SERVICES,
    NameClass,
    is_attribute_qualifier,
    is_explicit_name,
    split_words,
)
from relay._redaction.patterns import compile_lazily

type NameClassifier = Callable[[str], NameClass]

#: Matches the end of a label. It is stricter than `names.KEYWORD`, to limit the matcher's hits.
LABEL = (
    rb"(?:(?:pass[ _-]?(?:w(?:or)?d|phrase|code)|secret|credential|(?:%b)[ _-]?key|(?-i:_KEY))s?"
    rb"|token|(?:api|access|auth|refresh)[ _-]?tokens|pwd|[_,-]pass|,pw|(?-i:[ _]PAT)|%b)"
    rb"(?:[ _]?(?:value|plain|prod|dev|old|new|hash)|[ ]?\#?\d)?"
    rb"(?:[ ][(\[][\w /-]+[)\]]|\((?:hashed|encrypted|plain)\))?"
    % (f"{KEY_QUALIFIERS}|{SERVICES}".encode(), PIN)
)
#: Matches a label at the end of a line: a table's last column, or a name above its value.
LINE_END_PREFILTER = (
    rb"""(?i)%b(?: is)?[\\"'\]*>`:={| ]*(?:[+-] *|<<-?\w+|= \()?"""
    rb"""(?: #(?:[^\n\\]|\\+["'])*)?(?:[\r\n]|\\+[rn])""" % LABEL
)

_MAX_DESCRIPTION_BYTES = 200
_WIDGET_WORDS = frozenset("input field textbox text box txt entry element required".split())
_match_qualified_name = compile_lazily(
    rb"(?is)(?P<name>.*?)(?: ?[(\[](?P<qualifier>[\w /-]+)[)\]]| #\d|\*)?"
).fullmatch
_is_value_qualifier = compile_lazily(
    rb"(?i)prod\w*|dev\w*|staging|test|(?:plain|clear)[\w -]*|new|old|current|temp\w*|initial"
).fullmatch
_has_password_type = compile_lazily(rb"""(?i)type\W{1,4}password""").search
_ACTION_WORDS = frozenset(
    "forgot show hide toggle remember has is use no invalid missing generate of for per".split()
)
is_type_or_mask = compile_lazily(
    rb"(?i)(?:var)?char.*|text|bool(?:ean)?|int(?:eger)?|byte[as]?|blob|object|nan|\W?(?:null|hidden"
    rb"|masked|empty|sensitive)\W?|pass(?:word)?|secret|token"
    rb"|[a-z]+2?\(\d+(?:, ?\d+)?\)"
).fullmatch


class Label(NamedTuple):
    name: str
    name_class: NameClass
    #: Whether the value may be something else, as under "Password (hashed)".
    is_ambiguous: bool = False
    #: The column names of its table, if it is in a table's header.
    header: bytes = b""

    def redact_value(self, value: bytes, start: int, is_certain: bool = False) -> Iterator[Edit]:
        """Yield an edit if `value`, which is at offset `start`, is a credential.

        `is_certain` means that the layout cannot be prose or code. Then a password may be a word.
        """
        if values.is_placeholder(value) or values.is_setting(value):
            return
        if values.is_resource_name(self.name, value):
            return
        if self.name_class is NameClass.PIN:
            is_secret = values.is_pin(self.name, value, self.header, can_be_address=not self.header)
        elif self.name_class is NameClass.AMBIGUOUS:
            is_secret = values.is_random(value, 16)
        elif values.is_password_like(value) and not is_type_or_mask(value):
            is_secret = True
        else:
            is_password = is_certain and self.name_class is NameClass.PASSWORD and len(value) >= 4
            is_secret = (
                is_password
                and not self.is_ambiguous
                and is_explicit_name(self.name)
                and not (is_type_or_mask(value) or values.is_message(value))
                and not (values.is_ordinary_token(value) or values.is_location(value))
            )
        if is_secret:
            # A misread layout yields an ordinary word, such as the value of the adjacent column.
            is_conclusive = (
                is_certain and is_explicit_name(self.name) and values.is_password_like(value)
            )
            is_confirmed = values.is_confirmed(value, is_conclusive=is_conclusive)
            yield Edit(start, start + len(value), is_confirmed=is_confirmed)


def read_label(name: bytes, classify: NameClassifier) -> Label | None:
    """Return the label for `name`, if it is a credential name."""
    match = _match_qualified_name(name[:100])
    assert match is not None
    decoded_name, qualifier = match["name"].decode(errors="replace"), match["qualifier"]
    if qualifier and is_attribute_qualifier(qualifier.decode()):
        return None
    name_class = NameClass.PASSWORD if name in (b"pass", b"pw") else classify(decoded_name)
    is_ambiguous = bool(qualifier and not _is_value_qualifier(qualifier))
    return Label(decoded_name, name_class, is_ambiguous) if name_class else None


def read_description(description: bytes, classify: NameClassifier) -> Label | None:
    """Return the label for a selector or a caption, such as ``#password`` or "API key box"."""
    if len(description) > _MAX_DESCRIPTION_BYTES:
        return None
    if _has_password_type(description):
        return Label("password", NameClass.PASSWORD)
    words = split_words(description.decode(errors="replace"))
    while words and words[-1] in _WIDGET_WORDS:
        words.pop()
    if _ACTION_WORDS.intersection(words[-3:]):
        return None
    name = " ".join(words[-3:]).encode()
    return read_label(description, classify) or read_label(name, classify)
