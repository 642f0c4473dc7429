"""A scope's state, and the start event and the end event that record it."""

import dataclasses
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, cast

from relay._atof.constants import (
    ARGUMENT_DIGESTS,
    CALL_CATEGORIES,
    DIRECT,
    ERROR,
    LITERAL_MARKERS,
    OWN_ERROR,
    REDACTED_BYTES,
    ROOT,
    STATUS,
    UNFINISHED,
    WIRE,
    Json,
)
from relay._atof.encoding import (
    END,
    NULL,
    START,
    EncodedEvent,
    encode_event,
    encode_head,
    replace_profile,
)
from relay._atof.schemas import detect_request_schema, detect_response_schema
from relay._bus.clock import generate_uuid, mark_as_trace_id
from relay._bus.dispatcher import Subscriptions, bus
from relay._bus.recording_context import (
    DEFAULT_CONTEXT,
    RecordingContext,
    get_recording_context,
    recording_context,
)
from relay._bus.reporting import report_bug
from relay._bus.settings import settings
from relay._scopes.context import ScopeContext, derive_context
from relay._scopes.emitter import (
    add_encoded_field,
    can_capture,
    encode_metadata,
    encode_receiver_metadata,
    get_label,
)
from relay._scopes.model_call import (
    ModelCall,
    decode_response,
    detect_schema,
    encode_usage_profile,
    get_llm_options,
    request_time,
)
from relay._scopes.options import DEFAULT_OPTIONS, UNSET, ScopeOptions
from relay._scopes.outcomes import build_error_metadata
from relay._scopes.run_errors import register_run_error
from relay._scopes.sampling import mark_unsampled
from relay._scopes.stack import StackEntry, get_current_entry, scope_finders, stack_top
from relay._scopes.tracing import get_current_trace
from relay._spans.run_assignment import assign_run
from relay._values.ambiguities import describe_ambiguities
from relay._values.binary import state as snapshot_state
from relay._values.snapshot import exclude_fields, take_snapshot
lazy from relay._scopes.stream_accumulator import StreamAccumulator
lazy from relay._values.argument_states import describe_argument_states, read_argument_states
lazy from relay._values.receiver_states import ReceiverState

_DICT_TYPES = dict, frozendict
_inherited_scope_ids = bus.inherited_scope_ids
# CPython compiles a method call on an imported name like a call of a module's function, which
# allocates a bound method each time. These are called for every event.
_emit_event = bus.emit_event
_get_recording = recording_context.get
_get_request_time = request_time.get
_get_stack_top = stack_top.get
#: Each is called with every scope that has just started.
start_hooks: list[Callable[[RecordedScope], None]] = []


class RecordedScope(StackEntry):
    """Assigns a scope to its run, and emits its events. `BaseScope` decides when."""

    __slots__ = (
        *("name", "category", "output", "_input", "_options", "_parent", "_metadata"),
        *("_is_started", "_is_ended", "_uuid", "_context", "_subscriptions", "_head", "_is_plain"),
        *("__weakref__", "_model_call", "_accumulator"),
    )

    # Attributes that few scopes read have their defaults here, and `__init__` does not set them.
    _has_partial_output = False
    #: Whether a tool under it was started without becoming current, as a framework's callback does.
    _has_callback_tools = False
    #: The objects in its input that are recorded only as their type, from its start to its end.
    _argument_states: Json | None = None
    #: The state of a decorated method's ``self`` at the start.
    _receiver: ReceiverState | None = None

    def __init__(
        self,
        name: str,
        category: str,
        input: object = None,
        options: ScopeOptions = DEFAULT_OPTIONS,
        parent: RecordedScope | None = UNSET,
    ) -> None:
        self.name = name
        self.category = category
        self.output: Any = None
        self._input = input
        self._options = options
        self._parent = parent
        self._metadata: Json | None = None
        self._is_started = self._is_ended = self._is_stale = False
        #: True from the start, unless its events may need tags or must have no payload.
        self._is_plain = False
        self._token = None
        self._start_time = 0
        self._uuid = ""
        #: Set at the start, if there is any subscriber.
        self._context: ScopeContext | None = None
        #: The subscriptions that got its start, and will get its end.
        self._subscriptions: Subscriptions = ()
        self._accumulator: StreamAccumulator | None = None
        self._model_call = ModelCall(input) if category == "llm" or category == "embedder" else None

    @property
    def uuid(self) -> str:
        """The id that this scope's events carry. It can be read before the scope starts."""
        if not self._uuid:
            # A scope that has not started will probably do so under the current one.
            parent: Any = get_current_entry() if self._parent is UNSET else self._parent
            uuid = self._create_uuid(perf_counter_ns(), None if self._is_started else parent)
            context = self._context
            self._uuid = mark_unsampled(uuid) if context and not context.is_sampled else uuid
        return self._uuid

    @property
    def metadata(self) -> Json:
        """A dict that is recorded with the start and, with any later changes, with the end."""
        if self._metadata is None:
            self._metadata = {}
        return self._metadata

    @metadata.setter
    def metadata(self, metadata: Json) -> None:
        self._metadata = dict(metadata)

    @property
    def _recording_context(self) -> RecordingContext:
        return self._context.recording if self._context else DEFAULT_CONTEXT

    def _get_context(self) -> ScopeContext:
        """Return the context. A scope that started before any subscriber is a run of its own."""
        uuid = self._uuid or self.uuid
        return self._context or ScopeContext(*assign_run(None, uuid, self.category))

    def _create_uuid(self, now: int, parent: RecordedScope | None) -> str:
        """Return an id by which any process can tell whether this scope begins a trace."""
        if parent is None:
            is_trace_root = self.category not in CALL_CATEGORIES and not get_current_trace()
        else:
            outer = parent._get_context()
            is_trace_root = self.category == "agent" and not (outer.is_nested or outer.trace)
        return mark_as_trace_id(generate_uuid(now)) if is_trace_root else generate_uuid(now)

    def _is_invisible(self) -> bool:
        """Whether it has ended or is another process's, so that subscribers do not have it open."""
        return self._is_ended or self._uuid in _inherited_scope_ids

    def _record_start(self, is_entered: bool) -> None:
        try:
            self._start_time = now = perf_counter_ns()
            parent: Any = _get_stack_top()
            recording = _get_recording()
            if recording is not DEFAULT_CONTEXT:
                recording = get_recording_context()
            if self._parent is not UNSET or scope_finders or (parent and parent._is_stale):
                parent, recording = self._resolve_parent(recording)
            category, links = self.category, None
            if (
                parent
                and (context := parent._context)
                and context.is_nested
                and context.recording is recording
                and category != "agent"
                and not (parent._is_ended or _inherited_scope_ids)
            ):
                # Most scopes take this path, and share their parent's context.
                self._context = context
                if not context.is_sampled:
                    return
                self._uuid = uuid = self._uuid or generate_uuid(now)
                parent_uuid = parent._uuid
            else:
                uuid = self._uuid or self._create_uuid(now, parent)
                parent_uuid, links = self._join_run(parent, uuid, recording)
                if not self._get_context().is_sampled:
                    return
            if not is_entered and parent and category == "tool":
                parent._has_callback_tools = True
            value, self._input = self._input, None
            options = self._options
            if recording is DEFAULT_CONTEXT:
                subscriptions, self._is_plain = bus.routes[category], options.capture
            else:
                subscriptions = bus.select_subscriptions(category, recording)
            if not subscriptions:
                return
            schema = options.schema
            if category == "llm":
                self._start_time = now = _get_request_time() or now
                is_stream = isinstance(value, _DICT_TYPES) and value.get("stream") is True
                self._options = options = get_llm_options(options, self.name, is_stream)
            if value is not None:
                if options.exclude:
                    value = exclude_fields(value, options.exclude)
                if category == "llm" and schema is NULL:
                    schema = detect_schema(value, detect_request_schema)
            label = get_label(self.name, category, options.attributes)
            self._head = head = encode_head(uuid, parent_uuid, label, options.profile)
            self._subscriptions = subscriptions
            metadata = data = NULL
            if links or self._metadata or not (self._is_plain and settings.capture):
                metadata = self._encode_metadata(links)
                value = value if self._options.capture else None
            if value is not None:
                data = take_snapshot(value)
                if self._model_call:
                    self._model_call.encoded_input = data
                if snapshot_state.has_opaque_value:
                    self._record_argument_states(value)
            event = encode_event(START, head, metadata, schema, data)
            _emit_event(subscriptions, now, event, uuid, self)
            if start_hooks:
                for hook in start_hooks.copy():
                    hook(self)
        except Exception as failure:
            report_bug("starting a scope", failure)
            if self._uuid not in bus.open_scopes:
                bus.record_loss(self._subscriptions * 2)  # Its end will be lost too.

    def _record_argument_states(self, arguments: object) -> None:
        if self.category in CALL_CATEGORIES:
            self._argument_states = read_argument_states(arguments)
        snapshot_state.has_opaque_value = False

    def _can_capture(self) -> bool:
        if self._is_plain and settings.capture:
            return True
        # Capture never comes back on for a scope, so its end cannot reveal what its start withheld.
        if self._options.capture and not can_capture(self._recording_context):
            self._options, self._is_plain = dataclasses.replace(self._options, capture=False), False
        return self._options.capture

    def _encode_metadata(self, relay_metadata: Json | None) -> bytes:
        capture = self._can_capture()
        tags = self._context.recording.tags if self._context else None
        return encode_metadata(tags, self._metadata, relay_metadata, capture)

    def _resolve_parent(
        self, recording: RecordingContext
    ) -> tuple[RecordedScope | None, RecordingContext]:
        """Find a parent that is not on top of the stack. Its settings apply by default."""
        parent, self._parent = self._parent, None
        if parent is UNSET:
            parent = cast("RecordedScope | None", get_current_entry())
        return (
            parent,
            parent._recording_context if parent and recording is DEFAULT_CONTEXT else recording,
        )

    def _join_run(
        self, parent: RecordedScope | None, uuid: str, recording: RecordingContext
    ) -> tuple[str | None, Json | None]:
        """Set the context. Return the parent's uuid, and the metadata that links to the run."""
        outer = parent._get_context() if parent else None
        self._context = context = derive_context(
            outer, uuid, self.category, recording, self._metadata
        )
        self._uuid = self._uuid or (uuid if context.is_sampled else mark_unsampled(uuid))
        if not (parent and outer and outer.is_sampled):
            # Nothing above this scope is recorded, so the scope must name its trace itself.
            trace = context.trace
            return None, {"trace_id": trace.id, "span_id": trace.span_id} if trace else None
        links = outer.get_run_links() | {ROOT: context.run_id} if parent._is_invisible() else {}
        # Other producers record a tool's subagent beside the tool. Mark a subagent that no tool
        # started, so that readers do not attach it to a tool that happens to be open.
        may_be_from_tool = parent.category == "tool" or parent._has_callback_tools
        if self.category == "agent" and context.run_id != uuid and not may_be_from_tool:
            links[DIRECT] = True
        return parent.uuid, links

    def _record_end(self, error: BaseException | None, relay_metadata: Json | None) -> None:
        try:
            now, value = perf_counter_ns(), self.output
            if error is not None and not self._has_partial_output:
                value = None
            if accumulator := self._accumulator:
                value, error, relay_metadata = accumulator.resolve_outcome(
                    self.output, error, relay_metadata
                )
                self.output, self._accumulator = value, None
            if error is not None:
                status = build_error_metadata(error, capture=self._can_capture())
                is_run_error = ERROR in status and self._get_context().run_id == self._uuid
                if is_run_error and register_run_error(error, self._start_time, self.category):
                    status[OWN_ERROR] = True
                relay_metadata = status | (relay_metadata or {}) | status
            receiver_metadata = None
            if (states := self._argument_states) or self._receiver:
                receiver, self._argument_states, self._receiver = self._receiver, None, None
                if self._can_capture():
                    digests = describe_argument_states(states) if states else {}
                    if receiver:
                        digests["self"] = receiver.describe_after_call()
                        if self._is_plain and not (states or relay_metadata or self._metadata):
                            receiver_metadata = encode_receiver_metadata(digests["self"])
                    relay_metadata = (relay_metadata or {}) | {ARGUMENT_DIGESTS: digests}
            if self._model_call:
                event = self._encode_model_end(self._model_call, value, relay_metadata)
            else:
                metadata = NULL
                if relay_metadata or self._metadata or not (self._is_plain and settings.capture):
                    metadata = receiver_metadata or self._encode_metadata(relay_metadata)
                    value = value if self._options.capture else None
                data = NULL if value is None else take_snapshot(value)
                if self.category == "tool" and (
                    # A stream's chunks are already encoded and redacted.
                    description := accumulator.describe_items(value)
                    if accumulator
                    else describe_ambiguities(value, data)
                ):
                    metadata = self._encode_metadata((relay_metadata or {}) | description)
                event = encode_event(END, self._head, metadata, self._options.schema, data)
            _emit_event(self._subscriptions, now, event, self._uuid, None)
        except Exception as failure:
            report_bug("ending a scope", failure)
            if bus.open_scopes.pop(self._uuid, None):
                bus.record_loss(self._subscriptions)
        except BaseException as interruption:
            # Ctrl-C arrived while the output was being encoded. The scope still gets an end.
            status = build_error_metadata(interruption, capture=False) or {STATUS: "cancelled"}
            event = encode_event(END, self._head, self._encode_metadata(status), NULL, NULL)
            _emit_event(self._subscriptions, perf_counter_ns(), event, self._uuid, None)
            raise

    def _end_unfinished(self) -> None:
        self._record_end(None, {STATUS: "cancelled", UNFINISHED: True})

    def _encode_model_end(
        self, model_call: ModelCall, output: object, relay_metadata: Json | None
    ) -> EncodedEvent:
        """Encode an end with the program's own `output`, or else with the provider's response.

        If the provider's response is not what gets recorded, its usage goes in the profile.
        """
        response, options, capture = model_call.response, self._options, self._can_capture()
        output, schema = response if output is None else output, options.schema
        if not capture or (response and output is not response):
            decoded = decode_response(response or output, self.category, self.name, schema)
            if profile := encode_usage_profile(decoded, self.name):
                self._head = replace_profile(self._head, options.profile, profile)
        metadata = data = NULL
        if capture and output is not None:
            data = take_snapshot(output)
        if self.category == "llm":
            if schema is NULL:
                schema = detect_schema(output, detect_response_schema)
            # A list may be a stream's chunks, which are already redacted.
            if type(output) is not list and (marker_count := data.count(REDACTED_BYTES)):
                relay_metadata = (relay_metadata or {}) | {LITERAL_MARKERS: marker_count}
        if relay_metadata or self._metadata or not self._is_plain:
            metadata = self._encode_metadata(relay_metadata)
        if capture and (build := model_call.build_wire_record) and (record := build(output)):
            metadata = add_encoded_field(metadata, WIRE, record)
        return encode_event(END, self._head, metadata, schema, data)
