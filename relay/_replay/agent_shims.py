"""Shims on a child's PATH, for the coding agents whose configuration overrides the variables.

Relay cannot add arguments to a command that a shell or another language starts. A shim runs
`relay._cli.agent_launcher`, which starts the real agent as the subprocess of a Python child.
"""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from relay._util.platform import IS_WINDOWS

_AGENT_NAMES = ("claude", "codex")
_DIRECTORY_PREFIX = "relay-shim-"
_LAUNCHER_PROGRAM = (
    f"import sys; sys.path.append({str(Path(__file__).parents[2])!r});"
    " from relay._cli.agent_launcher import main; sys.exit(main())"
)


def build_launcher_command(arguments: list[str]) -> list[str]:
    return [sys.executable, "-P", "-c", _LAUNCHER_PROGRAM, *arguments]


def add_shims(environment: Mapping[str, str], directory: Path) -> dict[str, str]:
    """Return a PATH variable with a shim, in `directory`, for each agent that is installed."""
    search_path = remove_shims(environment.get("PATH", ""))
    names = [name for name in _AGENT_NAMES if shutil.which(name, path=search_path)]
    if IS_WINDOWS or not (names and sys.executable):
        return {}
    paths = [directory / f"{_DIRECTORY_PREFIX}{name}" / name for name in names]
    for path in paths:
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            command = shlex.join(build_launcher_command([path.name]))
            path.write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
            path.chmod(0o700)
    return {"PATH": os.pathsep.join([*(str(path.parent) for path in paths), search_path])}


def remove_shims(search_path: str, name: str = "") -> str:
    """Return `search_path` without the shim for the agent `name`, or by default without any."""
    return os.pathsep.join(
        directory
        for directory in search_path.split(os.pathsep)
        if not os.path.basename(directory).startswith(_DIRECTORY_PREFIX + name)
    )
