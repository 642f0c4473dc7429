"""`relay.evaluate` and `relay.aevaluate`."""

import asyncio
import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import anyio
import anyio.from_thread
import anyio.lowlevel
import anyio.to_thread
lazy from rich import progress
lazy from rich.console import Console

from relay._evaluation.cases import CaseSource, load_cases
from relay._evaluation.dependencies import Dependencies
from relay._evaluation.execution import TrialRunner
from relay._evaluation.planning import PendingTrial, plan_trials, read_stored_trials
from relay._evaluation.recording import RunCollector, flush_store, record_to_store
from relay._evaluation.report import Report
from relay._evaluation.scorers import ScorerSource, check_signature, parse_scorers
from relay._providers import prices
from relay._providers.messages import Usage
from relay._replay.budgets import Budget, BudgetExceeded
from relay._replay.intercepts import enable_interception
from relay._scopes.blocks import ScopeActivation
from relay._scopes.interception import registry
from relay._scopes.scoring import score
from relay._subscribers.store import Store
from relay._terminal.formatting import format_cost, format_preview
from relay._util.notebook import get_ipython_shell


class _Evaluation:
    """One call of `evaluate`. The constructor validates the arguments and reads the store."""

    def __init__(
        self,
        task: Callable[[Any], object],
        cases: CaseSource,
        scorers: ScorerSource,
        name: str,
        repeats: int,
        concurrency: int,
        timeout: float | None,
        store: str | os.PathLike[str],
        baseline: str | None,
        quiet: bool,
    ) -> None:
        if not callable(task):
            raise TypeError(f"task must be callable, not {type(task).__name__}")
        check_signature(task, "input")
        if not (isinstance(name, str) and name):
            raise ValueError(f"name must be a non-empty str, not {name!r}")
        if baseline == name or not isinstance(baseline, str | None):
            raise ValueError(f"baseline must be another experiment's name, not {baseline!r}")
        for parameter, value in (("repeats", repeats), ("concurrency", concurrency)):
            if type(value) is not int or value < 1:
                raise ValueError(f"{parameter} must be a positive int, not {value!r}")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout must be a positive number or None, not {timeout!r}")
        self._task, self._name, self._repeats, self._timeout = task, name, repeats, timeout
        self._concurrency, self._is_quiet = concurrency, quiet
        self._scorers, self._cases = parse_scorers(scorers), load_cases(cases)
        self._store, self._dependencies = Store(store), Dependencies(task)
        flush_store(self._store)
        self._pending: list[PendingTrial] = plan_trials(
            task,
            self._dependencies,
            self._cases,
            self._scorers,
            store=self._store.path,
            name=name,
            repeats=repeats,
            baseline=baseline,
        )

    @contextlib.contextmanager
    def start_recording(self) -> Iterator[TrialRunner]:
        with contextlib.ExitStack() as stack:
            subscriptions = stack.enter_context(record_to_store(self._store))
            stack.enter_context(enable_interception())
            stack.enter_context(registry.enable_reuse())
            for item in (self._dependencies, *(scorer.dependencies for scorer in self._scorers)):
                stack.callback(item.detect_state)
            needs_runs = any(scorer.takes_run for scorer in self._scorers)
            collector = stack.enter_context(RunCollector()) if needs_runs else None
            yield TrialRunner(
                self._task, self._dependencies, self._name, self._timeout, subscriptions, collector
            )

    def explain_interruption(self, error: BaseException) -> BaseException:
        """Say how to resume, and remove the frames of Relay and of the event loop."""
        error.add_note(f"The finished trials are stored. Repeat the call to resume {self._name!r}.")
        return error.with_traceback(None)

    async def run_trials(self, runner: TrialRunner) -> None:
        with self._show_progress(runner) as on_trial_end:
            await runner.run_trials(self._pending, self._concurrency, on_trial_end)

    def build_report(self, runner: TrialRunner) -> Report:
        """Read the trials back from the store, or raise the error that stopped `runner`."""
        if isinstance(error := runner.stop_error, BudgetExceeded):
            raise BudgetExceeded(f"{error}; repeat the call to resume {self._name!r}") from None
        if error:
            raise error
        flush_store(self._store)
        trials = read_stored_trials(self._store.path, self._name)
        keys = ((case, str(index + 1)) for case in self._cases for index in range(self._repeats))
        report = Report(
            name=self._name,
            trials=tuple(filter(None, map(trials.get, keys))),
            scorer_names=tuple(scorer.name for scorer in self._scorers),
        )
        with ScopeActivation(None, runner.context):
            _score_failed_trials(report)
        if not self._is_quiet:
            print(report, file=sys.stderr)
            new_count = sum(not trial.run for trial in self._pending)
            if (stored_count := len(report.trials) - new_count) > 0:
                print(
                    f"  {stored_count:,} of these trials ran in an earlier call. If a service, a"
                    " database or a subprocess that the task uses has changed, pass another name.",
                    file=sys.stderr,
                )
        return report

    @contextlib.contextmanager
    def _show_progress(self, runner: TrialRunner) -> Iterator[Callable[[], None]]:
        if self._is_quiet or not (get_ipython_shell() or (sys.stderr and sys.stderr.isatty())):
            yield lambda: None
            return

        agent_usage, judge_usage = Budget({"calls": math.inf}), Budget({"calls": math.inf})
        runner.agent_counters.append(agent_usage)
        runner.judge_counters.append(judge_usage)
        # Load the price list now, or its time would count as that of the first trials.
        prices.compute_cost(Usage(1, 1), "gpt-4.1", None, None, None)

        def advance_bar() -> None:
            cost = format_cost(agent_usage.cost)
            if judge_usage.calls:
                cost += f" + {format_cost(judge_usage.cost)} for judges"
            bar.update(task_id, advance=1, cost=cost)

        total = len(self._cases) * self._repeats
        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.fields[cost]}"),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        ) as bar:
            task_id = bar.add_task(
                format_preview(self._name),
                total=total,
                completed=total - len(self._pending),
                cost="",
            )
            yield advance_bar


def _score_failed_trials(report: Report) -> None:
    """Record False for each boolean score of a failed trial, so that every reader counts it."""
    failed_trials = [trial for trial in report.trials if trial.has_failed]
    for name in report.scores if failed_trials else ():
        if report.is_boolean_score(name):
            for trial in failed_trials:
                if trial.scores.get(name) is not False:
                    score(name, False, on=trial.run_id)


def _is_loop_running() -> bool:
    # AnyIO does not detect an asyncio loop without a current task, as under Playwright's sync API.
    for get_loop in (asyncio.get_running_loop, anyio.lowlevel.current_token):
        with contextlib.suppress(RuntimeError):
            get_loop()
            return True
    return False


def evaluate(
    task: Callable[[Any], object],
    cases: CaseSource,
    scorers: ScorerSource = (),
    *,
    name: str,
    repeats: int = 1,
    concurrency: int = 8,
    timeout: float | None = 1800,
    store: str | os.PathLike[str] = ".relay",
    baseline: str | None = None,
    quiet: bool = False,
) -> Report:
    """Run `task` on each case, score its outputs, and record each trial as a run in a store.

    A trial's run has the tags ``experiment``, ``case`` and ``repeat``. A trial that the store
    already has is not run again unless its input has changed, so the same call resumes after an
    interruption. Model calls are recorded without `relay.instrument`. Inside a running event loop,
    as in a notebook, this blocks and uses a loop in another thread.

    Args:
        task: Takes a case's ``input``, and returns the output. A plain function runs in a thread.
        cases: Mappings with ``id``, ``input`` and any other keys, or the path of a JSONL or CSV
            file of them.
        scorers: Sync or async functions of ``(case, output)`` that return a boolean, a number or a
            label. One with a parameter named ``run`` also gets the trial's `Run`. A score has its
            function's name, or its key if this is a dict.
        name: The experiment's name. Use a new one for each version of the agent.
        repeats: The number of trials of each case.
        concurrency: The maximum number of trials in progress.
        timeout: The maximum seconds for one call of the task or of a scorer, or None for no limit.
        store: The store's directory.
        baseline: Another experiment in the store. A model call that is identical to one in its
            trial of the same case and repeat is answered from the recording.
        quiet: Whether to omit the progress bar and the report, which go to standard error.

    Raises:
        ValueError: A case or an option is invalid, `baseline` is unknown, or the task has
            changed since trials of `name` were stored. No call was made.
        TypeError: The task or a scorer cannot be called with its arguments.
        OSError: The case file or the store cannot be opened.
        BudgetExceeded: An enclosing `relay.budget` refused a call. The finished trials are stored.
    """
    evaluation = _Evaluation(**locals())
    try:
        with evaluation.start_recording() as runner:
            if _is_loop_running():
                with anyio.from_thread.start_blocking_portal() as portal:
                    portal.call(evaluation.run_trials, runner)
            else:
                anyio.run(evaluation.run_trials, runner)
            return evaluation.build_report(runner)
    except KeyboardInterrupt as error:
        raise evaluation.explain_interruption(error) from None


async def aevaluate(
    task: Callable[[Any], object],
    cases: CaseSource,
    scorers: ScorerSource = (),
    *,
    name: str,
    repeats: int = 1,
    concurrency: int = 8,
    timeout: float | None = 1800,
    store: str | os.PathLike[str] = ".relay",
    baseline: str | None = None,
    quiet: bool = False,
) -> Report:
    """Do what `relay.evaluate` does, on the running asyncio or Trio event loop."""
    evaluation = await anyio.to_thread.run_sync(functools.partial(_Evaluation, **locals()))
    try:
        with evaluation.start_recording() as runner:
            await evaluation.run_trials(runner)
            if runner.stop_error and not isinstance(runner.stop_error, Exception):
                raise runner.stop_error
            return await anyio.to_thread.run_sync(evaluation.build_report, runner)
    except (KeyboardInterrupt, asyncio.CancelledError) as error:  # Ctrl-C cancels `asyncio.run`.
        raise evaluation.explain_interruption(error) from None
