"""The ``relay import`` command."""

import argparse
import os

from relay._cli.common import create_reader
from relay._cli.reporting import print_error
from relay._inputs.importing import iter_new_lines
from relay._inputs.paths import find_inputs
from relay._runs.filtering import RunFilter
from relay._store.directory import StoreDirectory
from relay._util.plurals import format_quantity

_BATCH_BYTES = 1 << 20


def main(options: argparse.Namespace) -> None:
    inputs = find_inputs(options.files)
    for source in inputs:
        if source != "-":
            os.stat(source)  # A missing input must not create the store.
    event_count = erased_count = 0
    with (
        create_reader(options) as (reader, _),
        StoreDirectory(options.output, create=True) as store,
    ):
        previous_run_count = store.count_runs(RunFilter())
        with store.open_writer() as writer:
            batch = bytearray()
            for line in iter_new_lines(inputs, store, reader):
                batch += line
                event_count += 1
                if len(batch) >= _BATCH_BYTES:
                    erased_count += writer.write_lines(bytes(batch))
                    batch.clear()
            if event_count:
                erased_count += writer.write_lines(bytes(batch), sync=True)
        store.refresh()
        run_count = max(store.count_runs(RunFilter()) - previous_run_count, 0)
    if erased_count:
        print_error(f"skipped {erased_count:,} events of runs that were erased from this store")
        event_count -= erased_count
    events = format_quantity(event_count, "new event")
    print_error(f"added {format_quantity(run_count, 'run')} to {options.output} ({events})")
