"""Navigation, search and filtering in the viewer."""

import json

import pytest
from playwright.sync_api import expect

import relay
from benchmarks import payloads
from tests.support import make_response, make_user_message, record_llm_call, record_tool_call


@pytest.mark.parametrize("name", ["quickstart.jsonl", "quickstart.json"])
def test_a_run_can_be_navigated_by_mouse_and_keyboard(open_viewer, quickstart, name):
    page = open_viewer(quickstart[0] / name)
    title, transcript = page.locator("#detail h2"), page.locator("#talk")
    expect(page.locator("#summary")).to_contain_text("5model calls5tool calls1failed")
    expect(page.locator(".row")).to_have_count(12)
    first, second = (
        page.locator(".row", has_text="weather").nth(n).locator(".bar").bounding_box()
        for n in (0, 1)
    )
    assert second["x"] < first["x"] + first["width"]

    expect(transcript).not_to_contain_text("You find routes.")
    page.get_by_text("Subagent travel_desk").click()
    expect(transcript).to_contain_text("You find routes.")

    page.get_by_role("button", name="Next failure").click()
    expect(title).to_have_text("flights")
    expect(page.locator("#detail")).to_contain_text("raise ConnectionError")
    expect(page.locator(".call.chosen")).to_be_in_viewport()
    page.keyboard.press("ArrowDown")
    expect(title).to_have_text("trains")

    width = page.locator(".row.chosen .bar").bounding_box()["width"]
    page.keyboard.press("z")
    assert page.locator(".row.chosen .bar").bounding_box()["width"] > 3 * width
    for _ in range(2):
        page.keyboard.press("ArrowLeft")
    expect(page.locator(".row")).to_have_count(8)

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.locator("#theme").click()
    assert page.evaluate(background) != light


def test_search_expands_and_scrolls_to_each_match(open_log_or_trajectory, record_log):
    long_text = "filler line\n" * 3000 + "needle"
    with record_log(), relay.agent("other"):
        record_llm_call("Hi", make_response("Hello"))
    with record_log(), relay.tags(team="payments"), relay.agent("a") as agent:
        record_llm_call(
            [{"role": "system", "content": "Be terse"}, make_user_message("Which city?")],
            make_response("Hm"),
        )
        with relay.agent("helper"):
            for number in range(40):
                record_tool_call("wait", {"n": number})
            record_tool_call("read", None, long_text)
            record_tool_call("city", None, json.dumps({"city": "Zürich 東京"}))
    page = open_log_or_trajectory()
    for query, pane in [
        ("PAYMENTS", "#detail"),
        (agent.uuid, "#detail"),
        ("be terse", "#talk"),
        ("which city", "#talk"),
        ("needle", "#talk"),
        ("needle", "#detail"),
        ("zürich 東京", "#talk"),
    ]:
        page.locator("#search").fill(query)
        mark = page.locator(f"{pane} mark").first
        expect(mark).to_have_text(query, ignore_case=True)
        expect(mark).to_be_in_viewport()
    page.locator("#search").fill("nowhere")
    expect(page.locator("#matches")).to_have_text("no matches")


def test_thousands_of_runs_can_be_sorted_and_filtered(open_viewer, record_log):
    with record_log():
        for number in range(2000):
            with relay.tags(arm="ab"[number % 2]), relay.agent("a"):
                record_llm_call(
                    f"Question {number}?", make_response("Yes", usage=(number, 1), model="gpt-4.1")
                )
                if number % 10:
                    relay.score("reward", number / 2000)
    page = open_viewer()
    rows, count = page.locator("#runs .spacer .line"), page.locator("#run-count")
    expect(count).to_have_text("2,000 of 2,000 runs")
    assert rows.count() < 60
    page.get_by_role("button", name="Tokens").click()
    expect(rows.first).to_contain_text("Question 1999?completedarm=b0.9995")
    expect(rows.first).to_contain_text("2,000$0.0040")
    for _ in range(2):
        page.get_by_role("button", name="reward").click()
    expect(rows.first).to_contain_text("Question 1?")  # Runs without the score come last.
    page.locator("#filter").fill("arm=a reward >= 0.9")
    expect(count).to_have_text("80 of 2,000 runs")
    page.locator("#filter").fill('"question 77?"')
    expect(rows).to_have_count(1)
    rows.first.click()
    expect(page.locator("#talk")).to_contain_text("Question 77?")


def test_the_url_fragment_survives_reload_and_back(open_viewer, quickstart):
    page = open_viewer(quickstart[0] / "quickstart.jsonl")
    title, selected = page.locator("#detail h2"), page.locator("#talk .chosen")
    page.get_by_text("Subagent travel_desk").click()
    page.locator('.subagent .step[data-kind="user"] > .head').click()
    page.locator(".row", has_text="trains").click()
    page.reload()
    expect(title).to_have_text("trains")
    expect(selected).to_be_in_viewport()
    page.evaluate("history.back()")
    expect(selected).to_contain_text("How do I get to Lisbon")
    page.reload()
    expect(selected).to_contain_text("How do I get to Lisbon")
    page.evaluate("history.back()")
    expect(title).to_have_text("planner")


def test_the_model_calls_tab_shows_each_request(open_log_or_trajectory, record_log):
    messages = []
    with record_log(), relay.agent("a"):
        for turn, tokens in enumerate((100, 900, 500, 200)):
            if turn == 3:
                del messages[:2]
            messages.append(make_user_message(f"question {turn}"))
            messages.append(
                record_llm_call(messages, make_response(f"answer {turn}", usage=(tokens, 5)))
            )
    page = open_log_or_trajectory()
    page.get_by_role("tab", name="Model calls").click()
    numbers = page.locator("#calls .spacer .line > :first-child")
    expect(page.locator("#context")).to_contain_text("up to 900 tokens")
    expect(page.locator("#context line")).to_have_text("pruning before #4")
    page.get_by_role("button", name="In", exact=True).click()
    expect(numbers).to_have_text(["#2", "#3", "#4", "#1"])
    numbers.nth(2).click()
    expect(page.locator("#calls .chosen")).to_contain_text("+2 −2")
    expect(page.locator(".added .text")).to_contain_text(["answer 2", "question 3"])
    expect(page.locator(".dropped .text")).to_contain_text(["question 0", "answer 0"])
    page.get_by_text("The whole request").click()
    request_panel = page.locator("#detail details", has_text="The whole request")
    request_panel.get_by_role("button", name="Raw").click()
    assert json.loads(request_panel.locator(".text").inner_text()) == {"messages": messages[:-1]}


def test_a_long_prompt_shows_only_its_changed_words(open_viewer, record_log):
    rules = "Follow the rules. " * 200
    for name, temperature in (("a", 0), ("b", 1)):
        with record_log(name), relay.agent("planner"):
            for prompt in (rules, "Be brief. " * temperature + rules):
                record_llm_call(prompt, make_response("Ready"), temperature=temperature)
    page = open_viewer("a", "b", command="diff", status=1)
    expect(page.locator("#compare")).to_contain_text("2 times")
    expect(page.locator("#compare .added").first).to_contain_text("temperature")
    page.locator("#compare .added .head").last.click()
    expect(page.locator("#detail .edited ins")).to_have_text("Be brief.")


def test_diff_shows_two_runs_side_by_side(open_viewer, record_log):
    for name, city in (("a", "Oslo"), ("b", "Lisbon")):
        with record_log(name), relay.agent("planner"):
            for number in range(6):
                record_llm_call(f"Warm up {number}", make_response("Ready"))
            record_llm_call("Where?", make_response(f"Go to {city} today"))
            if name == "b":
                record_llm_call("Sure?", make_response("Quite"))
    page = open_viewer("a", "b", command="diff", status=1)
    expect(page.locator(".parting del")).to_have_text("Oslo")
    expect(page.locator(".parting ins")).to_have_text("Lisbon")
    expect(page.locator(".parting")).to_be_in_viewport()
    expect(page.locator("#compare .added").last).to_contain_text("Quite")
    page.locator(".parting .added .head").click()
    page.get_by_text("Open in the conversation").click()
    expect(page.locator("#talk .chosen")).to_contain_text("Go to Lisbon")
    expect(open_viewer("a", "a", command="diff").locator("#compare")).to_contain_text(
        "did the same"
    )


def test_a_small_window_is_navigable_by_keyboard(open_viewer, page, record_log):
    with record_log():
        for name in ("first", "second"):
            with relay.agent(name):
                for turn in range(20):
                    record_tool_call("read", {"turn": turn}, "line\n" * 39)
    page.set_viewport_size({"width": 800, "height": 800})
    open_viewer()
    for key in ("ArrowDown", "Enter", "j", "j"):
        page.keyboard.press(key)
    expect(page.locator("#summary")).to_contain_text("second")
    expect(page.locator("#talk .chosen")).to_contain_text("turn: 1")
    for pane in ("talk", "detail"):
        page.keyboard.press("l")
        expect(page.locator(f"#{pane}")).to_be_focused()
        box = page.locator(f"#{pane}").bounding_box()
        assert box["height"] > 300 and box["width"] >= 290
        before = page.locator(f"#{pane}").evaluate("(pane) => pane.scrollTop")
        page.keyboard.press("PageDown")
        expect(page.locator(f"#{pane}")).not_to_have_js_property("scrollTop", before)
    assert page.evaluate("document.documentElement.scrollWidth") == 800


def test_a_run_renders_in_a_notebook(page, quickstart, tmp_path):
    [run] = relay.runs(quickstart[0] / "quickstart.jsonl")
    (tmp_path / "page.html").write_text(f"<!doctype html><meta charset=utf-8>{run._repr_html_()}")
    page.goto((tmp_path / "page.html").as_uri())
    frame = page.frame_locator("iframe")
    frame.get_by_role("button", name="Next failure").click()
    expect(frame.locator("#detail h2")).to_have_text("flights")
    frame.locator("#talk .head").first.click()
    page.keyboard.press("3")
    expect(frame.locator("#calls")).to_be_focused()
    assert page.url.endswith("page.html")


def test_a_long_run_stores_history_once_and_renders_only_visible_rows(
    open_viewer, record_log, tmp_path
):
    messages = []
    with record_log(), relay.agent("long"):
        for turn in range(300):
            messages.append(make_user_message(payloads.get_passage(300, turn)))
            messages.append(record_llm_call(messages, make_response(f"answer {turn}.")))
            record_tool_call("t")
    page = open_viewer()
    assert (tmp_path / "page.html").stat().st_size < (tmp_path / "log").stat().st_size / 20
    assert page.locator(".row").count() < 60 and page.locator(".step").count() <= 120
    page.locator("#search").fill("answer 280.")
    expect(page.locator(".step.chosen")).to_contain_text("answer 280.")
    expect(page.locator("#detail")).to_contain_text("All 561 messages")


def test_the_filter_matches_text_literally(open_viewer, record_log):
    with record_log():
        for version, question in (("1.10", "Is x = 1?"), ("1.1", "Hello! Anyone there?")):
            with relay.tags(version=version, team="a b"), relay.agent("a"):
                record_llm_call(question, make_response("Yes"))
    page = open_viewer()
    for query, versions in [
        ('"x = 1"', ["=1.10"]),
        ("hello! there", ["=1.1 "]),
        ("version=1.10", ["=1.10"]),
        ('version != 1.10 team="a b"', ["=1.1 "]),
        ("version>1", ["=1.10", "=1.1 "]),
    ]:
        page.locator("#filter").fill(query)
        expect(page.locator("#runs .spacer .line")).to_have_count(len(versions))
        expect(page.locator("#runs .spacer .line")).to_contain_text(versions)


def test_search_finds_call_ids_and_tool_definitions(open_log_or_trajectory, record_log):
    tools = [{"type": "function", "function": {"name": "f", "description": "Counts zebras"}}]
    with record_log(), relay.agent("a"):
        record_llm_call("Go", make_response(None, ("call_77", "f", {})), tools=tools)
        record_tool_call("f", {}, "3", "call_77")
    page = open_log_or_trajectory()
    for query in ("call_77", "zebras", "tools"):
        page.locator("#search").fill(query)
        expect(page.locator("#detail mark").first).to_have_text(query)


def test_search_finds_unparented_calls_and_supports_back(open_viewer, record_log):
    with record_log(), relay.tags(team="payments"):
        record_llm_call("Go", make_response("Gone"), temperature=0.3)
    page = open_viewer()
    for query in ("payments", "temperature"):
        page.locator("#search").fill(query)
        expect(page.locator("#detail mark").first).to_have_text(query)
    page.evaluate("history.back()")
    expect(page.locator("#detail h2")).to_have_text("message")


def test_a_match_that_the_layout_would_hide_is_shown_raw(open_viewer, record_log):
    with record_log(), relay.agent("a"):
        record_tool_call(
            "rows", None, [{"id": number, "name": f"row {number}."} for number in range(9000)]
        )
        record_tool_call("slashes", None, "\\" * 200_000)
    page = open_viewer()
    for query in ('"id":5,', "row 8999."):
        page.locator("#search").fill(query)
        expect(page.locator("#talk .raw mark")).to_have_text(query)
        expect(page.locator("#talk mark")).to_be_in_viewport()
