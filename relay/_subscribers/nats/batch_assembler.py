"""Joins the chunks of batches in memory, and acknowledges them once their batch is stored.

Until then only the stream holds a chunk. One on disk could not be erased by run, because it is a
part of one compressed frame.
"""

import time
from collections import Counter
from collections.abc import Callable

import attrs

from relay._store.collector_state import RETENTION_SECONDS
from relay._subscribers.nats.batch_writer import BatchWriter
from relay._subscribers.nats.message import LABEL_HEADER, decode_batch, parse_label
from relay._util.extras import require_extra

with require_extra("nats", "relay collect"):
    from nats.aio.msg import Msg


@attrs.define
class _PendingBatch:
    chunks: dict[int, bytes]
    #: By stream sequence number, because a message may be delivered or published twice.
    messages: dict[int, Msg] = attrs.Factory(dict)


class BatchAssembler:
    """Stores the batches that the messages of one connection complete."""

    def __init__(self, writer: BatchWriter, report_error: Callable[[str], None]) -> None:
        self._writer = writer
        self._report_error = report_error
        self._pending_batches: dict[str, _PendingBatch] = {}

    @property
    def pending_messages(self) -> list[Msg]:
        """The unacknowledged chunks of incomplete batches."""
        batches = self._pending_batches.values()
        return [message for batch in batches for message in batch.messages.values()]

    def count_pending_by_subject(self) -> Counter[str]:
        return Counter(message.subject for message in self.pending_messages)

    def store_messages(self, messages: list[Msg]) -> list[Msg]:
        """Write the batches that are now complete, and return the messages to acknowledge."""
        batches, finished_messages = {}, []
        for message in messages:
            try:
                batch_id, chunk_index, chunk_count = parse_label(
                    (message.headers or {}).get(LABEL_HEADER, "")
                )
                if batch_id in batches or self._writer.state.is_stored(batch_id):
                    finished_messages.append(message)
                    continue
                if (batch := self._pending_batches.get(batch_id)) is None:
                    chunks = self._writer.state.read_chunks(batch_id) if chunk_count > 1 else {}
                    batch = self._pending_batches[batch_id] = _PendingBatch(chunks)
                batch.chunks[chunk_index] = message.data
                batch.messages[message.metadata.sequence.stream] = message
                if len(batch.chunks) >= chunk_count:
                    del self._pending_batches[batch_id]
                    finished_messages += (
                        other for other in batch.messages.values() if other is not message
                    )
                    body = b"".join(chunk for _, chunk in sorted(batch.chunks.items()))
                    batches[batch_id] = decode_batch(body)
                    finished_messages.append(message)
            except ValueError as error:
                self._report_error(f"skipped a message that is not a valid event batch: {error}")
                finished_messages.append(message)
        self._writer.write_batches(batches)
        # A redelivered chunk may be in the list twice, and can be acknowledged only once.
        return list({item.metadata.sequence.stream: item for item in finished_messages}.values())

    def pop_expired_messages(self) -> list[Msg]:
        """Return the chunks of the batches that have been incomplete for `RETENTION_SECONDS`."""
        cutoff_time = time.time() - RETENTION_SECONDS
        expired_messages: list[Msg] = []
        for batch_id, batch in list(self._pending_batches.items()):
            messages = batch.messages.values()
            if all(message.metadata.timestamp.timestamp() < cutoff_time for message in messages):
                expired_messages += self._pending_batches.pop(batch_id).messages.values()
        return expired_messages
