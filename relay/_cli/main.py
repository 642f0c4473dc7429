"""The entry point: parses arguments, and turns errors into one line and an exit status."""

import argparse
import importlib
import keyword
import os
import re
import sys
from collections.abc import Sequence
lazy import difflib

from relay._cli.options import build_parser
from relay._util.platform import prepare_command_io
lazy from relay._atof.problems import LogError
lazy from relay._cli.reporting import print_error, print_os_error
lazy from relay._util.extras import MissingExtraError

_EXIT_INVALID_INPUT = 1
_EXIT_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] == "help":
        arguments = [*arguments[1:2], "--help"]
    options = _parse_arguments(arguments)
    if options.command == "run":  # The program's own exceptions and exit status pass through.
        return _dispatch_command(options)
    prepare_command_io(getattr(options, "files", []))
    try:
        exit_status = _dispatch_command(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The pipe's reader has closed it. Redirect standard output, so that the interpreter's flush
        # at exit does not fail as well.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except (LogError, MissingExtraError) as error:
        print_error(str(error))
        return _EXIT_INVALID_INPUT
    except OSError as error:
        print_os_error(error)
        if "run" in options and re.fullmatch(r"[\da-f-]{6,36}", str(error.filename)):
            print_error(f"to select a run by its id, pass --run {error.filename}")
        return _EXIT_INVALID_INPUT
    return exit_status


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse `arguments`, and report an unknown one with the usage of its command."""
    options, unknown_arguments = build_parser().parse_known_args(arguments)
    if unknown_arguments:
        message = f"unrecognized arguments: {' '.join(unknown_arguments)}"
        option_names = re.findall(r"--[\w-]+", options.parser.format_help())
        unknown_name = unknown_arguments[0].partition("=")[0]
        for name in difflib.get_close_matches(unknown_name, option_names, n=1, cutoff=0.75):
            message += f"; maybe you meant {name}?"
        options.parser.error(message)
    return options


def _dispatch_command(options: argparse.Namespace) -> int:
    module_name = options.command + "_" * keyword.iskeyword(options.command)
    return importlib.import_module(f"relay._cli.{module_name}").main(options) or 0
