"""Scans lines of JSON, skipping the content that a previous line already contained.

An agent resends its history and its tools on every turn. Comparing bytes is about twenty times
cheaper than scanning them, so the hits in unchanged content are copied from the previous line.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from relay._atof.encoding import find_payload
from relay._redaction.matcher import Hit

_LONG_LINE_BYTES = 8 << 10
_MAX_TRAILER_BYTES = 2 << 10
_SAMPLE_BYTES = 64
_PRECISION_BYTES = 256
# The bytes that are rescanned on each side of a change. This must exceed the length of a
# prefilter's match, and the distance that the false positive checks read.
_MARGIN_BYTES = 1 << 10
_MAX_CACHED_BYTES = 8 << 20


class _ScannedPayload(NamedTuple):
    payload: memoryview
    hits: list[Hit]


class IncrementalScanner:
    """Returns the same hits as `scan_text`, reusing those of previous lines.

    It is thread-safe, since a cached payload is compared with the input before its hits are used.
    """

    def __init__(self, scan_text: Callable[[bytes, int, int], list[Hit]]) -> None:
        self._scan_text = scan_text
        #: Previous payloads, oldest first. Each is stored under several keys: an offset that is a
        #: power of two, and the bytes just before that offset.
        self._payload_cache: dict[tuple[int, bytes], _ScannedPayload] = {}
        self._cached_bytes = 0

    def scan_lines(self, jsonl: bytes) -> list[Hit]:
        hits: list[Hit] = []
        scanned_offset = 0
        for start, line_end in _find_long_payloads(jsonl):
            hits += self._scan_range(jsonl, scanned_offset, start)
            # If keys are sorted, the fields that differ in every event follow the payload.
            end = jsonl.rfind(b',"data_schema":', line_end - _MAX_TRAILER_BYTES, line_end)
            if end > start + _MARGIN_BYTES:
                scanned_offset = end - _MARGIN_BYTES
            else:
                scanned_offset = end = line_end
            payload_hits = _shift_hits(self._scan_payload(jsonl, start, end), start)
            hits += (hit for hit in payload_hits if hit[0] <= scanned_offset)
        return hits + self._scan_range(jsonl, scanned_offset, len(jsonl))

    def _scan_range(self, text: bytes, start: int, end: int) -> list[Hit]:
        """Return the hits that end after `start` and by `end`."""
        if start >= end:
            return []
        hits = self._scan_text(text, max(start - _MARGIN_BYTES, 0), end + _MARGIN_BYTES)
        return [hit for hit in hits if start < hit[0] <= end]

    def _scan_payload(self, text: bytes, start: int, end: int) -> list[Hit]:
        """Return a payload's hits, as offsets from `start`.

        The prefix and the suffix that it shares with a cached payload are not scanned.
        """
        size = end - start
        sample_offsets = (1 << exponent for exponent in range(size.bit_length() - 1, 10, -1))
        keys = [
            (offset, text[start + offset - _SAMPLE_BYTES : start + offset])
            for offset in sample_offsets
        ]
        prefix_size = suffix_size = 0
        prefix_hits: list[Hit] = []
        suffix_hits: list[Hit] = []
        if cached := next(filter(None, map(self._payload_cache.get, keys)), None):
            previous = cached.payload
            max_length = min(size, len(previous))
            prefix_size = _bisect_common_length(
                lambda low, high: text.startswith(previous[low:high], start + low), max_length
            )
            suffix_size = _bisect_common_length(
                lambda low, high: text.endswith(previous[-high : -low or None], 0, end - low),
                max_length - prefix_size,
            )
            prefix_size = max(prefix_size - _MARGIN_BYTES, 0)
            suffix_size = max(suffix_size - _MARGIN_BYTES, 0)
            prefix_hits = [hit for hit in cached.hits if hit[0] <= prefix_size]
            suffix_hits = [hit for hit in cached.hits if hit[0] > len(previous) - suffix_size]
            suffix_hits = _shift_hits(suffix_hits, size - len(previous))
        changed_hits = self._scan_range(text, start + prefix_size, end - suffix_size)
        hits = prefix_hits + _shift_hits(changed_hits, -start) + suffix_hits
        self._cache_payload(keys, _ScannedPayload(memoryview(text)[start:end], hits))
        return hits

    def _cache_payload(self, keys: list[tuple[int, bytes]], scanned: _ScannedPayload) -> None:
        # The offsets in a payload's keys sum to about its size.
        for key in keys:
            self._cached_bytes += key[0] * (self._payload_cache.pop(key, None) is None)
            self._payload_cache[key] = scanned
        # Another thread may be evicting concurrently.
        with contextlib.suppress(KeyError, RuntimeError, StopIteration):
            while self._cached_bytes > _MAX_CACHED_BYTES and len(self._payload_cache) > len(keys):
                del self._payload_cache[oldest := next(iter(self._payload_cache))]
                self._cached_bytes -= oldest[0]


def _shift_hits(hits: list[Hit], offset: int) -> list[Hit]:
    return [(end + offset, prefilter) for end, prefilter in hits] if offset else hits


def _find_long_payloads(jsonl: bytes) -> Iterator[tuple[int, int]]:
    """Yield the offsets of each long line's payload and of the line's end."""
    start = 0
    while len(jsonl) - start > _LONG_LINE_BYTES:
        if (newline := jsonl.rfind(b"\n", start, start + _LONG_LINE_BYTES)) < 0:
            newline = jsonl.find(b"\n", start) % (len(jsonl) + 1)
            yield find_payload(jsonl, start, start + _LONG_LINE_BYTES), newline
        start = newline + 1


def _bisect_common_length(is_range_equal: Callable[[int, int], bool], max_length: int) -> int:
    """Return the length, up to `max_length` and within `_PRECISION_BYTES`, that two texts share."""
    low, high = 0, max_length
    while high - low > _PRECISION_BYTES:
        middle = (low + high) // 2
        low, high = (middle, high) if is_range_equal(low, middle) else (low, middle)
    return low
