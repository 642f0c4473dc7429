"""Shared helpers that record runs and inspect events and trajectories."""

import json
import os
import shutil
import time

import atif.v1
import pytest

import relay
from relay._formats.atif.validation import check_v1

RESTART_BOUNDARY = ("boundary", "restart")


posix_only = pytest.mark.skipif(os.name != "posix", reason="requires POSIX")


def is_private(path):
    """Return whether other users are denied read access to ``path``."""
    if os.name == "posix":
        return path.stat().st_mode & 0o777 == 0o600
    import win32security as security

    information_type = security.DACL_SECURITY_INFORMATION
    acl = security.GetFileSecurity(str(path), information_type).GetSecurityDescriptorDacl()
    readers = (acl.GetAce(index)[2] for index in range(acl.GetAceCount()))
    everyone, authenticated, users = "S-1-1-0", "S-1-5-11", "S-1-5-32-545"
    return {everyone, authenticated, users}.isdisjoint(map(security.ConvertSidToStringSid, readers))


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition was still false after timeout={timeout} s"
        time.sleep(0.01)
    return result


def find_executable(*names):
    """Return the path of the first of ``names`` found. If none is, skip, or fail in Linux CI."""
    paths = (shutil.which(name) or shutil.which(name, path="/usr/sbin") for name in names)
    if path := next(filter(None, paths), None):
        return path
    is_required = os.environ.get("CI") and os.name != "nt"
    (pytest.fail if is_required else pytest.skip)(f"{names[0]} is not installed")
    return None


def get_parent_names(events):
    """Map the name of each scope and mark to the name of its parent."""
    names = {event.uuid: event.name for event in events}
    return {event.name: names.get(event.parent_uuid, event.parent_uuid) for event in events}


def get_status(event):
    return (event.metadata or {}).get("relay.status", "ok")


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def make_user_message(text):
    return {"role": "user", "content": text}


def make_response(text=None, *calls, usage=(100, 20), model="test-model"):
    """Return an OpenAI Chat response. Each of ``calls`` is ``(id, name, arguments)``."""
    message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {
                "id": call_id,
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for call_id, name, arguments in calls
        ]
    token_counts = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return {"model": model, "choices": [{"message": message}], "usage": token_counts}


def record_llm_call(messages, response, **request):
    messages = [make_user_message(messages)] if isinstance(messages, str) else messages
    with relay.llm("test-model", {"messages": messages, **request}) as call:
        call.output = response
    return response["choices"][0]["message"] if "choices" in response else response


def record_tool_call(name, arguments=None, result=None, call_id=None):
    with relay.tool(name, arguments, call_id=call_id) as call:
        call.output = result


def validate_trajectory(trajectory):
    atif.v1.Trajectory.model_validate(trajectory)
    assert list(check_v1("trajectory", json.dumps(trajectory).encode(), None)) == []
    return trajectory


def walk_trajectories(trajectory):
    yield trajectory
    for subagent in trajectory.get("subagent_trajectories", ()):
        yield from walk_trajectories(subagent)


def get_results(step):
    return step.get("observation", {}).get("results", [])


def summarize_steps(trajectory):
    """Validate ``trajectory`` and return a tuple per step, pairing each call with its result."""
    summaries = []
    for step in validate_trajectory(trajectory)["steps"]:
        contents_by_call_id = {
            result.get("source_call_id"): result.get("content") for result in get_results(step)
        }
        if calls := step.get("tool_calls"):
            call_summaries = [
                (
                    call["function_name"],
                    call["arguments"],
                    contents_by_call_id.get(call["tool_call_id"]),
                )
                for call in calls
            ]
            summaries.append(("agent", step["message"], call_summaries))
        elif "side_conversation" in step.get("extra", ()):
            summaries.append(("side_conversation", step["extra"]["side_conversation"]))
        elif get_results(step):
            summaries.append(("results", [result.get("content") for result in get_results(step)]))
        elif change := step.get("extra", {}).get("context_management"):
            summaries.append(("boundary", change["type"]))
        else:
            summaries.append((step["source"], step["message"]))
    return summaries
