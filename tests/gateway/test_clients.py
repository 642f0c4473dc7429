"""Synthetic conversations in the form of each known coding agent's."""

import asyncio
import contextlib
import contextvars
import json
import socket
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

import relay
from relay._cli.main import main
from relay._gateway.clients import tag_request
from relay._gateway.commands import Launch, configure_command
from relay._gateway.server import Gateway
from relay._terminal.rows import format_span, to_plain_text
from tests import provider as provider_module
from tests.gateway.programs import (
    get_tool_names,
    list_boundaries,
    list_calls,
    list_user_messages,
)
from tests.support import make_response, make_user_message, record_llm_call, validate_trajectory

TOOLS = [{"type": "function", "function": {"name": "spawn"}}]
CODEX_FIELDS = {"model": "m", "client_metadata": {"x-codex-window-id": "1"}}


def make_tool_message(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def record_turn(messages, response, system="You code.", tools=TOOLS, **headers):
    """Record a call with Claude Code's `headers`, or with none. Returns the extended history."""
    fields = {"session_id": "s", **headers} if headers else {}
    with tag_request({f"x-claude-code-{key.replace('_', '-')}": fields[key] for key in fields}):
        return [*messages, record_llm_call(messages, response, system=system, tools=tools)]


def read_trajectory(captured_events):
    return validate_trajectory(captured_events.trajectory())


def list_side_roles(trajectory):
    children = trajectory.get("subagent_trajectories", ())
    return [child["extra"]["side_conversation"]["role"] for child in children]


def test_background_subagents_with_one_prompt_are_matched_by_their_ids(captured_events):
    calls = [(call_id, "spawn", {"prompt": "Review it"}) for call_id in ("c1", "c2")]
    messages = record_turn([make_user_message("Go")], make_response(None, *calls), agent_id="")
    messages += [make_tool_message("c1", "id: first"), make_tool_message("c2", "id: second")]
    record_turn(messages, make_response("Started"), agent_id="")
    for agent_id in ("second", "first"):
        record_turn([make_user_message("Review it")], make_response(agent_id), agent_id=agent_id)
    trajectory = read_trajectory(captured_events)
    answers = [subagent["steps"][-1]["message"] for _, _, (subagent,) in list_calls(trajectory)]
    assert answers == ["first", "second"]
    assert trajectory["steps"][-1]["message"] == "Started"


def test_a_nested_subagent_is_under_the_call_of_its_parent(captured_events):
    response = make_response(None, ("c1", "spawn", {"prompt": "Outer task"}))
    record_turn([make_user_message("Go")], response, agent_id="")
    response = make_response(None, ("c2", "spawn", {"prompt": "Inner task"}))
    record_turn([make_user_message("Outer task")], response, agent_id="a")
    inner_prompt = [make_user_message("Inner task")]
    record_turn(inner_prompt, make_response("Done"), agent_id="b", parent_agent_id="a")
    ((_, _, (outer,)),) = list_calls(read_trajectory(captured_events))
    ((_, _, (inner,)),) = list_calls(outer)
    assert list_user_messages(inner) == ["Inner task"]


@pytest.mark.parametrize("has_headers", [True, False])
def test_show_nests_a_subagent_under_its_tool_call(tmp_path, capsys, has_headers):
    main_headers, headers = ({"agent_id": ""}, {"agent_id": "a"}) if has_headers else ({}, {})
    response = make_response(None, ("c1", "spawn", {"prompt": "Review it"}))
    with relay.JsonlSink(tmp_path / "run.jsonl"), relay.scope("coder", category="agent"):
        messages = record_turn([make_user_message("Go")], response, **main_headers)
        record_turn([make_user_message("Review it")], make_response("Ok"), "Review.", **headers)
        messages.append(make_tool_message("c1", "Ok"))
        record_turn(messages, make_response("Done"), **main_headers)
    main(["show", str(tmp_path / "run.jsonl")])
    prefixes = [line[7:].split("✓")[0] for line in capsys.readouterr().out.splitlines()]
    assert prefixes == ["", "├─ ", "├─ ", "│  └─ ", "└─ "]


def test_a_background_subagent_without_headers_is_under_the_call_with_its_prompt(captured_events):
    response = make_response(None, ("c1", "spawn", {"prompt": "Review it"}))
    messages = record_turn([make_user_message("Go")], response)
    messages.append(make_tool_message("c1", "started"))
    messages = record_turn(messages, make_response(None, ("c2", "sleep", {})))
    record_turn([make_user_message("Review it")], make_response("Fine"), system="You review.")
    record_turn([*messages, make_tool_message("c2", "slept")], make_response("Done"))
    assert [len(call[2]) for call in list_calls(read_trajectory(captured_events))] == [1, 0]


@pytest.mark.parametrize("headers", [{"request_class": "compaction"}, {}])
def test_a_compaction_that_continues_the_history_is_a_summariser(captured_events, headers):
    main_headers = dict.fromkeys(headers, "main")
    response = make_response(None, ("c1", "spawn", {}))
    messages = record_turn([make_user_message("Go")], response, **main_headers)
    messages += [make_tool_message("c1", "result"), make_user_message("Summarize the above")]
    record_turn(messages, make_response("Notes. <summary>It has begun.</summary>"), **headers)
    record_turn(
        [make_user_message("Summary: It has begun.")], make_response("Done"), **main_headers
    )
    trajectory = read_trajectory(captured_events)
    assert list_calls(trajectory) == [("spawn", "result", [])]
    assert list_boundaries(trajectory) == ["compaction"]
    assert list_side_roles(trajectory) == ["summariser"]
    assert "Summarize the above" not in list_user_messages(trajectory)


def test_a_summariser_may_revise_its_summary(captured_events):
    messages = record_turn([make_user_message("Go")], make_response(None, ("c1", "spawn", {})))
    messages = record_turn([*messages, make_tool_message("c1", "result")], make_response("Done"))
    for prompt, summary in [("Write it", "The draft"), ("Revise it", "The final state")]:
        request = [*messages, make_user_message(prompt)]
        record_turn(request, make_response(summary), system="You condense.", tools=[])
    record_turn([make_user_message("The final state. Next?")], make_response("Nothing"))
    trajectory = read_trajectory(captured_events)
    assert list_boundaries(trajectory) == ["compaction"]
    assert list_side_roles(trajectory) == ["summariser", "summariser"]


@pytest.mark.parametrize("is_first", [True, False])
def test_a_routing_or_title_call_is_a_side_conversation(captured_events, is_first):
    calls = [("Label it.", [], "small"), ("You code.", TOOLS, "Fixed")]
    for system, tools, answer in calls if is_first else reversed(calls):
        record_turn([make_user_message("Fix the test")], make_response(answer), system, tools)
    trajectory = read_trajectory(captured_events)
    assert trajectory["steps"][0]["message"] == "You code."
    assert (list_boundaries(trajectory), list_side_roles(trajectory)) == ([], ["side"])


def test_a_plan_that_the_agent_is_sent_is_not_a_side_conversation(captured_events):
    record_turn([make_user_message("Fix the test")], make_response("Edit a.py"), "You plan.", [])
    record_turn([make_user_message("Edit a.py\nFix the test")], make_response("Fixed"))
    assert list_side_roles(read_trajectory(captured_events)) == []


def test_the_conversation_after_a_warm_up_has_its_instructions_and_tools(captured_events):
    stored_items = [
        {"type": "additional_tools", "role": "developer", "tools": TOOLS},
        {"role": "developer", "content": "You code."},
    ]
    new_items = [{"role": "developer", "content": "Be brief."}, make_user_message("Go")]
    with relay.llm("m", {"model": "m", "input": stored_items, "generate": False}) as call:
        call.output = {"id": "r1", "object": "response", "output": []}
    with relay.llm("m", {"model": "m", "input": new_items, "previous_response_id": "r1"}) as call:
        call.output = provider_module.build_responses_reply("m", [])[0]
    trajectory = read_trajectory(captured_events)
    assert trajectory["steps"][0]["message"] == "You code.\n\nBe brief."
    assert get_tool_names(trajectory) == ["spawn"]
    assert (list_boundaries(trajectory), list_side_roles(trajectory)) == ([], ["side"])


def test_a_calls_row_names_its_subagent_and_its_purpose(captured_events):
    headers = {"agent_id": "abc123", "request_class": "compaction"}
    record_turn([make_user_message("Go")], make_response("Done"), **headers)
    (span,) = captured_events.runs[0].spans
    assert "subagent abc123 compaction" in to_plain_text(format_span(span))


def test_only_the_headers_in_the_table_are_recorded(captured_events):
    headers = {"x-codex-turn-metadata": "{}", "session-id": "s", "thread-id": "t"}
    with tag_request(headers | {"authorization": "Bearer key"}):
        record_llm_call("Go", make_response("Done"))
    assert captured_events.events[0].metadata == {
        "session_id": "s",
        "relay.client": {"name": "codex"},
    }


@pytest.fixture
def post_request(provider):
    with relay.instrument(), httpx.Client(base_url=provider.url, verify=False) as client:
        yield lambda path, body: client.post(path, json=body).json()


def build_claude_request(date="2030-01-01", prompt="Go", output="ok", is_known_client=True):
    agent_id = "a" + uuid.uuid4().hex[:16] if is_known_client else "a"
    result = f"agentId: {agent_id} (internal)\n/tmp/tasks/{agent_id}.output\n{output}"
    system = f"x-anthropic-billing-header: cch={agent_id};" if is_known_client else "You code."
    messages = [
        make_user_message(prompt),
        {"role": "system", "content": f"Today's date is {date}."},
        make_user_message([{"type": "tool_result", "tool_use_id": "c", "content": result}]),
    ]
    return {"model": "m", "system": [{"type": "text", "text": system}], "messages": messages}


def test_a_replay_ignores_a_known_clients_date_and_ids(post_request, captured_events):
    response = post_request("/v1/messages", build_claude_request())
    with relay.replay(captured_events.runs[0]):
        assert post_request("/v1/messages", build_claude_request(date="2031-02-02")) == response


@pytest.mark.parametrize(
    ("field", "values", "is_known_client"),
    [
        ("prompt", ["Today's date is 2030-01-01.", "Today's date is 2030-01-02."], True),
        ("output", ["a0123456789abcdef", "a0123456789abcdee"], True),
        ("output", ["docs/tool-results/first_file.txt", "docs/tool-results/other_file.txt"], True),
        ("date", ["2030-01-01", "2030-01-02"], False),
    ],
)
def test_any_other_change_is_a_miss(post_request, captured_events, field, values, is_known_client):
    recorded, live = [
        build_claude_request(**{field: value}, is_known_client=is_known_client) for value in values
    ]
    post_request("/v1/messages", recorded)
    with pytest.raises(relay.ReplayError), relay.replay(captured_events.runs[0]):
        post_request("/v1/messages", live)


def build_gemini_request(*skills):
    elements = "".join(f"  <skill>\n    <name>{name}</name>\n  </skill>\n" for name in skills)
    system = f"You are Gemini CLI.\n<available_skills>\n{elements}</available_skills>"
    declaration = {
        "name": "activate_skill",
        "description": f"Loads a skill by name (Available: {', '.join(map(repr, skills))}).",
        "parametersJsonSchema": {"properties": {"name": {"type": "string", "enum": skills}}},
    }
    return {
        "systemInstruction": {"parts": [{"text": system}]},
        "contents": [{"role": "user", "parts": [{"text": "Go"}]}],
        "tools": [{"functionDeclarations": [declaration]}],
    }


def test_a_replay_ignores_only_the_order_of_gemini_clis_skills(post_request, captured_events):
    path = "/v1beta/models/m:generateContent"
    response = post_request(path, build_gemini_request("lint", "deploy", "review"))
    run = captured_events.runs[0]
    with relay.replay(run):
        assert post_request(path, build_gemini_request("review", "lint", "deploy")) == response
    with pytest.raises(relay.ReplayError), relay.replay(run):
        post_request(path, build_gemini_request("review", "lint", "release"))


def test_a_replayed_response_refers_to_the_new_subagent(post_request, captured_events, monkeypatch):
    def request_arguments(agent_id):
        output = f'{{"agent_id":"{agent_id}","nickname":"{agent_id[:4]}"}}'
        item = {"type": "function_call_output", "id": agent_id, "call_id": "c", "output": output}
        response = post_request("/v1/responses", CODEX_FIELDS | {"input": [item]})
        return json.loads(response["output"][-1]["arguments"])

    recorded_id, live_id = str(uuid.uuid4()), str(uuid.uuid4())
    reply = provider_module.build_responses_reply("m", [("w", "wait", {"target": recorded_id})])
    monkeypatch.setattr(provider_module, "build_responses_reply", lambda *_: reply)
    request_arguments(recorded_id)
    with relay.replay(captured_events.runs[0]):
        assert request_arguments(live_id) == {"target": live_id}


@pytest.mark.parametrize("is_same_subagent", [True, False])
def test_a_request_that_names_another_subagent_is_a_miss(
    post_request, captured_events, is_same_subagent
):
    def request_response(call_ids, named_call_id):
        agent_ids = {call_id: str(uuid.uuid4()) for call_id in call_ids}
        items = [
            {"type": "function_call_output", "call_id": key, "output": f'{{"agent_id":"{value}"}}'}
            for key, value in agent_ids.items()
        ]
        items.append(make_user_message(f"{agent_ids[named_call_id]} has failed"))
        return post_request("/v1/responses", CODEX_FIELDS | {"input": items})

    response = request_response("ab", "a")
    with contextlib.nullcontext() if is_same_subagent else pytest.raises(relay.ReplayError):
        with relay.replay(captured_events.runs[0]):
            assert request_response("ba", "a" if is_same_subagent else "b") == response


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_warm_up_may_be_in_only_one_of_the_runs(post_request, captured_events, is_recorded):
    def request_response(has_warm_up):
        items, fields = [{"role": "developer", "content": "You code."}], CODEX_FIELDS
        if has_warm_up:
            warm_up = post_request("/v1/responses", fields | {"input": items, "generate": False})
            items, fields = [], fields | {"previous_response_id": warm_up["id"]}
        return post_request("/v1/responses", fields | {"input": [*items, make_user_message("Go")]})

    response = request_response(is_recorded)
    with relay.replay(captured_events.runs[0]):
        assert request_response(not is_recorded) == response


async def test_a_subagents_response_waits_for_the_calls_that_preceded_it(provider, captured_events):
    answered_ids = []

    async def request_response(route, agent_id):
        # A replay would answer an instrumented HTTP client before it reached the gateway.
        body = json.dumps({"model": "m", "messages": [make_user_message(f"Task {agent_id}")]})
        lines = [
            f"POST {urlsplit(route.get_base_url('anthropic')).path}/v1/messages HTTP/1.1",
            *("x-claude-code-session-id: s", f"x-claude-code-agent-id: {agent_id}"),
            *("connection: close", f"content-length: {len(body)}", "", body),
        ]
        reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        with contextlib.closing(writer):
            writer.write("\r\n".join(lines).encode())
            assert (await reader.read()).startswith(b"HTTP/1.1 200")
        answered_ids.append(agent_id)

    (gateway := Gateway()).start()
    try:
        route = gateway.add_route({"anthropic": provider.url}, contextvars.copy_context())
        for agent_id in ("", "a"):
            await request_response(route, agent_id)
        route.close()
        with relay.replay(captured_events.runs[0]):
            route = gateway.add_route({"anthropic": provider.url}, contextvars.copy_context())
            await asyncio.gather(request_response(route, "a"), request_response(route, ""))
    finally:
        gateway.stop()
    assert answered_ids == ["", "a", "", "a"]


def configure_arguments(home, command, files, **environment):
    """Return the arguments for `command`, in which a gateway URL is ``via:`` and its upstream."""
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    launch = Launch({"HOME": str(home), **environment}, home / "project")
    return configure_command(command.split(), launch, lambda _, url: f"via:{url}", home / "new")


@pytest.mark.parametrize(
    ("command", "files", "expected"),
    [
        (
            "npx -y @openai/codex@latest exec go",
            {".codex/config.toml": 'openai_base_url = "http://a"'},
            'npx -y @openai/codex@latest -c openai_base_url="via:http://a" exec go',
        ),
        (
            "/bin/codex exec -c model_provider=b go",
            {".codex/config.toml": 'model_providers.b.base_url = "http://b"'},
            '/bin/codex exec -c model_provider=b -c model_providers.b.base_url="via:http://b" go',
        ),
        (
            "codex",
            {
                ".codex/auth.json": '{"tokens": {"account_id": "1"}}',
                ".codex/config.toml": 'chatgpt_base_url = "http://c/"',
            },
            'codex -c openai_base_url="via:http://c/codex"',
        ),
        ("echo codex", {}, "echo codex"),
        ("claude -p go", {}, "claude -p go"),
    ],
)
def test_a_configured_base_url_becomes_the_upstream(tmp_path, command, files, expected):
    assert configure_arguments(tmp_path, command, files) == expected.split()


def test_claude_codes_settings_are_extended(tmp_path):
    files = {".claude/settings.json": '{"env": {"ANTHROPIC_BASE_URL": "http://a"}}'}
    _, _, path = configure_arguments(tmp_path, 'claude --settings={"model":"m"}', files)
    expected = {"model": "m", "env": {"ANTHROPIC_BASE_URL": "via:http://a"}}
    assert json.loads(Path(path).read_text()) == expected


def test_an_untrusted_project_cannot_set_claude_codes_upstream(tmp_path):
    files = {"project/.claude/settings.json": '{"env": {"ANTHROPIC_BASE_URL": "http://a"}}'}
    assert configure_arguments(tmp_path, "claude", files) == ["claude"]


def test_codexs_model_catalog_is_not_a_miss(provider, captured_events):
    record_llm_call("Go", make_response("Done"))
    (gateway := Gateway()).start()
    try:
        with relay.replay(captured_events.runs[0]):
            route = gateway.add_route({"codex": provider.url}, contextvars.copy_context())
            path = urlsplit(route.get_base_url("codex")).path
            with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
                connection.sendall(f"GET {path}/models?client_version=1 HTTP/1.1\r\n\r\n".encode())
                assert connection.recv(1024).startswith(b"HTTP/1.1 404")
    finally:
        gateway.stop()
