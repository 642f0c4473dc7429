"""Carries a child process's events to its parent's subscribers.

A child that is started by spawn or forkserver inherits no subscriber. It connects to its parent,
and sends each batch of events. The parent acknowledges a batch once it is in the buffers.

A child may have subscribers of its own, because it imports the main module again. It lists those in
a notice, in order with its events, and the parent's equivalent subscribers then skip its events.
"""

import errno
import functools
import os
import sys
from _queue import SimpleQueue
from time import perf_counter_ns
from typing import Any
lazy from multiprocessing import AuthenticationError, connection

import attrs

from relay._atof.constants import STATUS, UNFINISHED, Json
from relay._atof.encoding import encode_notice, encode_record, parse_envelope
from relay._atof.event import Batch
from relay._atof.timestamps import to_rfc3339
from relay._bus.clock import generate_uuid, get_epoch_micros
from relay._bus.dispatcher import Subscriptions, bus
from relay._bus.filter_chain import FilterChain
from relay._bus.recording_context import DEFAULT_CONTEXT, RecordingContext
from relay._bus.registration import attach_subscription, create_subscription
from relay._bus.reporting import report_bug
from relay._bus.settings import settings
from relay._bus.subscription import SubscriptionSettings
from relay._util.platform import get_listener_address, register_at_fork, set_blocking
from relay._util.threads import BackgroundThread, sleep
lazy from relay._bus.socket_readers import SocketReader

_SUBSCRIBERS_NOTICE = "relay.child_subscribers"
_TIMEOUT_SECONDS = 8.0
_ACCEPT_RETRY_SECONDS = 0.05
_TRANSIENT_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.ECONNABORTED)


@attrs.frozen
class ParentAddress:
    address: Any
    authkey: bytes = attrs.field(repr=False)


def get_subscriber_keys() -> set[str | None]:
    """Return the `process_key` of each subscriber that is registered in this process."""
    return {subscription.settings.process_key for subscription in bus.get_attached()}


# The parent's side.


@functools.cache
def listen_for_children() -> ParentAddress:
    """Start accepting events from children, once in each process. Raises `OSError` on failure."""
    authkey = os.urandom(32)
    results: SimpleQueue[ParentAddress | OSError] = SimpleQueue()

    def accept_children() -> None:
        try:
            # Under gevent, a socket works only in the thread that made it.
            listener = connection.Listener(get_listener_address(), backlog=128)
        except OSError as error:
            results.put(error)
            return
        # On Linux, the reader polls the socket, which a `Listener` does not expose.
        socket = vars(listener)["_listener"]._socket if sys.platform == "linux" else listener
        reader = SocketReader(socket, lambda: _accept_child(listener, authkey), is_ready=False)
        results.put(ParentAddress(listener.address, authkey))
        thread.mark_idle()
        reader.run_loop()

    (thread := BackgroundThread(accept_children)).start()
    if isinstance(result := results.get(), OSError):
        raise result
    return result


def _accept_child(listener: Any, authkey: bytes) -> bool:
    try:
        _ChildReceiver(listener.accept(), authkey)
    except (OSError, RuntimeError) as error:
        if isinstance(error, OSError) and error.errno not in _TRANSIENT_ERRNOS:
            listen_for_children.cache_clear()  # The program has closed the socket.
            return False
        sleep(_ACCEPT_RETRY_SECONDS)  # There is no free descriptor or thread for now.
    return True


class _ChildReceiver:
    """Publishes the events of one child, on a thread of its own."""

    def __init__(self, child: Any, authkey: bytes) -> None:
        self._child, self._authkey = child, authkey
        self._skipped_keys: set[str] = set()
        self._applied_sanitizers: list[str] = []
        #: For each of the child's open scopes: its route, the context of its ancestor here, and
        #: the envelope of its start.
        self._open_scopes: dict[str, tuple[Subscriptions, RecordingContext, Json]] = {}
        self._is_authenticated = False
        self._thread = SocketReader(child, self._receive_message, is_ready=True).thread
        self._thread.start()

    def _receive_message(self) -> bool:
        """Perform the handshake, or publish one batch. Return whether the connection is open."""
        child = self._child
        try:
            if self._is_authenticated:
                batch = Batch(child.recv_bytes())
                self._thread.mark_busy()
                self._publish_batch(batch)
                self._thread.mark_idle()
                bus.wait_for_dispatch(_TIMEOUT_SECONDS)
                child.send_bytes(b"")
            else:
                set_blocking(child.fileno())
                connection.deliver_challenge(child, self._authkey)
                connection.answer_challenge(child, self._authkey)
                self._is_authenticated = True
            return True
        except EOFError, OSError, AuthenticationError:
            self._thread.mark_busy()
            self._end_open_scopes()  # The child has exited, or the peer is not a child.
        except Exception as error:
            report_bug("receiving the events of a child process", error)
        child.close()
        return False

    def _publish_batch(self, batch: Batch) -> None:
        routes: dict[bytes, Subscriptions] = {}
        for line in batch.lines():
            envelope = parse_envelope(line)
            if envelope["name"] == _SUBSCRIBERS_NOTICE:
                self._skipped_keys = set(envelope["metadata"]["subscribers"])
                self._applied_sanitizers = envelope["metadata"]["sanitizers"]
            elif subscriptions := self._select_subscriptions(envelope):
                routes[line] = subscriptions
        self._emit_lines(routes)

    def _end_open_scopes(self) -> None:
        """End the scopes of a child that was killed, innermost first."""
        routes: dict[bytes, Subscriptions] = {}
        for subscriptions, _, start in reversed(self._open_scopes.values()):
            end = start | {
                "timestamp": to_rfc3339(get_epoch_micros() + len(routes)),
                "scope_category": "end",
                "metadata": (start["metadata"] or {}) | {STATUS: "cancelled", UNFINISHED: True},
                "data_schema": None,
                "data": None,
            }
            routes[encode_record(end)] = subscriptions
        self._emit_lines(routes)

    def _emit_lines(self, routes: dict[bytes, Subscriptions]) -> None:
        adapt_filters = functools.partial(
            FilterChain.adapt_to_child,
            applied_names=self._applied_sanitizers,
            capture=settings.capture,
        )
        bus.emit_forwarded(routes, adapt_filters)

    def _select_subscriptions(self, envelope: Json) -> Subscriptions:
        uuid, parent_uuid = envelope["uuid"], envelope["parent_uuid"]
        if envelope.get("scope_category") == "end":
            return self._open_scopes.pop(uuid, ((),))[0]
        if parent_uuid in self._open_scopes:
            context = self._open_scopes[parent_uuid][1]
        else:
            parent = bus.open_scopes.get(parent_uuid)
            context = parent._recording_context if parent else DEFAULT_CONTEXT
        subscriptions = tuple(
            subscription
            for subscription in bus.select_subscriptions(envelope["category"], context)
            if subscription.settings.process_key not in self._skipped_keys
        )
        if envelope["kind"] == "scope":
            self._open_scopes[uuid] = subscriptions, context, envelope
        return subscriptions


# The child's side.


class _Forwarder:
    """Sends this process's events to its parent."""

    def __init__(self, parent: ParentAddress) -> None:
        self._parent = parent
        self._connection: Any = None
        self.subscription = create_subscription(
            SubscriptionSettings(
                name="the parent process",
                handler=self._send_batch,
                takes_batches=True,
                on_fork=(self._close_connection,),
                on_close=(self._close_connection,),
                shutdown_timeout=_TIMEOUT_SECONDS,
                # The parent may close its subscribers as soon as it has the result.
                result_timeout=_TIMEOUT_SECONDS,
            )
        )

    def _send_batch(self, events: Batch) -> None:
        jsonl = events.to_jsonl()
        try:
            if not self._connection:
                self._connection = connection.Client(self._parent.address)
                set_blocking(self._connection.fileno())
                connection.answer_challenge(self._connection, self._parent.authkey)
                connection.deliver_challenge(self._connection, self._parent.authkey)
                jsonl = _encode_subscribers_notice() + jsonl
            self._connection.send_bytes(jsonl)
            self._connection.recv_bytes()
        except (EOFError, OSError) as error:
            self._close_connection()
            raise OSError(f"the connection to the parent failed: {error!r}") from None

    def _close_connection(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


_forwarders: list[_Forwarder] = []


def is_forwarding() -> bool:
    return bool(_forwarders)


def start_forwarding(parent: ParentAddress) -> None:
    """Send all later events of this process to `parent`."""
    _forwarders.append(forwarder := _Forwarder(parent))
    attach_subscription(forwarder.subscription)


def send_subscribers_notice() -> None:
    """Tell the parent, if there is one, that this process's subscribers have changed."""
    for forwarder in _forwarders:
        bus.run_in_order(
            functools.partial(forwarder.subscription.enqueue_batch, _encode_subscribers_notice(), 0)
        )


def _encode_subscribers_notice() -> bytes:
    sanitizers = bus.filters.sanitizers if bus.filters else ()
    metadata: Json = {
        "subscribers": list(filter(None, get_subscriber_keys())),
        "sanitizers": [item.function_name for item in sanitizers if item.is_reimported],
    }
    uuid, timestamp = generate_uuid(perf_counter_ns()), to_rfc3339(get_epoch_micros())
    return encode_notice(_SUBSCRIBERS_NOTICE, uuid, timestamp, metadata)


register_at_fork(after_in_child=listen_for_children.cache_clear)
