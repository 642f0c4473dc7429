"""Helpers for the store's tests."""

import io
import json
from compression.zstd import ZstdError

import relay
from relay._atof.zstd import BlockReader
from relay._store.directory import StoreDirectory
from tests.support import make_response, record_llm_call, record_tool_call


def record_run(question, name="support", **tags):
    """Record a run with a model call and a tool call, and return its id."""
    with relay.tags(**tags), relay.agent(name) as agent:
        record_llm_call(question, make_response("Let me look.", model="gpt-4.1"))
        record_tool_call("lookup", {"query": question}, "found")
    return agent.uuid


def capture_lines(record):
    """Call ``record``, and return the lines of the events that it emits."""
    lines = []
    with relay.subscribe(lambda event: lines.append(json.dumps(event.to_dict()).encode() + b"\n")):
        record()
    return lines


def list_questions(directory):
    with StoreDirectory(directory) as store:
        return [summary.question for summary in store.list_summaries()]


def list_statuses(directory):
    with StoreDirectory(directory) as store:
        return [summary.status for summary in store.list_summaries()]


def list_segments(directory):
    return sorted(directory.glob("*.jsonl.zst"))


def read_all_bytes(directory):
    """Return the contents of every file in lower case, both raw and decompressed."""
    contents = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    for path in list_segments(directory):
        reader = BlockReader(io.BufferedReader(io.BytesIO(path.read_bytes())))
        try:
            while content := reader.read1(-1):
                contents.append(content)
        except EOFError, ZstdError:
            continue
    return b"".join(contents).lower()


def measure_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
