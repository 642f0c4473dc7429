"""Rebuilds a function's result or exception from its recorded span."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from relay._providers.synthesis import split_into_chunks
from relay._replay.misses import LossyResultError
from relay._spans.span import Span
from relay._values.snapshot import to_json_value
lazy from relay._replay.structuring import structure_result

_match_os_error = re.compile(r"\[Errno (-?\d+)\] ([^:]*)").match


def rebuild_function_result(span: Span, function: object) -> Any:
    """Return a model function's recorded result, converted to its return annotation if possible."""
    if span.first_token is not None and type(span.output) is dict:
        return split_into_chunks(span.output, span.input)
    value = to_json_value(span.output)
    with contextlib.suppress(LossyResultError):
        return structure_result(value, function)
    return value


def rebuild_exception(span: Span) -> Exception:
    """Rebuild a recorded error, so that the program's ``except`` clauses catch it again.

    The log has only the class name. The result inherits from every loaded class with that name.
    """
    name, message = (str((span.error or {}).get(key, "Error")) for key in ("type", "message"))
    candidates = [cls for cls in dict.fromkeys(_walk_subclasses(Exception)) if cls.__name__ == name]
    candidates = [cls for cls in candidates if cls.__module__ != __name__] or [RuntimeError]
    leaf_types = tuple(
        cls
        for cls in candidates
        if not any(other_cls is not cls and issubclass(other_cls, cls) for other_cls in candidates)
    )
    # The class's own methods may need arguments and attributes that were not recorded.
    namespace = {
        "__init__": Exception.__init__,
        "__str__": lambda _: message,
        "__module__": __name__,
    }
    for bases in (leaf_types, leaf_types[:1]):
        with contextlib.suppress(TypeError):
            error: Exception = type(name, bases, namespace)(message)
            if isinstance(error, OSError) and (match := _match_os_error(message)):
                error.errno, error.strerror = int(match[1]), match[2]
            return error
    return RuntimeError(f"{name}: {message}")


def _walk_subclasses(base: type) -> Iterator[type]:
    yield base
    subclasses: list[type] = type.__subclasses__(base)
    for subclass in subclasses:
        yield from _walk_subclasses(subclass)
