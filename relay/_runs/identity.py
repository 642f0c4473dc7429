"""Decides whether trajectories in different formats describe the same run."""

import contextlib
import hashlib
import re
import sqlite3
from collections.abc import Iterable, Iterator

from relay._atof.text import encode_json
from relay._runs.trajectories import StoredRun
from relay._spans.request_items import extract_text
from relay._util.dicts import ensure_dict

_UUID = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
# If a digest starts with ?1, so does the least one that is not less than ?1.
_SELECT_ORIGINALS = """SELECT column1, coalesce(
        (SELECT min(digest) FROM run WHERE id = column1 AND digest >= ?1), '')
    FROM (VALUES (?2), (?3)) WHERE EXISTS (SELECT 1 FROM run WHERE id = column1)"""


def exclude_copies(runs: Iterable[StoredRun]) -> Iterator[StoredRun]:
    """Yield `runs`, without each converted run that is the same as an earlier run."""
    # A temporary database keeps the memory use independent of the number of runs.
    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE run (id, digest, PRIMARY KEY (id, digest)) WITHOUT ROWID")
        for run in runs:
            run_id, digest = get_declared_id(run), hash_conversation(run)
            originals = database.execute(_SELECT_ORIGINALS, [digest, run_id, run.session_id])
            if not _is_copy(run, digest, originals.fetchall()):
                database.execute("INSERT OR IGNORE INTO run VALUES (?, ?)", [run_id, digest])
                yield run


def is_same_run(first: StoredRun, second: StoredRun) -> bool:
    """Whether `exclude_copies` would exclude one of the runs after the other."""
    first_digest, second_digest = hash_conversation(first), hash_conversation(second)
    return _is_copy(first, first_digest, [(get_declared_id(second), second_digest)]) or _is_copy(
        second, second_digest, [(get_declared_id(first), first_digest)]
    )


def _is_copy(run: StoredRun, digest: str, originals: Iterable[tuple[str, str]]) -> bool:
    """Whether `run` was converted from one of `originals`, each a declared id and a digest."""
    run_id, is_unique = get_declared_id(run), has_unique_id(run)
    # A copy may be a prefix, since a migration to v2 need not follow a reference to a continuation.
    return run.document.is_converted and any(
        (is_unique and original_id == run_id)
        or (original_id in (run_id, run.session_id) and original_digest.startswith(digest))
        for original_id, original_digest in originals
    )


def has_unique_id(run: StoredRun) -> bool:
    """Whether no other run has the id of `run`. Other producers' ids, such as "main", repeat."""
    is_uuid = run.document.is_converted and _UUID.search(run.id)
    return bool(is_uuid) or "ancestry" in ensure_dict(run.document.json.get("extra"))


def get_declared_id(run: StoredRun) -> str:
    """Return the id that the run has in ATIF v2, where the session's id replaces a missing one."""
    trajectory = run.document.json
    return trajectory.get("trajectory_id") or trajectory.get("session_id") or run.id


def hash_conversation(run: StoredRun) -> str:
    """Return each step's digest of what every conversion preserves: its text and its tools."""
    steps = (
        [step.source, extract_text(step.content), [call.name for call in step.calls]]
        for step in run.transcript.steps
        if step.source in ("user", "agent")
    )
    return "".join(hashlib.blake2b(encode_json(step), digest_size=6).hexdigest() for step in steps)
