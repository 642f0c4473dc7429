"""Redaction's regular expressions are compiled on first use."""

import re
import subprocess
import sys

import pytest

from relay._redaction.patterns import compile_lazily


def test_a_pattern_is_compiled_once_by_the_first_call(monkeypatch):
    compiled_patterns, compile_pattern = [], re.compile

    def record_compilation(pattern, flags):
        compiled_patterns.append(pattern)
        return compile_pattern(pattern, flags)

    with monkeypatch.context() as patch:
        patch.setattr(re, "compile", record_compilation)
        search = compile_lazily(b"a+", re.IGNORECASE).search
    assert compiled_patterns == []
    assert [search(b"aAbA")[0], search(b"aAbA", pos=2)[0]] == [b"aA", b"A"]
    assert compiled_patterns == [b"a+"]


def test_the_first_call_is_reentrant(monkeypatch):
    """A signal handler can call the method while the interrupted call compiles the pattern."""
    results, compile_pattern = [], re.compile

    def compile_with_reentry(pattern, flags):
        if not results:
            results.append("entered")
            results.append(search("baa")[0])
        return compile_pattern(pattern, flags)

    with monkeypatch.context() as patch:
        patch.setattr(re, "compile", compile_with_reentry)
        search = compile_lazily("a+").search
    assert search("ba")[0] == "a"
    assert results == ["entered", "aa"]


@pytest.mark.stress
def test_importing_compiles_no_patterns():
    program = """
import re, sys
callers, compile_pattern = [], re.compile
def record_caller(*args, **kwargs):
    callers.append(sys._getframe(1).f_globals["__name__"])
    return compile_pattern(*args, **kwargs)
re.compile = record_caller
import relay._redaction.redactor
print([name for name in callers if name.startswith("relay._redaction")])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
