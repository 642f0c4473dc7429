"""Selectors give the same runs on a log, on a store, and on both at once."""

import contextlib
import json
from datetime import timedelta

import pytest

import relay
from relay._runs.query import parse_query
from tests.support import make_response, record_llm_call, record_tool_call


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("selectors")
    with relay.JsonlSink(directory / "log.jsonl"), relay.Store(directory / ".relay"):
        with relay.agent("alpha", metadata={"user_id": "u1", "version": "1.10"}):
            record_llm_call("Where is my Refund?", make_response("Straße 5", model="gpt-4.1"))
            relay.score("correct", True, comment="charged twice")
        with contextlib.suppress(KeyError), relay.agent("beta", metadata={"user_id": "u2"}):
            record_llm_call("Hi", make_response("Hello", usage=(9000, 900), model="gpt-4.1"))
            relay.score("correct", False)
            raise KeyError("missing order")
        with relay.agent("gamma", metadata={"user_id": "u1"}), relay.agent("helper"):
            record_tool_call("search", {"query": 'say "100%"'}, "退款")
    return directory


@pytest.mark.parametrize("paths", [["log.jsonl"], [".relay"], ["log.jsonl", ".relay"], ["."]])
def test_keywords_select_the_same_runs_from_every_input(directory, paths):
    for keywords, expected_names in [
        ({}, "alpha beta gamma"),
        ({"run": "beta"}, "beta"),
        ({"tag": {"user_id": "u1"}}, "alpha gamma"),
        ({"tag": "user_id=u1", "score": "correct=true"}, "alpha"),
        ({"status": "completed"}, "alpha gamma"),
        ({"failed": True}, "beta"),
        ({"since": timedelta(hours=1), "limit": 2}, "alpha beta"),
        ({"until": "1h"}, ""),
        ({"grep": "my refund"}, "alpha"),
        ({"grep": "STRASSE"}, "alpha"),
        ({"grep": "harged twi"}, "alpha"),
        ({"grep": ["missing order", "hello"]}, "beta"),
        ({"grep": 'say "100%"'}, "gamma"),
        ({"grep": "退"}, "gamma"),
        ({"grep": "-7"}, ""),  # Every id contains this.
        ({"sort": "cost"}, "beta alpha gamma"),
        ({"sort": "tokens:asc"}, "alpha beta gamma"),
        ({"sort": "score:correct:asc", "limit": 1}, "beta"),
        ({"sort": "start", "limit": 2}, "gamma beta"),
        ({"limit": 0}, ""),
    ]:
        runs = relay.runs(*(directory / path for path in paths), **keywords)
        assert [run.name for run in runs] == expected_names.split(), keywords


@pytest.mark.parametrize(
    "arguments",
    [
        ["show", "--list", "--grep", "charged twice"],
        ["show", "--list", "--run", "helper"],
        ["show", "--grep", "refund"],
        ["show", "--category", "tool", "--limit", "1"],
        ["show", "--conversation", "--status", "failed"],
        ["stats", "--json", "--sort", "cost", "--limit", "2"],
        ["stats", "--csv", "--by", "tag:user_id", "--by", "tool"],
        ["convert", "--run", "alpha"],
        ["convert", "--to", "atof", "--tag", "user_id=u2"],
    ],
    ids=" ".join,
)
def test_commands_read_the_default_store_as_they_read_the_log(
    directory, call_cli, monkeypatch, arguments
):
    monkeypatch.chdir(directory)
    stdout, stderr = call_cli(*arguments)
    assert stdout
    assert (stdout, stderr) == call_cli(*arguments, "log.jsonl")


@pytest.mark.stress
def test_prices_override_the_costs_in_the_index(directory, run_cli, tmp_path):
    (tmp_path / "prices.json").write_text('{"gpt-4.1": {"input": 1000000, "output": 0}}')
    stdout, _ = run_cli("stats", directory / ".relay", "--json", "--prices", "prices.json")
    assert [row["cost_usd"] for row in json.loads(stdout)["runs"]] == [100, 9000, None]


def test_read_validate_and_diff_accept_a_store(directory, call_cli):
    store_path, log_path = directory / ".relay", directory / "log.jsonl"
    assert list(relay.read(store_path)) == list(relay.read(log_path))
    assert "invalid" not in call_cli("validate", store_path, "--strict")[0]
    assert call_cli("diff", store_path, log_path) == ("", "")


def test_a_missing_default_store_is_an_error_that_mentions_an_old_log(call_cli, tmp_path):
    assert "no store at" in call_cli("show", status=1)[1]
    (tmp_path / "run.jsonl").touch()
    with pytest.raises(relay.LogError, match=r"relay import run\.jsonl"):
        next(relay.runs())
    assert not (tmp_path / ".relay").exists()


@pytest.mark.parametrize(
    "keywords", [{"status": "ok"}, {"sort": "price"}, {"limit": -1}, {"tag": "x"}, {"grep": 1}]
)
def test_an_invalid_keyword_raises_at_once(keywords):
    with pytest.raises((ValueError, TypeError), match=r"expected|must be"):
        relay.runs(**keywords)


def test_queries_select_runs(directory):
    runs = list(relay.runs(directory / "log.jsonl"))
    for query, expected_names in {
        "": "alpha beta gamma",
        "status=error": "beta",
        "failed": "beta",
        "Status != Failed": "alpha gamma",
        "cost>$0.01": "beta",
        "tokens>1,000": "beta",
        "tokens<=2k seconds<1min": "alpha",
        "correct=True": "alpha",
        "correct<0.5": "beta",
        "user_id=u1 refund": "alpha",
        "version=1.1": "",
        'version="1.10"': "alpha",
        '"my refund"': "alpha",
        '"refund my"': "",
        runs[2].id[-8:]: "gamma",
    }.items():
        matches = filter(parse_query(query, {"correct", "user_id", "version"}).matches, runs)
        assert [run.name for run in matches] == expected_names.split(), query


@pytest.mark.parametrize("query", ["cost>", "cost>cheap", "status=eror", "cost=>1", "usr=u1"])
def test_an_invalid_query_names_the_term(query):
    with pytest.raises(ValueError, match=f"invalid filter term '{query}'"):
        parse_query(f"refund {query}", {"user_id"})


def test_a_run_with_a_live_writer_is_running_even_beside_a_log(directory, call_cli):
    with relay.Store(), relay.agent("live"):
        relay.flush()
        for paths in ([], [".relay", directory / "log.jsonl"]):
            stdout, _ = call_cli("show", *paths, "--status", "running")
            assert "agent live" in stdout
            assert "unfinished" not in stdout
