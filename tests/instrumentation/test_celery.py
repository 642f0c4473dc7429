"""Under ``relay run``, each task of a Celery worker is a run."""

import subprocess
import sys

import pytest

import relay
from tests.support import wait_until

TASKS = """
import celery, relay
app = celery.Celery("tasks", broker="filesystem://")
app.conf.broker_transport_options = dict.fromkeys(("data_folder_in", "data_folder_out"), "queue")

@app.task
def answer(question):
    with relay.llm("gpt-4.1", {"messages": [{"role": "user", "content": question}]}) as call:
        call.output = {"content": "Yes"}
    if question == "fail":
        raise KeyError(question)
    if question == "ignore":
        raise celery.exceptions.Ignore
"""


@pytest.mark.framework
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_each_task_is_a_run(tmp_path, pool):
    (tmp_path / "queue").mkdir()
    (tmp_path / "tasks.py").write_text(TASKS)
    source = "import tasks\nfor text in ('one', 'fail', 'ignore'): tasks.answer.delay(text)"
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, check=True)
    log = tmp_path / "run.jsonl"
    command = [
        sys.executable,
        "-m",
        "relay",
        "run",
        "-o",
        log,
        "-m",
        "celery",
        "-A",
        "tasks",
        "worker",
    ]
    with subprocess.Popen([*command, "--pool", pool, "--concurrency", "2"], cwd=tmp_path) as worker:
        try:
            wait_until(lambda: log.exists() and log.read_text().count('"name":"tasks.answer"') == 6)
        finally:
            worker.terminate()
    runs = [(run.name, run.status, run.totals.llm_calls) for run in relay.runs(log)]
    assert sorted(runs) == [
        ("tasks.answer", status, 1) for status in ("completed", "completed", "error")
    ]
