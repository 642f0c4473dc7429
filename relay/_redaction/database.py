"""Compiles patterns to a Hyperscan database, or loads the database from a file.

The built-in prefilters take 400 ms to compile, so the package includes their database for Linux on
x86-64. Other platforms compile it once, and cache it in Python's bytecode directory.
"""

import contextlib
import importlib.util
import os
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

import hyperscan

#: A scan reports only the first match of a pattern that starts with this comment.
FIRST_MATCH_ONLY = b"(?#first)"
# Hyperscan rejects a database that is corrupt, or is for another version or other processor
# features, but does not check the architecture.
_FILE_NAME = f"prefilters.{getattr(sys.implementation, '_multiarch', sys.platform)}.hyperscan"
#: `python -m tests.prefilter_database` rewrites this file.
PACKAGED_PATH = Path(__file__).with_name(_FILE_NAME)


def compile_database(patterns: Sequence[bytes]) -> hyperscan.Database:
    """Return a database in which each pattern's id is its index in `patterns`."""
    database = hyperscan.Database()
    flags = [hyperscan.HS_FLAG_SINGLEMATCH * p.startswith(FIRST_MATCH_ONLY) for p in patterns]
    database.compile(patterns, ids=list(range(len(patterns))), flags=flags)
    return database


def load_database(patterns: Sequence[bytes]) -> hyperscan.Database:
    """Return the packaged or cached database of `patterns`, or else compile and cache it."""
    cache_path = Path(importlib.util.cache_from_source(__file__)).with_name(_FILE_NAME)
    database = read_database(PACKAGED_PATH, patterns) or read_database(cache_path, patterns)
    if not database:
        database = compile_database(patterns)
        if not sys.dont_write_bytecode:
            with contextlib.suppress(OSError):
                write_database(cache_path, patterns, database)
    return database


def read_database(path: Path, patterns: Sequence[bytes]) -> hyperscan.Database | None:
    """Return the database at `path`, or None unless it is usable and has exactly `patterns`."""
    with contextlib.suppress(OSError, zlib.error, hyperscan.error):
        header, _, serialized = zlib.decompress(path.read_bytes()).partition(b"\0")
        if header == repr(patterns).encode():
            return hyperscan.loadb(serialized, hyperscan.HS_MODE_BLOCK)
    return None


def write_database(path: Path, patterns: Sequence[bytes], database: hyperscan.Database) -> None:
    content = b"%b\0%b" % (repr(patterns).encode(), hyperscan.dumpb(database))
    temporary_path = path.with_suffix(f".{os.getpid()}")
    temporary_path.write_bytes(zlib.compress(content))
    temporary_path.replace(path)
