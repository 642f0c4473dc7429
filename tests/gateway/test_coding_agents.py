"""The real Claude Code, Codex and Gemini CLI, recorded against a mock and then replayed."""

import fcntl
import json
import os
import subprocess
from pathlib import Path

import pytest

import relay
from tests.gateway.programs import (
    RELAY_RUN,
    get_tool_names,
    list_boundaries,
    list_calls,
    list_user_messages,
    read_only_run,
    run_command,
)

RUNNER_PATH = Path(__file__).parents[3] / "shared" / "tools" / "coding-agents" / "run"

pytestmark = [
    pytest.mark.framework,
    pytest.mark.skipif(not RUNNER_PATH.exists(), reason="../shared is missing"),
    pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace requires root"),
]

#: For each agent, the tools that the mock calls. The second starts a subagent.
EXPECTED_TOOLS = {
    "claude": ["Bash", "Agent"],
    "codex": ["exec_command", "spawn_agent", "exec_command"],
    "gemini": ["list_directory", "invoke_agent"],
}

LOG_DIRECTORIES = {"claude": ".claude/projects", "codex": ".codex/sessions"}


@pytest.fixture(scope="module", autouse=True)
def _install_agents():
    """Exclude other workers: the runner installs the agents once, and resets their homes."""
    with RUNNER_PATH.open() as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        subprocess.run([RUNNER_PATH, "claude", "true"], env=os.environ | {"MOCK": "0"}, check=True)
        yield


def run_agent(agent, *options, **variables):
    # The runner clears the environment, and changes the working directory.
    relay_run = ["env", f"PYTHONPATH={Path(__file__).parents[2]}", *RELAY_RUN]
    return run_command([RUNNER_PATH, agent, *relay_run, *options, "--"], **variables)


def check_native_logs(agent, request_path):
    """Check the logs that the agent itself wrote against the requests that the mock received."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    directory = cache_directory / "coding-agents" / f"home-{agent}" / LOG_DIRECTORIES[agent]
    (run,) = relay.runs(directory, strict=True)
    requests = map(json.loads, request_path.read_text().splitlines())
    # Codex does not log its warm-up requests.
    call_count = sum(request["body"].get("generate") is not False for request in requests)
    totals = run.totals
    assert (run.status, totals.llm_calls, totals.failures) == ("completed", call_count, 0)
    assert (totals.prompt_tokens, totals.completion_tokens) == (100 * call_count, 5 * call_count)
    trajectory = run.trajectory()
    assert list_user_messages(trajectory)[0] == "MAIN-TASK say hi"
    names, results, subagents = zip(*list_calls(trajectory), strict=True)
    assert list(names) == EXPECTED_TOOLS[agent]
    assert results[0].split()[-1] == "hi"
    assert list_user_messages(subagents[1][0]) == ["SUB-JOB say ok"]


@pytest.mark.parametrize("agent", EXPECTED_TOOLS)
def test_a_coding_agent_is_recorded_and_replayed(agent, tmp_path):
    log_path, request_path = tmp_path / "run.jsonl", tmp_path / "requests.jsonl"
    recorded = run_agent(agent, "-o", log_path, REQUEST_LOG=str(request_path))
    assert recorded.returncode == 0, recorded.stderr
    assert "fake-key" not in log_path.read_text()
    if agent in LOG_DIRECTORIES:
        check_native_logs(agent, request_path)

    run, trajectory = read_only_run(log_path)
    assert run.is_complete
    request_count = len(request_path.read_text().splitlines())
    assert (run.totals.llm_calls, run.totals.prompt_tokens) == (request_count, 100 * request_count)
    assert trajectory["steps"][0]["source"] == "system"
    assert trajectory["steps"][0]["message"].startswith("You are")
    assert set(EXPECTED_TOOLS[agent]) <= set(get_tool_names(trajectory))
    assert list_boundaries(trajectory) == []
    assert sum("MAIN-TASK" in message for message in list_user_messages(trajectory)) == 1
    names, results, subagents = zip(*list_calls(trajectory), strict=True)
    assert list(names) == EXPECTED_TOOLS[agent]
    assert all(results)
    assert list(map(len, subagents)) == [0, 1, 0][: len(names)]
    assert list_user_messages(subagents[1][0])[-1].endswith("SUB-JOB say ok")
    assert len(list(run.rows("chat"))) == 2  # The main agent and the subagent.

    replay_path = tmp_path / "replay.jsonl"
    replayed = run_agent(agent, "-o", replay_path, "--replay", log_path, MOCK="0")
    assert (replayed.returncode, replayed.stdout) == (0, recorded.stdout), replayed.stderr
