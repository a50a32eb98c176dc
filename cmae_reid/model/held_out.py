"""The threshold and the accuracy estimate, from the codes of training people who were held out in turn."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances

from cmae_reid import tuning
from cmae_reid.arrays import l2_normalise
from cmae_reid.estimator.cross_validation import FoldEmbeddings, is_labelled
from cmae_reid.estimator.linalg import Rows
from cmae_reid.estimator.selection import score_subset
from cmae_reid.estimator.training_set import TrainingSet
from cmae_reid.metrics import summarise_metrics
from cmae_reid.model.calibration import Calibration
from cmae_reid.model.pseudo_labels import find_likely_matches


def can_calibrate(training: TrainingSet) -> bool:
    """Whether each domain has enough people, tracks or unlabelled images to hold some out."""
    domains = training.gallery_labels, training.probe_labels
    return min(len(np.unique(domain.groups)) for domain in domains) >= tuning.MIN_PEOPLE


def calibrate_threshold(training: TrainingSet, folds: Sequence[FoldEmbeddings], true_labels: bool) -> Calibration:
    """Without labels, every pair but the likely matches is taken for impostors. Any others make it stricter.

    Only `true_labels` can tell how many true matches a threshold lets through: pseudo-labels are the easy ones.
    """
    impostors, nearest_true, independent_pairs, possible_matches = [], [], 0, 0
    for held_out in folds:
        rows = held_out.fold.unseen
        probes, gallery = training.probe_labels[rows.probe], training.gallery_labels[rows.gallery]
        if not len(probes) or not len(gallery):
            continue
        distances = euclidean_distances(held_out.unseen_probes, held_out.unseen_gallery)
        if is_labelled(training):
            same = probes.pids[:, None] == gallery.pids
        else:
            same = find_likely_matches(distances**2, probes.groups, gallery.groups)[
                np.ix_(probes.groups, gallery.groups)
            ]
        impostors.append(distances[~same])
        nearest_true.append(distances.min(axis=1, where=same, initial=np.inf)[same.any(axis=1)])
        queries, enrolled = probes.groups.max() + 1, gallery.groups.max() + 1
        independent_pairs += queries * enrolled
        possible_matches += min(queries, enrolled)
    if true_labels:
        return Calibration.from_distances(np.concatenate(impostors), independent_pairs, np.concatenate(nearest_true))
    return Calibration.from_distances(np.concatenate(impostors), independent_pairs, doubtful=possible_matches)


@dataclass(frozen=True)
class AccuracyEstimate:
    """Ranking metrics in percent, by method, with about `people` in each held-out gallery."""

    methods: dict[str, dict[str, float]]
    people: int


def estimate_accuracy(
    training: TrainingSet, folds: Sequence[FoldEmbeddings], plain_gallery: Rows, plain_probes: Rows
) -> AccuracyEstimate:
    """Score the held-out codes as "cmae", and the cosine of the plain rows of the same images as "none"."""
    trials: dict[str, list[dict[str, float]]] = {"none": [], "cmae": []}
    for held_out in folds:
        rows = held_out.fold.unseen
        probes = l2_normalise(plain_probes[rows.probe].astype(np.float32))
        gallery = l2_normalise(plain_gallery[rows.gallery].astype(np.float32))
        trials["none"].append(score_subset(training, rows, probes, gallery).to_percentages())
        trials["cmae"].append(
            score_subset(training, rows, held_out.unseen_probes, held_out.unseen_gallery).to_percentages()
        )
    means = {
        name: {metric: row["mean"] for metric, row in summarise_metrics(scores).items()}
        for name, scores in trials.items()
    }
    return AccuracyEstimate(means, len(np.unique(training.gallery_labels.pids[folds[0].fold.unseen.gallery])))
