"""Pseudo-labels: finding the people who are in both domains, without labels."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from sklearn.metrics.pairwise import euclidean_distances

from cmae_reid import tuning
from cmae_reid.arrays import UNLABELLED, l2_normalise
from cmae_reid.estimator.pairs import EncodedLabels, build_membership_matrix
from cmae_reid.estimator.training_set import TrainingSet

GAP_COUNT = 5


def compute_group_distances(distances: np.ndarray, probe_groups: np.ndarray, gallery_groups: np.ndarray) -> np.ndarray:
    """The mean of (probes, gallery) distances between each two groups. Groups are numbered from 0 with no gaps."""
    for groups in (probe_groups, gallery_groups):
        members = build_membership_matrix(groups, groups.max() + 1)
        distances = (members @ distances / members.sum(axis=1)[:, None]).T
    return distances


def compute_first_gap_ratio(distances: np.ndarray) -> float:
    """How far the rows' nearest columns stand apart from the rest. Impostors give 1 or a little less.

    Among impostors, the gap from the k-th nearest to the next is about 1/k of some scale, as in any tail that is
    roughly exponential. A true match makes the first gap wider than the next four predict.
    """
    if distances.shape[1] <= GAP_COUNT:
        return 0.0
    nearest = np.sort(np.partition(distances, GAP_COUNT)[:, : GAP_COUNT + 1])
    scaled_gaps = np.diff(nearest) * np.arange(1, GAP_COUNT + 1)
    return float(scaled_gaps[:, 0].mean() / max(scaled_gaps[:, 1:].mean(), 1e-12))


def _compute_gap_noise(distances: np.ndarray) -> float:
    """By how much chance may widen the first gap."""
    return tuning.MATCH_GAP_NOISE / np.sqrt(sum(distances.shape))


def has_matches(distances: np.ndarray) -> bool:
    """Whether many of the rows and columns have their own person, once, on the other domain."""
    gap = (compute_first_gap_ratio(distances) + compute_first_gap_ratio(distances.T)) / 2
    return min(distances.shape) > GAP_COUNT and bool(gap > tuning.MATCH_GAP + _compute_gap_noise(distances))


def find_likely_matches(distances: np.ndarray, probe_groups: np.ndarray, gallery_groups: np.ndarray) -> np.ndarray:
    """A (probe groups, gallery groups) mask of mutual nearest neighbours. It is empty unless `has_matches`."""
    between = compute_group_distances(distances, probe_groups, gallery_groups)
    matches = np.zeros(between.shape, bool)
    if has_matches(between):
        probes, nearest = np.arange(len(between)), between.argmin(axis=1)
        mutual = between.argmin(axis=0)[nearest] == probes
        matches[probes[mutual], nearest[mutual]] = True
    return matches


def assign_pseudo_labels(training: TrainingSet, probe_codes: np.ndarray, gallery_codes: np.ndarray) -> TrainingSet:
    """The same rows, with each likely match named as one person. The codes are those of the rows."""
    gallery, probe = training.gallery_labels, training.probe_labels
    distances = euclidean_distances(probe_codes, gallery_codes, squared=True)
    groups, matches = gallery.groups, find_likely_matches(distances, probe.groups, gallery.groups)
    if not matches.any() and (clustered := _match_clusters(distances, probe.groups, gallery.groups, gallery_codes)):
        groups, matches = clustered

    # A person takes the number of their group or cluster in the gallery.
    gallery_people = np.where(matches.any(axis=0), np.arange(matches.shape[1]), UNLABELLED)
    probe_people = np.where(matches.any(axis=1), matches.argmax(axis=1), UNLABELLED)
    return replace(
        training,
        bridges=training.bridges[:1],  # Nuisance copies do harm beside pairs of real images.
        gallery_labels=EncodedLabels(gallery_people[groups], gallery.camids, gallery.groups),
        probe_labels=EncodedLabels(probe_people[probe.groups], probe.camids, probe.groups),
    )


def _match_clusters(
    distances: np.ndarray, probe_groups: np.ndarray, gallery_groups: np.ndarray, gallery_codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Each gallery row's cluster, and a (probe groups, clusters) mask of matches, if any clustering shows some.

    Where a person has several images or tracks in the gallery, a probe's nearest few are all matches, and none stands
    apart. So the gallery is merged step by step until one does. All but the least clear probes then join their nearest.
    """
    for clusters in _iterate_clusterings(gallery_codes, gallery_groups):
        between = compute_group_distances(distances, probe_groups, clusters)
        if compute_first_gap_ratio(between) > tuning.CLUSTER_GAP + _compute_gap_noise(between):
            nearest, second = np.sort(between)[:, :2].T
            is_clear = second - nearest > np.quantile(second - nearest, tuning.AMBIGUOUS_SHARE)
            return clusters, (between == nearest[:, None]) & is_clear[:, None]
    return None


def _iterate_clusterings(codes: np.ndarray, groups: np.ndarray) -> Iterator[np.ndarray]:
    """Each row's cluster, numbered from 0, at ever fewer clusters. Groups are kept whole."""
    members = build_membership_matrix(groups, groups.max() + 1)
    means = l2_normalise(members @ codes)
    tree = linkage(squareform(euclidean_distances(means), checks=False), "ward")
    count = len(means) / tuning.CLUSTER_STEP
    while count >= tuning.MIN_CLUSTER_COUNT:
        yield fcluster(tree, int(count), "maxclust")[groups] - 1
        count /= tuning.CLUSTER_STEP
