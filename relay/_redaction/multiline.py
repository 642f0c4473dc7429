"""Finds a value on the lines below its name: in YAML, HCL, XML, Markdown or a program's output."""

import re
from collections.abc import Iterator

from relay._redaction import passphrases, values
from relay._redaction.edits import Edit
from relay._redaction.labels import LABEL, Label, NameClassifier, read_description
from relay._redaction.names import NameClass, is_explicit_name
from relay._redaction.patterns import compile_lazily

_search_name = compile_lazily(
    rb"""(?imx) (?<![\w.,;|-]) (?P<name> (?:\w{1,20}+[ ])? [\w.-]{0,60}? %b )
         ["']? [\]*>`]*+ (?:[ ]is)? [ ]? (?P<separator>[:={])? \**+ [ ]*+
         (?P<scalar> [|>][\d+-]*+ [ ]*+ )? (?: \\ | ["']{3} | <<-?\w++ | (?<==[ ])\( )?
         (?: (?<=[ ]) \#[^\r\n]*+ )? \r?$"""
    % LABEL
).search
_MAX_LINE_BYTES = 300
_match_comment_lines = compile_lazily(rb"(?:\s*\n[ \t]*+#[^\r\n]*+){0,20}+").match
_match_indentation = compile_lazily(rb"[ \t-]*+").match
_match_block_line = compile_lazily(rb"\r?\n(?P<indentation>[ \t]++)(?P<value>[^\r\n]++)").match
_match_lone_value = compile_lazily(
    rb"""(?mx) (?: \s*+ ```\w*+ )? \s++ (?:-[ ])? (["'`]?)
         (?i:<value>)? (?P<value> [^\s"'`=(\[<]++ =*+ ) (?<![:,;]) \1 (?i:</value>)?
         (?: (?<=["']) [,;] )?
         (?: [ ]++ \#[^\r\n]*+ | [ ]*+ ) \r?$"""
).match
_match_lone_words = compile_lazily(
    rb"(?m)\s++(?P<value>[a-z]++(?: [a-z]++){0,23}+) *+\r?$(?!\n[ \t]*+[a-z]++ [a-z])"
).match
# What may precede a label that introduces a value, as opposed to ending a condition or a sentence.
_is_introduction = compile_lazily(
    rb"(?i)[\s#*>-]*+(?:(?:here is|here's|this is|enter) )?(?:(?:my|the|our|your) )?"
).fullmatch
_is_prompt = compile_lazily(rb"[a-z]+\d*>|[\w.-]+@[\w.-]+:[~/]\S*[$#]").fullmatch
_match_value_attribute = compile_lazily(
    rb"""(?mx) (?: \r?\n [ \t]*+ (?i:type|description|sensitive|nullable|required|noecho)
                   [ ]*+ [:=] [^\n]*+ | \r?\n (?: (?=\r?\n) | [ \t]*+ \#[^\r\n]*+ ) ){0,20}+
         \r?\n [ \t]*+ (?i:default|value) [ ]*+ [:=] [ ]*+ (?: [|>][+-]? \s++ )?
         (?P<quote>["'])?
         (?P<value> (?(quote) (?:(?!(?P=quote))[^\n])++
                    # A final quote closes the string that contains this text.
                    | \S+? (?= (?: ["'] ["'\]}),]{0,8}+ )? (?: [ ]++\# | [ ]*+\r?$ ) ) ) )"""
).match


def find_edits(text: bytes, hit_ends: list[int], classify: NameClassifier) -> Iterator[Edit]:
    """Yield edits for the values below the names whose lines end at `hit_ends`."""
    position = 0
    for end in hit_ends:
        start = max(end - _MAX_LINE_BYTES, 0)
        is_line_end = end > position and text.endswith((b"\r", b"\n"), 0, end)
        start = max(start, text.rfind(b"\n", start, end - 1) + 1)
        name = _search_name(text, start, end - 1) if is_line_end else None
        if not (name and (label := read_description(name["name"], classify))):
            continue
        # Without a separator, the name is not YAML, and "#" may begin a Markdown heading.
        comments = _match_comment_lines(text, name.end()) if name["separator"] else None
        value_start = (comments or name).end()
        if name["scalar"]:
            indentation = _match_indentation(text, text.rfind(b"\n", 0, name.start()) + 1)
            width, position = len(indentation[0]) if indentation else 0, name.end()
            while (line := _match_block_line(text, position)) and len(line["indentation"]) > width:
                if line["value"].startswith(b"-----") or b": " in line["value"]:
                    break  # A PEM block or an embedded file, to which the other rules apply.
                yield from label.redact_value(line["value"], line.start("value"), is_certain=True)
                position = line.end()
        elif value := _match_value_attribute(text, name.end()):
            is_literal = bool(value["quote"]) or text.endswith(b"name: ", 0, name.start())
            yield from label.redact_value(value["value"], value.start("value"), is_literal)
        elif words := _match_password_words(text, name, label):
            yield Edit(*words.span("value"))
        elif (value := _match_lone_value(text, value_start)) and not _is_prompt(value["value"]):
            # Without a separator, the name may be only the last word of a line, or a list's item.
            is_caption = name["separator"] or text.startswith((b">", b"]"), name.end("name"))
            is_caption = is_caption or text[start : name.end()].strip(b"#* \r") == b"Password"
            is_prose = not is_caption and b" " in name["name"] and b"_" not in name["name"]
            if not is_prose or values.is_random(value["value"], 16):
                edits = label.redact_value(value["value"], value.start("value"))
                yield from (edit for edit in edits if is_caption or edit.is_confirmed)


def _match_password_words(
    text: bytes, name: re.Match[bytes], label: Label
) -> re.Match[bytes] | None:
    """Match a password of ordinary words that fills the line below `name` and its colon."""
    is_password = label.name_class is NameClass.PASSWORD and is_explicit_name(label.name)
    if not (
        is_password
        and name["separator"] == b":"
        and _is_introduction(text, name.pos, name.start())
        and not name["name"].startswith((b"if ", b"elif ", b"while "))
        and (words := _match_lone_words(text, name.end()))
    ):
        return None
    value = words["value"]
    is_phrase = value.count(b" ") >= 3 and passphrases.is_passphrase(value)
    return words if is_phrase or passphrases.is_password_word(value) else None
