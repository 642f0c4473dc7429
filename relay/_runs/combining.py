"""Combines any number of runs into one trajectory, without merging their conversations."""

import contextlib
import heapq
import itertools
import math
import uuid
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, Literal, Unpack, overload

import attrs
import orjson

from relay._atof.constants import Json
from relay._atof.event import Event
from relay._atof.spool import Spool
from relay._atof.timestamps import to_micros
from relay._formats.atif import model, writer
from relay._formats.atif.options import AtifFormat, AtifKeywords, AtifOptions
from relay._formats.atif.parts import format_final_metrics
from relay._formats.atif.serialization import unstructure_model
from relay._formats.atif.steps import StepFormatter
from relay._redaction.redactor import get_default_redactor
from relay._runs.annotations import RunAnnotations
from relay._runs.logs import build_runs_from_events
from relay._runs.run import Run, encode_v2_file
from relay._spans.totals import Totals
from relay._spans.transcript import AgentTranscript, Step
from relay._spans.transcript_builder import create_delegation_call

# Runs without an agent scope become steps of the root, unless there are more than this many.
_MAX_INLINED_RUNS = 1000


@overload
def to_atif(
    events: Iterable[Event | Json],
    session_id: str | None = None,
    agent_name: str | None = None,
    agent_version: str | None = None,
    *,
    format: Literal["atif"] = "atif",
    redact: bool = True,
    **options: Unpack[AtifKeywords],
) -> Json: ...
@overload
def to_atif(
    events: Iterable[Event | Json],
    session_id: str | None = None,
    agent_name: str | None = None,
    agent_version: str | None = None,
    *,
    format: Literal["atif-v2"],
    redact: bool = True,
    **options: Unpack[AtifKeywords],
) -> list[Json]: ...
def to_atif(
    events: Iterable[Event | Json],
    session_id: str | None = None,
    agent_name: str | None = None,
    agent_version: str | None = None,
    *,
    format: AtifFormat = "atif",
    model_name: str | None = None,
    tool_definitions: Sequence[Json] | None = None,
    extra: Json | None = None,
    observations: Literal["agent", "system"] = "agent",
    marks: bool = True,
    raw_payloads: bool = False,
    redact: bool = True,
) -> Json | list[Json]:
    """Convert events to ATIF: one v1.7 trajectory as a dict, or a list of v2.0 records.

    If the events hold several runs, in v1.7 they become subagents of one root trajectory, and in
    v2.0 each is a root. Raises `ValueError` for a dict that is not an ATOF event.

    Args:
        events: `Event` objects or their dicts, in any order, such as `relay.read` yields.
        session_id: The session's id. By default it is the `session_id` tag, or the run's id.
        agent_name: The agent's name. By default it is the name of the outermost scope.
        agent_version: The agent's version. By default it is that scope's `version` metadata.
        format: `"atif"` for v1.7, or `"atif-v2"` for v2.0.
        model_name: The agent's model. By default it is the first model that was called.
        tool_definitions: The agent's tools. By default they are taken from the requests.
        extra: Keys to add to the root trajectory's `extra`.
        observations: `"agent"` puts a tool's result on the step that called it, and `"system"` on a
            system step after it. `"system"` raises `ValueError` for v2.0.
        marks: Whether marks are included. Those with data become system steps.
        raw_payloads: Whether to copy each request and response into its step's `extra`. The size
            then grows with the square of the number of turns.
        redact: Whether to remove any credentials that the events still contain.
    """
    options = AtifOptions(
        format=format,
        session_id=session_id,
        agent_name=agent_name,
        agent_version=agent_version,
        model_name=model_name,
        tool_definitions=tool_definitions,
        extra=extra,
        observations=observations,
        marks=marks,
        raw_payloads=raw_payloads,
    )
    annotations = RunAnnotations()
    runs = build_runs_from_events(events, get_default_redactor() if redact else None, annotations)
    if options.is_v2:
        lines = encode_v2_file((run for run in runs if run.has_content), options)
        return list(map(orjson.loads, lines))
    return combine_runs(runs, options, annotations)


def combine_runs(runs: Iterable[Run], options: AtifOptions, annotations: RunAnnotations) -> Json:
    """Return one trajectory of all the runs, which must be sorted by start time."""
    root = _RootBuilder(options, [], []).combine_runs(runs, annotations)
    return root | {"steps": list(root["steps"])}


@contextlib.contextmanager
def combine_runs_on_disk(
    runs: Iterable[Run], options: AtifOptions, annotations: RunAnnotations
) -> Iterator[Json]:
    """Like `combine_runs`, but the steps and subagents are single-use iterables on disk."""
    with Spool() as steps, Spool() as subagents:
        yield _RootBuilder(options, steps, subagents).combine_runs(runs, annotations)


class _RootBuilder:
    """Builds the root trajectory of several runs.

    `delegation_steps` and `subagents` are empty buffers, in memory or on disk, that hold JSON.
    """

    def __init__(
        self,
        options: AtifOptions,
        delegation_steps: list[Any] | Spool,
        subagents: list[Json] | Spool,
    ) -> None:
        self._options = options
        self._subagent_options = attrs.evolve(
            options,
            agent_name=None,
            agent_version=None,
            model_name=None,
            tool_definitions=None,
            extra=None,
        )
        self._delegation_steps, self._subagents = delegation_steps, subagents
        self._subagent_totals = Totals()
        self._session_ids: set[str | None] = set()
        self._is_incomplete = False

    def combine_runs(self, runs: Iterable[Run], annotations: RunAnnotations) -> Json:
        """Return the trajectory of `runs`, which must be sorted by start time."""
        runs = (run for run in runs if run.has_content)
        first_runs = list(itertools.islice(runs, 2))
        if len(first_runs) == 1:
            return first_runs[0].format_trajectory(
                self._options, dropped=annotations.losses.dropped_count or None
            )
        # The runs whose steps go directly in the root. None once a limit has been exceeded.
        inlined_runs: list[Run] | None = []
        for run in itertools.chain(first_runs, runs):
            self._is_incomplete |= not run.is_complete
            if len(self._session_ids) < 2:
                self._session_ids.add(run.session_id)
            if inlined_runs is None or run.is_agent:
                self._embed_run(run)
                continue
            inlined_runs.append(run)
            llm_run_count = sum(bool(inlined.totals.llm_calls) for inlined in inlined_runs)
            if len(inlined_runs) > _MAX_INLINED_RUNS or llm_run_count > 1:
                for inlined in inlined_runs:
                    self._embed_run(inlined)
                inlined_runs = None
        root_id = uuid.uuid5(uuid.NAMESPACE_OID, first_runs[0].id) if first_runs else uuid.uuid4()
        root = self._build_root(str(root_id), inlined_runs or [], annotations.losses.dropped_count)
        return self._options.apply_overrides(root)

    def _embed_run(self, run: Run) -> None:
        if run.is_trajectory:
            trajectory = run.format_trajectory(self._subagent_options)
            totals = _get_recorded_totals(run, trajectory)
        else:
            trajectory_model, totals = run.build_trajectory(self._subagent_options)
            trajectory = unstructure_model(trajectory_model)
        trajectory["trajectory_id"] = trajectory.get("trajectory_id") or run.id
        self._subagents.append(trajectory)
        self._subagent_totals += totals
        span = run.spans[0]
        call = create_delegation_call(
            span if run.is_agent else span.replace(input=None, output=None)
        )
        call.transcripts.append(AgentTranscript(trajectory["trajectory_id"], run.name))
        step = Step("delegation", "agent", 0, span=span, calls=[call])
        session_id = trajectory.get("session_id") or run.id
        formatter = StepFormatter(self._subagent_options, session_id, {}, {})
        for atif_step in formatter.format_steps(AgentTranscript("", "", steps=[step])):
            self._delegation_steps.append([run.start or 0, unstructure_model(atif_step)])

    def _build_root(self, root_id: str, inlined_runs: list[Run], dropped_count: int) -> Json:
        agent = model.Agent("agent", "unknown")
        timed_steps: list[tuple[int, Json]] = []
        extra: Json = {}
        for run in inlined_runs:
            trajectory, _ = run.build_trajectory(self._subagent_options)
            micros = run.start or 0
            if run.totals.llm_calls:
                agent = attrs.evolve(trajectory.agent, name="agent")
            for step in trajectory.steps:
                if step.timestamp:
                    micros = max(micros, to_micros(step.timestamp))
                timed_steps.append((micros, unstructure_model(step)))
            for subagent in trajectory.subagent_trajectories or ():
                self._subagents.append(subagent)
            for key in ("embeddings", "verdicts", "scopes", "undecoded_calls", "marks"):
                if entries := (trajectory.extra or {}).get(key):
                    extra.setdefault(key, []).extend(entries)
        step_count = len(timed_steps) + len(self._delegation_steps)
        root_totals = sum((run.totals for run in inlined_runs), Totals())
        root = model.Trajectory(
            session_id=(len(self._session_ids) == 1 and self._session_ids.pop()) or root_id,
            trajectory_id=root_id,
            agent=agent,
            steps=[writer.create_placeholder_step()],
            final_metrics=format_final_metrics(
                root_totals, root_totals + self._subagent_totals, step_count or 1
            ),
            extra=extra or None,
        )
        if self._is_incomplete:
            writer.add_note(root, writer.UNFINISHED_NOTE, incomplete=True)
        if dropped_count:
            writer.add_loss_note(root, dropped_count)
        # The steps and the subagents may not fit in memory, so they bypass the model.
        document = unstructure_model(root)
        if step_count:
            timed_steps.sort(key=itemgetter(0))
            merged = heapq.merge(timed_steps, self._delegation_steps, key=itemgetter(0))
            document["steps"] = (
                step | {"step_id": step_id} for step_id, (_, step) in enumerate(merged, 1)
            )
        if self._subagents:
            document["subagent_trajectories"] = self._subagents
        return document


def _get_recorded_totals(run: Run, trajectory: Json) -> Totals:
    """Return the totals of `run`, without any cost that reading `trajectory` estimated."""
    totals = run.totals
    if totals.cost is None:
        return totals
    step_costs = list(_iter_step_costs(trajectory))
    known_costs = [cost for cost in step_costs if cost is not None]
    recorded_totals = (
        sum(known_costs),
        (trajectory.get("final_metrics") or {}).get("total_cost_usd"),
    )
    if any(math.isclose(totals.cost, cost or 0, abs_tol=1e-9) for cost in recorded_totals):
        return totals
    known_cost = sum(known_costs) if known_costs else None
    return attrs.evolve(totals, known_cost=known_cost, unpriced_calls=step_costs.count(None))


def _iter_step_costs(trajectory: Json) -> Iterator[float | None]:
    """Yield the cost of each step that has metrics, including the steps of subagents."""
    yield from (
        step["metrics"].get("cost_usd") for step in trajectory["steps"] if step.get("metrics")
    )
    for subagent in trajectory.get("subagent_trajectories") or ():
        yield from _iter_step_costs(subagent)
