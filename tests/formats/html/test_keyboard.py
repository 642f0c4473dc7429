"""Keyboard navigation in the viewer."""

from playwright.sync_api import expect

import relay
from tests.support import make_response, record_llm_call, record_tool_call


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_escape_keeps_the_filter_and_the_search(open_viewer, record_log):
    with record_log():
        for name in ("first", "second"):
            with relay.agent(name):
                record_tool_call("read", None, "needle")
    page = open_viewer()
    page.locator("#filter").fill("second")
    expect(page.locator("#run-count")).to_have_text("1 of 2 runs")
    press_keys(page, "Escape", "Enter")
    expect(page.locator("#summary")).to_contain_text("second")
    press_keys(page, "1")
    page.locator("#filter").fill("")
    press_keys(page, "Escape", "2")
    page.locator("#search").fill("needle")
    expect(page.locator("#matches")).to_have_text("2 of 2")
    press_keys(page, "Escape", "n")
    expect(page.locator("#search")).to_have_value("needle")
    expect(page.locator("#matches")).to_have_text("1 of 2")


def test_step_keys_work_from_a_span_without_a_step(open_viewer, record_log):
    with record_log(), relay.agent("a"):
        record_llm_call("Go", make_response("Going"))
        record_tool_call("before")
        relay.mark("checkpoint")
        record_tool_call("after")
    page = open_viewer()
    for key, name in (("j", "after"), ("k", "before")):
        page.locator(".row", has_text="checkpoint").click()
        press_keys(page, key)
        expect(page.locator("#detail h2")).to_have_text(name)


def test_a_held_key_updates_the_url_fragment_on_release(open_viewer, record_log):
    with record_log(), relay.agent("a"):
        for number in range(9):
            record_tool_call(f"tool {number}")
    page = open_viewer()
    page.keyboard.down("ArrowDown")
    fragment = page.evaluate("location.hash")
    for _ in range(5):
        page.keyboard.down("ArrowDown")
    assert page.evaluate("location.hash") == fragment
    page.keyboard.up("ArrowDown")
    page.reload()
    expect(page.locator("#detail h2")).to_have_text("tool 5")
