"""A replayed tool does not run, and returns what it returned in the recording."""

import asyncio
import base64
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import inspect
import json
import math
import uuid
import zoneinfo
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, NewType, TypedDict

import attrs
import pydantic
import pytest

import relay

if TYPE_CHECKING:
    from sqlite3 import Connection

DATE = datetime.date(2027, 1, 2)
API_KEY = "gsk_a1B2c3D4e5F6g7H8i9J0k1L2"


class Status(enum.Enum):
    OPEN = "open"


class Priority(enum.IntEnum):
    HIGH = 1


class Point(NamedTuple):
    x: int
    day: datetime.date


class Row(TypedDict):
    day: datetime.date


@dataclasses.dataclass
class Order:
    status: Status
    receipt: bytes
    note: str = None
    version: int = dataclasses.field(default=0, init=False)


@dataclasses.dataclass
class Page[T]:
    items: list[T]


@attrs.frozen
class Refund:
    amount: decimal.Decimal


class Upload(pydantic.BaseModel):
    file_name: str = pydantic.Field(alias="fileName")
    content: bytes
    orders: list[Order] = []


class Size(enum.Enum):
    SMALL = (1, 2)


@dataclasses.dataclass
class Price:
    cents: int

    def __post_init__(self):
        self.cents *= 100


@dataclasses.dataclass
class SalePrice(Price):
    end_date: datetime.date = None


class Charge(pydantic.BaseModel):
    cents: Annotated[int, pydantic.AfterValidator(lambda dollars: dollars * 100)]


@attrs.frozen
class Fee:
    cents: int = attrs.field(converter=lambda dollars: dollars * 100)


Cell = collections.namedtuple("Cell", "row column")
OrderId = NewType("OrderId", uuid.UUID)
type Outcome = Order | Refund | None
type Pair[T] = tuple[T, T]
type Tree = datetime.date | list[Tree]

ORDER = Order(Status.OPEN, b"\x89\x00")
ORDER.version = 2

RESULTS = [
    (datetime.date, DATE),
    (datetime.datetime, datetime.datetime(2027, 1, 2, 3, tzinfo=datetime.UTC)),
    (datetime.time, datetime.time(3, 4)),
    (datetime.timedelta, datetime.timedelta(days=-2, microseconds=7)),
    (decimal.Decimal, decimal.Decimal("1.10")),
    (Path, Path("a/b")),
    (OrderId, uuid.UUID(int=1)),
    (Status, Status.OPEN),
    (Literal[Priority.HIGH], Priority.HIGH),
    (bytes, b"\xff\x00"),
    (bytes, b"done"),
    (bytearray, bytearray(b"text")),
    (dict[str, list[bytes]], {"z": [b"/wA=", b"\xff\x00", b""], "a": [b"\xff\x00", b"text"]}),
    (bytes | str, "done"),
    (bytes | str, "hello"),
    (str | bytes, b"hello"),
    (str | bytes, b"\xff"),
    (dict[bytes, bytes], {b"name": b"[REDACTED]", b"\xff": b"done"}),
    (pydantic.RootModel[bytes], pydantic.RootModel[bytes](b"\xff")),
    (Size, Size.SMALL),
    (Cell, Cell(1, 2)),
    (Price, Price(1)),
    (Price, SalePrice(1)),
    (list[Price] | None, [SalePrice(1, DATE)]),
    (Charge, Charge(cents=1)),
    (Fee, Fee(1)),
    (datetime.date, datetime.datetime(2027, 1, 2, 3)),
    (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
    (tuple[int, str], (1, "a")),
    (tuple, (1, "a")),
    (frozenset[Status], frozenset({Status.OPEN})),
    (set[str] | None, {"a", "b"}),
    (Sequence[datetime.date], [DATE]),
    (dict[int, str], {1: "a"}),
    (Mapping[Priority, bool], {Priority.HIGH: True}),
    (dict[tuple[int, int], datetime.date], {(1, 2): DATE}),
    (collections.Counter[str], collections.Counter("aab")),
    (Point, Point(1, DATE)),
    (Row, {"day": DATE}),
    (Order, ORDER),
    ("list[Order]", [ORDER]),
    (Page[Status], Page([Status.OPEN])),
    (Upload, Upload(fileName="a", content=b"\xff", orders=[ORDER])),
    (Annotated[datetime.date, "a day"], DATE),
    (Outcome, Refund(decimal.Decimal(1))),
    (Outcome, None),
    (Pair[datetime.date], (DATE, DATE)),
    (Tree, [DATE, [DATE]]),
    (int | datetime.date, DATE),
    (list[str] | str, "abc"),
    (float, -math.inf),
    (Any, [2**70]),
    (list[str], ["The tool wrote [REDACTED] itself"]),
    # The value is kept if it does not have the annotated type.
    (str, None),
    (decimal.Decimal, 1.1),
    (list[datetime.date], [DATE, None]),
    (list[str], "abc"),
    (Order, {"error": "not found"}),
]


def create_tool(annotation, results):
    @relay.tool
    def look_up(key: Connection = "key") -> annotation:
        return results.pop(0)

    return look_up


@pytest.mark.parametrize(("annotation", "expected"), RESULTS)
def test_a_result_has_the_annotated_type(log_path, annotation, expected):
    tool = create_tool(annotation, [expected])
    with relay.JsonlSink(log_path):
        tool()
    with relay.replay(log_path, tools=True):
        actual = tool()
    assert (actual, type(actual)) == (expected, type(expected))
    assert isinstance(expected, set) or repr(actual) == repr(expected)


def wrap_synchronously(function):
    return functools.wraps(function)(lambda: function())


@pytest.mark.parametrize("wrap", [lambda function: function, wrap_synchronously])
@pytest.mark.parametrize(
    ("item_type", "items"),
    [
        (datetime.date, [DATE, DATE]),
        (bytes, [b"done", b"\xff\x00", b"/wA="]),
        (Order, [ORDER, Order(Status.OPEN, b"done")]),
        (str, ["[REDACTED]", "text"]),
        (int, []),
    ],
)
async def test_a_generator_yields_its_recorded_items(log_path, wrap, item_type, items):
    @relay.tool
    @wrap
    def list_items() -> Iterator[item_type]:
        yield from live_items

    @relay.tool
    @wrap
    async def stream_items() -> AsyncIterator[item_type]:
        for item in live_items:
            yield item

    live_items = items
    with relay.JsonlSink(log_path):
        assert list(list_items()) == [item async for item in stream_items()]
    live_items = None
    with relay.replay(log_path, tools=True):
        assert inspect.isgenerator(generator := list_items())
        assert list(generator) == [item async for item in stream_items()] == items


def test_a_generator_ends_as_it_did_in_the_recording(log_path):
    @relay.tool
    def list_rows(outcome):
        yield "row"
        if outcome == "error":
            raise ValueError("no more rows")
        return ["summary"]

    with relay.JsonlSink(log_path):
        with pytest.raises(ValueError):
            list(list_rows("error"))
        next(list_rows("closed"))
        list(list_rows("returned"))
    with relay.replay(log_path, tools=True):
        rows = list_rows("error")
        assert next(rows) == next(list_rows("closed")) == "row"
        with pytest.raises(ValueError, match="no more rows"):
            next(rows)
    for outcome, cause in [("closed", "item 2 of list_rows"), ("returned", "not its items")]:
        with pytest.raises(relay.ReplayError, match=cause), relay.replay(log_path, tools=True):
            list(list_rows(outcome))


async def test_a_function_that_returns_a_coroutine_is_awaitable(log_path):
    @relay.tool
    @wrap_synchronously
    async def get_date() -> datetime.date:
        return dates.pop()

    dates = [DATE]
    with relay.JsonlSink(log_path):
        await get_date()
    with relay.replay(log_path, tools=True):
        assert await get_date() == DATE


def test_bytes_in_a_log_without_their_paths_are_a_miss_if_ambiguous(log_path):
    tool = create_tool(bytes, [b"hello", b"done"])
    with relay.JsonlSink(log_path):
        tool(), tool()
    events = map(json.loads, log_path.read_text().splitlines())
    log_path.write_text("".join(json.dumps(event | {"metadata": None}) + "\n" for event in events))
    with pytest.raises(relay.ReplayError, match="text or base64"):
        with relay.replay(log_path, tools=True):
            assert tool() == b"hello"
            tool()


def test_a_tool_runs_only_if_on_tool_miss_is_live(log_path):
    results = ["first", "last", "live"]
    tool = create_tool(str, results)
    with relay.JsonlSink(log_path):
        tool(), tool()
    with pytest.raises(relay.ReplayError, match="on_tool_miss"):
        with relay.replay(log_path, tools=True, on_miss="live"):
            tool("another key")
    with relay.replay(log_path, tools=True, on_tool_miss="live"):
        assert [tool(), tool(), tool(), tool("another key")] == ["first", "last", "last", "live"]
    with pytest.raises(ValueError, match="on_tool_miss must be"):
        relay.replay(log_path, on_tool_miss="run")


def test_an_os_error_has_its_errno(log_path, tmp_path):
    read_file = relay.tool("read_file")(lambda: (tmp_path / "absent").read_text())
    with relay.JsonlSink(log_path), pytest.raises(FileNotFoundError) as recorded:
        read_file()
    (tmp_path / "absent").touch()
    with relay.replay(log_path, tools=True), pytest.raises(FileNotFoundError) as replayed:
        read_file()
    for name in ("errno", "strerror"):
        assert getattr(replayed.value, name) == getattr(recorded.value, name)


def create_cycle():
    items = []
    items.append(items)
    return items


@dataclasses.dataclass
class Account:
    name: str
    balance: int = dataclasses.field(repr=False)


@attrs.define
class Wallet:
    name: str
    balance: int = attrs.field(default=0, repr=False)
    history: list = attrs.field(factory=list, repr=False)


class Card(pydantic.BaseModel):
    name: str
    limit: int = pydantic.Field(0, exclude=True)
    issued: list[datetime.datetime] = []


def test_time_zones_and_hidden_fields_that_have_their_defaults_are_replayed(log_path):
    times = [
        datetime.datetime(2026, 10, 25, 2, 30, tzinfo=zoneinfo.ZoneInfo(name), fold=fold)
        for name, fold in [("Europe/Oslo", 0), ("Europe/Paris", 0), ("Europe/Oslo", 1)]
    ]
    expected = Wallet("a"), Card(name="a", issued=times)
    tool = create_tool(tuple[Wallet, Card], [expected])
    with relay.JsonlSink(log_path):
        tool()
    with relay.replay(log_path, tools=True):
        actual = tool()
    assert actual == expected and repr(actual) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "result", "cause"),
    [
        (dict, {"config": [f"key is {API_KEY}"]}, "redaction"),
        (list, ["[REDACTED]", API_KEY], "redaction"),
        (Any, pydantic.SecretStr("value"), "redaction"),
        (bytes, b"\0 " + API_KEY.encode() + b" \0", "redaction"),
        (list, create_cycle(), "<cycle>"),
        (asyncio.Lock, asyncio.Lock(), "cannot record"),
        (Iterator[int], iter([1]), "cannot record"),
        (Account, Account("a", 1), "lacks Account.balance"),
        (list[Wallet | None], [Wallet("a"), Wallet("b", 5)], "lacks Wallet.balance"),
        (Card, Card(name="a", limit=5), "lacks Card.limit"),
        (str, "data:text/plain;base64," + base64.b64encode(API_KEY.encode()).decode(), "redaction"),
    ],
    ids="text mixed secret binary cycle object iterator field default model base64".split(),
)
def test_a_result_that_the_log_altered_is_a_miss(log_path, annotation, result, cause):
    tool = create_tool(annotation, [result, "live"])
    with relay.JsonlSink(log_path):
        tool()
    with pytest.raises(relay.ReplayError, match=f"look_up: .*{cause}"):
        with relay.replay(log_path, tools=True):
            tool()
    with relay.replay(log_path, tools=True, on_tool_miss="live"):
        assert tool() == "live"


async def test_a_cancelled_tool_waits_to_be_cancelled_again(log_path):
    @relay.tool
    async def wait_forever():
        started_calls.append("call")
        await asyncio.Event().wait()

    started_calls = []
    with relay.JsonlSink(log_path), pytest.raises(TimeoutError):
        await asyncio.wait_for(wait_forever(), 0.01)
    with relay.replay(log_path, tools=True), pytest.raises(TimeoutError):
        await asyncio.wait_for(wait_forever(), 0.01)
    assert started_calls == ["call"]


async def test_a_cancelled_generator_waits_to_be_cancelled_again(log_path):
    @relay.tool
    async def stream_rows():
        yield "row"
        await asyncio.Event().wait()

    async def read_until_timeout():
        rows = stream_rows()
        assert await anext(rows) == "row"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(rows), 0.01)

    with relay.JsonlSink(log_path):
        await read_until_timeout()
    with relay.replay(log_path, tools=True):
        await read_until_timeout()


def test_the_command_has_a_separate_option_for_tool_misses(run_cli, tmp_path):
    (tmp_path / "job.py").write_text("import relay, sys; relay.tool('refund')(print)(sys.argv[1])")
    run_cli("run", "job.py", "1")
    command = ["run", "--replay", ".relay", "--replay-tools"]
    assert run_cli(*command, "--live-on-miss", "job.py", "2", status=1)[0] == ""
    assert run_cli(*command, "--live-on-tool-miss", "job.py", "2")[0] == "2\n"


def test_a_spawned_worker_replays_from_a_run(run_program):
    stdout, _ = run_program(
        """
        import multiprocessing

        @relay.tool
        def get_process_name():
            return multiprocessing.current_process().name

        if __name__ == "__main__":
            with relay.JsonlSink("log.jsonl"), relay.agent("agent"):
                get_process_name()
            with relay.replay(*relay.runs("log.jsonl"), tools=True):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    print(pool.apply(get_process_name))
        """
    )
    assert stdout == "MainProcess\n"
