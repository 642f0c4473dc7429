"""Decides which runs are recorded, under ``configure(sample=)``."""

import os
lazy import hashlib

from relay._atof.constants import Json
from relay._bus.settings import settings

_PROCESS_KEY = os.urandom(16).hex()
# The middle of a version 8 uuid with no random bits, which no recorded scope has.
_UNSAMPLED_MARKER = "-8000-8000-"
_MARKER_SLICE = slice(13, 24)


def is_sampled(key: str) -> bool:
    """Whether to record the run that `key` identifies.

    The decision is a hash of the key, so that it neither uses nor disturbs the program's `random`.
    """
    if (rate := settings.sample_rate) >= 1:
        return True
    digest = hashlib.blake2b(key.encode(errors="replace"), digest_size=6).digest()
    return int.from_bytes(digest) < rate * 2**48


def get_session_key(tags: Json | None, metadata: Json | None) -> str:
    """Return the sampling key of a call or a mark outside any scope.

    Such events form one run for each session, so they must share one decision.
    """
    return str(((tags or {}) | (metadata or {})).get("session_id") or _PROCESS_KEY)


def mark_unsampled(uuid: str) -> str:
    """Return a uuid by which any process can tell that its scope was not recorded."""
    return uuid[: _MARKER_SLICE.start] + _UNSAMPLED_MARKER + uuid[_MARKER_SLICE.stop :]


def is_marked_unsampled(uuid: str) -> bool:
    return uuid[_MARKER_SLICE] == _UNSAMPLED_MARKER
