"""Conversion between times as users write them and Unix timestamps."""

import math
import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from cmae_reid.errors import InputError

Time = float | str | datetime

MIN_YEAR, MAX_YEAR = 1900, 4999
MAX_TIMESTAMP = datetime(MAX_YEAR + 1, 1, 1, tzinfo=UTC).timestamp()
MIN_ABSOLUTE_TIMESTAMP = 1e8  # In 1973. A smaller number is an offset in a video, a frame number or a serial date.
_MAX_FORMATTABLE_TIMESTAMP = datetime(9999, 1, 1, tzinfo=UTC).timestamp()

_NUMBER = re.compile(r"\d+([.,]\d*)?")
_YEAR_OR_COMPACT_DATE = re.compile(r"(19|20|21)\d\d(\d{4}|\d{10})?")
_EXIF_DATE = re.compile(r"^(\d{4}):(\d\d):(\d\d)")
_ZONE_NAME_BEFORE_OFFSET = re.compile(r"(UTC|GMT) ?(?=[+-]\d)")  # dateutil would invert the sign, as POSIX does.
# These fill the fields that a text omits. Their years differ, so a missing year is detected.
_PERIOD_START, _PERIOD_END = datetime(2000, 1, 1), datetime(2004, 12, 31, 23, 59, 59, 999_999)


def parse_time(text: str, period_end: bool = False) -> float:
    """Return the Unix timestamp of a date, a date and time, or a timestamp. The default zone is this machine's.

    Args:
        period_end: Return the last instant of the year, month, day, hour or minute that `text` names, not the first.
    """
    text = text.strip()
    if _NUMBER.fullmatch(text) and not _YEAR_OR_COMPACT_DATE.fullmatch(text):
        return _parse_timestamp(text)
    parsed = _parse_date(text, period_end)
    if not MIN_YEAR <= parsed.year <= MAX_YEAR:
        raise InputError(f"The time {text!r} is out of range: the year must be from {MIN_YEAR} to {MAX_YEAR}.")
    return parsed.timestamp()


def is_absolute_time(text: str) -> bool:
    """Return whether `text` is a date or a Unix timestamp, as opposed to a frame number or an offset in a video."""
    if _NUMBER.fullmatch(text):
        return float(text.replace(",", ".")) >= MIN_ABSOLUTE_TIMESTAMP
    return bool(re.search(r"(?<![\d.])(19|2\d)\d\d", text))


def _parse_timestamp(text: str) -> float:
    timestamp = float(text.replace(",", "."))
    if timestamp >= MAX_TIMESTAMP:
        raise InputError(f"The time {text} is too large for seconds since 1970. Are these milliseconds?")
    if timestamp < MIN_ABSOLUTE_TIMESTAMP:
        raise InputError(
            f"The time {text} is too small for seconds since 1970. It may be a spreadsheet's serial date or an offset "
            "in a video. Write a date, as in 2024-05-31T09:30:00."
        )
    return timestamp


def _parse_date(text: str, period_end: bool) -> datetime:
    if not period_end:
        with suppress(ValueError):
            return datetime.fromisoformat(text)  # A hundred times faster than dateutil.
    from dateutil import parser

    normalised = _ZONE_NAME_BEFORE_OFFSET.sub("", _EXIF_DATE.sub(r"\1-\2-\3", text))
    try:
        with warnings.catch_warnings(action="error"):  # dateutil only warns of a zone name that it ignores.
            start = parser.parse(normalised, default=_PERIOD_START)
            end = parser.parse(normalised, default=_PERIOD_END)
            day_first = parser.parse(normalised, default=_PERIOD_START, dayfirst=True)
    except ValueError, OverflowError, Warning:
        raise InputError(f"{text!r} is not a time. Write it as 2024-05-31T09:30:00 or as seconds since 1970.") from None
    if start.year != end.year or f"{start.year:04}" not in text:
        raise InputError(f"{text!r} is not a time with a four-digit year. Write a date, or seconds since 1970.")
    if day_first != start and not text.startswith(str(start.year)):
        raise InputError(
            f"{text!r} is not a time with one meaning: it may be {start:%Y-%m-%d} or {day_first:%Y-%m-%d}. "
            "Write the year first."
        )
    return end if period_end else start


def to_timestamp(time: Time | None, period_end: bool = False) -> float | None:
    """Return the Unix timestamp of a number, a text or a datetime. None and NaN give None."""
    if isinstance(time, str):
        return parse_time(time, period_end)
    if isinstance(time, datetime):
        return parse_time(time.isoformat())
    if not isinstance(time, int | float | np.integer | np.floating | None):
        raise InputError(f"A time must be seconds since 1970, ISO 8601 text or a datetime, but one is {time!r}.")
    if time is None or math.isnan(time):
        return None
    if not 0 <= time < MAX_TIMESTAMP:
        raise InputError(f"The time {time} is out of range for seconds since 1970. Are these milliseconds?")
    return float(time)


def format_time(timestamp: float) -> str:
    """Return ISO 8601 text in this machine's zone, with its offset, and with milliseconds if there are any."""
    clamped = min(round(timestamp, 3), _MAX_FORMATTABLE_TIMESTAMP)  # Galleries of format 3 can hold the year 9999.
    local = datetime.fromtimestamp(clamped, UTC).astimezone()
    return local.isoformat(timespec="milliseconds" if local.microsecond else "seconds")
