"""Distinguishes a password that consists of ordinary words from English text about a password.

The words that can describe a password are far fewer than those that can be one, so they are listed.
"""

from relay._redaction import values
from relay._redaction.names import split_words
from relay._redaction.patterns import compile_lazily

_FUNCTION_WORDS = frozenset(
    b"a an the this that these those my our your his her its their some any all each every no not"
    b" none only too very also just still now never always often already again almost rather quite"
    b" is are was were be been has have can will may must should do does it you we they what which"
    b" where when how here there then than and or but if as so because either neither both same"
    b" of to for in on at by with from into over under above below inside within without about via"
    b" after before between behind per such more most less other another something anything nothing"
    b" everything whatever somewhere elsewhere enter type choose confirm use leave provide"
    b" yours theirs today tomorrow yesterday during until while since against across".split()
)
# Adverbs, irregular participles and verbs that begin a predicate, but may be inside a passphrase.
_PREDICATE_HEADS = frozenset(
    b"somehow however therefore indeed instead maybe perhaps anyway first otherwise sometimes even"
    b" much way pretty somewhat kinda well set kept sent read left put held made done gone lost"
    b" thrown stuck frozen out get regain match comply verify check proceed fix stop keep".split()
)
# Predicates that `_has_predicate_suffix` does not match, types, algorithms and statements.
_DESCRIPTIVE_WORDS = frozenset(
    b"correct incorrect wrong right valid invalid false empty blank short shorter longer small"
    b" large weaker strong stronger secure insecure safer simple complex common unique random"
    b" private public plain clear cleartext plaintext ciphertext stale fresh ready great better"
    b" worse enough equal exact intact legit accurate adequate obsolete complete incomplete corrupt"
    b" separate duplicate similar global local normal null known given taken shown hidden chosen"
    b" written broken stolen forgotten overwritten rewritten reset found built spent wrote default"
    b" lowercase uppercase ascii unicode binary bytes string strings number numbers digits letters"
    b" characters words text value input output array object integer boolean bcrypt scrypt crypt"
    b" static opaque constant important relevant irrelevant redundant readonly toast garbage"
    b" return raise break continue yield logout login submit cancel sorry error success failure"
    b" username email description example expire change rotate varchar"
    b" stupid crazy tricky lengthy solid robust legacy faulty buggy bogus dummy perfect flimsy"
    b" sketchy overkill compliant inline online offline basic familiar tough strange weird suspect"
    b" gibberish rubbish risky vital proper regular standard strict special current"
    b" long weak good bad fine easy safe okay alright awesome insane trash kaput nonsense mediocre"
    b" moderate medium average overdue legitimate appropriate inappropriate inadequate inaccurate"
    b" implicit explicit distinct truthy falsy paramount older newer harder weaker history decent"
    b" whitespace length complexity entropy strength time side wide proof notch date"
    b" log vault immune prone bound split placeholder prompt".split()
)
_has_predicate_suffix = compile_lazily(
    rb"(?:[^e]ed|\w{4}ing|[aiu]ble|[^f]ly|\w{2}[st]ive|ous|less|ful|\w{3}ent|(?:ic|on|[ctv]i|rn)al"
    rb"|\w{2}[mrft]ic|\w{5}[ao]ry|\w{4}est|[sz]ier|(?:ers|[mt]er|ecim)al|where|wards)\Z"
    rb"|\A(?:un(?!i)|non)"
).search
_is_compound_word = compile_lazily(rb"[A-Za-z_-]{5,40}").fullmatch
_is_phrase = compile_lazily(rb"[A-Za-z\d][\w!#$&*@^',]*+(?: [\w!#$&*@^',]++){1,23}").fullmatch
_is_generated_phrase = compile_lazily(
    rb"[a-z]{3,}+(?:[ -][a-z]{3,}+){2,}|.*[\d!#$&*@^].*"
).fullmatch
_search_description = compile_lazily(
    rb"(?i)\A(?:your|enter|type|optional)\b|phrase|\b(?:char(?:acter)?|digit|word)s\b"
    rb"|\A(?:doesn't|needs|user) |mot de passe|\b(?:not|to) match|n't match"
    rb"|\b(?:mandatory|m(?:in|ax)imum|(?:upp|low)ercase|failed|this field|try again)\b"
).search


def is_grammatical_word(word: bytes) -> bool:
    """Whether `word` is a function word, or has the form of a participle, adjective or adverb."""
    word = word.lower()
    return word in _FUNCTION_WORDS or word in _PREDICATE_HEADS or bool(_has_predicate_suffix(word))


def _is_descriptive_word(word: bytes) -> bool:
    return is_grammatical_word(word) or word.lower() in _DESCRIPTIVE_WORDS


def is_password_word(word: bytes) -> bool:
    """Whether `word` can only be the password itself in "the password is `word`"."""
    if not _is_compound_word(word) or values.has_credential_word(word) or values.is_setting(word):
        return False
    # In upper case with an underscore, it is a variable's name.
    parts = [part.encode() for part in split_words(word.decode())]
    return not (word.isupper() and len(parts) > 1) and not any(map(_is_descriptive_word, parts))


def is_passphrase(value: bytes, *, can_be_sentence: bool = False) -> bool:
    """Whether `value` is a passphrase, as opposed to a caption, a message or a description.

    Unless `can_be_sentence`, it must have at least three words, and no function word.
    """
    words = value.replace(b"-", b" ")
    if not _is_phrase(words) or values.has_credential_word(words) or values.is_message(words):
        return False
    if _search_description(words) or values.is_setting(words):
        return False
    if all(map(_is_descriptive_word, words.split())):  # As in "not strong enough".
        return False
    if can_be_sentence:
        return True
    first_word, *other_words = words.lower().split()
    return (
        len(other_words) >= 2
        and bool(_is_generated_phrase(value))
        and not is_grammatical_word(first_word)
        and _FUNCTION_WORDS.isdisjoint(other_words)
        # A generated passphrase may have one such word by chance.
        and sum(word in _DESCRIPTIVE_WORDS for word in other_words) <= (len(other_words) >= 3)
    )
