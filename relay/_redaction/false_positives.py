"""Discards the matcher's hits that a cheap check shows to be false positives.

Applying the rules near one hit costs as much as scanning 200 KB, and most hits in real text are
names such as ``validate_password`` or values such as ``ReadOnlyPasswordHashField``. Each check here
tests only a condition that every rule with that prefilter requires, however the text is escaped.
"""

import functools
import re
from collections.abc import Callable

from relay._redaction import (
    base64_text,
    commands,
    fields,
    labels,
    passphrases,
    prefilters,
    proximity,
    records,
    tables,
)
from relay._redaction.key_formats import KEY_FORMATS
from relay._redaction.names import NameClass, classify_name
from relay._redaction.patterns import compile_lazily
from relay._redaction.values import has_stray_capital, is_ordinary_token, is_random, is_scrambled

# Enough bytes for a name, a type annotation and the start of a value.
_NAME_DISTANCE = 200
_MAX_VALUE_BYTES = 200
_MAX_GAP_BYTES = 900
_MAX_KEY_PREFIX_BYTES = 40
# These end with a letter or digit, but a key may follow them: an escape, a color code, a
# percent-encoded byte, and the path of Telegram's API.
_search_word_separator = compile_lazily(rb"(?:\\\w{1,5}|\[[\d;:?]*\w|%\w\w?|/bot)\Z").search
_ESCAPE = compile_lazily(rb"\\\\*+(?:u[0-9a-fA-F]{4}|x[01][0-9a-f]|[nrtbf])")
_NAME_BYTES_TABLE = re.sub(rb"[^\w.-]", b" ", bytes(range(256)))
_search_keyword = compile_lazily(
    rb"pass|secret|credential|cookie|auth|key|token|pw|pat|sig|pin"
).search
_match_random_value = compile_lazily(rb"(?:[\w+/~.:-]|\\+/)+").match
_match_value_suffix = compile_lazily(rb"""(?:[^\s"'\\]|\\++[^nrt"'\s])*+""").match
_has_digit_or_symbol = compile_lazily(rb"[\d!#$%&*?@^~]").search
_search_code_syntax = compile_lazily(rb" = |\) -> |\A *+(?:from [\w.]++ )?import \w").search
_match_word_with_logprob = compile_lazily(rb'\w{0,40}+\\*+", ?\\*+"(?:logprob|bytes)\\*+"').match
_match_string_end = compile_lazily(rb'(?: |\\++n)*+\\*+", ?\\*+"\w++\\*+":').match
_search_label = compile_lazily(b"(?i)" + labels.LABEL).search
_LINE_END = rb""" *+(?:[\r\n"']|\\++[rn"']|\Z)"""
_match_value_below = compile_lazily(
    rb"""(?i)(?:[\s`"'<-]|\\+[nrt"]|```\w+|#(?:[^\n\\]++|\\++[^rn])*+)*?(?:---|%b"""
    rb"|(?:type|description|default|value|sensitive) *[:=>]|\d{4,12}+%b)"
    % (prefilters.SUSPECT_VALUE, _LINE_END)
).match
_match_words_below = compile_lazily(rb"(?:\s|\\++[nrt])*+[a-z]++(?: [a-z]++)*+" + _LINE_END).match
# A colon at the end of a line that has been reversed, unless it is in a trailing comment.
_match_reversed_colon = compile_lazily(
    rb"""(?:[\r\n]|[rn]\\++)[ *]*+:(?:[^\n#\\"']++|["']\\*+)*+(?!#++ )"""
).match
# A block scalar's indicator or a table's last cell, in a line that has been reversed.
_match_reversed_line_end = compile_lazily(
    rb"""(?:[\r\n]|[rn]\\+)(?:(?:[^\n\\#"]++|"\\*+)*+#++ )? *+"""
    rb"""(?:[+-]?[|>]|(?:["']\\*|[*`]+)?(?:[\w()\[\]/#-]| (?! )){1,60}?"""
    rb"""(?:["']\\*|[*`]+)?(?:[,;\t]|t\\| ?[|\x82\x83]|  +(?!n\\)\w))"""
).match
_match_reversed_list_items = compile_lazily(
    rb"""(?P<value>\w++)["']\\*+ ?,["']\\*+\w++["']\\*+(?:\s|n\\++)*+[\[,]"""
).match
_match_reversed_tag = compile_lazily(rb"(?P<value>\w++):[a-z\d.-]++[ /]").match
_match_reversed_login = compile_lazily(rb"""[^@]++@[^\s"':]*+:""").match
_match_reversed_padded_label = compile_lazily(rb"\w \w++  ++\w(?!\\)").match

_match_reversed_word = compile_lazily(rb"(?:\w,|[^a-z])?([a-z]++)").match
_match_bare_value = compile_lazily(rb"""[^\s"'\\<]*+""").match
_match_reversed_value = compile_lazily(rb"""[^\s"'\\=>]*+""").match
_match_letters = compile_lazily(rb"[A-Za-z]*+").match

_is_random_cached = functools.lru_cache(4096)(is_random)


def _has_no_name(text: bytes, end: int) -> bool:
    """Whether there is no credential name in the `_NAME_DISTANCE` bytes before `end`."""
    preceding = text[max(end - _NAME_DISTANCE, 0) : end]
    words = preceding.translate(_NAME_BYTES_TABLE) + b" "
    lowercase, word_end = words.lower(), 0
    while keyword := _search_keyword(lowercase, word_end):
        word_start = words.rfind(b" ", 0, keyword.start()) + 1
        word_end = words.find(b" ", keyword.end())
        if classify_name(words[word_start:word_end].decode()):
            return False
        # A backslash may begin an escape, as in ``\tpwd``, or not, as in ``App\token``.
        escape = _ESCAPE.match(preceding, word_start - 1)
        if escape and classify_name(words[escape.end() : word_end].decode()):
            return False
    # "API key" is the only name with a space that the rules match.
    return b"api" not in lowercase or not (
        b"api key" in lowercase
        or b"api key" in _ESCAPE.sub(b" ", preceding).translate(_NAME_BYTES_TABLE).lower()
    )


def _is_false_random_value(text: bytes, end: int) -> bool:
    """Check a hit of `prefilters.RANDOM_VALUE`, which ends at a fixed offset into the value."""
    start = end - prefilters.RANDOM_VALUE_BYTES
    value = _match_random_value(text, start, start + _MAX_VALUE_BYTES)
    is_random_value = value and _is_random_cached(value[0].replace(b"\\", b""))
    return not is_random_value or _has_no_name(text, start)


def _is_false_named_value(text: bytes, end: int) -> bool:
    """Check a hit of `prefilters.NAMED_VALUE`, which ends at a digit, symbol or 16th letter."""
    start = end - prefilters.RANDOM_VALUE_BYTES
    suffix = _match_value_suffix(text, start, start + _MAX_VALUE_BYTES) if start >= 0 else None
    if (
        suffix
        and suffix.end() >= end
        and not (_has_digit_or_symbol(suffix[0]) or _is_random_cached(suffix[0]))
    ):
        return True
    preceding = text[max(end - _NAME_DISTANCE, 0) : end][::-1]
    # A package's architecture or an image's tag, as in ``libsecret:amd64``.
    if tag := _match_reversed_tag(preceding):
        value = _match_value_suffix(text, end - tag.end("value"), end + _MAX_VALUE_BYTES)
        if value and is_ordinary_token(value[0]):
            return True
    # Two items of a list are a name and its value only if the value is random.
    if item := _match_reversed_list_items(preceding):
        value = _match_value_suffix(text, end - item.end("value"), end + _MAX_VALUE_BYTES)
        if value and not _is_random_cached(value[0].replace(b"\\", b"")):
            return True
    return _has_no_name(text, end)


def _is_false_scrambled_value(text: bytes, end: int) -> bool:
    """Check a hit of `prefilters.SCRAMBLED_VALUE`, which ``password=getURL()`` also has."""
    prefix = _match_reversed_value(text[max(end - _NAME_DISTANCE, 0) : end][::-1])
    start = end - (prefix.end() if prefix else 0)
    if has_stray_capital(text, start, end - 1):  # The value has an earlier hit.
        return True
    value = _match_bare_value(text, start, start + _MAX_VALUE_BYTES)
    return not (value and is_scrambled(value[0])) or _has_no_name(text, end)


def _is_false_field_name(text: bytes, end: int) -> bool:
    """Check a hit of `fields.NAME_PREFILTER`, which ends just after the candidate name."""
    segments = text[max(end - 2 * _NAME_DISTANCE, 0) : end - 1].rsplit(b'"', 2)
    if len(segments) < 3:  # The string is too long for a name, unless the text starts inside it.
        return end > 2 * _NAME_DISTANCE
    if b"\\" in (name := segments[1].rstrip(b"\\")):
        return b"\\n" in name
    decoded_name = name.decode(errors="replace")
    return (
        classify_name(decoded_name)
        is classify_name(decoded_name.rpartition("/")[2])
        is NameClass.NONE
    )


def _is_description(text: bytes, end: int) -> bool:
    """Check a hit of `prefilters.STATED_WORD`, as in "the password is required"."""
    word = _match_letters(text, end - 3, end + _MAX_VALUE_BYTES)
    return bool(word and passphrases.is_grammatical_word(word[0]))


def _is_type_or_variable(text: bytes, end: int) -> bool:
    """Check a hit of `prefilters.SETTING_WORD`, as in ``password: string``."""
    word = _match_reversed_word(text[max(end - _NAME_DISTANCE, 0) : end][::-1])
    return not (word and passphrases.is_password_word(word[1][::-1]))


def _is_word_token(text: bytes, end: int) -> bool:
    """Check a hit of `fields.TOKEN_PREFILTER`, which ends six bytes into the value."""
    return bool(_match_word_with_logprob(text, end))


def _is_in_expression(text: bytes, end: int) -> bool:
    """Whether the line up to `end` is code, and so not a table's row."""
    if text.startswith(b"| None", end - 1):  # A type annotation.
        return True
    line = text[max(end - _NAME_DISTANCE, 0) : end].rpartition(b"\n")[2].rpartition(b"\\n")[2]
    line = line.rpartition(b'"')[2].rpartition(b"'")[2]  # A string literal may hold a table.
    return bool(_search_code_syntax(line)) or line.count(b"(") > line.count(b")")


def _has_no_padding(text: bytes, end: int) -> bool:
    """Whether the label before `end` does not follow another column's header and a gap."""
    is_padded = _match_reversed_padded_label(text[max(end - _NAME_DISTANCE, 0) : end][::-1])
    return not is_padded or _is_in_expression(text, end)


def _is_false_line_end(text: bytes, end: int) -> bool:
    """Check a hit of `labels.LINE_END_PREFILTER`, which ends after the line break."""
    if _match_string_end(text, end):  # As in a log probability's ``"token": "\n"``.
        return True
    if _match_value_below(text, end, end + _MAX_GAP_BYTES):
        return False
    preceding = text[max(end - _NAME_DISTANCE, 0) : end][::-1]
    if _match_reversed_colon(preceding):  # The line is not a table's header.
        return not _match_words_below(text, end, end + _MAX_GAP_BYTES)
    if _match_reversed_line_end(preceding):
        line_end = end - 1 - text.endswith((b"\\n", b"\\r"), 0, end)
        if not _is_in_expression(text, line_end):
            return False
    return tables.has_no_matching_row(text, end)


def _has_no_login(text: bytes, end: int) -> bool:
    """Check a hit of `prefilters.HOST_AND_PATH`, which ``name@version/file`` also has."""
    return not _match_reversed_login(text[max(end - _MAX_GAP_BYTES, 0) : end][::-1])


def _is_false_form_fill(text: bytes, end: int) -> bool:
    context = text[max(end - _NAME_DISTANCE, 0) : end + _NAME_DISTANCE]
    # Every label has a keyword, which is fifty times faster to search for.
    return not (_search_keyword(context.lower()) and _search_label(context))


def _is_inside_word(prefilter: bytes, text: bytes, end: int) -> bool:
    """Check a hit of a key format's `prefilter`, which base64 text often has by chance."""
    key = re.compile(rb"(?:%b)\Z" % prefilter).search(text, end - _MAX_KEY_PREFIX_BYTES, end)
    if not key or not text[key.start() - 1 : key.start()].isalnum():
        return False
    return not _search_word_separator(text, key.start() - _MAX_KEY_PREFIX_BYTES, key.start())


#: Checks by prefilter. Each takes the text and the hit's end offset, and returns True to discard
#: the hit.
FALSE_POSITIVE_CHECKS: dict[bytes, Callable[[bytes, int], bool]] = {
    **{
        prefilter: functools.partial(_is_inside_word, prefilter)
        for prefilter in map(prefilters.build_key_prefilter, KEY_FORMATS)
    },
    prefilters.RANDOM_VALUE: _is_false_random_value,
    prefilters.NAMED_VALUE: _is_false_named_value,
    prefilters.SCRAMBLED_VALUE: _is_false_scrambled_value,
    prefilters.STATED_WORD: _is_description,
    prefilters.SETTING_WORD: _is_type_or_variable,
    fields.NAME_PREFILTER: _is_false_field_name,
    fields.TOKEN_PREFILTER: _is_word_token,
    base64_text.PREFILTER: base64_text.is_binary,
    prefilters.VARIABLE: _has_no_name,
    prefilters.HOST_AND_PATH: _has_no_login,
    prefilters.FORM_FILL: _is_false_form_fill,
    **dict.fromkeys(commands.PROGRAM_PREFILTERS, commands.has_no_password_option),
    tables.CELL_PREFILTER: _is_in_expression,
    tables.PADDED_CELL_PREFILTER: _has_no_padding,
    tables.HEADER_PREFILTER: tables.has_no_matching_row,
    labels.LINE_END_PREFILTER: _is_false_line_end,
    **dict.fromkeys(records.ATTRIBUTE_PREFILTERS, records.has_no_value),
    proximity.PREFILTER: proximity.is_ordinary_value,
    records.LABEL_PREFILTER: records.is_false_label,
}
