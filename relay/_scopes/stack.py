"""The stack of current scopes. Each task has its own, linked through context variable tokens."""

from collections.abc import Callable
from contextvars import ContextVar, Token

#: The innermost entry. A shared list would break under `asyncio.gather`.
stack_top: ContextVar[StackEntry | None] = ContextVar("relay.scope", default=None)
#: When `relay.resume` was entered. No framework's scope from before then is current inside it.
resume_time = ContextVar("relay.resume_time", default=-1)
#: Each returns the scope that is current according to a framework's own context.
scope_finders: list[Callable[[], StackEntry | None]] = []


class StackEntry:
    """A scope's position on the stack.

    An entry that exits where its token cannot be reset stays in some context. It is then marked
    stale, and skipped.
    """

    __slots__ = ("__dict__", "_is_stale", "_start_time", "_token")

    #: A reading of `time.perf_counter_ns`, or 0 if the scope was not recorded.
    _start_time: int
    #: Set while a ``with`` block holds the entry.
    _token: Token[StackEntry | None] | None
    _is_stale: bool
    #: The entry that is current instead, once this one is stale.
    _successor: StackEntry | None = None

    def _get_outer(self) -> StackEntry | None:
        """Return the entry that was current when this one was pushed."""
        outer = self._token.old_value if self._token else self._successor
        return outer if isinstance(outer, StackEntry) else None

    def _pop_out_of_order(self, token: Token[StackEntry | None], *, is_abandoned: bool) -> None:
        """Leave the stack when later entries are still on it, or when a generator is closed."""
        top = inner = stack_top.get()
        while inner and inner._get_outer() is not self:
            inner = inner._get_outer()
        if inner and not is_abandoned:
            try:
                stack_top.reset(token)
            except ValueError, RuntimeError:
                pass
            else:
                # When the entry above this one is popped, it must restore the one below this one.
                inner._token = stack_top.set(inner)
                stack_top.set(top)
                self._token = None
                return
        self._mark_stale()

    def _mark_stale(self) -> None:
        # Pointing past other stale entries avoids keeping a chain of them alive.
        self._successor, self._is_stale, self._token = _skip_stale(self._get_outer()), True, None


def _skip_stale(entry: StackEntry | None) -> StackEntry | None:
    while entry and entry._is_stale:
        entry = entry._get_outer()
    return entry


def get_current_entry() -> StackEntry | None:
    """Return the top of the stack, or a framework's current scope if that started later."""
    if (entry := stack_top.get()) and entry._is_stale:
        entry = _skip_stale(entry)
    for find_scope in scope_finders:
        candidate = find_scope()
        if candidate and candidate._start_time > max(
            entry._start_time if entry else -1, resume_time.get()
        ):
            entry = candidate
    return entry


def deactivate_scope(entry: StackEntry) -> None:
    """Pop `entry` from the stack, but leave its scope open."""
    if entry._token:
        stack_top.reset(entry._token)
        entry._token = None


def is_entered(entry: StackEntry) -> bool:
    """Whether a ``with`` block holds `entry`, as opposed to a framework's callbacks."""
    return entry._token is not None
