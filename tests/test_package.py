"""The public interface: names, imports, extras, the pytest plugin and the examples."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import relay
from tests.support import summarize_steps, walk_trajectories

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(relay, name).__doc__ for name in relay.__all__)
    assert {name for name in vars(relay) if name[0].isalpha()} - {"pytest_plugin"} == set(
        relay.__all__
    )


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_recording_starts_no_thread_and_imports_no_large_dependency(run_program):
    stdout, _ = run_program("""
        import os, sys
        with relay.agent("a"):
            relay.mark("m")
        large = {"openai", "anthropic", "rich", "cattrs", "pydantic", "anyio", "asyncio", "wrapt"}
        print(large & set(sys.modules))
        # Relay starts threads with _thread, which the threading module does not count.
        print(len(os.listdir("/proc/self/task")))
        with relay.subscribe(id):
            relay.mark("m")
            relay.flush()
            print(len(os.listdir("/proc/self/task")) > 1)
    """)
    assert stdout.splitlines() == ["set()", "1", "True"]


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [("OtlpSink", "opentelemetry", "otlp"), ("NatsSink", "nats", "nats")],
)
def test_a_missing_extra_is_named(run_program, name, package, extra):
    _, stderr = run_program(f"import sys; sys.modules[{package!r}] = None; relay.{name}", status=1)
    assert f"the '{extra}' extra" in stderr and f'pip install "{package}-' in stderr


def test_a_command_names_its_missing_extra_in_one_line(run_program):
    _, stderr = run_program(
        """
        import sys
        from relay._cli.main import main
        sys.modules["nats"] = None
        sys.exit(main(["collect", "nats://127.0.0.1:1", "-o", "collected"]))
        """,
        status=1,
    )
    [line] = stderr.splitlines()
    assert 'pip install "nats-py' in line


def test_the_fixture_works_with_asyncio_and_xdist_and_imports_nothing_when_unused(pytester):
    pytester.makepyfile(
        test_unused="""
        import sys
        def test_nothing_is_loaded():
            loaded = {name for name in sys.modules if name.startswith("relay.")}
            assert loaded == {"relay.pytest_plugin"}
        """,
        test_used="""
        import pytest, relay
        @pytest.mark.asyncio
        @pytest.mark.parametrize("n", range(6))
        async def test_only_its_own_events(relay_capture, n):
            async with relay.agent("a", f"task {n}"):
                pass
            assert len(relay_capture.events) == 2
            assert relay_capture.trajectory()["steps"][0]["message"] == f"task {n}"
        """,
    )
    pytester.runpytest_subprocess("test_unused.py").assert_outcomes(passed=1)
    pytester.runpytest_subprocess("test_used.py", "-n2").assert_outcomes(passed=6)


def test_the_quickstart_writes_a_redacted_trajectory(quickstart):
    directory, process = quickstart
    planner, desk = walk_trajectories(json.loads((directory / "quickstart.json").read_text()))
    assert summarize_steps(planner)[-1][1] in process.stdout
    assert summarize_steps(desk)[2][2][0] == (
        "flights",
        {"to": "Lisbon", "api_key": "[REDACTED]"},
        "error: the flight search for Lisbon is down",
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "subscribers",
            [
                "alert: divide failed with ZeroDivisionError",
                "pulled: {'result': [2.0,",
                "counted: {'divide': 2}",
            ],
        ),
        ("concurrent_runs", ["eval-red ['red', 'RED']", "eval-blue ['blue', 'BLUE']"]),
    ],
)
def test_each_example_prints_the_expected_output(name, expected, tmp_path):
    process = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert [text for text in expected if text not in process.stdout] == [], process.stdout
    assert (process.returncode, process.stderr) == (0, "")
