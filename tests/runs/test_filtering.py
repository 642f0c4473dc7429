"""`RunFilter`, its textual forms, and the command-line options that build it."""

import json
import time

import attrs
import cattrs
import pytest

import relay
from relay._cli.main import main
from relay._runs.filtering import RunFilter, ScoreCondition, TagCondition, parse_time


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("filtering") / "log.jsonl"
    with relay.JsonlSink(path):
        with relay.tags(user="ann", groups=["a", "b"], attempt=2), relay.agent("planner"):
            relay.score("reward", 0.5)
            relay.score("passed", True)
            relay.score("grade", "good")
            with relay.agent("researcher"):
                relay.mark("note", "text")
        with pytest.raises(ValueError), relay.tags(user="bob"), relay.agent("writer"):
            relay.score("reward", 0)
            relay.score("grade", "1")
            raise ValueError("invalid draft")
    return path


@pytest.fixture(scope="module")
def runs(log_path):
    return list(relay.runs(log_path))


def select_names(runs, **criteria):
    return [run.name for run in runs if RunFilter(**criteria).matches(run)]


def test_the_default_filter_matches_every_run(runs):
    assert select_names(runs) == ["planner", "writer"]


def test_name_must_be_exact_and_id_may_be_a_prefix_or_suffix(runs):
    run_id = runs[1].id
    for query in ("writer", run_id, run_id[:-1], run_id[-12:]):
        assert "writer" in select_names(runs, name_or_id=query)
    assert select_names(runs, name_or_id=run_id) == ["writer"]
    for query in ("write", run_id[1:-1]):
        assert select_names(runs, name_or_id=query) == []


def test_a_subagent_name_matches_only_with_include_subagents(runs):
    run_filter = RunFilter(name_or_id="researcher")
    assert not run_filter.matches(runs[0])
    assert [run_filter.matches(run, include_subagents=True) for run in runs] == [True, False]


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("user=bob", ["writer"]),
        ("groups=b", ["planner"]),
        ("attempt=2", ["planner"]),
        ("user=an", []),
        ("missing=", []),
    ],
)
def test_tag_conditions_select_matching_runs(runs, text, expected_names):
    assert select_names(runs, tags=(TagCondition.from_text(text),)) == expected_names


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("reward>=0.5", ["planner"]),
        ("reward>0.5", []),
        ("reward<0.5", ["writer"]),
        (" reward <= 0.5 ", ["planner", "writer"]),
        ("reward==0", ["writer"]),
        ("reward!=good", ["planner", "writer"]),
        ("passed=True", ["planner"]),
        ("passed>=1", ["planner"]),
        ("passed!=false", ["planner"]),
        ("grade=good", ["planner"]),
        ("grade=1", ["writer"]),
        ("grade>0", []),
    ],
)
def test_score_conditions_select_matching_runs(runs, text, expected_names):
    assert select_names(runs, scores=(ScoreCondition.from_text(text),)) == expected_names


def test_since_is_inclusive_and_until_is_exclusive(runs):
    assert select_names(runs, since=runs[1].start) == ["writer"]
    assert select_names(runs, until=runs[1].start) == ["planner"]


def test_a_run_without_timestamps_satisfies_no_time_bound(runs):
    span = runs[0].spans[0].replace(start=None, end=None)
    untimed_runs = [attrs.evolve(runs[0], spans=(span,))]
    assert select_names(untimed_runs) == ["planner"]
    assert select_names(untimed_runs, since=0) == select_names(untimed_runs, until=1 << 62) == []


def test_every_criterion_must_match(runs):
    assert select_names(runs, status="error") == ["writer"]
    assert select_names(runs, status="error", tags=(TagCondition("user", "ann"),)) == []


def test_parse_time_accepts_iso_times_and_ages():
    assert parse_time("1970-01-02") == 86_400_000_000
    assert parse_time("1970-01-01T02:00:00.000001+01:00") == 3_600_000_001
    earliest = time.time()
    seconds = parse_time("1.5h") / 1e6 + 5400
    assert earliest - 0.001 <= seconds <= time.time() + 0.001


def test_a_filter_survives_a_json_round_trip():
    run_filter = RunFilter(
        name_or_id="planner",
        tags=(TagCondition.from_text("query=a=b"),),
        scores=(ScoreCondition.from_text("reward==1"),),
        since=1,
        status="error",
    )
    document = json.loads(json.dumps(attrs.asdict(run_filter)))
    assert document["tags"] == [{"key": "query", "value": "a=b"}]
    assert document["scores"] == [{"name": "reward", "operator": "=", "operand": "1"}]
    assert cattrs.structure(document, RunFilter) == run_filter


def test_an_unknown_operator_is_rejected():
    with pytest.raises(ValueError, match="operator must be one of"):
        ScoreCondition("reward", "~", "1")


@pytest.mark.parametrize(
    ("option", "text", "expected_message"),
    [
        ("--tag", "user", "expected KEY=VALUE, not 'user'"),
        ("--score", "reward", "expected a quoted comparison"),
        ("--score", "grade>good", "operator > requires a number, not 'good'"),
        ("--since", "yesterday", "expected an ISO 8601 time"),
        ("--until", "2x", "expected an ISO 8601 time"),
    ],
)
def test_an_invalid_option_value_is_a_usage_error(capsys, option, text, expected_message):
    with pytest.raises(SystemExit, match="2"):
        main(["show", "log.jsonl", option, text])
    assert f"argument {option}: {expected_message}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        ["--since", "2999-01-01", "--since", "2000-01-01"],
        ["--until", "2000-01-01", "--until", "2999-01-01"],
        ["--tag", "user=ann", "--tag", "user=bob"],
    ],
)
def test_every_repeated_option_applies(run_cli, log_path, options):
    assert "no run matches" in run_cli("show", log_path, *options, status=1)[1]


def test_help_imports_neither_attrs_nor_the_readers(run_program):
    _, stderr = run_program(
        """
        import contextlib, sys
        from relay._cli.main import main
        with contextlib.suppress(SystemExit):
            main(["show", "--help"])
        print(sorted({"attrs", "relay._runs", "relay._atof"} & set(sys.modules)), file=sys.stderr)
        """
    )
    assert stderr.strip() == "[]"
