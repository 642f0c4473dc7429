"""Finds the recorded calls that match a live call, or explains why there is none."""

import functools
import itertools
import operator
import os
import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from relay._atof import schemas
from relay._atof.constants import HOST, REQUEST_OPTIONS, Json
from relay._atof.text import encode_json
from relay._http.enclosed_request import rebuild_request
from relay._providers.responses import is_warm_up
from relay._redaction.redactor import get_configured_redactor
from relay._replay.argument_matcher import ArgumentMatcher, get_receiver_digests
from relay._replay.call_index import CallIndex, SpanSet, get_call_name, iter_calls
from relay._replay.histories import Simplifier
from relay._replay.receiver_matcher import ReceiverMatcher
from relay._runs.run import Run
from relay._scopes.interception import Call, Interception, RecordableInput
from relay._spans.call_keys import CallKey, KeyBuilder
from relay._spans.canonical import Canonicalizer
from relay._spans.span import Span
from relay._util.dicts import ensure_dict
from relay._util.threads import create_reentrant_lock
from relay._values.argument_states import ArgumentState
from relay._values.digests import compute_digest
from relay._values.snapshot import take_snapshot
lazy from relay._replay.differences import Difference, find_differences, format_differences


class Match(NamedTuple):
    """The recorded calls that have the same request as a live call."""

    #: Those that have not been replayed yet, in order. The caller removes the first to replay it.
    unused_spans: SpanSet
    last_span: Span
    #: The key of the live call, which has its credentials.
    live_key: CallKey
    #: Builds a comparable key from a request.
    build_key: Callable[[Any], CallKey]
    #: Those of the live call.
    argument_states: dict[str, ArgumentState]


class RecordedCalls:
    def __init__(self, runs: Iterable[Run], ignore: Iterable[str | re.Pattern[str]]) -> None:
        self._canonicalizer = Canonicalizer(ignore)
        self._argument_matcher, self._receiver_matcher = ArgumentMatcher(), ReceiverMatcher()
        #: A caller must hold this, also to use a `Match`.
        self.lock = create_reentrant_lock()
        key_builder = KeyBuilder(self._canonicalizer)
        groups: dict[tuple[CallKey, object], SpanSet] = defaultdict(OrderedDict)
        simplifiers: dict[Span, list[tuple[Simplifier, ...]]] = {}
        for span, simplifiers[span] in iter_calls(runs):
            key = key_builder.build_key(span.category or "", get_call_name(span), span.input)
            groups[key, self._argument_matcher.add_span(span)][span] = None
            if text := get_receiver_digests(span):
                self._receiver_matcher.add_span(span, text)
            if is_warm_up(span.input):
                self._canonicalizer.add_warm_up(span.input, ensure_dict(span.output).get("id"))
        # The exact index is first. The others are built only if a call has no match in it.
        indexes: dict[tuple[Simplifier, ...], CallIndex] = {(): CallIndex(key_builder, ())}
        last_spans = indexes[()].last_spans  # It is empty, since the index has no groups yet.
        for (key, _), spans in groups.items():
            last_spans.setdefault(key, []).append(last_span := next(reversed(spans)))
            self._receiver_matcher.add_group(spans, last_span)
            self._argument_matcher.check_ambiguity(spans)
        for functions in dict.fromkeys(itertools.chain(*simplifiers.values())):
            if functions not in indexes:
                indexes[functions] = CallIndex(KeyBuilder(self._canonicalizer), functions)
        for spans in groups.values():
            for functions in simplifiers[last_span := next(reversed(spans))]:
                indexes[functions].groups[last_span] = spans
        self._indexes, self._simplifiers = indexes, simplifiers

    def create_warm_up_response(self, request: Json) -> Json:
        """Return the response to a warm-up that the recording lacks. It has no output."""
        response_id = f"resp_{os.urandom(16).hex()}"
        self._canonicalizer.add_warm_up(request, response_id)
        fields = {"object": "response", "status": "completed", "model": request.get("model")}
        return {"id": response_id, **fields, "output": []}

    def build_query_key(self, endpoint: str, request: Any) -> bytes:
        query = self._canonicalizer.convert_query(endpoint, _redact_request(request))
        return encode_json(query, sort_keys=True)

    def translate_ids(self, span: Span, live_request: Any) -> Span:
        """Return `span` with the ids that its client generated in this run, in its output."""
        if not (masker := self._canonicalizer.find_masker(span.input)):
            return span
        return span.replace(output=masker.translate_ids(span.input, live_request, span.output))

    def find_match(self, interception: Interception) -> Match | None:
        """Return the recorded calls that match, preferring a request that has unused ones."""
        exhausted_match = None
        inputs = interception.list_recordable_inputs()
        matches: Iterable[tuple[Match, bool]] = self._iter_matches(
            interception.call.category, inputs
        )
        if receiver := inputs[0].receiver:
            self._receiver_matcher.add_live_call(receiver)
        if inputs[0].argument_states:  # An object that calls modify matches several groups.
            matches = sorted(matches, key=lambda item: _get_recorded_order(item[0]))
        for match, is_wire_request in matches:
            if not (spans := match.unused_spans):
                exhausted_match = exhausted_match or match
            for span in self._iter_unused_spans(match, interception, inputs):
                if is_wire_request and _is_other_api(span, interception):
                    continue
                if self._find_changed_setting(span, inputs[0]):
                    continue
                if not self._compare_wire_request(span, interception, inputs):
                    spans.move_to_end(span, last=False)
                    return match
        if exhausted_match and receiver:
            last_span = self._receiver_matcher.find_last_span(exhausted_match.last_span, receiver)
            return exhausted_match._replace(last_span=last_span)
        return exhausted_match

    def apply_argument_changes(self, span: Span, match: Match) -> None:
        """Note that `span` has answered a call, whose function will therefore not run."""
        self._argument_matcher.apply_changes(span, match.argument_states)

    def _iter_unused_spans(
        self, match: Match, interception: Interception, inputs: list[RecordableInput]
    ) -> Iterator[Span]:
        """Start with the spans that enclosed the same request, then the most similar ``self``."""
        if len(spans := match.unused_spans) > 1:
            if interception.is_http and self._enclosing_spans:
                key = self._indexes[()].build_key("", interception.call.name, inputs[-1].request)
                yield from (span for span in self._enclosing_spans.get(key, ()) if span in spans)
            if receiver := inputs[0].receiver:
                yield self._receiver_matcher.select_span(spans, match.last_span, receiver)
        yield from spans

    @functools.cached_property
    def _enclosing_spans(self) -> dict[CallKey, list[Span]]:
        """The scopes that share their input with another, by the request that each enclosed."""
        index, enclosing_spans = self._indexes[()], defaultdict(list)
        for spans in index.groups.values():
            for span in spans if len(spans) > 1 else ():
                if record := (span.wire_record or {}).get("request"):
                    request = rebuild_request(record, span.input, {})
                    enclosing_spans[index.build_key("", record["model"], request)].append(span)
        return enclosing_spans

    def _find_changed_setting(self, span: Span, call: RecordableInput) -> str | None:
        """Return the name of a setting that differs, unless an HTTP request will be compared."""
        if not call.receiver or span.category == "tool" or HOST in span.metadata:
            return None
        for name, value in self._receiver_matcher.iter_changed_settings(span, call.receiver):
            field = {name.rpartition(".")[2]: value}
            is_ignored = self._canonicalizer.convert_value(field) != field
            # A parameter's default is unused if the call has that argument.
            is_overridden = name in call.receiver.settings and name in ensure_dict(call.request)
            if not (is_ignored or is_overridden):
                return name
        return None

    def _compare_wire_request(
        self, span: Span, interception: Interception, inputs: list[RecordableInput]
    ) -> list[Difference]:
        """Return the differences in the parts of an HTTP request that `span.input` lacks."""
        record = (span.wire_record or {}).get("request")
        if record and interception.is_http:
            differences = self._compare_bodies(span, record, interception.call, inputs[-1].request)
            recorded_options = record["options"]
        else:
            # In its metadata, an enclosing scope has the options of only its last attempt.
            differences = []
            recorded_options = None if len(inputs) > 1 else span.metadata.get(REQUEST_OPTIONS)
        if version := ensure_dict(recorded_options).get("api-version"):
            # Some logs of aiohttp calls have its `params` argument after the version.
            recorded_options = recorded_options | {"api-version": str(version).partition(" ")[0]}
        options = recorded_options, interception.request_options
        if None not in options and options[0] != options[1]:
            differences += find_differences(*map(self._canonicalizer.convert_value, options))
        return [difference for difference in differences if not difference.is_redaction]

    def _compare_bodies(self, span: Span, record: Json, call: Call, live: Json) -> list[Difference]:
        """Compare a live request with the one that the enclosing scope `span` sent."""
        recorded = rebuild_request(record, span.input, live)
        index = self._indexes[self._simplifiers[span][-1]]
        for key, digest in record.get("digests", {}).items():
            if (live_digest := compute_digest(take_snapshot(live.get(key)))) != digest:
                path = f"the digest of {key} (too large to record, so it must be identical)"
                return [Difference(path, digest, live_digest)]
        recorded_key = index.build_key(call.category, record["model"], recorded)
        if recorded_key == index.build_key(call.category, call.name, live):
            return []
        return self._compare_calls(
            call.category, index, (record["model"], recorded), (call.name, _redact_request(live))
        )

    def _compare_calls(
        self, category: str, index: CallIndex, recorded: tuple[str, Any], live: tuple[str, Any]
    ) -> list[Difference]:
        """Compare two pairs of a name and a request. The live request must be redacted."""
        calls = (
            self._canonicalizer.convert_call(category, name, index.simplify_request(request))
            for name, request in [(recorded[0], _redact_request(recorded[1])), live]
        )
        return [item for item in find_differences(*calls) if not item.is_redaction]

    def _iter_matches(
        self, category: str, inputs: list[RecordableInput]
    ) -> Iterator[tuple[Match, bool]]:
        """Yield each match, and whether it is of the call's own input and not an outer scope's."""
        for index, call in itertools.product(self._indexes.values(), inputs):
            name, request, states, _ = call
            build_key = functools.partial(index.build_key, category, name)
            live_key = build_key(request)
            for key in _iter_keys(request, live_key, build_key, index):
                for span in self._argument_matcher.select_spans(index.find_groups(key), call):
                    match = Match(index.groups[span], span, live_key, build_key, states)
                    yield match, request is inputs[-1].request

    def explain_miss(self, interception: Interception) -> str:
        """Explain why a call has no unused match, for the message of a `ReplayError`."""
        if self.find_match(interception):
            return "an identical call was recorded, but fewer times than it has now been made"
        inputs = interception.list_recordable_inputs()
        candidates = self._iter_candidates(interception.call.category, inputs)
        nearest = min(candidates, key=operator.itemgetter(0), default=None)
        if not nearest:
            return f"the recording has no {interception.call.category} calls"
        _, index, span, name, request = nearest
        differences = self._compare_calls(
            interception.call.category, index, (get_call_name(span), span.input), (name, request)
        )
        span = next(iter(index.groups[span]), span)
        differences = differences or self._compare_wire_request(span, interception, inputs)
        if differences:
            return format_differences(differences)
        if cause := self._argument_matcher.explain_mismatch(span, inputs[0]):
            return cause
        if setting_name := self._find_changed_setting(span, inputs[0]):
            return (
                f"the setting {setting_name} differs from the recorded call's\nIf it may differ,"
                " pass ignore= with a pattern that matches its value."
            )
        if _is_other_api(span, interception):
            return f"the same body was recorded for an API other than {interception.path}"
        return "it differs from the nearest recorded call in a credential"

    def _iter_candidates(
        self, category: str, inputs: list[RecordableInput]
    ) -> Iterator[tuple[tuple[int, ...], CallIndex, Span, str, Any]]:
        """Yield each recorded call's distance, index and span, and the live name and request."""
        for name, request, *_ in inputs:
            request = _redact_request(request)  # The message must not contain a credential.
            for index in self._indexes.values():
                parts = set(key := index.build_key(category, name, request))
                for recorded_key, (span, *_) in index.last_spans.items():
                    if span.category == category:
                        distance = (
                            category == "tool" and span.name != name,
                            len(parts.difference(recorded_key)),
                            not index.groups[span],
                            abs(len(recorded_key) - len(key)),
                            get_call_name(span) != name,
                        )
                        yield distance, index, span, name, request


def _get_recorded_order(match: Match) -> float:
    """Sort by the next unused call. Of the matches that have none, the latest is first."""
    span = next(iter(match.unused_spans), None)
    return (span.start or 0) if span else -(match.last_span.start or 0)


def _iter_keys(
    request: Any, key: CallKey, build_key: Callable[[Any], CallKey], index: CallIndex
) -> Iterator[CallKey]:
    """Yield `key`, and then that of the redacted request, in case a credential is several words."""
    yield key
    if index.has_redactions and (redacted := _redact_request(request)) is not request:
        yield build_key(redacted)


def _redact_request(request: Any) -> Any:
    redactor = get_configured_redactor()
    return redactor.redact_value(request) if redactor else request


def _is_other_api(span: Span, interception: Interception) -> bool:
    """Whether `span` is known to have called another API, which accepts the same body."""
    if HOST not in span.metadata or type(span.output) is not dict or not interception.schema:
        return False
    other_type = "response" if interception.path.endswith("/compact") else "response.compaction"
    if span.output.get("object") == other_type:
        return True
    # The schema of a decorated call is only inferred from its request, so check its response too.
    recorded_schemas = span.schema, schemas.detect_response_schema(span.output)
    return span.schema is not None and interception.schema not in recorded_schemas
