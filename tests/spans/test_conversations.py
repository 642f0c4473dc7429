"""Continued, rewritten and side conversations, and their metadata."""

import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_openai import ChatOpenAI

import relay
from tests.provider import ANSWER
from tests.spans.test_implied_context import get_implied_contexts
from tests.support import (
    RESTART_BOUNDARY,
    get_results,
    make_response,
    make_user_message,
    record_llm_call,
    record_tool_call,
    summarize_steps,
    validate_trajectory,
    walk_trajectories,
)


def make_tool_message(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def get_copied_messages(trajectory):
    return [step["message"] for step in trajectory["steps"] if step.get("is_copied_context")]


def test_an_edited_question_replaces_the_original(captured_events):
    history = [make_user_message("Hi"), record_llm_call("Hi", make_response("Hello"))]
    record_llm_call([*history, make_user_message("Paris?")], make_response("France"))
    record_llm_call([*history, make_user_message("Rome?")], make_response("Italy"))
    root, abandoned = walk_trajectories(captured_events.trajectory())
    assert summarize_steps(root)[2:] == [
        ("side_conversation", "side"),
        ("user", "Rome?"),
        ("agent", "Italy"),
    ]
    assert summarize_steps(abandoned)[2:] == [("user", "Paris?"), ("agent", "France")]


def test_a_summary_follows_a_boundary_and_the_summariser_is_a_side_conversation(captured_events):
    messages = [make_user_message("Fix it")]
    messages += [
        record_llm_call(messages, make_response(None, ("c", "ls", {}))),
        make_tool_message("c", "a.py"),
    ]
    messages += [record_llm_call(messages, make_response("Found a.py")), make_user_message("Go on")]
    record_llm_call("Summarise: Fix it; a.py", make_response("We found a.py"))
    record_llm_call(
        [make_user_message("Summary: We found a.py"), make_user_message("Go on")],
        make_response("Fixed"),
    )
    root, side = walk_trajectories(captured_events.trajectory())
    assert summarize_steps(root)[3:] == [
        ("side_conversation", "summariser"),
        ("boundary", "compaction"),
        ("user", "Summary: We found a.py"),
        ("user", "Go on"),
        ("agent", "Fixed"),
    ]
    assert side["extra"]["side_conversation"] == {"role": "summariser", "inferred": True}
    assert root["final_metrics"]["total_prompt_tokens"] == 400


def test_history_that_no_recorded_call_made_is_copied_context(captured_events):
    record_llm_call(
        [
            make_user_message("Old"),
            make_response("Older")["choices"][0]["message"],
            make_user_message("New"),
        ],
        make_response("Newer"),
    )
    assert get_copied_messages(validate_trajectory(captured_events.trajectory())) == [
        "Old",
        "Older",
    ]


@pytest.mark.parametrize("has_scope", [True, False])
def test_a_judge_call_is_a_side_conversation(captured_events, has_scope):
    with relay.agent("a"):
        messages = [make_user_message("2+2?"), record_llm_call("2+2?", make_response("5"))]
        if has_scope:
            with relay.scope("judge", category="evaluator") as judge:
                judge.output = {
                    "verdict": record_llm_call("Reference: 4", make_response("Wrong"))["content"]
                }
        else:
            record_llm_call("Reference: 4", make_response("Wrong"))
        record_llm_call([*messages, make_user_message("Again")], make_response("4"))
    root, side = walk_trajectories(captured_events.trajectory())
    assert "Reference" not in json.dumps(root["steps"])
    assert summarize_steps(side) == [("user", "Reference: 4"), ("agent", "Wrong")]
    roles = [conversation.role for conversation in captured_events.runs[0].conversations]
    assert roles == ["agent", "evaluator" if has_scope else "side"]
    if has_scope:
        assert root["extra"]["verdicts"][0]["output"] == {"verdict": "Wrong"}


@pytest.mark.parametrize("evidence", ["tool", "request"])
def test_of_several_choices_the_step_shows_the_one_that_was_used(captured_events, evidence):
    choices = [
        make_response(None, (f"c{n}", "sh", {"run": command}))
        for n, command in enumerate(["rm x", "mv x y"])
    ]
    record_llm_call("Tidy", choices[0] | {"choices": [choice["choices"][0] for choice in choices]})
    if evidence == "tool":
        record_tool_call("sh", {"run": "mv x y"}, "moved")
    else:
        record_llm_call(
            [
                make_user_message("Tidy"),
                choices[1]["choices"][0]["message"],
                make_tool_message("c1", "moved"),
            ],
            make_response("Ok"),
        )
    trajectory = captured_events.trajectory()
    assert summarize_steps(trajectory)[1] == ("agent", "", [("sh", {"run": "mv x y"}, "moved")])
    (other_choice,) = trajectory["steps"][1]["extra"]["other_choices"]
    assert other_choice["tool_calls"][0]["arguments"] == {"run": "rm x"}


def test_unrelated_prompts_are_separated_by_a_boundary(captured_events):
    record_llm_call("I am Ann", make_response("Hi Ann"))
    record_llm_call("I am Bo", make_response("Hi Bo"))
    assert summarize_steps(captured_events.trajectory())[1:4] == [
        ("agent", "Hi Ann"),
        RESTART_BOUNDARY,
        ("user", "I am Bo"),
    ]


def test_subagents_are_inferred_with_no_scopes_at_all(captured_events):
    calls = [(name, "research", {"topic": f"topic {name}"}) for name in "ab"]
    messages = [make_user_message("Plan"), record_llm_call("Plan", make_response(None, *calls))]
    for name in "ba":
        inner = [make_user_message(f"Study topic {name}")]
        inner += [
            record_llm_call(inner, make_response(None, (f"w{name}", "weather", {}))),
            make_tool_message(f"w{name}", "rain"),
        ]
        record_llm_call(inner, make_response(f"Found {name}"))
    record_llm_call(
        [*messages, make_tool_message("a", "Found a"), make_tool_message("b", "Found b")],
        make_response("Done"),
    )
    root, *inner = walk_trajectories(captured_events.trajectory())
    assert [step[1] for step in summarize_steps(root)] == ["Plan", "", "Done"]
    answers_by_id = {
        subagent["trajectory_id"]: summarize_steps(subagent)[-1][1] for subagent in inner
    }
    assert {
        result["source_call_id"]: answers_by_id[
            result["subagent_trajectory_ref"][0]["trajectory_id"]
        ]
        for result in get_results(root["steps"][1])
    } == {"a": "Found a", "b": "Found b"}


def test_a_subagent_is_inferred_if_the_history_describes_calls_as_text(captured_events):
    record_llm_call("Plan", make_response(None, ("a", "research", {"topic": "otters"})))
    record_llm_call("Study otters", make_response("They hold hands"))
    prose_message = {"role": "assistant", "content": "Calling research(otters)"}
    record_llm_call(
        [
            make_user_message("Plan"),
            prose_message,
            make_user_message("Observation: They hold hands"),
        ],
        make_response("Done"),
    )
    root, inner = walk_trajectories(validate_trajectory(captured_events.trajectory()))
    assert (summarize_steps(root)[-1], inner["agent"]["name"]) == (("agent", "Done"), "research")


def test_a_result_has_the_content_that_was_sent_to_the_model(captured_events):
    messages = [
        make_user_message("Read"),
        record_llm_call("Read", make_response(None, ("c", "cat", {}), ("d", "stat", {}))),
    ]
    record_tool_call("cat", {}, "a very long file", "c")
    record_tool_call("stat", {}, {"size": 1}, "d")
    record_llm_call(
        [*messages, make_tool_message("c", "a very… [cut]"), make_tool_message("d", '{"size": 1}')],
        make_response("Ok"),
    )
    truncated, complete = get_results(validate_trajectory(captured_events.trajectory())["steps"][1])
    assert (truncated["content"], truncated["extra"]) == (
        "a very… [cut]",
        {"tool_output": "a very long file"},
    )
    assert complete == {"source_call_id": "d", "content": '{"size": 1}'}


def test_previous_response_id_continues_a_conversation(captured_events):
    def record_response(text, answer, **request):
        output = [{"type": "message", "role": "assistant", "content": answer}]
        body = {"model": "m", "input": text, **request}
        with relay.llm("m", body) as call:
            call.output = {"id": f"resp_{answer}", "object": "response", "output": output}

    record_response("one", "1")
    record_response("two", "2", previous_response_id="resp_1")
    assert [text for _, text in summarize_steps(captured_events.trajectory())] == [
        "one",
        "1",
        "two",
        "2",
    ]


def test_later_metadata_is_kept_and_a_mark_after_the_run_comes_last(captured_events):
    with relay.agent("a", metadata={"reviewer": "none"}) as agent:
        record_llm_call("Hi", make_response("Hello"))
        agent.metadata["reward"] = 1
        carrier = relay.inject()
    with relay.resume(carrier):
        relay.mark("feedback", {"stars": 5})
    trajectory = captured_events.trajectory()
    assert summarize_steps(trajectory)[-1] == ("system", '{"stars":5}')
    assert trajectory["extra"]["metadata"] == {"reviewer": "none", "reward": 1}


def test_langchain_summarisation_implies_the_requests_that_were_sent(
    captured_events, provider, instrumented
):
    model = ChatOpenAI(model="m")
    middleware = SummarizationMiddleware(model, trigger=("messages", 5), keep=("messages", 2))
    agent, messages = create_agent(model, [], middleware=[middleware]), []
    with relay.agent("chat"):
        for turn in range(6):
            messages = agent.invoke({"messages": [*messages, make_user_message(f"q{turn}")]})[
                "messages"
            ]
    contexts = get_implied_contexts(validate_trajectory(captured_events.trajectory()))
    sources_by_role = {"assistant": "agent"}
    assert [contexts[start.uuid] for start in captured_events.starts(category="llm")] == [
        [
            (sources_by_role.get(message["role"], message["role"]), message["content"])
            for message in request["messages"]
        ]
        for request in provider.requests
    ]
    summaries = [
        text for context in contexts.values() for source, text in context if source == "user"
    ]
    assert any(ANSWER in text and "summary" in text for text in summaries)
    assert len(provider.requests) > 6


def test_a_side_call_is_not_attributed_to_a_tool_that_had_ended(captured_events):
    with relay.agent("a"):
        assistant_message = record_llm_call("Go", make_response(None, ("c", "search", {})))
        record_tool_call("search", {}, "found", "c")
        record_llm_call("Make a title", make_response("A title"))
        result = {"role": "tool", "tool_call_id": "c", "content": "found"}
        record_llm_call([make_user_message("Go"), assistant_message, result], make_response("Done"))
    assert ("side_conversation", "side") in summarize_steps(captured_events.trajectory())


def make_system_message(text):
    return {"role": "system", "content": text}


JUDGE_REQUESTS = {
    "instructions": lambda history: [
        make_system_message("Grade it"),
        make_user_message(history[-1]["content"]),
    ],
    "templated instructions": lambda history: [
        make_system_message(f"Grade answer {len(history)} on a scale of ten"),
        make_user_message(history[-1]["content"]),
    ],
    "prompt prefix": lambda history: f"Grade: {history[-1]['content']}",
    "prompt suffix": lambda history: f"{history[-1]['content']} Correct?",
    "history and instructions": lambda history: [*history, make_user_message("Correct?")],
    "history": lambda history: [
        make_system_message("Grade it"),
        *history,
        make_user_message("Correct?"),
    ],
}


def record_judged_turns(make_judge_request, question):
    history = []
    for turn in range(3):
        history.append(make_user_message(f"{question}{turn}"))
        history.append(record_llm_call(history, make_response(f"{question}-answer{turn}")))
        record_llm_call(make_judge_request(history), make_response("Pass"))


@pytest.mark.parametrize("make_request", JUDGE_REQUESTS.values(), ids=JUDGE_REQUESTS)
def test_a_judge_after_the_last_turn_is_a_side_conversation(captured_events, make_request):
    with relay.agent("a"):
        record_judged_turns(make_request, "q")
    root, *sides = walk_trajectories(captured_events.trajectory())
    assert RESTART_BOUNDARY not in summarize_steps(root)
    assert [summarize_steps(side)[-1] for side in sides] == [("agent", "Pass")] * 3


@pytest.mark.parametrize("make_request", JUDGE_REQUESTS.values(), ids=JUDGE_REQUESTS)
def test_an_agent_that_was_judged_can_restart(captured_events, make_request):
    with relay.agent("a"):
        record_judged_turns(make_request, "q")
        record_llm_call("Another task", make_response("Done"))
    assert summarize_steps(captured_events.trajectory())[-3:] == [
        RESTART_BOUNDARY,
        ("user", "Another task"),
        ("agent", "Done"),
    ]


def make_inlined_turn(call_ids, observation):
    calls = [{"id": call_id, "function": {"name": "read"}} for call_id in call_ids]
    calls_message = {"role": "assistant", "content": f"Calling tools:\n{calls}"}
    return [calls_message, make_user_message(f"Observation:\n{observation}")]


def test_results_that_are_sent_as_text_are_attached_to_their_calls(captured_events):
    def record_turn(*call_ids):
        calls = [(call_id, "read", {"file": call_id}) for call_id in call_ids]
        record_llm_call(messages, make_response(None, *calls))

    messages = [make_user_message("Task")]
    record_turn("a")
    messages += make_inlined_turn("a", "one\ntwo")
    record_turn("c", "b")
    messages += make_inlined_turn("bc", "B\nC")
    record_turn("d")
    messages[-1] = make_user_message(messages[-1]["content"] + "\nError:\nread failed")
    record_turn("e", "f")
    messages += make_inlined_turn("ef", "three\nambiguous\nlines")
    record_llm_call(messages, make_response("Done"))
    assert summarize_steps(captured_events.trajectory()) == [
        ("user", "Task"),
        ("agent", "", [("read", {"file": "a"}, "Observation:\none\ntwo")]),
        ("agent", "", [("read", {"file": "c"}, "C"), ("read", {"file": "b"}, "B")]),
        ("agent", "", [("read", {"file": "d"}, "Error:\nread failed")]),
        ("agent", "", [("read", {"file": "e"}, None), ("read", {"file": "f"}, None)]),
        ("user", "Observation:\nthree\nambiguous\nlines"),
        ("agent", "Done"),
    ]


@pytest.mark.parametrize("is_retry", [False, True], ids=["text answer", "failed call"])
def test_results_as_text_are_attached_after_a_turn_without_calls(captured_events, is_retry):
    messages = [make_user_message("Task")]
    with relay.agent("a"):
        if is_retry:
            with pytest.raises(OSError), relay.llm("gpt-4.1", {"messages": messages}):
                raise OSError
        else:
            messages += [record_llm_call(messages, make_response("Hm")), make_user_message("Retry")]
        for call_id in "ab":
            record_llm_call(messages, make_response(None, (call_id, "read", {"file": call_id})))
            messages += make_inlined_turn(call_id, call_id.upper())
        record_llm_call(messages, make_response("Done"))
    (trajectory,) = walk_trajectories(captured_events.trajectory())
    assert summarize_steps(trajectory)[-3:] == [
        ("agent", "", [("read", {"file": "a"}, "Observation:\nA")]),
        ("agent", "", [("read", {"file": "b"}, "Observation:\nB")]),
        ("agent", "Done"),
    ]


def test_a_task_that_is_merged_into_the_final_answer_is_a_user_step(captured_events):
    messages = [make_user_message("New task:\nFirst")]
    record_llm_call(messages, make_response(None, ("a", "final_answer", {})))
    messages += [
        {"role": "assistant", "content": "Calling tools:\n[{'name': 'final_answer'}]"},
        make_user_message("Observation:\nRain\nNew task:\nSecond"),
    ]
    record_llm_call(messages, make_response("Done"))
    assert summarize_steps(captured_events.trajectory())[1:] == [
        ("agent", "", [("final_answer", {}, "Observation:\nRain")]),
        ("user", "New task:\nSecond"),
        ("agent", "Done"),
    ]
