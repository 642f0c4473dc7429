"""Loads exported files with ``datasets``, and renders them with TRL's chat templates.

``nox -s trl`` runs this file, in an environment that has TRL without PyTorch.
"""

import functools
import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import datasets
import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template
from trl.data_utils import common_prefix_length

import relay
from tests.support import make_response, make_user_message, read_jsonl, record_llm_call

TEMPLATE_DIRECTORY = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
TEMPLATES = {path.stem: path.read_text("utf-8") for path in TEMPLATE_DIRECTORY.glob("*.jinja")}

# Each pattern matches the templates that have a limitation, however a row is written.
#: These render the system message only if the conversation ends with a user message.
MOVES_SYSTEM_MESSAGE = r"mistral_(7b_v0_3|nemo)(_training)?"
RENDERS_ONE_TOOL_CALL = r"(gptoss|llama3_[12])(_training)?"


def render_messages(name, messages, tools, **options):
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    texts, _ = render_jinja_template(
        [messages], json.loads(tools), chat_template=TEMPLATES[name], **tokens, **options
    )
    return texts[0]


def can_render_tool_call(name, arguments):
    """Whether a template renders a minimal call that is written by hand, and not by Relay."""
    call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": arguments}}
    messages = [make_user_message("Hi"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    tools = json.dumps([{"type": "function", "function": PROBE_FUNCTION}])
    try:
        return "Zvalue" in render_messages(name, messages, tools)
    except jinja2.TemplateError, TypeError:
        return False


PROBE_FUNCTION = {
    "name": "f",
    "description": "",
    "parameters": {"type": "object", "properties": {}},
}
TOOL_TEMPLATES = sorted(name for name in TEMPLATES if can_render_tool_call(name, {"key": "Zvalue"}))


def make_tool(name, *parameter_names):
    """Return a tool without a description, and without a schema if it has no parameters."""
    properties = {parameter_name: {"type": "string"} for parameter_name in parameter_names}
    schema = {"parameters": {"type": "object", "properties": properties}} if properties else {}
    return {"type": "function", "function": {"name": name, **schema}}


def export_and_load(log_path, kind):
    """Return the loaded rows, after checking that the loader changed none of their values."""
    output_path = log_path.with_name(f"{kind}.jsonl")
    command = [sys.executable, "-m", "relay", "convert", log_path, "--to", kind, "-o", output_path]
    subprocess.run(command, check=True)
    dataset = datasets.load_dataset(
        "json", data_files=str(output_path), split="train", cache_dir=str(log_path.parent)
    )
    rows = list(dataset)
    # Unlike ==, JSON text distinguishes 1 from 1.0 and from True.
    encode_row = functools.partial(json.dumps, sort_keys=True)
    assert list(map(encode_row, rows)) == list(map(encode_row, read_jsonl(output_path)))
    return rows


def record_pair(case, question, responses, tools=(), tags=None, scores=None):
    for reward, response in zip((1, 0), responses, strict=True):
        with relay.tags(case=case, **tags or {}), relay.agent("agent"):
            record_llm_call(question, response, tools=list(tools))
            for name, value in {"reward": reward, **(scores or {})}.items():
                relay.score(name, value)


@pytest.mark.parametrize("kind", ["trl", "preference"])
def test_a_large_file_loads_although_its_last_row_differs_in_every_column(tmp_path, kind):
    arguments = {"date": "2027-01-09", "count": 2, "filter": {"ids": [1, "2", None]}}
    with relay.JsonlSink(tmp_path / "log.jsonl"):
        for index in range(13):
            record_pair(f"a{index}", "word " * 180_000, map(make_response, ("Yes", "No")))
        last_responses = [make_response(text, ("id", "find", arguments)) for text in "AB"]
        tools, tags = [make_tool("find", "date")], {"day": "2027-01-09"}
        record_pair("z", "2027-01-09", last_responses, tools, tags, {"verdict": "good"})
    rows = export_and_load(tmp_path / "log.jsonl", kind)
    assert (tmp_path / f"{kind}.jsonl").stat().st_size > 11 << 20
    assert len(rows) == {"trl": 28, "preference": 14}[kind]
    (response,) = rows[-1].get("completion") or rows[-1]["chosen"]
    assert response["tool_calls"][0]["function"]["arguments"] == arguments
    assert json.loads(rows[-1]["tools"])[0]["function"]["parameters"]["properties"].keys() == {
        "date"
    }
    assert rows[-1]["tags"] == {"case": "z", "day": "2027-01-09"}
    assert rows[-1]["scores"]["verdict"] == "good"


def test_a_large_chat_file_loads_although_its_last_messages_and_tools_differ(tmp_path):
    with relay.JsonlSink(tmp_path / "log.jsonl"):
        for index in range(7):
            responses = map(make_response, ("Yes", "No"))
            record_pair(index, "word " * 180_000, responses, [make_tool("find", "city")])
        record_pair("y", "Go", map(make_response, "AB"), [make_tool("find", "query")])
        record_pair("z", "Go", [make_response(None, ("id", "find", {}))] * 2)
    assert len(export_and_load(tmp_path / "log.jsonl", "chat")) == 18


def test_a_large_rollouts_file_loads_although_its_last_rows_differ(tmp_path, capfd):
    def make_responses(prompt_length, **fields):
        response = make_response("Yes") | {"prompt_token_ids": [10**9] * prompt_length}
        response["choices"][0] |= {"token_ids": [7], **fields}
        return [response] * 2

    with relay.JsonlSink(tmp_path / "log.jsonl"):
        for index in range(7):
            record_pair(index, "Go", make_responses(80_000))
        record_pair("oversized", "Go", make_responses(100_000))
        responses = make_responses(1, logprobs={"content": [{"logprob": -0.5}]})
        record_pair("z", "Go", responses, (), {"day": "2027-01-09"}, {"verdict": "good"})
    rows = export_and_load(tmp_path / "log.jsonl", "rollouts")
    assert (tmp_path / "rollouts.jsonl").stat().st_size > 11 << 20
    assert (len({row["run_id"] for row in rows}), len(rows)) == (16, 16)
    assert (rows[-1]["tags"], rows[-1]["logprobs"]) == ({"case": "z", "day": "2027-01-09"}, [-0.5])
    assert "omitted 2 rows: it is over 1 MB" in capfd.readouterr().err


@pytest.mark.parametrize("kind", ["trl", "preference"])
def test_values_keep_their_types_if_every_row_has_the_same_keys(tmp_path, kind):
    with relay.JsonlSink(tmp_path / "log.jsonl"):
        for day, (amount, code) in enumerate([(1, "7"), (1.5, 7)], 1):
            date = f"2027-01-0{day}"
            arguments = {"date": date, "amount": amount, "code": code}
            responses = [make_response(None, ("id", name, arguments)) for name in ("pay", "bill")]
            record_pair(date, date, responses)
    assert len(export_and_load(tmp_path / "log.jsonl", kind)) == {"trl": 4, "preference": 2}[kind]


@pytest.mark.parametrize("kind", ["trl", "preference"])
def test_a_row_that_would_make_the_file_unreadable_is_omitted(tmp_path, capfd, kind):
    # The loader escapes this text to 32 bytes.
    text = '/"\né\N{GRINNING FACE}'
    with relay.JsonlSink(tmp_path / "log.jsonl"):
        for count in (31_000, 31_500):
            # Messages with different keys make the loader escape them.
            messages = [make_user_message("Hi") | {"name": "Ann"}, make_user_message(text * count)]
            record_pair(count, messages, map(make_response, ("Yes", "No")))
    rows = export_and_load(tmp_path / "log.jsonl", kind)
    assert {row["tags"]["case"] for row in rows} == {31_000}
    assert re.search(r"omitted \d rows?: it is over 1 MB", capfd.readouterr().err)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Rows of both formats. Each word that starts with Z is unique in its conversation."""
    log_path = tmp_path_factory.mktemp("rows") / "log.jsonl"
    tools = [make_tool("get_weather", "city"), make_tool("get_time")]
    with relay.JsonlSink(log_path):
        for reward, last_city in enumerate(["Zparis", "Zrome"]):
            messages = [
                {"role": "system", "content": "Zsystem"},
                {"role": "developer", "content": "Zdeveloper"},
                make_user_message([{"type": "text", "text": text} for text in ("Zfirst", "Zlast")]),
            ]
            with relay.tags(case=1), relay.agent("agent"):
                for cities in (["Zoslo"], ["Zbern", last_city]):
                    calls = [(f"{city}_{reward}", "get_weather", {"city": city}) for city in cities]
                    message = record_llm_call(messages, make_response(None, *calls), tools=tools)
                    results = [
                        {"role": "tool", "tool_call_id": call[0], "content": f"{city}result"}
                        for city, call in zip(cities, calls, strict=True)
                    ]
                    messages = [*messages, message, *reversed(results)]
                record_llm_call(messages, make_response("Zanswer"), tools=tools)
                relay.score("reward", reward)
    return export_and_load(log_path, "trl")[3:] + export_and_load(log_path, "preference")


def find_markers(value):
    return re.findall(r"Z[a-z]+", value if isinstance(value, str) else json.dumps(value))


def test_trl_has_templates_that_take_tools():
    assert len(TOOL_TEMPLATES) >= 149
    assert {"llama3_1", "qwen2_5", "qwen3", "gptoss", "mistral_nemo"} <= set(TOOL_TEMPLATES)


@pytest.mark.parametrize("name", TOOL_TEMPLATES)
def test_a_template_renders_each_message_once_and_in_order(rows, name):
    samples = [
        (row["prompt"], row[key], row["tools"])
        for row in rows
        for key in ("completion", "chosen", "rejected")
        if key in row
    ]
    assert len(samples) == 5
    for prompt, completion, tools in samples:
        messages = prompt + completion
        has_parallel_calls = any(len(message.get("tool_calls", ())) > 1 for message in messages)
        if has_parallel_calls and re.fullmatch(RENDERS_ONE_TOOL_CALL, name):
            continue
        text = render_messages(name, messages, tools)
        expected_markers = find_markers(messages)
        if re.fullmatch(MOVES_SYSTEM_MESSAGE, name):
            del expected_markers[:2]
        else:
            # TRL trains on what follows the common prefix.
            prompt_text = render_messages(name, prompt, tools, add_generation_prompt=True)
            assert find_markers(text[common_prefix_length(prompt_text, text) :]) == find_markers(
                completion
            )
        assert find_markers(text) == expected_markers
        # Neither JSON that was encoded twice, nor Python's form of a content part or of null.
        assert not re.search(r"""\\"city|'text'|\bNone\b""", text.replace(tools, ""))
        assert "get_time" in text or name.startswith("deepseekv3")  # It lists no tools.
        # Each result is at the position of its call.
        results = [marker for marker in expected_markers if marker.endswith("result")]
        assert results == ["Zosloresult", "Zbernresult", "Zromeresult"][: len(results)]


def test_a_template_that_rejects_objects_has_a_training_variant_that_is_tested():
    names = [
        name
        for name in TEMPLATES.keys() - TOOL_TEMPLATES
        if can_render_tool_call(name, '{"key": "Zvalue"}')
    ]
    assert names and {f"{name}_training" for name in names} <= set(TOOL_TEMPLATES)
