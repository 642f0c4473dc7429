"""Builds runs from the ATIF trajectories of any producer."""

import contextlib
from collections.abc import Iterable, Iterator

import attrs

from relay._atof.constants import TRAJECTORY_MARK, Json
from relay._formats.atif.loader import StoredTrajectory
from relay._providers.messages import Media
from relay._providers.parts import parse_count
from relay._runs.annotations import RunAnnotations
from relay._runs.run import Run
from relay._spans.span import RunStatus, Span
from relay._util.dicts import ensure_dict, get_nonempty_string
lazy from relay._formats.atif import model
lazy from relay._formats.atif.conformance import conform_trajectory
lazy from relay._formats.atif.options import AtifOptions
lazy from relay._formats.atif.parts import downgrade_media
lazy from relay._formats.atif.reader import TrajectoryReader
lazy from relay._formats.atif.repair import repair_trajectory
lazy from relay._formats.atif.scores import add_scores
lazy from relay._formats.atif.serialization import structure_model
lazy from relay._formats.atif.span_factory import STATUSES
lazy from relay._spans.totals import Totals


@attrs.frozen(kw_only=True, slots=False, eq=False, repr=False)
class StoredRun(Run):
    """A run that was read from a trajectory, and returns that trajectory when exported."""

    document: StoredTrajectory
    #: The cached properties that the spans are not enough to compute. A copy of the run keeps them.
    cached_values: Json

    def __attrs_post_init__(self) -> None:
        vars(self).update(self.cached_values)

    @property
    def is_trajectory(self) -> bool:
        return True

    @property
    def is_imported(self) -> bool:
        """Whether the trajectory was read from a mark, and not from a file of its own."""
        return self.document.media_files is not None

    @property
    def status(self) -> RunStatus:
        # A run that had no enclosing scope has a synthetic one here, which has no status.
        run_status = ensure_dict(self.document.json.get("extra")).get("run_status")
        return next((status for status in STATUSES if status == run_status), super().status)

    def format_trajectory(self, options: AtifOptions, dropped: int | None = None) -> Json:
        trajectory = self.document.export_with_media(options.store_media)
        if not options.is_v2:
            trajectory = downgrade_media(conform_trajectory(trajectory), options.store_media)
        return options.apply_overrides(trajectory)

    @property
    def notes(self) -> str | None:
        return get_nonempty_string(self.document.json.get("notes"))

    def inline_media(self, media: Media) -> Media:
        return self.document.inline_media(media)


def read_runs_from_trajectory(document: StoredTrajectory) -> Iterator[StoredRun]:
    """Yield the trajectory's run, or each embedded run if it is only a container of runs."""
    trajectory = structure_model(document.json, model.Trajectory)
    if trajectory.subagent_trajectories and _is_collection(trajectory):
        for subagent in trajectory.subagent_trajectories:
            yield from read_runs_from_trajectory(attrs.evolve(document, json=subagent))
        return
    run_id = trajectory.trajectory_id or document.default_id
    reader = TrajectoryReader(run_id)
    transcript, span = reader.read_trajectory(trajectory, None)
    extra = trajectory.extra or {}
    loss_reasons = extra.get("unrecorded")
    run = StoredRun(
        id=run_id,
        spans=(span,),
        part_of=get_nonempty_string(extra.get("part_of_run")),
        dropped=parse_count(extra.get("dropped_events")),
        unrecorded=tuple(map(str, loss_reasons)) if type(loss_reasons) is list else (),
        scores=span.scores,
        document=document,
        cached_values={"transcript": transcript, "_inferred_tools": []},
    )
    totals = _compute_totals(run, trajectory.final_metrics or model.FinalMetrics())
    totals += Totals(tool_calls=reader.spanless_call_count)
    yield attrs.evolve(run, cached_values=run.cached_values | {"totals": totals})


def build_imported_run(marks: Iterable[Span], annotations: RunAnnotations) -> Run | None:
    """Return the run of the longest valid trajectory in `marks`, or None if there is none.

    Each mark is a snapshot of the same run that ``relay import`` wrote.
    """
    snapshots = []
    for mark in marks:
        data = ensure_dict(mark.input)
        if mark.name == TRAJECTORY_MARK and type(data.get("id")) is str:
            with contextlib.suppress(ValueError):
                trajectory = repair_trajectory(data.get("trajectory"))
                snapshots.append((len(trajectory["steps"]), mark.start_order, trajectory, data))
    if not snapshots:
        return None
    *_, trajectory, data = max(snapshots, key=lambda snapshot: snapshot[:2])
    media_files, is_converted = ensure_dict(data.get("media")), "is_converted" in data
    document = StoredTrajectory(trajectory, data["id"], None, media_files, is_converted)
    if annotations.scores:
        add_scores(document.json, document.default_id, annotations.get_scores)
    return next(read_runs_from_trajectory(document), None)


def _is_collection(trajectory: model.Trajectory) -> bool:
    """Whether `trajectory` is not a run, and its steps only delegate to embedded trajectories."""
    steps = trajectory.steps
    call_ids = [call.tool_call_id for step in steps for call in step.tool_calls or ()]
    return (
        {"ancestry", "run_status"}.isdisjoint(trajectory.extra or ())
        and bool(call_ids)
        and all(call_id.startswith("subagent:") for call_id in call_ids)
        and all(
            step.llm_call_count == 0 or (step.source == "system" and not step.message)
            for step in steps
        )
    )


def _compute_totals(run: Run, final_metrics: model.FinalMetrics) -> Totals:
    """Sum the run's spans, falling back on `final_metrics`, as some producers write only those."""
    totals = Totals.of(run.walk())
    if totals.prompt_tokens is None and final_metrics.total_prompt_tokens is not None:
        totals = attrs.evolve(
            totals,
            prompt_tokens=parse_count(final_metrics.total_prompt_tokens),
            completion_tokens=parse_count(final_metrics.total_completion_tokens),
            cached_tokens=parse_count(final_metrics.total_cached_tokens),
            uncounted_calls=0,
        )
    if totals.cost is None and final_metrics.total_cost_usd is not None:
        totals = attrs.evolve(totals, known_cost=final_metrics.total_cost_usd, unpriced_calls=0)
    return totals
