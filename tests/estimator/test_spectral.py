import numpy as np
import pytest
from scipy import linalg

from cmae_reid.estimator import linalg as eigenproblems
from cmae_reid.estimator.linalg import factorise_gram, solve_generalised_eigenproblem
from cmae_reid.estimator.spectral_solver import Spectral
from cmae_reid.estimator.training_set import TrainingSet


def compute_metric(solution):
    """Unlike the columns, this does not depend on signs or rotations."""
    stacked = np.vstack([solution.gallery, solution.probe])
    return stacked @ stacked.T


@pytest.mark.parametrize("width", [7, 90])
@pytest.mark.parametrize("labels", ["all", "some", "none"])
@pytest.mark.parametrize("shots", [1, 3])
def test_gram_route_equals_direct_route(draw_rows, width, labels, shots):
    gallery, bridge, probe, ids, _ = draw_rows(people=9, width=width, shots=shots)
    ids = [pid if labels == "all" or (labels == "some" and pid < 5) else None for pid in ids]
    training = TrainingSet.from_arrays(gallery, [bridge, 0.9 * bridge], probe[2:], ids, ids[2:])
    solver = Spectral(alpha=0.4, noise=0.3, tie=6, keep=0, match=0.7, track=0.6, whiten=0.2)
    np.testing.assert_allclose(
        compute_metric(solver.solve_dual(training)), compute_metric(solver.solve_primal(training)), atol=1e-8
    )


def test_spectral_solver_equals_definition(draw_rows):
    gallery, bridge, probe, *_ = rows = draw_rows(width=6)
    pairs, bridges, identity = np.hstack([gallery, -probe]), np.hstack([gallery, -bridge]), np.eye(6)
    similar = np.block([[identity, identity], [identity, identity]])
    unlike = np.block([[identity, -identity], [-identity, identity]])
    loss = 0.7 * pairs.T @ pairs / 40 + 0.4 * bridges.T @ bridges / 40 + 0.3 / 4 * (similar + 6 * unlike)
    gain = linalg.block_diag(gallery.T @ gallery, probe.T @ probe) / 40 + 1.5 * 0.3 / 2 * np.eye(12)
    ratios, columns = linalg.eigh(gain, loss)
    expected = columns * (1 - 1 / ratios).clip(0) @ columns.T
    solution = Spectral(alpha=0.4, noise=0.3, tie=6, keep=1.5, match=0.7)(TrainingSet.from_arrays(*rows))
    np.testing.assert_allclose(compute_metric(solution), expected, atol=1e-10)


def test_spectral_solver_hard_coupling_gives_one_encoder(draw_rows):
    solution = Spectral(tie=1e10, noise=0.1)(TrainingSet.from_arrays(*draw_rows()))
    np.testing.assert_allclose(solution.gallery, solution.probe, atol=1e-5)


@pytest.mark.parametrize(
    ("count", "rank", "maximum"), [(30, 90, 40), (30, 12, 40), (60, 90, 40), (200, 90, 20), (200, 9, 20)]
)
def test_gram_factors_give_orthonormal_principal_basis(count, rank, maximum):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(count, rank)) / np.arange(1, rank + 1) ** 0.5 @ rng.normal(size=(rank, 300))
    coordinates, mix = factorise_gram(rows @ rows.T, maximum)
    axes = rows.T @ mix
    np.testing.assert_allclose(axes.T @ axes, np.eye(min(count, rank, maximum)), atol=1e-7)
    np.testing.assert_allclose(coordinates, rows @ axes, atol=1e-7)
    assert (coordinates**2).sum() > 0.995 * (linalg.svdvals(rows)[:maximum] ** 2).sum()


def test_spectral_solver_recovers_from_lapack_nonconvergence(monkeypatch):
    def raise_error(_):
        raise np.linalg.LinAlgError

    monkeypatch.setattr(np.linalg, "eigh", raise_error)
    np.testing.assert_allclose(solve_generalised_eigenproblem(np.diag([6.0, 2]), np.diag([2.0, 2]))[0], [1, 3])


def test_spectral_solver_includes_tracks_and_whitening_in_loss(draw_rows):
    gallery, bridge, probe, ids, _ = draw_rows(width=6, shots=2)
    training = TrainingSet.from_arrays(gallery, bridge, probe, gallery_tracks=ids, probe_tracks=ids)
    halves = [(rows[::2] - rows[1::2]) / 2 for rows in (gallery, probe)]
    added = 0.6 * linalg.block_diag(*(half.T @ half / 40 for half in halves))
    added[6:, 6:] += 0.2 * probe.T @ probe / 80
    np.testing.assert_allclose(
        Spectral(track=0.6, whiten=0.2)._build_loss(training) - Spectral()._build_loss(training), added, atol=1e-10
    )


def test_spectral_solver_solves_large_problem_in_single_precision(monkeypatch):
    monkeypatch.setattr(eigenproblems, "MAX_DOUBLE_PRECISION", 10)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2, 150, 200)) * np.geomspace(1, 0.01, 200)
    gain, loss = rows[0].T @ rows[0], rows[1].T @ rows[1] + 1e-2 * np.eye(200)
    ratios, vectors = solve_generalised_eigenproblem(gain, loss)
    np.testing.assert_allclose(vectors.T @ loss @ vectors, np.eye(200), atol=1e-4)
    np.testing.assert_allclose(vectors.T @ gain @ vectors, np.diag(ratios), atol=1e-5 * ratios[-1])
