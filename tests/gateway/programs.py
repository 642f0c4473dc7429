"""Runs programs through `relay run`, and reads the structure of what they recorded."""

import os
import subprocess
import sys

import relay
from relay._cli.main import main
from tests.support import get_results, validate_trajectory, walk_trajectories

RELAY_RUN = [sys.executable, "-m", "relay", "run"]


def run_command(arguments, **variables):
    environment = os.environ | variables
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=120)


def read_only_run(log_path):
    """Return the only run of a valid log, and its valid trajectory."""
    assert main(["validate", "--strict", str(log_path)]) == 0
    (run,) = relay.runs(log_path)
    trajectory = validate_trajectory(run.trajectory())
    assert trajectory["final_metrics"]["total_prompt_tokens"] == run.totals.prompt_tokens
    return run, trajectory


def get_tool_names(trajectory):
    return [tool["function"]["name"] for tool in trajectory["agent"].get("tool_definitions", ())]


def list_calls(trajectory):
    """Return the name, the result and the subagents' trajectories of each tool call."""
    trajectories = {child["trajectory_id"]: child for child in walk_trajectories(trajectory)}
    calls = []
    for step in trajectory["steps"]:
        results = {result.get("source_call_id"): result for result in get_results(step)}
        for call in () if step.get("is_copied_context") else step.get("tool_calls", ()):
            result = results.get(call["tool_call_id"], {})
            references = result.get("subagent_trajectory_ref", ())
            subagents = [trajectories[reference["trajectory_id"]] for reference in references]
            calls.append((call["function_name"], result.get("content"), subagents))
    return calls


def list_user_messages(trajectory):
    return [step["message"] for step in trajectory["steps"] if step["source"] == "user"]


def list_boundaries(trajectory):
    changes = (step.get("extra", {}).get("context_management") for step in trajectory["steps"])
    return [change["type"] for change in changes if change]
