"""Opens, flushes and closes subscriptions."""

from _thread import TIMEOUT_MAX
from collections.abc import Iterable
from time import monotonic

from relay._bus.dispatcher import bus
from relay._bus.recording_context import DEFAULT_CONTEXT, disable_recording, recording_context
from relay._bus.reporting import log_warning
from relay._bus.shutdown.hooks import install_hooks, update_signal_watcher
from relay._bus.subscription import Subscription, SubscriptionSettings

FLUSH_TIMEOUT = 30.0


def create_subscription(settings: SubscriptionSettings) -> Subscription:
    return Subscription(settings, disable_recording, bus.remove_subscription)


def attach_subscription(subscription: Subscription, *, is_local: bool = False) -> None:
    bus.attach_subscription(subscription, install_hooks, is_local=is_local)
    if is_local:
        _update_local_subscriptions(subscription)
    update_signal_watcher()


def detach_subscription(subscription: Subscription) -> None:
    """Stop routing events to `subscription`. It goes on delivering the earlier ones."""
    bus.detach_subscription(subscription)
    if subscription in recording_context.get().local_subscriptions:
        _update_local_subscriptions()
    update_signal_watcher()


def _update_local_subscriptions(*added: Subscription) -> None:
    context = recording_context.get()
    attached = (item for item in context.local_subscriptions if item.is_attached)
    context = context._replace(local_subscriptions=(*attached, *added))
    recording_context.set(DEFAULT_CONTEXT if context == DEFAULT_CONTEXT else context)


def wait_for_close(subscription: Subscription) -> None:
    """Block until a detached subscription has finished, unless it is stalled or would deadlock."""
    if subscription.is_finished or not subscription.can_wait():
        return
    bus.wait_for_dispatch(FLUSH_TIMEOUT)
    if not subscription.wait_until_finished(monotonic() + TIMEOUT_MAX):
        settings = subscription.settings
        log_warning(
            (id(subscription), "stalled"),
            f"Subscriber {settings.name} has {subscription.get_stats().pending} pending events: one"
            f" call has exceeded shutdown_timeout={settings.shutdown_timeout:g} seconds",
        )


def flush_subscriptions(subscriptions: Iterable[Subscription], timeout: float | None) -> bool:
    """Wait for the events so far, and return whether `subscriptions` delivered every one."""
    deadline = monotonic() + (TIMEOUT_MAX if timeout is None else timeout)
    subscriptions = list(subscriptions)
    if not subscriptions or not bus.is_started:
        return True
    positions: dict[Subscription, int] = {}

    def read_positions() -> None:
        for subscription in subscriptions:
            subscription.buffer.report_loss()
            positions[subscription] = subscription.buffer.position

    # Only the dispatcher knows the positions, so it gets 20 ms even when the timeout is zero.
    if not bus.run_in_order(read_positions, max(deadline, monotonic() + 0.02)):
        return False
    is_complete = True
    for subscription, position in positions.items():
        is_complete &= subscription.wait_for_position(position, deadline, skip_if_stalled=False)
        is_complete &= not (subscription.buffer.dropped_count or subscription.runner.failed_count)
    return is_complete
