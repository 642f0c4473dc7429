"""The options that decide how a scope is recorded."""

import dataclasses
import functools
from typing import Any, Final

import orjson

from relay._atof.encoding import NULL
from relay._values.snapshot import take_snapshot

#: The default of a parameter for which None is a meaningful value.
UNSET: Any = sentinel("UNSET")


# Each scope reads these fields, and slots are read three times faster than a named tuple's fields.
# They are `Final` because ``frozen=True`` would triple the cost of construction.
@dataclasses.dataclass(slots=True, eq=False)
class ScopeOptions:
    """How a scope is recorded. The fields that are bytes hold encoded JSON."""

    attributes: Final[bytes] = b"[]"
    profile: Final[bytes] = NULL
    schema: Final[bytes] = NULL
    capture: Final[bool] = True
    exclude: Final[frozenset[str]] = frozenset()

    def add_attribute(self, flag: str) -> ScopeOptions:
        return dataclasses.replace(
            self, attributes=orjson.dumps(sorted({*orjson.loads(self.attributes), flag}))
        )


DEFAULT_OPTIONS = ScopeOptions()


@functools.lru_cache(256)
def encode_schema(name: str | None, version: str = "1") -> bytes:
    return take_snapshot({"name": name, "version": version}) if name else NULL
