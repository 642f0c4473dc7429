"""``relay run -- COMMAND``: records any program through the gateway."""

import atexit
import contextlib
import itertools
import logging
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from relay._bus.shutdown.hooks import shut_down
from relay._cli.no_calls_warning import NoCallsWarning
from relay._cli.recording import Recording
from relay._cli.supervisor import exit_by_signal, run_process
from relay._gateway.commands import find_agent, is_interpreter
from relay._replay import children
from relay._replay.subprocesses import add_child
from relay._scopes.scope import Scope
from relay._util.errors import RelayError

_EXIT_NOT_EXECUTABLE = 126
_EXIT_NOT_FOUND = 127
_is_script_suffix = re.compile(r"\.(?:[cm]?[jt]sx?|py|sh|rb|php|pl|go|java|jar)").fullmatch


class CommandError(RelayError):
    """The error recorded for a command that failed. Never raised."""


def run_command(arguments: list[str], recording: Recording) -> int:
    """Run a command as one run, and return its exit status."""
    if recording.replay:
        recording.replay.miss_log.subprocess_hint = ""
    warning = NoCallsWarning(covers_subprocesses=True, is_command=True)
    warning.register()
    with Scope(_name_command(arguments), "agent") as scope:
        try:
            status = supervise_command(arguments)
        except OSError as error:
            warning.suppress()
            scope.end(error=error)
            return report_launch_error(arguments[0], error)
        failure = recording.report_failure()
        scope.end(error=failure or _create_error(arguments[0], status))
    return exit_like_command(status) or int(bool(failure))


def _name_command(arguments: list[str]) -> str:
    """Return the name of the coding agent or the script that `arguments` run, or the program's."""
    if agent_name := find_agent(arguments)[0]:
        return agent_name
    program = Path(arguments[0]).stem or arguments[0]
    if is_interpreter(program):
        for previous, argument in itertools.pairwise(arguments):
            if previous in ("-c", "-e", "-p", "--eval", "--print"):
                break
            if previous == "-m":
                return argument
            is_preload = previous in ("-r", "--require", "--import", "--loader")
            if _is_script_suffix(Path(argument).suffix) and not (is_preload or argument[0] == "-"):
                return Path(argument).stem
    return program


def supervise_command(arguments: list[str]) -> int:
    """Run a command through the gateway, and return its status or its negated signal number."""
    child = add_child()
    arguments = child.configure_arguments(arguments)
    with _defer_log_records():
        status = run_process(arguments, child.environment)
    children.table.stop_unused_gateway()
    return status


def report_launch_error(program: str, error: OSError) -> int:
    """Print why `program` did not start, and return the status that a shell would."""
    is_missing = isinstance(error, FileNotFoundError)
    reason = "no such file or command" if is_missing else error.strerror
    print(f"relay: {program}: {reason}", file=sys.stderr)
    return _EXIT_NOT_FOUND if is_missing else _EXIT_NOT_EXECUTABLE


def exit_like_command(status: int) -> int:
    """Terminate by the signal that killed the command, or else return its exit status."""
    if status < 0:
        shut_down()
        atexit._run_exitfuncs()
        exit_by_signal(-status)
        return 128 - status
    return status


def _create_error(program: str, status: int) -> BaseException | None:
    if status == -signal.SIGINT:
        return KeyboardInterrupt()
    if status < 0:
        return CommandError(f"{program} was killed by signal {-status}")
    return CommandError(f"{program} exited with status {status}") if status else None


@contextlib.contextmanager
def _defer_log_records() -> Iterator[None]:
    """Hold back Relay's warnings until the block ends, since the command owns the terminal."""
    logger = logging.getLogger("relay")
    records: list[logging.LogRecord] = []
    logger.addFilter(records.append)  # type: ignore[arg-type]
    try:
        yield
    finally:
        logger.removeFilter(records.append)  # type: ignore[arg-type]
        for record in records:
            logger.handle(record)
