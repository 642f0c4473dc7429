"""What precedes a target is exactly the model's context, and the target is exactly its response."""

import base64
import json
import random

import pydantic
import pytest
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolUnionParam

import relay
from relay import codecs
from tests.formats.wire_formats import SCHEMA, WIRE_FORMATS, get_values
from tests.support import make_response, make_user_message, read_jsonl

MESSAGE_TYPE = pydantic.TypeAdapter(ChatCompletionMessageParam)
TOOL_TYPE = pydantic.TypeAdapter(ChatCompletionToolUnionParam)
UNKNOWN = ("unknown",)


def record_call(request, response, schema=None):
    with relay.llm("m", request, schema=schema) as call:
        call.output = response


def export_rows(run, kind="chat"):
    reasons = []
    return list(run.rows(kind, on_omission=reasons.append)), reasons


def check_openai_types(row):
    for tool in row["tools"]:
        assert TOOL_TYPE.validate_python(tool) == tool
    for message in row["messages"]:
        validated = MESSAGE_TYPE.validate_python(message)
        # Pydantic validates an iterable only while it is consumed, and drops unknown keys.
        fields = {
            key: value if isinstance(value, str) else list(value)
            for key, value in validated.items()
        }
        assert fields.keys() >= message.keys() - {"weight", "reasoning_content"}
        assert fields.items() <= message.items()


class ConversationGenerator:
    """Records a random conversation, and keeps what the model received and produced in it."""

    def __init__(self, wire_format, seed):
        self.format, self.random = wire_format, random.Random(seed)
        self.expected_targets = []
        self.omission_count = 0
        self.text_count = 0

    def is_drawn(self, probability):
        return self.random.random() < probability

    def create_text(self):
        self.text_count += 1
        return (
            self.random.choice(["", " ", "é\n"])
            + f"text {self.text_count}"
            + " " * self.is_drawn(0.3)
        )

    def create_user_turn(self):
        parts = [("text", self.create_text())]
        for kind in self.format.part_kinds[1:]:
            if self.is_drawn(0.2):
                data = b"\x89PNG\r\n" + self.random.randbytes(self.random.randrange(9))
                parts.append((kind, base64.b64encode(data).decode()))
        return "user", parts + [UNKNOWN] * self.is_drawn(0.04)

    def create_choice(self):
        parts = [("reasoning", self.create_text())] * self.is_drawn(0.4)
        call_count = self.random.choice([0, 0, 1, 2])
        parts += [("text", self.create_text())] * (not call_count or self.is_drawn(0.5))
        for name in ("weather", "trains")[:call_count]:
            arguments = {"city": self.create_text()}
            parts.append(("call", f"call_{self.text_count}", name, arguments))
        (reason,) = self.random.choices(self.format.finish_reasons, [12, 1, 1])
        return parts + [UNKNOWN] * self.is_drawn(0.04), reason

    def record_conversation(self):
        system, tool_names = "Be brief." * self.is_drawn(0.7), ["weather", "trains"]
        is_stored = bool(self.format.previous_id_key) and self.is_drawn(0.5)
        resends_reasoning = is_stored or self.is_drawn(0.5)
        turns, stored_count, previous_id = [self.create_user_turn()], 0, None
        if is_stored and self.is_drawn(0.1):  # Another run has the start of the conversation.
            turns, stored_count, previous_id = [("user", [UNKNOWN]), *turns], 1, "elsewhere"
        for index in range(self.random.randint(1, 6)):
            choice_count = self.random.randint(1, self.format.max_choice_count)
            choices = [self.create_choice() for _ in range(choice_count)]
            is_prefilled = not self.format.previous_id_key and self.is_drawn(0.05)
            sent_turns = turns + [("assistant", [("text", "Well,")])] * is_prefilled
            request = self.format.build_request(system, tool_names, sent_turns[stored_count:])
            if previous_id:
                request[self.format.previous_id_key] = previous_id
            response = self.format.build_response(f"response_{index}", choices)
            record_call(request, response, self.format.schema)
            for parts, reason in choices:
                all_turns = [*turns, ("assistant", parts)]
                has_unknown_part = any(UNKNOWN in parts for _, parts in all_turns)
                if is_prefilled or has_unknown_part or reason != self.format.finish_reasons[0]:
                    self.omission_count += 1
                else:
                    self.add_expected_target(system, tool_names, all_turns)
            parts = self.random.choice(choices)[0]
            parts = [part for part in parts if resends_reasoning or part[0] != "reasoning"]
            turns.append(("assistant", parts))
            if is_stored:
                stored_count, previous_id = len(turns), f"response_{index}"
            results = [
                ("result", *call[:2], self.create_text()) for call in get_values(parts, "call")
            ]
            self.random.shuffle(results)
            turns.append(("tool", results) if results else self.create_user_turn())
            if self.is_drawn(0.1):
                system = self.create_text()
            elif self.is_drawn(0.1):
                tool_names = [*tool_names, f"tool_{index}"]
            elif not is_stored and self.is_drawn(0.1):
                turns[0] = self.create_user_turn()

    def add_expected_target(self, system, tool_names, turns):
        messages = [("system", [("text", system)])] * bool(system)
        for role, parts in turns:
            if not self.format.has_call_ids:
                parts = [
                    (part[0], None, *part[2:]) if part[0] in ("call", "result") else part
                    for part in parts
                ]
            messages += [(role, [part]) for part in parts] if role == "tool" else [(role, parts)]
        self.expected_targets.append((tool_names, messages))


def iter_targets(row, has_call_ids):
    """Yield the tools and the messages up to each target of `row`, as turns and parts."""
    assert all(tool["function"]["parameters"] == SCHEMA for tool in row["tools"])
    tool_names = [tool["function"]["name"] for tool in row["tools"]]
    messages, names_by_id = [], {}
    for message in row["messages"]:
        role, content = message["role"], message["content"]
        parts = (
            [("reasoning", message["reasoning_content"])] if "reasoning_content" in message else []
        )
        if role == "tool":
            call_id = message["tool_call_id"]
            parts.append(
                ("result", call_id if has_call_ids else None, names_by_id[call_id], content)
            )
        elif isinstance(content, str):
            parts += [("text", content)] * bool(content)
        else:
            parts += map(read_part, content)
        for call in message.get("tool_calls", ()):
            names_by_id[call["id"]] = name = call["function"]["name"]
            arguments = json.loads(call["function"]["arguments"])
            parts.append(("call", call["id"] if has_call_ids else None, name, arguments))
        messages = [*messages, (role, parts)]
        if role == "assistant" and message.get("weight") != 0:
            yield tool_names, messages


def read_part(part):
    match part:
        case {"image_url": {"url": url}}:
            return "image", url.removeprefix("data:image/png;base64,")
        case {"file": {"file_data": url}}:
            return "pdf", url.removeprefix("data:application/pdf;base64,")
    return "text", part["text"]


@pytest.mark.parametrize("format_name", WIRE_FORMATS)
@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 200), marks=pytest.mark.stress)]
)
def test_each_response_is_an_exact_target_once_or_is_reported(captured_events, format_name, seeds):
    wire_format = WIRE_FORMATS[format_name]
    generators = [ConversationGenerator(wire_format, seed) for seed in seeds]
    for generator in generators:
        with relay.agent("agent"):
            generator.record_conversation()
    for seed, generator, run in zip(seeds, generators, captured_events.runs, strict=True):
        rows, reasons = export_rows(run)
        targets = [target for row in rows for target in iter_targets(row, wire_format.has_call_ids)]
        expected = sorted(map(json.dumps, generator.expected_targets))
        assert sorted(map(json.dumps, targets)) == expected, (seed, reasons)
        assert len(reasons) == generator.omission_count, (seed, reasons)
        for row in rows:
            check_openai_types(row)


@pytest.mark.stress
@pytest.mark.parametrize("file_format", ["atif", "atif-v2"])
@pytest.mark.parametrize("format_name", WIRE_FORMATS)
def test_each_target_from_a_trajectory_is_exact(tmp_path, format_name, file_format):
    wire_format = WIRE_FORMATS[format_name]
    generators = [ConversationGenerator(wire_format, seed) for seed in range(20)]
    with relay.AtifSink(tmp_path, format=file_format):
        for seed, generator in enumerate(generators):
            with relay.agent(str(seed)):
                generator.record_conversation()
    target_count = 0
    for run in relay.runs(tmp_path):
        for row in run.rows("chat"):
            for target in iter_targets(row, wire_format.has_call_ids):
                assert target in generators[int(run.name)].expected_targets, run.name
                target_count += 1
    assert target_count >= 10


GREETING = {"messages": [make_user_message("Hi")]}
TOOL_RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "Cold"}


def create_claude_response(*blocks, **fields):
    return {"type": "message", "content": list(blocks), "stop_reason": "end_turn", **fields}


@pytest.fixture
def export_call(captured_events):
    def export_rows_of_call(request, response, kind="chat"):
        with relay.agent("agent"):
            record_call(request, response)
        return export_rows(captured_events.runs[-1], kind)

    return export_rows_of_call


@pytest.mark.parametrize(
    ("fields", "expected_reason"),
    [
        ({"documents": ["A contract"]}, "request field 'documents'"),
        ({"web_search_options": {}}, "request field 'webSearchOptions'"),
        ({"truncate_prompt_tokens": 5}, "request field 'truncatePromptTokens'"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "'responseFormat'"),
        ({"conversation": "conversation_1"}, "stored at the provider"),
        ({"tools": [{"type": "mcp", "server_label": "files"}]}, "tool 'mcp'"),
        ({"messages": [TOOL_RESULT]}, "does not follow its call"),
        ({"messages": [{"role": "user", "content": [7]}]}, "malformed"),
        ({"messages": [make_user_message("Use sk-proj-" + "a1B2c3D4" * 6)]}, "redacted"),
    ],
)
def test_a_request_that_a_row_cannot_express_is_omitted(export_call, fields, expected_reason):
    rows, (reason,) = export_call(GREETING | fields, make_response("Hello"))
    assert rows == [] and expected_reason in reason


@pytest.mark.parametrize(
    ("response", "expected_reason"),
    [
        ({"promptFeedback": {"blockReason": "SAFETY"}}, "blocked"),
        ({"choices": [{"message": {"refusal": "No."}, "finish_reason": "stop"}]}, "refused"),
        (make_response(""), "does not end with text"),
        (make_response("Hello") | {"citations": ["https://a.example"]}, "ran a tool"),
        (create_claude_response({"type": "web_search_tool_result"}), "ran a tool"),
        (create_claude_response(context_management={"applied_edits": [{}]}), "edited the context"),
        ({"verdict": "fine"}, "unknown format"),
    ],
)
def test_a_response_that_is_not_a_whole_answer_is_omitted(export_call, response, expected_reason):
    rows, (reason,) = export_call(GREETING, response)
    assert rows == [] and expected_reason in reason


def test_unknown_sampling_settings_do_not_omit_a_row(export_call):
    rows, reasons = export_call(GREETING | {"mirostat_tau": 5.0}, make_response("Hello"))
    assert (len(rows), reasons) == (1, [])


def test_a_server_tool_result_is_between_its_call_and_the_answer(export_call):
    result = {"type": "code_execution_result", "stdout": "4"}
    (row,), _ = export_call(
        GREETING,
        create_claude_response(
            {"type": "server_tool_use", "id": "a", "name": "code_execution", "input": {}},
            {"type": "code_execution_tool_result", "tool_use_id": "a", "content": result},
            {"type": "text", "text": "It is 4."},
        ),
    )
    check_openai_types(row)
    _, call, tool_message, answer = row["messages"]
    assert call["tool_calls"][0]["id"] == tool_message["tool_call_id"]
    assert (json.loads(tool_message["content"]), answer["content"]) == (result, "It is 4.")


def test_chat_media_parts_are_unchanged(export_call):
    parts = [
        {"type": "image_url", "image_url": {"url": "https://a.example/a.png", "detail": "low"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        {"type": "file", "file": {"file_id": "file-1"}},
    ]
    (row,), _ = export_call({"messages": [make_user_message(parts)]}, make_response("Hello"))
    assert row["messages"][0]["content"] == parts


def test_tool_definitions_are_json_schema_in_openai_types(export_call):
    days = {"type": "ARRAY", "items": {"type": "STRING"}, "min_items": "1", "nullable": True}
    grammar = {"syntax": "regex", "definition": "a+"}
    declaration = {"name": "f", "parameters": {"type": "OBJECT", "properties": {"my_days": days}}}
    tools = [
        {"function_declarations": [declaration]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", **grammar}},
        {"name": "unloaded", "input_schema": SCHEMA, "defer_loading": True},
    ]
    (row,), _ = export_call(GREETING | {"tools": tools}, make_response("Hello"))
    check_openai_types(row)
    function, custom = row["tools"]
    assert function["function"]["parameters"]["properties"] == {
        "my_days": {"type": ["array", "null"], "items": {"type": "string"}, "minItems": 1}
    }
    assert custom["custom"]["format"]["grammar"] == grammar


@pytest.mark.parametrize("format_name", WIRE_FORMATS)
def test_an_unedited_conversation_is_one_row(captured_events, format_name):
    wire_format, turns = WIRE_FORMATS[format_name], [("user", [("text", "Go")])]
    with relay.agent("agent"):
        for index in range(3):
            parts = [("reasoning", "Hm"), ("call", f"call_{index}", "weather", {"day": index})]
            response = wire_format.build_response(index, [(parts, wire_format.finish_reasons[0])])
            request = wire_format.build_request("Be brief.", ["weather"], turns)
            record_call(request, response, wire_format.schema)
            turns += [("assistant", parts), ("tool", [("result", *parts[1][1:3], "Cold")])]
    (row,), _ = export_rows(captured_events.runs[0])
    assert len(list(iter_targets(row, wire_format.has_call_ids))) == 3


def test_ids_that_a_client_adds_to_resent_calls_do_not_end_a_row(captured_events):
    gemini, question = WIRE_FORMATS["Gemini"], ("user", [("text", "Go")])
    call_turn = "assistant", [("call", None, "weather", {})]
    turns = [question, call_turn, ("tool", [("result", None, "weather", "Cold")])]
    request = gemini.build_request("", [], turns)
    request["contents"][1]["parts"][0]["functionCall"]["id"] = "added"
    request["contents"][2]["parts"][0]["functionResponse"]["id"] = "added"
    with relay.agent("agent"):
        response = gemini.build_response(0, [(call_turn[1], "STOP")])
        record_call(gemini.build_request("", [], [question]), response)
        record_call(request, gemini.build_response(1, [([("text", "It is cold.")], "STOP")]))
    (row,), _ = export_rows(captured_events.runs[0])
    _, call, result, _ = row["messages"]
    assert call["tool_calls"][0]["id"] == result["tool_call_id"] and "weight" not in call


def test_a_reference_to_a_stored_item_is_resolved(captured_events):
    responses = WIRE_FORMATS["Responses"]
    response = responses.build_response("response_1", [([("text", "Hello")], "completed")])
    response["output"][0]["id"] = "item_1"
    items = [make_user_message("Hi"), {"type": "item_reference", "id": "item_1"}]
    with relay.agent("agent"):
        record_call({"model": "m", "input": "Hi"}, response)
        record_call({"model": "m", "input": [*items, make_user_message("More")]}, response)
    (row,), _ = export_rows(captured_events.runs[0])
    assert [message["content"] for message in row["messages"]] == ["Hi", "Hello", "More", "Hello"]


def test_a_registered_codec_supplies_the_messages(export_call):
    class AcmeCodec(codecs.Codec):
        schema = "acme/chat"

        def request(self, data):
            return codecs.Request([codecs.Message("user", data["question"])], "Be brief.")

        def response(self, data):
            return codecs.Response(codecs.Message("assistant", data["answer"]))

    with codecs.register(AcmeCodec()):
        (row,), _ = export_call({"question": "Hi"}, {"answer": "Hello"})
    assert [message["content"] for message in row["messages"]] == ["Be brief.", "Hi", "Hello"]


@pytest.mark.parametrize("kind", ["chat", "tokens"])
def test_each_choice_of_a_registered_codec_needs_its_own_finish_reason(export_call, kind):
    class AcmeCodec(codecs.Codec):
        schema = "acme/chat"

        def request(self, data):
            return codecs.Request([codecs.Message("user", data["question"])])

        def response(self, data):
            first, *others = (
                codecs.Message("assistant", f"Answer {index}", token_ids=[2], finish_reason=reason)
                for index, reason in enumerate(data["reasons"])
            )
            return codecs.Response(
                first, None, None, first.finish_reason, others, prompt_token_ids=[1]
            )

    with codecs.register(AcmeCodec()):
        response = {"reasons": ["stop", "length", None, "stop"]}
        rows, reasons = export_call({"question": "Hi"}, response, kind)
    assert len(rows) == 2
    assert ["truncated" in reasons[0], "'unknown'" in reasons[1]] == [True, True]


def test_replayed_and_withheld_responses_are_not_targets(captured_events, tmp_path):
    @relay.llm("m")
    def complete(messages):
        return make_response(f"Answer {len(messages)}")

    messages = [make_user_message("Hi")]
    with relay.JsonlSink(tmp_path / "log.jsonl"), relay.agent("agent"):
        messages += [complete(messages)["choices"][0]["message"], make_user_message("More")]
    with relay.replay(tmp_path / "log.jsonl", on_miss="live"), relay.agent("agent"):
        complete(messages[:1])
        complete(messages)
        with relay.llm("m", GREETING, capture=False) as call:
            call.output = make_response("Hidden")
    (row,), reasons = export_rows(captured_events.runs[-1])
    assert [message.get("weight") for message in row["messages"]] == [None, 0, None, None]
    assert ["replay" in reasons[0], "not recorded" in reasons[1]] == [True, True]


@pytest.mark.parametrize(
    ("request_body", "response"),
    [
        ({"model": "m", "input": "And then?", "previous_response_id": "a"}, make_response("Hello")),
        ({"messages": [*GREETING["messages"], {"role": "assistant", "content": "A"}]}, "nswer"),
        (
            GREETING,
            create_claude_response(
                {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}},
                {"type": "web_search_tool_result", "tool_use_id": "a", "content": []},
                {"type": "text", "text": "Nothing."},
            ),
        ),
    ],
)
@pytest.mark.parametrize("file_format", ["atif", "atif-v2"])
def test_a_trajectory_that_lacks_the_context_gives_no_row(
    tmp_path, request_body, response, file_format
):
    with relay.AtifSink(tmp_path, format=file_format), relay.agent("agent"):
        record_call(request_body, response)
    (run,) = relay.runs(tmp_path)
    rows, reasons = export_rows(run)
    assert (rows, len(reasons)) == ([], 1)


def test_the_row_checksum_of_stored_trajectories_does_not_change(captured_events):
    with relay.agent("agent"):
        record_call(GREETING, make_response("Hello"))
    extra = captured_events.runs[-1].trajectory()["steps"][-1]["extra"]
    assert extra["row_checksum"] == "585c564e"


@pytest.mark.parametrize("source", ["log.jsonl", "trajectories"])
def test_only_a_call_that_a_sanitizer_changed_is_omitted(tmp_path, source):
    def remove_name(event):
        for message in (event.data or {}).get("messages", ()):
            message["content"] = message["content"].replace("Ann", "NAME")
        return event

    with (
        relay.JsonlSink(tmp_path / "log.jsonl"),
        relay.AtifSink(tmp_path / "trajectories"),
        relay.sanitize(remove_name),
    ):
        for question in ("Hi", "I am Ann"):
            with relay.agent("agent"):
                record_call({"messages": [make_user_message(question)]}, make_response("Hello"))
    (rows, reasons), (other_rows, (reason,)) = map(export_rows, relay.runs(tmp_path / source))
    assert (len(rows), reasons, other_rows) == (1, [], [])
    assert "sanitizer" in reason or source == "trajectories"


def test_a_tool_with_a_result_schema_does_not_omit_a_row(export_call):
    # Gemini's SDK sends this for a Python function with a return annotation.
    declaration = {"name": "find", "response_json_schema": {"type": "string"}}
    request = GREETING | {"tools": [{"functionDeclarations": [declaration]}]}
    (row,), reasons = export_call(request, make_response("Hello"))
    assert (row["tools"], reasons) == ([{"type": "function", "function": {"name": "find"}}], [])


def test_a_log_whose_recorder_shortened_the_prompt_gives_no_row(samples_directory):
    (run,) = relay.runs(samples_directory / "nemo-fabric" / "hermes-swebench.atof.jsonl")
    rows, reasons = export_rows(run)
    assert (rows, len(reasons)) == ([], run.totals.llm_calls)


def record_tokens(prompt_ids, *completions):
    choices = [
        {
            "message": {"content": "Text"},
            "finish_reason": "stop" if token_ids[-1] == 0 else "length",
            "token_ids": token_ids,
            "logprobs": {"content": [{"logprob": -0.5}] * len(token_ids)},
        }
        for token_ids in completions
    ]
    record_call(GREETING, {"prompt_token_ids": prompt_ids, "choices": choices})


def test_token_rows_have_every_sample_that_was_not_truncated(captured_events):
    with relay.agent("agent"):
        record_tokens([1], [2, 0], [3, 3], [4, 0])
    rows, (reason,) = export_rows(captured_events.runs[0], "tokens")
    assert [(row["choice_index"], row["completion_token_ids"]) for row in rows] == [
        (0, [2, 0]),
        (2, [4, 0]),
    ]
    assert "truncated" in reason


def test_token_ids_that_encode_a_redacted_credential_are_omitted(export_call):
    request = {"messages": [make_user_message("Use sk-proj-" + "a1B2c3D4" * 6)]}
    response = make_response("Hello") | {"prompt_token_ids": [1]}
    response["choices"][0]["token_ids"] = [2]
    rows, (reason,) = export_call(request, response, "tokens")
    assert rows == [] and "token ids" in reason


@pytest.fixture
def rollout_log(tmp_path):
    with relay.JsonlSink(tmp_path / "log"), relay.tags(case="a"), relay.agent("agent") as agent:
        record_tokens([1], [2, 0], [3, 0])
        record_tokens([1, 3, 0, 4], [5, 0])
        record_tokens([1, 9], [6, 0])
        record_tokens([1, 9, 6, 0], [7])
        relay.score("reward", 1)
    return agent.uuid


@pytest.mark.stress
def test_a_rollout_masks_the_tokens_between_responses(rollout_log, run_cli, tmp_path):
    _, stderr = run_cli("convert", "log", "--to", "rollouts", "-o", "out.jsonl")
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert [(row["prompt_ids"], row["completion_ids"], row["loss_mask"]) for row in rows] == [
        ([1], [2, 0], [1, 1]),
        ([1], [3, 0, 4, 5, 0], [1, 1, 0, 1, 1]),
        ([1, 9], [6, 0], [1, 1]),
    ]
    expected = {"run_id": rollout_log, "tags": {"case": "a"}, "scores": {"reward": 1}}
    assert rows[1].items() >= (expected | {"logprobs": [-0.5, -0.5, 0, -0.5, -0.5]}).items()
    assert [line.split(": ")[1] for line in stderr.splitlines()] == [
        "started 1 new row",
        "omitted 1 response",
        "wrote 3 rows",
    ]


@pytest.mark.parametrize(("token_count", "row_count"), [(2, 1), (3, 0)])
def test_the_token_ids_of_llama_cpp_are_used_if_none_is_missing(
    export_call, token_count, row_count
):
    tokens = [{"id": 7, "token": "Hi", "logprob": -1.0}, {"id": 2, "token": "", "logprob": -2.0}]
    choice = {"text": "Hi", "finish_reason": "stop", "logprobs": {"content": tokens}}
    usage = {"prompt_tokens": 2, "completion_tokens": token_count}
    rows, _ = export_call({"prompt": [1, 5]}, {"choices": [choice], "usage": usage}, "rollouts")
    token_ids = [(row["prompt_ids"], row["completion_ids"]) for row in rows]
    assert token_ids == [([1, 5], [7, 2])] * row_count


@pytest.mark.parametrize(("token_count", "expected_row_count"), [(29, 1), (30, 0)])
def test_a_completed_response_that_reached_its_token_limit_is_omitted(
    tmp_path, token_count, expected_row_count
):
    content = [{"type": "output_text", "text": "Hello"}]
    response = {
        "object": "response",
        "status": "completed",
        "output": [{"type": "message", "role": "assistant", "content": content}],
        "usage": {"input_tokens": 11, "output_tokens": token_count},
    }
    with relay.JsonlSink(tmp_path / "run.jsonl"):
        record_call({"model": "m", "input": "Hi", "max_output_tokens": 30}, response)
    rows, reasons = export_rows(*relay.runs(tmp_path / "run.jsonl"))
    assert len(rows) == expected_row_count
    assert rows or "truncated" in reasons[0]


def test_the_context_after_a_server_compaction_begins_with_its_summary(export_call):
    blocks = [{"type": "compaction", "content": "Summary"}, {"type": "text", "text": "Done"}]
    history = [make_user_message("Discarded"), {"role": "assistant", "content": blocks}]
    request = {"messages": [*history, make_user_message("Next")]}
    (row,), _ = export_call(request, {"content": "Answer", "stop_reason": "end_turn"})
    messages = [(message["content"], message.get("weight")) for message in row["messages"]]
    assert messages == [("Summary", 0), ("Done", 0), ("Next", None), ("Answer", None)]
    blocks[0]["tool_changes"] = [{"type": "tool_removal"}]
    assert export_call(request, {"content": "Answer"})[0] == []


def reload_trajectory(run, path, file_format):
    trajectory = run.trajectory(format=file_format)
    records = [trajectory] if file_format == "atif" else trajectory
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return next(relay.runs(path))


@pytest.mark.parametrize("file_format", ["atif", "atif-v2"])
@pytest.mark.parametrize(
    "fields",
    [
        {
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "developer", "content": "Be kind."},
                make_user_message("Hi"),
            ]
        },
        {"tools": [{"name": "a", "input_schema": SCHEMA, "defer_loading": True}, {"name": "b"}]},
    ],
)
def test_a_trajectory_gives_the_same_row_as_its_log(captured_events, tmp_path, file_format, fields):
    with relay.agent("agent"):
        record_call(GREETING | fields, make_response("Hello"))
    run = captured_events.runs[-1]
    (row,) = run.rows("trl")
    copy = reload_trajectory(run, tmp_path / "run.json", file_format)
    assert export_rows(copy, "trl") == ([row], [])


@pytest.mark.parametrize("file_format", ["atif", "atif-v2"])
def test_redacting_a_trajectory_clears_the_checksums_of_the_secret(log_path, tmp_path, file_format):
    messages = []
    with relay.JsonlSink(log_path), relay.agent("agent"):
        for question in ("Hi", "Use PLACEHOLDER", "Thanks"):
            messages = [*messages, make_user_message(question)]
            record_call({"messages": messages}, make_response("Yes"))
            messages = [*messages, {"role": "assistant", "content": "Yes"}]
    log_path.write_text(log_path.read_text().replace("PLACEHOLDER", "postgres://ann:x7Rq2@db/app"))
    (run,) = relay.runs(log_path, redact=False)
    copy = reload_trajectory(run, tmp_path / "run.json", file_format)
    steps = [step for step in copy.trajectory()["steps"] if step["source"] == "agent"]
    assert [bool(step["extra"]["row_checksum"]) for step in steps] == [True, False, False]
    assert len(list(copy.rows("trl"))) == 1
