"""Costs include fees and tiers, and an incomplete cost is the same lower bound in every output."""

import csv
import html
import io
import json

import genai_prices
import pytest

import relay
from tests.support import make_response, make_user_message, validate_trajectory

COUNTS = {"input_tokens": 1000, "output_tokens": 200}
OPENAI, ANTHROPIC = "api.openai.com", "api.anthropic.com"
GOOGLE, BEDROCK = "aiplatform.googleapis.com", "bedrock-runtime.us-east-1.amazonaws.com"
NOVA = "amazon.nova-pro-v1:0"


def get_list_price(model, provider_id, context=None, **units):
    usage = genai_prices.Usage(**COUNTS | units)
    price = genai_prices.calc_price(usage, model, provider_id=provider_id, price_context=context)
    return float(price.total_price)


def make_openai_response(*items, **fields):
    return {"object": "response", "output": list(items), "usage": COUNTS, **fields}


def make_search_call(action="search", status="completed"):
    return {"type": "web_search_call", "status": status, "action": {"type": action}}


def make_claude_response(**usage):
    return {"type": "message", "role": "assistant", "content": [], "usage": COUNTS | usage}


def make_gemini_response(*queries, **usage):
    return {
        "candidates": [{"groundingMetadata": {"webSearchQueries": queries}}],
        "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 200, **usage},
    }


def make_bedrock_response(tier):
    return {
        "output": {"message": {"role": "assistant", "content": [{"text": "Done."}]}},
        "stopReason": "end_turn",
        "usage": {"inputTokens": 1000, "outputTokens": 200},
        "serviceTier": {"type": tier},
    }


def make_chat_response(model):
    return make_response("Done.", usage=(1000, 200), model=model)


def record_call(model, host, response):
    request = {"messages": [make_user_message(f"Ask {model}.")]}
    with relay.llm(model, request, metadata={"relay.host": host}) as call:
        call.output = response


def read_back(run, tmp_path):
    path = tmp_path / "trajectory.json"
    path.write_text(json.dumps(validate_trajectory(run.trajectory())))
    [stored_run] = relay.runs(path)
    return stored_run


def assert_costs(run, tmp_path, *, cost=None, lower_bound=None):
    """Assert the costs of a run that has one call, from its events and from its trajectory."""
    stored_run = read_back(run, tmp_path)
    assert stored_run.totals.unpriced_calls == run.totals.unpriced_calls == (cost is None)
    for source in (run, stored_run):
        [span] = (span for span in source.walk() if span.category == "llm")
        for owner in (span, source.totals):
            assert (owner.cost, owner.cost_lower_bound) == pytest.approx((cost, lower_bound))


CLAUDE = "claude-sonnet-4-6"
CLAUDE_PRICE = get_list_price(CLAUDE, "anthropic")
CODE_CALL = {"type": "server_tool_use", "id": "s1", "name": "bash_code_execution", "input": {}}
COMPLETE_COSTS = {
    **{
        f"inference_geo={region}": (
            CLAUDE,
            ANTHROPIC,
            make_claude_response(inference_geo=region) | {"container": None},
            CLAUDE_PRICE,
        )
        for region in ("global", "not_available")
    },
    "global endpoint": (CLAUDE, GOOGLE, make_claude_response(), get_list_price(CLAUDE, "google")),
    "local shell": (
        "gpt-5",
        OPENAI,
        make_openai_response({"type": "shell_call", "environment": {"type": "local"}}),
        get_list_price("gpt-5", "openai"),
    ),
    "searches": (
        "gpt-5",
        OPENAI,
        make_openai_response(
            *map(make_search_call, ("search", "search", "open_page", "find_in_page")),
            make_search_call(status="failed"),
            {"type": "file_search_call", "status": "completed"},
            service_tier="flex",
        ),
        get_list_price(
            "gpt-5", "openai", {"service_tier": "flex"}, web_searches=2, storage_searches=1
        ),
    ),
    "batch with searches": (
        "claude-haiku-4-5",
        ANTHROPIC,
        make_claude_response(service_tier="batch", server_tool_use={"web_search_requests": 3}),
        get_list_price("claude-haiku-4-5", "anthropic", {"processing": "batch"}, web_searches=3),
    ),
    "fee per query": (
        "gemini-4-neon",
        GOOGLE,
        make_gemini_response("tides", "moon", "", trafficType="ON_DEMAND_FLEX"),
        get_list_price("gemini-4-neon", "google", {"service_tier": "flex"}, web_searches=2),
    ),
    "fee per prompt": (
        "gemini-2.5-pro",
        GOOGLE,
        make_gemini_response("tides", "moon", trafficType="ON_DEMAND"),
        get_list_price("gemini-2.5-pro", "google", web_searches=1),
    ),
    "interaction": (
        "gemini-4-neon",
        GOOGLE,
        {
            "id": "i1",
            "status": "completed",
            "steps": [],
            "service_tier": "priority",
            "usage": {
                "total_input_tokens": 1000,
                "total_output_tokens": 200,
                "grounding_tool_count": [{"type": "google_search", "count": 4}],
            },
        },
        get_list_price("gemini-4-neon", "google", {"service_tier": "priority"}, web_searches=4),
    ),
    "host listed with a path": (
        "databricks-gemma-3-12b",
        "adb-1.2.azuredatabricks.net",
        make_chat_response("databricks-gemma-3-12b"),
        get_list_price("databricks-gemma-3-12b", "databricks"),
    ),
}
LOWER_BOUNDS = {
    "code execution": (
        CLAUDE,
        ANTHROPIC,
        make_claude_response() | {"content": [CODE_CALL]},
        CLAUDE_PRICE,
    ),
    "container without a call": (
        CLAUDE,
        ANTHROPIC,
        make_claude_response() | {"container": {"id": "c1"}},
        CLAUDE_PRICE,
    ),
    "inference_geo=us": (CLAUDE, ANTHROPIC, make_claude_response(inference_geo="us"), CLAUDE_PRICE),
    **{
        host: (CLAUDE, host, make_claude_response(), get_list_price(CLAUDE, "google"))
        for host in (f"us-east5-{GOOGLE}", "aiplatform.eu.rep.googleapis.com")
    },
    "hosted shell": (
        "gpt-5",
        OPENAI,
        make_openai_response(
            {"type": "shell_call", "environment": {"type": "container_reference"}}
        ),
        get_list_price("gpt-5", "openai"),
    ),
    "unpriced tool": (
        "gpt-5",
        OPENAI,
        make_openai_response({"type": "code_interpreter_call"}, make_search_call()),
        get_list_price("gpt-5", "openai", web_searches=1),
    ),
    "premium tier": (NOVA, BEDROCK, make_bedrock_response("priority"), get_list_price(NOVA, "aws")),
    "discount tier": (
        NOVA,
        BEDROCK,
        make_bedrock_response("flex"),
        get_list_price(NOVA, "aws") / 2,
    ),
    "self-hosted": ("gpt-oss-120b", "localhost", make_chat_response("gpt-oss-120b"), None),
}


@pytest.mark.parametrize("has_payloads", [True, False])
@pytest.mark.parametrize("case_name", COMPLETE_COSTS)
def test_a_cost_includes_hosted_tools_and_the_service_tier(
    captured_events, configure, tmp_path, case_name, has_payloads
):
    configure(capture=has_payloads)
    *arguments, expected_cost = COMPLETE_COSTS[case_name]
    record_call(*arguments)
    assert_costs(captured_events.runs[0], tmp_path, cost=expected_cost)


@pytest.mark.parametrize("has_payloads", [True, False])
@pytest.mark.parametrize("case_name", LOWER_BOUNDS)
def test_an_incomplete_cost_is_a_lower_bound(
    captured_events, configure, tmp_path, case_name, has_payloads
):
    configure(capture=has_payloads)
    *arguments, expected_bound = LOWER_BOUNDS[case_name]
    record_call(*arguments)
    assert_costs(captured_events.runs[0], tmp_path, lower_bound=expected_bound)


@pytest.mark.parametrize("has_usage", [True, False])
def test_an_interrupted_response_has_no_complete_cost(captured_events, tmp_path, has_usage):
    message = make_claude_response() | ({} if has_usage else {"usage": None})
    chunks = [{"type": "message_start", "message": message}, {"type": "ping"}]
    with relay.llm("claude-haiku-4-5", {"messages": [make_user_message("Go.")]}) as call:
        stream = call.stream(chunk for chunk in chunks)
        next(stream)
        stream.close()
    expected_bound = get_list_price("claude-haiku-4-5", "anthropic") if has_usage else None
    assert_costs(captured_events.runs[0], tmp_path, lower_bound=expected_bound)


def test_a_users_price_and_a_budget_include_search_fees(captured_events):
    with relay.set_price("gpt-5", input=1, output=5), relay.budget(cost=1) as budget:
        record_call("gpt-5", OPENAI, make_openai_response(make_search_call()))
        assert captured_events.runs[0].totals.cost == pytest.approx(0.012) == budget.cost


def test_a_users_price_completes_the_cost_in_a_trajectory(captured_events, tmp_path):
    record_call("in-house", "localhost", make_chat_response("in-house"))
    stored_run = read_back(captured_events.runs[0], tmp_path)
    with relay.set_price("in-house", input=1, output=5):
        [repriced_run] = relay.runs(tmp_path / "trajectory.json")
    assert (stored_run.totals.cost, repriced_run.totals.cost) == (None, 0.002)


def test_commands_show_a_partial_total_as_a_lower_bound(run_cli, tmp_path):
    priced_response = make_chat_response("gpt-5")
    priced_response["usage"]["cost"] = 0.01239
    with relay.JsonlSink(tmp_path / "log.jsonl"), relay.agent("agent"):
        record_call("gpt-5", OPENAI, priced_response)
        record_call("in-house", "localhost", make_chat_response("in-house"))
    [run] = relay.runs(tmp_path / "log.jsonl")
    assert read_back(run, tmp_path).totals == run.totals
    assert run.trajectory()["final_metrics"]["extra"]["cost_lower_bound_usd"] == 0.01239
    assert "≥$0.0123" in run_cli("show", "log.jsonl")[0]
    assert "≥$0.0123" in run_cli("stats", "trajectory.json")[0]
    [row] = csv.DictReader(io.StringIO(run_cli("stats", "log.jsonl", "--by=run", "--csv")[0]))
    assert (row["cost_usd"], row["cost_lower_bound_usd"]) == ("", "0.01239")


def test_the_viewer_and_the_console_show_a_lower_bound(captured_events, capsys):
    response = make_openai_response({"type": "code_interpreter_call"})
    with relay.set_price("gpt-5", input=1, output=5):
        with relay.Console(), relay.agent("agent"):
            record_call("gpt-5", OPENAI, response)
        page = html.unescape(captured_events.runs[0]._repr_html_())
    assert "≥$0.0020" in "".join(capsys.readouterr())
    assert page.count('"costLowerBound":0.002') == 2
