"""Fitting the encoders. A backbone and the descriptors are fitted separately, and their codes are fused."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.metrics.pairwise import euclidean_distances

from cmae_reid import tuning
from cmae_reid.arrays import sample_indices
from cmae_reid.errors import InputError
from cmae_reid.estimator import selection
from cmae_reid.estimator.base import CoupledEstimator
from cmae_reid.estimator.cross_validation import FoldEmbeddings
from cmae_reid.estimator.encoders import Encoders, FusedEncoders, FusedPart, concatenate_codes
from cmae_reid.estimator.training_set import RowIndices, TrainingSet
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.domains.features import TrainingFeatures
from cmae_reid.model.domains.held_out import can_calibrate

SPREAD_ROW_COUNT = 256


@dataclass(frozen=True)
class EncoderFit:
    """The result of fitting one estimator, or of fusing two.

    Attributes:
        record: The parameters, as `Matcher.record` holds them.
        held_out: The codes in each fold. It is empty without cross-validation.
        uses_labels: Whether any part was fitted on matching pairs of a gallery row and a probe.
    """

    encoders: Encoders
    record: dict[str, Any]
    held_out: list[FoldEmbeddings]
    uses_labels: bool


def fit_encoders(
    features: TrainingFeatures,
    training: TrainingSet,
    estimator: CoupledEstimator,
    hold_out: bool,
    has_pseudo_labels: bool = False,
) -> EncoderFit:
    """Fit copies of `estimator` on `training`, which is `features.training` or a relabelled sample of it.

    Args:
        hold_out: Whether to cross-validate even if there is no parameter to choose.
        has_pseudo_labels: Fixes the parameters, since cross-validation would favour the model that made the labels.
    """
    extractor, has_bridge = features.extractor, features.bridge is not None
    if extractor is None:
        return _fit_estimator(clone(estimator), training, hold_out, has_bridge)
    if extractor.backbone is None:
        return _fit_estimator(_configure_estimator(estimator, extractor, {}), training, hold_out, has_bridge)

    backbone = Extractor([], backbone=extractor.backbone)
    backbone_defaults = _get_pseudo_label_backbone_defaults(training) if has_pseudo_labels else {}
    if not extractor.descriptors:
        return _fit_estimator(
            _configure_estimator(estimator, backbone, backbone_defaults), training, hold_out, has_bridge
        )

    descriptor_defaults = _get_pseudo_label_descriptor_defaults(training) if has_pseudo_labels else {}
    fits = []
    for part, columns, defaults in (
        (backbone, slice(0, backbone.width), backbone_defaults),
        (extractor.with_backbone(None), slice(backbone.width, None), descriptor_defaults),
    ):
        # Unit length keeps the parts' relative scale the same for unseen identities as for the training ones.
        part_estimator = _halve_dim(_configure_estimator(estimator, part, {"unit_length": True} | defaults))
        fits.append(
            _fit_estimator(part_estimator, training.select_columns(columns), can_calibrate(training), has_bridge)
        )

    uses_labels = any(fit.uses_labels for fit in fits)
    weight = _compute_default_weight(training, uses_labels, features.backbone_stability)
    if uses_labels and not has_pseudo_labels and len(training.paired_identities) >= tuning.MIN_WEIGHT_SELECTION_PEOPLE:
        weight = _select_weight(training, fits, weight)
    used = {"backbone": fits[0].record["used"], "descriptors": fits[1].record["used"], "descriptor_weight": weight}
    record = {"given": estimator.get_arguments(), "used": used, "details": {}}
    return EncoderFit(_fuse_encoders(training, fits, weight), record, _fuse_folds(fits, weight), uses_labels)


def encode_training_set(encoders: Encoders, training: TrainingSet) -> tuple[np.ndarray, np.ndarray]:
    """Return the (m, dim) codes of the probes, or of the bridge if there are none, and the (n, dim) gallery codes."""
    gallery, bridge = training.gallery[:], training.bridges[0][:]
    probes = training.probe[:] if len(training.probe) else bridge
    return np.asarray(encoders.encode_probe(probes)), np.asarray(encoders.encode_gallery(gallery, bridge))


def _fit_estimator(estimator: CoupledEstimator, training: TrainingSet, hold_out: bool, has_bridge: bool) -> EncoderFit:
    """Fit `estimator`. As for new entries, held-out gallery codes use their bridge only if `has_bridge`."""
    estimator.fit_training_set(training, hold_out)
    folds = estimator.held_out_ if has_bridge else [fold.remove_bridge() for fold in estimator.held_out_]
    uses_labels = estimator.params_.get("match") != 0 and estimator.paired_identity_count_ > 0
    return EncoderFit(estimator.encoders_, estimator.get_record(), folds, uses_labels)


def _configure_estimator(
    estimator: CoupledEstimator, extractor: Extractor, defaults: dict[str, Any]
) -> CoupledEstimator:
    return estimator.with_defaults(defaults).set_params(blocks=extractor.blocks, block_weights=extractor.weightings)


def _get_pseudo_label_backbone_defaults(training: TrainingSet) -> dict[str, Any]:
    solver_parameters = vars(selection.create_label_free_solver(training, bands=1)) | tuning.LIGHTLY_LABELLED
    return solver_parameters | {"blend": tuning.BLEND, "unit_length": True}


def _get_pseudo_label_descriptor_defaults(training: TrainingSet) -> dict[str, Any]:
    return vars(selection.create_descriptor_solver(training)) | {"blend": tuning.BLEND}


def check_fused_dim(dim: int | None) -> None:
    """Raise an `InputError` if `dim` cannot be split between a backbone and the descriptors."""
    if dim == 1:
        raise InputError("dim is 1, but the backbone and the descriptors need one value each. Raise it.")


def _halve_dim(estimator: CoupledEstimator) -> CoupledEstimator:
    dim = estimator.get_settings().dim
    check_fused_dim(dim)
    return estimator.with_dim(dim // 2) if dim else estimator


def _compute_default_weight(training: TrainingSet, uses_labels: bool, backbone_stability: float) -> float:
    """Return the descriptors' weight. It grows with their supervision, and as the backbone's stability falls.

    `backbone_stability` is a label-free proxy for accuracy: an embedding that changes with illumination and cropping
    also changes between cameras.
    """
    matched_count = int(np.count_nonzero(training.pairs.probe_weights)) if uses_labels else 0
    match_term = min(1, matched_count / tuning.FULL_WEIGHT_MATCH_COUNT)
    instability_term = tuning.INSTABILITY_SLOPE * max(0, tuning.STABLE_COSINE - backbone_stability)
    if training.probe_labels.has_groups:
        instability_term *= tuning.TRACK_INSTABILITY_FACTOR
    return tuning.DESCRIPTOR_WEIGHT + match_term + instability_term


def _select_weight(training: TrainingSet, fits: Sequence[EncoderFit], default_weight: float) -> float:
    """Return `default_weight`, unless another weight ranks the held-out identities significantly better."""
    weights = default_weight, *tuning.DESCRIPTOR_WEIGHTS
    scores = [selection.score_folds(training, _fuse_folds(fits, weight)) for weight in weights]
    best_index = selection.find_best_index(scores)
    return weights[best_index] if selection.is_significantly_better(scores[best_index], scores[0]) else default_weight


def _compute_spread(probe_codes: np.ndarray, gallery_codes: np.ndarray) -> float:
    """Return the mean interquartile range of a probe's squared distances, which its few true matches do not affect."""
    lower, upper = np.quantile(euclidean_distances(probe_codes, gallery_codes, squared=True), [0.25, 0.75], axis=1)
    return max(float(np.mean(upper - lower)), 1e-12)


def _compute_shares(weight: float, spreads: Sequence[float]) -> list[float]:
    """Return the two parts' shares of the squared distance. At equal `spreads`, their ratio is 1 to `weight`."""
    shares = np.array([1, weight]) / spreads
    return (shares / shares.sum()).tolist()


def _list_usable_folds(fits: Sequence[EncoderFit]) -> list[tuple[tuple[FoldEmbeddings, ...], list[float]]]:
    """Return both parts' codes and spreads for each fold that has unseen identities in gallery and probes."""
    return [
        (pair, [_compute_spread(fold.unseen_probes, fold.unseen_gallery) for fold in pair])
        for pair in zip(*(fit.held_out for fit in fits), strict=False)  # Empty unless both were cross-validated.
        if len(pair[0].unseen_probes) and len(pair[0].unseen_gallery)
    ]


def _fuse_folds(fits: Sequence[EncoderFit], weight: float) -> list[FoldEmbeddings]:
    folds = []
    for pair, spreads in _list_usable_folds(fits):
        shares = _compute_shares(weight, spreads)
        gallery_codes = concatenate_codes([fold.gallery for fold in pair], shares)
        folds.append(
            FoldEmbeddings(pair[0].fold, gallery_codes, concatenate_codes([fold.probes for fold in pair], shares))
        )
    return folds


def _fuse_encoders(training: TrainingSet, fits: Sequence[Any], weight: float) -> FusedEncoders:
    """Scale the parts by their spreads among unseen identities or, with too few to hold out, among training rows."""
    parts = FusedPart(fits[0].encoders, 0, 1.0), FusedPart(fits[1].encoders, fits[0].encoders.width, 1.0)
    if folds := _list_usable_folds(fits):
        spreads = np.mean([fold_spreads for _, fold_spreads in folds], axis=0).tolist()
    else:
        indices = (sample_indices(len(features), SPREAD_ROW_COUNT) for features in (training.gallery, training.probe))
        sample = training.select_rows(RowIndices(*indices))
        spreads = [
            _compute_spread(*encode_training_set(part.encoders, sample.select_columns(part.columns))) for part in parts
        ]
        spreads[1] /= tuning.FITTED_SPREAD
    shares = _compute_shares(weight, spreads)
    return FusedEncoders(
        [replace(part, weight=share) for part, share in zip(parts, shares, strict=True)], training.width
    )
