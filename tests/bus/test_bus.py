"""Events are delivered in order, subscribers are independent, and losses are counted."""

import asyncio
import gc
import threading

import pytest
import trio

import relay
from tests.support import (
    make_response,
    posix_only,
    record_llm_call,
    record_tool_call,
    validate_trajectory,
    wait_until,
)

on_each_loop = pytest.mark.parametrize(
    "run_loop", [lambda main: asyncio.run(main()), trio.run], ids=["asyncio", "trio"]
)


class BlockedSubscriber(relay.Subscriber):
    """Blocks in ``on_event`` until ``unblocked`` is set."""

    def __init__(self, **options):
        super().__init__(**options)
        self.unblocked, self.events = threading.Event(), []

    def on_event(self, event):
        self.unblocked.wait(60)
        self.events.append(event)


def emit_marks(count, size=0):
    for n in range(count):
        relay.mark("m", {"n": n, "padding": "x" * size})


def get_mark_numbers(events):
    return [event.data["n"] for event in events if event.name == "m"]


def test_events_arrive_without_a_flush():
    arrived = threading.Event()
    with relay.subscribe(lambda event: arrived.set()):
        emit_marks(1)
        assert arrived.wait(30)


def test_a_blocked_subscriber_delays_no_other_and_later_receives_every_event(captured_events):
    with BlockedSubscriber(buffer_bytes=10_000) as subscriber:
        emit_marks(5000, size=100)
        assert get_mark_numbers(captured_events.events) == list(range(5000))
        assert not relay.flush(0.05)
        assert subscriber.stats.pending == 5000
        subscriber.unblocked.set()
        assert relay.flush()
    assert get_mark_numbers(subscriber.events) == list(range(5000))


@pytest.mark.stress
def test_a_blocked_subscriber_uses_bounded_memory(run_program):
    stdout, _ = run_program("""
        import re, threading
        def get_peak_rss_mib():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        unblocked, received = threading.Event(), []
        relay.subscribe(lambda event: (unblocked.wait(), received.append(event.data["n"])))
        before = get_peak_rss_mib()
        for n in range(200_000):
            relay.mark("m", {"n": n, "text": "x" * 1000})
        relay.flush(0.5)
        print(get_peak_rss_mib() - before)
        unblocked.set()
        assert relay.flush(100) and received == list(range(200_000))
    """)
    assert int(stdout) < 100


def test_a_raising_subscriber_receives_later_events_and_is_reported_once(
    captured_events, log_messages
):
    received = []

    def raise_on_odd(event):
        received.append(event.data["n"])
        if event.data["n"] % 2:
            raise SystemExit("odd")

    with relay.subscribe(raise_on_odd) as subscriber:
        emit_marks(100)
        assert not relay.flush()
    assert received == get_mark_numbers(captured_events.events) == list(range(100))
    assert (subscriber.stats.delivered, subscriber.stats.failed) == (50, 50)
    assert len(log_messages) == 1 and "raise_on_odd" in log_messages[0]


@pytest.mark.parametrize("options", [{"overflow": "drop"}, {"spill_bytes": 30_000}])
def test_dropped_events_are_counted_and_reported_by_loss_marks(options, log_messages):
    with BlockedSubscriber(buffer_bytes=20_000, **options) as subscriber:
        with relay.agent("run"):
            for n in range(1000):
                record_tool_call("t", {"n": n})
        assert not relay.flush(0.05)
        subscriber.unblocked.set()
        assert not relay.flush()
        record_tool_call("afterwards")
    stats, events = subscriber.stats, subscriber.events
    assert stats.dropped and (stats.delivered + stats.dropped, stats.pending) == (2004, 0)
    assert (
        sum(event.metadata["dropped"] for event in events if event.name == "relay.loss")
        == stats.dropped
    )
    starts, ends = (
        {event.uuid for event in events if event.scope_category == phase}
        for phase in ("start", "end")
    )
    assert starts == ends and events[-1].name == "afterwards"
    assert [event.micros for event in events] == sorted({event.micros for event in events})
    assert validate_trajectory(relay.to_atif(events))["extra"]["dropped_events"] == stats.dropped
    assert "its buffer is full" in log_messages[0]


def test_a_subscriber_cannot_mutate_the_events_of_another(captured_events):
    with relay.subscribe(lambda event: event.data.clear()):
        emit_marks(3)
    assert get_mark_numbers(captured_events.events) == [0, 1, 2]


def test_batches_are_filtered_by_category_and_omit_scopes_started_earlier():
    class BatchSubscriber(relay.Subscriber):
        def __init__(self):
            super().__init__(categories=["tool", None])
            self.names = []

        def on_batch(self, events):
            assert len(events) == events.to_jsonl().count(b"\n")
            self.names += [event.name for event in events]

    with relay.subscribe(lambda event: None), relay.tool("open before") as open_scope:
        with BatchSubscriber() as subscriber:
            open_scope.end()
            with relay.agent("a"):
                record_tool_call("t")
                relay.mark("plain")
                relay.mark("guard", category="guardrail")
        record_tool_call("after")
    assert subscriber.names == ["t", "t", "plain"]


async def test_local_subscribers_isolate_concurrent_runs():
    async def run_agent(name):
        async with relay.AtifExporter(name, local=True) as exporter, relay.agent(name):
            for turn in range(3):
                await asyncio.to_thread(record_llm_call, f"{name} {turn}", make_response("ok"))
        return [step["message"] for step in exporter.export()["steps"] if step["source"] == "user"]

    names = [f"run{n}" for n in range(20)]
    assert await asyncio.gather(*map(run_agent, names)) == [
        [f"{name} {n}" for n in range(3)] for name in names
    ]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_async_subscriber_runs_on_the_loop_that_registered_it(backend):
    import anyio

    thread_ids = []

    async def handle_event(event):
        await anyio.sleep(0)
        thread_ids.append(threading.get_ident())

    async def main():
        async with relay.subscribe(handle_event):
            emit_marks(10)
            assert await relay.aflush()
            emit_marks(10)

    anyio.run(main, backend=backend)
    assert thread_ids == [threading.get_ident()] * 20


@on_each_loop
def test_an_async_subscriber_outlives_its_loop(run_loop):
    import anyio

    received, subscribers = [], []

    async def handle_event(event):
        await anyio.sleep(0.001)
        received.append(event)

    async def run_first_loop():
        subscribers.append(relay.subscribe(handle_event))
        emit_marks(100)
        while not received:
            await anyio.sleep(0.001)

    async def run_second_loop():
        emit_marks(100)

    run_loop(run_first_loop)
    run_loop(run_second_loop)
    subscribers[0].deregister()
    assert get_mark_numbers(received) == list(range(100)) * 2


def test_events_are_delivered_after_the_loop_stops_without_closing():
    received = []

    async def handle_event(event):
        received.append(event)

    async def register_subscriber():
        return relay.subscribe(handle_event)

    loop = asyncio.new_event_loop()
    with loop.run_until_complete(register_subscriber()):
        emit_marks(5)
        assert relay.flush()
    loop.close()
    assert get_mark_numbers(received) == list(range(5))


def test_events_from_several_event_loops_are_delivered_in_order(captured_events):
    received = []

    async def handle_event(event):
        received.append(event)

    async def emit_from_loop():
        emit_marks(200)

    with relay.subscribe(lambda event: handle_event(event)):
        threads = [threading.Thread(target=lambda: asyncio.run(emit_from_loop())) for _ in range(5)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert received == captured_events.events and len(received) == 1000


async def test_a_flush_that_would_deadlock_returns_false():
    flush_results = []

    async def flush_from_handler(event):
        flush_results.append(await relay.aflush(None))

    with relay.subscribe(lambda event: flush_results.append(relay.flush(None))):
        emit_marks(1)
    async with relay.subscribe(flush_from_handler):
        emit_marks(1)
        flush_results.append(relay.flush(None))
    assert flush_results == [False] * 3


@on_each_loop
def test_events_can_be_read_from_an_async_iterator(run_loop):
    async def main():
        with pytest.raises(KeyError):
            async with relay.events(categories=[None]) as stream:
                emit_marks(3)
                assert get_mark_numbers([await anext(stream) for _ in range(2)]) == [0, 1]
                raise KeyError
        async with relay.events() as stream:
            emit_marks(50)
            stream.deregister()
            assert get_mark_numbers([event async for event in stream]) == list(range(50))

    run_loop(main)


def test_events_emitted_inside_a_subscriber_are_not_recorded(captured_events):
    async def call_judge_model(event):
        record_llm_call("is this fine?", make_response("yes"))

    with (
        relay.subscribe(lambda event: record_tool_call("inner")),
        relay.subscribe(call_judge_model),
    ):
        emit_marks(1)
    assert [event.name for event in captured_events.events] == ["m"]


@posix_only
def test_finalizers_and_signal_handlers_can_emit_events(captured_events, run_program):
    class MarkingFinalizer:
        def __del__(self):
            relay.mark("finalized")

    thresholds = gc.get_threshold()
    gc.set_threshold(5)
    try:
        for _ in range(500):
            cycle = MarkingFinalizer()
            cycle.itself = cycle
            record_tool_call("t", {"a": [[], []]})
        del cycle
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    wait_until(lambda: len(captured_events.marks()) == 500)
    run_program("""
        import signal
        received, ticks = [], []
        relay.subscribe(received.append)
        signal.signal(signal.SIGALRM, lambda *_: (ticks.append(1), relay.mark("tick")))
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        scope_count = 0
        while len(ticks) < 200:
            with relay.scope("s"):
                scope_count += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert relay.flush() and len(received) == 2 * scope_count + len(ticks)
    """)


def test_an_invalid_subscriber_raises_on_registration(tmp_path):
    with pytest.raises(TypeError, match="on_event, on_batch or on_run"):
        relay.Subscriber().register()
    with pytest.raises(ValueError, match="'tools'"):
        relay.subscribe(print, categories=["tools"])
    with pytest.raises(IsADirectoryError):
        relay.JsonlSink(tmp_path).register()


async def test_a_stream_can_be_read_by_another_task_or_after_its_block():
    async def read_numbers(stream):
        return get_mark_numbers([event async for event in stream])

    async with relay.events() as first, relay.events() as second:
        reader = asyncio.create_task(read_numbers(first))
        emit_marks(3)
    assert await reader == await read_numbers(second) == [0, 1, 2]


@on_each_loop
def test_a_stream_keeps_unread_events_that_do_not_fit_in_memory(run_loop):
    async def main():
        async with relay.events() as stream:
            emit_marks(200, size=100_000)
            assert relay.flush() and await relay.aflush()
        assert get_mark_numbers([event async for event in stream]) == list(range(200))

    run_loop(main)


async def test_a_full_stream_counts_and_marks_the_events_that_it_drops(log_messages):
    async with relay.events(overflow="drop", buffer_bytes=10_000) as stream:
        for _ in range(10):
            emit_marks(1, size=3000)
            relay.flush()
    *marks, loss = [event async for event in stream]
    assert (loss.name, loss.metadata["dropped"]) == ("relay.loss", 10 - len(marks))
    assert (stream.stats.delivered, stream.stats.dropped) == (len(marks), 10 - len(marks))
    assert not stream.stats.failed and "dropped" in log_messages[0]


@pytest.mark.parametrize("is_wrapped", [False, True])
@on_each_loop
def test_retrying_retries_a_coroutine_function(run_loop, log_messages, is_wrapped):
    class RetryingSubscriber(relay.Subscriber):
        async def on_event(self, event):
            attempt = (lambda name: send_name(name)) if is_wrapped else send_name
            results.append(await self.retrying(attempt, event.name))

    async def send_name(name):
        attempts.append(name)
        if len(attempts) < 3:
            raise ConnectionRefusedError
        return "sent"

    async def main():
        async with RetryingSubscriber():
            emit_marks(1)

    attempts, results = [], []
    run_loop(main)
    assert (attempts, results) == (["m"] * 3, ["sent"]) and "will retry" in log_messages[0]


async def test_retrying_a_coroutine_function_stops_at_shutdown(log_messages):
    class RetryingSubscriber(relay.Subscriber):
        async def on_event(self, event):
            await self.retrying(refuse_connection)

    async def refuse_connection():
        raise ConnectionRefusedError

    async with RetryingSubscriber(shutdown_timeout=0.05) as subscriber:
        emit_marks(1)
    await relay.aflush()
    assert subscriber.stats.failed == 1


def test_an_exit_at_any_point_of_deregister_still_closes_the_subscriber(run_program):
    stdout, stderr = run_program("""
        import itertools, sys

        class ClosingSubscriber(relay.Subscriber):
            def on_event(self, event):
                self.event_name = event.name

            def on_close(self):
                sys.stdout.write(self.event_name + "\\n")

        def exit_at_index(frame, event, argument):
            # A signal handler can run on entering a function, or after a call into C.
            if event in ("call", "c_return") and next(call_indexes) == exit_index:
                sys.exit()

        for exit_index in itertools.count():
            subscriber, call_indexes = ClosingSubscriber().register(), itertools.count()
            relay.mark("step")
            try:
                sys.setprofile(exit_at_index)
                subscriber.deregister()
                sys.setprofile(None)
                break
            except SystemExit:
                pass
        sys.stdout.write(f"{exit_index + 1}\\n")
    """)
    (subscriber_count,) = [int(line) for line in stdout.split() if line != "step"]
    assert stdout.count("step") == subscriber_count > 20 and not stderr


async def test_a_lambda_that_returns_a_coroutine_runs_on_the_registering_loop():
    thread_ids = []

    async def handle_event(event):
        thread_ids.append(threading.get_ident())

    async with relay.subscribe(lambda event: handle_event(event)):
        emit_marks(3)
    assert thread_ids == [threading.get_ident()] * 3


def test_a_subscriber_registered_under_trio_runs_under_trio_after_the_loop_ends():
    received = []

    async def handle_event(event):
        await trio.sleep(0)
        received.append(event)

    async def register_subscriber():
        return relay.subscribe(handle_event)

    with trio.run(register_subscriber):
        emit_marks(3)
    assert get_mark_numbers(received) == [0, 1, 2]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_handler_that_outlasts_its_loop_is_cancelled_once(backend, log_messages):
    import anyio

    started_names, subscribers = [], []

    async def hang_on_first(event):
        started_names.append(event.name)
        if event.name == "first":
            await anyio.sleep_forever()

    async def main():
        subscribers.append(relay.subscribe(hang_on_first, shutdown_timeout=0.2))
        relay.mark("first")
        relay.mark("second")
        while not started_names:
            await anyio.sleep(0.001)

    anyio.run(main, backend=backend)
    (subscriber,) = subscribers
    assert not subscriber.flush()
    subscriber.deregister()
    assert started_names == ["first", "second"]
    assert (subscriber.stats.delivered, subscriber.stats.failed, len(log_messages)) == (1, 1, 1)


def test_shutdown_timeout_limits_the_wait_for_a_plain_function(log_messages):
    release = threading.Event()
    with relay.subscribe(lambda event: release.wait(), shutdown_timeout=0.05) as subscriber:
        relay.mark("blocked")
    assert subscriber.stats.pending == 1
    assert "shutdown_timeout=0.05" in log_messages[0]
    release.set()


def test_a_finalizer_that_runs_on_a_subscribers_thread_is_recorded(relay_capture):
    class Resource:
        def __del__(self):
            relay.mark("finalized")

    resources = [Resource()]
    resources[0].cycle = resources[0]

    def collect_garbage(event):
        resources.clear()
        gc.collect()
        relay.mark("from the subscriber")

    with relay.subscribe(collect_garbage):
        relay.mark("first")
    assert [mark.name for mark in relay_capture.marks()] == ["first", "finalized"]


def test_subscribe_is_a_decorator_with_options():
    names = []

    @relay.subscribe(categories=["tool"])
    def collect_name(event):
        names.append(event.name)

    with collect_name, relay.agent("planner"), relay.tool("weather"):
        pass
    assert names == ["weather", "weather"]
