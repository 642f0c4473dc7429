"""One subscriber's undelivered events: in memory, then on disk, then counted as dropped."""

from collections import deque
from io import BytesIO
from time import perf_counter_ns

from relay._atof.constants import LOSS_MARK
from relay._atof.encoding import encode_notice, get_timestamp, parse_envelope
from relay._bus.clock import generate_uuid
from relay._bus.reporting import log_warning
from relay._bus.spill_queue import SpillQueue
from relay._util.errors import RelayError
from relay._util.threads import create_lock

_MAX_BATCH_BYTES = 4 << 20


class BufferReadError(RelayError):
    """Events were removed from a buffer, but could not be loaded into memory."""

    def __init__(self, size: int, event_count: int) -> None:
        super().__init__(f"{event_count} events could not be read back from the buffer")
        self.size, self.event_count = size, event_count


class EventBuffer:
    """A queue that the dispatcher appends to, and one subscriber's worker pops from.

    Only those two threads take its lock, so the program never waits for it.
    """

    def __init__(self, subscriber_name: str, buffer_bytes: int, spill_bytes: int) -> None:
        self._subscriber_name = subscriber_name
        self._buffer_bytes = buffer_bytes
        self._spill_bytes = spill_bytes
        self._lock = create_lock()
        # The oldest events are in memory, and the next in the spill queue. The overflow has the
        # newest: those that fitted in neither, but must not be dropped.
        self._memory: deque[tuple[bytes, int]] = deque()
        self._spill = SpillQueue()
        self._overflow: deque[tuple[bytes, int]] = deque()
        self._memory_bytes = 0
        self._dropped_scope_ids: set[str] = set()
        # The drops that no loss mark has reported yet, and the times of the first and the last.
        self._unreported_count = 0
        self._first_drop_time = self._last_drop_time = ""
        self.accepted_count = 0
        self.dropped_count = 0
        #: The total bytes ever queued: a position in the stream that a flush can wait for.
        self.position = 0

    def append_batch(self, jsonl: bytes, event_count: int) -> None:
        with self._lock:
            is_dropping = self._dropped_scope_ids or self._unreported_count
            if is_dropping or not self._try_append(jsonl, event_count):
                for line in BytesIO(jsonl):
                    self._append_or_drop(line)

    def pop_batch(self) -> tuple[bytes, int]:
        """Remove the oldest events, and return their lines and their count.

        The count excludes loss marks. The lines are empty if the buffer is.
        """
        with self._lock:
            if not (self._memory or self._spill.size or self._overflow):
                self._append_loss_mark()
            chunks: list[bytes] = []
            total_size = total_count = 0
            try:
                while self._memory or self._spill.size or self._overflow:
                    queue = self._memory or (None if self._spill.size else self._overflow)
                    size, count = (
                        (len(queue[0][0]), queue[0][1]) if queue else self._spill.read_header()
                    )
                    if chunks and total_size + size > _MAX_BATCH_BYTES:
                        break  # Joining would copy a large event.
                    total_size, total_count = total_size + size, total_count + count
                    self._memory_bytes -= size if queue else 0
                    chunks.append(queue.popleft()[0] if queue else self._spill.pop_batch())
                return b"".join(chunks), total_count
            except (MemoryError, OSError) as error:
                raise BufferReadError(total_size, total_count) from error

    def record_loss(self, timestamp: str, placeholder: bytes | None) -> None:
        """Count an event as dropped. `placeholder` is sent instead, to keep its scope paired."""
        with self._lock:
            self._count_drop(timestamp)
            self._append_loss_mark()
            if (
                placeholder
                and (uuid := parse_envelope(placeholder)["uuid"]) in self._dropped_scope_ids
            ):
                self._dropped_scope_ids.remove(uuid)
            elif placeholder:
                self._force_append(placeholder, 0)

    def report_loss(self) -> None:
        """Queue a loss mark, if events have been dropped since the last one."""
        with self._lock:
            self._append_loss_mark()

    def close(self) -> None:
        self._spill.close()

    def _try_append(self, jsonl: bytes, event_count: int) -> bool:
        """Queue the events if all of them fit, and return whether they did."""
        if self._overflow:
            return False
        # An empty buffer accepts a single event even if the event is larger than the buffer.
        fits = self._memory_bytes + len(jsonl) <= self._buffer_bytes
        if not self._spill.size and (fits or (not self._memory and event_count == 1)):
            self._memory.append((jsonl, event_count))
            self._memory_bytes += len(jsonl)
        elif self._spill.size + len(jsonl) <= self._spill_bytes:
            try:
                self._spill.append_batch(jsonl, event_count)
            except OSError as error:
                name = self._subscriber_name
                log_warning(
                    (name, "spill"), f"Subscriber {name} cannot write its spill file", error
                )
                return False
        else:
            return False
        self.accepted_count += event_count
        self.position += len(jsonl)
        return True

    def _force_append(self, jsonl: bytes, event_count: int) -> None:
        """Queue what must not be dropped: a loss mark, or the end of a scope that was started."""
        if not self._try_append(jsonl, event_count):
            self._overflow.append((jsonl, event_count))
            self._memory_bytes += len(jsonl)
            self.accepted_count += event_count
            self.position += len(jsonl)

    def _append_or_drop(self, line: bytes) -> None:
        """Queue a line if it fits. A scope's start and end are kept or dropped together."""
        envelope = parse_envelope(line)
        uuid, phase = envelope["uuid"], envelope.get("scope_category")
        if phase == "end" and uuid not in self._dropped_scope_ids:
            # The loss mark goes first, so that a subscriber which acts on this end already knows
            # that events are missing.
            self._append_loss_mark()
            self._force_append(line, 1)
        elif phase == "end":
            self._dropped_scope_ids.remove(uuid)
            self._count_drop(get_timestamp(line))
        elif not self._try_append_after_loss(line):
            if phase == "start":
                self._dropped_scope_ids.add(uuid)
            self._count_drop(get_timestamp(line))

    def _try_append_after_loss(self, line: bytes) -> bool:
        if not self._unreported_count:
            return self._try_append(line, 1)
        # Accept events again only when half the capacity is free. Otherwise a nearly full buffer
        # would fill up with loss marks.
        if self._memory_bytes + self._spill.size > (self._buffer_bytes + self._spill_bytes) // 2:
            return False
        if is_appended := self._try_append(self._encode_loss_mark() + line, 1):
            self._unreported_count = 0
        return is_appended

    def _count_drop(self, timestamp: str) -> None:
        if not self._unreported_count:
            self._first_drop_time = timestamp
        self._last_drop_time = timestamp
        self._unreported_count += 1
        self.dropped_count += 1

    def _append_loss_mark(self) -> None:
        if self._unreported_count:
            self._force_append(self._encode_loss_mark(), 0)
            self._unreported_count = 0

    def _encode_loss_mark(self) -> bytes:
        metadata = {"dropped": self._unreported_count, "since": self._first_drop_time}
        # Reusing a dropped event's time keeps this subscriber's timestamps unique.
        uuid = generate_uuid(perf_counter_ns())
        return encode_notice(LOSS_MARK, uuid, self._last_drop_time, metadata)
