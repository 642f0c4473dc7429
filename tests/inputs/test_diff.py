"""``relay diff`` reports every difference in requests and results, and nothing else."""

import contextvars
import json
import random
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relay
from relay._spans.text_diff import format_word_diff, iter_word_changes
from tests.gateway.test_clients import build_claude_request
from tests.support import make_response, make_user_message, record_llm_call, record_tool_call

DEFAULTS = {
    "task": "Plan",
    "query": "hotels",
    "document_id": 1,
    "embedded_text": "north",
    "prompt": "Where?",
    "detail": "low",
    "image": "AAAA",
    "temperature": 0,
    "vendor_option": "x",
    "description": "Finds a hotel",
    "reasoning": "Perhaps",
    "finish_reason": "tool_calls",
    "alternative": "Rome",
    "vendor_field": "p",
    "tool_output": "raw",
    "error": "disk full",
    "answer": "Oslo",
    "result": 1,
}


def record_agent(**changes):
    values = DEFAULTS | changes
    call_id = uuid.uuid4().hex
    image_url = {"url": f"data:image/png;base64,{values['image']}", "detail": values["detail"]}
    parts = [
        {"type": "text", "text": values["prompt"]},
        {"type": "image_url", "image_url": image_url},
    ]
    function = {"name": "find", "description": values["description"]}
    options = {key: values[key] for key in ("temperature", "vendor_option")}
    options["tools"] = [{"type": "function", "function": function}]
    response = make_response(None, (call_id, "find", {}), usage=(random.randrange(999), 1))
    response |= {"id": call_id, "created": random.random(), "vendor": values["vendor_field"]}
    response["choices"][0]["finish_reason"] = values["finish_reason"]
    response["choices"][0]["message"]["reasoning_content"] = values["reasoning"]
    response["choices"] += make_response(values["alternative"])["choices"]
    with relay.scope("planner", category="agent", input={"task": values["task"]}) as agent:
        with relay.scope("search", category="retriever", input=values["query"]) as retriever:
            retriever.output = [{"id": values["document_id"], "choices": ["a"]}]
        with relay.scope("embed", category="embedder", input=values["embedded_text"]):
            pass
        messages = [make_user_message(parts)]
        messages.append(record_llm_call(list(messages), response, **options))
        record_tool_call("find", {}, values["tool_output"], call_id)
        with pytest.raises(OSError), relay.scope("save", category="function"):
            raise OSError(values["error"])
        messages.append({"role": "tool", "tool_call_id": call_id, "content": "found"})
        record_llm_call(messages, make_response(values["answer"]), **options)
        agent.output = {"count": values["result"], "response_id": call_id}
        agent.output["message"] = {"type": "tool", "tool_call_id": call_id, "id": uuid.uuid4().hex}


@pytest.fixture
def diff_programs(tmp_path, call_cli):
    def record_and_diff(record_old, record_new, status=1):
        for name, record in (("a", record_old), ("b", record_new)):
            with relay.JsonlSink(tmp_path / name):
                record()
        return call_cli("diff", "a", "b", status=status)[0]

    return record_and_diff


def test_ids_times_and_usage_are_no_difference(diff_programs):
    assert diff_programs(record_agent, record_agent, status=0) == ""


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("task", "Book", "[-Plan-]{+Book+}"),
        ("query", "trains", "retriever search input: [-hotels-]{+trains+}"),
        ("document_id", 2, 'retriever search output: [{"choices":["a"],"id":[-1-]{+2+}}]'),
        ("embedded_text", "south", "[-north-]{+south+}"),
        ("prompt", "Where?\n", "user: Where?[-\\n-]{+\\n\\n+}"),
        ("detail", "high", "image_url.detail: [-low-]{+high+}"),
        ("image", "BBBB", "[-AAAA-]{+BBBB+}"),
        ("temperature", 1, "temperature: [-0-]{+1+} (2 times)"),
        ("vendor_option", None, "- vendor_option: x"),
        ("description", "Finds a flat", "find.function.description: Finds a [-hotel-]{+flat+}"),
        ("reasoning", "Surely", "[-Perhaps-]{+Surely+}"),
        ("finish_reason", "length", "finish_reason: [-tool_calls-]{+length+}"),
        ("alternative", "Bern", "choices[1].message.content: [-Rome-]{+Bern+}"),
        ("vendor_field", "q", "response.vendor: [-p-]{+q+}"),
        ("tool_output", "other", "output: [-raw-]{+other+}"),
        ("error", "disk missing", "OSError: disk [-full-]{+missing+}"),
        ("answer", "Oslo ", "model: Oslo{+ +}"),
        ("result", "1", '"count":{+"+}1{+"+}'),
    ],
)
def test_each_change_is_reported_once(diff_programs, key, value, expected):
    stdout = diff_programs(record_agent, lambda: record_agent(**{key: value}))
    assert stdout.count(expected) == 1, stdout


def test_a_changed_setting_does_not_hide_the_divergence(diff_programs):
    stdout = diff_programs(record_agent, lambda: record_agent(temperature=1, answer="Rome"))
    changes = [line.strip() for line in stdout.splitlines() if line.startswith(" ")]
    assert changes == ["temperature: [-0-]{+1+} (2 times)", "model: [-Oslo-]{+Rome+}"]


@pytest.mark.parametrize("is_list", [True, False])
def test_a_changed_system_field_is_reported_once(diff_programs, is_list):
    def record_call(text):
        system = [{"type": "text", "text": text}] if is_list else text
        request = {"system": system, "max_tokens": 1, "messages": [make_user_message("Where?")]}
        with relay.llm("m", request) as call:
            content = [{"type": "text", "text": "Oslo"}]
            call.output = {"type": "message", "role": "assistant", "content": content}

    stdout = diff_programs(lambda: record_call("Plan."), lambda: record_call("Be brief. Plan."))
    changes = [line.strip() for line in stdout.splitlines() if line.startswith(" ")]
    assert changes == ["system: {+Be brief. +}Plan."]


def test_a_coding_agents_date_and_ids_are_no_difference(diff_programs):
    def record_call(date):
        with relay.llm("m", build_claude_request(date)) as call:
            call.output = make_response("Done")

    diff_programs(lambda: record_call("2030-01-01"), lambda: record_call("2031-02-02"), status=0)


def record_concurrent_calls(*prompts, answers=()):
    with relay.agent("planner"):
        calls = []
        for prompt in prompts:
            call = relay.llm("m", {"messages": [make_user_message(prompt)]})
            (context := contextvars.copy_context()).run(call.__enter__)
            call.output = make_response(dict(answers).get(prompt, f"Answer {prompt}"))
            calls.append((context, call))
        for context, call in calls:
            context.run(call.__exit__, None, None, None)


def test_the_order_of_concurrent_calls_is_no_difference(diff_programs):
    diff_programs(
        lambda: record_concurrent_calls(*"xyz"), lambda: record_concurrent_calls(*"zxy"), status=0
    )


def test_reordered_concurrent_calls_show_only_the_changed_one(diff_programs):
    stdout = diff_programs(
        lambda: record_concurrent_calls(*"xyz"),
        lambda: record_concurrent_calls(*"zxy", answers={"x": "Answer w"}),
    )
    changes = [line.strip() for line in stdout.splitlines() if line.startswith(" ")]
    assert changes == ["model: Answer [-x-]{+w+}"]


def record_schedule(schedule, category):
    """Start a call at the first occurrence of each letter, and end it at the second."""
    with relay.agent("planner"):
        open_calls = {}
        for name in schedule.replace(" ", ""):
            if name in open_calls:
                context, call = open_calls.pop(name)
                context.run(call.__exit__, None, None, None)
                continue
            if category == "llm":
                call = relay.llm("m", {"messages": [make_user_message(name)]})
            else:
                call = relay.scope(name, category=category)
            (context := contextvars.copy_context()).run(call.__enter__)
            call.output = make_response(f"Answer {name}") if category == "llm" else name
            open_calls[name] = context, call


@pytest.mark.parametrize("category", ["llm", "tool", "retriever"])
@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        pytest.param("aa bb", "bb aa", 1, id="sequential"),
        pytest.param("xyxy aa bb", "xyxy bb aa", 1, id="after concurrent calls"),
        pytest.param("x aa bb x", "x bb aa x", 1, id="during a background call"),
        pytest.param("x aa x bb", "x bb x aa", 1, id="after a background call"),
        pytest.param("abab xyxy", "xyyx abba", 1, id="two concurrent groups"),
        pytest.param("xyxy aa bb", "yxxy aa bb", 0, id="only concurrent calls"),
        pytest.param("abab", "bb aa", 0, id="concurrent in one run"),
        pytest.param("a xx yy a bb", "x aa bb x yy", 0, id="two tasks of two calls"),
    ],
)
def test_only_the_order_of_sequential_calls_is_compared(diff_programs, category, old, new, status):
    stdout = diff_programs(
        lambda: record_schedule(old, category), lambda: record_schedule(new, category), status
    )
    assert ("diverge" in stdout) == bool(status)


def test_a_reordering_that_may_be_concurrent_has_a_note(tmp_path, call_cli):
    for name, schedule in (("old", "a xx a bb"), ("new", "aa bb xx")):
        with relay.JsonlSink(tmp_path / name):
            record_schedule(schedule, "tool")
    assert "the order of x and b, which is reversed" in call_cli("diff", "old", "new")[1]


def test_reordered_tools_are_named(diff_programs):
    stdout = diff_programs(
        lambda: record_schedule("aa bb", "tool"), lambda: record_schedule("bb aa", "tool")
    )
    assert "order: [-a-]{+b+}, then [-b-]{+a+}" in stdout


def test_a_log_equals_its_trajectory_with_a_note(tmp_path, call_cli):
    for name, changes in (("a", {}), ("b", {"reasoning": "Surely", "description": "Finds"})):
        with relay.JsonlSink(tmp_path / name):
            record_agent(**changes)
    (run,) = relay.runs(tmp_path / "a")
    (tmp_path / "a.json").write_text(json.dumps(run.trajectory()))
    stdout, stderr = call_cli("diff", "a", "a.json")
    assert stdout == "" and "Not compared" in stderr and "request settings" in stderr
    stdout = call_cli("diff", "a.json", "b", status=1)[0]
    assert "[-Perhaps-]{+Surely+}" in stdout and "Finds[- a hotel-]" in stdout


def test_run_twice_selects_both_sides(tmp_path, call_cli):
    with relay.JsonlSink(tmp_path / "log"):
        record_agent()
        record_agent(answer="Rome")
    old, new = relay.runs(tmp_path / "log")
    call_cli("import", "log")
    selectors = "--run", old.id, "--run", new.id
    for paths in (["log", "log"], ["log"], []):
        assert "[-Oslo-]{+Rome+}" in call_cli("diff", *paths, *selectors, status=1)[0]
    call_cli("diff", "log", *selectors[:2], "log", *selectors[2:], status=1)
    assert "--run takes one value" in call_cli("show", "log", *selectors, status=2)[1]
    assert "expected two paths" in call_cli("diff", "log", status=2)[1]
    assert "expected two paths" in call_cli("diff", "log", *selectors, "--run", "x", status=2)[1]


@pytest.mark.parametrize("has_cases", [True, False])
def test_batches_are_paired_by_case_or_else_by_input(diff_programs, has_cases):
    def record_batch(cases, version):
        for case in cases:
            with relay.tags(**{"case": case} if has_cases else {}), relay.agent("solver"):
                record_llm_call(version if has_cases else case, make_response(f"{case} {version}"))

    stdout = diff_programs(lambda: record_batch("wxy", "old"), lambda: record_batch("zyx", "new"))
    assert all(f"model: {case} [-old-]{{+new+}}" in stdout for case in "xy")
    assert stdout.count("Only in a:") == stdout.count("Only in b:") == 1


@pytest.mark.parametrize("has_retriever", [True, False])
def test_batches_are_paired_by_a_system_prompt_or_a_query(diff_programs, has_retriever):
    def record_batch(cases, version):
        for case in cases:
            with relay.agent("solver"):
                with relay.scope("search", category="retriever", input=case * has_retriever):
                    system = {"role": "system", "content": "Solve" if has_retriever else case}
                messages = [system, make_user_message("Go")]
                record_llm_call(messages, make_response(f"{case} {version}"))

    stdout = diff_programs(lambda: record_batch("xy", "old"), lambda: record_batch("yx", "new"))
    assert all(f"model: {case} [-old-]{{+new+}}" in stdout for case in "xy")


def test_another_change_does_not_hide_a_changed_empty_result(diff_programs):
    stdout = diff_programs(
        lambda: record_agent(tool_output=None), lambda: record_agent(tool_output="", answer="Rome")
    )
    assert "attempts[0].output" in stdout


def count_marked_characters(old, new):
    segments = list(iter_word_changes(old, new))
    assert ["".join(segment[side] for segment in segments) for side in (0, 1)] == [old, new]
    return sum(len(removed + added) for removed, added in segments if removed != added)


@pytest.mark.stress
@settings(max_examples=30)
@given(st.text("ab \n字"), st.text("ab \n字"))
def test_segments_cover_both_texts(old, new):
    assert bool(count_marked_characters(old, new)) == (old != new)


@pytest.mark.parametrize("row_count", [100, pytest.param(25_000, marks=pytest.mark.stress)])
@pytest.mark.parametrize("is_repetitive", [True, False])
def test_only_changed_words_are_marked(row_count, is_repetitive):
    rows = [{"id": 0 if is_repetitive else index, "state": "open"} for index in range(row_count)]
    old = json.dumps(rows)
    for index in (3, row_count // 2, row_count - 3):
        rows[index]["state"] = "shut"
    new = "Be brief. " + json.dumps(rows)
    assert count_marked_characters(old, new) == len("Be brief. ") + 3 * len("openshut")
    assert len(format_word_diff(old, new)) < 700


def test_scattered_edits_of_a_long_text_are_each_one_change():
    words = [f"word{number}" for number in range(1000)]
    edited_words = ["new" if index % 97 == 1 else word for index, word in enumerate(words)]
    segments = list(iter_word_changes(" ".join(words), " ".join(edited_words)))
    assert "".join(old for old, _ in segments) == " ".join(words)
    assert "".join(new for _, new in segments) == " ".join(edited_words)
    assert [pair for pair in segments if pair[0] != pair[1]] == [(w, "new") for w in words[1::97]]
