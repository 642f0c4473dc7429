"""Regular expressions that are compiled on first use. Compiling all of them takes about 40 ms."""

import functools
import re
from collections.abc import Callable
from typing import cast


def compile_lazily[Text: (str, bytes)](pattern: Text, flags: int = 0) -> re.Pattern[Text]:
    """Return a proxy for `re.compile(pattern, flags)` that has only its methods.

    Reading a method does not compile `pattern`; the first call of the method does.
    """
    return cast("re.Pattern[Text]", _LazyPattern(functools.partial(re.compile, pattern, flags)))


class _LazyPattern:
    def __init__(self, compile_pattern: Callable[[], object]) -> None:
        self._compile_pattern = compile_pattern

    def __getattr__(self, name: str) -> Callable[..., object]:
        if name.startswith("_") or not callable(getattr(re.Pattern, name)):
            raise AttributeError(f"A lazily compiled pattern has no attribute {name!r}")

        # There is no lock for a fork or a signal handler to find held. Concurrent first calls each
        # compile the pattern, and store equivalent methods.
        def compile_and_call(*args: object, **kwargs: object) -> object:
            method = getattr(self._compile_pattern(), name)
            # Callers keep `proxy`, so its target is replaced in place: later calls run only C code.
            state = method, (), proxy.keywords, vars(proxy)
            proxy.__setstate__(state)  # type: ignore[attr-defined]
            return method(*args, **kwargs)

        proxy = functools.partial(compile_and_call)
        # This also keeps `compile_and_call` alive for a thread that is about to call it.
        vars(proxy)["initial_target"] = compile_and_call
        setattr(self, name, proxy)
        return proxy
