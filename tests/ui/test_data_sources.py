"""The embedded source and the server must give the same results."""

import contextlib
import json
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import relay
from tests.support import make_response, make_user_message, record_llm_call, record_tool_call
from tests.ui.conftest import serve_store

pytestmark = pytest.mark.browser

#: For each filter, the names of the runs that it selects.
FILTERS = {
    "status=error": "b",
    "failed": "b",
    "status != Failed": "ac",
    "cost>$0.01": "c",
    "tokens>1,000": "bc",
    "tokens<2k": "a",
    "correct=True": "a",
    "correct==false failures=0": "c",
    "reward>=50%": "bc",
    "version=1.10": "a",
    "version>1": "ab",
    'team="a b"': "abc",
    "labels=vip": "c",
    "labels!=vip": "",
    "attempt=3": "c",
    "session_id=chat": "ab",
    "NAME=b": "b",
    "start>=1h seconds<1min": "abc",
    "start<2020-01-01T00:00:00Z": "",
    "PARCEL zürich": "a",
    '"x = 1"': "c",
    "payments": "b",
    "twice": "b",
}
INVALID_FILTERS = ["size>1", "cost>much", "status=broken", "status>error", "cost>", "start>then"]
INVALID_FILTERS += ["correct=yes", "correct!=no", "reward>high"]
SORT_ORDERS = {"cost:desc": "cba", "name:desc": "cba", "score:correct:asc": "cab"}
SORT_ORDERS |= {"question:asc": "cba", "tags:asc": "cba", "tags:desc": "abc"}


def run_relay(*arguments):
    command = [sys.executable, "-m", "relay", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True).stdout


@pytest.fixture(scope="session")
def recording(tmp_path_factory):
    """The URL of each source for the same three runs, and their ``relay stats``."""
    directory = tmp_path_factory.mktemp("recording")
    session, history = {"session_id": "chat"}, [make_user_message("Where is my parcel?")]
    with relay.Store(directory / "store"), relay.tags(team="a b"):
        with relay.tags(version="1.10"), relay.agent("a", metadata=session):
            history.append(record_llm_call(history, make_response("Gone", model="gpt-4.1")))
            record_tool_call("track", {"city": "Zürich"}, {"success": True})
            relay.score("correct", True)
            relay.score("reward", 0.25)
        with (
            contextlib.suppress(OSError),
            relay.tags(version="1.1"),
            relay.agent("b", metadata=session),
        ):
            response = make_response("Refunding", usage=(2000, 9), model="gpt-4.1")
            record_llm_call([*history, make_user_message("Refund it")], response)
            relay.score("reward", 0.5, comment="charged twice")
            with relay.tool("refund"):
                raise OSError("payments is down")
        with relay.tags(labels=["new", "vip"], attempt=3), relay.agent("c"):
            record_llm_call("Is x = 1?", make_response("No", usage=(90_000, 9), model="gpt-4o"))
            record_llm_call("Sure?", make_response("Yes") | {"id": "chatcmpl-77zz77zz77"})
            record_tool_call("track", None, {"success": True})
            relay.score("correct", False)
            relay.score("reward", 1)
    # In this order, the session's second run precedes its first.
    run_relay("view", directory / "store", "--sort=start:desc", "-o", directory / "page.html")
    # Every run has the same team, so that group has the totals.
    groupings = ["--by=tag:team", "--by=model", "--by=tool", "--by=tag:version"]
    statistics = json.loads(run_relay("stats", directory / "store", "--json", *groupings))
    with serve_store(directory / "store") as server:
        yield {"embedded": (directory / "page.html").as_uri(), "server": server.url}, statistics


@pytest.fixture(scope="module", params=["embedded", "server"])
def shared_page(request, browser, recording):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(recording[0][request.param])
    expect(page.locator("body")).to_have_attribute("data-ready", "true")
    yield page
    page.close()
    assert not errors


@pytest.fixture
def page(shared_page):
    set_fragment(shared_page, "view=runs&sort=name:asc")
    return shared_page


def set_fragment(page, fragment):
    page.evaluate("(fragment) => location.hash = fragment", fragment)


def call_source(page, expression, argument):
    """Evaluate ``expression`` with the page's data source as ``source``, for each ``item``."""
    function = """async (items) => {
        const { source } = await import("viewer/source.mjs"), results = [];
        for (const item of items) results.push(await (%s).catch((error) => error.message));
        return results;
    }"""
    return page.evaluate(function % expression, argument)


def test_filters_and_sort_orders_select_the_same_runs(page):
    selections = [{"filter": text, "sort": "start:asc"} for text in [*FILTERS, *INVALID_FILTERS]]
    selections += [{"filter": "", "sort": sort} for sort in SORT_ORDERS]
    expression = (
        "source.listRuns(item, 0, 9).then(({ rows }) => rows.map((row) => row.name).join(''))"
    )
    results = iter(call_source(page, expression, selections))
    assert {text: next(results) for text in FILTERS} == FILTERS
    for text in INVALID_FILTERS:
        assert next(results).startswith(f"invalid filter term '{text}': ")
    assert {sort: next(results) for sort in SORT_ORDERS} == SORT_ORDERS


def test_totals_and_groups_equal_relay_stats(page, recording):
    def convert_row(row):
        prefix = "run_" if row["runs"] else ""
        return {
            **{key: row[key] for key in ("name", "runs", "calls", "failures")},
            **{key: row[f"{prefix}{key}_seconds"] for key in ("p50", "p95")},
            "errors": row["failed_runs"],
            "tokens": [row["prompt_tokens"], row["completion_tokens"]],
            "cost": row["cost_usd"],
            "costLowerBound": row["cost_lower_bound_usd"],
            "scores": [
                [name, mean, row["score_counts"][name]]
                for name, mean in (row["scores"] or {}).items()
            ],
        }

    [total], *groups = recording[1].values()
    expression = "source.computeStatistics({ filter: '', grouping: item })"
    results = call_source(page, expression, ["model", "tool", "tag:version"])
    for result, expected_rows in zip(results, groups, strict=True):
        assert result["totals"] == convert_row(total) | {"name": "total"}
        assert result["groups"] == list(map(convert_row, expected_rows))
        assert sum(bucket["runs"] for bucket in result["buckets"]) == 3


def test_the_filter_drives_the_totals_and_stays_in_the_url(page):
    names = page.locator("#runs .spacer b")
    page.locator("#grouping").select_option("tag:version")
    page.locator("#groups").get_by_role("button", name="1.1", exact=True).click()
    expect(page.locator("#totals")).to_contain_text("1runs100%error rate")
    page.reload()
    expect(names).to_have_text(["b"])
    expect(page.locator("#filter")).to_have_value("version=1.1")
    page.locator("#filter").fill("size>1")
    expect(page.locator("#filter-error")).to_contain_text("'size' is not a tag, a score")
    expect(page.locator("#run-count")).to_be_empty()
    page.locator("#filter").fill("status:error")
    expect(page.locator("#no-matches")).to_contain_text('Searched as text: "status:error".')


def test_an_absent_run_is_reported(page):
    set_fragment(page, "run=0123")
    expect(page.locator("#missing")).to_contain_text("The run 0123 is not in this")
    expect(page.locator("#talk")).to_be_hidden()
    assert page.evaluate("location.hash") == "#run=0123"


def test_search_matches_displayed_text_of_the_filtered_runs(page):
    set_fragment(page, "view=runs&filter=name%3Dc")
    expect(page.locator("#next-failure")).to_be_disabled()
    page.locator("#search").fill("success: true")
    expect(page.locator("#talk .chosen mark")).to_have_text(["success:", "", "true"])
    expect(page.locator("#matches")).to_have_text("1 of 1")
    for query in ("parcel", "zz77"):
        page.locator("#search").fill("")
        expect(page.locator("#matches")).to_be_empty()
        page.locator("#search").fill(query)
        expect(page.locator("#matches")).to_have_text("no matches")
    page.locator("#search").fill("")
    expect(page.locator("#matches")).to_be_empty()


def test_a_session_reads_as_one_conversation(page):
    page.locator("#next-failure").click()
    expect(page.locator("#detail h2")).to_have_text("refund")
    page.get_by_role("tab", name="Session").click()
    expected = ["Where is my parcel?", "Gone", "Refund it", "Refunding"]
    expect(page.locator("#session .said .text")).to_have_text(expected)
    expect(page.locator("#session h3 a")).to_have_text([re.compile(f"{name}$") for name in "ab"])


def test_score_means_omit_superseded_trials(browser, tmp_path):
    store, scorers = tmp_path / "store", {"value": lambda case, output: output}
    for value, repeats in ((100, 3), (1, 2)):
        cases = [{"id": "a", "input": value}, {"id": "b", "input": 3}]
        relay.evaluate(int, cases, scorers, name="new", repeats=repeats, store=store, quiet=True)
    run_relay("view", store, "--sort=start:desc", "-o", tmp_path / "page.html")
    expression = "source.computeStatistics(item).then(({ totals }) => totals.scores)"
    with serve_store(store) as server, browser.new_page() as page:
        for url in ((tmp_path / "page.html").as_uri(), server.url):
            page.goto(url)
            expect(page.locator("body")).to_have_attribute("data-ready", "true")
            scores = call_source(page, expression, [{"filter": "", "grouping": "model"}])
            assert scores == [[["value", 2.2, 5]]]
