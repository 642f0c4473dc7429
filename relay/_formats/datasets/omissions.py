"""The reasons why a response or a row is not in a data set."""

from collections.abc import Callable, Iterable, Iterator
from collections.abc import Set as AbstractSet
from typing import NamedTuple

from relay._atof.constants import Json
from relay._util.plurals import format_quantity

NOT_RECORDED = "the request or the response was not recorded in full"
REDACTED_TEXT = "the request or the response has redacted text"
REPLAYED = "a replay or an intercept supplied the response"
TRUNCATED = "the response was truncated or interrupted"
REFUSED = "the response was blocked or refused"
PREFILLED = "the response continues a prefilled message"
MISSING_HISTORY = "the history is stored at the provider, and is not in this run"
HIDDEN_RESULT = "the provider ran a tool and did not return its result as text"


class Omission(NamedTuple):
    """What an exporter yields in place of data that it cannot write exactly."""

    reason: str
    #: The singular noun for what was omitted.
    unit: str = "response"
    #: The verb for the report. Any other than ``omitted`` is a notice, and means no loss of data.
    action: str = "omitted"


class InexactError(Exception):
    """A payload has no exact form in a row. The message is the reason for the omission."""


def create_unsupported_error(kind: str, name: object) -> InexactError:
    return InexactError(f"a row cannot express the {kind} {str(name)[:60]!r}")


def check_keys(data: Json, known_keys: AbstractSet[str]) -> None:
    """Raise `InexactError` if `data` has a non-empty value whose key is not in `known_keys`."""
    if not data.keys() <= known_keys:
        for key, value in data.items():
            if value and key not in known_keys:
                raise create_unsupported_error("field", key)


def format_omission(omission: Omission, count: int) -> str:
    return f"{omission.action} {format_quantity(count, omission.unit)}: {omission.reason}"


def filter_rows(
    items: Iterable[Json | Omission], on_omission: Callable[[str], object] | None
) -> Iterator[Json]:
    """Yield the rows among `items`, and pass the reason for each omission to `on_omission`."""
    for item in items:
        if not isinstance(item, Omission):
            yield item
        elif on_omission and item.action == "omitted":
            on_omission(item.reason)
