"""Connects to NATS and creates the stream, for both workers and collectors."""

import asyncio
import contextlib
import re
from collections.abc import Iterator
from typing import Any

import attrs
import orjson

from relay._util.extras import require_extra

with require_extra("nats", "A fleet on NATS"):
    import nats.errors
    from nats.aio.client import Client
    from nats.js import JetStreamContext
    from nats.js.api import DiscardPolicy, RetentionPolicy, StorageType, StreamConfig, StreamInfo
    from nats.js.errors import BadRequestError, NotFoundError

_CONNECT_TIMEOUT = 5.0
_REQUEST_TIMEOUT = 3.0
_ERROR_MAX_BYTES_REQUIRED = 10113
_DEFAULT_STREAM_BYTES = 8 << 30


@attrs.frozen(kw_only=True)
class StreamAddress:
    url: str
    stream: str = attrs.field()
    #: This and `replicas` are used only if the stream has to be created.
    partitions: int = attrs.field(validator=[attrs.validators.ge(1), attrs.validators.le(1024)])
    replicas: int = attrs.field(validator=[attrs.validators.ge(1), attrs.validators.le(5)])
    #: Keyword arguments of ``nats.connect``.
    connect_options: dict[str, Any] = attrs.field(repr=False)

    @stream.validator
    def _check_stream(self, _: object, name: str) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise ValueError(f"stream must be 1 to 64 letters, digits, '-' or '_', not {name!r}")

    def get_subject(self, partition: int) -> str:
        return f"{self.stream}.{partition}"


@attrs.frozen
class Connection:
    client: Client
    jetstream: JetStreamContext
    partition_count: int
    #: The largest message that both the server and the stream accept, including headers.
    max_message_bytes: int

    async def aclose(self) -> None:
        await _close_client(self.client)


@contextlib.contextmanager
def convert_nats_errors() -> Iterator[None]:
    try:
        yield
    except (nats.errors.Error, TimeoutError) as error:
        raise ConnectionError(str(error) or "the NATS request timed out") from None


async def open_connection(address: StreamAddress) -> Connection:
    """Connect, and create the stream if it is missing. Raises `OSError` on failure."""
    errors: list[Exception] = []

    async def record_error(error: Exception) -> None:
        errors.append(error)

    # The caller reconnects, because only it knows what has not been acknowledged.
    defaults: dict[str, Any] = {
        "allow_reconnect": False,
        "max_reconnect_attempts": 1,
        "reconnect_time_wait": 0,
        "error_cb": record_error,
    }
    client = Client()
    try:
        with convert_nats_errors():
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                await client.connect(address.url.split(","), **defaults | address.connect_options)
            jetstream = client.jetstream(timeout=_REQUEST_TIMEOUT)
            try:
                stream = await jetstream.stream_info(address.stream)
            except NotFoundError:
                stream = await _create_stream(client, jetstream, address)
    except BaseException as error:
        await _close_client(client)
        if errors and isinstance(error, OSError):
            causes = dict.fromkeys(filter(None, map(str, [*errors, error])))
            raise ConnectionError(f"cannot reach NATS: {'; '.join(causes)}") from None
        raise
    # Take the number of partitions from the stream, so that workers and collectors always agree.
    subjects = stream.config.subjects or []
    if set(subjects) != set(map(address.get_subject, range(len(subjects)))):
        await _close_client(client)
        raise ConnectionError(f"stream {address.stream!r} exists, but its subjects are not Relay's")
    limits = [client.max_payload, stream.config.max_msg_size or -1]
    return Connection(client, jetstream, len(subjects), min(limit for limit in limits if limit > 0))


async def _create_stream(
    client: Client, jetstream: JetStreamContext, address: StreamAddress
) -> StreamInfo:
    config = StreamConfig(
        name=address.stream,
        subjects=list(map(address.get_subject, range(address.partitions))),
        retention=RetentionPolicy.WORK_QUEUE,
        storage=StorageType.FILE,
        # A full stream makes workers wait, rather than discarding acknowledged messages.
        discard=DiscardPolicy.NEW,
        num_replicas=address.replicas,
    )
    try:
        return await jetstream.add_stream(config)
    except BadRequestError as error:
        if error.err_code != _ERROR_MAX_BYTES_REQUIRED:
            raise
    # The account requires a size limit. Request its limits directly, because the client's model of
    # this response omits some of them.
    account = orjson.loads((await client.request("$JS.API.INFO", timeout=_REQUEST_TIMEOUT)).data)
    tier = account.get("tiers", {}).get(f"R{address.replicas}")
    usage, replica_count = (tier, 1) if tier else (account, address.replicas)
    limits, used_bytes = usage["limits"], max(usage["storage"], usage.get("reserved_storage", 0))
    # Use half of the free storage, so that the account can have other streams.
    sizes = [
        (limits["max_storage"] - used_bytes) // replica_count // 2,
        limits["storage_max_stream_bytes"],
    ]
    config.max_bytes = min([size for size in sizes if size > 0], default=_DEFAULT_STREAM_BYTES)
    return await jetstream.add_stream(config)


async def _close_client(client: Client) -> None:
    with contextlib.suppress(Exception):
        async with asyncio.timeout(1):
            await client.close()
