"""The counts and tag groups of ``relay stats``."""

import json

import pytest

import relay
from relay._cli.main import main


@pytest.fixture
def log_path(tmp_path):
    with relay.JsonlSink(path := tmp_path / "runs.jsonl"):
        for index, (arm, case) in enumerate([("a", "b, c"), ("a, b", "c"), ("a", 1), ("a", 1)]):
            with relay.tags(arm=arm, case=case), relay.agent("assistant", "question"):
                if index == 3:
                    relay.score("correct", True)
    return str(path)


def test_a_mean_score_has_its_run_count(log_path, capsys):
    main(["stats", log_path, "--by", "tag:arm"])
    assert "correct=1 (1/3)" in capsys.readouterr().out


@pytest.mark.parametrize("grouping", ["tag:arm,case", "tag:arm,tag:case"])
def test_several_tags_give_a_row_for_each_combination(log_path, capsys, grouping):
    main(["stats", log_path, "--by", grouping, "--json"])
    rows = json.loads(capsys.readouterr().out)[grouping]
    assert {row["name"]: (row["runs"], row["score_counts"]) for row in rows} == {
        "a, 'b, c'": (1, None),
        "'a, b', c": (1, None),
        "a, 1": (2, {"correct": 1}),
    }
