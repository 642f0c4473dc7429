"""Rules for passwords in connection strings and database statements."""

from relay._redaction import prefilters
from relay._redaction.rule import Rule
from relay._redaction.rules.subpatterns import QUOTED, SHELL_WORD
from relay._redaction.validators import tokens

RULES = (
    Rule(
        "a password in a data source name",
        (
            rb"@(?:tcp[46]?|unix|cloudsql)\(",
            rb"jdbc:oracle:",
            rb"@[\w.-]+:\d\d",
            rb"\w@\\*/\w",
            prefilters.HOST_AND_PATH,
        ),
        rb"""(?: oracle:\w++:\w++/
               | (?<![^\s"'=(`]) (?!(?i:mailto|sips?|xmpp|npm|jdbc|from|to|\d+):)
                 [\w.-]{1,64}+ : (?!//) )
             (?P<value> [^\s"'\\@]{1,256}+ (?: @[^\s"'\\@/(]{1,64}+ (?=@) )*+ )
             @ (?: (?:tcp[46]?|unix|cloudsql)\( | //?\w
                 | (?P<doubt> (?!sha\d) (?: [\w.-]++ | \[[\w:]++\] )
                             (?: :\d{2,5}\b | /\w ) ) )""",
        tokens.is_data_source_password,
        positive_example="dsn: app:«hunter2»@tcp(db:3306)/shop",
        negative_example="user:password@tcp(db)/shop alpine:3@sha256:98 scp ann@db:22",
        is_conclusive=True,
    ),
    Rule(
        "a password in an Oracle connect string",
        (rb"@(?:\\*/\\*/)?[\w.-]+:\d{4}\\*/", rb"""(?i)conn(?:ect)?[ (][\\"']*\w+\\*/[^\s/@]+@"""),
        rb"""(?: (?P<statement> \b (?i:conn(?:ect)?) [ (] ["']? ) | (?<![^\s"'=(`]) ) \w{1,64}+ /
             (?P<value> [^\s"'\\@/:]{1,256}+ ) @ (?(statement) | (?://)? [\w.-]++ :\d{4}/ )""",
        tokens.is_password_like_value,
        positive_example="CONNECT scott/«hunter2»@orcl",
        negative_example="uses: actions/setup2go@v4",
    ),
    Rule(
        "a line of a PostgreSQL password file",
        (rb":(?:\d?[56]43\d|\*):[\w*-]+:[\w*.@-]+:",),
        rb"""(?<![^\s"'>]) (?: [\w.-]++ | \* ) : (?: \d?[56]43\d | \* )
             : [\w*-]++ : (?!\d) [\w*.@-]++ :
             (?P<value> (?: \\[:\\] | [^\s"'\\:] )++ ) (?= ["'\r\n] | \Z )""",
        tokens.is_url_password,
        positive_example="db.example.com:5432:*:app:«sunshine»",
        negative_example="*:5432:shop:app:password\n2001:5432:ab:cd:ef:1:2:3",
    ),
    Rule(
        "a password in a Redis directive or command",
        (rb"requirepass|masterauth", rb"""(?:^|[\n"n]|> )AUTH """),
        rb"""(?: \b (?:requirepass|masterauth) (?: [ ]++ | ["'],[ ]? )
               | (?: (?P<doubt>(?m:^)) | >[ ] ) AUTH [ ] (?: [\w-]++ [ ] )?+
                 (?= \S*[a-z] \S*+ \r?(?m:$) ) )"""
        + SHELL_WORD,
        tokens.is_password_like_value,
        positive_example="requirepass «hunter2»",
        negative_example="Set requirepass first.\nAUTH failed for user12\nAUTH XOAUTH2",
        is_conclusive=True,
    ),
    Rule(
        "a password in a connection string",
        (rb"(?i); ?(?:password|pwd)=",),
        rb"""(?i: \b (?:server|source|id|uid|user|username|database|catalog|port) = [^;\n"']{1,200}+
                  ; [ ]? (?:password|pwd) = )
             (?P<brace> \{ (?=[^}]*[^\w}]) )? (?P<value> (?(brace) [^}\n]++ | [^;\s"'\\]++ ) )""",
        tokens.is_url_password,
        positive_example="Server=db;User Id=sa;Password=«sunshine»;Encrypt=true",
        negative_example="Server=db;Uid=sa;Pwd={password};",
        is_conclusive=True,
    ),
    Rule(
        "a password in an SQL statement",
        (rb"""(?i)identified (?:by \\*["']|with )|password[ (]\\*'|set password""",),
        rb"""(?: (?i: identified (?:[ ]with[ ]\w++)? [ ]by[ ] ) (?=["'])
               | (?i: set[ ]password (?:[ ]for[ ]\S{1,100}+)? [ ]?=[ ]? ) (?=')
               | (?: (?i: \b(?:with|encrypted|login|(?:user|role)[ ]\S{1,64}+) [ ]password )
                   | \bPASSWORD ) [ (] (?=') )"""
        + QUOTED,
        tokens.is_sql_password,
        positive_example="ALTER ROLE app WITH PASSWORD '«sunshine»';",
        negative_example="It is identified by 'name'. CREATE USER a IDENTIFIED BY 'password';",
        is_conclusive=True,
    ),
)
