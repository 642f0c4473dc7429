"""Subscribers that produce ATIF trajectories."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal, Self, Unpack, cast, overload

import attrs
import orjson

from relay._atof.constants import Json
from relay._atof.event import Batch
from relay._atof.text import encode_in_chunks
from relay._formats.atif.options import AtifFormat, AtifKeywords, AtifOptions
from relay._formats.atif.output import create_media_store
from relay._formats.atif.scored_file import ScoreTable
from relay._runs.assembler import BatchReader, RunAssembler
from relay._runs.combining import combine_runs
from relay._runs.run import Run, encode_v2_file
from relay._subscribers.atif_directory import AtifDirectory
from relay._subscribers.base import PartlyDelivered, Subscriber, SubscriberOptions
from relay._util.dicts import omit_keys, select_keys
from relay._util.files import write_atomically
from relay._util.threads import create_lock


class _ExporterOptions(AtifKeywords, SubscriberOptions):
    pass


class AtifExporter[ExportT = Json](Subscriber):
    """A subscriber that keeps events in memory, and exports them as one trajectory on demand.

    It takes the arguments of `relay.to_atif` except `events` and `redact`, and those of
    `Subscriber`. Memory grows until `clear` is called; for a long-lived process, use `AtifSink`.
    """

    _is_in_memory = True

    @overload
    def __init__(
        self: AtifExporter[Json],
        session_id: str | None = None,
        agent_name: str | None = None,
        agent_version: str | None = None,
        *,
        format: Literal["atif"] = "atif",
        **options: Unpack[_ExporterOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: AtifExporter[list[Json]],
        session_id: str | None = None,
        agent_name: str | None = None,
        agent_version: str | None = None,
        *,
        format: Literal["atif-v2"],
        **options: Unpack[_ExporterOptions],
    ) -> None: ...
    def __init__(
        self,
        session_id: str | None = None,
        agent_name: str | None = None,
        agent_version: str | None = None,
        *,
        format: AtifFormat = "atif",
        **options: Unpack[_ExporterOptions],
    ) -> None:
        all_options: Json = dict(options)
        super().__init__(**omit_keys(all_options, *AtifKeywords.__optional_keys__))
        self._options = AtifOptions(
            format=format,
            session_id=session_id,
            agent_name=agent_name,
            agent_version=agent_version,
            **select_keys(all_options, *AtifKeywords.__optional_keys__),
        )
        self.on_fork()

    def on_fork(self) -> None:
        """Start with no events in a forked child."""
        # The worker adds to the runs while the program may be converting them.
        self._lock = create_lock()
        self._reader, self._assembler = BatchReader(), RunAssembler()

    def on_batch(self, events: Batch) -> None:
        """Add the events to the runs that are kept in memory."""
        with self._lock:
            for record, micros in self._reader.read_batch(events):
                self._assembler.add_event(record, micros)
        if failures := self._reader.parse_errors:
            raise PartlyDelivered(len(failures), f"an event could not be read: {failures[0]!r}")

    def on_close(self) -> None:
        """Free the parser's cache. The runs are kept, so they can still be exported."""
        self._reader = BatchReader()

    def export(self) -> ExportT:
        """Wait for the events emitted so far, and return a new dict, or a list of v2.0 records.

        The events are kept, so the next export has them too. If some are still pending after the
        wait, the trajectory's `extra` has `incomplete`.
        """
        # Encoded and decoded, so that the caller cannot mutate the stored payloads.
        chunks = self._encode_runs(self._options)
        if self._options.is_v2:
            return cast("ExportT", list(map(orjson.loads, chunks)))
        return cast("ExportT", orjson.loads(b"".join(chunks)))

    def export_json(self) -> str:
        """Return the same trajectory as `export`, as indented JSON, or as JSON Lines for v2.0."""
        return b"".join(self._encode_runs(self._options)).decode()

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write the same trajectory as `export` to a file that only its owner can read.

        The file is replaced atomically. Inline images are saved in `media/` beside it, or for
        v2.0, any inline media over 1 MiB.
        """
        options = attrs.evolve(self._options, store_media=create_media_store(Path(path).parent))
        write_atomically(Path(path), self._encode_runs(options))

    def clear(self) -> None:
        """Wait for the events emitted so far, and then discard them."""
        self.flush()
        with self._lock:
            self._assembler = RunAssembler()

    def _encode_runs(self, options: AtifOptions) -> Iterator[bytes]:
        if not self.flush() and self.stats.pending:
            options = attrs.evolve(options, extra=(options.extra or {}) | {"incomplete": True})
        with self._lock:
            runs = [run for run in self._assembler.iter_unfinished_runs() if run.has_content]
            runs.sort(key=lambda run: run.start or 0)
            if options.is_v2:
                return encode_v2_file(runs, options)
            return encode_in_chunks(combine_runs(runs, options, self._assembler.annotations))


class AtifSink(Subscriber):
    """A subscriber that writes each run as an ATIF trajectory when it ends, and then frees it.

    A run in progress is saved too, marked incomplete, so that it survives a crash. A score for a
    run that is already in `directory`, from any process, is added to its file.

    Args:
        directory: Where to write the files, named `NAME-UUID.json`. It is created if it is missing.
        format: `"atif"` for v1.7, or `"atif-v2"` for v2.0, in files named `NAME-UUID.atif.jsonl`.
        agent_name: The agent's name, instead of the name of each run's outermost scope.
        agent_version: The agent's version, instead of that scope's `version` metadata.
        observations: `"agent"` puts a tool's result on the step that called it, and `"system"` on a
            system step after it.
        marks: Whether marks are included. Those with data become system steps.
        **options: The options of `Subscriber`.
    """

    #: Seconds that exit waits for one call, which may be converting a very long run.
    shutdown_timeout = 20.0

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        format: AtifFormat = "atif",
        agent_name: str | None = None,
        agent_version: str | None = None,
        observations: Literal["agent", "system"] = "agent",
        marks: bool = True,
        **options: Unpack[SubscriberOptions],
    ) -> None:
        super().__init__(**options)
        #: The directory that the trajectories are written to, as an absolute path.
        self.directory = Path(directory).absolute()
        self._options = AtifOptions(
            format=format,
            agent_name=agent_name,
            agent_version=agent_version,
            observations=observations,
            marks=marks,
            store_media=create_media_store(self.directory),
        )
        self._files = AtifDirectory(self.directory, self._options, self)

    def register(self) -> Self:
        """Create the directory and start receiving events. Raises `OSError` if that fails."""
        self.directory.mkdir(parents=True, exist_ok=True)
        if self._options.is_v2:
            # Resolve its lazy imports. On the worker thread, they could overlap a fork or the exit.
            list(encode_v2_file((), self._options))
        return super().register()

    def _get_destination(self) -> str:
        return f"{self.directory} {attrs.evolve(self._options, store_media=None)}"

    def on_run(self, run: Run) -> None:
        """Write the run's trajectory, replacing any that was saved while it was in progress."""
        self._write_run(run)

    def on_run_update(self, run: Run) -> None:
        """Rewrite the trajectory of a run that has changed."""
        self._write_run(run)

    def on_progress(self, run: Run) -> None:
        """Write the trajectory of a run in progress."""
        self._write_run(run)

    def _write_run(self, run: Run) -> None:
        self.retrying(self._files.write_run, run)

    def _deliver_late_scores(self, scores: ScoreTable, run_ids: Collection[str]) -> ScoreTable:
        remaining_scores = self._files.add_scores(scores, run_ids)
        is_overridden = type(self).on_run_update is not AtifSink.on_run_update
        if is_overridden and len(remaining_scores) < len(scores):
            self.warn("added a score to a file without on_run_update: its run is not in memory")
        return remaining_scores
