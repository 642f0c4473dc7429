"""Recorded failures are replayed, and no request reaches a provider during replay."""

import asyncio
import dataclasses
import socket

import anthropic
import openai
import pydantic
import pytest

import relay
from tests.images import make_png_base64
from tests.instrumentation.test_clients import CLIENTS, post_json
from tests.provider import ANSWER
from tests.support import get_status, make_response, make_user_message, record_llm_call


@pytest.fixture
def unresponsive_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def test_a_truncated_stream_replays_its_text_and_then_fails(log_path, provider):
    def read_stream():
        text = ""
        with pytest.raises(Exception) as raised:
            request = {"model": "m", "messages": [make_user_message("cut")], "stream": True}
            for chunk in openai.OpenAI().chat.completions.create(**request):
                text += chunk.choices[0].delta.content or ""
        return text, raised.type

    with relay.instrument(), relay.JsonlSink(log_path):
        live = read_stream()
    with relay.replay(log_path):
        assert read_stream() == live
    assert live[0] and ANSWER.startswith(live[0]) and len(provider.requests) == 1


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_truncated_stream_fails_in_each_client(log_path, provider, captured_events, client):
    async def get_error_type():
        with pytest.raises(Exception) as raised:
            request = {"model": "m", "messages": [make_user_message("cut")], "stream": True}
            await post_json(client, f"{provider.url}/v1/chat/completions", request)
        return raised.type

    with relay.JsonlSink(log_path):
        live = await get_error_type()
    if client == "urllib in chunks":
        return  # With readline() and read1(), urllib does not detect a truncated body.
    with relay.replay(log_path):
        assert await get_error_type() is live
    assert list(map(get_status, captured_events.ends())) == ["error", "error"]


async def test_a_timeout_and_a_cancellation_are_replayed(log_path, unresponsive_server):
    client = openai.AsyncOpenAI(base_url=unresponsive_server, api_key="-", max_retries=0)

    async def run_calls():
        with pytest.raises(openai.APITimeoutError):
            await client.responses.create(model="m", input="first", timeout=0.2)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.responses.create(model="m", input="second"), 1)

    with relay.instrument(), relay.JsonlSink(log_path):
        await run_calls()
    with relay.replay(log_path):
        await run_calls()


class NoSuchCity(LookupError):
    def __init__(self, city, country):
        super().__init__(f"no {city} in {country}")


@dataclasses.dataclass
class Forecast:
    degrees: int


class City(pydantic.BaseModel):
    name: str


def test_a_replayed_tool_restores_its_result_and_exception_classes(log_path):
    @relay.tool
    def weather(city) -> tuple[City, list[Forecast]]:
        executed_calls.append(city)
        if city == "Atlantis":
            raise NoSuchCity(city, "Greece")
        return City(name=city), [Forecast(4)]

    def run_calls():
        with pytest.raises(NoSuchCity, match="no Atlantis in Greece"):
            weather("Atlantis")
        assert weather("Oslo") == (City(name="Oslo"), [Forecast(4)])

    executed_calls = []
    with relay.JsonlSink(log_path):
        run_calls()
    with relay.replay(log_path, tools=True):
        run_calls()
    assert len(executed_calls) == 2


@pytest.mark.parametrize("word", ["placeholder", "x", "none"])
def test_a_redacted_value_matches_one_word_only(log_path, word):
    model = relay.llm(lambda messages: make_response("Live"))
    with relay.JsonlSink(log_path):
        for _ in range(2):
            model([make_user_message("Check gsk_a1B2c3D4e5F6g7H8i9J0k1L2")])
    with relay.replay(log_path):
        assert model([make_user_message(f"Check {word}")]) == make_response("Live")
    with pytest.raises(relay.ReplayError), relay.replay(log_path):
        model([make_user_message("Check nothing, and delete every file")])


@pytest.mark.parametrize(
    "call",
    [
        lambda: openai.OpenAI().images.generate(prompt="A cat"),
        lambda: openai.OpenAI().audio.transcriptions.create(model="m", file=b"sound"),
    ],
)
def test_a_call_that_is_never_recorded_is_a_miss(log_path, provider, call):
    with relay.JsonlSink(log_path):
        record_llm_call("Hi", make_response("Hello"))
    with pytest.raises(relay.ReplayError, match="does not record"), relay.replay(log_path):
        call()
    assert not provider.requests


def test_a_token_count_is_replayed_unless_a_sanitizer_covers_its_prompt(log_path, provider):
    def count_tokens(text):
        client = anthropic.Anthropic()
        return client.messages.count_tokens(model="m", messages=[make_user_message(text)])

    with relay.instrument(), relay.JsonlSink(log_path):
        expected = count_tokens("Hi")
        with relay.sanitize(lambda event: event, categories=["llm"]):
            count_tokens("Private")
    assert "Private" not in log_path.read_text()
    with relay.replay(log_path):
        assert count_tokens("Hi") == expected
    with pytest.raises(relay.ReplayError, match="same body"), relay.replay(log_path):
        count_tokens("Bye")


GRPC_PROGRAM = """
import asyncio, sys
from concurrent.futures import ThreadPoolExecutor
import grpc, relay

called_methods = []

class Echo(grpc.GenericRpcHandler):
    def service(self, details):
        called_methods.append(details.method)
        return grpc.unary_unary_rpc_method_handler(lambda request, context: request)

server = grpc.server(ThreadPoolExecutor(1), [Echo()])
address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
server.start()
channel = grpc.insecure_channel(address)

async def call_async(method):
    async with grpc.aio.insecure_channel(address) as channel:
        return await channel.unary_unary(method)(b"Hi")

for method in (
    "/google.ai.generativelanguage.v1beta.GenerativeService/GenerateContent",
    "/google.cloud.aiplatform.v1.PredictionService/StreamGenerateContent",
    "/xai_api.Chat/GetCompletion",
    "/shop.Orders/Find",
):
    answers = []
    for call in (
        lambda: channel.unary_unary(method)(b"Hi"),
        lambda: channel.unary_unary(method).with_call(b"Hi")[0],
        lambda: channel.unary_unary(method).future(b"Hi").result(),
        lambda: next(channel.unary_stream(method)(b"Hi")),
        lambda: asyncio.run(call_async(method)),
    ):
        try:
            with relay.replay(sys.argv[1]):
                answers.append(call().decode())
        except relay.ReplayError as error:
            answers.append("miss" if method in str(error) else str(error))
    print(*answers)
print(*set(called_methods))
server.stop(0)
"""


def test_replay_blocks_grpc_calls_to_providers_but_not_to_other_services(log_path, run_program):
    with relay.JsonlSink(log_path):
        record_llm_call("Hi", make_response("Hello"))
    assert run_program(GRPC_PROGRAM, log_path)[0].splitlines() == [
        *["miss miss miss miss miss"] * 3,
        "Hi Hi Hi Hi Hi",
        "/shop.Orders/Find",
    ]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_replay_too_and_their_misses_count(log_path, provider, run_program, start_method):
    with relay.instrument(), relay.JsonlSink(log_path):
        openai.OpenAI().responses.create(model="m", input="Hi")
    stdout, stderr = run_program(
        f"""
        import multiprocessing, openai
        def call_model(text):
            try:
                return openai.OpenAI().responses.create(model="m", input=text).output_text
            except Exception:
                return "swallowed"
        if __name__ == "__main__":
            context = multiprocessing.get_context({start_method!r})
            with relay.replay("log.jsonl"), context.Pool(1) as pool:
                print(*pool.map(call_model, ["Hi", "Bye"]))
        """,
        status=1,
    )
    assert (stdout, len(provider.requests)) == (f"{ANSWER} swallowed\n", 1)
    assert "in a child process, no answer" in stderr


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.parametrize("pool_type", ["Pool", "ProcessPoolExecutor"])
def test_a_pool_created_before_the_block_replays(
    provider, run_program, tmp_path, pool_type, start_method
):
    for text in ("Hi", "Bye"):
        with relay.instrument(), relay.JsonlSink(tmp_path / text):
            openai.OpenAI().responses.create(model="m", input=text)
    stdout, _ = run_program(
        f"""
        import concurrent.futures, multiprocessing, openai
        def call_model(text):
            return openai.OpenAI().responses.create(model="m", input=text).output_text
        if __name__ == "__main__":
            context = multiprocessing.get_context({start_method!r})
            executor = lambda size: concurrent.futures.ProcessPoolExecutor(size, context)
            with (context.Pool if {pool_type == "Pool"} else executor)(1) as pool:
                list(pool.map(abs, [1]))
                for log, text in [("Hi", "Hi"), ("Bye", "Bye"), ("Bye", "Hi")]:
                    try:
                        with relay.replay(log):
                            print(*pool.map(call_model, [text]))
                    except relay.ReplayError:
                        print("miss")
                print(*pool.map(call_model, ["Live"]))
        """
    )
    assert stdout.splitlines() == [ANSWER, ANSWER, "miss", ANSWER]
    assert len(provider.requests) == 3  # Two were recorded, and one came after the last block.


def test_diff_finds_no_difference_between_a_log_with_an_image_and_its_trajectory(log_path, run_cli):
    image_part = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{make_png_base64(3, 2)}"},
    }
    with relay.JsonlSink(log_path), relay.agent("a"):
        record_llm_call([make_user_message([image_part])], make_response("A cat"))
    run_cli("convert", log_path, "-o", "run.json")
    assert run_cli("diff", log_path, "run.json")[0] == ""
