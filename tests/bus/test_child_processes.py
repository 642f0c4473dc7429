"""Events of the children of `multiprocessing` reach the parent's subscribers, once each."""

import collections
import json

import pytest

import relay
from tests.support import posix_only

START_METHODS = ["spawn", "forkserver"]
PRELUDE = """
    import concurrent.futures, multiprocessing, os, sys
    context = multiprocessing.get_context(sys.argv[1])

    @relay.tool
    def square(number):
        return number * number
"""


def count_names(path):
    return collections.Counter(json.loads(line)["name"] for line in path.read_text().splitlines())


@pytest.mark.parametrize("start_method", START_METHODS)
@pytest.mark.parametrize("instrumentation", ["relay.instrument()", "relay.tags()"])
def test_worker_events_reach_the_parents_subscribers(
    run_program, tmp_path, start_method, instrumentation
):
    source = f"""{PRELUDE}
    if __name__ == "__main__":
        events = []
        with relay.JsonlSink("log.jsonl"), relay.subscribe(events.append), {instrumentation}:
            with relay.tags(user="u1"), relay.agent("planner"), context.Pool(2) as pool:
                pool.map(square, range(4))
                relay.flush()
                print(len(events))
    """
    assert run_program(source, start_method) == ("9\n", "")
    (run,) = relay.runs(tmp_path / "log.jsonl")
    tools = run.spans[0].children
    assert sorted(tool.output for tool in tools) == [0, 1, 4, 9]
    assert all(tool.tags["user"] == "u1" for tool in tools)


def test_an_event_stream_gets_the_events_of_a_child_that_has_its_own_stream(run_program):
    source = f"""{PRELUDE}
    import asyncio

    async def read_names(job):
        async with relay.events() as stream:
            job()
        return [event.name async for event in stream]

    def run_child():
        assert asyncio.run(read_names(lambda: square(2))) == ["square"] * 2

    def spawn_child():
        (child := context.Process(target=run_child)).start()
        child.join()

    if __name__ == "__main__":
        print(*asyncio.run(read_names(spawn_child)))
    """
    assert run_program(source, "spawn") == ("square square\n", "")


@pytest.mark.parametrize("start_method", ["fork", *START_METHODS])
def test_a_pool_created_before_the_subscriber_forwards_events(run_program, start_method):
    source = f"""{PRELUDE}
    if __name__ == "__main__":
        with context.Pool(1) as pool, relay.instrument():
            for number in range(3):
                events = []
                with relay.subscribe(events.append, local=True), relay.agent("planner"):
                    pool.apply(square, [number])
                print(*(event.name for event in events))
    """
    assert run_program(source, start_method) == ("planner square square planner\n" * 3, "")


@pytest.mark.parametrize("start_method", START_METHODS)
def test_subscribers_and_sanitizers_of_both_processes_apply_once(
    run_program, tmp_path, start_method
):
    source = f"""{PRELUDE}
    import attrs
    def add_suffix(suffix):
        return lambda event: attrs.evolve(event, name=event.name + suffix)

    def run_job(number):
        square(number)
        with relay.JsonlSink("main.jsonl"):
            square(number)

    relay.sanitize(add_suffix("-import"))
    relay.JsonlSink("import.jsonl").register()
    exporter = relay.AtifExporter().register()
    if __name__ == "__main__":
        relay.sanitize(add_suffix("-main"), categories=["tool"])
        with relay.JsonlSink("main.jsonl"), relay.agent("planner"):
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                pool.submit(run_job, 2).result()
        print(exporter.export_json().count('"function_name": "square-import-main"') > 0)
    """
    assert run_program(source, start_method) == ("True\n", "")
    assert count_names(tmp_path / "import.jsonl") == {"planner-import": 2, "square-import": 4}
    assert count_names(tmp_path / "main.jsonl") == {
        "planner-import": 2,
        "square-import-main": 2,
        "square-import": 2,
    }


@pytest.mark.parametrize("start_method", START_METHODS)
def test_the_settings_of_the_parent_apply(run_program, tmp_path, start_method):
    source = f"""{PRELUDE}
    @relay.tool
    def echo(text):
        return text.encode() + b"\\0"

    if __name__ == "__main__":
        relay.configure(redact=relay.Redaction(patterns=["ticket-[0-9]+"]))
        with relay.JsonlSink("log.jsonl"), context.Pool(1) as pool:
            pool.apply(echo, ["see ticket-1234"])
            relay.configure(capture=False)
            pool.apply(echo, ["confidential"])
    """
    run_program(source, start_method)
    payloads = [event.data for event in relay.read(tmp_path / "log.jsonl")]
    assert (payloads[0], payloads[2:]) == ({"text": "see [REDACTED]"}, [None, None])


@pytest.mark.parametrize("start_method", START_METHODS)
@pytest.mark.parametrize("nested_method", ["fork", "spawn"])
def test_events_of_an_unjoined_grandchild_are_delivered(
    run_program, tmp_path, start_method, nested_method
):
    source = f"""{PRELUDE}
    def start_grandchild():
        square(1)
        multiprocessing.get_context({nested_method!r}).Process(target=square, args=[2]).start()

    if __name__ == "__main__":
        relay.JsonlSink("log.jsonl").register()
        context.Process(target=start_grandchild).start()
    """
    assert run_program(source, start_method) == ("", "")
    assert count_names(tmp_path / "log.jsonl") == {"square": 4}


def test_relay_run_returns_the_programs_classes_from_a_worker(run_cli, tmp_path):
    (tmp_path / "agent.py").write_text(
        "import multiprocessing\n"
        "class Result: pass\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(type(pool.apply(Result)) is Result)\n"
    )
    assert run_cli("run", "agent.py")[0] == "True\n"


@pytest.mark.parametrize("start_method", START_METHODS)
def test_a_list_subscribed_at_import_gets_worker_events(run_program, start_method):
    source = f"""{PRELUDE}
    events = []
    relay.subscribe(events.append)
    if __name__ == "__main__":
        with context.Pool(1) as pool:
            pool.apply(square, [2])
        relay.flush()
        print(len(events))
    """
    assert run_program(source, start_method) == ("2\n", "")


def test_different_lambdas_are_not_copies_of_one_subscriber(run_program):
    source = f"""{PRELUDE}
    relay.subscribe(lambda event: None)
    if __name__ == "__main__":
        with relay.subscribe(lambda event: print(event.name)), context.Pool(1) as pool:
            pool.apply(square, [2])
    """
    assert run_program(source, "spawn") == ("square\nsquare\n", "")


def test_a_child_starts_when_the_main_module_subclasses_redaction(run_program, tmp_path):
    source = f"""{PRELUDE}
    class TicketRedaction(relay.Redaction):
        pass

    if __name__ == "__main__":
        relay.configure(redact=TicketRedaction(patterns=["ticket-[0-9]+"]))
        relay.JsonlSink("log.jsonl").register()
        context.Process(target=relay.mark, args=["note", dict(text="ticket-12")]).start()
    """
    assert run_program(source, "spawn") == ("", "")
    assert [event.data for event in relay.read(tmp_path / "log.jsonl")] == [{"text": "[REDACTED]"}]


@posix_only
def test_the_parent_ends_the_scopes_of_a_killed_child(run_program):
    source = f"""{PRELUDE}
    import queue

    def kill_process():
        with relay.agent("outer"), relay.tool("inner"):
            relay.flush()
            os.kill(os.getpid(), 9)

    if __name__ == "__main__":
        events = queue.Queue()
        relay.subscribe(events.put)
        context.Process(target=kill_process).start()
        for _ in range(4):
            event = events.get(timeout=30)
            print(event.name, (event.metadata or dict()).get("relay.status"))
    """
    stdout, _ = run_program(source, "spawn")
    assert stdout == "outer None\ninner None\ninner cancelled\nouter cancelled\n"


@posix_only
def test_children_are_accepted_after_descriptors_ran_out(run_program):
    source = f"""{PRELUDE}
    import errno
    from multiprocessing import connection

    if __name__ == "__main__":
        original_accept = connection.Listener.accept

        def fail_once(listener):
            connection.Listener.accept = original_accept
            raise OSError(errno.EMFILE, "Too many open files")

        connection.Listener.accept = fail_once
        with relay.subscribe(lambda event: print(event.name)), context.Pool(1) as pool:
            pool.apply(square, [2])
    """
    assert run_program(source, "spawn") == ("square\nsquare\n", "")


@pytest.mark.parametrize("start_method", START_METHODS)
def test_a_subscriber_can_terminate_and_join_a_process(run_program, start_method):
    source = f"""{PRELUDE}
    import time

    def run_process(event):
        process = context.Process(target=time.sleep, args=[20])
        process.start()
        process.terminate()
        process.join(20)
        print(process.exitcode)

    if __name__ == "__main__":
        with relay.subscribe(run_process, shutdown_timeout=30):
            relay.mark("start")
    """
    assert run_program(source, start_method) == ("-15\n", "")


@pytest.mark.parametrize(
    "pool", ["context.Pool(1)", "concurrent.futures.ProcessPoolExecutor(1, context)"]
)
@pytest.mark.parametrize("start_method", ["forkserver", pytest.param("fork", marks=posix_only)])
def test_a_reused_pool_attributes_each_job_to_its_submitter(
    run_program, tmp_path, pool, start_method
):
    source = f"""{PRELUDE}
    if __name__ == "__main__":
        pool = None
        with relay.JsonlSink("log.jsonl"):
            for number, user in enumerate(["ada", "bob" * 5000]):
                with relay.tags(user=user), relay.agent("planner"):
                    pool = pool or {pool}
                    list(pool.map(square, [number]))
            list(pool.map(square, [2]))
            with pool:
                pass
    """
    assert run_program(source, start_method) == ("", "")
    runs = relay.runs(tmp_path / "log.jsonl")
    tools = [(run.name, span) for run in runs for span in run.walk() if span.category == "tool"]
    assert [(name, tool.output, tool.tags.get("user")) for name, tool in tools] == [
        ("planner", 0, "ada"),
        ("planner", 1, "bob" * 5000),
        ("agent", 4, None),
    ]


@pytest.mark.parametrize("is_created_first", [False, True])
def test_any_worker_can_run_the_first_job(run_program, tmp_path, is_created_first):
    source = f"""{PRELUDE}
    def block_first_worker(jobs_done):
        if multiprocessing.current_process().name.endswith("-1"):
            jobs_done.wait()

    def create_pool():
        return concurrent.futures.ProcessPoolExecutor(2, context, block_first_worker, [jobs_done])

    if __name__ == "__main__":
        jobs_done = context.Event()
        pool = {is_created_first} and create_pool()
        with relay.JsonlSink("log.jsonl"), relay.agent("planner"), pool or create_pool() as pool:
            list(pool.map(square, range(2)))
            jobs_done.set()
    """
    assert run_program(source, "forkserver") == ("", "")
    runs = relay.runs(tmp_path / "log.jsonl")
    assert [(run.name, run.totals.tool_calls) for run in runs] == [("planner", 2)]
