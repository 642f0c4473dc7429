"""Lets a replay answer an Anthropic client that was created earlier, without an API key.

The client reads its key when it is created, but checks for one only when it builds a request.
"""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._util.handle import Handle


def install_integration(module: ModuleType) -> Iterator[Handle]:
    for client_class in (module.Anthropic, module.AsyncAnthropic):
        yield patch_attribute(client_class, "_validate_headers", _wrap_validation)


def _wrap_validation(original: AnyFunction) -> AnyFunction:
    def validate_headers(*args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(TypeError):
            original(*args, **kwargs)

    return validate_headers
