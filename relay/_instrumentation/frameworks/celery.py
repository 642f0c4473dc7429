"""Makes each Celery task a separate run, if anything is recorded in it."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from relay._instrumentation.patching import suppress_errors
from relay._scopes.blocks import is_recording
from relay._scopes.parents import DeferredScope
from relay._scopes.propagation import resume
from relay._util.handle import Handle

#: The context managers of each running task, by the id of its request.
_open_blocks: dict[int, contextlib.ExitStack] = {}


@suppress_errors("celery")
def _start_task(task: Any, task_id: str, **_: object) -> None:
    # An eager task runs in its caller, and so belongs to the caller's run.
    if is_recording() and not task.request.is_eager:
        _open_blocks[id(task.request)] = blocks = contextlib.ExitStack()
        blocks.enter_context(resume(None))
        scope = DeferredScope(task.name, "function")
        scope.metadata["celery.task_id"] = task_id
        blocks.enter_context(scope)


@suppress_errors("celery")
def _end_task(task: Any, retval: object, state: str | None, **_: object) -> None:
    if blocks := _open_blocks.pop(id(task.request), None):
        # `Task.replace` raises `Ignore`, as does a task that stores its own result.
        has_failed = state not in ("SUCCESS", "IGNORED")
        error = retval if has_failed and isinstance(retval, BaseException) else None
        blocks.__exit__(type(error) if error else None, error, None)


def install_integration(signals: ModuleType) -> Iterator[Handle]:
    signals.task_prerun.connect(_start_task)
    yield Handle(lambda: signals.task_prerun.disconnect(_start_task))
    signals.task_postrun.connect(_end_task)
    yield Handle(lambda: signals.task_postrun.disconnect(_end_task))
