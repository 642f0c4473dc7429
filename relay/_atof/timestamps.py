"""ATOF's two timestamp forms, RFC 3339 text and epoch microseconds."""

import functools
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_YEAR_9999_MICROS = 253_370_764_800_000_000
_parse_datetime = datetime.fromisoformat


def to_micros(timestamp: object) -> int:
    """Return microseconds since the epoch. Raises `ValueError` for anything but the two forms."""
    if type(timestamp) is str:
        try:
            micros = (_parse_datetime(timestamp.upper()) - _EPOCH) // _MICROSECOND
        except TypeError:
            raise ValueError(f"{timestamp!r} has no Z or UTC offset") from None
        except ValueError:
            raise ValueError(f"{timestamp[:40]!r} is not an RFC 3339 time") from None
        timestamp = micros
    if type(timestamp) is int and 0 <= timestamp < _YEAR_9999_MICROS:
        return timestamp
    raise ValueError(
        "expected a time since 1970, as RFC 3339 text or integer microseconds, "
        f"not {timestamp!r:.40}"
    )


def to_datetime(micros: int) -> datetime:
    return _EPOCH + micros * _MICROSECOND


def to_rfc3339(micros: int) -> str:
    seconds, fraction = divmod(micros, 1_000_000)
    return f"{_format_seconds(seconds)}.{str(fraction).zfill(6)}Z"


@functools.lru_cache(256)
def _format_seconds(seconds: int) -> str:
    return to_datetime(seconds * 1_000_000).isoformat().removesuffix("+00:00")
