"""`fit` refuses invalid input before it loads a network."""

import shutil

import pytest

from cmae_reid import CMAE, InputError, fit


@pytest.fixture(autouse=True)
def forbid_loading(monkeypatch):
    monkeypatch.setattr("cmae_reid.backbones.loading._load_named", None)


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
