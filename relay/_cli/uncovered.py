"""Watches the programs that a script starts under ``relay run`` without ``--subprocesses``."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
lazy import shutil

import wrapt

from relay._bus.reporting import log_warning
from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._scopes.losses import report_loss
from relay._util.platform import IS_WINDOWS
lazy from relay._gateway.commands import find_agent, is_interpreter
lazy from relay._replay import subprocesses

_SYSTEM_DIRECTORIES = ("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/")
# The system utilities that send a request, or start another program.
_REQUEST_UTILITIES = ("curl", "wget", "docker", "nohup", "timeout", "xargs")
_QUERY_ARGUMENTS = ["--version"], ["--help"]
_ADVICE = "If any subprocess calls a model, use relay run --subprocesses"
_SHELL_TOKEN_PATTERN = r"""(?mx)
    \#.* | <<-?\s*['"]?(\w+) (?s:.*?) ^\t*\1$  # A comment, or a here-document.
    | [<>]+[ ]*[^\s;|]* | [\n;&|(`]  # A redirection, or a separator.
    | (?P<word> (?: [^\s;&|()`<>'"\\] | \\(?s:.) | '[^']*' | "(?:[^"\\]|\\(?s:.))*+" )++ )
"""
#: The coding agents that have had a warning. None stands for all other programs, which share one.
_warned_agents: set[str | None] = set()


def watch_programs() -> None:
    """Record a program that replaces this one, and report a subprocess that may call a model."""
    wrapt.register_post_import_hook(
        lambda module: _watch_function(getattr(module, "Popen", None), "_execute_child", 1),
        "subprocess",
    )
    _watch_function(os, "system", 0)
    if not IS_WINDOWS:
        _watch_function(os, "posix_spawn", 1)
        _watch_function(os, "posix_spawnp", 1)
        _cover_exec("execv")
        _cover_exec("execve")


def _watch_function(owner: object, name: str, command_index: int) -> None:
    def wrap_function(original: AnyFunction) -> AnyFunction:
        def start_program(*args: Any, **kwargs: Any) -> Any:
            if len(args) > command_index:
                _report_command(args[command_index])
            return original(*args, **kwargs)

        return start_program

    if hasattr(owner, name):
        patch_attribute(owner, name, wrap_function)


def _cover_exec(name: str) -> None:
    pid, original = os.getpid(), getattr(os, name)

    def execute_program(*args: Any, **kwargs: Any) -> Any:
        if os.getpid() == pid:
            return getattr(subprocesses, f"wrap_{name}")(original)(*args, **kwargs)
        _report_command(args[1] if len(args) > 1 else ())
        return original(*args, **kwargs)

    patch_attribute(os, name, lambda _: execute_program)


def _report_command(command: Any) -> None:
    """A coding agent is known to call models, so only it makes the run incomplete."""
    with contextlib.suppress(Exception):  # The program gets its own error for an invalid one.
        for arguments in _split_command(command):
            if arguments[1:] in _QUERY_ARGUMENTS:
                continue
            name = Path(arguments[0]).stem
            agent_name = name if name == "gemini" else find_agent(arguments)[0]
            if not (agent_name or _may_call_model(arguments[0])) or subprocesses.is_covering():
                continue
            reason = f"The subprocess {agent_name or name} is not recorded"
            if agent_name:
                report_loss(reason)
            if agent_name not in _warned_agents:
                _warned_agents.add(agent_name)
                log_warning(reason, f"{reason}. {_ADVICE}")


def _split_command(command: Any) -> Iterator[list[str]]:
    """Yield the arguments of `command`, or approximately those of each of its shell commands."""
    if isinstance(command, list | tuple):
        match list(map(os.fsdecode, command)):
            case [shell, "-c" | "-lc", script, *_] if shell.endswith("sh"):
                yield from _split_command(script)
            case [_, *_] as arguments:
                yield arguments
    else:
        tokens = (
            match["word"] for match in re.finditer(_SHELL_TOKEN_PATTERN, os.fsdecode(command))
        )
        for _, group in itertools.groupby(tokens, bool):
            if words := [word.strip("'\"") for word in group if word and "=" not in word]:
                yield words


def _may_call_model(program: str) -> bool:
    """Whether `program` is anything but a system utility such as ``git`` or ``uname``."""
    if is_interpreter(name := Path(program).stem) or name in _REQUEST_UTILITIES:
        return True
    # A relative path may be in the subprocess's own working directory.
    path = program if os.path.dirname(program) else shutil.which(program)
    return bool(path and not path.startswith(_SYSTEM_DIRECTORIES))
