"""The subscriber that publishes a worker's events to NATS."""

import asyncio
import itertools
import uuid
from typing import Any, Unpack

import attrs

from relay._atof.encoding import parse_envelope
from relay._atof.event import Batch
from relay._bus.event_loops import PrivateLoop
from relay._subscribers.base import Subscriber, SubscriberOptions
from relay._subscribers.nats.connection import (
    Connection,
    StreamAddress,
    convert_nats_errors,
    open_connection,
)
from relay._subscribers.nats.message import FORMAT_VERSION, LABEL_HEADER, BatchEncoder

# The bytes of each message that are reserved for its headers.
_HEADER_RESERVE_BYTES = 256
_MAX_CONCURRENT_MESSAGES = 16
# A forked child keeps its parent's loop and connection alive here, because closing them would also
# unregister the parent's sockets.
_inherited_connections: list[object] = []


@attrs.define
class _PendingBatch:
    partition: int
    body: bytes
    #: The chunks that the server has not acknowledged, by label. None until `body` is split.
    chunks: dict[str, bytes] | None = None


class NatsSink(Subscriber):
    """A subscriber that publishes events to a NATS JetStream stream, for `relay collect`.

    An event counts as delivered once the server has stored it. Until then, through any outage, it
    waits in the subscriber's buffer. It needs the `nats` extra.

    Args:
        url: The server as `nats://host:port`, or a comma-separated list of servers.
        stream: The stream's name, of letters, digits, `-` and `_`. It is created if it is missing.
        partitions: How many collectors can share the stream, from 1 to 1024. Used only to create
            it.
        replicas: How many servers hold the stream, from 1 to 5. Used only to create it.
        connect: Keyword arguments for `nats.connect`, such as `user_credentials` or `tls`.
        **options: The options of `Subscriber`.
    """

    #: Seconds that exit waits for one call, such as to a server that is down.
    shutdown_timeout = 15.0

    def __init__(
        self,
        url: str,
        *,
        stream: str = "relay",
        partitions: int = 16,
        replicas: int = 1,
        connect: dict[str, Any] | None = None,
        **options: Unpack[SubscriberOptions],
    ) -> None:
        super().__init__(**options)
        self._address = StreamAddress(
            url=url,
            stream=stream,
            partitions=partitions,
            replicas=replicas,
            connect_options=connect or {},
        )
        self._reset_state()

    def _get_destination(self) -> str:
        return f"NATS {self._address.url} {self._address.stream} {self._address.connect_options}"

    def _reset_state(self) -> None:
        self._worker_id = str(uuid.uuid4())
        self._batch_numbers = itertools.count()
        self._encoder = BatchEncoder()
        # A private loop keeps network I/O off the program's event loop.
        self._runner = asyncio.Runner(loop_factory=PrivateLoop)
        self._connection: Connection | None = None

    def on_fork(self) -> None:
        """Start a forked child with its own connection, leaving the parent's open."""
        _inherited_connections.append((self._runner, self._connection))
        self._reset_state()

    def on_batch(self, events: Batch) -> None:
        """Publish the events, retrying until the server has stored them all."""
        for line in events.lines():
            self._encoder.add_event(parse_envelope(line), line)
        connection = self.retrying(lambda: self._runner.run(self._ensure_connected()))
        encoded = self._encoder.encode_batches(connection.partition_count)
        batches = [_PendingBatch(partition, body) for partition, body in encoded]
        self.retrying(lambda: self._runner.run(self._publish_batches(batches)))

    def on_close(self) -> None:
        """Close the connection to the server."""
        self._runner.run(self._close_connection())
        self._runner.close()
        self._reset_state()

    async def _ensure_connected(self) -> Connection:
        if self._connection is None:
            self._connection = await open_connection(self._address)
        return self._connection

    async def _close_connection(self) -> None:
        if connection := self._connection:
            self._connection = None
            await connection.aclose()

    def _split_batch(self, body: bytes, chunk_size: int) -> dict[str, bytes]:
        batch_id = f"{self._worker_id}-{next(self._batch_numbers)}"
        starts = range(0, len(body), chunk_size)
        return {
            f"{FORMAT_VERSION} {batch_id} {index} {len(starts)}": body[start : start + chunk_size]
            for index, start in enumerate(starts)
        }

    async def _publish_batches(self, batches: list[_PendingBatch]) -> None:
        """Publish the chunks of `batches` that are not yet acknowledged."""
        connection = await self._ensure_connected()
        if (chunk_size := connection.max_message_bytes - _HEADER_RESERVE_BYTES) <= 0:
            raise ConnectionError(
                f"the message size limit of {connection.max_message_bytes} bytes is too small"
            )
        unsent: list[tuple[int, dict[str, bytes], str]] = []
        for batch in batches:
            # Split again if the limit was lowered, or the server would reject every retry.
            if batch.chunks is None or max(map(len, batch.chunks.values()), default=0) > chunk_size:
                batch.chunks = self._split_batch(batch.body, chunk_size)
            unsent += [(batch.partition, batch.chunks, label) for label in batch.chunks]

        async def publish_chunk(partition: int, chunks: dict[str, bytes], label: str) -> None:
            subject = self._address.get_subject(partition)
            headers = {LABEL_HEADER: label, "Nats-Msg-Id": label}
            with convert_nats_errors():
                await connection.jetstream.publish(subject, chunks[label], headers=headers)
            del chunks[label]

        # Limit concurrency, so that each message is acknowledged within its timeout.
        for messages in itertools.batched(unsent, _MAX_CONCURRENT_MESSAGES, strict=False):
            coroutines = itertools.starmap(publish_chunk, messages)
            results = await asyncio.gather(*coroutines, return_exceptions=True)
            if failure := next(filter(None, results), None):
                await self._close_connection()
                raise failure
