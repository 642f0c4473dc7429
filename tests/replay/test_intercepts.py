"""Intercepts and budgets, which need no subscriber and no `instrument`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import requests

import relay
from tests.provider import ANSWER
from tests.support import get_status, make_response, make_user_message, record_llm_call


class Refused(Exception):
    pass


def refuse_call(call):
    raise Refused(call.name)


def create_completion(text="Hi", model="m", **options):
    return openai.OpenAI().chat.completions.create(
        model=model, messages=[make_user_message(text)], **options
    )


@relay.tool
def add(a, b=0):
    return a + b


@relay.tool
async def add_later(a, b=0):
    return a + b


@pytest.mark.parametrize(
    ("interceptor", "expected_result", "expected_input"),
    [
        (lambda call: None, 3, {"a": 1, "b": 2}),
        (lambda call: call.input.update(a=10), 12, {"a": 10, "b": 2}),
        (lambda call: setattr(call, "input", {"a": 5}), 5, {"a": 5}),
        (lambda call: call.answer(7), 7, {"a": 1, "b": 2}),
        (lambda call: call.after(lambda value: -value), -3, {"a": 1, "b": 2}),
    ],
)
async def test_a_decorated_call_is_changed_and_recorded_as_it_was_made(
    captured_events, interceptor, expected_result, expected_input
):
    with relay.intercept(interceptor, categories=["tool"]):
        assert [add(1, b=2), await add_later(1, b=2)] == [expected_result] * 2
    assert add(1, 2) == 3
    assert [start.data for start in captured_events.starts()[:2]] == [expected_input] * 2
    assert [end.data for end in captured_events.ends()[:2]] == [{"result": expected_result}] * 2


def test_an_intercept_that_raises_blocks_the_call(captured_events):
    @relay.tool
    def lines():
        yield pytest.fail("it ran")

    with relay.intercept(refuse_call):
        for blocked_call in (lambda: add(None), lines):
            with pytest.raises(Refused):
                blocked_call()
    assert [
        (get_status(end), end.metadata["relay.intercepted"]) for end in captured_events.ends()
    ] == [("error", "blocked")] * 2


def test_an_intercept_may_make_calls_of_its_own():
    with relay.intercept(lambda call: call.answer(add(100, call.input["a"]))):
        assert add(1) == 101


@pytest.mark.parametrize(
    "call",
    [
        lambda _: create_completion(),
        lambda _: asyncio.run(openai.AsyncOpenAI().responses.create(model="m", input="Hi")),
        lambda _: anthropic.Anthropic().messages.create(model="m", max_tokens=1, messages=[]),
        lambda url: requests.post(f"{url}/chat/completions", json={"model": "m", "messages": []}),
    ],
)
def test_an_intercepts_exception_reaches_the_caller_unwrapped_without_retries(provider, call):
    calls = []
    with relay.intercept(calls.append), relay.intercept(refuse_call), pytest.raises(Refused):
        call(provider.url)
    assert (len(calls), provider.requests) == (1, [])


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_model_call_is_changed_answered_or_has_its_result_replaced(provider, is_stream):
    def get_answer():
        if is_stream:
            return "".join(
                chunk.choices[0].delta.content or ""
                for chunk in create_completion(stream=True)
                if chunk.choices
            )
        return create_completion().choices[0].message.content

    def uppercase_answer(response):
        return response["choices"][0]["message"]["content"].upper()

    with relay.intercept(lambda call: call.input["messages"].append(make_user_message("Briefly"))):
        assert get_answer() == ANSWER
    with relay.intercept(lambda call: call.answer("Canned")):
        assert get_answer() == "Canned"
    with relay.intercept(lambda call: call.after(uppercase_answer)):
        assert get_answer() == ANSWER.upper()
    assert [len(request["messages"]) for request in provider.requests] == [2, 1]


@pytest.mark.parametrize("limit", [{"calls": 2}, {"tokens": 2000}, {"cost": 0.002}])
def test_a_budget_stops_the_next_call(provider, limit):
    with relay.budget(**limit) as budget, pytest.raises(relay.BudgetExceeded, match=min(limit)):
        for turn in range(9):
            list(
                create_completion(model="gpt-4.1", stream=True)
            ) if turn % 2 else create_completion(model="gpt-4.1")
    assert (len(provider.requests), budget.calls, budget.tokens) == (2, 2, 2460)
    create_completion()


async def test_budgets_nest_count_threads_and_isolate_concurrent_runs():
    async def run_until_limit(limit):
        with relay.budget(calls=limit) as budget, pytest.raises(relay.BudgetExceeded):
            while True:
                await asyncio.wrap_future(
                    pool.submit(record_llm_call, "Hi", make_response("Hello"))
                )
        return budget.calls

    with ThreadPoolExecutor(2) as pool, relay.budget(calls=9) as outer_budget:
        assert await asyncio.gather(run_until_limit(2), run_until_limit(5)) == [2, 5]
        assert await run_until_limit(50) == 2
    assert outer_budget.tokens == 9 * 120


def test_an_unenforceable_limit_blocks_the_call(captured_events, provider):
    with relay.budget(cost=5), pytest.raises(relay.BudgetExceeded, match="price of 'm'"):
        create_completion()
    assert (provider.requests, captured_events.ends()[0].metadata["relay.intercepted"]) == (
        [],
        "blocked",
    )
    with relay.budget(tokens=5), pytest.raises(relay.BudgetExceeded, match="reported no tokens"):
        for _ in range(2):
            record_llm_call("Hi", {"content": "Hello"})
