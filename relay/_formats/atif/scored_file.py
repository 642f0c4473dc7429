"""Reads and changes the scores in a v1 or v2 file that Relay wrote, and keeps the rest as it is."""

from collections.abc import Iterator, Mapping

import orjson

from relay._atof.constants import Json
from relay._atof.text import encode_in_chunks
from relay._formats.atif.parts import update_scores
from relay._formats.atif.scores import iter_span_extras
from relay._formats.atif.v2.overflow import encode_records, restore_records
from relay._formats.atif.v2.vocabulary import V1_NAMESPACE
from relay._spans.span import Score
from relay._util.dicts import ensure_dict

#: Keyed by the uuid of the scored span and the score's name.
type ScoreTable = Mapping[tuple[str, str], Score]


class ScoredFile:
    """Raises `ValueError`, `LookupError`, `TypeError` or `AttributeError` for any other file."""

    def __init__(self, content: bytes, *, is_v2: bool) -> None:
        self._is_v2 = is_v2
        if is_v2:
            self._records = list(restore_records(map(orjson.loads, content.splitlines())))
            root = self._records[1]
            extensions = root["trajectory"].setdefault("extensions", {})
            extra_owner = extensions.setdefault(V1_NAMESPACE, {})
        else:
            self._records = [root := orjson.loads(content)]
            extra_owner = root
        self._run_id, self._root_extra_owner = root["trajectory_id"], extra_owner
        #: The `extra` objects that describe each span, by its uuid.
        self.span_extras: dict[str, list[Json]] = {}
        for uuid, extra in iter_span_extras(self._records):
            self.span_extras.setdefault(uuid, []).append(extra)

    def get_scores(self) -> ScoreTable:
        return {
            (uuid, name): Score(value, ensure_dict(extra.get("score_comments")).get(name))
            for uuid, extras in self.span_extras.items()
            for extra in extras
            for name, value in ensure_dict(extra.get("scores")).items()
        }

    def add_scores(self, scores: ScoreTable) -> set[tuple[str, str]]:
        """Add those of `scores` whose spans are in the file, and return their keys."""
        added_keys = set()
        for (uuid, name), score in scores.items():
            extras = self.span_extras.get(uuid, [])
            if uuid == self._run_id:  # A run without an enclosing scope has its first call's id.
                root_extra = ensure_dict(self._root_extra_owner.get("extra"))
                self._root_extra_owner["extra"] = root_extra
                extras = [*extras, root_extra]
            for extra in extras:
                update_scores(extra, {name: score})
                added_keys.add((uuid, name))
        return added_keys

    def encode_content(self) -> Iterator[bytes]:
        return encode_records(self._records) if self._is_v2 else encode_in_chunks(self._records[0])
