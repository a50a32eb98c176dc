"""`fit`, `link`, `index` and `search` on tables and objects give what they give on files."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image

from cmae_reid import Gallery, InputError, Matcher, fit, index, link, search
from cmae_reid.data.sources import read_source

TABLE_TYPES = pytest.mark.parametrize("create_table", [dict, pd.DataFrame, pl.DataFrame])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def site_columns():
    """20 people on two cameras, in tracks of three rows. Track t shows person t."""
    rng = np.random.default_rng(0)
    cameras, people, steps = np.indices((2, 20, 3)).reshape(3, -1)
    features = rng.normal(size=(20, 32))[people] + 0.2 * rng.normal(size=(120, 32))
    times = 1.7e9 + 200 * people + 30 * cameras + steps
    return {"features": features, "camid": np.array(["door", "hall"])[cameras], "track": people, "time": times}


@pytest.fixture(scope="module")
def matcher(site_columns):
    return fit(site=site_columns).matcher


def convert_columns(create_table, columns):
    return create_table({name: values.tolist() for name, values in columns.items()})


def read_images(directory):
    paths = sorted(directory.glob("p0[0-5]/*.png"))
    return {"path": list(map(str, paths)), "pid": [path.parent.name for path in paths]}, list(map(Image.open, paths))


def test_import_is_lazy():
    code = "import sys; from cmae_reid import InputError; assert not {'numpy', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


@TABLE_TYPES
def test_table_gives_samples_of_manifest(create_table, site_directory, monkeypatch):
    monkeypatch.chdir(site_directory)
    table = create_table(pd.read_csv("manifest.csv").rename(columns={"camid": "Camera ID"}).to_dict("list"))
    assert read_source(table) == read_source("manifest.csv")


def test_typed_cells_are_parsed(monkeypatch):
    times = pd.to_datetime([1.7e9 + 0.5, None], unit="s", utc=True).tz_convert("Asia/Tokyo")
    frame = pd.DataFrame({"features": [[1.0, 2.0], [3.0, 4.0]], "pid": [7, None], "time": times})
    for table in (frame, pl.DataFrame({**frame.to_dict("list"), "time": [times[0].to_pydatetime(), None]})):
        assert [(sample.pid, sample.time) for sample in read_source(table).samples] == [
            ("7", 1.7e9 + 0.5),
            (None, None),
        ]
    (sample,) = read_source({"features": [[1, 2]], "time": np.array(["2024-05-31T09:30"], "M8[ns]")}).samples
    assert sample.time == pd.Timestamp("2024-05-31T09:30").to_pydatetime().timestamp()


@TABLE_TYPES
def test_link_on_table_equals_link_on_file_and_writes_nothing(create_table, site_columns, matcher, tmp_path):
    people = link(convert_columns(create_table, site_columns), model=matcher).to_pandas()
    assert not list(tmp_path.iterdir())

    np.savez("site.npz", **site_columns)
    fit(site="site.npz", out="site.cmae")
    link("site.npz", "people", model="site.cmae")
    expected = pd.read_csv("people/people.csv", dtype={"track": str}).set_index(["camid", "track"]).sort_index()
    for name in ("start", "end"):
        expected[name] = pd.to_datetime(expected[name], utc=True)
    pd.testing.assert_frame_equal(people.set_index(["camid", "track"]).sort_index(), expected, check_dtype=False)


def test_gallery_in_memory_is_searched_and_updated(site_columns, matcher, tmp_path):
    table = convert_columns(pd.DataFrame, site_columns)
    gallery = index(matcher, table[table["camid"] == "door"]).gallery
    matches = search(gallery, table[table["camid"] == "hall"], k=1, by_track=True).to_pandas()
    assert matches["track"].tolist() == matches["probe_track"].tolist() == list(map(str, range(20)))
    assert matches["probe"][1] == "<sources>#3"

    counts = index(matcher, table[::-1], gallery).to_pandas().iloc[0]
    assert counts[["added", "unchanged", "entries"]].tolist() == [60, 60, 120]
    assert not list(tmp_path.iterdir())
    assert index(matcher, gallery, "copy.gallery").entries == 120


@pytest.mark.parametrize("convert_image", [np.asarray, Image.Image.copy])
def test_images_in_memory_rank_as_their_files(convert_image, image_directory, model_file):
    matcher, results = Matcher.load(model_file), []
    (entries, entry_images), (probes, probe_images) = (read_images(image_directory / d) for d in ("gallery", "probes"))
    results.append(search(index(matcher, entries).gallery, probes, k=2).to_pandas())
    gallery = index(matcher, {"image": list(map(convert_image, entry_images)), "pid": entries["pid"]}).gallery
    results.append(search(gallery, {"image": list(map(convert_image, probe_images))}, k=2).to_pandas())
    pd.testing.assert_frame_equal(*(result[["rank", "pid", "distance"]] for result in results))
    assert {entry.area for entry in gallery.entries()} == {entry_images[0].width * entry_images[0].height}


def test_fit_on_images_in_memory_equals_fit_on_files(image_directory):
    (gallery, gallery_images), (probes, probe_images) = (
        read_images(image_directory / d) for d in ("gallery", "probes")
    )
    expected = fit(gallery, probes, descriptors=["stripes"]).matcher.encode_probe(probe_images)
    roles = ["gallery"] * len(gallery_images) + ["probe"] * len(probe_images)
    table = {"image": gallery_images + probe_images, "pid": gallery["pid"] + probes["pid"], "role": roles}
    np.testing.assert_allclose(
        fit(manifest=table, descriptors=["stripes"]).matcher.encode_probe(probe_images), expected
    )
    with pytest.raises(InputError, match="swapped"):
        fit({"image": probe_images}, {"image": gallery_images})


def test_fit_on_features_takes_roles_and_bridge(draw_rows):
    gallery, bridge, probes, gallery_ids, probe_ids = draw_rows()
    np.savez("gallery.npz", features=gallery, pid=gallery_ids)
    np.savez("probes.npz", features=probes, pid=probe_ids)
    np.save("bridge.npy", bridge)
    expected = fit("gallery.npz", "probes.npz", bridge="bridge.npy")
    table = {"features": np.vstack([probes, gallery]), "pid": [*probe_ids, *gallery_ids]}
    result = fit(manifest=table | {"role": ["probe"] * 40 + ["gallery"] * 40}, bridge={"features": bridge})
    np.testing.assert_allclose(result.matcher.encode_probe(probes), expected.matcher.encode_probe(probes))
    assert result.to_pandas().set_index("method").loc["cmae", "map"] == expected.estimate.methods["cmae"]["map"]


def test_unreadable_image_is_named(model_file):
    (failure,) = index(model_file, {"image": [np.zeros((64, 24, 3), np.uint8)], "key": ["dark"]}).failures
    assert failure.startswith("dark is blank")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (np.eye(2), "`site` must be a path, a DataFrame or a dict of columns, not ndarray"),
        (pl.LazyFrame({"path": ["a.png"]}), "collect"),
        ({}, "needs the column path, image or features"),
        ({"features": []}, "lists no images"),
        ({"path": ["absent.png"]}, "<site>, row 0: there is no file"),
        ({"features": np.eye(2), "camid": "door"}, "camid of <site> is a single value"),
        ({"features": np.eye(2), "camid": [1]}, "camid of <site> has 1 values"),
        ({"features": np.eye(2)}, "2 of the site's 2 samples have no camera"),
        ({"features": [[1, 2], [3]]}, "features in <site>"),
        ({"features": [[1, 2], [3, np.nan]]}, "features in <site>"),
        ({"features": np.eye(2), "key": ["a", "a"]}, "has the key 'a' 2 times"),
        ({"features": np.eye(2), "time": ["2024-05-31", "noon"]}, "<site>, row 1: 'noon' is not a time"),
        ({"features": np.eye(2), "time": np.float32([1.7e9, 1.7e9])}, "too coarse"),
        ({"features": np.eye(2), "track": [1, 1], "pid": ["a", "b"]}, "shows both 'a' and 'b'"),
        ({"image": [np.ones((8, 4, 3), np.uint8), None]}, "<site>, row 1: image must be"),
    ],
)
def test_invalid_table_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        fit(site=table)


def test_objects_of_wrong_type_are_refused(site_columns, matcher):
    with pytest.raises(InputError, match="`model` must be a path or a Matcher"):
        link(site_columns, model=Gallery(2))
    with pytest.raises(InputError, match="`gallery` must be a path or a Gallery"):
        search(index(matcher, site_columns), site_columns)
