"""Any value is recorded as strict JSON, and is not modified or consumed."""

import collections
import dataclasses
import datetime
import decimal
import enum
import io
import json
import pathlib
import uuid
from collections.abc import Iterable

import attrs
import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relay
from relay._values.snapshot import take_snapshot


@pytest.fixture
def record_value(captured_events):
    def record_and_read(value):
        relay.mark("m", {"before": 1, "value": value, "after": 2})
        data = json.loads(captured_events.events[-1].to_json(), parse_constant=pytest.fail)["data"]
        assert (data["before"], data["after"]) == (1, 2)
        return data["value"]

    return record_and_read


def test_an_event_is_unaffected_by_later_mutation_of_its_input(captured_events):
    messages = [{"role": "user", "content": "one"}]
    with relay.llm("m", {"messages": messages}):
        messages[0]["content"] = "changed"
        messages.append({"role": "user", "content": "two"})
    assert captured_events.starts()[0].data == {"messages": [{"role": "user", "content": "one"}]}


class PydanticValue(pydantic.BaseModel):
    when: datetime.date
    note: str | None = None
    key: pydantic.SecretStr = pydantic.SecretStr("hush")
    hidden: str = pydantic.Field("hush", repr=False)


@attrs.define
class AttrsValue:
    x: int
    hidden: str = attrs.field(default="hush", repr=False)


@dataclasses.dataclass
class DataclassValue:
    x: object
    hidden: str = dataclasses.field(default="hush", repr=False)


class Colour(enum.Enum):
    RED = "red"


class RaisingObject:
    def __repr__(self):
        raise RuntimeError

    __str__ = __len__ = __iter__ = __bool__ = __repr__


@dataclasses.dataclass(init=False)
class RaisingProperty:
    x: int = property(lambda self: 1 / 0)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (
            PydanticValue(when="2026-01-02"),
            {"when": "2026-01-02", "note": None, "key": "[REDACTED]"},
        ),
        (AttrsValue(1), {"x": 1}),
        (DataclassValue(DataclassValue(Colour.RED)), {"x": {"x": "red"}}),
        (datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC), "2026-01-02T00:00:00+00:00"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (decimal.Decimal("1.10"), "1.10"),
        (pathlib.PurePosixPath("/a/b"), "/a/b"),
        ({3, 1, 2}, [1, 2, 3]),
        ([b"text", b"\x89PNG"], ["text", "iVBORw=="]),
        ([openai.NOT_GIVEN, openai.omit], [None, None]),
        (collections.namedtuple("Point", "x y")(1, 2), {"x": 1, "y": 2}),
        (collections.defaultdict(list, a=collections.deque([1])), {"a": [1]}),
        ([1.5, float("nan"), float("-inf")], [1.5, "<not finite: nan>", "<not finite: -inf>"]),
        (2**70, f"<integer beyond 64 bits: {2**70}>"),
        ("a\ud800b", "a\\ud800b"),
        ({(1, 2): "tuple", 3: "int", None: "none"}, {"[1,2]": "tuple", "3": "int", "null": "none"}),
        (RaisingObject(), "<tests.values.test_values.RaisingObject>"),
        (RaisingProperty(), {"x": "<not evaluated>"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_type_is_converted_to_its_json_form(record_value, value, expected):
    assert record_value(value) == expected


def test_keys_with_the_same_string_form_are_both_recorded(record_value):
    assert sorted(record_value({1: "int", "1": "str"}).values()) == ["int", "str"]


def test_cycles_and_excessive_depth_are_replaced_by_placeholders(record_value):
    cycle = {"name": "loop"}
    cycle["self"] = cycle
    assert record_value(cycle) == {"name": "loop", "self": "<cycle>"}
    nested_list = []
    for _ in range(10_000):
        nested_list = [nested_list]
    assert "deeper than 100 levels" in str(record_value(nested_list))


def test_iterators_files_and_clients_are_recorded_by_type_and_not_consumed(record_value):
    class LazyModel(pydantic.BaseModel):
        items: Iterable[int]

    numbers, file, lazy = (n for n in range(3)), io.StringIO("text"), LazyModel(items=[1, 2])
    client = openai.OpenAI(api_key="not a real key")
    assert record_value([numbers, file, client, lazy])[:3] == [
        "<generator>",
        "<_io.StringIO>",
        "<openai.OpenAI>",
    ]
    assert (list(numbers), file.read(), list(lazy.items)) == ([0, 1, 2], "text", [1, 2])


def test_a_large_image_is_not_truncated(record_value):
    image = "iVBORw0K" * (20_000_000 // 8)
    assert record_value(image) == image


def test_a_value_over_the_size_limit_is_truncated_with_a_marker(record_value):
    text = record_value("é" * 200_000_000)
    assert len(text.encode()) < 64 << 20
    assert text.startswith("ééé") and text.endswith("more characters>")


def test_exponentially_shared_sublists_are_truncated(record_value):
    shared = [1]
    for _ in range(40):
        shared = [shared, shared]
    assert "<cut: repeated too often>" in json.dumps(record_value(shared))


def test_the_items_of_a_long_list_are_checked_like_those_of_a_short_one(record_value):
    rows = [{"index": index, "tags": ("a", None)} for index in range(100)]
    expected = json.loads(json.dumps(rows))
    assert record_value(rows) == expected
    rows[50] = vars(DataclassValue([float("nan")]))
    expected[50] = {"x": ["<not finite: nan>"], "hidden": "hush"}
    assert record_value(rows) == expected
    rows[60]["tags"], expected[60]["tags"] = rows, "<cycle>"
    assert record_value(rows) == expected


def test_a_long_list_of_one_large_string_is_truncated():
    snapshot = take_snapshot(["x" * 50_000] * 1000, max_bytes=100_000)
    assert len(snapshot) <= 100_000 and b"<cut: " in snapshot


any_value = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.binary()
    | st.decimals()
    | st.datetimes()
    | st.text(st.characters())
    | st.builds(RaisingObject)
    | st.complex_numbers()
    | st.just(2**64),
    lambda children: (
        st.lists(children)
        | st.tuples(children, children)
        | st.builds(DataclassValue, children)
        | st.dictionaries(
            st.text(st.characters()) | st.integers() | st.floats() | st.tuples(st.none()), children
        )
    ),
)


@given(any_value)
def test_any_value_serializes_to_strict_json(value):
    decoded = json.loads(take_snapshot(value), parse_constant=pytest.fail)
    assert json.loads(take_snapshot(decoded)) == decoded
    assert type(decoded) is dict or type(value) is not dict


def test_numpy_values_have_their_natural_form(relay_capture):
    numpy = pytest.importorskip("numpy")
    values = [numpy.arange(4).reshape(2, 2), numpy.float32(0.5), numpy.array([numpy.nan])]
    relay.mark("arrays", {"values": values})
    assert relay_capture.events[0].data["values"] == [[[0, 1], [2, 3]], 0.5, ["<not finite: nan>"]]
