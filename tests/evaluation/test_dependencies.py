"""Resuming after a change in a value, a file, the environment or a package."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

import relay
from relay._redaction.known_secrets import known_secrets

pytestmark = pytest.mark.stress

CASES = [{"id": number, "input": number} for number in range(3)]
IMPORTS = """
import sqlite3, subprocess, sys
import argparse, dataclasses, datetime, functools, json, os, random, tempfile, threading, time, uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
"""
AGENT = """
class Agent:
    def __init__(self, model):
        self.model, self.call_count, self.lock = model, 0, threading.Lock()
        self.nonce, self.started = uuid.uuid4().hex[:8], time.time_ns()
    def run(self, number):
        self.call_count += 1
        return self.model
"""
READER = "def task(number): return Path('prompt.md').read_text()"


@pytest.fixture(autouse=True)
def set_version(tmp_path, monkeypatch):
    def write_settings(version):
        Path("prompt.md").write_text(f"Be {version}.")
        monkeypatch.setenv("AGENT_MODEL", version)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    write_settings("brief")
    return write_settings


def load_task(source):
    Path("program.py").write_text(IMPORTS + source)
    spec = importlib.util.spec_from_file_location("program", Path("program.py").absolute())
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.task


def evaluate(task, scorers=(), cases=CASES, name="new"):
    return relay.evaluate(task, cases, scorers, name=name, quiet=True, concurrency=1)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (READER, "the file prompt.md"),
        (
            "HISTORY = [{'role': 'system', 'content': Path('prompt.md').read_text()}]\n"
            "task = lambda number: HISTORY.append({'role': 'user', 'content': number})",
            r"value of HISTORY\[0\]",
        ),
        ("PROMPT = Path('prompt.md').read_text()\ntask = lambda _: PROMPT", "value of PROMPT"),
        (
            "PROMPT = f\"{Path('prompt.md').read_text()} {time.time_ns()}\"\n"
            "task = lambda _: PROMPT",
            "value of PROMPT",
        ),
        (
            "def task(_):\n with ThreadPoolExecutor() as pool:\n"
            "  return pool.submit(lambda: Path('prompt.md').read_text()).result()",
            "the file prompt.md",
        ),
        (f"@functools.cache\n{READER}\n[*map(task, range(3))]", r"value of task\("),
        (f"@functools.lru_cache\n{READER}\n[*map(task, range(3))]", r"value of task\("),
        (
            "text = None\ndef task(_):\n global text\n text = text or PATH.read_text()\n"
            "PATH = Path('prompt.md')\ntask(0)",
            "value of text",
        ),
        ("task = lambda _: os.getenv('AGENT_MODEL')", "environment variable AGENT_MODEL"),
        ("task = lambda _, role='AGENT': os.environ[f'{role}_MODEL']", "variable AGENT_MODEL"),
        (
            "import attrs\ntask = attrs.converters.default_if_none(Path('prompt.md').read_text())",
            "closure variable default",
        ),
        ("task = Path('prompt.md').read_text().format", "value of str.format"),
        (AGENT + "task = Agent(os.environ['AGENT_MODEL']).run", "value of self.model"),
        (
            "task = functools.partial(lambda _, env: 1, env={'a': os.getenv('AGENT_MODEL')})",
            "value of env.a",
        ),
    ],
)
def test_a_changed_dependency_is_named(set_version, source, cause):
    assert evaluate(load_task(source)) == evaluate(load_task(source))
    set_version("kind")
    with pytest.raises(ValueError, match=f"has changed .*{cause}"):
        evaluate(load_task(source))


def test_a_file_that_an_earlier_experiment_cached_is_a_dependency(set_version):
    source = f"@functools.cache\n{READER}"
    evaluate(task := load_task(source), name="old")
    evaluate(task)
    set_version("kind")
    with pytest.raises(ValueError, match=r"the file prompt\.md"):
        evaluate(load_task(source))


def test_an_upgraded_package_is_named(monkeypatch):
    task = load_task("import attrs\ntask = lambda number: attrs.has(number)")
    evaluate(task)
    monkeypatch.setattr("relay._evaluation.settings._find_version", lambda package: "0")
    with pytest.raises(ValueError, match="the version of attrs"):
        evaluate(task)


def test_state_and_volatile_values_do_not_prevent_resuming(tmp_path):
    source = f"""{AGENT}
agent, seed = Agent("small"), random.randrange(10**9)
directory = tempfile.mkdtemp(dir={str(tmp_path)!r})
header = f"Session {{uuid.uuid4().hex[:8]}}1 began at {{datetime.datetime.now():%H:%M:%S.%f}}."
cache = json.loads(Path("cache.json").read_text()) if Path("cache.json").exists() else {{}}

def task(number):
    with open("calls.log", "a") as file:
        print(agent.run(number), seed, directory, header, file=file)
    cache[str(number)] = Path("calls.log").read_text()
    Path("cache.json").write_text(json.dumps(cache))
"""
    evaluate(task := load_task(source), cases=CASES[:1])
    evaluate(task, cases=CASES[:2])
    assert evaluate(load_task(source)).errors == 0
    assert len(Path("calls.log").read_text().splitlines()) == 3


def test_no_digest_depends_on_a_credential(monkeypatch):
    source = """
login, url = os.environ["DB_PASSWORD"], os.environ["DATABASE_URL"]
account = f"admin:{login}"
task = lambda _: len(account + login + url + Path("api_key.txt").read_text())
"""
    for name, password in (("old", "hunter2"), ("new", "letmein9")):
        monkeypatch.setenv("DB_PASSWORD", password)
        monkeypatch.setenv("DATABASE_URL", f"postgres://app:{password}@db/app")
        Path("api_key.txt").write_text(password)
        evaluate(load_task(source), cases=CASES[:1], name=name)
    old, new = (run.spans[0].metadata["relay.dependencies"] for run in relay.runs(".relay"))
    assert old == new
    assert "the value of url" in json.dumps(old)


def test_a_scorer_runs_again_once_after_its_file_changes(set_version):
    calls = []

    def read_rubric(case, output):
        calls.append(case["id"])
        return Path("prompt.md").read_text()

    evaluate(str, [read_rubric])
    set_version("kind")
    for _ in range(2):
        assert evaluate(str, [read_rubric]).scores["read_rubric"].labels == {"Be kind.": 3}
    assert len(calls) == 6


def test_fixing_a_file_replaces_every_trial_across_interruptions(set_version):
    source = """
def task(number):
    if number == 1 and Path("interrupt").exists():
        raise KeyboardInterrupt
    assert number or "kind" in Path("prompt.md").read_text()
"""
    old_ids = {trial.run_id for trial in evaluate(load_task(source)).trials}
    set_version("kind")
    Path("interrupt").touch()
    with pytest.raises(KeyboardInterrupt):
        evaluate(load_task(source))
    Path("interrupt").unlink()
    report = evaluate(load_task(source))
    assert report.errors == 0
    assert old_ids.isdisjoint(trial.run_id for trial in report.trials)


@pytest.mark.parametrize(
    "source",
    [
        "class Agent:\n def __init__(self, model, tag): self.label = tag\n"
        " def run(self, _): return 1\ntask = Agent('small', uuid.uuid4().hex[:8]).run",
        "@dataclasses.dataclass\nclass Config:\n model: str\n seed: int\n"
        "config = Config('small', random.randrange(10**9))\ntask = lambda _: config.model",
        "def run(seed, _): return seed\ntask = functools.partial(run, random.randrange(10**9))",
        "def create_task(tag): return lambda _: tag\ntask = create_task(uuid.uuid4().hex[:8])",
        "rows = [{'id': str(uuid.uuid4())} for _ in range(1000)]\ntask = lambda _: len(rows)",
        "task = functools.partial(lambda _, verbose: 1, verbose='-v' in sys.argv)",
        "args = argparse.Namespace(log_level=sys.argv[-1])\ntask = lambda _: args.log_level",
        "verbose = '-v' in sys.argv\nlevel = 10 if verbose else 30\ntask = lambda _: level",
        "task = lambda _: '-v' in sys.argv or os.getenv('LOG_LEVEL')",
        "config = {'prompt': Path('date.txt').read_text()}\ntask = lambda _: config",
    ],
)
def test_random_values_logging_options_and_dates_do_not_prevent_resuming(monkeypatch, source):
    monkeypatch.setattr("sys.argv", ["program.py"])
    Path("date.txt").write_text("It is Sunday, January 31, 11:59 PM.")
    report = evaluate(load_task(source), cases=CASES[:1])
    monkeypatch.setattr("sys.argv", ["program.py", "-v"])
    monkeypatch.setenv("LOG_LEVEL", "DEBUG")
    Path("date.txt").write_text("It is Monday, February 1, 8:00 AM.")
    assert evaluate(load_task(source), cases=CASES[:1]) == report


def test_adding_a_scorer_that_uses_random_numbers_does_not_change_the_task():
    source = "prompt = 'Answer in 1000 words.'\ntask = lambda _: prompt\n"
    report = evaluate(load_task(source))
    scorer = "def judge(case, output):\n prompt = f'{output} {random.random()}'"
    assert evaluate(load_task(source + scorer)) == report


def test_inspection_runs_no_code_of_the_program():
    task = load_task("""
calls = []
class Unhashable(type):
    def __eq__(cls, other): return cls is other
class Record(metaclass=Unhashable): pass
class Proxy:
    __slots__ = ("target",)
    __class__ = property(lambda self: calls.append("__class__"))
    __dict__ = property(lambda self: calls.append("__dict__"))
    def __getattr__(self, name): calls.append(name)
class LazyDict(dict):
    def items(self): calls.append("items")
class LazyList(list):
    def __iter__(self): calls.append("__iter__")
class LazyText(str):
    def __str__(self): calls.append("__str__")
class Agent:
    proxy = Proxy()
    value = property(lambda self: calls.append("property"))
record, values = Record(), [Agent(), Proxy(), LazyDict(), LazyList(), LazyText(), Record()]
task = lambda _: [record, values] and None
""")
    assert evaluate(task).errors == 0
    assert task.__globals__["calls"] == []


def test_a_value_that_only_a_later_trial_modifies_is_state(monkeypatch):
    monkeypatch.setattr("relay._evaluation.dependencies._SNAPSHOT_INTERVAL_FACTOR", 0)
    Path("notes.json").write_text("[]")
    source = """
notes = json.loads(Path("notes.json").read_text())
def task(number):
    if number == 1:
        notes.append(number)
        Path("notes.json").write_text(json.dumps(notes))
"""
    report = evaluate(load_task(source))
    monkeypatch.setattr("relay._evaluation.dependencies._modified_values", set())
    assert evaluate(load_task(source)) == report


def test_a_file_that_a_subprocess_modifies_is_state():
    source = """
def task(number):
    subprocess.run(f"echo {len(Path('prompt.md').read_text())} >> prompt.md", shell=True)
"""
    assert evaluate(load_task(source)) == evaluate(load_task(source))


def test_files_that_a_killed_trial_modified_are_state():
    Path("data").mkdir()
    load_task("""
import relay
def task(number):
    Path("prompt.md").read_text(), os.listdir("data")
    if number and not os.path.exists("data/notes.db"):
        sqlite3.connect("data/notes.db").execute("create table notes (text)")
        Path("prompt.md").write_text("Edited.")
        os._exit(9)
if __name__ == "__main__":
    relay.evaluate(task, [{"id": n, "input": n} for n in range(2)], name="new", concurrency=1)
""")
    command = [sys.executable, "program.py"]
    results = [subprocess.run(command, capture_output=True, check=False) for _ in range(2)]
    assert [result.returncode for result in results] == [9, 0], results[1].stderr


def test_a_secret_that_redaction_has_learned_does_not_change_a_digest():
    Path("prompt.md").write_text("The door opens with Xk7vQ2mZ9pLw4.")
    source = """
def task(number):
    if number:
        Path("prompt.md").read_text()
    return {"password": "Xk7vQ2mZ9pLw4"}
"""
    report = evaluate(load_task(source))
    known_secrets.clear()
    assert evaluate(load_task(source)) == report
