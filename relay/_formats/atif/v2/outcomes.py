"""Translates times, errors and stop reasons between ATIF v1.7 and v2.0."""

import math
from typing import Any

from relay._atof.constants import Json
from relay._atof.timestamps import to_micros, to_rfc3339
from relay._formats.atif.parts import parse_timestamp
from relay._formats.atif.v2.vocabulary import CALL_STATUSES, STOP_REASON_EXTRAS
from relay._providers.finish_reasons import classify_finish_reason
from relay._util.dicts import ensure_dict, get_nonempty_string, omit_keys, omit_nulls

_FAILED_STOP_REASONS = {"error": "errored", "cancelled": "cancelled"}


def move_outcome(
    extra: Json,
    fields: Json,
    implied_status: str,
    *,
    has_start_time: bool = True,
    has_end_time: bool = True,
) -> float | None:
    """Move the times and the error from `extra` to `fields`, and return the milliseconds taken.

    The status is removed if it is `implied_status`, which a reader infers from `fields`.
    """
    if implied_status == "error" and type(error := extra.get("error")) is dict:
        texts = {key: error[key] for key in ("type", "message") if type(error.get(key)) is str}
        if texts:
            fields["error"] = omit_nulls(
                {"code": texts.get("type"), "message": texts.get("message")}
            )
            extra["error"] = omit_keys(error, *texts)
            if not extra["error"]:
                del extra["error"]
    if type(extra.get("invocation")) is not dict:
        return None
    extra["invocation"] = invocation = extra["invocation"].copy()
    if invocation.get("status") == implied_status and (
        implied_status != "error" or fields.keys() & {"error", "errored", "stop_reason", "agent"}
    ):
        del invocation["status"]
    start, end = _get_times(invocation)
    if start is not None and has_start_time:
        fields["start_time"] = to_rfc3339(start)
        del invocation["start_timestamp"]
    if end is not None and has_end_time:
        fields["end_time"] = to_rfc3339(end)
        del invocation["end_timestamp"]
    return None if start is None or end is None else (end - start) / 1000


def _get_times(invocation: Json) -> tuple[int | None, int | None]:
    """Return the start and the end in microseconds. A start after the end counts as unknown."""
    start = _parse_seconds(invocation.get("start_timestamp"))
    end = _parse_seconds(invocation.get("end_timestamp"))
    return None if start is not None and end is not None and start > end else start, end


def _parse_seconds(seconds: Any) -> int | None:
    try:
        return to_micros(round(seconds * 1e6)) if type(seconds) in (int, float) else None
    except ValueError, OverflowError:
        return None


def select_start_times(v1_steps: list[Json]) -> list[bool]:
    """Return whether each step may have a ``start_time``, since those must not decrease.

    Steps can overlap. One with a duration takes precedence, as the other's ``end_time`` suffices.
    """
    span_starts: list[int | None] = []
    latest_start = 0
    for step in v1_steps:
        invocation = ensure_dict(ensure_dict(step.get("extra")).get("invocation"))
        start = _get_times(invocation)[0] if invocation else None
        span_starts.append(start if start is not None and start >= latest_start else None)
        latest_start = span_starts[-1] or latest_start
    upper_bounds = [math.inf]
    for start in reversed(span_starts):
        upper_bounds.append(upper_bounds[-1] if start is None else start)
    flags, latest_start = [], 0
    for step, start, upper_bound in zip(v1_steps, span_starts, upper_bounds[:0:-1], strict=True):
        if "timestamp" in step and "invocation" not in (step.get("extra") or ()):
            start = parse_timestamp(step["timestamp"])
        flags.append(start is not None and latest_start <= start <= upper_bound)
        latest_start = start if start and flags[-1] else latest_start
    return flags


def move_stop_reason(extra: Json, step: Json, status: object, *, has_tool_calls: bool) -> None:
    if status != "completed":
        if stop_reason := _FAILED_STOP_REASONS.get(str(status)):
            step.setdefault("stop_reason", stop_reason)
        return
    finish_reason = get_nonempty_string(extra.get("finish_reason") or extra.get("stop_reason"))
    is_refusal = extra.get("is_refusal") is True
    early_stop = "refused" if is_refusal else classify_finish_reason(finish_reason)
    if early_stop == "truncated":
        stop_reason = "context_limit" if "context" in str(finish_reason) else "max_tokens"
    else:
        stop_reason = early_stop or ("tools" if has_tool_calls else "completed")
    stop_reason = step.setdefault("stop_reason", stop_reason)
    for key, value in STOP_REASON_EXTRAS.get(stop_reason, {}).items():
        if extra.setdefault(key, None) == value:
            del extra[key]


def read_outcome(fields: Json, extra: Json, status: str, *, is_required: bool = True) -> None:
    """Move the times and the error from `fields` to `extra`, and default its status to `status`.

    Unless `is_required`, an ``invocation`` that would have only the status is omitted.
    """
    invocation: Json = {}
    for bound in ("start", "end"):
        if (micros := parse_timestamp(fields.pop(f"{bound}_time", None))) is not None:
            invocation[f"{bound}_timestamp"] = micros / 1e6
    if is_required or invocation or "invocation" in extra:
        extra["invocation"] = {"status": status} | invocation | ensure_dict(extra.get("invocation"))
    if error := fields.pop("error", None):
        error = omit_nulls({"type": error.get("code")} | omit_keys(error, "code"))
        extra["error"] = error | ensure_dict(extra.get("error"))


def find_response_time(step: Json) -> str | None:
    """Return when the model call of `step` ended, if the step's `end_time` includes its actions."""
    actions = step.get("actions") or ()
    action_times = [action["start_time"] for action in actions if action.get("start_time")]
    if not (actions and step.get("start_time") and step.get("end_time")):
        return None
    try:
        start, end = to_micros(step["start_time"]), to_micros(step["end_time"])
        response_time = min(map(to_micros, action_times), default=end)
    except ValueError:  # Such as year 1, which is the zero value of some languages.
        return None
    if (milliseconds := ensure_dict(step.get("metrics")).get("duration_ms")) is not None:
        response_time = start + round(milliseconds * 1000)
    return to_rfc3339(response_time) if start <= response_time < end else None


def read_stop_reason(fields: Json, extra: Json, *, has_results: bool) -> None:
    stop_reason = fields.get("stop_reason")
    status = CALL_STATUSES.get(stop_reason or "", "error" if "error" in fields else "completed")
    if has_results and "invocation" not in extra:
        # The model call completed, since its tools ran. The turn was interrupted afterwards.
        status = "completed"
    if stop_reason in STOP_REASON_EXTRAS or (status != "completed" and stop_reason != "timed_out"):
        fields.pop("stop_reason", None)
    for key, value in STOP_REASON_EXTRAS.get(stop_reason, {}).items():
        if extra.setdefault(key, value) is None:
            del extra[key]
    has_duration = fields.get("start_time") not in (None, fields.get("end_time"))
    if status != "completed" or "error" in fields or has_duration or "invocation" in extra:
        if "start_timestamp" in ensure_dict(extra.get("invocation")):
            fields.pop("start_time", None)
        read_outcome(fields, extra, status)
