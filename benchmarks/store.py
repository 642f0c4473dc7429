"""Measures the store beside MLflow on SQLite, and prints the tables in docs/performance.md.

The table `ui` records 5,000 runs, and reaches `--ui-runs` by replicating their rows in the index
with new ids and times. benchmarks/replicas.py says how that differs from recording them all.
"""

import argparse
import contextlib
import functools
import http.client
import json
import os
import resource
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from benchmarks import payloads
from benchmarks.support_runs import get_question, get_tags, iter_calls
from benchmarks.texts import KINDS

_RECORDED_RUN_COUNT = 5000
_TIMEOUT_FACTOR = 6  # As in run_list.mjs.
_MLFLOW_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


class RelayRecorder:
    def __init__(self, directory):
        import relay

        self.relay, self.directory = relay, directory
        self.sink = relay.Store(directory).register()

    def record_run(self, index, calls):
        relay = self.relay
        with relay.tags(**get_tags(index)), relay.agent("support", get_question(index)) as agent:
            for category, name, request, response in calls:
                with getattr(relay, category)(name, request) as call:
                    call.output = response
            agent.output = "done"
        return agent.uuid

    def wait_until_written(self):
        assert self.sink.flush(600)

    def count_stored_runs(self):
        """Index everything that was written, and return the number of runs."""
        from relay._runs.filtering import RunFilter
        from relay._store.directory import StoreDirectory

        self.wait_until_written()
        with StoreDirectory(self.directory) as store:
            return store.count_runs(RunFilter())

    def close(self):
        self.sink.__exit__(None, None, None)


class MlflowRecorder:
    def __init__(self, directory):
        import mlflow

        self.mlflow, self.database_path = mlflow, directory / "mlflow.db"
        mlflow.set_tracking_uri(f"sqlite:///{self.database_path}")
        mlflow.set_experiment("support")

    def record_run(self, index, calls):
        mlflow = self.mlflow
        with mlflow.start_span("support", "AGENT") as agent:
            mlflow.update_current_trace(tags=get_tags(index))
            agent.set_inputs(get_question(index))
            for category, name, request, response in calls:
                with mlflow.start_span(name, category.upper()) as span:
                    span.set_inputs(request)
                    span.set_outputs(response)
            agent.set_outputs("done")

    def count_stored_runs(self):
        self.mlflow.flush_trace_async_logging()
        database = sqlite3.connect(self.database_path)
        (span_count,) = database.execute("SELECT count(*) FROM spans").fetchone()
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        database.close()
        return span_count / 8

    def close(self):
        pass


def get_directory_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def measure_storing(library, run_count, directory):
    """Return the CPU time and the disk space of each run after the first, indexing included."""
    recorder = {"relay": RelayRecorder, "mlflow": MlflowRecorder}[library](directory)
    runs = [list(iter_calls(index)) for index in range(run_count + 1)]
    recorder.record_run(0, runs[0])
    assert recorder.count_stored_runs() == 1
    initial_bytes, start_time = get_directory_bytes(directory), time.process_time()
    for index in range(1, run_count + 1):
        recorder.record_run(index, runs[index])
    assert recorder.count_stored_runs() == run_count + 1
    recorder.close()
    cpu_ms = (time.process_time() - start_time) * 1e3
    return cpu_ms / run_count, (get_directory_bytes(directory) - initial_bytes) / run_count / 1e3


def print_storing_table(options, directory):
    print("| Text | CPU, ms | MLflow | Ratio | Disk, KB | MLflow | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for text_type in options.text or KINDS:
        if len(KINDS[text_type]()) < 30_000:
            continue
        measurements = []
        for library, python in (("relay", sys.executable), ("mlflow", options.mlflow_python)):
            command = [python, "-m", "benchmarks.store", "--one", library, text_type]
            output = subprocess.check_output(
                [*command, "--stored-runs", str(options.stored_runs)],
                env=os.environ | _MLFLOW_ENVIRONMENT,
            )
            measurements.append(json.loads(output.splitlines()[-1]))
        cells = [
            f"{own:.2f} | {peer:.1f} | {peer / own:.1f}x"
            for own, peer in zip(*measurements, strict=True)
        ]
        print(f"| {text_type.replace('_', ' ')} | {' | '.join(cells)} |", flush=True)


def fill_store(directory, run_count, *, is_scored=False):
    """Record `run_count` runs in a store, unless it exists."""
    if not directory.exists():
        recorder = RelayRecorder(directory)
        for index in range(run_count):
            run_id = recorder.record_run(index, iter_calls(index))
            if is_scored:
                recorder.relay.score("quality", index % 5, on=run_id)
            if index % 1000 == 0:
                recorder.wait_until_written()
        assert recorder.count_stored_runs() == run_count
        recorder.close()


def measure_command(*arguments):
    """Return the CPU seconds of a whole command, and its output."""
    usage_before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.check_output([sys.executable, "-m", "relay", *arguments])
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return sum(usage[:2]) - sum(usage_before[:2]), output


def print_finding_table(options, directory):
    fill_store(store_path := directory / "runs-10000", 10_000)
    print("| Find in 10,000 runs | Matches | Store, CPU s | Scan, CPU s | Ratio |")
    print("|---|--:|--:|--:|--:|")
    for selector in (("--tag", "user_id=user-77"), ("--grep", "ORD0004242")):
        command = "show", "--list", *selector
        samples = [measure_command(*command, store_path) for _ in range(3)]
        seconds = statistics.median(sample_seconds for sample_seconds, _ in samples)
        scan_seconds, output = measure_command(*command, *sorted(store_path.glob("*.zst")))
        assert output == samples[0][1]
        cells = f"{seconds:.2f} | {scan_seconds:.1f} | {scan_seconds / seconds:.0f}x"
        print(f"| `{' '.join(selector)}` | {len(output.splitlines())} | {cells} |", flush=True)


def send_request(server_pid, url, route, parameters):
    """Return the CPU milliseconds that `relay ui` takes to answer, and its response."""
    cpu_clock = ~server_pid << 3 | 2  # The id that clock_getcpuclockid returns on Linux.
    headers = {"Authorization": f"Bearer {url.query.removeprefix('token=')}"}
    with contextlib.closing(http.client.HTTPConnection(url.netloc)) as connection:
        start_time = time.clock_gettime(cpu_clock)
        connection.request("GET", f"/api/{route}?{urlencode(parameters)}", headers=headers)
        response = connection.getresponse()
        body = response.read()
        assert response.status == 200, body
        return (time.clock_gettime(cpu_clock) - start_time) * 1e3, json.loads(body)


def list_ui_requests(request, run_count):
    """Return the name, the route and the parameters of each request, as the page sends them."""
    page = {"offset": 0, "limit": 100, "sort": "start:desc", "timeout": 350}
    middle_page = page | {"offset": run_count // 2, "timeout": 0}
    run_id = request("runs", middle_page)[1]["rows"][0]["id"]
    sort_keys = "name", "question", "status", "tags", "score:quality", "seconds", "tokens", "cost"
    filters = (
        *("user_id=user-77", "tenant=tenant-3", "quality>=3", "status=error", "seconds>0.001"),
        *("ORD0004242", "order", "where order", '"return None"', "absentword"),
    )
    return [
        ("The first 100 runs", "runs", page),
        ("100 runs from the middle", "runs", middle_page),
        ("One run", "bundle", {"run": run_id}),
        *(
            (f"Sort by `{key}:{direction}`", "runs", page | {"sort": f"{key}:{direction}"})
            for key in sort_keys
            for direction in ("asc", "desc")
        ),
        *((f"Filter `{text}`", "runs", page | {"filter": text}) for text in filters),
        ("Filter `order`, by cost", "runs", page | {"filter": "order", "sort": "cost:desc"}),
        ("Totals of every run", "statistics", {"preview": True}),
    ]


def measure_continuation(request, route, parameters, response):
    """Return the CPU milliseconds of the requests with which the page completes `response`."""
    if response.get("isPreview"):
        return request(route, {})[0]
    total_ms = 0
    while response.get("isPartial"):
        parameters = parameters | {"timeout": parameters["timeout"] * _TIMEOUT_FACTOR}
        milliseconds, response = request(route, parameters)
        total_ms += milliseconds
    return total_ms


def print_ui_table(options, directory):
    from benchmarks.replicas import replicate_runs  # MLflow's Python cannot import Relay.

    if not (store_path := directory / f"ui-{options.ui_runs}").exists():
        fill_store(
            store_path, run_count := min(options.ui_runs, _RECORDED_RUN_COUNT), is_scored=True
        )
        replicate_runs(store_path, options.ui_runs // run_count)
    command = [sys.executable, "-m", "relay", "ui", store_path, "--no-browser", "--port", "0"]
    print(f"| Request, in {options.ui_runs:,} runs | CPU, ms | Rows | Until complete, ms |")
    print("|---|--:|--:|--:|")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = urlsplit(server.stdout.readline().strip())
            request = functools.partial(send_request, server.pid, url)
            for name, route, parameters in list_ui_requests(request, options.ui_runs):
                # A repeated request would be faster than a user's, because counts are cached.
                milliseconds, response = request(route, parameters)
                row_count, remainder = len(response.get("rows", ())) or "", ""
                if remaining_ms := measure_continuation(request, route, parameters, response):
                    remainder = f"{milliseconds + remaining_ms:,.0f}"
                print(f"| {name} | {milliseconds:,.0f} | {row_count} | {remainder} |", flush=True)
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(prog="benchmarks.store", description=__doc__)
    parser.add_argument("tables", nargs="*", choices=TABLES, help="default: all")
    parser.add_argument("--mlflow-python", default=sys.executable, help="a Python with MLflow")
    parser.add_argument("--text", action="append", choices=KINDS, help="only this kind of text")
    parser.add_argument("--stored-runs", type=int, default=500, metavar="N")
    parser.add_argument("--ui-runs", type=int, default=1_000_000, metavar="N")
    parser.add_argument("--directory", type=Path, help="keep the stores here, and reuse them")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.ui_runs > _RECORDED_RUN_COUNT and options.ui_runs % _RECORDED_RUN_COUNT:
        parser.error(f"--ui-runs must be a multiple of {_RECORDED_RUN_COUNT}, or less than that")
    if options.one:
        library, payloads.text_type = options.one
        # MLflow also writes some artifacts to the working directory. They are not counted.
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            (store_path := Path(directory, "store")).mkdir()
            print(json.dumps(measure_storing(library, options.stored_runs, store_path)))
        return
    with tempfile.TemporaryDirectory() as directory:
        for name in options.tables or TABLES:
            TABLES[name](options, options.directory or Path(directory))


TABLES = {"storing": print_storing_table, "finding": print_finding_table, "ui": print_ui_table}

if __name__ == "__main__":
    main()
