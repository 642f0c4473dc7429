"""Rules for credentials in shell commands. `commands.py` has each program's own options."""

from relay._redaction import prefilters
from relay._redaction.commands import STDIN_READER
from relay._redaction.rule import Rule
from relay._redaction.rules.subpatterns import MAYBE_QUOTED, QUOTED, SHELL_WORD, VALUE_CHAR
from relay._redaction.validators import assignments, tokens

RULES = (
    Rule(
        "a command's option",
        (prefilters.PARAMETER, prefilters.NAMED_VALUE),
        rb"""(?<![\w-]) -- (?P<name> [\w-]{1,80}+ ) (?: [ =] | ["'],[ ]? ) (?!["']?-)"""
        + MAYBE_QUOTED,
        assignments.is_secret_option,
        positive_example="mysql --password «s3cr3tpw» -h db",
        negative_example="--password PASSWORD  the password to use",
    ),
    Rule(
        "a setting in the CPAN shell",
        (rb"o conf \w*pass",),
        rb"\b o[ ]conf[ ] (?P<name> \w{1,80}+ ) [ ]" + MAYBE_QUOTED,
        assignments.is_secret_option,
        positive_example="o conf proxy_pass «q7Lm2Xv9Rt4Kp8Zw»",
        negative_example="o conf password PASSWORD",
    ),
    Rule(
        "a key as curl's user",
        (rb""" (?:-u|--user) [\\"']*[\w-]{16}""",),
        rb"""[ ] (?: -u | --user ) [ ] ["']? (?P<value> [\w-]{16,}+ ) : (?! %b )""" % VALUE_CHAR,
        tokens.is_random_value,
        positive_example="curl -u «a1b2c3d4e5f6g7h8i9»: https://example.com",
        negative_example="curl -u continuous-integration: https://example.com",
    ),
    Rule(
        "a password that is piped into a command",
        (STDIN_READER,),
        rb"""(?: \b (?:echo|printf) (?: [ ]-[ne]+ | [ ]["']?%%s(?:\\n)?["']? )?+ [ ]++ | <<<[ ]*+ )
             (?P<quote>["'])?
             (?: [\w.-]++ : (?=[^|\n]{1,200}+ \|[ \w]{0,20} chpasswd) )?
             (?P<value> (?(quote) (?:(?!(?P=quote))[^\n]){1,4096}+ | [^\s|"']++ ) ) ["']?
             (?:[ ]2>\S++)?+ [ ]*+ (?:\\\n\s*+)? \| (?!\|)
             # An intermediate stage may use the value as a query, and output another.
             (?: [^\n|;&] | (?<=[\\|])\n | (?P<doubt> \|(?!\|) ) ){0,200}? (?-x:%b)"""
        % STDIN_READER,
        tokens.is_non_generic,
        positive_example="echo '«hunter2»' | docker login -u ann --password-stdin",
        negative_example="echo $TOKEN | docker login --password-stdin; echo hunter2 | wc",
        is_conclusive=True,
    ),
    Rule(
        "a password that is redirected into a command",
        (STDIN_READER,),
        rb"""(?: (?-x:%b) [^\n|;&<]{0,200}+ (?: <<<[ ]*+ | <<-?[ ]?["']?\w++["']?\n\s*+ )
               | <<-?[ ]?["']?\w++["']? [ ]?\| [^\n]{0,200}? (?-x:%b) [^\n]{0,200}+ \n\s*+ )"""
        % (STDIN_READER, STDIN_READER)
        + SHELL_WORD,
        tokens.is_non_generic,
        positive_example="gh auth login --with-token <<< «a1b2c3d4e5»",
        negative_example="gh auth login --with-token < token.txt",
        is_conclusive=True,
    ),
    Rule(
        "a PowerShell secure string",
        (rb"(?i)ConvertTo-SecureString",),
        rb"""(?i: ConvertTo-SecureString (?:[ ]-\w++)*+ [ ]
                | (?= ["'][^"'\n]{1,200}+["'] [ ]?\|[ ]? ConvertTo-SecureString ) ) (?!"\$)"""
        + QUOTED,
        tokens.is_url_password,
        positive_example="ConvertTo-SecureString '«sunshine»' -AsPlainText -Force",
        negative_example='ConvertTo-SecureString "$plainText" -AsPlainText -Force',
        is_conclusive=True,
    ),
)
