"""The event, and a batch of events that is decoded only on demand."""

from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import Any, Literal, Self, overload

import attrs
import orjson

from relay._atof.constants import VERSION, Json
from relay._atof.text import encode_json
from relay._atof.timestamps import to_micros


# Without slots, attrs fills a frozen instance through its __dict__, which takes half the time.
@attrs.frozen(kw_only=True, slots=False)
class Event:
    """One ATOF event, under the specification's field names.

    An event is the start of a scope, the end of a scope, or a mark. It is frozen: derive a changed
    one with `attrs.evolve`, and do not change its payloads.
    """

    #: `"scope"` for the start or the end of some work, and `"mark"` for a single moment.
    kind: Literal["scope", "mark"]
    #: Which of a scope's two events this is. None for a mark.
    scope_category: Literal["start", "end"] | None = None
    #: The version of the format that the producer wrote.
    atof_version: str = VERSION
    #: The id of the scope or the mark. A scope's start and end have the same one.
    uuid: str
    #: The id of the enclosing scope, or None if there is none.
    parent_uuid: str | None = None
    #: The time as it was written: RFC 3339 text, or microseconds since the epoch.
    timestamp: str | int
    #: The name of the scope or the mark, such as a tool's or an agent's.
    name: str
    #: A scope's flags, such as `"streaming"` or `"remote"`.
    attributes: tuple[str, ...] = ()
    #: The kind of work, such as `"agent"`, `"llm"` or `"tool"`. None if a mark has none.
    category: str | None = None
    #: Category-specific fields, such as `model_name` or `tool_call_id`, or None.
    category_profile: Json | None = None
    #: The `name` and `version` of the format of `data`, or None if it is not declared.
    data_schema: Json | None = None
    #: Tags and metadata, with Relay's own under keys that begin with `relay.`, or None.
    metadata: Json | None = None
    #: The payload: a start's input, an end's output, or a mark's data. None if there is none.
    data: Any = None
    #: Any top-level fields of the record that ATOF 0.1 does not define.
    extra: Json = attrs.Factory(dict)
    # The source line. Parsing loses which keys were absent and rounds integers beyond 64 bits, so
    # only the line can be re-emitted verbatim.
    _line: bytes | None = attrs.field(default=None, init=False, repr=False, eq=False)

    @property
    def micros(self) -> int:
        """The timestamp as microseconds since the epoch, whichever form it has."""
        return to_micros(self.timestamp)

    def to_dict(self) -> Json:
        """Return the event as a JSON object, which shares its payloads with this event."""
        record = vars(self).copy()
        del record["_line"], record["extra"]
        if self.kind == "scope":
            record["attributes"] = sorted(set(self.attributes))
        else:
            del record["scope_category"], record["attributes"]
        record.update(self.extra)
        return record

    def to_json(self) -> bytes:
        """Return the event as one line of JSON, without a newline.

        An event that was read or recorded returns its original bytes. One that was constructed or
        evolved is encoded.
        """
        return self._line or encode_json(self.to_dict())

    def _attach_line(self, line: bytes) -> Self:
        vars(self)["_line"] = line
        return self


def decode_trusted_event(line: bytes) -> Event:
    """Decode a line that this process encoded, without validation."""
    record = orjson.loads(line)
    record["attributes"] = tuple(record.get("attributes", ()))
    return Event(**record)._attach_line(line.rstrip())


class Batch(Sequence[Event]):
    """A read-only sequence of events, in order, as `Subscriber.on_batch` receives it.

    The events are decoded when the batch is first iterated over or indexed. `to_jsonl`, `lines` and
    `len` do not decode them.
    """

    __slots__ = ("_events", "_jsonl")

    def __init__(self, jsonl: bytes) -> None:
        self._jsonl = jsonl
        self._events: list[Event] | None = None

    def to_jsonl(self) -> bytes:
        """Return the events as JSON Lines. Nothing is encoded or copied."""
        return self._jsonl

    def lines(self) -> Iterator[bytes]:
        """Iterate over the events as lines of JSON, each with its newline."""
        return BytesIO(self._jsonl)

    def __iter__(self) -> Iterator[Event]:
        return iter(self._decode_events())

    def __len__(self) -> int:
        return self._jsonl.count(b"\n") if self._events is None else len(self._events)

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...
    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        return self._decode_events()[index]

    def _decode_events(self) -> list[Event]:
        if self._events is None:
            self._events = list(map(decode_trusted_event, self.lines()))
        return self._events
