"""ATIF v1.0 to v1.8 as attrs classes. An optional field that is None is absent from the JSON."""

from typing import Literal

import attrs

from relay._atof.constants import Json

#: Text, or a list of content parts as JSON. The parts stay unstructured because content is also a
#: payload: it becomes a span's output, and is written inside ``extra``.
type Content = str | list[Json]
type ReasoningEffort = str | float
type StepSource = Literal["system", "user", "agent"]


@attrs.define
class SubagentRef:
    trajectory_id: str | None = None
    trajectory_path: str | None = None
    session_id: str | None = None
    extra: Json | None = None


@attrs.define
class ObservationResult:
    source_call_id: str | None = None
    content: Content | None = None
    subagent_trajectory_ref: list[SubagentRef] | None = None
    extra: Json | None = None


@attrs.define
class Observation:
    results: list[ObservationResult]


@attrs.define
class ToolCall:
    tool_call_id: str
    function_name: str
    arguments: Json
    extra: Json | None = None


@attrs.define
class Metrics:
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    cost_usd: float | None = None
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    extra: Json | None = None


@attrs.define
class Step:
    step_id: int
    source: StepSource
    message: Content
    timestamp: str | None = None
    model_name: str | None = None
    reasoning_effort: ReasoningEffort | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    observation: Observation | None = None
    metrics: Metrics | None = None
    llm_call_count: int | None = None
    is_copied_context: bool | None = None
    extra: Json | None = None

    @property
    def results(self) -> list[ObservationResult]:
        return self.observation.results if self.observation else []


@attrs.define
class FinalMetrics:
    total_prompt_tokens: int | None = None
    total_completion_tokens: int | None = None
    total_cached_tokens: int | None = None
    total_cost_usd: float | None = None
    total_steps: int | None = None
    extra: Json | None = None


@attrs.define
class Agent:
    name: str
    version: str
    model_name: str | None = None
    tool_definitions: list[Json] | None = None
    extra: Json | None = None


@attrs.define(kw_only=True)
class Trajectory:
    schema_version: str = "ATIF-v1.7"
    session_id: str | None = None
    trajectory_id: str | None = None
    agent: Agent
    steps: list[Step]
    notes: str | None = None
    final_metrics: FinalMetrics | None = None
    continued_trajectory_ref: str | None = None
    #: Each is structured when it is read.
    subagent_trajectories: list[Json] | None = None
    extra: Json | None = None
