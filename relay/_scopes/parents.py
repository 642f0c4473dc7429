"""Scopes that exist only to be the parent of other scopes."""

import dataclasses
from time import perf_counter_ns
from typing import Self

from relay._atof.constants import LATE
from relay._scopes.context import ScopeContext
from relay._scopes.sampling import is_sampled
from relay._scopes.scope import Scope
from relay._scopes.stack import StackEntry, stack_top


class DeferredScope(Scope):
    """An outermost scope that is recorded only if something is recorded inside it."""

    def __enter__(self) -> Self:
        self._is_started, self._start_time, self._parent = True, perf_counter_ns(), None
        self._token = stack_top.set(self)
        return self

    @property
    def uuid(self) -> str:
        if not (self._uuid or self._is_ended):
            start_time = self._start_time
            self.metadata[LATE] = (perf_counter_ns() - start_time) / 1e9
            self._record_start(is_entered=True)
            self._start_time = start_time
        return super().uuid


class ProgramScope(Scope):
    """The scope around a whole program, which starts before the program can set ``sample``."""

    def _get_context(self) -> ScopeContext:
        return dataclasses.replace(super()._get_context(), is_sampled=is_sampled(self.uuid))


class RemoteScope(Scope):
    """A scope in another process, of which only the uuid and the context are known."""

    def __init__(self, uuid: str, context: ScopeContext) -> None:
        super().__init__("remote", "unknown")
        self._uuid, self._context = uuid, context
        self._is_started = self._is_ended = True


class OpenScopeReference(StackEntry):
    """Makes `scope` current only until it ends, in a thread that may outlive it."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._is_stale = scope, True

    def _get_outer(self) -> StackEntry | None:
        return None if self._scope._is_ended else self._scope
