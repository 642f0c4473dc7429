"""Rules for credentials in sentences and markup."""

from relay._redaction import prefilters, synonyms, values
from relay._redaction.rule import Rule
from relay._redaction.validators import sentences, tokens

_VERB = rb"(?:'s|[ ](?:is|was|to|as|be|now|still|set|reset|changed|has|been|will|should|->?))"
# What may separate "password" from its value, as in "password for the database is now".
_LINK = rb"(?:(?:[ ]generated)?%b:|%b?%b+:?)" % (prefilters.OWNER, prefilters.OWNER, _VERB)
_NOUN = rb"(?:pass(?:word|phrase|code|wd)|my[ ](?:pass|pwd?|token)|secret(?:[ ]key)?)"
_SECRET_QUALIFIER = rb"(?:client|shared|webhook|jwt|app|api)"
_NEXT_CLAUSE = rb"(?:(?:and|but|so|please)\b|\(|-[ ])"

RULES = (
    Rule(
        "a password in a sentence",
        (
            prefilters.NAMED_VALUE,
            rb"""(?i)%b%b(?: |(?:\s|\\+[rn])+)[*`"'\\]*(?:%b|\d{6})"""
            % (_NOUN, _LINK, prefilters.SUSPECT_VALUE),
        ),
        rb"""(?i: (?P<object> \b (?:with|and|using|use|try) [ ] (?:the[ ])? )?
                  (?: \b %b [ ]\w+[ ] (?= \w+[ ]to[ ] ) )?
                  (?<![A-Za-z./-]) %b (?: %b | (?(object)|(?!)) ) )
             (?: [ ] | (?: (?<=[ ]is) | (?<=[ ]is:) ) \s{1,20}+ ) \*{0,2}+ (?P<quote>["'`])?
             (?P<value> (?(quote) (?:(?!(?P=quote))[^\s\\]){1,200}+ (?=(?P=quote))
                        | (?=[^\s"'`\\]{1,200}+ (?![^\s"'`\\])) [^\s"'`\\]+?
                          (?= [.,;:)*]*+ (?![^\s"'`\\]) ) ) )"""
        % (sentences.TRANSFER_VERB, _NOUN, _LINK),
        sentences.is_password_in_sentence,
        positive_example="Hello, my password is «hunter2!x». Why does it fail?",
        negative_example="The password is incorrect! The password is base64-encoded.",
        is_conclusive=True,
    ),
    Rule(
        "a password of ordinary words in a sentence",
        (prefilters.STATED_WORD, prefilters.QUOTED_WORD),
        rb"""(?i: (?: \b (?P<object> with|and|using|use|try ) [ ] (?:the[ ])? (?=pass\w++[ ]["'])
                    | \b (?: %b | changed | set(?=[ ]my) | %b(?=[ ]secret) )
                      [ ] (?: (?:the|my|our|your|this) [ ] )? (?: \w++[ ] )?? )?
                  (?: (?P<personal> (?<=\bmy[ ]) ) | (?!pwd) )
                  (?<![A-Za-z./-]) %b (?(object) | %b? %b ) )
             \s{1,20}+ \*{0,2}+ (?: (?P<quote>["'`]) | \xe2\x80[\x98\x9c] )?
             (?P<value> (?(quote) (?:(?!(?P=quote))[^\n\\]){1,200}+ (?=(?P=quote)(?!\w))
                        | [A-Za-z]++
                          (?: (?:[_-][A-Za-z]++)++ | (?:(?![ ]%b)[ ][a-z]++){2,23}+ )?+
                          (?= \**+ (?: [.,;!?)]++ (?![^\s"'\\]) | ["'] (?!\w) | [ ] %b
                                    | [ ]?\xe2\x80[\x93\x94\x99\x9d] | [ ]*+ \Z
                                    # Prose that is wrapped continues in lower case.
                                    | [ ]*+ \r?\n (?(personal) | (?![\s#*/]*+[a-z]) ) ) ) ) )"""
        % (
            sentences.GENERIC_SUBJECT,
            _SECRET_QUALIFIER,
            prefilters.STATED_NOUN,
            prefilters.OWNER,
            prefilters.COPULA,
            _NEXT_CLAUSE,
            _NEXT_CLAUSE,
        ),
        sentences.is_stated_password,
        positive_example="My password is «sunshine». Why does it fail?",
        negative_example="My password is wrong. The secret is patience.",
        is_conclusive=True,
        is_distinctive=sentences.is_long_stated_password,
    ),
    Rule(
        "a password before its name in a sentence",
        (rb"(?i) (?:is my|as (?:my|the|your)) (?:\w+ )?password",),
        rb"""(?<![^\s"'`]) (?P<value> [^\s"'`\\]{6,200}+ ) ["'`]?
             (?i: [ ] (?: is[ ]my | as[ ](?:my|the|your) ) [ ] (?:\w+[ ])? password
                  (?![ ](?:manager|vault|policy|hash|field|enc|store)) (?!\w) )""",
        sentences.is_password_in_sentence,
        positive_example="Yes, «hunter2!x» is my old password.",
        negative_example="Where exactly is my password?",
        is_conclusive=True,
    ),
    Rule(
        "a password after a synonym or a translation",
        (prefilters.SYNONYM_AND_VALUE, rb"""(?i)%b[\\"']* ?[:=] ?\\*["']\w""" % synonyms.SYNONYM),
        # A long, capitalized or non-ASCII synonym may end a compound word. An HTML attribute is not
        # a value. The match has a suffix only if another word follows the value.
        rb"""(?: (?<![A-Za-z\d+/]) | \w (?= [A-Za-z]{8} | [A-Z][a-z]{4} ) | (?=[\x80-\xff]) )
             (?P<name> (?i:%b) ) (?i: %b (?= [ ]? %b [ ] ) )?
             (?! ["'][ ][^\s=]{1,40}+= )
             (?: [ ]-[ ] | [ =*`"'] | (?i:%b) (?: (?<![A-Za-z]) | (?=[ :]) ) ){0,8}+ (?<![A-Za-z])
             (?: \xe3\x80\x8c | \xe2\x80[\x98\x9c\x9e] )?
             (?P<value> (?= [!\#-&(-\[\]-_a-~]{1,200}+ (?![!-~](?<!["'`\\])) ) [!-~]+? )
             (?= [.,;:)*]*+ (?![!\#-&(-\[\]-_a-~]) ) (?: [ ]? [A-Za-z\xc3-\xe1\xe4-\xed] )?"""
        % (synonyms.SYNONYM, synonyms.OWNER, synonyms.COPULA, synonyms.COPULA),
        sentences.is_password_after_synonym,
        positive_example="Mein Passwort ist «hunter2!x». 密码是«Tr0ub4dor»。",
        negative_example="Das Passwort ist falsch. 密码是SHA256。",
        is_distinctive=sentences.is_linked_password,
    ),
    Rule(
        "a wallet's seed phrase",
        (
            rb"(?i)(?:mnemonic|seed|(?:recovery|from)[ _-]?phrase)(?:[ _-]?(?:phrase|words))?"
            rb"""(?: is|[ :=("'`*\\])+(?:[a-z]{3,} ){6}""",
        ),
        rb"""(?i: mnemonic | seed | (?:recovery|from)[ _-]?phrase ) (?i: [ _-]?(?:phrase|words) )?
             (?: [ ]is | [ :=("'`*] ){1,8}+ (?P<value> %b ) (?![ ]?\w)"""
        % values.SEED_PHRASE,
        tokens.is_seed_phrase,
        positive_example="Seed phrase: «" + "apple river stone " * 3 + "apple river stone»",
        negative_example="mnemonic: every good boy deserves fudge",
        is_conclusive=True,
    ),
    Rule(
        "a user and a password in a sentence",
        (rb"(?i)(?:log ?in|sign in|cred(?:ential)?s)(?: with| as| are| is|:) [\w.@-]+ ?[:/]",),
        rb"""\b (?i: (?:log[ ]?in|sign[ ]in) (?:[ ]with|[ ]as|[ ]is|:)
                   | cred(?:ential)?s (?:[ ]are|:) )
             [ ] [\w.@-]{1,64}+ (?: [:/] | [ ]/[ ] ) (?P<value> [^\s"'`\\/]{6,200}? )
             (?= [.,;:)*]*+ (?![^\s"'`\\]) )""",
        sentences.is_password_after_user,
        positive_example="Log in with admin / «hunter2!x».",
        negative_example="Sign in with google/oauth2. Credentials: config/prod2.json",
    ),
    Rule(
        "a PIN in a sentence",
        (prefilters.NAMED_PIN,),
        rb"""\b (?P<name> PIN (?i:[ ](?:code|number))? | (?<=[Mm]y[ ]) pin ) (?: [ ]is:? | : ) [ ]
             ["'*`]*+ (?P<value> \d++ ) (?![.,-]?\w)""",
        tokens.accept_any,
        positive_example="My PIN is «4821».",
        negative_example="The PIN is 4 digits. Bengaluru, PIN code: 560001",
    ),
    Rule(
        "a random value after its name",
        (prefilters.NAMED_VALUE, prefilters.RANDOM_VALUE),
        rb"""(?<![\w./-]) (?P<name> (?i:api[ ])? [\w.-]{1,80}+ )
             (?! [ ] [0-9a-f]{8}-[0-9a-f]{4}- )
             (?: </key> | [\s"'`*:=?|>(\[!<] | , (?=[ ]b?["']) | \b(?:%b)\b(?![+/.-]) ){1,60}
             (?<![\w-]) (?P<value> [\w+/~-]++ (?: [.:][\w+/~-]++ )*+ =*+ ) (?![\w(\[])
        """
        % prefilters.SEPARATOR_WORDS,
        sentences.is_secret_in_prose,
        positive_example="My API key is «a1b2c3d4e5f6g7h8i9».",
        negative_example="The password is hashed with pbkdf2_sha256.",
    ),
)
