"""`relay.runs` and `relay.read`."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timedelta

from relay._atof.problems import Problem
from relay._atof.reading import Log
from relay._atof.sources import Source
from relay._atof.text import to_text
from relay._inputs.paths import find_inputs, is_store_input, list_files
lazy from relay._formats.detection import is_log
lazy from relay._inputs.selection import RunSelector
lazy from relay._runs import filtering
lazy from relay._runs.files import RunReader
lazy from relay._runs.run import Run


def runs(
    *paths: Source,
    run: str | None = None,
    tag: Mapping[str, object] | str | Iterable[str] = (),
    score: str | Iterable[str] = (),
    status: str | None = None,
    failed: bool = False,
    since: datetime | timedelta | str | None = None,
    until: datetime | timedelta | str | None = None,
    grep: str | Iterable[str] = (),
    sort: str | None = None,
    limit: int | None = None,
    strict: bool = False,
    on_problem: Callable[[Problem], object] | None = None,
    redact: bool = True,
) -> Iterator[Run]:
    """Iterate over the runs in stores, ATOF logs, ATIF trajectories, or directories of them.

    ATIF v2, the logs of Claude Code, Codex and Cursor, and OTLP JSON are read as trajectories.
    The runs of the stores and logs come first, sorted by start time. Their events may be in any
    order and in any of the files, and only the runs in progress are held in memory. A run with no
    agent, call, marked data or error of its own is skipped. A run must match every selector, and an
    invalid selector raises `ValueError` or `TypeError` at once. The iteration raises `LogError` for
    input that cannot be used, and `OSError` for a file that cannot be opened.

    Args:
        *paths: Stores, files (plain, gzip or zstd), or directories to search. `"-"` is standard
            input. The default is the store `.relay`.
        run: The run's name or id, or the first or last six or more characters of its id.
        tag: The required tags, as a mapping or as `"KEY=VALUE"`.
        score: One or more comparisons, such as `"reward>=0.5"`.
        status: The required `Run.status`.
        failed: Whether to require the status `"error"`.
        since: The earliest start: a `datetime`, an ISO 8601 string, or an age such as `"2h"` or a
            `timedelta`. A string without an offset is in UTC.
        until: The exclusive upper bound of the start, in the same forms.
        grep: One or more texts that the run must contain, in any case.
        sort: `start`, `seconds`, `cost`, `tokens`, `failures` or `score:NAME`, which descend, or
            `name`, `status` or `tag:KEY`, which ascend. Append `:asc` or `:desc` to choose.
        limit: The maximum number of runs, applied after `sort`.
        strict: Whether a problem raises `LogError`. By default it is skipped and reported.
        on_problem: Called for each problem, such as a bad line, as in `relay.read`. By default, a
            warning goes to the `relay` logger.
        redact: Whether to remove any credentials that the files still contain.
    """
    if isinstance(tag, Mapping):
        tags = tuple(filtering.TagCondition(key, to_text(value)) for key, value in tag.items())
    else:
        tags = tuple(map(filtering.TagCondition.from_text, _parse_strings("tag", tag)))
    if limit is not None and not (type(limit) is int and limit >= 0):
        raise ValueError(f"limit must be a non-negative int or None, not {limit!r}")
    for name, value in (("run", run), ("status", status), ("sort", sort)):
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be str or None, not {type(value).__name__}")
    status = None if status is None else filtering.parse_status(status)
    if failed and status not in (None, "error"):
        raise ValueError(f"failed=True contradicts status={status!r}")
    run_filter = filtering.RunFilter(
        name_or_id=run or None,
        tags=tags,
        scores=tuple(map(filtering.ScoreCondition.from_text, _parse_strings("score", score))),
        since=_parse_time("since", since),
        until=_parse_time("until", until),
        status="error" if failed else status,
        text=tuple(filter(None, _parse_strings("grep", grep))),
        sort=None if sort is None else filtering.SortOrder.from_text(sort),
        limit=limit,
    )
    report_problem = on_problem or logging.getLogger("relay").warning
    reader = RunReader(strict, report_problem, redact)
    return RunSelector(reader, run_filter).select_runs(paths)


def _parse_strings(name: str, value: str | Iterable[str] | None) -> list[str]:
    if value is None:
        return []
    is_single = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
    items: list[object] = [value] if is_single else list(value)
    if len(strings := [item for item in items if isinstance(item, str)]) < len(items):
        raise TypeError(f"{name} must be a str or a list of str, not {value!r}")
    return strings


def _parse_time(name: str, value: datetime | timedelta | str | None) -> int | None:
    if isinstance(value, timedelta):
        value = datetime.now().astimezone() - value
    if isinstance(value, datetime):
        value = value.astimezone().isoformat()
    if not isinstance(value, str | None):
        raise TypeError(f"{name} must be datetime, timedelta or str, not {type(value).__name__}")
    return None if value is None else filtering.parse_time(value)


def read(
    *paths: Source,
    strict: bool = False,
    on_problem: Callable[[Problem], object] | None = None,
) -> Log:
    """Iterate over the events of ATOF logs, in file order, skipping duplicates.

    The files are opened and read lazily, so errors are raised during iteration: `OSError` for a
    file that cannot be opened, and `LogError` for one that is not ATOF or has an unknown major
    version, or if all the files are empty. Credentials are not redacted.

    Args:
        *paths: The logs, each plain, gzip or zstd, or stores. `"-"` is standard input. The
            default is the store `.relay`.
        strict: Whether an invalid line raises `LogError`. By default it is skipped and reported.
        on_problem: Called for each invalid line with an object that has `file`, `place` (the line
            number) and `message`. By default, a warning goes to the `relay` logger.
    """
    return Log(_LogFiles(paths), strict, on_problem or logging.getLogger("relay").warning)


class _LogFiles(Iterable[Source]):
    """The logs in `paths`. They are listed on first use, so that iteration raises the errors."""

    def __init__(self, paths: tuple[Source, ...]) -> None:
        self._paths = paths
        self._files: list[Source] | None = None

    def __iter__(self) -> Iterator[Source]:
        if self._files is None:
            self._files = [
                file
                for source in find_inputs(self._paths)
                if source in self._paths or is_store_input(source) or is_log(source)
                for file in list_files([source])
            ]
        return iter(self._files)
