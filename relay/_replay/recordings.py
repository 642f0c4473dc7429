"""Writes a test's log deterministically: recording the same calls again gives the same file."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from relay._atof.constants import (
    ARGUMENT_DIGESTS,
    ARGUMENT_LABELS,
    ERROR,
    FIRST_TOKEN,
    FIXTURE,
    HOST,
    LATE,
    ROOT,
    SAME_AS,
    SENT,
    Json,
)
from relay._atof.event import Event
from relay._atof.text import encode_json
from relay._atof.timestamps import to_rfc3339
from relay._util.files import write_atomically
from relay._values.model_settings import is_setting_name

_NONDETERMINISTIC_KEYS = (LATE, SENT, "trace_id", "span_id")


def write_recording(path: Path, sections: Iterable[tuple[str | None, list[Event]]]) -> None:
    """Write events to `path`, with their ids and times replaced by sequence numbers.

    A section has the name of a shared fixture, or None for the test itself, and its events.
    """
    sequential_ids: dict[str, str] = {}

    def renumber_id(original_id: str | None) -> str | None:
        return original_id and sequential_ids.setdefault(
            original_id, str(uuid.UUID(int=len(sequential_ids) + 1, version=4))
        )

    lines = []
    label_numbers: dict[str, int] = {}
    entries = (
        (fixture_name, event)
        for fixture_name, events in sections
        for event in _reduce_receiver_digests(events)
    )
    for sequence_number, (fixture_name, event) in enumerate(entries, 1):
        record = event.to_dict()
        record.update(uuid=renumber_id(event.uuid), parent_uuid=renumber_id(event.parent_uuid))
        record["timestamp"] = to_rfc3339(sequence_number * 1000)
        metadata: Json = {
            key: value
            for key, value in (event.metadata or {}).items()
            if key not in _NONDETERMINISTIC_KEYS
        }
        metadata |= {key: renumber_id(metadata[key]) for key in (ROOT, SAME_AS) if key in metadata}
        if ARGUMENT_LABELS in metadata:  # Each process hashes with its own key.
            metadata[ARGUMENT_LABELS] = {
                name: [str(label_numbers.setdefault(label, len(label_numbers))) for label in labels]
                for name, labels in metadata[ARGUMENT_LABELS].items()
            }
        if fixture_name:
            metadata[FIXTURE] = fixture_name
        if FIRST_TOKEN in metadata:
            metadata[FIRST_TOKEN] = 0.0
        if ERROR in metadata:  # A traceback contains machine-specific paths.
            metadata[ERROR] = {
                key: value for key, value in metadata[ERROR].items() if key != "traceback"
            }
        lines.append(encode_json(record | {"metadata": metadata or None}) + b"\n")
    write_atomically(path, lines)


def _reduce_receiver_digests(events: list[Event]) -> Iterator[Event]:
    """Keep only the attributes of ``self`` that a replay uses. Any other may be random."""
    texts = {
        event.uuid: text
        for event in events
        if type(text := (event.metadata or {}).get(ARGUMENT_DIGESTS, {}).get("self")) is str
    }
    groups: defaultdict[tuple[str, bytes], list[str]] = defaultdict(list)
    for event in events:
        if event.uuid in texts and ARGUMENT_DIGESTS not in (event.metadata or {}):  # A start.
            groups[event.name, encode_json(event.data, sort_keys=True)].append(event.uuid)
    common_entries: dict[str, set[str]] = {}
    for ids in groups.values():
        entries = set.intersection(*(set(texts[id].split()) for id in ids))
        common_entries |= dict.fromkeys(ids, entries)
    for event in events:
        if event.uuid in texts and ARGUMENT_DIGESTS in (metadata := dict(event.metadata or {})):
            compares_settings = event.category != "tool" and HOST not in metadata
            text = " ".join(
                entry
                for entry in texts[event.uuid].split()
                if entry not in common_entries.get(event.uuid, ())
                or (compares_settings and is_setting_name(entry.partition("/")[0]))
            )
            digests = metadata.pop(ARGUMENT_DIGESTS) | {"self": text}
            if digests := {name: value for name, value in digests.items() if value}:
                metadata[ARGUMENT_DIGESTS] = digests
            event = attrs.evolve(event, metadata=metadata)
        yield event
