"""``relay show`` prints each message of a session once."""

import re

import pytest

import relay
from tests.support import make_response, make_user_message, record_llm_call

INSTRUCTIONS = {"role": "system", "content": "Be brief."}
SUMMARY = make_user_message("Summary of the earlier turns")
SELECT_HISTORY = {
    "whole": lambda history: history,
    "truncated": lambda history: history[-3:],
    "summarized": lambda history: [SUMMARY, *history[-1:]] if history else [],
    "shortened": lambda history: [
        message | {"content": message["content"][:30] + "..."} if message["content"] else message
        for message in history
    ],
    "held by the server": lambda history: [],
}


def record_turn(session_id, history, question, answer, call_id):
    """Record a run with one tool call, and return its new messages."""
    messages = [make_user_message(question)]
    with relay.agent("assistant", question, metadata={"session_id": session_id}) as agent:
        response = make_response(None, (call_id, "look_up", {"key": f"key-{call_id}"}))
        messages.append(record_llm_call([INSTRUCTIONS, *history, *messages], response))
        messages.append({"role": "tool", "tool_call_id": call_id, "content": f"result-{call_id}"})
        messages.append(record_llm_call([INSTRUCTIONS, *history, *messages], make_response(answer)))
        agent.output = answer
    return messages


@pytest.mark.parametrize("mode", SELECT_HISTORY)
def test_interleaved_sessions_are_each_one_conversation(call_cli, mode):
    histories = {"a": [], "b": []}
    with relay.JsonlSink("log.jsonl"):
        for index in range(3):
            for session_id, history in histories.items():
                label = f"{session_id}{index}"
                texts = (f"{kind}-{label} " + "word " * 9 for kind in ("question", "answer"))
                history += record_turn(session_id, SELECT_HISTORY[mode](history), *texts, label)
    stdout, _ = call_cli("show", "log.jsonl", "--conversation")
    expected_texts = [
        f"{kind}-{session_id}{index}"
        for session_id in "ab"
        for index in range(3)
        for kind in ("question", "key", "result", "answer")
    ]
    assert [stdout.count(text) for text in expected_texts] == [1] * 24
    assert sorted(expected_texts, key=stdout.index) == expected_texts
    assert stdout.count("Be brief.") == 2
    assert stdout.count(SUMMARY["content"]) == 2 * (mode == "summarized")


@pytest.mark.parametrize("is_trajectory", [False, True])
def test_a_question_that_is_asked_again_is_printed_again(call_cli, is_trajectory):
    history = []
    with relay.JsonlSink("log.jsonl"):
        for index in range(3):
            history += record_turn("a", history, "Again?", "Done.", f"call{index}")
    call_cli("convert", "log.jsonl", "-o", "runs/")
    stdout, _ = call_cli("show", "runs" if is_trajectory else "log.jsonl", "--conversation")
    assert (stdout.count("Again?"), stdout.count("Done.")) == (3, 3)


def test_an_input_that_is_the_history_is_not_repeated(call_cli):
    history = []
    with relay.JsonlSink("log.jsonl"):
        for index in range(3):
            history.append(make_user_message(f"question-{index}"))
            with relay.agent(
                "assistant", {"messages": history}, metadata={"session_id": "a"}
            ) as agent:
                history.append(record_llm_call(history, make_response(f"answer-{index}")))
                agent.output = {"messages": history}
    stdout, _ = call_cli("show", "log.jsonl", "--conversation")
    assert (stdout.count("question-0"), stdout.count("answer-0")) == (1, 1)


def test_the_trees_of_a_session_are_together_unless_sorted(call_cli):
    histories = {"a": [], "b": []}
    with relay.Store(".relay"):
        for label in ("a0", "b0", "a1", "b1"):
            history = histories[label[0]]
            history += record_turn(label[0], history, f"question-{label}", f"answer-{label}", label)
    stdout, _ = call_cli("show")
    # An answer is in the rows of the agent and of its last model call.
    assert list(dict.fromkeys(re.findall(r"session \w|question-..|answer-..", stdout))) == [
        *("session a", "question-a0", "answer-a0", "question-a1", "answer-a1"),
        *("session b", "question-b0", "answer-b0", "question-b1", "answer-b1"),
    ]
    stdout, _ = call_cli("show", "--sort", "start:asc")
    labels = re.findall(r"(?:session |answer-)(\w+)", stdout)
    assert list(dict.fromkeys(labels)) == ["a0", "b0", "a1", "b1"]
