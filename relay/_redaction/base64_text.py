"""Finds the credentials in base64 text: data URLs, and documents that are sent to a model."""

import base64
import binascii
import codecs
from collections.abc import Callable, Iterator

from relay._atof.constants import REDACTED_BYTES
from relay._redaction.edits import Edit, apply_edits
from relay._redaction.patterns import compile_lazily

_HEAD_LENGTH = 16
#: A hit ends `_HEAD_LENGTH` characters into the base64.
PREFILTER = (
    rb"""(?:;base64,|["'](?:data|base64|bytes|blob|content|file_data|body)\\*["']: ?\\*["'])"""
    rb"[\w+/-]{%d}" % _HEAD_LENGTH
)
# An escaped slash or line break may interrupt the digits.
_match_base64 = compile_lazily(
    rb"[\w+/-]++(?:\\++/[\w+/-]*+|(?<=[\w+/-]{60})(?:\\++[rn])++[\w+/-]++(?![ .,:]))*+={0,2}"
).match
_remove_escapes = compile_lazily(rb"\\++[rn]?|=").sub
_has_control_byte = compile_lazily(rb"[\x00-\x08\x0e-\x1a]").search
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
#: The digits that depend on only the marker, for each of its three alignments in base64.
_ENCODED_MARKERS = tuple(
    base64.b64encode(REDACTED_BYTES[offset:])[: (len(REDACTED_BYTES) - offset) // 3 * 4]
    for offset in range(3)
)


def decode_digits(digits: bytes) -> bytes:
    """Decode base64 of either alphabet, which may be truncated."""
    digits = digits[: len(digits) - (len(digits) % 4 == 1)].translate(_STANDARD_ALPHABET)
    return base64.b64decode(digits + b"=" * (-len(digits) % 4))


def has_encoded_marker(json: bytes) -> bool:
    return any(marker in json for marker in _ENCODED_MARKERS)


def is_binary(text: bytes, end: int) -> bool:
    """Whether the hit at `end` starts something other than text, such as an image or a word."""
    head = binascii.a2b_base64(text[end - _HEAD_LENGTH : end].translate(_STANDARD_ALPHABET))
    try:
        codecs.utf_8_decode(head, "strict", False)
    except UnicodeDecodeError:
        return True
    return head.startswith((b"%PDF", b"RIFF")) or bool(_has_control_byte(head))


def find_edits(
    text: bytes, hit_ends: list[int], find_in_text: Callable[[bytes], list[Edit]]
) -> Iterator[Edit]:
    """Yield an edit that replaces each document with the base64 of its redacted text."""
    for end in hit_ends:
        if match := _match_base64(text, end - _HEAD_LENGTH):
            digits = _remove_escapes(b"", match[0])
            data = decode_digits(digits)
            if edits := find_in_text(data):
                alphabet = b"-_" if b"-" in digits or b"_" in digits else None
                yield Edit(*match.span(), base64.b64encode(apply_edits(data, edits), alphabet))
