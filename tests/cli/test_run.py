"""``relay run`` on a terminal, and on a host whose only writable directory is that of the log."""

import os
import subprocess
import sys

import pytest

LAUNCHER = """
    import runpy, tempfile
    tempfile._candidate_tempdir_list = list  # As on a read-only root file system.
    runpy.run_module("relay", run_name="__main__")
"""
PROGRAM = """
import contextlib, multiprocessing, sys, relay

def call_model(text):
    with contextlib.suppress(relay.ReplayError):
        relay.llm("m")(lambda request: {"content": "Hello"})({"prompt": text})

if __name__ == "__main__":
    child = multiprocessing.get_context(sys.argv[1]).Process(target=call_model, args=sys.argv[2:])
    child.start()
    child.join()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_calls_and_misses_of_a_child_need_no_temporary_directory(
    run_program, tmp_path, start_method
):
    (tmp_path / "job.py").write_text(PROGRAM)
    assert run_program(LAUNCHER, "run", "job.py", start_method, "Hi") == ("", "")
    _, stderr = run_program(
        LAUNCHER, "run", "--replay", ".relay", "job.py", start_method, "Bye", status=1
    )
    assert "in a child process, no answer" in stderr


@pytest.mark.stress
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudoterminal")
def test_a_terminal_is_told_where_the_runs_are(tmp_path):
    (tmp_path / "job.py").write_text("")
    controller, terminal = os.openpty()
    with open(controller, "rb") as reader, open(terminal, "wb") as writer:
        command = [sys.executable, "-m", "relay", "run", "job.py"]
        subprocess.run(command, cwd=tmp_path, stderr=writer, check=True, timeout=120)
        os.write(terminal, b"end\n")
        lines = list(iter(reader.readline, b"end\r\n"))
    assert b"relay: recorded to .relay; open it with `relay ui`\r\n" in lines


@pytest.mark.system
def test_a_module_in_the_working_directory_does_not_shadow_those_of_relay(run_cli, tmp_path):
    (tmp_path / "token.py").write_text("NAME = 'local'")
    (tmp_path / "agent.py").write_text("import token; print(token.NAME)")
    assert run_cli("run", "agent.py")[0] == "local\n"
