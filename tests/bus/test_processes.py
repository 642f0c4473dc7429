"""Exit, signals and forks, with real processes."""

import collections
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import relay
from tests.support import find_executable, get_status, read_jsonl, validate_trajectory, wait_until

BACKLOG_PROGRAM = """
    import sys, threading, time
    relay.JsonlSink("log.jsonl").register()
    relay.AtifSink("runs").register()
    relay.agent("left open", "the task").start()
    for n in range(20_000):
        relay.mark("m")
"""


@pytest.mark.parametrize(
    ("exit_statement", "exit_status"), [("pass", 0), ("sys.exit(3)", 3), ("1 / 0", 1)]
)
def test_exit_delivers_everything_and_ends_open_scopes(
    run_program, tmp_path, exit_statement, exit_status
):
    run_program(f"{BACKLOG_PROGRAM}\n    {exit_statement}", status=exit_status)
    events = list(relay.read(tmp_path / "log.jsonl"))
    assert len(events) == 20_002
    assert (events[-1].name, get_status(events[-1])) == ("left open", "cancelled")
    (path,) = (tmp_path / "runs").iterdir()
    assert validate_trajectory(json.loads(path.read_text()))["extra"]["incomplete"]


def test_a_call_is_priced_even_if_prices_first_load_during_exit(run_program, tmp_path):
    run_program("""
        relay.AtifSink("runs").register()
        with relay.llm("gpt-4.1", {"messages": []}) as call:
            call.output = {"content": "hi", "usage": {"prompt_tokens": 9, "completion_tokens": 1}}
    """)
    (path,) = (tmp_path / "runs").iterdir()
    assert json.loads(path.read_text())["final_metrics"]["total_cost_usd"] > 0


def test_events_from_other_exit_handlers_and_async_subscribers_arrive(run_program):
    stdout, stderr = run_program("""
        import asyncio, atexit
        atexit.register(lambda: relay.mark("from an earlier handler"))
        async def print_name(event):
            await asyncio.sleep(0.01)
            print(event.name)
        async def main():
            relay.subscribe(print_name)
            relay.mark("from the loop")
        asyncio.run(main())
    """)
    assert (stdout.splitlines(), stderr) == (["from the loop", "from an earlier handler"], "")


def test_a_hung_subscriber_does_not_hang_exit(run_program, tmp_path):
    _, stderr = run_program(
        f"{BACKLOG_PROGRAM}\n    relay.subscribe(lambda _: time.sleep(999)); relay.mark('x')"
    )
    assert "Exiting with 1 events not delivered" in stderr
    assert len(read_jsonl(tmp_path / "log.jsonl")) == 20_003


WAITING_PROGRAM = f"{BACKLOG_PROGRAM}\n    print('ready', flush=True); time.sleep(999)"


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_flushes_events_and_terminates_the_process(start_program, tmp_path, signal_number):
    process = start_program(WAITING_PROGRAM)
    process.stdout.readline()
    process.send_signal(signal_number)
    assert process.wait(60) == -signal_number
    assert len(read_jsonl(tmp_path / "log.jsonl")) == 20_002
    assert len(list(tmp_path.glob("runs/left_open-*.json"))) == 1


@pytest.mark.parametrize(
    "setup_statement",
    [
        "os.closerange(3, 4096); files = [open(f'{n}.txt', 'w') for n in range(20)]",
        "signal.signal(15, signal.signal(15, print))",
        # The signal is unblocked only in a thread that C code started.
        "libc = ctypes.CDLL(None); libc.pthread_create(ctypes.byref(ctypes.c_ulong()), 0,"
        " libc.pause, 0); signal.pthread_sigmask(signal.SIG_BLOCK, [15])",
    ],
)
def test_sigterm_flushes_events_despite_descriptor_and_signal_changes(
    start_program, tmp_path, setup_statement
):
    process = start_program(f"""
        import ctypes, os, signal, socket, time
        socket.setdefaulttimeout(5)
        class ClosingSubscriber(relay.Subscriber):
            def on_event(self, event):
                pass
            def on_close(self):
                print("closed", flush=True)
        ClosingSubscriber().register()
        {setup_statement}
        while not ctypes.pythonapi.PyOS_getsig(15):
            time.sleep(0.01)
        print(flush=True)
        time.sleep(999)
    """)
    process.stdout.readline()
    process.terminate()
    assert (process.communicate(timeout=30), process.returncode) == (("closed\n", ""), -15)
    assert not any(path.read_text() for path in tmp_path.glob("*.txt"))


def test_a_default_socket_timeout_does_not_start_the_kill_timer(run_program):
    stdout, _ = run_program("""
        import socket, time
        socket.setdefaulttimeout(5)
        relay.subscribe(print)
        time.sleep(1.5)  # Longer than the kill timer.
        print("alive")
    """)
    assert stdout == "alive\n"


def test_sigwait_receives_a_blocked_sigterm(start_program):
    process = start_program("""
        import signal
        relay.JsonlSink("log.jsonl").register()
        relay.mark("m")
        relay.flush()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print(flush=True)
        input()
        print(signal.sigwait([signal.SIGTERM]))
    """)
    process.stdout.readline()
    process.terminate()
    assert (process.communicate("\n", timeout=30)[0], process.returncode) == ("15\n", 0)


def test_nothing_runs_after_a_program_kills_its_own_group(run_program, tmp_path):
    source = f"{BACKLOG_PROGRAM}\n    import os; os.killpg(0, 15); print('after', flush=True)"
    assert run_program(source, status=-15, start_new_session=True)[0] == ""
    assert len(read_jsonl(tmp_path / "log.jsonl")) == 20_002


def test_an_exec_that_fails_after_shutdown_is_reported(run_program, tmp_path):
    (tmp_path / "script").write_text("no interpreter is named")
    (tmp_path / "script").chmod(0o700)
    _, stderr = run_program(
        f"{BACKLOG_PROGRAM}\n    import os; os.execv('script', ['script'])", status=1
    )
    assert "Recording was ended for an exec" in stderr


def test_a_process_blocked_in_c_terminates_with_its_run_saved(start_program, tmp_path):
    process = start_program("""
        import ctypes
        relay.AtifSink("runs").register()
        with relay.agent("stuck", "the task"):
            input()
            libc = ctypes.PyDLL(None)  # Its calls do not release the GIL.
            libc.system(b"echo blocked; exec cat >/dev/null")
    """)
    (path,) = wait_until(lambda: list(tmp_path.glob("runs/*.json")))
    print(file=process.stdin, flush=True)
    process.stdout.readline()
    process.terminate()
    assert process.wait(30) == -signal.SIGTERM
    assert "last events may be lost" in process.communicate()[1]
    trajectory = validate_trajectory(json.loads(path.read_text()))
    assert trajectory["extra"]["incomplete"] and trajectory["steps"][0]["message"] == "the task"


def test_the_main_thread_is_suspended_during_the_sigterm_flush(start_program):
    process = start_program("""
        import threading, time
        class ClosingSubscriber(relay.Subscriber):
            def on_event(self, event):
                pass
            def on_close(self):
                time.sleep(0.05)
                before = count
                time.sleep(0.2)
                print(count - before, flush=True)
        count = 0
        ClosingSubscriber().register()
        print(flush=True)
        while True:
            count += 1
    """)
    process.stdout.readline()
    process.terminate()
    assert (process.communicate(timeout=30)[0], process.returncode) == ("0\n", -signal.SIGTERM)


@pytest.mark.stress
@pytest.mark.parametrize(
    ("locking_statement", "closing_statement"),
    [
        ("import slow", "import slow"),
        ("logging.warning(SlowMessage())", "logging.warning('')"),
        ("bus.update_filters(lambda filters: wait_for_registry_waiter() or filters)", "pass"),
    ],
    ids=["import", "logging", "registry"],
)
def test_the_main_thread_releases_a_lock_that_the_sigterm_flush_needs(
    start_program, tmp_path, locking_statement, closing_statement
):
    (tmp_path / "slow.py").write_text("import __main__; __main__.wait_for_sigterm()")
    process = start_program(f"""
        import logging, signal, sys, threading
        from relay._bus.dispatcher import bus
        is_closing = threading.Event()
        def wait_for_sigterm():
            print(flush=True)
            while not is_closing.wait(0.001):
                pass
        def wait_for_registry_waiter():
            print(flush=True)
            code = bus.detach_subscription.__code__
            while all(frame.f_code is not code for frame in sys._current_frames().values()):
                pass
        class SlowMessage:
            def __str__(self):
                wait_for_sigterm()
                return ""
        class ClosingSubscriber(relay.Subscriber):
            def on_event(self, event):
                pass
            def on_close(self):
                is_closing.set()
                {closing_statement}
                print("closed", flush=True)
        ClosingSubscriber().register()
        relay.flush()
        {locking_statement}
        signal.pause()
    """)
    process.stdout.readline()
    process.terminate()
    stdout, stderr = process.communicate(timeout=30)
    assert (stdout, stderr.replace("WARNING:root:\n", "")) == ("closed\n", "")
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("exit_statement", "exit_status"),
    [
        ("os._exit(4)", 4),
        ("os.execvp('true', ['true'])", 0),
        ("os.kill(os.getpid(), 15); print('not reached')", -15),
        ("signal.signal(15, signal.SIG_DFL); signal.raise_signal(15)", -15),
    ],
)
def test_events_are_flushed_on_exits_that_skip_atexit(
    run_program, tmp_path, exit_statement, exit_status
):
    assert run_program(
        f"{BACKLOG_PROGRAM}\n    import os, signal; {exit_statement}", status=exit_status
    ) == ("", "")
    assert len(read_jsonl(tmp_path / "log.jsonl")) == 20_002


def test_os_exit_imported_by_name_flushes_events(run_program, tmp_path):
    source = "from os import _exit\nrelay.JsonlSink('log').register()\nrelay.mark('m')\n_exit(3)"
    run_program(source, status=3)
    assert [record["name"] for record in read_jsonl(tmp_path / "log")] == ["m"]


def test_recording_continues_after_a_failed_exec(run_program, tmp_path):
    run_program(f"""{BACKLOG_PROGRAM}
    import contextlib, os
    with contextlib.suppress(FileNotFoundError):
        os.execvp("no-such-program", ["x"])
    relay.mark("after")
    """)
    assert len(read_jsonl(tmp_path / "log.jsonl")) == 20_003


def test_sigint_during_exit_reports_the_undelivered_events(run_program, tmp_path):
    _, stderr = run_program(f"""{BACKLOG_PROGRAM}
    import atexit, os
    exiting = threading.Event()
    def interrupt(event):
        main = threading.main_thread().ident
        exiting.wait()
        while sys._current_frames()[main].f_code.co_name != "_wait_until":
            time.sleep(0.001)
        os.kill(os.getpid(), 2)
        time.sleep(999)
    relay.flush()
    relay.subscribe(interrupt)
    relay.mark("x")
    atexit.register(exiting.set)
    """)
    assert stderr == "Exiting with 1 events not delivered to interrupt\n"
    assert len(read_jsonl(tmp_path / "log.jsonl")) == 20_003


@pytest.mark.parametrize(("signal_number", "exit_status"), [(15, -15), (2, 3)])
def test_a_signal_during_scope_end_records_the_scope_as_cancelled(
    run_program, tmp_path, signal_number, exit_status
):
    source = f"""
        import os, sys, time
        relay.JsonlSink("log.jsonl").register()
        class BlockingError(Exception):
            def __str__(self):
                if not signalled:
                    signalled.append(__import__('posix').killpg(0, {signal_number}))
                    time.sleep(999)
                return ""
        signalled = []
        try:
            with relay.tool("t") as call:
                call.output = BlockingError()
        except KeyboardInterrupt:
            relay.mark("after")
            sys.exit(3)
    """
    run_program(source, status=exit_status, start_new_session=True)
    start, end, *_ = relay.read(tmp_path / "log.jsonl")
    assert (end.uuid, get_status(end)) == (start.uuid, "cancelled")


def test_the_programs_own_sigterm_handler_is_respected(start_program, tmp_path):
    process = start_program(
        "\n    import signal; signal.signal(15, lambda *_: sys.exit(7))" + WAITING_PROGRAM
    )
    process.stdout.readline()
    # CPython itself misses a signal that arrives just as a sleep begins, with or without Relay.
    wait_until(lambda: "nanosleep" in Path(f"/proc/{process.pid}/wchan").read_text())
    process.terminate()
    assert process.wait(60) == 7
    assert len(read_jsonl(tmp_path / "log.jsonl")) == 20_002


def test_the_native_signal_handler_is_installed_only_while_subscribers_exist(run_program):
    stdout, _ = run_program("""
        import re, signal
        def print_is_caught():
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            caught_mask = re.search(r"SigCgt:\\s*(\\w+)", open("/proc/self/status").read())[1]
            print(int(caught_mask, 16) >> 14 & 1)
        with relay.subscribe(print):
            print_is_caught()
        print_is_caught()
        relay.configure(sigterm=False)
        with relay.subscribe(print):
            print_is_caught()
    """)
    assert stdout.split() == ["1", "0", "0"]


def test_a_signal_in_a_child_never_terminates_the_parent(run_program):
    stdout, _ = run_program("""
        import ctypes, os, time
        relay.subscribe(lambda event: None)
        for _ in range(200):
            if not (child := os.fork()):
                time.sleep(999)
            os.kill(child, 15)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -15
        libc = ctypes.PyDLL(None)
        if not libc.fork():  # Python's hooks do not run.
            libc["raise"](15)
            libc._exit(0)
        os.wait()
        time.sleep(1.5)  # Longer than the kill timer, which must have been cancelled.
        print("alive")
    """)
    assert stdout == "alive\n"


@pytest.mark.parametrize("name", ["log.jsonl", "log.jsonl.zst"])
def test_a_partial_write_does_not_corrupt_other_events(start_program, run_program, tmp_path, name):
    log = tmp_path / name
    process = start_program(f"""
        import os
        relay.JsonlSink({name!r}).register()
        with relay.agent("killed"):
            while True:
                with relay.tool("t", {{"noise": os.urandom(2000).hex()}}):
                    relay.flush()
    """)
    wait_until(lambda: log.exists() and log.stat().st_size > 100_000)
    process.kill()
    process.wait()
    log.write_bytes(log.read_bytes()[:-7])
    run_program(f"relay.JsonlSink({name!r}).register()\nwith relay.agent('next', 'hi'): pass")
    problems = []
    events = list(relay.read(log, on_problem=problems.append))
    assert len(problems) <= 1 and len(events) > 20
    assert [event.name for event in events[-2:]] == ["next", "next"]
    killed, completed = validate_trajectory(relay.to_atif(events))["subagent_trajectories"]
    assert killed["extra"]["incomplete"] and "incomplete" not in completed["extra"]


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_pool_workers_deliver_once_without_a_flush(run_program, tmp_path, start_method):
    run_program(f"""
        import multiprocessing
        relay.JsonlSink("log.jsonl").register()

        @relay.tool
        def run_job(n):
            return n

        if __name__ == "__main__":
            with relay.agent("parent"):
                for n in range(1000):
                    relay.mark("before")
                context = multiprocessing.get_context({start_method!r})
                with context.Pool(2, maxtasksperchild=2) as pool:
                    pool.map(run_job, range(10), chunksize=1)
    """)
    names = collections.Counter(line["name"] for line in read_jsonl(tmp_path / "log.jsonl"))
    assert names == {"parent": 2, "before": 1000, "run_job": 20}


@pytest.mark.stress
def test_two_thousand_pools_terminate_without_deadlock(run_program, tmp_path):
    run_program(
        """
        import multiprocessing
        relay.JsonlSink("log.jsonl").register()
        @relay.tool
        def run_job(n):
            return n
        relay.mark("first")
        for _ in range(2000):
            with multiprocessing.get_context("fork").Pool(3) as pool:
                pool.map(run_job, range(3))
    """,
        timeout=500,
    )
    assert len(read_jsonl(tmp_path / "log.jsonl")) == 1 + 2000 * 6


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_worker_blocked_in_c_is_terminated_and_its_earlier_events_are_kept(
    run_program, tmp_path, start_method
):
    run_program(f"""
        import multiprocessing, os, time
        relay.JsonlSink("log.jsonl").register()
        relay.mark("ready")
        relay.flush()
        @relay.tool
        def run_job(n):
            os.mkdir(str(n))
            return sum(range(n))
        if __name__ == "__main__":
            with multiprocessing.get_context({start_method!r}).Pool(1) as pool:
                pool.apply(run_job, [10])
                pool.apply_async(run_job, [10**13])
                while not os.path.exists(str(10**13)):
                    time.sleep(0.01)
    """)
    assert {"result": 45} in [line["data"] for line in read_jsonl(tmp_path / "log.jsonl")]


@pytest.mark.system
def test_workers_of_pid_1_write_their_runs(tmp_path):
    unshare = [find_executable("unshare"), "--map-root-user", "--pid", "--fork"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no PID namespace")
    source = """if True:
        import multiprocessing, relay
        relay.AtifSink("runs").register()
        @relay.agent
        def run_job(n):
            return n
        with multiprocessing.get_context("fork").Pool(4) as pool:
            pool.map(run_job, range(20))
    """
    subprocess.run([*unshare, sys.executable, "-c", source], cwd=tmp_path, check=True, timeout=60)
    assert len(list(tmp_path.glob("runs/*.json"))) == 20


def test_a_fork_waits_for_a_subscriber_that_is_importing(run_program, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import __main__, time; __main__.started.set(); time.sleep(0.5)"
    )
    stdout, _ = run_program("""
        import os, threading
        started = threading.Event()
        def print_name(event):
            import slow
            print(event.name, flush=True)
        relay.subscribe(print_name)
        relay.mark("parent")
        started.wait()
        if not os.fork():
            relay.mark("child")
            os._exit(0)
        os.wait()
    """)
    assert sorted(stdout.split()) == ["child", "parent"]


MEMORY_LIMIT_PROGRAM = """
    import resource, sys
    sink = relay.JsonlSink("log.jsonl").register()
    value = eval(sys.argv[1])
    relay.mark("warm")
    relay.flush()
    used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    limit = used_bytes + (int(sys.argv[2]) << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    with relay.tool("t") as call:
        call.output = value
    relay.mark("after")
    print(relay.flush(), sink.stats.delivered, sink.stats.dropped)
"""


LARGE_VALUES = pytest.mark.parametrize("expression", ["'x' * 40_000_000", "['x' * 1000] * 40_000"])


def run_with_memory_limit(run_program, tmp_path, expression, headroom_mib):
    """Return the program's stdout and stderr, and the end event of its tool call."""
    stdout, stderr = run_program(MEMORY_LIMIT_PROGRAM, expression, headroom_mib)
    events = [event for event in relay.read(tmp_path / "log.jsonl") if event.name != "relay.loss"]
    assert [event.name for event in events] == ["warm", "t", "t", "after"]
    return stdout, stderr, events[2]


# Recording a 40 MB value takes between 70 and 100 MiB. One copy fits in 60 MiB, and none in 20.
@LARGE_VALUES
@pytest.mark.parametrize("headroom_mib", [20, 60])
def test_a_result_that_exceeds_the_memory_limit_is_dropped_and_reported(
    run_program, tmp_path, expression, headroom_mib
):
    stdout, stderr, end = run_with_memory_limit(run_program, tmp_path, expression, headroom_mib)
    assert stdout == "False 3 1\n"
    assert "no memory" in stderr
    assert "xxx" not in str(end.data)


@LARGE_VALUES
@pytest.mark.parametrize("headroom_mib", [130, 200])
def test_a_result_that_fits_the_memory_limit_is_recorded(
    run_program, tmp_path, expression, headroom_mib
):
    stdout, stderr, end = run_with_memory_limit(run_program, tmp_path, expression, headroom_mib)
    assert (stdout, stderr) == ("True 4 0\n", "")
    is_complete = end.data == {"result": eval(expression)}  # pytest would diff 40 MB on a failure.
    assert is_complete


def test_a_forked_child_flushes_on_os_exit(run_program, tmp_path):
    run_program("""
        import os
        relay.JsonlSink("log-{pid}.jsonl").register()
        with relay.agent("parent"):
            if not (child := os.fork()):
                relay.mark("child")
                os._exit(5)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
    """)
    logs = sorted([line["name"] for line in read_jsonl(path)] for path in tmp_path.glob("log-*"))
    assert logs == [["child"], ["parent", "parent"]]


ASYNC_SUBSCRIBER = """
    import asyncio, os
    async def print_name(event):
        print(event.name, end="", flush=True)
        if event.name == "1":
            started.set()
            await asyncio.sleep(0.05)
        await asyncio.to_thread(int)
        print("!", flush=True)
    async def main():
        relay.subscribe(print_name, shutdown_timeout=1)
        for number in range(4):
            relay.mark(str(number))
        await started.wait()
        {ending}
    started = asyncio.Event()
    asyncio.run(main())
"""


def test_an_async_handler_finishes_its_event_when_the_loop_ends(run_program):
    assert run_program(ASYNC_SUBSCRIBER.format(ending="pass")) == ("0!\n1!\n2!\n3!\n", "")


def test_an_async_handler_on_a_blocked_loop_is_reported_and_not_repeated(run_program):
    source = ASYNC_SUBSCRIBER.format(ending="os.kill(os.getpid(), 15)")
    stdout, stderr = run_program(source, status=-15)
    assert stdout == "0!\n12!\n3!\n"
    assert "its event loop stopped during the call" in stderr
