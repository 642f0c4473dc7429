"""Replay beside vcrpy, and the data sets."""

import contextlib
import io
import itertools
import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from benchmarks import payloads
from benchmarks.measure import register_workload


class _ModelHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        turn = len(json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"])
        body = json.dumps(payloads.build_response(turn, f"call_{turn}")).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _run_agent(url, turns):
    import requests

    messages = [{"role": "user", "content": payloads.get_passage(300, 0)}]
    with requests.Session() as session:
        for turn in range(turns):
            answer = session.post(url, json={"model": "gpt-4.1", "messages": messages}).json()
            message = answer["choices"][0]["message"]
            result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"]}
            messages += [message, result | {"content": payloads.get_passage(1000, turn)}]


def _register_replay_workload(turns, *peers):
    @register_workload(f"replay {turns} turns", *peers)
    def run_workload(library, directory):
        import vcr

        import relay

        path = directory / "recording"
        with (
            ThreadingHTTPServer(("127.0.0.1", 0), _ModelHandler) as server,
            contextlib.ExitStack() as stack,
        ):
            threading.Thread(target=server.serve_forever, daemon=True).start()
            url = f"http://127.0.0.1:{server.server_port}/v1/chat/completions"
            if library == "relay":
                stack.enter_context(relay.instrument())
                stack.enter_context(relay.JsonlSink(path))
            else:
                stack.enter_context(vcr.use_cassette(path))
            _run_agent(url, turns)
            server.shutdown()
        # vcrpy matches by URL and order only, which is its default and its fastest.
        replay = relay.replay if library == "relay" else vcr.use_cassette
        baseline_seconds = _time_agent(_mock_urllib3, url, turns)
        seconds = _time_agent(lambda: replay(path), url, turns)
        return {
            "ms added": (seconds - baseline_seconds) * 1000,
            "ms with the program's own work": seconds * 1000,
            "ms a MB of recording": (seconds - baseline_seconds) * 1e9 / path.stat().st_size,
        }


def _time_agent(mock_responses, url, turns):
    start_time = time.process_time()
    with mock_responses():
        _run_agent(url, turns)
    return time.process_time() - start_time


def _mock_urllib3():
    """Mock urllib3 with fixed responses, so that only the program's CPU time remains."""
    import urllib3

    turns = itertools.count(1, 2)

    def answer(*_, **__):
        body = json.dumps(payloads.build_response(turn := next(turns), f"call_{turn}")).encode()
        return urllib3.HTTPResponse(io.BytesIO(body), status=200, preload_content=False)

    return mock.patch.object(urllib3.HTTPConnectionPool, "urlopen", answer)


_register_replay_workload(200, "vcrpy")
_register_replay_workload(600)
# Each recording has 3 GB, and a round of vcrpy takes minutes and 10 GB of memory.
_register_replay_workload(2000, "vcrpy")


def _register_dataset_workload(*options):
    @register_workload(f"100,000 runs, convert {' '.join(options)}")
    def run_workload(library, directory):
        import relay

        with relay.JsonlSink(directory / "log"):
            for number in range(100_000):
                with relay.tags(arm="ab"[number % 2]), relay.agent("a"):
                    messages = [{"role": "user", "content": payloads.get_passage(300, number)}]
                    with relay.llm("gpt-4.1", {"messages": messages}) as call:
                        call.output = response = payloads.build_response(number)
                        response["prompt_token_ids"] = response["choices"][0]["token_ids"] = [1, 2]
                    relay.score("reward", number % 10)
        command = [sys.executable, "-c", _MEASURED_PROGRAM, "convert", "log", *options]
        process = subprocess.run(command, cwd=directory, check=True, capture_output=True)
        seconds, kilobytes = map(float, process.stdout.split())
        return {"µs an event": seconds * 1e6 / 500_000, "MB peak": kilobytes / 1024}


_MEASURED_PROGRAM = r"""
import re, time
from relay._cli.main import main
assert main() == 0
print(time.process_time(), re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])
"""
_register_dataset_workload("-o", "out.json")
_register_dataset_workload("--to", "chat", "--score", "reward>=5", "-o", "out.jsonl")
_register_dataset_workload("--to", "tokens", "-o", "out.jsonl")
_register_dataset_workload("--to", "table", "-o", "out.parquet")
