"""Finds the hits that color codes hide, as when they separate a name from its value."""

import operator

from relay._redaction.database import FIRST_MATCH_ONLY
from relay._redaction.edits import Edit, Encoding
from relay._redaction.matcher import Hit, Matcher
from relay._redaction.patterns import compile_lazily

# The escape character in JSON, in ``repr`` and in shell scripts, after its backslash.
_ESCAPES = (b"u001[bB]", b"x1b", b"033")
_ANY_ESCAPE = b"(?:%b)" % b"|".join(_ESCAPES)
#: A colored diff has thousands of codes, and reporting each would cost several times the scan.
PREFILTER = FIRST_MATCH_ONLY + rb"\\%b\[" % _ANY_ESCAPE
# A pattern that starts with a literal is searched for several times faster.
_search_code = compile_lazily(
    rb"\[(?:%b)" % b"|".join(rb"(?<=\\%b.)" % escape for escape in _ESCAPES)
).search
_CHUNK_BYTES = 8 << 10
# It exceeds the length of a prefilter's match, and the distance that a false positive check reads.
_MARGIN_BYTES = 2 << 10


def _create_encoding(introducer: bytes) -> Encoding:
    pattern = compile_lazily(rb"(%b\[[0-9;:?]*+[A-Za-z])" % introducer)
    return Encoding(pattern, operator.itemgetter(slice(0)))


CODES = _create_encoding(rb"\x1b")
_ESCAPED_CODES = _create_encoding(rb"\\\\{0,15}+" + _ANY_ESCAPE)


def scan_text(matcher: Matcher, text: bytes, start: int = 0, end: int | None = None) -> list[Hit]:
    """Return the hits of `matcher`, and those that it has near escaped codes once they are removed.

    Only the latter have `PREFILTER`, so colored text without a candidate is never decoded.
    """
    hits = matcher.scan_text(text, start, end)
    first_hit = next((hit for hit in hits if hit[1] == PREFILTER), None)
    if not first_hit:
        return hits
    hits.remove(first_hit)
    position, end = first_hit[0] - 1, len(text) if end is None else end
    while code := _search_code(text, position, end):
        chunk_start, position = max(code.start() - _MARGIN_BYTES, 0), code.start() + _CHUNK_BYTES
        chunk = text[chunk_start : position + _MARGIN_BYTES]
        plain_hits = matcher.scan_text(_ESCAPED_CODES.decode_text(chunk))
        last_bytes = [
            Edit(offset - 1, offset) for offset, prefilter in plain_hits if prefilter != PREFILTER
        ]
        offsets = (chunk_start + byte.end for byte in _ESCAPED_CODES.map_edits(chunk, last_bytes))
        hits += ((offset, PREFILTER) for offset in offsets if start < offset <= end)
    return sorted(hits)
