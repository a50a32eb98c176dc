"""From the columns that `TrackLinker.fit` takes to samples."""

from typing import Any

import numpy as np

from cmae_reid.arrays import format_label
from cmae_reid.data.samples import Sample
from cmae_reid.data.times import to_timestamp
from cmae_reid.errors import InputError


def create_samples(row_count: int, camid: Any, track: Any, time: Any, pid: Any) -> list[Sample]:
    """Return a sample for each row. A column is None, one value for all the rows, or one for each."""
    if not row_count:
        raise InputError("X has no rows. Give at least one code.")
    columns = {"pid": pid, "camid": camid, "track": track}
    labels = [list(map(format_label, _broadcast_column(values, name, row_count))) for name, values in columns.items()]
    times = [
        None if format_label(value) is None else to_timestamp(value)
        for value in _broadcast_column(time, "time", row_count)
    ]
    return list(map(Sample, map(str, range(row_count)), *labels, times, strict=True))


def _broadcast_column(values: Any, name: str, row_count: int) -> list[Any]:
    column = np.asarray(values)
    if column.dtype.kind == "M":  # Microseconds convert to `datetime`, and nanoseconds to integers.
        column = column.astype("datetime64[us]")
    elif column.dtype.kind == "U":  # NumPy turns the numbers and NaN beside a string into strings.
        column = np.asarray(values, object)
    if column.shape not in ((), (row_count,)):
        raise InputError(f"{name} has shape {column.shape} for {row_count} rows. Give one value, or one for each row.")
    return np.broadcast_to(column, row_count).tolist()
