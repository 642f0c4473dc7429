"""`scope.stream`, on plain iterables and on the SDKs' own streams."""

import openai
import pytest

import relay
from tests import provider as mock_provider
from tests.support import get_status, make_user_message, summarize_steps

CHUNKS = mock_provider.build_chat_reply("m", [])[1]
PARTIAL_ANSWER = mock_provider.ANSWER[:13]


def get_status_and_answer(captured_events):
    (end,) = captured_events.ends()
    return get_status(end), summarize_steps(captured_events.trajectory())[-1][1]


def test_a_stream_can_own_its_scope(captured_events):
    stream = relay.llm("m").stream(iter(CHUNKS))
    assert not captured_events.ends()
    assert list(stream) == CHUNKS
    assert get_status_and_answer(captured_events) == ("ok", mock_provider.ANSWER)
    assert [event.attributes for event in captured_events.events] == [("streaming",)] * 2


def test_a_stream_that_outlives_its_block_keeps_the_scope_open(captured_events):
    with relay.llm("m") as call:
        stream = call.stream(["Hel", "lo"])
    assert relay.current() is None
    assert list(stream) == ["Hel", "lo"]
    assert get_status_and_answer(captured_events) == ("ok", "Hello") and call.output == "Hello"


@pytest.mark.parametrize("exit_mode", ["closed", "deleted", "exited"])
@pytest.mark.parametrize(
    ("read_count", "expected"),
    [(3, ("cancelled", PARTIAL_ANSWER)), (5, ("ok", mock_provider.ANSWER))],
)
def test_stopping_early_is_partial_and_stopping_at_the_end_is_success(
    captured_events, exit_mode, read_count, expected
):
    call = relay.llm("m").__enter__() if exit_mode == "exited" else relay.llm("m")
    stream = call.stream(chunk for chunk in CHUNKS)
    for _ in range(read_count):
        next(stream)
    if exit_mode == "closed":
        stream.close()
    elif exit_mode == "deleted":
        del stream
    else:
        call.__exit__(None, None, None)
    assert get_status_and_answer(captured_events) == expected


async def test_a_truncated_stream_is_an_error_even_if_the_exception_is_caught(captured_events):
    async def generate_chunks():
        for chunk in CHUNKS[:3]:
            yield chunk
        raise ConnectionResetError

    async with relay.llm("m") as call:
        with pytest.raises(ConnectionResetError):
            async for _ in call.stream(generate_chunks()):
                pass
    assert get_status_and_answer(captured_events) == ("error", PARTIAL_ANSWER)


def test_a_decorated_generator_of_chunks_is_assembled(captured_events):
    @relay.llm("m")
    def complete(messages):
        yield from CHUNKS

    assert list(complete([make_user_message("Hi")])) == CHUNKS
    assert summarize_steps(captured_events.trajectory()) == [
        ("user", "Hi"),
        ("agent", mock_provider.ANSWER),
    ]


async def test_a_wrapped_sdk_stream_keeps_its_type_and_attributes(captured_events, provider):
    request = {"model": "m", "messages": [make_user_message("Hi")], "stream": True}
    async with openai.AsyncOpenAI() as client, relay.llm("m", request) as call:
        with pytest.raises(TypeError, match="await it first"):
            call.stream(pending := client.chat.completions.create(**request))
        async with call.stream(await pending) as stream:
            assert isinstance(stream, openai.AsyncStream) and stream.response.status_code == 200
            assert len([chunk async for chunk in stream]) == len(CHUNKS)
        await stream.close()
    assert get_status_and_answer(captured_events) == ("ok", mock_provider.ANSWER)
    assert len(captured_events.events) == 2
