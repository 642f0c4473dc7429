"""Parents, statuses and identifiers of scopes, under threads, asyncio and Trio."""

import asyncio
import concurrent.futures
import contextvars
import gc
import random
import threading
import time
import uuid
import weakref

import pytest
import trio

import relay
from relay._atof.constants import CATEGORIES
from tests.support import get_parent_names, get_status, posix_only


async def run_subagent(name, sleep):
    async with relay.agent(name):
        await sleep(0)
        async with relay.tool(f"{name}'s tool"):
            await sleep(0)


async def run_with_gather():
    await asyncio.gather(run_subagent("a", asyncio.sleep), run_subagent("b", asyncio.sleep))


async def run_with_task_group():
    async with asyncio.TaskGroup() as group:
        for name in "ab":
            group.create_task(run_subagent(name, asyncio.sleep))


async def run_with_nursery():
    async with trio.open_nursery() as nursery:
        for name in "ab":
            nursery.start_soon(run_subagent, name, trio.sleep)


@pytest.mark.parametrize(
    "run_subagents",
    [
        lambda: asyncio.run(run_with_gather()),
        lambda: asyncio.run(run_with_task_group()),
        lambda: trio.run(run_with_nursery),
    ],
    ids=["gather", "task group", "trio"],
)
def test_overlapping_subagents_are_siblings(captured_events, run_subagents):
    with relay.agent("root"):
        run_subagents()
    expected = {"root": None, "a": "root", "b": "root", "a's tool": "a", "b's tool": "b"}
    assert get_parent_names(captured_events.events) == expected


async def test_a_task_that_outlives_its_scope_keeps_it_as_parent(captured_events):
    async def emit_late_events():
        relay.mark("late mark")
        with relay.tool("late tool"):
            pass

    with relay.agent("root"), relay.scope("brief"):
        task = asyncio.create_task(emit_late_events())
    await task
    assert (
        get_parent_names(captured_events.events)["late tool"]
        == get_parent_names(captured_events.events)["late mark"]
        == "brief"
    )


def test_scopes_ended_out_of_order_or_twice_end_once(captured_events):
    with relay.agent("root"):
        a, b = relay.scope("a").__enter__(), relay.scope("b").__enter__()
        a.end()
        relay.mark("in b")
        b.end()
        a.end()
        b.__exit__(None, None, None)
        relay.mark("after")
    assert [event.name for event in captured_events.ends()] == ["a", "b", "root"]
    assert (
        get_parent_names(captured_events.events).items() >= {"in b": "b", "after": "root"}.items()
    )


async def test_a_scope_ended_by_another_task_stops_being_current(captured_events):
    async def end_scope(scope):
        scope.end()

    with relay.agent("root"), relay.scope("shared") as shared:
        await asyncio.create_task(end_scope(shared))
        relay.mark("after")
    assert get_parent_names(captured_events.events)["after"] == "root"
    assert len(captured_events.ends("shared")) == 1


def yield_inside_scope():
    with relay.scope("held"):
        yield 1
        yield 2


@pytest.mark.parametrize("exit_mode", ["break", "closed elsewhere", "collected"])
def test_an_abandoned_generator_cancels_its_open_scope(captured_events, exit_mode):
    with relay.agent("root"):
        if exit_mode == "break":
            for _ in yield_inside_scope():
                break
        else:
            generator = yield_inside_scope()
            next(generator)
            if exit_mode == "closed elsewhere":
                contextvars.Context().run(generator.close)
            else:
                cycle = [generator]
                cycle.append(cycle)
                del generator, cycle
                gc.collect()
        relay.mark("after")
    assert get_parent_names(captured_events.events)["after"] == "root"
    assert [get_status(event) for event in captured_events.ends("held")] == ["cancelled"]


async def test_a_scope_in_a_finalized_async_generator_is_not_the_parent_of_later_tasks(
    captured_events,
):
    closed = asyncio.Event()

    async def yield_items():
        try:
            async with relay.scope("held"):
                yield 1
        finally:
            closed.set()

    async with relay.agent("root"):
        async for _ in yield_items():
            break
        await closed.wait()
        await asyncio.gather(run_subagent("a", asyncio.sleep))
    assert get_parent_names(captured_events.events)["a"] == "root"


async def test_threads_inherit_the_scope_only_through_to_thread_or_bind(captured_events):
    loop = asyncio.get_running_loop()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with relay.agent("root"), relay.tags(user_id="u1"):
            await asyncio.to_thread(relay.mark, "to_thread")
            await loop.run_in_executor(pool, relay.bind(relay.mark), "bound")
        await loop.run_in_executor(pool, relay.mark, "next job")
    assert get_parent_names(captured_events.events) == {
        "root": None,
        "to_thread": "root",
        "bound": "root",
        "next job": None,
    }
    assert [event.metadata for event in captured_events.marks()] == [{"user_id": "u1"}] * 2 + [None]


def test_a_bound_function_runs_in_several_threads_concurrently(captured_events):
    barrier = threading.Barrier(4)

    def run_job(n):
        with relay.tool(f"job {n}"):
            barrier.wait(10)

    with relay.agent("root"), concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(relay.bind(run_job), range(4)))
    assert [get_parent_names(captured_events.events)[f"job {n}"] for n in range(4)] == ["root"] * 4


def test_an_error_is_recorded_and_propagates_unchanged(captured_events):
    error = ValueError("no such city")
    with pytest.raises(ValueError) as raised, relay.llm("m", {"messages": []}) as call:
        call.output = {"choices": []}
        raise error
    assert raised.value is error and error.__context__ is None
    (end,) = captured_events.ends()
    details = end.metadata["relay.error"]
    assert (get_status(end), end.data, end.data_schema) == ("error", None, None)
    assert (details["type"], details["message"]) == ("ValueError", "no such city")
    assert "raise error" in details["traceback"]


async def test_cancellation_is_not_failure(captured_events):
    with pytest.raises(TimeoutError):
        async with relay.agent("outer"), asyncio.timeout(0), relay.tool("slow"):
            await asyncio.Event().wait()
    with pytest.raises(KeyboardInterrupt), relay.tool("interrupted"):
        raise KeyboardInterrupt
    with pytest.raises(SystemExit), relay.agent("clean exit"):
        raise SystemExit(0)
    assert [get_status(end) for end in captured_events.ends()] == [
        "cancelled",
        "error",
        "cancelled",
        "ok",
    ]


def test_trio_cancellation_is_recorded_as_cancelled(captured_events):
    async def main():
        with trio.move_on_after(0):
            async with relay.tool("slow"):
                await trio.sleep_forever()

    trio.run(main)
    assert [get_status(end) for end in captured_events.ends()] == ["cancelled"]


def test_identifiers_are_ordered_uuid7_and_do_not_change_the_random_state(captured_events):
    state = random.getstate()
    for _ in range(2000):
        relay.mark("tick")
    ids = [uuid.UUID(event.uuid) for event in captured_events.events]
    assert random.getstate() == state
    assert ids == sorted(set(ids))
    assert {(identifier.version, identifier.variant) for identifier in ids} == {(7, uuid.RFC_4122)}
    assert abs((ids[0].int >> 80) - captured_events.events[0].micros / 1000) < 1000


@posix_only
def test_processes_that_seed_random_and_fork_share_no_identifier(run_program, tmp_path):
    run_program("""
        import os, random
        relay.JsonlSink("log.jsonl").register()
        relay.mark("before")
        children = [os.fork() for _ in range(2)]
        random.seed(0)
        for _ in range(500):
            relay.mark("tick")
        for child in filter(None, children):
            try:
                os.waitpid(child, 0)
            except ChildProcessError:
                pass
    """)
    assert len({event.uuid for event in relay.read(tmp_path / "log.jsonl")}) == 2001


def test_time_increases_strictly_when_the_wall_clock_steps_back(captured_events, monkeypatch):
    with relay.scope("outer"):
        relay.flush()
        before = time.time_ns()
        monkeypatch.setattr(time, "time_ns", lambda: before - 3600 * 10**9)
        threads = [
            threading.Thread(target=lambda: [relay.mark("m") for _ in range(500)]) for _ in range(4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    times = [event.micros for event in captured_events.events]
    assert times == sorted(set(times))
    assert times[-1] - times[0] < 60e6


def test_every_category_records_its_profile_and_attributes(captured_events):
    for category in CATEGORIES:
        subtype = "acme.audit" if category == "custom" else None
        flags = ["remote", "acme.x", "parallel", "remote"]
        with relay.scope(category, category=category, subtype=subtype, attributes=flags):
            pass
    with relay.llm("gpt-x", {"messages": [], "stream": True}), relay.tool("t", call_id="c1"):
        pass
    for start in captured_events.starts():
        (end,) = (event for event in captured_events.ends() if event.uuid == start.uuid)
        for field in ("name", "category", "attributes", "parent_uuid", "category_profile"):
            assert getattr(start, field) == getattr(end, field)
    assert captured_events.starts()[0].attributes == ("acme.x", "parallel", "remote")
    assert captured_events.starts("custom")[0].category_profile == {"subtype": "acme.audit"}
    assert captured_events.starts("t")[0].category_profile == {"tool_call_id": "c1"}
    (llm,) = captured_events.starts("gpt-x")
    assert (llm.category_profile, llm.attributes) == ({"model_name": "gpt-x"}, ("streaming",))
    assert llm.data_schema == {"name": "openai/chat-completions", "version": "1"}


def test_values_that_are_not_objects_are_wrapped(captured_events):
    with relay.tool("t", "text") as call:
        call.output = [1]
    assert [event.data for event in captured_events.events] == [{"input": "text"}, {"result": [1]}]
    assert {event.data_schema["name"] for event in captured_events.events} == {"relay/value"}


def test_start_and_end_do_not_make_a_scope_current(captured_events):
    with relay.agent("root") as root:
        detached = relay.tool("detached").start()
        assert relay.current() is root
        with relay.scope("child", parent=detached), relay.agent("new run", parent=None):
            pass
        detached.end("done")
    assert get_parent_names(captured_events.events) == {
        "root": None,
        "detached": "root",
        "child": "detached",
        "new run": None,
    }
    assert captured_events.ends("detached")[0].data == {"result": "done"}
    assert captured_events.starts("root")[0].uuid == root.uuid


def test_tags_and_metadata_are_merged_and_disabled_suppresses_events(captured_events):
    with relay.tags(session_id="s", user_id="a"), relay.tags(user_id="b"):
        with relay.scope("tagged", metadata={"step": 1}) as scope:
            scope.metadata["score"] = 0.5
        with relay.disabled(), relay.scope("hidden"):
            relay.mark("hidden too")
    tagged = {"session_id": "s", "user_id": "b", "step": 1}
    assert [event.metadata for event in captured_events.events] == [tagged, tagged | {"score": 0.5}]


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda: relay.scope("s", category="custom"), "subtype"),
        (lambda: relay.mark("m", category="custom"), "subtype"),
        (lambda: relay.scope("s", category="tools"), "unknown category"),
        (lambda: relay.tool(3), "must be a string"),
        (lambda: relay.tool().__enter__(), "name is required"),
        (lambda: relay.tool("t", callid="x"), "callid"),
        (lambda: relay.tool("t", parent="uuid"), "parent"),
        (lambda: relay.tool("t", metadata=[1]), "mapping"),
        (lambda: relay.tool(exclude=["pasword"])(lambda password: 0), "pasword"),
    ],
)
def test_invalid_arguments_raise_immediately(invalid_call, expected_message):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        invalid_call()


def test_without_subscribers_scopes_still_nest_and_nothing_is_read():
    class UnreadablePayload(dict):
        def __getattribute__(self, name):
            pytest.fail("the payload was accessed")

    with relay.agent("a", UnreadablePayload()) as outer, relay.tool("t") as inner:
        assert relay.current() is inner
        assert outer.uuid == outer.uuid != inner.uuid


def test_no_argument_or_scope_is_kept_alive(captured_events):
    class Argument:
        pass

    with relay.scope("service"):
        argument = Argument()
        with relay.agent("run", {"argument": argument}) as run:
            references = [weakref.ref(argument), weakref.ref(run)]
            del argument
            assert references[0]() is None
        del run
        assert references[1]() is None


async def test_tags_and_disabled_end_with_a_generator_that_is_closed_elsewhere(captured_events):
    async def yield_items():
        with relay.tags(user_id="ann"), relay.disabled():
            yield 1

    await anext(items := yield_items())
    await asyncio.ensure_future(items.aclose())
    relay.mark("after")
    assert [event.metadata for event in captured_events.events] == [None]


def test_abandoned_generators_do_not_retain_their_scopes():
    def yield_items():
        with relay.scope("held") as scope:
            yield weakref.ref(scope)

    references = [next(yield_items()) for _ in range(10)]
    gc.collect()
    assert sum(ref() is not None for ref in references) <= 1


def test_large_metadata_does_not_hide_a_failure(captured_events):
    with pytest.raises(KeyError), relay.tool("t", metadata={"rows": ["x" * 100] * 20_000}):
        raise KeyError
    assert get_status(captured_events.ends()[0]) == "error"
