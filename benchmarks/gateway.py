"""Measures the latency that the gateway and its peers add to a call, and its memory under load.

Each proxy runs in its own process and records to a file. The peers' programs, ``mitmdump`` and
``nemo-relay``, are looked up on PATH.
"""

import argparse
import asyncio
import contextlib
import contextvars
import itertools
import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import payloads

_NEMO_PLUGINS = """
version = 1
[[components]]
kind = "observability"
enabled = true
[components.config.atof]
enabled = true
[[components.config.atof.sinks]]
type = "file"
output_directory = "{directory}"
filename = "nemo.jsonl"
"""
_CHUNK = b'data: {"id":"1","model":"m","choices":[{"index":0,"delta":{"content":"word "}}]}\n\n'
_LAST_CHUNKS = (
    b'data: {"id":"1","model":"m","choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}\n\n'
    b"data: [DONE]\n\n"
)
_SIZES = {50_000: "50 KB", 1_000_000: "1 MB"}
_WORKLOADS = {
    "40 ms apart, new text": {"pause": 0.04},
    "No pause, resent history": {"pause": 0, "is_resent": True},
    "No pause, new text": {"pause": 0},
}
_STREAM_COUNT, _CHUNK_COUNT = 500, 100
_search_length = re.compile(rb"(?i)content-length: *(\d+)").search
_request_indexes = itertools.count()


def serve_provider(port):
    body = json.dumps(payloads.build_response(0)).encode()
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    stream_head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"

    async def serve_connection(reader, writer):
        with contextlib.suppress(EOFError, OSError), contextlib.closing(writer):
            while True:
                length = _search_length(await reader.readuntil(b"\r\n\r\n"))
                if (await reader.readexactly(int(length[1]))).endswith(b'"stream": true}'):
                    break
                writer.write(head % len(body) + body)
            writer.write(stream_head)
            for _ in range(_CHUNK_COUNT):
                writer.write(_CHUNK)
                await asyncio.sleep(0.03)
            writer.write(_LAST_CHUNKS)

    async def serve_forever():
        options = {"limit": 4 << 20, "backlog": 1024}
        server = await asyncio.start_server(serve_connection, "127.0.0.1", port, **options)
        await server.serve_forever()

    asyncio.run(serve_forever())


def serve_relay(port, upstream_url, log_path):
    import relay
    from relay._gateway.server import Gateway

    with relay.JsonlSink(log_path):
        gateway = Gateway(port)
        gateway.start()
        route = gateway.add_route({"openai": f"{upstream_url}/v1"}, contextvars.copy_context())
        print(route.get_base_url("openai").partition(f":{port}")[2], flush=True)
        sys.stdin.read()
        gateway.stop()


@contextlib.contextmanager
def start_server(name, directory, upstream_port=None):
    """Yield the server's process, its port and its base path."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url, log_path = f"http://127.0.0.1:{upstream_port}", directory / f"{name}.jsonl"
    (directory / "config.toml").touch()
    (directory / "plugins.toml").write_text(_NEMO_PLUGINS.format(directory=directory))
    module = [sys.executable, "-m", "benchmarks.gateway", "--serve"]
    command = {
        "direct": [*module, port],
        "relay": [*module, port, url, log_path],
        "mitmproxy": [
            *("mitmdump", "-q", "--mode", f"reverse:{url}@127.0.0.1:{port}", "-w", log_path),
            *("--set", f"confdir={directory}"),
        ],
        "nemo": [
            *("nemo-relay", "--config", directory / "config.toml", "--log-level", "error"),
            *("--bind", f"127.0.0.1:{port}", "--openai-base-url", f"{url}/v1"),
        ],
    }[name]
    environment = os.environ | {"DO_NOT_TRACK": "1", "HOME": str(directory)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), env=environment, **pipes) as process:
        try:
            base_path = process.stdout.readline().decode().strip() if name == "relay" else "/v1"
            while True:
                assert process.poll() is None, f"{name} exited"
                with contextlib.suppress(ConnectionError):
                    socket.create_connection(("127.0.0.1", port)).close()
                    break
                time.sleep(0.05)
            yield process, port, base_path
        finally:
            if name != "relay":
                process.terminate()


def encode_request(port, base_path, request):
    body = json.dumps(request).encode()
    return (
        f"POST {base_path}/chat/completions HTTP/1.1\r\nhost: 127.0.0.1:{port}\r\n"
        f"authorization: Bearer unused\r\ncontent-type: application/json\r\n"
        f"content-length: {len(body)}\r\n\r\n"
    ).encode() + body


def time_calls(port, base_path, size, *, is_reused, pause, count, is_resent=False):
    """Return the milliseconds from the start of each call to the last byte of its response."""
    requests, request = [], None
    for index in itertools.islice(_request_indexes, count + 1):
        if request and is_resent:
            request["messages"].append(
                {"role": "user", "content": payloads.get_passage(500, index)}
            )
        else:
            request = payloads.build_request(size, index)
        requests.append(encode_request(port, base_path, request))
    durations, connection = [], None
    for request in requests:
        time.sleep(pause)
        start = time.perf_counter()
        if not connection:
            connection = socket.create_connection(("127.0.0.1", port), timeout=30)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.sendall(request)
        response = b""
        while not response.endswith((b"}}", b"\r\n0\r\n\r\n")):
            chunk = connection.recv(65536)
            assert chunk, response
            response += chunk
        durations.append((time.perf_counter() - start) * 1000)
        assert response.startswith(b"HTTP/1.1 200"), response
        if not is_reused:
            connection = connection.close()
    if connection:
        connection.close()
    return durations[1:]


def print_latencies(directory, rounds):
    programs = {"mitmproxy": "mitmdump", "nemo": "nemo-relay"}
    peers = [name for name, program in programs.items() if shutil.which(program)]
    print("| Calls | Request | Connection | Relay |", *(f"{name} | Ratio |" for name in peers))
    print("|---|---|---|--:|" + "--:|--:|" * len(peers))
    call_count = 0
    with contextlib.ExitStack() as stack:
        servers = {"direct": stack.enter_context(start_server("direct", directory))}
        for name in ("relay", *peers):
            servers[name] = stack.enter_context(start_server(name, directory, servers["direct"][1]))
        for workload, size, is_reused in itertools.product(_WORKLOADS, _SIZES, (True, False)):
            options = {"is_reused": is_reused, "count": 8, **_WORKLOADS[workload]}
            durations = {name: [] for name in servers}
            for _, (name, (_, port, base_path)) in itertools.product(
                range(rounds), servers.items()
            ):
                durations[name] += time_calls(port, base_path, size, **options)
                time.sleep(0.1)  # The proxy finishes recording.
            call_count += rounds * (options["count"] + 1)
            direct = statistics.median(durations.pop("direct"))
            added = {name: statistics.median(values) - direct for name, values in durations.items()}
            cells = [
                workload,
                _SIZES[size],
                "reused" if is_reused else "new",
                f"{added['relay']:.2f}",
                *(f"{added[name]:.2f} | {added[name] / added['relay']:.1f}x" for name in peers),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    with (directory / "relay.jsonl").open("rb") as log:
        assert sum(1 for _ in log) == 2 * call_count, "Relay lost events"
    for name in peers:
        assert (directory / f"{name}.jsonl").stat().st_size > 10**6, f"{name} recorded nothing"


async def read_streams(port, base_path):
    async def read_stream(index):
        request = payloads.build_request(50_000, index) | {"stream": True}
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(encode_request(port, base_path, request))
            assert (await reader.readuntil(b"\r\n0\r\n\r\n")).count(b"word ") == _CHUNK_COUNT

    await asyncio.gather(*map(read_stream, range(_STREAM_COUNT)))


def print_memory(directory, batch_count=8):
    megabytes = []
    with (
        start_server("direct", directory) as (_, upstream_port, _),
        start_server("relay", directory, upstream_port) as (process, port, base_path),
    ):
        for _ in range(batch_count):
            asyncio.run(read_streams(port, base_path))
            status = Path(f"/proc/{process.pid}/status").read_text()
            megabytes.append(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024)
    with (directory / "relay.jsonl").open("rb") as log:
        complete_count = sum(b"word " * _CHUNK_COUNT in line for line in log)
    assert complete_count == batch_count * _STREAM_COUNT, "Relay lost events"
    print(f"\nPeak MB after each batch of {_STREAM_COUNT} concurrent streams: {megabytes}")


def main():
    parser = argparse.ArgumentParser(prog="benchmarks.gateway", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=("latency", "memory"))
    parser.add_argument("--serve", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        port, *arguments = options.serve
        return serve_relay(int(port), *arguments) if arguments else serve_provider(int(port))
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        if options.only != "memory":
            print_latencies(Path(first), options.rounds)
        if options.only != "latency":
            print_memory(Path(second))
    return None


if __name__ == "__main__":
    main()
