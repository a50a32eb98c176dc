import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

from cmae_reid import CMAE, CMAEError, evaluate
from cmae_reid.estimator.hubness import mix_cohort
from cmae_reid.estimator.spectral_solver import Spectral

FIXED = vars(Spectral(0.2, 1e-3, keep=0)) | {"blend": 0.3, "max_length": 0}


@pytest.mark.parametrize("width", [24, 1200])
@pytest.mark.parametrize("unit_length", [False, True])
def test_hub_penalty_equals_definition(draw_rows, width, unit_length):
    rows, (gallery, bridge, probe, *_) = draw_rows(60, width), draw_rows(30, width, first=100)
    plain, corrected = (CMAE(**FIXED, unit_length=unit_length, hubness=weight).fit(*rows) for weight in (0, 0.4))
    before, after = (
        cdist(model.encode_probe(probe), model.encode_gallery(gallery, bridge), "sqeuclidean")
        for model in (plain, corrected)
    )
    distractors = mix_cohort(np.asarray(plain.encode_probe(rows[2])), rows[4])
    near = NearestNeighbors(n_neighbors=15).fit(distractors).kneighbors(plain.encode_gallery(gallery, bridge))[0] ** 2
    penalty = 0.4 * (2 * (distractors**2).sum(axis=1).mean() - near.mean(axis=1)).clip(0)
    assert penalty.std() > 0.01
    np.testing.assert_allclose(after, before + penalty, rtol=1e-3)


@pytest.mark.parametrize("is_labelled", [False, True])
@pytest.mark.parametrize("person_count", [8, 40])
def test_cohort_contains_no_individual_code(is_labelled, person_count):
    rng = np.random.default_rng(0)
    people = np.arange(person_count).repeat(400 // person_count)
    codes = rng.normal(size=(person_count, 200))[people] + 0.2 * rng.normal(size=(400, 200))
    cohort = mix_cohort(codes, people if is_labelled else np.arange(400))
    np.testing.assert_allclose(np.linalg.norm(cohort, axis=1), np.linalg.norm(codes, axis=1))
    assert cdist(cohort, codes, "cosine").min() > 0.25 > 4 * cdist(codes[:10], codes[:10], "cosine").max()


def test_hub_penalty_keeps_training_people_retrievable(draw_rows):
    gallery, _, probe, ids, _ = rows = draw_rows(30, 60, shots=21)
    seen, others = np.arange(len(ids)) % 21 > 0, draw_rows(300, 60, first=100)
    model = CMAE(**FIXED, unit_length=True, hubness=0.4).fit(*(part[seen] for part in rows))
    entries = model.encode_gallery(np.vstack([gallery[~seen], others[0]]))
    assert evaluate(model.encode_probe(probe[~seen]), entries, ids[~seen], [*ids[~seen], *others[3]]).cmc[0] > 0.9


def test_hub_penalty_is_enabled_with_enough_probes(draw_rows, tmp_path):
    rows = draw_rows(150)
    model = CMAE(dim=5).fit(*rows)
    assert model.params_["hubness"] == 0.4
    model.save(tmp_path / "model")
    codes = model.encode_gallery(rows[0])
    assert codes.shape == model.encode_probe(rows[2]).shape == (150, 5)
    for same in (CMAE.load(tmp_path / "model"), CMAE(**model.params_).fit(*rows)):
        np.testing.assert_array_equal(same.encode_gallery(rows[0]), codes)
    baseline = [CMAE(**settings).fit(*rows) for settings in ({"hubness": 0}, {"dim": 1})]
    for other in (*baseline, CMAE().fit(*draw_rows(149)), CMAE().fit(*rows[:2])):
        assert other.params_["hubness"] == 0
        assert other.encode_probe(rows[2])[:, -1].any()


@pytest.mark.parametrize(("settings", "sets"), [({"solver": "paper"}, 5), ({"dim": 1}, 5), ({}, 2)])
def test_hub_penalty_is_refused_when_unsupported(draw_rows, settings, sets):
    with pytest.raises(CMAEError, match="hubness needs"):
        CMAE(**settings, hubness=0.4).fit(*draw_rows()[:sets])


@pytest.mark.slow
def test_hub_penalty_improves_real_embeddings_without_labels(cuhk03):
    held_out = np.isin(cuhk03.pid, np.unique(cuhk03.pid[cuhk03.train])[::3])
    a, b, c, d = (
        cuhk03.train & (held_out == held) & (cuhk03.camid == camera) for held in (False, True) for camera in (0, 1)
    )
    high, low, scores = cuhk03.high, cuhk03.low_mixed, []
    for weight in (0, None):
        model = CMAE(hubness=weight).fit(high[a], low[a], low[b])
        codes = model.encode_probe(low[d]), model.encode_gallery(high[c], low[c])
        scores.append(evaluate(*codes, cuhk03.pid[d], cuhk03.pid[c]).mean_ap)
    assert scores[1] > scores[0] + 0.005
