"""The other interfaces that users call, where no peer has the same thing."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks import payloads
from benchmarks.against_peers import measure_wall_ms, write_log
from benchmarks.measure import get_peak_megabytes, get_percentile, measure_cpu, register_workload
from benchmarks.recorders import RECORDERS, Relay, count_lines

CALLS = 20_000


@register_workload("scope with no subscriber")
def measure_unrecorded_scope(library, directory):
    import relay

    with measure_cpu(1_000_000) as measurements:
        for _ in range(1_000_000):
            with relay.scope("step"):
                pass
    return {"µs": measurements["µs caller"]}


@register_workload("tool call, in a run that is left out of the sample")
def measure_unsampled_call(library, directory):
    recorder, arguments = Relay(directory), payloads.build_arguments(0)
    recorder.relay.configure(sample=0)
    with measure_cpu(500_000, recorder.finish_recording) as measurements, recorder.open_agent():
        for _ in range(500_000):
            recorder.record_tool(arguments, arguments)
    assert count_lines(recorder.path) == 0
    return {"µs total": measurements["µs total"]}


def _register_decorator_workload(kind):
    @register_workload(f"decorated {kind}")
    def run_workload(library, directory):
        recorder, result = Relay(directory), payloads.build_result(0)
        tool = recorder.relay.tool

        class Search:
            @tool
            def method(self, query):
                return result

            @tool
            async def coroutine(self, query):
                return result

            @tool
            def generator(self, query):
                yield from [result] * 3

            @tool
            async def async_generator(self, query):
                for _ in range(3):
                    yield result

        async def call_tools(search):
            for _ in range(CALLS):
                if kind == "method":
                    search.method("rain")
                elif kind == "coroutine":
                    await search.coroutine("rain")
                elif kind.startswith("generator"):
                    list(search.generator("rain"))
                else:
                    [item async for item in search.async_generator("rain")]

        with measure_cpu(CALLS, recorder.finish_recording) as measurements:
            asyncio.run(call_tools(Search()))
        assert count_lines(recorder.path) == 2 * CALLS
        return measurements


for _kind in ("method", "coroutine", "generator of 3", "async generator of 3"):
    _register_decorator_workload(_kind)


def _register_tool_workload(name, setup, count=CALLS, arguments=payloads.build_arguments):
    """`setup` yields the subscriber under test."""

    @register_workload(name)
    def run_workload(library, directory):
        recorder = Relay(directory, log=False)
        calls = [(arguments(n), payloads.build_result(n)) for n in range(count)]
        with contextlib.contextmanager(setup)(recorder.relay, directory) as subscriber:
            with measure_cpu(count, subscriber.deregister) as measurements:
                for first in range(0, count, 50):
                    with recorder.open_agent():
                        for call in calls[first : first + 50]:
                            recorder.record_tool(*call)
        assert subscriber.stats.delivered == 2 * (count + count // 50), "events were lost"
        return {"µs total": measurements["µs total"]}


def _set_up_jsonl(relay, directory):
    yield relay.JsonlSink(directory / "log").register()


def _set_up_zstd(relay, directory):
    yield relay.JsonlSink(directory / "log.zst").register()


def _set_up_sanitizer(relay, directory):
    relay.sanitize(lambda event: event)
    yield from _set_up_jsonl(relay, directory)


def _set_up_async_subscriber(relay, directory):
    async def ignore(event):
        pass

    yield relay.subscribe(ignore)


def _set_up_console(relay, directory):
    with open(os.devnull, "w") as file:
        yield relay.Console(file).register()


def _set_up_atif(relay, directory):
    yield relay.AtifSink(directory).register()


def _set_up_otlp(relay, directory):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield relay.OtlpSink(f"http://127.0.0.1:{server.server_port}").register()


_register_tool_workload(
    "tool call, with a credential to redact",
    _set_up_jsonl,
    arguments=lambda n: payloads.build_arguments(n) | {"api_key": "k"},
)
_register_tool_workload("tool call, through a sanitizer", _set_up_sanitizer)
_register_tool_workload("tool call, to an async subscriber", _set_up_async_subscriber)
_register_tool_workload("tool call, to JsonlSink as zstd", _set_up_zstd)
_register_tool_workload("tool call, to Console in a pipe", _set_up_console)
_register_tool_workload("tool call, to AtifSink", _set_up_atif)
_register_tool_workload("tool call, to OtlpSink", _set_up_otlp, 5000)


@register_workload("600 turns, as zstd")
def measure_compression(library, directory):
    recorder = Relay(directory)
    with recorder.relay.JsonlSink(directory / "log.zst"):
        payloads.run_conversation(recorder, 600)
    recorder.finish_recording()
    return {
        "MB plain": recorder.path.stat().st_size / 1e6,
        "MB zstd": (directory / "log.zst").stat().st_size / 1e6,
    }


@register_workload("emit to subscriber, idle bus")
def measure_latency(library, directory):
    import relay

    arrived, delays = threading.Event(), []
    relay.subscribe(lambda event: arrived.set())
    for _ in range(300):
        time.sleep(0.002)
        arrived.clear()
        start_time = time.perf_counter()
        relay.mark("m")
        arrived.wait()
        delays.append(time.perf_counter() - start_time)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(1)
    return {
        "ms at p99": get_percentile(delays, 0.99) * 1e3,
        "ms CPU an idle second": (time.process_time() - before) * 1e3,
    }


@register_workload("10,000 concurrent tasks", "otel")
def measure_concurrent_tasks(library, directory):
    """Each makes three calls, a second apart. NeMo Relay raises under a plain gather."""
    recorder, lags = RECORDERS[library](directory), []

    async def agent(number):
        await asyncio.sleep(number / 10_000)
        with recorder.open_agent():
            for _ in range(3):
                recorder.record_tool(
                    payloads.build_arguments(number), payloads.build_result(number)
                )
                await asyncio.sleep(1)

    async def main():
        tasks = asyncio.gather(*map(agent, range(10_000)))
        while not tasks.done():
            start_time = time.perf_counter()
            await asyncio.sleep(0.001)
            lags.append(time.perf_counter() - start_time - 0.001)

    asyncio.run(main())
    recorder.finish_recording()
    assert count_lines(recorder.path) == 40_000 * recorder.lines_per_scope
    return {"ms loop lag at p99": get_percentile(lags, 0.99) * 1e3}


def _register_stream_workload(name):
    @register_workload(f"stream of {name} chunks")
    def run_workload(library, directory):
        from anthropic.types import RawContentBlockDeltaEvent, RawMessageStartEvent
        from openai.types.chat import ChatCompletionChunk

        from tests import provider

        if name == "OpenAI":
            first, _, text = map(
                ChatCompletionChunk.model_validate, provider.build_chat_reply("m", [])[1][:3]
            )
        else:
            events = provider.build_messages_reply("m", [])[1]
            first, text = RawMessageStartEvent(**events[0]), RawContentBlockDeltaEvent(**events[2])
        recorder, chunks = (
            Relay(directory),
            [first, *(text.model_copy(deep=True) for _ in range(499))],
        )
        list(recorder.relay.llm("m").stream(chunks))
        with measure_cpu(100_000, recorder.finish_recording) as measurements:
            for _ in range(200):
                list(recorder.relay.llm("m").stream(chunks))
        return {"µs a chunk": measurements["µs total"]}


_register_stream_workload("OpenAI")
_register_stream_workload("Anthropic")


def _register_command_workload(command, events=100_000):
    @register_workload(f"relay {command.split()[0]}, {events:,} events")
    def run_workload(library, directory):
        from relay._cli.main import main

        log = write_log(directory, events)
        with open(os.devnull, "w") as null_file, contextlib.redirect_stdout(null_file):
            with measure_cpu(count_lines(log)) as measurements:
                assert main([*command.split(), str(log)]) == 0
        return {"µs an event": measurements["µs total"], "MB peak": get_peak_megabytes()}


for _name in ("validate", "show", "view -o -", "stats --csv"):
    _register_command_workload(_name)
_register_command_workload("stats --csv", 1_000_000)


@register_workload("relay.read, 100,000 events")
def measure_read(library, directory):
    import relay

    log = write_log(directory, 100_000)
    with measure_cpu(count := count_lines(log)) as measurements:
        assert sum(1 for _ in relay.read(log)) == count
    return {"µs an event": measurements["µs total"]}


@register_workload("relay tail, 100,000 events")
def measure_tail(library, directory):
    log, start_time = write_log(directory, 100_000), time.perf_counter()
    with log.open("rb") as file:
        subprocess.run(
            [sys.executable, "-m", "relay", "tail", "-"],
            stdin=file,
            stdout=subprocess.DEVNULL,
            check=True,
        )
    return {"µs an event": (time.perf_counter() - start_time) / count_lines(log) * 1e6}


@register_workload("relay --help")
def measure_help(library, directory):
    return {"ms": measure_wall_ms([sys.executable, "-m", "relay", "--help"])}


@register_workload("load the price list, once a process")
def measure_price_loading(library, directory):
    from relay._providers.price_list import find_list_price

    start_time = time.process_time()
    assert find_list_price("gpt-4.1", None, "api.openai.com")
    return {"ms": (time.process_time() - start_time) * 1e3}


@register_workload("viewer, 100,000 events")
def measure_viewer(library, directory):
    from playwright.sync_api import sync_playwright

    from tests.support import find_executable

    page_path = directory / "page.html"
    log = write_log(directory, 100_000, is_one_run=True)
    subprocess.run([sys.executable, "-m", "relay", "view", log, "-o", page_path], check=True)
    scroll = """async () => {
        const frames = [];
        for (let n = 0; n < 120; n++) {
            const started = performance.now();
            for (const id of ["rows", "talk"]) document.getElementById(id).scrollTop += 300;
            await new Promise(requestAnimationFrame);
            frames.push(performance.now() - started);
        }
        return frames;
    }"""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_executable("chromium")).new_page()
        start_time = time.perf_counter()
        page.goto(page_path.as_uri())
        page.wait_for_selector(".row")
        opened = time.perf_counter() - start_time
        frames = page.evaluate(scroll)
        return {
            "ms to open": opened * 1e3,
            "frames a second": 1000 * len(frames) / sum(frames),
            "ms a frame at p95": get_percentile(frames, 0.95),
        }


@register_workload("fleet")
def measure_fleet(library, directory):
    from tests.nats_server import NatsServer

    recorder, events = Relay(directory, log=False), 300_000
    with NatsServer(directory / "nats") as server:
        sink, start_time = recorder.relay.NatsSink(server.url).register(), time.perf_counter()
        for _ in range(events // 100):
            with recorder.open_agent():
                for n in range(49):
                    recorder.record_tool(payloads.build_arguments(n), payloads.build_result(n))
        assert sink.flush(600)
        published = time.perf_counter()
        collect = ["collect", server.url, "-o", directory / "out", "--drain"]
        subprocess.run([sys.executable, "-m", "relay", *collect], check=True)
        collected = time.perf_counter()
    assert sum(1 for _ in recorder.relay.read(*directory.glob("out/*.zst"))) == events
    return {
        "events a second, a worker": events / (published - start_time),
        "events a second, a collector": events / (collected - published),
    }
