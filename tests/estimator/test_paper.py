import numpy as np
import pytest
import torch
from scipy.linalg import solve_sylvester
from scipy.spatial.distance import cdist

from cmae_reid import CMAE, CMAEError
from cmae_reid.estimator import selection as choice
from cmae_reid.estimator.cross_validation import FoldEmbeddings, make_folds
from cmae_reid.estimator.paper_solver import RIDGE, Paper, compute_denoising_loss
from cmae_reid.estimator.training_set import TrainingSet

WIDTH = 8
SOLVER = Paper(alpha=1, lambda1=1.4, lambda2=0.4, noise=0.3, dim=3, tolerance=0, iterations=3000)


@pytest.fixture(scope="module")
def solved(draw_rows):
    """Rows that are already in their PCA basis, so that the solver's coordinates are the test's own."""
    *sets, ids, _ = draw_rows(people=12, width=WIDTH)
    axes = np.linalg.svd(np.vstack(sets), full_matrices=False)[2].T
    training = TrainingSet.from_arrays(*(rows @ axes / 10 for rows in sets), ids, ids)
    solution = SOLVER(training)
    return training, solution.directions["Mh"], solution.probe, solution.details["P"], solution.details["objective"]


def evaluate_formula(training, mh, ml, p):
    """J as the paper writes it, pair by pair, with the expected loss from its mean and variance."""
    xh, xl, yl = (torch.tensor(rows).T for rows in training.sets)
    kept, people = 1 - SOLVER.noise, xh.shape[1]

    def compute_denoising_term(x, m):
        w = m @ m.T
        return (x - kept * w @ x).square().sum() + kept * (1 - kept) * (w.square() @ x.square()).sum()

    separation = ((ml @ p @ mh.T @ xh)[:, :, None] - (ml @ ml.T @ yl)[:, None]).square().sum(0)
    return (
        compute_denoising_term(xh, mh)
        + compute_denoising_term(torch.hstack([xl, yl]), ml)
        + SOLVER.alpha * (p @ mh.T @ xh - ml.T @ xl).square().sum()
        + SOLVER.lambda1 * separation.trace()
        - SOLVER.lambda2 * (separation.sum() - separation.trace()) / (people - 1)
        + RIDGE * xh.square().sum() / WIDTH * p.square().sum()
    )


def test_marginalised_term_equals_many_explicit_corruptions():
    rng = np.random.default_rng(0)
    x, m = rng.normal(size=(6, 10)), np.linalg.qr(rng.normal(size=(6, 3)))[0]
    corrupted = x * (rng.random((50_000, 6, 10)) > 0.3)
    explicit = ((x - m @ m.T @ corrupted) ** 2).sum(axis=(1, 2)).mean()
    assert np.trace(x @ x.T) + np.trace(m.T @ compute_denoising_loss(x @ x.T, 0.3) @ m) == pytest.approx(
        explicit, rel=2e-3
    )


@pytest.mark.parametrize("seed", range(3))
def test_objective_from_moments_equals_the_formula(solved, seed):
    rng = np.random.default_rng(seed)
    point = *np.linalg.qr(rng.normal(size=(2, WIDTH, 3)))[0], rng.normal(size=(3, 3))
    expected = evaluate_formula(solved[0], *map(torch.tensor, point)).item()
    assert SOLVER.build_objective(solved[0], np.eye(WIDTH))(*point) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_objective_never_rises_with_uneven_shots(draw_rows, seed):
    gallery, bridge, probe, ids, _ = draw_rows(people=30, width=60, shots=2, seed=seed)
    history = CMAE("paper", alpha=1, dim=10).fit(gallery, bridge, probe[5:], ids.clip(9), ids.clip(9)[5:]).objective_
    assert history[-1] < history[0]
    assert np.diff(history).max() <= 1e-9 * abs(history[0])


def test_result_is_stationary_on_the_orthonormal_set(solved):
    training, *point, history = solved
    mh, ml, p = (torch.tensor(matrix, requires_grad=True) for matrix in point)
    value = evaluate_formula(training, mh, ml, p)
    value.backward()
    assert value.item() == pytest.approx(history[-1])
    assert p.grad.norm() < 1e-6
    for m in (mh, ml):
        torch.testing.assert_close(m.T @ m, torch.eye(3, dtype=m.dtype))
        set_axis = m.grad - m @ (m.T @ m.grad + m.grad.T @ m) / 2
        assert set_axis.norm() < 1e-4 * m.grad.norm()


def test_sylvester_updates_leave_the_orthonormal_set_and_raise_the_objective(solved):
    training, mh, ml, p, history = solved
    terms = SOLVER.build_objective(training, np.eye(WIDTH))
    a, b, c = terms.gallery_denoising, terms.gallery_coupling, terms.cross_coupling
    mh = solve_sylvester(np.linalg.solve(b, a), p.T @ p, np.linalg.solve(b, c @ ml @ p))
    np.testing.assert_allclose(a @ mh + b @ mh @ p.T @ p, c @ ml @ p, atol=1e-8)
    ml = np.linalg.solve(terms.probe_denoising + terms.probe_coupling, c.T @ mh @ p.T)
    p = ml.T @ c.T @ mh @ np.linalg.inv(mh.T @ b @ mh)
    assert min(abs(m.T @ m - np.eye(3)).max() for m in (mh, ml)) > 0.5
    assert evaluate_formula(training, *map(torch.tensor, (mh, ml, p))) > history[-1] + 0.1 * abs(history[-1])


def test_paper_solver_refuses_unbounded_weights(draw_rows):
    with pytest.raises(CMAEError, match="without bound"):
        CMAE("paper", alpha=1, lambda1=1, lambda2=3).fit(*draw_rows())


@pytest.mark.parametrize("width", [24, 1500])
@pytest.mark.slow
def test_paper_solver_exposes_matrices_and_outputs(draw_rows, width):
    gallery, _, probe, *_ = rows = draw_rows(width=width)
    model = CMAE("paper", dim=5).fit(*rows)
    for m in (model.Mh_, model.Ml_):
        np.testing.assert_allclose(m.T @ m, np.eye(5), atol=1e-3)
    x = model.encoders_.gallery_normaliser(gallery)
    codes = model.encode_gallery(gallery), model.encode_probe(probe)
    np.testing.assert_allclose(model.decode(codes[0]), (model.Ml_ @ model.P_ @ model.Mh_.T @ x.T).T, atol=1e-4)
    np.testing.assert_allclose(cdist(*map(model.decode, codes)), cdist(*codes), atol=1e-3)


def test_paper_solver_hidden_size_is_fraction_of_directions(draw_rows):
    fixed = {"alpha": 1, "lambda1": 1.4, "lambda2": 0.4, "directions": 20, "hidden": 0.5}
    assert [CMAE("paper", **fixed, dim=dim).fit(*draw_rows()).Mh_.shape[1] for dim in (None, 4)] == [10, 4]


def test_selection_by_auc_prefers_globally_thresholdable_distance(draw_rows):
    """A probe's length leaves its ranking almost alone, but spoils a threshold for all."""
    training = TrainingSet.from_arrays(*draw_rows(people=90))
    rows = make_folds(training, 3, 0)
    rng, scores = np.random.default_rng(0), []
    for spread, noise in ((3.0, 0.1), (0.0, 0.5)):
        folds = []
        for fold in rows:
            gallery = rng.normal(size=(len(fold.test.gallery), 8))
            gallery /= np.linalg.norm(gallery, axis=1, keepdims=True)
            lengths = 1 + spread * rng.random((len(gallery), 1))
            folds.append(
                FoldEmbeddings(fold, gallery, lengths * (gallery + noise * rng.normal(size=gallery.shape) / 2))
            )
        scores.append(choice.score_folds(training, folds))
    assert (choice.find_best_index(scores, "rank"), choice.find_best_index(scores, "auc")) == (0, 1)
