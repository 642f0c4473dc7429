"""The overhead of one trial, beside pydantic-evals and Inspect.

``python -m benchmarks.evaluation [PYTHON]``, where PYTHON is an interpreter that has both peers.
"""

import os
import statistics
import subprocess
import sys
import tempfile

# Each program defines `run_trials(count)`, which returns the number of correct trials.
PROGRAMS = {
    "relay": """
import relay

async def task(text):
    return text

async def correct(case, output):
    return output == case["expected"]

def run_trials(count):
    cases = [{"id": n, "input": str(n), "expected": str(n)} for n in range(count)]
    report = relay.evaluate(task, cases, [correct], name="a", store=f"s{count}", quiet=True)
    return sum(trial.scores["correct"] for trial in report.trials)
""",
    "pydantic-evals": """
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import EqualsExpected

async def task(text):
    return text

def run_trials(count):
    cases = [Case(name=str(n), inputs=str(n), expected_output=str(n)) for n in range(count)]
    dataset = Dataset(name="a", cases=cases, evaluators=[EqualsExpected()])
    report = dataset.evaluate_sync(task, max_concurrency=8, progress=False)
    return sum(case.assertions["EqualsExpected"].value for case in report.cases)
""",
    "inspect": """
import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import match
from inspect_ai.solver import solver

@solver
def echo():
    async def solve(state, generate):
        state.output = ModelOutput.from_content("none", state.input_text)
        return state
    return solve

def run_trials(count):
    samples = [Sample(id=n + 1, input=str(n), target=str(n)) for n in range(count)]
    task = inspect_ai.Task(dataset=samples, solver=echo(), scorer=match())
    (log,) = inspect_ai.eval(task, model="mockllm/model", max_samples=8, display="none")
    return round(log.results.scores[0].metrics["accuracy"].value * log.results.completed_samples)
""",
}
MEASUREMENT = """
import sys, time
run_trials(2)
count, start, cpu_start = int(sys.argv[1]), time.perf_counter(), time.process_time()
assert run_trials(count) == count
print((time.perf_counter() - start) / count * 1e3, (time.process_time() - cpu_start) / count * 1e3)
"""
#: The number of rounds for each number of trials.
ROUNDS = {100: 3, 10_000: 1}


def measure_trial(python, name, count):
    """Return the elapsed and the CPU milliseconds for each trial, in a fresh process."""
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"XDG_DATA_HOME": directory, "LOGFIRE_SEND_TO_LOGFIRE": "false"}
        command = [python, "-c", PROGRAMS[name] + MEASUREMENT, str(count)]
        output = subprocess.check_output(command, cwd=directory, env=environment, text=True)
    return [float(value) for value in output.split()[-2:]]


def main():
    peer_python = os.path.abspath(sys.argv[1]) if sys.argv[1:] else sys.executable
    for count, round_count in ROUNDS.items():
        for name in PROGRAMS:
            python = sys.executable if name == "relay" else peer_python
            rounds = [measure_trial(python, name, count) for _ in range(round_count)]
            elapsed, cpu = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name:15}{count:7,} trials {elapsed:7.2f} ms {cpu:7.2f} ms of CPU", flush=True)


if __name__ == "__main__":
    main()
