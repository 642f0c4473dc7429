"""Every consumer of a log agrees on its runs, tokens, cost and status."""

import collections
import contextlib
import io
import json
import re
import threading

import pytest

import relay
from tests.nats_server import NatsServer
from tests.otlp_receiver import get_attributes
from tests.support import make_response, record_llm_call, record_tool_call, validate_trajectory

COST_PER_CALL = 0.00036


def record_call(text="Hi"):
    record_llm_call(text, make_response("ok", model="gpt-4.1"))


def record_one_agent():
    with relay.agent("a"):
        record_call()


def record_subagents():
    with relay.agent("a"):
        record_call()
        with relay.tool("t"), relay.agent("inner"):
            record_call()
        with relay.agent("beside"):
            record_call()


def record_service():
    with relay.scope("service"):
        record_one_agent()
        with relay.scope("request"), contextlib.suppress(OSError), relay.agent("b"):
            record_call()
            record_call()
            raise OSError


def record_plain_scopes():
    for name in ("first", "second"):
        with relay.scope(name):
            record_call()


def record_without_scopes():
    record_call()
    record_tool_call("t")
    record_call()


def record_two_sessions():
    for session in ("ann", "bo", "ann"):
        with relay.tags(session_id=session):
            record_call(session)


def record_calls_around_agent():
    with relay.scope("job"):
        record_call()
        record_one_agent()
        record_call()


def record_call_after_agent_ends():
    with relay.agent("a"):
        record_call()
        thread = threading.Thread(target=relay.bind(record_call))
    relay.flush()
    thread.start()
    thread.join()


def record_resumed_subagent():
    with relay.agent("a"):
        carrier = relay.inject()
        with relay.resume(carrier), relay.agent("remote"):
            record_call()


# Each run's name, status and number of model calls.
SCENARIOS = {
    record_one_agent: [("a", "completed", 1)],
    record_subagents: [("a", "completed", 3)],
    record_service: [("a", "completed", 1), ("b", "error", 2)],
    record_plain_scopes: [("first", "completed", 1), ("second", "completed", 1)],
    record_without_scopes: [("agent", "completed", 2)],
    record_two_sessions: [("agent", "completed", 1), ("agent", "completed", 2)],
    record_calls_around_agent: [("a", "completed", 1), ("job", "completed", 2)],
    record_call_after_agent_ends: [("a", "completed", 2)],
    record_resumed_subagent: [("a", "completed", 1)],
}


class LatestRuns(relay.Subscriber):
    def __init__(self):
        super().__init__()
        self.runs = {}

    def on_run(self, run):
        self.runs[run.id] = run

    on_run_update = on_run


def summarize_runs(runs):
    return [(run.name, run.status, run.totals.prompt_tokens, run.totals.cost) for run in runs]


def summarize_trajectories(directory):
    for path in directory.glob("*.json"):
        trajectory = validate_trajectory(json.loads(path.read_text()))
        status = trajectory.get("extra", {}).get("invocation", {}).get("status", "completed")
        totals = trajectory["final_metrics"]
        name = trajectory["agent"]["name"]
        yield name, status, totals["total_prompt_tokens"], totals["total_cost_usd"]


def summarize_page(path):
    data = json.loads(re.search(r'application/json"[^>]*>(.*?)</script>', path.read_text())[1])
    return [(run["name"], run["status"], run["tokens"][0], run["cost"]) for run in data["runs"]]


@pytest.fixture(scope="module")
def nats_url(tmp_path_factory):
    with NatsServer(tmp_path_factory.mktemp("nats")) as server:
        yield server.url


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.nats
def test_every_consumer_agrees(scenario, run_cli, tmp_path, otlp_receiver, nats_url):
    with (
        relay.JsonlSink(tmp_path / "log.jsonl"),
        relay.AtifSink(tmp_path / "live"),
        relay.OtlpSink(otlp_receiver.url),
        relay.NatsSink(nats_url),
        relay.Console(console := io.StringIO()),
        LatestRuns() as latest,
    ):
        scenario()
    run_cli("convert", "log.jsonl", "-o", "converted/")
    run_cli("collect", nats_url, "-o", "fleet", "--drain")
    run_cli("view", "log.jsonl", "-o", "page.html")
    statistics = json.loads(run_cli("stats", "--json", "log.jsonl")[0])["runs"]
    summaries_by_consumer = {
        "on_run": summarize_runs(latest.runs.values()),
        "runs": summarize_runs(relay.runs(tmp_path / "log.jsonl")),
        "runs of trajectories": summarize_runs(relay.runs(tmp_path / "converted")),
        "runs of a collector": summarize_runs(relay.runs(tmp_path / "fleet")),
        "sink": summarize_trajectories(tmp_path / "live"),
        "convert": summarize_trajectories(tmp_path / "converted"),
        "collect": summarize_trajectories(tmp_path / "fleet/trajectories"),
        "view": summarize_page(tmp_path / "page.html"),
        "stats": [
            (row["name"], row["status"], row["prompt_tokens"], row["cost_usd"])
            for row in statistics
        ],
    }
    expected = [
        (name, status, 100 * n, round(COST_PER_CALL * n, 10))
        for name, status, n in SCENARIOS[scenario]
    ]
    assert {
        name: sorted(summaries) for name, summaries in summaries_by_consumer.items()
    } == dict.fromkeys(summaries_by_consumer, expected)

    tokens = {run.id.replace("-", ""): run.totals.prompt_tokens for run in latest.runs.values()}
    traces = collections.Counter()
    for span in otlp_receiver.spans:
        traces[span.trace_id.hex()] += get_attributes(span).get("gen_ai.usage.input_tokens", 0)
    assert +traces == tokens
    labels = re.findall(r"^\S+ (\w+) +✓ llm", console.getvalue(), re.MULTILINE)
    assert collections.Counter(labels) == {
        run_id[-6:]: count // 100 for run_id, count in tokens.items()
    }
