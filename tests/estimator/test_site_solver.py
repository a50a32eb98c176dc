import numpy as np
import pytest
from scipy import linalg
from sklearn.linear_model import Ridge

from cmae_reid import evaluate, tuning
from cmae_reid.arrays import l2_normalise
from cmae_reid.data.samples import Sample, Source
from cmae_reid.model.site.fit import fit_site
from cmae_reid.model.site.solver import compute_basis, fit_camera_maps, fit_whitening


def test_whitening_solves_scipy_generalised_eigenproblem():
    rng, groups = np.random.default_rng(0), np.arange(50).repeat(4)
    rows = 3 * rng.normal(size=(50, 8))[groups] * np.arange(1, 9) + rng.normal(size=(200, 8))
    residuals = np.concatenate([rows[groups == group] - rows[groups == group].mean(axis=0) for group in range(50)])
    total, within = rows.T @ rows / 200, residuals.T @ residuals / 150
    noise = (tuning.SITE_NOISE + tuning.SITE_NOISE_ROWS / 150) * np.trace(within) / 8 * np.eye(8)
    expected = linalg.eigh(total + noise, within + noise)[1][:, ::-1][:, :3]
    cosines = np.vecdot(l2_normalise(fit_whitening(rows, total, groups, 3).T), l2_normalise(expected.T))
    np.testing.assert_allclose(np.abs(cosines), 1, atol=1e-5)


def test_camera_maps_equal_sklearn_ridge():
    people, cameras = np.arange(40).repeat(2), np.tile([0, 1], 40)
    codes = np.random.default_rng(0).normal(size=(80, 6))
    inputs, targets = codes[cameras == 0], codes[cameras == 1]
    alpha = (tuning.CAMERA_MAP_RIDGE + tuning.CAMERA_MAP_RIDGE_PEOPLE / 40) * np.square(inputs).sum() / 6
    expected = np.eye(6) + Ridge(alpha, fit_intercept=False).fit(inputs, targets - inputs).coef_.T
    maps = fit_camera_maps(codes, people, cameras, 2)
    np.testing.assert_allclose(maps[0], expected, atol=1e-5)
    np.testing.assert_array_equal(maps[2], np.eye(6))


@pytest.mark.parametrize("row_count", [10, 200])
def test_basis_is_orthonormal_and_spans_low_rank_rows(row_count):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(row_count, 8)) @ rng.normal(size=(8, 100))).astype(np.float32)
    basis = compute_basis(rows, 16)
    np.testing.assert_allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-3)
    np.testing.assert_allclose(rows @ basis @ basis.T, rows, atol=1e-2)


@pytest.mark.slow
def test_fit_site_keeps_embedding_that_needs_no_correction():
    rng, people = np.random.default_rng(0), np.arange(130).repeat(12)
    features = (1 + rng.normal(size=(130, 64))[people] + 0.4 * rng.normal(size=(len(people), 64))).astype(np.float32)
    samples = [Sample(str(row), None, str(row // 6 % 2), str(row // 6)) for row in range(1200)]
    matcher = fit_site(Source(samples, features[:1200]), None).matcher
    codes, plain = matcher.encode_probe(features[1200:], camid=0), l2_normalise(features[1200:])
    assert np.corrcoef((codes @ codes.T).ravel(), (plain @ plain.T).ravel())[0, 1] > 0.95


@pytest.mark.slow
def test_fit_site_beats_plain_cosine_on_cuhk03_without_labels(cuhk03):
    rows = np.flatnonzero(cuhk03.train)
    samples = [Sample(str(row), None, str(cuhk03.camid[row]), str(cuhk03.pid[row])) for row in rows]
    matcher = fit_site(Source(samples, cuhk03.high[rows]), None).matcher
    probes, gallery = (~cuhk03.train & (cuhk03.camid == camera) for camera in (1, 0))
    plain, fitted = (
        evaluate(
            model.encode_probe(cuhk03.high[probes], camid=1),
            model.encode_gallery(cuhk03.high[gallery], camid=0),
            cuhk03.pid[probes],
            cuhk03.pid[gallery],
        ).mean_ap
        for model in (matcher.plain(), matcher)
    )
    assert fitted > plain + 0.02
