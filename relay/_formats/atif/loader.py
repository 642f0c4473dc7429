"""Loads an ATIF v1 trajectory with the files that it references."""

import base64
import codecs
import contextlib
import io
import itertools
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
lazy from urllib.request import url2pathname

import attrs
import orjson

from relay._atof.constants import REDACTED, Json
from relay._atof.problems import LogError, Problem
from relay._atof.sources import CorruptInputError, Source, get_display_name, open_source
from relay._atof.text import parse_with_repair, to_text
from relay._formats.atif.documents import iter_part_lists, iter_results, walk_trajectories
from relay._providers.messages import Media
from relay._redaction.redactor import Redactor
from relay._spans.grouping import MAX_AGENT_DEPTH
from relay._util.dicts import ensure_dict
lazy from relay._formats.atif.parts import MediaStore
lazy from relay._formats.atif.repair import repair_trajectory

_CHUNK_BYTES = 1 << 20
_MAX_TRAJECTORY_BYTES = 2 << 30
_REFERENCE_PATTERN = re.compile(
    rb'"(?:trajectory_path|continued_trajectory_ref)"\s*:\s*("(?:[^"\\]|\\.)+")'
)


def read_bytes(name: str, file: io.BufferedReader) -> bytes:
    try:
        chunks: list[bytes] = []
        while chunk := file.read(_CHUNK_BYTES):
            chunks.append(chunk)
            if len(chunks) > _MAX_TRAJECTORY_BYTES // _CHUNK_BYTES:
                raise LogError(
                    f"{name}: larger than the limit of {_MAX_TRAJECTORY_BYTES >> 30} GiB"
                )
    except CorruptInputError as error:
        raise LogError(f"{name}: {error}") from None
    return b"".join(chunks).removeprefix(codecs.BOM_UTF8)


def parse_json(name: str, text: bytes) -> Any:
    try:
        return parse_with_repair(text)
    except orjson.JSONDecodeError as error:
        raise LogError(f"{name}:{error.lineno}: not valid JSON ({error.msg})") from None


@attrs.frozen
class StoredTrajectory:
    """A trajectory whose shape has been checked, with its referenced files embedded."""

    json: Json
    default_id: str
    #: The directory that its media paths are relative to. None if it was read from a pipe.
    directory: Path | None
    #: The base64 content of its media by path, if it was imported. Otherwise None.
    media_files: Mapping[str, str] | None = None
    #: Whether its file is in another format than ATIF v1.
    is_converted: bool = False

    def read_media_files(self) -> dict[str, str]:
        """Return the base64 content of each local media file, by its path in the trajectory."""
        paths = (source["path"] for source in _iter_media_sources(self.json))
        return {path: text for path in paths if (text := self.inline_media(Media(url=path)).base64)}

    def export_with_media(self, store_media: MediaStore | None) -> Json:
        """Return the trajectory, after copying its media files with `store_media`."""
        trajectory = self.json
        if store_media and any(_iter_media_sources(trajectory)):
            trajectory = orjson.loads(orjson.dumps(trajectory))
            for source in _iter_media_sources(trajectory):
                if (media := self.inline_media(Media(source["media_type"], source["path"]))).base64:
                    source["path"] = store_media(media)
        return dict(trajectory)

    def inline_media(self, media: Media) -> Media:
        """Return `media` with its content, if it is a file in the trajectory's own directory."""
        if media.url and self.media_files and media.url in self.media_files:
            return Media(media.media_type, base64=self.media_files[media.url])
        if self.directory and media.url and os.path.isfile(path := self.directory / media.url):
            if _describe_forbidden_media(path, self.directory):
                return media
            return Media(media.media_type, base64=base64.b64encode(path.read_bytes()).decode())
        return media


class TrajectoryLoader:
    def __init__(self, redactor: Redactor | None, on_problem: Callable[[Problem], object]) -> None:
        self._redactor = redactor
        self._on_problem = on_problem

    def load_trajectory(self, source: Source) -> StoredTrajectory:
        trajectory = self._read_file(source, (), None)
        name = get_display_name(source)
        # The id needs both the session and the path: Harbor names every file trajectory.json, and
        # subagents share their parent's session.
        default_id = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{trajectory.get('session_id')} {name}"))
        return StoredTrajectory(trajectory, default_id, get_source_directory(source))

    def _read_file(
        self, source: Source, referring_files: tuple[Path, ...], trajectory_id: str | None
    ) -> Json:
        """Return the file's trajectory. `trajectory_id` is for a format that may have several."""
        name = get_display_name(source)
        with open_source(source) as file:
            trajectory = parse_json(name, read_bytes(name, file))
        try:
            trajectory = repair_trajectory(trajectory)
        except ValueError as error:
            raise LogError(f"{name}: invalid trajectory: {error}") from None
        return self.complete_trajectory(trajectory, source, referring_files)

    def complete_trajectory(
        self, trajectory: Json, source: Source, referring_files: tuple[Path, ...]
    ) -> Json:
        """Return `trajectory` redacted, and with the files that it references embedded."""
        redacted = redact_trajectory(trajectory, self._redactor)
        files = (*referring_files, Path(source).resolve())
        self._follow_references(redacted, name := get_display_name(source), files)
        if not referring_files and (directory := get_source_directory(source)):
            self._report_forbidden_media(redacted, name, directory)
        return redacted

    def _report_forbidden_media(self, trajectory: Json, name: str, directory: Path) -> None:
        for path in dict.fromkeys(source["path"] for source in _iter_media_sources(trajectory)):
            if os.path.isfile(directory / path) and (
                reason := _describe_forbidden_media(directory / path, directory)
            ):
                message = f"the media file {path[:200]!r} was not read, because it {reason}"
                self._on_problem(Problem(name, "$", message, is_warning=True))

    def _follow_references(self, trajectory: Json, name: str, files: tuple[Path, ...]) -> None:
        """Embed the subagents that are in other files, and append the continuation's steps.

        `files` is the chain of references from the root file to this one.
        """
        for subagent in trajectory.get("subagent_trajectories") or ():
            self._follow_references(subagent, name, files)
        for result in iter_results(trajectory):
            for ref in result.get("subagent_trajectory_ref") or ():
                subagents = trajectory.get("subagent_trajectories") or []
                subagent_ids = [subagent.get("trajectory_id") for subagent in subagents]
                path = ref.get("trajectory_path")
                if not path or ref.get("trajectory_id") in subagent_ids:
                    continue
                if referenced := self._read_referenced(path, name, files, ref.get("trajectory_id")):
                    trajectory_id = referenced.get("trajectory_id") or path
                    ref["trajectory_id"] = referenced["trajectory_id"] = trajectory_id
                    del ref["trajectory_path"]
                    if trajectory_id not in subagent_ids:
                        trajectory["subagent_trajectories"] = [*subagents, referenced]
        path = trajectory.get("continued_trajectory_ref")
        if path and (referenced := self._read_referenced(path, name, files, None)):
            del trajectory["continued_trajectory_ref"]
            extra = {"context_management": {"type": "compaction", "boundary": "replace"}}
            boundary_step = {"step_id": 0, "source": "system", "message": "", "extra": extra}
            trajectory["steps"] += [boundary_step, *referenced["steps"]]
            for step_id, step in enumerate(trajectory["steps"], 1):
                step["step_id"] = step_id
            if subagents := referenced.get("subagent_trajectories"):
                earlier_subagents = trajectory.get("subagent_trajectories") or []
                trajectory["subagent_trajectories"] = earlier_subagents + subagents
            # Producers differ on which files the totals cover.
            trajectory.pop("final_metrics", None)

    def _read_referenced(
        self, path: str, name: str, files: tuple[Path, ...], trajectory_id: str | None
    ) -> Json | None:
        """Read the trajectory at the relative `path`, or report a problem and return None."""
        if not (target := find_local_file(files[-1].parent, path)):
            reason = "which is not a file on this machine"
        # A downloaded file must not be able to add an unrelated local file to an export.
        elif not is_beside_or_below(target, files[-1]):
            reason = "which is outside its directory and was not read"
        elif target.resolve() in files or len(files) > MAX_AGENT_DEPTH:
            reason = "which forms a reference cycle or exceeds the depth limit"
        else:
            referenced = self._read_file(target, files, trajectory_id)
            directory = Path(os.path.relpath(target.parent, files[-1].parent))
            for source in _iter_media_sources(referenced) if referenced else ():
                source["path"] = (directory / source["path"]).as_posix()
            return referenced
        self._on_problem(Problem(name, "$", f"the trajectory references {path[:200]!r}, {reason}"))
        return None


def redact_trajectory(trajectory: Json, redactor: Redactor | None) -> Json:
    redacted: Json = redactor.redact_value(trajectory) if redactor else trajectory
    if redacted is not trajectory:
        for document in walk_trajectories(redacted):
            _clear_row_checksums(document)
    return redacted


def _clear_row_checksums(trajectory: Json) -> None:
    """Clear each checksum that may cover redacted text, since it would confirm a guess at it."""
    is_redacted = REDACTED in to_text(trajectory["agent"].get("tool_definitions"))
    for step in trajectory["steps"]:
        content = [step.get(key) for key in ("message", "reasoning_content", "tool_calls")]
        is_redacted = is_redacted or REDACTED in to_text(content)
        if is_redacted and "row_checksum" in ensure_dict(step.get("extra")):
            step["extra"]["row_checksum"] = None
        is_redacted = is_redacted or REDACTED in to_text(step.get("observation"))


def iter_referenced_files(source: Source) -> Iterator[Path]:
    """Yield the files that a trajectory references. They belong to it, and are not runs."""
    with open_source(source) as file:
        text = read_bytes(get_display_name(source), file)
    for match in _REFERENCE_PATTERN.finditer(text):
        reference = parse_json(get_display_name(source), match[1])
        path = find_local_file(Path(source).parent, reference)
        if path and is_beside_or_below(path, source):
            yield path.resolve()


def is_beside_or_below(target: Source, source: Source) -> bool:
    """Whether `target` is in or below the directory of `source`, with symbolic links resolved."""
    return Path(target).resolve().is_relative_to(Path(source).resolve().parent)


def _describe_forbidden_media(path: Path, directory: Path) -> str | None:
    """Return the reason why a trajectory in `directory` may not embed the file `path`, if any."""
    path, directory = path.resolve(), directory.resolve()
    if not path.is_relative_to(directory):
        return "is outside the trajectory's directory"
    # A trajectory may have been saved beside `.env` or `.ssh`, and media is not redacted.
    is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
    return "is a hidden file or is in a hidden directory" if is_hidden else None


def is_remote(reference: str) -> bool:
    """Whether `reference` is a URI with another scheme than ``file``. ``C:`` is a Windows drive."""
    return bool(re.match(r"(?i)(?!file:)[a-z][a-z0-9+.-]+:", reference))


def find_local_file(directory: Path, reference: str) -> Path | None:
    """Return the regular file that a path or a ``file:`` URI names, relative to `directory`."""
    if "://" not in reference and os.path.isfile(directory / reference):
        return directory / reference
    with contextlib.suppress(ValueError, OSError):
        if not is_remote(reference):
            is_uri = reference.lower().startswith("file:")
            path = directory / url2pathname(reference, require_scheme=is_uri)
            return path if os.path.isfile(path) else None
    return None


def get_source_directory(source: Source) -> Path | None:
    """Return the directory of `source`, or None if it is the copy of a pipe."""
    return None if hasattr(source, "label") else Path(source).parent


def _iter_media_sources(trajectory: Json) -> Iterator[Json]:
    """Yield the media sources in a trajectory and its subagents that are local files."""
    for document in walk_trajectories(trajectory):
        for part in itertools.chain.from_iterable(iter_part_lists(document)):
            if (source := part.get("source")) and not re.search("^data:|://", source["path"]):
                yield source
