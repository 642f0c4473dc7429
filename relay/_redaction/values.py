"""Distinguishes credentials from the words, names and placeholders in the same positions."""

import itertools
import re
import string

from relay._redaction.names import ends_with_synonym, is_explicit_name, is_reference_name
from relay._redaction.patterns import compile_lazily
from relay._redaction.synonyms import SYNONYM

# For each letter, those that usually follow it in English. They make up 96% of the pairs in
# words, and 40% of those in random text.
_LETTER_SUCCESSORS = (
    "abcdgiklmnprstuvwy baeilorsuj cacehiklorstu dadeilorsu eabcdefgilmnopqrstvwxy faefilortuy"
    " gaeghilnorsu haeiort iabcdefglmnoprstvxz jusoa keils ladeilopstuy mabeimopsu"
    " nacdefgiklnopstuv oabcdfgiklmnoprstuvw paehiloprstuy qu racdefgiklmnoprstuvy sacehiklopstuyw"
    " tacehiloprstuy uabcdefgilmnoprst vaeio waehinors xceipt yeinpst ze"
)
_COMMON_PAIRS = frozenset(
    (row[0], letter) for row in _LETTER_SUCCESSORS.encode().split() for letter in row[1:]
)
_find_letter_runs = compile_lazily(rb"[A-Z]?[a-z]{2,}|[A-Z]{3,}(?![a-z])").findall
_find_alphanumeric_runs = compile_lazily(rb"[A-Za-z0-9]+").findall
_has_digit, _has_letter = compile_lazily(rb"\d").search, compile_lazily(rb"[A-Za-z]").search
_has_symbol = compile_lazily(rb"[!#$%&*?@^~]").search
_is_letters_and_symbols = compile_lazily(rb"[A-Za-z]++(?:[!#$%&*@^]++[A-Za-z]*+)++").fullmatch
_has_consonant_cluster = compile_lazily(rb"[^aeiouy]{4}|[qj][^u]").search
_MAX_CHECKED_BYTES = 200
#: A capital that starts no word, as nearly every random sequence of letters has.
STRAY_CAPITAL = rb"[a-z][A-Z][a-z]?[A-Z]|[A-Z][a-z][A-Z]|[A-Z]{2}[a-z]{1,2}[A-Z]"
has_stray_capital = compile_lazily(STRAY_CAPITAL).search
# A regular expression, a quoted string or a date format.
_has_code_syntax = compile_lazily(rb"""a-z|A-Z|0-9|[\\"']|%[A-Za-z]\W?%[A-Za-z]""").search
_find_words = compile_lazily(rb"[A-Z]?[a-z]{3,}|[A-Z][a-z]{2}|[A-Z]{4,}(?![a-z])").findall
_PUNCTUATION = frozenset(string.punctuation.encode())

_match_placeholder = compile_lazily(
    rb"""(?x)
      \$[{(].* | \$[A-Z_][A-Z0-9_]* | \$[a-z_][a-z_.:]* | \$\d   # A variable or a command
    | %\(\w+\).* | %s(?:\W.*)? | %\w+%                           # A template field
    | \{\{.* | \{%\ .* | \{[\w.\[\]'"!:()]*\} | \#\{.*
    | <[^<]*> | \[[\w\ .,:/*'"-]*\]
    | .*\[REDACTED\].* | .*(?:\.\.\.|\xe2\x80\xa6)
    | [\W_]* | (?i: x+ | your[_\ -].* | (?:insert|enter|replace)[_\ -]\D*
                  | .*[_\ -]here | redacted | none | null | nil | undefined | true | false )
    """,
    re.DOTALL,
).fullmatch
# The values that package manifests, lock files, schemas and fetch() options have under credential
# names.
_match_setting = compile_lazily(
    rb"""(?x)
      (?:[~^<>=!]+\ ?v?\d+(?:\.[\dx*]+[a-z\d.+-]*)?[\ ,|]*)+
    | v?\d+\.[\dx*]+\.[\dx*]+(?:[-+][\w.]+)? | \d\d?\.[\dx*]{1,2}
    | (?:npm|file|link|workspace|catalog|github|git\+\w+|https?):\S* | \.{1,2}/\S*
    | 0x[0-9a-fA-F]{1,8} | latest | string | str | include | omit | same-origin
    | (?i: required | optional | (?:en|dis)abled | (?:in)?valid | (?:un|not[\ _])?set | missing
         | present | (?:not[\ _])?configured | (?:un)?changed | updated | expired | revoked
         | rotated | approved | denied | granted | rejected | pending | passed | failed | n/a )
    """
).fullmatch
_match_location = compile_lazily(
    rb"(?:[~.]{0,2}/|[A-Za-z]:\\)(?:[\w.-]+[/\\])*(?:[a-z_.-]*|[\w-]*\.\w+)|\w+://.*|arn:.*"
    rb"|[a-z_.-]+/[a-z_./-]+\.[a-z]{2,4}|sha\d+[-:=].*|0x[0-9a-fA-F]{40}"
).fullmatch
_search_credential_word = compile_lazily(
    rb"(?i)passw|pwd|secret|token|(?<![dm]on)(?<!tur|hoc|mic)key|credential|auth|cookie"
).search
_TECHNICAL_TERM = (
    rb"(?i:(?:base|sha|md|utf|u?int|float|aes|rsa|pkcs|pbkdf|argon|ed|x|ipv|latin|[hre]s|python"
    rb"|amd|armv?|aarch|ppc|mips|riscv|win|linux|node|oauth|tlsv?|http|iso|rfc|scram-sha|x86)"
    rb"[_-]?\d+(?:[a-z]{1,2}\d?)?|i[36]86|s390x)"
)
_match_technical_term = compile_lazily(_TECHNICAL_TERM).fullmatch
_find_numbered_parts = compile_lazily(rb"(?:[A-Z]?[a-z]++|[A-Z]++)\d++(?![a-z])").findall
_match_ordinary_token = compile_lazily(
    rb"""(?x) (?: %b
    # A version, a date or a quantity
    | (?:[a-z]+[-@/])* (?:\d:|v)? \d+(?:\.\d+)+ (?:[a-z]{1,5}\d*)? (?:[-+~.][a-z\d]{1,12})*
    | \d{4}-\d\d-\d\d (?:T[\d:.+-]+Z?)?
    | \d+ (?i: [mnu]?s | min | days? | [kmgt]i?b | bits? | bytes? | px )
    # A path that has a word, and no segment that looks generated
    | (?= (?:.*[/._-])? [A-Z]?[a-z]{2,} (?![^/._-]) )
      (?! .* (?: [a-z\d][A-Z](?![a-z]{2}) | [A-Z]{2}[a-z] | [a-z\d]{20} ) )
      [\w.~@+-]*+ (?: /++ [\w.@+-]*+ )++
    # The name of a file, a test or a migration
    | [\w.-]+ \. (?: py | [jt]sx? | json | ya?ml | toml | txt | pem | key | crt | conf | html? | md
                  | go | rs | sh | log | xml | so | gz | deb ) (?::\d+)*
    | (?: test | \d{4} ) (?:_[a-z\d]{1,15}){2,}
    ) [.,:;]?"""
    % _TECHNICAL_TERM
).fullmatch
# A DNS name, as Kubernetes requires of a resource. Generated suffixes have up to 10 characters.
_match_resource_name = compile_lazily(
    rb"[a-z][a-z\d]{0,15}+(?:[-.](?:[a-z\d]{1,10}+|[a-z]++)\b)*+"
).fullmatch
_search_resource_word = compile_lazily(
    rb"\b(?:tls|ssl|certs?|ca|db|pg|creds|credentials|regcred|registry|config|v\d+)(?![a-z])"
).search
# What a secret holds or belongs to, or the hash that Kustomize appends.
_search_name_suffix = compile_lazily(
    rb"-(?:secrets?|token|keys?|auth|env|settings|(?:front|back)end|api|app|web|service|server"
    rb"|ingress|prod|staging|admin|login|database)(?:-\d+)?\Z|-[bcdfghkmt24-9]{10}\Z"
).search
has_template = compile_lazily(rb"\$\{|\{\w*\}|%(?:\(\w+\))?\d*s\b").search
_CONTEXT_BYTES = 80
# Hardware, the pin of an APT package, or the identification number of a parcel of land.
_search_other_pin_word = compile_lazily(
    rb"(?i)gpio|pin_?mode|pin-priority|\bmode\W+(?:in|out)(?:put)?\b"
    rb"|(?:digital|analog)_?(?:read|write)|arduino|servo"
    rb"""|\b(?:gnd|vcc|voltage|(?-i:LED))\b|(?<![^,"'])(?:net|signal|parcel|acres)(?![^,"'])"""
).search
_search_address_word = compile_lazily(
    rb"(?i)\b(?:(?<!mail )address|street|road|city|district|state|locality|india|post(?:al)?\b)"
).search
_is_unqualified_pin_name = compile_lazily(
    r"(?i)(?:new|old|current)?[ _-]?pin[ _-]?(?:code|number)?"
).fullmatch
#: The 12 to 24 words from which a wallet derives its keys, as BIP 39 defines them.
SEED_PHRASE = rb"(?:[a-z]{3,8}[ ]){11}(?:(?:[a-z]{3,8}[ ]){3}){0,4}[a-z]{3,8}"
_match_seed_phrase = compile_lazily(SEED_PHRASE).fullmatch
# Frequent English words that the BIP 39 word list lacks.
_NON_SEED_WORDS = frozenset(
    b"the and for with from are was were been has had not but your our his her its their than"
    b" which while each some these those".split()
)
_search_synonym = compile_lazily(rb"(?i)" + SYNONYM).search
_match_unbroken_word = compile_lazily(rb"[A-Za-z][\w!#$%&?@^:/]*+|[\da-f]{8,}").fullmatch
_match_words = compile_lazily(rb"[^\s]+(?: [^\s]+)+").fullmatch
_has_message_syntax = compile_lazily(
    rb"\A[A-Z][a-z]*(?:,? [\w'-]+){2,}\.\Z"
    rb"|(?i:\b(?:must|should|cannot|can't|please|required|invalid"
    rb"|incorrect|missing|at least|too (?:short|long|weak|common)|(?:is|does|do|may) not)\b)"
).search


def is_placeholder(value: bytes) -> bool:
    """Whether `value` is a placeholder for a credential, or a reference to one."""
    return bool(_match_placeholder(value))


def is_setting(value: bytes) -> bool:
    return bool(_match_setting(value))


def is_location(value: bytes) -> bool:
    """Whether `value` is a path, an address or a checksum."""
    return bool(_match_location(value))


def is_ordinary_token(value: bytes) -> bool:
    """Whether `value` is a technical term, a version, a date, a quantity, a path or a test name."""
    return len(value) <= _MAX_CHECKED_BYTES and bool(_match_ordinary_token(value))


def is_message(value: bytes) -> bool:
    """Whether `value` is a sentence or a validation message, as opposed to a passphrase."""
    return bool(_match_words(value) and _has_message_syntax(value))


def is_seed_phrase(value: bytes) -> bool:
    return bool(_match_seed_phrase(value)) and _NON_SEED_WORDS.isdisjoint(value.split())


def is_conclusive_label(name: str, value: bytes) -> bool:
    """Whether the credential name `name` alone shows that `value` is a credential.

    The word lists are in English, so after a translated name `value` may be an ordinary word.
    """
    if ends_with_synonym(name):
        return is_password_like(value) or value.isdigit() or is_seed_phrase(value)
    return is_explicit_name(name)


def is_confirmed(value: bytes, *, is_conclusive: bool) -> bool:
    """Whether the evidence that `value` is a credential is strong enough to redact it everywhere.

    Either `value` looks generated, or its context `is_conclusive`: it has a name or a syntax that
    can denote nothing but a credential.
    """
    return not is_ordinary_token(value) and (is_conclusive or is_random(value.rpartition(b" ")[2]))


def is_resource_name(name: str, value: bytes, *, is_quoted: bool = False) -> bool:
    """Whether the field `name` refers to a stored secret, and `value` is that secret's name."""
    if not (is_reference_name(name) and _match_resource_name(value)):
        return False
    parts = _find_alphanumeric_runs(value)
    # Without a qualifier, the field holds a passphrase as often as a name.
    if name.lower() in ("secret", "secrets"):
        return len(parts) > 1 and bool(
            _search_resource_word(value) or (not is_quoted and _search_name_suffix(value))
        )
    words = (part.rstrip(b"0123456789") for part in parts)
    return bool(_search_resource_word(value)) or any(
        len(word) >= 3 and word.isalpha() and _is_word(word) for word in words
    )


def is_pin(name: str, value: bytes, context: bytes = b"", *, can_be_address: bool = True) -> bool:
    """Whether `value` is a PIN, and not a connector's pin or a postal code in India.

    `context` is the text around it, or its table's header.
    """
    if not (value.isdigit() and 4 <= len(value) <= 12):
        return False
    if not _is_unqualified_pin_name(name):
        return True
    is_address = (can_be_address and "code" in name.lower()) or _search_address_word(context)
    return not ((len(value) == 6 and is_address) or _search_other_pin_word(context))


def is_bit_mask(number: int) -> bool:
    """Whether `number` is a power of two or one less, as a hardware pin's mask or level is."""
    return number.bit_count() == 1 or (number + 1).bit_count() == 1


def get_context(text: bytes, start: int, end: int) -> bytes:
    return text[max(start - _CONTEXT_BYTES, 0) : end + _CONTEXT_BYTES]


def has_credential_word(value: bytes) -> bool:
    return bool(_search_credential_word(value))


def has_synonym(value: bytes) -> bool:
    return bool(_search_synonym(value))


def has_letter_and_digit(value: bytes) -> bool:
    return bool(_has_digit(value) and _has_letter(value))


def has_technical_term(value: bytes) -> bool:
    """Whether `value` has a word whose digits are part of it, as ``sha256`` does."""
    return any(map(_match_technical_term, _find_alphanumeric_runs(value)))


def has_technical_part(name: bytes) -> bool:
    """Whether the identifier `name` has such a word, as ``Uint8Array`` does."""
    return any(map(_match_technical_term, _find_numbered_parts(name)))


def is_random_with_symbols(value: bytes) -> bool:
    """Whether `value` is a random mix of letters, digits and symbols, like a Django secret key."""
    is_unbroken = len(value) >= 32 and not re.search(rb"[\s.,;:|\\/{}\[\]]", value)
    return (
        is_unbroken and has_letter_and_digit(value) and len(set(value) & set(b"!@#$%^&*()=+")) >= 4
    )


def is_random(value: bytes, min_length: int = 12) -> bool:
    """Whether `value` looks generated: it is long, has no spaces, and is mostly not words."""
    value = value[:_MAX_CHECKED_BYTES]
    if len(value) < min_length or b" " in value or not value.isascii() or len(set(value)) < 6:
        return False
    if string.ascii_uppercase.encode() in value and string.ascii_lowercase.encode() in value:
        return False
    if is_random_with_symbols(value):
        return True
    lengths = list(map(len, _find_alphanumeric_runs(value)))
    # Without a digit or a change of case, a longer run is required to rule out a word.
    min_run_length = (
        8 if has_letter_and_digit(value) else 24 if value.islower() or value.isupper() else 16
    )
    if max(lengths, default=0) < min_run_length:
        return False
    word_bytes = sum(
        len(letters) for letters in _find_letter_runs(value) if _is_word(letters.lower())
    )
    return word_bytes < sum(lengths) * (0.6 if has_letter_and_digit(value) else 0.45) and not (
        is_location(value) or is_ordinary_token(value)
    )


def is_scrambled(value: bytes) -> bool:
    """Whether `value` mixes cases or symbols as no name does, even if it is too short to be random.

    One generated password of 12 letters and digits in eight has no digit.
    """
    if not (8 <= len(value) <= _MAX_CHECKED_BYTES and value.isascii()) or b" " in value:
        return False
    is_mixed_case = value.lower() != value != value.upper()
    has_symbols = is_mixed_case and len(value) >= 12 and len(_PUNCTUATION.intersection(value)) >= 3
    if not (has_symbols or has_stray_capital(value)) or _has_code_syntax(value):
        return False
    word_bytes = sum(len(word) for word in _find_words(value) if _is_word(word.lower()))
    return word_bytes < 0.55 * len(value) and not (
        is_location(value) or is_ordinary_token(value) or has_credential_word(value)
    )


def is_password_like(value: bytes) -> bool:
    """Whether `value` is random, or looks like a user-chosen password with a digit or symbol."""
    if is_random(value) or is_scrambled(value):
        return True
    if len(value) < 6 or b" " in value or is_location(value) or is_setting(value):
        return False
    if is_ordinary_token(value):
        return False
    if _has_symbol(value):
        return has_letter_and_digit(value) or (
            len(value) >= 8 and bool(_is_letters_and_symbols(value))
        )
    return has_letter_and_digit(value) and not has_credential_word(value)


def is_unambiguous_password(value: bytes) -> bool:
    """Whether `value` is password-like, and not a formula, a quantity or a hyphenated name."""
    return is_random(value) or (is_password_like(value) and bool(_match_unbroken_word(value)))


def _is_word(letters: bytes) -> bool:
    rare_pair_count = sum(pair not in _COMMON_PAIRS for pair in itertools.pairwise(letters))
    # Names such as "Proxy" and "Sandbox" have rare pairs too, but no long run without a vowel.
    return rare_pair_count <= len(letters) // 7 or (
        len(letters) >= 5 and rare_pair_count <= 2 and not _has_consonant_cluster(letters)
    )
