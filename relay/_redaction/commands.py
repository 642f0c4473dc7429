"""Finds the passwords in a command line, which may be shell text or a list of arguments.

An option with a credential name, such as ``--password``, needs no knowledge of its program, so
`rules/` and `fields.py` find it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from relay._redaction import values
from relay._redaction.edits import Edit
from relay._redaction.labels import NameClassifier
from relay._redaction.patterns import compile_lazily


class _Syntax(NamedTuple):
    """How some programs take a password. Each field is a regular expression."""

    programs: bytes
    #: Matches the arguments, each followed by a newline, up to the password's first character.
    prefix: bytes


def _build_option(options: bytes) -> bytes:
    """Return the pattern for an option whose value is attached or is the next argument."""
    return rb"^(?:%b)[=\n]?+" % options


_SYNTAXES = (
    _Syntax(rb"mysql[a-z]*|mariadb(?:-[a-z]+)?|7z[ar]?|unrar", rb"^-p(?!\n)"),
    _Syntax(rb"mysqladmin", rb"^password\n"),
    # "login" is a subcommand of docker, podman, helm, az, oc and others.
    _Syntax(rb"login|mongo[a-z]*|twine|cqlsh|cypher-shell", rb"^-p[=\n]"),
    _Syntax(rb"sshpass", rb"\A-p\n?+"),
    _Syntax(rb"sqlcmd|bcp|zip|unzip|mosquitto_[ps]ub|ipmitool", _build_option(rb"-P")),
    _Syntax(rb"redis-cli|valkey-cli", rb"^(?:-a|(?i:auth))\n"),
    _Syntax(rb"ldap[a-z]+", _build_option(rb"-w")),
    _Syntax(rb"ssh-keygen", rb"^-[NP]\n"),
    _Syntax(rb"openssl", rb"^(?:-k\n|pass:)"),
    _Syntax(rb"keytool|jarsigner", rb"^-(?:src|dest)?(?:store|key)pass\n"),
    _Syntax(rb"smbclient|rpcclient", _build_option(rb"-U|--user") + rb"[^%\n]*+%"),
    _Syntax(rb"htpasswd", rb"^-[ac-zA-Z]*+b[a-zA-Z]*+\n(?:.*\n)+(?=.+\n\Z)"),
    _Syntax(rb"rabbitmqctl", rb"^(?:add_user|change_password)\n.+\n"),
    _Syntax(rb"sqlplus|expdp|impdp", rb"^\w+/(?=[^@\n]+)"),
    _Syntax(rb"lftp", _build_option(rb"-u") + rb"[^,\n]*+,"),
    _Syntax(rb"curl", _build_option(rb"--(?:proxy-)?user|-[a-zA-Z]{0,10}?[uU]") + rb"[^:\n]*+:"),
)
# These programs' names are too common for a prefilter.
_COMMON_NAME_SYNTAXES = (
    _Syntax(rb"gh", rb"\Asecret\nset\n(?:.*\n)*?(?:--body|-b)[=\n]"),
    _Syntax(
        rb"aws|az",
        rb"\A(?=(?s:.*?)(?<!--)(?i:(?:secret|passw(?:or)?d|token|key)s?(?![a-z])|SecureString))"
        rb"(?:.*\n)*?--value[=\n]",
    ),
    _Syntax(rb"aws|npm|pnpm|yarn", rb"^set\n.*(?i:password|token|secret_access_key)\n"),
    _Syntax(rb"https?|xh", rb"^(?:-a|--auth)[=\n][^:\n]*+:"),
    _Syntax(rb"vault", rb"\Alogin\n(?!.*=)(?=.*\d)"),
    _Syntax(rb"net", rb"\Auser\n.+\n(?![/*])(?=.*\d)"),
)
#: Matches the commands and options that read a credential from standard input.
STDIN_READER = (
    rb"-(?:password|token|key|secret)-stdin|--passphrase-fd|--with-(?:token|api-key)|sudo -k?S"
    rb"|chpasswd|passwd --stdin|secret (?:create|set|put) |--data-file=-|vault login -|kinit "
    rb"|keyring set "
)
# The matcher is slow with a repeat after a short name, so a family's prefilter is only its prefix.
_PROGRAM_FAMILIES = rb"mysql|mariadb|mongo|ldap"
_PROGRAMS = b"|".join(
    program
    for syntax in _SYNTAXES
    for program in syntax.programs.split(b"|")
    if not re.match(_PROGRAM_FAMILIES, program)
)
PROGRAM_PREFILTERS = (_PROGRAM_FAMILIES, rb"""(?:%b)[ "'\\]""" % _PROGRAMS, rb"\.exe[ \"'\\]")
PREFILTERS = (
    *PROGRAM_PREFILTERS,
    rb"(?:https?|xh) (?:-a|--auth)",
    rb"""--(?:value|body)[ ="'\\]|gh secret set|mysqladmin|rabbitmqctl|sqlplus|redis-cli""",
    rb"""vault[\\"',\sn]+login|configure[\\"',\sn]+set|config set |net user """,
)

_PATTERNS = [
    (
        compile_lazily(programs).fullmatch,
        compile_lazily(rb"(?m)%b(?!-)(?P<value>.+)" % prefix).finditer,
    )
    for programs, prefix in (*_SYNTAXES, *_COMMON_NAME_SYNTAXES)
]
_find_programs = compile_lazily(
    rb"""(?<![\w.-])(?<!-name )"""
    rb"""(?P<program>%b)(?:\.exe)?(?:(?P<list>["'],)|["']?(?= ))"""
    % b"|".join(syntax.programs for syntax in (*_SYNTAXES, *_COMMON_NAME_SYNTAXES))
).finditer
_MAX_ARGUMENTS = 100
_MAX_ARGUMENT_BYTES = 4096
# The list may continue in another member, as in {"command": "curl", "args": ["-u", ...]}.
_match_list_item = compile_lazily(
    rb"""[\s,]*+(?:["']\w++["']:\s*+\[\s*+)?b?(["'])"""
    rb"""(?P<argument>(?:[^"'\\\n]++|\\.|(?!\1)["'])*+)\1"""
).match
_match_shell_word = compile_lazily(
    rb"""(?x) (?: [ \t] | \\\r?\n )++
         (?P<argument> (?: (?: (?<=[ =:]) | (?<=-[a-zA-Z]) )
                           (?: "(?:[^"\\]++|\\[\s\S])*+" | '[^']*+' )
                         | [^\s"'`|;&<>\\] | \\(?![\snrtux"'\\]) )++ )"""
).match
_is_not_password = compile_lazily(
    rb"(?i)[\d.:]+(?:/tcp|/udp)?|rint0?|(?:my|the|some|db|new|old)?[_-]?"
    rb"(?:pass(?:w(?:or)?d|phrase)?|pwd?|secret|token|(?:api[_-]?)?key|port|value)\W?"
).fullmatch
_search_password_option = compile_lazily(
    rb"""-(?<=[ "']-)(?:[a-zA-Z]*[uUb]|[pPawkN]|-(?:auth|user|proxy)|[a-z]*pass)"""
).search
_match_command_start = compile_lazily(
    rb"""[\w-]{0,20}+(?:\.exe)?"""
    rb"""(?:(?: [^\s"'\\-][^\s"'\\]{0,100}+){0,8} +[-\\"']|\\*+["'](?:,| -))"""
).match
_OPTION_DISTANCE = 900
# Matches arguments that are neither quoted nor an option for a user, up to the command's end.
_match_anonymous_arguments = compile_lazily(
    rb"""(?: ++(?!-[\w-]*[uU])[^\s"'\\;|&]++)++ *+(?:[;|&\n]|\\n)"""
).match
# Matches what precedes a program's name if it is the command, and not another command's argument.
_search_command_position = compile_lazily(
    rb"""(?x) (?: (?: \A | (?<!\\)\n | [;|&(`{] | [$\#%>:][ ] | [ ]--[ ] | \bRUN[ ] ) [ \t]*+
                | (?<!,)(?<!,[ ]) ["'] )
         (?: (?: sudo | env | exec | time | nohup | then | do | - | \w++=\S*+ ) [ ]++ )*+
         (?: (?<=") / [^"\n]*/ | (?: [\w~.${}:@+-]*+ [/\\]++ )*+ ) \Z"""
).search
_search_absolute_directory = compile_lazily(rb"""(?<![^\s"'])[/~$]\S*+\Z""").search
_MAX_PREFIX_BYTES = 200
_search_login_option = compile_lazily(rb"(?m)^(?:-[uU]|--user|--host|-h$)").search


def has_no_password_option(text: bytes, end: int) -> bool:
    """Whether the hit that ends at `end` starts no command with an option for a password."""
    if text.endswith(b"curl", 0, end - 1):  # A URL or a body of any length may precede the option.
        return bool(_match_anonymous_arguments(text, end - 1, end + _OPTION_DISTANCE))
    is_command = _match_command_start(text, end - 1)
    return not (is_command and _search_password_option(text, end - 1, end + _OPTION_DISTANCE))


def find_edits(text: bytes, _hit_ends: list[int], _classify: NameClassifier) -> Iterator[Edit]:
    return _find_in_commands(text, _find_programs(text))


def find_list_edits(text: bytes, start: int, end: int) -> Iterator[Edit]:
    """Yield the edits to the argument lists whose program is between `start` and `end`."""
    programs = _find_programs(text, start, end)
    return _find_in_commands(text, (program for program in programs if program["list"]))


def _find_in_commands(text: bytes, programs: Iterator[re.Match[bytes]]) -> Iterator[Edit]:
    command_ends: dict[bytes, int] = {}
    for program in programs:
        # One command may run another, but a repetition of its own name is only an argument.
        if program.start() < command_ends.get(program["program"], 0):
            continue
        match_argument = _match_list_item if program["list"] else _match_shell_word
        arguments: list[re.Match[bytes]] = []
        position = program.end()
        while len(arguments) < _MAX_ARGUMENTS and (argument := match_argument(text, position)):
            arguments.append(argument)
            position = argument.end()
        words = (argument["argument"] for argument in arguments)
        # A long or multiline argument is a request body or a script, so it becomes an empty line.
        lines = b"".join(
            b"\n" if len(word) > _MAX_ARGUMENT_BYTES or b"\n" in word else word + b"\n"
            for word in words
        )
        prefix = text[max(program.start() - _MAX_PREFIX_BYTES, 0) : program.start()]
        is_command = bool(_search_login_option(lines) or _search_command_position(prefix))
        edits = _find_in_arguments(program, arguments, lines, is_command=is_command)
        if is_command or not prefix.endswith(b"/") or prefix.endswith((b"bin/", b"./")):
            command_ends[program["program"]] = position
            yield from edits
        elif _search_absolute_directory(prefix):
            # The path may be a directory, as in ``find /var/lib/mysql -prune``.
            yield from (edit for edit in edits if values.is_password_like(text[slice(*edit[:2])]))


def _find_in_arguments(
    program: re.Match[bytes], arguments: list[re.Match[bytes]], lines: bytes, *, is_command: bool
) -> Iterator[Edit]:
    """Yield edits for the passwords in `arguments`, each of which is one of `lines`."""
    for is_program, find_passwords in _PATTERNS:
        for password in find_passwords(lines) if is_program(program["program"]) else ():
            argument = arguments[lines.count(b"\n", 0, password.start("value"))]
            end, value = argument.end("argument"), password["value"]
            if not program["list"] and value.endswith((b'"', b"'")):
                end, value = end - 1, value[:-1].removeprefix(value[-1:])
            if not (values.is_placeholder(value) or _is_not_password(value)):
                is_conclusive = is_command and values.is_password_like(value)
                is_confirmed = values.is_confirmed(value, is_conclusive=is_conclusive)
                yield Edit(end - len(value), end, is_confirmed=is_confirmed)
