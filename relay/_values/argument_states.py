"""Identifies the objects in a call's arguments that are recorded only as their type."""

import contextlib
import types
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from relay._atof.constants import Json
from relay._values import binary
from relay._values.converters import is_opaque_value, to_json_form
from relay._values.digests import compute_redacted_digest
from relay._values.object_state import MAX_OBJECTS, StateReader, encode_state, has_credential_name
from relay._values.snapshot import to_json_value

#: Replaces the digest of a state that is too large or cannot be read. It matches nothing.
UNREADABLE = "unreadable"
_SCALAR_TYPES = frozenset({str, int, float, bool, type(None), bytes})
_MAX_DIGEST_COUNT = 256


class _DigestNode:
    """A linked list of the digests with which the same objects were passed to successive calls."""

    next: _DigestNode | None = None

    def __init__(self, digest: str) -> None:
        self.digest = digest


#: By the ids of the objects. Only a call that is in progress keeps a node alive.
_last_nodes = weakref.WeakValueDictionary[tuple[int, ...], _DigestNode]()
#: The objects that exceeded the limits alone, by id. They are not read again.
_oversized_objects = weakref.WeakValueDictionary[int, Any]()


class ArgumentState(NamedTuple):
    """The opaque objects in one argument, and a digest of their state before the call."""

    objects: list[object]
    digest: str
    node: _DigestNode | None = None


def copy_arguments(arguments: object) -> tuple[Any, dict[str, ArgumentState]]:
    """Return `arguments` as a log would have them, and the states that it would lack."""
    binary.state.has_opaque_value = False
    copy = to_json_value(arguments)
    return copy, read_argument_states(arguments) if binary.state.has_opaque_value else {}


def read_argument_states(arguments: Any) -> dict[str, ArgumentState]:
    """Return the state of each argument that has opaque objects, by name."""
    states = {}
    for name, value in list(arguments.items()) if type(arguments) in (dict, frozendict) else ():
        if type(value) not in _SCALAR_TYPES:
            try:
                if (objects := _find_opaque_objects(value, {})) and not has_credential_name(name):
                    states[str(name)] = _read_argument_state(objects)
            except Exception:
                states[str(name)] = ArgumentState([], UNREADABLE)
    return states


def describe_argument_states(states: Mapping[str, ArgumentState]) -> Json:
    """Return ``relay.argument_digests`` for a call that has ended."""
    description = {}
    for name, (objects, digest, node) in states.items():
        digests = {digest: None}
        if digest != UNREADABLE:
            # A concurrent call may have started with a state that this call had partly modified.
            while node and len(digests) < _MAX_DIGEST_COUNT:
                digests[node.digest], node = None, node.next
            digests[_compute_state_digest(objects)] = None
        description[name] = list(digests)
    return description


def _read_argument_state(objects: list[object]) -> ArgumentState:
    node, key = _DigestNode(_compute_state_digest(objects)), tuple(map(id, objects))
    last_node: _DigestNode = _last_nodes.setdefault(key, node)
    while last_node is not node:  # Another thread may have appended a node.
        last_node = vars(last_node).setdefault("next", node)
    _last_nodes[key] = node
    return ArgumentState(objects, node.digest, node)


def _compute_state_digest(objects: list[object]) -> str:
    if any(id(item) in _oversized_objects for item in objects):
        return UNREADABLE
    try:
        return compute_redacted_digest(
            encode_state(StateReader().read_state(objects)), is_json=True
        )
    except OverflowError:
        if len(objects) == 1:
            with contextlib.suppress(TypeError):  # It does not support weak references.
                _oversized_objects[id(objects[0])] = objects[0]
        return UNREADABLE
    except Exception:
        return UNREADABLE


def _find_opaque_objects(value: Any, results: dict[int, tuple[object, list[object]]]) -> list[Any]:
    """Return the opaque objects in `value`, in an order that does not depend on key order.

    `results` has each container that was visited, which keeps its id from being reused.
    """
    if is_opaque_value(value):
        return [] if _is_identified_by_name(value) else [value]
    if id(value) in results:
        return results[id(value)][1]
    results[id(value)] = value, []
    is_unordered = issubclass(type(value), set | frozenset)
    if type(items := to_json_form(value)) is dict:
        is_unordered = not _SCALAR_TYPES.issuperset(map(type, items))
        items = [*items.items()] if is_unordered else [items[k] for k in sorted(items, key=str)]
    objects = [
        opaque_object
        for item in (items if type(items) is list else ())
        if type(item) not in _SCALAR_TYPES
        for opaque_object in _find_opaque_objects(item, results)
    ]
    if len(objects) > MAX_OBJECTS:
        raise OverflowError
    # `StateReader` sorts the items of a container that is ordered by address.
    results[id(value)] = value, [value] if objects and is_unordered else objects
    return results[id(value)][1]


def _is_identified_by_name(value: Any) -> bool:
    return type(value) is types.FunctionType and "<" not in value.__qualname__
