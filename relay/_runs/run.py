"""The `Run` class, which is the input of every sink, command and view."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, overload

import attrs
import orjson

from relay._atof.constants import CALL_CATEGORIES, OWN_ERROR, Json
from relay._atof.text import encode_json, to_text
from relay._providers.messages import Media
from relay._spans.span import RunStatus, Span, walk_spans
lazy from relay._formats.atif import model, writer
lazy from relay._formats.atif.options import AtifFormat, AtifOptions
lazy from relay._formats.atif.parts import add_extra
lazy from relay._formats.atif.serialization import unstructure_model
lazy from relay._formats.atif.steps import StepFormatter
lazy from relay._formats.atif.v2.overflow import encode_records
lazy from relay._formats.atif.v2.source_steps import SourceStepFormatter
lazy from relay._formats.atif.v2.writing import META_RECORD, convert_to_v2
lazy from relay._formats.datasets import examples, omissions, tokens, trl
lazy from relay._formats.datasets import rows as datasets
lazy from relay._formats.datasets.wire_calls import compute_row_checksums
lazy from relay._formats.html.page import render_notebook_frame
lazy from relay._spans.grouping import get_root_scope, is_content
lazy from relay._spans.inferred_tools import has_unmatched_calls, infer_tool_spans
lazy from relay._spans.totals import Totals
lazy from relay._spans.transcript import AgentTranscript, Conversation
lazy from relay._spans.transcript_builder import build_transcript


@attrs.frozen(kw_only=True, slots=False, eq=False, repr=False)
class Run:
    """An outermost agent with all its descendants, or a group of calls outside any agent.

    `relay.runs` yields these, and `Subscriber.on_run` receives them. A run is frozen. In a
    notebook, it is displayed as the viewer.
    """

    #: The uuid of the outermost scope, or of the first call if the run has no enclosing scope.
    id: str
    #: The outermost spans, in order: exactly one, unless the run has no enclosing scope.
    spans: tuple[Span, ...]
    #: The id of the run that this is a part of, if the rest was recorded elsewhere. Otherwise None.
    part_of: str | None = None
    #: The number of events that the recorder dropped during this run. None if it dropped none.
    dropped: int | None = None
    #: Why some of this run's work could not be recorded, such as an unsupported package version.
    unrecorded: tuple[str, ...] = ()
    #: The number of events that were ignored because a different event had the same uuid.
    conflicts: int = 0
    #: The values that `relay.score` gave the outermost scope, by name.
    scores: Mapping[str, float | bool | str] = frozendict()
    #: Whether the run is in a store, and a live process has one of its scopes open.
    has_live_writer: bool = False

    def __repr__(self) -> str:
        return f"<relay.Run {self.name!r} {self.id} {self.status}>"

    def _repr_html_(self) -> str:
        """Return the viewer as HTML, for a notebook to display."""
        return render_notebook_frame(self)

    def walk(self) -> Iterator[Span]:
        """Iterate over every span of the run, parents before their children.

        Last come the tools that have no scope, and are known only from a result that was sent to a
        model. Their spans have no times, and are not among the `children` of any span.
        """
        return itertools.chain(self._all_spans, self._inferred_tools)

    @property
    def name(self) -> str:
        """The name of the outermost scope, or `"agent"` for calls outside any scope."""
        return (self._root_scope and self._root_scope.name) or "agent"

    @property
    def status(self) -> RunStatus:
        """The `Span.status` of the outermost scope.

        A run without such a scope is `"incomplete"` until all its calls have ended, and then has
        the status of the last one. In a store, an incomplete run is `"running"` while its writer
        is alive.
        """
        spans = [span for span in self.spans if not span.is_mark] or self.spans
        if any(span.status == "incomplete" for span in spans):
            return "running" if self.has_live_writer else "incomplete"
        return spans[-1].status

    @property
    def is_complete(self) -> bool:
        """Whether every span has ended, and no event is known to be missing."""
        has_all_events = self.dropped is None and not (self.unrecorded or self.conflicts)
        return has_all_events and all(span.status != "incomplete" for span in self._all_spans)

    @property
    def tags(self) -> Mapping[str, Any]:
        """The `Span.tags` of the outermost scope or of the first call, as a read-only mapping."""
        return frozendict(self.spans[0].tags)

    @property
    def start(self) -> int | None:
        """When the run started, in microseconds since the epoch. None if it has no times."""
        return self.spans[0].start or self.spans[0].end

    @property
    def seconds(self) -> float | None:
        """The duration in seconds. None if the start or an outermost span's end is unknown."""
        start, ends = self.spans[0].start, [span.end for span in self.spans]
        return (max(filter(None, ends)) - start) / 1e6 if start and all(ends) else None

    @cached_property
    def totals(self) -> Totals:
        """The run's calls, failures, tokens and cost, including those of its subagents."""
        return Totals.of(self.walk())

    @cached_property
    def conversations(self) -> tuple[Conversation, ...]:
        """The agent's own conversations, and then those of its subagents, tools and evaluators."""
        return tuple(
            conversation
            for transcript in self.transcript.walk_transcripts()
            for conversation in transcript.iter_conversations()
        )

    @overload
    def trajectory(self, *, format: Literal["atif"] = "atif", **options: Any) -> Json: ...
    @overload
    def trajectory(self, *, format: Literal["atif-v2"], **options: Any) -> list[Json]: ...
    def trajectory(self, *, format: AtifFormat = "atif", **options: Any) -> Json | list[Json]:
        """Return the run in ATIF: a new dict, or with `format="atif-v2"` a new list of records.

        The options are the keyword arguments of `relay.to_atif`, except `redact`. A run that was
        read from a trajectory returns that trajectory, so `observations`, `marks` and
        `raw_payloads` have no effect on it.
        """
        atif_options = AtifOptions(format=format, **options)
        if atif_options.is_v2:
            return list(map(orjson.loads, encode_v2_file([self], atif_options)))
        trajectory: Json = orjson.loads(encode_json(self.format_trajectory(atif_options)))
        return trajectory

    def rows(
        self,
        kind: Literal["chat", "trl", "tokens", "rollouts", "table"],
        *,
        on_omission: Callable[[str], object] | None = None,
    ) -> Iterator[Json]:
        """Iterate over the rows that `relay convert --to KIND` writes for this run, as dicts.

        Args:
            kind: `"chat"` gives a fine-tuning example for each conversation of an agent, and
                `"trl"` for each response. `"tokens"` gives a row for each response whose token ids
                were recorded, and `"rollouts"` for each sequence of them. `"table"` gives a row for
                each model, tool or embedder call. Anything else raises `ValueError`.
            on_omission: Called with the reason for each response that no row can hold exactly.
        """
        return omissions.filter_rows(self.export_rows(kind), on_omission)

    # The remaining members are internal.

    def export_rows(self, kind: str) -> Iterator[Json | omissions.Omission]:
        if kind == "chat":
            return examples.iter_chat_rows(self)
        if kind == "trl":
            return trl.iter_trl_rows(self)
        if kind in ("tokens", "rollouts"):
            iter_rows = tokens.iter_token_rows if kind == "tokens" else tokens.iter_rollout_rows
            return iter_rows(self)
        if kind != "table":
            raise ValueError(
                f"kind must be 'chat', 'trl', 'tokens', 'rollouts' or 'table', not {kind!r}"
            )
        run_columns = {"run_id": self.id, "run_name": self.name, "run_status": self.status}
        return datasets.iter_table_rows(
            self.spans, self._inferred_tools, run_columns, self.tags, self.scores
        )

    @property
    def run_columns(self) -> Json:
        return {"run_id": self.id, "tags": dict(self.tags), "scores": dict(self.scores)}

    @cached_property
    def transcript(self) -> AgentTranscript:
        return build_transcript(self.spans, self.id)

    @cached_property
    def has_content(self) -> bool:
        """Whether it has an agent, a call, marked data, or an error that is not an agent's."""
        return any(is_content(span) or OWN_ERROR in span.metadata for span in self._all_spans)

    @property
    def is_trajectory(self) -> bool:
        """Whether the run was read from a trajectory, which has no raw requests or responses."""
        return False

    @property
    def is_agent(self) -> bool:
        return bool(self._root_scope and self._root_scope.category == "agent")

    @property
    def session_id(self) -> str | None:
        return to_text(self.spans[0].metadata.get("session_id") or "") or None

    def format_trajectory(self, options: AtifOptions, dropped: int | None = None) -> Json:
        """Return the trajectory, which shares the spans' payloads.

        `dropped`, if given, overrides the run's count of dropped events.
        """
        trajectory, _ = self.build_trajectory(options, dropped)
        return options.apply_overrides(unstructure_model(trajectory))

    def build_trajectory(
        self, options: AtifOptions, dropped: int | None = None
    ) -> tuple[model.Trajectory, Totals]:
        """Return the trajectory, without the overrides in `options`, and its usage totals."""
        scope_names: dict[str | None, str] = {
            span.uuid: span.name for span in self._all_spans if span.children
        }
        session_id = options.session_id or self.session_id or self.id
        formatter_class = SourceStepFormatter if options.is_v2 else StepFormatter
        formatter = formatter_class(options, session_id, scope_names, compute_row_checksums(self))
        trajectory, totals = writer.TrajectoryBuilder(formatter).build_trajectory(self.transcript)
        if self.scores and not self._root_scope:
            add_extra(trajectory, {"scores": dict(self.scores)})
        if self.part_of:
            add_extra(trajectory, {"part_of_run": self.part_of})
        if (dropped := dropped or self.dropped) is not None:
            writer.add_loss_note(trajectory, dropped)
        if self.unrecorded:
            note = f"Incomplete: {'. '.join(self.unrecorded)}."
            writer.add_note(trajectory, note, unrecorded=list(self.unrecorded), incomplete=True)
        if self.conflicts:
            note = f"Incomplete: {self.conflicts} events reused another event's uuid."
            writer.add_note(trajectory, note, incomplete=True)
        # Without an enclosing scope or an answer step, a reader cannot otherwise identify the run.
        calls = [span for span in self.spans if span.category in CALL_CATEGORIES]
        has_no_answer = calls and all(call.category != "llm" or call.is_undecoded for call in calls)
        if not self._root_scope and (self.status != "completed" or has_no_answer):
            add_extra(trajectory, {"run_status": self.status})
        return trajectory, totals

    @property
    def notes(self) -> str | None:
        """The ``notes`` field of a stored trajectory. None for a run that was built from events."""
        return None

    def inline_media(self, media: Media) -> Media:
        """Return `media` with its content, if it is a file that was stored with this run."""
        return media

    @cached_property
    def _all_spans(self) -> list[Span]:
        return [span for span, _ in walk_spans(self.spans)]

    @cached_property
    def _inferred_tools(self) -> list[Span]:
        is_needed = has_unmatched_calls(self._all_spans)
        return list(infer_tool_spans(self.transcript)) if is_needed else []

    @property
    def _root_scope(self) -> Span | None:
        return get_root_scope(self.spans)


def encode_v2_file(runs: Iterable[Run], options: AtifOptions) -> Iterator[bytes]:
    """Yield the lines of an ATIF v2.0 file that has a root trajectory for each of `runs`."""
    # The ids in a log are unique. Only those in other producers' trajectories need remembering.
    stored_ids: set[tuple[str, str]] = set()
    # The header waits for the first run, so that unreadable input produces no output.
    header = [META_RECORD]
    for run in runs:
        status = "incomplete" if run.status == "running" else run.status
        used_ids = stored_ids if run.is_trajectory else set()
        records = convert_to_v2(run.format_trajectory(options), run.id, status, used_ids)
        yield from encode_records(itertools.chain(header, records))
        header = []
    yield from encode_records(header)
