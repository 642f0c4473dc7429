"""An index of the recorded queries, such as token counts, by request."""

from collections.abc import Callable, Iterable
from typing import Any

from relay._atof.constants import QUERY_MARK
from relay._runs.run import Run
from relay._spans.span import walk_spans
from relay._util.dicts import ensure_dict


class RecordedQueries:
    """A query has no side effect, so its response can be replayed any number of times."""

    def __init__(self, runs: Iterable[Run], build_key: Callable[[str, Any], bytes]) -> None:
        self._build_key = build_key
        self._responses: dict[bytes, tuple[int, Any]] = {}
        for span, _ in walk_spans(span for run in runs for span in run.spans):
            query = ensure_dict(span.input) if span.is_mark and span.name == QUERY_MARK else {}
            if type(status := query.get("status")) is int:
                key = build_key(str(query.get("endpoint")), query.get("request"))
                if key not in self._responses or self._responses[key][0] >= 300:
                    self._responses[key] = status, query.get("response")

    def find_response(self, endpoint: str, request: Any) -> tuple[int, Any] | None:
        """Return the recorded status and body, preferring a success to a failure."""
        return self._responses.get(self._build_key(endpoint, request))
