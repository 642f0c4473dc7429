"""Loads the runs that a replay answers from."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence

import attrs

from relay._atof.constants import HOST, INTERCEPTED, PORT, QUERY_MARK
from relay._atof.problems import LogError
from relay._atof.schemas import RESPONSES
from relay._atof.sources import Source, get_display_name
from relay._http.isolation import normalize_address
from relay._inputs.paths import find_inputs, is_store_input
from relay._runs.files import RunReader
from relay._runs.run import Run
from relay._scopes.interception import Address
from relay._spans.span import Span, walk_spans
from relay._util.dicts import ensure_dict
lazy from relay._inputs.selection import RunSelector
lazy from relay._runs.trajectories import StoredRun

_NOT_LIVE = "replayed", "blocked"
# A larger log is read run by run, so that the calls of each run can share their history.
_MAX_SINGLE_PASS_BYTES = 64 << 20


def load_runs(sources: Sequence[Source | Run]) -> list[Run]:
    """Return the runs of `sources`. Raises `LogError` for a trajectory."""
    paths = [source for source in sources if not isinstance(source, Run)]
    inputs = find_inputs(paths) if paths else []
    has_store = any(map(is_store_input, inputs))
    log_warning, is_small = logging.getLogger("relay").warning, _are_small_logs(inputs)
    reader = RunReader(strict=False, on_problem=log_warning, redact=False, is_single_pass=is_small)
    if has_store:
        runs = list(RunSelector(reader, include_empty=True).select_runs(inputs))
    else:
        runs = list(reader.read_runs(inputs)) if inputs else []
    # A query outside any scope may be in a run that has no other content.
    logged_runs = [
        run
        for run in itertools.filterfalse(_is_trajectory, runs)
        if run.has_content or any(span.name == QUERY_MARK for span in run.walk())
    ]
    run_sources = [source for source in dict.fromkeys(sources) if isinstance(source, Run)]
    # A directory or a store may have trajectories beside its logs.
    checked_runs = [] if logged_runs and any(map(os.path.isdir, paths)) else runs
    for run in filter(_is_trajectory, checked_runs + run_sources):
        name = get_display_name(paths[0]) if len(paths) == 1 and run in runs else f"run {run.id}"
        raise LogError(
            f"{name}: an ATIF trajectory cannot be replayed, because it has no requests to match;"
            " pass the ATOF log, or extract the run from it with relay convert --to atof"
        )
    return (_exclude_replayed_calls(logged_runs) if has_store else logged_runs) + run_sources


def _is_trajectory(run: Run) -> bool:
    return type(run) is not Run and isinstance(run, StoredRun)  # The first test avoids an import.


def _are_small_logs(inputs: Sequence[Source]) -> bool:
    return (
        all(os.path.isfile(path) and not str(path).endswith((".gz", ".zst")) for path in inputs)
        and sum(map(os.path.getsize, inputs)) <= _MAX_SINGLE_PASS_BYTES
    )


def _exclude_replayed_calls(runs: list[Run]) -> list[Run]:
    """Return `runs` without the calls that are copies of others, which a replay wrote."""

    def iter_responses(run: Run) -> Iterator[Span]:
        calls = (span for span in run.walk() if span.category in ("llm", "embedder"))
        return (span for span in calls if span.metadata.get(INTERCEPTED) not in _NOT_LIVE)

    if not any(any(iter_responses(run)) for run in runs):
        return runs  # The originals are absent, so the copies are the only recording.
    original_runs = []
    for run in runs:
        if not any(span.metadata.get(INTERCEPTED) == "replayed" for span in run.walk()):
            original_runs.append(run)
        elif any(iter_responses(run)):
            copies: dict[Span, Span] = {}
            for span, _ in reversed(list(walk_spans(run.spans))):
                # The matcher skips a blocked call.
                is_replayed = span.metadata.get(INTERCEPTED) == "replayed"
                copies[span] = span.replace(
                    children=tuple(copies[child] for child in span.children),
                    metadata=span.metadata | ({INTERCEPTED: "blocked"} if is_replayed else {}),
                )
            original_runs.append(attrs.evolve(run, spans=tuple(map(copies.__getitem__, run.spans))))
    return original_runs


def find_recorded_addresses(recorded_runs: Iterable[Run]) -> set[Address]:
    """Return the host and the port of each model call in `recorded_runs`."""
    return {
        normalize_address(host, port if type(port := span.metadata.get(PORT)) is int else None)
        for run in recorded_runs
        for span, _ in walk_spans(run.spans)
        if type(host := span.metadata.get(HOST)) is str
    }


def has_only_http_responses(recorded_runs: Iterable[Run]) -> bool:
    """Whether `recorded_runs` have calls of the Responses API, and none used a WebSocket."""
    request_types = {
        ensure_dict(span.input).get("type") == "response.create"
        for run in recorded_runs
        for span, _ in walk_spans(run.spans)
        if span.schema == RESPONSES
    }
    return request_types == {False}
