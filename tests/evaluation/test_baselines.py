import numpy as np
import pytest
from scipy import linalg
from sklearn.cross_decomposition import CCA as ReferenceCCA
from sklearn.linear_model import Ridge as ReferenceRidge

from cmae_reid import CMAE, evaluate
from cmae_reid.estimator.training_set import TrainingSet
from cmae_reid.evaluation.baseline_solvers import CCA, KISSME, NRML, XQDA, Ridge
from cmae_reid.evaluation.baselines import BASELINES, create_baseline


def compute_covariances(gallery, probe):
    differences, same = gallery[:, None] - probe, np.eye(len(gallery), dtype=bool)
    return [pairs.T @ pairs / len(pairs) for pairs in (differences[same], differences[~same])]


def test_xqda_equals_kissme_in_its_subspace(draw_rows):
    gallery, _, probe, *_ = rows = draw_rows(width=12)
    same, other = compute_covariances(gallery, probe)
    same += 0.01 * (gallery**2).sum(axis=1).mean() * np.eye(12)
    ratios, vectors = linalg.eig(np.linalg.solve(same, other))
    w = vectors.real[:, ratios.real > 1]
    expected = w @ (np.linalg.inv(w.T @ same @ w) - np.linalg.inv(w.T @ other @ w)) @ w.T
    projection = XQDA(0.01)(TrainingSet.from_arrays(*rows)).gallery
    np.testing.assert_allclose(projection @ projection.T, expected, atol=1e-8)


def test_kissme_equals_positive_part_of_metric(draw_rows):
    gallery, _, probe, *_ = rows = draw_rows(width=12)
    metric = np.subtract(*np.linalg.inv(compute_covariances(gallery, probe)))
    projection = KISSME(12)(TrainingSet.from_arrays(*rows)).gallery
    np.testing.assert_allclose(projection @ projection.T, (metric + linalg.sqrtm(metric @ metric)) / 2, atol=1e-6)


def test_cca_and_ridge_equal_scikit_learn(draw_rows):
    *sets, ids, _ = draw_rows(width=7)
    gallery, bridge, probe = (rows - rows.mean(axis=0) for rows in sets)
    training = TrainingSet.from_arrays(gallery, bridge, probe, ids, ids)
    reference = ReferenceCCA(1, tol=1e-12, max_iter=5000).fit_transform(gallery, probe)[0][:, 0]
    assert abs(np.corrcoef(reference, gallery @ CCA(1e-9)(training).gallery[:, 0])[0, 1]) == pytest.approx(1, abs=1e-4)
    residual = ReferenceRidge(0.5 * 40, fit_intercept=False).fit(bridge, gallery - bridge)
    ridge = Ridge(0.5)(training)
    np.testing.assert_allclose(ridge.probe @ ridge.gallery.T, np.eye(7) + residual.coef_.T, atol=1e-9)


def test_nrml_step_equals_plain_loop(draw_rows):
    parents, _, children, *_ = rows = draw_rows(width=8)
    gain = np.zeros((8, 8))
    for i in range(40):
        gain -= np.outer(parents[i] - children[i], parents[i] - children[i])
        for own, partners in ((parents, children), (children, parents)):
            for j in np.linalg.norm(partners - partners[i], axis=1).argsort()[1:4]:
                gain += np.outer(own[i] - partners[j], own[i] - partners[j]) / 3
    expected = linalg.eigh(gain)[1][:, -4:]
    projection = NRML(4, neighbours=3, iterations=1)(TrainingSet.from_arrays(*rows)).gallery
    np.testing.assert_allclose(projection @ projection.T, expected @ expected.T, atol=1e-8)


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.slow
def test_baseline_beats_chance_on_unseen_people(draw_rows, name):
    encoders = create_baseline(name, CMAE()).fit(*draw_rows(people=90, width=120))
    gallery, bridge, probe, ids, _ = draw_rows(people=200, width=120, first=100)
    assert evaluate(encoders.encode_probe(probe), encoders.encode_gallery(gallery, bridge), ids, ids).mean_ap > 0.06


@pytest.mark.parametrize("name", ["xqda", "cca", "no_bridge"])
@pytest.mark.slow
def test_baseline_shares_folds_seed_and_dim_with_model(draw_rows, name):
    training, model = TrainingSet.from_arrays(*draw_rows(60)), CMAE(dim=3, folds=4, random_state=7)
    reference, actual, other_seed = (
        estimator.fit_training_set(training, hold_out=True)
        for estimator in (create_baseline(name, model), model, CMAE(folds=4))
    )

    def get_folds(estimator):
        return [held_out.fold.unseen.gallery.tolist() for held_out in estimator.held_out_]

    assert reference.encoders_.dim == actual.encoders_.dim == 3
    assert len(get_folds(reference)) == 4
    assert get_folds(reference) == get_folds(actual) != get_folds(other_seed)
