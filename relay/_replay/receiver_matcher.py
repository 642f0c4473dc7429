"""Uses a method's ``self`` to select among recorded calls that are otherwise identical.

No rule can distinguish a setting from a random id or a time, so a difference is a miss only for
an attribute that is named like a model's setting.
"""

import functools
from collections.abc import Collection, Iterable, Iterator

from relay._spans.span import Span
from relay._values.receiver_states import AttributeDigests, ReceiverState, parse_attribute_digests

#: An attribute's name, the index of its initial or its current digest, and that digest.
type _Condition = tuple[str, int, str]


class ReceiverMatcher:
    def __init__(self) -> None:
        self._attributes: dict[Span, AttributeDigests] = {}
        self._parse_digests = functools.cache(parse_attribute_digests)
        #: The calls that are otherwise identical, by the last of them.
        self._groups: dict[Span, list[Span]] = {}
        #: By the last span of a group, the conditions that only some of its calls meet.
        self._selective_conditions: dict[Span, set[_Condition]] = {}
        #: By the id of its weak reference, each instance's latest state, and the one before that.
        self._live_states: dict[int, tuple[ReceiverState, ReceiverState]] = {}

    def add_span(self, span: Span, text: str) -> None:
        self._attributes[span] = self._parse_digests(text)

    def add_group(self, spans: Collection[Span], last_span: Span) -> None:
        if len(spans) < 2 or last_span not in self._attributes:
            return
        self._groups[last_span] = list(spans)
        states = {id(state): state for state in (self._attributes.get(s, {}) for s in spans)}
        conditions = self._selective_conditions[last_span] = set()
        for name in set.intersection(*map(set, states.values())):
            for index in (0, 1):
                if len(digests := {state[name][index] for state in states.values()}) > 1:
                    conditions.update((name, index, digest) for digest in digests)

    def add_live_call(self, receiver: ReceiverState) -> None:
        if receiver.reference:
            key, receiver = (
                id(receiver.reference),
                receiver._replace(instance=None, setting_source=None),
            )
            self._live_states[key] = receiver, self._live_states.get(key, (receiver,))[0]

    def select_span(self, spans: Iterable[Span], last_span: Span, receiver: ReceiverState) -> Span:
        """Return the first of `spans` with the fewest attributes that differ from `receiver`'s."""
        conditions = self._list_conditions(last_span, receiver)
        best_span, best_count = last_span, len(conditions) + 1
        for span in spans:
            recorded = self._attributes.get(span, {})
            count = sum(recorded[name][index] != digest for name, index, digest in conditions)
            if count < best_count:
                best_span, best_count = span, count
            if not count:
                break
        return best_span

    def find_last_span(self, last_span: Span, receiver: ReceiverState) -> Span:
        """Return the latest call in the group of `last_span` with the most similar ``self``."""
        return self.select_span(reversed(self._groups.get(last_span, [])), last_span, receiver)

    def iter_changed_settings(
        self, span: Span, receiver: ReceiverState
    ) -> Iterator[tuple[str, object]]:
        """Yield each setting's name and value, unless `span` or its first call had that value."""
        if recorded := self._attributes.get(span):
            for name, value, digest in receiver.iter_settings():
                if digest not in recorded.get(name, (digest,)):
                    yield name, value

    def _list_conditions(self, last_span: Span, receiver: ReceiverState) -> list[_Condition]:
        """A replayed call modifies nothing, so only a value that was just assigned is current."""
        if not (selective_conditions := self._selective_conditions.get(last_span)):
            return []
        _, previous = self._live_states.get(id(receiver.reference), (receiver, receiver))
        conditions = [
            (name, 0, digests[0])
            if previous.attributes.get(name) == digests
            else (name, 1, digests[1])
            for name, digests in receiver.attributes.items()
        ]
        settings = receiver._replace(scalars={}).iter_settings()
        conditions += ((name, 1, digest) for name, _, digest in settings)
        return [condition for condition in conditions if condition in selective_conditions]
