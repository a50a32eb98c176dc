"""The baselines, as estimators with `CMAE`'s normalisation, basis, folds, seed and `dim`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from cmae_reid import tuning
from cmae_reid.estimator import selection
from cmae_reid.estimator.base import CoupledEstimator, SharedSettings
from cmae_reid.estimator.cmae import CMAE
from cmae_reid.estimator.cross_validation import Fold, FoldEmbeddings, is_labelled, make_folds
from cmae_reid.estimator.linalg import materialise_rows
from cmae_reid.estimator.solution import Candidate, Solver
from cmae_reid.estimator.training_set import TrainingSet
from cmae_reid.evaluation import baseline_solvers as baselines
from cmae_reid.evaluation.baseline_solvers import ITML, LMNN, MatchedRows
from cmae_reid.evaluation.scdl import SCDL, Dictionaries, SparseEncoders


def _list_both_distances(solver: Callable[..., Solver], values: Sequence[float]) -> list[Candidate]:
    return [Candidate(solver(value), unit_length=unit) for value in values for unit in (True, False)]


def _expand_grid(solver: Callable[..., Solver], grid: dict[str, Sequence[float]]) -> list[Candidate]:
    return [Candidate(solver(**values), unit_length=unit) for values in ParameterGrid(grid) for unit in (True, False)]


LABEL_FREE = {
    "normalised": [Candidate(baselines.Normalised(), unit_length=True)],
    "ridge": _list_both_distances(baselines.Ridge, tuning.GRIDS["ridge"]),
    "uncoupled": _list_both_distances(baselines.Uncoupled, tuning.GRIDS["uncoupled"]),
}
LABELLED = {
    "xqda": _list_both_distances(baselines.XQDA, tuning.GRIDS["xqda"]),
    "kissme": _list_both_distances(baselines.KISSME, tuning.GRIDS["kissme"]),
    "cca": _list_both_distances(baselines.CCA, tuning.GRIDS["cca"]),
    "nrml": _list_both_distances(baselines.NRML, tuning.GRIDS["nrml"]),
    "lmnn": _expand_grid(LMNN, tuning.GRIDS["lmnn"]),
    "itml": _expand_grid(ITML, tuning.GRIDS["itml"]),
    "scdl": LABEL_FREE["normalised"],  # The linear step before its dictionaries.
}
ABLATIONS = {"no_bridge": {"alpha": 0.0, "blend": 0.0}, "one_encoder": {"tie": 1e6}}
"""Overrides that each disable one component of the spectral model."""
BASELINES = [*LABEL_FREE, *LABELLED, *ABLATIONS]


class Baseline(CoupledEstimator):
    """One of LABEL_FREE or LABELLED. Cross-validation selects its parameters, and whether codes have unit length."""

    def __init__(
        self,
        method: str,
        shared: SharedSettings | None = None,
        blocks: Sequence[int] | None = None,
        block_weights: Sequence[float] | Sequence[Sequence[float]] | None = None,
    ) -> None:
        self.method = method
        self.shared = shared
        self.blocks = blocks
        self.block_weights = block_weights

    def get_settings(self) -> SharedSettings:
        return self.shared or SharedSettings()

    def with_dim(self, dim: int) -> Self:
        return self.set_params(shared=replace(self.get_settings(), dim=dim))

    def _list_candidates(self, training: TrainingSet, bands: int) -> list[Candidate]:
        return (LABEL_FREE | LABELLED)[self.method]


class SparseBaseline(Baseline):
    """SCDL, on the principal components of the normalised rows. It is non-linear, so bands and hubness are off."""

    def get_settings(self) -> SharedSettings:
        return replace(super().get_settings(), bands=1, hubness=0.0, dim=max(tuning.GRIDS["scdl"]["directions"]))

    def fit_training_set(self, training: TrainingSet, hold_out: bool = False) -> Self:
        super().fit_training_set(training)
        linear, settings = self.encoders_, self.get_settings()
        gallery = np.asarray(linear.encode_gallery(materialise_rows(training.gallery)))
        reduced = training.with_sets(
            [gallery, gallery, np.asarray(linear.encode_probe(materialise_rows(training.probe)))]
        )
        methods = [SCDL(**values) for values in ParameterGrid(tuning.GRIDS["scdl"])]
        folds = make_folds(training, settings.folds, settings.random_state) if is_labelled(training) else []
        tried = [[_encode_fold(method, reduced, fold) for fold in folds] for method in methods]
        best = (
            selection.find_best_index([selection.score_folds(training, item) for item in tried], settings.choose_by)
            if folds
            else 0
        )
        encoders: Any = SparseEncoders(linear, _fit_dictionaries(methods[best], reduced))
        self.encoders_, self.params_ = encoders, self.params_ | vars(methods[best])
        self.held_out_ = tried[best] if hold_out else []
        return self


def _fit_dictionaries(method: SCDL, training: TrainingSet) -> Dictionaries:
    rows = MatchedRows.from_training_set(training, np.eye(training.width)[:, : method.directions])
    return method.fit(rows.gallery, rows.probe)[0]


def _encode_fold(method: SCDL, training: TrainingSet, fold: Fold) -> FoldEmbeddings:
    found, tested = _fit_dictionaries(method, training.select_rows(fold.train)), training.select_rows(fold.test)
    return FoldEmbeddings(fold, found.rebuild_gallery(tested.gallery[:]), found.rebuild_probes(tested.probe[:]))


def create_baseline(method: str, model: CMAE) -> CoupledEstimator:
    """Return the baseline named `method`, one of BASELINES, with the settings and blocks of `model`."""
    if method not in ABLATIONS:
        kind = SparseBaseline if method == "scdl" else Baseline
        return kind(method, model.get_settings(), model.blocks, model.block_weights)
    if model.solver != "spectral":
        model = CMAE(**vars(model.get_settings()), blocks=model.blocks, block_weights=model.block_weights)
    return clone(model).set_params(**ABLATIONS[method])
