"""Chooses the event loop that runs an async subscriber, on behalf of its worker thread."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncGenerator, Callable, Coroutine
from time import monotonic
from typing import Any

import anyio
import anyio.from_thread
import anyio.lowlevel

from relay._util.threads import create_lock, get_thread_id

#: Calls a subscriber's handler for each event, for as long as its argument returns True.
type Job = Callable[[Callable[[], bool]], Coroutine[Any, Any, None]]

_POLL_SECONDS = 0.05


class PrivateLoop(asyncio.SelectorEventLoop):
    """A loop that keeps working at exit, when Python has already shut down its thread pools."""

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        try:
            return super().run_in_executor(executor, func, *args)
        except RuntimeError:
            # Nothing else runs on this loop, so blocking it is harmless.
            future = self.create_future()
            try:
                future.set_result(func(*args))
            except Exception as error:
                future.set_exception(error)
            return future

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        pass  # asyncio would start a thread for this. Closing the loop shuts the pool down anyway.


class _HandlerTask(asyncio.Task[None]):
    """A task that gets `grace_seconds` to finish the current event when `asyncio.run` ends.

    AnyIO's shield does not apply to that native cancellation.
    """

    grace_seconds = 0.0
    is_stopping = False

    def cancel(self, msg: Any = None) -> bool:
        # `asyncio.run` cancels tasks while the loop is stopped. A handler's own timeout does not.
        if self.get_loop().is_running() or self.is_stopping:
            return super().cancel(msg)
        self.is_stopping = True
        self.get_loop().call_later(self.grace_seconds, super().cancel)
        return False

    def __del__(self) -> None:
        """Omit asyncio's warning about a pending task, since Relay reports the failed event."""


class LoopRunner:
    """Runs jobs on the loop that is running when this is created, and later on a private one.

    When the program's loop shuts down, the current call gets `grace_seconds` to finish on it.
    """

    def __init__(self, grace_seconds: float) -> None:
        self._grace_seconds = grace_seconds
        self._program_loop = _get_current_loop()
        self._program_thread = get_thread_id()
        self._private_runner: asyncio.Runner | None = None
        self._task: _HandlerTask | None = None
        native_loop = self._program_loop and self._program_loop.native_token
        is_asyncio = isinstance(native_loop, asyncio.AbstractEventLoop)
        # A subscriber that was written for Trio cannot run on asyncio.
        self._is_trio = bool(native_loop) and not is_asyncio
        self._shutdown_watch = self._watch_shutdown()
        if is_asyncio:
            with contextlib.suppress(StopIteration):
                anext(self._shutdown_watch).send(None)

    def is_loop_blocked(self) -> bool:
        """Whether the calling thread is running the loop that the subscriber needs."""
        if (loop := self._program_loop) is None or get_thread_id() != self._program_thread:
            return False
        current_loop = _get_current_loop()
        return bool(current_loop and current_loop.native_token is loop.native_token)

    def run_job(self, job: Job) -> None:
        """Run `job`. If its loop ends first, the caller must run the rest of it again."""
        token = self._program_loop
        if token and self._is_trio:
            try:
                anyio.from_thread.run(self._run_shielded, job, token=token)
            except BaseException:  # A job catches its own errors, so the Trio run is ending.
                self.detach_loop()
        elif self._is_trio:
            anyio.run(job, lambda: True, backend="trio")
        elif (
            token
            and isinstance(loop := token.native_token, asyncio.AbstractEventLoop)
            and loop.is_running()
        ):
            self._run_on_asyncio(job, loop)
        else:
            self._private_runner = self._private_runner or asyncio.Runner(loop_factory=PrivateLoop)
            self._private_runner.run(job(lambda: True), context=contextvars.copy_context())

    def detach_loop(self) -> None:
        """Stop using the program's loop, which is about to be closed or blocked."""
        self._program_loop = None

    def close(self) -> None:
        self._task = None
        with contextlib.suppress(StopIteration, RuntimeError):
            self._shutdown_watch.aclose().send(None)
        if self._private_runner:
            self._private_runner.close()

    async def _run_shielded(self, job: Job) -> None:
        shield = anyio.CancelScope(shield=True)

        async def detect_shutdown() -> None:
            try:
                await anyio.sleep_forever()
            finally:
                shield.deadline = anyio.current_time() + self._grace_seconds
                cancellations.append(None)

        cancellations: list[None] = []
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(detect_shutdown)
            await anyio.lowlevel.checkpoint()
            with shield:
                await job(lambda: not cancellations and self._program_loop is not None)
            await anyio.lowlevel.checkpoint()
            task_group.cancel_scope.cancel()

    async def _watch_shutdown(self) -> AsyncGenerator[None]:
        """Detect the last phase of `asyncio.run`, which closes async generators but no new task.

        A task could do this too, but a program that awaits all of its tasks would then hang.
        """
        try:
            yield
        finally:
            self.detach_loop()
            if (task := self._task) and not task.done():
                await asyncio.wait([task], timeout=self._grace_seconds)

    def _run_on_asyncio(self, job: Job, loop: asyncio.AbstractEventLoop) -> None:
        # `anyio.from_thread.run` would wait for ever if the loop stopped with the job unfinished.
        finished = create_lock()
        finished.acquire()
        is_abandoned = False

        def can_continue() -> bool:
            is_stopping = self._task and self._task.is_stopping
            return not (is_abandoned or is_stopping) and self._program_loop is not None

        def start_task() -> None:
            if is_abandoned or self._program_loop is None:
                finished.release()
                return
            self._task = _HandlerTask(job(can_continue), loop=loop, name="relay subscriber")
            self._task.grace_seconds = self._grace_seconds
            self._task.add_done_callback(lambda _: finished.release())

        self._task = None
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(start_task, context=contextvars.copy_context())
            deadline = monotonic() + self._grace_seconds / 2
            while not finished.acquire(timeout=_POLL_SECONDS):
                if loop.is_running() and self._program_loop:
                    deadline = monotonic() + self._grace_seconds / 2
                # A call that has begun cannot move to another loop, and this one may run again.
                elif not self._task or loop.is_closed() or monotonic() > deadline:
                    is_abandoned = True
                    if self._task:
                        loop.call_soon_threadsafe(self._task.cancel)
                    return


def _get_current_loop() -> anyio.lowlevel.EventLoopToken | None:
    try:
        return anyio.lowlevel.current_token()
    except anyio.NoEventLoopError:
        return None
