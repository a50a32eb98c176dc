from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from cmae_reid import CMAE
from cmae_reid.data.degrade import MLR
from cmae_reid.data.samples import Sample, Source
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.datasets.public import load_ub_kinface
from cmae_reid.datasets.trials import Trial, create_cross_resolution_benchmark, create_single_shot_samples
from cmae_reid.evaluation.baselines import create_baseline
from cmae_reid.evaluation.patch_matching import PatchBranch
from cmae_reid.evaluation.protocol import (
    DistanceComparison,
    Method,
    draw_impostors,
    encode_test_set,
    fit_methods,
    score_trial,
)
from cmae_reid.features.base import Descriptor, resize_image
from cmae_reid.features.extractor import Extractor


class Thumbnail(Descriptor):
    size, blocks, heights = (4, 2), (24,), np.linspace(0, 1, 24)

    def describe(self, image):
        return image.ravel()


def create_thumbnails():
    extractor = Extractor(["stripes"])
    extractor.descriptors = [Thumbnail()]
    return extractor


def extract_grids(images):
    return np.array([resize_image(image, (4, 2)).reshape(2, 2, 6) / 255 for image in images])


@pytest.fixture(scope="module")
def trial():
    gallery, probes = (
        create_single_shot_samples(range(60), lambda name, camera=camera: draw_pedestrian(int(name.name), camera))
        for camera in (0, 1)
    )
    return create_cross_resolution_benchmark("", "", gallery, probes, MLR, 0).get_trial(0)


def compute_image_distances(model, trial):
    matchers, _ = fit_methods({"": Method(create_thumbnails(), model)}, trial)
    return encode_test_set(matchers, Source(trial.gallery), Source(trial.probes))[""].compute_distances(), matchers[
        ""
    ].record["used"]


def compute_distances(name, trial, shortlist=500):
    if name == "xqda":
        return compute_image_distances(create_baseline(name, CMAE(hubness=0.4)), trial)
    if name != "fused":
        return compute_image_distances(CMAE(name, hubness=0.4 * (name == "spectral"), blend=0.3), trial)
    patches = PatchBranch(CMAE(noise=0.01), [0.5, 1], shortlist, extract_grids)
    image, _ = compute_image_distances(CMAE(), trial)
    fused, _, weight = patches.fuse_scores(trial, image, lambda inner: compute_image_distances(CMAE(), inner)[0])
    return fused.matrix, weight


def draw_noise(seed, _):
    return np.random.default_rng(seed).integers(256, size=(9 + seed, 7, 3), dtype=np.uint8)


def with_noise(samples, kept):
    return [
        *samples[:kept],
        *(replace(sample, reader=partial(draw_noise, position)) for position, sample in enumerate(samples[kept:])),
    ]


@pytest.mark.parametrize("name", ["spectral", "paper", "xqda", "fused"])
@pytest.mark.slow
def test_trial_model_is_independent_of_test_images(trial, name):
    """Two test people stay as they were. Any leak from the others would move their distances."""
    changed = replace(trial, gallery=with_noise(trial.gallery, 2), probes=with_noise(trial.probes, 2))
    (before, parameters), (after, repeated) = compute_distances(name, trial), compute_distances(name, changed)
    assert parameters == repeated
    np.testing.assert_allclose(before[:2, :2], after[:2, :2], rtol=1e-6)
    assert not np.allclose(before, after)


def test_trial_gallery_codes_are_independent_of_test_probes(trial):
    codes = []
    for item in (trial, replace(trial, probes=with_noise(trial.probes, 0))):
        matchers, _ = fit_methods({"": Method(create_thumbnails(), CMAE(blend=0.5))}, item)
        codes.append(encode_test_set(matchers, Source(item.gallery), Source(item.probes))[""].gallery)
    np.testing.assert_array_equal(*codes)


@pytest.mark.slow
def test_patch_matching_rescores_only_shortlist(trial):
    full, short = (compute_distances("fused", trial, shortlist)[0] for shortlist in (500, 12))
    by_image = compute_image_distances(CMAE(), trial)[0].argsort(axis=1)
    np.testing.assert_array_equal(short.argsort(axis=1)[:, 12:], by_image[:, 12:])
    np.testing.assert_allclose(*(np.take_along_axis(item, by_image[:, :12], 1) for item in (full, short)), rtol=1e-4)


@pytest.mark.parametrize("fold", range(5))
def test_trial_never_reads_young_parents_of_test_families(tmp_path, fold):
    for name in ("01", "02", "03"):
        (tmp_path / name).mkdir()
        for family in range(20):
            (tmp_path / name / f"{family}.jpg").touch()
    read = []

    def read_face(path):
        read.append(path)
        return draw_pedestrian(int(path.stem), int(path.parent.name))

    trial = load_ub_kinface(tmp_path, read_face).get_trial(fold)
    compute_image_distances(CMAE(blend=0.5), trial)
    young = sorted(int(path.stem) for path in read if path.parent.name == "02")
    assert young == sorted(set(range(20)) - {int(sample.pid) for sample in trial.probes})


@pytest.mark.parametrize("fold", range(5))
def test_verification_negatives_exclude_true_pairs(fold):
    families = [Sample(str(family), str(family)) for family in range(12)]
    for matrix, expected in ((1 - np.eye(12), (100, 100, 100)), (np.ones((12, 12)), (50, 50, 0))):
        outcome = score_trial(
            DistanceComparison(matrix), Trial([], [], families, families), draw_impostors(12, 0, fold)
        )
        assert tuple(outcome.metrics[metric] for metric in ("auc", "auc_all_pairs", "rank1")) == expected
