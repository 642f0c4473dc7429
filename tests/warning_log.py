"""Collects the warnings that Relay's modules raise, in this process and in its subprocesses.

An "error" filter is not enough, because Relay catches exceptions to protect the recorded program.
"""

import contextlib
import os
import warnings
from pathlib import Path

import relay
from tests.startup import sitecustomize

MODULE_PATTERN = r"relay(\.|$)"
# A socket that an SDK leaks is attributed to whichever frame triggers the garbage collector.
LEAKED_SOCKET_PATTERN = r"unclosed <(socket\.socket|ssl\.SSLSocket)"


class WarningLog:
    def __init__(self, path):
        self._path = path
        path.touch()

    def get_environment(self):
        """Return the environment variables that make a Python subprocess write to this log."""
        search_path = [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")]
        filters = [
            f"always:::/{MODULE_PATTERN}/",
            f"ignore:/{LEAKED_SOCKET_PATTERN}/:ResourceWarning",
        ]
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            "PYTHONWARNINGS": ",".join(filters),
            "TEST_WARNING_LOG": str(self._path),
            "TEST_WARNING_SOURCE": f"{Path(relay.__file__).parent}{os.sep}",
        }

    @contextlib.contextmanager
    def record_current_process(self):
        """Record the warnings of every thread. `get_environment()` must be in `os.environ`."""
        with warnings.catch_warnings():
            warnings.filterwarnings("always", module=MODULE_PATTERN)
            warnings.filterwarnings("ignore", LEAKED_SOCKET_PATTERN, ResourceWarning)
            sitecustomize.install_warning_hook()
            yield

    def pop_messages(self):
        """Return the lines that were recorded since the last call."""
        messages = self._path.read_text("utf-8").splitlines()
        self._path.write_text("")
        return messages
