"""How the page draws a step: its text, images, context changes and figures."""

import contextlib
import json
import re

from playwright.sync_api import expect

import relay
from tests.formats.html.conftest import chromium_only
from tests.formats.html.test_rendering import LEFT_EDGES, write_trajectory
from tests.images import make_png_base64
from tests.support import make_response, make_user_message, record_llm_call, record_tool_call

MARKDOWN = f"""# Plan
3. **first**
    - nested {"word " * 60}
4. [docs](https://example.invalid/a) [run](javascript:alert(1)) ![cat](https://example.invalid/c.png)

- مرحبا بالعالم!
    - سطر

```
{"x" * 300}
```
<b>literal</b> &lt;
    indented"""


def test_markdown_is_drawn_safely_and_wraps(open_viewer, record_log):
    with record_log(), relay.agent("a"):
        record_llm_call(">" * 200 + " deepest", make_response(MARKDOWN))
    transcript = open_viewer().locator("#talk")
    expect(transcript.locator("h1, strong:text('first')")).to_have_text(["Plan", "first"])
    expect(transcript.locator("ol[start='3'] > li > ul > li")).to_contain_text("nested word")
    links = transcript.locator(".markdown a")
    expect(links).to_have_text(["docs", "[image] cat"])
    expect(links.first).to_have_attribute("href", "https://example.invalid/a")
    assert "<b>literal</b> &lt;\n    indented" in transcript.inner_text()
    expect(transcript).to_contain_text("deepest")
    first, last = transcript.evaluate(LEFT_EDGES, ["مرحبا", "!"])
    assert first > last > transcript.bounding_box()["width"] / 2
    assert transcript.locator("pre, li").evaluate_all(
        "(nodes) => nodes.every((node) => node.scrollWidth <= node.clientWidth)"
    )


@chromium_only
def test_ansi_sequences_are_removed_except_from_the_raw_text(open_viewer, record_log):
    text = "\x1b[1;31mFAILED\x1b[0m \x1b]8;;https://a.invalid\x07test\x1b]8;;\x07\x1b[K"
    with record_log(), relay.agent("a"):
        record_tool_call(text, {"log": text}, text)
        record_llm_call(text, make_response(f"**Result**: {text}"))
    page = open_viewer()
    expect(page.locator("#talk .text")).to_have_text(
        ['log: "FAILED test"', "FAILED test", "FAILED test", "Result: FAILED test"]
    )
    assert "\x1b" not in page.locator("body").inner_text()
    result = page.locator(".call .payload").last
    result.get_by_role("button", name="Raw").click()
    expect(result).to_contain_text(r"\x1b[1;31mFAILED\x1b[0m")


def test_a_large_payload_expands_in_chunks_and_collapses(open_viewer, record_log):
    rows = [{"id": index, "name": f"row {index}", "tags": [1, 2]} for index in range(45_000)]
    with record_log(), relay.agent("a"):
        record_tool_call("query", {}, rows)
    page = open_viewer()
    result = page.locator(".call .payload").last
    collapsed_text = result.text_content()
    toggle = result.locator(".toggle")
    toggle.focus()
    page.keyboard.press("Enter")
    # Expansion is slow if each token is an element, or if text outside the viewport is laid out.
    assert result.locator("*").count() < 3000
    expect(result.locator(".chunk").last).to_have_css("content-visibility", "auto")
    assert result.text_content().count('name: "row ') == len(rows)
    expect(toggle).to_be_focused()
    assert toggle.bounding_box()["y"] < page.viewport_size["height"]
    page.keyboard.press("Enter")
    assert result.text_content() == collapsed_text
    expect(toggle).to_be_focused()


def test_an_image_is_in_the_rebuilt_request_and_can_be_enlarged(open_viewer, record_log, run_cli):
    url = f"data:image/png;base64,{make_png_base64(1280, 800)}"
    with record_log(), relay.agent("a"):
        message = make_user_message([{"type": "image_url", "image_url": {"url": url}}])
        record_llm_call([message], make_response("A screen"))
    run_cli("convert", "log", "-o", "out/")
    page = open_viewer("out")
    page.locator('.row[data-kind="llm"]').click()
    expect(page.locator("#detail img")).to_have_js_property("naturalWidth", 1280)
    thumbnail = page.locator("#talk .thumbnail")
    thumbnail.press("Enter")
    assert page.locator("dialog img").bounding_box()["width"] == 1280
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)
    expect(thumbnail).to_be_focused()


@chromium_only
def test_a_compaction_and_an_inferred_pairing_are_shown(open_viewer, tmp_path):
    call = {"tool_call_id": "c", "function_name": "ls", "arguments": {}}
    write_trajectory(
        tmp_path / "t.json",
        {"source": "user", "message": "Forgotten"},
        {
            "source": "system",
            "message": "Compacted",
            "observation": {"results": [{"content": "The summary"}]},
            "extra": {"context_management": {"type": "compaction", "boundary": "replace"}},
        },
        {"source": "agent", "message": "", "tool_calls": [call]}
        | {"observation": {"results": [{"content": "a.txt"}]}},
        {"source": "agent", "message": "Done"},
    )
    page = open_viewer("t.json")
    expect(page.locator(".row .name")).to_have_text(
        ["t", "compaction", "#1 model", "ls", "#2 model"]
    )
    expect(page.locator(".boundary")).to_contain_text("(compaction)")
    expect(page.locator(".call")).to_contain_text("Inferred")
    page.locator('.row[data-kind="llm"]').last.click()
    messages = json.loads(page.evaluate("requestJson(state.place.span.request)"))["messages"]
    assert [message["content"] for message in messages] == ["The summary", "", "a.txt"]
    assert messages[-1]["inferred_tool_call_id"] == "c"
    assert "tool_call_id" not in messages[-1]


@chromium_only
def test_figures_of_turns_and_subagents(open_viewer, record_log):
    truncated = make_response("Half", usage=(10, 1), model="gpt-4.1-mini")
    truncated["choices"][0]["finish_reason"] = "length"
    with record_log(), contextlib.suppress(OSError), relay.agent("a"):
        history = [make_user_message("Go")]
        history += [record_llm_call(history, make_response("One")), make_user_message("More")]
        with relay.agent("helper"):
            record_llm_call("Help", truncated)
        record_llm_call(history, make_response("Two"))
        with relay.tool("read"):
            raise OSError("no disk")
    page = open_viewer()
    expect(page.locator("#summary")).to_contain_text("1failed")
    expect(page.locator("#detail dd").nth(2)).to_have_text(re.compile(r":\d\d:\d\d [A-Z]+"))
    expect(page.locator(".subagent > summary")).to_contain_text(
        "1 model call · 10 → 1 tokens · $0.0000056"
    )
    expect(page.locator(".row .totals")).to_have_text("1 model call · 10 → 1 tokens · $0.0000056")
    expect(page.locator(".row .turn")).to_have_text(["turn 1", "turn 2"])
    page.locator(".row", has_text="truncated").click()
    expect(page.locator("#talk .chosen .note")).to_contain_text("truncated · finish reason: length")
    page.set_viewport_size({"width": 1280, "height": 800})
    page.keyboard.press("3")
    assert page.locator("#calls .spacer .line > :first-child").first.evaluate(
        "(cell) => (cell.textContent = '#10000', cell.scrollWidth <= cell.clientWidth)"
    )
