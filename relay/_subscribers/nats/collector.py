"""Writes event batches from the stream to a store, and converts finished runs to trajectories."""

import asyncio
import contextlib
import errno
import time
from collections import Counter, deque
from collections.abc import Callable

from relay._store.collector_state import RETENTION_SECONDS
from relay._subscribers.nats.batch_assembler import BatchAssembler
from relay._subscribers.nats.batch_writer import BatchWriter
from relay._subscribers.nats.connection import (
    Connection,
    StreamAddress,
    convert_nats_errors,
    open_connection,
)
from relay._subscribers.nats.maintenance import StoreMaintainer
from relay._util.extras import require_extra

with require_extra("nats", "relay collect"):
    from nats.aio.msg import Msg
    from nats.js import JetStreamContext
    from nats.js.api import AckPolicy, ConsumerConfig

type Subscription = JetStreamContext.PullSubscription

_ACK_TIMEOUT = 5
# A server disconnects a client that has 64 MiB pending, or that does not read for ten seconds.
_MAX_BYTES_IN_FLIGHT = 32 << 20
_POLL_INTERVAL = 0.05
_CLEANUP_INTERVAL = 3600


class Collector:
    def __init__(
        self,
        address: StreamAddress,
        shard: tuple[int, int],
        maintainer: StoreMaintainer,
        report_error: Callable[[str], None],
    ) -> None:
        self._address = address
        self._shard = shard
        self._maintainer = maintainer
        self._report_error = report_error
        self._writer = BatchWriter(maintainer.directory, "{}of{}".format(*shard))
        self._start_time, self._next_cleanup_time = time.monotonic(), 0.0
        #: The last reported failure, so that it is not repeated. Cleared on success.
        self._last_failure: str | None = None
        self.should_stop = False

    async def collect_events(self, *, drain: bool) -> None:
        """Collect until `should_stop` is set or, with `drain`, until no message is pending."""
        with contextlib.closing(self._writer):
            while not self.should_stop:
                try:
                    connection = await open_connection(self._address)
                    async with contextlib.aclosing(connection):
                        await self._consume_stream(connection, drain=drain)
                except OSError as error:
                    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
                    if drain or not (is_full or isinstance(error, ConnectionError)):
                        raise
                    if self._last_failure != str(error):
                        self._last_failure = str(error)
                        self._report_error(f"{error}; trying again")
                    with contextlib.suppress(OSError):
                        self._maintainer.process_due_runs(self._writer.state)
                    await asyncio.sleep(1 if is_full else 0.25)
            while self._maintainer.process_due_runs(self._writer.state, is_final=True):
                pass

    async def _consume_stream(self, connection: Connection, *, drain: bool) -> None:
        shard_number, shard_count = self._shard
        if shard_count > connection.partition_count:
            raise OSError(
                f"the stream has {connection.partition_count} partitions,"
                f" too few for {shard_count} collectors"
            )
        with convert_nats_errors():
            subscriptions = {
                self._address.get_subject(partition): await self._subscribe_partition(
                    connection, partition
                )
                for partition in range(shard_number - 1, connection.partition_count, shard_count)
            }
            assembler, next_renewal_time = BatchAssembler(self._writer, self._report_error), 0.0
            while not self.should_stop:
                # Fetch only between disk writes, which may block for so long that the server would
                # disconnect this client.
                pending_counts = await self._count_pending(
                    connection, subscriptions, assembler.count_pending_by_subject()
                )
                if messages := await _fetch_messages(pending_counts, connection.client.max_payload):
                    await _acknowledge_messages(connection, assembler.store_messages(messages))
                # A backlog may complete an old batch. But a busy stream is never without one.
                if not pending_counts or time.monotonic() > self._start_time + RETENTION_SECONDS:
                    await self._discard_expired(connection, assembler)
                self.should_stop |= drain and not pending_counts
                if time.monotonic() > next_renewal_time:
                    next_renewal_time = time.monotonic() + _ACK_TIMEOUT / 4
                    for message in assembler.pending_messages:
                        await message.in_progress()
                if not self._maintainer.process_due_runs(self._writer.state) and not messages:
                    await asyncio.sleep(_POLL_INTERVAL)
                if messages or not pending_counts:
                    self._last_failure = None
            # The next collector receives these chunks without waiting for `_ACK_TIMEOUT`.
            for message in assembler.pending_messages:
                await message.nak()
            await connection.client.flush(_ACK_TIMEOUT)

    async def _count_pending(
        self,
        connection: Connection,
        subscriptions: dict[str, Subscription],
        received_counts: Counter[str],
    ) -> dict[Subscription, int]:
        """Return the number of messages to fetch from each partition that has any.

        `received_counts` has the number of unacknowledged messages in memory, by subject.
        """
        stream = self._address.stream
        counts = (await connection.jetstream.stream_info(stream, f"{stream}.*")).state.subjects
        subjects = [subject for subject in counts or () if subject in subscriptions]
        # A stream that Relay did not create may retain messages after they are acknowledged.
        infos = await asyncio.gather(*(subscriptions[name].consumer_info() for name in subjects))
        pending_counts = {}
        for subject, info in zip(subjects, infos, strict=True):
            redelivery_count = max((info.num_ack_pending or 0) - received_counts[subject], 0)
            if count := (info.num_pending or 0) + redelivery_count:
                pending_counts[subscriptions[subject]] = count
        return pending_counts

    async def _subscribe_partition(self, connection: Connection, partition: int) -> Subscription:
        name, stream = f"collect-{partition}", self._address.stream
        # This also updates a consumer that exists. A batch may have any number of chunks, and none
        # is acknowledged before the last, so `max_ack_pending` is unlimited.
        config = ConsumerConfig(
            name=name,
            durable_name=name,
            filter_subject=self._address.get_subject(partition),
            ack_policy=AckPolicy.EXPLICIT,
            ack_wait=_ACK_TIMEOUT,
            max_ack_pending=-1,
        )
        await connection.jetstream.add_consumer(stream, config)
        return await connection.jetstream.pull_subscribe_bind(name, stream)

    async def _discard_expired(self, connection: Connection, assembler: BatchAssembler) -> None:
        messages = assembler.pop_expired_messages()
        await _acknowledge_messages(connection, messages)
        chunk_count = len(messages)
        if time.monotonic() > self._next_cleanup_time:
            self._next_cleanup_time = time.monotonic() + _CLEANUP_INTERVAL
            chunk_count += self._writer.state.delete_expired()
        if chunk_count:
            self._report_error(
                f"discarded {chunk_count} chunks of batches that were never completed"
            )


async def _acknowledge_messages(connection: Connection, messages: list[Msg]) -> None:
    for message in messages:
        await message.ack()
    if messages:
        await connection.client.flush(_ACK_TIMEOUT)


async def _fetch_messages(
    pending_counts: dict[Subscription, int], max_message_bytes: int
) -> list[Msg]:
    """Fetch messages from the partitions round-robin, as many as one fsync should cover."""
    messages: list[Msg] = []
    total_bytes, queue = 0, deque(pending_counts.items())
    # A varying starting partition keeps a long backlog in one from starving the others.
    queue.rotate(time.perf_counter_ns() % (len(queue) or 1))
    deadline = time.monotonic() + _ACK_TIMEOUT / 4
    while queue and total_bytes < _MAX_BYTES_IN_FLIGHT and time.monotonic() < deadline:
        max_messages = max(_MAX_BYTES_IN_FLIGHT // max_message_bytes, 1)
        partitions = [queue.popleft() for _ in range(min(len(queue), max_messages))]
        max_per_partition = max_messages // len(partitions)
        responses = await asyncio.gather(
            *(
                _pull_messages(subscription, min(count, max_per_partition))
                for subscription, count in partitions
            )
        )
        for (subscription, count), response in zip(partitions, responses, strict=True):
            messages += response
            total_bytes += sum(len(message.data) for message in response)
            if 0 < len(response) < count:
                queue.append((subscription, count - len(response)))
    return messages


async def _pull_messages(subscription: Subscription, count: int) -> list[Msg]:
    try:
        return await subscription.fetch(count, timeout=0.5)
    except TimeoutError:
        # The messages were delivered to a collector that died, and will be redelivered.
        return []
