"""The page shows what was recorded, and labels missing values as unknown."""

import asyncio
import base64
import contextlib
import json
import re

from playwright.sync_api import expect

import relay
from tests.images import make_png_base64
from tests.support import make_response, make_user_message, record_llm_call, record_tool_call


def write_trajectory(path, *steps, **fields):
    steps = [{"step_id": number, **step} for number, step in enumerate(steps, 1)]
    agent = {"name": path.stem, "version": "1"}
    trajectory = {"schema_version": "ATIF-v1.7", "session_id": "s", "agent": agent, "steps": steps}
    path.write_text(json.dumps(trajectory | fields))


def test_each_attempt_has_its_own_result_and_time(open_log_or_trajectory, record_log, tmp_path):
    for is_result_sent in (False, True):
        with record_log(), relay.agent("a"):
            assistant_message = record_llm_call("Go", make_response(None, ("c", "fetch", {})))
            for message in ("first fault", "second fault"):
                with contextlib.suppress(OSError), relay.tool("fetch", {}, call_id="c"):
                    raise OSError(message)
            record_tool_call("fetch", {}, "the page", "c")
            if is_result_sent:
                result = {"role": "tool", "tool_call_id": "c", "content": "the page"}
                record_llm_call(
                    [make_user_message("Go"), assistant_message, result], make_response("Done")
                )
        page = open_log_or_trajectory()
        if is_result_sent:
            page.locator("#runs .line").last.click()
        cards = page.locator(".call")
        expect(cards).to_contain_text(["first fault", "second fault", "the page"])
        expect(cards).to_contain_text([f"attempt {n} of 3" for n in (1, 2, 3)])
        expect(page.locator(".call.error")).to_have_count(2)
        expect(cards.nth(2)).not_to_contain_text("fault")
        expect(page.locator("#talk")).not_to_contain_text("unknown", use_inner_text=True)
        bars = page.locator('.row[data-kind="tool"] .bar')
        starts = [bars.nth(n).bounding_box()["x"] for n in range(3)]
        assert starts[0] < starts[1] < starts[2]


def test_results_without_a_call_are_not_counted_as_calls(open_viewer, samples_directory):
    page = open_viewer(samples_directory / "phoenix/harbor_terminus2_timeout.json")
    expect(page.locator("#summary")).to_contain_text("3tool calls")
    expect(page.locator('.call[data-kind="tool"]')).to_have_count(3)


def test_values_are_shown_as_recorded(open_viewer, record_log):
    text = '{"version": 1.10, "2": 12345678901234567890123, "1": "\\u00e9"}'
    with record_log(), relay.agent("a"):
        record_tool_call("plain", {"text": "1", "number": 1, "big": 2**63 - 1}, '{"version": 1.10}')
        record_tool_call("dense", None, text)
    page = open_viewer()
    plain, dense = (page.locator(".call").nth(n).locator(".payload") for n in (0, 1))
    assert plain.first.locator(".text").inner_text() == f'text: "1"\nnumber: 1\nbig: {2**63 - 1}'
    expect(plain.last.locator(".text")).to_have_text('{"version": 1.10}')
    text_element = dense.last.locator(".text")
    assert text_element.inner_text() == 'version: 1.10\n2: 12345678901234567890123\n1: "é"'
    dense.last.get_by_role("button", name="Raw").click()
    assert text_element.inner_text() == text
    dense.last.get_by_role("button", name="Copy").click()
    page.locator("#search").focus()
    page.keyboard.press("Control+v")
    expect(page.locator("#search")).to_have_value(text)


def test_an_unfinished_call_has_an_unknown_duration(open_viewer, record_log, tmp_path):
    with record_log(), relay.agent("a"):
        record_tool_call("hangs")
    lines = (tmp_path / "log").read_text().splitlines(keepends=True)
    (tmp_path / "log").write_text("".join(lines[:2]))
    page = open_viewer()
    expect(page.locator(".row .quiet")).to_have_text(["never ended"] * 2)
    expect(page.locator("#talk")).to_contain_text("a never ended")
    expect(page.locator("body")).not_to_contain_text("µs took")
    expect(page.locator("#summary b").nth(1)).to_have_text("unknown")


def test_missing_timestamps_and_subagent_files_are_indicated(open_viewer, tmp_path):
    def make_delegation_step(path):
        call = {"tool_call_id": path, "function_name": "ask", "arguments": {}}
        result = {"source_call_id": path, "subagent_trajectory_ref": [{"trajectory_path": path}]}
        step = {"source": "agent", "message": "", "tool_calls": [call]}
        return step | {"observation": {"results": [result]}}

    write_trajectory(tmp_path / "helper.json", {"source": "agent", "message": "I helped"})
    write_trajectory(
        tmp_path / "main.json",
        make_delegation_step("helper.json"),
        make_delegation_step("gone.json"),
    )
    page = open_viewer("main.json")
    assert not re.search(r"\d [mµ]s", page.locator("body").inner_text())
    expect(page.locator("#ticks")).to_have_text("order only")
    expect(page.locator("#talk")).to_contain_text("gone.json is in another file")
    page.get_by_text("Subagent helper").click()
    expect(page.locator("#talk")).to_contain_text("I helped")
    page.locator("#search").fill("gone.json")
    expect(page.locator("#talk .chosen")).to_contain_text("gone.json is in another file")


def test_error_and_cancelled_statuses_are_shown(open_log_or_trajectory, record_log):
    for name, error in (("crashed", KeyError("late")), ("stopped", asyncio.CancelledError())):
        with record_log(), contextlib.suppress(type(error)), relay.agent(name):
            with relay.llm("test-model") as call:
                call.output = make_response("All is well")
            raise error
    page = open_log_or_trajectory()
    expect(page.locator("#runs .badge")).to_have_text(["error", "cancelled"])
    page.get_by_role("gridcell", name="crashed").click()
    expect(page.locator("#talk .note.error")).to_contain_text("KeyError: 'late'")
    expect(page.locator("#talk")).to_contain_text("The request was not recorded")
    page.keyboard.press("]")
    expect(page.locator("#talk .note")).to_have_text("stopped was cancelled.")
    expect(page.locator("#summary .badge")).to_have_text("cancelled")


def test_images_are_drawn_and_remote_ones_are_links(open_log_or_trajectory, record_log):
    urls = [f"data:image/png;base64,{make_png_base64(30, 20)}", "https://example.invalid/cat.png"]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    with record_log(), relay.agent("a"):
        record_llm_call([make_user_message(parts)], make_response("A cat"))
    page = open_log_or_trajectory()
    expect(page.locator("#talk img")).to_have_js_property("naturalWidth", 30)
    expect(page.locator("#talk").get_by_role("link", name=urls[1])).to_have_attribute(
        "href", urls[1]
    )


def test_only_image_files_are_embedded_from_a_trajectorys_directory(open_viewer, tmp_path):
    (tmp_path / "notes.png").write_text("private words " * 9)
    part = {"type": "image", "source": {"media_type": "image/png", "path": "notes.png"}}
    script = {"type": "image", "source": {"media_type": "image/png", "path": "javascript://%0a1"}}
    write_trajectory(tmp_path / "t.json", {"source": "user", "message": [part, script]})
    page = open_viewer("t.json")
    expect(page.locator("#talk .payload")).to_contain_text(["notes.png", "javascript:"])
    expect(page.locator("#talk .payload a")).to_have_count(0)
    assert base64.b64encode(b"private word") not in (tmp_path / "page.html").read_bytes()


LEFT_EDGES = """(node, words) => words.map((word) => {
    const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT), range = new Range();
    while (!walker.nextNode().data.includes(word));
    range.setStart(walker.currentNode, walker.currentNode.data.indexOf(word));
    range.setEnd(walker.currentNode, range.startOffset + 1);
    return Math.round(range.getBoundingClientRect().left);
})"""


def test_arabic_is_right_to_left_and_code_and_tables_are_aligned(open_viewer, record_log):
    answer = "Here:\n```\niii = ONE\nWWW = TWO\n```\n|a|b|\n|-|-|\n|i|THREE|\n|WWWWW|FOUR|"
    with record_log(), relay.agent("a"):
        record_llm_call("مرحبا بالعالم!", make_response(answer))
    transcript = open_viewer().locator("#talk")
    words = ["مرحبا", "!", "ONE", "TWO", "THREE", "FOUR"]
    first, last, one, two, three, four = transcript.evaluate(LEFT_EDGES, words)
    assert first > last > transcript.bounding_box()["width"] / 2
    assert (one, three) == (two, four)


def test_replayed_blocked_paused_and_evaluator_calls_are_labelled(
    open_log_or_trajectory, record_log, tmp_path
):
    model = relay.llm(lambda model, messages: make_response("Hello"))
    with record_log("earlier"):
        model("test-model", [make_user_message("Hi")])

    def refuse_call(call):
        raise PermissionError("not now")

    with record_log(), relay.agent("a"):
        with relay.replay(tmp_path / "earlier"):
            model("test-model", [make_user_message("Hi")])
        with relay.intercept(refuse_call), contextlib.suppress(PermissionError):
            relay.tool("delete")(lambda: None)()
        with relay.scope("judge", category="evaluator"):
            record_llm_call("Is it good?", make_response("Yes"))
        with relay.tool("approve", metadata={"relay.status": "paused"}):
            pass
        relay.score("quality", 0.75, comment="rather good")
    page = open_log_or_trajectory()
    badges = set(page.locator("#talk .badge").all_inner_texts())
    assert badges == {"replayed", "blocked", "paused"}
    expect(page.locator("#talk .subagent.evaluator")).to_contain_text("Evaluator judge")
    expect(page.locator("#summary")).to_contain_text("0.75quality")
    expect(page.locator("#detail")).to_contain_text("0.75 · rather good")


def test_markup_in_a_payload_is_not_executed(open_viewer, record_log, tmp_path):
    markup = "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'><!--@@data@@"
    with record_log("<b>.jsonl"), relay.tags(**{markup: markup}), relay.agent(markup, markup):
        record_llm_call(
            markup,
            make_response(f"|{markup}|\n|-|\n|{markup}|", (markup, markup, {markup: markup})),
        )
        relay.score(markup, markup)
        with contextlib.suppress(ValueError), relay.tool(markup, {markup: markup}):
            raise ValueError(markup)
    page = open_viewer("<b>.jsonl")
    page.keyboard.press("f")
    for pane in ("#detail", "#talk", "#rows"):
        expect(page.locator(pane)).to_contain_text(markup)
    page.keyboard.press("1")
    expect(page.locator("#runs")).to_contain_text(markup)
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
    assert (tmp_path / "page.html").stat().st_mode & 0o777 == 0o600


def test_every_sample_opens_in_every_view(open_viewer, samples_directory):
    files = [*samples_directory.glob("*/*.jsonl"), *samples_directory.glob("[np][ah]*/*.json")]
    page = open_viewer(*files)
    count = len(list(relay.runs(*files)))
    assert int(page.locator("#run-count").inner_text().split()[0]) >= count
    visited = page.evaluate("""() => data.runs.flatMap(
        (run) => run.places.slice(0, 40)
    ).map((place) => {
        for (const view of ["calls", "conversation"]) go(place, { view, replace: true });
        return place.order;
    }).length""")
    assert visited > 2 * count


def test_a_score_is_not_rounded_to_a_different_integer(open_viewer, record_log):
    with record_log(), relay.agent("a"):
        for name, value in (("steps", 12345), ("nearly", 0.99996), ("third", 1 / 3)):
            relay.score(name, value)
    expect(open_viewer().locator("#summary .score")).to_have_text(["12345", "0.99996", "0.3333"])


def test_a_missing_start_and_missing_token_counts_are_shown_as_unknown(
    open_viewer, record_log, tmp_path
):
    with record_log(), relay.agent("a"):
        record_llm_call("Hi", make_response("Hello"))
        record_llm_call("Hi", make_response("Hello") | {"usage": None})
    lines = (tmp_path / "log").read_text().splitlines(keepends=True)
    (tmp_path / "log").write_text("".join(lines[1:]))
    page = open_viewer()
    page.keyboard.press("1")
    expect(page.locator("#runs .spacer .numeric")).to_have_text(["unknown", "≥ 120", "unknown"])


def test_a_partial_cost_is_shown_as_a_lower_bound(open_viewer, record_log):
    with record_log(), relay.agent("a"):
        record_llm_call("Hi", make_response("Hello", usage=(1000, 0), model="gpt-4.1"))
        record_llm_call("Hi", make_response("Hello"))
    page = open_viewer()
    expect(page.locator("#summary")).to_contain_text("≥ $0.0020")
    page.keyboard.press("1")
    expect(page.locator("#runs .spacer .numeric").last).to_have_text("≥ $0.0020")


def test_a_steps_timestamp_is_when_it_ended(open_viewer, tmp_path):
    write_trajectory(
        tmp_path / "t.json",
        {"source": "user", "message": "Hi", "timestamp": "2025-01-01T00:00:00Z"},
        {"source": "agent", "message": "Hello", "timestamp": "2025-01-01T00:00:09Z"},
    )
    page = open_viewer("t.json")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#detail")).to_contain_text("BeganunknownEnded9 s into the runTookunknown")


def test_audio_is_not_rendered_as_an_image(open_viewer, record_log):
    webp = "UklGRhoAAABXRUJQVlA4TA0AAAAvAAAAEAcQERGIiP4HAA=="
    wav = base64.b64encode(b"RIFF\x24\0\0\0WAVEfmt " + bytes(28)).decode()
    files = {"image/webp": webp, "audio/wav": wav}
    parts = [
        {"inlineData": {"mimeType": media_type, "data": data}} for media_type, data in files.items()
    ]
    with record_log(), relay.llm("m", {"contents": [{"role": "user", "parts": parts}]}):
        pass
    page = open_viewer()
    page.locator(".row").click()
    expect(page.locator("#talk")).to_contain_text("[audio/wav]")
    for pane in ("#talk", "#detail"):
        expect(page.locator(f"{pane} img")).to_have_js_property("naturalWidth", 1)


def test_tool_arguments_that_differ_from_the_models_are_shown(open_viewer, record_log):
    with record_log(), relay.agent("a"):
        record_llm_call(
            "Go",
            make_response(None, ("c", "read", {"path": "/etc"}), ("d", "read", {"path": "/srv"})),
        )
        record_tool_call("read", {"path": "/sandbox"}, "nothing", "c")
        record_tool_call("read", {"path": "/srv", "limit": 10}, "www", "d")
    changed, same = open_viewer().locator(".call").all()
    expect(changed).to_contain_text(re.compile("/etc.*It ran with.*/sandbox"))
    expect(same).not_to_contain_text("It ran with")
