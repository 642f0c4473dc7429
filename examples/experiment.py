"""Evaluates two versions of an agent, compares them, and exports the correct runs for training."""

import functools
import subprocess
import sys
import zlib

import relay


@relay.llm
def call_model(model, messages):
    """A mock model, which adds correctly more often if it is told to check its answer."""
    *instructions, question = (message["content"] for message in messages)
    numbers = [int(word) for word in question.split() if word.isdigit()]
    if question.startswith("Is "):
        text = "yes" if sum(numbers[:-1]) == numbers[-1] else "no"
    else:
        accuracy = 90 if "check" in instructions[0] else 50
        text = str(sum(numbers) + (zlib.crc32(question.encode()) % 100 >= accuracy))
    usage = {"prompt_tokens": 30, "completion_tokens": 5}
    return {"choices": [{"message": {"role": "assistant", "content": text}}], "usage": usage}


def ask_model(model, instructions, question):
    messages = [{"role": "system", "content": instructions}, {"role": "user", "content": question}]
    return call_model(model=model, messages=messages)["choices"][0]["message"]["content"]


def solve_problem(question, instructions):
    return ask_model("gpt-4.1-mini", instructions, question)


def correct(case, output):
    return output == case["expected"]


def approved(case, output):
    """A judge. Its cost is reported apart from the agent's."""
    return ask_model("gpt-4.1", "Say yes or no.", f"Is {case['input']} = {output} ?") == "yes"


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "relay", *arguments], check=True)


cases = [{"id": n, "input": f"{n} + 7", "expected": str(n + 7)} for n in range(50)]
for name, instructions in {"hasty": "Add.", "careful": "Add, and check the sum."}.items():
    task = functools.partial(solve_problem, instructions=instructions)
    relay.evaluate(task, cases, [correct, approved], name=name)

run_command("compare", "hasty", "careful", "--fail-if-worse", "correct")
run_command("convert", "--score", "correct=true", "--to", "chat", "-o", "best.jsonl")
