"""Identifies the format of an input file from its first bytes, without importing `atif`."""

import codecs
import io
import json
import re
from typing import Literal

from relay._atof.sources import CorruptInputError, Source, open_source

#: The names of the last four are those of the `atif` package's adapters.
type InputFormat = Literal["atof", "atif", "atif-v2", "claude-code", "codex", "cursor-cli", "otel"]

HEAD_BYTES = 1 << 18
_V2_RECORD_TYPES = "event", "session", "trajectory", "step"
_TRAJECTORY_KEY = rb'"(?:ATIF-v|step_id"|steps"|agent"\s*:\s*\{)'
# The adapters' own detection is too permissive for a directory: it reads chat rows as Codex logs.
# A quote inside a JSON string is escaped, so these patterns match only keys and whole values.
_SIGNATURES: dict[InputFormat, bytes] = {
    "atof": rb'"atof_version"',
    "atif": rb'"(?:ATIF-v1|step_id"|steps")',
    "atif-v2": rb'"document_type"\s*:\s*"(?:events|trajectories)"'
    rb'|"schema_version"\s*:\s*"ATIF-v2\.'
    rb'|"type"\s*:\s*"event"\s*,\s*"(?:session|trajectory)_id"',
    "claude-code": rb'"(?:parentUuid|parent_tool_use_id)"\s*:'
    rb'|"type"\s*:\s*"(?:queue-operation|file-history-snapshot)"',
    "codex": rb'"type"\s*:\s*"(?:session_meta|response_item|thread\.started)"',
    "cursor-cli": rb'"role"\s*:\s*"(?:user|assistant)"\s*,\s*"message"\s*:\s*\{'
    rb'|"cursor_session_meta"|"agent"\s*:\s*"cursor"',
    "otel": rb'"resource(?:Spans|Logs|_spans|_logs)"\s*:',
}


def detect_format(file: io.BufferedReader) -> InputFormat:
    """Return the format of `file`, consuming no bytes.

    An unrecognized file is ``"atof"``, because the log reader diagnoses it.
    """
    try:
        head = file.peek(HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    except CorruptInputError:
        return "atof"
    try:
        record, _ = json.JSONDecoder().raw_decode(head.decode("latin-1"))
    except ValueError, RecursionError:
        record = None
    if type(record) is dict:
        if "atof_version" in record:
            return "atof"
        if "steps" in record or str(record.get("schema_version")).startswith("ATIF-"):
            return "atif"
        kind = record.get("type")
        if kind in _V2_RECORD_TYPES and kind in record and "trajectory_id" in record:
            return "atif-v2"
        if record.keys() == {"role", "message"} and type(record["message"]) is dict:
            return "cursor-cli"
    # A file may quote another format, so the signature that occurs first decides.
    offsets = {
        input_format: match.start()
        for input_format, pattern in _SIGNATURES.items()
        if (match := re.search(pattern, head))
    }
    first_format: InputFormat = min(offsets, key=offsets.__getitem__) if offsets else "atof"
    if first_format not in ("atof", "atif"):
        return first_format
    return "atif" if record is None and _is_partial_trajectory(head) else "atof"


def _is_partial_trajectory(head: bytes) -> bool:
    """Whether `head`, which is not complete JSON, begins a document that is not an event."""
    first_line = head.partition(b"\n")[0]
    is_multiline = first_line.rstrip() == b"{"
    key_match = re.search(_TRAJECTORY_KEY, head if is_multiline else first_line)
    prefix = head[: key_match.start() if key_match else 2000]
    return (
        head.startswith(b"{")
        and bool(key_match or is_multiline)
        and (b'"atof_version"' not in prefix or b'"observed_events"' in prefix)
    )


def read_format(source: Source) -> InputFormat:
    with open_source(source) as file:
        return detect_format(file)


def is_log(source: Source) -> bool:
    return read_format(source) == "atof"
