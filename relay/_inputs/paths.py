"""Resolves the paths that a user gives to files and stores."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from relay._atof.problems import LogError
from relay._atof.sources import CorruptInputError, Source, open_source
from relay._formats.detection import HEAD_BYTES, detect_format
from relay._store.layout import check_store, is_store, list_segments

DEFAULT_STORE = ".relay"
# The readers accept more than these, but only from a file that was named explicitly.
_SIGNATURES = {
    "atof": rb'"atof_version"',
    "atif": rb'"schema_version"\s*:\s*"ATIF-v|(?s:\A(?=.*"step_id")(?=.*"(?:source|role)"\s*:))',
}


def find_inputs(paths: Iterable[Source]) -> list[Source]:
    """Return `paths` with each other directory replaced by the files and the stores under it.

    No paths means the default store. Raises `LogError` if that is missing, or for a directory that
    has no input.
    """
    inputs: list[Source] = []
    for path in list(paths) or [DEFAULT_STORE]:
        if path == DEFAULT_STORE and not os.path.exists(path):
            raise LogError(_describe_missing_store())
        if path == "-" or not os.path.isdir(path):
            inputs.append(path)
        elif found_inputs := list(_walk_directory(path)):
            inputs += found_inputs
        else:
            os.listdir(path)  # Raises if the directory is unreadable, which `os.walk` ignores.
            raise LogError(f"{os.fspath(path)}: no logs, trajectories or stores in this directory")
    return inputs


def is_store_input(source: Source) -> bool:
    return source != "-" and os.path.isdir(source) and is_store(source)


def list_files(inputs: Iterable[Source]) -> list[Source]:
    """Return `inputs` with each store replaced by its segments, which are ordinary logs."""
    files: list[Source] = []
    for source in inputs:
        if not is_store_input(source):
            files.append(source)
            continue
        check_store(directory := Path(source))
        files += (directory / name for name in list_segments(directory))
    return files


def _describe_missing_store() -> str:
    suggestion = "record with `relay run`, or pass the path of a log or a store"
    if os.path.isfile("run.jsonl"):
        suggestion = "pass run.jsonl to read that log, or add it with `relay import run.jsonl`"
    return f"there is no store at {os.path.abspath(DEFAULT_STORE)}; {suggestion}"


def _walk_directory(directory: Source) -> Iterator[str]:
    for parent_directory, subdirectories, names in os.walk(directory):
        if is_store(parent_directory):
            subdirectories.clear()
            yield parent_directory
            continue
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".") or is_store(os.path.join(parent_directory, name))
        )
        for name in sorted(names):
            is_candidate = ".json" in name.lower() or name.endswith(
                (".ndjson", ".log", ".gz", ".zst")
            )
            path = os.path.join(parent_directory, name)
            if is_candidate and not name.startswith(".") and _is_recognised(path):
                yield path


def _is_recognised(path: str) -> bool:
    """Whether a file looks like a log or a trajectory, and not like settings or other JSON."""
    if not os.path.isfile(path):
        return False
    with open_source(path) as file:
        if not (signature := _SIGNATURES.get(detect_format(file))):
            return True
        try:
            head = file.read(HEAD_BYTES)
        except CorruptInputError:
            return True  # The reader reports the error.
    return bool(re.search(signature, head))
