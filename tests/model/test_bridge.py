import io

import numpy as np
import pytest
from PIL import Image
from scipy.stats import chi2_contingency

from cmae_reid.data.bridge import Bridge
from cmae_reid.data.degrade import MLR, Degradation
from cmae_reid.data.samples import Sample, Source
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.datasets.public import load_viper
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.adaptation import build_bridge
from cmae_reid.model.domains.features import extract_training_features, select_training_images


def write_images(directory, images, suffix="png", **options):
    directory.mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{number}.{suffix}", **options)
    return Source([Sample(str(directory / f"{number}.{suffix}")) for number in range(len(images))])


def build_test_bridge(tmp_path, probes, scale=None, **options):
    gallery = write_images(tmp_path / "gallery", [draw_pedestrian(person, 0) for person in range(6)])
    probes = write_images(tmp_path / "probes", probes, **options)
    return build_bridge(select_training_images(gallery, probes, Extractor(["stripes"])), scale)


@pytest.mark.slow
def test_bridge_scales_are_independent_of_probes(root):
    trial = load_viper(root, MLR).get_trial(0)
    rule = Bridge.from_probes(trial.train_probes, [probe.read().size // 3 for probe in trial.train_probes])
    for gallery, probes in ((trial.train_gallery, trial.train_probes), (trial.gallery, trial.probes)):
        heights = np.array(
            [(len(rule.apply_random(g.read())), len(p.read())) for g, p in zip(gallery, probes, strict=True)]
        )
        counts = [[np.sum((heights == (a, b)).all(axis=1)) for b in (32, 43, 64)] for a in (32, 43, 64)]
        assert np.sum(counts) == 316
        assert chi2_contingency(counts).pvalue > 0.01
    assert len({rule.apply_median(sample.read()).shape for sample in trial.gallery}) == 1


@pytest.mark.parametrize(("quality", "subsampling"), [(40, 2), (85, 0)])
def test_bridge_reproduces_probe_compression(tmp_path, quality, subsampling):
    options = {"quality": quality, "subsampling": subsampling}
    rule = build_test_bridge(
        tmp_path, [Degradation(4).shrink(draw_pedestrian(person, 1)) for person in range(6)], suffix="jpg", **options
    )
    image, file = draw_pedestrian(9, 0), io.BytesIO()
    Image.fromarray(Degradation(4).shrink(image)).save(file, "JPEG", **options)
    np.testing.assert_array_equal(rule.apply_random(image), Image.open(file))


@pytest.mark.parametrize(("enlarged", "expected"), [(True, 16), (False, 1)])
def test_bridge_scale_handles_enlarged_probes(tmp_path, enlarged, expected):
    degrade = Degradation(4) if enlarged else Degradation(4).shrink
    rule = build_test_bridge(tmp_path, [degrade(draw_pedestrian(person, 1)) for person in range(6)], scale=4)
    assert (rule.enlargement, rule.jpeg, rule.apply_random(draw_pedestrian(0, 0)).shape) == (
        expected,
        None,
        (32, 12, 3),
    )


def test_nuisance_copies_apply_only_without_labels(draw_viper, tmp_path):
    trial = load_viper(draw_viper(tmp_path, 30), [4]).get_trial(0)
    counts = []
    for item in (trial, trial.mask_labels("none")):
        training_set = extract_training_features(
            Source(item.train_gallery), Source(item.train_probes), Extractor(["stripes"]), Bridge([4], [])
        )
        counts.append(len(training_set.training.bridges))
    assert counts == [1, 2]
