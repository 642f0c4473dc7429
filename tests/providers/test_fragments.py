"""Content that a provider splits across chunks, blocks or responses is decoded as one piece."""

import copy

import pytest
from google.genai import types as google
from openai.types.chat import ChatCompletionChunk

import relay
from relay import codecs
from tests.support import get_results, make_user_message, summarize_steps, validate_trajectory

SEARCH_CALL = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"q": "tide"}}
SEARCH_RESULT = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": "At noon."}
SUMMARY = {"type": "compaction", "content": "The boat is in Bergen."}


def record_stream(chunks, request=None):
    original_chunks = copy.deepcopy(chunks)
    with relay.llm("m", request or {"messages": [make_user_message("Go.")]}) as call:
        assert list(call.stream(chunks)) == original_chunks


def get_tool_calls(captured_events):
    step = validate_trajectory(captured_events.trajectory())["steps"][-1]
    return [(call["function_name"], call["arguments"]) for call in step["tool_calls"]]


def make_fragment(arguments, name=None, **fields):
    return {"function": {"arguments": arguments} | ({"name": name} if name else {}), **fields}


FRAGMENTS = {
    "no index": [
        make_fragment('{"n":', "f", id="a"),
        make_fragment("1}"),
        make_fragment('{"n":2}', "f", id="b"),
    ],
    "interleaved by id": [
        make_fragment('{"n":', "f", id="a"),
        make_fragment('{"n":', "f", id="b"),
        make_fragment("1}", id="a"),
        make_fragment("2}", id="b"),
    ],
    "no index or id": [make_fragment('{"n":1}', "f"), make_fragment('{"n":2}', "f", id="")],
    "no index or id, and separate names": [
        make_fragment("", "f"),
        make_fragment('{"n":1}'),
        make_fragment("", "f"),
        make_fragment('{"n":2}'),
    ],
    "name repeated in an empty last fragment": [
        make_fragment('{"n":1}', "f"),
        make_fragment('{"n":2}', "f"),
        make_fragment("", "f"),
    ],
    "index only at the start": [
        {"index": 0, "id": "a", "type": "function"},
        make_fragment('{"n":1}', "f"),
        make_fragment('{"n":', "f", index=1, id="b"),
        make_fragment("2}", "f"),
    ],
    "one id for all": [
        make_fragment('{"n":', "f", index=0, id="a"),
        make_fragment('{"n":2}', "f", index=1, id="a"),
        make_fragment("1}", index=0, id="a"),
    ],
}


@pytest.mark.parametrize("is_sdk_object", [False, True])
@pytest.mark.parametrize("case_name", FRAGMENTS)
def test_streamed_tool_calls_stay_separate(captured_events, case_name, is_sdk_object):
    choices = [{"delta": {"tool_calls": [fragment]}} for fragment in FRAGMENTS[case_name]]
    chunks = [{"choices": [choice]} for choice in (*choices, {"finish_reason": "tool_calls"})]
    record_stream([ChatCompletionChunk.construct(**c) for c in chunks] if is_sdk_object else chunks)
    assert get_tool_calls(captured_events) == [("f", {"n": 1}), ("f", {"n": 2})]


def make_partial_call(path, **value):
    return {"partialArgs": [{"jsonPath": path, **value}], "willContinue": True}


PARTIAL_TURNS = [
    {"role": "model", "parts": [{"functionCall": fragment}]}
    for fragment in (
        {"name": "route", "willContinue": True},
        make_partial_call("$.stops[0].port", stringValue="Ber", willContinue=True),
        make_partial_call("$.stops[0].port", stringValue="gen"),
        make_partial_call("$.stops[1]['max. depth']", numberValue=0),
        make_partial_call('$["is urgent"]', boolValue=False),
        make_partial_call("$.note", nullValue="NULL_VALUE"),
        {},
        {"name": "tide", "partialArgs": [{"jsonPath": "$..day", "numberValue": 3}]},
        {"name": "clock", "args": {"zone": "CET"}},
    )
]
MERGED_CALLS = [
    ("route", {"stops": [{"port": "Bergen"}, {"max. depth": 0}], "is urgent": False, "note": None}),
    ("tide", {"$..day": 3}),
    ("clock", {"zone": "CET"}),
]


@pytest.mark.parametrize("convert", [dict, google.GenerateContentResponse.model_validate])
def test_partial_arguments_are_merged_into_their_calls(captured_events, convert):
    candidates = [*({"content": turn} for turn in PARTIAL_TURNS), {"finishReason": "STOP"}]
    record_stream([convert({"candidates": [candidate]}) for candidate in candidates])
    assert get_tool_calls(captured_events) == MERGED_CALLS


def test_partial_arguments_are_merged_in_a_requests_history():
    tool_config = {"functionCallingConfig": {"streamFunctionCallArguments": True}}
    request = codecs.decode_request({"contents": PARTIAL_TURNS, "toolConfig": tool_config})
    calls = [call for message in request.messages for call in message.tool_calls]
    assert [(call.name, call.arguments) for call in calls] == MERGED_CALLS


def record_claude_call(messages, blocks, stop_reason="end_turn", message_id="m", **options):
    content = [{"type": "text", "text": block} if type(block) is str else block for block in blocks]
    message = {"role": "assistant", "content": content}
    with relay.llm("m", {"messages": messages, **options}, schema="anthropic/messages") as call:
        call.output = message | {"type": "message", "id": message_id, "stop_reason": stop_reason}
    return message


@pytest.mark.parametrize("is_first_call_recorded", [True, False])
def test_a_result_after_pause_turn_belongs_to_its_call(captured_events, is_first_call_recorded):
    question = make_user_message("When is high tide?")
    with relay.agent("agent"):
        if is_first_call_recorded:
            record_claude_call([question], [SEARCH_CALL], "pause_turn")
        paused_message = {"role": "assistant", "content": [SEARCH_CALL]}
        record_claude_call([question, paused_message], [SEARCH_RESULT, "Noon."])
    _, call_step, answer_step = validate_trajectory(captured_events.trajectory())["steps"]
    [result] = get_results(call_step)
    assert (result["source_call_id"], result["content"]) == ("s1", "At noon.")
    assert answer_step["message"] == "Noon."


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_conversation_continues_after_a_paused_answer(captured_events, is_merged):
    question = make_user_message("A")
    with relay.agent("agent"):
        first = record_claude_call([question], ["B", SEARCH_CALL], "pause_turn")
        second = record_claude_call([question, first], [SEARCH_RESULT, "C"])
        merged = first | {"content": first["content"] + second["content"]}
        history = [merged] if is_merged else [first, second]
        record_claude_call([question, *history, make_user_message("D")], ["E"])
    steps = validate_trajectory(captured_events.trajectory())["steps"]
    assert [step["message"] for step in steps] == list("ABCDE")


def test_a_thread_continues_the_message_that_it_names(captured_events):
    with relay.agent("agent"):
        record_claude_call([make_user_message("A")], ["B"], message_id="m1")
        thread = {"type": "continue", "previous_message_id": "m1"}
        record_claude_call([make_user_message("C")], ["D"], thread=thread)
    assert [step[1] for step in summarize_steps(captured_events.trajectory())] == list("ABCD")


def test_a_compaction_summary_replaces_the_context(captured_events):
    with relay.agent("agent"):
        summary = record_claude_call([make_user_message("A long story.")], [SUMMARY], "compaction")
        record_claude_call([summary, make_user_message("Where?")], ["Bergen."])
    *_, boundary, copied_step, _, _ = validate_trajectory(captured_events.trajectory())["steps"]
    assert boundary["extra"]["context_management"]["type"] == "compaction"
    assert copied_step["message"] == SUMMARY["content"]


def test_bedrock_blocks_that_wrap_text_or_an_image_are_unwrapped():
    guarded_text = {"guardContent": {"text": {"text": "Hello.", "qualifiers": ["query"]}}}
    guarded_image = {"guardContent": {"image": {"format": "png", "source": {"bytes": "AAAA"}}}}
    document = {"document": {"name": "notes", "source": {"text": "Notes."}}}
    message = make_user_message([guarded_text, guarded_image, document])
    request = codecs.decode_request(
        {"modelId": "m", "system": [guarded_text], "messages": [message]}
    )
    assert request.system == "Hello."
    image = codecs.Media("image/png", base64="AAAA")
    assert request.messages[0].content == ["Hello.", image, "Notes."]
