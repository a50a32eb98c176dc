"""The row that every reader of a tracker's output produces."""

import math
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

from cmae_reid.errors import InputError

COLUMN_NAMES = "frame, id, left, top, width, height"
UNKNOWN = -1
_ID_MODULUS = 2**64
_MIN_UNTRACKED_ID = -(2**31)


class BoxRow(NamedTuple):
    """One box. Any of `track`, `class_id` and `visibility` may be `UNKNOWN`.

    Attributes:
        box_format: The format of `coordinates`, if the file declares it.
        class_name: The name of the class, if the file has one.
        column_count: The number of cells in a MOTChallenge line, which distinguishes some of its dialects.
    """

    frame: float
    track: int
    coordinates: list[float]
    confidence: float = 1.0
    class_id: float = UNKNOWN
    visibility: float = UNKNOWN
    box_format: str | None = None
    class_name: str = ""
    column_count: int = 0


def parse_track_id(cell: str, location: str) -> int:
    """Return an unsigned 64-bit id, or `UNKNOWN` for an untracked box. A float would merge ids above 2**53."""
    try:
        number = Decimal(cell or "NaN")
    except InvalidOperation:
        raise InputError(f"{location}: expected the numbers {COLUMN_NAMES}, but the id is {cell[:40]!r}.") from None
    if number.is_nan():
        return UNKNOWN
    if not -_ID_MODULUS // 2 <= number < _ID_MODULUS or number != int(number):
        raise InputError(f"{location}: ids must be whole numbers of at most 64 bits. The columns are {COLUMN_NAMES}.")
    if int(number.as_tuple().exponent) > 0:
        raise InputError(f"{location}: the id {cell} has lost digits, as in a spreadsheet. Give the original file.")
    track = int(number) % _ID_MODULUS
    return UNKNOWN if track >= _ID_MODULUS + _MIN_UNTRACKED_ID else track  # -1, signed or not, and similar sentinels.


def validate_row(row: BoxRow, location: str) -> BoxRow:
    if not all(math.isfinite(value) and abs(value) < 2**53 for value in (row.frame, *row.coordinates, row.confidence)):
        raise InputError(f"{location}: a value is not a finite number. Correct or remove the line.")
    if row.frame < 0 or not row.frame.is_integer():
        raise InputError(f"{location}: frames must be non-negative whole numbers. The columns are {COLUMN_NAMES}.")
    return row
