r"""Prefilters: patterns for the native matcher, which locate where a rule may match.

A prefilter must match however many times its text was escaped. So a backslash may precede any
quote, and a newline in JSON inside JSON is ``\\n``.
"""

from relay._redaction import synonyms
from relay._redaction.key_formats import KeyFormat
from relay._redaction.names import KEYWORD, PIN, SUFFIX
from relay._redaction.values import STRAY_CAPITAL

#: A hit of `RANDOM_VALUE` ends this many bytes into the value.
RANDOM_VALUE_BYTES = 16
_CREDENTIAL_NAME = rb"(?i)(?:%b%b|[_-]pat)" % (KEYWORD, SUFFIX)
_ASSIGNMENT = (
    rb"""(?:[\\"'\])]* *(?:: *[\w\[\]|. ]*=|:[=-]|=>|[:=> ]|\|\||\?\?|or|is:?|u003e)"""
    # A comma separates a name from its value only if one of them is quoted.
    rb"""|[\\"'\])]+ *,| *, *b?\\*["']) *"""
    rb"""(?:default *= *|secret\w*\()?(?:[bfru]?\\*["'`])?"""
)
# A value that has a letter with a digit or a symbol, or many letters. The pattern ends as early as
# it can, so that it matches each value only once.
SUSPECT_VALUE = (
    rb"""[^\s"'\\(,a-z\d]*(?:[a-z][^\s"'\\(,\d]*(?:\(?\d|[!#$%&*@^])|\d[^\s"'\\,a-z]*[a-z]"""
    rb"""|[a-z+/]{16})"""
)
NAMED_VALUE = _CREDENTIAL_NAME + _ASSIGNMENT + SUSPECT_VALUE
#: A hit ends inside a value that has neither a digit nor a symbol before that.
SCRAMBLED_VALUE = _CREDENTIAL_NAME + _ASSIGNMENT + rb"""[^\s"'\\\d]*(?-i:%b)""" % STRAY_CAPITAL
NUMERIC_PASSWORD = rb"(?i)(?:pass(?:w(?:or)?d|phrase|code)|pwd|_pass)" + _ASSIGNMENT + rb"\d{6}"
NAME_VALUE_PAIR = (
    _CREDENTIAL_NAME + rb"""[\r\n\\"'<](?:[\s\\"',<>/nrt]|ame|key)*value[\\"' ]*[:=>]"""
)
VARIABLE = (
    rb"(?:PASSW(?:OR)?D|PASSPHRASE|PASSCODE|SECRET|CREDENTIAL|COOKIE|AUTHORIZATION|KEY|TOKEN|_PWD|_PASS)"
    rb"\w*(?:=|: [a-z])"
)
PARAMETER = rb"(?i)(?:[?&]|\\u0026|--|ENV )[\w.-]*(?:" + KEYWORD + rb"|-pat|_pat|sig)[= ]"
# Starting at the colon before the password would make the whole scan a third slower.
HOST_AND_PATH = rb"[\w!#$%&*+?^~=]@[\w.:\[\]-]+\\*/\w"
FORM_FILL = rb"""(?i)\.(?:fill|type|send_?keys)\(\\*["']"""
AUTHORIZATION_HEADER = rb"""(?i)authorization[\\"'\]]* *[:=] *[\\"']*[a-z-]+ """
COOKIE_HEADER = rb"""(?i)cookie[\\"']*: ?[\\"']*[\w.%-]+="""
# Besides punctuation, these words of markup may separate a name from a random value.
SEPARATOR_WORDS = rb"is|default|Field|string|key|CDATA|[bfru]"
_SEPARATOR = rb"""[\s"'`*:=?|>(\[!<,\\]"""
RANDOM_VALUE = _CREDENTIAL_NAME + rb"(?:<\\*/key)?%b(?:%b|[nt]|%b)*[\w+/-]{%d}" % (
    _SEPARATOR,
    _SEPARATOR,
    SEPARATOR_WORDS,
    RANDOM_VALUE_BYTES,
)
NAMED_PIN = rb"""(?i)%b[\\"']* ?(?:[:=]|is:?) ?[\\"'*`]*\d{4}""" % PIN
OWNER = rb"(?:[ ](?:for|of|on|to|in)(?:[ ][\w.@'/:-]+){1,4})"
COPULA = (
    rb"(?:[ ](?:is|was)(?:[ ](?:now|still))?:?"
    rb"|(?:(?:[ ](?:is|was|has[ ]been))?[ ](?:set|reset|changed))?[ ]to)"
)
STATED_NOUN = rb"(?:pass(?:w(?:or)?d|phrase|code)|pwd|secret)"
_STATEMENT = rb"(?i)%b%b?%b(?:\s|\\+[rn])+\**" % (STATED_NOUN, OWNER, COPULA)
#: A hit ends three letters into the word, which may follow a typographic quote.
STATED_WORD = _STATEMENT + rb"(?:\xe2\x80[\x98\x9c]|\\+u201[8c])?[a-z]{3}"
QUOTED_WORD = _STATEMENT + rb"""\\*["'`]\w|pass(?:word|phrase) \\*["']\w"""
PASSPHRASE = (
    rb"(?i)(?:pass(?:word|phrase|wd)|secret(?:_key)?)"
    rb"""(?:(?:[\\"'\]]* *(?:: *str *)?(?:[:=]|=>|:=) *| )\\*["']\w[^\s"'\\]* \w"""
    rb"""| ?[:=] ?(?-i:(?:[a-z]{3,} ){3}[a-z]))"""
)
ASSIGNED_WORD = (
    rb"""(?i)pass(?:word|phrase|wd)[\\"'\]]* ?(?::|(?:: ?str ?)?:?=>?) *\\*["'](?-i:[a-z]{5})"""
)
#: A hit ends at most two characters after the word.
SETTING_WORD = (
    rb"(?:(?i:pass(?:word|phrase)?(?:: | ?= ?))|requirepass |masterauth |rootpw |bindpw )"
    rb"""[a-z]{5,}(?:[\s"'\\&]|,\w|$)"""
)
# A short synonym needs a separator, since base64 text often contains one by chance.
SYNONYM_AND_VALUE = rb"""(?i)(?:%b%b?|%b[ :=`"'\\])(?:[ =*`"'\\-]|%b)*(?:%b|\d{6})""" % (
    synonyms.EXPLICIT_SYNONYM,
    synonyms.OWNER,
    synonyms.SYNONYM,
    synonyms.COPULA,
    SUSPECT_VALUE,
)
NAME_PREFILTERS = (
    RANDOM_VALUE,
    SCRAMBLED_VALUE,
    NUMERIC_PASSWORD,
    NAMED_VALUE,
    NAME_VALUE_PAIR,
    VARIABLE,
    PARAMETER,
    NAMED_PIN,
)


def build_key_prefilter(key_format: KeyFormat) -> bytes:
    """Return the prefilter for a service's key format.

    The matcher is slow to compile long repeats, so the prefilter is only the prefix, unless that is
    short enough to be common in other text. Then it is longer than the last group of a UUID.
    """
    if len(key_format.prefix.replace("\\", "")) > 3:
        return key_format.prefix.encode()
    character_class = key_format.key_pattern.removeprefix(
        b"(?:%b)" % key_format.prefix.encode()
    ).partition(b"{")[0]
    return (
        key_format.prefix.encode()
        + character_class
        + (b"{8}_%b{12}" % character_class if key_format.body.startswith("B{8}_") else b"{13}")
    )
