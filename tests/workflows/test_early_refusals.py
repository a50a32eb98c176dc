"""`fit` and `link` refuse invalid input before they load a network."""

import shutil

import pytest

from cmae_reid import CMAE, InputError, fit, link


@pytest.fixture(autouse=True)
def forbid_loading(monkeypatch):
    monkeypatch.setattr("cmae_reid.backbones.loading._load_named", None)
    monkeypatch.setattr("cmae_reid.Matcher.load", None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0.5}, "scale"),
        ({"descriptors": ["unknown"]}, "no descriptor 'unknown'"),
        ({"model": CMAE(dim=1)}, "dim is 1"),
        ({"model": CMAE("paper", track=1)}, "no parameter track"),
        ({"pixels": "bgr"}, "cannot be bgr"),
        ({"scheduler": "unknown://scheduler"}, "No Dask scheduler"),
    ],
)
def test_fit_refuses_invalid_option_before_loading(image_directory, options, message):
    with pytest.raises(InputError, match=message):
        fit(image_directory / "gallery", image_directory / "probes", backbone="network.pth", **options)


def test_fit_refuses_unreadable_images_before_loading(image_directory, tmp_path):
    (directory := tmp_path / "door").mkdir()
    shutil.copy(next((image_directory / "gallery").rglob("*.png")), directory / "good.png")
    (directory / "bad.png").write_text("Not an image.")
    with pytest.raises(InputError, match=r"Too few gallery images: 1\..*bad\.png"):
        fit(directory, backbone="network.pth")
    with pytest.raises(InputError, match=r"Too few readable images: 1\..*bad\.png"):
        fit(site=tmp_path, layout="{camera}", backbone="network.pth")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["door.mp4"], r"None of the videos could be read\. .*door\.mp4 is not a video"),
        (["columns.csv"], r"columns\.csv"),
        (["door.mp4", "columns.csv"], r"columns\.csv"),
    ],
)
def test_fit_and_link_refuse_invalid_source_before_loading(tmp_path, names, message):
    (tmp_path / "door.mp4").write_text("Not a video.")
    (tmp_path / "columns.csv").write_text("first,second\n1,2\n")
    sources = [tmp_path / name for name in names]
    with pytest.raises(InputError, match=message):
        fit(site=sources, backbone="network.pth")
    for options in ({"backbone": "network.pth"}, {"model": "site.cmae"}):
        with pytest.raises(InputError, match=message):
            link(sources, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_fit_refuses_refinement_without_small_images_before_loading(image_directory):
    with pytest.raises(InputError, match="this site gets none: 0 of 48 images"):
        fit(site=image_directory / "gallery", layout="{camera}", backbone="network.pth", refine_steps=5)
