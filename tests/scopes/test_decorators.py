import asyncio
import contextlib
import functools
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest
import trio

import relay
from tests.support import get_parent_names, get_status, make_response, make_user_message


@relay.tool
def plain(city: str, days: int = 1) -> str:
    """Looks it up."""
    return city


@relay.tool
async def coroutine(city: str, days: int = 1) -> str:
    """Looks it up."""
    return city


@relay.tool
def generator(city: str, days: int = 1):
    """Looks it up."""
    yield city


@relay.tool
async def async_generator(city: str, days: int = 1):
    """Looks it up."""
    yield city


@pytest.mark.parametrize("function", [plain, coroutine, generator, async_generator])
def test_a_decorated_function_introspects_like_the_original(function):
    original = function.__wrapped__
    for inspect_function in (
        inspect.signature,
        inspect.getfullargspec,
        inspect.getdoc,
        inspect.getsource,
        inspect.isfunction,
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
        lambda target: pydantic.TypeAdapter(target).json_schema(),
    ):
        assert inspect_function(function) == inspect_function(original)
    assert pickle.loads(pickle.dumps(function)) is function


def test_mypy_infers_the_original_signature(tmp_path):
    source = "import relay\n@relay.tool\ndef a(x: int) -> str: return ''\n"
    source += "@relay.agent('b')\nasync def b(x: int) -> str: return ''\nreveal_type((a, b))\n"
    (script := tmp_path / "decorated.py").write_text(source)
    command = [sys.executable, "-m", "mypy", script]
    # In the project's root, mypy reuses the cache that the lint step has filled.
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.stdout.count("def (x: ") == 2, process.stdout


async def test_arguments_are_recorded_by_name_on_every_kind_of_method(captured_events):
    class Box:
        @relay.tool
        def method(self, a, *rest, b, **keywords):
            return a

        @relay.tool
        @classmethod
        def above(cls, a):
            return cls.__name__

        @classmethod
        @relay.tool
        async def below(cls, a):
            return a

        @relay.tool("renamed", exclude=["hidden"])
        @staticmethod
        def static(a, hidden):
            return a

        @relay.tool
        def items(self, a):
            yield a

    box = Box()
    outputs = [box.method(1, 2, b=3, c=4), Box.above(1), await box.below(1), box.static(1, 2)]
    assert [*outputs, *box.items(1)] == [1, "Box", 1, 1, 1]
    assert [(event.name, event.data) for event in captured_events.starts()] == [
        ("method", {"a": 1, "b": 3, "c": 4, "rest": [2]}),
        *((name, {"a": 1}) for name in ("above", "below", "renamed", "items")),
    ]
    assert [event.data["result"] for event in captured_events.ends()] == [1, "Box", 1, 1, [1]]


async def test_the_scope_of_a_wrapped_coroutine_lasts_until_it_finishes(captured_events):
    async def work():
        relay.mark("inside")
        return 7

    wrapped = relay.tool(functools.wraps(work)(lambda: work()))
    assert await wrapped() == 7
    assert get_parent_names(captured_events.events)["inside"] == "work"
    assert captured_events.ends()[0].data == {"result": 7}


def test_a_decorated_llm_records_the_request_without_a_wrapper(captured_events):
    @relay.llm
    def complete(request):
        return make_response("hello")

    complete({"model": "gpt-x", "messages": [make_user_message("hi")]})
    (start,) = captured_events.starts("gpt-x")
    assert start.data == {"model": "gpt-x", "messages": [make_user_message("hi")]}


def test_a_generator_is_parented_at_the_call_and_is_current_only_while_it_runs(captured_events):
    @relay.scope
    def source():
        with relay.scope("inner"):
            yield 1
            relay.mark("resumed")
        yield 2

    with relay.scope("caller"):
        items = source()
    with relay.scope("consumer"):
        for item in items:
            relay.mark(f"got {item}")
    assert get_parent_names(captured_events.events).items() >= {
        ("source", "caller"),
        ("inner", "source"),
        ("resumed", "inner"),
        ("got 1", "consumer"),
        ("got 2", "consumer"),
    }


def test_the_generator_protocol_is_preserved(captured_events):
    @relay.scope
    def echo():
        try:
            sent = yield "ready"
            yield sent
        except KeyError:
            yield "caught"
        return "done"

    items = echo()
    assert inspect.isgenerator(items)
    assert [next(items), items.send("x"), items.throw(KeyError())] == ["ready", "x", "caught"]
    with pytest.raises(StopIteration, match="done"):
        next(items)
    closed = echo()
    next(closed)
    closed.close()
    with pytest.raises(TypeError):
        echo("too many")
    assert [get_status(end) for end in captured_events.ends()] == ["ok", "cancelled"]


@pytest.mark.parametrize(
    "run_loop", [lambda main: asyncio.run(main()), trio.run], ids=["asyncio", "trio"]
)
def test_the_async_generator_protocol_is_preserved(captured_events, run_loop):
    cleanup_calls = []

    @relay.scope
    async def echo():
        try:
            sent = yield "ready"
            relay.mark("inside")
            yield sent
        except KeyError:
            yield "caught"
        finally:
            cleanup_calls.append(True)

    async def main():
        with relay.scope("caller"):
            items = echo()
        assert [await anext(items), await items.asend("x")] == ["ready", "x"]
        relay.mark("between")
        assert await items.athrow(KeyError()) == "caught"
        await items.aclose()

    run_loop(main)
    assert cleanup_calls == [True]
    assert get_parent_names(captured_events.events) == {
        "caller": None,
        "echo": "caller",
        "inside": "echo",
        "between": None,
    }


def test_an_abandoned_async_generator_is_closed_once_by_its_loop(captured_events, caplog):
    generators = []

    @relay.scope
    async def source():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)
            relay.mark("cleanup")

    async def main():
        generators.append(source())
        await anext(generators[0])

    asyncio.run(main())
    assert not caplog.records
    assert get_parent_names(captured_events.events)["cleanup"] == "source"
    assert [get_status(end) for end in captured_events.ends()] == ["cancelled"]


def test_a_decorated_generator_works_as_a_context_manager(captured_events):
    @contextlib.contextmanager
    @relay.scope
    def resource():
        yield "open"

    with pytest.raises(OSError), resource():
        raise OSError
    assert [get_status(end) for end in captured_events.ends()] == ["error"]
