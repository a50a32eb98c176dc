"""Conversion between times as users write them and Unix timestamps."""

import math
import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np

from cmae_reid.errors import InputError

Time = float | str | datetime

MIN_YEAR, MAX_YEAR = 1900, 4999
MAX_TIMESTAMP = datetime(MAX_YEAR + 1, 1, 1, tzinfo=UTC).timestamp()
MIN_ABSOLUTE_TIMESTAMP = 1e8  # In 1973. A smaller number is an offset in a video, a frame number or a serial date.
_MAX_FORMATTABLE_TIMESTAMP = datetime(9999, 1, 1, tzinfo=UTC).timestamp()

_FORMAT_HINT = "Write it as 2024-05-31T09:30:00 or as seconds since 1970."
_NUMBER = re.compile(r"\d+([.,]\d*)?")
_YEAR_OR_COMPACT_DATE = re.compile(r"(19|20|21)\d\d(\d{4}|\d{10})?")
_ZONE_NAME_BEFORE_OFFSET = re.compile(r"(UTC|GMT) ?(?=[+-]\d)")  # dateutil would invert the sign, as POSIX does.
_ISO_TIME = re.compile(r"\d{4}-(\d\d-\d\d|W\d\d-\d)[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?")
_ISO_DATE = re.compile(r"\d{4}-(\d\d-\d\d|W\d\d(-\d)?)")
_LEADING_DATE = re.compile(
    r"""(?:[^\W\d]+\.?,?\ +)?  # A weekday.
    (?: (?P<year>\d{4}) [-/.:_] (?P<month>\d\d?) [-/.:_] (?P<day>\d\d?) (?!\d)
      | \d\d? [-/.] \d\d? [-/.] \d{4} (?!\d)
      | \d{8}
      | [^:]{0,20}? [^\W\d]{3} [^:]{0,20}? \d{4} (?!\d)  # The name of a month, before the year.
    )""",
    re.VERBOSE,
)
_TIME_OF_DAY = re.compile(
    r"""(?P<prefix> [\s,_:T-]* | ,?\s+at\s+ )
    (?: (?P<hour>\d\d?)
        (?: (?P<separator>[-:._h\ ]) (?P<minute>\d\d?) (?: (?:(?P=separator)|m) (?P<second>\d\d?) )? )?
      | (?P<compact>\d{4}|\d{6})
    )
    (?: [.,] (?P<fraction>\d+) | (?:(?P=separator)|_) (?P<milliseconds>\d{3}) | [hms] )?
    \s* (?P<meridiem> [ap]\.?m\.? )?
    \s* (?: (?P<offset> [+-] (?: \d\d?(?::\d\d)? | \d{4} ) ) (?:\s*\([a-z\ ]+\))? | (?P<zone>[a-z]{1,5}) )?""",
    re.VERBOSE | re.IGNORECASE,
)
_UTC_OFFSET_RANGE = timedelta(hours=-12), timedelta(hours=14)
_CLOCK_TOLERANCE_SECONDS = 600
# These fill the fields that a text omits. Their years differ, so a missing year is detected.
_PERIOD_START, _PERIOD_END = datetime(2000, 1, 1), datetime(2004, 12, 31, 23, 59, 59, 999_999)


def parse_time(text: str, period_end: bool = False) -> float:
    """Return the Unix timestamp of a date, a date and time, or a timestamp. The default zone is the local one.

    Args:
        period_end: Return the last instant of the year, month, day, hour or minute that `text` names, not the first.
    """
    text = text.strip()
    if _NUMBER.fullmatch(text) and not _YEAR_OR_COMPACT_DATE.fullmatch(text):
        return _parse_timestamp(text)
    parsed, has_time_of_day = _parse_date(text, period_end)
    _check_range(parsed, text)
    if not has_time_of_day:  # Even where daylight saving changes at midnight, a day has one first and one last instant.
        return parsed.replace(fold=int(period_end)).timestamp()
    _check_local_time(parsed, text)
    return parsed.timestamp()


def _check_range(parsed: datetime, text: str) -> None:
    if not MIN_YEAR <= parsed.year <= MAX_YEAR:
        raise InputError(f"The time {text!r} is out of range: the year must be from {MIN_YEAR} to {MAX_YEAR}.")
    if not _UTC_OFFSET_RANGE[0] <= (parsed.utcoffset() or timedelta()) <= _UTC_OFFSET_RANGE[1]:
        raise InputError(f"{text!r} is not a time: no zone has the offset {parsed:%:z}. {_FORMAT_HINT}")


def _check_local_time(parsed: datetime, text: str) -> None:
    """Raise if `parsed` has no zone, and a daylight saving transition repeats or skips it."""
    if parsed.tzinfo is not None:
        return
    first, second = (parsed.replace(fold=fold).timestamp() for fold in (0, 1))
    if first < second:
        raise InputError(
            f"The time {text!r} occurs twice in this machine's zone, where daylight saving ends then. "
            f"Give its UTC offset: {format_time(first)} or {format_time(second)}."
        )
    if first > second:
        raise InputError(
            f"The time {text!r} does not exist in this machine's zone, where daylight saving starts then. "
            "Give its UTC offset, or set the environment variable TZ to the camera's zone."
        )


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


def _normalise_date(text: str) -> str:
    """Return `text` with any time of day after its date as H:M:S, which no parser can take for a UTC offset."""
    text = _ZONE_NAME_BEFORE_OFFSET.sub("", text)
    if not (date := _LEADING_DATE.match(text)):
        return text
    date_text = f"{date['year']}-{date['month']}-{date['day']}" if date["year"] else date[0]
    if not (remainder := text[date.end() :]):
        return date_text
    if not (match := _TIME_OF_DAY.fullmatch(remainder)):
        raise ValueError(text)
    fields = re.findall(r"\d\d", match["compact"] or "") or list(filter(None, match.group("hour", "minute", "second")))
    fraction, offset = match["fraction"] or match["milliseconds"], match["offset"] or ""

    # In 2024-05-01-05:00 the hyphen may start an offset, and in 09-30-15-01 a file's sequence number.
    may_be_date_offset = match["prefix"].endswith("-") and match["separator"] == ":" and len(fields) == 2
    is_iso = match["separator"] == ":" or (match["prefix"] == "T" and not match["separator"])
    may_be_counter = re.fullmatch(r"-(\d\d?|00\d\d)", offset) and not is_iso
    if may_be_date_offset or may_be_counter or (fraction and len(fields) < 3):
        raise ValueError(text)
    clock = ":".join(fields) + (f".{fraction}" if fraction else "")
    if len(fields) == 1 and not match["meridiem"]:
        clock += "h"
    return " ".join(filter(None, [date_text, clock, match["meridiem"], offset, match["zone"]]))


def _parse_date(text: str, period_end: bool) -> tuple[datetime, bool]:
    """Return the start or the end of the period that `text` names, and whether it has a time of day."""
    if not period_end and (_ISO_TIME.fullmatch(text) or _ISO_DATE.fullmatch(text)):
        with suppress(ValueError):
            return datetime.fromisoformat(text), ":" in text  # A hundred times faster than dateutil.
    from dateutil import parser

    try:
        normalised = _normalise_date(text)
        with warnings.catch_warnings(action="error"):  # dateutil only warns of a zone name that it ignores.
            start = parser.parse(normalised, default=_PERIOD_START)
            end = parser.parse(normalised, default=_PERIOD_END)
            day_first = parser.parse(normalised, default=_PERIOD_START, dayfirst=True)
        if start.utcoffset() and not re.search(r"\d:\d|\dh |\d [ap]\.?m", normalised, re.IGNORECASE):
            raise ValueError(text)  # dateutil has taken a hyphen between other fields for the sign of an offset.
    except ValueError, OverflowError, Warning:
        raise InputError(f"{text!r} is not a time. {_FORMAT_HINT}") from None
    if start.year != end.year or f"{start.year:04}" not in text:
        raise InputError(f"{text!r} is not a time with a four-digit year. Write a date, or seconds since 1970.")
    if day_first != start and not normalised.startswith(str(start.year)):
        raise InputError(
            f"{text!r} is not a time with one meaning: it may be {start:%Y-%m-%d} or {day_first:%Y-%m-%d}. "
            "Write the year first."
        )
    return end if period_end else start, start.hour == end.hour


def to_timestamp(time: Time | None, period_end: bool = False) -> float | None:
    """Return the Unix timestamp of a number, a text or a datetime. None and NaN give None."""
    if isinstance(time, str):
        return parse_time(time, period_end)
    if isinstance(time, datetime):
        return _convert_datetime(time)
    if not isinstance(time, int | float | np.integer | np.floating | None):
        raise InputError(f"A time must be seconds since 1970, ISO 8601 text or a datetime, but one is {time!r}.")
    if time is None or math.isnan(time):
        return None
    if not 0 <= time < MAX_TIMESTAMP:
        raise InputError(f"The time {time} is out of range for seconds since 1970. Are these milliseconds?")
    return float(time)


def _convert_datetime(time: datetime) -> float:
    """Return the Unix timestamp. A naive `time` in a repeated hour needs `fold=1`, or to be near the current time."""
    if time.tzinfo is None and MIN_YEAR <= time.year <= MAX_YEAR:
        timestamp = datetime.combine(time.date(), time.time()).timestamp()  # pandas takes a naive Timestamp as UTC.
        if time.fold or abs(timestamp - datetime.now(UTC).timestamp()) < _CLOCK_TOLERANCE_SECONDS:
            return timestamp
    return parse_time(time.isoformat())


def format_time(timestamp: float) -> str:
    """Return ISO 8601 text in the local zone, with its offset, and with milliseconds if there are any."""
    clamped = min(round(timestamp, 3), _MAX_FORMATTABLE_TIMESTAMP)  # Galleries of format 3 can hold the year 9999.
    local = datetime.fromtimestamp(clamped, UTC).astimezone()
    return local.isoformat(timespec="milliseconds" if local.microsecond else "seconds")
