"""Rules for credentials in URLs, HTTP headers, cookies and forms."""

from relay._redaction import prefilters
from relay._redaction.rule import Rule
from relay._redaction.rules.subpatterns import QUOTED, UNQUOTED, WORD_START
from relay._redaction.validators import assignments, tokens

RULES = (
    Rule(
        "a bearer token",
        (rb"(?i)bearer +" + prefilters.SUSPECT_VALUE,),
        WORD_START + rb"(?i:bearer) [ ]{1,4} (?P<value> [\w~+/-] [\w.~+/|:-]{7,} (?<![.:]) =*+ )",
        tokens.is_scheme_token,
        positive_example="sent Bearer «a1b2c3d4e5» to it",
        negative_example="standard bearer responsibilities",
    ),
    Rule(
        "an Authorization header",
        (prefilters.AUTHORIZATION_HEADER,),
        rb"""(?i: authorization ["']?\]? [ ]*[:=][ ]* ["']? [a-z-]{3,12} ) [ ] """ + UNQUOTED,
        tokens.is_authorization_token,
        positive_example="Authorization: Basic «dXNlcjpwYXNz»",
        negative_example="Authorization: Bearer <token>",
        is_conclusive=True,
    ),
    Rule(
        "a Cookie header",
        (prefilters.COOKIE_HEADER,),
        rb"""(?<!\w) (?i: (?P<set>set-)? cookie ) ["']? : [ ]? ["']?
             (?P<value> %b (?(set) | (?: ;[ ]? %b )*+ ) )"""
        % ((rb"""[\w.%-]++ = [^\x00-\x20"'`\\;]*+""",) * 2),
        tokens.is_secret_cookie,
        positive_example="Cookie: «sid=abc; theme=dark»\nHost: x",
        negative_example="Cookie: name=${value}",
        is_conclusive=True,
    ),
    Rule(
        "a password in a URL",
        (rb"""(?::|\\)/\\*/[^\s/:"]*:[^\s"@]+@""",),
        rb""":// (?!git@) [^\x00-\x20/:?\#"'\\\[]{0,256}+ : (?! \d{1,5} [/?\#,] )
             (?P<value> [^\x00-\x20"'\\@]{1,512}+
                        (?: @[^\x00-\x20"'\\@/]{1,64}+ (?=@) )*+ ) @ (?!sha\d+:) [\w\[$%{]
        """,
        tokens.is_url_password,
        positive_example="postgres://app:«x/hunter2»@db:5432/main",
        negative_example="https://example.com:8080/@ann and redis://user:password@host",
        is_conclusive=True,
    ),
    Rule(
        "a token as a URL's user",
        (rb"/\\*/[\w-]{20}[\w-]*:?@",),
        rb"(?<!ssh) :// (?P<value> [\w-]{20,512}+ ) :? @",
        tokens.is_random_value,
        positive_example="https://«a1b2c3d4e5f6a7b8c9d0e1f2»@example.com/repo.git",
        negative_example="ssh://continuous-integration-user@example.com",
    ),
    Rule(
        "a URL whose path is a credential",
        (rb"hooks\.slack\.com|/webhooks\\*/\d|/IncomingWebhook|\.g\.alchemy\.com|\.infura\.io",),
        rb"""(?: hooks\.slack\.com/\w+/\w+/\w+/ (?:\d+/)? | discord(?:app)?\.com/api/webhooks/\d+/
               | /IncomingWebhook/ | \. (?: g\.alchemy\.com | infura\.io (?:/ws)? ) /v\d/ )
             (?P<value> [\w-]{16,}+ )""",
        tokens.is_random_value,
        positive_example="https://hooks.slack.com/services/T01/B02/«a1B2c3D4e5F6g7H8i9J0k1L2»",
        negative_example="https://hooks.slack.com/services/T01/B02/XXXXXXXXXXXXXXXXXXXXXXXX",
    ),
    Rule(
        "a parameter in a URL",
        (prefilters.PARAMETER,),
        rb"""[?&] (?! \w\. ) (?P<name> [\w.-]{1,80}+ ) = (?![=!])
             (?P<value> [^\x00-\x20"'`\\&\#<>(),;]++ )""",
        assignments.is_secret_url_parameter,
        positive_example="https://example.com/v1?api_key=«abc»&q=1",
        negative_example="https://example.com/v1?page_token=a1b2c3d4e5f6g7h8&api_key={key}",
    ),
    Rule(
        "a URL's key or signature",
        (prefilters.PARAMETER, rb"(?:[?&]|\\u0026)appid="),
        rb"[?&] (?: key | sig | appid (?= =[0-9a-f]{32} ) ) = (?P<value> [\w%+/=-]{8,}+ )",
        tokens.is_url_signature,
        positive_example="https://example.com/v1?q=1&key=«a1b2c3d4e5»",
        negative_example="https://example.com/v1?key=created_at",
    ),
    Rule(
        "an authorization code in a URL",
        (rb"(?:[?&]|\\u0026)code=",),
        # Without a login's path or parameter, the value may be source code or a tracking number.
        rb"""(?: (?i: callback | /cb | auth | redirect | login | sign-?in | reset | verif | /api/ )
                 [^\s"']{0,100}? [?&] code=
               | [?&] code= (?= [\w%+/=-]{32,2000}+ &(?:state|scope|session_state)= ) )
             (?P<value> [\w%+/=-]{32,}+ )""",
        tokens.is_url_signature,
        positive_example="https://example.com/callback?code=«q7Lm2Xv9Rt4Kp8Zw3Nb6q7Lm2Xv9Rt4K»",
        negative_example="https://example.com/play?code=aW1wb3J0IG9zCnByaW50KG9zLmdldGN3ZCgpKQ==",
    ),
    Rule(
        "a value that is typed into a form field",
        (prefilters.FORM_FILL,),
        rb"""(?P<delimiter>["']) (?P<description> (?:(?!(?P=delimiter))[^\n]){3,200}+ )
             (?P=delimiter)
             (?: (?: [ ]?\} )? \)\.(?:fill|type|send_?[kK]eys)\(
               | ,[ ]? (?=["'][^\n]{1,200}?["']\)) )"""
        + QUOTED,
        assignments.is_secret_argument,
        positive_example="page.fill('#password', '«hunter2»')",
        negative_example="page.fill('#user', 'hunter2')",
    ),
    Rule(
        "the value of an HTML input",
        (rb"""(?i)(?:type|name|id)=[\\"']*[\w-]*(?:password|secret|token|key)[^<>]* value=""",),
        rb"""<input (?=[^<>]{0,300}? \b(?P<description> type=["']?password
                                     | (?:name|id)=["'][\w-]*(?i:password|secret|token|key) ) )
             [^<>]{0,300}? [ ]value="""
        + QUOTED,
        assignments.is_secret_argument,
        positive_example='<input type="password" name="p" value="«hunter2»">',
        negative_example='<input type="text" name="user" value="hunter2">',
    ),
    Rule(
        "a cookie in a cookie file",
        (rb"(?:TRUE|FALSE)(?:\t|\\+t)/",),
        rb"""\t /\S*+ \t (?:TRUE|FALSE) \t \d++ \t \S++ \t
             (?P<value> \S+? ) (?= (?: " ["\]}),]{0,8}+ )? (?!\S) )""",
        tokens.is_password_like_value,
        positive_example="example.com\tTRUE\t/\tTRUE\t0\tsid\t«a1b2c3d4e5»",
        negative_example="example.com\tTRUE\t/\tTRUE\t0\ttheme\tdark",
    ),
)
