"""Ends the call of a botocore stream as soon as the program releases it without closing it."""

import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from relay._instrumentation.patching import AnyFunction, patch_attribute
from relay._util.handle import Handle


def install_integration(eventstream: ModuleType) -> Iterator[Handle]:
    yield patch_attribute(eventstream.EventStream, "_create_raw_event_generator", _wrap_generator)


def _wrap_generator(create_generator: AnyFunction) -> AnyFunction:
    def create_without_cycle(stream: Any) -> Any:
        # The stream stores this generator. With a cycle, only the garbage collector would free it.
        return create_generator(weakref.proxy(stream))

    return create_without_cycle
