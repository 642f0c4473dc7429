"""The check that fails a test when Relay raises a warning."""

import _thread
import threading
from pathlib import Path

import relay

FILENAME = str(Path(relay.__file__).with_name("example.py"))
# Runs as a module of Relay, and catches exceptions as Relay does.
MODULE_SOURCE = """\
import contextlib, warnings
with contextlib.suppress(Exception):
    warnings.warn("example", DeprecationWarning)
"""
MODULE_GLOBALS = {"__name__": "relay.example"}
STATEMENT = f"exec(compile({MODULE_SOURCE!r}, {FILENAME!r}, 'exec'), {MODULE_GLOBALS})"
EXPECTED_MESSAGES = [f"{FILENAME}:3: DeprecationWarning: example"]


def test_a_warning_in_a_native_thread_is_recorded(warning_log):
    finished = threading.Event()
    _thread.start_new_thread(exec, (f"{STATEMENT}; finished.set()", {"finished": finished}))
    assert finished.wait(60)
    assert warning_log.pop_messages() == EXPECTED_MESSAGES


def test_a_warning_in_a_subprocess_is_recorded(warning_log, run_program):
    run_program(STATEMENT)
    assert warning_log.pop_messages() == EXPECTED_MESSAGES


def test_a_warning_in_a_pytest_subprocess_is_recorded(warning_log, pytester):
    pytester.makepyfile(f"def test_example(): {STATEMENT}")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
    assert warning_log.pop_messages() == EXPECTED_MESSAGES


def test_a_warning_from_another_module_is_not_recorded(warning_log, run_program):
    assert "DeprecationWarning: example" in run_program(MODULE_SOURCE)[1]
    assert warning_log.pop_messages() == []
