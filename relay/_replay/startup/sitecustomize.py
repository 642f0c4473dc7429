"""Runs `_relay_startup` in a child that does not have Relay from a wheel.

A parent puts this directory on PYTHONPATH. Any version of Python 3 must be able to run this file.
"""

import os
import sys

try:
    from _relay_startup import connect_to_parent
except ImportError:
    connect_to_parent = None

_directory = os.path.dirname(__file__)
sys.path[:] = [path for path in sys.path if path != _directory]
del sys.modules[__name__]
try:
    __import__(__name__)  # The module that this one shadows. `site` ignores its absence.
finally:
    if connect_to_parent:
        connect_to_parent()
