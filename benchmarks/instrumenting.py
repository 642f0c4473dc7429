"""What one line of instrumentation adds to a program's calls."""

import contextlib
import json
import statistics
import time

from benchmarks import payloads
from benchmarks.measure import measure_cpu, register_workload
from benchmarks.recorders import Logfire, Otel, Relay, count_lines

_BLOCKS, _CONVERSATIONS, _TURNS = 15, 20, 10


def _create_client():
    """A real client whose transport is mocked, since server jitter would hide the overhead."""
    import httpx2
    import openai

    response_bodies = [json.dumps(payloads.build_response(turn)).encode() for turn in range(50)]

    def answer(request):
        body = response_bodies[len(request.content) % len(response_bodies)]
        return httpx2.Response(200, content=body, headers={"content-type": "application/json"})

    transport = httpx2.Client(transport=httpx2.MockTransport(answer))
    return openai.OpenAI(base_url="http://model.invalid/v1", api_key="-", http_client=transport)


def _set_up_relay(directory):
    recorder = Relay(directory)
    return recorder, lambda client: recorder.relay.instrument()


def _set_up_openinference(directory):
    from openinference.instrumentation.openai import OpenAIInstrumentor

    recorder = Otel(directory)

    @contextlib.contextmanager
    def instrumented(client):
        OpenAIInstrumentor().instrument(tracer_provider=recorder.provider)
        yield
        OpenAIInstrumentor().uninstrument()

    return recorder, instrumented


def _set_up_logfire(directory):
    recorder = Logfire(directory)
    return recorder, recorder.logfire.instrument_openai


def _run_conversation(client, questions):
    for first in range(0, len(questions), _TURNS):
        messages = []
        for question in questions[first : first + _TURNS]:
            messages.append({"role": "user", "content": question})
            answer = client.chat.completions.create(model="gpt-4.1", messages=messages)
            messages.append({"role": "assistant", "content": answer.choices[0].message.content})


@register_workload("instrumented OpenAI call", "openinference", "logfire", uses_each_corpus=True)
def measure_openai_call(library, directory):
    """Blocks of ten-turn conversations alternate with and without instrumentation.

    The result is the mean over all blocks, so that it includes the recorder's first-use costs.
    """
    set_up = {
        "relay": _set_up_relay,
        "openinference": _set_up_openinference,
        "logfire": _set_up_logfire,
    }[library]
    (recorder, instrumented), client = set_up(directory), _create_client()
    calls, added = _CONVERSATIONS * _TURNS, {"µs caller": [], "µs total": []}
    _run_conversation(client, ["Hello"] * _TURNS)  # The SDK's own first use is not overhead.
    for block in range(_BLOCKS):
        questions = [payloads.get_passage(300, block * calls + number) for number in range(calls)]
        with measure_cpu(calls) as baseline:
            _run_conversation(client, questions)
        with instrumented(client), measure_cpu(calls, recorder.finish_recording) as recorded:
            _run_conversation(client, questions)
        for unit, measurements in added.items():
            measurements.append(recorded[unit] - baseline[unit])
    assert count_lines(recorder.path) >= _BLOCKS * calls * recorder.lines_per_scope
    return {
        f"{unit}, added": statistics.fmean(measurements) for unit, measurements in added.items()
    }


@register_workload("instrumented request that is not to a model")
def measure_non_model_request(library, directory):
    """Against a `send` that does nothing, so that all of the difference is Relay's."""
    import httpx2

    httpx2.Client.send = lambda client, request, **options: None
    recorder, client, count = Relay(directory), httpx2.Client(), 200_000
    request = httpx2.Request("POST", "http://shop.invalid/v1/orders?page=2", json={})

    def time_requests():
        start_time = time.thread_time()
        for _ in range(count):
            client.send(request, stream=False)
        return time.thread_time() - start_time

    baseline = time_requests()
    with recorder.relay.instrument():
        return {"µs added": (time_requests() - baseline) / count * 1e6}
