"""The verbose subpatterns that several rules share."""

WORD_START = rb"(?<![A-Za-z0-9])"
NAME = rb"(?<![\w.-]) (?P<name> [\w.-]{1,80}+ )"
VARIABLE = rb"(?<![\w.$-]) (?P<name> [A-Z][A-Z0-9_]{1,79}+ )"
# One character of a value: anything but a space, a quote, or an escape sequence for either.
VALUE_CHAR = rb"""(?: [^\x00-\x20"'`\\] | \\(?![nrtux"'\\]) )"""
# A value of such characters, up to anything that may end it in code, a query or a connection
# string.
UNQUOTED = rb"(?P<value> (?: (?! [,;()\[\]{}<] | &[\w.-]+= ) %b )++ )" % VALUE_CHAR
QUOTED = rb"""
    [bfru]? (?P<quote>["'`]) (?P<value> (?: (?!(?P=quote)) (?: \\[^\n] | [^\n\\] ) )++ ) (?P=quote)
"""
MAYBE_QUOTED = rb"""["']? %b""" % UNQUOTED
SHELL_WORD = (
    rb"""(?P<quote>["'])? (?P<value> (?(quote) (?:(?!(?P=quote))[^\n])++ | %b++ ) )""" % VALUE_CHAR
)
