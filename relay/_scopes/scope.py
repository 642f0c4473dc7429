"""The public `Scope`."""

from collections.abc import Callable
from typing import Any, Self, cast

from relay._scopes.decorators import decorate_function
from relay._scopes.lifecycle import BaseScope
from relay._scopes.stack import get_current_entry
lazy from relay._scopes.streams import wrap_stream


class Scope(BaseScope):
    """One unit of work, which is recorded as a start event and an end event.

    `relay.scope`, `relay.agent`, `relay.llm` and `relay.tool` make scopes. Use one in a ``with`` or
    ``async with`` block, where it is the parent of the scopes that start inside, or call `start`
    and `end`. A scope can be entered only once; a second time raises `RuntimeError`. As a
    decorator, it makes a new scope for each call of a function, a coroutine function or a generator
    function.

    An exception that passes through a scope is recorded, and propagates unchanged. A scope that is
    still open when the process exits is recorded as cancelled.

    Attributes:
        name: The scope's name.
        category: Its ATOF category, such as ``"agent"``, ``"llm"`` or ``"tool"``.
        output: What the work produced. Assign it before the scope ends, which is when it is copied.
    """

    __slots__ = ()

    def stream[S](self, chunks: S) -> S:
        """Return a sync or async stream that yields `chunks` unchanged, and records them.

        The scope starts now, if it has not yet. Its `output` is assembled from the chunks that the
        caller reads: a provider's chunks become its complete response, text is joined, and anything
        else is listed. Unless a ``with`` block holds the scope, it ends when the stream ends,
        fails, or is closed or dropped.

        Raises:
            TypeError: `chunks` cannot be iterated, for example because it has not been awaited.
        """
        return wrap_stream(self, chunks)

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        return cast(F, decorate_function(self, function))

    def __repr__(self) -> str:
        return f"<relay.Scope {self.category} {self.name!r}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Frameworks copy the state they are given, and a scope is an identity.


def current() -> Scope | None:
    """Return the innermost `Scope` around the calling code, or None if there is none.

    Each task and each thread has its own current scope. A task inherits it from the code that
    created the task. A thread does so only under `relay.instrument`, or through `relay.bind`.
    """
    return cast("Scope | None", get_current_entry())
