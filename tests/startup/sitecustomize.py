"""Appends each warning from Relay's modules to a file, in every interpreter that a test starts.

``tests/warning_log.py`` puts this directory on PYTHONPATH and reads the file. A pytest subprocess
replaces the hook of the warnings module, so it loads this module as a plugin. PYTEST_DONT_REWRITE
"""

import os
import warnings


def record_warning(message, category, filename, lineno):
    if filename.startswith(os.environ["TEST_WARNING_SOURCE"]):
        with open(os.environ["TEST_WARNING_LOG"], "a", encoding="utf-8") as log:
            log.write(f"{filename}:{lineno}: {category.__name__}: {message}\n")


def install_warning_hook():
    show_warning = warnings.showwarning

    def record_and_show_warning(message, category, filename, lineno, file=None, line=None):
        record_warning(message, category, filename, lineno)
        show_warning(message, category, filename, lineno, file, line)

    warnings.showwarning = record_and_show_warning


def pytest_warning_recorded(warning_message):
    warning = warning_message
    record_warning(warning.message, warning.category, warning.filename, warning.lineno)


if __name__ == "sitecustomize":
    install_warning_hook()
