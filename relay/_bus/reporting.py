"""Logs Relay's warnings to the ``relay`` logger, rate-limited and redacted."""

import time
lazy import logging
lazy import traceback

lazy from relay._redaction.redactor import get_configured_redactor, get_default_redactor

_LOG_INTERVAL = 30.0
# Maps a topic to the earliest time of its next warning and the count of suppressed ones.
_topics: dict[object, tuple[float, int]] = {}


def log_warning(
    topic: object,
    message: str,
    error: BaseException | None = None,
    *,
    include_traceback: bool = False,
) -> None:
    """Log `message`, unless `topic` was logged within the last `_LOG_INTERVAL` seconds."""

    now = time.monotonic()
    next_log_time, suppressed_count = _topics.get(topic, (0.0, 0))
    if now < next_log_time:
        _topics[topic] = next_log_time, suppressed_count + 1
        return
    if len(_topics) > 1000:
        _topics.clear()
    _topics[topic] = now + _LOG_INTERVAL, 0
    if suppressed_count:
        message += f" (and {suppressed_count} more like it)"
    # Passing exc_info instead would let the exception's text reach handlers unredacted.
    if error and include_traceback:
        message += "\n" + "".join(traceback.format_exception(error)).rstrip()
    elif error:
        message += ": " + traceback.format_exception_only(error)[-1].rstrip()
    redactor = get_configured_redactor() or get_default_redactor()
    logging.getLogger("relay").warning("%s", redactor.redact_message(message))


def report_bug(operation: str, error: BaseException) -> None:
    """Log an internal `error` from `operation`, which must not propagate to the program."""
    log_warning(
        (operation, type(error)),
        f"Relay failed internally while {operation}",
        error,
        include_traceback=True,
    )
