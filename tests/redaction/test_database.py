"""The scanner's database is loaded from a file only if it has exactly the current patterns."""

import sys

import hyperscan
import pytest

from relay._redaction import database
from relay._redaction.document import built_in_matcher
from relay._redaction.matcher import Matcher


@pytest.mark.skipif(not database.PACKAGED_PATH.exists(), reason="none for this platform")
def test_the_packaged_database_is_current():
    patterns = built_in_matcher.patterns
    packaged = database.read_database(database.PACKAGED_PATH, patterns)
    expected = hyperscan.dumpb(database.compile_database(patterns))
    is_current = packaged and hyperscan.dumpb(packaged) == expected
    assert is_current, "run `python -m tests.prefilter_database`"


@pytest.mark.parametrize("byte_count", [None, 0, 40], ids=["outdated", "empty", "truncated"])
def test_an_unusable_database_is_compiled_again(tmp_path, monkeypatch, byte_count):
    path = tmp_path / "prefilters.hyperscan"
    monkeypatch.setattr(database, "PACKAGED_PATH", path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    database.write_database(path, [b"old"], database.compile_database([b"old"]))
    path.write_bytes(path.read_bytes()[:byte_count])
    assert Matcher([b"new"], {}, is_cached=True).scan_text(b"old new") == [(7, b"new")]
