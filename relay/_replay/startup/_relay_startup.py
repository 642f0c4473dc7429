"""Connects a Python subprocess to the Relay process that started it, before its program runs.

The wheel installs this as a top-level module, which ``atof_relay.pth`` calls, so that a child may
ignore or replace PYTHONPATH. Any version of Python 3 must be able to import it. It is imported
before pytest, which would warn about that without the marker PYTEST_DONT_REWRITE.
"""

import os
import sys


def connect_to_parent() -> None:
    if "RELAY_PARENT" not in os.environ or sys.version_info < (3, 15):
        return
    from importlib.util import find_spec

    # Do not import an unrelated package named "relay", or a release without this module.
    spec = find_spec("relay")
    directory = os.path.dirname(spec.origin or "") if spec else ""
    if directory and os.path.isfile(os.path.join(directory, "_replay", "children.py")):
        try:
            from relay._replay.children import connect_to_parent
        except ImportError:
            return  # This interpreter lacks Relay's dependencies. It still has the base URLs.
        connect_to_parent()
