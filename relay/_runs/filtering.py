"""Criteria that select runs, as plain data that can be serialized or translated to a query."""

import heapq
import math
import operator
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, Self

import attrs

from relay._atof.text import to_text
from relay._runs.run import Run
lazy from relay._runs.search import MIN_ID_QUERY_LENGTH, contains_texts
lazy from relay._runs.summary import RunSummary

STATUSES = "completed", "error", "cancelled", "paused", "incomplete", "running"
NUMERIC_FIELDS = "start", "seconds", "cost", "tokens", "failures"
TEXT_FIELDS = "id", "name", "status", "session_id"

_EQUALITY_OPERATORS = ("=", "!=")
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
}
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NUMBER_SUFFIXES = {"": 1, "k": 1e3, "%": 0.01, "ms": 1e-3, "s": 1, "min": 60, "h": 3600}
# A longer key would take an overflow page in the store's index for each run.
_MAX_SORT_CHARACTERS = 120
_EPOCH = datetime.fromtimestamp(0, UTC)


#: A filter or a sort order reads only the attributes that these have in common.
type RunFields = Run | RunSummary


def get_field(run: RunFields, name: str) -> Any:
    """Return the built-in field `name`, or None if its value is unknown or it does not exist."""
    match name:
        case "cost":
            cost = run.totals.known_cost
            return cost and round(cost, 10)
        case "tokens":
            counts = run.totals.prompt_tokens, run.totals.completion_tokens
            return None if counts == (None, None) else sum(filter(None, counts))
        case "failures":
            return run.totals.failures
    return getattr(run, name, None) if name in (*NUMERIC_FIELDS, *TEXT_FIELDS, "question") else None


def get_sort_value(run: RunFields, key: str) -> Any:
    """Return the value of a `SortOrder.key`, or None. The viewer adds ``question`` and ``tags``."""
    if key == "question":
        return get_field(run, key)[:_MAX_SORT_CHARACTERS]
    if key == "tags":
        text = " ".join(f"{name}={to_text(tag)}" for name, tag in run.tags.items())
        return text[:_MAX_SORT_CHARACTERS] or None
    kind, _, name = key.partition(":")
    values = {"score": run.scores, "tag": run.tags}.get(kind)
    return get_field(run, kind) if values is None else values.get(name)


def parse_number(text: str) -> float | None:
    """Parse ``0.5``, ``$0.01``, ``1,000``, ``2k``, ``500ms`` or ``true``. Otherwise return None."""
    text = text.lower()
    if match := re.fullmatch(
        r"\$?([-+]?(?:\d{1,3}(?:,\d{3})+|[\d_]*)\.?\d*(?:e[-+]?\d+)?)(.*)", text
    ):
        try:
            return float(match[1].replace(",", "")) * _NUMBER_SUFFIXES[match[2]]
        except ValueError, KeyError:
            pass
    return {"true": 1.0, "false": 0.0}.get(text)


@attrs.frozen
class TagCondition:
    """Requires the tag `key` to equal `value` or, if the tag is a list, to contain it.

    A tag that is not a string is compared as JSON text.
    """

    key: str
    value: str

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse ``KEY=VALUE``. Raises `ValueError` for any other syntax."""
        key, separator, value = text.partition("=")
        if not separator:
            raise ValueError(f"expected KEY=VALUE, not {text!r}")
        return cls(key, value)

    def matches(self, tags: Mapping[str, object]) -> bool:
        tag = tags.get(self.key, [])
        return self.value in map(to_text, tag if type(tag) is list else [tag])


@attrs.frozen
class ScoreCondition:
    """Compares the score `name` with `operand`. A missing score never matches.

    A string score is compared with `operand` itself, and only for equality or inequality. A numeric
    or boolean score is compared with `numeric_operand`.
    """

    name: str
    operator: str
    operand: str

    def __attrs_post_init__(self) -> None:
        if self.operator not in _OPERATORS:
            raise ValueError(f"operator must be one of {list(_OPERATORS)}, not {self.operator!r}")
        if self.operator not in _EQUALITY_OPERATORS and self.numeric_operand is None:
            raise ValueError(f"operator {self.operator} requires a number, not {self.operand!r}")

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse a comparison such as ``reward>=0.5``. Raises `ValueError` if it is invalid."""
        if not (match := re.fullmatch(r"\s*(.+?)\s*(>=|<=|!=|==|=|>|<)\s*(.+?)\s*", text)):
            raise ValueError(f"expected a quoted comparison such as 'reward>=0.5', not {text!r}")
        name, symbol, operand = match.groups()
        return cls(name, "=" if symbol == "==" else symbol, operand)

    @property
    def numeric_operand(self) -> float | None:
        """`operand` as a number, with true as 1 and false as 0. None if it is not numeric."""
        try:
            return float(self.operand)
        except ValueError:
            return {"true": 1.0, "false": 0.0}.get(self.operand.lower())

    def matches(self, scores: Mapping[str, float | bool | str]) -> bool:
        score, compare = scores.get(self.name), _OPERATORS[self.operator]
        if isinstance(score, str):
            return self.operator in _EQUALITY_OPERATORS and compare(score, self.operand)
        return score is not None and compare(score, self.numeric_operand)


@attrs.frozen
class Comparison:
    """Compares the score `name` with `operand`, or else that tag, or else that built-in field.

    A run that has none of them never matches.
    """

    name: str
    operator: str
    operand: str

    def matches(self, run: RunFields) -> bool:
        value = run.scores.get(self.name, run.tags.get(self.name))
        value = get_field(run, self.name) if value is None else value
        if value is None:
            return False
        combine = all if self.operator == "!=" else any
        return combine(map(self._compare_value, value if type(value) is list else [value]))

    def _compare_value(self, value: object) -> bool:
        compare, text = _OPERATORS[self.operator], to_text(value)
        is_equality = self.operator in _EQUALITY_OPERATORS
        # As numbers, the versions "1.10" and "1.1" would be equal, and so would long ids.
        if is_equality and (type(value) is str or (type(value) is int and self.operand.isdigit())):
            return compare(text, self.operand)
        number, operand = parse_number(text), parse_number(self.operand)
        if number is not None and operand is not None:
            return compare(number, operand)
        is_comparable = is_equality or (type(value) is str and operand is None)
        return is_comparable and compare(text, self.operand)


@attrs.frozen
class SortOrder:
    """Orders runs by a built-in field, ``score:NAME`` or ``tag:KEY``.

    Runs without a value come last, and ties are in order of start time.
    """

    key: str
    is_descending: bool = False

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse ``KEY``, ``KEY:asc`` or ``KEY:desc``. Numbers descend by default, and text ascends.

        Raises `ValueError` for an unknown key.
        """
        key, _, direction = text.rpartition(":")
        if direction not in ("asc", "desc"):
            key, direction = text, ""
        fields = *NUMERIC_FIELDS, *TEXT_FIELDS
        if key not in fields and not re.fullmatch(r"(score|tag):.+", key):
            raise ValueError(
                f"expected {', '.join(fields)}, score:NAME or tag:KEY, "
                f"optionally followed by :asc or :desc, not {text!r}"
            )
        is_numeric = key in NUMERIC_FIELDS or key.startswith("score:")
        return cls(key, direction == "desc" if direction else is_numeric)

    def compute_key(self, run: RunFields) -> tuple[Any, ...]:
        """Return a key by which `run` sorts ascending, or descending if `is_descending`."""
        value = get_sort_value(run, self.key)
        sign = -1 if self.is_descending else 1
        tie_breaker = sign * (run.start or math.inf)
        if value is None:
            return 2 * sign, 0, tie_breaker
        if isinstance(value, int | float):
            return 0, value, tie_breaker
        return sign, to_text(value).casefold(), tie_breaker


@attrs.frozen(kw_only=True)
class RunFilter:
    """Selects the runs that satisfy every criterion that is set. The default matches any run."""

    #: The run's name or id, or a prefix or suffix of its id of at least `MIN_ID_QUERY_LENGTH`.
    name_or_id: str | None = None
    tags: tuple[TagCondition, ...] = ()
    scores: tuple[ScoreCondition, ...] = ()
    #: The inclusive lower bound of `Run.start`, in microseconds since the epoch.
    since: int | None = None
    #: The exclusive upper bound. A run without a start time satisfies neither bound.
    until: int | None = None
    #: One of `STATUSES`.
    status: str | None = None
    session_id: str | None = None
    comparisons: tuple[Comparison, ...] = ()
    #: Queries that must all occur in the search text of a run.
    text: tuple[str, ...] = ()
    #: None keeps the order of the input, which is by start time.
    sort: SortOrder | None = None
    #: The maximum number of runs, applied after `sort`.
    limit: int | None = None

    def matches(self, run: Run, *, include_subagents: bool = False) -> bool:
        """Whether `run` is selected. With `include_subagents`, `name_or_id` may match any agent."""
        is_subagent_named = (
            include_subagents
            and self.name_or_id
            and any(
                span.category == "agent" and self.matches_name_or_id(span.name, span.uuid)
                for span in run.walk()
            )
        )
        run_filter = attrs.evolve(self, name_or_id=None) if is_subagent_named else self
        return run_filter.matches_fields(run) and (not self.text or contains_texts(run, self.text))

    def matches_fields(self, run: RunFields) -> bool:
        """Whether a run or its summary satisfies every criterion except `text`."""
        return (
            self.matches_name_or_id(run.name, run.id)
            and all(condition.matches(run.tags) for condition in self.tags)
            and all(condition.matches(run.scores) for condition in self.scores)
            and (self.since is None or (run.start is not None and run.start >= self.since))
            and (self.until is None or (run.start is not None and run.start < self.until))
            and (self.status is None or run.status == self.status)
            and (self.session_id is None or run.session_id == self.session_id)
            and all(comparison.matches(run) for comparison in self.comparisons)
        )

    def sort_and_limit[R: RunFields](self, runs: Iterable[R]) -> Iterator[R]:
        """Apply `sort` and `limit` to runs or summaries. At most `limit` are held in memory."""
        if (order := self.sort) is None:
            return islice(runs, self.limit)
        if self.limit is None:
            return iter(sorted(runs, key=order.compute_key, reverse=order.is_descending))
        select = heapq.nlargest if order.is_descending else heapq.nsmallest
        return iter(select(self.limit, runs, key=order.compute_key))

    def matches_name_or_id(self, name: str, uuid: str) -> bool:
        """Whether a run or an agent with this `name` and `uuid` satisfies `name_or_id`."""
        if not (query := self.name_or_id) or query in (name, uuid):
            return True
        is_abbreviation = uuid.startswith(query) or uuid.endswith(query)
        return is_abbreviation and len(query) >= MIN_ID_QUERY_LENGTH


def parse_time(text: str) -> int:
    """Parse an ISO 8601 time, or an age such as ``2h``, to microseconds since the epoch.

    A time without an offset is in UTC. Raises `ValueError` for any other syntax.
    """
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text):
        age_seconds = float(match[1]) * _SECONDS_PER_UNIT[match[2]]
        return round(max(time.time() - age_seconds, 0) * 1e6)
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"expected an ISO 8601 time or an age such as 2h, not {text!r}") from None
    timestamp = timestamp.replace(tzinfo=timestamp.tzinfo or UTC)
    return (timestamp - _EPOCH) // timedelta(microseconds=1)


def parse_status(text: str) -> str:
    """Return the member of `STATUSES` that `text` names. Raises `ValueError` if there is none."""
    status = {"failed": "error", "canceled": "cancelled"}.get(text.lower(), text.lower())
    if status not in STATUSES:
        raise ValueError(f"expected a status ({', '.join(STATUSES)}), not {text!r}")
    return status
