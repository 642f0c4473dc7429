"""The plugin by which the `atif` package, and so ``atif convert``, reads ATOF logs."""

import io
from collections.abc import Iterator
from pathlib import Path

from atif import AtifDecodeError, Finding, Severity
from atif.adapters import ConvertOptions, ConvertResult

from relay._atof.problems import LogError, Problem
lazy from relay._atof.sources import CorruptInputError, open_decompressed
lazy from relay._formats.atif.options import AtifOptions
lazy from relay._formats.detection import HEAD_BYTES, detect_format
lazy from relay._inputs.public import runs
lazy from relay._runs.run import encode_v2_file
lazy from relay._util.files import write_atomically


class AtofAdapter:
    """Imports a plain, gzip or zstd log, with credentials redacted."""

    format = "atof"
    label = "ATOF"
    description = "ATOF event logs, as Relay and NeMo Relay write them."
    emits_format = "atif@2.0"

    def detect(self, sample: bytes, *, filename: str | None = None) -> bool:
        try:
            file = open_decompressed(io.BufferedReader(io.BytesIO(sample), HEAD_BYTES))
            # `detect_format` also returns "atof" for a file that it does not recognize.
            return b'"atof_version"' in file.peek(HEAD_BYTES) and detect_format(file) == "atof"
        except CorruptInputError:
            return False

    def import_path(
        self, source: Path, destination: Path, *, options: ConvertOptions | None = None
    ) -> ConvertResult:
        options = options or ConvertOptions()
        atif_options = AtifOptions(
            format="atif-v2",
            session_id=options.session_id,
            agent_version=options.agent_version,
            model_name=options.model,
        )
        # `source` may be a temporary copy, so the messages omit its directory.
        findings: list[Finding] = []
        record_count = 0

        def report_problem(problem: Problem) -> None:
            message = f"{problem}; skipped".replace(str(source), source.name)
            findings.append(Finding("atof-invalid-line", Severity.WARNING, message))

        def iter_lines() -> Iterator[bytes]:
            nonlocal record_count
            for line in encode_v2_file(runs(source, on_problem=report_problem), atif_options):
                record_count += 1
                yield line

        try:
            write_atomically(destination, iter_lines())
        except LogError as error:
            raise AtifDecodeError(str(error).replace(str(source), source.name)) from error
        return ConvertResult(records_written=record_count, findings=tuple(findings))
