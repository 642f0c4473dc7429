"""The rules that find a credential in text, by subject.

`rule.py` documents a rule's fields. `prefilters.py` has the prefilters that several rules share,
and `validators/` has the checks of a matched value.
"""

from relay._redaction.rules import calls, databases, formats, prose, settings, shell, web

RULES = tuple(
    rule
    for subject in (formats, web, calls, settings, shell, databases, prose)
    for rule in subject.RULES
)
