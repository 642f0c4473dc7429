"""Validates ATIF with the `atif` package, and adds the checks that the package lacks.

Those are for credentials, references to files, and in v1 the totals and the ids of tool calls.
"""

import io
import itertools
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import atif
import atif.v2
import orjson
import pydantic
from atif.validation import ValidationContext, default_rules

from relay._atof.constants import Json
from relay._atof.problems import LogError, Problem
from relay._atof.sources import CorruptInputError
from relay._formats.atif import model
from relay._formats.atif.conformance import iter_embedded_ids
from relay._formats.atif.loader import find_local_file, is_remote, parse_json
from relay._formats.atif.serialization import structure_model
from relay._redaction.redactor import get_default_redactor
from relay._spans.grouping import MAX_AGENT_DEPTH
from relay._util.dicts import ensure_dict, ensure_list, list_dicts

_MAX_LINE_BYTES = 1 << 30
# A v2 file is streamed, and `read_bytes` has already limited the size of a v1 file.
_LIMITS = atif.ReadLimits(_MAX_LINE_BYTES, sys.maxsize, sys.maxsize)
_UNRESOLVED_ID = re.compile(r"trajectory_id '(.*)' not found in subagent_trajectories")
_SUMMED_METRICS = ("prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd")


def check_v1(name: str, text: bytes, directory: Path | None) -> Iterator[Problem]:
    """Yield the problems of a v1 file. Its references are not checked if `directory` is None."""
    document = parse_json(name, text)
    problems = list(_validate_v1(name, text, document, "$"))
    yield from problems
    if all(problem.is_warning for problem in problems):
        checker = _V1Checker(name, directory)
        checker.check_trajectory(document, "$")
        yield from checker.problems
    for path in _find_credentials(document):
        yield Problem(name, path, "contains a credential")


def _validate_v1(name: str, text: bytes, document: Json, path: str) -> Iterator[Problem]:
    for finding in atif.validate_bytes(text, format="v1_trajectory", limits=_LIMITS):
        message = finding.message.removeprefix(f"{finding.field_path}: ")
        # The package does not look for a referenced subagent below its depth limit.
        if (match := _UNRESOLVED_ID.search(message)) and match[1] in iter_embedded_ids(document):
            continue
        field_path = f"{path}.{finding.field_path}" if finding.field_path else path
        # The depth limit is the package's and not the format's, and Relay writes deeper nesting.
        is_too_deep = path == "$" and "subagent_trajectories nesting exceeds" in message
        yield Problem(name, field_path, message, is_too_deep or finding.severity != "ERROR")
        if is_too_deep:
            subagent = document
            for index in re.findall(r"\d+", field_path):
                subagent = subagent["subagent_trajectories"][int(index)]
            yield from _validate_v1(name, json.dumps(subagent).encode(), subagent, field_path)


def check_v2(name: str, file: io.BufferedReader, directory: Path | None) -> list[Problem]:
    """Return the problems of a v2 file, of events or of trajectories, in order of line."""
    problems: list[Problem] = []

    def iter_lines() -> Iterator[bytes]:
        for line_number in itertools.count(1):
            if not (line := file.readline(_MAX_LINE_BYTES + 3)):
                return
            problems.extend(check_credentials(name, line_number, line))
            yield line

    validator = atif.Validator([*default_rules(), _V2ReferenceRule(directory)])
    try:
        findings = validator.validate(iter_lines(), limits=_LIMITS)
    except (atif.AtifError, CorruptInputError) as error:
        raise LogError(f"{name}: {error}") from None
    problems += (
        Problem(name, finding.line or "$", finding.message, finding.severity == "WARNING")
        for finding in findings
        if finding.severity != "INFO"
    )
    return sorted(problems, key=lambda problem: problem.place if type(problem.place) is int else 0)


class _V1Checker:
    """Checks a trajectory that the `atif` package has accepted."""

    def __init__(self, name: str, directory: Path | None) -> None:
        self.problems: list[Problem] = []
        self._name = name
        self._directory = directory

    def check_trajectory(self, document: Json, path: str) -> Counter[str]:
        """Check one trajectory, and return the sums of its metrics, descendants included."""
        if path.count("subagent_trajectories") > MAX_AGENT_DEPTH + 1:
            self._report_problem(path, f"nested deeper than the limit of {MAX_AGENT_DEPTH}")
            return Counter()
        trajectory = structure_model(document, model.Trajectory)
        self._check_file(trajectory.continued_trajectory_ref, f"{path}.continued_trajectory_ref")
        self._check_steps(trajectory, path)
        own_sums = _sum_metrics(trajectory)
        overall_sums = own_sums.copy()
        for index, subagent in enumerate(trajectory.subagent_trajectories or ()):
            subagent_path = f"{path}.subagent_trajectories[{index}]"
            overall_sums.update(self.check_trajectory(subagent, subagent_path))
        totals, path = trajectory.final_metrics or model.FinalMetrics(), f"{path}.final_metrics"
        for metric in _SUMMED_METRICS:
            total = getattr(totals, f"total_{metric}")
            # Producers differ on whether subagents count, so either sum is accepted.
            if total is not None and not any(
                math.isclose(total, sums[metric], abs_tol=1e-6) for sums in (own_sums, overall_sums)
            ):
                message = f"is {total}, but the steps add up to {overall_sums[metric]:.10g}"
                self._report_problem(f"{path}.total_{metric}", message, is_warning=True)
        if totals.total_steps not in (None, len(trajectory.steps)):
            message = f"is {totals.total_steps}, but there are {len(trajectory.steps)} steps"
            self._report_problem(f"{path}.total_steps", message, is_warning=True)
        return overall_sums

    def _check_steps(self, trajectory: model.Trajectory, path: str) -> None:
        call_ids: set[str] = set()
        subagent_ids = {child["trajectory_id"] for child in trajectory.subagent_trajectories or ()}
        for step_index, step in enumerate(trajectory.steps):
            step_path = f"{path}.steps[{step_index}]"
            self._check_media(step.message, f"{step_path}.message")
            for index, call in enumerate(step.tool_calls or ()):
                if call.tool_call_id in call_ids:
                    call_path = f"{step_path}.tool_calls[{index}].tool_call_id"
                    message = f"{call.tool_call_id!r} is used twice"
                    self._report_problem(call_path, message, is_warning=True)
                call_ids.add(call.tool_call_id)
            for index, result in enumerate(step.results):
                result_path = f"{step_path}.observation.results[{index}]"
                self._check_media(result.content, f"{result_path}.content")
                call_id = (result.extra or {}).get("source_call_id")
                if type(call_id) is str and call_id not in call_ids:
                    message = f"no call {call_id!r} comes before this result"
                    self._report_problem(f"{result_path}.extra.source_call_id", message)
                for ref_index, ref in enumerate(result.subagent_trajectory_ref or ()):
                    if ref.trajectory_id not in subagent_ids:
                        ref_path = f"{result_path}.subagent_trajectory_ref[{ref_index}]"
                        self._check_file(ref.trajectory_path, f"{ref_path}.trajectory_path")

    def _check_media(self, content: model.Content | None, path: str) -> None:
        for index, part in enumerate(ensure_list(content)):
            if source := part.get("source"):
                self._check_file(source["path"], f"{path}[{index}].source.path")

    def _check_file(self, reference: str | None, path: str) -> None:
        if message := _describe_missing_file(reference, self._directory):
            self._report_problem(path, message)

    def _report_problem(self, path: str, message: str, *, is_warning: bool = False) -> None:
        self.problems.append(Problem(self._name, path, message, is_warning))


def _sum_metrics(trajectory: model.Trajectory) -> Counter[str]:
    """Return the sums over the agent's own model calls and embeddings, without its scorers'."""
    steps = (step for step in trajectory.steps if "scorer" not in (step.extra or ()))
    all_metrics = [step.metrics for step in steps if step.metrics]
    for embedding in list_dicts((trajectory.extra or {}).get("embeddings")):
        all_metrics.append(structure_model(ensure_dict(embedding.get("metrics")), model.Metrics))
    sums: Counter[str] = Counter()
    for metrics, name in itertools.product(all_metrics, _SUMMED_METRICS):
        if type(value := getattr(metrics, name)) in (int, float):
            sums[name] += value
    return sums


class _V2ReferenceRule:
    """An `atif` validation rule, which reports media, blobs and trajectories that are missing."""

    id = "missing-file"
    description = "A reference to a local file must name a file that exists."

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        # With the id of the trajectory that, if this file has it, makes the other file unnecessary.
        self._findings: list[tuple[atif.Finding, str | None]] = []

    def check_record(self, ctx: ValidationContext, line: int, record: object) -> list[atif.Finding]:
        for path, reference, trajectory_id in _iter_v2_references(record, ""):
            if message := _describe_missing_file(reference, self._directory):
                message = f"{path.removeprefix('.')}: {message}"
                finding = atif.Finding(self.id, atif.Severity.ERROR, message, line)
                self._findings.append((finding, trajectory_id))
        return []

    def finish(self, ctx: ValidationContext) -> list[atif.Finding]:
        present_ids = {*ctx.seen_trajectories, *ctx.event_trajectories}
        return [finding for finding, target_id in self._findings if target_id not in present_ids]


def _iter_v2_references(value: object, path: str) -> Iterator[tuple[str, object, str | None]]:
    """Yield the path and the value of each reference, and the id of the subagent that it is for."""
    if isinstance(value, atif.v2.BlobReference):
        yield f"{path}.uri", value.uri, None
    elif isinstance(value, atif.v2.CanonicalSubagent):
        yield f"{path}.uri", value.uri, value.trajectory_id
    elif isinstance(value, atif.v2.Trajectory):
        # `atif migrate` keeps a continuation that it did not follow in this extension.
        extension = ensure_dict((value.extensions or {}).get(atif.v2.V1_EXTENSION_NAMESPACE))
        yield f"{path}.extensions", extension.get("continued_trajectory_ref"), None
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _iter_v2_references(item, f"{path}[{index}]")
    elif isinstance(value, pydantic.BaseModel | dict):
        for key, item in (value if isinstance(value, dict) else vars(value)).items():
            # In a dict that is a payload, and not a map of models, there is no reference.
            is_container = isinstance(item, list | dict) and not isinstance(value, dict)
            if is_container or isinstance(item, pydantic.BaseModel):
                yield from _iter_v2_references(item, f"{path}.{key}")


def _describe_missing_file(reference: object, directory: Path | None) -> str | None:
    """Return an error message if `reference` is a path or a ``file:`` URI that names no file."""
    if directory is None or type(reference) is not str:
        return None
    if is_remote(reference) or find_local_file(directory, reference):
        return None
    return f"no such file: {reference[:200]!r}"


def check_credentials(name: str, line_number: int, line: bytes) -> Iterator[Problem]:
    try:
        paths = _find_credentials(orjson.loads(line))
    except orjson.JSONDecodeError:
        paths = _find_credentials(line.decode(errors="replace"))
    for path in paths:
        yield Problem(name, line_number, f"{path}: contains a credential".removeprefix("$."))


def _find_credentials(document: object) -> Iterator[str]:
    return _find_changed_paths(document, get_default_redactor().redact_value(document), "$")


def _find_changed_paths(original: object, redacted: object, json_path: str) -> Iterator[str]:
    if original == redacted:
        return
    if type(original) is dict and type(redacted) is dict and original.keys() == redacted.keys():
        for key in original:
            yield from _find_changed_paths(original[key], redacted[key], f"{json_path}.{key}")
    elif type(original) is list and type(redacted) is list:
        for index, pair in enumerate(zip(original, redacted, strict=True)):
            yield from _find_changed_paths(*pair, f"{json_path}[{index}]")
    else:
        yield json_path
