"""Reusing a baseline's calls of a decorated function that sends no HTTP request."""

import runpy
from pathlib import Path

import pytest

import relay

CASES = [{"id": number, "input": number} for number in range(2)]
IMPORTS = """
import collections, contextvars, dataclasses, functools, itertools, os, relay, time
from pathlib import Path
"""


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Evaluate the task in `source`, in which ``TEXT`` is `text`, and report its outputs."""

    def evaluate_source(source, text, name, **options):
        Path("prompt.md").write_text(text)
        monkeypatch.setenv("PROMPT", text)
        Path("program.py").write_text(IMPORTS + source.replace("TEXT", repr(text)))
        task = runpy.run_path(str(tmp_path / "program.py"))["task"]
        scorers = {"output": lambda case, output: output}
        return relay.evaluate(task, CASES, scorers, name=name, quiet=True, concurrency=1, **options)

    monkeypatch.chdir(tmp_path)
    return evaluate_source


@pytest.mark.stress
@pytest.mark.parametrize(
    "source",
    [
        "@relay.llm\ndef task(_): return TEXT",
        "PROMPT = Path('prompt.md').read_text()\n@relay.llm\nasync def task(_): return PROMPT",
        "@relay.llm\ndef task(_): return Path('prompt.md').read_text()",
        "@relay.llm\ndef task(_): return os.environ['PROMPT']",
        "load = functools.cache(lambda: Path('prompt.md').read_text())\nload()\n"
        "@relay.llm\ndef task(_): return load()",
        "@relay.llm\ndef stream(_): yield Path('prompt.md').read_text()\n"
        "task = lambda number: ''.join(stream(number))",
        "def task(number):\n prompt = TEXT\n return relay.llm(lambda _: prompt)(number)",
        "config = {}\n@relay.llm\ndef ask(_): return config['prompt']\n"
        "def task(number):\n config['prompt'] = TEXT\n return ask(number)",
        "prompt = contextvars.ContextVar('prompt')\n@relay.llm\ndef ask(_): return prompt.get()\n"
        "def task(number):\n prompt.set(TEXT)\n return ask(number)",
        "class Model:\n @relay.llm\n def ask(self, _): return self.get_prompt()\n"
        " def get_prompt(self): return TEXT\ntask = lambda number: Model().ask(number)",
        "class Model:\n def __init__(self, prompt): self.prompt = prompt\n @relay.llm\n"
        " def ask(self, _): return self.prompt\ntask = lambda number: Model(TEXT).ask(number)",
        "ask = relay.llm(lambda request, text: text)\n"
        "task = lambda number: ask({'messages': [number]}, TEXT)",
        "@relay.scope(category='embedder')\ndef task(_): return TEXT",
        "@relay.llm\ndef ask(_): return TEXT\n@relay.llm\ndef task(number): return ask(number)",
    ],
)
def test_a_call_is_reused_only_if_its_function_is_unchanged(evaluate, source):
    evaluate(source, "It is 2030-01-01.", "old")
    for text, reused_count in (("It is 2030-01-01.", 1), ("It is 2030-01-02.", 0)):
        report = evaluate(source, text, text, baseline="old")
        results = [(trial.scores["output"], trial.reused_calls) for trial in report.trials]
        assert results == [(text, reused_count)] * 2


@pytest.mark.stress
@pytest.mark.parametrize(
    "source",
    [
        "ask = relay.llm(exclude=['prompt'])(lambda number, prompt: prompt)\n"
        "task = lambda number: ask(number, TEXT)",
        "ask = relay.llm(lambda number: Path(f'{number}.txt').read_text())\n"
        "task = lambda number: Path(f'{number}.txt').write_text(TEXT) and ask(number)",
        "replies = itertools.cycle([Path('prompt.md').read_text()])\n"
        "task = relay.llm(lambda _: next(replies))",
        "rows = [[0]] + [(0,)] * 20_000 + [{Path('prompt.md').read_text()}]\n"
        "task = relay.llm(lambda _: min(rows[-1]))",
    ],
)
def test_a_call_with_an_unknown_input_is_not_reused(evaluate, source):
    evaluate(source, "brief", "old")
    assert evaluate(source, "kind", "new", baseline="old").scores["output"].labels == {"kind": 2}


@pytest.mark.stress
@pytest.mark.parametrize(
    ("method", "expression"),
    [
        (
            "self.history.append(text); return ''.join(self.history)",
            "chat.send('a') and chat.send(TEXT)",
        ),
        (
            "self.history.append(text); yield from self.history",
            "list(chat.send('a')) and ''.join(chat.send(TEXT))",
        ),
        ("self.history.append(text); return text", "chat.send('a') and chat.history[0] + TEXT"),
        ("text.append('a'); return 'ok'", "chat.send(items := []) and items[0] + TEXT"),
    ],
)
def test_a_call_that_modifies_what_the_task_reads_runs_again(evaluate, method, expression):
    source = f"""
class Chat:
    def __init__(self): self.history = []
    @relay.llm
    def send(self, text): {method}

def task(_):
    chat = Chat()
    return {expression}
"""
    evaluate(source, "b", "old")
    assert evaluate(source, "c", "new", baseline="old").scores["output"].labels == {"ac": 2}


@pytest.mark.stress
def test_counters_caches_and_the_rest_of_the_task_do_not_prevent_reuse(evaluate):
    source = """
calls, counts, total = [], collections.Counter(), 0

@dataclasses.dataclass
class Usage:
    tokens: int = 0

class Model:
    call_count = 0

    def __init__(self):
        self.usage, self.cache = Usage(), {}
        self.created = time.time()

    def summarize_usage(self):
        return self.call_count, self.usage.tokens

    @relay.llm
    def ask(self, number):
        global total
        calls.append(number)
        counts["ask"] += 1
        counts.update(tokens=2)
        self.call_count += 1
        self.usage.tokens += 2
        total += len(str(number))
        print(self.call_count)
        if number not in self.cache:
            self.cache[number] = "Be "
        return self.cache[number]

model = Model()
task = lambda number: model.ask(number) + model.ask(-1) + TEXT
"""
    evaluate(source, "brief", "old")
    report = evaluate(source, "kind", "new", baseline="old")
    results = [(trial.scores["output"], trial.reused_calls) for trial in report.trials]
    assert results == [("Be Be kind", 2)] * 2


@pytest.mark.stress
def test_a_trial_depends_on_the_files_of_the_calls_that_it_reused(evaluate):
    source = "@relay.llm\ndef task(_): return Path('prompt.md').read_text()"
    evaluate(source, "brief", "old")
    evaluate(source, "brief", "new", baseline="old")
    with pytest.raises(ValueError, match=r"the file prompt\.md"):
        evaluate(source, "kind", "new")
    assert evaluate(source, "kind", "last", baseline="new").scores["output"].labels == {"kind": 2}
