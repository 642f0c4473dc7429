"""``relay run``"""

import argparse
import atexit
import builtins
import importlib.util
import os
import re
import runpy
import sys
import types
from pathlib import Path
lazy import shutil

import relay
from relay._cli.no_calls_warning import NoCallsWarning
from relay._cli.recording import Recording
from relay._cli.shadowing import set_script_directory
from relay._cli.uncovered import watch_programs
from relay._replay import successor
from relay._scopes.blocks import add_scope_finder
from relay._scopes.parents import ProgramScope
lazy from relay._cli.command import report_launch_error, run_command
lazy from relay._replay.subprocesses import cover_subprocesses

_OTHER_SCRIPT_SUFFIXES = (".js", ".mjs", ".cjs", ".ts", ".mts", ".sh", ".rb")


def main(options: argparse.Namespace) -> int:
    is_module = options.module is not None
    arguments = [*(options.module or ()), *options.script]
    if has_separator := arguments[:1] == ["--"]:
        del arguments[0]
    if not arguments:
        options.parser.error("expected a script path, -m and a module name, or -- and a command")
    target = arguments[0]
    is_command = not is_module and _is_command(target, has_separator=has_separator)
    if is_command and not (shutil.which(target) or os.path.exists(target)):
        return report_launch_error(target, FileNotFoundError())  # Before a run is stored.
    try:
        if not (is_command or is_module) and Path(target).suffix in _OTHER_SCRIPT_SUFFIXES:
            raise ValueError(
                f"{target} is not a Python script: use `relay run -- INTERPRETER {target}`"
            )
        if not is_command:
            sys.argv = arguments
            set_script_directory(os.getcwd() if is_module else str(Path(target).resolve().parent))
            _check_target(target, is_module=is_module)
        recording = Recording(options, is_command=is_command)
    except (OSError, ValueError, re.error) as error:
        print(f"relay: {error}", file=sys.stderr)
        return 1
    atexit.register(recording.report_destination)
    relay.instrument()
    if is_command:
        if os.path.isfile(target) and not shutil.which(target):
            arguments[0] = os.path.join(os.curdir, target)
        return run_command(arguments, recording)
    covers_subprocesses = bool(options.subprocesses or recording.replay or recording.budget)
    if covers_subprocesses:
        cover_subprocesses()
    else:
        watch_programs()
    warning = NoCallsWarning(covers_subprocesses=covers_subprocesses).register()

    # The root scope holds the calls made outside any agent. It is not an agent itself, so that each
    # of the program's agents is a separate run.
    root_scope = ProgramScope(target if is_module else Path(target).stem, "function").start()
    # Threads do not inherit a context, and they may keep running after the main module returns.
    add_scope_finder(lambda: root_scope)
    atexit.register(lambda: root_scope.end(error=warning.program_error))
    # After an exec, the program continues with the gateway of a successor.
    successor.transferred_scope_ids.add(root_scope.uuid)
    successor.exit_handlers.append(lambda: root_scope.end(error=recording.report_failure()))
    try:
        _execute_target(target, is_module=is_module)
    except BaseException as error:
        warning.program_error = error
        if not recording.report_failure(error):
            _hide_relay_frames()
            raise
        return 1
    return int(bool(recording.report_failure()))


def _is_command(target: str, *, has_separator: bool) -> bool:
    """Whether `target` is a program to execute, and not a script for this interpreter."""
    suffix = Path(target).suffix.lower()
    if suffix in (".py", ".pyw"):
        return False
    if suffix in (".bat", ".cmd") or not os.path.isfile(target):
        return True
    if has_separator and shutil.which(target):
        return True  # An executable script keeps its own interpreter.
    try:
        with open(target, "rb") as file:
            first_line = file.readline(256)
    except OSError:
        return True
    if first_line.startswith(b"#!"):
        return not re.search(rb"python|\buv\b", first_line)
    return b"\0" in first_line


def _check_target(target: str, *, is_module: bool) -> None:
    if is_module and not importlib.util.find_spec(target.partition(".")[0]):
        raise ValueError(f"no module is named {target!r}")
    if not is_module and not os.path.isfile(target):
        raise ValueError(f"{target}: no such file")


def _execute_target(target: str, *, is_module: bool) -> None:
    # runpy's public functions restore the previous __main__ when the module returns, although its
    # threads and exit handlers still need it, for example for pickling.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.modules["__mp_main__"] = module  # A spawned child pickles the program's classes under this.
    vars(module)["__builtins__"] = builtins
    if is_module:
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    else:
        module.__file__ = path = os.path.abspath(target)
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))


def _hide_relay_frames() -> None:
    """Make the traceback of an uncaught error begin in the program, as without Relay."""
    original_hook = sys.excepthook

    def print_program_traceback(
        error_type: type[BaseException], error: BaseException, traceback: types.TracebackType | None
    ) -> None:
        program_traceback = traceback
        while traceback:
            if traceback.tb_frame.f_globals.get("__name__") in ("runpy", __name__):
                program_traceback = traceback.tb_next
            traceback = traceback.tb_next
        original_hook(error_type, error.with_traceback(program_traceback), program_traceback)

    sys.excepthook = print_program_traceback
