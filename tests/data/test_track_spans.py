"""The columns start, end, video, frame, first_frame and last_frame of manifests and feature files."""

import numpy as np
import pytest

from cmae_reid import CMAEError
from cmae_reid.data.sources import read_source

START, END = "2024-05-01T09:30:00Z", "2024-05-01T09:30:05Z"


@pytest.fixture(params=["manifest", "features"])
def read_sample(request, tmp_path):
    def write_and_read(**columns):
        if request.param == "features":
            arrays = {name: [value] for name, value in columns.items()}
            np.savez(path := tmp_path / "site.npz", features=np.ones((1, 4)), **arrays)
        else:
            (tmp_path / "a.png").touch()
            path = tmp_path / "site.csv"
            path.write_text(f"path,{','.join(columns)}\na.png,{','.join(map(str, columns.values()))}\n")
        return read_source(path).samples[0]

    return write_and_read


def test_read_source_reads_span_columns(read_sample, caplog):
    sample = read_sample(start=START, end=END, video="a.mp4", first_frame=3, last_frame=9.0)
    assert (sample.start_time, sample.end_time, sample.frame_span) == (1714555800, 1714555805, ("a.mp4", 3, 9))
    assert sample.time is None
    assert not caplog.messages


@pytest.mark.parametrize(
    "columns", [{"start": 2000, "end": 2024}, {"start": "00:01:02", "end": "00:01:09"}, {"start": START}, {"frame": 3}]
)
def test_read_source_reports_unrelated_columns_as_unused(read_sample, caplog, columns):
    sample = read_sample(**columns)
    assert (sample.start_time, sample.end_time, sample.frame_span) == (None, None, None)
    assert all(name in caplog.text for name in columns)


def test_read_source_refuses_reversed_span(read_sample):
    with pytest.raises(CMAEError, match="before start"):
        read_sample(start=END, end=START)
    with pytest.raises(CMAEError, match="before first_frame"):
        read_sample(video="a.mp4", first_frame=9, last_frame=3)
