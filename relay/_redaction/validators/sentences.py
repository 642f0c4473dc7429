"""Checks of a value that a sentence or a directive states."""

from relay._redaction import passphrases, synonyms, values
from relay._redaction.names import NameClass, split_words
from relay._redaction.patterns import compile_lazily
from relay._redaction.rule import Candidate
from relay._redaction.validators.assignments import (
    is_expression,
    is_identifier,
    is_random_identifier,
    is_secret_quoted,
    is_secret_unquoted,
    is_setting_word,
)
from relay._redaction.validators.tokens import is_random_value
from relay._redaction.values import is_password_like, is_random

_has_call_or_index = compile_lazily(rb"[A-Za-z_][\w.]*+[(\[]").match
# A variable such as "txtSenha2", or a term such as "qpsk16". With more digits, it is a password.
_is_named_after_synonym = compile_lazily(
    rb"(?i)\$?[a-z_]{0,20}%b(?:[a-z_]{0,20}\d|\d\d)" % synonyms.SYNONYM
).fullmatch
_is_ticket_id = compile_lazily(rb"[A-Z]{2,}-\d+").fullmatch
_is_blank_separator = compile_lazily(rb"""["'`]? *(?:- )?""").fullmatch
_is_stronger_than_product_name = compile_lazily(
    rb".[!#$%&*@^]|[A-Za-z]\d{5}|\d[A-Za-z]++\d|[a-z]\d[a-z]{2}"
).search
_search_capitalized_alternative = compile_lazily(rb" [A-Z]\w*+/\Z").search
#: After such a verb, "the password to" precedes a recipient.
TRANSFER_VERB = rb"(?:sen[dt]|give|gave|e?mail|sync|copy|save|move|add|write|pass|upload|export)"
_match_transfer = compile_lazily(rb"(?i)%b \w+ \w+ to \W*\Z" % TRANSFER_VERB).match
#: After such a word, a sentence is about passwords in general, or has another subject.
GENERIC_SUBJECT = (
    rb"(?:if|when|whether|unless|until|once|of|for|an?|no|any|each|every|which|what"
    rb"|(?:with|about|store|hash|keep|protect|remember|encrypt|recover)"
    rb"(?=[ ](?:the|my|your)[ ]\w++[ ](?:is|was)[ ]))"
)
_match_generic_subject = compile_lazily(GENERIC_SUBJECT + b" ").match
_is_infinitive = compile_lazily(rb"(?s)(?!changed |set ).*(?<!set)(?<!changed) to\W*").fullmatch
_match_unqualified_secret = compile_lazily(
    rb"(?is)(?!.*pass).*?(?<!my )secret(?P<verb>.*\b(?:is|was|set|reset|changed)\b)?"
).match
# A quantity such as "8-character" or "2FA-protected", a manual page, an option, an address or
# a time.
_is_description = compile_lazily(
    rb"[A-Z]?\d+[A-Za-z]{0,2}(?:[-+]\d*[a-z]*)+|\w+\(\d\w?\)?|-.*|[\w.+-]+@[\w-]+(?:\.[a-z]+)+"
    rb"|[A-Z\d]+(?:_[A-Z\d]+)+|\d\d?(?::\d\d)+(?i:[ap]m)?"
).fullmatch


def is_password_in_sentence(candidate: Candidate) -> bool:
    """Accept a password, but not the rest of "is incorrect!" or "is 12-characters long"."""
    if _match_transfer(candidate.prefix):
        return False
    value = candidate.value.rstrip(b"!?")
    if candidate.prefix.lower().startswith(b"my token"):  # A person does not choose a token.
        return is_random(value)
    if _is_secret_name(candidate):
        return False
    is_code = is_expression(value) or values.has_template(value) or _is_description(value)
    if (is_code or values.has_technical_term(value)) and not is_random(value, 16):
        return False
    if values.has_credential_word(value) and not values.has_letter_and_digit(value):
        return False
    return is_password_like(value) or (value.isdigit() and len(value) >= 6)


def is_stated_password(candidate: Candidate) -> bool:
    """Accept the words that complete "the password is", unless they describe the password."""
    value, prefix = candidate.value, candidate.prefix.lower()
    is_quoted = prefix.endswith((b'"', b"'"))
    if _match_generic_subject(prefix) or _is_secret_name(candidate):
        return False
    if not is_quoted and _is_infinitive(prefix):  # "Reset the password to continue".
        return False
    if prefix.startswith((b"secret to ", b"secret of ")):  # 'The secret to bread is "patience"'.
        return False
    if passphrases.is_passphrase(value, can_be_sentence=is_quoted and b" " in value):
        return is_quoted or not (prefix.startswith(b"secret") and b" " in value)
    if prefix.startswith(b"secret") and not is_quoted:  # "The secret is patience".
        return False
    return passphrases.is_password_word(value)


def is_long_stated_password(candidate: Candidate) -> bool:
    """Whether the value has too many words to recur in other text if the sentence was misread."""
    word_count = len(candidate.value.replace(b"-", b" ").split())
    return word_count >= 4 and not candidate.prefix.lower().startswith(b"secret")


def _is_secret_name(candidate: Candidate) -> bool:
    """Whether the sentence names a stored secret, as "using secret shop2024" does."""
    if not (noun := _match_unqualified_secret(candidate.prefix)):
        return False
    return not noun["verb"] or values.is_resource_name("secret", candidate.value)


def is_directive_password(candidate: Candidate) -> bool:
    if candidate.prefix.startswith(b"#define"):
        return is_secret_quoted(candidate)
    if candidate.name_class is NameClass.AMBIGUOUS:
        return is_random_value(candidate)
    return not _is_ticket_id(candidate.value) and is_password_after_synonym(candidate)


def is_password_after_synonym(candidate: Candidate) -> bool:
    """Accept a password, but not a variable, a formula or the next word of a sentence."""
    value = candidate.value
    is_quoted = candidate.prefix.endswith((b'"', b"'"))
    if candidate.name.lower() == b"mnemonic" or _is_named_after_synonym(value):
        return False
    is_whole_name = candidate.prefix.startswith(candidate.name)  # Unlike "Senha" in "msgSenha".
    if is_whole_name and is_quoted and value.islower() and is_setting_word(candidate):
        return True
    if candidate.name_class is NameClass.AMBIGUOUS and not values.is_unambiguous_password(value):
        return False
    if not is_quoted and _has_call_or_index(value):
        return False
    if not is_quoted and is_identifier(value):
        return is_random_identifier(value)
    if candidate.suffix and not is_linked_password(candidate):
        return False
    return is_password_in_sentence(candidate._replace(prefix=b""))


def is_linked_password(candidate: Candidate) -> bool:
    """Whether there is more evidence than that the value follows the word for a password.

    Without a separator or a verb, it may be a product's name, as in "senha Office365".
    """
    name = candidate.name.decode()
    separator = candidate.prefix.partition(candidate.name)[2]
    return bool(
        not _is_blank_separator(separator)
        or name in synonyms.DIRECTIVES
        or len(split_words(name)) > 1 + name.count(" ")
        or candidate.prefix.startswith(b"-")
        or _is_stronger_than_product_name(candidate.value)
    )


def is_password_after_user(candidate: Candidate) -> bool:
    """Accept a password, but not the alternative in "Sign in with Google/Microsoft365"."""
    is_alternative = _search_capitalized_alternative(candidate.prefix) and not (
        _is_stronger_than_product_name(candidate.value)
    )
    return not is_alternative and is_password_in_sentence(candidate)


def is_secret_in_prose(candidate: Candidate) -> bool:
    """Accept a random value whose name unambiguously denotes a credential."""
    return (
        candidate.name_class is not NameClass.AMBIGUOUS
        and is_random_value(candidate)
        and is_secret_unquoted(candidate)
    )
