"""Parses the body of a request that may be a model call."""

import re

import orjson

from relay._atof.constants import Json
from relay._atof.history import HistoryParser
from relay._bus.reporting import report_bug
from relay._http.bodies import parse_body

_MAX_HISTORY_BYTES = 4 << 20
# The first bytes of gzip, zlib and Zstandard data.
_is_compressed = re.compile(rb"\x1f\x8b|\x78[\x01\x5e\x9c\xda]|\x28\xb5").match
_is_form_type_name = re.compile(r"Multipart|FormData|dict|list|NoneType").match

# A thread pops the parser from this list while it uses it. A thread that finds the list empty
# parses its entire body instead of waiting.
_idle_parsers = [HistoryParser(_MAX_HISTORY_BYTES)]


def parse_request(body: object) -> tuple[bytes, Json]:
    """Return a body's text and value. Both are empty unless it is an in-memory JSON object."""
    text = body.encode(errors="surrogatepass") if isinstance(body, str) else body
    if not isinstance(text, bytes | bytearray):
        return b"", {}
    try:
        text, request = parse_body(bytes(text), _parse_new_messages)
    except ValueError:
        return b"", {}
    return (text, request) if type(request) is dict else (b"", {})


def is_encoded(body: object) -> bool:
    """Whether `body` may be JSON that Relay cannot read: it is compressed, a file or a stream."""
    if isinstance(body, bytes | bytearray):
        return bool(_is_compressed(body))
    return not (isinstance(body, str) or _is_form_type_name(type(body).__name__))


def _parse_new_messages(text: bytes) -> object:
    try:
        parser = _idle_parsers.pop()
    except IndexError:
        return orjson.loads(text)
    try:
        return parser.parse_json(text)
    except orjson.JSONDecodeError:
        raise
    except Exception as error:
        # The intercepts, the replay and the budgets still need the request.
        parser, request = HistoryParser(_MAX_HISTORY_BYTES), orjson.loads(text)
        if not isinstance(error, RecursionError):
            report_bug("parsing a request's history", error)
        return request
    finally:
        _idle_parsers.append(parser)
