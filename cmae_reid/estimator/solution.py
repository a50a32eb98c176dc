"""The solver interface: a function from training rows to two projections."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cmae_reid.arrays import CACHE_CHUNK_SIZE, iterate_chunks
from cmae_reid.estimator.training_set import TrainingSet


@dataclass(frozen=True)
class RowWeights:
    """Both projections as weighted sums of training rows, which is how the dual form of a solver finds them.

    Attributes:
        weights: (rows, code values), over the gallery, bridge and probe rows in that order.
        gallery_rows: The number of gallery rows.
        coupling: (2, 2). Mixes the sum over the gallery and the sum over the rest into the two projections.
    """

    weights: np.ndarray
    gallery_rows: int
    coupling: np.ndarray

    def compute_projections(self, rows: np.ndarray, dim: int | None = None) -> np.ndarray:
        """Return both projections as (2, width, dim), from the (rows, width) training `rows` in any basis."""
        weights, split = self.weights[:, :dim].astype(rows.dtype), self.gallery_rows
        projections = np.empty((2, rows.shape[1], weights.shape[1]), rows.dtype)
        for part in iterate_chunks(rows.shape[1], weights.shape[1], CACHE_CHUNK_SIZE):
            over_gallery, over_rest = rows[:split, part].T @ weights[:split], rows[split:, part].T @ weights[split:]
            for projection, (of_gallery, of_rest) in zip(projections, self.coupling.tolist(), strict=True):
                np.add(of_gallery * over_gallery, of_rest * over_rest, out=projection[part])
        return projections


@dataclass(frozen=True)
class Solution:
    """Two (width, code values) projections, with the most useful columns first.

    Attributes:
        details: The solver's additional outputs.
        directions: Additional outputs whose rows are features, as the projections' are.
        row_weights: The projections in dual form, if the solver has it.
    """

    gallery: np.ndarray
    probe: np.ndarray
    details: dict[str, np.ndarray] = field(default_factory=dict)
    directions: dict[str, np.ndarray] = field(default_factory=dict)
    row_weights: RowWeights | None = None


Solver = Callable[[TrainingSet], Solution]
"""A frozen dataclass of parameters that can be called."""


@dataclass(frozen=True)
class Candidate:
    """One way to fit: a solver with all of its parameters, and the settings of `PostProcessing`."""

    solver: Solver
    blend: float = 0.0
    unit_length: bool = False
    max_length: float | None = 0.0
    """None means that it is estimated on held-out people."""

    @property
    def parameters(self) -> dict[str, Any]:
        return vars(self.solver) | {"blend": self.blend, "unit_length": self.unit_length, "max_length": self.max_length}

    def with_parameters(self, values: Mapping[str, Any]) -> Candidate:
        """Return a copy with these `parameters` replaced."""
        solver: Any = self.solver
        of_solver = {name: value for name, value in values.items() if name in vars(solver)}
        others = {name: value for name, value in values.items() if name not in of_solver}
        changed = replace(self, solver=replace(solver, **of_solver), **others)
        return replace(changed, max_length=0.0) if changed.unit_length else changed
