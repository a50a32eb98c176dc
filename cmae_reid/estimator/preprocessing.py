"""Normalising and reducing training rows for a solver, and lifting its solution to encoders of raw features.

A mean over a few people removes those people's appearance instead of the camera's bias, however many rows they have.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import UNLABELLED, iterate_chunks, l2_normalise, sample_indices
from cmae_reid.estimator.bands import Band, merge_projections, split_into_bands
from cmae_reid.estimator.encoders import (
    CoupledEncoders,
    Normaliser,
    PostProcessing,
    compute_median_norm,
    compute_model_id,
)
from cmae_reid.estimator.linalg import LazyRows, Rows, materialise_rows, select_rows
from cmae_reid.estimator.quantisation import quantise_if_large
from cmae_reid.estimator.solution import Candidate
from cmae_reid.estimator.training_set import TrainingSet

MAX_WEIGHTS = 11_000_000  # In each projection, unless `dim` is given. This keeps a saved model under 25 MB.
MIN_DIM = 128
LENGTH_ROWS = 128  # Enough for a median.


@dataclass(frozen=True)
class PreprocessedData:
    """Rows that have been normalised, split into one or more bands, and projected onto a small basis for each.

    Attributes:
        normalisers: Of the gallery, the bridges and the probes.
    """

    training: TrainingSet
    block_weights: list[float]
    normalisers: list[Normaliser]
    bands: list[Band]

    def solve_encoders(
        self, candidate: Candidate, dim: int | None, hubness: float, length_share: float = 0.0
    ) -> tuple[CoupledEncoders, dict[str, np.ndarray]]:
        """Return encoders whose codes have at most `dim` values, and the solver's additional outputs.

        A candidate with no `max_length` gets `length_share` of the median length of the training gallery's codes.
        """
        width, columns = self.training.width, self.count_projection_columns(dim, hubness)
        solutions = [candidate.solver(band.training) for band in self.bands]
        gallery, probe = map(quantise_if_large, merge_projections(self.bands, solutions, width, columns))

        gallery_normaliser, bridge_normaliser, probe_normaliser = self.normalisers
        postprocessing = PostProcessing(candidate.blend, candidate.unit_length, candidate.max_length or 0.0)
        encoders = CoupledEncoders(
            gallery_normaliser, bridge_normaliser, probe_normaliser, gallery, probe, postprocessing, ""
        )

        if candidate.max_length is None:
            postprocessing = replace(postprocessing, max_length=length_share * self.compute_training_norm(encoders))
        if hubness:
            rows = sample_indices(len(self.training.probe))
            projected = probe_normaliser.project_features(self.training.probe[rows], probe)
            postprocessing = postprocessing.with_hubness(hubness, projected, self.training.probe_labels.groups[rows])
        model_id = compute_model_id(
            gallery,
            probe,
            np.array([postprocessing.blend, postprocessing.unit_length, postprocessing.max_length, hubness]),
        )

        lifted = {name: self.bands[0].basis.lift_projection(matrix) for name, matrix in solutions[0].directions.items()}
        return replace(encoders, postprocessing=postprocessing, model_id=model_id), solutions[0].details | lifted

    def count_projection_columns(self, dim: int | None, hubness: float) -> int:
        """Return the maximum column count for codes of `dim` values, one of which the hub penalty may take."""
        dim = dim or max(MIN_DIM, MAX_WEIGHTS // (self.training.width + tuning.COHORT_SIZE))
        return dim - 1 if hubness else dim

    def compute_training_norm(self, encoders: CoupledEncoders) -> float:
        """Return the median length of the training gallery's codes, before any limit or penalty."""
        encoders = replace(encoders, postprocessing=PostProcessing(encoders.postprocessing.blend))
        rows = sample_indices(len(self.training.gallery), LENGTH_ROWS)
        return compute_median_norm(encoders.encode_gallery(self.training.gallery[rows], self.training.bridges[0][rows]))


def preprocess_training_set(
    training: TrainingSet, blocks: Sequence[int], block_weights: Sequence[float], bands: int
) -> PreprocessedData:
    """Normalise and reduce `training`. This dominates a fit's time, so it is cached for a model and its baselines."""
    settings = repr((list(blocks), list(block_weights), bands))
    if settings not in training.preprocessing_cache:
        training.preprocessing_cache.clear()
        normalisers = fit_normalisers(training, blocks, block_weights)
        sets = [LazyRows(rows, normaliser, training.width) for rows, normaliser in training.pair_with_sets(normalisers)]
        training.preprocessing_cache[settings] = (
            normalisers,
            split_into_bands(training.with_sets(sets), training.heights, bands),
        )
    return PreprocessedData(training, list(block_weights), *training.preprocessing_cache[settings])


def fit_normalisers(training: TrainingSet, blocks: Sequence[int], weights: Sequence[float]) -> list[Normaliser]:
    """Return the gallery, bridge and probe normalisers. A block's weight is its fraction of the squared length."""
    means = _compute_means(training)
    lengths = np.sqrt(np.divide(weights, sum(weights))).tolist()
    return [Normaliser(mean.astype(np.float32), list(blocks), lengths) for mean in means]


def _compute_means(training: TrainingSet) -> list[np.ndarray]:
    """Return the (width,) means of the gallery, the bridges and the probes, or zeros if they would be unreliable."""
    zeros = [np.zeros(training.width)] * 3
    if min(len(training.gallery), len(training.probe)) < tuning.MIN_CENTRING_ROWS:
        return zeros
    person_shares = estimate_person_shares(training)
    # Hand-crafted descriptors share so large a mean that even a poor estimate of it is better than none.
    if not training.has_heights and np.mean(1 / person_shares) < tuning.MIN_CENTRING_PEOPLE:
        return zeros
    bridge_mean = np.mean([_compute_mean(bridge) for bridge in training.bridges], axis=0)
    return [
        _compute_mean(training.gallery),
        bridge_mean,
        _compute_mean(training.probe, compute_balanced_weights(person_shares)),
    ]


def _compute_mean(rows: Rows, weights: np.ndarray | None = None) -> np.ndarray:
    shares = (np.full(len(rows), 1 / len(rows)) if weights is None else weights).astype(np.float32)
    return np.sum([shares[part] @ rows[part] for part in iterate_chunks(*rows.shape)], axis=0, dtype=float)


MAX_COLUMNS = 512
MAX_REFERENCE_ROWS = 512


def estimate_person_shares(training: TrainingSet) -> np.ndarray:
    """Return (probes,): for each probe, the estimated fraction of all probes that show the same person.

    Identity labels are exact. Otherwise a probe counts its own track, or all its near duplicates if those are more.
    The mean of the reciprocals estimates the number of people.
    """
    labels = training.probe_labels
    group_shares = np.bincount(labels.groups)[labels.groups] / len(labels)
    if (labels.pids != UNLABELLED).all():
        return group_shares

    probes = _sample_columns(training.probe)
    reference = probes[sample_indices(len(probes), MAX_REFERENCE_ROWS)]
    typical_distance = _compute_mean_distance(reference)
    indices = sample_indices(len(training.gallery), MAX_REFERENCE_ROWS)
    gallery, bridge = (_sample_columns(select_rows(rows, indices)) for rows in (training.gallery, training.bridges[0]))
    if not np.array_equal(gallery, bridge):  # A real bridge shows the spread that one person's probes cannot.
        typical_distance = max(typical_distance, tuning.MIN_PROBE_SPREAD * _compute_mean_distance(bridge))
    is_duplicate = 1 - probes @ reference.T <= tuning.DUPLICATE_DISTANCE * typical_distance
    return np.maximum(group_shares, is_duplicate.mean(axis=1))


def compute_balanced_weights(person_shares: np.ndarray) -> np.ndarray:
    """Return (probes,) weights that sum to 1. They are uniform, except that a dominant person gets an average share."""
    is_dominant = person_shares > tuning.MAX_PERSON_SHARE
    weights = np.ones(len(person_shares))
    if not is_dominant.all():
        weights[is_dominant] = person_shares[~is_dominant].mean() / person_shares[is_dominant]
    return weights / weights.sum()


def _sample_columns(rows: Rows) -> np.ndarray:
    columns = sample_indices(rows.shape[1], MAX_COLUMNS)
    return l2_normalise(
        materialise_rows(LazyRows(rows, lambda batch: batch[:, columns], len(columns))).astype(np.float32)
    )


def _compute_mean_distance(unit_vectors: np.ndarray) -> float:
    """Return the mean cosine distance over all pairs."""
    mean = unit_vectors.mean(axis=0)
    return float(1 - mean @ mean)
