"""Rewrites the packaged database of the built-in prefilters."""

from relay._redaction.database import PACKAGED_PATH, compile_database, write_database
from relay._redaction.document import built_in_matcher

if __name__ == "__main__":
    patterns = built_in_matcher.patterns
    write_database(PACKAGED_PATH, patterns, compile_database(patterns))
