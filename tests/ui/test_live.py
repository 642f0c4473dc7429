"""Live updates, scores, comparisons and downloads in ``relay ui``."""

import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import openai
import pytest
from playwright.sync_api import expect

import relay
from relay._store import directory
from relay._ui import api
from tests.formats.html.conftest import chromium_only
from tests.provider import Provider
from tests.store.support import list_segments, record_run
from tests.support import make_response, record_llm_call, record_tool_call

pytestmark = pytest.mark.browser


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def download_log(page, path):
    button = page.get_by_role("button", name="Download")
    if page.context.browser.browser_type.name == "chromium":
        with page.expect_download() as download:
            button.click()
        download.value.save_as(path)
        return
    # Playwright gets no download event from a stock Firefox, so read the file's blob.
    page.evaluate("""() => {
        window.file = new Promise((resolve) => URL.createObjectURL = resolve);
        HTMLAnchorElement.prototype.click = () => {};
    }""")
    button.click()
    path.write_text(page.evaluate("file.then((blob) => blob.text())"))


def test_a_running_call_appears_without_disturbing_the_reader(page, server, store_path):
    page.goto(server.url)
    expect(page.locator("#no-runs")).to_be_visible()
    transcript = page.locator("#talk")
    with relay.Store(store_path), relay.agent("planner"):
        with relay.agent("helper"):
            record_tool_call("read", None, "".join(f"line {index}\n" for index in range(90)))
            page.locator("#runs .line", has_text="running").click()
            page.get_by_text("Subagent helper").click()
            transcript.get_by_role("button", name="Show all").click()
            page.locator("#score-comment").fill("half a comm")
            transcript.evaluate("""(pane) => {
                pane.scrollTop = 300;
                getSelection().selectAllChildren([...pane.querySelectorAll(".text")].at(-1));
            }""")
            with relay.tool("write"):
                expect(transcript.locator(".call.running")).to_contain_text("No result yet")
        record_llm_call("Done?", make_response("Finished"))
    expect(page.locator("#summary")).to_contain_text("completed")
    expect(transcript).to_contain_text("Finished")
    expect(transcript.get_by_role("button", name="Show less")).to_be_visible()
    expect(page.locator("#score-comment")).to_have_value("half a comm")
    assert transcript.evaluate("(pane) => pane.scrollTop") == pytest.approx(300, abs=30)
    assert "line 89" in page.evaluate("String(getSelection())")


@chromium_only
def test_a_slow_search_shows_its_first_matches_and_continues(page, server, store_path, monkeypatch):
    with relay.Store(store_path):
        for index in range(3):
            record_run(f"question {index}", note="charged twice")
    may_continue, matches = threading.Event(), []
    list_runs = server.api.list_runs

    def list_runs_slowly(parameters):
        """Each run that is searched takes one second, and a repeated search waits."""
        if parameters.get("timeout") == "350":
            matches.clear()
        elif "filter" in parameters:
            assert may_continue.wait(60)
        return list_runs(parameters)

    def search_run(run, _):
        matches.append(run)
        return True

    monkeypatch.setattr(directory, "_RUNS_PER_BUILD", 1)
    monkeypatch.setattr(directory, "contains_texts", search_run)
    monkeypatch.setattr(api, "time", SimpleNamespace(monotonic=lambda: len(matches)))
    monkeypatch.setattr(server.api, "list_runs", list_runs_slowly)
    page.route("**/api/statistics?*", lambda route: route.abort())
    page.route("**/api/version?*", lambda route: None)
    page.goto(server.url)
    expect(page.locator("#run-count")).to_have_text("3 of 3 runs")
    page.locator("#filter").fill('"charged twice"')
    expect(page.locator("#run-count")).to_have_text("At least 1 of 3 runs · searching…")
    may_continue.set()
    expect(page.locator("#run-count")).to_have_text("3 of 3 runs")


def test_the_list_keeps_its_position(page, server, store_path):
    def record_runs(indexes):
        with relay.Store(store_path):
            for index in indexes:
                with relay.agent(f"agent {index}."):
                    pass

    record_runs(range(150))
    page.goto(server.url)
    expect(page.locator("#run-count")).to_have_text("150 of 150 runs")
    page.locator("#runs").evaluate("(pane) => pane.scrollTop = 3000")
    row = page.locator("#runs .line", has_text="agent 35.")
    box = row.bounding_box()
    record_runs(range(150, 160))
    expect(page.locator("#run-count")).to_have_text("160 of 160 runs")
    assert row.bounding_box() == box
    page.mouse.click(600, box["y"] + 9)  # In Firefox, `row.click` would scroll the list.
    expect(page.locator("#summary")).to_contain_text("agent 35.")
    page.evaluate("history.back()")
    expect(row).to_be_visible()
    assert row.bounding_box() == box


@chromium_only
def test_search_continues_past_the_initial_candidates(page, server, store_path):
    with relay.Store(store_path):
        for index in range(202):
            with relay.agent(f"agent {index}.") as agent:
                record_tool_call("lookup")
            if index == 2:
                run_id = agent.uuid
    page.goto(f"{server.url}#run={run_id}")
    expect(page.locator("#summary")).to_contain_text("agent 2.")
    page.locator("#search").fill("lookup")
    expect(page.locator("#matches")).to_have_text("1 of 1 in this run")
    for key, index in (("Enter", 1), ("Enter", 0), ("Enter", 201), ("Shift+Enter", 0)):
        page.locator("#search").press(key)
        expect(page.locator("#summary")).to_contain_text(f"agent {index}.")


@chromium_only
def test_scores_and_comments_are_stored_redacted(page, server, store_path, run_cli):
    secret = "sk-proj-" + "a1B2c3D4" * 6
    with relay.Store(store_path), relay.agent("a") as agent:
        record_tool_call("refund")
    page.goto(f"{server.url}#run={agent.uuid}")
    page.locator("#score-name").fill("correct")
    page.locator("#score-value").fill("false")
    page.locator("#score-value").press("Enter")
    expect(page.locator("#summary")).to_contain_text("falsecorrect")
    page.locator("#talk .call > .head").click()
    for comment in (f"<b>leaks</b> {secret}", "second thoughts"):
        page.locator("#score-comment").fill(comment)
        page.get_by_role("button", name="Save").click()
        expect(page.locator("#detail")).to_contain_text(comment.split()[0])
        expect(page.locator("#score-form")).not_to_have_attribute("aria-busy", "true")
    [run] = relay.runs(store_path, redact=False)
    comments = [score.comment for score in run.spans[0].children[0].commented_scores.values()]
    assert run.scores == {"correct": False}
    assert comments[0].startswith("<b>leaks</b>") and secret not in comments[0]
    assert comments[1] == "second thoughts" and '"second thoughts"' in run_cli("show")[0]


def test_two_runs_can_be_compared_and_one_downloaded_for_replay(page, server, store_path, tmp_path):
    def ask_model(city):
        with relay.agent(city):
            messages = [{"role": "user", "content": f"Go to {city}"}]
            return client.chat.completions.create(model="gpt-4.1", messages=messages).choices

    with Provider() as provider, relay.instrument():
        client = openai.OpenAI(base_url=f"{provider.url}/v1", api_key="loopback-key-1")
        with client:
            with relay.Store(store_path):
                expected, _ = ask_model("Oslo"), ask_model("Lisbon")
            page.goto(server.url)
            for city in ("Oslo", "Lisbon"):
                page.get_by_label(f"Compare {city}").check()
            page.get_by_role("button", name="Compare").click()
            expect(page.locator(".parting ins")).to_have_text("Lisbon")
            page.get_by_role("tab", name="Conversation").click()
            download_log(page, log_path := tmp_path / "download.jsonl")
            assert [run.name for run in relay.runs(log_path)] == ["Oslo"]
            with relay.replay(log_path):
                assert ask_model("Oslo") == expected
        assert len(provider.requests) == 2


@chromium_only
def test_the_page_says_when_the_command_has_stopped(page, tmp_path):
    command = [sys.executable, "-m", "relay", "ui", "--no-browser"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            page.goto(process.stdout.readline().strip())
            expect(page.locator("#live")).to_have_text("live")
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    expect(page.locator("#connection-error")).to_contain_text("The server is not responding")


@chromium_only
def test_a_damaged_frame_is_reported(page, server, store_path):
    for question in ("first", "second"):
        with relay.Store(store_path):
            run_id = record_run(question)
    [segment] = list_segments(store_path)
    content = segment.read_bytes()
    segment.write_bytes(content[:40] + bytes(40) + content[80:])
    (store_path / "index.sqlite").unlink(missing_ok=True)
    page.goto(f"{server.url}#run={run_id}")
    expect(page.locator("#store-warning")).to_contain_text("1 damaged frame")
    expect(page.locator("#store-warning")).to_contain_text(segment.name)
