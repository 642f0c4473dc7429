"""Reads the logs of Claude Code, Codex and Cursor, and joins each session with its subagents.

Each of them writes a subagent to a file of its own, and the adapters read one file at a time.
"""

import contextlib
import io
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import attrs
import orjson
from atif import adapters

from relay._atof.constants import UUID_PATTERN, Json
from relay._atof.problems import Problem
from relay._atof.sources import CorruptInputError, Source, open_source
from relay._atof.timestamps import to_micros
from relay._formats.adapters.records import RecordReader, join_text
from relay._formats.atif.loader import get_source_directory
from relay._formats.detection import HEAD_BYTES, detect_format, read_format
from relay._util.dicts import ensure_dict

_UUID = re.compile(UUID_PATTERN)


@attrs.frozen
class AgentLog:
    source: Source
    format: str
    #: The id of the session, or of the subagent.
    id: str
    parent_id: str | None
    start_time: str


def group_logs(sources: Iterable[Source]) -> Iterator[list[AgentLog]]:
    """Yield the log of each session, by start time, followed by the logs of its subagents."""
    logs = {log.id: log for log in map(_read_header, sorted(sources, key=os.path.getsize))}
    candidates = dict.fromkeys(filter(None, map(_locate_subagent_logs, logs.values())))
    known_paths = {Path(log.source) for log in logs.values()}
    formats = {log.format for log in logs.values()}
    other_logs = [
        _read_header(path)
        for directory, pattern in candidates
        for path in directory.glob(pattern)
        if path not in known_paths and path.is_file() and read_format(path) in formats
    ]
    children: defaultdict[str | None, dict[str, AgentLog]] = defaultdict(dict)
    for log in sorted([*other_logs, *logs.values()], key=lambda log: log.start_time):
        children[log.parent_id][log.id] = log
    for root in sorted(logs.values(), key=lambda log: (log.parent_id in logs, log.start_time)):
        if root.id in logs:
            group = [root]
            for log in group:
                logs.pop(log.id, None)
                group += (child for child in children.pop(log.id, {}).values() if child != root)
            yield group


def _locate_subagent_logs(log: AgentLog) -> tuple[Path, str] | None:
    """Return a directory and a glob pattern for the files that may be subagents of `log`."""
    if not (directory := get_source_directory(log.source)):
        return None
    if log.format == "codex":
        return directory, "rollout-*.jsonl*"
    if log.format == "claude-code":
        return directory / log.id / "subagents", "**/agent-*.jsonl*"
    return directory / "subagents", "*.jsonl*"


def _read_header(source: Source) -> AgentLog:
    with open_source(source) as file:
        log_format, head = detect_format(file), b""
        with contextlib.suppress(CorruptInputError):  # `RecordReader` reports it.
            head = file.peek(HEAD_BYTES)

    def find_value(key: str) -> str | None:
        match = re.search(rb'"%b"\s*:\s*"([\w:.+-]+)"' % key.encode(), head)
        return match[1].decode() if match else None

    path = Path(source)
    stem = path.name.partition(".")[0]
    log_id, parent_id = (stem if _UUID.fullmatch(stem) else None), None
    if log_format == "codex":
        head = head.partition(b'"response_item"')[0]
        log_id = find_value("id") or find_value("thread_id")
        parent_id = find_value("parent_thread_id")
    elif log_format == "claude-code":
        session_id = find_value("sessionId")
        sidechain_match = re.search(rb'"isSidechain"\s*:\s*(\w+)', head)
        if sidechain_match and sidechain_match[1] == b"true":
            log_id = find_value("agentId") or stem.removeprefix("agent-")
            parent_id = session_id
        else:
            log_id = log_id or session_id
    elif path.parent.name == "subagents":
        parent_id = path.parent.parent.name
    elif "__subagent__" in stem:
        parent_id, _, log_id = stem.partition("__subagent__")
    start_time = find_value("timestamp") or ""
    return AgentLog(source, log_format, log_id or os.fspath(source), parent_id, start_time)


def read_session(logs: list[AgentLog], on_problem: Callable[[Problem], object]) -> list[Json]:
    """Return the consolidated records of a group that `group_logs` yielded."""
    records: list[Json] = []
    headers: dict[str, Json] = {}
    for log in logs:
        log_records = _convert_log(log, RecordReader(log.source, on_problem))
        if header := next(filter(lambda record: record["type"] == "trajectory", log_records), None):
            headers[log.id] = header
        records += (record for record in log_records if log is logs[0] or "trajectory_id" in record)
    for log in logs[1:]:
        if log.id in headers and log.parent_id in headers:
            _link_subagent(log.id, headers[log.id], headers[log.parent_id], records)
    return records


def _convert_log(log: AgentLog, reader: RecordReader) -> list[Json]:
    content = b"".join(orjson.dumps(record) + b"\n" for _, record in reader.iter_objects())
    is_session = log.format == "claude-code" and not log.parent_id and _UUID.fullmatch(log.id)
    options = adapters.ConvertOptions(
        # A resumed session's file may begin with records that have an earlier session's id.
        session_id=log.id if is_session else None,
        filename=reader.name if get_source_directory(log.source) else None,
    )
    # `adapters.iter_events` raises for a session that has no messages yet, which is common.
    events = adapters.get_adapter(log.format).iter_events(io.BytesIO(content), options=options)
    records = reader.consolidate_adapter_events(events)
    _set_request_times(record for record in records if record["type"] == "step")
    return records


def _set_request_times(step_records: Iterable[Json]) -> None:
    """Start each model call when its input was complete. A log has only its response's time."""
    for previous_record, record in itertools.pairwise(step_records):
        previous_step, step = previous_record["step"], record["step"]
        if (
            step["source"] == "agent"
            and previous_record["trajectory_id"] == record["trajectory_id"]
            and (previous_step["source"] == "user" or previous_step.get("actions"))
            and (end_time := previous_step.get("end_time"))
            and step.get("start_time")
        ):
            with contextlib.suppress(ValueError):
                step["start_time"] = min(end_time, step["start_time"], key=to_micros)


def _link_subagent(agent_id: str, header: Json, parent_header: Json, records: list[Json]) -> None:
    """Attach a subagent to the call that returned its id, or else that had its prompt."""
    trajectory_id, trajectory = header["trajectory_id"], header["trajectory"]
    steps = [record for record in records if record["type"] == "step"]
    prompts = [
        join_text(record["step"].get("content"))
        for record in steps
        if record["trajectory_id"] == trajectory_id and record["step"]["source"] == "user"
    ]
    calls = [
        (record, action, subagent)
        for record in steps
        if record["trajectory_id"] != trajectory_id
        for action in record["step"].get("actions") or ()
        if (subagent := ensure_dict(action.get("canonical")).get("subagent")) is not None
        and "trajectory_id" not in subagent
    ]
    matches = [call for call in calls if agent_id in join_text(call[1].get("output"))] or [
        call for call in calls if call[2].get("prompt") in prompts[:1]
    ]
    for key in ("ancestor_trajectory_ids", "trajectory_depth"):
        trajectory.pop(key, None)
    trajectory.update(parent_trajectory_id=parent_header["trajectory_id"], parent_reason="subagent")
    if matches:
        record, action, subagent = matches[0]
        subagent["trajectory_id"] = trajectory_id
        trajectory["parent_trajectory_id"] = record["trajectory_id"]
        trajectory["parent_step_id"] = record["step"]["step_id"]
        trajectory["parent_action_id"] = action["action_id"]
