"""Parses the text of the viewer's filter box."""

import contextlib
import re
from collections.abc import Collection

from relay._runs.filtering import (
    NUMERIC_FIELDS,
    TEXT_FIELDS,
    Comparison,
    RunFilter,
    parse_number,
    parse_status,
    parse_time,
)

# A comparison, a phrase or a word. Between quotes, nothing is an operator.
_TERM = re.compile(
    r"""(?P<name>"[^"]*"|[^\s"<>=!]+) \s* (?P<operator>[<>=!]=|[<>=]) \s*
        (?P<operand>"[^"]*"?|'[^']*'|[^\s<>=]\S*)
      | "(?P<phrase>[^"]*)"?
      | \S+""",
    re.VERBOSE,
)
_PLAIN_QUOTES = str.maketrans("\u201c\u201d", '""')


def parse_query(
    text: str, known_names: Collection[str], numeric_names: Collection[str] = ()
) -> RunFilter:
    """Parse comparisons, statuses, quoted phrases and words, all of which a run must match.

    `known_names` has the tag keys and score names that exist. A comparison of any other name
    is an error. Those in `numeric_names` require a number or a boolean as the operand.
    Raises `ValueError` with the term that is invalid.
    """
    comparisons, queries = [], []
    status = None
    for term in _TERM.finditer(text.translate(_PLAIN_QUOTES)):
        try:
            if term["operator"]:
                comparisons.append(_parse_comparison(term, known_names, numeric_names))
            elif term["phrase"] is not None:
                queries.append(term["phrase"])
            elif re.search(r"[<>=]", term[0]):
                raise ValueError("expected NAME=VALUE or NAME>NUMBER; quote it to search for text")
            elif word_status := _find_status(term[0]):
                if status not in (None, word_status):
                    raise ValueError(f"the filter already requires the status {status}")
                status = word_status
            else:
                queries.append(term[0])
        except ValueError as error:
            raise ValueError(f"invalid filter term {term[0]!r}: {error}") from None
    return RunFilter(
        status=status, comparisons=tuple(comparisons), text=tuple(filter(None, queries))
    )


def _find_status(word: str) -> str | None:
    with contextlib.suppress(ValueError):
        return parse_status(word)
    return None


def _parse_comparison(
    term: re.Match[str], known_names: Collection[str], numeric_names: Collection[str]
) -> Comparison:
    name, operand = term["name"].strip('"'), term["operand"]
    operand = operand.strip(operand[0]) if operand[0] in "\"'" else operand
    operator = "=" if term["operator"] == "==" else term["operator"]
    if name in numeric_names and parse_number(operand) is None:
        raise ValueError(f"{name} requires true, false or a number, not {operand!r}")
    if name in known_names:
        return Comparison(name, operator, operand)
    fields = *NUMERIC_FIELDS, *TEXT_FIELDS
    if name.lower() not in fields:
        raise ValueError(f"{name!r} is not a tag, a score, or one of {', '.join(fields)}")
    name = name.lower()
    if name == "start":
        operand = str(parse_time(operand))
    elif name in NUMERIC_FIELDS and parse_number(operand) is None:
        raise ValueError(f"{name} requires a number, not {operand!r}")
    elif name == "status":
        if operator not in ("=", "!="):
            raise ValueError(f"status requires = or !=, not {operator}")
        operand = parse_status(operand)
    return Comparison(name, operator, operand)
