"""Measures each export as a whole command, at two sizes, and prints a table.

``python -m benchmarks.exports``
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import payloads
from benchmarks.support_runs import get_tags, iter_calls
from benchmarks.texts import KINDS

#: Each format, and the name of its output file.
OUTPUT_NAMES = {
    "atif": "out.json",
    "atif-v2": "out.jsonl",
    "chat": "out.jsonl",
    "trl": "out.jsonl",
    "preference": "out.jsonl",
    "rollouts": "out.jsonl",
    "table": "out.parquet",
}
_MEASURED_PROGRAM = """
import time
from relay._cli.main import main
assert main() == 0
print(time.process_time(), open("/proc/self/status").read())
"""


def write_rollout_log(path, run_count):
    """Record support runs with token ids. Each case has two runs, which differ in their reward."""
    import relay

    with relay.JsonlSink(path) as sink:
        for index in range(run_count):
            case, reward = divmod(index, 2)
            token_ids = list(range(index, index + 200))
            with relay.tags(case=case, **get_tags(case)), relay.agent("support"):
                for turn, (category, name, request, response) in enumerate(iter_calls(case)):
                    if category == "llm":
                        choice, prompt_length = response["choices"][0], 20 + 25 * turn
                        response["prompt_token_ids"] = token_ids[:prompt_length]
                        choice["token_ids"] = token_ids[prompt_length : prompt_length + 20]
                        choice["message"]["content"] += " Sorry." * (1 - reward)
                    with getattr(relay, category)(name, request) as call:
                        call.output = response
                relay.score("reward", reward)
            if index % 1000 == 0:
                assert sink.flush(600)


def measure_export(log_path, format_name):
    """Return the CPU seconds and the peak megabytes of the whole command."""
    output_path = log_path.with_name(f"{time.time_ns()}-{OUTPUT_NAMES[format_name]}")
    arguments = "convert", log_path, "--to", format_name, "-o", output_path
    output = subprocess.check_output([sys.executable, "-c", _MEASURED_PROGRAM, *arguments])
    assert output_path.stat().st_size > 0, f"--to {format_name} wrote no rows"
    output_path.unlink()
    return float(output.split()[0]), int(re.search(rb"VmHWM:\s*(\d+)", output)[1]) / 1024


def main():
    parser = argparse.ArgumentParser(prog="benchmarks.exports", description=__doc__)
    parser.add_argument("formats", nargs="*", choices=OUTPUT_NAMES, help="default: all")
    parser.add_argument("--text", choices=KINDS, default="source", help="the kind of text")
    parser.add_argument("--runs", type=int, default=300, metavar="N", help="the smaller size")
    options = parser.parse_args()
    payloads.text_type, run_counts = options.text, (options.runs, 10 * options.runs)
    headings = (f"{count:,} runs: CPU, s | ms a run | Peak, MB" for count in run_counts)
    print(f"| `--to` | {' | '.join(headings)} |\n|---|{'--:|' * 6}")
    with tempfile.TemporaryDirectory() as directory:
        log_paths = {count: Path(directory, f"{count}.jsonl") for count in run_counts}
        for run_count, log_path in log_paths.items():
            write_rollout_log(log_path, run_count)
        for format_name in options.formats or OUTPUT_NAMES:
            cells = []
            for run_count, log_path in log_paths.items():
                seconds, megabytes = measure_export(log_path, format_name)
                cells.append(f"{seconds:.2f} | {seconds / run_count * 1e3:.2f} | {megabytes:.0f}")
            print(f"| `{format_name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
