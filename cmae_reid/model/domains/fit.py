"""The two-domain fit, from samples to `Matcher`. `fit`, `run` and the torchreid stage call `fit_matchers`."""

import logging
import time
from collections.abc import Sequence

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import sample_indices
from cmae_reid.data.samples import Source, map_images
from cmae_reid.errors import format_option
from cmae_reid.estimator import selection
from cmae_reid.estimator.base import CoupledEstimator
from cmae_reid.estimator.cross_validation import is_labelled, sample_identities
from cmae_reid.estimator.encoders import Encoders
from cmae_reid.estimator.hubness import mix_cohort
from cmae_reid.estimator.linalg import LazyRows, Rows
from cmae_reid.estimator.training_set import TrainingSet
from cmae_reid.features.cache import FeatureCache
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.adaptation import build_bridge, fit_adapters, lower_precision
from cmae_reid.model.domains.features import TrainingFeatures, extract_training_features, select_training_images
from cmae_reid.model.domains.fusion import EncoderFit, encode_training_set, fit_encoders
from cmae_reid.model.domains.held_out import can_calibrate, collect_true_matches, estimate_accuracy
from cmae_reid.model.domains.pseudo_labels import assign_pseudo_labels
from cmae_reid.model.fit_options import RECALL_PROBE_COUNT, FitOptions, FitResult
from cmae_reid.model.matcher import Matcher
from cmae_reid.model.true_matches import View

log = logging.getLogger(__name__)


def fit_matchers(
    gallery: Source,
    probes: Source,
    extractor: Extractor | None,
    estimators: Sequence[CoupledEstimator],
    options: FitOptions = FitOptions(),
) -> list[FitResult]:
    """Fit a copy of each estimator. They share the bridge, the adapters and the features.

    Args:
        gallery: Sharp images, or precomputed features.
        probes: Low-resolution images, or their features. It may be empty.
        extractor: None for precomputed features.
    """
    # 1. Build the bridge, and 2. fit the adapters. Both need images that can be downscaled.
    bridge_rule, gallery_areas, probe_areas = None, None, None
    if extractor and options.bridge is None:
        images = select_training_images(gallery, probes, extractor, options.skip_unreadable)
        gallery, probes = images.gallery, images.probes
        gallery_areas, probe_areas = images.gallery_areas, images.probe_areas
        bridge_rule = build_bridge(images, options.scale)
        if options.adapt:
            extractor = extractor.with_embedding_cache(FeatureCache())  # Step 3 reuses the embeddings of step 2.
            extractor = fit_adapters(extractor, images, bridge_rule, options.refine_steps)
        extractor = lower_precision(extractor, gallery, probes)

    # 3. Extract the features of the gallery, the bridge and the probes.
    features = extract_training_features(gallery, probes, extractor, bridge_rule or options.bridge, options.scheduler)
    log.info(f"Labelled identities in both gallery and probes: {len(features.training.paired_identities):,}.")
    origin = {"gallery": gallery.describe(), "probes": probes.describe()}

    results, model_extractor = [], extractor and extractor.with_embedding_cache(None)
    for estimator in estimators:
        start_time, training = time.perf_counter(), features.training
        estimator = estimator.with_defaults(options.get_defaults(training))
        hold_out = options.calibrate and can_calibrate(training)

        # 4. Fit the encoders, and 5. fuse the backbone's with the descriptors'.
        fit = fit_encoders(features, training, estimator, hold_out)

        # 6. Refit if the labels are track ids, or if pseudo-labels can replace missing labels.
        has_true_labels = is_labelled(training)
        if has_true_labels and _labels_match_by_chance(training, fit):
            has_true_labels, training = False, training.convert_to_tracks()
            fit = fit_encoders(features, training, estimator, hold_out)
        if not fit.uses_labels:
            _log_missing_labels(training)
        if not has_true_labels and (pseudo_training := _find_pseudo_labels(features, training, estimator, fit)):
            training = pseudo_training
            fit = fit_encoders(features, training, estimator, hold_out, has_pseudo_labels=True)

        # 7. Collect the true-match distances, and estimate the accuracy, on the held-out folds.
        true_matches, accuracy = [], None
        if hold_out and has_true_labels:
            views = _list_views(features.gallery, gallery_areas), _list_views(features.probes, probe_areas)
            true_matches = collect_true_matches(training, fit.held_out, *views)
            accuracy = estimate_accuracy(training, fit.held_out, *_get_plain_features(features))

        probe_codes = _create_recall_probes(training, fit.encoders)
        matcher = Matcher(fit.encoders, model_extractor, bridge_rule, true_matches, probe_codes, fit.record, origin)
        results.append(FitResult(matcher, accuracy, time.perf_counter() - start_time))
    return results


def _list_views(source: Source, areas: np.ndarray | None) -> list[View]:
    """Return each sample's view. `areas` is None if the images were not measured, or for precomputed features."""
    return [
        View.from_image(sample.camid, None if areas is None else areas[row])
        for row, sample in enumerate(source.samples)
    ]


def _labels_match_by_chance(training: TrainingSet, fit: EncoderFit) -> bool:
    if fit.uses_labels or not fit.held_out:
        return False
    scores = selection.score_folds(training, fit.held_out)
    if selection.is_significantly_lower(scores.true, scores.chance, tuning.RANDOM_LABELS_MARGIN):
        return False
    log.warning(
        "The labels match across gallery and probes no better than chance, so they were used as track ids. If they "
        f"are a tracker's ids, give {format_option('layout')} {{track}}."
    )
    return True


def _log_missing_labels(training: TrainingSet) -> None:
    log.info(f"The model was fitted without labels{', but with tracks' if training.has_tracks else ''}.")
    if len(training.paired_identities) and not is_labelled(training):
        log.info(f"Labels are used once {tuning.MIN_PAIRED_IDENTITIES} identities are in both gallery and probes.")


def _find_pseudo_labels(
    features: TrainingFeatures, training: TrainingSet, estimator: CoupledEstimator, label_free_fit: EncoderFit
) -> TrainingSet | None:
    """Return a pseudo-labelled sample of `training`, or None. Only a backbone's matches are accurate enough."""
    has_backbone = features.extractor is not None and features.extractor.backbone is not None
    if not (has_backbone and estimator.accepts_pseudo_labels and can_calibrate(training)):
        return None
    rng = np.random.default_rng(0)
    sample = training.select_rows(
        sample_identities(training.gallery_labels, training.probe_labels, rng, tuning.SELECTION_ROWS)
    )
    sample = assign_pseudo_labels(sample, *encode_training_set(label_free_fit.encoders, sample))
    if not is_labelled(sample):
        return None
    log.info(f"Pseudo-labels: {len(sample.paired_identities):,} likely matches between gallery and probes.")
    return sample


def _get_plain_features(features: TrainingFeatures) -> tuple[Rows, Rows]:
    """Return the baseline's gallery and probe features. They are extracted lazily, as the folds use only a sample."""
    if features.extractor is None or features.extractor.backbone is None:
        return features.training.gallery, features.training.probe
    plain = features.extractor.create_baseline()

    def extract_lazily(source: Source) -> Rows:
        return LazyRows(
            np.arange(len(source)), lambda indices: map_images(plain, source.subset(indices).samples), plain.width
        )

    return extract_lazily(features.gallery), extract_lazily(features.probes)


def _create_recall_probes(training: TrainingSet, encoders: Encoders) -> np.ndarray:
    """Return (n, dim) mixtures of probe codes, or of bridge codes if there are few probes."""
    features, labels = training.probe, training.probe_labels
    if len(features) < min(RECALL_PROBE_COUNT, len(training.gallery)):
        features, labels = training.bridges[0], training.gallery_labels
    indices = sample_indices(len(features), RECALL_PROBE_COUNT)
    return mix_cohort(np.asarray(encoders.encode_probe(features[indices])), labels.groups[indices])
