"""Checks of a named value in code or in a settings file."""

import re

from relay._redaction import passphrases, values
from relay._redaction.labels import is_type_or_mask
from relay._redaction.names import NameClass, classify_name, is_explicit_name
from relay._redaction.patterns import compile_lazily
from relay._redaction.rule import Candidate
from relay._redaction.validators.tokens import is_random_value
from relay._redaction.values import is_password_like, is_random

_match_expression = compile_lazily(
    rb"[!&*(\[{+-]*[A-Za-z_$][\w$]*(?:(?:\??\.|::|->)[A-Za-z_$][\w$]*)+(?:\W.*)?"
    rb"|[!&*]*[A-Za-z_$][\w$]{2,}[(\[<].*|[(\[{/].*[(\[{)\]}|].*"
).fullmatch
_is_dotted_password = compile_lazily(rb"[A-Z][a-z]++\.[A-Za-z]++\d{2,}").fullmatch
_is_caption = compile_lazily(
    rb"[A-Z][a-z]+(?: [A-Za-z]+){1,2}|(?:The|An?|[A-Z][a-z]+ed) .*"
).fullmatch
# The name of a message, a caption or an action that concerns a password.
_is_message_name = compile_lazily(
    rb"(?:err(?:ors?)?|msg|messages?|labels?|hint|action|wrong|bad|weak|(?<!ex)change|reset)"
    rb"(?:[._-]|pass)"
).search
_has_passphrase_name = compile_lazily(rb"pass|secret").search
_is_dotted_key = compile_lazily(rb"[\w.-]*[A-Za-z0-9]{16}[\w.-]*").fullmatch
is_identifier = compile_lazily(
    rb"[a-z_$][a-z0-9]*(?:_[a-z0-9]+)+|_\w+|\w+\$\d+|[A-Z0-9]+(?:_[A-Z0-9]+)+"
    rb"|(?:[A-Za-z]++\d*+){1,3}(?<=\d)(?:[A-Z][a-z]{2,}+\d*+)+|[A-Za-z]+(?:[A-Z][a-z]{2,}\d*)"
).fullmatch
_is_non_secret_setting = compile_lazily(
    rb"[A-Z_]+|\d{1,3}|(?i:yes|no|on|off)|[a-z_][\w.]*\.[A-Za-z_]+"
    rb"|[A-Za-z_.]+\.[a-z_]+|[A-Za-z_][\w.]{2,}[(\[].*"
    rb"|(?i:[a-z_]*(?:passw(?:or)?d|secret|token|key))"
).fullmatch
_is_lowercase_word = compile_lazily(rb"[a-z][a-z\d-]{5,}").fullmatch
_has_several_digits = compile_lazily(
    rb"[A-Za-z]*+\d[A-Za-z]*+\d[A-Za-z\d]*+|[a-z]++(?:_[a-z]++)*+_?\d{2,}"
).fullmatch
# Code that has such a symbol starts with a word, as ``process.env.DSN!`` does.
_is_unlike_code = compile_lazily(rb"(?![A-Z]?[a-z_]{2,}+\W).*[!#%@^~]").match
_has_type_suffix = compile_lazily(
    rb"(?:Str(?:ing)?|Text(?:Box)?|Value|Config|Hash|Field|Type|Input)\d*\Z"
).search
_is_long_number = compile_lazily(rb"\d{6,}").fullmatch
_has_year = compile_lazily(rb"(?:19|20)\d\d").search


def is_expression(value: bytes) -> bool:
    """Whether `value` is code, as ``Encoding.UTF16`` is and ``Summer.rain2024`` is not."""
    is_password = _is_dotted_password(value) and not values.has_technical_part(value)
    return bool(_match_expression(value)) and not is_password


def is_secret_literal(candidate: Candidate) -> bool:
    """Check a literal in code or prose, where most values with a credential name are not secret."""
    if candidate.name == b"pass":  # A test's result is in upper case.
        return is_password_like(candidate.value)
    if candidate.name_class is NameClass.AMBIGUOUS:
        return is_random(candidate.value, 16)
    if candidate.is_in_error:
        return not values.is_setting(candidate.value)
    if candidate.name_class is NameClass.PASSWORD:
        is_numeric = bool(_is_long_number(candidate.value)) and is_explicit_name(
            candidate.name.decode()
        )
        return is_numeric or is_password_like(candidate.value)
    return is_random(candidate.value) or values.is_scrambled(candidate.value)


def is_secret_setting(candidate: Candidate) -> bool:
    """Check a value in a configuration file, where a credential name is nearly sufficient."""
    value = candidate.value
    if candidate.name_class is NameClass.AMBIGUOUS:
        if candidate.name.endswith(b"_AUTH"):  # The value may name a mechanism, such as CRAM-MD5.
            return values.is_unambiguous_password(value)
        return is_password_like(value) if candidate.name.endswith(b"PASS") else is_random(value, 16)
    is_non_secret = values.is_location(value) or values.is_setting(value)
    return not (is_non_secret or _is_non_secret_setting(value)) or is_random(value, 16)


def is_secret_quoted(candidate: Candidate) -> bool:
    value = candidate.value
    is_template = values.has_template(value) and not values.is_random_with_symbols(value)
    return is_secret_literal(candidate) and (candidate.is_in_error or not is_template)


def is_secret_unquoted(candidate: Candidate) -> bool:
    value = candidate.value
    if is_expression(value):
        return bool(_is_dotted_key(value)) and is_random_identifier(value)
    if is_identifier(value) and not _is_unlike_variable(candidate):
        return is_random_identifier(value)
    return is_secret_literal(candidate._replace(is_in_error=False))


def is_secret_assignment(candidate: Candidate) -> bool:
    """Check an assignment that fills a line, which may be code or configuration."""
    value, name = candidate.value, candidate.name
    is_password = candidate.name_class is NameClass.PASSWORD
    if is_password and name.isupper() and b"_" in name and _is_lowercase_word(value):
        return is_secret_setting(candidate)
    if is_secret_unquoted(candidate):
        return True
    if is_expression(value):
        return _is_unlike_code(value) is not None and values.is_scrambled(value)
    # A type, as in ``password: Utf8String``, is the only name that a capital starts here.
    is_capitalized = value[:1].isupper() and not (
        value.isupper() or values.has_technical_part(value) or _has_type_suffix(value)
    )
    has_number = (is_capitalized or _has_year(value)) and not values.has_technical_term(value)
    return bool(is_password and has_number and is_secret_literal(candidate))


def _is_unlike_variable(candidate: Candidate) -> bool:
    """Whether a value that could be an identifier is scrambled, or has too many digits."""
    value = candidate.value
    is_numbered = candidate.name_class is NameClass.PASSWORD and _has_several_digits(value)
    return values.is_scrambled(value) or bool(is_numbered and not values.has_technical_part(value))


def is_secret_argument(candidate: Candidate) -> bool:
    if is_identifier(candidate.value) and not _is_unlike_variable(candidate):
        return is_random_identifier(candidate.value)
    if candidate.name_class is NameClass.PASSWORD:
        return is_password_like(candidate.value) or bool(_is_long_number(candidate.value))
    return is_random_value(candidate)


def is_secret_url_parameter(candidate: Candidate) -> bool:
    if candidate.name_class is NameClass.AMBIGUOUS:
        return is_random(candidate.value, 8)
    return is_secret_setting(candidate)


def is_login_password(candidate: Candidate) -> bool:
    """Accept a word, but not a type or a variable's name."""
    value = candidate.value
    return is_secret_setting(candidate) and not (
        is_type_or_mask(value) or values.has_credential_word(value)
    )


def is_setting_word(candidate: Candidate) -> bool:
    """Accept a word that can only be a password, and not its translation in a message catalog."""
    value = candidate.value
    return (
        (candidate.name_class is not NameClass.AMBIGUOUS or candidate.name == b"psk")
        and passphrases.is_password_word(value)
        and not (is_type_or_mask(value) or classify_name(value.decode()))
        and not _is_message_name(candidate.name.lower())
    )


def is_login_argument(candidate: Candidate) -> bool:
    return is_password_like(candidate.value) or passphrases.is_passphrase(candidate.value)


def is_unquoted_passphrase(candidate: Candidate) -> bool:
    value = candidate.value
    if b" " in value:
        return is_quoted_passphrase(candidate) and passphrases.is_passphrase(value)
    is_description = values.has_credential_word(value) or values.is_message(
        value.replace(b"-", b" ")
    )
    return candidate.name_class is NameClass.PASSWORD and not is_description


def is_quoted_passphrase(candidate: Candidate) -> bool:
    """Accept ordinary words, but not a caption or its translation, which starts with a capital."""
    value, name = candidate.value, candidate.name.lower()
    if candidate.name_class is NameClass.AMBIGUOUS or not _has_passphrase_name(name):
        return False
    is_password = name.endswith((b"password", b"passwd", b"phrase")) and not _is_message_name(name)
    if b" " not in value:
        return is_password and value.islower() and is_setting_word(candidate)
    # After a colon, the value is as often a translation.
    is_assigned = is_password and b"=" in candidate.prefix.replace(b"=>", b"")
    can_be_sentence = (
        (is_password and value[:1].islower())
        or (is_assigned and value.istitle())
        or ((is_assigned or name.endswith(b"phrase")) and not _is_caption(value))
    )
    return passphrases.is_passphrase(value, can_be_sentence=can_be_sentence)


def is_distinctive_passphrase(candidate: Candidate) -> bool:
    """Whether the value cannot be a form field's message, as it can in ``password: "..."``."""
    is_assigned = b"=" in candidate.prefix.replace(b"=>", b"") or candidate.prefix.startswith(b"--")
    return (
        is_assigned
        or b"phrase" in candidate.name.lower()
        or passphrases.is_passphrase(candidate.value)
    )


def is_secret_option(candidate: Candidate) -> bool:
    """Check an option like a literal, even in an error, which may quote a command's help."""
    return is_secret_literal(candidate._replace(is_in_error=False))


def is_random_identifier(value: bytes) -> bool:
    """Whether `value` looks random, and is not a name in code like ``Ed25519PrivateKey``."""
    is_name = re.search(rb"(?:Key|Secret|Token|Credentials?)\Z|\A(?![\w.-]*[^\W_]{16})", value)
    return not is_name and is_random(value, 16)
