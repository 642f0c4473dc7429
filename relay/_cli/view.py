"""The ``relay view`` command."""

import argparse
import os
import sys
import tempfile
import webbrowser
from collections.abc import Iterable, Iterator
from pathlib import Path

from relay._atof.sources import get_display_name
from relay._cli.common import check_output_path, read_runs
from relay._cli.reporting import print_error
from relay._formats.html.page import render_page
from relay._runs.run import Run
from relay._runs.sessions import SessionHistories, group_sessions
from relay._util.files import write_atomically


def main(options: argparse.Namespace) -> None:
    check_output_path(options.output, options)
    list_indexes: dict[tuple[str, int | None], int] = {}

    def iter_selected_runs() -> Iterator[Run]:
        for index, run in enumerate(read_runs(options, include_empty=True)):
            list_indexes[run.id, run.start] = index
            yield run

    # A session's repeated steps are found in start order, whatever the order of the list.
    page = render_page(
        (run for _, session_runs in group_sessions(iter_selected_runs()) for run in session_runs),
        format_title(options.files),
        find_repeats=SessionHistories().add_run,
        get_list_index=lambda run: list_indexes[run.id, run.start],
    )
    write_or_open_page(page, options.output)


def format_title(paths: list[str]) -> str:
    return ", ".join(
        os.path.basename(os.path.normpath(get_display_name(path))) for path in paths[:3]
    )


def write_or_open_page(page: Iterable[bytes], output_path: str | None) -> None:
    """Write `page` to `output_path`, or open it in the browser if there is no path."""
    if output_path == "-":
        sys.stdout.buffer.writelines(page)
    elif output_path:
        write_atomically(Path(output_path), page)
    else:
        path = Path(tempfile.mkdtemp(prefix="relay-")) / "view.html"
        write_atomically(path, page)
        is_open = webbrowser.open(path.as_uri())
        print_error(f"opened {path}" if is_open else f"could not open a browser; wrote {path}")
