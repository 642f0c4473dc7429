"""Masks the parts of a known coding agent's requests that differ between two identical runs."""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from relay._atof.constants import Json
from relay._providers.clients import Client
from relay._util.dicts import ensure_dict

IGNORED = "[ignored]"
_MAX_DEPTH = 100


def _mask_groups(match: re.Match[str]) -> str:
    text, offset = match[0], match.start()
    for index in range(len(match.groups()), 0, -1):
        if match[index] is not None:
            text = text[: match.start(index) - offset] + IGNORED + text[match.end(index) - offset :]
    return text


def _compile_ids(ids: Iterable[str]) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w.])(?:{'|'.join(map(re.escape, ids))})(?!\w)")


def _sort_items(separator: str, match: re.Match[str]) -> str:
    return separator.join(sorted(match[0].split(separator)))


def _map_text(
    value: Any, convert: Callable[[str], str], sorted_keys: Iterable[str] = (), depth: int = 0
) -> Any:
    """Return a copy of a JSON value, with `convert` applied to each string.

    The lists under `sorted_keys` are sorted.
    """
    if type(value) is list and depth < _MAX_DEPTH:
        return [_map_text(item, convert, sorted_keys, depth + 1) for item in value]
    if type(value) is dict and depth < _MAX_DEPTH:
        fields = {key: _map_text(value[key], convert, sorted_keys, depth + 1) for key in value}
        for key in sorted_keys:
            if type(items := fields.get(key)) is list:
                items.sort(key=repr)
        return fields
    return convert(value) if type(value) is str else value


def _iter_texts(value: Any, call_id: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield each string in a JSON value, after the id of the tool call that it belongs to."""
    if type(value) is str:
        yield call_id, value
    elif type(value) in (list, dict) and depth < _MAX_DEPTH:
        if type(value) is dict:
            call_id = str(value.get("tool_use_id") or value.get("call_id") or call_id)
            value = value.values()
        for item in value:
            yield from _iter_texts(item, call_id, depth + 1)


class ClientMasker:
    """Masks one client's requests, recorded and live. Pass each run's requests in order.

    The placeholder of a generated id names the tool call that returned it, since a replay repeats
    that call's id. With `is_single_run` it has a sequence number, to compare independent runs.
    """

    def __init__(self, client: Client, *, is_single_run: bool = False) -> None:
        self._client, self._is_single_run = client, is_single_run
        self._patterns = list(map(re.compile, client.volatile_text))
        self._system_patterns = list(map(re.compile, client.volatile_system_text))
        self._list_sorters = [
            functools.partial(re.compile(pattern).sub, functools.partial(_sort_items, separator))
            for pattern, separator in client.unordered_text.items()
        ]
        self._id_patterns = list(map(re.compile, client.generated_ids))
        self._session_patterns = list(map(re.compile, client.session_ids))
        # An id is recognized where the client introduces it, and then masked wherever it occurs.
        self._placeholders: dict[str, str] = {}
        self._known_id_pattern: re.Pattern[str] | None = None
        self._live_ids: dict[str, str] = {}

    def mask_fields(self, node: Any) -> Any:
        """Return a masked copy of a request's settings, or of one item of its history."""
        fields = ensure_dict(node)
        if fields and fields.get("type") != "item_reference":
            node = {key: fields[key] for key in fields if key not in self._client.volatile_keys}
        placeholders, known_count = self._placeholders, len(self._placeholders)
        for label, value in self._list_ids(node):
            if label and self._is_single_run:
                label = str(len(placeholders) + 1)
            placeholders.setdefault(value, f"[id {label}]" if label else IGNORED)
        if len(placeholders) > known_count:
            self._known_id_pattern = _compile_ids(placeholders)
        patterns = self._patterns + self._system_patterns * (fields.get("role") == "system")

        def mask_text(text: str) -> str:
            for pattern in patterns:
                text = pattern.sub(_mask_groups, text)
            for sort_lists in self._list_sorters:
                text = sort_lists(text)
            if not self._known_id_pattern:
                return text
            return self._known_id_pattern.sub(lambda match: placeholders[match[0]], text)

        return _map_text(node, mask_text, self._client.unordered_keys)

    def translate_ids(self, recorded_request: Json, live_request: Json, response: Any) -> Any:
        """Return `response` with the ids of the live run in place of those of the recorded run."""
        if recorded_ids := self._list_ids(recorded_request):
            pairs = zip(recorded_ids, self._list_ids(live_request), strict=False)
            self._live_ids.update((recorded[1], live[1]) for recorded, live in pairs)
        if not self._live_ids:
            return response
        pattern = _compile_ids(self._live_ids)
        return _map_text(response, lambda text: pattern.sub(lambda m: self._live_ids[m[0]], text))

    def _list_ids(self, value: Any) -> list[tuple[str, str]]:
        """Return the label and the value of each id in `value`, sorted by label.

        The label is empty for a session's id, and for an id that is not in a tool's result.
        """
        ids: list[tuple[str, str]] = []
        for call_id, text in _iter_texts(value):
            ids += (
                ("", item) for pattern in self._session_patterns for item in pattern.findall(text)
            )
            items = (item for pattern in self._id_patterns for item in pattern.findall(text))
            ids += ((call_id and f"{call_id}.{index}", item) for index, item in enumerate(items))
        return sorted(ids, key=operator.itemgetter(0))
