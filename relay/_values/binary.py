"""Bytes are recorded as UTF-8 text where possible, and otherwise as base64.

A string does not show which it is, so a tool's end event lists where its output has either.
"""

import base64
import threading

BINARY_TYPES = (bytes, bytearray, memoryview)


class _State(threading.local):
    #: Set when this thread records a value that `ambiguities.py` describes, such as bytes.
    is_ambiguous = False
    #: Set when this thread records only the type of an object that has comparable state.
    has_opaque_value = False


state = _State()


def decode_text(data: bytes) -> str | None:
    """Return the text that `data` is recorded as, or None if it is recorded as base64."""
    try:
        return None if b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return None


def decode_base64(text: str) -> bytes | None:
    """Return the bytes that are recorded as base64 `text`, or None if there are none."""
    try:
        data = b"" if len(text) % 4 else base64.b64decode(text, validate=True)
    except ValueError:
        return None
    return data if decode_text(data) is None else None
