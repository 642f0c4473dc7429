"""Runs trials and their scorers concurrently."""

import asyncio
import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import anyio
import anyio.lowlevel
import anyio.to_thread

from relay._atof.constants import (
    CASE_HASH,
    CODE_HASH,
    DEPENDENCIES,
    INPUT_HASH,
    OUTPUT_HASH,
    REVISION,
    SCORER,
    Json,
)
from relay._bus.handler_runner import is_async
from relay._bus.recording_context import (
    RecordingContext,
    UsageLimiter,
    get_limiters,
    get_recording_context,
)
from relay._bus.registration import FLUSH_TIMEOUT, flush_subscriptions
from relay._bus.subscription import Subscription
from relay._evaluation.dependencies import Dependencies, FileObserver
from relay._evaluation.hashing import compute_hash
from relay._evaluation.planning import PendingTrial
from relay._evaluation.recording import RunCollector
from relay._evaluation.reuse import CallReuser
from relay._evaluation.scorers import Scorer, get_function_name
from relay._evaluation.warm_up import WarmUpMonitor
from relay._providers.messages import Response
from relay._replay.budgets import BudgetExceeded
from relay._runs.run import Run
from relay._scopes.api import mark
from relay._scopes.blocks import ScopeActivation
from relay._scopes.context import ScopeContext
from relay._scopes.emitter import can_capture
from relay._scopes.parents import RemoteScope
from relay._scopes.recorded_scope import RecordedScope
from relay._scopes.scope import Scope
from relay._scopes.scoring import score
from relay._util.dicts import omit_keys
from relay._util.errors import RelayError


class _TrialInterrupted(BaseException):
    """Ends a scope as cancelled, so that its trial or scorer runs again on resuming."""


class _TrialScope(Scope):
    """An agent that is always a run of its own, and is always sampled."""

    def _join_run(
        self, parent: RecordedScope | None, uuid: str, recording: RecordingContext
    ) -> tuple[None, None]:
        self._uuid, self._context = uuid, ScopeContext(uuid, True, uuid, recording=recording)
        return None, None


class _TrialLimiter(FileObserver):
    """Records a refusal by one of `outer_limiters`, and refuses all calls after a timeout."""

    def __init__(
        self,
        outer_limiters: Sequence[UsageLimiter],
        dependencies: Dependencies,
        on_write: Callable[[set[str]], None],
    ) -> None:
        super().__init__(dependencies, on_write)
        self._outer_limiters = outer_limiters
        self.refusal: Exception | None = None
        self.is_closed = self.has_calls = False

    def reserve_call(self, model: str, metadata: Json) -> None:
        if self.is_closed:
            raise BudgetExceeded("the trial has timed out or was cancelled")
        self.has_calls = True
        self.detect_subprocess_writes()  # A kill is most likely during a model call.

    def release_call(self) -> None:
        pass

    def record_refusal(self, limiter: UsageLimiter, error: Exception) -> None:
        if limiter in self._outer_limiters:
            self.refusal = error

    def record_usage(
        self, model: str, metadata: Json, response: Response | None, *, has_failed: bool
    ) -> None:
        pass


class TrialRunner:
    """Runs the pending trials of one call of `relay.evaluate`."""

    def __init__(
        self,
        task: Callable[..., Any],
        dependencies: Dependencies,
        experiment: str,
        timeout: float | None,
        store_subscriptions: list[Subscription],
        collector: RunCollector | None,
    ) -> None:
        self._task, self._experiment, self._timeout = task, experiment, timeout
        self._dependencies = dependencies
        self._store_subscriptions, self._collector = store_subscriptions, collector
        self._outer_limiters, self._warm_up_monitor = get_limiters(), WarmUpMonitor()
        self._agent_name = get_function_name(task).replace("<lambda>", "task")
        context = get_recording_context()
        destinations = {item.settings.destination for item in store_subscriptions}
        self.context = context._replace(
            disabled=False,
            reuse_call=None,
            local_subscriptions=tuple(
                item
                for item in context.local_subscriptions
                if item.settings.destination not in destinations
            ),
        )
        self._unhashed_names: set[str] = set()
        self._next_flush: anyio.Event | None = None
        #: Limiters that count the calls of tasks and of scorers, for the progress bar.
        self.agent_counters: list[UsageLimiter] = []
        self.judge_counters: list[UsageLimiter] = []
        #: The error that stopped the evaluation, which the caller must raise.
        self.stop_error: BaseException | None = None

    async def run_trials(
        self, trials: Sequence[PendingTrial], concurrency: int, on_trial_end: Callable[[], None]
    ) -> None:
        async def run_worker(queue: Iterator[PendingTrial]) -> None:
            try:
                while not self.stop_error and (trial := next(queue, None)):
                    await self._run_trial(trial)
                    on_trial_end()
            except _TrialInterrupted:
                pass  # The other trials in progress may need no more calls, so they continue.
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                self.stop_error = error
                task_group.cancel_scope.cancel()

        self._thread_limiter, queue = anyio.CapacityLimiter(math.inf), iter(trials)
        async with anyio.create_task_group() as task_group:
            for _ in range(min(concurrency, len(trials))):
                task_group.start_soon(run_worker, queue)

    async def _run_trial(self, trial: PendingTrial) -> None:
        run, output = trial.run, trial.output
        if run:
            run_id = run.id
        else:
            scope = _TrialScope(self._agent_name, "agent", trial.case["input"])
            run_id = scope.uuid
            if self._collector:
                self._collector.add_run(run_id)
            has_succeeded = await self._run_task(trial, scope)
            # The run is stored before scoring starts, so that a kill cannot lose the task's work.
            await self._wait_until_stored()
            if self._collector:
                run = await self._run_in_thread(self._collector.pop_run, run_id)
            output = scope.output
            if not has_succeeded:
                return
        for scorer in trial.scorers:
            await self._run_scorer(scorer, trial, output, run_id, run)

    async def _run_task(self, trial: PendingTrial, scope: Scope) -> bool:
        """Record the task in `scope`, and return whether it succeeded."""
        tags = {"experiment": self._experiment, "case": trial.case["id"], "repeat": trial.repeat}
        limiter = _TrialLimiter(self._outer_limiters, self._dependencies, self._store_writes)
        context = self.context._replace(
            tags=(self.context.tags or {}) | tags,
            limiters=(*self._outer_limiters, limiter, *self.agent_counters),
            reuse_call=CallReuser(trial.reusable_calls, limiter, self._unhashed_names),
        )
        scope.metadata[INPUT_HASH] = trial.input_hash
        scope.metadata[CODE_HASH] = self._dependencies.code_hash
        if trial.revision:
            scope.metadata[REVISION] = trial.revision
        with (
            self._record_scope(scope, context, limiter),
            self._warm_up_monitor.measure_trial(scope.metadata),
        ):
            scope.output = await self._call_function(self._task, _copy_value(trial.case["input"]))
            if can_capture(context):
                scope.metadata[OUTPUT_HASH] = compute_hash(scope.output)
            return True
        return False

    async def _run_scorer(
        self, scorer: Scorer, trial: PendingTrial, output: object, run_id: str, run: Run | None
    ) -> None:
        parent = RemoteScope(run_id, ScopeContext(run_id, True, run_id))
        fields = omit_keys(trial.case, "id", "input")
        scope = Scope(scorer.name, "evaluator", fields, parent=parent)
        scope.metadata[CASE_HASH] = scorer.combine_hash(trial.case_hash)
        limiter = _TrialLimiter(self._outer_limiters, scorer.dependencies, self._store_writes)
        context = self.context._replace(
            tags=(self.context.tags or {}) | {SCORER: scorer.name},
            limiters=(*self._outer_limiters, limiter, *self.judge_counters),
        )
        function = (
            functools.partial(scorer.function, run=run) if scorer.takes_run else scorer.function
        )
        with self._record_scope(scope, context, limiter):
            scope.output = value = await self._call_function(function, trial.case, output)
            try:
                if not limiter.refusal:
                    score(scorer.name, value, on=parent)
            except TypeError, ValueError:
                raise TypeError(
                    f"the scorer {scorer.name!r} must return a bool, a finite number or a str,"
                    f" not {value!r:.80}"
                ) from None
        if limiter.has_calls:
            await self._wait_until_stored()

    @contextlib.contextmanager
    def _record_scope(
        self, scope: Scope, context: RecordingContext, limiter: _TrialLimiter
    ) -> Iterator[None]:
        """Run a block in `scope`. An `Exception` is recorded, and does not propagate."""
        with contextlib.suppress(Exception), ScopeActivation(None, context), scope:
            try:
                yield
            except BaseException as error:
                # A thread cannot be cancelled, so its calls are refused. After any other error they
                # are not, since a worker thread that this trial started may serve other trials.
                is_cancelled = not isinstance(error, Exception)
                limiter.is_closed = is_cancelled or isinstance(error, TimeoutError)
                if is_cancelled or not limiter.refusal:
                    raise
            finally:
                if digests := limiter.get_digests():
                    scope.metadata[DEPENDENCIES] = digests
            # The result is invalid even if the function caught the budget's error.
            if limiter.refusal:
                self.stop_error = self.stop_error or limiter.refusal
                raise _TrialInterrupted

    async def _call_function(self, function: Callable[..., Any], *arguments: object) -> Any:
        with anyio.move_on_after(self._timeout) as cancel_scope:
            try:
                if is_async(function):
                    result = function(*arguments)
                else:
                    result = await self._run_in_thread(_call_sync, function, *arguments)
                if inspect.isawaitable(result):
                    result = await result
            except (SystemExit, asyncio.CancelledError) as error:
                if isinstance(error, asyncio.CancelledError) and _is_task_cancelled():
                    raise
                raise RuntimeError(f"the function raised {error!r}") from error
        if cancel_scope.cancelled_caught:
            raise TimeoutError(f"no result within timeout={self._timeout:g} seconds")
        return result

    async def _run_in_thread[R](self, function: Callable[..., R], *arguments: object) -> R:
        return await anyio.to_thread.run_sync(
            function, *arguments, abandon_on_cancel=True, limiter=self._thread_limiter
        )

    async def _wait_until_stored(self) -> None:
        """Flush the store, once for all the trials that call this in one pass of the event loop."""
        if self._next_flush:
            await self._next_flush.wait()
            return
        self._next_flush = flush = anyio.Event()
        await anyio.lowlevel.checkpoint()
        self._next_flush = None
        await self._run_in_thread(self._flush_store)  # An error cancels every trial.
        flush.set()

    def _store_writes(self, labels: set[str]) -> None:
        """Store that `labels` are state. After a kill, they would appear to have been edited."""
        mark(DEPENDENCIES, metadata={DEPENDENCIES: dict.fromkeys(sorted(labels))})
        flush_subscriptions(self._store_subscriptions, FLUSH_TIMEOUT)

    def _flush_store(self) -> None:
        if not flush_subscriptions(self._store_subscriptions, FLUSH_TIMEOUT) and any(
            item.get_stats().pending for item in self._store_subscriptions
        ):
            raise RelayError(f"the store could not be written within {FLUSH_TIMEOUT:g} seconds")


def _is_task_cancelled() -> bool:
    """Whether the current asyncio task was cancelled, as opposed to one that it awaited."""
    return not (task := asyncio.current_task()) or task.cancelling() > 0


@functools.cache
def _create_non_daemon_class(base: type) -> type[threading.Thread]:
    return type(base.__name__, (base,), {"daemon": False})


def _call_sync(function: Callable[..., Any], *arguments: object) -> Any:
    # A new thread inherits `daemon` from AnyIO's worker, and a daemon thread gets neither the
    # trial's tags nor its baseline. The worker itself still does not delay the process's exit.
    # The setter of `daemon` refuses a running thread.
    thread = threading.current_thread()
    thread_class: type = type(thread)
    thread.__class__ = _create_non_daemon_class(thread_class)
    try:
        return function(*arguments)
    except StopIteration as error:  # A future cannot hold it.
        raise RuntimeError("the function raised StopIteration") from error
    finally:
        thread.__class__ = thread_class


def _copy_value(value: Any) -> Any:
    """Copy nested lists and dicts, so that a task that appends to its input changes no case."""
    if type(value) is dict:
        return {key: _copy_value(item) for key, item in value.items()}
    return list(map(_copy_value, value)) if type(value) is list else value
