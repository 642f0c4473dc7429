"""The ``relay`` marker covers fixtures of every scope, and replays the logs that it names."""

import sys

import anthropic
import openai
import pytest

import relay
from tests.test_docs import ROOT, get_code_blocks

HELPERS = """
import json, os, urllib.request
import pytest

def call_model(text):
    body = {"model": "m", "messages": [{"role": "user", "content": text}]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        return json.load(response)["id"]
"""

SHARED_FIXTURES = """
@pytest.fixture(scope="session")
def session_id():
    yield call_model("same")
    call_model("session teardown")

@pytest.fixture(scope="module", params=["a", "b"])
def module_id(request):
    return call_model(request.getfixturevalue("session_id") + request.param)

def test_unmarked(module_id):
    pass

@pytest.mark.relay
def test_first(module_id, session_id):
    assert call_model("same") != session_id
    call_model(module_id)

@pytest.mark.relay
def test_second(module_id):
    call_model(module_id + "!")
"""


@pytest.fixture
def run_pytest(pytester, provider):
    """Runs pytest, checks its outcomes, and returns its output and the number of live requests."""

    def run_and_count(*arguments, **outcomes):
        provider.requests.clear()
        result = pytester.runpytest_subprocess(*arguments)
        result.assert_outcomes(**outcomes)
        return result.stdout.str(), len(provider.requests)

    return run_and_count


@pytest.mark.stress
def test_shared_fixtures_replay_alone_in_any_order_and_after_a_partial_recording(
    pytester, run_pytest
):
    pytester.makepyfile(test_agent=HELPERS + SHARED_FIXTURES)
    first, second = "test_agent.py::test_first[a]", "test_agent.py::test_second[a]"
    assert run_pytest("--relay-record", passed=6)[1] == 10
    assert run_pytest(passed=6)[1] == 0
    assert run_pytest(second, passed=1)[1] == 0
    assert run_pytest("--relay-record", second, passed=1)[1] == 4
    assert run_pytest(second, first, passed=2)[1] == 0
    assert run_pytest(first, second, passed=2)[1] == 0


def test_a_miss_in_a_shared_fixture_fails_each_test_even_if_it_was_caught(
    pytester, run_pytest, monkeypatch
):
    source = """
pytestmark = pytest.mark.relay

@pytest.fixture(scope="module")
def summary():
    assert os.environ["OPENAI_API_KEY"]
    try:
        call_model(os.environ["PROMPT"])
    except Exception:
        pass

def test_first(summary): pass
def test_second(summary): pass
"""
    pytester.makepyfile(HELPERS + source)
    monkeypatch.setenv("PROMPT", "old")
    stdout, request_count = run_pytest(errors=2)
    assert "pytest --relay-record" in stdout and request_count == 0
    run_pytest("--relay-record", passed=2)
    monkeypatch.setenv("PROMPT", "new")
    monkeypatch.delenv("OPENAI_API_KEY")
    stdout, request_count = run_pytest(errors=2)
    assert "ReplayError" in stdout and request_count == 0


def test_a_named_log_is_relative_to_the_test_and_is_never_overwritten(pytester, run_pytest):
    source = """
import relay

@pytest.fixture(scope="module")
def answer():
    return call_model("Hi")

@pytest.mark.relay("incident.jsonl", tools=True, on_tool_miss="live")
def test_incident(answer):
    assert relay.tool(lambda: "live")() == "live"

@pytest.mark.relay("absent.jsonl")
def test_absent_log(): pass

@pytest.mark.relay(on_miss="never")
def test_invalid_option(): pass
"""
    pytester.makepyfile(**{"suite/test_agent": HELPERS + source})
    log_path, helpers = pytester.path / "suite" / "incident.jsonl", {}
    exec(HELPERS, helpers)
    with relay.instrument(), relay.JsonlSink(log_path):
        helpers["call_model"]("Hi")
    content = log_path.read_bytes()
    for options in ([], ["--relay-record"]):
        stdout, request_count = run_pytest(*options, passed=1, errors=2)
        assert "absent.jsonl does not exist" in stdout and "on_miss must be" in stdout
        assert request_count == 0
    assert log_path.read_bytes() == content
    assert not (log_path.parent / "recordings").exists()


SUPPORT_AGENT = """
import relay

@relay.tool
def refund(text) -> bool:
    assert __name__ == "__main__", "the tool ran"
    return False

@relay.agent
def handle_ticket(text):
    call_model(text)
    is_refunded = refund(text)
    return "Refund sent"

if __name__ == "__main__":
    relay.instrument()
    with relay.Store():
        handle_ticket("Refund order 17")
        handle_ticket("Another user's ticket")
"""


@pytest.mark.manual
def test_the_manuals_recipe_turns_an_incident_into_a_test(pytester, run_pytest):
    blocks = get_code_blocks(ROOT / "docs" / "replay.md", "text")
    [command] = (block for block in blocks if block.startswith("relay convert"))
    [test_source] = (block for block in blocks if "handle_ticket" in block)
    agent_path = pytester.makepyfile(support_agent=HELPERS + SUPPORT_AGENT)
    assert pytester.runpython(agent_path).ret == 0
    run_id = next(relay.runs()).id
    assert pytester.run(sys.executable, "-m", *command.replace("ID", run_id).split()).ret == 0
    assert "Another" not in (pytester.path / "tests" / "incident.jsonl").read_text()
    pytester.makepyfile(**{"tests/test_incident": test_source})
    stdout, request_count = run_pytest(failed=1)
    assert "'could not' in 'Refund sent'" in stdout and request_count == 0
    fix = '"Refund sent" if is_refunded else "The refund could not be sent"'
    agent_path.write_text(agent_path.read_text().replace('"Refund sent"', fix))
    assert run_pytest(passed=1)[1] == 0


@pytest.mark.stress
def test_a_shared_fixture_that_makes_calls_has_each_tests_options(pytester, run_pytest):
    source = """
import relay

@pytest.fixture(scope="module")
def source_name():
    return relay.tool("read")(lambda: os.environ.get("SOURCE", "recorded"))()

@pytest.mark.relay(tools=True)
def test_replayed(source_name):
    assert source_name == "recorded"

@pytest.mark.relay
def test_live(source_name):
    assert source_name == os.environ.get("SOURCE", "recorded")
"""
    pytester.makepyfile(HELPERS + source)
    run_pytest("--relay-record", passed=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOURCE", "live")
        run_pytest(passed=2)


@pytest.mark.framework
def test_a_client_that_is_created_at_import_needs_no_api_key(pytester, provider, monkeypatch):
    request = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    for package, method, create in (
        ("anthropic", "Anthropic().messages.create", anthropic.Anthropic().messages.create),
        ("openai", "OpenAI().chat.completions.create", openai.OpenAI().chat.completions.create),
    ):
        source = f"import {package}\ncreate = {package}.{method}\n"
        with relay.JsonlSink(pytester.path / f"{package}.jsonl"), relay.instrument():
            create(**request)
        monkeypatch.delenv(f"{package.upper()}_API_KEY")
        (pytester.path / f"test_{package}.py").write_text(
            f"{source}import os, pytest\n"
            f"@pytest.mark.relay('{package}.jsonl')\n"
            f"def test_marked(): assert create(**{request}).id\n"
            "def test_unmarked(): assert 'OPENAI_API_KEY' not in os.environ\n"
        )
    pytester.runpytest_subprocess().assert_outcomes(passed=4)
    assert len(provider.requests) == 2


@pytest.mark.system
def test_a_conftest_that_requires_an_api_key_is_imported_without_one(pytester, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    source = """
import os, pytest
API_KEY = os.environ["OPENAI_API_KEY"]
@pytest.fixture
def {name}(): return API_KEY
"""
    pytester.makepyfile(
        **{
            "conftest": source.format(name="outer_key"),
            "nested/conftest": source.format(name="inner_key"),
            "nested/test_keys": """
import os, pytest
@pytest.mark.relay
def test_marked(outer_key, inner_key): assert outer_key == inner_key
def test_unmarked(): assert "OPENAI_API_KEY" not in os.environ
""",
        }
    )
    (directory := pytester.path / "nested/recordings/test_keys").mkdir(parents=True)
    (directory / "test_marked.jsonl").touch()
    pytester.runpytest_subprocess("--import-mode=importlib").assert_outcomes(passed=2)
    result = pytester.runpytest_subprocess("--relay-record")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
