"""Identifies a method's ``self``, and a model function's settings, by a digest of each value.

An instance is read at its first call. Later calls check only whether a scalar has been reassigned.
"""

import functools
import operator
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from relay._atof.constants import REDACTED, REDACTED_BYTES, Json
from relay._values.converters import get_hidden_fields
from relay._values.digests import compute_digest, redact_content
from relay._values.model_settings import SettingReader, is_setting_name, select_settings
from relay._values.object_state import (
    SCALAR_TYPES,
    StateReader,
    encode_state,
    get_attributes,
    is_public_name,
)
from relay._values.opaque_types import is_library_module

_DIGEST_LENGTH = 8
_MAX_ATTRIBUTE_COUNT = 128
_MAX_ATTRIBUTE_OBJECTS, _MAX_ATTRIBUTE_BYTES = 200, 1 << 20
_MAX_CACHED_BYTES = 16 << 10

#: By name, an attribute's digest at the instance's first call, and its current one.
type AttributeDigests = dict[str, tuple[str, str]]


class ReceiverState(NamedTuple):
    attributes: AttributeDigests
    #: As ``relay.argument_digests`` has it.
    text: str
    #: The values that are checked at each call.
    scalars: dict[str, object]
    #: None if the instance does not support weak references. Then every call is its first.
    reference: weakref.ref[Any] | None
    #: The instance itself, only for its first call.
    instance: object = None
    #: A model function's settings other than `scalars`, by the expression that reads each.
    settings: Mapping[str, object] = frozendict()
    #: The reader of `settings`, and the instance that it read.
    setting_source: tuple[SettingReader, object] | None = None
    #: The settings among the arguments beside a request, which is all that the scope records.
    arguments: Mapping[str, object] = frozendict()

    def iter_settings(self) -> Iterator[tuple[str, object, str]]:
        """Yield the name, the value and the digest of each setting."""
        for name, value in {**self.scalars, **self.settings, **self.arguments}.items():
            if value is None and name.lower().endswith("model"):
                continue  # A replay needs no model object, so the program may not have loaded one.
            if is_setting_name(name) and (digest := _compute_attribute_digest(value)):
                yield name, value, digest

    def describe_after_call(self) -> str:
        """Return the text for ``relay.argument_digests``."""
        text = self._remove_reassigned_scalars()
        settings = {}
        if self.setting_source:
            reader, instance = self.setting_source
            final_values = reader.read_settings(instance, self.scalars)
            for name, value in self.settings.items():
                if final_values.get(name) != value:
                    reader.modified_names.add(name)
                elif name not in reader.modified_names:
                    settings[name] = value
        settings.update(self.arguments)
        for name, value in settings.items():
            if digest := _compute_attribute_digest(value):
                text += f" {name}/{digest}"
        return text.lstrip()

    def _remove_reassigned_scalars(self) -> str:
        """Return `text`, without the scalars that the first call reassigned, such as counters."""
        if self.instance is None:
            return self.text
        values = get_attributes(self.instance)
        names = {name for name, value in self.scalars.items() if values.get(name) is not value}
        if not names:
            return self.text
        state = _create_state(
            {name: digests for name, digests in self.attributes.items() if name not in names},
            {name: value for name, value in self.scalars.items() if name not in names},
            self.reference,
        )
        if self.reference:
            _states_by_id[id(self.instance)] = state
        else:
            receiver_type: Any = type(self.instance)
            _get_skipped_names(receiver_type).update(names)
        return state.text


_EMPTY_STATE = ReceiverState({}, "", {}, None)
_states_by_id: dict[int, ReceiverState] = {}


def read_receiver_state(receiver: object) -> ReceiverState | None:
    """Return the state of a method's ``self`` or ``cls``, or None if it cannot be read."""
    try:
        if not (state := _states_by_id.get(id(receiver))):
            return _read_initial_state(receiver)
        if scalars := state.scalars:
            values = get_attributes(receiver)
            if any(map(operator.is_not, map(values.get, scalars), scalars.values(), strict=True)):
                state = _states_by_id[id(receiver)] = _update_state(state, values)
    except Exception:
        return None
    return state


def read_state_with_settings(reader: SettingReader, receiver: object) -> ReceiverState | None:
    """Like `read_receiver_state`, for a model function. `receiver` is None if it has none."""
    state = _EMPTY_STATE if receiver is None else read_receiver_state(receiver) or _EMPTY_STATE
    if settings := reader.read_settings(receiver, state.scalars):
        return state._replace(settings=settings, setting_source=(reader, receiver))
    return None if state is _EMPTY_STATE else state


def add_arguments(state: ReceiverState | None, arguments: Json) -> ReceiverState | None:
    """Return `state` with the settings among a model function's `arguments`."""
    settings = dict(select_settings(arguments, ""))
    return (state or _EMPTY_STATE)._replace(arguments=settings) if settings else state


def parse_attribute_digests(text: str) -> AttributeDigests:
    """Parse a `ReceiverState.text`."""
    entries = (entry.split("/") for entry in text.split() if "/" in entry and REDACTED not in entry)
    return {name: (digests[0], digests[-1]) for name, *digests in entries}


def _read_initial_state(receiver: Any) -> ReceiverState:
    is_class = issubclass(type(receiver), type)
    receiver_type: Any = receiver if is_class else type(receiver)
    key, remove_state = id(receiver), _states_by_id.pop
    try:
        reference = weakref.ref(receiver, lambda _: remove_state(key, None))
    except TypeError:
        reference = None
    # A library's instance is a client or a tool, whose attributes are not the program's.
    is_own = not (is_class or _is_library_type(receiver_type))
    values = get_attributes(receiver).copy() if is_own else {}
    fields = getattr(receiver_type, "_fields", ()) if issubclass(type(receiver), tuple) else ()
    items = dict(zip(fields, receiver, strict=False)) if fields and is_own else values
    digests = {"__class__": _compute_attribute_digest(receiver_type.__name__)}
    skipped_names = _get_skipped_names(receiver_type)
    for name, value in list(items.items())[:_MAX_ATTRIBUTE_COUNT]:
        is_affordable = reference or type(value) in SCALAR_TYPES
        if is_affordable and is_public_name(name) and name not in skipped_names:
            digests[name] = _compute_attribute_digest(value) if name.isidentifier() else ""
    attributes = {name: (digest, digest) for name, digest in digests.items() if digest}
    scalars = {
        name: value
        for name, value in values.items()
        if name in attributes and type(value) in SCALAR_TYPES
    }
    state = _create_state(attributes, scalars, reference)
    if reference:
        state = _states_by_id.setdefault(key, state)
    return state._replace(instance=receiver) if scalars else state


@functools.lru_cache(2048)
def _is_library_type(receiver_type: Any) -> bool:
    return is_library_module(receiver_type.__module__)


@functools.lru_cache(2048)
def _get_skipped_names(receiver_type: Any) -> set[str]:
    return set(get_hidden_fields(receiver_type))


def _update_state(state: ReceiverState, values: dict[str, Any]) -> ReceiverState:
    attributes, scalars = state.attributes.copy(), state.scalars.copy()
    for name, previous_value in state.scalars.items():
        if (value := values.get(name)) is previous_value:
            continue
        if type(value) in SCALAR_TYPES and (digest := _compute_attribute_digest(value)):
            attributes[name], scalars[name] = (attributes[name][0], digest), value
        else:
            del attributes[name], scalars[name]
    return _create_state(attributes, scalars, state.reference)


def _create_state(
    attributes: AttributeDigests, scalars: dict[str, object], reference: weakref.ref[Any] | None
) -> ReceiverState:
    entries = [
        f"{name}/{initial}" if initial == current else f"{name}/{initial}/{current}"
        for name, (initial, current) in attributes.items()
    ]
    return ReceiverState(attributes, " ".join(entries), scalars, reference)


def _compute_attribute_digest(value: Any) -> str:
    """Return an empty string if `value` is a credential, is too large or cannot be read."""
    try:
        if type(value) in SCALAR_TYPES and (
            type(value) is not str or len(value) < _MAX_CACHED_BYTES
        ):
            return _compute_scalar_digest(value)
        reader = StateReader(_MAX_ATTRIBUTE_OBJECTS, _MAX_ATTRIBUTE_BYTES, is_configuration=True)
        state = encode_state(reader.read_state(value))
    except Exception:
        return ""
    is_cached = len(state) <= _MAX_CACHED_BYTES
    return (_compute_cached_digest if is_cached else _compute_state_digest)(state)


@functools.lru_cache(1024, typed=True)
def _compute_scalar_digest(value: object) -> str:
    if type(value) in (int, float):
        return compute_digest(repr(value).encode())[:_DIGEST_LENGTH]
    return _compute_state_digest(encode_state(value))


def _compute_state_digest(state: bytes) -> str:
    state = redact_content(state, is_json=True)
    return "" if state == b'"%b"' % REDACTED_BYTES else compute_digest(state)[:_DIGEST_LENGTH]


_compute_cached_digest = functools.lru_cache(1024)(_compute_state_digest)
