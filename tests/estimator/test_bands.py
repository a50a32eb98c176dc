import numpy as np
import pytest
from scipy.spatial.distance import cdist

from cmae_reid import CMAE, CMAEError, evaluate, tuning
from cmae_reid.data.samples import Source
from cmae_reid.datasets.public import load_viper
from cmae_reid.estimator.spectral_solver import Spectral
from cmae_reid.estimator.training_set import TrainingSet
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.adaptation import build_bridge
from cmae_reid.model.domains.features import extract_training_features, select_training_images

FIXED = vars(Spectral(0.2, 1e-3, keep=0)) | {"blend": 0, "unit_length": False, "max_length": 0}


def compute_distances(model, rows):
    return cdist(model.encode_probe(rows[2]), model.encode_gallery(rows[0]), "sqeuclidean")


@pytest.mark.parametrize(("width", "anchors"), [(24, 4096), (24, 50), (3600, 4096)])
def test_bands_distances_equal_sum_of_separate_models(draw_rows, monkeypatch, width, anchors):
    monkeypatch.setattr(tuning, "BASIS_ROWS", anchors)
    rows, new = draw_rows(30, width), draw_rows(10, width, first=100)
    heights = np.resize([0, 0.9, np.nan, 0.5, 1, np.nan], width)
    model = CMAE(**FIXED, bands=2).fit(*rows, heights=heights)

    def normalise_rows(sets):
        centred = [part - own.mean(axis=0) for part, own in zip(sets[:3], rows, strict=False)]
        return [part / np.linalg.norm(part, axis=1, keepdims=True) for part in centred]

    expected, (gallery, _, probe) = 0, normalise_rows(new)
    for band in (heights <= 0.5, heights > 0.5, np.isnan(heights)):
        isolated = Spectral(0.2, 1e-3, keep=0)(
            TrainingSet.from_arrays(*(part[:, band] for part in normalise_rows(rows)), *rows[3:])
        )
        expected += cdist(probe[:, band] @ isolated.probe, gallery[:, band] @ isolated.gallery, "sqeuclidean")
    np.testing.assert_allclose(compute_distances(model, new), expected, rtol=2e-3)


def test_bands_short_code_keeps_strongest_directions(draw_rows):
    rows, heights = draw_rows(60, 200), np.linspace(0, 1, 200)
    full, short = (CMAE(**FIXED, bands=4, dim=dim).fit(*rows, heights=heights) for dim in (None, 12))
    assert full.encoders_.dim > 24
    assert short.encoders_.dim == 12
    assert np.corrcoef(compute_distances(full, rows).ravel(), compute_distances(short, rows).ravel())[0, 1] > 0.97


def test_bands_skip_constant_band(draw_rows):
    rows, heights = draw_rows(30, 6000), np.linspace(0, 1, 6000)
    for part in rows[:3]:
        part[:, heights > 0.75] = 0
    model = CMAE().fit(*rows, heights=heights)
    assert model.params_["bands"] == 4
    assert not model.encoders_.probe_projection[heights > 0.75].any()


def test_bands_are_enabled_by_heights(draw_rows):
    rows, heights = draw_rows(), np.linspace(0, 1, 24)
    model = CMAE().fit(*rows, heights=heights)
    assert model.params_["bands"] == 4
    repeated = CMAE(**model.params_).fit(*rows, heights=heights)
    np.testing.assert_array_equal(compute_distances(repeated, rows), compute_distances(model, rows))
    baseline = [CMAE().fit(*rows), CMAE().fit(*rows, heights=heights * np.nan)]
    baseline.append(CMAE(bands=1).fit(*rows, heights=heights))
    assert [other.params_["bands"] for other in baseline] == [1] * 3
    assert CMAE().fit(*rows[:3], heights=heights).params_["bands"] == 4


@pytest.mark.parametrize("seed", range(3))
def test_bands_fall_back_to_label_free_on_shuffled_labels(draw_rows, seed):
    *rows, ids = draw_rows(seed=seed)
    model = CMAE().fit(*rows, np.random.default_rng(seed).permutation(ids), heights=np.linspace(0, 1, 24))
    assert (model.params_["match"], model.params_["bands"]) == (0, 4)


@pytest.mark.parametrize(
    ("settings", "heights", "message"),
    [
        ({"bands": 2}, None, "bands needs"),
        ({"bands": 2, "solver": "paper"}, np.zeros(24), "bands needs"),
        ({}, np.zeros(23), "each of 24 features"),
        ({}, np.arange(24), "0 to 1"),
    ],
)
def test_bands_refuse_invalid_input(draw_rows, settings, heights, message):
    with pytest.raises(CMAEError, match=message):
        CMAE(**settings).fit(*draw_rows(), heights=heights)


@pytest.mark.slow
def test_bands_improve_accuracy_on_real_data(root):
    extractor, trial, scores = Extractor(), load_viper(root, [4]).get_trial(0), []
    sources = Source(trial.train_gallery), Source(trial.train_probes)
    rule = build_bridge(select_training_images(*sources, extractor))
    gallery, bridge, probe = extract_training_features(*sources, extractor, rule).training.sets
    subset, others = np.split(np.arange(316), [40])
    for count in (1, None):
        model = CMAE(bands=count, blocks=extractor.blocks)
        model.fit(gallery[subset], bridge[subset], probe[subset], subset, subset, heights=extractor.heights)
        codes = model.encode_probe(probe[others]), model.encode_gallery(gallery[others], bridge[others])
        scores.append(evaluate(*codes, others, others).mean_ap)
    assert scores[1] > scores[0] + 0.02
