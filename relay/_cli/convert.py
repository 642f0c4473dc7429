"""The ``relay convert`` command."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
lazy from compression.zstd import ZstdCompressor

from relay._atof.constants import Json
from relay._atof.text import encode_in_chunks, encode_json
from relay._cli.common import check_output_path, read_runs, select_items
from relay._cli.reporting import print_error
from relay._formats.atif.options import AtifOptions
from relay._formats.datasets.json_lines import encode_json_lines, encode_unaltered_lines
from relay._formats.datasets.omissions import Omission, format_omission
from relay._inputs.selection import RunSelector
from relay._runs.annotations import RunAnnotations
from relay._runs.run import encode_v2_file
from relay._util.files import write_atomically
from relay._util.plurals import format_quantity
lazy from relay._formats.atif.output import create_media_store
lazy from relay._formats.datasets.preference import AmbiguousRewardError, iter_preference_rows
lazy from relay._formats.datasets.tables import encode_csv, encode_parquet
lazy from relay._runs.combining import combine_runs_on_disk
lazy from relay._runs.output import write_run


def main(options: argparse.Namespace) -> None:
    output_path: str = "" if options.output in (None, "-") else options.output
    check_output_path(output_path, options)
    if options.to is None and output_path.lower().endswith((".jsonl", ".jsonl.zst", ".ndjson")):
        options.parser.error(
            f"the default format, atif, is not JSON Lines; for {output_path}, pass --to,"
            " such as --to chat for a data set or --to atof for a log"
        )
    options.to = options.to or "atif"
    if options.to != "preference" and (options.reward or options.group):
        options.parser.error("--reward and --group require --to preference")
    is_table_path = output_path.lower().endswith((".csv", ".parquet"))
    if options.to == "table" and output_path and not is_table_path:
        options.parser.error("with --to table, --output must end in .csv or .parquet")
    if options.to != "table" and is_table_path:
        options.parser.error(f"--to {options.to} writes JSON; for {output_path}, pass --to table")
    if options.to in ("atif", "atif-v2"):
        _write_trajectories(options, output_path)
    elif options.to == "atof":
        _write_events(options, output_path)
    else:
        _write_rows(options, output_path)


def _write_events(options: argparse.Namespace, output_path: str) -> None:
    if output_path.endswith(("/", os.sep, ".gz")) or os.path.isdir(output_path):
        options.parser.error("with --to atof, --output must be a plain or a .zst file")
    run_count = 0

    def select_lines(selector: RunSelector, paths: list[str]) -> Iterator[bytes]:
        nonlocal run_count
        yield from selector.select_lines(paths)
        run_count = selector.extracted_run_count

    lines = select_items(select_lines, options, include_empty=not any(options.grep))
    _write_output(output_path, _compress_chunks(lines) if output_path.endswith(".zst") else lines)
    if output_path:
        print_error(f"wrote {format_quantity(run_count, 'run')} to {output_path}")


def _write_output(output_path: str, chunks: Iterable[bytes]) -> None:
    """Write `chunks` to `output_path`, or to standard output if it is empty."""
    if output_path:
        write_atomically(Path(output_path), chunks)
    else:
        sys.stdout.buffer.writelines(chunks)


def _compress_chunks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    compressor = ZstdCompressor()
    yield from map(compressor.compress, chunks)
    yield compressor.flush()


def _export_rows(options: argparse.Namespace) -> Iterator[Json | Omission]:
    if options.to != "preference":
        for run in read_runs(options):
            yield from run.export_rows(options.to)
        return
    try:
        yield from iter_preference_rows(read_runs(options), options.reward, options.group or "case")
    except AmbiguousRewardError as error:
        options.parser.error(f"{error}; choose one with --reward")


def _write_rows(options: argparse.Namespace, output_path: str) -> None:
    omission_counts = Counter[Omission]()
    row_count = 0

    def count_rows[T](items: Iterator[T | Omission]) -> Iterator[T]:
        nonlocal row_count
        for item in items:
            if isinstance(item, Omission):
                omission_counts[item] += 1
            else:
                row_count += 1
                yield item

    items = _export_rows(options)
    if options.to == "table":
        encode_table = encode_parquet if output_path.lower().endswith(".parquet") else encode_csv
        chunks = encode_table(count_rows(items))
    elif options.to == "tokens":
        chunks = (encode_json(row) + b"\n" for row in count_rows(items))
    elif options.to == "chat":
        chunks = count_rows(encode_unaltered_lines(items))
    else:
        chunks = count_rows(encode_json_lines(items))
    _write_output(output_path, chunks)
    for omission, count in omission_counts.most_common():
        print_error(format_omission(omission, count))
    if output_path or omission_counts or not row_count:
        print_error(f"wrote {format_quantity(row_count, 'row')}")


def _write_trajectories(options: argparse.Namespace, output_path: str) -> None:
    path = Path(output_path)
    is_directory = bool(output_path) and (output_path.endswith(("/", os.sep)) or path.is_dir())
    output_directory = path if is_directory else path.parent
    if options.to == "atif-v2" and options.observations != "agent":
        options.parser.error("--observations does not apply to --to atif-v2")
    atif_options = AtifOptions(
        format=options.to,
        session_id=options.session_id,
        agent_name=options.agent_name,
        agent_version=options.agent_version,
        observations=options.observations,
        marks=not options.no_marks,
        raw_payloads=options.raw_payloads,
        store_media=create_media_store(output_directory) if output_path else None,
    )
    annotations = RunAnnotations()
    runs = read_runs(options, annotations)
    if is_directory:
        run_count = 0
        for run in runs:
            write_run(output_directory, run, atif_options)
            run_count += 1
        noun = "trajectory" if run_count == 1 else "trajectories"
        print_error(f"wrote {run_count:,} {noun} to {output_path}")
        return
    if atif_options.is_v2:
        _write_output(output_path, encode_v2_file(runs, atif_options))
        return
    with combine_runs_on_disk(runs, atif_options, annotations) as trajectory:
        _write_output(output_path, encode_in_chunks(trajectory))
