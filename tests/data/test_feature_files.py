import numpy as np
import pytest
import torch

from cmae_reid import CMAEError, evaluate
from cmae_reid.arrays import encode_labels
from cmae_reid.data.feature_files import is_row_key
from cmae_reid.data.sources import read_bridge, read_source

ROWS = np.eye(3)


@pytest.fixture
def saved(tmp_path):
    def save_arrays(name="a", features=ROWS, **arrays):
        np.savez(tmp_path / name, features=features, **arrays)
        return tmp_path / f"{name}.npz"

    return save_arrays


def test_feature_file_is_read_with_labels(saved, tmp_path):
    samples = read_source(saved(pid=[4, -1, 4], keys=["x", "y", "z"])).samples
    assert [(sample.key, sample.pid) for sample in samples] == [("x", "4"), ("y", None), ("z", "4")]
    assert [is_row_key(key) for key in (read_source(saved()).samples[0].key, "x")] == [True, False]
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    with pytest.raises(CMAEError, match="not a NumPy file of numbers"):
        read_source(tmp_path / "pickled.npy")


@pytest.mark.parametrize("names", [("pid", "camid"), ("pids", "camids"), ("person_ids", "Camera")])
@pytest.mark.parametrize(
    "values",
    [[4, -1, 5], [4.0, np.nan, 5.0], ["4", "", "5"], [b"4", b"nan", b"5"], [[4], [-1], [5]], ["4.0", "nan", "5.0"]],
)
def test_feature_file_accepts_label_synonyms_and_types(saved, names, values):
    samples = read_source(saved(**dict.fromkeys(names, values))).samples
    assert [(sample.pid, sample.camid) for sample in samples] == [("4", "4"), (None, None), ("5", "5")]


def test_feature_file_reads_bytes_tracks_and_times(saved):
    times = np.array(["2024-05-01T09:30:00", "NaT", "2024-05-01T09:30:02"], "datetime64[ns]")
    first, second, third = read_source(saved(pid=["zoë".encode()] * 3, tracks=[1, 1, 2], time=times)).samples
    assert (first.pid, first.track, second.time, third.time - first.time) == ("zoë", "1", None, 2)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"keys": ["x", "y", "x"]}, "key 'x' 2 times"),
        ({"pid": [1, 2]}, "one value for each of 3"),
        ({"pid": np.float16([2049, 2050, 2051])}, "too coarse"),
        ({"time": np.float32([1714555800] * 3)}, "too coarse"),
        ({"pids": [1, 2, 3], "people": [1, 1, 1]}, "pids and people"),
        ({"pid": np.array(["a", None, "b"])}, r"astype\(str\)"),
        ({"pid": [1, 2, 2], "track": [1, 1, 1]}, "shows both"),
    ],
)
def test_feature_file_names_cause_of_ambiguous_arrays(saved, arrays, message):
    with pytest.raises(CMAEError, match=message):
        read_source(saved(**arrays))


def test_feature_file_names_unused_array(saved, caplog):
    read_source(saved(jersey=[1, 2, 3]))
    assert "jersey in" in caplog.text


@pytest.mark.parametrize("pattern", ["high/{}.jpg", "low/x8/{}.png"])
def test_bridge_rows_follow_gallery_order(saved, pattern):
    gallery = read_source(saved(keys=[f"high/{name}.jpg" for name in "xyz"]))
    bridge = saved("b", ROWS[[2, 0, 1]] / 2, keys=[pattern.format(name) for name in "zxy"])
    np.testing.assert_array_equal(read_bridge(bridge, gallery), ROWS / 2)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"keys": ["x", "y", "w"]}, "lacks the gallery's key 'z'"),
        ({"pid": [3, 1, 2]}, "Row 0 .* shows '3'"),
        ({"features": ROWS[:2]}, "2 rows for 3"),
    ],
)
def test_bridge_with_other_rows_is_refused(saved, arrays, message):
    gallery = read_source(saved(keys=["x", "y", "z"], pid=[1, 2, 3]))
    with pytest.raises(CMAEError, match=message):
        read_bridge(saved("b", **arrays), gallery)


@pytest.mark.parametrize("ids", [["0", "1", "2"], np.array([b"0", b"1", b"2"]), [0.0, 1.0, 2.0], torch.arange(3)])
def test_feature_file_matches_ids_across_types(ids):
    assert evaluate(ROWS, ROWS, ids, np.arange(3)).ranks.tolist() == [1, 1, 1]


@pytest.mark.parametrize("ids", [["000", "001", "002"], ["p0", "p1", "p2"], ["0", "01", "2"]])
def test_feature_file_refuses_ids_in_other_spelling(ids):
    with pytest.raises(CMAEError, match="Write the labels of both alike"):
        encode_labels(probe_ids=(ids, 3), gallery_ids=(range(3), 3))


@pytest.mark.parametrize("ids", [np.array([np.nan, 5, np.nan]), ["nan", "5", "nan"], [None, (1, 2), float("nan")]])
def test_feature_file_reads_missing_ids_as_unlabelled(ids):
    assert encode_labels(ids=(ids, 3))[0].tolist() == [-1, 0, -1]
