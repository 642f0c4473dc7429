"""Starts a coding agent for a shim of `relay._replay.agent_shims`."""

import sys

from relay._cli.command import exit_like_command, report_launch_error, supervise_command
from relay._replay.children import connect_to_parent


def main() -> int:
    connect_to_parent()  # It does nothing if the .pth file has called it.
    try:
        return exit_like_command(supervise_command(sys.argv[1:]))
    except OSError as error:
        return report_launch_error(sys.argv[1], error)
