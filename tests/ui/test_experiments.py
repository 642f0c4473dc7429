"""The comparison of experiments in ``relay ui``."""

import pytest
from playwright.sync_api import expect

import relay
from tests.evaluation.test_compare import record_trial
from tests.formats.html.conftest import chromium_only
from tests.ui.test_live import page as page

pytestmark = pytest.mark.browser


@chromium_only
def test_a_regressed_case_leads_to_its_runs_side_by_side(page, server, store_path):
    page.goto(server.url)
    page.get_by_role("tab", name="Experiments").click()
    pane = page.locator("#experiments")
    expect(pane).to_contain_text("requires two values of the tag experiment")
    with relay.Store(store_path):
        for experiment, answer in (("old", "Paris"), ("new", "Lyon")):
            for case in range(6):
                record_trial(experiment, f"<i>{case}", answer, correct=answer == "Paris")
    expect(pane).to_contain_text("6 cases got worse")
    expect(pane.locator("tr", has_text="correct")).to_have_class("worse")
    expect(pane.locator("del")).to_have_text(["Paris"] * 6)
    expect(pane.locator("ins")).to_have_text(["Lyon"] * 6)
    pane.get_by_role("link", name="Case <i>3").click()
    expect(page.locator("#compare del")).to_have_text("Paris")
    expect(page.locator("#compare ins")).to_have_text("Lyon")
    headings = page.locator("#compare .heading > div")
    expect(headings).to_contain_text(["experiment=old", "experiment=new"])
    page.go_back()
    page.get_by_label("Baseline").select_option("new")
    page.get_by_label("Candidate").select_option("old")
    page.reload()
    expect(pane.locator("tr", has_text="correct")).to_have_class("better")
