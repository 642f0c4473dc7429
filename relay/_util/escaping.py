"""Escapes untrusted text for display in a terminal."""

# Control characters, and the bidirectional overrides that reorder the surrounding text.
_UNSAFE_CODE_POINTS = (
    *range(0x20),
    *range(0x7F, 0xA0),
    *range(0x202A, 0x202F),
    *range(0x2066, 0x206A),
)
_ESCAPES = {code: repr(chr(code))[1:-1] for code in _UNSAFE_CODE_POINTS}
_MULTILINE_ESCAPES = _ESCAPES | {ord("\n"): "\n", ord("\t"): "    "}


def escape_controls(text: str, *, keep_lines: bool = False) -> str:
    """Escape every character of `text` that a terminal would interpret.

    With `keep_lines`, newlines are preserved and tabs become spaces.
    """
    if text.isprintable():
        return text
    return text.translate(_MULTILINE_ESCAPES if keep_lines else _ESCAPES)
