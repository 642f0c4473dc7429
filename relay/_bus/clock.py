"""Timestamps and ids, both derived from a monotonic clock so that neither can go backwards.

That clock is `time.perf_counter_ns`, since `time.monotonic` can tick only every 16 ms on Windows.
"""

import itertools
import os
import time
from collections.abc import Iterator
from time import perf_counter_ns

from relay._util.platform import register_at_fork

# Nanoseconds from the monotonic clock to the wall clock.
_offset = time.time_ns() - perf_counter_ns()
_latest_micros = 0
# The last group of an id begins with this, which no earlier release's does. Its last digit is then
# odd, unless the id is also that of an OpenTelemetry trace.
_LAYOUT_MARKER = "ff"
_SUFFIXES = [f"{number:02x}" for number in range(1, 256, 2)]
_EVEN_DIGITS = dict(zip("13579bdf", "02468ace", strict=True))


def get_epoch_micros() -> int:
    return (perf_counter_ns() + _offset) // 1000


def assign_timestamps(readings: list[int]) -> tuple[int, list[int]]:
    """Convert readings of the monotonic clock to distinct microseconds since the epoch.

    Return a base, which is the whole second before that of the first reading, and the offsets from
    it. Arithmetic on these small integers is faster than on complete timestamps.

    Only the dispatcher calls this, in the order of its queue. That makes timestamps strictly
    increase, across threads too.
    """
    global _latest_micros
    clock_offset = _update_offset()
    base = ((readings[0] + clock_offset) // 1_000_000_000 - 1) * 1_000_000
    origin, latest = base * 1000 - clock_offset, _latest_micros - base
    offsets = [
        latest := micros if (micros := (reading - origin) // 1000) > latest else latest + 1
        for reading in readings
    ]
    _latest_micros = base + latest
    return base, offsets


def _update_offset() -> int:
    """Return the offset to the wall clock, increasing it if the machine has been suspended."""
    global _offset
    # The wall clock is read first, so that a pause between the readings cannot look like a suspend.
    offset = time.time_ns() - perf_counter_ns()
    if offset > _offset + 1_000_000_000:
        _offset = offset
    return _offset


class _UuidGenerator:
    """Generates UUIDv7s, ten times faster than `uuid.uuid7`.

    After the milliseconds come 26 bits that are drawn once per process, and a counter with a random
    start. So the ids of one process sort in the order of their creation.
    """

    def __init__(self) -> None:
        self.reseed()

    def reseed(self) -> None:
        # The program may seed `random` and depend on its sequence, so this does not use it.
        bits = int.from_bytes(os.urandom(10))
        self._node = f"7{bits >> 68:03x}-{0x8000 | bits >> 48 & 0x3FFF:04x}"
        self._block_counter = itertools.count(bits & (1 << 31) - 1)
        #: The time when the block expires, and the prefix and the unused suffixes of its ids. They
        #: are one value, so that no thread combines the prefix and a suffix of different blocks.
        self._block: tuple[int, str, Iterator[str]] = 0, "", iter(())

    def generate_uuid(self, now: int) -> str:
        """Return an id for `now`, a reading of the monotonic clock."""
        expiry, prefix, suffixes = self._block
        if now < expiry:
            for suffix in suffixes:
                return prefix + suffix
        # Formatting is most of the cost, so it is done once for a block of up to 128 ids.
        millis, nanos = divmod(now + _offset, 1_000_000)
        time_fields, counter = millis.to_bytes(6).hex("-", -4), next(self._block_counter)
        prefix = f"{time_fields}-{self._node}-{_LAYOUT_MARKER}{counter & 0xFFFFFFFF:08x}"
        suffixes = iter(_SUFFIXES)
        uuid = prefix + next(suffixes)
        self._block = now + 1_000_000 - nanos, prefix, suffixes
        return uuid


def mark_as_trace_id(uuid: str) -> str:
    """Return the unused id just before a result of `generate_uuid`, for the root of a trace."""
    return uuid[:-1] + _EVEN_DIGITS[uuid[-1]]


def may_be_trace_id(uuid: str) -> bool:
    """Return False if `generate_uuid` made `uuid` in any process, and it was not marked."""
    return not (uuid[14:15] == "7" and uuid[24:26] == _LAYOUT_MARKER and uuid[-1] in _EVEN_DIGITS)


_generator = _UuidGenerator()
generate_uuid = _generator.generate_uuid
register_at_fork(after_in_child=_generator.reseed)
