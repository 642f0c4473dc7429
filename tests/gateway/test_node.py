"""The OpenAI, Anthropic and Vercel packages on Node.js, recorded and replayed by the gateway."""

import functools
import os
import re
import ssl
import subprocess
from pathlib import Path

import pytest

from tests import provider
from tests.gateway.programs import (
    RELAY_RUN,
    get_tool_names,
    list_boundaries,
    list_calls,
    list_user_messages,
    read_only_run,
    run_command,
)
from tests.support import find_executable

pytestmark = pytest.mark.framework

AGENT_PATH = Path(__file__).with_name("agent.mjs")
CLIENTS = ["openai-chat", "openai-responses", "anthropic", "vercel-openai", "vercel-anthropic"]
# One city is a prefix of the other, so both calls have an argument in the second prompt.
CITIES = ["York", "York Harbor"]


def build_reply_with_cities(build_reply, model, calls):
    pairs = zip(calls, CITIES, strict=False)
    return build_reply(model, [(*call[:2], {"city": city}) for call, city in pairs])


@pytest.fixture
def node_path():
    if not (AGENT_PATH.parents[1] / "node_modules").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run `npm install` in tests/")
    return find_executable("node")


def test_a_hard_coded_url_in_the_undici_package_is_recorded(node_path, tmp_path):
    log_path, script_path = tmp_path / "run.jsonl", AGENT_PATH.with_name("direct.mjs")
    with provider.Provider() as server:
        run_command([*RELAY_RUN, "-o", log_path, node_path, script_path, server.url, "undici"])
    assert read_only_run(log_path)[0].totals.llm_calls == len(server.requests) == 3


@pytest.mark.parametrize("options", [[], ["--max-calls", "9"]])
def test_a_dispatcher_of_node_is_not_bypassed_or_sent_the_token(node_path, tmp_path, options):
    log_path, script_path = tmp_path / "run.jsonl", AGENT_PATH.with_name("direct.mjs")
    with provider.Provider() as server:
        command = ["--", node_path, script_path, server.url, "mock", "pool"]
        result = run_command([*RELAY_RUN, "-o", log_path, *options, *command])
    assert (result.stdout.split(), len(server.requests)) == (["204", "200"], 1)
    assert ("connected to 127.0.0.1 directly" in result.stderr) is not bool(options)


def test_node_has_its_own_variables_and_its_children_the_gateways(node_path, tmp_path):
    log_path, script_path = tmp_path / "run.jsonl", AGENT_PATH.with_name("direct.mjs")
    with provider.Provider() as server:
        names = "variableMock", "children", "unreachableRequest"
        command = [*RELAY_RUN, "-o", log_path, node_path, script_path, server.url, *names]
        result = run_command(command, **server.environment)
    assert result.stdout.split() == ["204,200", "gateway", "ECONNREFUSED"], result.stderr
    totals = read_only_run(log_path)[0].totals
    assert (len(server.requests), totals.llm_calls, totals.failures) == (1, 2, 1)


def test_a_client_with_its_own_ca_is_recorded_and_limited(node_path, tmp_path):
    options = "req -x509 -newkey ed25519 -nodes -keyout key.pem -out ca.pem -subj /CN=localhost"
    arguments = [*options.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([find_executable("openssl"), *arguments], cwd=tmp_path, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    log_path, script_path = tmp_path / "run.jsonl", AGENT_PATH.with_name("direct.mjs")
    with provider.Provider() as server:
        server.get_request = lambda: (context.wrap_socket(server.socket.accept()[0], True), ("", 0))
        url = server.url.replace("http:", "https:")
        variables = {"OPENAI_BASE_URL": f"{url}/v1", "TEST_CA": (tmp_path / "ca.pem").read_text()}
        command = ["--", node_path, script_path, url, "tlsFetch", "tlsHttps", "tlsError"]
        result = run_command([*RELAY_RUN, "-o", log_path, *command], **variables)
        options = ["-o", tmp_path / "limited.jsonl", "--max-calls", "0"]
        limited = run_command([*RELAY_RUN, *options, *command, "tlsDispatcher"], **variables)
    assert result.stdout.split() == ["200", "200", "DEPTH_ZERO_SELF_SIGNED_CERT"], result.stderr
    assert limited.stdout.split()[-1] == "400"
    totals = read_only_run(log_path)[0].totals
    assert (len(server.requests), totals.llm_calls, totals.failures) == (2, 3, 1)


def test_codex_is_configured_when_node_starts_it_by_its_path(node_path, tmp_path):
    (codex_path := tmp_path / "codex").write_text('#!/bin/sh\necho "$@"\n')
    codex_path.chmod(0o700)
    program = 'process.execve(process.argv[1], ["codex", "exec"], process.env)'
    command = [*RELAY_RUN, "-o", tmp_path / "run.jsonl", node_path, "-e", program, codex_path]
    output = run_command(command, CODEX_HOME=str(tmp_path)).stdout
    assert re.fullmatch(r'-c openai_base_url="http://127.0.0.1:\d+/\w+/codex" exec\n', output)


@pytest.mark.parametrize("client", CLIENTS)
def test_concurrent_subagents_are_recorded_and_replayed(client, node_path, tmp_path, monkeypatch):
    for name in ("build_chat_reply", "build_responses_reply", "build_messages_reply"):
        build_reply = functools.partial(build_reply_with_cities, getattr(provider, name))
        monkeypatch.setattr(provider, name, build_reply)
    log_path, command = tmp_path / "run.jsonl", ["--", node_path, AGENT_PATH, client]
    with provider.Provider() as server:
        recorded = run_command([*RELAY_RUN, "-o", log_path, *command, "Plan"], **server.environment)
    assert (recorded.returncode, recorded.stdout) == (0, f"{provider.ANSWER}\n"), recorded.stderr

    run, trajectory = read_only_run(log_path)
    assert (run.totals.llm_calls, run.totals.tool_calls) == (6, 4)
    assert [step["message"] for step in trajectory["steps"][:2]] == ["You plan.", "Plan"]
    assert get_tool_names(trajectory) == ["research_first", "research_second"]
    assert list_boundaries(trajectory) == []
    for (_, result, (subagent,)), city in zip(list_calls(trajectory), CITIES, strict=True):
        assert result == provider.ANSWER
        assert list_user_messages(subagent) == [f"Research {city}"]
        assert list_calls(subagent) == [("get_weather", f"4°C: {city}", [])]

    replay = [*RELAY_RUN, "-o", tmp_path / "replay.jsonl", "--replay", log_path, *command]
    replayed = run_command([*replay, "Plan"], **server.environment)
    assert (replayed.returncode, replayed.stdout) == (0, recorded.stdout), replayed.stderr
