"""Classifies field and variable names by the type of credential that they denote."""

import enum
import functools
import re

from relay._redaction.key_formats import KEY_FORMATS
from relay._redaction.patterns import compile_lazily
from relay._redaction.synonyms import AMBIGUOUS_SYNONYMS, EXPLICIT_SYNONYMS


class NameClass(enum.IntEnum):
    """What a name implies about its value."""

    NONE = 0
    #: ``token`` and ``FAL_KEY`` need not be credentials, so the value must also look like a secret.
    AMBIGUOUS = 1
    #: The value is a generated credential, so it looks random.
    KEY = 2
    #: The value is a credential that a person may have chosen.
    PASSWORD = 3
    #: A PIN is a credential only if it is a number, unlike a connector's or a version's pin.
    PIN = 4


# Words after the keyword that still denote the credential itself, unlike _FILE or _ID.
_SUFFIXES = frozenset(
    "value string str base data confirm confirmation b hex raw plain bedrock v"
    " prod production dev staging test live old new primary secondary backup fallback".split()
)
#: Approximates the rest of a name after its keyword: the native matcher is slow to compile a list.
SUFFIX = rb"(?:(?:[\d_.-]|(?-i:[A-Z]))\w*)?"
#: Every name that `classify_name` accepts matches this, `PIN` or `SYNONYM`, or ends in ``_pat``.
KEYWORD = (
    rb"(?:(?:pass(?:w(?:or)?d|phrase|code)|secret|credential|cookie|authorization|key)s?"
    rb"|token|auth|pwd|pass|-signature)"
)
PIN = rb"(?:(?:\b|_|\\[nt])pin|(?-i:Pin))(?:[ _-]?(?:code|number))?"

_WORD = compile_lazily(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_has_non_name_syntax = compile_lazily(r'[/"\\(@*\x00-\x1f]|\?\Z|[a-z]:[a-z]').search
# Such a name may hold the credential or its hash, or only describe it.
_match_derived_name = compile_lazily(
    r"(?i)(?P<name>[\w .-]{1,60}?)(?: \((?P<qualifier>[\w /-]+)\)|(?<=password)[ _]?hash)"
).fullmatch
#: Whether a name's qualifier denotes something other than the credential, as in "API key (id)".
is_attribute_qualifier = compile_lazily(
    r"(?i)id|arn|name|label|address|contract|mint|symbol|type|policy|status|owner|file|path|ur[il]"
).fullmatch
_VERBS = frozenset(
    "is has use show hide require requires need needs forgot with without include no allow enable"
    " generate create get check validate invalid missing".split()
)
_has_password_suffix = compile_lazily(r"(?:pass(?:w(?:or)?d|phrase|code)|secret)s?\Z").search
KEY_QUALIFIERS = (
    "api|secret|access|private|subscription|signing|encryption|master|account|auth|license|client"
    "|app|application|functions|admin|service|servicerole|consumer|shared|ssh|write|deploy|hmac"
    "|preshared|unseal"
)
_TOKEN_QUALIFIERS = (
    "access|refresh|auth|api|bearer|session|security|secret|private|oauth|bot|app|id|personal"
    "|service|admin|user|jwt|webhook"
)
SERVICES = "|".join(
    [re.sub(r"\W", "", key_format.service.lower()) for key_format in KEY_FORMATS]
    + "gemini azure cohere mistral deepseek datadog fal serpapi voyage gh hf".split()
    + "mailgun twilio algolia cloudflare deepgram wandb".split()
)
# It is several times faster than `_is_key_name`, and excludes most names.
_has_key_suffix = compile_lazily(r"(?:key|token|credential)s?\Z").search
_is_key_name = compile_lazily(
    rf"(?:{KEY_QUALIFIERS}|{SERVICES})keys?|(?:{_TOKEN_QUALIFIERS}|{SERVICES})token"
    r"|.*(?:credentials?|(?:api|secret|access|private)keys?|(?:api|access|auth|refresh)tokens?)"
).fullmatch
_is_pin_name = compile_lazily(
    r"(?:card|atm|sim|user|admin|account|login|security|access|bank|door|wallet|new|old|current|your)?"
    r"pin(?:code|number)?"
).fullmatch
_is_header_name = compile_lazily(
    r"(?:set|http)?cookies?|(?:proxy|http|x\w*)?authorization|x(?:amz|goog)signature"
).fullmatch
_PASS_QUALIFIERS = frozenset(
    "db database smtp mail email user admin root ftp ssh redis mysql postgres pg proxy auth default"
    " key store keystore ldap mongo rabbitmq".split()
)
_NON_SECRET_TOKEN_QUALIFIERS = frozenset(
    "page paging next prev previous continuation cursor sync delta pagination resume progress"
    " idempotency request cancel cancellation eos bos pad unk sep cls mask stop start end first"
    " last per max min num input output prompt completion special skip expected from to base quote"
    " buy sell forward backward change lock version marker decoder image video audio"
    " action key starting creation update".split()
)
_NON_SECRET_KEY_QUALIFIERS = frozenset(
    "public pub publishable cache sort partition primary foreign row hash range idempotency object"
    " s dedup dedupe deduplication routing shard lookup context config setting meta site"
    " gpg host index unique project issue group state message".split()
)

# Names such as "secret", "credentials" and "token" also have other meanings.
_is_explicit_name = compile_lazily(
    r"(?i:pass[ _-]?(?:w|phrase|code)|[a-z][_.-]?(?:pass|pwd)"
    r"|(?:api|access|secret|private)[ _.-]?key"
    r"|(?:api|access|auth|refresh|bot)[ _.-]?token|(?:client|app|api|jwt|webhook)[ _.-]?secret)"
    r"|[A-Z]_(?:SECRET|TOKEN)"
).search
# A short synonym in Latin script must be a whole word: "resenha" is unrelated to "senha".
_SYNONYM_SUFFIXES = tuple(
    f" {synonym}" if synonym.isascii() and len(synonym) < 8 else synonym
    for synonym in EXPLICIT_SYNONYMS
)
_is_reference_name = compile_lazily(
    r"(?:\A|existing\w*|pull|tls|cert(?:ificate)?|k8s|kubernetes|credentials?|password)secrets?\Z"
).search


def is_explicit_name(name: str) -> bool:
    """Whether the credential name `name` can denote nothing but a credential."""
    return bool(_is_explicit_name(name)) or ends_with_synonym(name)


def ends_with_synonym(name: str) -> bool:
    """Whether `name` ends with one of `EXPLICIT_SYNONYMS`, as a word or as part of a compound."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_.-]", " ", name).lower().rstrip("0123456789 ")
    return f" {words}".endswith(_SYNONYM_SUFFIXES)


def is_reference_name(name: str) -> bool:
    """Whether the credential name `name` is also used for the name of a stored secret."""
    return bool(_is_reference_name(normalize_name(name)))


def normalize_name(name: str) -> str:
    """Return `name` in lower case and without separators."""
    return re.sub(r"[\W_]", "", name.lower())


def split_words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


@functools.lru_cache(4096)
def classify_name(name: str) -> NameClass:
    """Return the type of credential, if any, that a field or variable called `name` holds."""
    if match := _match_derived_name(name):
        if is_attribute_qualifier(match["qualifier"] or ""):
            return NameClass.NONE
        return min(classify_name(match["name"]), NameClass.AMBIGUOUS)
    if len(name) > 80 or name.count(" ") > 3 or _has_non_name_syntax(name):
        return NameClass.NONE
    # AWS's ClientToken is not a secret, unlike Vault's client_token.
    if name in ("ClientToken", "clientToken"):
        return NameClass.NONE
    words = split_words(name)
    if len(words) > 1 and (words[0] in _VERBS or "from" in words):
        return NameClass.NONE
    if ends_with_synonym(name):
        return NameClass.PASSWORD
    is_upper = name.rpartition(".")[2].isupper()  # Also as in process.env.STORAGE_KEY.
    while words and not (name_class := _classify_words(words, is_upper=is_upper)):
        if words.pop() not in _SUFFIXES:
            return NameClass.NONE
    return name_class if words else NameClass.NONE


def _classify_words(words: list[str], *, is_upper: bool) -> NameClass:
    joined, last_word = "".join(words), words[-1]
    qualifier = words[-2] if len(words) > 1 else ""
    if _has_password_suffix(joined) or (
        last_word.endswith("pass") and (last_word[:-4] or qualifier) in _PASS_QUALIFIERS
    ):
        return NameClass.PASSWORD
    if last_word == "pwd" and not (is_upper and not qualifier):  # PWD is the working directory.
        return NameClass.PASSWORD
    if _is_pin_name(joined):
        return NameClass.PIN
    suffixes = ("".join(words[start:]) for start in range(len(words)))
    if _is_header_name(joined) or (_has_key_suffix(joined) and any(map(_is_key_name, suffixes))):
        return NameClass.KEY
    if last_word == "token" and qualifier not in _NON_SECRET_TOKEN_QUALIFIERS:
        return NameClass.KEY if qualifier and is_upper else NameClass.AMBIGUOUS
    if last_word in ("auth", "authorization", "cookie", "pass", *AMBIGUOUS_SYNONYMS) or (
        last_word == "pat" and qualifier
    ):
        return NameClass.AMBIGUOUS
    # In lower case, nearly every other key is a dictionary's or a database's.
    is_variable = is_upper or bool(re.fullmatch(SERVICES, words[0]))
    is_variable &= last_word == "key" and bool(qualifier)
    is_variable &= qualifier not in _NON_SECRET_KEY_QUALIFIERS
    return NameClass.AMBIGUOUS if is_variable else NameClass.NONE
