"""Pairs runs that have different rewards, as the preference rows of TRL.

TRL trains on every token of ``chosen`` and ``rejected``. After two runs diverge, their contexts
differ and contain tool results, so a row has only the two responses at which they diverge.
"""

import contextlib
import hashlib
import math
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import orjson

from relay._atof.constants import Json
from relay._atof.text import encode_json, to_text
from relay._formats.datasets.omissions import Omission
from relay._formats.datasets.trl import TrlExample, iter_trl_examples
lazy from relay._formats.run_view import RunView

_SCHEMA = """
    CREATE TABLE runs (id INTEGER PRIMARY KEY, group_name TEXT, reward REAL, payload BLOB);
    CREATE INDEX runs_by_group ON runs (group_name, reward DESC);
    -- The responses of the runs that are not paired yet.
    CREATE TABLE responses (
        run INTEGER, example_index INTEGER, message_index INTEGER,
        reward REAL, prompt_hash BLOB, response_hash BLOB,
        PRIMARY KEY (run, example_index, message_index)
    ) WITHOUT ROWID;
    CREATE INDEX responses_by_prompt ON responses (prompt_hash, reward, run, response_hash);
"""
_UNPAIRED_REASON = (
    "a pair needs another response to an identical prompt, system prompt included, "
    "in an unpaired run with another score"
)
_SELECT_REJECTED = """
    SELECT reward, run, example_index, message_index FROM responses
    WHERE prompt_hash = ? AND response_hash != ? AND reward < ? ORDER BY reward, run LIMIT 1
"""
_SELECT_OTHER_REWARD = """
    SELECT 1 FROM runs WHERE group_name = :name AND reward < :reward
    UNION ALL SELECT 1 FROM runs WHERE group_name = :name AND reward > :reward LIMIT 1
"""


class _Side(NamedTuple):
    prompt: list[Json]
    response: Json
    tools: str
    columns: Json


class AmbiguousRewardError(ValueError):
    """No reward was named, and the runs have several numeric scores."""


def iter_preference_rows(
    runs: Iterable[RunView], reward: str | None, group: str
) -> Iterator[Json | Omission]:
    """Yield a row for each pair, and an omission for each run that is in no pair.

    A `reward` of None selects the only numeric score. The runs are kept in a temporary database.
    """
    score_names: set[str] = set()
    with contextlib.closing(sqlite3.connect("")) as database:
        database.executescript(_SCHEMA)
        for run in runs:
            columns = run.run_columns
            scores = {
                name: value
                for name, value in columns["scores"].items()
                if reward in (None, name) and not isinstance(value, str) and math.isfinite(value)
            }
            score_names.update(scores)
            if len(score_names) > 1:
                names = ", ".join(map(repr, sorted(score_names)))
                raise AmbiguousRewardError(f"the runs have several numeric scores: {names}")
            if not scores:
                name = "" if reward is None else f" {reward!r}"
                yield Omission(f"the run has no numeric or boolean score{name}", "run")
            elif (tag := columns["tags"].get(group)) is None:
                yield Omission(f"the run has no tag {group!r}", "run")
            elif reason := _insert_run(database, run, to_text(tag), *scores.values()):
                yield Omission(reason, "run")
        yield from _iter_pairs(database, group)


def _insert_run(
    database: sqlite3.Connection, run: RunView, group_name: str, reward: float
) -> str | None:
    """Store `run` for pairing, or return the reason why it has no usable response."""
    examples: list[TrlExample] = []
    reason = None
    for example in iter_trl_examples(run):
        if isinstance(example, Omission):
            reason = reason or example.reason
        else:
            examples.append(example)
    responses = list(_hash_responses(examples, group_name))
    # A reward cannot be attributed to one of a run's several responses to the same prompt.
    hashes = {prompt_hash: response_hash for _, _, prompt_hash, response_hash in responses}
    ambiguous_hashes = {key for _, _, key, value in responses if hashes[key] != value}
    responses = [response for response in responses if response[2] not in ambiguous_hashes]
    if not responses:
        if ambiguous_hashes:
            return "the run has several different responses to each prompt"
        return reason or "the run has no model response"
    payload = encode_json([run.run_columns, [[*example] for example in examples]])
    run_key = database.execute(
        "INSERT INTO runs VALUES (NULL, ?, ?, ?)", (group_name, float(reward), payload)
    ).lastrowid
    database.executemany(
        "INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)",
        ((run_key, *response[:2], float(reward), *response[2:]) for response in responses),
    )
    return None


def _hash_responses(
    examples: list[TrlExample], group_name: str
) -> Iterator[tuple[int, int, bytes, bytes]]:
    """Yield each target's example index, message index, prompt hash and response hash."""
    for example_index, example in enumerate(examples):
        digest = hashlib.sha256(encode_json([group_name, example.tools]))
        target_indexes = set(example.target_indexes)
        for index, message in enumerate(example.messages):
            prompt_hash = digest.digest()
            digest.update(encode_json(message, sort_keys=True))
            if index in target_indexes:
                yield example_index, index, prompt_hash, digest.digest()


def _iter_pairs(database: sqlite3.Connection, group: str) -> Iterator[Json | Omission]:
    """Pair each run, best first, with the worst unpaired run that diverges at a response."""
    execute = database.execute
    for run_key, group_name, reward in execute(
        "SELECT id, group_name, reward FROM runs ORDER BY group_name, reward DESC, id"
    ):
        responses = execute(
            "SELECT example_index, message_index, prompt_hash, response_hash FROM responses"
            " WHERE run = ? ORDER BY example_index, message_index",
            (run_key,),
        ).fetchall()
        if not responses:
            continue  # The run is the rejected side of an earlier pair.
        execute("DELETE FROM responses WHERE run = ?", (run_key,))
        candidates = [
            (*match, *response[:2])
            for response in responses
            if (match := execute(_SELECT_REJECTED, (*response[2:], reward)).fetchone())
        ]
        if candidates:
            _, rejected_key, example_index, message_index, *chosen_indexes = min(candidates)
            execute("DELETE FROM responses WHERE run = ?", (rejected_key,))
            chosen = _load_side(database, run_key, *chosen_indexes)
            rejected = _load_side(database, rejected_key, example_index, message_index)
            yield _build_row(chosen, rejected)
        elif execute(_SELECT_OTHER_REWARD, {"name": group_name, "reward": reward}).fetchone():
            yield Omission(_UNPAIRED_REASON, "run")
        else:
            yield Omission(f"no run with the same tag {group!r} has another score", "run")


def _load_side(
    database: sqlite3.Connection, run_key: int, example_index: int, message_index: int
) -> _Side:
    (payload,) = database.execute("SELECT payload FROM runs WHERE id = ?", (run_key,)).fetchone()
    columns, examples = orjson.loads(payload)
    messages, tools, _ = examples[example_index]
    return _Side(messages[:message_index], messages[message_index], tools, columns)


def _build_row(chosen: _Side, rejected: _Side) -> Json:
    return {
        "prompt": chosen.prompt,
        "chosen": [chosen.response],
        "rejected": [rejected.response],
        "tools": chosen.tools,
        **chosen.columns,
        **{f"rejected_{name}": value for name, value in rejected.columns.items()},
    }
