"""Accumulates a scope's output from the chunks of a stream."""

from time import perf_counter_ns
from typing import Any

import orjson

from relay._atof.constants import FIRST_TOKEN, OMITTED_ITEMS, REDACTED, STATUS, UNFINISHED, Json
from relay._atof.text import to_text
from relay._providers.messages import Assembler
from relay._providers.registry import create_assembler
from relay._providers.stream_events import StreamEventLog
from relay._redaction.redactor import get_configured_redactor
from relay._util.errors import RelayError
from relay._values.ambiguities import describe_ambiguities
from relay._values.converters import to_json_form
from relay._values.snapshot import take_snapshot, to_json_value

# Bounds the memory for one stream, because a generator may be infinite.
_MAX_STREAM_BYTES = 16 << 20
_MIN_SECRET_BYTES = 12


class StreamError(RelayError):
    """Recorded when a stream reports an error or ends prematurely. It is never raised."""


class _GenericAssembler(Assembler):
    """Assembles a stream that is in no provider's format.

    Strings are concatenated, and other chunks are collected in a list.
    """

    def __init__(self, *, is_text: bool) -> None:
        self._is_text = is_text
        self._items: list[str | bytes] = []
        self._remaining_bytes = _MAX_STREAM_BYTES
        self._omitted_count = 0
        self.ambiguities: Json | None = None

    def add(self, chunk: Any) -> None:
        self.has_token = True
        if self._is_text and type(chunk) is dict and chunk.get("error"):
            self.error = chunk["error"]
        if chunk is None and self._is_text:
            return
        if self._remaining_bytes <= 0:
            self._omitted_count += 1
            return
        # orjson's result retains a 4 KB buffer unless it is copied.
        item = chunk if type(chunk) is str else bytes(memoryview(take_snapshot(chunk)))
        if not self._is_text and (type(item) is bytes or REDACTED in chunk):
            json = item if type(item) is bytes else take_snapshot(chunk)
            path = (len(self._items),)
            self.ambiguities = describe_ambiguities(chunk, json, self.ambiguities, path)
        self._items.append(item)
        self._remaining_bytes -= len(item) + 50

    def response(self) -> Any:
        items = self._items + [f"<cut: {self._omitted_count} more items>"] * bool(
            self._omitted_count
        )
        if self._is_text and all(type(item) is str for item in items):
            return "".join(items)  # type: ignore[arg-type]
        encoded = [
            item.encode(errors="surrogatepass") if isinstance(item, str) else item for item in items
        ]
        if (
            len(items) > 1
            and sum(map(len, encoded)) >= _MIN_SECRET_BYTES
            and (redactor := get_configured_redactor())
        ):
            encoded = redactor.redact_chunks(encoded)
        return [
            redacted.decode(errors="surrogatepass") if type(item) is str else orjson.loads(redacted)
            for item, redacted in zip(items, encoded, strict=True)
        ]


class StreamAccumulator:
    """Accumulates one scope's stream, and determines its status when it ends."""

    def __init__(self, start_time: int, *, is_text: bool = True) -> None:
        self._is_text = is_text
        self._start_time = start_time
        self._assembler: Assembler | None = None
        self._first_token_time: int | None = None
        self._error: BaseException | None = None
        self._is_exhausted = False
        #: True once the stream has stopped, for whatever reason.
        self.is_stopped = False
        #: True while the consumer is waiting for a chunk.
        self.is_reading = False
        #: Whether a stream that ends without the provider's final chunk is an error.
        self.must_complete = False
        #: Whether the stream, rather than a ``with`` block, ends the scope.
        self.ends_scope = False
        #: Whether the scope stays open after its block even if a part of the stream has been read.
        self.outlives_block = False
        #: The events that were passed to `add_event`.
        self.event_log = StreamEventLog()
        self._output: Any = None

    def add_event(self, name: str | None, document: Any, *, is_chunk: bool = True) -> None:
        """Add an event that Relay parsed, and may modify. Merged deltas are assembled only once."""
        self._add_merged_deltas(document)
        if is_chunk:
            self.add_chunk(document)
        # A custom assembler must get each chunk, and the generic one lists them.
        is_mergeable = type(self._assembler).__module__.startswith("relay._providers.")
        self.event_log.add_event(name, document, is_mergeable=is_mergeable)

    def _add_merged_deltas(self, next_document: Any = None) -> None:
        for delta in self.event_log.finish_merges(next_document):
            self.add_chunk(delta)

    def add_chunk(self, chunk: Any) -> None:
        self.is_reading = False
        try:
            if type(chunk) is frozendict:  # A provider's assembler reads only dicts and lists.
                chunk = to_json_value(chunk)
            assembler = self._assembler or self._select_assembler(chunk)
            assembler.add(chunk)
            if self._first_token_time is None and assembler.has_token:
                self._first_token_time = perf_counter_ns()
        except Exception:
            pass  # Skip a chunk in an unknown format, and keep recording the others.

    def _select_assembler(self, chunk: Any) -> Assembler:
        try:
            form = to_json_form(chunk) if self._is_text else None
        except Exception:
            form = None
        assembler = create_assembler(form) if type(form) is dict else None
        self._assembler = assembler or _GenericAssembler(is_text=self._is_text)
        return self._assembler

    def mark_stopped(self, error: BaseException | None, *, is_exhausted: bool = False) -> None:
        self.is_stopped, self.is_reading = True, False
        if self._error is None and not self._is_exhausted:
            self._error, self._is_exhausted = error, is_exhausted

    def defer_scope_end(self, error: BaseException | None) -> bool:
        """If the ``with`` block exits with the stream unread, make the stream end the scope.

        Return whether the end was deferred.
        """
        was_read = self._assembler or self.is_reading
        if self.is_stopped or (was_read and not self.outlives_block) or error is not None:
            return False
        self.ends_scope = True
        return True

    def resolve_outcome(
        self, output: Any, error: BaseException | None, metadata: Json | None
    ) -> tuple[Any, BaseException | None, Json | None]:
        """Return the output, the error and the metadata for the scope's end event."""
        assembler = self._assembler
        if self._first_token_time is not None and self._is_text:
            metadata = {
                FIRST_TOKEN: (self._first_token_time - self._start_time) / 1e9,
                **(metadata or {}),
            }
        if self._error is not None:
            error = self._error
        if assembler and assembler.error and not isinstance(error, Exception):
            error = StreamError(to_text(orjson.loads(take_snapshot(assembler.error))))
        elif assembler and assembler.is_complete:
            error = None if isinstance(error, GeneratorExit) else error
            metadata = metadata and {
                key: value for key, value in metadata.items() if key not in (STATUS, UNFINISHED)
            }
        elif error is None and not self._is_exhausted:
            error = GeneratorExit()
        elif error is None and self.must_complete and not isinstance(assembler, _GenericAssembler):
            error = StreamError("the stream ended before the response was complete")
        return self.assemble_output() if output is None else output, error, metadata

    def assemble_output(self) -> Any:
        if not self._assembler:
            return None
        self._add_merged_deltas()
        try:
            self._output = self._assembler.response()
        except Exception as error:
            return f"<unreadable stream: {type(error).__name__}>"
        return self._output

    def describe_items(self, output: Any) -> Json | None:
        """Return the metadata that a replay needs to yield a tool's items again from `output`."""
        if output is not None and output is not self._output:
            return {OMITTED_ITEMS: True}
        assembler = self._assembler
        return assembler.ambiguities if isinstance(assembler, _GenericAssembler) else None

    def is_output(self, value: Any) -> bool:
        """Whether `value` is the response that the stream's chunks assemble into."""
        return value is self._output or (type(value) is dict and value == self.assemble_output())

    @property
    def is_complete(self) -> bool:
        return bool(self._assembler and self._assembler.is_complete)

    def mark_complete(self) -> None:
        """Mark the response complete, when the provider signals its end outside any chunk."""
        if self._assembler:
            self._assembler.is_complete = True
