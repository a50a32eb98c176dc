"""The published objective (Wang, Ding and Fu, IJCAI 2016), minimised by alternating closed-form steps.

    J = |Xh − Mh Mh' Xh~|² + |Z − Ml Ml' Z~|² + α |P Mh' Xh − Ml' Xl|²
        + λ1 |Ml P Mh' Xhp − Ml Ml' Ylp|² − λ2 |Ml P Mh' Xhn − Ml Ml' Yln|²

Mh and Ml have orthonormal columns. docs/method.md explains the symbols and our readings of the paper.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cmae_reid.errors import InputError
from cmae_reid.estimator.linalg import compute_bottom_eigenvectors
from cmae_reid.estimator.solution import Solution
from cmae_reid.estimator.training_set import TrainingSet

RIDGE = 1e-6
INNER_STEPS = 5


def compute_denoising_loss(moment: np.ndarray, noise: float) -> np.ndarray:
    """Return A(X): over corruptions that zero a fraction `noise` of values, E|X − M M' X~|² = tr S + tr M'AM."""
    kept = 1 - noise
    return (kept**2 - 2 * kept) * moment + kept * noise * np.diag(moment.diagonal())


@dataclass(frozen=True)
class Objective:
    """J in terms of second moments."""

    gallery_denoising: np.ndarray
    """Ah"""
    probe_denoising: np.ndarray
    """Al"""
    gallery_coupling: np.ndarray
    """Bh, with a small ridge"""
    probe_coupling: np.ndarray
    """Bl"""
    cross_coupling: np.ndarray
    """C"""
    constant: float

    def __call__(self, gallery: np.ndarray, probe: np.ndarray, mapping: np.ndarray) -> float:
        """Return J at Mh (`gallery`), Ml (`probe`) and P (`mapping`)."""
        mapped = gallery @ mapping.T
        return float(
            self.constant
            + np.vdot(gallery, self.gallery_denoising @ gallery)
            + np.vdot(probe, (self.probe_denoising + self.probe_coupling) @ probe)
            + np.vdot(mapped, self.gallery_coupling @ mapped - 2 * self.cross_coupling @ probe)
        )

    def solve_probe_encoder(self, gallery: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the Ml and P that jointly minimise J, given Mh (`gallery`)."""
        cross = self.cross_coupling.T @ gallery
        regression = np.linalg.solve(gallery.T @ self.gallery_coupling @ gallery, cross.T).T
        probe = compute_bottom_eigenvectors(
            self.probe_denoising + self.probe_coupling - regression @ cross.T, gallery.shape[1]
        )
        return probe, probe.T @ regression

    @cached_property
    def _curvatures(self) -> tuple[float, float]:
        return max(_compute_largest_eigenvalue(self.gallery_denoising), 0), _compute_largest_eigenvalue(
            self.gallery_coupling
        )

    def update_gallery_encoder(self, gallery: np.ndarray, probe: np.ndarray, mapping: np.ndarray) -> np.ndarray:
        """Return an Mh with no higher J. Each step minimises a linear majoriser of J at the previous Mh."""
        stretch = mapping.T @ mapping
        denoising, coupling = self._curvatures
        curvature = denoising + coupling * _compute_largest_eigenvalue(stretch)
        target = self.cross_coupling @ probe @ mapping
        for _ in range(INNER_STEPS):
            slope = self.gallery_denoising @ gallery + self.gallery_coupling @ gallery @ stretch - target
            left, _, right = np.linalg.svd(curvature * gallery - slope, full_matrices=False)
            gallery = left @ right
        return gallery


def _compute_largest_eigenvalue(matrix: np.ndarray) -> float:
    return float(np.linalg.eigvalsh(matrix)[-1])


@dataclass(frozen=True)
class Paper:
    alpha: float = 1.0
    lambda1: float = 1.4
    lambda2: float = 0.4
    noise: float = 0.5
    dim: int = 100
    directions: int = 200
    """The size of the PCA basis in which the auto-encoders work."""
    hidden: float = 1.0
    """The hidden layer's size as a fraction of the basis, up to `dim`."""
    tolerance: float = 1e-4
    iterations: int = 100

    def __post_init__(self) -> None:
        if self.noise >= 1:
            raise InputError(f"noise is {self.noise}, but the paper's solver takes a probability below 1.")

    def build_objective(self, training: TrainingSet, basis: np.ndarray) -> Objective:
        terms = [
            (self.alpha, training.bridge_scatter.project_onto(basis)),
            (self.lambda1, training.matching_scatter.project_onto(basis)),
            (-self.lambda2, training.non_matching_scatter.project_onto(basis)),
        ]
        high, low, cross = np.sum([weight * np.array([s.high, s.low, s.cross]) for weight, s in terms], axis=0)
        gallery, probe = terms[0][1].high, terms[0][1].low + basis.T @ training.probe_moment @ basis
        high += RIDGE * np.trace(gallery) / len(gallery) * np.eye(len(high))
        if np.linalg.eigvalsh(high)[0] < -RIDGE * np.trace(gallery):
            raise InputError(
                f"lambda2={self.lambda2} outweighs alpha={self.alpha} and lambda1={self.lambda1}: pushing non-matching "
                "pairs apart would lower the objective without bound. Keep lambda2 at or below lambda1."
            )
        losses = compute_denoising_loss(gallery, self.noise), compute_denoising_loss(probe, self.noise)
        return Objective(*losses, high, low, cross, np.trace(gallery) + np.trace(probe))

    def __call__(self, training: TrainingSet) -> Solution:
        basis = training.principal_directions[:, : self.directions]
        objective = self.build_objective(training, basis)
        rank = np.linalg.matrix_rank(basis.T @ training.gallery_moment @ basis, rtol=1e-6, hermitian=True)
        gallery = compute_bottom_eigenvectors(
            objective.gallery_denoising, max(1, min(self.dim, rank, round(self.hidden * basis.shape[1])))
        )
        probe, mapping = objective.solve_probe_encoder(gallery)
        history = [objective(gallery, probe, mapping)]
        for _ in range(self.iterations):
            gallery = objective.update_gallery_encoder(gallery, probe, mapping)
            probe, mapping = objective.solve_probe_encoder(gallery)
            history.append(objective(gallery, probe, mapping))
            if history[-2] - history[-1] <= self.tolerance * abs(history[-1]):
                break
        details = {"P": mapping, "objective": np.array(history)}
        return Solution(basis @ gallery @ mapping.T, basis @ probe, details, {"Mh": basis @ gallery})
