"""Conversion of the logs of other producers."""

import json

import pytest

import relay
from tests.support import get_results, summarize_steps, validate_trajectory, walk_trajectories

OSLO = ("weather", {"city": "Oslo", "delay": 0.06}, '{"city": "Oslo", "temp": 83}')
LIMA = ("weather", {"city": "Lima", "delay": 0.01}, '{"city": "Lima", "temp": 80}')
PUNE = ("weather", {"city": "Pune", "delay": 0.02}, '{"city": "Pune", "temp": 84}')
BRIEF, VERDICT = ("system", "Be brief."), ("agent", "Oslo is cold and Lima is mild.")
WEATHER = [BRIEF, ("user", "weather please"), ("agent", "", [OSLO, LIMA]), VERDICT]
NEMO = {
    "anthropic_plain_parallel_tools": ([WEATHER], 2),
    "chat_no_codec": ([WEATHER], 2),
    "chat_stream_parallel_tools": ([WEATHER], 2),
    "responses_plain_parallel_tools": ([WEATHER], 2),
    "chat_multi_turn": ([[*WEATHER, ("user", "And tomorrow?"), VERDICT]], 3),
    "llm_cancelled": ([[BRIEF, ("user", "hang"), ("agent", "")]], 0),
    "stream_cut": ([[BRIEF, ("user", "cut"), ("agent", "Hello ther")]], 0),
    "tool_only": ([[("user", '{"q":"hi"}'), ("results", ['{"city":"Oslo","temp":83}'])]], 0),
    "subagent_via_tool": (
        [
            [
                BRIEF,
                ("user", "delegate"),
                ("agent", "", [("research", {"task": "sub a"}, '"Pune is hot."')]),
                ("agent", "The researcher says Pune is hot."),
            ],
            [BRIEF, ("user", "sub a"), ("agent", "", [PUNE]), ("agent", "Pune is hot.")],
        ],
        4,
    ),
    "two_root_agents": (
        [
            [
                ("agent", "", [("one", {"prompt": "weather one"}, "")]),
                ("agent", "", [("two", {"prompt": "sub two"}, "")]),
            ],
            [BRIEF, ("user", "weather one"), *WEATHER[2:]],
            [BRIEF, ("user", "sub two"), ("agent", "", [PUNE]), ("agent", "Pune is hot.")],
        ],
        4,
    ),
}


@pytest.fixture
def convert_sample(samples_directory):
    return lambda name: validate_trajectory(relay.to_atif(relay.read(samples_directory / name)))


def get_call_statuses(trajectory):
    return [
        step["extra"]["invocation"]["status"]
        for step in trajectory["steps"]
        if step.get("llm_call_count")
    ]


@pytest.mark.parametrize("name", NEMO)
def test_nemo_relay_logs_convert_to_the_expected_steps(convert_sample, name):
    trajectory = convert_sample(f"nemo-relay/{name}.atof.jsonl")
    expected_steps, response_count = NEMO[name]
    assert [summarize_steps(member) for member in walk_trajectories(trajectory)] == expected_steps
    totals = [
        trajectory["final_metrics"].get(f"total_{token_type}_tokens")
        for token_type in ("prompt", "cached", "completion")
    ]
    assert totals == [count * response_count or None for count in (100, 40, 20)]
    assert "x-dynamo" not in json.dumps(trajectory)


def test_nemo_relay_statuses_and_reasoning_are_converted(convert_sample):
    assert get_call_statuses(convert_sample("nemo-relay/llm_cancelled.atof.jsonl")) == ["cancelled"]
    assert get_call_statuses(convert_sample("nemo-relay/stream_cut.atof.jsonl")) == ["error"]
    for name in ("anthropic", "responses"):
        steps = convert_sample(f"nemo-relay/{name}_plain_parallel_tools.atof.jsonl")["steps"]
        assert [step["reasoning_content"] for step in steps[2:]] == ["Let me think."] * 2
    failed, succeeded = get_results(convert_sample("nemo-relay/tool_raises.atof.jsonl")["steps"][2])
    assert (failed["content"], failed["extra"]["is_error"]) == ("error: ValueError", True)
    assert "bad x, token [REDACTED]" in json.dumps(
        convert_sample("nemo-relay/tool_raises.atof.jsonl")
    )
    assert succeeded == {"source_call_id": "call_96", "content": OSLO[2]}
    (result,) = get_results(convert_sample("nemo-relay/subagent_via_tool.atof.jsonl")["steps"][2])
    assert result["source_call_id"] == "call_70" and result["subagent_trajectory_ref"]


def test_a_swe_bench_run_converts_with_the_expected_counts(samples_directory, run_cli):
    trajectory = validate_trajectory(
        json.loads(
            run_cli("convert", samples_directory / "nemo-fabric/hermes-swebench.atof.jsonl")[0]
        )
    )
    steps = trajectory["steps"]
    results = [result for step in steps for result in get_results(step)]
    assert [sum(step["source"] == source for step in steps) for source in ("user", "agent")] == [
        1,
        42,
    ]
    assert sum(len(step.get("tool_calls", ())) for step in steps) == 39
    assert len(results) == 37 and all(result["source_call_id"] for result in results)
    assert sum(result.get("extra", {}).get("is_error", False) for result in results) == 16
    assert sum("event_name" in step["extra"] for step in steps) == 3
    totals = trajectory["final_metrics"]
    assert (totals["total_prompt_tokens"], totals["total_completion_tokens"]) == (1_000_574, 23_764)


@pytest.mark.parametrize("number", [2, 3, 4, 5, 6])
def test_the_reference_examples_match_their_published_trajectories(
    convert_sample, samples_directory, number
):
    def get_original_steps(trajectory):
        return [step for step in trajectory["steps"] if not step.get("is_copied_context")]

    def get_messages(trajectory, source):
        return [
            step["message"]
            for step in get_original_steps(trajectory)
            if step["source"] == source and step["message"]
        ]

    def get_tool_calls(trajectory):
        return [
            (c["function_name"], c["arguments"])
            for step in get_original_steps(trajectory)
            for c in step.get("tool_calls") or ()
        ]

    actual = convert_sample(f"nat/exmp0{number}_atof.jsonl")
    expected = json.loads((samples_directory / f"nat/exmp0{number}_atif.json").read_text())
    for source in ("user", "agent"):
        # Relay has a step for the router's summary, which the reference converter omits.
        summary = get_messages(actual, source)[-1:] if (number, source) == (6, "agent") else []
        assert [*dict.fromkeys(get_messages(expected, source)), *summary] == get_messages(
            actual, source
        )
    assert get_tool_calls(actual) == get_tool_calls(expected)
    assert all(call[2] for step in summarize_steps(actual) if len(step) == 3 for call in step[2])


def test_opaque_scopes_become_steps_with_their_payloads(convert_sample):
    first, *middle_steps, last = summarize_steps(convert_sample("nat/exmp01_atof.jsonl"))
    assert (first, last) == (("user", "What is 3 + 4?"), ("agent", "3 + 4 = 7"))
    assert [source for source, text in middle_steps if "provider response" in text] == [
        "system"
    ] * 3


def test_over_redacted_files_convert_but_fail_validation(
    convert_sample, samples_directory, run_cli
):
    log = "polylogue/nemo_relay_atof_v0.1_real_redacted.jsonl"
    assert get_call_statuses(convert_sample(log)) == ["completed", "error"]
    stdout, _ = run_cli(
        "validate",
        samples_directory / log,
        samples_directory / "polylogue/nemo_relay_atif_v1.7_real_redacted.json",
        status=1,
    )
    assert ".jsonl:1: attributes: expected an array, found an object" in stdout
    assert ".json:$.steps[0].source: expected 'system'|'user'|'agent'" in stdout


def test_other_producers_valid_trajectories_are_valid(samples_directory, run_cli):
    files = [*samples_directory.glob("phoenix/*.json"), *samples_directory.glob("nat/*.json")]
    assert run_cli("validate", *files)[0].count(": valid") == 9
