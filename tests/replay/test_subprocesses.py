"""Recording, replay and limits in the programs that a Python program starts."""

import os
import subprocess
import sys

import pytest

import relay
from relay._replay import children, subprocesses

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell and fork"),
]

CLIENT = """
import json, os, sys, urllib.request

def call_model(text, url=None):
    body = json.dumps({"model": "gpt-4.1", "messages": [{"role": "user", "content": text}]})
    url = (url or os.environ["OPENAI_BASE_URL"]) + "/chat/completions"
    try:
        urllib.request.urlopen(url, body.encode()).read()
        print("answered", flush=True)
    except Exception:
        print("failed", flush=True)

if __name__ == "__main__":
    call_model(*sys.argv[1:])
"""
# With -IS, Python has no Relay, like a program in any other language.
AGENT = """
import asyncio, os, shlex, subprocess, sys, relay

url = os.environ["OPENAI_BASE_URL"]

def build_command(text):
    return [sys.executable, "-IS", "client.py", text]

async def start_with_asyncio(command):
    await (await asyncio.create_subprocess_exec(*command)).wait()

with relay.scope("popen"):
    subprocess.run(build_command("popen"), env={b"OPENAI_BASE_URL": url})
with relay.scope("asyncio"):
    asyncio.run(start_with_asyncio(build_command("asyncio")))
with relay.scope("system"):
    os.system(shlex.join(build_command("system")))
with relay.scope("spawn"):
    os.waitpid(os.posix_spawn(sys.executable, build_command("spawn"), os.environ), 0)
with relay.scope("exec"):
    os.spawnv(os.P_WAIT, sys.executable, build_command("exec"))
with relay.scope("python"):
    subprocess.run(shlex.join([sys.executable, "client.py", "python", url]), shell=True)
assert os.environ["OPENAI_BASE_URL"] == url
"""
LIMITED_AGENT = """
import multiprocessing, subprocess, sys
from client import call_model

if __name__ == "__main__":
    call_model("a")
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=call_model, args=["a"])
        child.start()
        child.join()
    subprocess.run([sys.executable, "client.py", "a"])
    subprocess.run([sys.executable, "-IS", "client.py", "a"])
    call_model("a")
"""


@pytest.fixture(autouse=True)
def _write_client(tmp_path, monkeypatch):
    (tmp_path / "client.py").write_text(CLIENT)
    monkeypatch.chdir(tmp_path)


def run_client(*arguments, flags=()):
    command = [sys.executable, *flags, "client.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def test_each_kind_of_child_is_recorded_under_its_scope_and_replayed(run_cli, provider, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    assert run_cli("run", "--subprocesses", "agent.py") == ("answered\n" * 6, "")
    starts = {e.uuid: e for e in relay.read(".relay") if e.scope_category == "start"}
    calls = [event for event in starts.values() if event.category == "llm"]
    names = ["popen", "asyncio", "system", "spawn", "exec", "python"]
    assert [call.data["messages"][0]["content"] for call in calls] == names
    assert [starts[call.parent_uuid].name for call in calls] == names
    assert run_cli("run", "--replay", ".relay", "agent.py") == ("answered\n" * 6, "")
    assert len(provider.requests) == 6


def test_processes_share_the_responses_and_a_childs_miss_fails_the_replay(provider):
    with relay.JsonlSink("run.jsonl"), relay.instrument():
        exec(CLIENT, namespace := {"__name__": "client"})
        for _ in range(3):
            namespace["call_model"]("a")
    environment = dict(os.environ)
    with pytest.raises(relay.ReplayError, match=r"(?s)fewer times.*--subprocesses"):
        with relay.replay("run.jsonl"):
            results = [run_client("a", flags=flags) for flags in (["-IS"], [], ["-IS"], [])]
    assert results == ["answered", "answered", "answered", "failed"]
    assert len(provider.requests) == 3
    assert os.environ == environment


def test_a_python_child_keeps_its_sitecustomize_and_its_environment(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('customized')")
    paths = [str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    with relay.JsonlSink("run.jsonl"):
        relay.mark("start")
    program = "import os, sys, sitecustomize; print(sys.path, sorted(os.environ.items()))"
    with relay.replay("run.jsonl", on_miss="live"):
        output = subprocess.check_output([sys.executable, "-c", program])
    assert output == subprocess.check_output([sys.executable, "-c", program], env=os.environ)
    assert output.startswith(b"customized")


def test_every_process_counts_towards_max_calls(run_cli, provider, tmp_path):
    (tmp_path / "agent.py").write_text(LIMITED_AGENT)
    stdout, stderr = run_cli("run", "--max-calls", "5", "agent.py", status=1)
    assert stdout.split() == ["answered"] * 5 + ["failed"]
    assert "calls=5 is exhausted" in stderr
    assert len(provider.requests) == 5


def test_the_marker_records_and_replays_a_subprocess(pytester, provider, tmp_path):
    pytester.makepyfile(f"""
        import pytest, subprocess, sys

        @pytest.mark.relay
        @pytest.mark.parametrize("flag", ["-IS", "-B"])
        def test_child(flag):
            command = [sys.executable, flag, {str(tmp_path / "client.py")!r}, flag]
            assert subprocess.check_output(command) == b"answered\\n"
    """)
    for options in (["--relay-record"], []):
        pytester.runpytest_subprocess(*options).assert_outcomes(passed=2)
        assert len(provider.requests) == 2


def test_a_coding_agent_gets_its_argument_from_its_own_configuration(provider, tmp_path):
    (tmp_path / "config.toml").write_text(f'openai_base_url = "{provider.url}/v1"')
    (tmp_path / "codex").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "codex").chmod(0o700)
    with relay.JsonlSink("run.jsonl"):
        relay.mark("start")
    with relay.replay("run.jsonl", on_miss="live"):
        output = subprocess.check_output(["./codex"], env={"CODEX_HOME": "."}, text=True)
        url = output.split('"')[1]
        assert not url.startswith(provider.url)
        assert run_client("a", url, flags=["-IS"]) == "answered"
    assert len(provider.requests) == 1


FOLLOWING_AGENT = """
import multiprocessing, subprocess, sys, relay
from client import call_model

def serve_calls(connection):
    for text in iter(connection.recv, None):
        connection.send(call_model(text))

if __name__ == "__main__":
    for text in "ab":
        with relay.JsonlSink(f"{text}.jsonl"), relay.instrument():
            call_model(text)
    connection, child_connection = multiprocessing.Pipe()
    with relay.replay("a.jsonl"):
        if (method := sys.argv[1]) == "subprocess":
            descriptor = child_connection.fileno()
            source = "import agent, multiprocessing.connection as c\\n"
            source += f"agent.serve_calls(c.Connection({descriptor}))"
            wait = subprocess.Popen([sys.executable, "-c", source], pass_fds=[descriptor]).wait
        else:
            context = multiprocessing.get_context(method)
            (child := context.Process(target=serve_calls, args=[child_connection])).start()
            wait = child.join
        child_connection.close()
        connection.send("a"), connection.recv()
    connection.send("live"), connection.recv()
    try:
        with relay.replay("b.jsonl"):
            connection.send("b"), connection.recv()
            connection.send("a"), connection.recv()
    except relay.ReplayError:
        print("miss", flush=True)
    connection.send(None), wait()
"""


@pytest.mark.parametrize("method", ["subprocess", "spawn", "fork"])
def test_a_python_child_follows_its_parent_out_of_a_replay(provider, tmp_path, method):
    (tmp_path / "agent.py").write_text(FOLLOWING_AGENT)
    output = subprocess.check_output([sys.executable, "agent.py", method], text=True, timeout=120)
    assert output.split() == ["answered"] * 5 + ["failed", "miss"]
    assert len(provider.requests) == 3


def test_a_python_child_stays_inside_an_outer_replay(provider):
    with relay.JsonlSink("run.jsonl"):
        relay.mark("start")
    with pytest.raises(relay.ReplayError, match="in a child process"):
        with relay.replay("run.jsonl"), relay.replay("run.jsonl", on_miss="live"):
            result = run_client("a")
    assert (result, provider.requests) == ("failed", [])


@pytest.mark.parametrize(
    "statement",
    [
        "subprocess.run('codex a', shell=True)",
        "os.system('codex a')",
        "subprocess.run(['codex', 'a'])",
        "os.waitpid(os.posix_spawnp('codex', ['codex', 'a'], os.environ), 0)",
        "os.spawnlp(os.P_WAIT, 'codex', 'codex', 'a')",
    ],
)
def test_a_coding_agent_that_ignores_the_variables_is_covered_however_it_starts(
    statement, run_cli, provider, tmp_path, monkeypatch
):
    (tmp_path / "config.toml").write_text(f'openai_base_url = "{provider.url}/v1"')
    (tmp_path / "codex").write_text(
        f"""#!/bin/sh
        [ $# = 3 ] && {sys.executable} -IS client.py "$3" "$(echo "$2" | cut -d '"' -f 2)"
        """
    )
    (tmp_path / "codex").chmod(0o700)
    monkeypatch.setenv("CODEX_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "agent.py").write_text(f"import os, subprocess; {statement}")
    assert run_cli("run", "--subprocesses", "agent.py") == ("answered\n", "")
    assert run_cli("run", "--replay", ".relay", "agent.py") == ("answered\n", "")
    assert len(provider.requests) == 1


def test_an_exit_handler_starts_a_child_and_no_directory_remains(run_cli, tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    run_cli("run", "--", "sh", "-c", "kill -9 $PPID", status=-9)
    assert list(temporary_directory.glob("relay-*"))
    (tmp_path / "agent.py").write_text(
        "import atexit, os; atexit.register(os.system, 'echo last'); os.system('echo first')"
    )
    assert run_cli("run", "--subprocesses", "agent.py")[0] == "first\nlast\n"
    assert not list(temporary_directory.glob("relay-*"))


def test_the_token_of_an_unused_route_is_redacted(run_cli, tmp_path):
    (tmp_path / "agent.py").write_text(
        "import relay, subprocess\nprint(relay.tool(subprocess.getoutput)('echo $OPENAI_BASE_URL'))"
    )
    token = run_cli("run", "--subprocesses", "agent.py")[0].split("/")[3]
    log = str([event.to_dict() for event in relay.read(tmp_path / ".relay")])
    assert "127.0.0.1" in log and token[:16] not in log


def test_processes_share_the_recorded_results_of_a_tool(run_cli, tmp_path):
    (tmp_path / "child.py").write_text(
        "import os, relay\n@relay.tool\ndef get_pid(): return os.getpid()\nprint(get_pid())"
    )
    (tmp_path / "agent.py").write_text(
        "import subprocess, sys\nfor _ in 'ab': subprocess.run([sys.executable, 'child.py'])"
    )
    expected = run_cli("run", "--subprocesses", "agent.py")[0]
    assert run_cli("run", "--replay", ".relay", "--replay-tools", "agent.py")[0] == expected


@pytest.mark.parametrize("flag", ["-IS", "-B"])
def test_max_cost_uses_custom_prices_in_every_process(flag, run_cli, provider, tmp_path):
    (tmp_path / "client.py").write_text(CLIENT.replace("gpt-4.1", "local-model"))
    (tmp_path / "prices.json").write_text('{"local-model": {"input": 1, "output": 1}}')
    command = ["--max-cost", "1", "--", sys.executable, flag, "client.py", "a"]
    assert "--prices" in run_cli("run", *command, status=1)[1]
    assert run_cli("run", "--prices", "prices.json", *command) == ("answered\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_daemon_keeps_its_route_while_other_routes_are_closed(provider, monkeypatch):
    monkeypatch.setattr(children, "_MAX_CHILD_COUNT", 4)
    monkeypatch.setattr(children.table, "_max_count", 4)
    os.mkfifo("trigger")
    command = f"(cat trigger; {sys.executable} -IS client.py a) &"
    with subprocesses.cover_subprocesses():
        with subprocess.Popen(command, shell=True, stdout=subprocess.PIPE) as shell:
            shell.wait()
            for _ in range(20):
                subprocess.run(["true"])
            assert len(children.table._children) <= 6
            open("trigger", "w").close()
            assert shell.stdout.read() == b"answered\n"


def test_a_script_in_another_language_needs_its_interpreter(run_cli, tmp_path):
    (tmp_path / "agent.mjs").write_text("console.log(1)")
    assert "relay run -- INTERPRETER agent.mjs" in run_cli("run", "agent.mjs", status=1)[1]


def test_a_child_starts_after_the_temporary_directory_is_cleared(
    run_cli, provider, tmp_path, monkeypatch
):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    (tmp_path / "agent.py").write_text(
        "import os, sys; os.system('rm -r temporary/*')\n"
        "os.system(f'{sys.executable} -IS client.py a')"
    )
    assert run_cli("run", "--subprocesses", "agent.py") == ("answered\n", "")


@pytest.mark.parametrize(
    ("statement", "program", "is_complete"),
    [
        ("subprocess.run(['uname']); os.system('cd . && cat client.py | wc')", None, True),
        ("subprocess.run([sys.executable, '-V']); os.system('env true')", "python", True),
        (
            r"""os.system("cat >./a <<'END'\nclaude -p\n./b\nEND\n# a; codex\n"
                "grep -E 'a|gemini' a 2>&1; ./claude --version")""",
            None,
            True,
        ),
        ("os.system('cd . && A=1 ./claude -p')", "claude", False),
    ],
)
def test_an_unrecorded_subprocess_is_reported(statement, program, is_complete, run_cli, tmp_path):
    (tmp_path / "claude").touch(0o700)
    (tmp_path / "agent.py").write_text(
        f"import os, subprocess, sys, relay\nwith relay.agent('agent'): {statement}"
    )
    stderr = run_cli("run", "agent.py")[1]
    assert stderr.count("The subprocess") == bool(program)
    assert not program or f"The subprocess {program}" in stderr
    assert [run.is_complete for run in relay.runs(".relay")] == [is_complete]


def test_a_codex_that_a_shell_starts_by_its_path_makes_the_run_incomplete(run_cli, tmp_path):
    (tmp_path / "codex").write_text('#!/bin/sh\nmkdir "$CODEX_ROLLOUT_TRACE_ROOT"\n')
    (tmp_path / "codex").chmod(0o700)
    run_cli("run", "--", "sh", "-c", "./codex")
    [run] = relay.runs(".relay")
    assert "started Codex by its path" in str(run.unrecorded)


def test_off_linux_a_child_that_outlives_relay_makes_its_run_incomplete(run_cli, tmp_path):
    (tmp_path / "agent.py").write_text(
        """import os, subprocess, sys, relay
with relay.agent("exited"):
    os.waitid(os.P_PID, (child := subprocess.Popen(["true"])).pid, os.WEXITED | os.WNOWAIT)
with relay.agent("running"):
    other = subprocess.Popen(["cat"], stdin=os.pipe()[0])  # It exits when this process has.
sys.platform = "darwin"
"""
    )
    assert "A subprocess outlived Relay" in run_cli("run", "--subprocesses", "agent.py")[1]
    runs = relay.runs(".relay")
    assert {run.name: run.is_complete for run in runs} == {"exited": True, "running": False}


def test_off_linux_an_exec_ends_the_recording_but_not_the_replay(run_cli, provider, tmp_path):
    (tmp_path / "agent.py").write_text(
        """import os, sys
from client import call_model
call_model("before")
sys.platform = "darwin"
os.execv(sys.executable, [sys.executable, "-IS", "client.py", "after"])
"""
    )
    stdout, stderr = run_cli("run", "agent.py")
    assert stdout == "answered\nanswered\n" and "os.exec* ends the recording" in stderr
    [run] = relay.runs(".relay")
    assert (run.totals.llm_calls, run.is_complete) == (1, False)
    assert run_cli("run", "--replay", ".relay", "agent.py")[0] == "answered\nfailed\n"
    assert len(provider.requests) == 2
