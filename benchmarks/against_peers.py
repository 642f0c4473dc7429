"""Workloads that a peer can do too."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import payloads
from benchmarks.measure import get_peak_megabytes, measure_cpu, register_workload
from benchmarks.recorders import RECORDERS, Relay, count_lines


def _register_scope_workload(name, count, prepare, *peers):
    """Declare a workload of `count` scopes. `prepare` returns a function and its arguments."""

    is_llm_call = name.startswith("LLM")
    peers = peers or ("nemo", "otel", *["logfire"] * is_llm_call)

    @register_workload(name, *peers, uses_each_corpus=is_llm_call)
    def run_workload(library, directory):
        recorder = RECORDERS[library](directory)
        function, calls = prepare(recorder, count)
        with measure_cpu(count, recorder.finish_recording) as measurements, recorder.open_agent():
            for arguments in calls:
                function(*arguments)
        recorder.finish_recording()
        lines = (
            count + recorder.lines_per_scope
            if name == "mark"
            else (count + 1) * recorder.lines_per_scope
        )
        assert count_lines(recorder.path) == lines, "events were lost"
        return measurements


def _prepare_tool_calls(recorder, count):
    return recorder.record_tool, [
        (payloads.build_arguments(n), payloads.build_result(n)) for n in range(count)
    ]


def _prepare_decorated_calls(recorder, count):
    result = payloads.build_result(0)

    @recorder.decorate_tool
    def search(query, limit, units):
        return result

    return lambda arguments: search(**arguments), [
        (payloads.build_arguments(n),) for n in range(count)
    ]


def _prepare_llm_calls(size, wrap=lambda response: response):
    return lambda recorder, count: (
        recorder.record_llm,
        [(payloads.build_request(size, n), wrap(payloads.build_response(n))) for n in range(count)],
    )


def _as_sdk_object(response):
    from openai.types.chat import ChatCompletion

    return ChatCompletion.model_validate(response)


_register_scope_workload(
    "empty scope", 50_000, lambda recorder, count: (recorder.record_empty_scope, [()] * count)
)
_register_scope_workload(
    "empty scope, 10x as many",
    500_000,
    lambda recorder, count: (recorder.record_empty_scope, [()] * count),
    "nemo",
)
_register_scope_workload("tool call", 30_000, _prepare_tool_calls)
_register_scope_workload("tool call by decorator", 30_000, _prepare_decorated_calls)
_register_scope_workload("LLM call, 2 KB", 10_000, _prepare_llm_calls(2_000))
_register_scope_workload(
    "2 KB call with a pydantic response", 10_000, _prepare_llm_calls(2_000, _as_sdk_object)
)
_register_scope_workload("LLM call, 100 KB", 1_000, _prepare_llm_calls(100_000))
_register_scope_workload("LLM call, 1 MB", 100, _prepare_llm_calls(1_000_000))
_register_scope_workload(
    "mark",
    50_000,
    lambda recorder, count: (recorder.record_mark, [(payloads.build_result(0),)] * count),
    "nemo",
)


def _register_subscriber_workload(number):
    @register_workload(f"tool call, {number} Python subscriber{'s' * (number > 1)}", "nemo")
    def run_workload(library, directory):
        recorder = RECORDERS[library](directory, log=False)
        received_events = []
        for index in range(number):
            recorder.add_subscriber(index, lambda event: received_events.append(event.data is None))
        function, calls = _prepare_tool_calls(recorder, 10_000)
        with measure_cpu(len(calls), recorder.finish_recording) as measurements:
            for arguments in calls:
                function(*arguments)
        assert len(received_events) == 2 * len(calls) * number, "events were lost"
        return measurements


for _number in (1, 3, 10):
    _register_subscriber_workload(_number)


def _run_conversation(library, directory, turns, *, log):
    payloads.get_passage(1, 0)
    start_time = time.process_time()
    recorder = RECORDERS[library](directory, log=log, atif=True)
    exported = []
    with (
        measure_cpu(turns, lambda: exported.append(recorder.finish_recording())) as measurements,
        recorder.open_agent(),
    ):
        payloads.run_conversation(recorder, turns)
    measurements["ms with import and setup"] = (time.process_time() - start_time) * 1e3
    peak = get_peak_megabytes()
    steps = json.loads(exported[0])["steps"]
    assert sum(step["source"] == "agent" for step in steps) == turns, "steps were lost"
    return measurements, peak


@register_workload(
    "agent loop, 200 turns, to JSONL and ATIF", "nemo", "nemo+codec", uses_each_corpus=True
)
def measure_short_conversation(library, directory):
    return _run_conversation(library, directory, 200, log=True)[0]


@register_workload("the same, with no cached bytecode", "nemo", "nemo+codec", uses_each_corpus=True)
def measure_uncached_conversation(library, directory):
    """As in a new, read-only container: each module that the library imports is compiled."""
    assert not {"relay", "nemo_relay"} & sys.modules.keys()
    sys.pycache_prefix, sys.dont_write_bytecode = str(directory / "bytecode"), True
    return _run_conversation(library, directory, 200, log=True)[0]


@register_workload("agent loop, 1,000 turns, to ATIF", "nemo+codec")
def measure_long_conversation(library, directory):
    measurements, peak = _run_conversation(library, directory, 1000, log=False)
    return {"µs total": measurements["µs total"], "MB peak": peak}


def write_log(directory, events, *, is_one_run=False):
    """Write a log of short conversations in a subprocess, whose CPU time is not measured."""
    call = f"_record_log({str(directory)!r}, {events}, {is_one_run})"
    program = f"from benchmarks.against_peers import _record_log; {call}"
    subprocess.run([sys.executable, "-c", program], check=True)
    return directory / "events.jsonl"


def _record_log(directory, events, is_one_run):
    recorder = Relay(Path(directory))
    with recorder.open_agent() if is_one_run else contextlib.nullcontext():
        for first in range(0, events // 4, 5):
            with contextlib.nullcontext() if is_one_run else recorder.open_agent():
                payloads.run_conversation(recorder, 5, size=150, first=first)
    recorder.finish_recording()


def _measure_conversion(library, directory, events):
    log, output = write_log(directory, events), directory / "trajectory.json"
    if library == "relay":
        from relay._cli.main import main

        def convert_log():
            assert main(["convert", str(log), "-o", str(output)]) == 0
    else:
        from nat.atof.scripts.atof_to_atif_converter import convert_file

        # It checks payloads against any schema that they name, which makes it 20 times slower.
        schema_json = b'{"name":"openai/chat-completions","version":"1"}'
        with log.open("rb") as lines, (log := directory / "unnamed.jsonl").open("wb") as unnamed:
            unnamed.writelines(line.replace(schema_json, b"null") for line in lines)

        def convert_log():
            convert_file(log, output)

    with measure_cpu(count_lines(log)) as measurements:
        convert_log()
    peak = get_peak_megabytes()
    assert output.read_bytes().count(b'"source_call_id"') >= events // 4, "results were lost"
    return {"µs an event": measurements["µs total"], "MB peak": peak}


@register_workload("convert 100,000 events", "nat")
def measure_conversion(library, directory):
    return _measure_conversion(library, directory, 100_000)


@register_workload("convert 1,000,000 events")
def measure_large_conversion(library, directory):
    return _measure_conversion(library, directory, 1_000_000)


@register_workload("import, and one scope", "nemo", "otel")
def measure_startup(library, directory):
    program = {
        "relay": "import relay\nwith relay.scope('a'): pass",
        "nemo": "import nemo_relay as n\nwith n.scope.scope('a', n.ScopeType.Function): pass",
        "otel": "import opentelemetry.sdk.trace.export, opentelemetry.sdk.trace as t\n"
        "with t.TracerProvider().get_tracer('a').start_as_current_span('a'): pass",
    }[library]
    return {
        "ms": measure_wall_ms([sys.executable, "-c", program])
        - measure_wall_ms([sys.executable, "-c", ""])
    }


def measure_wall_ms(command, repeats=5):
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - start_time)
    return min(times) * 1e3
