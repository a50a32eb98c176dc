"""True-match distances and the accuracy estimate, from the held-out codes of cross-validation."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import UNLABELLED, l2_normalise
from cmae_reid.estimator.cross_validation import FoldEmbeddings
from cmae_reid.estimator.linalg import Rows
from cmae_reid.estimator.selection import score_subset
from cmae_reid.estimator.training_set import TrainingSet
from cmae_reid.metrics import summarise_metrics
from cmae_reid.model.fit_options import AccuracyEstimate
from cmae_reid.model.true_matches import TrueMatches, View


def can_calibrate(training: TrainingSet) -> bool:
    """Return whether each domain has enough identities, tracks or unlabelled images for cross-validation."""
    domains = training.gallery_labels, training.probe_labels
    return min(len(np.unique(domain.groups)) for domain in domains) >= tuning.MIN_HOLD_OUT_GROUPS


def collect_true_matches(
    training: TrainingSet, folds: Sequence[FoldEmbeddings], gallery_views: Sequence[View], probe_views: Sequence[View]
) -> list[TrueMatches]:
    """Return each held-out probe's distances to its own person's gallery rows, grouped by the probe's view.

    The labels must be ground truth, because pseudo-labels are biased towards small distances.
    """
    people: dict[tuple[View, bool], list[int]] = defaultdict(list)
    searches: dict[tuple[View, bool], list[dict[View, list[float]]]] = defaultdict(list)
    for held_out in folds:
        rows = held_out.fold.test
        gallery_pids = training.gallery_labels.pids[rows.gallery]
        for position, probe_row in enumerate(rows.probe):
            pid, distances = training.probe_labels.pids[probe_row], defaultdict(list)
            for index in np.flatnonzero((gallery_pids == pid) & (pid != UNLABELLED)):
                distance = float(np.linalg.norm(held_out.gallery[index] - held_out.probes[position]))
                distances[gallery_views[rows.gallery[index]]].append(distance)
            if distances:
                group = probe_views[probe_row], position >= len(held_out.fold.unseen.probe)
                people[group].append(pid)
                searches[group].append(distances)
    return [
        TrueMatches.from_searches(group[0], people[group], searches[group], is_returning=group[1])
        for group in searches
        if len(set(people[group])) >= tuning.MIN_TRUE_MATCH_PEOPLE
    ]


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
