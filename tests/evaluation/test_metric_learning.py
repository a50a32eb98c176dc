"""LMNN, ITML and SCDL, each against its objective written out plainly."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import approx_fprime, minimize
from sklearn.linear_model import Lasso

from cmae_reid.evaluation.baseline_solvers import LMNN, MatchedRows, compute_large_margin_loss, fit_bregman_metric
from cmae_reid.evaluation.scdl import SCDL, solve_lasso


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    people = np.arange(14) // 2
    gallery, probe = rng.normal(size=(7, 3))[people] + rng.normal(size=(2, 14, 3)) * [0.2, 0.5, 2]
    return MatchedRows(gallery, probe, people)


def compute_reference_lmnn_loss(values, rows, push=0.5):
    def compute_distance(x, y):
        return (((x - y) @ values.reshape(3, 3)) ** 2).sum()

    loss = 0.0
    for anchors, others in ((rows.gallery, rows.probe), (rows.probe, rows.gallery)):
        for anchor, partner, person in zip(anchors, others, rows.people, strict=True):
            loss += (1 - push) * compute_distance(anchor, partner)
            for impostor in others[rows.people != person]:
                loss += push * max(0, 1 + compute_distance(anchor, partner) - compute_distance(anchor, impostor))
    return loss


def test_lmnn_loss_and_gradient_equal_reference(rows):
    projection = np.random.default_rng(1).normal(size=(3, 3))
    loss, gradient = compute_large_margin_loss(projection, rows, 0.3)
    assert loss == pytest.approx(compute_reference_lmnn_loss(projection, rows, 0.3))
    numeric = approx_fprime(projection.ravel(), compute_reference_lmnn_loss, 1e-7, rows, 0.3)
    np.testing.assert_allclose(gradient.ravel(), numeric, rtol=1e-3)


@pytest.mark.slow
def test_lmnn_minimum_equals_general_optimiser(rows):
    general = minimize(compute_reference_lmnn_loss, np.eye(3).ravel(), args=rows, method="SLSQP")
    assert compute_reference_lmnn_loss(LMNN(3, iterations=500).fit_projection(rows), rows) <= 1.001 * general.fun


@pytest.mark.parametrize("slack", [0.1, 1.0, 10.0])
def test_itml_minimum_equals_general_optimiser(rows, slack):
    differences = np.vstack([rows.gallery - rows.probe, rows.gallery - np.roll(rows.probe, 2, axis=0)])
    signs, bounds = np.repeat([1.0, -1.0], 14), np.repeat([1.0, 8.0], 14)

    def compute_objective(root):
        metric = root.reshape(3, 3) @ root.reshape(3, 3).T
        distances = np.einsum("ij,jk,ik->i", differences, metric, differences)
        moved = np.where(signs > 0, np.maximum(distances, bounds), np.minimum(distances, bounds)) / bounds
        return np.trace(metric) - np.linalg.slogdet(metric)[1] - 3 + slack * (moved - np.log(moved) - 1).sum()

    root = minimize(compute_objective, np.eye(3).ravel()).x.reshape(3, 3)
    found = fit_bregman_metric(differences, signs, bounds, slack, 5000, 1e-9)
    np.testing.assert_allclose(found, root @ root.T, atol=1e-3)


def test_sparse_codes_equal_scikit_learn():
    rng = np.random.default_rng(0)
    atoms, signals = rng.normal(size=(9, 6)), rng.normal(size=(4, 6))
    expected = Lasso(0.8 / (2 * 6), fit_intercept=False, tol=1e-12, max_iter=100_000).fit(atoms.T, signals.T).coef_
    np.testing.assert_allclose(
        solve_lasso(atoms @ atoms.T, signals @ atoms.T, 0.8, np.zeros((4, 9)), 5000), expected, atol=1e-6
    )


def test_scdl_converges_to_local_minimum(rows):
    method = SCDL(atoms=5, sparsity=0.3)

    def fit_parts(iterations):
        found, *codes = replace(method, iterations=iterations).fit(rows.gallery, rows.probe)
        return [found.gallery_atoms, found.probe_atoms, found.mapping, *codes]

    def compute_objective(high, low, mapping, a, b):
        high, low = (atoms / np.linalg.norm(atoms, axis=1, keepdims=True).clip(1) for atoms in (high, low))
        fit = ((rows.gallery - a @ high) ** 2).sum() + ((rows.probe - b @ low) ** 2).sum()
        coupling = method.coupling * ((a - b @ mapping) ** 2).sum() + method.ridge * (mapping**2).sum()
        return fit + coupling + method.sparsity * (abs(a).sum() + abs(b).sum())

    assert (np.diff([compute_objective(*fit_parts(iterations)) for iterations in range(1, 12)]) < 0).all()
    end, rng = fit_parts(3000), np.random.default_rng(0)
    for block in range(len(end)):
        for _ in range(100):
            perturbed = [part.copy() for part in end]
            perturbed[block].flat[rng.integers(end[block].size)] += rng.choice([-1e-3, 1e-3])
            assert compute_objective(*perturbed) > compute_objective(*end) - 1e-7
