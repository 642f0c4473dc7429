"""Converts ATIF v2 files, coding agents' logs and OTLP JSON to v1 trajectories."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import atif
import attrs

from relay._atof.constants import Json
from relay._atof.problems import LogError, Problem
from relay._atof.sources import Source
from relay._formats.adapters import v2_files
from relay._formats.adapters.records import RecordReader
from relay._formats.adapters.v2_subagents import iter_subagent_files, join_subagents
from relay._formats.atif.loader import (
    StoredTrajectory,
    TrajectoryLoader,
    get_source_directory,
    redact_trajectory,
)
from relay._formats.atif.repair import repair_trajectory
from relay._formats.atif.v2.reading import convert_from_v2
from relay._formats.detection import InputFormat, read_format
from relay._redaction.redactor import Redactor
lazy from relay._formats.adapters import agent_logs, otlp


@attrs.frozen
class ConvertingLoader:
    redactor: Redactor | None
    on_problem: Callable[[Problem], object]

    def load_trajectories(
        self, formats: Mapping[Source, InputFormat]
    ) -> Iterator[StoredTrajectory]:
        """Yield the trajectory of each run. A file that cannot be used is reported as a problem."""
        v2_readers, otlp_readers, log_sources = [], [], []
        for source, input_format in formats.items():
            reader = RecordReader(source, self._report_problem)
            if input_format == "atif-v2":
                v2_readers.append(reader)
            elif input_format == "otel":
                otlp_readers.append(reader)
            else:
                log_sources.append(source)
        yield from _V2Loader(self.redactor, self._report_problem).load_files(v2_readers)
        for logs in agent_logs.group_logs(log_sources) if log_sources else ():
            with _report_errors(reader := RecordReader(logs[0].source, self._report_problem)):
                records = agent_logs.read_session(logs, self._report_problem)
                yield from self._build_documents(reader, records)
        for reader, signals in otlp.iter_traces(otlp_readers) if otlp_readers else ():
            with _report_errors(reader):
                yield from self._build_documents(reader, otlp.read_trace(reader, signals))

    def _build_documents(
        self, reader: RecordReader, records: list[Json]
    ) -> Iterator[StoredTrajectory]:
        for trajectory in _convert_records(records):
            redacted = redact_trajectory(trajectory, self.redactor)
            yield _create_document(redacted, trajectory["trajectory_id"], reader.source)

    def _report_problem(self, problem: Problem) -> None:
        """Report `problem`, whose message may quote the file."""
        if self.redactor:
            problem = attrs.evolve(problem, message=self.redactor.redact_message(problem.message))
        self.on_problem(problem)


class _V2Loader(TrajectoryLoader):
    """Loads v2 files, with the v1 or v2 files that their subagents' ``uri`` fields name."""

    def __init__(self, redactor: Redactor | None, on_problem: Callable[[Problem], object]) -> None:
        super().__init__(redactor, on_problem)
        #: The file and the id of each trajectory that another one has embedded.
        self._embedded_keys: set[tuple[Path, str]] = set()

    def load_files(self, readers: list[RecordReader]) -> Iterator[StoredTrajectory]:
        referring_sources = [reader.source for reader in readers] if len(readers) > 1 else []
        referenced_paths = {
            path for item in referring_sources for path in iter_subagent_files(item)
        }
        # A parent must embed its subagent before that is considered as a run of its own.
        readers = sorted(readers, key=lambda item: Path(item.source).resolve() in referenced_paths)
        for reader, records in join_subagents(readers, _read_v2_groups):
            path = Path(reader.source).resolve()
            with _report_errors(reader):
                for trajectory in _convert_records(records):
                    if (path, run_id := trajectory["trajectory_id"]) not in self._embedded_keys:
                        completed = self.complete_trajectory(trajectory, reader.source, ())
                        yield _create_document(completed, run_id, reader.source)

    def _read_file(
        self, source: Source, referring_files: tuple[Path, ...], trajectory_id: str | None
    ) -> Json:
        if (input_format := read_format(source)) == "atif":
            return super()._read_file(source, referring_files, trajectory_id)
        if input_format == "atif-v2":
            groups = v2_files.iter_record_groups(RecordReader(source, self._on_problem))
            for trajectory in itertools.chain.from_iterable(map(_convert_records, groups)):
                if trajectory_id in (None, trajectory["trajectory_id"]):
                    self._embedded_keys.add((Path(source).resolve(), trajectory["trajectory_id"]))
                    return self.complete_trajectory(trajectory, source, referring_files)
            reason = f"has no trajectory {trajectory_id!r}"
        else:
            reason = "is not an ATIF file"
        message = f"the trajectory references {str(source)[-200:]!r}, which {reason}"
        self._on_problem(Problem(str(referring_files[-1]), "$", message))
        return {}


def _convert_records(records: list[Json]) -> Iterator[Json]:
    for trajectory in map(repair_trajectory, convert_from_v2(sorted(records, key=_get_sort_key))):
        if trajectory["steps"] or "ancestry" in trajectory.get("extra", ()):
            yield trajectory


def _create_document(trajectory: Json, run_id: str, source: Source) -> StoredTrajectory:
    return StoredTrajectory(trajectory, run_id, get_source_directory(source), is_converted=True)


def _read_v2_groups(reader: RecordReader) -> Iterator[list[Json]]:
    with _report_errors(reader):
        yield from v2_files.iter_record_groups(reader)


def _get_sort_key(record: Json) -> tuple[bool, bool]:
    """Order the root's header first, then the other headers, then the remaining records."""
    is_header = record["type"] == "trajectory"
    return not is_header, is_header and "parent_trajectory_id" in record["trajectory"]


@contextlib.contextmanager
def _report_errors(reader: RecordReader) -> Iterator[None]:
    """Report an error of a conversion as a problem, so that the other runs can still be read."""
    try:
        yield
    except LogError:
        raise
    # The adapters do not validate their input, so a field of the wrong type can raise any of these.
    except (
        atif.AtifError,
        ValueError,
        TypeError,
        AttributeError,
        LookupError,
        RecursionError,
    ) as error:
        reader.report_problem("$", f"cannot be converted: {type(error).__name__}: {error}")
