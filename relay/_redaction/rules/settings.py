"""Rules for named values in configuration files and source code."""

from relay._redaction import prefilters
from relay._redaction.rule import Rule
from relay._redaction.rules.subpatterns import (
    NAME,
    QUOTED,
    SHELL_WORD,
    UNQUOTED,
    VALUE_CHAR,
    VARIABLE,
)
from relay._redaction.validators import assignments, sentences, tokens

RULES = (
    Rule(
        "a variable in an environment file",
        (prefilters.VARIABLE, prefilters.NAMED_VALUE),
        VARIABLE
        + rb"= (?!=) "
        + SHELL_WORD.replace(b"%b++" % VALUE_CHAR, b"%b+ (?<![,;)])" % VALUE_CHAR),
        assignments.is_secret_setting,
        positive_example="HOME=/root\nDB_PASSWORD=«correct-horse»\nDEBUG=1",
        negative_example="API_KEY=$API_KEY SORT_KEY=created_at SECRET_KEY=config.secret_value",
    ),
    Rule(
        "a variable in a Dockerfile",
        (prefilters.PARAMETER,),
        rb"\b ENV [ ]+" + VARIABLE + rb"[ ]+" + SHELL_WORD,
        assignments.is_secret_setting,
        positive_example="ENV DB_PASSWORD «correct-horse»",
        negative_example="ENV DB_PASSWORD_FILE /run/secrets/db",
    ),
    Rule(
        "a quoted value",
        (prefilters.NAMED_VALUE, prefilters.SCRAMBLED_VALUE, prefilters.NUMERIC_PASSWORD),
        NAME
        + rb"""["']?\]? (?: :[ ]? [\w\[\]|.\ ]{1,40}? (?==) )? [ ]{0,32}+ (?: => | := | [:=] ) [ ]*+
               (?: Secret\w*\( )?"""
        + QUOTED,
        assignments.is_secret_quoted,
        positive_example='api_key: str = "«a1b2c3d4e5f6g7»"',
        negative_example="login(username='test', password='secret')",
    ),
    Rule(
        "a quoted value in a declaration of Go, Rust, C, R, Objective-C or Pydantic",
        (
            rb"(?i)(?:password|secret|token|key)(?: string =|\[\d*\] ?=|: &[' a-z]*str =| <- "
            rb"| :?= (?:[@N]\\*[\"']|\[\]byte\(|String::)|(?:: \w+)? = Field\(default=)",
        ),
        NAME
        + rb"""(?: [ ]string | \[\d*\] | :[ ] [&'\w ]{1,20}? )? [ ]? (?: :?= | <- ) [ ]?
               (?: [@N] | \[\]byte\( | String::from\( | Field\(default= )?"""
        + QUOTED,
        assignments.is_secret_quoted,
        positive_example='char password[] = "«hunter2»"; secret := []byte("«a1b2c3d4e5f6g7»")',
        negative_example='const TOKEN_KEY: &str = "session_v2";',
    ),
    Rule(
        "the argument of a class that wraps a secret",
        (rb"""(?i)(?:password|secret|token|key)[\\"']* ?[:=] ?(?-i:Encr|Sec[ru]|Sens)""",),
        NAME
        + rb"""["']? [ ]? [:=] [ ]? (?: Encrypted | Secret | Secure | Sensitive ) \w*+
               \( (?: (?:data|value) = )?"""
        + QUOTED,
        assignments.is_secret_argument,
        positive_example='{"secret": EncryptedField(data="«a1b2c3d4e5f6g7h8i9»")}',
        negative_example='password = EncryptedField("password_v2")',
    ),
    Rule(
        "a line of a settings file",
        (prefilters.NAMED_VALUE, prefilters.VARIABLE),
        rb"(?m:^) [\s\d:|>+-]{0,40}+"
        + NAME
        + rb"[ ]*+ [:=] [ ]*+ (?P<value> %b++ ) (?<![,;])" % VALUE_CHAR,
        assignments.is_secret_assignment,
        positive_example="database:\n  password: «Xk3&hunter)2»",
        negative_example="private_key: ed25519.Ed25519PrivateKey",
    ),
    Rule(
        "an unquoted passphrase",
        (rb"(?i)(?:password|passphrase|secret): [a-z]+-[a-z]+-[a-z]", prefilters.PASSPHRASE),
        NAME
        + rb"""(?: (?P<colon> :[ ] ) | [ ]?=[ ]? )
               (?P<value> [a-z]{3,}+
                          (?: (?:[ ][a-z]{3,}+){3,}+ | (?(colon) (?:-[a-z]{3,}+){2,}+ | (?!) ) ) )
               (?= ["'\r\n] | [ ]+\# | \Z )""",
        assignments.is_unquoted_passphrase,
        positive_example="database:\n  password: «correct-horse-battery»",
        negative_example="password: your-password-goes-there\nsecret: shop-tls-cert",
    ),
    Rule(
        "a quoted password of ordinary words",
        (prefilters.PASSPHRASE, prefilters.ASSIGNED_WORD),
        rb"(?: (?<![\w-]) (?P<option>--) | (?<![\w.-]) ) (?P<name> [\w.-]{1,80}+ )"
        rb"""(?(option) [ =] | ["']?\]? [ ]{0,32}+ (?: :[ ]?str[ ]? )?
                             (?: => | := | [:=] ) [ ]*+ )""" + QUOTED,
        assignments.is_quoted_passphrase,
        positive_example='passphrase = "«correct horse battery staple»"',
        negative_example='password: "Enter your password", passphrase: "Mot de passe"',
        is_distinctive=assignments.is_distinctive_passphrase,
    ),
    Rule(
        "a word as the password below a user's name",
        (rb"user(?:name)?: [\w.@-]+(?:\s|\\+[rn])+password: [a-z]{5}",),
        rb"""user(?:name)?:[ ] (?! (?:any|str|string|text|unknown) \s )
             [\w.@-]++ \r?\n [ ]*+ password:[ ]
             (?P<value> [a-z]{5,}+ ) (?= ["'\r\n] | [ ]+\# | \Z )""",
        assignments.is_login_password,
        positive_example="db:\n  username: app\n  password: «sunshine»\n",
        negative_example="username: string\npassword: string\nuser: bytes\npassword: bytes",
    ),
    Rule(
        "a word as the password in a settings file",
        (prefilters.SETTING_WORD,),
        # In code, such a line is indented if it has "=", and an argument ends with "," or ")".
        rb"""(?: (?<=[ =,]) (?<![ \t\n][ ]) (?P<inline> (?P<option>--)? )
               | (?<![^\n"'\t:\x92]) [\d|+-]{0,40}+ (?P<indent> [ -]++ )? )
             (?P<name> (?P<directive> requirepass | masterauth | rootpw | bindpw )
                     | (?!-) [\w.-]{0,80}? (?i: pass(?:word|phrase) | [_.]pass ) )
             (?(inline) = | (?(directive) [ ]++ | (?: :[ ] | (?(indent) (?!) | [ ]?=[ ]? ) ) ) )
             (?P<value> [a-z]{5,}+ ) (?! \s{1,80}+ [)}] )
             (?= ["'\r\n] | [ ]++\# | \Z | (?(option) [ ] | (?!) )
               | (?(inline) [ &,][\w.-]++= | (?!) ) )""",
        assignments.is_setting_word,
        positive_example="db:\n  password: «sunshine»\n[client]\npassword = «dragon»",
        negative_example="password: string\n    password = entry\nf(password=entry)",
        is_distinctive=lambda _: False,
    ),
    Rule(
        "a password after a directive",
        (prefilters.NAMED_VALUE, rb"(?:password|secret) \d \S"),
        rb"""(?: \#define[ ]++ (?P<macro>) | (?<![\w.-]) (?P<option>-)? ) (?P<name> \w{1,80}+ )
             (?(macro) [ \t]++ (?=")
             | (?i: (?<=password) | (?<=_pass) | (?<=secret) (?=[ ]\d[ ]) ) (?:[ ]\d)? [ ] )
             ["']? (?P<value> [^\s"'\\]++ ) (?<![.,:;)]) (?(option) | (?= ["'\r\n] | \Z ) )""",
        sentences.is_directive_password,
        positive_example='username ann password 0 «Tr0ub4dor»\n#define API_KEY "«a1b2c3d4e5f6g7»"',
        negative_example='#define PASSWORD_ALGORITHM "argon2"\nauth password sha256',
        is_distinctive=sentences.is_linked_password,
    ),
    Rule(
        "a random value after a caption",
        (rb"(?i)\w key(?: \d)?\**:\** `?[\w+/-]{16}",),
        rb"""(?<![\w-]) (?P<description> \w++ [ ] (?i:key) (?:[ ]\d)? ) \**+ : \**+ [ ] `?
             (?P<value> [\w+/-]++ =*+ )""",
        tokens.is_random_value,
        positive_example="Unseal Key 1: «a1b2c3d4e5f6g7h8i9»",
        negative_example="Public key: a1b2c3d4e5f6g7h8i9",
    ),
    Rule(
        "a value under a caption in a Python literal",
        (rb"(?i)(?:\w key|(?:key|password) \([\w /-]+\))': '" + prefilters.SUSPECT_VALUE,),
        rb"' (?P<description> \w++ [ ] [\w ()/-]{1,60}+ ) ':[ ]" + QUOTED,
        assignments.is_secret_literal,
        positive_example="{'user': 'ann', 'OpenAI Key': '«a1b2c3d4e5f6g7h8i9»'}",
        negative_example="{'Primary Key': 'a1b2c3d4e5f6g7h8i9'}",
    ),
    Rule(
        "an unquoted value",
        (prefilters.NAMED_VALUE,),
        rb"(?P<template> (?<=\$\{) )?"
        + NAME
        + rb"""["']? [ ]{0,32}+ (?P<shell> :- | (?(template) : | (?!) ) )? (?(shell)|[:=])
               [ ]{0,32}+ (?![=>:!]) (?(template) (?![+?]) )"""
        + UNQUOTED
        + rb"(?(shell) | (?P<code> [(\[{}] )? )",
        assignments.is_secret_unquoted,
        positive_example="host=db password=«hunter2» user=app",
        negative_example="mount(credentials=s3_credentials, password=hash1(text))",
    ),
    Rule(
        "the argument after the name",
        (prefilters.NAMED_VALUE,),
        rb"""\( \s*+ ["'] (?P<name> [\w.-]{1,80}+ ) ["'] , \s*+ (?: default [ ]?=[ ]? )?"""
        + QUOTED,
        assignments.is_secret_argument,
        positive_example='os.getenv("TAVILY_API_KEY", "«a1b2c3d4e5f6g7h8i9»")',
        negative_example='fields = ("password", "last_login_2")',
    ),
    Rule(
        "a default after the name",
        (prefilters.NAMED_VALUE,),
        NAME + rb"""["']?[)\]]? [ ]* (?: \|\| | \?\? | or ) [ ]*""" + QUOTED,
        assignments.is_secret_argument,
        positive_example="process.env.API_KEY || '«a1b2c3d4e5f6g7h8i9»'",
        negative_example="process.env.API_KEY || 'not-configured-yet'",
    ),
    Rule(
        "a name and a value, side by side",
        (prefilters.NAME_VALUE_PAIR,),
        rb"""(?i:name|key) ["']? [ ]? [:=>] [ ]* ["']? (?P<name> [\w.-]{1,80}+ )
             (?: [\s"',]++ | </\w+>\s*+< ) (?i:value) ["']? [ ]? [:=>] [ ]*+ (?!\() """
        + SHELL_WORD.replace(VALUE_CHAR, rb"(?: (?![<,}]) %b )" % VALUE_CHAR),
        assignments.is_secret_setting,
        positive_example="- name: DB_PASSWORD\n  value: «correct-horse»",
        negative_example="- name: DB_PASSWORD\n  valueFrom: {secretKeyRef: db}",
    ),
    Rule(
        "an XML element",
        (prefilters.NAMED_VALUE,),
        rb"""< (?: \w++: | \w++[ ](?:name|key)=" )? (?P<name> [\w.-]{1,80}+ ) "? >
             (?P<value> [^<\s]++ ) </""",
        assignments.is_secret_literal,
        positive_example="<password>«hunter2»</password>",
        negative_example="<password>${env.PASSWORD}</password>",
    ),
    Rule(
        "a value that an annotation separates from its name",
        (
            rb"(?i)(?:password|secret|token|key): (?:!!|&[\w-]+ )",
            rb"""(?i)(?:password|secret|token|key)\\*" (?:\{ *[dst]|\[(?:ref|active))""",
        ),
        # A YAML tag or anchor, a one-line HCL block, or an accessibility tree's attributes.
        rb"""(?: (?P<block> \b (?:variable|textbox) [ ]" ) | (?<![\w.-]) )
             (?P<description> (?(block) [^"\n]{1,80}+ | [\w.-]{1,80}+ ) )
             (?(block) "[ ] (?: \{ [^{}\n]{0,200}? \b default [ ]*+=[ ]*+ (?=")
                              | (?: \[[\w=]++\] [ ]? ){1,4} :[ ] )
                     | :[ ] (?: (?:!!|&) [\w-]++ [ ] ){1,2}+ (?<!&mut[ ]) )"""
        + SHELL_WORD,
        assignments.is_secret_argument,
        positive_example="password: &default !!str «hunter2»",
        negative_example="password: !Ref Database2\nsecret: &mut Sha256Key",
    ),
    Rule(
        "a netrc entry",
        (rb"login[ \t]+[^\s\\]+(?:\s|\\+[nrt])+password",),
        rb"(?: \bmachine\s+\S+ | (?m:^)default ) \s+ login\s+\S+\s+ password[ \t]+" + SHELL_WORD,
        tokens.is_non_generic,
        positive_example="machine example.com login ann password «correct-horse»",
        negative_example="The default login and password are in the manual.",
        is_conclusive=True,
    ),
)
