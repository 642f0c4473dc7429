import pytest
from playwright.sync_api import expect, sync_playwright

import relay
from tests.support import find_executable

CHROMIUM_NO_TELEMETRY_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
FIREFOX_NO_TELEMETRY_PREFERENCES = {
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "toolkit.telemetry.enabled": False,
}

#: Marks a test whose result cannot depend on the browser's engine.
chromium_only = pytest.mark.parametrize("browser", ["chromium"], indirect=True)


@pytest.fixture(scope="package", params=["chromium", "firefox"])
def browser(request):
    with sync_playwright() as playwright:
        if request.param == "chromium":
            path = find_executable("chromium", "chromium-browser", "google-chrome")
            yield playwright.chromium.launch(
                executable_path=path, args=CHROMIUM_NO_TELEMETRY_ARGUMENTS
            )
        else:
            yield playwright.firefox.launch(
                channel="moz-firefox",
                executable_path=find_executable("firefox-esr", "firefox"),
                firefox_user_prefs=FIREFOX_NO_TELEMETRY_PREFERENCES,
            )


@pytest.fixture
def page(browser):
    """Any error, console message or request fails the test."""
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    errors = []

    def check_request(request):
        if not request.url.startswith(("data:", "about:")) and "/page.html" not in request.url:
            errors.append(request.url)

    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", check_request)
    yield page
    page.close()
    assert not errors


@pytest.fixture
def open_viewer(page, run_cli, tmp_path):
    def open_page(*files, command="view", status=0):
        run_cli(command, *files or ["log"], "-o", "page.html", status=status)
        page.goto("about:blank")
        page.goto((tmp_path / "page.html").as_uri())
        expect(page.locator("body")).to_have_attribute("data-ready", "true")
        return page

    return open_page


@pytest.fixture
def record_log(tmp_path):
    return lambda name="log": relay.JsonlSink(tmp_path / name)


@pytest.fixture(params=["log", "trajectory"])
def open_log_or_trajectory(request, open_viewer, run_cli):
    """A function that opens the viewer on the log, or on the trajectory converted from it."""

    def open_page():
        if request.param == "log":
            return open_viewer("log")
        run_cli("convert", "log", "-o", "out/")
        return open_viewer("out")

    return open_page
