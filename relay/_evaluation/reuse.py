"""Answers a trial's model calls from an earlier trial, and sends all other calls as usual."""

from collections import defaultdict
from collections.abc import Iterable

from relay._atof.constants import CODE_HASH, DEPENDENCIES, HOST, INTERCEPTED, REUSED, SCORER, Json
from relay._evaluation.call_hash import compute_call_hashes
from relay._evaluation.dependencies import FileObserver
from relay._replay.claims import Claims
from relay._replay.matcher import Matcher
from relay._replay.misses import MissLog
from relay._replay.restoration import has_redacted_response
from relay._runs.run import Run
from relay._scopes.interception import CallHandlers, Interception
from relay._scopes.layers import find_enclosing
from relay._spans.span import Span


def list_reusable_calls(run: Run) -> list[Span]:
    """Return the agent's model calls that succeeded, and whose responses were not redacted."""
    return [
        span.replace(children=())
        for span in run.walk()
        if span.category in ("llm", "embedder") and span.status == "completed"
        if SCORER not in span.metadata and span.metadata.get(INTERCEPTED) != "answered"
        if not has_redacted_response(span)
    ]


def merge_calls(first: list[Span], second: list[Span]) -> list[Span]:
    """Concatenate two lists of calls, omitting any in `second` that `first` has a copy of."""
    intervals = list(map(_get_original_interval, first))
    return first + [span for span in second if _get_original_interval(span) not in intervals]


def _get_original_interval(span: Span) -> object:
    return span.metadata.get(REUSED) or [span.start, span.end]


class CallReuser:
    """Returns the response of each of `calls` once. It is safe to use from several threads.

    An HTTP request determines its response. A decorated function's arguments do not, so a call that
    sent no request is reused only if the hash of its function and the files are unchanged. Reuse
    skips the function, so the call must also have modified nothing, such as a chat's history.
    """

    def __init__(self, calls: Iterable[Span], observer: FileObserver, unhashed: set[str]) -> None:
        """`unhashed` collects the names of the scopes that send a request or cannot be hashed."""
        self._observer, self._unhashed_names = observer, unhashed
        #: Each running call and its initial hashes, by the `id` of the hash in its metadata.
        self._running_calls: dict[int, tuple[Interception, tuple[str, str]]] = {}
        has_equal_files = observer.dependencies.has_equal_files
        # By the hash of the function, or by `HOST` for HTTP requests.
        groups: defaultdict[object, list[Run]] = defaultdict(list)
        for span in calls:
            key = HOST if HOST in span.metadata else span.metadata.get(CODE_HASH)
            if key == HOST or (key and has_equal_files(span.metadata.get(DEPENDENCIES))):
                # A call that is a run of its own never waits for another call.
                groups[key].append(Run(id=span.uuid, spans=(span,)))
        self._matchers = {
            key: Matcher(runs, MissLog(), Claims(), tools=False, is_live_on_miss=True, ignore=())
            for key, runs in groups.items()
        }

    def has_response(self, category: str, name: str, request: object) -> bool:
        """Whether an unused response is for a request inside a scope with this input."""
        interception = Interception(CallHandlers(), category, name, request)
        return HOST in self._matchers and self._matchers[HOST].has_http_response(interception)

    def __call__(self, interception: Interception) -> None:
        call, metadata = interception.call, interception.metadata
        if call.category not in ("llm", "embedder"):
            return
        if interception.is_http:
            if scope := find_enclosing(call.category):
                self._unhashed_names.add(scope.name)
            self._answer_call(interception, HOST)
        elif hashes := self._compute_hashes(interception):
            metadata[CODE_HASH] = key = hashes[0]
            if span := self._answer_call(interception, key):
                metadata[DEPENDENCIES] = span.metadata[DEPENDENCIES]
                for path in map(self._observer.dependencies.get_path, metadata[DEPENDENCIES]):
                    self._observer.record_access(path, self, is_write=False)
            else:
                self._running_calls[id(key)] = interception, hashes

    def end_call(self, metadata: Json) -> None:
        """Store the digests of the files, which reuse requires, if the call modified nothing."""
        if running_call := self._running_calls.pop(id(metadata.get(CODE_HASH)), None):
            interception, hashes = running_call
            if self._compute_hashes(interception) == hashes:
                metadata[DEPENDENCIES] = dict(self._observer.file_digests)

    def _compute_hashes(self, interception: Interception) -> tuple[str, str] | None:
        if (name := interception.call.name) in self._unhashed_names:
            return None
        hashes = compute_call_hashes(interception, self._observer.dependencies.read_names)
        if not hashes:
            self._unhashed_names.add(name)
        return hashes

    def _answer_call(self, interception: Interception, key: str) -> Span | None:
        if key in self._matchers and (span := self._matchers[key].answer_model_call(interception)):
            interception.metadata[REUSED] = _get_original_interval(span)
            return span
        return None
