"""The canonical form of a request, which is equal for requests that get the same response.

It is the request as it was sent, so that a field counts even if Relay does not know it. This module
has every exception to that but those for known clients, and docs/replay.md lists them.
"""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from relay._atof.constants import Json
from relay._atof.schemas import HISTORY_KEYS
from relay._atof.text import encode_json
from relay._providers.clients import CLIENTS, find_client
from relay._providers.parts import parse_arguments
from relay._spans.volatile import IGNORED, ClientMasker
from relay._util.dicts import ensure_dict

#: The top-level fields that select the transport or label the caller.
VOLATILE_FIELDS = frozenset(
    {"stream", "stream_options", "user", "safety_identifier", "prompt_cache_key"}
    | {"metadata", "requestMetadata"}
)

# The keys under which a message nests more of its provider's format. The value of any other key,
# such as a tool's arguments, may be the program's data, in which a null or an id is significant.
_BLOCK_LIST_KEYS = ("content", "parts", "tool_calls")
_CALL_KEYS = ("tool_calls", "toolUse", "functionCall", "function_call")
_RESULT_KEYS = ("toolResult", "functionResponse", "function_response")
_NESTED_KEYS = (*_CALL_KEYS, *_RESULT_KEYS, "function")
_CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "toolUseId", "call_id")
# The ``id`` of any other type of item may refer to content that the provider has stored.
_TYPES_WITH_CALL_ID = ("tool_use", "tool_call", "function_call")
# A message id that LangChain or LangGraph generated: a UUID, with an optional prefix and index.
_GENERATED_MESSAGE_ID = re.compile(
    r"(lc_)?(run--?)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(-\d+)?"
)
_MAX_DEPTH = 100

#: The number of each tool call in a request by its id, in order of first appearance.
type CallNumbers = dict[str, int]
type SortKey = tuple[str, str]


class SortedList(list[Any]):
    """Items in canonical order, with the index that each had in the request."""

    def __init__(self, items: list[Any], indexes: list[int]) -> None:
        super().__init__(items[index] for index in indexes)
        self.indexes = indexes


class Canonicalizer:
    def __init__(
        self, ignore: Iterable[str | re.Pattern[str]], *, is_single_run: bool = False
    ) -> None:
        self._ignore_patterns = [re.compile(pattern) for pattern in ignore]
        self._maskers = {
            client: ClientMasker(client, is_single_run=is_single_run) for client in CLIENTS
        }
        #: The input of each warm-up, which is a request with ``generate: false``, by response id.
        self._warm_up_inputs: dict[str, list[Any]] = {}

    def add_warm_up(self, request: Json, response_id: object) -> None:
        items = request.get("input", [])
        if type(items) is list and response_id and not request.get("previous_response_id"):
            self._warm_up_inputs[str(response_id)] = items

    def inline_warm_up(self, request: Any) -> Any:
        """Return `request` as it would be without a warm-up, which a client may or may not make."""
        if self._warm_up_inputs and type(request) is dict and type(request.get("input")) is list:
            items = self._warm_up_inputs.get(str(request.get("previous_response_id")))
            if items is not None:
                return request | {"input": items + request["input"], "previous_response_id": None}
        return request

    def find_masker(self, request: Any) -> ClientMasker | None:
        return self._maskers[client] if (client := find_client(request)) else None

    def convert_call(self, category: str, name: str, request: Any) -> Json:
        request = self.inline_warm_up(request)
        masker = self.find_masker(request)
        return self._convert_request(category, name, request, [masker] if masker else [])

    def convert_query(self, endpoint: str, request: Any) -> list[Any]:
        """Convert a query. Its body does not identify its client, so every masker is applied."""
        return [endpoint, self._convert_request("llm", endpoint, request, self._maskers.values())]

    def _convert_request(
        self, category: str, name: str, request: Any, maskers: Iterable[ClientMasker]
    ) -> Json:
        settings, history_key = split_request(category, name, request)
        history = request[history_key] if history_key else []
        for masker in maskers:
            settings, history = masker.mask_fields(settings), list(map(masker.mask_fields, history))
        converted = self.convert_settings(settings)
        if history_key:
            converted[history_key] = self.convert_message(history, {})
        return converted

    def convert_settings(self, settings: Json) -> Json:
        """Convert the settings from `split_request`."""
        settings = dict(self.convert_value(settings))
        if type(tools := settings.get("tools")) is list:
            settings["tools"] = _sort_tools(tools)
        return settings

    def convert_message(self, node: Any, numbers: CallNumbers, parent_key: str = "") -> Any:
        """Convert a message, a part of one or a list of either. Add its calls to `numbers`."""
        if type(node) is list:
            items = [self.convert_message(item, numbers, parent_key) for item in node]
            return SortedList(items, sort_results(list(map(find_result_key, items))))
        if type(node) is not dict:
            return self.convert_value(node)
        node_type = str(node.get("type"))
        is_call = parent_key in _CALL_KEYS or node_type.endswith(("tool_use", "_call"))
        id_keys: tuple[str, ...] = _CALL_ID_KEYS
        fields = {key: value for key, value in node.items() if value is not None}
        if "additional_kwargs" in fields or (
            "call_id" in fields and (is_call or node_type.endswith("_output"))
        ):
            # LangChain generates an id for each message, and a Responses call has a second id.
            fields.pop("id", None)
        elif parent_key in (*_CALL_KEYS, *_RESULT_KEYS) or node_type.endswith(_TYPES_WITH_CALL_ID):
            id_keys += ("id",)
        converted: Json = {}
        for key, value in sorted(fields.items()):
            if key in id_keys and type(value) is str:
                if is_call:
                    numbers.setdefault(value, len(numbers) + 1)
                # If the provider has stored the call, only its id says which one a result is for.
                if value in numbers:
                    converted[key] = f"<tool call {numbers[value]}>"
            elif key in (_BLOCK_LIST_KEYS if type(value) is list else _NESTED_KEYS):
                converted[key] = self.convert_message(value, numbers, key)
            elif key == "arguments" and type(value) is str:
                # Clients encode the arguments again with different whitespace.
                fields[key] = parsed if type(parsed := parse_arguments(value)) is dict else value
        data = {key: value for key, value in fields.items() if key not in converted}
        return converted | dict(self.convert_value(data))

    def convert_value(self, value: Any, depth: int = 0) -> Any:
        """Return a copy of a JSON value, with ignored text and ids masked and with 1.0 as 1."""
        if type(value) is list and depth < _MAX_DEPTH:
            return [self.convert_value(item, depth + 1) for item in value]
        if type(value) is dict and depth < _MAX_DEPTH:
            fields: Json = {}
            for key, item in value.items():
                item = self.convert_value(item, depth + 1)
                if self._ignore_patterns:
                    key, item = self._mask_field(key, item)
                    while key in fields:
                        key += IGNORED
                fields[key] = item
            if "id" in value and _has_generated_message_id(value):
                fields["id"] = IGNORED
            return fields
        if type(value) is float and value.is_integer() and abs(value) < 2**63:
            value = int(value)
        if self._ignore_patterns and type(value) in (str, int, float):
            masked = self._mask_text(text := str(value))
            return value if masked == text else masked
        return value

    def _mask_text(self, text: str) -> str:
        for pattern in self._ignore_patterns:
            text = pattern.sub(IGNORED, text)
        return text

    def _mask_field(self, key: str, value: Any) -> tuple[str, Any]:
        """Mask a key, and a value that a pattern selects by its key, such as ``seed: 7``."""
        for pattern in self._ignore_patterns if type(value) not in (dict, list) else ():
            labels = (f"{key}: ", f'"{key}":', f'"{key}": ') if key in pattern.pattern else ()
            for label in labels:
                match = pattern.search(label + encode_json(value).decode())
                if match and match.start() < len(key) and match.end() > len(label):
                    return key, IGNORED + match.string[match.end() :]
        return self._mask_text(key), value


def split_request(category: str, name: str, request: Any) -> tuple[Json, str | None]:
    """Return a call's settings, and the key of its list of messages, which they do not include."""
    if category == "tool":
        return {"tool": name, "arguments": request or {}}, None
    if type(request) is not dict:
        return {"model": name, "input": request}, None
    # The arguments of a decorated function need not be a request: ``user`` may be the prompt.
    is_request = not request.keys().isdisjoint((*HISTORY_KEYS, "previous_response_id")) or (
        "prompt" in request and "model" in request
    )
    history_keys = (key for key in HISTORY_KEYS if type(request.get(key)) is list)
    history_key = next(history_keys, None) if category == "llm" else None
    settings = {
        key: value
        for key, value in request.items()
        if key != history_key and not (is_request and (value is None or key in VOLATILE_FIELDS))
    }
    if "model" not in settings:
        settings["model"] = settings.pop("modelId", name)
    elif category == "embedder" and not str(settings["model"]).endswith(name):
        return {"function": name, "arguments": settings}, None
    return settings, history_key


def find_result_key(node: Any) -> SortKey | None:
    """Return the sort key of a converted tool result or message of results, or else None."""
    if type(node) is not dict:
        return None
    result = next((node[key] for key in _RESULT_KEYS if type(node.get(key)) is dict), node)
    call_id = next((result[key] for key in _CALL_ID_KEYS if key in result), None)
    if (
        result is not node
        or "tool_call_id" in node
        or node.get("role") in ("tool", "function")
        or (call_id and str(node.get("type")).endswith(("_result", "_output")))
    ):
        # Without ids, the results of one tool are paired with its calls by their order.
        name = result.get("name") or result.get("tool_name")
        return str(call_id or result.get("id")), str(name)
    blocks = node.get("content") or node.get("parts")
    keys = list(map(find_result_key, blocks)) if isinstance(blocks, list) else []
    return keys[0] if keys and all(keys) else None


def sort_results(keys: list[SortKey | None]) -> list[int]:
    """Return the indexes of `keys`, with each sequence of adjacent tool results sorted."""
    if len(keys) < 2:
        return list(range(len(keys)))
    groups = itertools.groupby(range(len(keys)), lambda index: keys[index] is None)
    return [
        index
        for _, indexes in groups
        for index in sorted(indexes, key=lambda index: keys[index] or ())
    ]


def _has_generated_message_id(fields: Json) -> bool:
    # A ToolMessage is recorded without ``additional_kwargs``, which has ``repr=False`` there.
    is_message = "additional_kwargs" in fields or {"tool_call_id", "artifact"} <= fields.keys()
    return is_message and bool(_GENERATED_MESSAGE_ID.fullmatch(str(fields["id"])))


def _sort_tools(tools: list[Any]) -> SortedList:
    def build_sort_key(index: int) -> tuple[str, bytes]:
        tool = tools[index]
        fields = ensure_dict(ensure_dict(tool).get("function", tool))
        # A server's credential, which is redacted in a log, must not determine the order.
        name = fields.get("name") or fields.get("server_label")
        return str(name), encode_json(tool, sort_keys=True)

    return SortedList(tools, sorted(range(len(tools)), key=build_sort_key))
