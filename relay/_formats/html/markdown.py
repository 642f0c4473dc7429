"""Parses Markdown into the element trees that markdown.mjs draws. No HTML is produced."""

import functools
import re
from collections.abc import Iterable
from typing import Any

lazy from markdown_it import MarkdownIt
lazy from markdown_it.token import Token

#: A tag, its attributes, and then its children, each of which is a text or another element.
type Element = list[Any]

_MAX_DEPTH = 40
_SYNTAX = re.compile(
    r"[`*]|~~|\]\(|<https?:|(?<!\w)_|-\s?:?\||^[ \t]*(?:[-+#>=]|\d+[.)]\s)", re.MULTILINE
)
_JSON_START = re.compile(r'\s*(?:\[\s*)*(?:\{\s*)?(?<=[\[{\s])"[^"\n]*"\s*[:,\]]')
_SAFE_URL = re.compile("https?://|mailto:", re.IGNORECASE)


def has_markdown_syntax(text: str) -> bool:
    """Whether `text` may be Markdown. This is much faster than parsing it."""
    return bool(_SYNTAX.search(text)) and not _JSON_START.match(text[:200])


def parse_markdown(text: str) -> Element | None:
    """Return the tree of `text`, or None if it is nested too deeply to be drawn."""
    root: Element = ["div", {}]
    try:
        _append_tokens([root], _create_parser().parse(text))
    except RecursionError:
        return None
    return root


@functools.cache
def _create_parser() -> MarkdownIt:
    # The parser drops what is nested beyond `maxNesting`, so `_MAX_DEPTH` must be reached first.
    parser = MarkdownIt("js-default", {"maxNesting": _MAX_DEPTH + 5})
    # These rules would drop recorded text: indentation, link definitions and character references.
    parser.disable(["code", "newline", "reference", "entity"])
    # A link with any other scheme remains text.
    parser.validateLink = lambda url: bool(_SAFE_URL.match(url))  # type: ignore[method-assign]
    return parser


def _append_tokens(ancestors: list[Element], tokens: Iterable[Token]) -> None:
    for token in tokens:
        parent = ancestors[-1]
        if token.type == "inline":
            _append_tokens(ancestors, token.children or ())
        elif token.nesting < 0:
            ancestors.pop()
        elif token.nesting > 0:
            if len(ancestors) > _MAX_DEPTH:
                raise RecursionError(f"Markdown is nested more than {_MAX_DEPTH} levels deep")
            ancestors.append([token.tag, token.attrs])
            parent.append(ancestors[-1])
        elif token.type == "image":
            # The page makes no request, so an image is a link.
            parent.append(["a", {"href": token.attrs["src"]}, f"[image] {token.content}"])
        elif token.tag:
            parent.append(["pre" if token.type == "fence" else token.tag, {}, token.content])
        elif token.content:
            parent.append(token.content)
