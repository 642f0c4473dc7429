"""Finds and formats the differences between a recorded request and a live one."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from relay._atof.constants import REDACTED
from relay._atof.text import encode_json
from relay._redaction.markers import find_replaced_text
from relay._spans.canonical import SortedList
lazy from relay._spans.text_diff import format_word_diff

_ABSENT: Any = object()
_MAX_SHOWN_DIFFERENCES = 3
_MAX_SHOWN_CHARACTERS = 200
_MAX_WORD_LENGTH = 8192
# Whitespace, a separator of JSON, XML or a query string, or a script that has no spaces.
_search_word_boundary = re.compile(r"""[\s\u0e00-\U0010ffff]|["'],|</|[&;][\w.-]+=""").search


class Difference(NamedTuple):
    #: The field's location in the live request, such as ``messages[2].content``.
    path: str
    recorded: Any
    live: Any

    @property
    def is_redaction(self) -> bool:
        """Whether the values are equal if each marker in the recorded one matches any one word."""
        if type(self.recorded) is not str or REDACTED not in self.recorded:
            return False
        if type(self.live) is not str:
            return self.recorded == REDACTED and type(self.live) in (int, float)
        secrets = find_replaced_text(self.recorded.split(REDACTED), self.live)
        return secrets is not None and not any(
            len(secret) > _MAX_WORD_LENGTH or _search_word_boundary(secret) for secret in secrets
        )


def find_differences(recorded: Any, live: Any) -> Iterator[Difference]:
    """Yield the innermost values that differ between two JSON values, in document order."""
    pending = [Difference("", recorded, live)]
    while pending:
        path, recorded, live = difference = pending.pop()
        if isinstance(recorded, dict) and isinstance(live, dict):
            pending += (
                Difference(
                    f"{path}.{key}" if path else key,
                    recorded.get(key, _ABSENT),
                    live.get(key, _ABSENT),
                )
                for key in reversed(live | recorded)
            )
        elif isinstance(recorded, list) and isinstance(live, list):
            pending += reversed(list(_pair_items(path, recorded, live)))
        elif type(recorded) is not type(live) or recorded != live:
            yield difference


def _pair_items(path: str, recorded: list[Any], live: list[Any]) -> Iterator[Difference]:
    recorded_end, live_end = len(recorded), len(live)
    # Skip a common suffix, so that an inserted item does not make every later item differ.
    while recorded_end != live_end and min(recorded_end, live_end):
        if recorded[recorded_end - 1] != live[live_end - 1]:
            break
        recorded_end, live_end = recorded_end - 1, live_end - 1
    pairs = itertools.zip_longest(recorded[:recorded_end], live[:live_end], fillvalue=_ABSENT)
    for index, pair in enumerate(pairs):
        source = live if index < live_end else recorded
        original_index = source.indexes[index] if type(source) is SortedList else index
        yield Difference(f"{path}[{original_index}]", *pair)


def format_differences(differences: list[Difference]) -> str:
    """Format the path and both values of the first few `differences`."""
    lines = ["it differs from the nearest recorded call, as [-recorded-]{+now+}:"]
    for path, recorded, live in differences[:_MAX_SHOWN_DIFFERENCES]:
        texts = [
            "(absent)" if value is _ABSENT else encode_json(value).decode()
            for value in (recorded, live)
        ]
        is_text = type(recorded) is type(live) is str
        lines.append(f"{path}: {format_word_diff(recorded, live)}" if is_text else f"{path}:")
        offset = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, *texts, strict=False)))
        lines.append(f"  recorded: {_get_excerpt(texts[0], offset)}")
        lines.append(f"  now:      {_get_excerpt(texts[1], offset)}")
    if (omitted_count := len(differences) - _MAX_SHOWN_DIFFERENCES) > 0:
        lines.append(f"and {omitted_count} more")
    return "\n  ".join(lines)


def _get_excerpt(text: str, offset: int) -> str:
    """Return `text`, or if it is long, the part around `offset`."""
    start = max(min(offset - _MAX_SHOWN_CHARACTERS // 2, len(text) - _MAX_SHOWN_CHARACTERS), 0)
    end = start + _MAX_SHOWN_CHARACTERS
    return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
