"""Rules for credentials that source code passes to a function by position."""

from relay._redaction import prefilters
from relay._redaction.rule import Rule
from relay._redaction.rules.subpatterns import QUOTED
from relay._redaction.validators import assignments

_ARGUMENT = (
    rb"""(?: "[^"\n]{0,200}+" | '[^'\n]{0,200}+' | \{[^{}\n]{0,200}+\} | [\w.$]++ ) , [ ]?"""
)
#: The ends of functions' names, by the number of arguments before their credential.
_FUNCTIONS = (
    rb"Fernet|hashpw|checkpw",
    rb"(?:auth|Credentials)\.basic|WiFi\.begin|jwt\.(?:sign|verify|encode|decode)|simple_bind_s",
    rb"Manager\.getConnection|mysqli(?:_connect)?|PDO|Sequelize|PlainAuth"
    rb"|objects\.create_(?:super)?user",
)

RULES = (
    Rule(
        "the password of a user and password pair",
        (rb"""(?i)(?:auth ?= ?|(?:auth|login|credentials?|authenticate))[(\[][^,()]*, ?\\*["']""",),
        rb"""(?: (?i:auth) [ ]?=[ ]? [(\[] | (?: Auth | \.auth | \.login | Credentials? ) \( )
             (?: ["'][^"'\n]{0,100}+["'] | [\w.]++ ) , [ ]? (?=["'][^\n]{1,200}?["'][)\]])"""
        + QUOTED,
        assignments.is_login_argument,
        positive_example='requests.get(url, auth=("ann", "«hunter2»"))',
        negative_example='requests.get(url, auth=("user", "pass"))',
        is_conclusive=True,
    ),
    Rule(
        "the argument of a function that is named after it",
        (rb"""(?i)(?:password|secret|token|key)\(b?\\*["']""" + prefilters.SUSPECT_VALUE,),
        rb"""(?: (?<![A-Za-z]) (?i: set | with | check | hash | make | verify ) _? | \.(?=pass) )
             (?P<name> \w{1,80}+ ) \("""
        + QUOTED,
        assignments.is_secret_argument,
        positive_example='source.setPassword("«hunter2»")',
        negative_example='get_password("account1"), set_key("a1b2c3d4e5f6g7h8i9", 1)',
    ),
    Rule(
        "an argument of a known function",
        tuple(rb"(?:%b)\(" % names for names in _FUNCTIONS),
        rb"(?: %b )"
        % b"|".join(
            rb"(?:%b) \( (?:%b){%d}" % (names, _ARGUMENT, argument_count)
            for argument_count, names in enumerate(_FUNCTIONS)
        )
        + QUOTED,
        assignments.is_login_argument,
        positive_example='DriverManager.getConnection(url, "root", "«hunter2»")',
        negative_example='create_user("Ann", "Smith", "ann1@example.com")',
    ),
)
