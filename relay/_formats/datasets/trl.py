"""Converts training examples to the conversational prompt-completion rows of TRL.

TRL has no mask for a single message. By default it trains on every token of ``messages`` or of
``completion``, and on none of ``prompt``, so each target is the completion of a row of its own.
"""

import bisect
import json
import operator
import re
from collections.abc import Iterator
from typing import NamedTuple

from relay._atof.constants import Json
from relay._atof.text import to_text
from relay._formats.datasets.examples import Example, iter_examples
from relay._formats.datasets.omissions import InexactError, Omission
from relay._providers.parts import parse_arguments
lazy from relay._formats.run_view import RunView

_CUSTOM_TOOL = "chat templates cannot express a tool with free-form input"
_SYSTEM_ROLES = ("system", "developer")
_find_long_number = re.compile(r"\d{11}|\d[eE]").search


class TrlExample(NamedTuple):
    """An `Example` in the form that chat templates render."""

    messages: list[Json]
    #: JSON text, which TRL decodes. ``datasets`` would infer one struct type for all the schemas.
    tools: str
    target_indexes: list[int]


def iter_trl_rows(run: RunView) -> Iterator[Json | Omission]:
    for example in iter_trl_examples(run):
        if isinstance(example, Omission):
            yield example
            continue
        messages, tools, target_indexes = example
        columns = {"tools": tools, **run.run_columns}
        for index in target_indexes:
            yield {"prompt": messages[:index], "completion": [messages[index]], **columns}


def iter_trl_examples(run: RunView) -> Iterator[TrlExample | Omission]:
    for example in iter_examples(run):
        if isinstance(example, Omission):
            yield example
        else:
            yield from _convert_example(example)


def _convert_example(example: Example) -> Iterator[TrlExample | Omission]:
    """Yield the longest prefix of `example` that TRL can express, and omit the later targets."""
    converter = _MessageConverter()
    remaining_targets = set(example.target_indexes)
    target_indexes = []
    try:
        tools = to_text(list(map(_convert_tool, example.tools))) if example.tools else "[]"
        for index, message in enumerate(example.messages):
            converter.append_message(message)
            if index not in remaining_targets:
                continue
            remaining_targets.remove(index)
            if len(converter.messages) == 1:
                yield Omission("the prompt has no messages")
            else:
                target_indexes.append(len(converter.messages) - 1)
    except InexactError as error:
        yield from [Omission(str(error))] * len(remaining_targets)
    if target_indexes:
        yield TrlExample(converter.messages[: target_indexes[-1] + 1], tools, target_indexes)


def _convert_tool(tool: Json) -> Json:
    if tool["type"] != "function":
        raise InexactError(_CUSTOM_TOOL)
    function = tool["function"]
    # Some templates raise if either of the optional keys is missing.
    definition = {
        "name": function["name"],
        "description": function.get("description", ""),
        "parameters": function.get("parameters") or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": definition}


class _MessageConverter:
    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._call_count = 0
        #: The recorded id and the converted form of each tool call that has no result yet.
        self._pending_calls: list[tuple[str, Json]] = []
        self._results_index = 0

    def append_message(self, source: Json) -> None:
        messages = self.messages
        message = source.copy()
        if type(content := source["content"]) is not str:
            message["content"] = _join_text_parts(content)
        if message["role"] in _SYSTEM_ROLES:
            message["role"] = "system"
            if len(messages) == 1 and messages[0]["role"] == "system":
                # Many templates reject or drop a second system message.
                messages[0]["content"] += f"\n\n{message['content']}"
                return
        elif message["role"] == "tool":
            self._append_result(message)
            return
        elif calls := message.get("tool_calls"):
            message["tool_calls"] = list(map(self._convert_call, calls))
            self._results_index = len(messages) + 1
        messages.append(message)

    def _convert_call(self, source: Json) -> Json:
        if source["type"] != "function":
            raise InexactError(_CUSTOM_TOOL)
        self._call_count += 1
        function = source["function"]
        # Mistral's templates require 9 alphanumeric characters. Sequential ids also make the
        # prompts of two runs equal if they differ only in their random ids.
        call = {
            "id": f"call{self._call_count:05}",
            "type": "function",
            "function": function | {"arguments": _parse_arguments(function["arguments"])},
        }
        self._pending_calls.append((source["id"], call))
        return call

    def _append_result(self, message: Json) -> None:
        index = [call_id for call_id, _ in self._pending_calls].index(message["tool_call_id"])
        _, call = self._pending_calls.pop(index)
        result = message | {"tool_call_id": call["id"], "name": call["function"]["name"]}
        # Most templates render no ids, so only its position associates a result with its call.
        get_id = operator.itemgetter("tool_call_id")
        bisect.insort(self.messages, result, lo=self._results_index, key=get_id)


def _join_text_parts(content: list[Json]) -> str:
    """Return `content` as a string, since the templates of text models reject or drop a list."""
    if any(part["type"] != "text" for part in content):
        raise InexactError("the conversation has an image, audio or a file")
    return "\n".join(part["text"] for part in content)


def _parse_arguments(text: str) -> Json:
    if type(arguments := parse_arguments(text)) is not dict:
        raise InexactError("the arguments of a tool call are not a JSON object")
    if _find_long_number(text):
        json.loads(text, parse_int=_check_number, parse_float=_check_number)
    return arguments


def _check_number(literal: str) -> None:
    """Reject what ``datasets`` cannot load: it keeps 10 decimal places, and fails past 64 bits."""
    number = float(literal)
    if round(number, 10) != number or abs(number) >= 2**63:
        raise InexactError("a tool argument has more than 10 decimal places or 64 bits")
