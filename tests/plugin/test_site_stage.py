"""The stage on a target whose training images have no people."""

import csv

import numpy as np
import pytest
import torchreid

from cmae_reid import CMAEError, Matcher
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.model.site.training.validation import Comparison
from cmae_reid_torchreid.checkpoints import read_checkpoint
from cmae_reid_torchreid.train import train

pytestmark = pytest.mark.slow


def write_target(path, site_directory, label_training=False, test_time_offset=0):
    """People 0 to 19 train. Of the others, the yard gives the queries."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "role", "pid", "camid", "track", "time"])
        for row in csv.DictReader((site_directory / "manifest.csv").read_text().splitlines()):
            person = int(row["track"]) % 100
            role = "train" if person < 20 else "query" if row["camid"] == "yard" else "gallery"
            pid = person if role != "train" or label_training else ""
            time = float(row["time"]) + (0 if role == "train" else test_time_offset)
            if role == "train" or not test_time_offset or person < 26:
                writer.writerow([site_directory / row["path"], role, pid, row["camid"], row["track"], time])
    return path


def list_arguments(target, osnet, *settings):
    options = "model.load_weights", osnet, "data.height", 64, "data.width", 32, "data.workers", 0
    flags = "--config-file", "torchreid/adapt_viper_x8", "-s", target, "-t", target
    return list(map(str, (*flags, *options, "data.save_dir", target.with_suffix(""), *settings)))


def test_stage_fits_site_without_labels_or_test_data(site_directory, osnet, tmp_path):
    unlabelled = write_target(tmp_path / "unlabelled.csv", site_directory)
    hidden = write_target(tmp_path / "hidden.csv", site_directory, label_training=True, test_time_offset=777)
    (scores,) = train(list_arguments(unlabelled, osnet)).values()
    train(list_arguments(hidden, osnet, "cmae.labels", "tracks"))
    assert scores["cmae"].mean_ap > scores["none"].mean_ap + 0.05
    first, second = (Matcher.load(tmp_path / name / name / "model.cmae") for name in ("unlabelled", "hidden"))
    assert first.encoders.cameras == ["door", "hall", "yard"]
    assert first.encoders.model_id == second.encoders.model_id
    np.testing.assert_array_equal(first.transit_times.ratios, second.transit_times.ratios)
    assert first.extractor.backbone.checkpoint["architecture"] == "osnet_x0_25"


def test_train_refuses_unlabelled_source(assert_refused, site_directory, osnet, tmp_path):
    arguments = list_arguments(write_target(tmp_path / "site.csv", site_directory), osnet, "test.evaluate", False)
    assert_refused("cannot be a source", "train", *arguments)


def test_train_reports_corrupt_image_before_building_model(assert_refused, site_directory, osnet, tmp_path):
    target = write_target(tmp_path / "site.csv", site_directory)
    (tmp_path / "broken.png").write_text("broken")
    target.write_text(target.read_text() + "broken.png,gallery,25,door,999,\n")
    assert_refused("broken.png is not a JPEG", "train", *list_arguments(target, osnet, "model.name", "no_such_model"))


@pytest.mark.parametrize(("name", "value"), [("select", True), ("solver", "paper"), ("alpha", 0.5)])
def test_stage_refuses_parameter_that_site_ignores(site_directory, osnet, tmp_path, name, value):
    arguments = list_arguments(write_target(tmp_path / "site.csv", site_directory), osnet, f"cmae.{name}", value)
    with pytest.raises(CMAEError, match=f"{name} has no effect on a site model"):
        train(arguments)


def list_adaptation_arguments(site_directory, osnet, output_directory, *settings):
    options = (
        "model.load_weights",
        osnet,
        "data.height",
        64,
        "data.width",
        32,
        "data.workers",
        0,
        "cmae.adapters",
        False,
    )
    flags = "--config-file", "torchreid/adapt_site", "-t", site_directory, "--layout", "{camera}/{track}"
    return list(map(str, (*flags, *options, "data.save_dir", output_directory, *settings)))


def test_stage_trains_checkpoint_on_directory_without_labels(site_directory, osnet, tmp_path, monkeypatch):
    monkeypatch.setattr("cmae_reid.model.site.fit.compare_models", lambda *_: Comparison(0.5, 0.9, 0.01, 7))
    assert train(list_adaptation_arguments(site_directory, osnet, tmp_path, "cmae.epochs", 1)) == {}
    directory = tmp_path / site_directory.name
    backbone = Matcher.load(directory / "model.cmae").extractor.backbone
    weights, original = (read_checkpoint(path)[1] for path in (directory / "backbone.pth", osnet))
    assert not weights["fc.0.weight"].allclose(original["fc.0.weight"], atol=1e-3)
    assert not weights["conv1.conv.weight"].allclose(original["conv1.conv.weight"], atol=1e-3)
    path, images = str(directory / "backbone.pth"), [draw_pedestrian(person, 0) for person in range(2)]
    stock = torchreid.utils.FeatureExtractor("osnet_x0_25", path, backbone.size, device="cpu", verbose=False)
    np.testing.assert_allclose(stock(images), backbone.plain()(images), atol=5e-3)


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("cannot be scored", ("cmae.enabled", False)),
        ("define two domains", ("cmae.scale", 4)),
        ("`train_size` is 'large'", ("cmae.train_size", "large")),
    ],
)
def test_stage_refuses_settings_that_site_cannot_use(site_directory, osnet, tmp_path, message, settings):
    with pytest.raises(CMAEError, match=message):
        train(list_adaptation_arguments(site_directory, osnet, tmp_path, *settings))
